"""Locks that the kernel frees when their holder dies."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runtimehook.model.errors import OperatorError


class Locked(OperatorError):
    """Another process holds the lock."""


@contextmanager
def folder_lock(folder: Path) -> Iterator[None]:
    """Locks the folder itself, which still works when it is full or read-only, or its files have been deleted."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise OperatorError(f"cannot use {folder}: {error.strerror}", "Run as root, or set --state-dir.") from error
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise Locked(
                f"another runtimehook is using {folder}", "Run one daemon on a node; stop it first."
            ) from error
        yield
    finally:
        os.close(descriptor)
