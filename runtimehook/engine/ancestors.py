"""Writes the cgroups above containers."""

import logging
from contextlib import suppress

from runtimehook.engine.journal import Journal
from runtimehook.engine.workers import Workers, within
from runtimehook.host.cgroups import at
from runtimehook.host.machine import Host
from runtimehook.model.records import AncestorRecord
from runtimehook.model.settings import NOTHING, Setting, Values, show_all
from runtimehook.model.workload import DEFAULT_PERIOD
from runtimehook.plan.ancestors import chain, pod_cgroup
from runtimehook.plan.ledger import Ledger
from runtimehook.plan.slots import Sandbox

log = logging.getLogger(__name__)


class AncestorWriter:
    def __init__(self, ledger: Ledger, host: Host, journal: Journal) -> None:
        self._ledger, self._host, self._journal = ledger, host, journal
        self._untold: dict[str, frozenset[Setting]] = {}
        self.workers: Workers[str] = Workers("ancestors", self._settle, longest_retry=60, lazy=True)

    def above(self, sandbox: Sandbox, values: Values) -> list[str]:
        """The ancestors on which these values of a container depend."""
        paths = chain(sandbox) if values.memory_min or values.memory_low else []
        pod = pod_cgroup(sandbox)
        return [*paths, pod] if pod and pod not in paths else paths

    def needs(self, sandbox: Sandbox, values: Values) -> dict[tuple[str, Setting], tuple[int, int]]:
        """What each of those ancestors holds, and what it must."""
        found = {}
        for path in self.above(sandbox, values):
            kernel = self._host.read_ancestor(path) or NOTHING
            for setting, need in self._ledger.ancestors.needs(path, kernel.cpu_period or DEFAULT_PERIOD).items():
                if values.get(setting):
                    found[path, setting] = kernel.amount(setting), need
        return found

    async def raise_pod_quota(self, sandbox: Sandbox, deadline: float) -> None:
        """If systemd is too slow, through the file."""
        if (path := pod_cgroup(sandbox)) and not await within(deadline, self.workers.settled([path])):
            kernel, writes = self.look(path)
            if (quota := writes.amount(Setting.CPU_QUOTA)) > kernel.amount(Setting.CPU_QUOTA):
                self._untold[path] = self._untold.get(path, frozenset()) | {Setting.CPU_QUOTA}
                self.workers.mark(path)
                with suppress(OSError):
                    self._host.cgroups.write(at(path), Setting.CPU_QUOTA, quota)

    async def _settle(self, path: str) -> bool:
        kernel, writes = self.look(path)
        # The files were written although systemd was not told, and it would put its old values back one day.
        writes = kernel.only(self._untold.pop(path, ())) | writes
        if not writes:
            return True
        await self._journal.flush()
        try:
            await self._host.write_ancestor(path, writes, kernel)
        except OSError as error:
            if self._host.read_ancestor(path) is not None:
                log.warning("cannot set an ancestor", {"cgroup": path, "error": error})
                self._untold[path] = writes.settings()
                return False
        kernel, _ = self.look(path)
        if kernel and kernel.only(writes.settings()) != writes:
            held = show_all(kernel.only(writes.settings()))
            log.warning("an ancestor did not take its values", {"cgroup": path, **held})
            return False
        log.info("ancestor set", {"cgroup": path, **show_all(writes)})
        return True

    def look(self, path: str) -> tuple[Values, Values]:
        """What the kernel holds, and what is still to be written."""
        ancestors, before = self._ledger.ancestors, self._ledger.ancestors.record(path)
        kernel = self._host.read_ancestor(path, ancestors.needs_bandwidth(path) or path in self._untold)
        if kernel is None:
            ancestors.forget(path)  # a slice that has gone is already released
        writes = NOTHING if kernel is None else ancestors.step(path, kernel, self._ledger.node.kubelet.memory_qos)
        if ancestors.record(path) != before:
            self._journal.mark(AncestorRecord, path, ancestors.record)
        return kernel or NOTHING, writes
