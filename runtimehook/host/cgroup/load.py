"""Measures how busy the CPUs were between two readings, and how much of that load came from given cgroups."""

import os
import re
import time
from collections.abc import Mapping
from pathlib import Path

from runtimehook.host.cgroup.hierarchy import Cgroups, CgroupsV2
from runtimehook.host.files import read_value
from runtimehook.model.cpuset import CpuSet

_TICKS = os.sysconf("SC_CLK_TCK")
_MAX_OPEN = 256  # well within the usual limit of 1,024 descriptors
_IDLE = re.compile(rb"\ncpu(\d+) \d+ \d+ \d+ (\d+) (\d+)")
_TOTAL, _TOTAL_IDLE = -1, re.compile(rb"cpu +\d+ \d+ \d+ (\d+) (\d+)")
_clock = time.monotonic


class LoadMeter:
    def __init__(self, root: Path, cgroups: Cgroups) -> None:
        self._stat, self._mount = f"{root}/proc/stat", cgroups.mount("cpuacct")
        self._file, self._per_second = ("/cpu.stat", 1e6) if isinstance(cgroups, CgroupsV2) else ("/cpuacct.usage", 1e9)
        self._open: dict[str, int] = {}
        self._terms: Mapping[str, int] = {}
        self._time = 0.0
        self._idle: dict[int, int] = {}
        self._used: dict[str, int] = {}

    def busy(self, count: int) -> float | None:
        """Returns how many of all the node's `count` CPUs were busy, or None at the first reading.

        This reads only the kernel's total, at half the cost of `others`.
        """
        now, total, before = _clock(), _TOTAL_IDLE.match(self._read_start(self._stat)), self._idle.get(_TOTAL)
        seconds, self._time = now - self._time, now
        self._idle = {_TOTAL: int(total[1]) + int(total[2])} if total else {}
        if before is None or not total or seconds <= 0:
            return None
        return max(count - (self._idle[_TOTAL] - before) / _TICKS / seconds, 0)

    def others(self, cpus: CpuSet, terms: Mapping[str, int], theirs: CpuSet) -> float | None:
        """Returns how many of `cpus` were kept busy by work outside some cgroups, or None at the first reading.

        `terms` maps each cgroup's path to the sign with which its use counts. When a cgroup has just come or gone,
        its use is unknown, and all load on the CPUs `theirs` is put down to these cgroups.
        """
        if terms is not self._terms:
            self.close()
            self._terms = terms
        now, idle = _clock(), self._read_idle()
        used = {path: total for path in terms if (total := self._read_used(path)) is not None}
        seconds, idle_before, used_before = now - self._time, self._idle, self._used
        self._time, self._idle, self._used = now, idle, used
        if not idle_before or _TOTAL in idle_before or seconds <= 0:
            return None
        steady = used.keys() == used_before.keys()
        counted = [cpu for cpu in (cpus if steady else cpus - theirs) if cpu in idle and cpu in idle_before]
        # The kernel times idleness exactly, and the rest only by sampling at each tick. Steal and interrupt time count
        # as busy on purpose: other workloads cannot use that time, so it must not pass for the idle buffer.
        busy = len(counted) - sum(idle[cpu] - idle_before[cpu] for cpu in counted) / _TICKS / seconds
        own = sum(terms[path] * (total - used_before[path]) for path, total in used.items()) if steady else 0
        return max(busy - max(own, 0) / self._per_second / seconds, 0)

    def _read_idle(self) -> dict[int, int]:
        return {int(cpu): int(idle) + int(iowait) for cpu, idle, iowait in _IDLE.findall(read_value(self._stat))}

    def close(self) -> None:
        while self._open:
            os.close(self._open.popitem()[1])

    def _read_start(self, file: str) -> bytes:
        """Keeps the file open, because an open costs twice as much as a read."""
        try:
            if file not in self._open and len(self._open) < _MAX_OPEN:
                self._open[file] = os.open(file, os.O_RDONLY)
            return os.pread(self._open[file], 128, 0) if file in self._open else read_value(file)
        except OSError:  # The cgroup has been removed.
            return b""

    def _read_used(self, path: str) -> int | None:
        data = self._read_start(self._mount + path + self._file)
        return int(data.removeprefix(b"usage_usec ").partition(b"\n")[0]) if data else None
