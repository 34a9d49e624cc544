"""Reads the node's processes from /proc: their names, flags, systemd services, start times and threads."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from runtimehook.host.files import read_text, read_value
from runtimehook.model.advice import Threads
from runtimehook.model.cpuset import CpuSet

# `starttime` is field 22 in proc_pid_stat(5). The fields after the command's name begin with field 3.
_STARTTIME = 22 - 3
_PF_KTHREAD = 0x00200000
_STATUS = re.compile(rb"\nState:\s*(\S).*\nCpus_allowed_list:\s*(\S+)", re.DOTALL)
_MOST_THREADS = 256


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


def threads_in(root: Path, names: Collection[str]) -> dict[str, Threads]:
    """Looks at the threads in and below the cgroups that have these last names. One with very many is left out.

    The daemon's pod has its own PID namespace, so a cgroup's own list of threads would show it no ids.
    """
    files: dict[str, list[str]] = {name: [] for name in names}
    for pid in list_pids(root):
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            cgroups = read_value(f"{root}/proc/{pid}/cgroup").decode(errors="replace")
            for name in files.keys() & re.split("[/\n]", cgroups):
                files[name] += [f"{root}/proc/{pid}/task/{one}/status" for one in os.listdir(f"{root}/proc/{pid}/task")]
    return {name: _threads(some) for name, some in files.items() if len(some) <= _MOST_THREADS}


def _threads(files: Iterable[str]) -> Threads:
    found = [one.groups() for file in files if (one := _STATUS.search(read_value(file)))]
    runnable = [one for one in found if one[0] == b"R"]
    return Threads(len(runnable), CpuSet.union(CpuSet.parse(cpus.decode()) for _, cpus in runnable or found))
