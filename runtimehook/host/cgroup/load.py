"""Measures how busy the CPUs were between two readings, and how much of that load came from given cgroups."""

import os
import re
import time
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from runtimehook.host.cgroup.hierarchy import Cgroups, CgroupsV2
from runtimehook.host.files import read_value
from runtimehook.model.cpuset import CpuSet

_TICKS = os.sysconf("SC_CLK_TCK")
_MAX_OPEN = 256  # well within the usual limit of 1,024 descriptors
_LINE = 256  # more bytes than a CPU's line in /proc/stat has
_IDLE = rb" +\d+ \d+ \d+ (\d+) (\d+)"
_TOTAL = re.compile(b"cpu" + _IDLE)
_clock = time.monotonic


@lru_cache(maxsize=4)
def _lines_of(cpus: CpuSet) -> re.Pattern[bytes]:
    return re.compile(rb"\ncpu(?:%b)%b" % (b"|".join(b"%d" % cpu for cpu in cpus), _IDLE))


def _idle_seconds(stat: bytes, without: CpuSet) -> float | None:
    """Subtracts from the kernel's total, because parsing every CPU's line costs more than the rest of a sample."""
    if not (total := _TOTAL.match(stat)):
        return None
    apart = _lines_of(without).findall(stat) if without else ()
    return (int(total[1]) + int(total[2]) - sum(int(idle) + int(iowait) for idle, iowait in apart)) / _TICKS


class LoadMeter:
    def __init__(self, root: Path, cgroups: Cgroups) -> None:
        self._stat, self._mount = f"{root}/proc/stat", cgroups.mount("cpuacct")
        self._file, self._per_second = ("/cpu.stat", 1e6) if isinstance(cgroups, CgroupsV2) else ("/cpuacct.usage", 1e9)
        self._open: dict[str, int] = {}
        self._terms: Mapping[str, int] = {}
        self._time = 0.0
        self._last_stat = b""
        self._used: dict[str, int] = {}

    def others(self, cpus: CpuSet, online: CpuSet, terms: Mapping[str, int], theirs: CpuSet) -> float | None:
        """Returns how many of `cpus` were kept busy by work outside some cgroups, or None at the first reading.

        `terms` maps each cgroup's path to the sign with which its use counts. When a cgroup has just come or gone,
        its use is unknown, and all load on the CPUs `theirs` is put down to these cgroups.
        """
        if terms != self._terms:
            self.close()
            self._terms = terms
        now, stat = _clock(), self._read_start(self._stat, _LINE * (len(online) + 1))
        used = {path: total for path in terms if (total := self._read_used(path)) is not None}
        seconds, stat_before, used_before = now - self._time, self._last_stat, self._used
        self._time, self._last_stat, self._used = now, stat, used
        steady = used.keys() == used_before.keys()
        counted = cpus if steady else cpus - theirs
        apart = online - counted
        idle, idle_before = _idle_seconds(stat, apart), _idle_seconds(stat_before, apart)
        if idle is None or idle_before is None or seconds <= 0:
            return None
        # The kernel times idleness exactly, and the rest only by sampling at each tick. Steal and interrupt time count
        # as busy on purpose: other workloads cannot use that time, so it must not pass for the idle buffer.
        busy = len(counted) - max(idle - idle_before, 0) / seconds  # The total can fall when a CPU goes offline.
        own = sum(terms[path] * (total - used_before[path]) for path, total in used.items()) if steady else 0
        return max(busy - max(own, 0) / self._per_second / seconds, 0)

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])

    def _read_start(self, file: str, size: int = 128) -> bytes:
        """Keeps the file open, because an open costs twice as much as a read."""
        try:
            if file not in self._open and len(self._open) < _MAX_OPEN:
                self._open[file] = os.open(file, os.O_RDONLY)
            return os.pread(self._open[file], size, 0) if file in self._open else read_value(file)
        except OSError:  # The cgroup has been removed.
            return b""

    def _read_used(self, path: str) -> int | None:
        data = self._read_start(self._mount + path + self._file)
        return int(data.removeprefix(b"usage_usec ").partition(b"\n")[0]) if data else None
