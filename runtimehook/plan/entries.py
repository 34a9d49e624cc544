"""The ledger's entries. Code outside `plan` only reads them; docs/dev/architecture.md defines the words."""

from collections.abc import Mapping

from msgspec import Struct, field

from runtimehook.model.cgroups import Cgroup, Placement
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.records import Borrowing
from runtimehook.model.settings import Settings
from runtimehook.model.workload.pods import Container, Pod, State
from runtimehook.model.workload.resources import Resources
from runtimehook.plan.account import Account
from runtimehook.plan.applied import Applied
from runtimehook.plan.draft import Plan
from runtimehook.plan.phases import Progress


class Run(Struct, eq=False, weakref=True):
    """One attempt of a container, with one runtime id. A restart begins a new run."""

    container: Container
    state: State
    applied: Applied = Applied()
    progress: Progress = Progress()
    cgroup: Cgroup | None = None
    is_daemon: bool = False  # Whether this daemon runs in the container.
    # Whether the runtime has described the container, so that `container` has the `unified` keys that NRI hides.
    described: bool = False
    # Whether its start-up quota is still in force, and when it started, in seconds since the boot (0 if not known).
    starting_up: bool = False
    started_at: float = 0
    # Whether kubelet has sent this container's resources since the latest reported pod-level resize.
    follows_report: bool = False
    # Whether it was found without CPUs that its record claims for a resize. The runtime may yet apply that update.
    update_may_land: bool = False
    # Whether its cgroup exists at its start, as under NRI, so that a file can give its first instruction a value.
    writable_at_start: bool = False
    # The quota that it has on loan, which its plan's ceiling limits; 0 for none. And what was last reported of that.
    loan: int = 0
    borrowing: Borrowing | None = None

    @property
    def id(self) -> str:
        return self.container.id


class Sandbox(Struct, eq=False, weakref=True):
    pod: Pod
    pid: int = 0
    placement: Placement | None = None
    slots: dict[str, "Slot"] = {}
    repaired: bool = False
    requests: Mapping[str, int] | None = None  # Its containers' memory requests, once the API server has told them.
    account: Account = field(default_factory=Account)
    # The CPUs of its finished init containers, which its later containers get first.
    inherited: CpuSet = EMPTY
    # Whether all its containers run in the shared pool, and its cgroup carries that pool for them.
    all_shared: bool = False

    def confined_to(self, cpus: CpuSet) -> bool:
        """Whether another agent's cpuset above the pod's containers allows them none but these CPUs."""
        return bool(self.placement and self.placement.cpus and self.placement.cpus <= cpus)

    @property
    def inside_pod(self) -> bool:
        """Whether the runtime puts the containers inside the pod's cgroup. On a mismatched node it does not."""
        return self.placement is not None and self.placement.inside_pod

    @property
    def cgroup(self) -> str:
        """The path of the pod's own cgroup."""
        parent = self.placement.parent if self.placement and self.placement.inside_pod else None
        return (parent and parent.of("cpu")) or self.pod.own_cgroup

    @property
    def on_crun(self) -> bool:
        return self.placement is not None and self.placement.crun


class Slot(Struct, eq=False, weakref=True):
    """A container's name in a sandbox. The slot and its grant outlive the container's restarts."""

    sandbox: Sandbox
    run: Run
    # The run to go back to if the create of the present one fails.
    previous: Run | None = None
    settings: Settings = Settings()
    plan: Plan | None = None  # None: to be worked out when it is next needed
    # Whether this is an init container that has succeeded.
    finished: bool = False
    # Whether this daemon found the container at its start, and an earlier daemon had served it.
    recalled: bool = False
    # Why the resize that kubelet keeps retrying is refused; empty when none is.
    waiting_resize: str = ""
    # kubelet's values at the first create, or None if they are not known yet. The sandbox's resources are their sum.
    first: Resources | None = None
    # Why `require` has refused its latest create or start.
    held_back: str = ""

    @property
    def name(self) -> str:
        return self.run.container.name

    def log_fields(self) -> dict[str, object]:
        return {"pod": str(self.sandbox.pod), "container": self.name}
