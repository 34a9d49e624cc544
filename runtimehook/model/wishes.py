"""What a rule or an annotation can ask of a setting, and how each kind of value is written."""

import re
from collections.abc import Callable, Mapping
from enum import IntEnum, StrEnum
from typing import TypeVar

from msgspec import Struct

from runtimehook.model.cpuset import CpuSet
from runtimehook.model.errors import InvalidValue, quote, suggest
from runtimehook.model.quantity import (
    UNLIMITED,
    Percent,
    parse_memory,
    parse_microseconds,
    parse_millicores,
    parse_percent,
)

T = TypeVar("T")
DEFAULT_STARTUP_SECONDS = 60


class Keyword(StrEnum):
    SHARED = "shared"
    EXCLUSIVE = "exclusive"
    LOCAL = "local"
    HOST = "host"
    UNBALANCED = "unbalanced"


class Isolation(IntEnum):
    """The values of cpuIsolation. Only the kernel reports the last: a partition that it has made invalid."""

    PODS = 0
    HOST = 1
    UNBALANCED = 2
    BROKEN = 3


class Pool(Struct, frozen=True):
    name: str


class Bound(Struct, frozen=True):
    """The CPUs that a scheduler has chosen for a whole pod."""

    cpus: CpuSet
    exclusive: bool


class PodCpus(Struct, frozen=True):
    """What `exclusive` becomes in a pod with pod-level resources: one grant that its containers share."""

    count: int
    required: bool
    priority: int


class Throttle(Struct, frozen=True):
    """A memory.high this far along the way from the request to the limit."""

    share: Percent


# A number is millicores for a quota, microseconds for the period, seconds for a duration, bytes for memory, and 0 or 1
# for a switch.
Wish = CpuSet | Keyword | Pool | Bound | PodCpus | Throttle | Percent | int


def one_of(choices: Mapping[str, T]) -> Callable[[str], T]:
    def parse_choice(text: str) -> T:
        for name, value in choices.items():
            if name.lower() == text.strip().lower():
                return value
        raise InvalidValue(f"{quote(text)} is not allowed here; {suggest(text, choices)}")

    return parse_choice


FLAGS = {"true": True, "false": False, "yes": True, "no": False, "on": True, "off": False}
flag = one_of(FLAGS)


def switch(text: str) -> Wish:
    return int(flag(text))


isolation: Callable[[str], Wish] = one_of(
    {"pods": Isolation.PODS, "host": Keyword.HOST, "unbalanced": Keyword.UNBALANCED}
)


def _list_or(text: str, *keywords: Keyword, others: tuple[str, ...] = ()) -> Wish:
    if not text[:1].isalpha():
        if listed := CpuSet.parse(text):
            return listed
        raise InvalidValue("the list is empty; write one such as 2-5,8")
    if text.lower() in keywords:
        return Keyword(text.lower())
    hint = suggest(text, [*map(str, keywords), *others])
    raise InvalidValue(f"{quote(text)} is neither a list such as 2-5,8 nor a keyword; {hint}")


def cpus(text: str) -> Wish:
    word, colon, name = text.partition(":")
    if word.lower() != "pool":
        return _list_or(text, Keyword.SHARED, Keyword.EXCLUSIVE, others=("pool:NAME",))
    if colon and name.strip():
        return Pool(name.strip())
    raise InvalidValue("name the pool, as in pool:batch")


def numa_nodes(text: str) -> Wish:
    return _list_or(text, Keyword.LOCAL)


def quota(text: str) -> Wish:
    if text.lower() == "none":
        return UNLIMITED
    if millicores := parse_millicores(text):
        return millicores
    raise InvalidValue("a quota of 0 would never run; write none to lift the quota")


def ceiling(text: str) -> Wish:
    if "%" in text:
        return parse_percent(text, 100, 10_000)
    if text.lower() == "none":
        raise InvalidValue("a loan needs a ceiling, such as 300%; cpuQuota: none lifts the quota for good")
    if millicores := parse_millicores(text):
        return millicores
    raise InvalidValue("a ceiling of 0 would lend nothing; write 100% for that")


def period(text: str) -> Wish:
    if 1000 <= (microseconds := parse_microseconds(text)) <= 1_000_000:
        return microseconds
    raise InvalidValue(f"{quote(text)} is outside 1ms to 1s")


def duration(text: str) -> Wish:
    match = re.fullmatch(r"(?:([0-9]{1,4}(?:\.[0-9]{1,3})?) ?m)? ?(?:([0-9]{1,6}(?:\.[0-9]{1,3})?) ?s)?", text)
    if not text or not match:
        raise InvalidValue(f"{quote(text)} is not a duration from 1s to 30m, such as 90s or 1m30s")
    if 1 <= (seconds := round(float(match[1] or 0) * 60 + float(match[2] or 0))) <= 1800:
        return seconds
    raise InvalidValue(f"{quote(text)} is outside 1s to 30m")


def memory(text: str, least: int = 4096) -> Wish:
    size = parse_memory(text)
    if isinstance(size, int) and 0 < size < least:
        raise InvalidValue(f"{quote(text)} is only {size} bytes; write a unit, as in 512Mi")
    return size


def memory_high(text: str) -> Wish:
    high = memory(text, least=2**20)
    if (high.value if isinstance(high, Percent) else high) == 0:
        raise InvalidValue("a memory.high of 0 would stall the container; leave the setting out for no limit")
    return high
