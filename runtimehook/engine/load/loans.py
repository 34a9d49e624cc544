"""The controller that lends CFS quota while the shared CPUs have room, and takes it back when they have none.

It only decides. The container writer and the slice writer bring each loan to the cgroup files, like any other value.
"""

import logging
from collections import deque
from collections.abc import Hashable
from itertools import islice

from msgspec import Struct

from runtimehook.clients.kubernetes.api import timestamp
from runtimehook.clients.rate import Rate
from runtimehook.engine.load.sampler import NEVER, LoadSampler
from runtimehook.engine.workqueue import WorkQueue, in_slices
from runtimehook.host.cgroup import counters
from runtimehook.host.cgroup.hierarchy import Cgroups
from runtimehook.model.advice import CpuCounters
from runtimehook.model.figures import Counts
from runtimehook.model.quantity import UNLIMITED
from runtimehook.model.records import Borrowing
from runtimehook.model.workload.pods import State, cpu_request
from runtimehook.plan.cpus.lending import Lending, Member, Step, decided, observed, pace
from runtimehook.plan.entries import Slot
from runtimehook.plan.ledger.changes import LedgerOpened, Resized, TargetChanged
from runtimehook.plan.ledger.ledger import Ledger

log = logging.getLogger(__name__)
# Every so many samples count what so many members have borrowed, in rotation. More would cost too much on a quiet node.
_COUNT_EVERY, _COUNTED = 8, 6
# Each report is a write to the pod's status. The first waits until a new container's loan has settled.
_REPORTS, _FIRST_REPORT_AFTER = Rate(burst=3, seconds_each=1200), 5.0
_AFTER_RESIZE = 10.0  # seconds in which kubelet writes the pod's new quota
_Reading = tuple[float, CpuCounters]


class _Tab(Struct):
    """What the controller keeps of one member's run."""

    run_id: str
    member: Member
    period: int
    since: float
    borrowed: float = 0  # seconds
    counted: _Reading | None = None  # when `borrowed` was last brought up to date
    measured: _Reading | None = None  # when the law last had the member's use
    reports_full_at: float = 0
    paused_until: float = 0


class LoanController:
    def __init__(self, ledger: Ledger, cgroups: Cgroups, sampler: LoadSampler, counts: Counts) -> None:
        self._ledger, self._cgroups, self._sampler, self._counts = ledger, cgroups, sampler, counts
        self._state, self._stopped = Lending(), False
        self._tabs: dict[Slot, _Tab] = {}
        self._rotation: deque[Slot] = deque()
        self._unlent: set[Slot] = set()  # The members that are new or have changed since the last sample.
        self.queue: WorkQueue[None] = WorkQueue("loans", self._lend)
        sampler.listeners.append(self._sample)
        ledger.subscribe(TargetChanged, lambda change: self._review(change.slot))
        ledger.subscribe(LedgerOpened, self._opened)
        ledger.subscribe(Resized, self._resized)

    def borrowed(self, slot: Slot) -> float | None:
        """Returns the seconds of CPU time that a member has used above its limit, at the least."""
        return self._tabs[slot].borrowed if slot in self._tabs else None

    def stop(self) -> bool:
        """Takes every loan back for good, and returns whether there was any."""
        self._stopped, lent = True, [slot for slot in self._tabs if slot.run.loan]
        self._ledger.lend(dict.fromkeys(lent, 0))
        return bool(lent)

    def _opened(self, _: LedgerOpened) -> None:
        for slot in self._ledger.slots():
            self._review(slot)

    def _resized(self, change: Resized) -> None:
        """cgroup v1 refuses kubelet's new quota for a pod while one of its containers has a higher one."""
        if not self._ledger.node.cgroup_v2:
            members = self._tabs.keys() & change.sandbox.slots.values()
            for slot in members:
                self._tabs[slot].paused_until = counters.now() + _AFTER_RESIZE
            self._unlent |= members
            self._ledger.lend(dict.fromkeys(members, 0))

    def _review(self, slot: Slot) -> None:
        ledger, run = self._ledger, slot.run
        may_be = slot in self._tabs or (run.state is State.RUNNING and ledger.plan(slot).ceiling)
        if not (may_be and ledger.grants.is_open):
            return
        tab, plan = self._tabs.get(slot), ledger.plan(slot)
        if not (plan.ceiling and run.state is State.RUNNING and ledger.limits.enforce and ledger.holds(slot)):
            if self._tabs.pop(slot, None):
                self._rotation.remove(slot)
                ledger.lend({slot: 0})
            return
        resources = run.container.resources
        period, own = plan.values.cpu_period or resources.period, plan.own_quota(run.container)
        member = Member(cpu_request(slot.sandbox.pod, resources) / 1000, own / period, max(plan.ceiling, own) / period)
        if tab is None:
            self._rotation.append(slot)
        if tab is None or tab.run_id != run.id:
            self._tabs[slot] = _Tab(
                run.id, member, period, counters.now(), run.borrowing.seconds if run.borrowing else 0
            )
        elif (tab.member, tab.period) != (member, period):
            tab.member, tab.period, tab.counted = member, period, None
        else:
            return
        self._unlent.add(slot)
        self._sampler.start()

    def _sample(self, shared: int, others: float | None) -> float:
        if self._stopped or not self._tabs:
            self._state = Lending()
            return NEVER
        step, idle = Step.NONE, 0.0 if others is None else 1 - others / shared
        if others is not None:
            self._state, step = observed(self._state, idle)
        if step is not Step.NONE:
            self._take(step, shared)
        if self._unlent:
            self.queue.add(None)
        if self._state.samples % _COUNT_EVERY == 0:
            self._rotation.rotate(_COUNTED)
            for slot in list(islice(self._rotation, _COUNTED)):
                self._review(slot)  # The ledger says nothing of a container that it has dropped.
                if tab := self._tabs.get(slot):
                    self._count(slot, tab)
        return pace(self._state, step, idle)

    def _take(self, step: Step, shared: int) -> None:
        before, use = self._state, dict[Hashable, float]()
        for slot, tab in self._tabs.items():
            last, tab.measured = tab.measured, self._read(slot)
            if last and tab.measured and (seconds := tab.measured[0] - last[0]) > 0:
                use[slot] = (tab.measured[1].used - last[1].used) / seconds
        self._state = decided(before, step, shared, {slot: tab.member for slot, tab in self._tabs.items()}, use)
        if (self._state.all_back, self._state.held) != (before.all_back, before.held):
            self._unlent.update(self._tabs)
            self._counts.loan_changes[step.name.lower()] += 1
            below = len(self._tabs if self._state.all_back else self._state.held)
            log.info("loans changed", {"step": step.name.lower(), "members": len(self._tabs), "below_ceiling": below})

    async def _lend(self, _: None) -> None:
        """Those that have borrowed most go first, because a take-back of hundreds of loans takes a moment."""
        due = self._unlent & self._tabs.keys()
        self._unlent = {slot for slot in due if counters.now() < self._tabs[slot].paused_until}
        due -= self._unlent
        async for slots in in_slices(sorted(due, key=lambda slot: -self._tabs[slot].borrowed)):
            self._ledger.lend({slot: self._loan(slot) for slot in slots if slot in self._tabs and not self._stopped})

    def _loan(self, slot: Slot) -> int:
        """A whole ceiling is lent as no limit, so that it follows a resize at once."""
        tab = self._tabs[slot]
        cpus = self._state.quota(slot, tab.member)
        return 0 if cpus <= tab.member.limit else UNLIMITED if cpus >= tab.member.ceiling else int(cpus * tab.period)

    def _read(self, slot: Slot) -> _Reading | None:
        cpu = counters.read_cpu(self._cgroups, slot.run.cgroup) if slot.run.cgroup else None
        return (counters.now(), cpu) if cpu else None

    def _count(self, slot: Slot, tab: _Tab) -> None:
        """The kernel counts only the periods in which a container ran, and its limit covers so much in each."""
        last, tab.counted = tab.counted, self._read(slot) if slot.run.loan else None
        if last and tab.counted:
            cpu, seconds = tab.counted[1] - last[1], tab.counted[0] - last[0]
            if (above := cpu.used - tab.member.limit * min(seconds, (cpu.periods + 1) * tab.period / 1e6)) > 0:
                tab.borrowed += above
                self._counts.borrowed[slot.sandbox.pod.namespace] += above
        self._report(slot, tab)

    def _report(self, slot: Slot, tab: _Tab) -> None:
        told, now = slot.run.borrowing, counters.now()
        millicores = round(min(self._state.quota(slot, tab.member) * 1000, UNLIMITED))
        is_news = told is None or told.millicores != millicores or tab.borrowed >= max(2 * told.seconds, 1)
        if is_news and now >= tab.since + _FIRST_REPORT_AFTER:
            full_at, wait = _REPORTS.take(tab.reports_full_at, now)
            if not wait:
                tab.reports_full_at = full_at
                self._ledger.note_borrowing(slot, Borrowing(timestamp(), millicores, round(tab.borrowed, 1)))
