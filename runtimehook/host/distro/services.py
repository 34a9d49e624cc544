"""Reads how systemd starts a service. It asks systemd, or reads the unit files if there is no bus, as in an image."""

import asyncio
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from runtimehook.host.files import exists, matching, read_bytes
from runtimehook.host.systemd import SOCKETS, Systemd, SystemdError

ADMIN = "/etc/systemd/system"
# A file in an earlier folder hides one of the same name in a later folder.
_FOLDERS = (
    ADMIN,
    "/run/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
)
_TIMEOUT = 5


class Service(Struct, frozen=True):
    name: str
    command: tuple[str, ...] = ()  # with its variables not yet replaced
    environment: tuple[str, ...] = ()
    # In both lists, a later file overrides an earlier one.
    unit_files: tuple[str, ...] = ()
    environment_files: tuple[str, ...] = ()

    def variables(self, root: Path) -> dict[str, str]:
        found = dict(one.split("=", 1) for one in self.environment if "=" in one)
        for path in self.environment_files:
            text = text_of(root, path).replace("\\\n", "")
            for name, value in re.findall(r"""(?m)^\s*(\w+)[ \t]*=[ \t]*("(?:\\.|[^"])*"|'[^']*'|.*)""", text):
                found[name] = "".join(words(value)) if value.startswith(("'", '"')) else value.strip()
        return found

    def arguments(self, root: Path, program: str) -> list[str] | None:
        """Returns the words after the program's name, also inside `sh -c`, or None if the command lacks the program."""
        in_shell = self.command[1:2] == ("-c",) and self.command[0].endswith("sh")
        command = tuple(words(" ".join(self.command[2:]))) if in_shell else self.command
        for index, word in enumerate(command):
            if word.rpartition("/")[2] == program:
                return expand(command[index + 1 :], self.variables(root))
        return None


def text_of(root: Path, path: str) -> str:
    return (read_bytes(root, path) or b"").decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


def words(text: str, comments: bool = False) -> list[str]:
    try:
        return shlex.split(text, comments)
    except ValueError:  # A quote is not closed.
        return text.split()


def expand(arguments: tuple[str, ...], variables: Mapping[str, str]) -> list[str]:
    """Substitutes variables as systemd does: $NAME alone becomes any number of words, and ${NAME} stays in its word."""
    found = []
    for word in arguments:
        if re.fullmatch(r"\$\w+", word):
            found += words(variables.get(word[1:], ""))
        else:
            found.append(re.sub(r"\$\{(\w+)\}", lambda match: variables.get(match[1], ""), word))
    return found


def read_service(root: Path, name: str) -> Service:
    """Reads a service's definition. A service that does not exist comes back with an empty command."""
    return ask_systemd(root, name) or _from_files(root, name)


def ask_systemd(root: Path, name: str) -> Service | None:
    """Asks systemd for a service's definition. Returns None if systemd does not answer."""
    if not any(os.path.exists(f"{root}/run/{socket}") for socket in SOCKETS):
        return None  # A grant may be waiting, and the thread and the event loop below are slow to start.

    async def ask() -> dict[str, Any]:
        with closing(Systemd(root)) as systemd:
            systemd.timeout = _TIMEOUT
            return await systemd.properties(name)

    # The call runs in a thread of its own, since the caller may be inside an event loop.
    with suppress(SystemdError), ThreadPoolExecutor(1) as thread:
        found = thread.submit(asyncio.run, ask()).result()
        commands = [(program, *arguments[1:]) for program, arguments, *_ in found["ExecStart"]]
        return Service(
            name,
            commands[-1] if commands else (),
            tuple(found["Environment"]),
            tuple(filter(None, (found["FragmentPath"], *found["DropInPaths"]))),
            tuple(path for path, _ in found["EnvironmentFiles"]),
        )
    return None


def unit_files(root: Path, unit: str) -> list[str]:
    """Returns the unit's own file, and then its drop-ins in the order in which they apply."""
    main = [f"{folder}/{unit}" for folder in _FOLDERS if exists(root, f"{folder}/{unit}")][:1]
    found = (path for folder in reversed(_FOLDERS) for path in matching(root, f"{folder}/{unit}.d/*.conf"))
    drop_ins = {path.rpartition("/")[2]: path for path in found}
    return [*main, *(drop_ins[name] for name in sorted(drop_ins))]


def assignments(root: Path, paths: list[str], key: str) -> list[str]:
    """Returns the values that unit files assign to a key. An empty assignment discards the earlier ones."""
    values: list[str] = []
    for line in (line for path in paths for line in _joined(text_of(root, path))):
        name, _, value = line.partition("=")
        if name.strip() == key:
            values = [*values, value.strip()] if value.strip() else []
    return values


def _joined(text: str) -> Iterator[str]:
    """Yields a unit file's lines without comments. A backslash continues a line only as its very last character."""
    begun = ""
    for line in (*text.split("\n"), ""):
        if line.lstrip().startswith(("#", ";")):
            continue
        if (len(line) - len(line.rstrip("\\"))) % 2:
            begun += f"{line[:-1]} "
        else:
            yield begun + line
            begun = ""


def _from_files(root: Path, name: str) -> Service:
    paths = unit_files(root, name)

    def values(key: str) -> list[str]:
        stem = name.removesuffix(".service")
        return [value.replace("%N", stem).replace("%n", name) for value in assignments(root, paths, key)]

    return Service(
        name,
        tuple(words(next(reversed(values("ExecStart")), "").lstrip("-+!:"))),
        tuple(word for value in values("Environment") for word in words(value)),
        tuple(paths),
        tuple(value.removeprefix("-") for value in values("EnvironmentFile")),
    )
