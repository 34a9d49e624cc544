"""Reads and parses the config file."""

import hashlib
from pathlib import Path
from typing import ClassVar

from msgspec import Struct

from runtimehook.model.errors import OperatorError
from runtimehook.policy import config
from runtimehook.policy.config import Config
from runtimehook.policy.document import MAX_BYTES, DocumentError

DEFAULT_PATH = Path("/etc/runtimehook/config.yaml")


def read_input(path: Path) -> bytes:
    """Reads a config or a manifest. It stops one byte past the size limit, so that the parser can refuse it."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise OperatorError(f"{path}: {error.strerror}") from error


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


class ConfigFile(Struct, frozen=True):
    path: Path
    optional: bool = False  # only the default file may be missing
    # Whether the parsed config is the operator's own, and so may be saved as the last good config.
    in_force: ClassVar[bool] = True

    def read(self) -> bytes:
        try:
            return read_input(self.path)
        except OperatorError as error:
            if self.optional and isinstance(error.__cause__, FileNotFoundError):
                return b""
            raise

    def parse(self, data: bytes) -> Config:
        try:
            return config.parse(data)
        except DocumentError as error:
            raise OperatorError(error.in_file(self.path)) from error

    def load(self) -> Config:
        return self.parse(self.read())


class ObservingFile(ConfigFile, frozen=True):
    """The config for giving back. Nothing is wanted in `mode: observe`, so the operator's own file is not needed."""

    in_force = False

    def read(self) -> bytes:
        return b"mode: observe"
