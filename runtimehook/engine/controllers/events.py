"""Says what has become of a container's settings: to the log, and to the pod's owner through Kubernetes Events."""

import logging
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from boltons.cacheutils import LRI

from runtimehook.clients.kubernetes.api import Api
from runtimehook.clients.kubernetes.failures import ApiFailure
from runtimehook.clients.rate import Rate
from runtimehook.engine.workqueue import WorkQueue, after
from runtimehook.model.cluster import Notice
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.errors import Refused
from runtimehook.model.figures import Counts
from runtimehook.model.settings import OF_A_GRANT, Setting, Settings, annotation_name, show
from runtimehook.model.workload.pods import Pod, State
from runtimehook.plan.cluster.conditions import without_live_counts
from runtimehook.plan.draft import Plan
from runtimehook.plan.entries import Slot
from runtimehook.plan.ledger.changes import CameLate, LedgerOpened, ResizeRefused, StartupEnded, TargetChanged
from runtimehook.plan.ledger.ledger import Ledger
from runtimehook.plan.preconditions import unmet

log = logging.getLogger(__name__)
_MOST_PENDING = 100
_REMEMBERED = 2000
_REPEAT_AFTER = 1800
# A node full of batch jobs posts many Events with these reasons. They have a rate limit of their own, so that they
# cannot crowd out warnings.
_ROUTINE = ("RunsInPool", "PoolAtMinimum", "StartupQuota", "StartupQuotaEnded")
_PODS_TOLD = 10  # At most this many of a pool's containers get an Event when it reaches its minimum.
_PER_POD, _PER_NODE = Rate(10, 60), Rate(100, 2)


def _fields(slot: Slot, plan: Plan) -> dict[str, object]:
    fields = slot.log_fields()
    for setting, outcome in plan.outcomes.items():
        given = show(setting, plan.values.get(setting)) if outcome.state == "given" else outcome.state
        fields[setting] = f"{given} ({'; '.join(filter(None, (outcome.source, outcome.reason)))})"
    return fields


class _Told(NamedTuple):
    """What the log and the pod's Events last said of a container. Observe mode posts no Events."""

    summary: tuple[bool, str] | None = None  # whether the mode was enforce, and the plan's summary
    grant: CpuSet = EMPTY
    refusals: frozenset[Setting] = frozenset()
    warnings: tuple[str, ...] = ()
    given: frozenset[Setting] = frozenset()
    foretold: frozenset[Setting] = frozenset()  # in observe mode, the required settings that it lacks


def _given(plan: Plan) -> frozenset[Setting]:
    """Returns the settings that were asked for and given. The end of a start-up quota has an Event of its own."""
    given = frozenset(key for key, one in plan.outcomes.items() if one.state == "given" and one.asked)
    return given - {Setting.STARTUP_CPU_QUOTA, Setting.STARTUP_DURATION}


def _only_startup_ended(told: _Told, plan: Plan) -> bool:
    """Whether the container's start-up quota has just ended, which has an Event of its own."""
    return not plan.has_startup_quota and bool(told.summary and Setting.STARTUP_CPU_QUOTA in told.summary[1])


class EventRecorder:
    """Logs each decision and posts Events on pods, with rate limits and without repeating itself."""

    def __init__(self, ledger: Ledger, counts: Counts, api: Api | None) -> None:
        self._ledger, self._counts, self._api = ledger, counts, api
        self._decisions: deque[tuple[Slot, Settings, Plan]] = deque()
        self._pending: deque[Notice] = deque(maxlen=_MOST_PENDING)
        # A pod's UID maps to the state of its token bucket. A (UID, message) pair maps to the time at which that
        # message may be posted again. When the cache is full, the entry that was written longest ago goes.
        self._times: dict[object, float] = LRI(_REMEMBERED)
        # The node has one bucket for routine Events (True) and one for all others (False).
        self._node_buckets = {False: 0.0, True: 0.0}
        self._told: WeakKeyDictionary[Slot, _Told] = WeakKeyDictionary()
        self._opened = False
        self.queue: WorkQueue[None] = WorkQueue("events", self._send)
        self.reporting: WorkQueue[None] = WorkQueue("decisions", self._report, lazy=True)
        ledger.subscribe(TargetChanged, lambda change: self._review(change.slot))
        ledger.subscribe(LedgerOpened, self._open)
        ledger.subscribe(CameLate, self._came_late)
        ledger.subscribe(ResizeRefused, self._resize_refused)
        ledger.subscribe(StartupEnded, self._startup_ended)

    def decided(self, slot: Slot) -> None:
        """Queues a create's decision, to be logged and counted after the call has been answered."""
        if (plan := self._ledger.plan(slot)).outcomes or slot.settings.warnings:
            self._decisions.append((slot, slot.settings, plan))
            self.reporting.add(None)

    def refused(self, pod: Pod, container: str, refusal: Refused) -> None:
        self._counts.settings.update((key, "refused", cause) for key, cause in refusal.causes.items())
        log.warning("create refused", {"pod": str(pod), "container": container, "reason": refusal})
        self.post(pod, container, "SettingRefused", str(refusal))

    def pool_at_least(self, pool: str, members: list[Slot]) -> None:
        for slot in members[:_PODS_TOLD]:
            text = f"other load has taken the pool {pool} down to its min"
            self.post(slot.sandbox.pod, slot.name, "PoolAtMinimum", text, False)

    def _startup_ended(self, change: StartupEnded) -> None:
        slot = change.slot
        log.info("start-up quota ended", slot.log_fields())
        self.post(slot.sandbox.pod, slot.name, "StartupQuotaEnded", "is back at its usual CPU quota", False)

    def _came_late(self, change: CameLate) -> None:
        slot = change.slot
        self._counts.late += 1
        log.warning("container started without its settings; applying them late", slot.log_fields())
        self.post(slot.sandbox.pod, slot.name, "SettingLate", "got its settings after it had started")

    def _resize_refused(self, change: ResizeRefused) -> None:
        if change.first:
            slot = change.slot
            log.warning(
                "resize refused; kubelet will keep trying", {**slot.log_fields(), "reason": slot.waiting_resize}
            )
            self.post(slot.sandbox.pod, slot.name, "ResizeRefused", slot.waiting_resize)

    def _open(self, _: LedgerOpened) -> None:
        """Announces the containers that were found at the start, unless an earlier daemon has done that."""
        self._opened = True
        for slot in self._ledger.slots():
            if (slot.settings.asks or slot.settings.warnings) and slot.recalled and self._ledger.limits.enforce:
                self._remember(slot)
            elif slot.settings.asks:
                self._review(slot)

    def _remember(self, slot: Slot) -> None:
        ledger, plan = self._ledger, self._ledger.plan(slot)
        if ledger.limits.enforce:
            refusals, warnings = frozenset(plan.refusals()), slot.settings.warnings
            told = _Told((True, plan.summary()), ledger.grant(slot), refusals, warnings, _given(plan))
        else:
            told = _Told((False, plan.summary()), foretold=frozenset(unmet(slot.settings.require, plan)))
        self._told[slot] = told

    def _review(self, slot: Slot) -> None:
        """Announces what has changed for a container since its pod's owner was last told."""
        if not self._can_announce(slot):
            return
        ledger, plan, told = self._ledger, self._ledger.plan(slot), self._told.get(slot, _Told())
        pod, grant, refusals, enforce = slot.sandbox.pod, ledger.grant(slot), plan.refusals(), ledger.limits.enforce
        # A container that is not running yet needs no announcement, because its create has logged its settings.
        news = slot.run.state is State.RUNNING and (enforce, plan.summary()) != told.summary
        if not enforce:
            if news and plan.outcomes:
                log.info("would apply to a running container", _fields(slot, plan))
            self._foretell(slot, plan, told)
        elif grant != told.grant:
            self._announce_grant(slot, told.grant, whole=Setting.CPUSET not in refusals)
        if enforce and news:
            self._announce_change(slot, plan, told)
        for setting in sorted(refusals.keys() - told.refusals) if enforce else ():
            self.post(pod, slot.name, "SettingRefused", f"{annotation_name(setting)}: {refusals[setting]}")
        # A create reports its own warnings, so these come from an edit of the running pod.
        if enforce and slot.run.state is State.RUNNING:
            self._warn(slot, [one for one in slot.settings.warnings if one not in told.warnings])
        self._remember(slot)

    def _announce_change(self, slot: Slot, plan: Plan, told: _Told) -> None:
        """Posts what a running container has lost and now gets, apart from what has an Event of its own."""
        regranted = self._ledger.grant(slot) != told.grant
        lost = told.given.difference(_given(plan), plan.refusals(), (Setting.CPUSET, *OF_A_GRANT) if regranted else ())
        parts = [f"no longer gets {', '.join(sorted(lost))}"] if lost else []
        came_late = slot.run.applied.late and not told.given
        if plan.summary() and (lost or not (regranted or came_late or _only_startup_ended(told, plan))):
            parts.append(f"now gets {plan.summary()}")
        if parts:
            self.post(slot.sandbox.pod, slot.name, "SettingsChanged", ", and ".join(parts), False)

    def _foretell(self, slot: Slot, plan: Plan, told: _Told) -> None:
        """Logs, in observe mode, that enforce would not let this container start."""
        if (reasons := unmet(slot.settings.require, plan)).keys() - told.foretold:
            log.warning("would hold back", {**slot.log_fields(), "reason": Refused(reasons)})

    def _announce_grant(self, slot: Slot, before: CpuSet, whole: bool) -> None:
        pod, grant = slot.sandbox.pod, self._ledger.grant(slot)
        log.info("exclusive CPUs changed", {**slot.log_fields(), "from": before or "-", "to": grant or "-"})
        if grant and whole:
            self.post(pod, slot.name, "ExclusiveCPUsGranted", f"runs alone on CPU {grant}", False)
        elif before - grant:
            self.post(pod, slot.name, "ExclusiveCPUsTaken", f"has lost CPU {before - grant}, and runs shared")

    def _warn(self, slot: Slot, warnings: Iterable[str]) -> None:
        for warning in warnings:
            log.warning("annotation not used", {**slot.log_fields(), "reason": warning})
            self.post(slot.sandbox.pod, slot.name, "AnnotationNotUsed", warning)

    def _can_announce(self, slot: Slot) -> bool:
        """Whether the container is live, has settings now or had some, and its plan is no longer provisional."""
        provisional = slot.run.progress.before_update or slot.sandbox in self._ledger.outdated
        final = self._opened and not provisional
        return (
            final and slot.run.state.live and bool(slot.settings.asks or slot.settings.warnings or slot in self._told)
        )

    def post(self, pod: Pod, container: str, reason: str, text: str, warning: bool = True) -> None:
        if self._api is None or not self._ledger.limits.enforce:
            return
        now, message = after(0), f"Container {container}: {text}"
        said = pod.uid, without_live_counts(message)
        # Every gain or loss of exclusive CPUs is posted, even if the same message was posted recently.
        if self._times.get(said, 0) > now and not reason.startswith("Exclusive"):
            return
        own, pod_wait = _PER_POD.take(self._times.get(pod.uid, 0), now)
        node, node_wait = _PER_NODE.take(self._node_buckets[reason in _ROUTINE], now)
        if pod_wait or node_wait:
            return
        self._node_buckets[reason in _ROUTINE] = node
        self._times[pod.uid], self._times[said] = own, now + _REPEAT_AFTER
        self._pending.append(Notice(pod, reason, message, warning))
        self.queue.add(None)

    async def _report(self, _: None) -> None:
        while self._decisions:
            slot, settings, plan = self._decisions.popleft()
            self._warn(slot, settings.warnings)
            if plan.elastic or plan.pool in self._ledger.limits.fenced:
                text = f"runs in {plan.pool}, {plan.outcomes[Setting.CPUSET].reason}"
                self.post(slot.sandbox.pod, slot.name, "RunsInPool", text, False)
            if plan.has_startup_quota:
                asked = plan.outcomes[Setting.STARTUP_CPU_QUOTA]
                text = f"has a CPU quota of {asked.asked} {asked.reason}"
                self.post(slot.sandbox.pod, slot.name, "StartupQuota", text, False)
            for setting, outcome in plan.outcomes.items():
                self._counts.settings[setting, outcome.state, outcome.cause] += 1
            if plan.outcomes:
                level = logging.WARNING if plan.refusals() else logging.INFO
                log.log(level, "decided" if self._ledger.limits.enforce else "would decide", _fields(slot, plan))

    async def _send(self, _: None) -> bool:
        while self._api and self._pending:
            notice = self._pending.popleft()
            try:
                await self._api.post(notice)
            except ApiFailure as error:
                if error.retry_after:  # The API client delays the next attempt for as long as the server asked.
                    self._pending.appendleft(notice)
                    return False
                # Otherwise an Event is not worth a retry: the log and `status` have the same facts.
                log.info("an Event was not delivered", {"pod": str(notice.pod), "error": error})
        return True
