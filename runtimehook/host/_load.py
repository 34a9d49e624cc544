"""How busy the CPUs have been between two readings, and how much of that some cgroups account for."""

import os
import time
from collections.abc import Mapping
from pathlib import Path

from runtimehook.host.cgroups import Cgroups, CgroupsV2
from runtimehook.host.files import read_text, read_value
from runtimehook.model.cpuset import CpuSet

_TICKS = os.sysconf("SC_CLK_TCK")
_clock = time.monotonic


class LoadMeter:
    def __init__(self, root: Path, cgroups: Cgroups) -> None:
        self._stat, self._v2 = root / "proc/stat", isinstance(cgroups, CgroupsV2)
        self._mount = cgroups.mount("cpuacct")
        self._time = 0.0
        self._idle: dict[int, int] = {}
        self._used: dict[str, float] = {}

    def others(self, cpus: CpuSet, terms: Mapping[str, int], theirs: CpuSet) -> float | None:
        """How many of the CPUs were kept busy by anything but the terms' cgroups. None: it takes one more reading.

        The use of a cgroup that has just come or gone is unknown. All load on `theirs` then counts as the terms'.
        """
        now, idle = _clock(), self._read_idle()
        used = {path: seconds for path in terms if (seconds := self._read_used(path)) is not None}
        seconds, idle_before, used_before = now - self._time, self._idle, self._used
        self._time, self._idle, self._used = now, idle, used
        if not idle_before or seconds <= 0:
            return None
        steady = used.keys() == used_before.keys()
        counted = [cpu for cpu in (cpus if steady else cpus - theirs) if cpu in idle and cpu in idle_before]
        # The kernel times idleness exactly, and the rest only by sampling at each tick.
        busy = len(counted) - sum(idle[cpu] - idle_before[cpu] for cpu in counted) / _TICKS / seconds
        own = sum(terms[path] * (total - used_before[path]) for path, total in used.items()) if steady else 0
        return max(busy - max(own, 0) / seconds, 0)

    def _read_idle(self) -> dict[int, int]:
        rows = (
            line.split(maxsplit=6) for line in (read_text(self._stat) or "").splitlines()[1:] if line.startswith("cpu")
        )
        return {int(row[0][3:]): int(row[4]) + int(row[5]) for row in rows}  # idle and iowait

    def _read_used(self, path: str) -> float | None:
        if self._v2:
            words = read_value(f"{self._mount}{path}/cpu.stat").split(maxsplit=2)  # usage_usec comes first
            return int(words[1]) / 1e6 if words else None
        return int(text) / 1e9 if (text := read_value(f"{self._mount}{path}/cpuacct.usage")) else None
