"""What the ledger tells its subscribers. A change only names an object; its state is read from the ledger."""

from msgspec import Struct

from runtimehook.plan.entries import Sandbox, Slot


class Change(Struct):
    """Subscribers choose changes by their exact class."""


class TargetChanged(Change):
    """The container's target, or what we know of its values in the kernel, may have changed."""

    slot: Slot


class AncestorChanged(Change):
    """The values that an ancestor cgroup needs have changed."""

    path: str


class GrantsChanged(Change):
    """The set of granted CPUs, or the CPUs of a pool, have changed."""


class IsolationChanged(Change):
    """The grants that have cpuIsolation have changed, or one of their containers has started."""


class LedgerOpened(Change):
    """Every container that may hold a grant is now known, so new grants can be made."""


class PodChanged(Change):
    """Anything about the pod or one of its containers may have changed, or its sandbox has gone."""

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
    """A resize was refused. `first` is false when kubelet repeats a resize that is already waiting."""

    slot: Slot
    first: bool


class CameLate(Change):
    """The container started before it had its settings."""

    slot: Slot


class StartupEnded(Change):
    """The container's start-up quota has ended, and it must get its usual quota."""

    slot: Slot
