"""Brings one container's cgroup to its target, through the runtime, and reads it back from the kernel."""

import asyncio
import logging
from contextlib import suppress
from typing import TYPE_CHECKING

from runtimehook.clients.cri import NotFound, RuntimeFailure
from runtimehook.engine.workers import Workers
from runtimehook.host.locate import ProcessGone
from runtimehook.model.node import NOT_ON_HOST
from runtimehook.model.settings import Setting, Values, show_all
from runtimehook.model.workload import Resources, State
from runtimehook.plan.compare import differences
from runtimehook.plan.slots import Slot

if TYPE_CHECKING:
    from runtimehook.engine.context import Context

log = logging.getLogger(__name__)
_AT_ONCE = 10
_WRITABLE = (State.CREATED, State.RUNNING)
# cgroup v1 has no place for a burst in a request.
_IN_V1_REQUEST = frozenset(Setting) - {Setting.CPU_BURST}


class ContainerWriter:
    def __init__(self, context: "Context") -> None:
        self._context, self._ledger, self._cgroups = context, context.ledger, context.host.cgroups
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self.workers: Workers[Slot] = Workers("containers", self._settle)

    def patch(self, values: Values) -> Resources:
        return Resources.carrying(self._in_request(values))

    def unsent(self, slot: Slot) -> bool:
        target = self._in_request(self._ledger.target(slot))
        return bool(target) and (slot.run.stale or slot.run.sent.only(target.settings()) != target)

    def faults(self, slot: Slot) -> dict[Setting, str]:
        """Where the kernel differs from the target. Nothing can be said without a cgroup."""
        cgroup, target = slot.run.cgroup, self._ledger.target(slot)
        if cgroup is None or not target:
            return {}
        settings = target.settings() | {Setting.CPU_PERIOD} if target.cpu_quota else target.settings()
        faults = differences(target, self._cgroups.read(cgroup, settings))
        if faults and not self._cgroups.exists(cgroup):
            self._context.reconciler.request()  # it has exited
            return {}
        return faults

    def locate(self, slot: Slot, pid: int) -> None:
        """The container's own process is better evidence than its sandbox's. Raises ProcessGone."""
        host, sandbox = self._context.host, slot.sandbox
        cgroup = slot.run.cgroup = host.locate(pid, slot.run.id)
        self._ledger.place(sandbox, host.place_beside(cgroup, sandbox.pod.cgroup_parent) if cgroup else NOT_ON_HOST)
        self._ledger.dirty_records.add(sandbox.pod.id)
        # systemd names a container's cgroup a scope, so a bare id in a pod's slice is a repair whose record is lost.
        if cgroup and (cgroup.of("cpu") or "").endswith(f".slice/{slot.run.id}"):
            sandbox.repaired = True

    def clear_burst(self, slot: Slot, quota: int | None) -> None:
        """The kernel refuses a quota below the present burst, even when the same request lowers that too."""
        run = slot.run
        if run.cgroup and quota and Setting.CPU_BURST in run.changed:
            burst = self._cgroups.read(run.cgroup, [Setting.CPU_BURST]).amount(Setting.CPU_BURST)
            if burst > quota:
                self.write_file(slot, Values(cpu_burst=0))

    def write_file(self, slot: Slot, values: Values) -> None:
        """For the few values that cannot wait for the runtime or travel through it. The read-back finds a failure."""
        for setting, value in values.items():
            slot.run.changed |= {setting}
            if slot.run.cgroup:
                with suppress(OSError):
                    self._cgroups.write(slot.run.cgroup, setting, value)

    def write_v1_burst(self, slot: Slot) -> None:
        if not self._ledger.node.cgroup_v2 and Setting.CPU_BURST in self.faults(slot):
            self.write_file(slot, self._ledger.target(slot).only({Setting.CPU_BURST}))

    def note_problems(self, slot: Slot, problems: dict[Setting, str]) -> None:
        if problems != slot.run.problems:
            slot.run.problems = problems
            self._ledger.dirty_records.add(slot.sandbox.pod.id)
            for setting, problem in problems.items():
                log.warning("a setting does not hold", {**slot.log_fields(), "setting": setting, "reason": problem})

    def _in_request(self, values: Values) -> Values:
        return values if self._ledger.node.cgroup_v2 else values.only(_IN_V1_REQUEST)

    def _writable(self, slot: Slot) -> bool:
        # With kubelet's latest values in doubt, so is the target. Settling the doubt marks the slot again.
        certain = not self._context.reconciler.doubts(slot.run.id)
        return slot.run.state in _WRITABLE and self._ledger.holds(slot) and certain

    async def _settle(self, slot: Slot) -> bool:
        run = slot.run
        try:
            if (
                self._writable(slot)
                and run.state is State.RUNNING
                and not run.cgroup
                and slot.sandbox.placement != NOT_ON_HOST
            ):
                async with self._turns:
                    pid = (await self._context.runtime.container(run.id)).pid
                if slot.run is run:
                    self.locate(slot, pid)
                    self._context.flush()
            if self._writable(slot) and (self.unsent(slot) or self._needs_runtime(self.faults(slot))):
                async with self._turns:
                    await self._update(slot)
            return self._verify(slot)
        except (NotFound, ProcessGone):
            self._context.reconciler.request()  # it has most likely just exited, which fails nobody
            return not self._writable(slot)
        except RuntimeFailure as error:
            self._context.reconciler.request()
            if slot.run is run and self._writable(slot):
                self.note_problems(slot, dict.fromkeys(self._ledger.target(slot).settings(), f"not applied: {error}"))
            return not self._writable(slot)
        finally:
            self._context.flush()

    def _needs_runtime(self, faults: dict[Setting, str]) -> bool:
        return bool(faults if self._ledger.node.cgroup_v2 else faults.keys() & _IN_V1_REQUEST)

    async def _update(self, slot: Slot) -> None:
        context, run = self._context, slot.run
        self._ledger.note_changing(slot)
        context.flush()
        await context.journal.flush()
        if self._ledger.target(slot).cpu_quota not in (None, run.sent.cpu_quota):
            await context.ancestors.workers.settled(context.ancestors.above(slot.sandbox, Values()))
        if slot.run is not run or not self._writable(slot) or self.workers.held(slot):
            self.workers.mark(slot)  # one of kubelet's calls has come first
            return
        target = self._ledger.note_changing(slot)
        if not target:
            return
        self.clear_burst(slot, target.cpu_quota)
        run.own_update, run.stale = self.patch(target), True
        run.arriving = target.cpuset
        try:
            with context.reconciler.excusing(run.id):
                await context.runtime.update(run.id, run.own_update)
        finally:
            run.echoed = False
            run.arriving = run.arriving if run.before_update else None
        if slot.run is run:
            run.stale = False
            self._ledger.note_sent(slot, target)
            log.info("container updated", {**slot.log_fields(), **show_all(target)})

    def _verify(self, slot: Slot) -> bool:
        if not self._writable(slot) or self.workers.held(slot):
            return True
        if self.unsent(slot):
            self.workers.mark(slot)  # the target has moved meanwhile
            return True
        self.write_v1_burst(slot)
        faults = self.faults(slot)
        self.note_problems(slot, faults)
        if not faults and slot.run.state is State.RUNNING:
            self._ledger.note_verified(slot)
        return not faults
