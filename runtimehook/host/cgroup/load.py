"""Measures how busy the CPUs were between two readings, and how much of that load came from given cgroups."""

import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from runtimehook.host.cgroup.hierarchy import Cgroups, CgroupsV2
from runtimehook.host.files import read_value
from runtimehook.model.cpuset import CpuSet

_TICKS = os.sysconf("SC_CLK_TCK")
_MAX_OPEN = 256  # well within the usual limit of 1,024 descriptors
_IDLE = re.compile(rb"\ncpu(\d+) \d+ \d+ \d+ (\d+) (\d+)")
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

    def others(self, cpus: CpuSet, terms: Mapping[str, int], theirs: CpuSet) -> float | None:
        """Returns how many of `cpus` were kept busy by work outside some cgroups, or None at the first reading.

        `terms` maps each cgroup's path to the sign with which its use counts. When a cgroup has just come or gone,
        its use is unknown, and all load on the CPUs `theirs` is put down to these cgroups.
        """
        if terms is not self._terms:
            self._keep_open(terms)
        now, idle = _clock(), self._read_idle()
        used = {path: total for path in terms if (total := self._read_used(path)) is not None}
        seconds, idle_before, used_before = now - self._time, self._idle, self._used
        self._time, self._idle, self._used = now, idle, used
        if not idle_before or seconds <= 0:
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
        self._keep_open({})

    def _keep_open(self, terms: Mapping[str, int]) -> None:
        """Keeps these cgroups' files open and closes all others, because an open costs twice as much as a read."""
        self._terms, paths = terms, terms.keys()
        for path in self._open.keys() - paths:
            os.close(self._open.pop(path))
        for path in islice(paths - self._open.keys(), _MAX_OPEN - len(self._open)):
            with suppress(OSError):
                self._open[path] = os.open(self._mount + path + self._file, os.O_RDONLY)

    def _read_used(self, path: str) -> int | None:
        try:
            data = (
                os.pread(self._open[path], 64, 0) if path in self._open else read_value(self._mount + path + self._file)
            )
        except OSError:  # The cgroup has been removed.
            return None
        return int(data.removeprefix(b"usage_usec ").partition(b"\n")[0]) if data else None
