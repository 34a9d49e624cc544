"""Finds values that somebody else has changed, and has them written again."""

import logging
from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct

from runtimehook.engine.controllers.cgroups import ContainerCgroups
from runtimehook.engine.controllers.slices import SliceWriter
from runtimehook.engine.guard import guard
from runtimehook.engine.workqueue import WorkQueue, in_slices
from runtimehook.model.figures import Counts
from runtimehook.model.settings import Setting
from runtimehook.model.workload.pods import State
from runtimehook.plan.entries import Slot
from runtimehook.plan.ledger.ledger import Ledger

log = logging.getLogger(__name__)
_REPAIRS_IN_A_ROW = 3
_QUOTA, _CPUSET, _LOANS_AT_ONCE = {Setting.CPU_QUOTA}, {Setting.CPUSET}, 8
_LONGEST_PAUSE = 32  # This is counted in drift checks.


class _Conflict(Struct):
    """Counts how often in a row one cgroup has been repaired, and how many checks to skip before the next repair."""

    repairs: int = 0
    pause: int = 0
    faults: Mapping[Setting, str] = {}


class DriftDetector:
    """Compares the kernel with the ledger at each resync, and queues each cgroup that differs for its writer."""

    def __init__(
        self, ledger: Ledger, cgroups: ContainerCgroups, updates: WorkQueue[Slot], slices: SliceWriter, counts: Counts
    ) -> None:
        self._ledger, self._cgroups, self._updates, self._slices, self._counts = (
            ledger,
            cgroups,
            updates,
            slices,
            counts,
        )
        self._conflicts: dict[Slot | str, _Conflict] = {}
        self._checks = 0

    @property
    def contested(self) -> int:
        """The number of cgroups in which another writer keeps undoing our values."""
        return sum(conflict.repairs > _REPAIRS_IN_A_ROW for conflict in self._conflicts.values())

    @property
    def found(self) -> Collection[Slot | str]:
        """The containers and ancestor paths that differed at the last check."""
        return self._conflicts.keys()

    def undone(self, slot: Slot) -> Mapping[Setting, str]:
        """The container's settings that another writer keeps undoing, each with what the kernel showed."""
        conflict = self._conflicts.get(slot)
        return conflict.faults if conflict and conflict.repairs > _REPAIRS_IN_A_ROW else {}

    async def check(self) -> None:
        self._slices.flush()
        paths, slots = self._slices.paths() if self._ledger.grants.is_open else set(), set(self._ledger.slots())
        self._conflicts = {key: one for key, one in self._conflicts.items() if key in paths or key in slots}
        skipped, lent_pods = self._loans_to_skip(), set[str]()
        if skipped:
            slots -= skipped
            pods = {slot.sandbox.cgroup for slot in skipped} - {slot.sandbox.cgroup for slot in slots}
            lent_pods = {path for path in pods if self._slices.held.get(path, {}).keys() - _CPUSET == _QUOTA}
            paths -= lent_pods - self._slices.cpusets.keys()
        # The pods' cgroups come first, because a container may only have inherited a wrong cpuset.
        async for some in in_slices(paths):
            for path in some:
                with guard({"cgroup": path}):
                    self._check_slice(path, only_cpuset=path in lent_pods)
        async for others in in_slices(slots):
            self.check_containers(others)

    def _loans_to_skip(self) -> set[Slot]:
        """One rule lends to a whole node, and a reload of systemd resets all loans at once. So a few stand for all."""
        lent = [slot for slot in self._ledger.slots() if slot.run.loan and slot.run.applied.changed == _QUOTA]
        self._checks, turns = self._checks + 1, len(lent) // _LOANS_AT_ONCE + 1
        due = lent[self._checks % turns :: turns]
        if self._conflicts or turns == 1 or any(map(self._cgroups.faults, due)):
            return set()
        return set(lent).difference(due)

    def check_containers(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            faults = {}
            if slot.run.state is State.RUNNING and slot.run.applied.changed and self._updates.at_rest(slot):
                with guard(slot.log_fields()):
                    faults = self._cgroups.faults(slot)
            kind = "partition" if Setting.CPU_ISOLATION in faults else "container"
            if self._must_repair(slot, kind, faults) or slot.run.update_may_land:
                # An update may have landed after its call was cut off, so the runtime describes the container first.
                self._ledger.doubt([slot])
                self._updates.add(slot)

    def _check_slice(self, path: str, only_cpuset: bool) -> None:
        if not self._slices.queue.at_rest(path):
            self._conflicts.pop(path, None)
            return
        reading = self._slices.read(path, only_cpuset)
        drifted = dict.fromkeys(reading.writes if reading else (), "")
        # Without drift, the writer may still have to forget a cgroup that has gone, or give way to another agent.
        if self._must_repair(path, "ancestor", drifted) or (not drifted and (not reading or reading.unsettled)):
            self._slices.write(path)

    def _must_repair(self, key: Slot | str, kind: str, faults: Mapping[Setting, str]) -> bool:
        """Counts the drift, and returns whether to repair it now. Another writer that insists is not fought."""
        if not faults:
            self._conflicts.pop(key, None)
            return False
        conflict = self._conflicts.setdefault(key, _Conflict())
        conflict.faults = faults
        if conflict.pause:
            conflict.pause -= 1
            return False
        conflict.repairs += 1
        self._counts.drift[kind] += 1
        about = {
            **(key.log_fields() if isinstance(key, Slot) else {"cgroup": key}),
            "settings": ",".join(sorted(faults)),
        }
        if conflict.repairs > _REPAIRS_IN_A_ROW:
            conflict.pause = min(2 ** (conflict.repairs - _REPAIRS_IN_A_ROW), _LONGEST_PAUSE)
            log.warning("another writer keeps undoing a value; backing off", {**about, "passes": conflict.pause})
        else:
            log.info("drift found; repairing", about)
        return True
