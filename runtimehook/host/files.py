"""Small kernel files, whose absence is an answer."""

import errno
import os
from functools import lru_cache

from runtimehook.model.cpuset import CpuSet
from runtimehook.model.errors import InvalidValue

# ENODEV: a cgroup that is being removed. ESRCH: a process that is exiting. EINVAL: an attribute of an offline CPU.
ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENODEV, errno.ESRCH, errno.EINVAL)
_LONGEST_VALUE = 32768  # every second one of 8192 CPUs


def read_text(path: str | os.PathLike[str]) -> str | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall().decode(errors="replace").strip()
    except OSError as error:
        if error.errno in ABSENT:
            return None
        raise


def read_value(path: str | os.PathLike[str]) -> bytes:
    """A one-line attribute, or nothing. In three system calls: each drift check reads a thousand."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, _LONGEST_VALUE)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in ABSENT:
            return b""
        raise


def read_list(path: str | os.PathLike[str]) -> CpuSet | None:
    return _parse_list(read_value(path))


@lru_cache(maxsize=256)
def _parse_list(data: bytes) -> CpuSet | None:
    try:
        return CpuSet.parse(data.decode(errors="replace").rstrip("\0\n")) if data else None
    except InvalidValue:
        return None


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Never creates the file: a missing one means that the write would bind nothing."""
    descriptor = os.open(path, os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(descriptor, text.encode())
    finally:
        os.close(descriptor)
