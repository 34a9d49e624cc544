"""The part of the ledger that rebuilds entries after a restart or a lost event."""

from collections.abc import Mapping

from msgspec.structs import replace

from runtimehook.model.cgroups import is_pod
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.records import ContainerRecord, Holdings
from runtimehook.model.workload.pods import State
from runtimehook.model.workload.runtime import SeenContainer
from runtimehook.plan.entries import Sandbox, Slot
from runtimehook.plan.ledger.changes import LedgerOpened
from runtimehook.plan.ledger.feed import Feed, publishing
from runtimehook.plan.ledger.planner import Planner, holder_of, members, with_request
from runtimehook.plan.ledger.recall import Recollection
from runtimehook.plan.ledger.registry import Registry
from runtimehook.plan.phases import Step
from runtimehook.plan.pod.resources import allow_for_unseen_resize, newly_shared
from runtimehook.plan.settings.planning import kubelet_values


class Recovery:
    def __init__(self, registry: Registry, planner: Planner, feed: Feed) -> None:
        self._registry, self._planner, self._grants, self._feed = registry, planner, planner.grants, feed
        # The cgroups of pods that have a container which the runtime cannot describe, each with such containers'
        # grants.
        self.undescribed: dict[str, CpuSet] = {}

    @publishing
    def recall(self, granted: CpuSet, pools: Mapping[str, CpuSet]) -> None:
        """Loads what an earlier daemon recorded about the whole node: its granted CPUs and its pools."""
        self._grants.recall(granted, pools)

    @publishing
    def open(self) -> None:
        """Starts to grant CPUs. Call this once every container that may hold a grant is known."""
        self._grants.open()
        self._feed.post(LedgerOpened())
        self._planner.review(members(self._grants.waiting()))
        for slot in self._registry.slots():
            if slot.settings.asks and not (slot.recalled and self._planner.limits.enforce):
                self._feed.slots.add(slot)
            if slot.run.applied.sent.cpuset and slot.run.applied.sent.cpuset != self._planner.wanted(slot).cpuset:
                self._feed.slots.add(slot)

    @publishing
    def adopt(self, found: list[tuple[Sandbox, Recollection]]) -> list[Slot]:
        """Adds containers whose create or latest update this daemon did not see."""
        memories = {self._take_run(sandbox, memory): memory for sandbox, memory in found}
        siblings: list[Slot] = []
        for sandbox in {slot.sandbox for slot in memories}:
            served = all(memories[slot].known for slot in sandbox.slots.values() if slot in memories)
            allow_for_unseen_resize(sandbox, self._grants.held, served)
            sandbox.account.shared |= newly_shared(sandbox, self._grants.held)
            if self._planner.refresh_resources(sandbox):
                siblings += (slot for slot in sandbox.slots.values() if slot not in memories)
        # If a container already has a claim, the ledger's grant is more reliable than the cpuset in its spec.
        claimed = {holder for slot in memories for holder in (slot, slot.sandbox) if self._grants.claims(holder)}
        affected = self._restore_claims(memories, claimed)
        # Such a grant may now follow a resize, and as in any resize it may move to stay on one NUMA node.
        pending = {holder_of(slot, slot.settings) for slot in memories if slot.run.progress.before_update is not None}
        resizing = pending | claimed & {holder_of(slot, slot.settings) for slot in memories}
        for holder in resizing:
            self._grants.begin(holder)
        self._planner.review(siblings, affected)
        for holder in resizing - pending:
            self._grants.commit(holder)
            self._planner.review(())
        return list(memories)

    @publishing
    def keep_for_undescribed(self, cpus: Mapping[str, CpuSet], parents: Mapping[str, str]) -> dict[str, CpuSet]:
        """Takes the CPUs and the parent cgroup of each container that nobody can describe. Returns their grants."""
        kept = self._grants.keep_for(cpus)
        self.undescribed = {}
        for key, parent in parents.items():
            if is_pod(parent):
                self.undescribed[parent] = self.undescribed.get(parent, EMPTY) | kept.get(key, EMPTY)
        return kept

    @publishing
    def confirm(self, slot: Slot, seen: SeenContainer) -> bool:
        """Accepts the runtime's description of a container if it agrees with the ledger. Otherwise returns False."""
        run = slot.run
        same_state = seen.state is run.state or (seen.state, run.state) == (State.CREATED, State.STARTING)
        if not same_state or run.progress.before_update is not None:
            return False
        if seen.spec.values() != run.container.resources.values() | run.applied.in_spec:
            return False
        if run.applied.in_spec.cpu_quota not in (None, run.applied.sent.cpu_quota):
            return False  # kubelet may have resized to the quota that we left in the spec, which only the kernel shows
        hidden = seen.requested.unified.keys() - run.container.resources.unified.keys()
        if hidden and seen.stamp_in_spec_only:
            return False  # kubelet sent values that NRI did not show us
        run.described = True
        # We may have learnt of the start long after it happened.
        run.started_at = min(filter(None, (run.started_at, seen.started_since_boot)), default=0)
        if slot.first is None:
            slot.first = Recollection(slot.sandbox.pod, seen, None, {}).first
            allow_for_unseen_resize(slot.sandbox, self._grants.held, served=True)  # it came from a record
            self._planner.detect_shared(slot.sandbox)
        return self._registry.step(slot, Step.DESCRIBED)

    @publishing
    def described(self, slot: Slot, seen: SeenContainer, record: ContainerRecord, mark: Holdings) -> Recollection:
        """Rebuilds a container of which the ledger was unsure from the runtime's description.

        `record` is what the ledger believed until now.
        """
        run, before = slot.run, slot.run.progress.before_update
        if before and seen.spec.cpu_shares == before.cpu_shares != run.container.resources.cpu_shares:
            record = replace(record, container=replace(run.container, resources=before))  # the resize did not land
        memory = Recollection(slot.sandbox.pod, seen, record, mark)
        if run.state is State.STARTING and seen.state is State.CREATED:
            memory.run.state = run.state  # CRI has no state for a start that is under way
        self._registry.step(slot, Step.DESCRIBED)
        memory.run.cgroup, memory.run.is_daemon = run.cgroup, run.is_daemon
        memory.run.loan, memory.run.borrowing = run.loan, run.borrowing
        self.adopt([(slot.sandbox, memory)])
        return memory

    def _take_run(self, sandbox: Sandbox, memory: Recollection) -> Slot:
        slot = sandbox.slots.get(memory.run.container.name) or Slot(sandbox, memory.run)
        slot.previous, slot.first = None, slot.first or memory.first
        slot.recalled = memory.known and not self._grants.is_open
        memory.run.container = with_request(sandbox, memory.run.container)
        self._registry.begin_run(slot, memory.run)
        memory.attribute(kubelet_values(self._planner.node, slot))
        return slot

    def _restore_claims(self, memories: Mapping[Slot, Recollection], claimed: set[Slot | Sandbox]) -> set[Slot]:
        """Gives adopted containers the CPUs and the memory budget that they had. Returns the affected slots."""
        affected: set[Slot] = set()
        # Containers that already have memory.min claim the budget first, so that a restart takes it from none of them.
        for slot in sorted(memories, key=lambda slot: not memories[slot].current.memory_min):
            affected |= self._planner.claim(slot)
            slot.run.starting_up &= self._registry.startup_left(slot) > 0
            # If a resize was pending, the kernel shows whether the old CPUs or the new ones are in use.
            self._grants.abort(holder_of(slot, slot.settings), memories[slot].current.cpuset or EMPTY)
        grants = {holder_of(slot, slot.settings): one.grant(self._grants.reserved) for slot, one in memories.items()}
        certain_first = sorted(grants.items(), key=lambda item: not item[1][1])
        self._grants.restore({holder: cpus for holder, (cpus, _) in certain_first if holder not in claimed})
        return affected
