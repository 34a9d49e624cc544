"""Measures how busy the CPUs were between two readings, and how much of that load came from given cgroups."""

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path

from runtimehook.host.cgroup.hierarchy import Cgroups, CgroupsV2
from runtimehook.host.files import read_value
from runtimehook.model.cpuset import EMPTY, CpuSet

_TICKS = os.sysconf("SC_CLK_TCK")
_MAX_OPEN = 256  # well within the usual limit of 1,024 descriptors
_LINE = 256  # more bytes than a CPU's line in /proc/stat has
_IDLE = rb" +\d+ \d+ \d+ (\d+) (\d+)"
_TOTAL = re.compile(b"cpu" + _IDLE)
_clock = time.monotonic


class _Counted:
    """The CPUs whose idle time counts.

    That is the kernel's total less the other CPUs' lines, because parsing every line costs more than a whole sample.
    """

    def __init__(self, cpus: CpuSet, online: CpuSet) -> None:
        self.key, self.count = (cpus.bits, online.bits), len(cpus)
        numbers = b"|".join(b"%d" % cpu for cpu in online - cpus)
        self._apart = re.compile(rb"\ncpu(?:%b)%b" % (numbers, _IDLE)) if numbers else None

    def idle_seconds(self, stat: bytes) -> float | None:
        if not (total := _TOTAL.match(stat)):
            return None
        ticks = int(total[1]) + int(total[2])
        for idle, iowait in self._apart.findall(stat) if self._apart else ():
            ticks -= int(idle) + int(iowait)
        return ticks / _TICKS


class LoadMeter:
    def __init__(self, root: Path, cgroups: Cgroups) -> None:
        self._stat, self._mount = f"{root}/proc/stat", cgroups.mount("cpuacct")
        self._file, self._per_second = ("/cpu.stat", 1e6) if isinstance(cgroups, CgroupsV2) else ("/cpuacct.usage", 1e9)
        self._open: dict[str, int] = {}
        self._terms: Mapping[str, int] = {}
        self._time = 0.0
        self._last_stat, self._counted = b"", _Counted(EMPTY, EMPTY)
        self._idle: float | None = None
        self._used: dict[str, int] = {}

    def others(self, cpus: CpuSet, online: CpuSet, terms: Mapping[str, int], theirs: CpuSet) -> float | None:
        """Returns how many of `cpus` were kept busy by work outside some cgroups, or None at the first reading.

        `terms` maps each cgroup's path to the sign with which its use counts. When a cgroup has just come or gone,
        its use is unknown, and all load on the CPUs `theirs` is put down to these cgroups.
        """
        if terms != self._terms:
            self.close()
            self._terms = terms
        now, stat = _clock(), self._read_start(self._stat, _LINE * (online.bits.bit_count() + 1))
        used = {path: total for path in terms if (total := self._read_used(path)) is not None} if terms else {}
        steady = used.keys() == self._used.keys()
        counted = cpus if steady else cpus - theirs
        if (counted.bits, online.bits) != self._counted.key:
            self._counted = _Counted(counted, online)
            self._idle = self._counted.idle_seconds(self._last_stat)
        seconds, idle_before, used_before = now - self._time, self._idle, self._used
        self._time, self._idle, self._used, self._last_stat = now, self._counted.idle_seconds(stat), used, stat
        if self._idle is None or idle_before is None or seconds <= 0:
            return None
        # The kernel times idleness exactly, and the rest only by sampling at each tick. Steal and interrupt time count
        # as busy on purpose: other workloads cannot use that time, so it must not pass for the idle buffer.
        idle = max(self._idle - idle_before, 0)  # The total can fall when a CPU goes offline.
        own = sum(terms[path] * (total - used_before[path]) for path, total in used.items()) if steady and used else 0
        return max(self._counted.count - (idle + max(own, 0) / self._per_second) / seconds, 0)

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
