"""Which CPUs and memory nodes a container gets."""

from runtimehook.model.cpuset import CpuSet
from runtimehook.model.node import Node, Placement
from runtimehook.model.quantity import show_bytes
from runtimehook.model.settings import Keyword, Setting
from runtimehook.plan.draft import Draft


def usable_cpus(node: Node, placement: Placement | None) -> CpuSet:
    """What a container runs on when nobody sets its cpuset."""
    online = node.topology.online
    return online & placement.cpus or online if placement and placement.cpus else online


def usable_mems(node: Node, placement: Placement | None) -> CpuSet:
    return placement.mems if placement and placement.mems else node.topology.mems


def give_cpus(draft: Draft) -> None:
    wish = draft.wish(Setting.CPUSET)
    usable = usable_cpus(draft.node, draft.placement)
    if isinstance(wish, CpuSet):
        _give_list(draft, wish, usable)
    elif wish is Keyword.SHARED:
        draft.give(Setting.CPUSET, usable - draft.node.topology.isolated or usable)


def _give_list(draft: Draft, listed: CpuSet, usable: CpuSet) -> None:
    topology = draft.node.topology
    online = listed & topology.online
    if missing := listed - topology.present:
        draft.refuse(Setting.CPUSET, f"this node has no CPU {missing}; it has {topology.present}")
    elif not online:
        draft.refuse(Setting.CPUSET, f"CPU {listed} is offline")
    elif not online <= usable:
        draft.refuse(Setting.CPUSET, f"the parent cgroup allows only CPU {usable}")
    else:
        draft.give(Setting.CPUSET, online, f"CPU {listed - online} is offline" if online != listed else "")


def give_mems(draft: Draft) -> None:
    wish = draft.wish(Setting.CPUSET_MEMS)
    usable = usable_mems(draft.node, draft.placement)
    if isinstance(wish, CpuSet) and not wish <= usable:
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
    limit = draft.container.resources.memory_limit
    # A container that outgrows its nodes is OOM-killed although the machine has memory free.
    if mems == usable or 0 < limit <= size:
        draft.give(Setting.CPUSET_MEMS, mems)
    elif not near:
        draft.refuse(Setting.CPUSET_MEMS, f"no NUMA node of CPU {cpus} has memory")
    elif limit <= 0:
        draft.refuse(Setting.CPUSET_MEMS, f"with no memory limit the container may not fit NUMA node {mems}")
    else:
        draft.refuse(
            Setting.CPUSET_MEMS,
            f"the memory limit of {show_bytes(limit)} does not fit the {show_bytes(size)} of NUMA node {mems}",
        )
