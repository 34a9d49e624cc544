"""Restores kubelet's values on every container and ancestor cgroup, at an uninstall, when no daemon is running."""

import asyncio
import logging
from contextlib import suppress
from functools import partial

from runtimehook.clients.cri import NotFound, Runtime, RuntimeFailure
from runtimehook.engine.calls import Deadlines, Frontend
from runtimehook.engine.core import Engine
from runtimehook.engine.wiring import Wiring
from runtimehook.host.machine import Host
from runtimehook.model.errors import InvalidValue
from runtimehook.model.records import Stamp, decode
from runtimehook.model.settings import UNSET
from runtimehook.plan.entries import Slot
from runtimehook.plan.settings.planning import kubelet_values
from runtimehook.store.config_file import DEFAULT_PATH, ObservingFile
from runtimehook.store.records import RecordStore

log = logging.getLogger(__name__)
_FRONTEND = Frontend("uninstall", Deadlines(0, 0, 0))
_ROUNDS = 3


async def any_stamp_holds(runtime: Runtime) -> bool:
    """Whether the spec of a live container still has a value that its stamp says we put there."""
    for listed in (await runtime.list()).containers:
        with suppress(NotFound, InvalidValue):
            if listed.state.live and (seen := await runtime.container(listed.id)).stamp:
                stamp, spec = decode(seen.stamp, Stamp), seen.spec.values()
                kubelets = UNSET | stamp.original.values()
                if any(spec.get(key) == ours and ours != kubelets.get(key) for key, ours in stamp.values.items()):
                    return True
    return False


async def give_back(host: Host, runtime: Runtime, store: RecordStore) -> tuple[list[str], list[str]]:
    """Runs an engine in `mode: observe`, and then takes our values out of the runtime's specs.

    Returns what it could not restore, whose records are kept, and the pods whose specs still have values of ours.
    """
    engine = Engine(_FRONTEND, host, runtime, ObservingFile(DEFAULT_PATH), store)
    running = asyncio.create_task(engine.run(interval=0))
    try:
        for _ in range(_ROUNDS):
            engine.reload()
            await engine.idle()
            if not (left := _left(engine)):
                break
    finally:
        running.cancel()
        await asyncio.wait([running])
    if engine.unready or not (parts := engine.context):
        return left, []
    restored = [slot for slot in parts.ledger.slots() if slot.run.state.live and not parts.ledger.still_changed(slot)]
    return left, sorted({str(slot.sandbox.pod) for slot in restored if not await _mend_spec(parts, runtime, slot)})


async def _mend_spec(parts: Wiring, runtime: Runtime, slot: Slot) -> bool:
    """Returns whether the spec is now free of our values. A resize or a reload of systemd would bring those back."""
    if not (ours := slot.run.applied.in_spec):
        return True
    try:
        seen, kubelets = await runtime.container(slot.run.id), kubelet_values(parts.ledger.node, slot)
        spec = seen.spec.values()
        stale = kubelets.only([key for key, value in ours.items() if spec.get(key) == value != kubelets.get(key)])
        if stale and seen.maybe_hooked:
            return not seen.state.live
        update = partial(runtime.update, seen.id, parts.cgroups.patch(slot, stale))
        await parts.door.hand_over(slot, update if stale else None)
    except NotFound:
        pass
    except (RuntimeFailure, OSError) as error:
        log.warning("cannot restore the spec of %s/%s: %s", slot.sandbox.pod, slot.name, error)
        return False
    return True


def _left(engine: Engine) -> list[str]:
    if engine.unready or engine.context is None:
        return [engine.unready]
    ledger = engine.context.ledger
    changed = (slot for slot in ledger.slots() if slot.run.state.live and ledger.still_changed(slot))
    containers = [f"{slot.sandbox.pod}/{slot.name}" for slot in changed]
    return [*containers, *sorted(engine.context.slices.held), *engine.context.isolator.left]
