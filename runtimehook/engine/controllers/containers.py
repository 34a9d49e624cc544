"""The controller that brings each container to its target by writing its cgroup files, and reads them back.

It never sends a running container an update through the runtime, and sets no property on its scope. Either would make
runc or systemd apply the container's device list again, which takes away a GPU that a runtime hook has opened.
"""

import asyncio
import logging
from collections.abc import Callable

from runtimehook.clients.cri import NotFound, Runtime, RuntimeFailure
from runtimehook.engine.controllers.ancestors import AncestorChecker
from runtimehook.engine.controllers.cgroups import ContainerCgroups
from runtimehook.engine.controllers.isolation import IsolationController
from runtimehook.engine.controllers.pod_cpusets import PodCpusetController
from runtimehook.engine.workqueue import WorkQueue, after
from runtimehook.host.cgroup.locate import ProcessGone
from runtimehook.model.cgroups import NOT_ON_HOST
from runtimehook.model.cpuset import CpuSet
from runtimehook.model.settings import Setting, show_all
from runtimehook.model.workload.pods import State
from runtimehook.model.workload.resources import UNIFIED
from runtimehook.plan.entries import Run, Slot
from runtimehook.plan.ledger.changes import PhaseChanged, TargetChanged
from runtimehook.plan.ledger.ledger import Ledger

log = logging.getLogger(__name__)
_AT_ONCE = 10
# Seconds for which a container's quota waits until systemd knows of its pod's.
_FOR_SYSTEMD = 1.0
_FOR_ISOLATION = 5.0


class ContainerWriter:
    """Writes what differs between a container's cgroup and its target, and checks that the kernel then shows it."""

    def __init__(
        self,
        ledger: Ledger,
        cgroups: ContainerCgroups,
        runtime: Runtime,
        ancestors: AncestorChecker,
        pod_cpusets: PodCpusetController,
        isolator: IsolationController,
        on_gone: Callable[[], None],
        edits_specs: bool,
    ) -> None:
        """`on_gone` is called when a container may have exited unseen.

        `edits_specs` is for a front end that sees a start before the container has a cgroup. A change between the
        create and the start can then only go into the spec. No hook has run by then, so that does no harm.
        """
        self._ledger, self._cgroups, self._runtime = ledger, cgroups, runtime
        self._ancestors, self._pod_cpusets, self._isolator, self._on_gone = ancestors, pod_cpusets, isolator, on_gone
        self._states = (State.CREATED, State.RUNNING) if edits_specs else (State.RUNNING,)
        # This limits only the calls to the runtime. A limit on the queue would also count the runs that wait for
        # systemd, and a slow systemd would then hold up every container.
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self.queue: WorkQueue[Slot] = WorkQueue("containers", self._reconcile, ready=self._ready)
        ledger.subscribe(TargetChanged, self._target_changed)
        ledger.subscribe(PhaseChanged, lambda change: self.queue.resume(change.slot))

    def _ready(self, slot: Slot) -> bool:
        return slot.run.progress.free and slot.sandbox not in self._ledger.outdated

    def _target_changed(self, change: TargetChanged) -> None:
        slot = change.slot
        if slot.run.state is State.RUNNING or (slot.run.state in self._states and self._cgroups.unsent(slot)):
            self.queue.add(slot)

    def _writable(self, slot: Slot, run: Run) -> bool:
        # A container that is skipped here is queued again when kubelet's call ends or the runtime has described it.
        return slot.run is run and run.state in self._states and self._ready(slot)

    async def _reconcile(self, slot: Slot) -> bool:
        run = slot.run
        if not self._writable(slot, run):
            return True
        if not run.described and not (run.applied.changed - self._ledger.wanted(slot).settings()).isdisjoint(UNIFIED):
            # Before NRI 0.10, only CRI shows the `unified` values that kubelet set. We need them in order to restore
            # them, so the runtime must describe the container first.
            self._ledger.doubt([slot])
            return True
        try:
            if run.state is State.CREATED:
                await self._edit_spec(slot, run)
                return True
            await self._locate(slot, run)
        except (RuntimeFailure, ProcessGone) as error:
            self._on_gone()
            if self._writable(slot, run) and not isinstance(error, NotFound | ProcessGone):
                unsent = [key for key, one in self._ledger.to_send(slot).items() if run.applied.sent.get(key) != one]
                self._cgroups.report(slot, dict.fromkeys(unsent, f"not applied: {error}"))
            return not self._writable(slot, run)
        await self._write(slot, run)
        return self._verify(slot, run)

    async def _edit_spec(self, slot: Slot, run: Run) -> None:
        ledger = self._ledger
        if not self._cgroups.unsent(slot):
            return
        async with self._turns:
            if self._writable(slot, run) and run.state is State.CREATED:
                if not self._cgroups.door.mark(slot, values := ledger.to_send(slot)):
                    raise RuntimeFailure(next(iter(self._cgroups.door.errors(slot).values())))
                await self._runtime.update(run.id, self._cgroups.patch(slot, values))
                if slot.run is run:
                    ledger.note_sent(slot, values, in_spec=True)
                    self._cgroups.report(slot, {})
        self._target_changed(TargetChanged(slot))  # The target may have changed, or the container started, meanwhile.

    async def _locate(self, slot: Slot, run: Run) -> None:
        if run.cgroup is None and slot.sandbox.placement != NOT_ON_HOST:
            async with self._turns:
                pid = (await self._runtime.container(run.id)).pid
            if slot.run is run:
                self._cgroups.locate(slot, pid)

    async def _write(self, slot: Slot, run: Run) -> None:
        ledger, cgroups = self._ledger, self._cgroups
        if not ledger.target(slot):
            return
        self._pod_cpusets.apply()  # The container may only need to inherit its CPUs.
        if ledger.grant(slot):
            await self._isolator.prepare(slot, after(_FOR_ISOLATION))
        if not (self._writable(slot, run) and (faults := cgroups.faults(slot))):
            return
        if Setting.CPU_QUOTA in faults:
            await self._ancestors.raise_pod_quota(slot.sandbox, after(_FOR_SYSTEMD))
        if self._writable(slot, run):
            self._pod_cpusets.apply()
            written = cgroups.write(slot)
            if (closed := self._closed_to_daemon(slot)) and (left := cgroups.faults(slot).keys() & closed):
                await cgroups.door.by_systemd(slot, ledger.target(slot).only(left))
            await self._isolator.begin_partition(slot)
            if written.settings() - {Setting.CPU_QUOTA if ledger.plan(slot).ceiling else None}:  # not for a loan
                log.info("container updated", {**slot.log_fields(), **show_all(written)})

    def _closed_to_daemon(self, slot: Slot) -> set[Setting]:
        """Returns the settings whose files systemd must write for us.

        No container may write its own limits. And a runtime that gives a cgroup to the container's user gives it
        memory.oom.group too.
        """
        if slot.run.is_daemon and self._ledger.node.cgroup_v2:
            return set(Setting) - {Setting.CPU_ISOLATION}
        return self._cgroups.door.errors(slot).keys() & {Setting.MEMORY_OOM_GROUP}

    def _verify(self, slot: Slot, run: Run) -> bool:
        if not self._writable(slot, run):
            return True
        faults = self._cgroups.faults(slot)
        if faults and self.queue.added_again(slot):
            return True  # The target has changed meanwhile, and the next run writes it.
        harmless = {Setting.CPUSET} if Setting.CPUSET in faults and self._only_narrow(slot) else set()
        if harmless and not self.queue.failing(slot):
            log.warning("cannot widen a container's cpuset to its pool; retrying", slot.log_fields())
        self._cgroups.report(slot, {key: why for key, why in faults.items() if key not in harmless})
        self._ledger.note_checked(slot, matched=not faults)
        if not faults:
            self._cgroups.door.settle(slot)
        return not faults

    def _only_narrow(self, slot: Slot) -> bool:
        """Whether the container runs on a part of its pool. That breaks no promise, since a pool's size varies."""
        ask, cpus = slot.settings.asks.get(Setting.CPUSET), self._ledger.target(slot).cpuset
        exact = self._ledger.grant(slot) or (ask and isinstance(ask.wish, CpuSet))
        return bool(not exact and cpus and self._cgroups.effective_cpus(slot) <= cpus)
