"""Judges a container's throttling, and sizes its cure. These are pure functions."""

import math
from typing import NamedTuple

from runtimehook.advice.evidence import THRESHOLDS, Evidence, Symptom, is_throttled
from runtimehook.advice.history import FULL_WINDOW, START_INTERVAL
from runtimehook.model.advice import Counters, CpuCounters, Problem
from runtimehook.model.settings import Setting

# A quota that equals the demand still throttles now and then. A count of threads is exact, and needs less room.
_OVER_ESTIMATE, _OVER_THREADS = 1.25, 1.1
_MANY_THREADS, _MOST_GROWTH, _MOST_CEILING = 8, 10, 100


class _Level(NamedTuple):
    """The cgroup that throttles a container: its own, or its pod's."""

    cpu: CpuCounters
    quota: float
    period: float
    is_pod: bool

    @property
    def parallel(self) -> float:
        """The most CPUs that it can have wanted in a mean throttled period.

        Throttled time is a sum over CPUs, and also counts a CPU whose thread has gone to sleep. So this can be far too
        high. It serves for a ceiling, which costs nothing unless it is used, and never for a limit.
        """
        return self.quota + self.cpu.throttled_seconds / (self.cpu.throttled * self.period)

    @property
    def whose(self) -> str:
        return "the pod's" if self.is_pod else "the container's"

    def __str__(self) -> str:
        subject = "its pod's cgroup" if self.is_pod else "it"
        return f"{subject} was throttled in {self.cpu.throttled} of {self.cpu.periods} periods"


def _level(seen: Evidence, counts: Counters, least: int, stands: bool) -> _Level | None:
    bounds, ease = seen.bounds, 0.5 if stands else 1
    levels = [_Level(counts.own, bounds.quota, bounds.period, False)]
    if counts.own.used * 100 >= counts.pod.used * THRESHOLDS.part_of_pod_percent * ease:
        levels.append(_Level(counts.pod, bounds.pod_quota, bounds.pod_period, True))
    percent = THRESHOLDS.throttled_percent * ease
    return next((one for one in levels if one.quota and is_throttled(one.cpu, least * ease, percent)), None)


def seconds_throttled(seen: Evidence) -> float:
    """Returns the most that throttling can have added to cpu.pressure, which is a mean over CPUs."""
    levels = (seen.window.own, seen.bounds.period), (seen.window.pod, seen.bounds.pod_period)
    return sum(min(cpu.throttled_seconds, cpu.throttled * period) for cpu, period in levels)


def _busy_threads(seen: Evidence, level: _Level) -> int:
    """Returns how many threads are always busy, or 0 unless the counters and a look at the threads agree on that."""
    is_always = is_throttled(level.cpu, 1, THRESHOLDS.flat_out_percent) and not level.is_pod
    agrees = level.parallel / 2 <= seen.runnable <= max(level.parallel * _OVER_ESTIMATE, 1)
    return seen.runnable if is_always and agrees and level.quota <= seen.runnable < seen.node_cpus else 0


def _enough(seen: Evidence, level: _Level) -> float:
    """Returns a quota in CPUs under which the container would no longer be throttled, as far as the counters tell."""
    if busy := _busy_threads(seen, level):
        return busy * _OVER_THREADS
    threads = seen.bounds.threads if seen.bounds.threads and not level.is_pod else math.inf
    # Even one thread wants a whole CPU, which the counters understate while it also waits for others.
    return min(max(level.parallel * _OVER_ESTIMATE, _OVER_THREADS), threads * _OVER_THREADS, seen.node_cpus)


def _ceiling(seen: Evidence, level: _Level) -> list[dict[Setting, str]]:
    limit, cpus = seen.given.limit, _enough(seen, level)
    if not _busy_threads(seen, level):  # If that is too little, the next round of advice raises it.
        cpus = min(cpus, max(level.quota * _MOST_GROWTH, _OVER_THREADS))
    times = min(max(math.ceil(round(cpus / limit, 2)), 2), _MOST_CEILING) if limit else 0
    return [{Setting.ELASTIC_CPU_QUOTA: f"{times}00%"}] if times * limit > seen.given.ceiling else []


def _burst_is_enough(seen: Evidence, level: _Level) -> bool:
    """A burst saves one period's quota, so it covers only a spike that is throttled once.

    Such a spike waits for half of what is left of a period, on average, and a longer one for all of it each time.
    """
    left = level.period * (1 - level.quota / (math.floor(level.quota) + 1))
    each = level.cpu.throttled_seconds / level.cpu.throttled
    return not seen.bounds.has_burst and seen.reaches(0.6 * left, each, Setting.CPU_BURST, 0.8)


def _too_many_threads(seen: Evidence, level: _Level) -> str:
    cpus, threads = math.ceil(seen.given.limit or level.quota), seen.bounds.threads
    if threads < max(_MANY_THREADS, 4 * cpus) or level.parallel < 2 * cpus:
        return ""
    return (
        f"it runs {threads} threads on a limit of {cpus} CPU{'s' * (cpus > 1)} or less, so also lower GOMAXPROCS, "
        "-XX:ActiveProcessorCount or its number of workers"
    )


def throttling(seen: Evidence) -> Symptom | None:
    stands = bool(seen.standing & {Problem.BURSTS, Problem.CPU_LIMIT})
    if not (level := _level(seen, seen.window, THRESHOLDS.least_throttled_periods, stands)):
        return _always_borrowing(seen)
    cpu, quota, period, _ = level
    # A member of the elastic quota is throttled at its limit while the node is full, whatever its quota is now.
    quota = quota if level.is_pod else seen.given.limit or quota
    # A burst saves at most one period's quota. So it is the use while active that counts, not the use over idle hours.
    use = cpu.used / (max(cpu.periods, 1) * period * quota)
    evidence = f"{level} {seen.when}, and used {use:.0%} of its {quota * 1000:.0f}m in those periods"
    if seen.since_start and cpu.throttled * period <= THRESHOLDS.usual_start_seconds:
        evidence += "; only a daemon can tell whether that was all at its start"
    nearness = max(
        cpu.throttled / max(cpu.periods, 1) / THRESHOLDS.lasting_throttled_percent, use / THRESHOLDS.near_limit_percent
    )
    lean = 0.8 if Problem.CPU_LIMIT in seen.standing else 1.25 if Problem.BURSTS in seen.standing else 1
    cause = Problem.CPU_LIMIT if nearness * 100 > lean else Problem.BURSTS
    otherwise, candidates = _cures(seen, level, quota)
    if cause is Problem.BURSTS and _burst_is_enough(seen, level):
        candidates.append({Setting.CPU_BURST: "100%"})
    severity = seen.share(cpu.throttled * period)
    return Symptom(cause, severity, evidence, otherwise, candidates, _too_many_threads(seen, level))


def _cures(seen: Evidence, level: _Level, limit: float) -> tuple[str, list[dict[Setting, str]]]:
    """Returns the change to the manifest, and the elastic quota if that is the better cure."""
    busy, had_loan = _busy_threads(seen, level), Setting.ELASTIC_CPU_QUOTA in seen.standing
    figure = ""
    # A service that falls behind keeps all its workers busy, however little more it needs.
    if busy == 1 or (busy and seen.is_job):
        figure = f"; a limit of {busy * _OVER_THREADS * 1000:.0f}m covers its {busy} busy thread{'s' * (busy > 1)}"
        figure += "" if seen.is_job else ", and less may do if that only works off a backlog"
    lean = 1.08 if had_loan else 0.9 if Problem.CPU_LIMIT in seen.standing else 1
    # A service must not depend on a loan, which ends when the node is at its peak. A Job can wait.
    if level.cpu.used * 100 >= seen.window.seconds * limit * THRESHOLDS.flat_out_percent * lean and not seen.is_job:
        return f"raise {level.whose} CPU request and limit{figure}", []
    otherwise = f"raise {level.whose} CPU limit{figure}"
    lean = 0.7 if had_loan else 1.3 if seen.standing & {Problem.BURSTS, Problem.CPU_LIMIT} else 1
    if seen.idle * 100 < THRESHOLDS.room_percent * lean:
        return f"{otherwise}; this node has had too little room for elasticCpuQuota", []
    return otherwise, _ceiling(seen, level)


def _always_borrowing(seen: Evidence) -> Symptom | None:
    given, used = seen.given, seen.window.own.used / seen.window.seconds
    is_long = seen.reaches(seen.window.seconds, FULL_WINDOW, Problem.CPU_LIMIT, 0)
    if seen.is_job or not (given.ceiling and is_long):
        return None
    if not seen.reaches(seen.least_use, given.limit * 1.1, Problem.CPU_LIMIT, 0.75):
        return None
    evidence = f"it used {used * 1000:.0f}m {seen.when}, and borrowed above its {given.limit * 1000:.0f}m all that time"
    request = math.ceil(used * _OVER_THREADS * 10) * 100
    cure = f"raise the container's CPU request to {request}m, since a loan ends when the node fills"
    cure += "; raise its limit with it, and keep elasticCpuQuota for its spikes"
    return Symptom(Problem.CPU_LIMIT, 0, evidence, cure)


def slow_start(seen: Evidence) -> Symptom | None:
    start, stands = seen.start, Problem.SLOW_START in seen.standing
    if not (start and (level := _level(seen, start.counters, THRESHOLDS.start_throttled_periods, stands))):
        return None
    seconds, is_over = start.counters.seconds, not (start.goes_on or start.unfinished)
    if is_over:
        later = seen.window.pod if level.is_pod else seen.window.own
        then = f"and later in {later.throttled} {seen.when}"
    elif start.unfinished == 1:  # An init container is done then.
        then = "and then that run ended"
    else:
        then = f"and {start.unfinished} runs in a row have ended like that" if start.unfinished else "and is not ready"
    # A start that is over counts as a share of an hour, so that it ranks below what goes on.
    whole = THRESHOLDS.remembered_seconds if is_over or start.unfinished == 1 else seconds
    # The quota ends once the container is ready, so a start whose end was not seen can be given ample time.
    duration = math.ceil(seconds * (1 if is_over else 2) / START_INTERVAL) * START_INTERVAL
    return Symptom(
        Problem.SLOW_START,
        round(min(level.cpu.throttled * level.period / max(whole, 1), 1), 3),
        f"{level} in its first {seconds:.0f}s, {then}",
        f"raise {level.whose} CPU limit",
        [{Setting.STARTUP_CPU_QUOTA: str(math.ceil(_enough(seen, level))), Setting.STARTUP_DURATION: f"{duration}s"}],
    )
