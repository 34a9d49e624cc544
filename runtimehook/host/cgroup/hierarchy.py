"""Reads and writes each setting's cgroup file as a typed value, on cgroup v2 and on v1."""

import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from runtimehook.host.cgroup.marks import Marks
from runtimehook.host.cgroup.partitions import Partitions
from runtimehook.host.files import read_list, read_text, read_value, write_text
from runtimehook.model.cgroups import V2, Cgroup
from runtimehook.model.cpuset import CpuSet
from runtimehook.model.quantity import UNLIMITED
from runtimehook.model.settings import PROTECTIONS, Setting, Value, Values, file_text, kernel_text

NOT_ON_V1 = "unsupported on cgroup v1"
_BANDWIDTH = {Setting.CPU_QUOTA, Setting.CPU_BURST}


class Cgroups(ABC):
    def __init__(self, root: Path) -> None:
        self._root = str(root)
        self.partitions = Partitions(root, root.parent.parent.with_name("proc"))
        self.marks = Marks(self.mount("cpu"))

    @abstractmethod
    def mount(self, controller: str) -> str: ...

    @abstractmethod
    def unsupported(self) -> dict[Setting, str]: ...

    @abstractmethod
    def read(self, cgroup: Cgroup, settings: Iterable[Setting]) -> Values:
        """Returns the values that the kernel has in force. A setting whose file is missing has the value None."""

    @abstractmethod
    def _write(self, directory: str, setting: Setting, value: Value) -> None: ...

    def directory(self, cgroup: Cgroup, controller: str) -> str | None:
        path = cgroup.of(controller)
        return None if path is None else self.mount(controller) + path

    def exists(self, cgroup: Cgroup) -> bool:
        return any(os.path.isdir(self.directory(cgroup, name) or "") for name in ("cpu", "memory", "cpuset"))

    def write(self, cgroup: Cgroup, setting: Setting, value: Value) -> None:
        directory = self.directory(cgroup, setting.controller)
        if directory is None:
            raise FileNotFoundError(errno.ENOENT, f"there is no {setting.controller} cgroup")
        if cgroup.inner:
            self.write(cgroup.leaf, setting, value)
        self._write(directory, setting, value)


def at(path: str) -> Cgroup:
    """Returns the cgroup that has this same path under every controller."""
    return Cgroup({V2: path})


def _missing(controller: str) -> str:
    return f"unsupported: the kernel's {controller} controller is not enabled"


def _in_force(outer: Values, inner: Values) -> Values:
    """Combines the values of a container's two cgroup levels under crun into those that bind its processes."""
    found = dict(inner.items())
    limits = [*PROTECTIONS, Setting.MEMORY_HIGH, Setting.MEMORY_LIMIT]
    if outer.cpu_quota not in (None, UNLIMITED) and outer.cpu_period and inner.cpu_period:
        outer = replace(outer, cpu_quota=outer.amount(Setting.CPU_QUOTA) * inner.cpu_period // outer.cpu_period)
        limits += _BANDWIDTH
    for setting, value in outer.only(found).items():
        if setting in limits:
            found[setting] = min(inner.amount(setting), outer.amount(setting))
        elif setting is Setting.CPU_SHARES or (setting is Setting.MEMORY_OOM_GROUP and value):
            found[setting] = value
    return Values.of(found)


class CgroupsV2(Cgroups):
    def mount(self, controller: str) -> str:
        return self._root

    def unsupported(self) -> dict[Setting, str]:
        enabled = (read_text(f"{self._root}/cgroup.controllers") or "").split()
        found = {setting: _missing(setting.controller) for setting in Setting if setting.controller not in enabled}
        if not self.partitions.supported and "/system.slice" not in self.partitions.host_units():
            found.setdefault(Setting.CPU_ISOLATION, "unsupported: it needs Linux 6.11, or else systemd")
        return found

    def read(self, cgroup: Cgroup, settings: Iterable[Setting]) -> Values:
        if cgroup.inner:
            return self._read_both_levels(cgroup, set(settings))
        directory = self.directory(cgroup, V2)
        found: dict[Setting, Value | None] = {}
        files: dict[str, list[bytes]] = {}  # The quota and the period share a file, which is read once.
        for setting in settings if directory else ():
            name = setting.row.file
            if setting is Setting.CPUSET:
                found[setting] = self.partitions.effective(cgroup.of(V2) or "") or None
                continue
            if setting.row.unset is None:
                found[setting] = read_list(f"{directory}/{name}.effective") or read_list(f"{directory}/{name}")
                continue
            if setting is Setting.CPU_ISOLATION:
                found[setting] = self.partitions.level(cgroup.of(V2) or "")
            if setting.row.words or not name:
                continue
            if name not in files:
                files[name] = read_value(f"{directory}/{name}").split()
            if words := files[name]:
                word = words[-1] if setting is Setting.CPU_PERIOD else words[0]
                found[setting] = UNLIMITED if word == b"max" else int(word)
        return Values.of(found)

    def _read_both_levels(self, cgroup: Cgroup, asked: set[Setting]) -> Values:
        needed = asked | {Setting.CPU_QUOTA, Setting.CPU_PERIOD} if asked & _BANDWIDTH else asked
        return _in_force(self.read(cgroup.outer, needed), self.read(cgroup.leaf, needed)).only(asked)

    def _write(self, directory: str, setting: Setting, value: Value) -> None:
        write_text(f"{directory}/{setting.row.file}", v2_text(directory, setting, value))


def v2_text(directory: str, setting: Setting, value: Value) -> str:
    """Returns the text to write for a setting. cpu.max holds both quota and period, so the other one is kept."""
    if setting not in (Setting.CPU_QUOTA, Setting.CPU_PERIOD):
        return file_text(setting, value)
    quota, _, period = read_value(f"{directory}/cpu.max").decode().strip().partition(" ")
    return f"{kernel_text(value)} {period}" if setting is Setting.CPU_QUOTA else f"{quota} {value}"


_ONLY_V2 = {setting for setting in Setting if setting.row.file and not setting.row.v1_file}
# v1 takes -1 for no limit. It shows that for a quota, and for memory the largest number that it can count.
_V1_NO_LIMIT = 2**62


class CgroupsV1(Cgroups):
    def mount(self, controller: str) -> str:
        name = controller.removeprefix("name=")
        if not os.path.isdir(f"{self._root}/{name}") and os.path.isdir(self._root):
            # Controllers can share a mount, such as cpu,cpuacct, without a link for each name.
            name = next((entry for entry in os.listdir(self._root) if name in entry.split(",")), name)
        return f"{self._root}/{name}"

    def unsupported(self) -> dict[Setting, str]:
        return {
            setting: NOT_ON_V1 if setting in _ONLY_V2 else _missing(setting.controller)
            for setting in Setting
            if setting in _ONLY_V2 or not os.path.isdir(self.mount(setting.controller))
        }

    def read(self, cgroup: Cgroup, settings: Iterable[Setting]) -> Values:
        found: dict[Setting, Value] = {}
        for setting in settings:
            directory, name = self.directory(cgroup, setting.controller), setting.row.v1_file
            if not (directory and name) or (text := read_text(f"{directory}/{name}")) is None:
                continue
            if setting.row.unset is None:
                found[setting] = CpuSet.parse(text)
            else:
                found[setting] = int(text) if 0 <= int(text) < _V1_NO_LIMIT else UNLIMITED
        return Values.of(found)

    def _write(self, directory: str, setting: Setting, value: Value) -> None:
        if not setting.row.v1_file:
            raise FileNotFoundError(errno.ENOENT, "the cgroup has no such file")
        # The kernel ignores a write of no bytes, which an empty cpuset would be.
        write_text(f"{directory}/{setting.row.v1_file}", "-1" if value == UNLIMITED else str(value) or "\n")


def open_cgroups(host_root: Path) -> Cgroups:
    root = host_root / "sys/fs/cgroup"
    return CgroupsV2(root) if (root / "cgroup.controllers").exists() else CgroupsV1(root)
