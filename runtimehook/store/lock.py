"""Locks that the kernel frees when their holder dies."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runtimehook.model.errors import OperatorError


@contextmanager
def folder_lock(folder: Path) -> Iterator[None]:
    """Locks the folder itself, which still works when it is full or read-only, or its files have been deleted."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise OperatorError(f"cannot use {folder}: {error.strerror}", "Run as root, or set --state-dir.") from error
    try:
        # `is_locked` holds it for an instant.
        if not _try(descriptor, fcntl.LOCK_EX):
            time.sleep(0.1)
            if not _try(descriptor, fcntl.LOCK_EX):
                raise OperatorError(
                    f"another runtimehook is using {folder}", "Run one daemon on a node; stop it first."
                )
        yield
    finally:
        os.close(descriptor)


def is_locked(folder: Path) -> bool:
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except (FileNotFoundError, NotADirectoryError):
        return False
    try:
        return not _try(descriptor, fcntl.LOCK_SH)
    finally:
        os.close(descriptor)


def _try(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
