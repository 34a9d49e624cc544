"""The one writer of the cgroups above containers: those of pods, QoS classes and kubepods.

For each cgroup it first sets the mark, then writes the files, and last tells systemd in one call. systemd writes a
slice's files again from its properties, so only those last. A property on a slice does not make systemd or runc apply
a container's spec again, so devices that a runtime hook has opened stay open.
"""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from runtimehook.engine.workqueue import WorkQueue, in_slices, within
from runtimehook.host.cgroup.hierarchy import at
from runtimehook.host.cgroup.marks import OWN
from runtimehook.host.files import describe
from runtimehook.host.machine import Host
from runtimehook.host.systemd import NoSystemd, slice_name
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.quantity import UNLIMITED, ceil_div
from runtimehook.model.records import Holding, Holdings, is_foreign_cpuset
from runtimehook.model.settings import NOTHING, UNSET, Setting, Value, Values, show_all
from runtimehook.model.workload.resources import DEFAULT_PERIOD
from runtimehook.plan.ledger.changes import AncestorChanged, LedgerOpened
from runtimehook.plan.ledger.ledger import Ledger
from runtimehook.plan.pod.ancestors import BANDWIDTH, Aim
from runtimehook.plan.pod.cpusets import cpuset_aim

log = logging.getLogger(__name__)

_PROPERTIES = {
    Setting.MEMORY_MIN: "MemoryMin",
    Setting.MEMORY_LOW: "MemoryLow",
    Setting.MEMORY_HIGH: "MemoryHigh",
    Setting.CPU_QUOTA: "CPUQuotaPerSecUSec",
}
_CPUSET = {Setting.CPUSET}
_AT_ONCE = 4
# Seconds for which systemd is not told, unless a call waits for that. A start usually follows the create by then.
_BEFORE_TELLING = 0.05


class Reading(NamedTuple):
    """One cgroup's files and mark, and what the files should hold."""

    kernel: Values
    held: Holdings
    aims: dict[Setting, Aim]

    @property
    def writes(self) -> dict[Setting, Value]:
        """The values to write, in order. The kernel refuses a quota below the burst, and cgroup v1 one that is below a
        container's for a moment.
        """
        due = {key: aim.target for key, aim in self.aims.items() if aim.target != self.kernel.get(key)}
        if len(due) < 2:
            return due
        first = (key for key in (Setting.CPU_PERIOD, Setting.CPU_BURST) if key in due)
        return {key: due[key] for key in first if Values.of(due).amount(key) < self.kernel.amount(key)} | due

    @property
    def unsettled(self) -> dict[Setting, Aim]:
        """The aims that are not yet in the file, in systemd and, alone, in the mark."""
        return {
            key: aim
            for key, aim in self.aims.items()
            if aim.release or aim.target != self.kernel.get(key) or self.held.get(key) != aim.holding
        }


class SliceWriter:
    """Gives each cgroup the cpuset, protection and quota that its containers need, and restores it afterwards."""

    def __init__(self, ledger: Ledger, host: Host, marked: Iterable[tuple[str, str]]) -> None:
        self._ledger, self._host, self._cgroups, self._marks = ledger, host, host.cgroups, host.cgroups.marks
        # The marks that are on the node. Nobody else changes them, so they are read only at the start.
        self.held = {path: held for path, name in marked if name == OWN and (held := self._marks.get(path))}
        self.cpusets: dict[str, CpuSet] = {}  # The wanted ones. One that is empty is being given back.
        self.errors: dict[str, str] = {}  # Why the latest write to each cgroup has failed.
        # This is called with a cgroup whose cpuset another agent has set.
        self.on_foreign_cpuset: Callable[[str], None] = lambda _: None
        self._dirty: set[str] = set()
        # The pods for which systemd may have a quota of ours.
        self._raised_in_systemd = {path for path, held in self.held.items() if Setting.CPU_QUOTA in held}
        self._being_told: dict[str, CpuSet] = {}
        self.pending: WorkQueue[None] = WorkQueue("slice files", self._write_pending, lazy=True)
        # The newest goes first, so that a QoS class does not wait behind the pods of an earlier change.
        self.queue: WorkQueue[str] = WorkQueue(
            "slices",
            self._reconcile,
            longest_retry=10,
            lazy=True,
            limit=_AT_ONCE,
            newest_first=True,
            moment=_BEFORE_TELLING,
        )
        ledger.subscribe(AncestorChanged, lambda change: self._touch([change.path]))
        ledger.subscribe(LedgerOpened, lambda _: self._touch(self.held))

    def paths(self) -> set[str]:
        """Returns every cgroup that we have changed or need to change."""
        return {*self.held, *self.cpusets, *self._ledger.ancestors.paths()}

    def set_cpusets(self, cpusets: dict[str, CpuSet]) -> None:
        """Replaces the wanted cpusets, and writes those that have changed, in their order."""
        before, self.cpusets = self.cpusets, cpusets
        changed = [path for path, cpus in cpusets.items() if before.get(path) != cpus]
        self.queue.add_all([path for path in changed if self._write_files(path)])

    def flush(self) -> None:
        """Brings the files up to date with the ledger's sums. It never waits."""
        while self._dirty:
            self.write(self._dirty.pop())

    def write(self, path: str) -> None:
        """Writes the cgroup's files now, and has systemd told afterwards."""
        if self._write_files(path):
            self.queue.add(path)

    def read(self, path: str, only_cpuset: bool = False) -> Reading | None:
        """Returns None if the cgroup has been removed. It changes nothing."""
        ledger, held, wanted = self._ledger, self.held.get(path, {}), self.cpusets.get(path)
        kernel, aims = NOTHING, {}
        # A grant writes many cgroups that have only a cpuset of ours.
        if not only_cpuset and (others := {*ledger.ancestors.settings(path), *held} - _CPUSET):
            kernel = self._cgroups.read(at(path), others.union(BANDWIDTH if held.keys() & BANDWIDTH else ()))
            aims = ledger.ancestors.aims(path, kernel, held, may_lower=ledger.grants.is_open)
        if wanted is not None:
            kernel = replace(kernel, cpuset=(named := self._cgroups.partitions.named(path)))
            if aim := cpuset_aim(named, held, wanted, ledger.node.topology):
                aims[Setting.CPUSET] = aim
        exists = kernel.cpuset or any(value for _, value in kernel.items()) or self._cgroups.exists(at(path))
        return Reading(kernel, held, aims) if exists else None

    async def wait_for_systemd(self, grant: CpuSet, deadline: float) -> None:
        """A call that is under way with an earlier cpuset makes systemd write that over the file."""
        for path in [path for path, cpus in self._being_told.items() if cpus & grant]:
            await within(deadline, self.queue.paused(path))

    def _touch(self, paths: Iterable[str]) -> None:
        self._dirty.update(paths)
        self.pending.add(None)

    async def _write_pending(self, _: None) -> bool:
        async for paths in in_slices(self._dirty):
            for path in self._dirty.intersection(paths):
                self._dirty.remove(path)
                self.write(path)
        return True

    def _write_files(self, path: str) -> dict[Setting, Aim]:
        """Marks the cgroup and writes its files. Returns the aims that are not settled yet."""
        if (reading := self.read(path)) is None:
            self._forget(path)
            return {}
        kernel, held, _ = reading
        if kernel.cpuset and is_foreign_cpuset(kernel.cpuset, held, self._ledger.node.topology):
            self.on_foreign_cpuset(path)
        unsettled, writes = reading.unsettled, reading.writes
        marked = self._mark(path, held | {key: _writing(key, aim, reading) for key, aim in unsettled.items()})
        if marked and self._set(path, writes.items()):
            self.errors.pop(path, None)
            # Cpusets and loans change too often to be logged for each pod.
            quota = unsettled.get(Setting.CPU_QUOTA)
            is_loan = quota and path not in self._raised_in_systemd and (quota.unlent or quota.target) == quota.found
            if writes.keys() - {Setting.CPUSET, Setting.CPU_QUOTA if is_loan else None}:
                log.info("ancestor set", {"cgroup": path, **show_all(Values.of(writes))})
        return unsettled

    def _mark(self, path: str, held: Holdings) -> bool:
        try:
            if held != self.held.get(path, {}):
                self._marks.replace(path, OWN, held)
        except OSError as error:
            return self._failed(path, f"cannot mark {path} as changed: {describe(error)}")
        self.held[path] = held
        if not held:
            del self.held[path]
        return True

    def _set(self, path: str, values: Iterable[tuple[Setting, Value]]) -> bool:
        for setting, value in values:
            try:
                self._cgroups.write(at(path), setting, value)
            except OSError as error:
                return self._failed(path, f"cannot write {setting.row.file} of {path}: {describe(error)}")
        return True

    def _failed(self, path: str, why: str) -> bool:
        if self._cgroups.exists(at(path)) and why != self.errors.get(path):
            log.warning("cannot set an ancestor; retrying", {"cgroup": path, "error": why})
        self.errors[path] = why
        return False

    def _forget(self, path: str) -> None:
        for table in (self.held, self.cpusets, self.errors):
            table.pop(path, None)
        self._raised_in_systemd.discard(path)
        with suppress(OSError):  # Only a record can be left, and the next daemon tries again.
            self._marks.put(path, OWN, {})

    async def _reconcile(self, path: str) -> bool:
        if not (told := self._write_files(path)):
            return True
        if not told.keys() <= self.held.get(path, {}).keys():
            return False  # The cgroup could not be marked, so systemd must not change it either.
        try:
            with suppress(NoSystemd):
                await self._tell_systemd(path, told)
        except OSError as error:
            if not self.queue.failing(path) and self._cgroups.exists(at(path)):
                log.warning("cannot tell systemd a slice's values; retrying", {"cgroup": path, "error": error})
            return not self._write_files(path)
        # systemd may have written an earlier value, or a rounded one, over a file meanwhile.
        unsettled = self._write_files(path)
        if (reading := self.read(path)) is None:
            return True
        wrong = reading.writes.keys()
        done = {key: aim for key, aim in told.items() if unsettled.get(key) == aim and key not in wrong}
        held = {key: one for key, one in reading.held.items() if key not in done}
        if not self._mark(path, held | {key: aim.holding for key, aim in done.items() if not aim.release}):
            return False
        if Setting.CPUSET not in self.held.get(path, {}) and not self.cpusets.get(path):
            self.cpusets.pop(path, None)
        if wrong:
            return self._failed(path, self.errors.get(path) or f"{path} did not take {', '.join(sorted(wrong))}")
        if unsettled.keys() - done.keys():
            self.queue.add(path)
        return True

    async def _tell_systemd(self, path: str, aims: dict[Setting, Aim]) -> None:
        values = Values.of({key: aim.unlent or aim.target for key, aim in aims.items()})
        told = aims.keys() & {*_PROPERTIES, Setting.CPUSET}
        is_raised = Setting.CPU_QUOTA in told and values.cpu_quota != aims[Setting.CPU_QUOTA].found
        if is_raised:
            self._raised_in_systemd.add(path)
        elif path not in self._raised_in_systemd:
            told.discard(Setting.CPU_QUOTA)  # Only loans have changed it, and systemd never hears of those.
        if (unit := slice_name(path)) and told:
            await self._set_properties(path, unit, values, {key: aims[key] for key in told})
        if Setting.CPU_QUOTA in told and not is_raised:
            self._raised_in_systemd.discard(path)

    async def _set_properties(self, path: str, unit: str, values: Values, aims: dict[Setting, Aim]) -> None:
        """Whichever property changes, systemd writes all the slice's files, over what others have written directly."""
        self._being_told[path] = values.cpuset or EMPTY
        try:
            ours = self.held[path][Setting.CPUSET].ours if values.cpuset is not None else ()
            gives_way = bool(ours) and values.cpuset not in ours
            known = await self._host.systemd.limits(unit) if gives_way or self._others(path) else {}
            properties = {_PROPERTIES[key]: _property(key, values) for key in aims.keys() - _CPUSET}
            if values.cpuset is not None and values.cpuset in ours:
                unset = aims[Setting.CPUSET].release and values.cpuset == self._ledger.node.topology.present
                properties["AllowedCPUs"] = EMPTY if unset else values.cpuset
            elif known.get("AllowedCPUs") in ours:
                properties["AllowedCPUs"] = EMPTY  # Another agent has written the file, and systemd would undo that.
            others = self._others(path)
            if properties:
                await self._host.systemd.set_properties(unit, properties)
        finally:
            del self._being_told[path]
        # A file that now has what systemd had before was reset by our call. Any other change is somebody's new value.
        now = self._cgroups.read(at(path), [*others.settings(), Setting.CPU_PERIOD])
        changed = [(key, value) for key, value in others.items() if now.get(key) != value]
        self._set(path, [(key, value) for key, value in changed if _property(key, now) == known.get(_PROPERTIES[key])])

    def _others(self, path: str) -> Values:
        """Returns the values that systemd can reset, and that are neither ours nor the usual ones."""
        now = self._cgroups.read(at(path), [*_PROPERTIES, Setting.CPU_PERIOD])
        usual = replace(UNSET, cpu_quota=self._ledger.ancestors.kubelets_quota(path, now.cpu_period or DEFAULT_PERIOD))
        return now.only([key for key in _PROPERTIES.keys() - self.held.get(path, {}) if now.get(key) != usual.get(key)])


def _property(setting: Setting, values: Values) -> Value:
    amount = values.amount(setting)
    return _per_second(amount, values.cpu_period) if setting is Setting.CPU_QUOTA else amount


def _per_second(quota: int, period: int | None) -> int:
    """systemd keeps a quota only in whole percent of a CPU."""
    return UNLIMITED if quota == UNLIMITED else ceil_div(quota * 100, period or DEFAULT_PERIOD) * 10_000


def _writing(setting: Setting, aim: Aim, reading: Reading) -> Holding:
    """Returns a holding with each value that the file can have. It has several until systemd has been told."""
    now, ours = reading.kernel.get(setting), reading.held[setting].ours if setting in reading.held else ()
    holding = Holding(ours, aim.found)
    if now is None or (aim.release and aim.target == now and now not in ours):
        return holding  # The file has another agent's value, which stays theirs.
    if setting is Setting.CPU_QUOTA and isinstance(aim.target, int) and aim.target != UNLIMITED:
        period = reading.aims.get(Setting.CPU_PERIOD)
        rounded = _per_second(aim.target, period.found if period and isinstance(period.found, int) else None)
        holding = holding.writing(rounded // 10)
    return holding.writing(now, *aim.holding.ours)
