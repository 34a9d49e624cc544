"""One container's cgroup: finding it, comparing it with the target, and the few direct writes to its files."""

import logging
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from runtimehook.host.machine import Host
from runtimehook.model.node import NOT_ON_HOST, V2
from runtimehook.model.settings import Setting, Values
from runtimehook.model.workload import UNIFIED, Resources
from runtimehook.plan.compare import differences
from runtimehook.plan.ledger import Ledger
from runtimehook.plan.slots import Slot

log = logging.getLogger(__name__)
# runc refuses to start a container that has any `unified` key on cgroup v1.
_IN_V1_REQUEST = frozenset(Setting) - UNIFIED.keys()


class ContainerCgroups:
    def __init__(self, ledger: Ledger, host: Host, on_gone: Callable[[], None]) -> None:
        """`on_gone` is called when a container's cgroup has disappeared."""
        self._ledger, self._host, self._cgroups, self._on_gone = ledger, host, host.cgroups, on_gone

    def in_request(self, values: Values) -> Values:
        """Those of the values that can travel through the runtime."""
        node = self._ledger.node
        if not node.cgroup_v2:
            return values.only(_IN_V1_REQUEST)
        return values if node.partitions or values.cpu_isolation is None else replace(values, cpu_isolation=None)

    def patch(self, values: Values) -> Resources:
        return Resources.carrying(self.in_request(values))

    def unsent(self, slot: Slot) -> bool:
        """Whether the runtime's spec lacks some of the target."""
        run, target = slot.run, self.in_request(self._ledger.target(slot))
        return bool(target) and (run.progress.stale or run.sent | target != run.sent)

    def faults(self, slot: Slot) -> dict[Setting, str]:
        """Where the kernel differs from the target. Nothing can be said without a cgroup."""
        cgroup, target = slot.run.cgroup, self._ledger.target(slot)
        if cgroup is None or not target:
            return {}
        settings = target.settings() | {Setting.CPU_PERIOD} if target.cpu_quota else target.settings()
        faults = differences(target, self._cgroups.read(cgroup, settings))
        if faults and not self._cgroups.exists(cgroup):
            self._on_gone()
            return {}
        if Setting.CPU_ISOLATION in faults and self._ledger.node.partitions:
            state = self._cgroups.partitions.state(cgroup.of(V2) or "")
            faults[Setting.CPU_ISOLATION] = f"not applied: cpuset.cpus.partition reads {state or 'nothing'}"
        return faults

    def fault(self, slot: Slot, setting: Setting) -> str:
        return self.faults(slot).get(setting, "")

    def locate(self, slot: Slot, pid: int) -> None:
        """Raises ProcessGone."""
        cgroup = self._host.locate(pid, slot.run.id)
        placement = self._host.place_beside(cgroup, slot.sandbox.pod.cgroup_parent) if cgroup else NOT_ON_HOST
        self._ledger.located(slot, cgroup, placement)

    def clear_burst(self, slot: Slot, quota: int | None) -> None:
        """The kernel refuses a quota below the present burst, even when the same request lowers that too."""
        run = slot.run
        if run.cgroup and quota and Setting.CPU_BURST in run.changed:
            burst = self._cgroups.read(run.cgroup, [Setting.CPU_BURST]).amount(Setting.CPU_BURST)
            if burst > quota:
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
