"""A container's way from create to exit: the calls that decide, and the events that say how they ended."""

import logging
from dataclasses import dataclass

from msgspec.structs import replace

from runtimehook.clients.cri import NotFound, RuntimeFailure
from runtimehook.engine import barrier, neighbours, repair
from runtimehook.engine.calls import (
    Changed,
    Created,
    CreateFailed,
    Decision,
    Event,
    Exited,
    SandboxDown,
    SandboxUp,
    Started,
    Unsure,
    Updated,
)
from runtimehook.engine.context import Context
from runtimehook.engine.workers import after, within
from runtimehook.model.errors import Refused
from runtimehook.model.records import Stamp, encode
from runtimehook.model.settings import NOTHING
from runtimehook.model.workload import Container, Pod, Resources, State
from runtimehook.plan.recall import without_replay
from runtimehook.plan.slots import Run, Sandbox, Slot

log = logging.getLogger(__name__)
_FULL_ID = 64
# When a pod shrinks, kubelet writes the pod's own cgroup just after its containers, and tells nobody.
_AFTER_RESIZE = 2.0


@dataclass(frozen=True, slots=True)
class _Ticket:
    slot: Slot
    run: Run


class Lifecycle:
    def __init__(self, context: Context) -> None:
        self._context, self._ledger, self._reconciler = context, context.ledger, context.reconciler
        self._frontend, self._writes = context.frontend, context.containers.workers

    async def create(self, pod: Pod, container: Container, pid: int) -> Decision:
        deadline = after(self._frontend.deadlines.lookup)
        # The runtime's copy of the pod comes first: a later create may carry annotations edited since.
        if not self._reconciler.synced or (pod.id not in self._ledger.sandboxes and not pid):
            await within(deadline, self._reconciler.run_once())
        if not pod.id:  # the caller knows it by its UID alone
            known = (one.pod for one in reversed(self._ledger.sandboxes.values()) if one.pod.uid == pod.uid)
            if (pod := next(known, pod)).id == "":
                return Decision()
        sandbox = self._sandbox(pod, pid)
        # Inside the runtime nothing can be done for a sandbox before its first container.
        first = self._frontend.inside_runtime and not sandbox.slots
        repaired = sandbox.repaired or (first and await repair.decide(self._context, sandbox.pod, deadline))
        await self._context.requests.wait(sandbox, deadline)
        settings = self._ledger.settings_for(sandbox, container)
        if sandbox.placement is None and (repaired or settings.asks or self._ledger.grants.supply.granted):
            await within(deadline, self._context.placements.settled([sandbox]))
        if repaired:
            self._ledger.repair(sandbox)
        finished: list[Slot] = []
        await within(deadline, self._find_finished(sandbox, container.name, finished))
        if not finished and self._ledger.runs_short(sandbox, container, settings):
            await within(deadline, self._reconciler.run_once())  # a holder may have gone without an event
        sandbox = self._sandbox(pod, pid)
        decision = self._decide(sandbox, container, finished)
        if self._frontend.inside_runtime and not self._ledger.node.cgroup_v2 and decision.patch:
            # cgroup v1 refuses a quota above the pod's, and runc writes it before NRI tells of the start.
            self._context.flush()
            await self._context.ancestors.raise_pod_quota(sandbox, deadline)
        return decision

    async def _find_finished(self, sandbox: Sandbox, name: str, finished: list[Slot]) -> None:
        """CRI does not say which are init containers: they are those that have succeeded when a new name comes."""
        if name in sandbox.slots and sandbox.slots[name].run.state not in (State.REFUSED, State.CREATING):
            return
        for slot in [slot for slot in sandbox.slots.values() if self._ledger.grant(slot) and slot.name != name]:
            run = slot.run
            try:
                seen = await self._context.runtime.container(run.id) if run.id else None
                succeeded = seen is not None and seen.state is State.EXITED and seen.exit_code == 0
            except NotFound:
                succeeded = run.state is not State.CREATING
            except RuntimeFailure:
                continue
            if succeeded and slot.run is run:
                self._ledger.advance(slot, State.EXITED)
                finished.append(slot)

    def _decide(self, sandbox: Sandbox, container: Container, finished: list[Slot]) -> Decision:
        context, ledger = self._context, self._ledger
        self._reconciler.touch((sandbox.pod.id, container.name))
        if earlier := sandbox.slots.get(container.name):
            neighbours.replied(context, earlier, applied=False)
        try:
            slot = ledger.admit(sandbox, container, [one for one in finished if not one.run.state.live])
        except Refused as refusal:
            context.counts.settings.update((key, "refused", cause) for key, cause in refusal.causes.items())
            context.notices.post(sandbox.pod, container.name, "SettingRefused", str(refusal))
            log.warning("create refused", {"pod": str(sandbox.pod), "container": container.name, "reason": refusal})
            raise
        self._writes.release(slot)
        context.hold(slot, "create")
        context.notices.decided(slot)
        ticket, values = _Ticket(slot, slot.run), slot.run.sent
        parent = sandbox.pod.own_cgroup if sandbox.repaired else ""
        if not values:
            return Decision(ticket=ticket, parent=parent)
        stamp = encode(
            Stamp(1, container.resources, values, ledger.grant(slot), slot.run.container.memory_request)
        ).decode()
        moves = neighbours.narrow_in_reply(context, slot) if self._frontend.inside_runtime else {}
        return Decision(context.containers.patch(values), stamp, ticket, parent, moves)

    async def start(self, container_id: str, pid: int) -> None:
        deadline = after(self._frontend.deadlines.start)
        slot = await self._find(container_id)
        if slot is None or slot.run.state not in (State.CREATING, State.CREATED):
            return
        run = slot.run
        self._created(slot, run.id)  # a start implies it, should that event have been lost
        self._context.flush()
        unmet = await barrier.prepare(self._context, slot, pid, deadline)
        if slot.run.id != run.id or not slot.run.state.live:
            return
        self._context.containers.note_problems(slot, unmet)
        unmet |= self._ledger.plan(slot).refusals()
        if self._ledger.limits.enforce and (required := {k: v for k, v in unmet.items() if k in slot.settings.require}):
            log.warning("start refused", {**slot.log_fields(), "reason": Refused(required)})
            raise Refused(required)
        if unmet.keys() & self._ledger.wanted(slot).settings() and self._context.containers.unsent(slot):
            self._context.note_late(slot)
        self._context.hold(slot, "start")
        self._ledger.advance(slot, State.STARTING)
        self._reconciler.touch(run.id)

    async def update(self, container_id: str, asked: Resources, last_reply: str) -> Decision:
        context, ledger = self._context, self._ledger
        deadline = after(self._frontend.deadlines.start)
        slot = await self._find(container_id)
        if slot is None:
            return Decision()
        run = slot.run
        if self._is_echo(run, asked):
            run.echoed = True
            target = ledger.note_changing(slot)
            run.arriving = target.cpuset
            return Decision(context.containers.patch(target))
        asked, replayed = without_replay(asked, last_reply, run.container.resources)
        run.changed |= replayed  # so that the reply replaces them, with kubelet's values if ours are no longer wanted
        ledger.check_resize(slot, run.container.resources.updated(asked))
        context.hold(slot, "update")
        self._reconciler.touch(run.id)
        context.requests.refresh(slot.sandbox)
        await context.requests.wait(slot.sandbox, after(self._frontend.deadlines.lookup))
        if not self._frontend.inside_runtime:
            await within(deadline, self._writes.paused(slot))
        if slot.run is not run or not run.state.live:
            return Decision()
        run.before_update = run.before_update or run.container.resources
        ledger.resize(slot, run.container.resources.updated(asked))
        context.flush()
        await within(deadline, context.ancestors.workers.settled(context.ancestors.above(slot.sandbox, NOTHING)))
        if not self._frontend.sees_outcomes:
            self._recheck_pod(slot)
        run.offered = ledger.note_changing(slot)
        run.arriving = run.offered.cpuset or run.sent.cpuset or ledger.kubelet_values(slot).cpuset
        context.containers.clear_burst(slot, run.offered.cpu_quota or asked.values().cpu_quota)
        # An override under NRI loses kubelet's swap limit, so there is none where the spec will be right without.
        unaided = (run.sent | asked.values()).only(run.offered.settings())
        needed = run.offered and (run.stale or unaided != run.offered or not self._frontend.inside_runtime)
        if not needed:
            return Decision()
        return Decision(
            context.containers.patch(run.offered), encode(Stamp(1, run.container.resources, run.offered)).decode()
        )

    def _is_echo(self, run: Run, asked: Resources) -> bool:
        # Some runtimes drop `unified` on the way to us.
        own = run.own_update
        return self._frontend.inside_runtime and own is not None and replace(asked, unified=own.unified) == own

    def observe(self, event: Event) -> None:
        ledger = self._ledger
        match event:
            case Changed():
                self._reconciler.request()
            case SandboxUp(pod, pid):
                self._sandbox(pod, pid)
            case SandboxDown(pod_id):
                pod_id = _expand(pod_id, ledger.sandboxes)
                self._reconciler.touch(pod_id)
                if sandbox := ledger.sandboxes.get(pod_id):
                    ledger.drop_sandbox(sandbox)
            case CreateFailed(ticket, maybe):
                self._create_failed(ticket, maybe)
            case Created(container_id, _Ticket() as ticket) if self._is_current(ticket):
                self._created(ticket.slot, container_id)
            case Unsure(""):
                for slot in ledger.slots() if self._frontend.inside_runtime else ():
                    self._writes.release(slot)  # the events that would have ended these calls are lost
                self._reconciler.doubt(*ledger.by_id)
            case _:
                self._container_event(event)

    def _container_event(self, event: Created | Started | Updated | Exited | Unsure) -> None:
        ledger, container_id = self._ledger, _expand(event.id, self._ledger.by_id)
        self._reconciler.touch(container_id)
        slot = ledger.by_id.get(container_id)
        if slot is None:
            if not isinstance(event, Exited):
                self._reconciler.request()
            return
        match event:
            case Created():
                self._created(slot, container_id)
            case Started():
                self._created(slot, container_id)
                ledger.advance(slot, State.RUNNING)
                self._writes.release(slot, "start")
                if self._frontend.inside_runtime and ledger.node.kubelet.memory_qos and slot.run.changed:
                    self._reconciler.doubt(container_id)  # only CRI shows the memory.min that kubelet asked for
            case Updated(_, accepted):
                self._updated(slot, accepted)
            case Exited() if slot.run.state is State.CREATING:
                self._create_failed(_Ticket(slot, slot.run), maybe=False)
            case Exited():
                ledger.advance(slot, State.EXITED)
            case Unsure():
                self._writes.release(slot)
                self._reconciler.doubt(container_id)

    def _is_current(self, ticket: _Ticket) -> bool:
        return ticket.slot.run is ticket.run and ticket.run.state is State.CREATING

    def _created(self, slot: Slot, container_id: str) -> None:
        self._reconciler.touch(container_id, (slot.sandbox.pod.id, slot.name))
        if slot.run.state is State.CREATING:
            self._ledger.created(slot, container_id)
            neighbours.replied(self._context, slot, applied=True)
            self._writes.release(slot, "create")

    def _create_failed(self, ticket: object, maybe: bool) -> None:
        if isinstance(ticket, _Ticket) and self._is_current(ticket):
            slot = ticket.slot
            self._reconciler.touch((slot.sandbox.pod.id, slot.name))
            self._writes.release(slot, "create")
            neighbours.replied(self._context, slot, applied=False)
            if not maybe:
                self._ledger.abandon(slot)
        # Its sandbox may be gone, or the name taken by a container that we have not heard of.
        self._reconciler.request()

    def _updated(self, slot: Slot, accepted: bool) -> None:
        run = slot.run
        run.arriving = None
        if run.echoed:
            run.echoed = False
            return
        if run.before_update is not None:
            if accepted:
                self._ledger.note_sent(slot, run.offered)
            else:
                self._ledger.resize(slot, run.before_update)
            run.before_update, run.offered = None, NOTHING
            self._ledger.dirty_slots.add(slot)
            self._recheck_pod(slot)
        self._writes.release(slot, "update")

    def _recheck_pod(self, slot: Slot) -> None:
        for path in self._context.ancestors.above(slot.sandbox, NOTHING):
            if self._ledger.ancestors.holds(path):
                self._context.ancestors.workers.mark_later(path, _AFTER_RESIZE)

    def _sandbox(self, pod: Pod, pid: int) -> Sandbox:
        self._reconciler.touch(pod.id)
        sandbox = self._ledger.add_sandbox(pod)
        sandbox.pid = sandbox.pid or pid
        if sandbox.placement is None and not self._context.placements.busy(sandbox):
            self._context.placements.mark(sandbox)
        return sandbox

    async def _find(self, container_id: str) -> Slot | None:
        def live() -> Slot | None:
            slot = self._ledger.by_id.get(_expand(container_id, self._ledger.by_id))
            return slot if slot and slot.run.state.live else None

        if live() is None:
            await within(after(self._frontend.deadlines.lookup), self._reconciler.run_once())
        return live()


def _expand(prefix: str, known: dict[str, Sandbox] | dict[str, Slot]) -> str:
    """containerd takes any unique prefix of an id, and crictl passes on what was typed."""
    if prefix in known or len(prefix) >= _FULL_ID:
        return prefix
    matches = [one for one in known if one.startswith(prefix)]
    return matches[0] if len(matches) == 1 and prefix else prefix
