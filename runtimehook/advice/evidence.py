"""What a container is judged by, the thresholds, and what a judgement finds."""

from msgspec import Struct

from runtimehook.model.advice import Bounds, Counters, CpuCounters, Culprit, Problem
from runtimehook.model.settings import Setting


class Thresholds(Struct, frozen=True):
    """docs/dev/advice.md explains each one, and a test keeps its table equal to this."""

    least_seconds: int = 60
    least_throttled_periods: int = 20
    throttled_percent: int = 5
    lasting_throttled_percent: int = 50
    near_limit_percent: int = 70
    flat_out_percent: int = 90
    part_of_pod_percent: int = 10
    room_percent: int = 30
    start_throttled_periods: int = 40
    usual_start_seconds: int = 180
    longest_start_seconds: int = 600
    stall_percent: int = 10
    memory_wait_percent: int = 1
    refaulted_kib_per_second: int = 512
    idle_grant_percent: int = 10
    remembered_seconds: int = 3600


THRESHOLDS = Thresholds()
KILLED_ONCE = "it was killed for memory once"


class Start(Struct, frozen=True, omit_defaults=True):
    """A container's counters from the start of a run until it was first not throttled."""

    counters: Counters
    # How many runs in a row have ended before that, of which this was the last.
    unfinished: int = 0
    goes_on: bool = False

    @property
    def is_lasting(self) -> bool:
        """Whether it has been throttled most of the time, as in a boot and not in spikes."""
        levels = self.counters.own, self.counters.pod
        return any(is_throttled(cpu, 1, THRESHOLDS.lasting_throttled_percent) for cpu in levels)


class Kills(Struct, frozen=True, omit_defaults=True):
    count: int = 0  # in the last hour
    peak: int = 0  # bytes; 0 if the kernel does not say
    down: float = 0  # the share of the time since the first in which the container did not run


class Given(Struct, frozen=True, omit_defaults=True):
    """What a container has been given. When this changes, earlier samples no longer describe it. All CPU is in CPUs."""

    limit: float = 0  # its quota with no loan and no start-up quota; 0 for none
    ceiling: float = 0
    startup: int = 0  # the millicores that startupCpuQuota asks for
    request: float = 0
    memory_limit: int = 0
    grant: int = 0
    is_isolated: bool = False
    # A BestEffort pod and a member of an elastic pool are meant to get only what others leave.
    takes_leftovers: bool = False
    others: tuple[int | None, ...] = ()  # the rest of its settings, which are only compared

    @property
    def quotas(self) -> object:
        """Whatever decides how its next start would be throttled."""
        return self.limit, self.ceiling, self.startup


class Evidence(Struct, frozen=True, omit_defaults=True):
    window: Counters  # the recent past over all its runs, or with no daemon all the time since its start
    bounds: Bounds = Bounds()
    given: Given = Given()
    start: Start | None = None
    is_ready: bool | None = None  # None without the pod watch
    is_job: bool = False  # Its pod runs to completion.
    has_ended: bool = False
    since_start: bool = False
    kills: Kills = Kills()
    runnable: int = 0  # how many of its threads wanted a CPU at one moment; 0 if that was not looked at
    least_use: float = 0  # the CPUs that it used in the window's quietest minute
    quiet_for: float = 0  # seconds for which it has used little of its grant
    node_cpus: int = 1
    idle: float = 0  # the share of the shared CPUs that was idle
    has_pressure: bool = True
    # The causes and settings of the verdicts that stand. Each needs less than a new one, so that none flips.
    standing: frozenset[str] = frozenset()

    def reaches(self, amount: float, threshold: float, verdict: str, ease: float = 0.5) -> bool:
        """Whether an amount reaches a threshold, which is lower for a verdict that stands."""
        return amount >= threshold * (ease if verdict in self.standing else 1)

    def share(self, seconds: float) -> float:
        return round(min(seconds / max(self.window.seconds, 1), 1), 3)

    @property
    def when(self) -> str:
        """The words stay on the pod for as long as the verdict stands, so they do not call the window recent."""
        seconds = f"{self.window.seconds:.0f}s"
        return f"in the {seconds} since its start" if self.since_start else f"over {seconds}"


class Symptom(Struct, frozen=True):
    cause: Problem
    severity: float
    evidence: str
    # What to change in the manifest if none of the candidates can be given.
    otherwise: str
    # Settings that would help, the best cure first.
    candidates: list[dict[Setting, str]] = []
    note: str = ""  # goes with any cure
    culprits: tuple[Culprit, ...] = ()


def is_throttled(cpu: CpuCounters, least: float = 1, percent: float = THRESHOLDS.throttled_percent) -> bool:
    return cpu.throttled >= least and cpu.throttled * 100 >= cpu.periods * percent
