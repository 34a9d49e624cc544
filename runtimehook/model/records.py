"""The stored formats: the container annotation, the files under the state folder, and those that outlast a reboot.

Each carries a version. Adding a field with a default keeps the version; anything else needs a new one and a migration.
"""

from typing import Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Struct

from runtimehook.model.cgroups import Cgroup, Placement
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.errors import InvalidValue
from runtimehook.model.node import Topology
from runtimehook.model.settings import NOTHING, Outcome, Setting, Value, Values
from runtimehook.model.workload.devices import Device, Devices
from runtimehook.model.workload.pods import Container, Pod, Qos, State
from runtimehook.model.workload.resources import Resource, Resources

T = TypeVar("T")

_MOST_OURS = 7


class _Stored(Struct, frozen=True, omit_defaults=True, rename="camel"):
    pass


class Stamp(_Stored, frozen=True):
    """The annotation on each container whose create request was edited: what kubelet sent, and what we put in."""

    version: Literal[1]
    original: Resources
    values: Values
    grant: CpuSet = EMPTY
    memory_request: int | None = None
    # The container's id, where the front end knows it. A tenant cannot, and so cannot forge this stamp.
    id: str = ""
    first: Resources | None = None  # see ContainerRecord
    devices: Devices | None = None


class Borrowing(_Stored, frozen=True):
    """A container's elastic quota at one time."""

    at: str  # in UTC, as the Kubernetes API writes it
    millicores: int  # its quota then
    seconds: float  # the least CPU time that it had used above its limit

    def __str__(self) -> str:
        return f"at {self.at} its quota was {self.millicores}m, and it had borrowed {self.seconds:.0f}s or more"


class ContainerRecord(_Stored, frozen=True):
    container: Container
    state: State
    wanted: Values = NOTHING
    sent: Values = NOTHING
    changed: frozenset[Setting] = frozenset()
    outcomes: dict[Setting, Outcome] = {}
    problems: dict[Setting, str] = {}
    required: frozenset[Setting] = frozenset()
    ignored_by: str = ""
    warnings: tuple[str, ...] = ()
    cgroup: Cgroup | None = None
    grant: CpuSet = EMPTY
    late: bool = False
    rules: dict[str, str] = {}  # only from earlier releases; the daemon record has the rules now
    waiting_resize: str = ""
    # kubelet's values at the first create of this name in the sandbox, before any resize.
    first: Resources | None = None
    held_back: str = ""
    elastic: bool = False  # the kernel may hold any part of the wanted cpuset
    starting_up: bool = False
    in_spec: Values | None = None  # only where the runtime's spec differs from `sent`
    follows_pod: bool = False  # its pod's cgroup gives it the shared pool
    started_since_boot: float = 0  # in seconds; only while it is starting up
    obstacles: dict[Setting, str] = {}  # the problems whose cause is outside its own cgroup
    ceiling: int = 0  # the kernel may hold any quota from the wanted one, or kubelet's, up to this
    borrowing: Borrowing | None = None


class PodRecord(_Stored, frozen=True):
    FOLDER: ClassVar[str] = "pods"

    version: Literal[1]
    pod: Pod
    placement: Placement | None = None
    containers: tuple[ContainerRecord, ...] = ()
    repaired: bool = False
    # Set for a pod with pod-level resources; and the pod's resources after the latest resize that kubelet reported.
    shared: frozenset[Resource] = msgspec.field(name="overdrawn", default=frozenset())
    reported: Resources | None = msgspec.field(name="resized", default=None)
    # Only before 0.2.0: the fields of kubelet's latest report, even those that only repeated the pod's cgroup.
    told: Resources | None = msgspec.field(name="reported", default=None)


class Holding(_Stored, frozen=True):
    """One cgroup file or CPU mask that we have changed. The values are numbers or CPU lists."""

    ours: tuple[Any, ...]  # The file holds a value of ours while it has one of these. The latest is last.
    found: Any = None  # What to restore. For a container, None stands for kubelet's value.
    replaced: int | None = None  # A quota of ours that the container's spec has, and that we have seen leave the file.

    def writing(self, *values: Value) -> "Holding":
        """Adds values that the file is about to get. The first of `ours` stays, because systemd may still have it."""
        ours = tuple(reversed(dict.fromkeys(reversed((*self.ours, *values)))))
        return Holding(
            (ours[0], *ours[1:][-_MOST_OURS:]), self.found, None if self.replaced in values else self.replaced
        )


Holdings = dict[Setting, Holding]


def is_foreign_cpuset(named: CpuSet, held: Holdings, topology: Topology) -> bool:
    """Whether another agent has confined a pod's or a class's cgroup. A cpuset with every CPU confines nothing."""
    ours = held[Setting.CPUSET].ours if Setting.CPUSET in held else ()
    return not topology.balanced <= named and bool(named) and named not in ours


class Mark(_Stored, frozen=True):
    """Says that we have changed a cgroup's files. It is an attribute of the cgroup, or else a record."""

    FOLDER: ClassVar[str] = "marks"
    version: Literal[1]
    holdings: dict[str, Holding]  # by setting, or by the name of a CPU mask
    # Only in a record: the cgroup that could not take the attribute, and the attribute's name.
    path: str = ""
    name: str = ""


class AncestorRecord(_Stored, frozen=True):
    """Releases before 0.2.0 wrote this in place of a mark."""

    FOLDER: ClassVar[str] = "ancestors"

    version: Literal[1]
    path: str
    holdings: Holdings


class IsolationRecord(_Stored, frozen=True):
    """Releases before 0.2.0 wrote this in place of marks."""

    FOLDER: ClassVar[str] = "isolation"

    version: Literal[1]
    # By cgroup: the CPUs that we had added to its cpuset.cpus.exclusive.
    lists: dict[str, CpuSet] = {}
    masks: dict[str, Holding] = {}
    # The interrupts that the kernel has refused to move.
    unmovable: frozenset[str] = frozenset()


class RuleRecord(_Stored, frozen=True):
    """What a rule matches, from which `status` says why it did or did not."""

    name: str
    namespaces: tuple[str, ...] = ("*",)
    labels: dict[str, tuple[str, ...]] = {}
    containers: tuple[str, ...] = ("*",)
    qos_classes: tuple[Qos, ...] = ()
    priority_classes: tuple[str, ...] = ()
    node_miss: str = ""  # why its nodeLabels leave out this node
    is_object: bool = False


class DaemonRecord(_Stored, frozen=True):
    FOLDER: ClassVar[str] = "node"

    version: Literal[1]
    frontend: str
    mode: str
    config_digest: str = ""
    config_error: str = ""
    endpoint: str = ""
    reserved: CpuSet = EMPTY
    pools: dict[str, CpuSet] = {}
    rules: tuple[RuleRecord, ...] = ()
    node_group: str = ""
    group_error: str = ""  # why the node group is not known
    fenced: frozenset[str] = frozenset()
    elastic: frozenset[str] = frozenset()  # for these, `pools` has the most that they may have
    api_cause: str = ""  # with `api_error`, why requests to the API server fail
    api_error: str = ""
    closed: CpuSet = EMPTY  # the CPUs that the shared pool lacks: grants and fenced pools
    unmovable: frozenset[str] = frozenset()  # the interrupts that the kernel has refused to move
    marks: bool = False  # False before 0.2.0, when the records alone said which values are ours.
    # Only before 0.2.0: the cgroups whose cpuset another agent had set, or None if the daemon had set none itself.
    foreign_cpusets: frozenset[str] | None = None
    devices: tuple[Device, ...] = ()  # all that the device plugins offered at the latest lookup
    undescribed: dict[str, CpuSet] = {}  # the containers that the runtime cannot describe, and the CPUs kept for them
    rule_problems: dict[str, str] = {}  # by name: why the latest version of a ResourceRule is not in force
    rules_note: str = ""  # why no ResourceRule can be read, where that is no failure


class ConfigRecord(_Stored, frozen=True):
    """The last good config: the file's bytes, exactly."""

    version: Literal[1]
    content: bytes


class RulesRecord(_Stored, frozen=True):
    """The last good version of each ResourceRule: its spec by its name."""

    version: Literal[1]
    specs: dict[str, msgspec.Raw] = {}


class NodeRecord(_Stored, frozen=True):
    """What must outlast a reboot of all that the daemon knows of its Node object."""

    version: Literal[1]
    name: str = ""
    labels: dict[str, str] | None = None
    # The Node may hold our resource or our condition, which must go when the config no longer asks for them.
    published: bool = False


Record = Mark | PodRecord | AncestorRecord | DaemonRecord | IsolationRecord


def _encode_cpuset(value: object) -> str:
    if isinstance(value, CpuSet):
        return str(value)
    raise NotImplementedError(type(value))


def _decode_cpuset(_: type, value: object) -> CpuSet:
    if isinstance(value, str):
        return CpuSet.parse(value)
    raise TypeError("expected a CPU list")


encode = msgspec.json.Encoder(enc_hook=_encode_cpuset, order="deterministic").encode


def decode(data: bytes | str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind, dec_hook=_decode_cpuset)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidValue(str(error)) from error
