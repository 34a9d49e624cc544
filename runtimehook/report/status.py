"""What each container should have beside what the kernel holds. It reads the records, so it needs no daemon."""

from collections import defaultdict

from msgspec import Struct
from msgspec.structs import replace

from runtimehook.host.cgroup.usage import UsageReader
from runtimehook.host.machine import Host
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.details import SettingRow
from runtimehook.model.errors import OperatorError, quote, suggest
from runtimehook.model.figures import Usage
from runtimehook.model.node import Topology
from runtimehook.model.records import ContainerRecord, DaemonRecord, PodRecord
from runtimehook.model.settings import NOTHING, Setting, Values
from runtimehook.model.workload.pods import State
from runtimehook.plan.compare import differences
from runtimehook.plan.cpus.devices import nodes_of
from runtimehook.plan.cpus.pools import pool_kind
from runtimehook.policy.rules import Match
from runtimehook.report.occupants import Occupants, occupants
from runtimehook.report.rows import setting_rows, text_of, with_shared_pool
from runtimehook.store.records import Saved


class StatusRow(SettingRow, rename="camel"):
    """`state` is ok, differs, refused, skipped, observed, waiting (held back), or given (no cgroup to read)."""

    kernel: str | None


class ContainerStatus(Struct, rename="camel"):
    name: str
    id: str
    state: str
    late: bool
    ignored_by: str
    cgroup: dict[str, str] | None
    exclusive_cpus: str
    settings: dict[Setting, StatusRow]
    memory_protected: int | None
    periods: int | None
    throttled_periods: int | None
    throttled_seconds: float | None
    rules: dict[str, str]
    warnings: tuple[str, ...]
    waiting_resize: str = ""
    held_back: str = ""  # why `require` keeps it from running
    # Only for a container with exclusive CPUs, when its pod is named.
    on_its_cpus: Occupants | None = None
    borrowed_seconds: float | None = None  # the least CPU time above its limit, as last reported


class PodStatus(Struct, rename="camel"):
    namespace: str
    name: str
    id: str
    qos_class: str | None
    outside_pod_cgroup: bool
    repaired: bool
    containers: list[ContainerStatus]


class NumaMap(Struct, rename="camel"):
    node: int
    cores: list[dict[int, str]]  # each CPU's owner


class PoolStatus(Struct, rename="camel"):
    name: str
    kind: str  # open, fenced or elastic
    cpus: str  # for an elastic pool with members, as the kernel has them
    max_cpus: str


class DeviceStatus(Struct, rename="camel"):
    """A device that a device plugin offers, or that a container with exclusive CPUs has."""

    name: str
    resource: str
    numa_nodes: str  # empty if they are unknown
    container: str = ""  # NAMESPACE/POD/CONTAINER, if that has exclusive CPUs
    exclusive_cpus: str = ""
    locality: str = ""  # of those CPUs: near, far or unknown


class Status(Struct, rename="camel"):
    daemon_running: bool
    frontend: str
    mode: str
    config_hash: str
    config_error: str
    damaged_records: list[str]
    pods: list[PodStatus]
    cpus: list[NumaMap]
    node_group: str = ""
    pools: list[PoolStatus] = []
    node_group_error: str = ""
    api_error: str = ""  # why requests to the API server fail
    devices: list[DeviceStatus] = []
    # The containers that the runtime lists but cannot describe, each with the CPUs that are kept for it.
    undescribed: dict[str, str] = {}
    resource_rules: int = 0  # that are in force
    rule_problems: dict[str, str] = {}
    rules_note: str = ""
    borrowed_seconds: dict[str, float] = {}  # by namespace, of the containers that run now

    @property
    def fine(self) -> bool:
        present = (one for pod in self.pods for one in pod.containers if one.state != State.EXITED)
        rows = (row for one in present for row in one.settings.values())
        held_back = any(one.held_back for pod in self.pods for one in pod.containers)
        errors = self.config_error, self.node_group_error, self.api_error, self.rule_problems
        sound = self.daemon_running and not (any(errors) or held_back)
        return sound and not any(row.state in ("differs", "refused") for row in rows)


def status(host: Host, saved: Saved, running: bool, wanted: str | None, with_rules: bool = True) -> Status:
    """Without `with_rules`, no container says which rules match it: that grows with rules times containers."""
    daemon = saved.daemon or DaemonRecord(1, "", "")
    records = sorted(saved.pods.values(), key=lambda record: str(record.pod))
    chosen = [record for record in records if wanted in (None, str(record.pod), record.pod.name)]
    if wanted and not chosen:
        hint = suggest(wanted, [str(record.pod) for record in records]) if 0 < len(records) < 500 else ""
        raise OperatorError(f"there is no record of a pod called {quote(wanted)}", hint)
    matches = {rule.name: Match.of_record(rule) for rule in daemon.rules} if with_rules else {}
    pods = [_pod(host, record, daemon, matches) for record in chosen]
    for pod, record in zip(pods, chosen, strict=True) if wanted else ():
        _add_occupants(host, pod, record, saved.daemon.unmovable if saved.daemon else frozenset())
    pools = {name: _pool_cpus(host, name, records) or cpus for name, cpus in daemon.pools.items()}
    return Status(
        daemon_running=running,
        frontend=daemon.frontend,
        mode=daemon.mode,
        config_hash=daemon.config_digest,
        config_error=daemon.config_error,
        damaged_records=list(map(str, saved.damaged)),
        pods=pods,
        cpus=_cpu_map(host.topology(), replace(daemon, pools=pools), records),
        node_group=daemon.node_group,
        node_group_error=daemon.group_error,
        api_error=daemon.api_error,
        devices=_devices(host.topology(), daemon, records),
        undescribed={name: str(cpus) for name, cpus in daemon.undescribed.items()},
        resource_rules=sum(rule.is_object for rule in daemon.rules),
        rule_problems=daemon.rule_problems,
        rules_note=daemon.rules_note,
        borrowed_seconds=_borrowed(pods),
        pools=[
            PoolStatus(name, pool_kind(name, daemon.fenced, daemon.elastic), str(pools[name]), str(most))
            for name, most in sorted(daemon.pools.items())
        ],
    )


def _borrowed(pods: list[PodStatus]) -> dict[str, float]:
    sums: defaultdict[str, float] = defaultdict(float)
    for pod in pods:
        for one in pod.containers:
            if one.borrowed_seconds is not None and one.state != State.EXITED:
                sums[pod.namespace] += one.borrowed_seconds
    return dict(sums)


def _devices(topology: Topology, daemon: DaemonRecord, records: list[PodRecord]) -> list[DeviceStatus]:
    rows = []
    holders = [(record.pod, one) for record in records for one in record.containers if one.grant]
    for pod, one in holders:
        who, used = f"{pod}/{one.container.name}", nodes_of(topology, one.grant)
        for device in one.container.devices.found if one.container.devices else ():
            locality = "unknown" if not device.nodes else "near" if device.nodes & used else "far"
            rows.append(DeviceStatus(device.name, device.resource, str(device.nodes), who, str(one.grant), locality))
    shown = {(row.resource, row.name) for row in rows}
    others = (one for one in daemon.devices if (one.resource, one.name) not in shown)
    return [*rows, *(DeviceStatus(one.name, one.resource, str(one.nodes)) for one in others)]


def _pool_cpus(host: Host, name: str, records: list[PodRecord]) -> CpuSet:
    """Where an elastic pool's members are."""
    members = (one for pod in records for one in pod.containers if one.elastic and one.state.live and one.sent.cpuset)
    own = (one.cgroup for one in members if one.outcomes[Setting.CPUSET].asked.partition(":")[2].strip() == name)
    return CpuSet.union(host.cgroups.read(cgroup, [Setting.CPUSET]).cpuset or EMPTY for cgroup in own if cgroup)


def _pod(host: Host, record: PodRecord, daemon: DaemonRecord, matches: dict[str, Match]) -> PodStatus:
    pod, outside = record.pod, bool(record.placement and record.placement.misplaces(record.pod))
    records = (with_shared_pool(one, host.topology(), record.placement, daemon.closed) for one in record.containers)
    containers = [_container(host, one, daemon.mode == "observe") for one in records]
    for one in containers:
        one.rules = one.rules or {name: match.miss(pod, one.name) for name, match in matches.items()}
    return PodStatus(pod.namespace, pod.name, pod.id, pod.qos, outside, record.repaired, containers)


def _add_occupants(host: Host, pod: PodStatus, record: PodRecord, unmovable: frozenset[str]) -> None:
    for index, one in enumerate(pod.containers):
        if one.exclusive_cpus and (cgroup := record.containers[index].cgroup) and one.state != State.EXITED:
            owners = [other.id for other in pod.containers if other.exclusive_cpus == one.exclusive_cpus and other.id]
            found = occupants(host, CpuSet.parse(one.exclusive_cpus), cgroup, owners, unmovable)
            rows, row = dict(one.settings), one.settings.get(Setting.CPU_ISOLATION)
            if row and row.state == "ok" and found.leak:
                rows[Setting.CPU_ISOLATION] = replace(row, state="differs", reason=found.leak)
            pod.containers[index] = replace(one, settings=rows, on_its_cpus=found)


def _faults(record: ContainerRecord, kernel: Values, usage: Usage) -> dict[Setting, str]:
    wanted = record.wanted
    if record.ceiling:  # Any quota between the limit and the ceiling is right.
        least = wanted.cpu_quota or record.container.resources.quota
        wanted = replace(wanted, cpu_quota=max(least, min(kernel.cpu_quota or 0, record.ceiling)))
    faults = record.obstacles | differences(wanted, kernel, record.elastic)
    if record.ceiling and (why := faults.get(Setting.CPU_QUOTA) or record.problems.get(Setting.CPU_QUOTA)):
        faults[Setting.ELASTIC_CPU_QUOTA] = why
    if Setting.MEMORY_MIN not in faults and (usage.protected or 0) < (record.wanted.memory_min or 0):
        faults[Setting.MEMORY_MIN] = "not in effect: an ancestor holds less"
    return faults


def _rows(record: ContainerRecord, kernel: Values, usage: Usage | None, observing: bool) -> dict[Setting, StatusRow]:
    """Compares each setting with the kernel. `usage` is None where the container has no cgroup to read."""
    faults = _faults(record, kernel, usage) if usage else record.problems
    if record.ceiling:
        kernel |= Values.of({Setting.ELASTIC_CPU_QUOTA: kernel.cpu_quota})
    rows = {}
    for setting, row in setting_rows(record).items():
        state, reason = row.state, row.reason
        if not observing and (fault := faults.get(setting)):
            state, reason = "differs", record.problems.get(setting, fault)
        elif state == "given":
            state = "observed" if observing else "waiting" if record.held_back else "ok" if usage else "given"
        in_kernel = text_of(kernel.get(setting), setting)
        rows[setting] = StatusRow(state, row.asked, row.wanted, row.source, reason, row.required, in_kernel)
    return rows


def _container(host: Host, record: ContainerRecord, observing: bool) -> ContainerStatus:
    cgroup = record.cgroup if record.state.live else None
    usage = UsageReader(host.cgroups).read(cgroup) if cgroup else None
    rows = _rows(record, host.cgroups.read(cgroup, Setting) if cgroup and usage else NOTHING, usage, observing)
    exited = cgroup is not None and usage is None
    usage = usage or Usage()
    return ContainerStatus(
        name=record.container.name,
        id=record.container.id,
        state=State.EXITED if exited else record.state,
        late=record.late,
        ignored_by=record.ignored_by,
        cgroup=cgroup.paths if cgroup else None,
        exclusive_cpus=str(record.grant),
        settings=rows,
        memory_protected=usage.protected,
        periods=usage.periods,
        throttled_periods=usage.throttled_periods,
        throttled_seconds=usage.throttled_seconds,
        rules=record.rules,
        warnings=record.warnings,
        waiting_resize=record.waiting_resize,
        held_back=record.held_back,
        borrowed_seconds=record.borrowing.seconds if record.borrowing else None,
    )


def _cpu_map(topology: Topology, daemon: DaemonRecord, records: list[PodRecord]) -> list[NumaMap]:
    owners: list[tuple[str, CpuSet]] = [
        ("isolated", topology.isolated),
        ("reserved", daemon.reserved),
        *((f"pool:{name}", cpus) for name, cpus in daemon.pools.items()),
        *((f"{pod.pod}/{one.container.name}", one.grant) for pod in records for one in pod.containers),
    ]
    owner = {cpu: name for name, cpus in owners for cpu in cpus}
    return [
        NumaMap(
            node, [{cpu: owner.get(cpu, "shared") for cpu in core.cpus} for core in topology.cores if core.node == node]
        )
        for node in sorted({core.node for core in topology.cores})
    ]
