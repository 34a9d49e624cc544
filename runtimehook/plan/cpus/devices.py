"""Where a grant should be for its container's devices, and whether it is there."""

from collections.abc import Iterable, Sequence

from runtimehook.model.cpuset import CpuSet
from runtimehook.model.errors import first_few
from runtimehook.model.node import Topology
from runtimehook.model.workload.devices import Device

_NAMED = 3


def cpus_near(topology: Topology, devices: Iterable[Device]) -> tuple[CpuSet, ...]:
    """Returns the CPUs of each NUMA node that has one of these devices."""
    nodes = CpuSet.union(one.nodes for one in devices)
    return tuple(node.cpus for node in topology.nodes if node.id in nodes and node.cpus) if nodes else ()


def nodes_of(topology: Topology, cpus: CpuSet) -> CpuSet:
    return CpuSet.of(node.id for node in topology.nodes if node.cpus & cpus)


def split(count: int, held: Sequence[int], room: Sequence[int], step: int) -> list[int]:
    """Shares `count` CPUs among NUMA nodes as evenly as their room allows, `step` at a time, on top of those held.

    The shares add up to less than `count` if there is too little room.
    """
    shares, left = list(held), list(room)
    while (missing := count - sum(shares)) > 0 and any(left):
        size = min(step, missing, max(left))
        node = min((n for n in range(len(left)) if left[n] >= size), key=lambda n: (shares[n], -left[n]))
        shares[node], left[node] = shares[node] + size, left[node] - size
    return shares


def distance(topology: Topology, devices: Sequence[Device], grant: CpuSet, step: int = 1) -> str:
    """Says how a grant is far from its devices. Returns "" if it is not, as far as is known.

    It must have no CPU elsewhere, and some on each of their NUMA nodes unless it has too few parts of `step` CPUs.
    """
    wanted, used = nodes_of(topology, CpuSet.union(cpus_near(topology, devices))), nodes_of(topology, grant)
    if not wanted or (used <= wanted and len(used) >= min(len(wanted), len(grant) // step)):
        return ""
    located = [one for one in devices if one.nodes & wanted]
    where = f"{names(located)} {'is' if len(located) == 1 else 'are'} on NUMA node {wanted}"
    return f"far from its devices: CPU {grant} is on NUMA node {used}, and {where}"


def names(devices: Sequence[Device]) -> str:
    return first_few(devices, _NAMED)
