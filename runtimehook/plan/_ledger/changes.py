"""What the ledger tells its subscribers. A change names what to look at; the ledger has the rest."""

from collections.abc import Collection

from msgspec import Struct

from runtimehook.plan.slots import Sandbox, Slot


class Change(Struct):
    """Subscribers choose changes by their exact class."""


class TargetChanged(Change):
    """What the container should have, or what it is known to have, may have changed."""

    slot: Slot


class AncestorChanged(Change):
    """What a cgroup above containers must hold has changed."""

    path: str


class GrantsChanged(Change):
    """The set of granted CPUs, or the place of a pool, has changed."""


class IsolationChanged(Change):
    """The isolated CPUs or their owners have changed, or an owner has started."""


class LedgerOpened(Change):
    """Every container that may hold CPUs is known."""


class PodChanged(Change):
    """Anything about the pod or one of its containers may have changed, or its sandbox has gone."""

    pod_id: str


class RecordChanged(Change):
    """The pod's stored record must be written again, or removed. A `PodChanged` always follows."""

    pod_id: str


class PhaseChanged(Change):
    """A call to the runtime about the container has begun or ended, or the daemon has become unsure of its spec."""

    slot: Slot


class SandboxSeen(Change):
    """A call or an event has named the sandbox."""

    sandbox: Sandbox


class Resized(Change):
    """A resize of one of the pod's containers has begun or ended."""

    sandbox: Sandbox


class ResizeRefused(Change):
    """`first` is false when kubelet repeats a resize that is already waiting."""

    slot: Slot
    first: bool


class CameLate(Change):
    """The container started before it had its settings."""

    slot: Slot


class StartupEnded(Change):
    """The container is to go from its start-up quota to its usual one."""

    slot: Slot


class Heard(Change):
    """The ledger has news of these sandbox ids, container ids and (sandbox id, container name) pairs."""

    keys: Collection[object]
