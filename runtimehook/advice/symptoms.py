"""Judges from a container's counters what holds it up. These are pure functions."""

from runtimehook.advice.evidence import KILLED_ONCE, THRESHOLDS, Evidence, Symptom
from runtimehook.advice.throttling import seconds_throttled, slow_start, throttling
from runtimehook.model.advice import Problem, resource_of
from runtimehook.model.quantity import show_bytes
from runtimehook.model.settings import Setting

_LEAST_OF_A_JOB = 5  # seconds
_READ_PER_REFAULT = 4  # Under pressure the kernel forgets many evictions, and then counts no refault for them.
_AT_LIMIT = 0.9  # A peak below this share of the limit shows that the node ran out of memory, and not the container.


def judge(seen: Evidence) -> list[Symptom] | None:
    """Returns at most one symptom for each resource, or None if there is none and too little evidence so far."""
    least = THRESHOLDS.usual_start_seconds if seen.since_start else THRESHOLDS.least_seconds
    is_enough = seen.window.seconds >= least
    cpu, is_open = _cpu(seen, is_enough)
    memory = _memory(seen) if is_enough else None
    # Reading evicted pages again is a wait for the disk too, and must not be reported twice.
    disk = _disk(seen, seen.window.io_wait - (_memory_wait(seen) if memory else 0)) if is_enough else None
    return [one for one in (cpu, _oom_kill(seen) or memory, disk) if one] or (None if is_open else [])


def _cpu(seen: Evidence, is_enough: bool) -> tuple[Symptom | None, bool]:
    """Also returns whether it is too early to tell."""
    start = seen.start
    if seen.is_job:  # A Job may end at any moment, and its work is no start-up.
        is_enough = is_enough or (seen.has_ended and seen.window.seconds >= _LEAST_OF_A_JOB)
    elif start:
        is_stuck = start.unfinished or (start.goes_on and start.is_lasting and seen.is_ready is False and is_enough)
        if is_stuck and (stuck := slow_start(seen)):
            return stuck, False
        is_enough = is_enough and not (start.goes_on and start.counters.seconds <= THRESHOLDS.usual_start_seconds)
    if not is_enough:
        return None, True
    found = filter(None, (throttling(seen), _neighbours(seen)))
    lasting = max(found, key=lambda one: one.severity * (2 if one.cause in seen.standing else 1), default=None)
    return lasting or (slow_start(seen) if start and not start.goes_on else None) or _idle_grant(seen), False


def _stalls(seen: Evidence, seconds: float, cause: Problem, percent: int = THRESHOLDS.stall_percent) -> bool:
    stands = any(resource_of(one) == resource_of(cause) for one in seen.standing.intersection(Problem))
    is_eased = cause in seen.standing if cause is Problem.NEIGHBOURS else stands
    return seconds * 100 >= seen.window.seconds * percent * (0.5 if is_eased else 1)


def cpu_wait(seen: Evidence) -> float:
    """Returns the least time for which the container waited for a CPU without being throttled."""
    return max(seen.window.cpu_wait - seconds_throttled(seen), 0)


def _neighbours(seen: Evidence) -> Symptom | None:
    given, used = seen.given, seen.window.own.used / seen.window.seconds
    if not _stalls(seen, cpu_wait(seen), Problem.NEIGHBOURS):
        return None
    evidence = measured(seen, Problem.NEIGHBOURS)
    evidence += f", and used {used * 1000:.0f}m with a request of {given.request * 1000:.0f}m"
    otherwise, candidates = "raise the container's CPU request", []
    lean = 0.9 if Setting.CPUSET in seen.standing else 1.1 if Problem.NEIGHBOURS in seen.standing else 1
    if given.is_isolated:
        otherwise = "see what else runs on its isolated CPUs, with `runtimehook status` on the node"
    elif given.grant:
        otherwise, candidates = "keep the host's processes off its CPUs", [{Setting.CPU_ISOLATION: "host"}]
    elif given.takes_leftovers:
        otherwise = "if that matters, give it a CPU request, outside any elastic pool"
    # Exclusive CPUs are as many as the request, so they would take CPU time from a container that uses more.
    elif given.request >= used * lean:
        candidates = [{Setting.CPUSET: "exclusive"}]
    return Symptom(Problem.NEIGHBOURS, seen.share(cpu_wait(seen)), evidence, otherwise, candidates)


def _idle_grant(seen: Evidence) -> Symptom | None:
    cpus, used = seen.given.grant, seen.window.own.used / seen.window.seconds
    is_idle = seen.reaches(cpus * THRESHOLDS.idle_grant_percent, used * 100, Problem.IDLE_GRANT)
    is_long = seen.reaches(seen.quiet_for, THRESHOLDS.remembered_seconds, Problem.IDLE_GRANT, 0)
    if not (cpus and is_idle and is_long):
        return None
    evidence = (
        f"it has hardly used its {cpus} exclusive CPUs for an hour or more, which wastes {cpus - used:.1f} of them"
    )
    return Symptom(Problem.IDLE_GRANT, 0, evidence, "lower its CPU request, unless it needs those CPUs at its peak")


def _oom_kill(seen: Evidence) -> Symptom | None:
    kills, limit = seen.kills, seen.given.memory_limit
    if not kills.count:
        return None
    killed = KILLED_ONCE if kills.count == 1 else f"it was killed for memory {kills.count} times"
    evidence = f"{killed} {'since its start' if seen.since_start else 'within an hour'}, with "
    evidence += f"a peak of {show_bytes(kills.peak)} and " * bool(kills.peak)
    evidence += f"a limit of {show_bytes(limit)}" if limit else "no limit of its own"
    if limit and not 0 < kills.peak < limit * _AT_LIMIT:
        cure = "raise the container's memory limit; how much more it needs cannot be seen from below that limit"
    else:
        cure = "raise the container's memory request, or the pod's memory limit, since the node or the pod ran out"
    return Symptom(Problem.OOM_KILL, kills.down, evidence, cure)


def _memory_wait(seen: Evidence) -> float:
    """memory.pressure counts a refault only if the page had been in heavy use. Any other shows only in io.pressure."""
    window, reread = seen.window, seen.window.refaulted * _READ_PER_REFAULT
    return max(window.memory_wait, window.io_wait * reread / max(window.io_bytes, reread, 1))


def _memory(seen: Evidence) -> Symptom | None:
    window, stands = seen.window, bool(seen.standing & {Problem.RECLAIM, Problem.MEMORY_LIMIT})
    rereads = window.refaulted >= window.seconds * THRESHOLDS.refaulted_kib_per_second * 1024 * (0.5 if stands else 1)
    wait = _memory_wait(seen) if rereads else window.memory_wait
    percent = THRESHOLDS.memory_wait_percent if rereads else THRESHOLDS.stall_percent
    if not (_stalls(seen, wait, Problem.RECLAIM, percent) if seen.has_pressure else rereads):
        return None
    hits = window.max_hits + window.high_hits
    evidence = f"{measured(seen, Problem.RECLAIM)}, and reached a memory limit {hits} times"
    # One hit in a window is no reason to replace a verdict.
    if hits > (window.seconds / 60 if Problem.RECLAIM in seen.standing else 0):
        high = f"raise or remove its memoryHigh of {show_bytes(seen.bounds.memory_high)}"
        by_high = window.high_hits > window.max_hits and seen.bounds.memory_high
        return Symptom(Problem.MEMORY_LIMIT, seen.share(wait), evidence, high if by_high else "raise the memory limit")
    if not rereads:  # It waits while the kernel frees or compacts memory for it, which no protection prevents.
        return Symptom(Problem.RECLAIM, seen.share(wait), evidence, "free some memory on the node, or move the pod")
    # The kernel overrides memory.low in the shortages that hurt most, so it serves only where memory.min is refused.
    stronger = [] if seen.bounds.has_memory_min else [{Setting.MEMORY_MIN: "100%"}, {Setting.MEMORY_LOW: "100%"}]
    otherwise = "raise the container's memory request, and any protection with it"
    return Symptom(Problem.RECLAIM, seen.share(wait), evidence, otherwise, stronger)


def _disk(seen: Evidence, wait: float) -> Symptom | None:
    window = seen.window
    if not _stalls(seen, wait, Problem.DISK):
        return None
    share, evidence = seen.share(wait), measured(seen, Problem.DISK)
    # Each operation takes far less than this on any disk that works.
    if seen.reaches(window.io_operations * 10, window.io_wait, Problem.DISK):
        return Symptom(Problem.DISK, share, evidence, "give it a faster disk, or one that it does not share")
    cure = "look at its network volumes and at io_uring, whose idle waits count too; the kernel shows no more"
    return Symptom(Problem.UNEXPLAINED, share, f"{evidence}, which no local disk explains", cure)


def measured(seen: Evidence, cause: str) -> str:
    """Gives the figure by which a cause shows, however small. It is empty if there is none yet."""
    window = seen.window
    if cause == Problem.SLOW_START:
        if not seen.start or seen.start.goes_on:
            return ""
        start = seen.start.counters
        return f"it was throttled in {max(start.own.throttled, start.pod.throttled)} periods at its next start"
    if cause in (Problem.BURSTS, Problem.CPU_LIMIT):
        cpu = max(window.own, window.pod, key=lambda one: one.throttled)
        return f"it was throttled in {cpu.throttled} of {cpu.periods} periods {seen.when}"
    if cause == Problem.NEIGHBOURS:
        return f"it waited for a CPU {seen.share(cpu_wait(seen)):.0%} of the time {seen.when} without being throttled"
    if cause in (Problem.RECLAIM, Problem.MEMORY_LIMIT):
        waited = f"waited for memory {seen.share(_memory_wait(seen)):.0%} of the time"
        read = f"read {show_bytes(window.refaulted)} of evicted memory again"
        parts = [read] if not seen.has_pressure else [waited, read] if window.refaulted else [waited]
        return f"it {' and '.join(parts)} {seen.when}"
    if resource_of(cause) == "disk":
        waited = f"it waited for I/O {seen.share(window.io_wait):.0%} of the time {seen.when}"
        return f"{waited}, in {window.io_operations} operations"
    return f"it was not killed for memory {seen.when}" if cause == Problem.OOM_KILL else ""
