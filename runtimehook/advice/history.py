"""The few samples that the daemon keeps of each container, and the thresholds by which they are judged."""

from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from runtimehook.model.advice import Counters, CpuCounters
from runtimehook.model.settings import NOTHING, Setting
from runtimehook.plan.entries import Slot
from runtimehook.plan.ledger.ledger import Ledger


class Thresholds(Struct, frozen=True):
    """docs/tasks/find-workloads.md explains each one, and a test keeps its table equal to this."""

    least_seconds: int = 60
    least_throttled_periods: int = 20
    throttled_percent: int = 5
    lasting_throttled_percent: int = 50
    near_limit_percent: int = 70
    part_of_pod_percent: int = 10
    start_throttled_periods: int = 50
    longest_start_seconds: int = 180
    cpu_wait_percent: int = 10
    memory_wait_percent: int = 1
    refaulted_kib_per_second: int = 512


THRESHOLDS = Thresholds()
# A container is sampled often only until its start-up is over.
START_INTERVAL, _STEADY_INTERVAL = 30, 60
_KEPT = 5
# A shorter window can miss a rare symptom, so it does not show that one is over.
FULL_WINDOW = (_KEPT - 1) * _STEADY_INTERVAL
# By this age a container has been judged, even if it has been throttled since its start.
JUDGED_BY = THRESHOLDS.longest_start_seconds + 3 * START_INTERVAL


class Given(NamedTuple):
    """When this changes, earlier samples no longer describe the container. The shared pool's size is no part of it."""

    quota: object  # whatever decides how its next start would be throttled
    rest: object
    has_startup_quota: bool


class History(Struct, frozen=True):
    given: Given  # when `recent` began
    recent: tuple[Counters, ...]  # oldest first
    # The counters at the container's start. Its own were 0, but its pod's cgroup had already counted the sandbox's
    # start, the init containers and any earlier run.
    origin: Counters
    # Whether the daemon saw the container start, and has not yet seen an interval without throttling.
    starting: bool = False
    # The counters from the container's start to the end of its start-up, if the daemon saw both.
    start: Counters | None = None

    def due(self, now: float) -> bool:
        return now - self.recent[-1].seconds >= (START_INTERVAL if self.starting else _STEADY_INTERVAL)


def given_to(ledger: Ledger, slot: Slot) -> Given:
    enforce = ledger.limits.enforce
    wanted, ceiling = (ledger.plan(slot).values, ledger.plan(slot).ceiling) if enforce else (NOTHING, 0)
    # kubelet's static CPU policy sends a new cpuset whenever the shared pool changes.
    resources = replace(slot.run.container.resources, cpuset_cpus="")
    startup = slot.settings.asks.get(Setting.STARTUP_CPU_QUOTA) if enforce else None
    memory = wanted.memory_low, wanted.memory_min, wanted.memory_high, wanted.memory_limit
    return Given(
        (resources.cpu_quota, wanted.cpu_quota, wanted.cpu_period, startup and startup.wish, ceiling),
        (resources, wanted.cpu_burst, enforce and bool(ledger.grant(slot)), *memory),
        bool(startup) and slot.run.starting_up,
    )


def is_throttled(cpu: CpuCounters, least: int, bar: float = 1) -> bool:
    return cpu.throttled >= least * bar and cpu.throttled * 100 >= cpu.periods * THRESHOLDS.throttled_percent * bar


def sampled(history: History | None, sample: Counters, given: Given, origin: Counters) -> History:
    """Returns the history with one more sample. Only a new history takes its `origin` from the argument."""
    if history is None:
        return History(given, (sample,), origin, starting=sample.seconds - origin.seconds <= 2 * START_INTERVAL)
    origin, last = history.origin, history.recent[-1]
    if given != history.given:
        # Throttling that ends now has been cured, and was no slow start. But a start-up quota can end too soon.
        starting = history.starting and history.given.has_startup_quota
        start = history.start if given.quota == history.given.quota else None
        return History(given, (sample,), origin, starting, start)
    if history.starting:
        interval = sample - last
        if not (is_throttled(interval.own, 1) or is_throttled(interval.pod, 1)):
            return History(given, (last, sample), origin, start=last - origin)
        # The start-up may have ended at any time since the last sample.
        history = replace(history, starting=last.seconds - origin.seconds < THRESHOLDS.longest_start_seconds)
    return replace(history, recent=(*history.recent, sample)[-_KEPT:])
