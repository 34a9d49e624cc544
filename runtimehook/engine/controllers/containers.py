"""The controller that brings each container to its target, through the runtime, and reads it back from the kernel."""

import asyncio
import logging
from collections.abc import Callable

from runtimehook.clients.cri import NotFound, Runtime, RuntimeFailure
from runtimehook.engine.controllers.ancestors import AncestorWriter
from runtimehook.engine.controllers.cgroups import ContainerCgroups
from runtimehook.engine.controllers.isolation import IsolationController
from runtimehook.engine.controllers.records import RecordWriter
from runtimehook.engine.workqueue import WorkQueue, after
from runtimehook.host.locate import ProcessGone
from runtimehook.model.node import NOT_ON_HOST
from runtimehook.model.settings import show_all
from runtimehook.model.workload import UNIFIED, State
from runtimehook.plan._ledger.changes import IsolationChanged, PhaseChanged, TargetChanged
from runtimehook.plan.ledger import Ledger
from runtimehook.plan.slots import Slot

log = logging.getLogger(__name__)
_AT_ONCE = 10
_WRITABLE = (State.CREATED, State.RUNNING)
# Seconds that systemd gets to raise a pod's quota, before we write the file and update the container.
_FOR_SYSTEMD = 1.0
_FOR_ISOLATION = 5.0


class ContainerWriter:
    """Sends our updates to the runtime, and checks that the kernel then shows them."""

    def __init__(
        self,
        ledger: Ledger,
        cgroups: ContainerCgroups,
        runtime: Runtime,
        records: RecordWriter,
        ancestors: AncestorWriter,
        isolator: IsolationController,
        on_gone: Callable[[], None],
    ) -> None:
        """`on_gone` is called when a container may have exited unseen."""
        self._ledger, self._cgroups, self._runtime, self._records = ledger, cgroups, runtime, records
        self._ancestors, self._isolator, self._on_gone = ancestors, isolator, on_gone
        # This limits only the calls to the runtime. A limit on the queue would also count the runs that wait for
        # systemd, and a slow systemd would then hold up every container.
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self.queue: WorkQueue[Slot] = WorkQueue("containers", self._reconcile, ready=self._ready)
        ledger.subscribe(TargetChanged, self._target_changed)
        ledger.subscribe(PhaseChanged, lambda change: self.queue.resume(change.slot))
        ledger.subscribe(IsolationChanged, lambda _: self.queue.resume_all())

    def _ready(self, slot: Slot) -> bool:
        ledger = self._ledger
        return slot.run.progress.free and slot.sandbox not in ledger.outdated and not ledger.kernel_will_move(slot)

    def _target_changed(self, change: TargetChanged) -> None:
        slot = change.slot
        if slot.run.state is State.RUNNING or (slot.run.state in _WRITABLE and self._cgroups.unsent(slot)):
            self.queue.add(slot)

    def _writable(self, slot: Slot) -> bool:
        # A container that is skipped here is queued again when kubelet's call ends or the runtime has described it.
        return slot.run.state in _WRITABLE and self._ready(slot)

    async def _reconcile(self, slot: Slot) -> bool:
        run = slot.run
        if self._writable(slot) and not run.described and self._gives_back_unified(slot):
            # Before NRI 0.10, only CRI shows the `unified` values that kubelet set. We need them in order to restore
            # them, so the runtime must describe the container first.
            self._ledger.doubt([slot])
            return True
        try:
            located = await self._locate(slot)
            if self._writable(slot) and self._ledger.grant(slot) and run.state is State.RUNNING:
                await self._isolator.prepare(slot, after(_FOR_ISOLATION))
            await self._cgroups.align_scope(slot)
            if self._writable(slot) and self._needs_runtime(slot):
                await self._update(slot)
                await self._cgroups.align_scope(slot)
            return self._verify(slot) and located
        except (NotFound, ProcessGone):
            self._on_gone()
            return not self._writable(slot)
        except RuntimeFailure as error:
            self._on_gone()
            if slot.run is run and self._writable(slot):
                self._cgroups.report(slot, dict.fromkeys(self._ledger.target(slot).settings(), f"not applied: {error}"))
            return not self._writable(slot)

    async def _locate(self, slot: Slot) -> bool:
        """Finds a running container's cgroup. If the runtime fails to say, the update is still sent."""
        run = slot.run
        if run.cgroup or run.state is not State.RUNNING or slot.sandbox.placement == NOT_ON_HOST:
            return True
        try:
            async with self._turns:
                pid = (await self._runtime.container(run.id)).pid
        except RuntimeFailure:
            self._on_gone()
            return not self._writable(slot)
        if slot.run is run:
            self._cgroups.locate(slot, pid)
        return True

    def _gives_back_unified(self, slot: Slot) -> bool:
        return not (slot.run.changed - self._ledger.wanted(slot).settings()).isdisjoint(UNIFIED)

    def _needs_runtime(self, slot: Slot) -> bool:
        if self._cgroups.unsent(slot):
            return True
        faults = self._cgroups.faults(slot)
        return bool(faults and self._cgroups.in_request(self._ledger.target(slot).only(faults)))

    async def _update(self, slot: Slot) -> None:
        ledger, run = self._ledger, slot.run
        if ledger.note_changing(slot).cpu_quota not in (None, run.sent.cpu_quota):
            # Before taking a turn, so that a slow systemd holds up no other container.
            await self._ancestors.raise_pod_quota(slot.sandbox, after(_FOR_SYSTEMD))
        async with self._turns:
            await self._records.flush()
            if slot.run is not run or not self._writable(slot):
                self.queue.add(slot)  # one of kubelet's calls has come first
            elif target := ledger.note_changing(slot):
                self._cgroups.clear_burst(slot, target.cpu_quota)
                update, applied = self._cgroups.patch(slot, target), None
                ledger.begin_write(slot, update, target)
                try:
                    await self._runtime.update(run.id, update)
                    applied = target
                    log.info("container updated", {**slot.log_fields(), **show_all(target)})
                finally:
                    ledger.end_write(slot, run, applied)

    def _verify(self, slot: Slot) -> bool:
        if not self._writable(slot):
            return True
        if self._cgroups.unsent(slot):
            self.queue.add(slot)  # the target has moved meanwhile
            return True
        self._cgroups.write_v1_burst(slot)
        faults = self._cgroups.faults(slot)
        self._cgroups.report(slot, faults)
        if not faults and slot.run.state is State.RUNNING:
            self._ledger.note_verified(slot)
        return not faults
