"""The node's own daemons, as /proc shows them."""

import os
import re
from pathlib import Path

from runtimehook.host.files import read_text


def is_process(root: Path, pid: str, name: str) -> bool:
    try:
        # A pod can give its own process any name.
        return read_text(f"{root}/proc/{pid}/comm") == name and not re.search(
            r"pod[0-9a-f_-]{32}", read_text(f"{root}/proc/{pid}/cgroup") or ""
        )
    except PermissionError:
        return False


def list_pids(root: Path) -> set[str]:
    return set(filter(str.isdigit, os.listdir(root / "proc"))) if (root / "proc").is_dir() else set()


def find_process(root: Path, name: str) -> str:
    return next((pid for pid in sorted(list_pids(root), key=int) if is_process(root, pid, name)), "")


def flags_of(root: Path, pid: str) -> list[tuple[str, str]]:
    command = read_text(f"{root}/proc/{pid}/cmdline") if pid else ""
    return re.findall(r"\0--?([\w-]+)(?:=|\0(?!-))([^\0]*)", command or "")
