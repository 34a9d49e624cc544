"""Fetches memory requests from the Kubernetes API, because CRI does not carry them."""

import logging
from collections.abc import Callable
from weakref import WeakKeyDictionary

from runtimehook.clients.kubernetes.api import Api
from runtimehook.clients.kubernetes.failures import ApiFailure
from runtimehook.engine.workqueue import WorkQueue, after, within
from runtimehook.model.settings import Cause
from runtimehook.model.workload.pods import Pod, State
from runtimehook.plan.entries import Sandbox
from runtimehook.plan.ledger.changes import PodChanged
from runtimehook.plan.ledger.ledger import Ledger

log = logging.getLogger(__name__)
LONGEST_WAIT = 0.5
_AT_ONCE = 4
# kubelet clears a pod's pending resize a moment after it has begun to carry it out.
_AFTER_PENDING = 5.0


class RequestFetcher:
    """Without the pod watch, fetches a pod's requests once if its settings need them, and again at each resize."""

    def __init__(self, ledger: Ledger, api: Api | None, needed: Callable[[Pod], bool]) -> None:
        self._ledger, self._api, self._needed = ledger, api, needed
        self._look_again: set[Sandbox] = set()
        # For each pod whose requests have been asked for, until when a create may wait for them.
        self._due: WeakKeyDictionary[Sandbox, float] = WeakKeyDictionary()
        self.failing = False
        self.queue: WorkQueue[Sandbox] = WorkQueue("requests", self._fetch, first_retry=0.5, limit=_AT_ONCE)
        if api:
            ledger.subscribe(PodChanged, self._pod_changed)

    def _pod_changed(self, change: PodChanged) -> None:
        if sandbox := self._ledger.sandboxes.get(change.pod_id):
            self.consider(sandbox)

    def consider(self, sandbox: Sandbox) -> None:
        """Starts a fetch if the pod needs its requests and none has been started for it."""
        if self._api and sandbox not in self._due and self._needed(sandbox.pod):
            self._due[sandbox] = after(LONGEST_WAIT)
            self.queue.add(sandbox)

    def refresh(self, sandbox: Sandbox) -> None:
        """Fetches the pod's requests again, because kubelet is resizing it."""
        self._due.pop(sandbox, None)
        self.consider(sandbox)
        if sandbox in self._due:
            self._look_again.add(sandbox)

    async def wait(self, sandbox: Sandbox, deadline: float) -> None:
        """Waits briefly for a fetch that is under way, unless the API server is known to be failing."""
        self.consider(sandbox)
        due = self._due.get(sandbox)
        if due and not self.failing and self.queue.busy(sandbox) and due > after(0):
            # A timeout counts as a failure, so that a server which hangs does not delay every later create too.
            self.failing = not await within(min(due, deadline), self.queue.settled([sandbox])) or self.failing

    async def _fetch(self, sandbox: Sandbox) -> bool:
        ledger = self._ledger
        again = sandbox in self._look_again
        self._look_again.discard(sandbox)
        if self._api is None or ledger.sandboxes.get(sandbox.pod.id) is not sandbox:
            return True
        try:
            requests = await self._api.memory_requests(sandbox.pod)
        except ApiFailure as error:
            if not self.queue.failing(sandbox):
                log.warning("cannot fetch memory requests; retrying", {"pod": str(sandbox.pod), "error": error})
            self.failing = True
            return False
        self.failing = False
        if requests is None:
            return False
        started = (slot for slot in sandbox.slots.values() if slot.run.state in (State.STARTING, State.RUNNING))
        lacking = {
            slot: ledger.wanted(slot)
            for slot in started
            if any(outcome.cause == Cause.REQUEST_UNKNOWN for outcome in ledger.plan(slot).outcomes.values())
        }
        ledger.learn_requests(sandbox, requests.memory)
        for slot, before in lacking.items():
            if ledger.wanted(slot) != before:
                ledger.note_late(slot)
        if requests.pending and again:
            self.queue.add_after(sandbox, _AFTER_PENDING)
        return True
