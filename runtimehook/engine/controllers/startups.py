"""The controller that ends each start-up quota on time. The pod watch ends one sooner, when its container is ready."""

import asyncio

from runtimehook.model.workload import State
from runtimehook.plan._ledger.changes import PhaseChanged, TargetChanged
from runtimehook.plan.ledger import Ledger
from runtimehook.plan.slots import Slot


class StartupQuotaController:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._timers: dict[Slot, asyncio.TimerHandle] = {}
        ledger.subscribe(TargetChanged, self._review)
        ledger.subscribe(PhaseChanged, self._review)

    def close(self) -> None:
        while self._timers:
            self._timers.popitem()[1].cancel()

    def _review(self, change: TargetChanged | PhaseChanged) -> None:
        slot = change.slot
        if timer := self._timers.pop(slot, None):
            timer.cancel()
        if slot.run.starting_up and slot.run.state is State.RUNNING:
            self._timers[slot] = asyncio.get_running_loop().call_later(self._ledger.startup_left(slot), self._end, slot)

    def _end(self, slot: Slot) -> None:
        del self._timers[slot]
        self._ledger.end_startup(slot)
