"""Keeps the host's CPU masks off the isolated CPUs. The isolation controller decides when this runs.

A mask is the set of CPUs that an interrupt, the kernel's work queues or a systemd unit may use. irqbalance's list of
banned CPUs is handled here too.
"""

import asyncio
import errno
import logging
from collections.abc import Callable

from runtimehook.host.cgroup.marks import MASKS
from runtimehook.host.files import describe
from runtimehook.host.machine import Host
from runtimehook.host.masks import DEFAULT, IRQ, IRQBALANCE, UNIT, UNMOVABLE
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.records import Holding
from runtimehook.plan.cpus.interrupts import spread
from runtimehook.plan.ledger.ledger import Ledger
from runtimehook.plan.settings.isolation import ban, narrow

log = logging.getLogger(__name__)


class MaskWriter:
    """Removes the isolated CPUs from each mask, and restores the original mask when the isolation ends."""

    def __init__(self, ledger: Ledger, host: Host, on_unmovable: Callable[[], None]) -> None:
        self._ledger, self._host, self._on_unmovable = ledger, host, on_unmovable
        # For each mask, the value that we found there and the values that we have written.
        self.held: dict[str, Holding] = dict(host.cgroups.marks.get(*MASKS))
        self.unmovable: set[str] = set()  # The interrupts that the kernel refuses to move.
        self.failures: dict[str, OSError] = {}
        self.written_for = EMPTY  # The CPUs that were isolated when the masks were last written.
        self._crowded: set[str] = set()  # The interrupts for which the kernel has found no free vector.
        self._bans: dict[str, CpuSet] = {}  # The banned CPUs that were last sent to each irqbalance process.

    @property
    def in_use(self) -> bool:
        """Whether any mask may still differ from its original value."""
        return any(not key.startswith(IRQBALANCE) for key in self.held) or bool(self.failures)

    async def write(self) -> int:
        """Brings every mask in line with the isolated CPUs, and returns how many it has changed."""
        isolated = self._ledger.isolated.cpus
        if not (isolated or self.in_use or self.held.keys() - self._bans.keys()):
            return 0
        try:
            kernel = await asyncio.to_thread(self._read)
        except OSError as error:
            self.failures = {"the host": error}
            return 0
        self.held = {key: self._plan(key, now, isolated) for key, now in kernel.items()}
        self.unmovable &= kernel.keys()
        self.held |= self._spread(kernel, isolated)
        writes = {key: one.ours[-1] for key, one in self.held.items() if self._differs(key, kernel[key])}
        # Without its mark, a mask that we narrow could never be restored. Restoring one needs no mark.
        unmarked = self._mark()
        failures = {key: unmarked for key, cpus in writes.items() if unmarked and cpus != self.held[key].found}
        failures |= await self._write_all({key: cpus for key, cpus in writes.items() if key not in failures})
        for key in failures.keys() - self.failures.keys():
            log.warning("cannot keep the host off isolated CPUs", {"mask": key, "error": failures[key]})
        self.failures, self.written_for = failures, isolated
        for key, one in list(self.held.items()):
            if key.startswith(IRQBALANCE) or key in failures:
                # We keep our earlier values for these. irqbalance goes on reporting an old ban for a while, and we must
                # not mistake that for one that the administrator set.
                continue
            self.held[key] = Holding((kernel[key] if key in self.unmovable else one.ours[-1],), one.found)
            if not isolated:
                del self.held[key]
        self._mark()
        return len(writes.keys() - failures.keys() - self.unmovable)

    def _mark(self) -> OSError | None:
        """Brings the masks' mark up to date, and returns why it could not."""
        try:
            self._host.cgroups.marks.put(*MASKS, dict(self.held))
        except OSError as error:
            return OSError(f"its present value cannot be recorded: {describe(error)}")
        return None

    def _read(self) -> dict[str, CpuSet]:
        partitions, present = self._host.cgroups.partitions, self._ledger.node.topology.present
        pods = next(iter(self._host.kubepods_tops()), "") if not partitions.supported else ""
        units = [] if partitions.supported else partitions.host_units(pods)
        running = {UNIT + path[1:]: partitions.named(path) or present for path in units}
        # A unit that has stopped has no cgroup to read, but systemd keeps its AllowedCPUs= for its next start.
        recorded = {key: one.ours[0] for key, one in self.held.items() if key.startswith(UNIT)}
        return recorded | running | self._host.masks.read()

    def _plan(self, key: str, now: CpuSet, isolated: CpuSet) -> Holding:
        held, topology = self.held.get(key), self._ledger.node.topology
        if key.startswith(IRQBALANCE):
            return ban(now, held, isolated)
        if not held and key.startswith(IRQ) and DEFAULT in self.held and now in self.held[DEFAULT].ours:
            held = self.held[DEFAULT]  # A new interrupt starts with the default mask, which we have narrowed.
        spare = self._ledger.grants.reserved & topology.online or topology.online - isolated
        return narrow(now, held, isolated, topology.online, spare)

    def _spread(self, kernel: dict[str, CpuSet], isolated: CpuSet) -> dict[str, Holding]:
        """Plans the interrupts again, all together, since they compete for each CPU's vectors."""
        full = {key for key, error in self.failures.items() if error.errno == errno.ENOSPC}
        self._crowded = self._crowded | full if isolated else set()
        found = {
            key: one.found
            for key, one in self.held.items()
            if key.startswith(IRQ) and key != DEFAULT and not (key in self.unmovable and one.found & isolated)
        }
        ledger = self._ledger
        targets = spread(found, isolated, ledger.grants.supply.closed, ledger.node.topology, self._crowded)
        return {key: Holding((), found[key]).writing(kernel[key], cpus) for key, cpus in targets.items()}

    def _differs(self, key: str, now: CpuSet) -> bool:
        held = self.held[key]
        if key.startswith(IRQBALANCE):
            sent = self._bans.setdefault(key, now) if len(held.ours) == 1 else self._bans.get(key)
            return bool(held.ours[-1] != sent)
        return held.ours[-1] != now and key not in self.unmovable

    async def _write_all(self, writes: dict[str, CpuSet]) -> dict[str, OSError]:
        files = {key: cpus for key, cpus in writes.items() if not key.startswith(UNIT)}
        failures = await asyncio.to_thread(self._write_files, files) if files else {}
        for key in writes.keys() - files.keys():
            unit, cpus = key.removeprefix(UNIT), writes[key]
            try:
                await self._host.systemd.set_properties(unit, {"AllowedCPUs": cpus})
                if cpus == self._ledger.node.topology.present:
                    await self._host.systemd.set_properties(unit, {"AllowedCPUs": EMPTY})
            except OSError as error:
                # NoSuchUnit is no failure: a transient unit that has stopped has no properties left to restore.
                if "NoSuchUnit" not in str(error):
                    failures[key] = error
        self._bans |= {key: cpus for key, cpus in files.items() if key.startswith(IRQBALANCE) and key not in failures}
        for key, refusal in list(failures.items()):
            if key.startswith(IRQ) and key != DEFAULT and refusal.errno in (*UNMOVABLE, errno.ENOENT):
                self.unmovable.add(key)
                self._on_unmovable()
                del failures[key]
        return failures

    def _write_files(self, writes: dict[str, CpuSet]) -> dict[str, OSError]:
        failures = {}
        for key, cpus in writes.items():
            try:
                self._host.masks.write(key, cpus)
            except OSError as error:
                failures[key] = error
        return failures
