"""A container's start, and what must be in place before its first instruction."""

import logging

from msgspec import Struct

from runtimehook.engine.calls import Frontend
from runtimehook.engine.controllers.ancestors import AncestorChecker
from runtimehook.engine.controllers.cgroups import ContainerCgroups
from runtimehook.engine.controllers.isolation import IsolationController
from runtimehook.engine.controllers.pod_cpusets import PodCpusetController
from runtimehook.engine.handlers.neighbours import Neighbours
from runtimehook.engine.workqueue import WorkQueue, after, within
from runtimehook.model.errors import Refused
from runtimehook.model.settings import PROTECTIONS, Setting
from runtimehook.model.workload.pods import State
from runtimehook.plan import preconditions
from runtimehook.plan.entries import Slot
from runtimehook.plan.ledger.ledger import Ledger

log = logging.getLogger(__name__)


class StartHandler(Struct, frozen=True):
    """Delays a container's start until its settings are in the kernel, and refuses it if a required one is not."""

    ledger: Ledger
    cgroups: ContainerCgroups
    ancestors: AncestorChecker
    neighbours: Neighbours
    containers: WorkQueue[Slot]
    pod_cpusets: PodCpusetController
    isolator: IsolationController
    frontend: Frontend

    async def check_at_create(self, slot: Slot) -> None:
        """Where no start can be refused, waits now for what lies outside the container's cgroup. Raises Refused."""
        ledger, run = self.ledger, slot.run
        if self.frontend.refuses_starts or not (slot.settings.require and ledger.limits.enforce):
            return
        ledger.feed.deliver()
        unmet = await self._prepare(slot, after(self.frontend.deadlines.start))
        if slot.run is not run or run.state is not State.CREATING or not ledger.limits.enforce:
            return
        if required := preconditions.unmet(slot.settings.require, ledger.plan(slot), unmet):
            ledger.admission.refuse(slot, refusal := Refused(required))
            raise refusal

    async def start(self, slot: Slot, pid: int, deadline: float) -> None:
        """Waits, until the deadline at most. Raises Refused if a required setting does not hold then."""
        ledger, container_id = self.ledger, slot.run.id
        if slot.run.state not in (State.CREATING, State.CREATED):
            return
        ledger.review_outdated([slot.sandbox])
        ledger.advance(slot, State.CREATED)  # The Created event may have been lost, but a start implies it.
        if pid:
            self.cgroups.try_locate(slot, pid)
        unmet = await self._prepare(slot, deadline)
        if slot.run.id != container_id or not slot.run.state.live:
            return
        self.cgroups.report(slot, unmet)
        plan = ledger.plan(slot)
        if ledger.limits.enforce and (required := preconditions.unmet(slot.settings.require, plan, unmet)):
            refusal = Refused(required)
            about = {**slot.log_fields(), "reason": refusal}
            if self.frontend.refuses_starts:
                log.warning("start refused", about)
                ledger.admission.hold_back(slot, refusal)
                raise refusal
            log.warning("a container lacks a required setting, and this runtime cannot refuse a start", about)
        if preconditions.unmet(ledger.wanted(slot).settings(), plan, unmet) and self.cgroups.unsent(slot):
            ledger.note_late(slot)
        ledger.advance(slot, State.STARTING)

    async def _prepare(self, slot: Slot, deadline: float) -> dict[Setting, str]:
        """Waits for the settings to take effect, and returns the reason for each one that has not."""
        ancestors, sandbox, wanted = self.ancestors, slot.sandbox, self.ledger.wanted(slot)
        # Other pods keep raising what shared ancestors need. This start checks only for what was needed when it began.
        needed = ancestors.needs(sandbox, wanted)
        self.pod_cpusets.before_start(sandbox)
        await self.isolator.prepare(slot, deadline, masks=True)
        # The controllers work on all of these in parallel, so the waits overlap. A wait that begins after the deadline
        # ends at once.
        left = await within(deadline, self.neighbours.leave(slot))
        written = await ancestors.written(ancestors.above(sandbox, wanted), deadline)
        updated = await within(deadline, self._write_own(slot))

        unmet = {}
        if why := self.isolator.obstacle(slot):
            unmet[Setting.CPU_ISOLATION] = why
        if sandbox.placement is None:
            unmet |= {setting: "the pod's cgroup has not been found" for setting in PROTECTIONS if wanted.get(setting)}
        for setting, why in ancestors.obstacles(sandbox, wanted, needed).items():
            unmet[setting] = _reason(why, written, "systemd to set it")
        if obstacle := self.neighbours.obstacle(slot):
            unmet[Setting.CPUSET] = _reason(obstacle, left, "them")
        own = {} if slot.run.state is State.CREATING else self._check_own(slot)
        return unmet | {key: _reason(why, updated, "the runtime to update it") for key, why in own.items()}

    async def _write_own(self, slot: Slot) -> None:
        """Under NRI the container's cgroup exists by now. Otherwise the container writer edits its spec."""
        self.pod_cpusets.before_start(slot.sandbox)
        if slot.run.cgroup:
            self.cgroups.write(slot)
            await self.isolator.begin_partition(slot)
            return
        await self.containers.settled([slot])
        while self.containers.busy(slot):
            await self.containers.settled([slot])

    def _check_own(self, slot: Slot) -> dict[Setting, str]:
        """Returns the reason for each setting that the container's own cgroup, or else its spec, still lacks."""
        if slot.run.cgroup:
            return self.cgroups.faults(slot)
        problems = slot.run.applied.problems
        return {key: problems.get(key, "the runtime has not taken it yet") for key in self.cgroups.unsent(slot)}


def _reason(why: str, in_time: bool, awaited: str) -> str:
    return why if in_time else f"{why}; timed out waiting for {awaited}"
