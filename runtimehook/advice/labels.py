"""Chooses the labels by which a rule matches a workload's next pod, and no other workload's. Pure functions.

A label's key and value are all that is known of an operator that we have never heard of. So a label is left out if
either looks like something that a controller makes up for one pod, revision, run, node or role.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import combinations

Label = tuple[str, str]
_IDENTITY = ("app.kubernetes.io/instance", "app.kubernetes.io/name", "app", "k8s-app", "app.kubernetes.io/component")
_OF_KUBERNETES = re.compile(r"job-name|io\.kubernetes\..*|(batch|statefulset|apps|topology)\.kubernetes\.io/.*")
_PASSING_WORDS = re.compile(
    "active|attempt|build|chart|checksum|commit|epoch|generation|hash|host|hostname|index|leader|master|node|ordinal"
    "|phase|primary|ready|region|revision|role|run|sha|standby|state|status|timestamp|uid|uuid|version|zone"
)
_ROLES = re.compile("active|follower|leader|master|passive|primary|replica|secondary|slave|standby|true|false")
# A counter with leading zeros or four digits, a hexadecimal hash, or Kubernetes' random suffix, which has no vowel.
_MADE_UP = re.compile(r"0\d+|\d{4,}|(?=.*\d)(?=.*[a-f])[\da-f]{7,}|(?=.*\d)(?=.*[a-z])[bcdfghj-np-tv-z2-9]{5,10}")
# A fifth of those suffixes have no digit, and then look like "pgsql". Only a batch pod's owner is taken to have one.
_SUFFIX = re.compile("-[bcdfghj-np-tvwxz]{5}$")
_NAMED_BY_PEOPLE = ("Deployment", "StatefulSet", "DaemonSet", "CronJob")
_VERSION = re.compile(r"v?\d+|(.*-)?v?\d+(\.\d+)+.*")
_MOST_TRIED, _MOST_COMBINED = 8, 3


def _words(text: str) -> list[str]:
    return re.findall("[a-z0-9]+", re.sub("(?<=[a-z])(?=[A-Z])", "-", text).lower())


@lru_cache(maxsize=1024)
def may_last(key: str) -> bool:
    """`run` is also the one label that `kubectl run` gives a pod."""
    is_passing = any(map(_PASSING_WORDS.fullmatch, _words(key.rpartition("/")[2])))
    return key == "run" or not (is_passing or _OF_KUBERNETES.fullmatch(key))


def family(workload: str, labels: Mapping[str, str], is_batch: bool) -> str:
    """Returns a workload's KIND/NAME without what its controller has made up for one revision or run."""
    kind, _, name = workload.partition("/")
    for revision in _revisions(labels):
        if f"-{revision}-" in f"-{name}-":
            return f"{kind}/{name.replace(revision, '')}"
    if kind in _NAMED_BY_PEOPLE:
        return workload
    stem = _SUFFIX.sub("", name) if is_batch else name
    return f"{kind}/{'-'.join(word for word in stem.split('-') if not _MADE_UP.fullmatch(word)) or name}"


def _revisions(labels: Mapping[str, str]) -> list[str]:
    """A short value, such as 1 or v2, could be part of any name."""
    return [value for key, value in labels.items() if key.lower().endswith(("revision", "hash")) and len(value) >= 5]


def lasting(labels: Mapping[str, str], name: str | None, own: Collection[str]) -> Iterator[Label]:
    """`name` is the workload's, if that lasts. `own` has what belongs to this pod alone, such as its name and node."""
    passing = {*own, *_revisions(labels)}
    for key, value in labels.items():
        is_made_up = _VERSION.fullmatch(value) or any(map(_MADE_UP.fullmatch, re.split("[-_.]", value)))
        if may_last(key) and (value == name or not (value in passing or _ROLES.fullmatch(value.lower()) or is_made_up)):
            yield key, value


def fewest(labels: Sequence[Label], workload: str, is_enough: Callable[[Sequence[Label]], bool]) -> Sequence[Label]:
    """Returns the fewest labels that are enough, or none. Those that name the workload are tried first."""
    name = workload.partition("/")[2]

    def doubt(label: Label) -> tuple[bool, bool, int, str]:
        key, value = label
        is_related = bool(value) and (value in name or name in value)
        place = _IDENTITY.index(key) if key in _IDENTITY else len(_IDENTITY)
        return not (is_related or key in _IDENTITY), value != name, place, key

    if not (labels and is_enough(labels)):
        return ()
    ranked = sorted(labels, key=doubt)
    for some in ([one for one in ranked if not doubt(one)[0]], ranked):
        for size in range(1, _MOST_COMBINED + 1):
            if found := next(filter(is_enough, combinations(some[:_MOST_TRIED], size)), None):
                return found
    return ranked
