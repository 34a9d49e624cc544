"""One container's cgroup: finding it, comparing it with the target, and the few direct writes to its files."""

import logging
import posixpath
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from runtimehook.host.machine import Host
from runtimehook.model.node import NOT_ON_HOST, V2
from runtimehook.model.quantity import UNLIMITED
from runtimehook.model.settings import Setting, Values
from runtimehook.model.workload import UNIFIED, Resources
from runtimehook.plan.compare import differences
from runtimehook.plan.ledger import Ledger
from runtimehook.plan.slots import Slot

log = logging.getLogger(__name__)
# runc refuses to start a container that has any `unified` key on cgroup v1.
_IN_V1_REQUEST = frozenset(Setting) - UNIFIED.keys()
# Any negative quota lifts it. crun before 1.22 also multiplies it by a million, unsigned, for the scope, where -1
# becomes 1% of a CPU. This one wraps around to more CPUs than any node has.
_NO_QUOTA_FOR_CRUN = -(2**58) + 8192 * 1_000_000


class ContainerCgroups:
    """Reads and writes a container's cgroup files on behalf of the handlers and controllers."""

    def __init__(self, ledger: Ledger, host: Host, on_gone: Callable[[], None]) -> None:
        """`on_gone` is called when a container's cgroup has disappeared."""
        self._ledger, self._host, self._cgroups, self._on_gone = ledger, host, host.cgroups, on_gone

    def in_request(self, values: Values) -> Values:
        """Those of the values that can travel through the runtime."""
        node = self._ledger.node
        if not node.cgroup_v2:
            return values.only(_IN_V1_REQUEST)
        return values if node.partitions or values.cpu_isolation is None else replace(values, cpu_isolation=None)

    def patch(self, slot: Slot, values: Values) -> Resources:
        patch = Resources.carrying(self.in_request(values))
        return replace(patch, cpu_quota=_NO_QUOTA_FOR_CRUN) if patch.cpu_quota < 0 and slot.sandbox.on_crun else patch

    async def align_scope(self, slot: Slot) -> None:
        """crun gives a container's scope neither a burst nor a lifted quota, and the scope would go on throttling."""
        if not (slot.sandbox.on_crun and (cgroup := slot.run.cgroup)):
            return
        scope, target = cgroup.outer, self._ledger.target(slot)
        kernel = self._cgroups.read(scope, [Setting.CPU_QUOTA, Setting.CPU_BURST])
        with suppress(OSError):  # A failed write is reported when the values are read back.
            if target.cpu_burst not in (None, kernel.cpu_burst):
                self._cgroups.write(scope, Setting.CPU_BURST, target.amount(Setting.CPU_BURST))
            if target.cpu_quota == UNLIMITED and kernel.cpu_quota not in (None, UNLIMITED):
                self._cgroups.write(scope, Setting.CPU_QUOTA, UNLIMITED)
                unit = posixpath.basename(scope.of(V2) or "")
                await self._host.systemd.set_properties(unit, {"CPUQuotaPerSecUSec": UNLIMITED})

    def unsent(self, slot: Slot) -> bool:
        """Whether the runtime's spec lacks some of the target."""
        run, target = slot.run, self.in_request(self._ledger.target(slot))
        return bool(target) and (run.progress.stale or run.sent | target != run.sent)

    def faults(self, slot: Slot) -> dict[Setting, str]:
        """Returns why each setting differs between the kernel and the target. It is empty if the cgroup is unknown."""
        cgroup, target = slot.run.cgroup, self._ledger.target(slot)
        if cgroup is None or not target:
            return {}
        settings = target.settings() | {Setting.CPU_PERIOD} if target.cpu_quota else target.settings()
        elastic = self._ledger.limits.enforce and self._ledger.plan(slot).elastic
        faults = differences(target, self._cgroups.read(cgroup, settings), elastic)
        if faults and not self._cgroups.exists(cgroup):
            self._on_gone()
            return {}
        if Setting.CPU_ISOLATION in faults and self._ledger.node.partitions:
            state = self._cgroups.partitions.state(cgroup.leaf.of(V2) or "")
            faults[Setting.CPU_ISOLATION] = f"not applied: cpuset.cpus.partition reads {state or 'nothing'}"
        return faults

    def fault(self, slot: Slot, setting: Setting) -> str:
        return self.faults(slot).get(setting, "")

    def locate(self, slot: Slot, pid: int) -> None:
        """Finds the container's cgroup from its process, and tells the ledger. Raises ProcessGone."""
        cgroup, pod = self._host.locate(pid, slot.run.id), slot.sandbox.pod
        # CRI-O's status does not show a pod's cgroup, by which we know its QoS class.
        parent = posixpath.dirname(cgroup.of("cpu") or "") if cgroup and not pod.cgroup_parent else ""
        if parent and (found := replace(pod, cgroup_parent=parent)).qos:
            self._ledger.learn_pod(slot.sandbox, found)
        placement = self._host.place_beside(cgroup, slot.sandbox.pod.cgroup_parent) if cgroup else NOT_ON_HOST
        self._ledger.located(slot, cgroup, placement)

    def clear_burst(self, slot: Slot, quota: int | None) -> None:
        """The kernel refuses a quota below the present burst, even when the same request lowers that too."""
        run = slot.run
        if run.cgroup and quota and Setting.CPU_BURST in run.changed:
            levels = (self._cgroups.read(one, [Setting.CPU_BURST]) for one in (run.cgroup.outer, run.cgroup.leaf))
            if any(one.amount(Setting.CPU_BURST) > quota for one in levels):
                self.write(slot, Values(cpu_burst=0))

    def write(self, slot: Slot, values: Values, resend: bool = False) -> None:
        """For values that cannot wait for the runtime or travel through it. The read-back finds a failure.

        With `resend` an update through the runtime follows, so that systemd keeps the values.
        """
        for setting, value in values.items():
            if slot.run.cgroup:
                with suppress(OSError):
                    self._cgroups.write(slot.run.cgroup, setting, value)
        self._ledger.note_changed(slot, values.settings(), resend)

    def write_v1_burst(self, slot: Slot) -> None:
        if not self._ledger.node.cgroup_v2 and Setting.CPU_BURST in self.faults(slot):
            self.write(slot, self._ledger.target(slot).only({Setting.CPU_BURST}))

    def report(self, slot: Slot, problems: dict[Setting, str]) -> None:
        if problems != slot.run.problems:
            self._ledger.note_problems(slot, problems)
            for setting, problem in problems.items():
                log.warning("a setting does not hold", {**slot.log_fields(), "setting": setting, "reason": problem})
