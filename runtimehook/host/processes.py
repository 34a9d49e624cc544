"""Reads the node's processes from /proc: their names, flags, systemd services, start times and threads."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from runtimehook.host.files import read_text, read_value
from runtimehook.model.cpuset import CpuSet

# `starttime` is field 22 in proc_pid_stat(5). The fields after the command's name begin with field 3.
_STARTTIME = 22 - 3
_PF_KTHREAD = 0x00200000


def name_of(root: Path, pid: str, names: Collection[str]) -> str:
    """Returns the process's name if it is in `names`, or else ''. Pods' processes never count: they pick any name."""
    try:
        name = read_value(f"{root}/proc/{pid}/comm").decode(errors="replace").strip()
        own = name in names and not re.search(r"pod[0-9a-f_-]{32}", read_text(f"{root}/proc/{pid}/cgroup") or "")
    except PermissionError:
        return ""
    return name if own else ""


def list_pids(root: Path) -> set[str]:
    return set(filter(str.isdigit, os.listdir(root / "proc"))) if (root / "proc").is_dir() else set()


def flags_in(arguments: Iterable[str]) -> list[tuple[str, str]]:
    """Parses flags as Go's programs do: with one dash or two, and with = or a space before the value.

    A word that begins with a dash is the next flag, except after k3s's --kubelet-arg and its like, which take a flag.
    """
    return re.findall(r"\0--?([\w-]+)(?:=|\0(?!-)|(?<=-arg)\0)([^\0]*)", "".join(f"\0{word}" for word in arguments))


def flags_of(root: Path, pid: str) -> list[tuple[str, str]]:
    command = read_text(f"{root}/proc/{pid}/cmdline") if pid else ""
    return flags_in((command or "").split("\0")[1:])


def service_of(root: Path, pid: str) -> str:
    """Returns the systemd service that runs the process, or an empty string if there is none."""
    found = re.search(r"/([^/\n]+\.service)\b", read_text(f"{root}/proc/{pid}/cgroup") or "") if pid else None
    return found[1] if found else ""


def started_since_boot(root: Path, pid: int) -> float:
    """Returns when the process started, in seconds of CLOCK_BOOTTIME, or 0 if it has gone."""
    try:
        # The name is the container's own choice, and may have spaces and parentheses.
        fields = Path(f"{root}/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return int(fields[_STARTTIME]) / os.sysconf("SC_CLK_TCK")
    except (OSError, IndexError):
        return 0


def is_self(root: Path, pid: int) -> bool:
    """Whether the process is this one. In the node's /proc, `self` links to our pid as the node numbers it."""
    try:
        return os.readlink(f"{root}/proc/self") == str(pid)
    except OSError:
        return False


class Thread(Struct, frozen=True):
    name: str
    kernel: bool
    cpus: CpuSet
    cgroups: str  # the text of /proc/PID/cgroup


def threads_on(root: Path, cpus: CpuSet) -> Iterator[Thread]:
    for folder in root.glob("proc/[0-9]*/task/[0-9]*"):
        allowed = re.search(r"^Cpus_allowed_list:\s*(\S+)", read_text(folder / "status") or "", re.MULTILINE)
        if not allowed or not (own := CpuSet.parse(allowed[1])) & cpus:
            continue
        name, _, rest = (read_text(folder / "stat") or "").partition("(")[2].rpartition(")")
        # A zombie keeps its last mask, and never runs.
        if (fields := rest.split()) and fields[0] not in "ZX":
            yield Thread(name, bool(int(fields[6]) & _PF_KTHREAD), own, read_text(folder / "cgroup") or "")
