"""Finds values that somebody else has changed, and has them written again."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from runtimehook.engine.context import Context
from runtimehook.engine.guard import guard
from runtimehook.model.workload import State
from runtimehook.plan.slots import Slot

log = logging.getLogger(__name__)
_REPAIRS_IN_A_ROW = 3
_LONGEST_PAUSE = 32  # passes


@dataclass(slots=True)
class _Dispute:
    repairs: int = 0
    pause: int = 0


class Drift:
    def __init__(self, context: Context) -> None:
        self._context = context
        # Whatever differed at the last pass.
        self._disputes: dict[Slot | str, _Dispute] = {}

    @property
    def contested(self) -> int:
        return sum(dispute.repairs > _REPAIRS_IN_A_ROW for dispute in self._disputes.values())

    def check(self) -> None:
        context, earlier = self._context, self._disputes
        containers, ancestors = context.containers, context.ancestors
        self._disputes = {}

        def found(key: Slot | str, kind: str, about: dict[str, object], repair: Callable[[], None]) -> None:
            dispute = self._disputes[key] = earlier.get(key) or _Dispute()
            if dispute.pause:
                dispute.pause -= 1
                return
            dispute.repairs += 1
            context.counts.drift[kind] += 1
            if dispute.repairs > _REPAIRS_IN_A_ROW:
                dispute.pause = min(2 ** (dispute.repairs - _REPAIRS_IN_A_ROW), _LONGEST_PAUSE)
                log.warning("another writer keeps undoing a value; backing off", {**about, "passes": dispute.pause})
            else:
                log.info("drift found; repairing", about)
            repair()

        for slot in context.ledger.slots():
            if slot.run.state is State.RUNNING and slot.run.changed and containers.workers.at_rest(slot):
                with guard(slot.log_fields()):
                    if faults := containers.faults(slot):
                        about = {**slot.log_fields(), "settings": ",".join(faults)}
                        found(slot, "container", about, partial(containers.workers.mark, slot))
        for path in context.ledger.ancestors.paths() if context.reconciler.synced else ():
            with guard({"cgroup": path}):
                if ancestors.workers.at_rest(path) and (writes := ancestors.look(path)[1]):
                    about = {"cgroup": path, "settings": ",".join(sorted(writes.settings()))}
                    found(path, "ancestor", about, partial(ancestors.workers.mark, path))
