"""What the ledger tells its subscribers. A change names what to look at; the ledger has the rest."""

from collections.abc import Collection

from msgspec import Struct

from runtimehook.plan.slots import Sandbox, Slot


class TargetChanged(Struct):
    """What the container should have, or what it is known to have, may have changed."""

    slot: Slot


class AncestorChanged(Struct):
    """What a cgroup above containers must hold has changed."""

    path: str


class GrantsChanged(Struct):
    """The set of granted CPUs, or the place of a pool, has changed."""


class IsolationChanged(Struct):
    """The isolated CPUs or their owners have changed, or an owner has started."""


class LedgerOpened(Struct):
    """Every container that may hold CPUs is known."""


class PodChanged(Struct):
    """Anything about the pod or one of its containers may have changed, or its sandbox has gone."""

    pod_id: str


class RecordChanged(Struct):
    """The pod's stored record must be written again, or removed. A `PodChanged` always follows."""

    pod_id: str


class PhaseChanged(Struct):
    """A call to the runtime about the container has begun or ended, or the daemon has become unsure of its spec."""

    slot: Slot


class SandboxSeen(Struct):
    """A call or an event has named the sandbox."""

    sandbox: Sandbox


class Resized(Struct):
    """A resize of one of the pod's containers has begun or ended."""

    sandbox: Sandbox


class ResizeRefused(Struct):
    """`first` is false when kubelet repeats a resize that is already waiting."""

    slot: Slot
    first: bool


class CameLate(Struct):
    """The container started before it had its settings."""

    slot: Slot


class StartupEnded(Struct):
    """The container is to go from its start-up quota to its usual one."""

    slot: Slot


class Heard(Struct):
    """The ledger has news of these sandbox ids, container ids and (sandbox id, container name) pairs."""

    keys: Collection[object]


Change = (
    TargetChanged
    | AncestorChanged
    | GrantsChanged
    | IsolationChanged
    | LedgerOpened
    | PodChanged
    | RecordChanged
    | PhaseChanged
    | SandboxSeen
    | Resized
    | ResizeRefused
    | CameLate
    | StartupEnded
    | Heard
)
