"""Chooses CPUs by topology. The same arguments always give the same answer.

The preferences, from the strongest: whole cores; the CPUs that boot arguments made quiet, or else those that they did
not; the fewest NUMA nodes, L3 caches and sockets; nearness to given CPUs; performance cores; the tightest fit, which
keeps large blocks for large requests. A caller with a stronger preference offers only the CPUs that meet it.
In this module, and in `Topology`, `isolated` means `isolcpus` and has nothing to do with cpuIsolation.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from operator import or_

from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.node import Core, Topology

# CPU sets are plain bit masks in this module, because one allocation makes thousands of operations on them.


def _union(masks: Iterable[int]) -> int:
    return reduce(or_, masks, 0)


def _groups(cores: Iterable[Core], key: Callable[[Core], int]) -> list[int]:
    groups: defaultdict[int, int] = defaultdict(int)
    for core in cores:
        groups[key(core)] |= core.cpus.bits
    return list(groups.values())


def _spanned(groups: list[int], cpus: int) -> int:
    return len([group for group in groups if group & cpus])


def _covers(groups: list[int], pool: int, count: int) -> Iterator[int]:
    """Yields the ways to find `count` CPUs of a pool in the fewest groups, the tightest fit first."""
    sizes = sorted((((group & pool).bit_count(), group) for group in groups if group & pool), key=lambda one: one[0])
    taken = 0
    while sizes and sizes[-1][0] < count:
        size, group = sizes.pop()
        taken, count = taken | group, count - size
    return (taken | group for size, group in sizes if size >= count)


class Allocator:
    def __init__(self, topology: Topology, last: CpuSet = EMPTY) -> None:
        """`last` are CPUs that it leaves free where others are as good, even at the cost of the tightest fit."""
        self._last = last.bits
        cores = sorted(topology.cores, key=lambda core: (core.efficient, core.node, core.cache, min(core.cpus)))
        self._cores = [core.cpus.bits for core in cores]
        self._sockets = _groups(cores, lambda core: core.socket)
        self._nodes = _groups(cores, lambda core: core.node)
        self._caches = _groups(cores, lambda core: core.cache)
        self._fast = _union(core.cpus.bits for core in cores if not core.efficient)
        self._online, self._isolated = topology.online.bits, topology.isolated.bits
        self._quiet, self._quietest = topology.quiet.bits, topology.quietest.bits

    def place(self, count: int, free: CpuSet, near: CpuSet = EMPTY, quiet: bool = False) -> CpuSet:
        """Returns `count` of the free CPUs, or none if there are not that many.

        The quiet CPUs are taken first if `quiet` is set, and otherwise last.
        """
        bits, liked = free.bits & self._online, self._liked(quiet, near.bits)
        isolated, ordinary = bits & self._isolated, bits & ~self._isolated
        # The kernel does not balance load to or from `isolcpus`, so mixing those with other CPUs is the last resort.
        for kinds in ((ordinary & self._fast, isolated & self._fast, ordinary, isolated), (bits,)):
            tiers = dict.fromkeys(kind & wanted for kind in kinds for wanted in (*liked, bits))
            if fitting := [tier for tier in tiers if tier.bit_count() >= count > 0]:
                _, region = min(self._candidates(count, fitting, bits, near.bits, liked))
                return CpuSet(self._pick(count, region, near.bits, liked))
        return EMPTY

    def _liked(self, quiet: bool, near: int) -> tuple[int, ...]:
        """Returns the sets of CPUs to stay within, the most important first."""
        if not self._quiet:
            return ()
        if near & self._isolated:  # a grant on `isolcpus` grows there
            return (self._isolated,)
        return (self._quiet, self._quietest) if quiet else (~self._isolated, ~self._quiet, ~self._quietest)

    def _candidates(
        self, count: int, tiers: list[int], free: int, near: int, liked: tuple[int, ...]
    ) -> Iterator[tuple[tuple[int, ...], int]]:
        for rank, tier in enumerate(tiers):
            cores = [core for core in self._cores if core & tier]
            whole = _union(core for core in cores if core & tier == core)
            # If the count is not a multiple of a core's threads, the remainder splits one core whatever we choose.
            in_whole_cores = count - count % max(core.bit_count() for core in cores)
            for region in {region & tier for pool in {tier, whole} for region in self._regions(count, pool, near)}:
                nodes = [node for node in self._nodes if node & region]
                score = (
                    max(0, in_whole_cores - (region & whole).bit_count()),
                    *(max(0, count - (region & wanted).bit_count()) for wanted in liked),
                    len(nodes),
                    _spanned(self._caches, region),
                    _spanned(self._sockets, region),
                    _spanned(self._nodes, region | near) if near else 0,
                    _spanned(self._caches, region | near) if near else 0,
                    -(region & near).bit_count(),
                    rank,
                    _spanned(nodes, self._last),
                    region.bit_count(),
                    (_union(nodes) & free).bit_count(),
                    region & -region,
                )
                yield score, region

    def _regions(self, count: int, pool: int, near: int) -> Iterator[int]:
        close = _union(cache for cache in self._caches if cache & near)
        seen = set()
        for scope in {close, self._online, *self._sockets}:
            for nodes in _covers(self._nodes, pool & scope, count):
                if (within := pool & scope & nodes) not in seen:
                    seen.add(within)
                    yield scope & nodes & next(_covers(self._caches, within, count))

    def _pick(self, count: int, region: int, near: int, liked: tuple[int, ...]) -> int:
        def distance(core: int) -> list[bool]:
            return [not core & wanted for wanted in (*liked, near)]

        cores = sorted((core for core in self._cores if core & region), key=distance)
        taken, rest = 0, []
        for core in cores:
            if core & region == core and core.bit_count() <= count:
                taken, count = taken | core, count - core.bit_count()
            else:
                rest.append(core)
        # The remainder fills a core that is split already before it splits another.
        rest.sort(key=lambda core: (distance(core), core & region == core))
        for core in rest:
            for cpu in CpuSet(core & region):
                if not count:
                    return taken
                taken, count = taken | 1 << cpu, count - 1
        return taken
