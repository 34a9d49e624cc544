"""Which cpuset each pod's cgroup, and each QoS class's, carries for the containers below it.

On cgroup v2 the kernel hands a cpuset down. So the shared pool is kept on these cgroups, and a grant needs no change to
any other container. It also holds without the daemon: a container that restarts stays within its pod's CPUs.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from runtimehook.model.cgroups import class_of, is_class
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.node import Node, Topology
from runtimehook.model.records import Holdings, is_foreign_cpuset
from runtimehook.model.settings import Setting
from runtimehook.model.wishes import Keyword
from runtimehook.plan.draft import wish_for
from runtimehook.plan.entries import Sandbox, Slot
from runtimehook.plan.pod.ancestors import Aim
from runtimehook.plan.settings.cpuset import every_cpu


class PodNeed(NamedTuple):
    """What the containers below one pod's cgroup may use."""

    cpus: CpuSet
    # False if the pod or one of its containers is not ours to confine. `cpus` are then those that the others name.
    confined: bool
    # The CPUs that the cgroups above would give the pod without us.
    usable: CpuSet
    # False if the pod's own cpuset is not ours to write.
    carries: bool


def carries_cpus(node: Node, sandbox: Sandbox) -> bool:
    """Whether we can set the CPUs of the pod's containers through the pod's cgroup."""
    placement = sandbox.placement
    if not (node.cgroup_v2 and placement and placement.inside_pod and sandbox.pod.qos):
        return False
    return not (placement.foreign_cpuset or node.kubelet.static_cpu_policy or Setting.CPUSET in node.unsupported)


def stays_shared(slot: Slot) -> bool:
    """Whether the container runs in the shared pool whatever is granted."""
    elsewhere = wish_for(slot.settings, Setting.CPUSET) not in (None, Keyword.SHARED)
    return slot.finished or not (elsewhere or slot.settings.ignored_by or slot.run.container.pinned)


def cgroup_cpusets(
    pods: Mapping[str, PodNeed], ours: Collection[str], topology: Topology, closed: CpuSet
) -> dict[str, CpuSet]:
    """Returns the cpuset of each cgroup that needs one, with the pods before the classes.

    A cgroup that is `ours` and needs none any more has the empty set, which stands for giving it back.
    """
    shared, by_class = topology.balanced - closed, {}
    for path, needs in _by_class(pods, ours).items():
        # A class that has once named CPUs would keep its ignored pods off the `isolcpus` for good.
        if closed and not topology.isolated and all(need.confined for need in needs):
            by_class[path] = CpuSet.union(need.cpus for need in needs) | shared
    # A cgroup whose sandbox has gone may get a new one while the daemon is down.
    by_pod = {path: shared for path in ours if closed and path not in pods and not is_class(path)}
    for path, need in pods.items():
        if need.confined and (path in ours or need.cpus != by_class.get(class_of(path), EMPTY) & need.usable):
            by_pod[path] = need.cpus
        elif need.carries and need.cpus & topology.isolated:
            by_pod[path] = topology.present  # A cpuset that was given back lacks the `isolcpus`.
    needed = by_pod | by_class
    return needed | {path: EMPTY for path in ours if path not in needed}


def cpuset_aim(named: CpuSet, held: Holdings, wanted: CpuSet, topology: Topology) -> Aim | None:
    """Returns the aim for a pod's or a class's cpuset. `wanted` is empty if we no longer need it."""
    holding = held.get(Setting.CPUSET)
    if is_foreign_cpuset(named, held, topology):
        return Aim(named, named, release=True) if holding else None
    ours = holding is not None and named in holding.ours
    found = holding.found if holding and ours else named
    if wanted and (holding or wanted != named) and (named or wanted != topology.present):
        return Aim(wanted, found, release=False)
    # The kernel does not let us empty the cpuset of a cgroup that has processes.
    return Aim((found or every_cpu(topology)) if ours and named else named, found, release=True) if holding else None


def _by_class(pods: Mapping[str, PodNeed], ours: Collection[str]) -> dict[str, list[PodNeed]]:
    classes: dict[str, list[PodNeed]] = {path: [] for path in ours if is_class(path)}
    for path, need in pods.items():
        if parent := class_of(path):
            classes.setdefault(parent, []).append(need)
    return classes
