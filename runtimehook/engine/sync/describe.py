"""The controller that asks the runtime about each container of which the ledger is unsure."""

from collections.abc import Callable

from runtimehook.clients.cri import NotFound, Runtime, RuntimeFailure
from runtimehook.engine.controllers.cgroups import ContainerCgroups
from runtimehook.engine.guard import guard
from runtimehook.engine.workqueue import WorkQueue
from runtimehook.model.workload.pods import State
from runtimehook.plan.entries import Slot
from runtimehook.plan.ledger.changes import PhaseChanged
from runtimehook.plan.ledger.ledger import Ledger
from runtimehook.plan.ledger.records import container_record
from runtimehook.plan.phases import Phase

_AT_ONCE = 10


class Describer:
    """Calls ContainerStatus when an update's outcome or an event may have been missed, and corrects the ledger."""

    def __init__(self, ledger: Ledger, cgroups: ContainerCgroups, runtime: Runtime, relist: Callable[[], None]) -> None:
        self._ledger, self._cgroups, self._runtime, self._relist = ledger, cgroups, runtime, relist
        # The newest goes first because a call may be waiting for it, while the older ones are a backlog.
        self.queue: WorkQueue[Slot] = WorkQueue(
            "descriptions", self._reconcile, longest_retry=2, limit=_AT_ONCE, newest_first=True
        )
        ledger.subscribe(PhaseChanged, lambda change: self._consider(change.slot))

    def _due(self, slot: Slot) -> bool:
        # While a call is under way the spec is about to change, so we do not ask yet. The end of the call is a
        # PhaseChanged, which brings the container here again.
        return slot.run.progress.unsure and slot.run.progress.phase is Phase.IDLE

    def _consider(self, slot: Slot) -> None:
        if not self._due(slot):
            return
        if slot.run.state is State.CREATING:
            self._relist()  # Only a list shows whether the container was created, and under which id.
        self.queue.add(slot)

    async def _reconcile(self, slot: Slot) -> bool:
        with guard(slot.log_fields()):
            try:
                await self._describe(slot)
            except RuntimeFailure as error:
                if isinstance(error, NotFound):
                    self._relist()
                return False
        return True

    async def _describe(self, slot: Slot) -> None:
        while self._due(slot) and slot.run.state is not State.CREATING:
            ledger, run, progress, state = self._ledger, slot.run, slot.run.progress, slot.run.state
            seen = self._cgroups.with_start(await self._runtime.container(run.id))
            if (slot.run, run.state) != (run, state) or run.progress is not progress:
                continue  # The container changed while we waited, so the answer is out of date.
            if seen.id != run.id or seen.name != slot.name:
                raise RuntimeFailure("ContainerStatus: the reply is about another container")
            if ledger.recovery.confirm(slot, seen):
                return
            record, mark = container_record(ledger, slot), self._cgroups.mark_of(slot.sandbox, run.id)
            memory = ledger.recovery.described(slot, self._cgroups.with_kernel(seen), record, mark)
            if seen.state is State.RUNNING:
                self._cgroups.found_running(slot, seen.pid, memory.known)
