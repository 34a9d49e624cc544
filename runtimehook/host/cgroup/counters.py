"""Reads the counters that show whether a container is held up. The daemon samples them, so this is kept cheap."""

import errno
import mmap
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from runtimehook.host.cgroup.hierarchy import Cgroups, CgroupsV2
from runtimehook.host.files import read_table, read_value
from runtimehook.model.advice import Bounds, Counters, CpuCounters, Use
from runtimehook.model.cgroups import V2, Cgroup
from runtimehook.model.quantity import UNLIMITED
from runtimehook.model.settings import NOTHING, Setting, Values
from runtimehook.model.workload.resources import DEFAULT_PERIOD

# Before Linux 5.9 there was one counter, with no suffix, and it counted only file pages.
_REFAULTS = re.compile(rb"\nworkingset_refault(?:_file|_anon)? (\d+)")
_DISK = re.compile(rb"(\d+:\d+) rbytes=(\d+) wbytes=(\d+) rios=(\d+) wios=(\d+)")
_CPU_TIME = re.compile(rb"\ncpu(\d+) \d+ \d+ \d+ (\d+) (\d+) \d+ \d+ (\d+)")
_V1_LIMIT_HITS = ("failcnt", "memsw.failcnt")
_BANDWIDTH = (Setting.CPU_QUOTA, Setting.CPU_PERIOD, Setting.CPU_BURST)
_TICKS = os.sysconf("SC_CLK_TCK")
_TOTAL = re.compile(rb"total=(\d+)")


def now() -> float:
    """Returns the seconds since boot, on the clock that a container's start time is measured with."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def read_pressure(path: str) -> list[float]:
    """Returns a PSI file's total seconds for `some` and, if it has that line, `full`. Without PSI it returns []."""
    try:
        return [int(total) / 1e6 for total in _TOTAL.findall(read_value(path))]
    except OSError as error:
        if error.errno == errno.EOPNOTSUPP:  # Older kernels have the files even when PSI is off.
            return []
        raise


def has_pressure(cgroups: Cgroups, cgroup: Cgroup) -> bool:
    return isinstance(cgroups, CgroupsV2) and bool(read_pressure(f"{cgroups.directory(cgroup, V2)}/cpu.pressure"))


def read_counters(cgroups: Cgroups, cgroup: Cgroup, pod: Cgroup | None) -> Counters | None:
    """Samples a container, or returns None if its cgroup is gone. `pod` is the pod's cgroup, if that contains it."""
    memory, above = cgroups.directory(cgroup, "memory"), cgroups.directory(pod, "memory") if pod else None
    refaults = _REFAULTS.findall(b"\n" + read_value(f"{memory}/memory.stat")) if memory else []
    if isinstance(cgroups, CgroupsV2):
        found = _only_on_v2(memory or "", above)
    else:
        # kubelet gives memory and swap together the same limit, and the kernel tries that one first.
        files = (f"{folder}/memory.{name}" for folder in (memory, above) if folder for name in _V1_LIMIT_HITS)
        kills = read_table(f"{memory}/memory.oom_control").get("oom_kill", 0) if memory else 0
        found = Counters(0, max_hits=sum(int(read_value(file) or 0) for file in files), oom_kills=kills)
    # This is read last. If the cgroup has gone meanwhile, the other counters have read as 0.
    if (own := read_cpu(cgroups, cgroup)) is None:
        return None
    of_pod = (read_cpu(cgroups, pod) if pod else None) or CpuCounters()
    return found + Counters(now(), own, of_pod, refaulted=sum(map(int, refaults)) * mmap.PAGESIZE)


def _only_on_v2(folder: str, pod: str | None) -> Counters:
    cpu, memory, io = (read_pressure(f"{folder}/{one}.pressure") or [0] for one in ("cpu", "memory", "io"))
    # A pod's memory.events would include its other containers' events.
    own, above = read_table(f"{folder}/memory.events"), read_table(f"{pod}/memory.events.local") if pod else {}
    disks = _disks(folder).values()
    return Counters(
        0,
        # `some` also counts a container's threads that wait for each other. `full`, from Linux 5.13, does not.
        cpu_wait=cpu[-1],
        memory_wait=memory[0],
        io_wait=io[0],
        max_hits=own.get("max", 0) + above.get("max", 0),
        high_hits=own.get("high", 0) + above.get("high", 0),
        oom_kills=own.get("oom_kill", 0),
        io_operations=sum(operations for _, operations in disks),
        io_bytes=sum(size for size, _ in disks),
    )


def _disks(folder: str) -> dict[str, tuple[int, int]]:
    rows = _DISK.findall(read_value(f"{folder}/io.stat"))
    return {
        disk.decode(): (int(read) + int(wrote), int(reads) + int(writes)) for disk, read, wrote, reads, writes in rows
    }


def read_kills(cgroups: Cgroups, cgroup: Cgroup) -> tuple[int, int]:
    """Returns the OOM kills in a cgroup and below it, also in children that have gone, and its peak use in bytes."""
    folder = cgroups.directory(cgroup, "memory")
    return read_table(f"{folder}/memory.events").get("oom_kill", 0), int(read_value(f"{folder}/memory.peak") or 0)


def read_use(cgroups: Cgroups, path: str) -> Use:
    """Reads a cgroup of v2."""
    folder = cgroups.mount(V2) + path
    used = read_table(f"{folder}/cpu.stat").get("usage_usec", 0) / 1e6
    return Use(used, int(read_value(f"{folder}/memory.current") or 0), _disks(folder))


def read_cpu_times(root: Path) -> dict[int, tuple[float, float]]:
    """Returns the seconds that each CPU has been idle, and that a hypervisor has kept it from running."""
    rows = _CPU_TIME.findall(read_value(f"{root}/proc/stat"))
    return {int(cpu): ((int(idle) + int(iowait)) / _TICKS, int(steal) / _TICKS) for cpu, idle, iowait, steal in rows}


def _finite(limit: int | None) -> int:
    return 0 if limit is None or limit == UNLIMITED else limit


def read_bounds(cgroups: Cgroups, cgroup: Cgroup, pod: Cgroup | None) -> Bounds:
    def bandwidth(values: Values) -> tuple[float, float]:
        period = values.cpu_period or DEFAULT_PERIOD
        return _finite(values.cpu_quota) / period, period / 1e6

    own = cgroups.read(cgroup, (*_BANDWIDTH, Setting.MEMORY_MIN, Setting.MEMORY_HIGH))
    pids = cgroups.directory(cgroup, "pids")
    return Bounds(
        *bandwidth(own),
        own.amount(Setting.CPU_BURST) >= (own.cpu_quota or UNLIMITED),
        *bandwidth(cgroups.read(pod, _BANDWIDTH) if pod else NOTHING),
        int(read_value(f"{pids}/pids.current") or 0) if pids else 0,
        _finite(own.memory_high),
        bool(own.memory_min),
    )


class CpuStat(NamedTuple):
    """A cgroup's CPU accounting, with times in seconds. A figure that the kernel does not report is None."""

    has_file: bool
    used: float | None
    periods: int | None
    throttled: int | None
    throttled_seconds: float | None
    bursts: int | None
    burst_seconds: float | None


def read_cpu_stat(cgroups: Cgroups, cgroup: Cgroup) -> CpuStat:
    """Reads cpu.stat. Under crun either of two levels can throttle, and the one that did so more often is returned."""
    folder = cgroups.directory(cgroup, "cpu")
    stat = read_table(f"{folder}/cpu.stat") if folder else {}
    if stat and cgroup.inner:
        stat = max(stat, read_table(f"{folder}/{cgroup.inner}/cpu.stat"), key=lambda one: one.get("nr_throttled", 0))

    def seconds(name: str) -> float | None:
        """cgroup v2 reports NAME_usec in microseconds, and v1 reports NAME_time in nanoseconds."""
        micro, nano = stat.get(f"{name}_usec"), stat.get(f"{name}_time")
        return micro / 1e6 if micro is not None else None if nano is None else nano / 1e9

    used = seconds("usage")
    if not isinstance(cgroups, CgroupsV2) and (account := cgroups.directory(cgroup, "cpuacct") or folder):
        used = int(text) / 1e9 if (text := read_value(f"{account}/cpuacct.usage")) else None
    periods, throttled, bursts = map(stat.get, ("nr_periods", "nr_throttled", "nr_bursts"))
    return CpuStat(bool(stat), used, periods, throttled, seconds("throttled"), bursts, seconds("burst"))


def read_cpu(cgroups: Cgroups, cgroup: Cgroup) -> CpuCounters | None:
    """Returns the cgroup's CPU counters, with 0 for any that is missing, or None if the cgroup has been removed."""
    if not (stat := read_cpu_stat(cgroups, cgroup)).has_file:
        return None
    return CpuCounters(stat.used or 0, stat.periods or 0, stat.throttled or 0, stat.throttled_seconds or 0)
