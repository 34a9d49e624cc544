"""The engine's parts, and the step that turns what the ledger has marked into work for them."""

import asyncio
import logging
from functools import partial
from typing import Any

from runtimehook.clients.cri import NotFound, Runtime, RuntimeFailure
from runtimehook.clients.kubernetes import Api
from runtimehook.engine.ancestors import AncestorWriter
from runtimehook.engine.calls import Frontend
from runtimehook.engine.containers import ContainerWriter
from runtimehook.engine.journal import Journal
from runtimehook.engine.notices import Notices
from runtimehook.engine.reconcile import Reconciler
from runtimehook.engine.requests import RequestFetcher
from runtimehook.engine.workers import Workers
from runtimehook.host.locate import ProcessGone
from runtimehook.host.machine import Host
from runtimehook.model.figures import Counts
from runtimehook.model.records import PodRecord
from runtimehook.model.workload import SeenPod, State
from runtimehook.plan.ledger import Ledger
from runtimehook.plan.records import pod_record
from runtimehook.plan.slots import Sandbox, Slot
from runtimehook.store.records import Saved

log = logging.getLogger(__name__)


class Context:
    def __init__(
        self,
        frontend: Frontend,
        ledger: Ledger,
        host: Host,
        runtime: Runtime,
        journal: Journal,
        saved: Saved,
        counts: Counts,
        api: Api | None,
    ) -> None:
        self.frontend, self.ledger, self.host, self.runtime, self.journal = frontend, ledger, host, runtime, journal
        self.counts = counts
        self.ancestors = AncestorWriter(ledger, host, journal)
        self.containers = ContainerWriter(self)
        self.reconciler = Reconciler(self, saved)
        self.placements: Workers[Sandbox] = Workers("placements", self._place)
        self.requests = RequestFetcher(self, api)
        self.notices = Notices(ledger, counts, api)
        self._pod_record = partial(pod_record, ledger)
        self._workers: tuple[Workers[Any], ...] = (
            self.reconciler.workers,
            self.placements,
            self.containers.workers,
            self.ancestors.workers,
            self.requests.workers,
            self.notices.reporting,
            self.notices.workers,
        )

    def flush(self) -> None:
        """Follows every change to the ledger."""
        ledger, containers = self.ledger, self.containers
        while ledger.ancestors.dirty:
            self.ancestors.workers.mark(ledger.ancestors.dirty.pop())
        while ledger.dirty_slots:
            slot = ledger.dirty_slots.pop()
            if not slot.run.state.live:
                containers.workers.release(slot)
                continue
            self.notices.review(slot)
            if slot.run.state is State.RUNNING or containers.unsent(slot):
                containers.workers.mark(slot)
        while ledger.dirty_records:
            pod_id = ledger.dirty_records.pop()
            self.journal.mark(PodRecord, pod_id, self._pod_record)
            if sandbox := ledger.sandboxes.get(pod_id):
                self.requests.consider(sandbox)

    def hold(self, slot: Slot, token: object) -> None:
        """Keeps our own writes off a container while somebody else's call to the runtime is under way."""
        self.containers.workers.hold(
            slot, token, self.frontend.deadlines.patience, lambda: self.reconciler.doubt(slot.run.id)
        )

    def note_late(self, slot: Slot) -> None:
        if not slot.run.late:
            slot.run.late = True
            self.counts.late += 1
            self.ledger.dirty_records.add(slot.sandbox.pod.id)
            log.warning("container started without its settings; applying them late", slot.log_fields())
            self.notices.post(slot.sandbox.pod, slot.name, "SettingLate", "got its settings after it had started")

    async def idle(self) -> None:
        """Waits until no work is under way. A retry that is only scheduled does not count."""
        while tasks := [task for workers in self._workers for task in workers.running()]:
            await asyncio.wait(tasks)

    async def close(self) -> None:
        for workers in self._workers:
            await workers.close()

    async def _place(self, sandbox: Sandbox) -> bool:
        pod = sandbox.pod
        if sandbox.placement or self.ledger.sandboxes.get(pod.id) is not sandbox:
            return True
        try:
            placement = self.host.place(SeenPod(pod, sandbox.pid) if sandbox.pid else await self.runtime.pod(pod.id))
        except (NotFound, ProcessGone):
            return True  # if a container starts all the same, its own process will tell
        except RuntimeFailure:
            return False
        self.ledger.place(sandbox, sandbox.placement or placement)
        self.flush()
        return True
