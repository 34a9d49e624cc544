"""Small kernel files, whose absence is an answer."""

import errno
import os
from functools import partial

from runtimehook.model.cpuset import CpuSet
from runtimehook.model.errors import InvalidValue

# ENODEV: a cgroup that is being removed. ESRCH: a process that is exiting. EINVAL: an attribute of an offline CPU.
ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENODEV, errno.ESRCH, errno.EINVAL)


def read_text(path: str | os.PathLike[str]) -> str | None:
    try:
        # Half the system calls of open(), and each drift check reads some thousand files.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return b"".join(iter(partial(os.read, descriptor, 16384), b"")).decode(errors="replace").strip()
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in ABSENT:
            return None
        raise


def read_list(path: str | os.PathLike[str]) -> CpuSet | None:
    text = read_text(path)
    try:
        return None if text is None else CpuSet.parse(text.rstrip("\0\n"))
    except InvalidValue:
        return None


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Never creates the file: a missing one means that the write would bind nothing."""
    descriptor = os.open(path, os.O_WRONLY | os.O_TRUNC)
    try:
        os.write(descriptor, text.encode())
    finally:
        os.close(descriptor)
