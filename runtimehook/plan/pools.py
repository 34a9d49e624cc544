"""Where the named pools lie."""

from collections.abc import Mapping

from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.node import Topology
from runtimehook.model.quantity import Amount, amount_of
from runtimehook.plan.allocator import Allocator


def pool_size(size: Amount, topology: Topology) -> int:
    return max(1, min(amount_of(size, len(topology.online)), len(topology.balanced)))


def place_pools(
    sizes: Mapping[str, Amount], topology: Topology, spoken_for: CpuSet, granted: CpuSet
) -> dict[str, CpuSet]:
    """A pool's place follows from the config and the topology alone, so a restart finds it again with no record.

    Only where that place has been granted does it go elsewhere, and only where it fits nowhere else does a grant move.
    """
    allocator = Allocator(topology)
    counts = {name: pool_size(sizes[name], topology) for name in sorted(sizes)}

    def place(free: CpuSet) -> dict[str, CpuSet]:
        pools = {}
        for name in sorted(counts, key=lambda name: -counts[name]):
            own = allocator.place(min(counts[name], len(free)), free)
            # Pools that do not fit side by side overlap each other, the reserved CPUs and the rules' lists.
            pools[name] = own | allocator.place(counts[name] - len(own), topology.balanced - own, own)
            free -= own
        return pools

    free = topology.balanced - spoken_for
    pools = place(free)
    in_the_way = CpuSet.union(pools.values()) & granted != EMPTY
    return place(free - granted) if in_the_way and sum(counts.values()) <= len(free - granted) else pools
