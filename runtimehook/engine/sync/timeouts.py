"""The controller that keeps time for calls whose end no event reports."""

import asyncio
from collections.abc import Callable, Hashable

from runtimehook.engine.calls import Frontend
from runtimehook.plan._ledger.changes import PhaseChanged, ResizeRefused
from runtimehook.plan._updates import Phase
from runtimehook.plan.ledger import Ledger

# kubelet retries a refused resize every 10 to 15 s, and says nothing when the pod's owner takes it back.
_RESIZE_WITHDRAWN_AFTER = 120.0


class CallTimeouts:
    def __init__(self, ledger: Ledger, frontend: Frontend) -> None:
        self._ledger, self._frontend = ledger, frontend
        self._timers: dict[Hashable, asyncio.TimerHandle] = {}
        ledger.subscribe(PhaseChanged, self._phase_changed)
        ledger.subscribe(ResizeRefused, self._resize_refused)

    def close(self) -> None:
        for key in list(self._timers):
            self._cancel(key)

    def _phase_changed(self, change: PhaseChanged) -> None:
        slot = change.slot
        self._cancel(slot)
        if slot.run.progress.phase is not Phase.IDLE:
            self._start(slot, self._frontend.deadlines.patience, lambda: self._ledger.lose_outcome([slot]))

    def _resize_refused(self, change: ResizeRefused) -> None:
        key = (change.slot, "resize")
        self._cancel(key)
        self._start(key, _RESIZE_WITHDRAWN_AFTER, lambda: self._ledger.resize_withdrawn(change.slot))

    def _start(self, key: Hashable, seconds: float, action: Callable[[], None]) -> None:
        def expire() -> None:
            del self._timers[key]
            action()

        self._timers[key] = asyncio.get_running_loop().call_later(seconds, expire)

    def _cancel(self, key: Hashable) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
