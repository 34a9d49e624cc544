"""Reads and writes the node's small files. To the readers, a missing file is a normal result and not an error."""

import errno
import glob
import os
from functools import lru_cache
from pathlib import Path

from runtimehook.model.cpuset import CpuSet
from runtimehook.model.errors import InvalidValue

# ENODEV: a cgroup that is being removed. ESRCH: a process that is exiting. EINVAL: an attribute of an offline CPU.
ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENODEV, errno.ESRCH, errno.EINVAL)
_MAX_VALUE_BYTES = 32768  # enough to list every second CPU of 8192
_MAX_LINKS = 40


def below(root: Path, path: str) -> Path:
    """Resolves a path on the node below `root`. An absolute link, such as /var/run, is kept inside `root`."""
    return Path(_resolved(root, path))


def _resolved(root: Path, path: str) -> str:
    """It works on strings, because a search for kubelet resolves dozens of paths while a grant waits."""
    top, found, parts, links = str(root).rstrip("/"), "", path.split("/")[::-1], 0
    while parts:
        if (part := parts.pop()) in ("", "."):
            continue
        if part == "..":
            found = found.rpartition("/")[0]
        elif links < _MAX_LINKS and os.path.islink(link := f"{top}{found}/{part}"):
            target, links = os.readlink(link), links + 1
            found = "" if target.startswith("/") else found
            parts += target.split("/")[::-1]
        else:
            found += f"/{part}"
    return top + found or "/"


def exists(root: Path, path: str) -> bool:
    """Whether a path exists on the node. Returns False if we lack the permission to look."""
    return os.path.exists(_resolved(root, path))


def read_bytes(root: Path, path: str) -> bytes | None:
    """Reads a config file of the node. Returns None if it is missing or we may not read it."""
    try:
        return below(root, path).read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError):
        return None


def matching(root: Path, pattern: str) -> list[str]:
    """Returns the node's paths that match a glob, sorted."""
    fixed, star, rest = pattern.partition("*")
    folder, _, start = fixed.rpartition("/")
    found = glob.glob(start + star + rest, root_dir=_resolved(root, folder), include_hidden=True)
    return sorted(f"{folder}/{name}" for name in found)


def read_text(path: str | os.PathLike[str]) -> str | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall().decode(errors="replace").strip()
    except OSError as error:
        if error.errno in ABSENT:
            return None
        raise


def read_value(path: str | os.PathLike[str]) -> bytes:
    """Reads a small kernel file, or b'' if it is missing, in three system calls: a drift check reads a thousand."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, _MAX_VALUE_BYTES)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in ABSENT:
            return b""
        raise


def read_table(path: str) -> dict[str, int]:
    """Reads a file with a name and a number on each line, such as cpu.stat. A missing file gives an empty table."""
    words = read_value(path).decode(errors="replace").split()
    return {name: int(value) for name, value in zip(words[::2], words[1::2], strict=False) if value.isdigit()}


def read_list(path: str | os.PathLike[str]) -> CpuSet | None:
    return _parse_list(read_value(path))


@lru_cache(maxsize=256)
def _parse_list(data: bytes) -> CpuSet | None:
    try:
        return CpuSet.parse(data.decode(errors="replace").rstrip("\0\n")) if data else None
    except InvalidValue:
        return None


def describe(error: OSError) -> str:
    """Returns the kernel's words for a failure, with the errno's name, as in "Read-only file system (EROFS)"."""
    return f"{error.strerror} ({errno.errorcode[error.errno]})" if error.errno else str(error)


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Writes to a kernel file. It raises if the file is missing, since a newly created one would have no effect."""
    descriptor = os.open(path, os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(descriptor, text.encode())
    finally:
        os.close(descriptor)
