"""The controller that sizes elastic pools.

A member is a container that runs in the pool. Its target, and its pod's cpuset, name all the CPUs that the pool may
grow to, and change only when the grants do. This controller narrows the member's own cpuset within those. If runc or
systemd writes the spec's value again, the pod's cpuset still keeps the member off every grant.
"""

import logging
from collections import deque
from collections.abc import Callable
from itertools import islice

from runtimehook.engine.controllers.door import Door
from runtimehook.engine.load.sampler import NEVER, LoadSampler
from runtimehook.engine.workqueue import WorkQueue, in_slices
from runtimehook.host.machine import Host
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.figures import Counts
from runtimehook.model.settings import Setting, Values
from runtimehook.plan.cpus.elastic import Sizing, largest, resize, usage_terms
from runtimehook.plan.entries import Slot
from runtimehook.plan.ledger.changes import LedgerOpened, PodChanged
from runtimehook.plan.ledger.ledger import Ledger

log = logging.getLogger(__name__)
# Each sample reads back the cpusets of this many members, in rotation. A few are enough, because a reload of systemd
# widens all of them at once.
_CHECKED = 4


class ElasticPoolController:
    """Measures the load from outside each elastic pool, and shrinks or grows the pool to make room for it."""

    def __init__(
        self,
        ledger: Ledger,
        host: Host,
        door: Door,
        sampler: LoadSampler,
        counts: Counts,
        on_least: Callable[[str, list[Slot]], None],
    ) -> None:
        """`on_least` is called when other load has shrunk a pool to its minimum size."""
        self._ledger, self._host, self._counts, self._on_least = ledger, host, counts, on_least
        self._door, self._sampler = door, sampler
        self._members: deque[Slot] = deque()
        self._terms: dict[str, int] = {}
        self._outdated = False  # True if `_members` and `_terms` must be computed again.
        self._sizings: dict[str, Sizing] = {}
        sampler.listeners.append(self._sample)
        sampler.batch = self._batch
        self.queue: WorkQueue[str] = WorkQueue("elastic members", self._narrow_pod)
        self.moves: WorkQueue[None] = WorkQueue("elastic pools", self._narrow_all)
        ledger.subscribe(PodChanged, self._pod_changed)
        ledger.subscribe(LedgerOpened, self._opened)

    def cpus(self, pool: str) -> CpuSet:
        """Returns the CPUs that the pool has at its current size."""
        steps = self._ledger.grants.supply.elastic[pool]
        most = self._sizings[pool].cpus if pool in self._sizings else len(steps[-1])
        return next((cpus for cpus in reversed(steps) if len(cpus) <= most), steps[0])

    def _opened(self, _: object) -> None:
        for pod_id in self._ledger.sandboxes if self._ledger.limits.elastic else ():
            self.queue.add(pod_id)

    def _pod_changed(self, change: PodChanged) -> None:
        """Narrows the pod's members again, since an update through the runtime restores the spec's wider cpuset."""
        if self._ledger.limits.elastic or self._members:
            self._outdated = True
            self.queue.add(change.pod_id)

    def _is_member(self, slot: Slot) -> bool:
        ledger, run = self._ledger, slot.run
        return bool(run.cgroup and run.state.live and ledger.limits.enforce and ledger.plan(slot).elastic)

    async def _narrow_pod(self, pod_id: str) -> bool:
        sandbox = self._ledger.sandboxes.get(pod_id)
        for slot in filter(self._is_member, sandbox.slots.values() if sandbox and self._ledger.grants.is_open else ()):
            pool = self._ledger.plan(slot).pool
            if pool not in self._sizings:
                # A pool starts at the size that its members have in the kernel, so that a restart of the daemon moves
                # nothing.
                members = (one for one in self._ledger.slots() if self._is_member(one))
                found = (self._found(one) for one in members if self._ledger.plan(one).pool == pool)
                self._sizings[pool] = Sizing(min(map(len, filter(None, found)), default=0))
            self._narrow(slot)
            self._outdated = True
            self._sampler.start()
        return True

    def _batch(self) -> tuple[dict[str, int], CpuSet]:
        if self._outdated:
            self._survey()
        return self._terms, CpuSet.union(map(self.cpus, self._sizings)) if self._sizings else EMPTY

    def _sample(self, shared: int, others: float | None) -> float:
        if not self._members:
            return 1 if self._outdated else NEVER
        moved = [pool for pool in list(self._sizings) if others is not None and self._resize(pool, shared, others)]
        self._members.rotate(_CHECKED)
        at_rest = (one for one in islice(self._members, _CHECKED) if one.run.progress.free)
        if not (moved or self.moves.busy(None)) and any(map(self._narrow, at_rest)):
            self._counts.drift["pool"] += 1
            log.info("an elastic pool's cpuset has been overwritten; repairing")
            moved = list(self._sizings)
        if moved:
            self.moves.add(None)
        return 1

    async def _narrow_all(self, _: None) -> None:
        async for slots in in_slices(self._members):
            for slot in slots:
                self._narrow(slot)

    def _survey(self) -> None:
        """Finds the pools' members, and the cgroups whose CPU usage the load meter must read."""
        members: list[Slot] = []
        paths: tuple[list[str], list[str]] = ([], [])
        for slot in self._ledger.slots():
            if slot.run.state.live and slot.run.cgroup:
                if is_member := self._is_member(slot):
                    members.append(slot)
                paths[not is_member].append(slot.run.cgroup.of("cpuacct") or slot.run.cgroup.of("cpu") or "")
        if set(members) != set(self._members):
            self._members = deque(members)
        self._terms, self._outdated = usage_terms(*paths), False
        pools = {self._ledger.plan(slot).pool for slot in members}
        self._sizings = {pool: sizing for pool, sizing in self._sizings.items() if pool in pools}

    def _resize(self, pool: str, shared: int, others: float) -> bool:
        """Chooses the pool's next size, and returns whether it has changed."""
        sizes = [len(cpus) for cpus in self._ledger.grants.supply.elastic[pool]]
        before = largest(sizes, self._sizings[pool].cpus)
        buffer = self._ledger.limits.elastic[pool].idle_buffer
        self._sizings[pool] = after = resize(self._sizings[pool], sizes, shared, others, buffer)
        if after.cpus != before:
            self._counts.pool_resizes[pool, "grow" if after.cpus > before else "shrink"] += 1
            if after.cpus == sizes[0]:
                self._on_least(pool, [slot for slot in self._members if self._ledger.plan(slot).pool == pool])
        return after.cpus != before

    def _found(self, slot: Slot) -> CpuSet:
        cgroup = slot.run.cgroup
        return (self._host.cgroups.read(cgroup, [Setting.CPUSET]).cpuset if cgroup else None) or EMPTY

    def _narrow(self, slot: Slot) -> bool:
        """Writes the pool's current CPUs to a member's cgroup, and returns whether that changed its cpuset."""
        if not (self._is_member(slot) and slot.run.cgroup and (most := self._ledger.target(slot).cpuset)):
            return False
        cpus = self.cpus(self._ledger.plan(slot).pool) & most or most
        if (found := self._found(slot)) in (cpus, EMPTY):
            return False
        self._door.write(slot, Values(cpuset=cpus))  # If that fails, the next check tries again.
        return self._found(slot) != found
