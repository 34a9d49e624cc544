"""The settings: their names, what can be asked of them, and their values in the kernel's units."""

import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import astuple

from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.quantity import UNLIMITED, Amount, Percent, show_bytes


class Setting(StrEnum):
    """One setting for one kernel value. The enum's value is its key in rules and in JSON."""

    CPUSET = "cpuset"
    CPUSET_MEMS = "cpusetMems"
    CPU_QUOTA = "cpuQuota"
    CPU_PERIOD = "cpuPeriod"
    CPU_BURST = "cpuBurst"
    MEMORY_MIN = "memoryMin"
    MEMORY_LOW = "memoryLow"
    MEMORY_HIGH = "memoryHigh"
    # Only Koordinator's batch resources ask for these two.
    CPU_SHARES = "cpuShares"
    MEMORY_LIMIT = "memoryLimit"

    @cached_property
    def controller(self) -> str:
        return self.name.partition("_")[0].lower()


SETTINGS = tuple(Setting)
PROTECTIONS = (Setting.MEMORY_MIN, Setting.MEMORY_LOW)
_FIELDS = {setting: setting.name.lower() for setting in Setting}


def annotation_name(key: str) -> str:
    """The annotation that goes with a rule key: cpuQuota is cpu-quota."""
    return re.sub("[A-Z]", lambda capital: "-" + capital[0].lower(), key)


Value = int | CpuSet


class Values(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """Kernel values in microseconds and bytes, one field for each Setting and in its order. None says nothing."""

    cpuset: CpuSet | None = None
    cpuset_mems: CpuSet | None = None
    cpu_quota: int | None = None
    cpu_period: int | None = None
    cpu_burst: int | None = None
    memory_min: int | None = None
    memory_low: int | None = None
    memory_high: int | None = None
    cpu_shares: int | None = None
    memory_limit: int | None = None

    @classmethod
    def of(cls, values: Mapping[Setting, Value | None]) -> "Values":
        fields: Iterator[Any] = map(values.get, SETTINGS)
        return cls(*fields)

    def get(self, setting: Setting) -> Value | None:
        value: Value | None = getattr(self, _FIELDS[setting])
        return value

    def amount(self, setting: Setting) -> int:
        """A numeric setting's value, or 0."""
        value = self.get(setting)
        return value if isinstance(value, int) else 0

    def items(self) -> list[tuple[Setting, Value]]:
        return [pair for pair in zip(SETTINGS, astuple(self), strict=True) if pair[1] is not None]

    def settings(self) -> frozenset[Setting]:
        return frozenset([key for key, value in zip(SETTINGS, astuple(self), strict=True) if value is not None])

    def only(self, settings: Container[Setting]) -> "Values":
        return Values(*[value if key in settings else None for key, value in zip(SETTINGS, astuple(self), strict=True)])

    def __or__(self, other: "Values") -> "Values":
        return Values(*[old if new is None else new for old, new in zip(astuple(self), astuple(other), strict=True)])

    def __bool__(self) -> bool:
        return self != NOTHING


NOTHING = Values()


def kernel_text(value: Value) -> str:
    """A value as a cgroup v2 file spells it."""
    return "max" if value == UNLIMITED else str(value)


def show(setting: Setting, value: Value | None) -> str:
    """A value as people read it."""
    if value is None:
        return "-"
    if isinstance(value, CpuSet) or value == UNLIMITED or setting is Setting.CPU_SHARES:
        return kernel_text(value)
    return show_bytes(value) if setting.controller == "memory" else f"{value}us"


def show_all(values: Values) -> dict[str, str]:
    return {setting: show(setting, value) for setting, value in values.items()}


class Keyword(StrEnum):
    SHARED = "shared"
    EXCLUSIVE = "exclusive"
    LOCAL = "local"


@dataclass(frozen=True, slots=True)
class Pool:
    name: str


@dataclass(frozen=True, slots=True)
class Bound:
    """The CPUs that a scheduler has chosen for a whole pod."""

    cpus: CpuSet
    exclusive: bool


@dataclass(frozen=True, slots=True)
class Throttle:
    """A memory.high this far along the way from the request to the limit."""

    share: Percent


# A number is millicores for the quota, microseconds for the period and bytes for memory.
Wish = CpuSet | Keyword | Pool | Bound | Throttle | Percent | int


class Cause(StrEnum):
    """The kinds of refusal, few enough to be a metric's label."""

    INVALID = "invalid"
    NOT_ALLOWED = "not_allowed"
    REQUEST_UNKNOWN = "request_unknown"
    UNSUPPORTED = "unsupported"
    OTHER_OWNER = "other_owner"
    DOES_NOT_FIT = "does_not_fit"
    SHORTAGE = "shortage"
    BUDGET = "budget"
    INTERNAL = "internal"


@dataclass(frozen=True, slots=True)
class Ask:
    """What the strongest source said of one setting. With no wish, it was refused or does not apply."""

    text: str
    source: str
    wish: Wish | None
    by_rule: bool = False
    refusal: str = ""
    note: str = ""
    cause: Cause = Cause.NOT_ALLOWED  # of the refusal
    # To the lifted quota that CPUs of the pod's own imply.
    gives_way: bool = False


@dataclass(frozen=True, slots=True)
class Settings:
    """All that is asked for one container."""

    asks: Mapping[Setting, Ask] = field(default_factory=dict)
    require: frozenset[Setting] = frozenset()
    ignored_by: str = ""
    warnings: tuple[str, ...] = ()
    priority: int = 0
    memory_request: int | None = None  # where it is not the one in the pod's spec
    # Each rule's first failing key; empty for a rule that matches.
    rules: Mapping[str, str] = field(default_factory=dict)


class Outcome(Struct, frozen=True, omit_defaults=True):
    """What became of an Ask. Only `refused` counts against `require`."""

    state: Literal["given", "skipped", "refused"]
    source: str
    asked: str = ""
    reason: str = ""
    cause: str = ""


@dataclass(frozen=True, slots=True)
class Limits:
    """The node-wide part of the config."""

    enforce: bool = True
    reserved_cpus: CpuSet | None = None
    min_shared_cpus: int = 1
    memory_min_budget: Amount = UNLIMITED
    listed_cpus: CpuSet = EMPTY
    pools: Mapping[str, Amount] = field(default_factory=dict)
    repair_cgroup_parent: bool = False
