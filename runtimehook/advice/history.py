"""What the daemon remembers of a pod's container over all its runs. These are pure functions."""

from msgspec import Struct
from msgspec.structs import replace

from runtimehook.advice.evidence import THRESHOLDS, Evidence, Given, Kills, Start, is_throttled
from runtimehook.model.advice import Bounds, Counters

# A container is sampled often only until its start-up is over.
START_INTERVAL, STEADY_INTERVAL = 30, 60
# A shorter window can miss a rare symptom, so it does not show that one is over.
FULL_WINDOW = 4 * STEADY_INTERVAL
# By this age a container has been judged, even if it has been throttled since its start.
JUDGED_BY = THRESHOLDS.usual_start_seconds + 3 * START_INTERVAL
_NONE, _MOST_KILLS = Counters(0), 100


class History(Struct, frozen=True):
    given: Given
    run_id: str  # empty once that run has ended
    last: Counters  # as the kernel showed them for that run
    closed: tuple[Counters, ...] = ()  # what they gained in each of the latest intervals, oldest first
    open: Counters = _NONE  # what they have gained since
    bounds: Bounds = Bounds()  # from the latest sample that had something to explain
    start: Start | None = None  # of the latest run whose start the daemon has seen
    earlier_start: Start | None = None  # of the run before, while `start` goes on
    ran: float = 0  # seconds, in all
    kills: tuple[tuple[float, float], ...] = ()  # for each OOM kill, the time and `ran`
    peak: int = 0  # bytes, at the latest kill
    quiet_for: float = 0

    @property
    def is_starting(self) -> bool:
        return bool(self.start and self.start.goes_on)

    @property
    def window(self) -> Counters:
        return sum(self.closed, self.open)

    @property
    def interval(self) -> int:
        return START_INTERVAL if self.is_starting else STEADY_INTERVAL

    def is_due(self, now: float) -> bool:
        return self.open.seconds + now - self.last.seconds >= self.interval


def began(history: History | None, given: Given, run_id: str, origin: Counters, age: float | None) -> History:
    """Takes a run's first sample. `age` is None if the run is too old for its start to be judged.

    The window leaves out what came before, since that includes the runtime's own work in the container's cgroup.
    """
    history = replace(history or History(given, run_id, origin), run_id=run_id, last=origin)
    if age is None or history.is_starting:
        return history
    # The pod's cgroup has also counted the sandbox's start, the init containers and any earlier run.
    return replace(history, start=Start(Counters(age, origin.own), goes_on=True), earlier_start=history.start)


def with_given(history: History, given: Given) -> History:
    """Forgets what no longer describes the container."""
    if given == history.given:
        return history
    new, was = History(given, history.run_id, history.last, ran=history.ran), history.given
    if given.quotas == was.quotas:
        new = replace(new, bounds=history.bounds, start=history.start, earlier_start=history.earlier_start)
    return replace(new, kills=history.kills, peak=history.peak) if given.memory_limit == was.memory_limit else new


def sampled(history: History, sample: Counters, has_startup_quota: bool = False) -> History:
    gained = sample - history.last
    history = replace(history, last=sample, open=history.open + gained, ran=history.ran + gained.seconds)
    if history.start and history.is_starting:
        history = replace(history, start=replace(history.start, counters=history.start.counters + gained))
    if history.open.seconds < history.interval:
        return history
    # A start-up quota can end too soon, so a calm interval under it does not end the start.
    return _closed(history if has_startup_quota else _with_start_reviewed(history))


def _with_start_reviewed(history: History) -> History:
    start, interval = history.start, history.open
    if not (start and start.goes_on):
        return history
    before = start.counters - interval if start.counters.seconds > interval.seconds else _NONE
    if not (is_throttled(interval.own) or is_throttled(interval.pod)):
        # The start is over, and its throttling must not pass for bursts.
        return replace(history, start=Start(before), earlier_start=None, closed=())
    # Only a container that has been throttled most of the time can still be booting after the usual time.
    longest = THRESHOLDS.longest_start_seconds if start.is_lasting else THRESHOLDS.usual_start_seconds
    return history if before.seconds < longest else replace(history, start=None, earlier_start=None)


def _closed(history: History) -> History:
    closed, last = (*history.closed, history.open), history.open
    while sum(one.seconds for one in closed[1:]) >= FULL_WINDOW:
        closed = closed[1:]
    is_quiet = last.own.used * 100 < last.seconds * history.given.grant * 2 * THRESHOLDS.idle_grant_percent
    return replace(history, closed=closed, open=_NONE, quiet_for=history.quiet_for + last.seconds if is_quiet else 0)


def killed(history: History, now: float, peak: int) -> History:
    """Takes an OOM kill. The kernel counts each process that it kills, so one kill can count as many."""
    return replace(history, kills=(*history.kills, (now, history.ran))[-_MOST_KILLS:], peak=peak)


def ended(history: History, now: float, was_working: bool) -> History:
    """Takes the end of the run. What it did after its last sample is not known, because its cgroup has gone.

    A Job's work is no start-up, and nor is that of a container which has been ready. Their runs add up.
    """
    start, earlier = history.start, history.earlier_start
    if start and start.goes_on and not was_working:
        history = replace(history, start=Start(start.counters, 1 + (earlier.unfinished if earlier else 0)))
    return replace(history, run_id="", ran=history.ran + now - history.last.seconds)


def evidence(history: History, now: float, node: Evidence) -> Evidence:
    """`node` has all that the history does not know."""
    start, earlier, kills = history.start, history.earlier_start, Kills()
    if earlier and earlier.unfinished and history.is_starting:
        start = earlier  # The present run has yet to get further.
    if recent := [one for one in history.kills if now - one[0] < THRESHOLDS.remembered_seconds]:
        elapsed, ran = now - recent[0][0], recent[0][1]
        down = max(elapsed - (history.ran - ran), 0) / max(elapsed, FULL_WINDOW)
        kills = Kills(len(recent), history.peak, round(down, 3))
    return replace(
        node,
        window=history.window,
        bounds=history.bounds,
        given=history.given,
        start=start,
        has_ended=not history.run_id,
        kills=kills,
        least_use=min((one.own.used / one.seconds for one in history.closed), default=0),
        quiet_for=history.quiet_for,
    )
