"""What a manifest would get: the daemon's own policy and ledger, run on an otherwise empty node."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from runtimehook.host.cgroup.locate import is_sandboxed
from runtimehook.host.machine import Host
from runtimehook.manifests.parts import SKIPS_NODE_LABELS, parts_to_add, pinned_by_rule
from runtimehook.manifests.pods import ContainerSpec, PodSpec
from runtimehook.model.cgroups import NOT_ON_HOST, V2, Cgroup, Placement
from runtimehook.model.cluster import RESOURCE
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.details import SettingRow
from runtimehook.model.errors import Refused, quote, suggest
from runtimehook.model.node import Core, Node, NumaNode, Topology
from runtimehook.model.settings import Setting
from runtimehook.model.workload.annotations import DOMAIN
from runtimehook.model.workload.devices import Devices
from runtimehook.model.workload.pods import State
from runtimehook.plan.entries import Slot
from runtimehook.plan.ledger.ledger import Ledger
from runtimehook.plan.ledger.records import container_record
from runtimehook.policy.config import Config
from runtimehook.policy.resolve import needs_requests, settings_for
from runtimehook.report.rows import setting_rows, with_shared_pool

_GIB = 2**30
_ALL = CpuSet.parse("0-7")
EXAMPLE_NODE = Node(
    Topology(
        online=_ALL,
        present=_ALL,
        isolated=EMPTY,
        nodes=(NumaNode(0, CpuSet.parse("0-3"), 8 * _GIB), NumaNode(1, CpuSet.parse("4-7"), 8 * _GIB)),
        cores=tuple(Core(CpuSet.of([cpu, cpu + 1]), cpu // 4, cpu // 4, cpu // 4) for cpu in range(0, 8, 2)),
    ),
    memory=16 * _GIB,
)


class ExplainedContainer(Struct, rename="camel"):
    name: str
    starts: bool
    refusal: str
    ignored_by: str
    settings: dict[Setting, SettingRow]
    rules: dict[str, str]
    warnings: tuple[str, ...]


class ExplainedPod(Struct, rename="camel"):
    namespace: str
    name: str
    qos_class: str
    uses_api: bool
    containers: list[ExplainedContainer]
    origin: str = ""
    # What the pod needs so that it never runs off the CPUs that a rule requires, as a patch, and who would add it.
    parts_to_add: str = ""
    parts_note: str = ""


class Explanation(Struct, rename="camel"):
    node: str
    mode: str
    pods: list[ExplainedPod]
    node_group: str = ""
    passed_over: list[str] = []
    warnings: list[str] = []  # of keys that stand where they do nothing

    @property
    def fine(self) -> bool:
        containers = (container for pod in self.pods for container in pod.containers)
        faults = (c.warnings or any(row.state == "refused" for row in c.settings.values()) for c in containers)
        return not self.warnings and not any(faults)


def choose_node(host_root: Path, named: bool) -> tuple[Node, str]:
    """A laptop's CPUs and cgroups say nothing about a cluster, so anything but a node gives way to the example."""
    if not named and not (host_root / "var/lib/kubelet").is_dir() and not Host(host_root).kubelet.running():
        return EXAMPLE_NODE, "an example node"
    node = Host(host_root).node()
    if not (host_root / "sys/fs/cgroup").is_dir():  # a recorded topology
        node = Node(node.topology, node.memory, kubelet=node.kubelet)
    return node, f"the node at {host_root}"


def explain(config: Config, node: Node, node_name: str, specs: list[PodSpec], api: bool = True) -> Explanation:
    ledger = Ledger(node, config.limits, partial(settings_for, config))
    ledger.recovery.open()
    watched = api and config.watches_pods
    shape = f"CPUs {node.topology.online}, NUMA nodes {node.topology.mems}, cgroup v{2 if node.cgroup_v2 else 1}"
    pods = [
        _pod(ledger, config, as_seen(spec, watched, n), api and needs_requests(config, spec.pod))
        for n, spec in enumerate(specs)
    ]
    for spec, pod in zip(specs, pods, strict=True):
        for container in pod.containers:
            if container.name in spec.pod.exclusive_cpus and not config.cluster.advertise:
                container.warnings += (f"no node offers {RESOURCE} unless the config has cluster.advertise",)
    return Explanation(f"{node_name} ({shape})", config.mode, pods, config.group)


def as_seen(spec: PodSpec, watched: bool, number: int) -> PodSpec:
    """Pods from several files need ids of their own. CRI carries no priority class and no extended resources."""
    pod = replace(spec.pod, id=str(number), cgroup_parent=f"{spec.pod.cgroup_parent}-{number}")
    return replace(spec, pod=pod if watched else replace(pod, watched=False, priority_class="", exclusive_cpus={}))


def start_pod(ledger: Ledger, spec: PodSpec, uses_api: bool) -> Iterator[tuple[ContainerSpec, Slot | None, str]]:
    """Creates a pod's containers in turn, as kubelet would. Yields each with its slot and with any refusal.

    A container has no slot if the pod has too many.
    """
    pod = spec.pod
    sandbox = ledger.add_sandbox(pod)
    placement = Placement(Cgroup({V2: pod.cgroup_parent}), inside_pod=True, has_burst=True)
    ledger.place(sandbox, NOT_ON_HOST if is_sandboxed(pod.handler) else placement)
    if uses_api:
        ledger.learn_requests(sandbox, spec.memory_requests())
    for one in spec.containers:
        refusal = ""
        try:
            finished = [slot for slot in sandbox.slots.values() if slot.run.state is State.EXITED]
            container = replace(one.container(spec.limits), id=f"{pod.id}/{one.name}", devices=Devices(unassigned=True))
            ledger.admission.admit(sandbox, container, finished)
        except Refused as error:
            refusal = str(error)
        yield one, (slot := sandbox.slots.get(one.name)), refusal
        if slot and one.finishes and not refusal:
            ledger.advance(slot, State.EXITED)


def _pod(ledger: Ledger, config: Config, spec: PodSpec, uses_api: bool) -> ExplainedPod:
    pod = spec.pod
    containers = [
        _container(ledger, config, slot, why) if slot else ExplainedContainer(one.name, False, why, "", {}, {}, ())
        for one, slot, why in start_pod(ledger, spec, uses_api)
    ]
    # A later container of a pod with pod-level resources changes what the earlier ones get.
    for index, shown in enumerate(containers):
        if (slot := ledger.sandboxes[pod.id].slots.get(shown.name)) and slot.run.state.live and not shown.refusal:
            containers[index] = _container(ledger, config, slot, "")
    _add_manifest_warnings(spec, containers)
    parts = _parts(config, spec, containers)
    return ExplainedPod(pod.namespace, pod.name, str(pod.qos), uses_api, containers, spec.origin, *parts)


def _parts(config: Config, spec: PodSpec, containers: list[ExplainedContainer]) -> tuple[str, str]:
    rows = {one.name: one.settings[Setting.CPUSET] for one in containers if Setting.CPUSET in one.settings}
    if not (patch := parts_to_add(spec.template.plain(), pinned_by_rule(rows))):
        return "", ""
    requiring = [rule for rule in config.index.matching(spec.pod) if rule.is_object and rule.require and rule.cpus]
    if any(not rule.match.node_labels for rule in requiring):
        return patch, "The chart's admission policy adds these parts. Where the cluster serves none, add them by hand"
    why = (
        SKIPS_NODE_LABELS if requiring else "the admission policy follows only a ResourceRule that requires its cpuset"
    )
    return patch, f"Add these parts by hand, because {why}"


def _add_manifest_warnings(spec: PodSpec, containers: list[ExplainedContainer]) -> None:
    """Adds the warnings that need the whole manifest, which the daemon never sees."""
    for one, shown in zip(spec.containers, containers, strict=True):
        if (count := spec.pod.exclusive_cpus.get(one.name)) and one.cpu_request not in (0, count * 1000):
            follows = f"the grant follows the CPU request of {one.cpu_request}m"
            shown.warnings += (f"{RESOURCE} is {count}, and {follows}; make them equal",)
    names = [one.name for one in spec.containers]
    for key in spec.pod.annotations:
        prefix, _, name = key.partition("/")
        if prefix.endswith(f".{DOMAIN}") and name not in names:
            containers[0].warnings += (f"the annotation {quote(key)} names no container; {suggest(name, names)}",)


def _container(ledger: Ledger, config: Config, slot: Slot, refusal: str) -> ExplainedContainer:
    rules = {rule.name: rule.match.miss(slot.sandbox.pod, slot.name) for rule in config.rules}
    record = container_record(ledger, slot)
    record = with_shared_pool(record, ledger.node.topology, slot.sandbox.placement, ledger.grants.supply.closed)
    return ExplainedContainer(
        slot.name, not refusal, refusal, record.ignored_by, setting_rows(record), rules, record.warnings
    )
