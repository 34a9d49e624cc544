"""Decides when a container's verdict has changed enough to be written to its pod. These are pure functions."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from runtimehook.advice.evidence import KILLED_ONCE, Given
from runtimehook.model.advice import Finding, Problem

MOST_WRITES_AN_HOUR = 6  # to one pod
# How long another cause, cure or severity must last before it replaces the one that the pod shows.
LASTING_SECONDS = 600
_AT_ONCE = {Problem.SLOW_START, Problem.OOM_KILL, Problem.IDLE_GRANT}


class Verdict(Struct, frozen=True):
    """What is known of one container's suffering for one resource."""

    shown: Finding
    worst: Finding  # the worst evidence for the shown cause so far, which the pod shows once it is over
    given: Given | None = None  # the settings under which it was last judged; None if an earlier daemon did that
    differs_since: float | None = None  # since when the evidence has said something else, or has been missing


def confirmed(old: Verdict | None, found: Finding, given: Given, now: float) -> Verdict:
    """Takes a judgement that has found a symptom."""
    if old is None or old.shown.until:
        if old and old.shown.settings_changed and not old.shown.after:
            found = replace(found, before=old.shown.evidence)
        return Verdict(found, found, given)
    worst = old.worst
    if found.cause == old.shown.cause:
        found = replace(found, since=old.shown.since, before=old.shown.before)
        worst = max(worst, found, key=lambda one: one.severity)
    if _says_the_same(old.shown, found):
        return Verdict(old.shown, worst, given)
    # These are events, and not figures that hover near a threshold.
    is_news = old.shown.cause != found.cause or found.severity >= old.shown.severity
    superseded = is_news and bool({old.shown.cause, found.cause} & _AT_ONCE)
    doubted = in_doubt(replace(old, worst=worst, given=given), now)
    if superseded or has_lasted(doubted, now):
        return Verdict(found, worst if worst.cause == found.cause else found, given)
    return doubted


def in_doubt(verdict: Verdict, now: float) -> Verdict:
    return verdict if verdict.differs_since is not None else replace(verdict, differs_since=now)


def has_lasted(verdict: Verdict, now: float) -> bool:
    return verdict.differs_since is not None and now - verdict.differs_since >= LASTING_SECONDS


def ended(verdict: Verdict, until: str, settings_changed: bool = False) -> Verdict:
    last = replace(verdict.worst, until=until, settings_changed=settings_changed)
    return Verdict(last, last)


def is_outdated(verdict: Verdict, given: Given) -> bool:
    """Whether the container's settings have changed, so that the evidence no longer describes it."""
    if verdict.given is None:
        return False
    if verdict.shown.cause == Problem.OOM_KILL:
        return verdict.given.memory_limit != given.memory_limit
    return verdict.given.quotas != given.quotas if verdict.shown.cause == Problem.SLOW_START else verdict.given != given


def may_write(earlier: Sequence[float], now: float, begins: bool) -> bool:
    """Saves a pod's last write of the hour for turning its condition true, which therefore never has to wait."""
    return sum(now - time <= 3600 for time in earlier) < MOST_WRITES_AN_HOUR - (not begins)


def _says_the_same(shown: Finding, found: Finding) -> bool:
    """Figures drift, also in a cure. Only a severity of another order, another culprit or a second kill is news."""

    def words(one: Finding) -> object:
        return one.cause, list(one.settings), bool(one.annotations), one.evidence.startswith(KILLED_ONCE)

    low, high = sorted((shown.severity, found.severity))
    # The pod shows the name of a pod in its own namespace, and the UID of any other.
    named, now = ({part for one in some.culprits for part in (one.name, one.uid)} - {""} for some in (shown, found))
    has_new_culprit = bool(now) and not named & now
    return words(shown) == words(found) and (high < 3 * low or high - low < 0.2) and not has_new_culprit
