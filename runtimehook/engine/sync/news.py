"""What has happened since a list of the runtime was requested. The list is out of date for all of that."""

from collections.abc import Iterator
from contextlib import contextmanager

from runtimehook.plan.ledger.ledger import Ledger
from runtimehook.plan.phases import Phase


class News:
    """Collects the pods and containers that calls and events name during one pass over the list."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._listening = ledger, False
        # A key is a sandbox id, a container id, or a pair of a sandbox id and a container name.
        self.heard: set[object] = set()
        self.complete = True  # False once the pass has had to skip something.
        ledger.feed.hear = self.hear

    def hear(self, *keys: object) -> None:
        if self._listening:
            self.heard.update(keys)

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        self.heard, self.complete, self._listening = set(), True, True
        try:
            yield
        finally:
            self._listening = False

    @contextmanager
    def own_changes(self) -> Iterator[None]:
        """Stops collecting during the block, so that the pass's own changes do not outdate its list."""
        self._listening = False
        try:
            yield
        finally:
            self._listening = True

    def in_use(self, pod_id: str, name: str, container_id: str) -> bool:
        """Whether a call or an event about this container is newer than the list. If so, the pass is incomplete."""
        sandbox = self._ledger.sandboxes.get(pod_id)
        slot = sandbox.slots.get(name) if sandbox else None
        in_call = slot is not None and slot.run.progress.phase is not Phase.IDLE
        in_use = in_call or not self.heard.isdisjoint(((pod_id, name), container_id))
        self.complete &= not in_use
        return in_use
