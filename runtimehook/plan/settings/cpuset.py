"""Which CPUs and memory nodes a container gets."""

from runtimehook.model.cgroups import Placement
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.errors import no_such_pool
from runtimehook.model.node import Node, Topology
from runtimehook.model.quantity import show_bytes
from runtimehook.model.settings import Cause, Setting, Settings
from runtimehook.model.wishes import Bound, Keyword, PodCpus, Pool
from runtimehook.model.workload.devices import Devices
from runtimehook.model.workload.pods import cpu_request
from runtimehook.plan.cpus.devices import cpus_near, distance, names, nodes_of
from runtimehook.plan.cpus.placing import Claim
from runtimehook.plan.draft import Draft, wish_for

SHARED_POOL = "the shared pool"


def usable_cpus(node: Node, placement: Placement | None) -> CpuSet:
    """Returns the CPUs on which a container runs when nobody sets its cpuset."""
    online = node.topology.online
    return online & placement.cpus or online if placement and placement.cpus else online


def every_cpu(topology: Topology) -> CpuSet:
    """Returns what stands for an empty cpuset on cgroup v2. No container runs on the `isolcpus` unless it asks to."""
    return topology.present - topology.isolated or topology.present


def usable_mems(node: Node, placement: Placement | None) -> CpuSet:
    return placement.mems if placement and placement.mems else node.topology.mems


def is_pod_wide(settings: Settings) -> bool:
    """Whether the grant that is asked for is one that all the pod's containers share."""
    ask = settings.asks.get(Setting.CPUSET)
    return ask is not None and (isinstance(ask.wish, PodCpus) or (isinstance(ask.wish, Bound) and ask.wish.exclusive))


def asks_for_grant(settings: Settings) -> bool:
    ask = settings.asks.get(Setting.CPUSET)
    return ask is not None and (ask.wish is Keyword.EXCLUSIVE or is_pod_wide(settings))


def depends_on_reserved(settings: Settings) -> bool:
    """Whether the CPUs that are asked for are chosen among those that kubelet has not reserved."""
    ask = settings.asks.get(Setting.CPUSET)
    return ask is not None and (isinstance(ask.wish, Pool) or asks_for_grant(settings))


def claim_of(draft: Draft, live: bool = True) -> Claim | None:
    settings = draft.settings
    if not asks_for_grant(settings) or not (wish := draft.wish(Setting.CPUSET)) or draft.node.no_grants:
        return None
    usable = usable_cpus(draft.node, draft.placement)
    if isinstance(wish, Bound):
        # The claim gets exactly the CPUs that the scheduler chose, or none. It is required, so nobody preempts it.
        return Claim(len(wish.cpus), wish.cpus & usable, settings.priority, required=True, exact=True)
    count = _requested(draft)
    whole = Setting.WHOLE_CORES in settings.asks and _wants_whole_cores(draft)
    rounding = -count % draft.node.topology.threads if whole else 0
    if isinstance(wish, PodCpus):
        priority, required, live, named = wish.priority, wish.required, True, sum(draft.pod.exclusive_cpus.values())
    else:
        priority, required = settings.priority, settings.requires_grant
        named = draft.pod.exclusive_cpus.get(draft.container.name, 0)
    devices, asks_near = draft.container.devices, bool(wish_for(settings, Setting.NEAR_DEVICES))
    near = cpus_near(draft.node.topology, devices.found) if devices else ()
    return Claim(
        count + rounding,
        usable,
        priority,
        required,
        live and not (asks_near and devices is None),  # A container that already runs waits for the lookup.
        near_devices=near,
        only_near=bool(near) and asks_near and Setting.NEAR_DEVICES in settings.require,
        movable=_is_movable(draft),
        whole_cores=whole,
        preferred=_beside_memory(draft),
        scheduled=named + rounding if named else 0,
        # A grant that a whole pod shares cannot be isolated.
        quiet=bool(wish_for(settings, Setting.CPU_ISOLATION)) and not is_pod_wide(settings),
    )


def _is_movable(draft: Draft) -> bool:
    """An isolated program may have pinned its threads, and a list in cpusetMems would not follow the CPUs."""
    mems = wish_for(draft.settings, Setting.CPUSET_MEMS)
    return not wish_for(draft.settings, Setting.CPU_ISOLATION) and not isinstance(mems, CpuSet)


def _chosen_mems(draft: Draft) -> CpuSet:
    """The NUMA nodes that kubelet's Memory Manager, or an earlier plugin, has chosen."""
    resources = draft.container.resources
    return (resources.values().cpuset_mems if resources.cpuset_mems else None) or EMPTY


def _beside_memory(draft: Draft) -> CpuSet:
    mems = _chosen_mems(draft)
    return CpuSet.union(node.cpus for node in draft.node.topology.nodes if node.id in mems) if mems else EMPTY


def _requested(draft: Draft) -> int:
    """How many exclusive CPUs are asked for, before any rounding."""
    wish = draft.settings.asks[Setting.CPUSET].wish
    if isinstance(wish, Bound):
        return len(wish.cpus)
    return wish.count if isinstance(wish, PodCpus) else cpu_request(draft.pod, draft.container.resources) // 1000


def _wants_whole_cores(draft: Draft) -> bool:
    """Whether to grant whole cores. An annotation may not round up to CPUs that its pod has not paid for."""
    ask = draft.settings.asks[Setting.WHOLE_CORES]
    return bool(ask.wish) and not (ask.capped and _requested(draft) % draft.node.topology.threads)


def confinement(draft: Draft) -> CpuSet:
    """Returns the CPUs to which this container is confined, of which grants must leave it at least one.

    The result is empty for a container that may use the whole shared pool, because `minSharedCPUs` protects that.
    """
    may_be_confined = Setting.CPUSET in draft.settings.asks or (draft.placement and draft.placement.cpus)
    if not may_be_confined or draft.settings.ignored_by or draft.obstacle(Setting.CPUSET):
        return EMPTY
    wish, topology = draft.wish(Setting.CPUSET), draft.node.topology
    usable = usable_cpus(draft.node, draft.placement)
    if isinstance(wish, Bound) and not wish.exclusive:
        wish = wish.cpus
    if isinstance(wish, CpuSet) and wish & usable:
        return wish & usable
    return EMPTY if usable == topology.online else usable - topology.isolated or usable


def give_cpus(draft: Draft) -> None:
    wish, closed = draft.wish(Setting.CPUSET), draft.supply.closed | draft.supply.granted
    usable = usable_cpus(draft.node, draft.placement)
    if isinstance(wish, CpuSet):
        _give_list(draft, wish, usable)
    elif isinstance(wish, Pool):
        _give_pool(draft, wish.name, usable)
    elif isinstance(wish, Bound) and (draft.node.no_grants or not wish.exclusive or not wish.cpus <= usable):
        _give_list(draft, wish.cpus, usable, draft.node.no_grants if wish.exclusive else "")
        draft.placed = Setting.CPUSET in draft.values
    elif (wish is Keyword.EXCLUSIVE or isinstance(wish, PodCpus)) and draft.node.no_grants:
        draft.refuse(Setting.CPUSET, draft.node.no_grants, Cause.UNSUPPORTED)
    elif wish is Keyword.EXCLUSIVE or isinstance(wish, Bound | PodCpus):
        _give_grant(draft)
    elif wish is Keyword.SHARED:
        draft.give(Setting.CPUSET, shared_pool(draft.node.topology, usable, closed))
    draft.follows_pod &= Setting.CPUSET not in draft.settings.asks
    if Setting.CPUSET in draft.values or draft.follows_pod or not closed or draft.obstacle(Setting.CPUSET):
        return
    if draft.pod_cpus:
        draft.outcomes.pop(Setting.CPUSET, None)
        draft.imply(Setting.CPUSET, draft.pod_cpus, "its pod's exclusive CPUs")
    else:
        pool = shared_pool(draft.node.topology, usable, closed)
        draft.imply(Setting.CPUSET, (pool & draft.found_cpus or pool) | draft.grant, SHARED_POOL)


def shared_pool(topology: Topology, usable: CpuSet, closed: CpuSet) -> CpuSet:
    """Returns the container's part of the shared pool, without `isolcpus` if possible.

    If every CPU of its parent cgroup was granted before the pod came, the container has to run on those.
    """
    free = usable.bits & ~closed.bits  # As plain masks, because each grant works this out for every pod.
    return CpuSet(free & ~topology.isolated.bits or free or usable.bits)


def _give_grant(draft: Draft) -> None:
    grant = draft.grant
    if grant and draft.shortage and len(grant) < _requested(draft):
        kept = f"it keeps CPU {grant} and also runs in the shared pool; {draft.shortage}"
        draft.refuse(Setting.CPUSET, kept, Cause.SHORTAGE)
    elif grant:
        draft.placed = True
        rest = draft.node.topology.siblings(grant)
        notes = [f"not whole cores: the sibling CPU {rest} is shared"] if rest else []
        if (near := _beside_memory(draft)) and not grant <= near:
            notes.append(f"its memory is on NUMA node {_chosen_mems(draft)}, which had too few free CPUs")
        draft.give(Setting.CPUSET, grant, "; ".join(filter(None, (*notes, _numa_note(draft)))))
    elif draft.shortage:
        draft.refuse(Setting.CPUSET, draft.shortage, Cause.SHORTAGE)
    else:
        draft.skip(Setting.CPUSET, "it has finished, and given its CPUs back")


def _distance(draft: Draft) -> str:
    topology, devices = draft.node.topology, draft.container.devices or Devices()
    step = topology.threads if wish_for(draft.settings, Setting.WHOLE_CORES) else 1
    return distance(topology, devices.found, draft.grant, step)


def _numa_note(draft: Draft) -> str:
    if not wish_for(draft.settings, Setting.NEAR_DEVICES) and (far := _distance(draft)):
        return far
    nodes = nodes_of(draft.node.topology, draft.grant)
    return f"it spans NUMA nodes {nodes}" if len(nodes) > 1 else ""


def give_near_devices(draft: Draft) -> None:
    setting, topology, devices = Setting.NEAR_DEVICES, draft.node.topology, draft.container.devices
    if setting not in draft.settings.asks or (wish := draft.wish_of_grant(setting)) is None:
        return
    devices = devices or Devices(error="its devices have not been looked up yet")
    unknown = [one for one in devices.found if not cpus_near(topology, [one])]
    not_located = f"the NUMA node of {names(unknown)} is unknown" if unknown else ""
    doubts = "; ".join(filter(None, (not_located, devices.error)))
    nodes = nodes_of(topology, draft.grant)
    if not wish:
        draft.give(setting, 0)
    elif devices.unassigned:
        draft.give(setting, 1, "kubelet assigns devices at admission, so the CPUs on a node may differ from these")
    elif nodes == nodes_of(topology, topology.online) and len(nodes) == 1:
        draft.give(setting, 1, "all the node's CPUs are on one NUMA node")
    elif far := _distance(draft):
        draft.refuse(setting, far, Cause.SHORTAGE)
    elif located := [one for one in devices.found if one not in unknown]:
        draft.give(setting, 1, "; ".join(filter(None, (f"on NUMA node {nodes}, with {names(located)}", doubts))))
    elif doubts:
        draft.refuse(setting, doubts if unknown else f"its devices are unknown: {doubts}", Cause.UNSUPPORTED)
    else:
        draft.skip(setting, "it has no devices")


def give_whole_cores(draft: Draft) -> None:
    setting, topology = Setting.WHOLE_CORES, draft.node.topology
    if setting not in draft.settings.asks or (wish := draft.wish_of_grant(setting)) is None:
        return
    if not wish:
        draft.give(setting, 0)
    elif not topology.siblings(draft.grant):
        more = len(draft.grant) - _requested(draft)
        draft.give(setting, 1, f"rounded up to {len(draft.grant)} CPUs" if more else "")
    elif not _wants_whole_cores(draft):
        why = f"a core has {topology.threads} threads, and rounding the request up"
        draft.refuse(setting, f"{why} needs beyondRequest in allowAnnotations", Cause.NOT_ALLOWED)
    elif draft.shortage:
        draft.refuse(setting, draft.shortage, Cause.SHORTAGE)
    else:
        draft.refuse(setting, f"the scheduler chose CPU {draft.grant}, which are not whole cores", Cause.OTHER_OWNER)


def _give_pool(draft: Draft, name: str, usable: CpuSet) -> None:
    pool = draft.supply.pools.get(name)
    if pool is None:
        draft.refuse(Setting.CPUSET, no_such_pool(name, draft.supply.pools), Cause.INVALID)
    elif pool and pool <= draft.supply.granted:
        why = "the pool has no place until the earlier daemon's grants are known"
        draft.refuse(Setting.CPUSET, why, Cause.SHORTAGE)
    elif pool & usable - draft.supply.granted:
        draft.pool, draft.elastic = name, name in draft.supply.elastic
        note = "a fenced pool: no other container runs there" if name in draft.supply.fenced else ""
        if draft.elastic:
            note = f"an elastic pool: under load it shrinks as far as CPU {draft.supply.elastic[name][0]}"
        draft.give(Setting.CPUSET, pool & usable - draft.supply.granted, note)
    elif not pool:
        why = "the fenced pool has no CPU: the others are reserved, listed, granted or kept by minSharedCPUs"
        draft.refuse(Setting.CPUSET, why)
    else:
        draft.refuse(Setting.CPUSET, f"the pool has CPU {pool}, and the parent cgroup allows only CPU {usable}")


def _give_list(draft: Draft, listed: CpuSet, usable: CpuSet, remark: str = "") -> None:
    topology, granted = draft.node.topology, draft.supply.granted
    if listed and listed <= usable and not listed.bits & (draft.supply.closed.bits | granted.bits):
        draft.give(Setting.CPUSET, listed, remark)  # a fast path for the usual case
        return
    online, fenced = listed & topology.online, draft.supply.closed - granted
    lost = (
        (listed - online, "offline"),
        (listed & granted, "granted to another container"),
        (listed & fenced, "in a fenced pool"),
    )
    note = "; ".join(f"CPU {cpus} is {why}" for cpus, why in lost if cpus)
    if missing := listed - topology.present:
        draft.refuse(Setting.CPUSET, f"this node has no CPU {missing}; it has {topology.present}")
    elif not online - granted - fenced:
        draft.refuse(Setting.CPUSET, note)
    elif not online <= usable:
        draft.refuse(Setting.CPUSET, f"the parent cgroup allows only CPU {usable}")
    else:
        draft.give(Setting.CPUSET, online - granted - fenced, note or remark)


def give_mems(draft: Draft) -> None:
    if (wish := draft.wish(Setting.CPUSET_MEMS)) is None:
        return
    usable = usable_mems(draft.node, draft.placement)
    if chosen := _chosen_mems(draft):
        why = f"kubelet's Memory Manager or another plugin has chosen NUMA node {chosen}"
        cpus = draft.values.get(Setting.CPUSET)
        if wish == chosen or (wish is Keyword.LOCAL and isinstance(cpus, CpuSet) and cpus <= _beside_memory(draft)):
            draft.skip(Setting.CPUSET_MEMS, why)
        else:
            draft.refuse(Setting.CPUSET_MEMS, why, Cause.OTHER_OWNER)
    elif isinstance(wish, CpuSet) and not wish <= usable:
        draft.refuse(Setting.CPUSET_MEMS, f"only NUMA node {usable} has memory that this pod can use")
    elif isinstance(wish, CpuSet):
        draft.give(Setting.CPUSET_MEMS, wish)
    elif wish is Keyword.LOCAL:
        _give_local(draft, usable)


def _give_local(draft: Draft, usable: CpuSet) -> None:
    given = draft.values.get(Setting.CPUSET)
    cpus = given if isinstance(given, CpuSet) else usable_cpus(draft.node, draft.placement)
    near = [node for node in draft.node.topology.nodes if node.cpus & cpus and node.id in usable]
    mems, size = CpuSet.of(node.id for node in near), sum(node.memory or 0 for node in near)
    limit = draft.memory_limit
    # The kernel gives hugepages only from a cpuset's own NUMA nodes, and the scheduler counts those of all nodes.
    pages = CpuSet.union(draft.node.hugepages.get(name, EMPTY) for name in draft.container.hugepages) & usable - mems
    # A NUMA node with no CPUs is a GPU's memory or a CXL device, which no CPU would ever make local.
    no_cpus = CpuSet.of(node.id for node in draft.node.topology.nodes if not node.cpus) & usable - pages
    kept = ((pages, "for its hugepages"), (no_cpus, "which has no CPUs"))
    # A container that outgrows its nodes is OOM-killed although the machine has memory free.
    if mems == usable or (near and mems | pages | no_cpus == usable) or 0 < limit <= size:
        note = "; ".join(f"it keeps NUMA node {nodes}, {why}" for nodes, why in kept if nodes)
        draft.give(Setting.CPUSET_MEMS, mems | pages | no_cpus, note)
    elif not near:
        draft.refuse(Setting.CPUSET_MEMS, f"no NUMA node of CPU {cpus} has memory")
    elif limit <= 0:
        draft.refuse(Setting.CPUSET_MEMS, f"with no memory limit the container may not fit NUMA node {mems}")
    else:
        why = f"the memory limit of {show_bytes(limit)} does not fit the {show_bytes(size)} of NUMA node {mems}"
        draft.refuse(Setting.CPUSET_MEMS, why)
