"""The ledger's core: its entries, their claims on CPUs and on the memory budget, and the delivery of its changes."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Concatenate, ParamSpec, TypeVar

from msgspec.structs import replace

from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.node import Node
from runtimehook.model.quantity import UNLIMITED, amount_of
from runtimehook.model.settings import NOTHING, Limits, Settings, Values
from runtimehook.model.workload import Container, Pod, State
from runtimehook.plan import _planning as planning
from runtimehook.plan._changes import (
    AncestorChanged,
    Change,
    GrantsChanged,
    Heard,
    PhaseChanged,
    RecordChanged,
    TargetChanged,
)
from runtimehook.plan.ancestors import Ancestors
from runtimehook.plan.budget import Budget
from runtimehook.plan.cpuset import claim_of, confinement, is_pod_wide
from runtimehook.plan.draft import Draft, Plan
from runtimehook.plan.grants import Grants, Supply
from runtimehook.plan.slots import Run, Sandbox, Slot

Policy = Callable[[Pod, Container], Settings]
Guard = Callable[[Mapping[str, object]], AbstractContextManager[object]]
B = TypeVar("B", bound="Book")
C = TypeVar("C", bound=Change)
P = ParamSpec("P")
R = TypeVar("R")


def publishing(method: Callable[Concatenate[B, P], R]) -> Callable[Concatenate[B, P], R]:
    """Marks a method that changes the ledger. Subscribers hear of it when the outermost such call ends."""

    @functools.wraps(method)
    def publish_after(book: B, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if book._changing:
            return method(book, *args, **kwargs)
        book._changing = True
        try:
            return method(book, *args, **kwargs)
        finally:
            try:
                book._deliver()
            finally:
                book._changing = False

    return publish_after


class Book:
    def __init__(self, node: Node, limits: Limits, policy: Policy, guard: Guard = nullcontext) -> None:
        self._guard = guard
        self.sandboxes: dict[str, Sandbox] = {}
        self.by_id: dict[str, Slot] = {}
        self.ancestors = Ancestors(complete=False)
        self.grants: Grants[Slot | Sandbox] = Grants()
        self._budget: Budget[Slot] = Budget()
        self._supply = Supply()
        # What has not been delivered yet.
        self.dirty_slots: set[Slot] = set()
        self.dirty_records: set[str] = set()
        self._heard: set[object] = set()
        self._others: deque[Change] = deque()
        self._subscribers: defaultdict[type, list[Callable[[Any], None]]] = defaultdict(list)
        self._changing = False
        self.configure(node, limits, policy)

    def subscribe(self, kind: type[C], subscriber: Callable[[C], None]) -> None:
        """A subscriber must not wait. It may change the ledger, and then hears of that too."""
        self._subscribers[kind].append(subscriber)

    @publishing
    def configure(self, node: Node, limits: Limits, policy: Policy) -> None:
        self.node, self.limits, self._policy = node, limits, policy
        self._budget.resize(amount_of(limits.memory_min_budget, node.memory or UNLIMITED))
        self.grants.configure(node, limits)
        self._review(self.slots())

    def slots(self) -> Iterator[Slot]:
        return (slot for sandbox in self.sandboxes.values() for slot in sandbox.slots.values())

    def holds(self, slot: Slot) -> bool:
        sandbox = slot.sandbox
        return self.sandboxes.get(sandbox.pod.id) is sandbox and sandbox.slots.get(slot.name) is slot

    def settings_for(self, sandbox: Sandbox, container: Container) -> Settings:
        return self._policy(sandbox.pod, self._with_request(sandbox, container))

    def plan(self, slot: Slot) -> Plan:
        """What the slot is given, or in observe mode would be."""
        if slot.plan is None:
            draft = self._draft(slot, slot.settings, slot.run.container)
            draft.grant = self.grant(slot)
            if not slot.finished and (claim := claim_of(draft)) and len(draft.grant) < claim.count:
                draft.shortage = self.grants.shortage(holder_of(slot, slot.settings), claim)
            slot.plan = self._plan(slot, draft)
        return slot.plan

    def grant(self, slot: Slot) -> CpuSet:
        return self.grants.held.get(holder_of(slot, slot.settings), EMPTY)

    def claimed(self, slot: Slot) -> CpuSet:
        """Its grant, and during a resize the CPUs that it would go back to."""
        return self.grants.claimed(holder_of(slot, slot.settings))

    def wanted(self, slot: Slot) -> Values:
        return self.plan(slot).values if self.limits.enforce else NOTHING

    def target(self, slot: Slot) -> Values:
        """What the kernel should show: our values, and kubelet's wherever ours are no longer wanted."""
        run, target = slot.run, self.wanted(slot)
        if given_back := run.changed - target.settings():
            target = self.kubelet_values(slot).only(given_back) | target
        if not self.grants.is_open and target.cpuset and run.sent.cpuset:
            # Any other CPU may belong to a container that has not been read yet.
            return replace(target, cpuset=target.cpuset & run.sent.cpuset or run.sent.cpuset)
        return target

    def kubelet_values(self, slot: Slot) -> Values:
        return planning.kubelet_values(self.node, slot)

    def _deliver(self) -> None:
        """The one place from which subscribers are called."""
        while self._subscribers and (change := self._next_change()):
            for subscriber in self._subscribers[type(change)]:
                with self._guard({"in": "subscriber"}):
                    subscriber(change)
        self._heard.clear()
        self._others.clear()

    def _next_change(self) -> Change | None:
        if self._heard:
            heard, self._heard = self._heard, set()
            return Heard(heard)
        if self.ancestors.dirty:
            return AncestorChanged(self.ancestors.dirty.pop())
        if self.dirty_slots:
            return TargetChanged(self.dirty_slots.pop())
        if self._others:
            return self._others.popleft()
        return RecordChanged(self.dirty_records.pop()) if self.dirty_records else None

    def _hear_of(self, slot: Slot) -> None:
        self._heard.update((slot.run.id, (slot.sandbox.pod.id, slot.name)))

    def _with_request(self, sandbox: Sandbox, container: Container) -> Container:
        if sandbox.requests is not None:
            return replace(container, memory_request=sandbox.requests.get(container.name, 0))
        earlier = sandbox.slots.get(container.name)
        return replace(container, memory_request=earlier.run.container.memory_request) if earlier else container

    def _begin(self, slot: Slot, run: Run) -> None:
        self.by_id.pop(slot.run.id, None)
        slot.run = run
        slot.finished &= not run.state.live
        slot.sandbox.slots[slot.name] = slot
        if run.id:
            self.by_id[run.id] = slot
        self._others.append(PhaseChanged(slot))

    def _draft(self, slot: Slot, settings: Settings, container: Container) -> Draft:
        return Draft(settings, slot.sandbox.pod, container, self.node, slot.sandbox.placement, self.grants.supply)

    def _try(self, slot: Slot, settings: Settings, container: Container, inherited: CpuSet = EMPTY) -> Plan:
        """The plan that a container would get. Changes nothing."""
        draft = self._draft(slot, settings, container)
        if claim := claim_of(draft):
            draft.grant = self.grants.offer(holder_of(slot, settings), claim, inherited).cpus
            draft.shortage = "" if draft.grant else self.grants.shortage(holder_of(slot, settings), claim)
        return self._plan(slot, draft)

    def _plan(self, slot: Slot, draft: Draft) -> Plan:
        if draft.settings.ignored_by:
            return Plan()
        with self._guard(slot.log_fields()):
            return planning.plan_of(draft, functools.partial(self._budget.refusal, slot))
        return planning.failed_plan(draft)

    def _claim(self, slot: Slot, settings: Settings | None = None) -> set[Slot]:
        """Renews a slot's claims on the memory budget and on CPUs. Returns those whose share has changed."""
        if slot.run.state is State.REFUSED:
            return set()
        slot.settings = settings or self._policy(slot.sandbox.pod, slot.run.container)
        draft, live = self._draft(slot, slot.settings, slot.run.container), slot.run.state.live
        present, pod_wide = self.holds(slot), is_pod_wide(slot.settings)
        if present and not slot.finished and not pod_wide:
            self.grants.claim(slot, claim_of(draft, live), confinement(draft))
        else:
            self.grants.release(slot)
        if present and pod_wide:
            self.grants.claim(slot.sandbox, claim_of(draft))
        elif not any(is_pod_wide(other.settings) for other in slot.sandbox.slots.values()):
            self.grants.release(slot.sandbox)
        share = None
        with self._guard(slot.log_fields()):
            share = planning.memory_share(draft) if live else None
        if live and slot.run.progress.before_update is not None:
            share = self._budget.covering(slot, share)
        return {slot} | self._budget.claim(slot, share)

    def _review(self, slots: Iterable[Slot], already: Iterable[Slot] = ()) -> None:
        for sandbox in self._renew(slots, already):
            self._sum_up(sandbox)

    def _renew(self, slots: Iterable[Slot], already: Iterable[Slot]) -> set[Sandbox]:
        """Renews these slots' claims, and marks everybody whom that affects. Returns whose sums may have changed."""
        affected = set(already).union(*map(self._claim, slots)).union(members(self.grants.settle()))
        summed = {slot.sandbox for slot in affected}
        if self.grants.supply != self._supply:
            # Only cpusets follow the shared pool, and no ancestor depends on those.
            self._supply = self.grants.supply
            affected.update(slot for slot in self.slots() if slot.run.state.live and not self.grants.met(slot))
            self._others.append(GrantsChanged())
        for slot in affected:
            slot.plan = None
            self.dirty_records.add(slot.sandbox.pod.id)
        self.dirty_slots |= affected
        return summed

    def _sum_up(self, sandbox: Sandbox) -> None:
        live = [slot for slot in sandbox.slots.values() if slot.run.state.live]
        self.ancestors.update(sandbox, [(slot.run, self.wanted(slot)) for slot in live])


def holder_of(slot: Slot, settings: Settings) -> Slot | Sandbox:
    """Whose grant the container runs on: its own, or its pod's."""
    return slot.sandbox if is_pod_wide(settings) else slot


def members(holders: Iterable[Slot | Sandbox]) -> list[Slot]:
    return [slot for holder in holders for slot in ([holder] if isinstance(holder, Slot) else holder.slots.values())]
