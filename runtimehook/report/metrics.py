"""The daemon's figures and each container's, in Prometheus's text format."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

from runtimehook import VERSION
from runtimehook.host.cgroup.hierarchy import Cgroups
from runtimehook.host.cgroup.usage import UsageReader
from runtimehook.model.cluster import ApiCause
from runtimehook.model.errors import printable
from runtimehook.model.figures import LATENCY_BUCKETS, Counts, Figures, Measured, NodeFigures
from runtimehook.model.settings import Setting

Kind = type[Counter] | type[Gauge]
_WHO = ("namespace", "pod", "container", "id")
_PER_CONTAINER: dict[str, tuple[Kind, str, str]] = {
    "cpu_seconds": (Counter, "cpu_usage_seconds", "CPU time used."),
    "periods": (Counter, "cpu_periods", "CFS periods in which the container ran."),
    "throttled_periods": (Counter, "cpu_throttled_periods", "CFS periods in which it was throttled."),
    "throttled_seconds": (Counter, "cpu_throttled_seconds", "Time for which it was throttled."),
    "memory": (Gauge, "memory_usage_bytes", "Memory in use, page cache included."),
    "working_set": (Gauge, "memory_working_set_bytes", "Memory in use, less inactive page cache."),
    "memory_min": (Gauge, "memory_min_bytes", "The container's own memory.min."),
    "protected": (Gauge, "memory_protected_bytes", "The least memory.min from the container up to the root."),
    "cpu_pressure_seconds": (Counter, "cpu_pressure_seconds", "Time in which some of its tasks waited for a CPU."),
    "memory_pressure_seconds": (Counter, "memory_pressure_seconds", "Time in which some waited for memory."),
    "refaults": (Counter, "memory_refaults", "Pages of its page cache that were evicted and read again."),
    "quota_cpus": (Gauge, "cpu_quota_cpus", "The CFS quota in force, in CPUs."),
    "bursts": (Counter, "cpu_bursts", "CFS periods in which it used more than its quota."),
    "burst_seconds": (Counter, "cpu_burst_seconds", "CPU time that it used above its quota."),
}
_PER_POOL = {
    "cpus": ("pool_cpus", "The CPUs that a pool has now."),
    "most_cpus": ("pool_max_cpus", "The most that it may have, beside today's grants."),
    "members": ("pool_members", "Containers that run in it."),
}


def _family(
    kind: Kind, name: str, text: str, labels: Sequence[str], rows: Iterable[tuple[Sequence[str], float]]
) -> Metric:
    family = kind(f"runtimehook_{name}", text, labels=labels)
    for values, number in rows:
        family.add_metric([printable(str(value)) for value in values], number)
    return family


def _one(kind: Kind, name: str, text: str, number: float) -> Metric:
    return _family(kind, name, text, (), [((), number)])


def _by(kind: Kind, name: str, text: str, label: str, numbers: Mapping[str, float]) -> Metric:
    return _family(kind, name, text, [label], (([key], number) for key, number in numbers.items()))


def _counted(counts: Counts) -> Iterator[Metric]:
    yield _family(Counter, "calls", "Calls that were decided.", ("call", "result"), counts.calls.items())
    latency = HistogramMetricFamily("runtimehook_call_duration_seconds", "Time added to a call.", labels=["call"])
    for call, one in counts.latency.items():
        bounds = [*map(str, LATENCY_BUCKETS), "+Inf"]
        latency.add_metric([call], list(zip(bounds, accumulate(one.counts), strict=True)), one.seconds)
    yield latency
    labels = ("setting", "outcome", "reason")
    yield _family(Counter, "settings", "Settings decided at a create.", labels, counts.settings.items())
    drift = {kind: counts.drift[kind] for kind in ("container", "ancestor", "partition", "pool")}
    yield _by(Counter, "drift", "Values that were found changed, and written again.", "kind", drift)
    yield _one(Counter, "late", "Containers that got their settings after they had started.", counts.late)
    yield _one(Counter, "preemptions", "Grants that were taken for a higher priority.", counts.preemptions)
    resizes = counts.pool_resizes.items()
    yield _family(Counter, "pool_resizes", "Times that an elastic pool grew or shrank.", ("pool", "direction"), resizes)
    steps = {step: counts.loan_changes[step] for step in ("cut", "take_back", "restore", "grow")}
    yield _by(Counter, "loan_changes", "Times that the loans of CPU quota changed.", "step", steps)


def _node(node: NodeFigures) -> Iterator[Metric]:
    unmet = {str(setting): node.unmet.get(setting, 0) for setting in Setting}
    yield _by(
        Gauge, "containers_unmet", "Containers for which a setting is refused or not in effect.", "setting", unmet
    )
    yield _one(Gauge, "exclusive_cpus_free", "CPUs that could be granted now.", node.free_cpus)
    yield _one(Gauge, "exclusive_cpus_granted", "CPUs that are granted.", node.granted_cpus)
    yield _one(Gauge, "isolated_cpus", "Granted CPUs that are closed to the host.", node.isolated_cpus)
    yield _one(Gauge, "containers_waiting", "Containers that run shared for want of exclusive CPUs.", node.waiting)
    yield _one(Gauge, "containers_changed", "Containers that hold a value other than kubelet's.", node.changed)
    yield _one(Gauge, "cgroups_contested", "Cgroups where another writer keeps undoing a value.", node.contested)
    yield _one(Gauge, "containers_starting_up", "Containers that have their start-up quota.", node.starting_up)
    yield _one(Gauge, "containers_lent", "Containers whose quota is above their limit on loan.", node.lent)
    for field, (name, text) in _PER_POOL.items():
        yield _family(
            Gauge, name, text, ("pool", "kind"), (((one.name, one.kind), getattr(one, field)) for one in node.pools)
        )
    pods = {"outside": node.outside_pod, "repaired": node.repaired}
    yield _by(Gauge, "mismatched_pods", "Pods that a cgroup driver mismatch affects.", "state", pods)


def _public(figures: Figures) -> Iterator[Metric]:
    """Any pod may read these, so no label here may hold a pod's or a rule's text."""
    about = (VERSION, figures.frontend, figures.mode, figures.config_digest)
    yield _family(Gauge, "info", "What is running.", ("version", "frontend", "mode", "config_hash"), [(about, 1)])
    yield _one(Gauge, "config_valid", "Whether the config file, as last read, is usable.", figures.config_valid)
    yield _one(Gauge, "rules_unusable", "ResourceRules whose latest version is not in force.", figures.unusable_rules)
    yield _one(Gauge, "ready", "Whether settings are being enforced.", figures.ready)
    yield _one(Gauge, "tasks", "Calls in flight and background jobs.", figures.tasks)
    failing = {cause.value: int(cause == figures.api_cause) for cause in ApiCause}
    yield _by(Gauge, "api_failing", "1 for the reason why requests to the API server fail.", "reason", failing)
    yield from _counted(figures.counts)
    if figures.node:
        yield from _node(figures.node)


def _named(node: NodeFigures, counts: Counts, cgroups: Cgroups) -> Iterator[Metric]:
    text = "CPU time used above the limit on loan, at the least."
    yield _by(Counter, "namespace_cpu_borrowed_seconds", text, "namespace", counts.borrowed)
    members = [(_who(one), one.borrowed_seconds or 0, one.ceiling_cpus) for one in node.containers if one.ceiling_cpus]
    yield _family(Counter, "container_cpu_borrowed_seconds", text, _WHO, (one[:2] for one in members))
    ceilings = ((who, cpus) for who, _, cpus in members)
    yield _family(Gauge, "container_cpu_ceiling_cpus", "The most CFS quota that it is lent, in CPUs.", _WHO, ceilings)
    yield _by(Gauge, "rule_matches", "Containers that a rule matches.", "rule", node.rule_matches)
    held_back = ((who, 1) for who in node.held_back)
    yield _family(Gauge, "container_held_back", "1 while `require` keeps it from running.", _WHO[:3], held_back)
    isolated = (one for one in node.containers if one.isolation and cgroups.exists(one.cgroup))
    holds = ((_who(c), cgroups.read(c.cgroup, [Setting.CPU_ISOLATION]).cpu_isolation == c.isolation) for c in isolated)
    yield _family(Gauge, "container_isolated", "Whether the kernel keeps the host off its CPUs.", _WHO, holds)


def _who(one: Measured) -> tuple[str, ...]:
    return one.namespace, one.pod, one.container, one.id[:13]


def _labels(one: Measured) -> str:
    escaped = (printable(value).replace("\\", "\\\\").replace('"', '\\"') for value in _who(one))
    return '{{container="{2}",id="{3}",namespace="{0}",pod="{1}"}} '.format(*escaped)


def _usage(containers: Sequence[Measured], cgroups: Cgroups) -> bytes:
    """prometheus_client would sort and escape a container's labels again for each series: most of a scrape's time."""
    reader, lines = UsageReader(cgroups), []
    read = [(_labels(one), usage) for one in containers if (usage := reader.read(one.cgroup))]
    for field, (kind, short_name, text) in _PER_CONTAINER.items():
        suffix, word = ("_total", "counter") if kind is Counter else ("", "gauge")
        name = f"runtimehook_container_{short_name}{suffix}"
        lines.append(f"# HELP {name} {text}\n# TYPE {name} {word}\n")
        lines += [f"{name}{labels}{float(n)}\n" for labels, usage in read if (n := getattr(usage, field)) is not None]
    return "".join(lines).encode()


class _Families(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def render_public(figures: Figures) -> bytes:
    """Returns the metrics that name no pod and no rule."""
    return generate_latest(_Families(_public(figures)))


def render(figures: Figures, cgroups: Cgroups) -> bytes:
    """Returns every metric. It reads the kernel, so it belongs in a thread."""
    if not (node := figures.node):
        return render_public(figures)
    return (
        render_public(figures)
        + generate_latest(_Families(_named(node, figures.counts, cgroups)))
        + _usage(node.containers, cgroups)
    )
