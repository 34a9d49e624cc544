"""What the kernel shows of a container and of its neighbours, and the advice that is made from that."""

import operator
from collections.abc import Mapping
from enum import StrEnum
from typing import Self

from msgspec import Struct
from msgspec.structs import astuple

from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.settings import Setting


class _Sums(Struct, frozen=True, gc=False, omit_defaults=True):
    def __add__(self, other: Self) -> Self:
        return type(self)(*map(operator.add, astuple(self), astuple(other)))

    def __sub__(self, earlier: Self) -> Self:
        return type(self)(*map(operator.sub, astuple(self), astuple(earlier)))


class CpuCounters(_Sums, frozen=True):
    """One cgroup's cpu.stat. The kernel counts periods only while the cgroup has a quota and is not idle."""

    used: float = 0  # seconds
    periods: int = 0
    throttled: int = 0
    throttled_seconds: float = 0  # summed over CPUs


class Counters(_Sums, frozen=True):
    """A container's counters at one time, or what they have gained in some time.

    The `_wait` fields are seconds from the kernel's pressure files (PSI). Each is a mean over the CPUs on which the
    container had work, and is 0 without those files.
    """

    seconds: float  # since the boot, or for how long the container ran
    own: CpuCounters = CpuCounters()
    pod: CpuCounters = CpuCounters()
    cpu_wait: float = 0  # It includes the time spent throttled.
    memory_wait: float = 0
    io_wait: float = 0
    refaulted: int = 0  # bytes that were evicted or swapped out, and then read again
    max_hits: int = 0  # times that the container or its pod reached memory.max
    high_hits: int = 0  # the same for memory.high
    oom_kills: int = 0
    io_operations: int = 0
    io_bytes: int = 0


class Bounds(Struct, frozen=True, gc=False, omit_defaults=True):
    """What limits a container in the kernel. 0 stands for no limit, and for a figure that the kernel does not give."""

    quota: float = 0  # CPUs
    period: float = 0.1  # seconds
    has_burst: bool = False  # of a whole quota
    pod_quota: float = 0
    pod_period: float = 0.1
    threads: int = 0
    memory_high: int = 0
    has_memory_min: bool = False


class Threads(Struct, frozen=True):
    """A cgroup's threads at one moment."""

    runnable: int = 0
    cpus: CpuSet = EMPTY  # where the runnable ones may run, or all of them if none is runnable


class Use(Struct, frozen=True, gc=False):
    """What a pod or a host unit has used."""

    cpu: float = 0  # seconds
    memory: int = 0  # bytes, page cache included
    disks: Mapping[str, tuple[float, float]] = {}  # bytes and operations, by MAJOR:MINOR


class Problem(StrEnum):
    BURSTS = "bursts"
    SLOW_START = "slow-start"
    CPU_LIMIT = "cpu-limit"
    NEIGHBOURS = "neighbours"
    RECLAIM = "reclaim"
    MEMORY_LIMIT = "memory-limit"
    OOM_KILL = "oom-kill"
    DISK = "disk"
    UNEXPLAINED = "unexplained"
    IDLE_GRANT = "idle-grant"


_NEEDS_PRESSURE = "the kernel's pressure files, which need cgroup v2 and, on RHEL, psi=1 on the kernel's command line"
# Why a node may be unable to judge each cause.
NOT_JUDGED = {
    **dict.fromkeys((Problem.NEIGHBOURS, Problem.DISK, Problem.UNEXPLAINED), f"it needs {_NEEDS_PRESSURE}"),
    **dict.fromkeys(
        (Problem.RECLAIM, Problem.MEMORY_LIMIT),
        f"at most the page cache that is read again shows without {_NEEDS_PRESSURE}",
    ),
    Problem.OOM_KILL: "a kill that ends a container shows only on cgroup v2, with the container in its pod's cgroup",
}


def resource_of(cause: str) -> str:
    """The causes of one resource exclude each other, so a container has at most one verdict for each."""
    if cause in (Problem.RECLAIM, Problem.MEMORY_LIMIT, Problem.OOM_KILL):
        return "memory"
    return "disk" if cause in (Problem.DISK, Problem.UNEXPLAINED) else "cpu"


class Culprit(Struct, frozen=True):
    """Who probably causes the harm. The counters cannot prove it."""

    kind: str  # "pod", "unit" or "steal time"
    evidence: str
    name: str = ""  # NAMESPACE/NAME for a pod; empty if only its UID is known
    uid: str = ""

    def __str__(self) -> str:
        if self.kind == "pod":
            return f"the pod {self.name or f'with UID {self.uid}'}, which {self.evidence}"
        return (
            f"the host unit {self.name}, which {self.evidence}" if self.name else f"{self.kind}, which {self.evidence}"
        )


class Advice(Struct, frozen=True, rename="camel"):
    namespace: str
    pod: str
    container: str
    cause: str  # a Problem, unless the daemon is of a later release than its reader
    severity: float  # the share of the measured time that it was held up, from 0 to 1
    evidence: str
    cure: str
    # What a rule would set. It is empty if the cure is not a setting of ours, or if this node would not give it.
    settings: dict[Setting, str] = {}
    # The same as annotations, if the config lets the pod ask for it.
    annotations: dict[str, str] = {}
    culprits: tuple[Culprit, ...] = ()  # the likeliest first

    def rank(self, is_batch: bool) -> tuple[int, float]:
        """Sorts by harm. Batch work is meant to take all the CPU time that it can get, and so always wants more."""
        tiers = {Problem.OOM_KILL.value: 0, Problem.IDLE_GRANT.value: 3}
        return tiers.get(self.cause, 2 if is_batch else 1), -self.severity


class Finding(Advice, frozen=True):
    """Advice as a pod's condition holds it. The times are in UTC, as the Kubernetes API writes them."""

    since: str = ""
    until: str | None = None  # None while it goes on
    settings_changed: bool = False  # whether that is what ended it, so that it may yet come back
    # The evidence from the other side of a change of settings: `after` once it has ended, and `before` if it goes on.
    before: str = ""
    after: str = ""
