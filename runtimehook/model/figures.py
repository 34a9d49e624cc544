"""What the daemon counts, and the picture of the node that a scrape takes."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct, field

from runtimehook.model.cgroups import Cgroup

LATENCY_BUCKETS = (0.0001, 0.0005, 0.001, 0.005, 0.025, 0.1, 0.5, 1.0, 5.0, 30.0)


class Latency(Struct):
    # One count for each bucket, and one for all that is slower.
    counts: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BUCKETS) + 1))
    seconds: float = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(LATENCY_BUCKETS, seconds)] += 1
        self.seconds += seconds


class Counts(Struct):
    calls: Counter[tuple[str, str]] = field(default_factory=Counter)  # by call and result
    latency: defaultdict[str, Latency] = field(default_factory=lambda: defaultdict(Latency))
    settings: Counter[tuple[str, str, str]] = field(default_factory=Counter)  # by setting, outcome and cause
    drift: Counter[str] = field(default_factory=Counter)  # by kind of cgroup
    late: int = 0
    preemptions: int = 0
    pool_resizes: Counter[tuple[str, str]] = field(default_factory=Counter)  # by pool and direction
    loan_changes: Counter[str] = field(default_factory=Counter)  # by the law's step
    borrowed: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # seconds, by namespace


class Measured(Struct, frozen=True):
    namespace: str
    pod: str
    container: str
    id: str
    cgroup: Cgroup
    isolation: int = 0  # the cpuIsolation that it was given
    ceiling_cpus: float | None = None
    borrowed_seconds: float | None = None


class Usage(Struct, frozen=True):
    """A container's figures from the kernel. One that it does not keep is None."""

    cpu_seconds: float | None = None
    periods: int | None = None
    throttled_periods: int | None = None
    throttled_seconds: float | None = None
    memory: int | None = None
    working_set: int | None = None
    memory_min: int | None = None
    # The least memory.min from the container up to the root.
    protected: int | None = None
    cpu_pressure_seconds: float | None = None
    memory_pressure_seconds: float | None = None
    refaults: int | None = None  # pages
    quota_cpus: float | None = None  # None also where there is no quota
    bursts: int | None = None
    burst_seconds: float | None = None


class PoolFigures(Struct, frozen=True):
    name: str
    kind: str
    cpus: int
    most_cpus: int
    members: int


class NodeFigures(Struct, frozen=True):
    rule_matches: Mapping[str, int]
    unmet: Mapping[str, int]  # containers, by setting
    free_cpus: int
    granted_cpus: int
    waiting: int
    changed: int
    contested: int
    outside_pod: int
    repaired: int
    containers: Sequence[Measured]
    isolated_cpus: int = 0
    held_back: Sequence[tuple[str, str, str]] = ()  # namespace, pod and container
    pools: Sequence[PoolFigures] = ()
    starting_up: int = 0
    lent: int = 0


class Figures(Struct, frozen=True):
    frontend: str
    mode: str
    config_digest: str
    config_valid: bool
    ready: bool
    tasks: int
    counts: Counts
    node: NodeFigures | None  # None until there is a usable config
    api_cause: str = ""  # why requests to the API server fail
    unusable_rules: int = 0
