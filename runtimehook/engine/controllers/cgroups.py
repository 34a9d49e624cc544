"""One container's cgroup: finding it, comparing it with the target, and choosing what to write through the door."""

import logging
from collections.abc import Callable, Container
from contextlib import suppress

from msgspec.structs import replace

from runtimehook.engine.controllers.door import Door
from runtimehook.host import processes
from runtimehook.host.cgroup.locate import ProcessGone
from runtimehook.host.machine import Host
from runtimehook.model.cgroups import NOT_ON_HOST, V2
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.quantity import UNLIMITED
from runtimehook.model.records import Holdings
from runtimehook.model.settings import NOTHING, SETTINGS, Setting, Values
from runtimehook.model.wishes import Isolation
from runtimehook.model.workload.pods import State
from runtimehook.model.workload.resources import UNIFIED, Resources
from runtimehook.model.workload.runtime import SeenContainer
from runtimehook.plan.compare import differences
from runtimehook.plan.entries import Sandbox, Slot
from runtimehook.plan.ledger.ledger import Ledger

log = logging.getLogger(__name__)
# runc refuses to start a container that has any `unified` key on cgroup v1.
_IN_V1_REQUEST = frozenset(Setting) - UNIFIED.keys()
_CAN_BE_ASKED = [setting for setting in Setting if setting.row.file and setting.row.parse]
# Any negative quota lifts it. crun before 1.22 also multiplies it by a million, unsigned, for the scope, where -1
# becomes 1% of a CPU. This one wraps around to more CPUs than any node has.
_NO_QUOTA_FOR_CRUN = -(2**58) + 8192 * 1_000_000


class ContainerCgroups:
    """Brings a container's cgroup files to their target on behalf of the handlers and controllers."""

    def __init__(self, ledger: Ledger, host: Host, door: Door, on_gone: Callable[[], None]) -> None:
        """`on_gone` is called when a container's cgroup has disappeared."""
        self._ledger, self._host, self._cgroups, self._on_gone = ledger, host, host.cgroups, on_gone
        self.door = door

    def in_request(self, values: Values) -> Values:
        """Those of the values that can travel through the runtime."""
        node = self._ledger.node
        if not node.cgroup_v2:
            return values.only(_IN_V1_REQUEST)
        return values if node.partitions or values.cpu_isolation is None else replace(values, cpu_isolation=None)

    def patch(self, slot: Slot, values: Values) -> Resources:
        patch = Resources.carrying(self.in_request(values))
        return replace(patch, cpu_quota=_NO_QUOTA_FOR_CRUN) if patch.cpu_quota < 0 and slot.sandbox.on_crun else patch

    def unsent(self, slot: Slot) -> list[Setting]:
        """Returns the settings whose target can travel through the runtime, and has not been given yet."""
        target = self.in_request(self._ledger.to_send(slot))
        return [key for key, value in target.items() if slot.run.applied.sent.get(key) != value]

    def effective_cpus(self, slot: Slot) -> CpuSet:
        """The CPUs that the container can run on. It is empty if its cgroup is unknown or has gone."""
        return (self._cgroups.read(slot.run.cgroup, [Setting.CPUSET]).cpuset if slot.run.cgroup else None) or EMPTY

    def faults(self, slot: Slot) -> dict[Setting, str]:
        """Returns why each setting differs between the kernel and the target. It is empty if the cgroup is unknown."""
        ledger, cgroup, target = self._ledger, slot.run.cgroup, self._ledger.target(slot)
        if cgroup is None or not target:
            return {}
        settings = target.settings() | {Setting.CPU_PERIOD} if target.cpu_quota else target.settings()
        kernel, wanted, leaf = self._cgroups.read(cgroup, settings), ledger.wanted(slot), cgroup.leaf.of(V2) or ""
        if target.cpuset and ledger.node.cgroup_v2 and not wanted.cpuset:
            kernel = replace(kernel, cpuset=self._own_cpuset(leaf, kernel.cpuset, target.cpuset))
        if not (faults := differences(target, kernel, ledger.limits.enforce and ledger.plan(slot).elastic)):
            return {}
        if not self._cgroups.exists(cgroup):
            self._on_gone()
            return {}
        if Setting.CPU_ISOLATION in faults and ledger.node.partitions:
            state = self._cgroups.partitions.state(leaf)
            faults[Setting.CPU_ISOLATION] = f"not applied: cpuset.cpus.partition reads {state or 'nothing'}"
        # A setting that we no longer want has been given back once its file holds anybody else's value.
        theirs, errors = self.door.not_ours(slot, faults.keys() - wanted.settings()), self.door.errors(slot)
        return {
            key: f"{why}; {errors[key]}" if key in errors else why
            for key, why in faults.items()
            if theirs.get(key) is None
        }

    def _own_cpuset(self, leaf: str, effective: CpuSet | None, target: CpuSet) -> CpuSet:
        """A cpuset has been given back once it limits nothing itself, even if the pod's cgroup does."""
        # Until the ledger is open the target is only a bound, which the cgroups above may already keep.
        within_bound = not self._ledger.grants.is_open and effective and effective <= target
        return target if within_bound else self._cgroups.partitions.named(leaf) or target

    def locate(self, slot: Slot, pid: int) -> None:
        """Finds the container's cgroup from its process, and tells the ledger. Raises ProcessGone."""
        cgroup = self._host.locate(pid, slot.run.id)
        placement = self._host.place_beside(cgroup, slot.sandbox.pod.cgroup_parent) if cgroup else NOT_ON_HOST
        self._ledger.located(slot, cgroup, placement, processes.is_self(self._host.root, pid))

    def try_locate(self, slot: Slot, pid: int) -> None:
        """Like `locate`, for a container that may have exited, or that has no cgroup on the host."""
        if slot.sandbox.placement != NOT_ON_HOST:
            with suppress(ProcessGone):
                self.locate(slot, pid)

    def found_running(self, slot: Slot, pid: int, served: bool) -> None:
        """Locates a container whose start we have missed. It is late if no daemon has `served` it."""
        self.try_locate(slot, pid)
        if not served and slot.sandbox.placement != NOT_ON_HOST and self.unsent(slot):
            self._ledger.note_late(slot)

    def check_pod_limits(self, sandbox: Sandbox) -> None:
        """Tells the ledger the limits of a new pod's cgroup, which kubelet may have lowered with no report."""
        if sandbox.placement and sandbox.inside_pod and (parent := sandbox.placement.parent):
            limits = self._host.cgroups.read(parent, (Setting.CPU_QUOTA, Setting.CPU_PERIOD, Setting.MEMORY_LIMIT))
            self._ledger.resizes.found_pod_limits(sandbox, limits)

    def with_start(self, seen: SeenContainer) -> SeenContainer:
        """Adds when its process started. The runtime's own start time is by the wall clock, which can be set."""
        if seen.state is not State.RUNNING:
            return seen
        return replace(seen, started_since_boot=processes.started_since_boot(self._host.root, seen.pid))

    def mark_of(self, sandbox: Sandbox, container_id: str) -> Holdings:
        return self._cgroups.marks.get(sandbox.cgroup, container_id)

    def with_kernel(self, seen: SeenContainer) -> SeenContainer:
        """Adds what the container's cgroup shows. The runtime's spec lacks all that we have written since its start."""
        with suppress(ProcessGone):
            if seen.state is State.RUNNING and (cgroup := self._host.locate(seen.pid, seen.id)):
                return replace(seen, kernel=self._cgroups.read(cgroup, _CAN_BE_ASKED))
        return seen

    def clear_burst(self, slot: Slot, quota: int | None) -> bool:
        """The kernel refuses a quota below the present burst, even when the same request lowers that too.

        Returns whether the burst was cleared.
        """
        run = slot.run
        if run.cgroup and quota and Setting.CPU_BURST in run.applied.changed:
            levels = (self._cgroups.read(one, [Setting.CPU_BURST]) for one in (run.cgroup.outer, run.cgroup.leaf))
            if any(one.amount(Setting.CPU_BURST) > quota for one in levels):
                self.door.notice_others(slot, [Setting.CPU_BURST])
                return bool(self.door.write(slot, Values(cpu_burst=0)))
        return False

    def write(self, slot: Slot, only: Container[Setting] = SETTINGS) -> Values:
        """Writes the settings that differ from the target, and returns those that the kernel has accepted.

        It can end a partition. Beginning one is left to the isolation controller.
        """
        if not (due := self._due(slot, only)):
            return NOTHING
        found = slot.run.applied.found
        self.door.notice_others(slot, due)
        if slot.run.applied.found != found:
            due = self._due(slot, only)
        target = self._ledger.target(slot)
        if Setting.CPU_QUOTA in due and self.clear_burst(slot, target.cpu_quota):
            due.add(Setting.CPU_BURST)
        if Setting.CPU_PERIOD in due and target.cpu_quota and not self._ledger.node.cgroup_v2:
            # The old quota over the new period may exceed the pod's.
            self.door.write(slot, Values(cpu_quota=UNLIMITED))
        return self._write(slot, target.only(due))

    def _due(self, slot: Slot, only: Container[Setting]) -> set[Setting]:
        ledger, due = self._ledger, {setting for setting in self.faults(slot) if setting in only}
        if Setting.CPU_ISOLATION in due and ledger.target(slot).cpu_isolation:
            # A partition must name its CPUs, even if it would inherit the same.
            due = due - {Setting.CPU_ISOLATION} | {Setting.CPUSET}
        if Setting.CPUSET in due and ledger.plan(slot).follows_pod and self._pod_reaches_closed_cpus(slot):
            due.remove(Setting.CPUSET)  # Until the pod carries the pool, the container's old cpuset keeps it there.
        if Setting.CPU_PERIOD in due and ledger.target(slot).cpu_quota:
            due.add(Setting.CPU_QUOTA)
        return due

    def _write(self, slot: Slot, values: Values) -> Values:
        if written := self.door.write(slot, values):
            self._ledger.note_sent(slot, written)
        return written

    def end_partition(self, slot: Slot) -> None:
        self._write(slot, Values(cpu_isolation=Isolation.PODS.value))

    def move(self, slot: Slot) -> None:
        """Writes the container's cpuset, even if the CPUs that it inherits happen to be right."""
        self.door.notice_others(slot, [Setting.CPUSET])
        self._write(slot, self._ledger.target(slot).only([Setting.CPUSET]))

    def _pod_reaches_closed_cpus(self, slot: Slot) -> bool:
        closed = self._ledger.grants.supply.closed if self._ledger.limits.enforce else EMPTY
        return bool(closed and self._cgroups.partitions.effective(slot.sandbox.cgroup) & closed)

    def report(self, slot: Slot, problems: dict[Setting, str]) -> None:
        if problems != slot.run.applied.problems:
            self._ledger.note_problems(slot, problems)
            for setting, problem in problems.items():
                log.warning("a setting does not hold", {**slot.log_fields(), "setting": setting, "reason": problem})
