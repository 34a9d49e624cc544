"""The ledger: every sandbox and slot on the node, and what each is given.

Nothing here waits or writes. A change only marks what has become dirty, and the engine acts on that.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext

from msgspec.structs import replace

from runtimehook.model.errors import INTERNAL_ERROR, Refused
from runtimehook.model.node import Node, Placement
from runtimehook.model.quantity import UNLIMITED, amount_of
from runtimehook.model.records import ContainerRecord, PodRecord
from runtimehook.model.settings import NOTHING, Limits, Setting, Settings, Values
from runtimehook.model.workload import Container, Pod, Resources, State
from runtimehook.plan.ancestors import Ancestors
from runtimehook.plan.bandwidth import give_bandwidth
from runtimehook.plan.budget import Budget, Share
from runtimehook.plan.cpuset import give_cpus, give_mems, usable_cpus, usable_mems
from runtimehook.plan.draft import Draft, Plan
from runtimehook.plan.memory import give_memory
from runtimehook.plan.recall import Recollection
from runtimehook.plan.slots import Run, Sandbox, Slot

Policy = Callable[[Pod, Container], Settings]
Guard = Callable[[Mapping[str, object]], AbstractContextManager[object]]


class Ledger:
    def __init__(self, node: Node, limits: Limits, policy: Policy, guard: Guard = nullcontext) -> None:
        self._guard = guard
        self.sandboxes: dict[str, Sandbox] = {}
        self.by_id: dict[str, Slot] = {}
        self.ancestors = Ancestors()
        self.dirty_slots: set[Slot] = set()
        self.dirty_records: set[str] = set()
        self._budget: Budget[Slot] = Budget()
        self.configure(node, limits, policy)

    def configure(self, node: Node, limits: Limits, policy: Policy) -> None:
        self.node, self.limits, self._policy = node, limits, policy
        self._budget.resize(amount_of(limits.memory_min_budget, node.memory or UNLIMITED))
        self._review(self.slots())

    def slots(self) -> Iterator[Slot]:
        return (slot for sandbox in self.sandboxes.values() for slot in sandbox.slots.values())

    def holds(self, slot: Slot) -> bool:
        sandbox = slot.sandbox
        return self.sandboxes.get(sandbox.pod.id) is sandbox and sandbox.slots.get(slot.name) is slot

    def add_sandbox(self, pod: Pod) -> Sandbox:
        if pod.id not in self.sandboxes:
            self.sandboxes[pod.id] = Sandbox(pod)
            self.dirty_records.add(pod.id)
        return self.sandboxes[pod.id]

    def place(self, sandbox: Sandbox, placement: Placement) -> None:
        if placement != sandbox.placement and self.sandboxes.get(sandbox.pod.id) is sandbox:
            self.ancestors.update(sandbox, [])
            sandbox.placement = placement
            self.dirty_records.add(sandbox.pod.id)
            self._review(sandbox.slots.values())

    def drop_sandbox(self, sandbox: Sandbox) -> None:
        del self.sandboxes[sandbox.pod.id]
        self.dirty_records.add(sandbox.pod.id)
        self._drop(list(sandbox.slots.values()))

    def concerns(self, sandbox: Sandbox, container: Container) -> bool:
        """Whether a new container would be given anything at all."""
        return bool(self._policy(sandbox.pod, container).asks)

    def admit(self, sandbox: Sandbox, container: Container) -> Slot:
        """Begins a new run of a slot. A refusal changes nothing for anybody else."""
        slot = sandbox.slots.get(container.name) or Slot(sandbox, Run(container, State.REFUSED))
        settings = self._policy(sandbox.pod, container)
        if settings.require and self.limits.enforce:
            trial = self._plan(slot, settings, container)
            if unmet := {key: why for key, why in trial.refusals().items() if key in settings.require}:
                if slot.run.state is State.REFUSED:
                    slot.settings, slot.plan = settings, Plan(NOTHING, trial.outcomes)
                    sandbox.slots[container.name] = slot
                    self.dirty_records.add(sandbox.pod.id)
                raise Refused(unmet)
        if slot.run.state not in (State.REFUSED, State.CREATING):
            slot.previous = slot.run
        self._begin(slot, Run(container, State.CREATING))
        self._review([slot], settings)
        self.note_sent(slot, self.target(slot))
        return slot

    def created(self, slot: Slot, container_id: str) -> None:
        slot.run.container = replace(slot.run.container, id=container_id)
        slot.previous = None
        self.by_id[container_id] = slot
        self.advance(slot, State.CREATED)

    def abandon(self, slot: Slot) -> None:
        """The create failed: the slot is as it was before."""
        if slot.previous is None:
            self._drop([slot])
            return
        self._begin(slot, slot.previous)
        slot.previous = None
        self._review([slot])

    def advance(self, slot: Slot, state: State) -> None:
        """Moves a run on. An event for a state that it has passed changes nothing."""
        order = list(State)
        if order.index(state) <= order.index(slot.run.state):
            return
        slot.run.state = state
        self.dirty_slots.add(slot)
        self.dirty_records.add(slot.sandbox.pod.id)
        if not state.live:
            self._review([slot])

    def resize(self, slot: Slot, resources: Resources) -> None:
        slot.run.container = replace(slot.run.container, resources=resources)
        self._review([slot])

    def adopt(self, found: list[tuple[Sandbox, Recollection]]) -> list[Slot]:
        """Takes in containers whose making or latest update we did not see."""
        slots = []
        for sandbox, memory in found:
            slot = sandbox.slots.get(memory.run.container.name) or Slot(sandbox, memory.run)
            slot.previous = None
            self._begin(slot, memory.run)
            slots.append(slot)
        # Those who hold a share of the budget claim first, so that a restart moves nothing.
        holders = {slot for slot, (_, memory) in zip(slots, found, strict=True) if memory.spec.memory_min}
        self._review(sorted(slots, key=lambda slot: slot not in holders))
        for slot, (_, memory) in zip(slots, found, strict=True):
            memory.attribute(self.kubelet_values(slot), self.wanted(slot))
        self._review(slots)
        return slots

    def plan(self, slot: Slot) -> Plan:
        """What the slot is given, or in observe mode would be."""
        if slot.plan is None:
            slot.plan = self._plan(slot, slot.settings, slot.run.container)
        return slot.plan

    def wanted(self, slot: Slot) -> Values:
        return self.plan(slot).values if self.limits.enforce else NOTHING

    def target(self, slot: Slot) -> Values:
        """What the kernel should show: our values, and kubelet's wherever ours are no longer wanted."""
        wanted = self.wanted(slot)
        given_back = slot.run.changed - wanted.settings()
        return self.kubelet_values(slot).only(given_back) | wanted if given_back else wanted

    def kubelet_values(self, slot: Slot) -> Values:
        """What the kernel would show without us. A runtime update cannot unset a value, so each has a spelling."""
        original, placement = slot.run.container.resources, slot.sandbox.placement
        unset = Values(
            cpuset=usable_cpus(self.node, placement),
            cpuset_mems=usable_mems(self.node, placement),
            cpu_quota=UNLIMITED,
            cpu_period=original.period,
            cpu_burst=0,
            memory_min=0,
            memory_low=0,
            memory_high=UNLIMITED,
        )
        return unset | original.values()

    def note_changing(self, slot: Slot) -> Values:
        """Returns the target, which is about to be sent and may take effect even if the call fails."""
        target = self.target(slot)
        slot.run.changed |= target.settings()
        self.dirty_records.add(slot.sandbox.pod.id)
        return target

    def note_sent(self, slot: Slot, values: Values) -> None:
        """The runtime has these values now, or will have."""
        run = slot.run
        quota_moved = values.cpu_quota not in (None, run.sent.cpu_quota)
        run.sent |= values
        run.changed |= values.settings()
        self.dirty_records.add(slot.sandbox.pod.id)
        if quota_moved:
            self._sum_up(slot.sandbox)

    def note_verified(self, slot: Slot) -> None:
        """The kernel shows the target, so what has been given back is kubelet's again."""
        run, ours = slot.run, self.wanted(slot).settings()
        if not run.changed <= ours:
            run.changed, run.sent = run.changed & ours, run.sent.only(ours)
            self.dirty_records.add(slot.sandbox.pod.id)

    def still_changed(self, slot: Slot) -> bool:
        """Whether the container may hold a value that is not kubelet's."""
        run = slot.run
        restored = self.kubelet_values(slot).only(run.changed)
        return bool(run.changed) and (run.state is State.RUNNING or run.sent.only(run.changed) != restored)

    def record(self, pod_id: str) -> PodRecord | None:
        sandbox = self.sandboxes.get(pod_id)
        if sandbox is None:
            return None
        return PodRecord(1, sandbox.pod, sandbox.placement, tuple(map(self.container_record, sandbox.slots.values())))

    def container_record(self, slot: Slot) -> ContainerRecord:
        run, plan, settings = slot.run, self.plan(slot), slot.settings
        return ContainerRecord(
            container=run.container,
            state=run.state,
            wanted=plan.values,
            sent=run.sent,
            changed=run.changed,
            outcomes=dict(plan.outcomes),
            problems=dict(run.problems),
            required=settings.require,
            ignored_by=settings.ignored_by,
            warnings=settings.warnings,
            cgroup=run.cgroup,
            late=run.late,
        )

    def _begin(self, slot: Slot, run: Run) -> None:
        self.by_id.pop(slot.run.id, None)
        slot.run = run
        slot.sandbox.slots[slot.name] = slot
        if run.id:
            self.by_id[run.id] = slot

    def _drop(self, slots: list[Slot]) -> None:
        for slot in slots:
            self.by_id.pop(slot.run.id, None)
            del slot.sandbox.slots[slot.name]
            slot.run.state = State.EXITED
        self._review(slots)

    def _draft(self, slot: Slot, settings: Settings, container: Container) -> Draft:
        return Draft(settings, slot.sandbox.pod, container, self.node, slot.sandbox.placement)

    def _plan(self, slot: Slot, settings: Settings, container: Container) -> Plan:
        if settings.ignored_by:
            return Plan()
        draft = self._draft(slot, settings, container)
        with self._guard(slot.log_fields()):
            give_cpus(draft)
            give_mems(draft)
            give_bandwidth(draft)
            give_memory(draft)
            if (share := _share(draft)) and (refusal := self._budget.refusal(slot, share)):
                draft.refuse(Setting.MEMORY_MIN, refusal)
            return draft.plan()
        for setting in settings.asks:
            draft.refuse(setting, INTERNAL_ERROR)
        return Plan(NOTHING, draft.outcomes)

    def _review(self, slots: Iterable[Slot], settings: Settings | None = None) -> None:
        """Renews these slots' claims, and marks everybody whom that affects."""
        affected: set[Slot] = set()
        for slot in slots:
            if slot.run.state is State.REFUSED:
                continue
            slot.settings = settings or self._policy(slot.sandbox.pod, slot.run.container)
            draft = self._draft(slot, slot.settings, slot.run.container)
            with self._guard(slot.log_fields()):
                give_memory(draft)
            affected.add(slot)
            affected |= self._budget.claim(slot, _share(draft) if slot.run.state.live else None)
        for slot in affected:
            slot.plan = None
        self.dirty_slots |= affected
        for sandbox in {slot.sandbox for slot in affected}:
            self.dirty_records.add(sandbox.pod.id)
            self._sum_up(sandbox)

    def _sum_up(self, sandbox: Sandbox) -> None:
        live = [slot for slot in sandbox.slots.values() if slot.run.state.live]
        self.ancestors.update(sandbox, [(slot.run, self.wanted(slot)) for slot in live])


def _share(draft: Draft) -> Share | None:
    size = draft.values.get(Setting.MEMORY_MIN)
    return Share(size, draft.settings.asks[Setting.MEMORY_MIN].by_rule) if isinstance(size, int) and size else None
