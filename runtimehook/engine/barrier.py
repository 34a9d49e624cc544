"""What must be in place before a container's first instruction."""

from contextlib import suppress

from runtimehook.engine import neighbours
from runtimehook.engine.context import Context
from runtimehook.engine.workers import within
from runtimehook.host.locate import ProcessGone
from runtimehook.model.node import NOT_ON_HOST
from runtimehook.model.settings import PROTECTIONS, Setting, show
from runtimehook.plan.slots import Slot

_CPUSETS = frozenset({Setting.CPUSET, Setting.CPUSET_MEMS})


async def prepare(context: Context, slot: Slot, pid: int, deadline: float) -> dict[Setting, str]:
    """Waits, until the deadline at most, and returns what does not hold then."""
    ledger, containers, ancestors, sandbox = context.ledger, context.containers, context.ancestors, slot.sandbox
    if pid and sandbox.placement != NOT_ON_HOST:
        with suppress(ProcessGone):
            containers.locate(slot, pid)
        context.flush()
    wanted = ledger.wanted(slot)
    # Other pods keep adding to shared ancestors; this start answers only for what was needed when it began.
    needed = ancestors.needs(sandbox, wanted)
    await within(deadline, _wait(context, slot))

    unmet = {}
    if sandbox.placement is None:
        unmet = {setting: "the pod's cgroup has not been found" for setting in PROTECTIONS if wanted.get(setting)}
    for (path, setting), (held, need) in ancestors.needs(sandbox, wanted).items():
        if held < min(need, needed.get((path, setting), (0, need))[1]):
            unmet[setting] = f"not in effect: {path} holds {show(setting, held)}, not {show(setting, need)}"
    if left := neighbours.intruders(context, slot):
        unmet[Setting.CPUSET] = (
            f"CPU {ledger.grant(slot)} is not exclusive yet: {len(left)} other container(s) have not left"
        )
    return unmet | _check_own(context, slot)


async def _wait(context: Context, slot: Slot) -> None:
    containers, ancestors = context.containers.workers, context.ancestors
    await ancestors.workers.settled(ancestors.above(slot.sandbox, context.ledger.wanted(slot)))
    await neighbours.leave(context, slot)
    if not context.frontend.inside_runtime:
        await containers.settled([slot])
        while containers.busy(slot):
            await containers.settled([slot])


def _check_own(context: Context, slot: Slot) -> dict[Setting, str]:
    containers, run, target = context.containers, slot.run, context.ledger.target(slot)
    if run.cgroup is None:
        unsent = (setting for setting, value in target.items() if run.sent.get(setting) != value)
        return {setting: run.problems.get(setting, "the runtime has not taken it yet") for setting in unsent}
    # Between runc's create and RUNNING, an update changes only the spec. The file is the only way in.
    if stale := containers.faults(slot).keys() & _CPUSETS:
        containers.write_file(slot, target.only(stale))
        run.stale = True
    containers.write_v1_burst(slot)
    return containers.faults(slot)
