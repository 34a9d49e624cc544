"""What cpuIsolation needs of the node. Pure functions of all grants, so that no order of events can leave a trace.

A grant becomes a remote cpuset partition: each ancestor lists its CPUs in cpuset.cpus.exclusive, and the runtime writes
the container's cpuset.cpus.partition. That moves every task. Interrupts and work queues have masks of their own.
"""

from collections import defaultdict
from collections.abc import Mapping

from msgspec import Struct

from runtimehook.model.cgroups import V2, lineage
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.node import Node
from runtimehook.model.records import Holding
from runtimehook.model.settings import Cause, Setting
from runtimehook.model.wishes import Isolation, Keyword
from runtimehook.plan.draft import Draft
from runtimehook.plan.entries import Slot
from runtimehook.plan.settings.cpuset import is_pod_wide

_FALLBACK = "systemd's units keep off; kernel threads, ignored containers and some pause containers are not moved"
_ON_ISOLCPUS = "isolcpus has turned load balancing off on CPU {}, so the program must pin its own threads"
_REMEMBERED = 4  # irqbalance reports a ban up to 10 s late


class Isolated(Struct, frozen=True):
    """All the grants that have cpuIsolation, taken together."""

    cpus: CpuSet = EMPTY
    owners: frozenset[Slot] = frozenset()
    lists: Mapping[str, CpuSet] = {}  # the CPUs for each ancestor's cpuset.cpus.exclusive


def give_isolation(draft: Draft) -> None:
    setting, placement = Setting.CPU_ISOLATION, draft.placement
    if setting not in draft.settings.asks:
        return
    if draft.settings.asks[setting].wish is Isolation.PODS:
        draft.skip(setting, "other pods keep off any grant")
    elif not (wish := draft.wish_of_grant(setting)):
        return
    elif is_pod_wide(draft.settings):
        draft.refuse(setting, "the pod's containers share one grant, and a partition can hold only one container")
    elif placement is None:
        draft.refuse(setting, "the pod's cgroup has not been found")
    elif not placement.inside_pod or draft.repaired:
        why = "kubelet and containerd disagree on the cgroup driver; runtimehook doctor says how to end that"
        draft.refuse(setting, why, Cause.UNSUPPORTED)
    elif draft.node.partitions and wish is Keyword.HOST and (unbalanced := draft.grant & draft.node.topology.isolated):
        # The newest kernels make a `root` partition on `isolcpus` invalid. Every kernel accepts an `isolated` one.
        draft.give(setting, int(Isolation.UNBALANCED), _ON_ISOLCPUS.format(unbalanced))
    elif draft.node.partitions:
        draft.give(setting, int(Isolation.HOST if wish is Keyword.HOST else Isolation.UNBALANCED))
    elif wish is Keyword.HOST:
        draft.give(setting, int(Isolation.HOST), _FALLBACK)
    else:
        draft.refuse(setting, "unsupported: unbalanced needs the cpuset partitions of Linux 6.11", Cause.UNSUPPORTED)


def above_partition(slot: Slot) -> tuple[str, ...]:
    """Returns the cgroups that must list the container's CPUs in cpuset.cpus.exclusive."""
    cgroup = slot.run.cgroup
    return lineage(cgroup.paths[V2] if cgroup and cgroup.inner and slot.run.state.live else slot.sandbox.cgroup)


def survey(node: Node, grants: Mapping[Slot, CpuSet]) -> Isolated:
    lists: defaultdict[str, CpuSet] = defaultdict(CpuSet)
    for slot, cpus in grants.items() if node.partitions else ():
        for path in above_partition(slot):
            lists[path] |= cpus
    return Isolated(CpuSet.union(grants.values()), frozenset(grants), dict(lists))


def list_writes(
    kernel: Mapping[str, CpuSet], ours: Mapping[str, CpuSet], wanted: Mapping[str, CpuSet]
) -> list[tuple[str, CpuSet]]:
    """Returns the writes to cpuset.cpus.exclusive, in the order that the kernel needs.

    CPUs are first removed from the bottom up, and then added from the top down. CPUs that we did not add are kept.
    """
    kept = {path: now - (ours.get(path, EMPTY) - wanted.get(path, EMPTY)) for path, now in sorted(kernel.items())}
    leaving = [(path, cpus) for path, cpus in reversed(kept.items()) if cpus != kernel[path]]
    return leaving + [(path, cpus | wanted[path]) for path, cpus in kept.items() if wanted.get(path, EMPTY) - cpus]


def narrow(now: CpuSet, held: Holding | None, isolated: CpuSet, online: CpuSet, spare: CpuSet) -> Holding:
    """Removes the isolated CPUs from an interrupt or work-queue mask. The value to write is the result's `ours[-1]`.

    If that would leave the mask no online CPU, it gets the `spare` ones.
    """
    found = _found(now, held)
    target = found - isolated if (found - isolated) & online or not found & isolated else spare
    return Holding((), found).writing(now, target)


def ban(now: CpuSet, held: Holding | None, isolated: CpuSet) -> Holding:
    """Adds the isolated CPUs to those that irqbalance bans. The value to write is the result's `ours[-1]`."""
    found = _found(now, held)
    return Holding(Holding(held.ours if held else ()).writing(now, found | isolated).ours[-_REMEMBERED:], found)


def _found(now: CpuSet, held: Holding | None) -> CpuSet:
    """Returns the mask to restore later. If we did not write the present one, it is the administrator's latest."""
    found: CpuSet = held.found if held and now in held.ours else now
    return found
