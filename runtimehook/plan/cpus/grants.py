"""Who holds which exclusive CPUs, who waits for some, and what is left for everybody else.

After every `settle`:
- grants are disjoint, and each has as many CPUs as its claim, or else keeps what it had and waits for the rest;
- between `begin` and `commit` or `abort`, nobody else gets a CPU that the holder has had since `begin`;
- none has a CPU that is offline, reserved, in a pool that is not elastic, or in a rule's list;
- they leave `minSharedCPUs` to the shared pool, and none took the last CPU of a container that is confined to a list;
- no running container waits whose claim could be met.
"""

from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.node import Node
from runtimehook.model.settings import Limits
from runtimehook.model.workload.devices import Device
from runtimehook.plan.cpus.allocator import Allocator
from runtimehook.plan.cpus.devices import cpus_near, nodes_of
from runtimehook.plan.cpus.placing import Claim, Placing
from runtimehook.plan.cpus.pools import elastic_steps, place_fixed_pools, pool_size
from runtimehook.plan.cpus.preemption import Candidate, choose_victims

K = TypeVar("K", bound=Hashable)


class Offer(Struct, Generic[K], frozen=True):
    cpus: CpuSet = EMPTY
    victims: tuple[K, ...] = ()


class Supply(Struct, frozen=True):
    """The node's grants and pools, on which every container's cpuset depends."""

    granted: CpuSet = EMPTY
    pools: Mapping[str, CpuSet] = {}  # an elastic pool is at its largest here
    fenced: Mapping[str, CpuSet] = {}
    elastic: Mapping[str, tuple[CpuSet, ...]] = {}  # see elastic_steps
    closed: CpuSet = EMPTY  # the CPUs that the shared pool may not use: the grants and the fenced pools


class _Pending(Struct, frozen=True):
    """A change to a grant that the runtime may still reject."""

    first: CpuSet = EMPTY  # the grant to return to if the runtime rejects the change
    kept: CpuSet = EMPTY


_SETTLED = _Pending()


def reserved_cpus(node: Node, limits: Limits) -> CpuSet:
    if limits.reserved_cpus is not None:
        return limits.reserved_cpus
    return node.kubelet.reserved_cpus or node.topology.cores[0].cpus


class Grants(Placing[K]):
    def __init__(self) -> None:
        self.held: dict[K, CpuSet] = {}
        self.preempted: set[K] = set()
        self.preemptions = 0
        self.devices: tuple[Device, ...] = ()  # all that the node's device plugins offer
        # This holds every claim, met or not, in the order of arrival. Among claims of one rank, `Grants` serves the
        # oldest first and preempts the newest first.
        self._claims: dict[K, Claim] = {}
        self._lists: dict[K, CpuSet] = {}
        self._pending: dict[K, _Pending] = {}
        self._granted = EMPTY  # every CPU that is held, or kept for a pending change
        self._withheld = self._kept = EMPTY  # `_kept` stays withheld after `open`
        self._pools: dict[str, CpuSet] = {}
        self._fenced, self._limits = EMPTY, Limits()
        self._crowding = EMPTY  # the grants that left a fenced pool too small
        self._supply: Supply | None = Supply()
        self._moved: set[K] = set()
        self._layout: object = None
        # Until the runtime has been listed, any CPU may be some running container's.
        self.is_open = False
        self._due = False

    @property
    def supply(self) -> Supply:
        if self._supply is None or self._supply.granted.bits != self._granted.bits | self._withheld.bits:
            granted, limits = self._granted | self._withheld, self._limits
            closed = granted | self._fenced
            elastic = {
                name: elastic_steps(self._topology, closed, self.reserved, one.least, limits.pools[name])
                for name, one in limits.elastic.items()
            }
            pools = self._pools | {name: steps[-1] for name, steps in elastic.items()}
            self._supply = Supply(granted, pools, {name: pools[name] for name in limits.fenced}, elastic, closed)
        return self._supply

    def configure(self, node: Node, limits: Limits) -> None:
        self._topology, self._limits, self.reserved = node.topology, limits, reserved_cpus(node, limits)
        pools = limits.pools, limits.fenced, limits.elastic
        layout = node.topology, self.reserved, limits.listed_cpus, limits.min_shared_cpus, pools
        if layout != self._layout:
            self._layout, self._allocator = layout, self._new_allocator()
            self._reassign(dict(self.held))

    def note_devices(self, devices: tuple[Device, ...]) -> None:
        """Makes new grants leave the CPUs near these devices for last."""
        if devices != self.devices:
            self.devices = devices
            self._allocator = self._new_allocator()

    def _new_allocator(self) -> Allocator:
        return Allocator(self._topology, CpuSet.union(cpus_near(self._topology, self.devices)))

    def recall(self, granted: CpuSet, pools: Mapping[str, CpuSet]) -> None:
        """Keeps the shared pool off the CPUs that an earlier daemon granted, until `open`, and its fences in place."""
        self._withheld = granted
        if pools and self._limits.fenced:
            self._pools = dict(pools)
            self._reassign(dict(self.held))

    def keep_for(self, found: Mapping[str, CpuSet]) -> dict[str, CpuSet]:
        """Keeps the CPUs of containers that have no claim, and returns those that look like grants.

        A container that has a reserved CPU, or all that is left, runs in the shared pool.
        """
        kept, taken = {}, self._granted
        for key, cpus in sorted(found.items(), key=lambda item: len(item[1])):
            left = self._topology.balanced - taken - cpus - self._fenced
            if cpus and cpus <= self._grantable - self._granted and len(left) >= self._limits.min_shared_cpus:
                kept[key], taken = cpus, taken | cpus
        self._kept, self._due = CpuSet.union(kept.values()), True
        self._withheld = self._kept if self.is_open else self._withheld | self._kept
        return kept

    def open(self) -> None:
        self.is_open = self._due = True
        self._withheld = self._kept

    def begin(self, key: K) -> None:
        """Keeps the holder's present CPUs for it, because its claim is changing in a call that may be rejected."""
        first = self._pending[key].first if key in self._pending else self.held.get(key, EMPTY)
        self._pending[key] = _Pending(first, self.claimed(key))

    def commit(self, key: K) -> None:
        """Frees the CPUs that only the old claim had, once the runtime has accepted the change."""
        if freed := self._pending.pop(key, _SETTLED).kept - self.held.get(key, EMPTY):
            self._granted -= freed
            self._due = True

    def abort(self, key: K, found_on: CpuSet = EMPTY) -> None:
        """Returns the holder to the CPUs that it had at `begin`, or to `found_on` if its spec shows those."""
        if key in self._pending:
            usable = self._claims[key].usable if key in self._claims else EMPTY
            cpus = found_on if found_on and found_on <= self.claimed(key) else self._pending[key].first
            self._assign(key, cpus & self.claimed(key) & usable)
            self.commit(key)
            self._due = True

    def claimed(self, key: K) -> CpuSet:
        held = self.held.get(key, EMPTY)
        return held | self._pending[key].kept if key in self._pending else held

    def hand_over(self, key: K, heir: K) -> None:
        """Releases a holder, and gives its CPUs to `heir` before any other claim can take them."""
        cpus = self.held.get(key, EMPTY)
        self.release(key)
        if cpus and heir in self._claims:
            self._assign(heir, self.held.get(heir, EMPTY) | cpus)
            self._due = True

    def release(self, key: K) -> None:
        """Drops the holder's claim and frees all its CPUs."""
        self.claim(key, None)
        self.commit(key)

    def claim(self, key: K, claim: Claim | None, confined_to: CpuSet = EMPTY) -> None:
        if self._lists.pop(key, EMPTY) not in (EMPTY, confined_to):
            self._due = True
        if confined_to:
            self._lists[key] = confined_to
        if claim == self._claims.get(key):
            return
        self._due = True
        if claim is None:
            self._assign(key, EMPTY)
            self.preempted.discard(key)
            del self._claims[key]
        else:
            self._claims[key] = claim
            # Between two runs a container gives up the far CPUs with which it could not start again.
            self._assign(key, self.held.get(key, EMPTY) & (claim.usable if claim.live else claim.takeable))

    def claims(self, key: K) -> bool:
        return key in self._claims

    def waiting(self) -> list[K]:
        return [key for key, claim in self._claims.items() if claim.live and not self.met(key)]

    def met(self, key: K) -> bool:
        return key in self.held and self.meets(self.held[key], self._claims[key])

    def free_count(self, released: CpuSet = EMPTY) -> int:
        """Returns how many CPUs could be granted now, if the `released` ones were given back first."""
        return self._available(Claim(0, self._topology.online), self._granted - released)

    def yielding(self) -> CpuSet:
        """Returns the granted CPUs that a pod can take by naming the extended resource."""
        return CpuSet.union(self.claimed(key) for key in self.held if self._claims[key].yields)

    def restore(self, found: Mapping[K, CpuSet]) -> None:
        """Gives claimants the CPUs on which they were found running. If two were found on one CPU, only one gets it."""
        seats = {key: cpus for key, cpus in found.items() if key in self._claims and key not in self.held}
        self._kept -= CpuSet.union(seats.values())
        if seats and not self.is_open:
            self._reassign(self.held | seats)  # a pool may have been moved aside for these grants
        else:
            self._assign_found(seats)

    def offer(self, key: K, claim: Claim, inherited: CpuSet = EMPTY) -> Offer[K]:
        """Returns the CPUs that a claim would get now, and whom it would preempt. This changes nothing.

        `inherited` are the CPUs of the pod's finished init containers. The claim may take those back from holders of
        its own priority.
        """
        if len(held := self.held.get(key, EMPTY) & claim.usable) == claim.count and self.meets(held, claim):
            return Offer(held)
        own = self.claimed(key) & claim.usable
        if self.is_open and claim.live and (cpus := self._by_devices(claim, own, inherited) or self._move(key, claim)):
            return Offer(cpus)
        return self._offer_anywhere(key, claim, own, inherited)

    def _offer_anywhere(self, key: K, claim: Claim, own: CpuSet, inherited: CpuSet) -> Offer[K]:
        if claim.whole_cores:
            return self._offer_cores(key, claim, own, inherited)
        if len(own) >= claim.count:
            return Offer(own if len(own) == claim.count else self._allocator.place(claim.count, own, quiet=claim.quiet))
        if not self.is_open or not claim.live:
            return Offer()
        need = claim.count - len(own)
        if cpus := self._place(need, claim, self._granted, own or inherited):
            return Offer(own | cpus)
        victims = self._victims(key, claim, inherited, need - self._available(claim, self._granted))
        kept = self._granted - CpuSet.union(map(self.claimed, victims))
        cpus = self._place(need, claim, kept, own or inherited) if victims else EMPTY
        return Offer(own | cpus, tuple(victims)) if cpus else Offer()

    def fits(self, key: K, claim: Claim) -> bool:
        """Whether a claim can be met without preempting anybody."""
        if claim.whole_cores:
            return bool(self._place_cores(claim, self.claimed(key), self._granted, EMPTY))
        return len(self.claimed(key)) + self._available(claim, self._granted) >= claim.count

    def serve(self, key: K, inherited: CpuSet = EMPTY) -> bool:
        """Meets one claim ahead of those that wait. If it cannot, it returns False and the holder keeps its CPUs."""
        claim = self._claims[key]
        offer = self.offer(key, claim, inherited)
        for victim in offer.victims:
            self._assign(victim, EMPTY)
            self.commit(victim)
            self.preempted.add(victim)
            self.preemptions += 1
        self._assign(key, offer.cpus or (EMPTY if claim.exact else self.claimed(key) & claim.usable))
        return bool(offer.cpus)

    def settle(self) -> set[K]:
        """Meets every claim that can be met, by priority and then by age. Returns the keys whose grants changed."""
        if self._crowding and self._crowding - self._granted - self._withheld:
            self._reassign(dict(self.held))
        while self._due and self.is_open:
            self._due = False
            unmet = [key for key, one in self._claims.items() if not self.met(key) or len(self.held[key]) > one.count]
            hopeless: set[Claim] = set()
            for key in sorted(unmet, key=lambda key: (key not in self.held, -self._claims[key].rank)):
                if (key in self.held or self._claims[key] not in hopeless) and not self.serve(key):
                    hopeless.add(self._claims[key])
        moved, self._moved = self._moved, set()
        return moved

    def shortage(self, key: K, claim: Claim) -> str:
        if not self.is_open:
            return "no CPU is granted until the runtime has listed its containers"
        if not claim.live:
            return "it gets no CPU until its devices have been looked up"
        online, own = self._topology.online, self.claimed(key)
        if claim.exact and (taken := claim.usable - own - self._free(claim, self._granted)):
            return f"CPU {taken} is granted, reserved, in a pool or in a list"
        in_cores = " in whole cores" if claim.whole_cores else ""
        near = f" near its devices, on NUMA node {nodes_of(self._topology, claim.takeable)}" if claim.only_near else ""
        numbers = (
            f"{claim.count} exclusive CPU{'s' * (claim.count > 1)} needed{in_cores}{near}, "
            f"{self._available(claim, self._granted) + len(own)} free: of {len(online)} online, "
            f"{len(self._granted - own | self._kept)} granted, {len(online & self.reserved)} reserved, "
            f"{len(online - self._grantable - self.reserved)} in pools or rules' lists; "
            f"minSharedCPUs is {self._limits.min_shared_cpus}"
        )
        return f"preempted; {numbers}" if key in self.preempted else numbers

    def _preemptible(self, key: K, claim: Claim, inherited: CpuSet) -> list[K]:
        """Returns the holders that this claim may preempt, the newest first."""
        return [
            other
            for other, theirs in reversed(self._claims.items())
            if other in self.held and other != key and not theirs.required
            if claim.outranks(theirs) or (theirs.rank <= claim.rank and self.held[other] & inherited)
        ]

    def _victims(self, key: K, claim: Claim, inherited: CpuSet, missing: int) -> list[K]:
        """A claim that the scheduler has counted first takes the grants that the scheduler was told are free."""
        candidates = [
            Candidate(other, self._claims[other].rank, len(self.claimed(other) & claim.takeable))
            for other in self._preemptible(key, claim, inherited)
        ]
        yielding = [one for one in candidates if claim.scheduled and self._claims[one.key].yields]
        return choose_victims(yielding, missing) or choose_victims(candidates, missing)

    def _move(self, key: K, claim: Claim) -> CpuSet:
        """Returns CPUs on one other NUMA node, for a grant that a resize would otherwise spread over two."""
        if not (claim.movable and key in self._pending and 0 < len(own := self.claimed(key)) < claim.count):
            return EMPTY
        home = CpuSet.union(node.cpus for node in self._topology.nodes if node.cpus & own)
        tied = home & CpuSet.union((claim.preferred, *claim.near_devices))
        if tied or self._resized(replace(claim, usable=claim.usable & home), own, self._granted, EMPTY):
            return EMPTY
        cpus = self._by_devices(claim, EMPTY, EMPTY) or self._resized(claim, EMPTY, self._granted, EMPTY)
        return cpus if len(nodes_of(self._topology, cpus)) == 1 else EMPTY

    def _offer_cores(self, key: K, claim: Claim, own: CpuSet, inherited: CpuSet) -> Offer[K]:
        """Tries victims one by one, lowest priority first, since a count of freed CPUs says nothing of whole cores."""
        if cpus := self._place_cores(claim, own, self._topology.online, EMPTY):
            return Offer(cpus)
        if not self.is_open or not claim.live:
            return Offer()
        others = sorted(self._preemptible(key, claim, inherited), key=lambda other: self._claims[other].rank)
        for count in range(len(others) + 1):
            kept = self._granted - CpuSet.union(map(self.claimed, others[:count]))
            if cpus := self._place_cores(claim, own, kept, inherited):
                victims = [other for other in others[:count] if self.claimed(other) & cpus]
                freed = CpuSet.union(map(self.claimed, victims))
                enough = len(cpus - own - self._topology.isolated) <= self._spare(self._granted - freed)
                return Offer(cpus, tuple(victims if enough else others[:count]))
        return Offer()

    def _assign(self, key: K, cpus: CpuSet) -> None:
        before = self.held.get(key, EMPTY)
        if cpus == before:
            return
        self._granted = self._granted - before | cpus | self._pending.get(key, _SETTLED).kept
        self._moved.add(key)
        self._due |= not before <= cpus
        if cpus:
            self.held[key] = cpus
            self.preempted.discard(key)
        else:
            del self.held[key]

    def _reassign(self, seats: dict[K, CpuSet]) -> None:
        for key in list(self.held):
            self._assign(key, EMPTY)
        spoken_for = self.reserved | self._limits.listed_cpus
        taken = CpuSet.union(seats.values()) | self._granted | self._withheld
        self._pools = place_fixed_pools(self._limits, self._topology, spoken_for, taken, self._pools)
        self._fenced, self._supply = CpuSet.union(self._pools[name] for name in self._limits.fenced), None
        too_small = any(
            len(self._pools[name]) < pool_size(self._limits.pools[name], self._topology) for name in self._limits.fenced
        )
        self._grantable = self._topology.online - spoken_for - CpuSet.union(self._pools.values())
        self._granted &= self._grantable
        self._pending = {key: _Pending(one.first, one.kept & self._grantable) for key, one in self._pending.items()}
        self._assign_found(seats)
        self._crowding = self._granted | self._withheld if too_small else EMPTY

    def _assign_found(self, seats: dict[K, CpuSet]) -> None:
        def rank(key: K) -> tuple[bool, bool, bool, int]:
            claim = self._claims[key]
            return not claim.live, len(seats[key] & self._grantable) != claim.count, not claim.required, -claim.rank

        self._due = True
        for key in sorted(seats, key=rank):
            others = self._granted - self.claimed(key)
            cpus = seats[key] & self._grantable & self._claims[key].usable - others
            # Where the shared pool would be left too small, the holder gives up only what the pool lacks.
            self._assign(key, cpus - CpuSet.of(list(cpus - self._topology.isolated)[self._spare(others) :]))
