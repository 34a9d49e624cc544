"""Finds values that somebody else has changed, and has them written again."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from runtimehook.engine.controllers.ancestors import AncestorWriter
from runtimehook.engine.controllers.cgroups import ContainerCgroups
from runtimehook.engine.guard import guard
from runtimehook.engine.workqueue import Workers, in_slices
from runtimehook.model.figures import Counts
from runtimehook.model.workload import State
from runtimehook.plan.ledger import Ledger
from runtimehook.plan.slots import Slot

log = logging.getLogger(__name__)
_REPAIRS_IN_A_ROW = 3
_LONGEST_PAUSE = 32  # passes


@dataclass(slots=True)
class _Dispute:
    repairs: int = 0
    pause: int = 0


class Drift:
    def __init__(
        self,
        ledger: Ledger,
        cgroups: ContainerCgroups,
        updates: Workers[Slot],
        ancestors: AncestorWriter,
        counts: Counts,
    ) -> None:
        self._ledger, self._cgroups, self._updates = ledger, cgroups, updates
        self._ancestors, self._counts = ancestors, counts
        # Whatever differed at the last pass.
        self._disputes: dict[Slot | str, _Dispute] = {}

    @property
    def contested(self) -> int:
        return sum(dispute.repairs > _REPAIRS_IN_A_ROW for dispute in self._disputes.values())

    async def check(self) -> None:
        ledger, ancestors, earlier = self._ledger, self._ancestors, self._disputes
        disputes: dict[Slot | str, _Dispute] = {}

        def found(key: Slot | str, kind: str, about: dict[str, object], repair: Callable[[], None]) -> None:
            dispute = disputes[key] = earlier.get(key) or _Dispute()
            if dispute.pause:
                dispute.pause -= 1
                return
            dispute.repairs += 1
            self._counts.drift[kind] += 1
            if dispute.repairs > _REPAIRS_IN_A_ROW:
                dispute.pause = min(2 ** (dispute.repairs - _REPAIRS_IN_A_ROW), _LONGEST_PAUSE)
                log.warning("another writer keeps undoing a value; backing off", {**about, "passes": dispute.pause})
            else:
                log.info("drift found; repairing", about)
            repair()

        async for slots in in_slices(ledger.slots()):
            for slot in slots:
                if slot.run.state is State.RUNNING and slot.run.changed and self._updates.at_rest(slot):
                    with guard(slot.log_fields()):
                        if faults := self._cgroups.faults(slot):
                            about = {**slot.log_fields(), "settings": ",".join(faults)}
                            found(slot, "container", about, partial(self._updates.mark, slot))
        async for paths in in_slices(ledger.ancestors.paths() if ledger.grants.is_open else ()):
            for path in paths:
                with guard({"cgroup": path}):
                    if ancestors.workers.at_rest(path) and (writes := ancestors.look(path)[1]):
                        about = {"cgroup": path, "settings": ",".join(sorted(writes.settings()))}
                        found(path, "ancestor", about, partial(ancestors.workers.mark, path))
        self._disputes = disputes
