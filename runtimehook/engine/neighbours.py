"""Gets other containers off exclusive CPUs before their owner starts."""

from runtimehook.engine.context import Context
from runtimehook.model.cpuset import CpuSet
from runtimehook.model.settings import Setting, Values
from runtimehook.model.workload import Resources, State
from runtimehook.plan.slots import Slot

# The runtime applies a reply's updates one by one, and serves nobody else meanwhile.
_MOST_IN_REPLY = 32
# A container that has not passed its own barrier yet will get its cpuset there.
_PAST_BARRIER = (State.STARTING, State.RUNNING)


def _others(context: Context, owner: Slot) -> list[tuple[Slot, CpuSet]]:
    """Those who must keep off the owner's CPUs, and where they belong."""
    ledger = context.ledger
    grant = ledger.grant(owner)
    if not grant or not ledger.limits.enforce:
        return []
    started = (slot for slot in ledger.slots() if slot is not owner and slot.run.state in _PAST_BARRIER)
    return [(slot, cpus) for slot in started if (cpus := ledger.wanted(slot).cpuset) and not cpus & grant]


def intruders(context: Context, owner: Slot) -> list[Slot]:
    """Those who can still run on the owner's CPUs, by the kernel's word wherever that can be had."""
    grant, cgroups = context.ledger.grant(owner), context.host.cgroups

    def intrudes(slot: Slot) -> bool:
        run = slot.run
        if run.arriving and run.arriving & grant:
            return True
        if run.cgroup is None:
            return run.stale or bool((run.sent.cpuset or grant) & grant)
        cpus = cgroups.read(run.cgroup, [Setting.CPUSET]).cpuset
        return bool(cpus & grant) if cpus else cgroups.exists(run.cgroup)

    return [slot for slot, _ in _others(context, owner) if intrudes(slot)]


def narrow_in_reply(context: Context, owner: Slot) -> dict[str, Resources]:
    """The moves that ride in an NRI create reply. Our own writes keep off those containers until `replied`."""
    workers, grant, moved = context.containers.workers, context.ledger.grant(owner), owner.run.moved
    for slot, cpus in _others(context, owner):
        run = slot.run
        free = run.state is State.RUNNING and not (run.stale or workers.busy(slot) or workers.held(slot))
        if free and (run.sent.cpuset or grant) & grant and len(moved) < _MOST_IN_REPLY:
            context.ledger.note_changing(slot)
            context.hold(slot, owner)
            run.stale = True
            moved.append((slot, run, cpus))
    return {run.id: Resources(cpuset_cpus=str(cpus)) for _, run, cpus in moved}


def replied(context: Context, owner: Slot, applied: bool) -> None:
    """The runtime is told to ignore a move that fails, so the read-back that follows has the last word."""
    while owner.run.moved:
        slot, run, cpus = owner.run.moved.pop()
        if applied and slot.run is run:
            run.stale = False
            context.ledger.note_sent(slot, Values(cpuset=cpus))
        context.containers.workers.release(slot, owner)


async def leave(context: Context, owner: Slot) -> None:
    """Returns when the others have left, or all has been tried."""
    containers = context.containers
    for last_try in (False, True):
        for slot in (left := intruders(context, owner)):
            if context.frontend.inside_runtime:
                # The runtime runs no update until we have answered. One follows, so that systemd keeps the value.
                containers.write_file(slot, context.ledger.target(slot).only({Setting.CPUSET}))
                slot.run.stale = True
            containers.workers.mark(slot)
        while left and not context.frontend.inside_runtime:
            await containers.workers.settled(left)
            left = [slot for slot in intruders(context, owner) if containers.workers.busy(slot)]
        if last_try or not intruders(context, owner):
            return
        await context.reconciler.run_once()  # one that cannot be moved has most likely just exited
