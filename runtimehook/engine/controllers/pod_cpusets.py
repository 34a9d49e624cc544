"""Works out which cpuset each pod's and QoS class's cgroup should have, and hands those to the slice writer."""

from msgspec.structs import replace

from runtimehook.engine.controllers.slices import SliceWriter
from runtimehook.engine.workqueue import WorkQueue
from runtimehook.host.cgroup.locate import allowed_cpus
from runtimehook.host.machine import Host
from runtimehook.model.cgroups import class_of, pod_and_class
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.settings import Setting
from runtimehook.plan.entries import Sandbox
from runtimehook.plan.ledger.changes import GrantsChanged, LedgerOpened, PodChanged
from runtimehook.plan.ledger.ledger import Ledger
from runtimehook.plan.pod.cpusets import PodNeed, cgroup_cpusets


class PodCpusetController:
    """Keeps each pod's cgroup on the CPUs that its containers may use."""

    def __init__(self, ledger: Ledger, host: Host, slices: SliceWriter) -> None:
        self._ledger, self._host, self._files, self._slices = ledger, host, host.cgroups.partitions, slices
        self._needs: dict[str, tuple[str, PodNeed]] = {}  # by sandbox id, with the pod's cgroup
        self._dirty: set[str] = set()
        self._node_state: object = None  # what every pod's need was last computed from
        self._foreign: set[str] = set()  # the cgroups in which the slice writer has just met another agent's cpuset
        self.queue: WorkQueue[None] = WorkQueue("pod cpusets", self._reconcile, lazy=True)
        slices.on_foreign_cpuset = self._met_foreign
        ledger.subscribe(PodChanged, self._pod_changed)
        for change in (GrantsChanged, LedgerOpened):
            ledger.subscribe(change, lambda _: self.queue.add(None))

    def apply(self) -> None:
        """Brings the files up to date with the ledger. It never waits, and is cheap if nothing has changed."""
        ledger, slices = self._ledger, self._slices
        if not (ledger.node.cgroup_v2 and ledger.grants.is_open):
            return  # Until the ledger is open, a pod may have a container with a grant that has not been read.
        while True:
            while self._foreign:
                self._give_way(self._foreign.pop())
            closed = ledger.grants.supply.closed if ledger.limits.enforce else EMPTY
            state = (ledger.limits.enforce, closed, ledger.node, ledger.recovery.undescribed)
            if due := state != self._node_state:
                self._node_state, self._dirty = state, set()
                pods = ledger.sandboxes.items()
                self._needs = {pod_id: (one.cgroup, ledger.pod_need(one)) for pod_id, one in pods if one.slots}
            while self._dirty:
                due |= self._update_need(self._dirty.pop())
            if not due:
                return
            ours = {path for path, held in slices.held.items() if Setting.CPUSET in held}
            slices.set_cpusets(cgroup_cpusets(self._by_path(), ours, ledger.node.topology, closed))

    def check(self) -> None:
        """Call this after each drift check, to follow an agent that has changed or lifted a cpuset of its own."""
        for sandbox in list(self._ledger.sandboxes.values()):
            if sandbox.placement and sandbox.placement.foreign_cpuset:
                self._place_again(sandbox)
        self.apply()

    def before_start(self, sandbox: Sandbox) -> None:
        """Call this before a container of the pod starts."""
        slices, path = self._slices, sandbox.cgroup
        if self._ledger.grants.is_open:
            self.apply()
            for level in pod_and_class(path):
                if (cpus := slices.cpusets.get(level)) and cpus != self._files.named(level):
                    slices.write(level)
            self.apply()
            return
        # For now a cpuset may only shrink, and only in a pod that has no other container, which could have a grant.
        need = self._ledger.pod_need(sandbox)
        if need.confined and len(sandbox.slots) == 1:
            now = self._files.effective(path)
            if (cpus := need.cpus & now) not in (now, EMPTY):
                slices.set_cpusets(slices.cpusets | {path: cpus})

    def reaching(self, grant: CpuSet) -> list[Sandbox]:
        """Returns the pods that their cgroups, as the kernel has them now, do not keep off these CPUs."""
        self.apply()
        wanted_off = [path for path, cpus in self._slices.cpusets.items() if cpus and cpus.isdisjoint(grant)]
        off = {path for path in wanted_off if self._files.effective(path).isdisjoint(grant)}
        needs = self._needs.items()
        kept_off = {key for key, (path, need) in needs if need.carries and (path in off or class_of(path) in off)}
        return [sandbox for pod_id, sandbox in self._ledger.sandboxes.items() if pod_id not in kept_off]

    def _pod_changed(self, change: PodChanged) -> None:
        if self._ledger.node.cgroup_v2:
            self._dirty.add(change.pod_id)
            self.queue.add(None)

    def _met_foreign(self, path: str) -> None:
        self._foreign.add(path)
        self.queue.add(None)

    async def _reconcile(self, _: None) -> None:
        self.apply()

    def _update_need(self, pod_id: str) -> bool:
        """Returns whether any cpuset may have to change.

        A pod with no container yet is left alone, because it may turn out to be one that the config ignores.
        """
        sandbox, before = self._ledger.sandboxes.get(pod_id), self._needs.pop(pod_id, None)
        if sandbox and sandbox.slots:
            self._needs[pod_id] = sandbox.cgroup, self._ledger.pod_need(sandbox)
        now = self._needs.get(pod_id)
        return now != before and (bool(self._slices.cpusets) or any(one[1].cpus for one in (now, before) if one))

    def _by_path(self) -> dict[str, PodNeed]:
        """For a moment after kubelet has replaced a sandbox, two can share the pod's cgroup."""
        topology, closed = self._ledger.node.topology, self._ledger.grants.supply.closed
        pods = {
            path: PodNeed(cpus | (topology.balanced - closed), True, topology.online, True)
            for path, cpus in self._ledger.recovery.undescribed.items()
            if closed and self._ledger.limits.enforce
        }
        for path, need in self._needs.values():
            if other := pods.get(path):
                need = need._replace(cpus=need.cpus | other.cpus, confined=need.confined and other.confined)
            pods[path] = need
        return pods

    def _give_way(self, path: str) -> None:
        """Another agent has set this cpuset since its pods were placed. Their containers get their own from now on."""
        for sandbox in list(self._ledger.sandboxes.values()):
            if sandbox.inside_pod and path in pod_and_class(sandbox.cgroup):
                self._place_again(sandbox)

    def _place_again(self, sandbox: Sandbox) -> None:
        if sandbox.placement:
            cpus, foreign = allowed_cpus(self._host.cgroups, self._ledger.node.topology, sandbox.cgroup, is_pod=True)
            self._ledger.place(sandbox, replace(sandbox.placement, cpus=cpus, foreign_cpuset=foreign))
            self._dirty.add(sandbox.pod.id)
