"""The ledger's sandboxes and slots by their ids, and the steps by which a run begins, goes on and ends."""

from collections.abc import Callable, Iterable, Iterator

from runtimehook.model.workload.pods import State
from runtimehook.plan.applied import Applied
from runtimehook.plan.entries import Run, Sandbox, Slot
from runtimehook.plan.ledger.changes import PhaseChanged
from runtimehook.plan.ledger.feed import Feed
from runtimehook.plan.phases import Phase, Progress, Step, advance
from runtimehook.plan.settings.bandwidth import startup_seconds


class Registry:
    def __init__(self, feed: Feed, clock: Callable[[], float]) -> None:
        self._feed, self.clock = feed, clock
        self.sandboxes: dict[str, Sandbox] = {}
        self.by_id: dict[str, Slot] = {}

    def slots(self) -> Iterator[Slot]:
        return (slot for sandbox in self.sandboxes.values() for slot in sandbox.slots.values())

    def holds(self, slot: Slot) -> bool:
        sandbox = slot.sandbox
        return self.sandboxes.get(sandbox.pod.id) is sandbox and sandbox.slots.get(slot.name) is slot

    def mark_heard(self, slot: Slot) -> None:
        self._feed.hear(slot.run.id, (slot.sandbox.pod.id, slot.name))

    def begin_run(self, slot: Slot, run: Run) -> None:
        self.by_id.pop(slot.run.id, None)
        slot.run = run
        slot.finished &= not run.state.live
        slot.sandbox.slots[slot.name] = slot
        if run.id:
            self.by_id[run.id] = slot
        self._feed.post(PhaseChanged(slot))

    def step(self, slot: Slot, step: Step, **carried: object) -> bool:
        """Advances the container's state machine in phases.py. Returns whether the step was allowed."""
        self.mark_heard(slot)
        progress = advance(slot.run.progress, step, **carried)
        if progress is None:
            return False
        slot.run.progress = progress
        if step.target or progress.unsure:
            self._feed.post(PhaseChanged(slot))
        if step.target is Phase.IDLE and progress.free:
            self._feed.slots.add(slot)
        return True

    def end_run(self, slot: Slot) -> None:
        slot.run.state, slot.run.progress, slot.waiting_resize = State.EXITED, Progress(), ""
        self._feed.post(PhaseChanged(slot))

    def drop(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            self.by_id.pop(slot.run.id, None)
            del slot.sandbox.slots[slot.name]
            self.end_run(slot)

    def note(self, slot: Slot, applied: Applied) -> None:
        if applied != slot.run.applied:
            slot.run.applied = applied
            self._feed.pods.add(slot.sandbox.pod.id)

    def startup_left(self, slot: Slot) -> float:
        """Returns the seconds until the start-up quota ends."""
        seconds, started = startup_seconds(slot.settings), slot.run.started_at
        return started + seconds - self.clock() if started else seconds
