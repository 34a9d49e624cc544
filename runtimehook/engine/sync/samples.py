"""Samples each container's counters over all its runs, and judges them."""

import logging
import math
from collections.abc import Iterable
from typing import Protocol
from weakref import WeakKeyDictionary, WeakSet

import msgspec
from msgspec.structs import replace

from runtimehook.advice import history as histories
from runtimehook.advice.culprits import with_culprits
from runtimehook.advice.cures import Judgement, blind_spots, given_to, pod_cgroup
from runtimehook.advice.evidence import THRESHOLDS, Evidence, is_throttled
from runtimehook.advice.history import START_INTERVAL, History
from runtimehook.advice.symptoms import judge
from runtimehook.engine.guard import guard
from runtimehook.engine.sync.survey import Surveyor
from runtimehook.engine.workqueue import WorkQueue, in_slices
from runtimehook.host.cgroup import counters
from runtimehook.host.machine import Host
from runtimehook.model.advice import Counters, Problem
from runtimehook.model.workload.annotations import wants_advice
from runtimehook.model.workload.pods import State, is_job
from runtimehook.plan.entries import Run, Sandbox, Slot
from runtimehook.plan.ledger.changes import LedgerOpened, TargetChanged
from runtimehook.plan.ledger.ledger import Ledger

log = logging.getLogger(__name__)
# The first pass waits until the daemon has done what is urgent at its start.
_FIRST_PASS_SECONDS = 10
_HAVE_CULPRITS = {Problem.NEIGHBOURS, Problem.RECLAIM, Problem.DISK}


class Listener(Protocol):
    def is_ready(self, slot: Slot) -> bool | None: ...

    def runs_once(self, slot: Slot) -> bool: ...

    def standing(self, slot: Slot) -> Iterable[str]:
        """Returns the causes and settings that the container's pod shows."""

    async def take(self, judged: dict[Slot, Judgement]) -> None: ...


class Sampler:
    """Owns the histories and the judgements. They are kept only in memory, and each goes with its pod."""

    def __init__(self, ledger: Ledger, host: Host, listener: Listener | None = None) -> None:
        self._ledger, self._cgroups, self._listener = ledger, host.cgroups, listener
        self._survey = Surveyor(ledger, host)
        self.histories: dict[Slot, History] = {}
        self.judged: dict[Slot, Judgement] = {}
        # The OOM kills in each pod's cgroup that have been put down to a container, or were there before.
        self._kills: WeakKeyDictionary[Sandbox, int] = WeakKeyDictionary()
        self._ended: WeakSet[Run] = WeakSet()  # those whose end has been looked at
        self._was_ready: set[str] = set()  # run ids
        self._has_pressure: bool | None = None
        self._last_pass = -math.inf
        self.queue: WorkQueue[None] = WorkQueue("samples", self._run, START_INTERVAL, START_INTERVAL)
        # A run's counters go with its cgroup, so a new run is sampled often, and one that has ended is judged at once.
        self.runs: WorkQueue[Slot] = WorkQueue("new and ended runs", self._follow, lazy=True, limit=1)
        ledger.subscribe(TargetChanged, lambda change: self._notice(change.slot))
        ledger.subscribe(LedgerOpened, lambda _: self.queue.add_within(None, _FIRST_PASS_SECONDS))

    @property
    def not_judged(self) -> dict[str, str]:
        return blind_spots(self._ledger, self._has_pressure is not False)

    def _notice(self, slot: Slot) -> None:
        run, history = slot.run, self.histories.get(slot)
        if history and history.run_id:
            if history.run_id != run.id or not run.state.live:
                self.runs.add(slot)
        elif run.state is State.RUNNING and counters.now() - run.started_at < START_INTERVAL:
            self.runs.add_within(slot, 1)
        elif run.state is State.EXITED and run not in self._ended:
            self.runs.add_within(slot, 1)  # It may have been killed before its first sample.

    async def _follow(self, slot: Slot) -> bool:
        history = self._sample(slot, is_due=True)
        if history and history.run_id and (age := history.last.seconds - slot.run.started_at) < START_INTERVAL:
            self.runs.add_within(slot, 1 + age / 5)
        elif history and not history.run_id and self._judge(slot, self._node()).symptoms and self._listener:
            await self._listener.take({slot: self.judged[slot]})
        return True

    async def _run(self, _: None) -> bool:
        """Keeps its own time, so that a verdict does not wait for the periodic resync."""
        await self.sample()
        self.queue.add_within(None, max(self._last_pass + START_INTERVAL - counters.now(), 0.01))
        return True

    async def sample(self) -> None:
        if counters.now() - self._last_pass < START_INTERVAL:
            return
        slots = {slot for slot in self._ledger.slots() if wants_advice(slot.sandbox.pod.annotations)}
        self.histories = {slot: one for slot, one in self.histories.items() if slot in slots}
        self.judged = {slot: one for slot, one in self.judged.items() if slot in slots}
        self._was_ready &= {one.run_id for one in self.histories.values()}
        fresh = []
        async for some in in_slices(slots):
            fresh += [slot for slot in some if self._sample(slot)]
        await self._survey.take_census()
        await self._survey.look_at_threads([_path(slot) for slot in fresh if self._needs_threads(slot)])
        judged, node = {}, self._node()
        async for some in in_slices(fresh):
            for slot in some:
                with guard(slot.log_fields()):
                    judged[slot] = self._judge(slot, node)
        await self._name_culprits(judged)
        if self._listener:
            await self._listener.take(judged)
        self._last_pass = counters.now()

    def _sample(self, slot: Slot, is_due: bool = False) -> History | None:
        """Returns the container's history if that is to be judged now."""
        if not (self._ledger.holds(slot) and wants_advice(slot.sandbox.pod.annotations)):
            return None
        with guard(slot.log_fields()):
            run, before = slot.run, self.histories.get(slot)
            history = self._with_end(slot, before)
            if run.state is State.RUNNING:
                is_current = history and history.run_id and history.given == given_to(self._ledger, slot)
                if is_due or not (history and is_current) or history.is_due(counters.now()):
                    history = self._read(slot, history)
            if history:
                self.histories[slot] = history
            # A container that is down is judged anew too, since its time without a run is part of the harm.
            return history if history is not before or (history and history.kills and not history.run_id) else None
        return None

    def _with_end(self, slot: Slot, history: History | None) -> History | None:
        """Takes the end of a run. Its cgroup has gone, so only the pod's still knows whether it was killed."""
        run = slot.run
        if history and history.run_id and (history.run_id != run.id or not run.state.live):
            was_working = history.run_id in self._was_ready or self._is_job(slot)
            history = histories.ended(history, counters.now(), was_working)
        elif run.state is not State.EXITED or run in self._ended or not run.started_at:
            return history
        if run.state is State.EXITED:
            self._ended.add(run)
        if not (pod := pod_cgroup(slot)):
            return history
        kills, peak = counters.read_kills(self._cgroups, pod)
        if kills > self._kills.get(slot.sandbox, 0):
            for other in list(slot.sandbox.slots.values()):  # A sibling that lives on claims its own kills first.
                if other.run.state is State.RUNNING and other is not slot and other in self.histories:
                    self.histories[other] = self._read(other, self.histories[other]) or self.histories[other]
        if kills > self._kills.get(slot.sandbox, 0):
            history = history or History(given_to(self._ledger, slot), "", Counters(0))
            history = histories.killed(history, counters.now(), min(peak, history.given.memory_limit or peak))
            self._kills[slot.sandbox] = kills
        return history

    def _read(self, slot: Slot, history: History | None) -> History | None:
        run, pod, ledger = slot.run, pod_cgroup(slot), self._ledger
        if not (run.cgroup and (sample := counters.read_counters(self._cgroups, run.cgroup, pod))):
            return history
        if self._has_pressure is None:
            self._has_pressure = counters.has_pressure(self._cgroups, run.cgroup)
        if not (history and history.run_id):
            history = self._begin(slot, history, sample)
        if self._listener and self._listener.is_ready(slot):
            self._was_ready.add(run.id)
        gained = sample - history.last
        history = histories.sampled(history, sample, ledger.limits.enforce and ledger.plan(slot).has_startup_quota)
        if gained.oom_kills:
            history = histories.killed(history, sample.seconds, counters.read_kills(self._cgroups, run.cgroup)[1])
            if slot.sandbox in self._kills:
                self._kills[slot.sandbox] += gained.oom_kills
        if any((gained.own.throttled, gained.pod.throttled, gained.refaulted, gained.high_hits)):
            history = replace(history, bounds=counters.read_bounds(self._cgroups, run.cgroup, pod))
        return histories.with_given(history, given_to(ledger, slot))

    def _begin(self, slot: Slot, history: History | None, sample: Counters) -> History:
        run, given = slot.run, given_to(self._ledger, slot)
        age = sample.seconds - run.started_at
        is_new = age <= 2 * START_INTERVAL
        origin = replace(sample, oom_kills=0) if is_new else sample
        if pod := pod_cgroup(slot):
            earlier = counters.read_kills(self._cgroups, pod)[0] - (sample - origin).oom_kills
            self._kills[slot.sandbox] = min(self._kills.get(slot.sandbox, earlier) + origin.oom_kills, earlier)
        history = history and histories.with_given(history, given)
        return histories.began(history, given, run.id, origin, age if is_new else None)

    def _needs_threads(self, slot: Slot) -> bool:
        """Whether it is always throttled, so that its threads can size a limit, or may have a culprit on its CPUs."""
        if not ((history := self.histories.get(slot)) and history.run_id):
            return False
        window = history.window
        waits = (window.cpu_wait - window.own.throttled * history.bounds.period) * 200
        is_always = is_throttled(window.own, THRESHOLDS.least_throttled_periods, THRESHOLDS.flat_out_percent)
        return is_always or waits > window.seconds * THRESHOLDS.stall_percent

    def _is_job(self, slot: Slot) -> bool:
        """Only the API server knows that of a pod which Argo, Tekton or Spark has made."""
        return is_job(slot.sandbox.pod.labels) or bool(self._listener and self._listener.runs_once(slot))

    def _node(self) -> Evidence:
        cpus, has_pressure = len(self._ledger.node.topology.online), self._has_pressure is not False
        return Evidence(Counters(0), node_cpus=cpus, idle=self._survey.idle, has_pressure=has_pressure)

    def _judge(self, slot: Slot, node: Evidence) -> Judgement:
        history, earlier = self.histories[slot], self.judged.get(slot)
        standing = set(self._listener.standing(slot) if self._listener else ())
        for one in (earlier.symptoms or ()) if earlier and earlier.seen.given == history.given else ():
            standing |= {one.cause, *(key for settings in one.candidates for key in settings)}
        known = replace(
            node,
            is_ready=self._listener.is_ready(slot) if self._listener else None,
            is_job=self._is_job(slot),
            runnable=self._survey.threads(_path(slot)).runnable,
            standing=frozenset(standing),
        )
        seen = histories.evidence(history, counters.now(), known)
        self.judged[slot] = found = Judgement(seen, judge(seen), history.is_starting)
        if causes := [one.cause for one in found.symptoms or () if one.cause not in standing]:
            evidence = msgspec.json.encode(seen).decode()
            log.info("held up", {**slot.log_fields(), "causes": ",".join(causes), "evidence": evidence})
        return found

    async def _name_culprits(self, judged: dict[Slot, Judgement]) -> None:
        victims = [slot for slot, one in judged.items() if _HAVE_CULPRITS & {s.cause for s in one.symptoms or ()}]
        if victims and (scene := await self._survey.scene()):
            async for some in in_slices(victims):
                for slot in some:
                    cpus, uid = self._survey.cpus(_path(slot)), slot.sandbox.pod.uid
                    symptoms = [with_culprits(one, scene, uid, cpus) for one in judged[slot].symptoms or ()]
                    judged[slot] = self.judged[slot] = replace(judged[slot], symptoms=symptoms)


def _path(slot: Slot) -> str:
    return (slot.run.cgroup and slot.run.cgroup.of("cpu")) or ""
