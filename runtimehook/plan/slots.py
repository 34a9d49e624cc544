"""The ledger's entries."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.node import Cgroup, Placement
from runtimehook.model.settings import NOTHING, Setting, Settings, Values
from runtimehook.model.workload import Container, Pod, Resources, State
from runtimehook.plan.draft import Plan


@dataclass(eq=False, slots=True)
class Run:
    """One incarnation of a container: one runtime id."""

    container: Container
    state: State
    # Our values in the runtime's spec.
    sent: Values = NOTHING
    # Settings that may not hold kubelet's value, and so must be given back once they are no longer wanted.
    changed: frozenset[Setting] = frozenset()
    # The spec or the unit may not hold `sent`, even if the kernel does.
    stale: bool = False
    # kubelet's previous values, while an update from it awaits the runtime's answer.
    before_update: Resources | None = None
    # What we put into that update.
    offered: Values = NOTHING
    # Our own latest update, by which its echo is known, and whether that has come.
    own_update: Resources | None = None
    echoed: bool = False
    cgroup: Cgroup | None = None
    problems: dict[Setting, str] = field(default_factory=dict)
    late: bool = False
    # The cpuset in an update that we have let pass and that the runtime has not finished.
    arriving: CpuSet | None = None
    # The cpusets that others were given in the reply to this run's create, until it is known how that ended.
    moved: list[tuple["Slot", "Run", CpuSet]] = field(default_factory=list)

    @property
    def id(self) -> str:
        return self.container.id


@dataclass(eq=False, slots=True)
class Sandbox:
    pod: Pod
    pid: int = 0
    placement: Placement | None = None
    slots: dict[str, "Slot"] = field(default_factory=dict)
    repaired: bool = False
    # Memory requests from the API, and until when a create may wait for them. None until they are asked for.
    requests: Mapping[str, int] | None = None
    requests_due: float | None = None
    # What its finished init containers held, on which its later containers have first call.
    inherited: CpuSet = EMPTY


@dataclass(eq=False, slots=True)
class Slot:
    """A container's name in a sandbox. It outlives each run, and so does what it has been granted."""

    sandbox: Sandbox
    run: Run
    # What a failed create falls back to.
    previous: Run | None = None
    settings: Settings = field(default_factory=Settings)
    plan: Plan | None = None  # None: to be worked out when it is next needed
    # An init container that has done its work, and so will not run again.
    finished: bool = False
    # What the pod's owner was last told.
    told_grant: CpuSet = EMPTY
    told_refusals: frozenset[Setting] = frozenset()

    @property
    def name(self) -> str:
        return self.run.container.name

    def log_fields(self) -> dict[str, object]:
        return {"pod": str(self.sandbox.pod), "container": self.name}
