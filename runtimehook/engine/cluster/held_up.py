"""The controller that turns the sampler's judgements into verdicts, and sets the condition HeldUp on their pods."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from msgspec import Struct, field
from msgspec.structs import asdict, replace

from runtimehook.advice import verdicts
from runtimehook.advice.condition import UnknownFormat, condition_for, findings_in
from runtimehook.advice.cures import Daemon, Judgement, cure, given_to
from runtimehook.advice.evidence import THRESHOLDS, Evidence, Symptom
from runtimehook.advice.history import FULL_WINDOW
from runtimehook.advice.symptoms import measured
from runtimehook.advice.verdicts import Verdict
from runtimehook.clients.kubernetes.api import Api, timestamp
from runtimehook.clients.kubernetes.failures import ApiFailure
from runtimehook.clients.rate import Rate
from runtimehook.engine.cluster.watch import Watch
from runtimehook.engine.guard import guard
from runtimehook.engine.workqueue import WorkQueue, after, in_slices
from runtimehook.host.cgroup import counters
from runtimehook.model.advice import Finding, Problem, resource_of
from runtimehook.model.cluster import HELD_UP, JUDGED, NOT_JUDGED_YET, ApiPod, Condition, pod_key
from runtimehook.model.settings import Setting
from runtimehook.model.workload.annotations import wants_advice
from runtimehook.model.workload.pods import State
from runtimehook.plan.entries import Slot
from runtimehook.plan.ledger.changes import TargetChanged
from runtimehook.plan.ledger.ledger import Ledger
from runtimehook.policy.config import Config

log = logging.getLogger(__name__)
RATE = Rate(burst=30, seconds_each=2)  # of the node's writes, retries included
_FIRST_RETRY, _LONGEST_RETRY = 60, 600


class _Pod(Struct):
    verdicts: dict[tuple[str, str], Verdict]  # by container and resource
    writes: deque[float] = field(default_factory=lambda: deque(maxlen=verdicts.MOST_WRITES_AN_HOUR))
    failure: str = ""  # why its latest write failed


def _key(slot: Slot) -> str:
    pod = slot.sandbox.pod
    return pod_key(pod.namespace, pod.name, pod.uid)


def _findings(found: ApiPod, condition: Condition | None) -> list[Finding]:
    with suppress(UnknownFormat):
        return findings_in(found.namespace, found.name, condition)
    return []


def _while_absent(verdict: Verdict, pod: ApiPod | None, now: float) -> Verdict:
    """kubelet may restart a container, so that is given some time. An init container's slow start is the pod's own."""
    doubted, shown = verdicts.in_doubt(verdict, now), verdict.shown
    if pod and not pod.ended:
        if shown.container not in pod.lasting and shown.cause == Problem.SLOW_START:
            return verdict
        if (shown.container in pod.lasting or shown.cause == Problem.OOM_KILL) and not verdicts.has_lasted(
            doubted, now
        ):
            return doubted
    return verdicts.ended(verdict, timestamp())


class HeldUpController:
    """Owns the verdicts. Each pod's condition is their only store, from which the next daemon takes them over."""

    def __init__(
        self,
        ledger: Ledger,
        api: Api,
        watch: Watch[ApiPod],
        config: Callable[[], Config],
        urgent: WorkQueue[str],
        coverage_changed: Callable[[], None],
    ) -> None:
        """`urgent` is the queue of the pods' other conditions, which goes first."""
        self._ledger, self._api, self._watch, self._config = ledger, api, watch, config
        self._urgent, self._coverage_changed = urgent, coverage_changed
        self._pods: dict[str, _Pod] = {}  # by `pod_key`; only those that have suffered
        self._promised: dict[tuple[str, str], int] = {}  # the exclusive CPUs in each container's latest cure
        self._first_pass: float | None = None
        self._has_evidence = self._has_reported = False
        self._bucket_full_at = self._not_before = 0.0
        self.queue: WorkQueue[str] = WorkQueue(
            "held-up conditions", self._publish, _LONGEST_RETRY, _FIRST_RETRY, lazy=True, limit=1
        )
        ledger.subscribe(TargetChanged, lambda change: self._note_settings(change.slot))

    def coverage(self, not_judged: Iterable[str]) -> str:
        """Says for the Node's condition whether a pod that suffers would have the condition."""
        if self._watch.error:
            return f"{HELD_UP} cannot be reported: the pod watch is broken"
        if failures := {pod.failure for pod in self._pods.values()} - {""}:
            return f"{HELD_UP} cannot be reported: {min(failures)}"
        if not self._has_reported:
            return NOT_JUDGED_YET
        blind_to = sorted(not_judged)
        if any(one.placement and one.placement.parent is None for one in self._ledger.sandboxes.values()):
            blind_to.append("containers with no cgroup on the host")
        return f"{JUDGED}, except for {', '.join(blind_to)}" if blind_to else JUDGED

    def is_ready(self, slot: Slot) -> bool | None:
        found = self._watch.objects.get(_key(slot))
        return slot.run.id in found.ready if found and self._watch.current else None

    def runs_once(self, slot: Slot) -> bool:
        found = self._watch.objects.get(_key(slot))
        return bool(found and found.runs_once)

    def standing(self, slot: Slot) -> Iterator[str]:
        for (name, _), verdict in self._standing(_key(slot)):
            if name == slot.name:
                yield from (verdict.shown.cause, *verdict.shown.settings)

    async def take(self, judged: dict[Slot, Judgement]) -> None:
        """Called after each of the sampler's passes, and when a run has ended."""
        if not self._config().cluster.conditions:
            self._pods, self._promised, self._first_pass = {}, {}, None
            self._has_evidence = self._has_reported = False
            return
        if not (self._watch.current and self._ledger.grants.is_open):
            return
        now = counters.now()
        self._take_over()
        async for some in in_slices(judged):
            for slot in some:
                with guard(slot.log_fields()):
                    self._end_cured(slot, judged[slot])
        suffering = [(slot, symptom) for slot, one in judged.items() for symptom in one.symptoms or ()]
        async for worst_first in in_slices(sorted(suffering, key=lambda one: -one[1].severity)):
            for slot, symptom in worst_first:
                with guard(slot.log_fields()):
                    self._confirm(slot, judged[slot].seen, symptom, now)
        self._end_absent(now)
        for key in self._pods:
            self._mark(key)
        self._first_pass = self._first_pass or now
        self._has_evidence = counters.now() - self._first_pass >= THRESHOLDS.least_seconds
        self._review_coverage()

    def _take_over(self) -> None:
        """Forgets the pods that have gone, and reads the verdicts that an earlier daemon has left."""
        self._pods = {key: pod for key, pod in self._pods.items() if key in self._watch.objects}
        for key, found in self._watch.objects.items():
            if found.held_up and key not in self._pods:
                shown = _findings(found, found.held_up)
                self._pods[key] = _Pod({(one.container, resource_of(one.cause)): Verdict(one, one) for one in shown})
            if key in self._pods and not wants_advice(found.annotations):
                self._pods[key].verdicts.clear()

    def _standing(self, key: str) -> list[tuple[tuple[str, str], Verdict]]:
        pod = self._pods.get(key)
        return [(whose, one) for whose, one in pod.verdicts.items() if not one.shown.until] if pod else []

    def _is_current(self, slot: Slot, seen: Evidence) -> bool:
        return self._ledger.holds(slot) and (seen.has_ended or seen.given == given_to(self._ledger, slot))

    def _end_cured(self, slot: Slot, judgement: Judgement) -> None:
        """Ends the verdicts for which no trace is left, and says what has become of those that a change has ended."""
        self._note_settings(slot)
        seen, pod = judgement.seen, self._pods.get(_key(slot))
        if not (pod and judgement.symptoms is not None and self._is_current(slot, seen)):
            return
        found = {resource_of(one.cause) for one in judgement.symptoms}
        for whose, verdict in list(pod.verdicts.items()):
            shown = verdict.shown
            if whose[0] != slot.name or whose[1] in found:
                continue
            if shown.settings_changed and not shown.after:
                shown = replace(shown, after=measured(seen, shown.cause))
                pod.verdicts[whose] = Verdict(shown, shown)
            elif not shown.until:
                # Only a daemon that has seen a container start can tell whether that was slow.
                unseen = shown.cause == Problem.SLOW_START and (seen.start is None or judgement.is_starting)
                kept = replace(verdict, given=seen.given, differs_since=None)
                is_over = not unseen and seen.window.seconds >= FULL_WINDOW
                pod.verdicts[whose] = verdicts.ended(verdict, timestamp()) if is_over else kept

    def _confirm(self, slot: Slot, seen: Evidence, symptom: Symptom, now: float) -> None:
        key, whose = _key(slot), (slot.name, resource_of(symptom.cause))
        if key not in self._watch.objects or not self._is_current(slot, seen):
            return
        # The same CPUs must not be promised twice.
        cpus = int(seen.given.request) if symptom.cause is Problem.NEIGHBOURS else 0
        others = sum(count for taker, count in self._promised.items() if taker != (key, slot.name)) if cpus else 0
        cpus_left = not cpus or cpus <= self._ledger.grants.free_count() - others
        advice = cure(self._ledger, slot, symptom, Daemon.running(self._ledger, has_api=True), cpus_left)
        if Setting.CPUSET in advice.settings:
            self._promised[key, slot.name] = cpus
        pod, found = self._pods.setdefault(key, _Pod({})), Finding(**asdict(advice), since=timestamp())
        pod.verdicts[whose] = verdicts.confirmed(pod.verdicts.get(whose), found, seen.given, now)

    def _note_settings(self, slot: Slot) -> None:
        """Ends a verdict as soon as the container's settings change, so that a cure shows at once."""
        key = _key(slot)
        for whose, verdict in self._standing(key) if slot.run.state is State.RUNNING else ():
            if whose[0] == slot.name and verdicts.is_outdated(verdict, given_to(self._ledger, slot)):
                self._pods[key].verdicts[whose] = verdicts.ended(verdict, timestamp(), settings_changed=True)
                self._mark(key)

    def _end_absent(self, now: float) -> None:
        """Ends the verdicts of containers that no longer run."""
        running = {(_key(slot), slot.name) for slot in self._ledger.slots() if slot.run.state is State.RUNNING}
        promised = {}
        for key, pod in self._pods.items():
            for whose, verdict in self._standing(key):
                if (taker := (key, whose[0])) not in running:
                    pod.verdicts[whose] = _while_absent(verdict, self._watch.objects.get(key), now)
                elif Setting.CPUSET in verdict.shown.settings:
                    promised[taker] = self._promised.get(taker, 0)
        self._promised = promised

    def _review_coverage(self) -> None:
        """The node counts as judged once its first verdicts are on their pods."""
        self._has_reported = self._has_reported or (self._has_evidence and not any(map(self._is_due, self._pods)))
        self._coverage_changed()

    def _wanted(self, key: str) -> Condition | None:
        return condition_for(one.shown for one in self._pods[key].verdicts.values())

    def _is_due(self, key: str) -> bool:
        found = self._watch.objects.get(key)
        if not (found and key in self._pods and self._config().cluster.conditions):
            return False
        wanted, is_true = self._wanted(key), bool(found.held_up and found.held_up.status)
        if wanted is None:  # Unless the pod has opted out, a later release has written it. Nobody else would end it.
            return is_true or bool(found.held_up and not wants_advice(found.annotations))
        differs = wanted.status != is_true or _findings(found, wanted) != _findings(found, found.held_up)
        return differs and verdicts.may_write(self._pods[key].writes, counters.now(), wanted.status and not is_true)

    def _mark(self, key: str) -> None:
        if not self.queue.failing(key) and self._is_due(key):
            self.queue.add(key)

    async def _publish(self, key: str) -> bool:
        while others := self._urgent.running():
            await asyncio.wait(others)
        if (pod := self._pods.get(key)) and self._watch.current:
            if not self._is_due(key):
                pod.failure = ""
            elif self._take_turn(key):
                await self._write(key, pod)
        self._review_coverage()
        return not (pod and pod.failure)

    def _take_turn(self, key: str) -> bool:
        full_at, pause = RATE.take(self._bucket_full_at, after(0))
        if (pause := max(pause, self._not_before - after(0))) > 0:
            self.queue.add_within(key, pause)
            return False
        self._bucket_full_at = full_at
        return True

    async def _write(self, key: str, pod: _Pod) -> None:
        found, wanted = self._watch.objects[key], self._wanted(key)
        try:
            await self._api.set_held_up(found, wanted)
        except ApiFailure as error:
            self._not_before = after(error.retry_after)
            if not error.object_has_gone:
                if not any(one.failure for one in self._pods.values()):
                    log.warning(f"cannot set {HELD_UP} on a pod; retrying now and then", {"error": error})
                # The server's text names the pod, which the Node's readers may have no right to know of.
                refused = f"the API server refuses it ({error.code}), so upgrade the daemon's role and policy"
                pod.failure = refused if error.code in (400, 403, 422) else f"its requests fail ({error.cause})"
                return
        self._watch.assume(key, found, replace(found, held_up=wanted))
        pod.writes.append(counters.now())
        pod.failure = ""
