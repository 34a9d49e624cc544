"""The ledger: every sandbox and slot on the node, and what each is given.

Nothing here waits or writes. A change only marks what has become dirty, and the engine acts on that.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from msgspec.structs import replace

from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.errors import INTERNAL_ERROR, Refused
from runtimehook.model.node import V2, Cgroup, Node, Placement, Topology
from runtimehook.model.quantity import UNLIMITED, amount_of
from runtimehook.model.settings import NOTHING, UNSET, Cause, Limits, Setting, Settings, Values
from runtimehook.model.workload import PLAIN_PATH, Container, Pod, Resources, State
from runtimehook.plan.ancestors import Ancestors
from runtimehook.plan.bandwidth import give_bandwidth
from runtimehook.plan.budget import Budget, Share
from runtimehook.plan.cpuset import claim_of, confinement, give_cpus, give_mems, is_pod_wide, usable_cpus, usable_mems
from runtimehook.plan.draft import Draft, Plan
from runtimehook.plan.grants import Grants, Supply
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
        self.grants: Grants[Slot | Sandbox] = Grants()
        self._supply = Supply()
        self.configure(node, limits, policy)

    def configure(self, node: Node, limits: Limits, policy: Policy) -> None:
        self.node, self.limits, self._policy = node, limits, policy
        self._budget.resize(amount_of(limits.memory_min_budget, node.memory or UNLIMITED))
        self.grants.configure(node, limits)
        self._review(self.slots())

    def change_topology(self, topology: Topology) -> None:
        self.configure(dataclasses.replace(self.node, topology=topology), self.limits, self._policy)

    def open(self) -> None:
        """Every container on the node is known, so the CPUs that none of them holds are free."""
        self.grants.open()
        self._review(_members(self.grants.waiting()))

    def slots(self) -> Iterator[Slot]:
        return (slot for sandbox in self.sandboxes.values() for slot in sandbox.slots.values())

    def holds(self, slot: Slot) -> bool:
        sandbox = slot.sandbox
        return self.sandboxes.get(sandbox.pod.id) is sandbox and sandbox.slots.get(slot.name) is slot

    def add_sandbox(self, pod: Pod) -> Sandbox:
        if pod.id not in self.sandboxes:
            self.sandboxes[pod.id] = Sandbox(pod, repaired=pod.cgroup_parent.endswith(".slice" + PLAIN_PATH))
            self.dirty_records.add(pod.id)
        return self.sandboxes[pod.id]

    def place(self, sandbox: Sandbox, placement: Placement) -> None:
        if placement != sandbox.placement and self.sandboxes.get(sandbox.pod.id) is sandbox:
            self.ancestors.update(sandbox, [])
            sandbox.placement = placement
            self.dirty_records.add(sandbox.pod.id)
            self._review(sandbox.slots.values())

    def repair(self, sandbox: Sandbox) -> None:
        """The sandbox's containers go inside its pod's cgroup from now on, wherever its pause process is."""
        sandbox.repaired = True
        self.dirty_records.add(sandbox.pod.id)
        if (found := sandbox.placement) and found.misplaces(sandbox.pod):
            self.place(sandbox, Placement(Cgroup({V2: sandbox.pod.own_cgroup}), True, found.has_burst))

    def drop_sandbox(self, sandbox: Sandbox) -> None:
        del self.sandboxes[sandbox.pod.id]
        self.dirty_records.add(sandbox.pod.id)
        self._drop(list(sandbox.slots.values()))

    def settings_for(self, sandbox: Sandbox, container: Container) -> Settings:
        return self._policy(sandbox.pod, self._with_request(sandbox, container))

    def runs_short(self, sandbox: Sandbox, container: Container, settings: Settings) -> bool:
        """Whether a new container would wait for exclusive CPUs, or take them from another."""
        slot = sandbox.slots.get(container.name) or Slot(sandbox, Run(container, State.REFUSED))
        claim = claim_of(self._draft(slot, settings, container))
        return claim is not None and not self.grants.fits(_holder(slot, settings), claim)

    def admit(self, sandbox: Sandbox, container: Container, finished: Sequence[Slot] = ()) -> Slot:
        """Begins a new run of a slot. `finished` are the pod's init containers. A refusal costs nobody anything."""
        slot = sandbox.slots.get(container.name) or Slot(sandbox, Run(container, State.REFUSED))
        container = self._with_request(sandbox, container)
        settings = self._policy(sandbox.pod, container)
        for done in finished:
            done.finished = True
            sandbox.inherited |= self.grants.held.get(done, EMPTY)
            self.grants.claim(done, None)
        inherited = sandbox.inherited if slot.run.state in (State.REFUSED, State.CREATING) else EMPTY
        if settings.require and self.limits.enforce:
            trial = self._try(slot, settings, container, inherited)
            if unmet := {key: why for key, why in trial.refusals().items() if key in settings.require}:
                if slot.run.state is State.REFUSED:
                    slot.settings, slot.plan = settings, Plan(NOTHING, trial.outcomes)
                    sandbox.slots[container.name] = slot
                    self.dirty_records.add(sandbox.pod.id)
                self._review(finished)
                raise Refused(unmet, {key: trial.outcomes[key].cause for key in unmet})
        if slot.run.state not in (State.REFUSED, State.CREATING):
            slot.previous = slot.run
        self._begin(slot, Run(container, State.CREATING))
        affected = self._claim(slot, settings)
        if self.grants.claims(holder := _holder(slot, settings)):
            self.grants.serve(holder, inherited)
        touched = self._renew(finished, affected)
        slot.run.sent = self.wanted(slot)
        slot.run.changed = slot.run.sent.settings()
        for one in touched:
            self._sum_up(one)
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

    def finish(self, slot: Slot) -> None:
        """It was an init container, and will not run again."""
        slot.finished = True
        self._review([slot])

    def check_resize(self, slot: Slot, resources: Resources) -> None:
        """Raises Refused if the container would lose exclusive CPUs that it requires."""
        if self.grant(slot) and Setting.CPUSET in slot.settings.require and self.limits.enforce:
            container = replace(slot.run.container, resources=resources)
            outcome = self._try(slot, self._policy(slot.sandbox.pod, container), container).outcomes[Setting.CPUSET]
            if outcome.state != "given":
                raise Refused({Setting.CPUSET: outcome.reason})

    def resize(self, slot: Slot, resources: Resources) -> None:
        slot.run.container = replace(slot.run.container, resources=resources)
        self._review([slot])

    def learn_requests(self, sandbox: Sandbox, requests: Mapping[str, int]) -> None:
        sandbox.requests = requests
        for slot in sandbox.slots.values():
            slot.run.container = self._with_request(sandbox, slot.run.container)
        self._review(sandbox.slots.values())

    def adopt(self, found: list[tuple[Sandbox, Recollection]]) -> list[Slot]:
        """Takes in containers whose making or latest update we did not see."""
        memories = {}
        for sandbox, memory in found:
            slot = sandbox.slots.get(memory.run.container.name) or Slot(sandbox, memory.run)
            slot.previous = None
            memory.run.container = self._with_request(sandbox, memory.run.container)
            self._begin(slot, memory.run)
            memories[slot] = memory
        # We know better than the spec what a container holds that has claimed before.
        claimed = {holder for slot in memories for holder in (slot, slot.sandbox) if self.grants.claims(holder)}
        affected: set[Slot] = set()
        # Those who hold a share of the budget claim first, so that a restart moves nothing.
        for slot in sorted(memories, key=lambda slot: not memories[slot].spec.memory_min):
            affected |= self._claim(slot)
        grants = {_holder(slot, slot.settings): memory.grant() for slot, memory in memories.items()}
        certain_first = sorted(grants.items(), key=lambda item: not item[1][1])
        self.grants.restore({holder: cpus for holder, (cpus, _) in certain_first if holder not in claimed})
        self._review((), affected)
        for slot, memory in memories.items():
            memory.attribute(self.kubelet_values(slot), self.wanted(slot))
        self._review(memories)
        return list(memories)

    def plan(self, slot: Slot) -> Plan:
        """What the slot is given, or in observe mode would be."""
        if slot.plan is None:
            draft = self._draft(slot, slot.settings, slot.run.container)
            draft.grant = self.grant(slot)
            if not draft.grant and not slot.finished and (claim := claim_of(draft)):
                draft.shortage = self.grants.shortage(_holder(slot, slot.settings), claim)
            slot.plan = self._plan(slot, draft)
        return slot.plan

    def grant(self, slot: Slot) -> CpuSet:
        return self.grants.held.get(_holder(slot, slot.settings), EMPTY)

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
        lists = Values(cpuset=usable_cpus(self.node, placement), cpuset_mems=usable_mems(self.node, placement))
        return UNSET | lists | original.values()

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

    def _drop(self, slots: list[Slot]) -> None:
        for slot in slots:
            self.by_id.pop(slot.run.id, None)
            del slot.sandbox.slots[slot.name]
            slot.run.state = State.EXITED
        self._review(slots)

    def _draft(self, slot: Slot, settings: Settings, container: Container) -> Draft:
        return Draft(settings, slot.sandbox.pod, container, self.node, slot.sandbox.placement, self.grants.supply)

    def _try(self, slot: Slot, settings: Settings, container: Container, inherited: CpuSet = EMPTY) -> Plan:
        draft = self._draft(slot, settings, container)
        if claim := claim_of(draft):
            draft.grant = self.grants.offer(_holder(slot, settings), claim, inherited).cpus
            draft.shortage = "" if draft.grant else self.grants.shortage(_holder(slot, settings), claim)
        return self._plan(slot, draft)

    def _plan(self, slot: Slot, draft: Draft) -> Plan:
        if draft.settings.ignored_by:
            return Plan()
        with self._guard(slot.log_fields()):
            give_memory(draft)
            give_cpus(draft)
            give_mems(draft)
            give_bandwidth(draft)
            draft.give_the_rest()
            if (share := _share(draft)) and (refusal := self._budget.refusal(slot, share)):
                draft.refuse(Setting.MEMORY_MIN, refusal, Cause.BUDGET)
            return draft.plan()
        for setting in draft.settings.asks:
            draft.refuse(setting, INTERNAL_ERROR, Cause.INTERNAL)
        return Plan(NOTHING, draft.outcomes)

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
            self.grants.claim(slot, None)
        if present and pod_wide:
            self.grants.claim(slot.sandbox, claim_of(draft))
        elif not any(is_pod_wide(other.settings) for other in slot.sandbox.slots.values()):
            self.grants.claim(slot.sandbox, None)
        with self._guard(slot.log_fields()):
            give_memory(draft)
        return {slot} | self._budget.claim(slot, _share(draft) if live else None)

    def _review(self, slots: Iterable[Slot], already: Iterable[Slot] = ()) -> None:
        for sandbox in self._renew(slots, already):
            self._sum_up(sandbox)

    def _renew(self, slots: Iterable[Slot], already: Iterable[Slot]) -> set[Sandbox]:
        """Renews these slots' claims, and marks everybody whom that affects. Returns whose sums may have changed."""
        affected = set(already).union(*map(self._claim, slots)).union(_members(self.grants.settle()))
        summed = {slot.sandbox for slot in affected}
        if self.grants.supply != self._supply:
            # Only cpusets follow the shared pool, and no ancestor depends on those.
            self._supply, held = self.grants.supply, self.grants.held
            affected.update(slot for slot in self.slots() if slot.run.state.live and slot not in held)
        for slot in affected:
            slot.plan = None
            self.dirty_records.add(slot.sandbox.pod.id)
        self.dirty_slots |= affected
        return summed

    def _sum_up(self, sandbox: Sandbox) -> None:
        live = [slot for slot in sandbox.slots.values() if slot.run.state.live]
        self.ancestors.update(sandbox, [(slot.run, self.wanted(slot)) for slot in live])


def _holder(slot: Slot, settings: Settings) -> Slot | Sandbox:
    return slot.sandbox if is_pod_wide(settings) else slot


def _members(holders: Iterable[Slot | Sandbox]) -> list[Slot]:
    return [slot for holder in holders for slot in ([holder] if isinstance(holder, Slot) else holder.slots.values())]


def _share(draft: Draft) -> Share | None:
    size = draft.values.get(Setting.MEMORY_MIN)
    return Share(size, draft.settings.asks[Setting.MEMORY_MIN].by_rule) if isinstance(size, int) and size else None
