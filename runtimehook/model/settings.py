"""The table of settings, their values in the kernel's units, and what is asked of them for one container."""

import re
from collections.abc import Callable, Container, Iterator, Mapping
from enum import Enum, StrEnum, auto
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

from msgspec import Struct, defstruct
from msgspec.structs import astuple

from runtimehook.model import wishes
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.quantity import UNLIMITED, Amount, Percent, parse_percent, show_bytes
from runtimehook.model.wishes import Keyword, Pool, Wish


class Ceiling(Enum):
    """What a pod pays for, and so the most that its own annotation may ask."""

    CPU_REQUEST = auto()
    CPU_LIMIT = auto()
    MEMORY_REQUEST = auto()


class Row(Struct, frozen=True):
    """All that the daemon needs to parse, send, read back, give back and show one setting."""

    file: str  # on cgroup v2; empty for a setting that only shapes another
    # What the kernel shows when nobody sets it. None marks a list of CPUs or NUMA nodes, which defaults to all.
    unset: int | None = None
    show: Callable[[int], str] = str
    # Reads a rule's or an annotation's text. Without it, only Koordinator's annotations can ask for the setting.
    parse: Callable[[str], Wish] | None = None
    # The kinds of wish that an annotation may state only with beyondRequest, and the ceiling on any other.
    beyond: tuple[type, ...] = ()
    ceiling: Ceiling | None = None
    v1_file: str = ""  # empty: unsupported on cgroup v1
    # CRI has a field for it. Any other setting travels in the `unified` map, under its file's name.
    cri_field: bool = False
    # For a file that holds a word: the words for the values 0, 1 and so on.
    words: tuple[str, ...] = ()
    values: str = ""  # what the setting means and takes, for the config's reference and its JSON Schema
    controller: str = ""  # where the file does not name it


def _microseconds(value: int) -> str:
    return f"{value}us"


def _switch(value: int) -> str:
    return "true" if value else "false"


def _isolation(value: int) -> str:
    return wishes.Isolation(value).name.lower()


class Setting(StrEnum):
    """The table of settings. A member's value is its key in rules and in JSON."""

    row: Row

    def __new__(cls, key: str, row: Row | None = None) -> Self:
        assert row
        member = str.__new__(cls, key)
        member._value_, member.row = key, row
        return member

    # fmt: off
    CPUSET = "cpuset", Row(
        "cpuset.cpus", parse=wishes.cpus, beyond=(CpuSet, Pool), ceiling=Ceiling.CPU_REQUEST,
        v1_file="cpuset.cpus", cri_field=True,
        values="The CPUs that the container runs on: `exclusive` for as many of its own as it requests, `shared` for "
        "the shared pool, `pool:NAME`, or a list such as `2-5,8`.",
    )
    CPUSET_MEMS = "cpusetMems", Row(
        "cpuset.mems", parse=wishes.numa_nodes, beyond=(CpuSet,), v1_file="cpuset.mems", cri_field=True,
        values="The NUMA nodes that the container takes memory from: `local` for those of its CPUs, or a list.",
    )
    CPU_QUOTA = "cpuQuota", Row(
        "cpu.max", UNLIMITED, _microseconds, wishes.quota, ceiling=Ceiling.CPU_LIMIT,
        v1_file="cpu.cfs_quota_us", cri_field=True,
        values="The container's CFS quota, in place of its CPU limit: CPUs such as `1500m`, or `none` for no "
        "throttling.",
    )
    CPU_PERIOD = "cpuPeriod", Row(
        "cpu.max", 100_000, _microseconds, wishes.period, beyond=(int,), v1_file="cpu.cfs_period_us", cri_field=True,
        values="The CFS period over which the container's quota is counted, from `1ms` to `1s`. A shorter one makes "
        "each throttling pause shorter. The quota is scaled to match, and must stay at least 1 ms.",
    )
    CPU_BURST = "cpuBurst", Row(
        "cpu.max.burst", 0, _microseconds, parse_percent, v1_file="cpu.cfs_burst_us",
        values="How much unused quota the container may save for later periods, from `0%` to `100%` of the quota. "
        "Needs Linux 5.14.",
    )
    MEMORY_MIN = "memoryMin", Row(
        "memory.min", 0, show_bytes, wishes.memory, ceiling=Ceiling.MEMORY_REQUEST,
        values="Memory that the kernel never reclaims from the container: a quantity such as `512Mi`, or a percentage "
        "of its request.",
    )
    MEMORY_LOW = "memoryLow", Row(
        "memory.low", 0, show_bytes, wishes.memory, ceiling=Ceiling.MEMORY_REQUEST,
        values="Memory that the kernel reclaims from the container only as a last resort: a quantity, or a percentage "
        "of its request.",
    )
    MEMORY_HIGH = "memoryHigh", Row(
        "memory.high", UNLIMITED, show_bytes, wishes.memory_high, beyond=(int, Percent),
        values="The memory use above which the kernel slows the container down: a quantity, or a percentage of its "
        "limit.",
    )
    CPU_SHARES = "cpuShares", Row("cpu.weight", 1024, v1_file="cpu.shares", cri_field=True)
    MEMORY_LIMIT = "memoryLimit", Row(
        "memory.max", UNLIMITED, show_bytes, v1_file="memory.limit_in_bytes", cri_field=True,
    )
    MEMORY_OOM_GROUP = "memoryOomGroup", Row(
        "memory.oom.group", 0, _switch, wishes.switch,
        values="Whether an OOM kill ends all the container's processes (`true`, kubelet's choice from 1.28) or only "
        "one (`false`).",
    )
    CPU_ISOLATION = "cpuIsolation", Row(
        "cpuset.cpus.partition", 0, _isolation, wishes.isolation, beyond=(Keyword,),
        words=("member", "root", "isolated", "invalid"),
        values="What is kept off the container's exclusive CPUs: other containers (`pods`, the default), or host "
        "processes and interrupts too (`host`). `unbalanced` is `host` with no load balancing.",
    )
    WHOLE_CORES = "wholeCores", Row(
        "", 0, _switch, wishes.switch,
        values="`true` rounds the container's exclusive CPUs up to whole cores, so that it shares no core with "
        "another.",
    )
    STARTUP_CPU_QUOTA = "startupCpuQuota", Row(
        "", 0, str, wishes.quota, ceiling=Ceiling.CPU_LIMIT, controller="cpu",
        values="The container's CFS quota from each start until `startupDuration` has passed: CPUs, or `none`.",
    )
    STARTUP_DURATION = "startupDuration", Row(
        "", 0, str, wishes.duration, controller="cpu",
        values="The longest that the start-up quota lasts, from `1s` to `30m`. The default is `60s`.",
    )
    NEAR_DEVICES = "nearDevices", Row(
        "", 0, _switch, wishes.switch,
        values="`true` reports the setting as refused unless the container's exclusive CPUs are on the NUMA nodes of "
        "its devices. Those are preferred in any case.",
    )
    ELASTIC_CPU_QUOTA = "elasticCpuQuota", Row(
        "", 0, _microseconds, wishes.ceiling, beyond=(int, Percent), controller="cpu",
        values="The container's CFS quota while the shared CPUs have room: a percentage of its CPU limit such as "
        "`300%`, or CPUs such as `2`. When they have none, it has its limit.",
    )
    # fmt: on

    @cached_property
    def controller(self) -> str:
        return self.row.controller or self.row.file.partition(".")[0] or "cpuset"


SETTINGS = tuple(Setting)
PROTECTIONS = (Setting.MEMORY_MIN, Setting.MEMORY_LOW)
OF_A_GRANT = (Setting.CPU_ISOLATION, Setting.WHOLE_CORES, Setting.NEAR_DEVICES)
_FIELDS = {setting: setting.name.lower() for setting in Setting}


def annotation_name(key: str) -> str:
    """The annotation that goes with a rule key: cpuQuota is cpu-quota."""
    return re.sub("[A-Z]", lambda capital: "-" + capital[0].lower(), key)


Value = int | CpuSet


if TYPE_CHECKING:

    class _Fields(Struct, frozen=True):
        """For the type checker: the fields that some code reads by name."""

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
        cpu_isolation: int | None = None

else:
    _Fields = defstruct(
        "_Fields",
        [(name, (CpuSet if setting.row.unset is None else int) | None, None) for setting, name in _FIELDS.items()],
        frozen=True,
        omit_defaults=True,
        rename="camel",
    )


class Values(_Fields, frozen=True):
    """Kernel values in microseconds and bytes, one field for each Setting and in its order. None says nothing."""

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
UNSET = Values.of({setting: setting.row.unset for setting in Setting})


def kernel_text(value: Value) -> str:
    """A value as a cgroup v2 file spells it."""
    return "max" if value == UNLIMITED else str(value)


def file_text(setting: Setting, value: Value) -> str:
    """A value as the setting's own file spells it."""
    return setting.row.words[value] if setting.row.words and isinstance(value, int) else kernel_text(value)


def show(setting: Setting, value: Value | None) -> str:
    """A value as people read it."""
    if value is None:
        return "-"
    return kernel_text(value) if isinstance(value, CpuSet) or value == UNLIMITED else setting.row.show(value)


def show_all(values: Values) -> dict[str, str]:
    return {setting: show(setting, value) for setting, value in values.items()}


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


class Ask(Struct, frozen=True):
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
    # An annotation without beyondRequest: it gets no more than its pod pays for.
    capped: bool = False


class Settings(Struct, frozen=True):
    """All that is asked for one container."""

    asks: Mapping[Setting, Ask] = {}
    require: frozenset[Setting] = frozenset()
    ignored_by: str = ""
    warnings: tuple[str, ...] = ()
    priority: int = 0
    memory_request: int | None = None  # where it is not the one in the pod's spec
    matched: tuple[str, ...] = ()  # the names of the rules that match
    # What the pod's own `require` annotation names. Where that is not allowed or a rule overrides it, it holds nothing
    # back, but the pod's owner still relies on it.
    expects: frozenset[Setting] = frozenset()
    misread: tuple[str, ...] = ()  # those of the warnings that are about a `require` which could not be understood

    @property
    def requires_grant(self) -> bool:
        return self._needs_grant(self.require)

    @property
    def relies_on_grant(self) -> bool:
        return self._needs_grant(self.require | self.expects)

    def _needs_grant(self, needed: frozenset[Setting]) -> bool:
        """A needed setting that only a grant can give makes the grant needed too."""
        return Setting.CPUSET in needed or any(
            key in needed and key in self.asks and bool(self.asks[key].wish) for key in OF_A_GRANT
        )


class Outcome(Struct, frozen=True, omit_defaults=True):
    """What became of an Ask. Only `refused` counts against `require`."""

    state: Literal["given", "skipped", "refused"]
    source: str
    asked: str = ""
    reason: str = ""
    cause: str = ""


class Elastic(Struct, frozen=True):
    least: int  # CPUs
    idle_buffer: Amount  # of the shared CPUs


class Limits(Struct, frozen=True):
    """The node-wide part of the config."""

    enforce: bool = True
    reserved_cpus: CpuSet | None = None
    min_shared_cpus: int = 1
    memory_min_budget: Amount = UNLIMITED
    listed_cpus: CpuSet = EMPTY
    pools: Mapping[str, Amount] = {}
    repair_cgroup_parent: bool = False
    # Some of `pools`, by name.
    fenced: frozenset[str] = frozenset()
    elastic: Mapping[str, Elastic] = {}
