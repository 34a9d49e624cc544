"""Gets other containers off exclusive CPUs before their owner starts."""

from runtimehook.engine.handlers.frontends import ProxyStrategy
from runtimehook.engine.sync.relist import Relister
from runtimehook.host.cgroups import Cgroups
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.settings import Setting
from runtimehook.model.workload import Resources, State
from runtimehook.plan.ledger import Ledger
from runtimehook.plan.slots import Slot

# A container that has not started yet needs no move, because the start handler will give it its cpuset.
_PAST_BARRIER = (State.STARTING, State.RUNNING)


class Neighbours:
    """Moves other containers off a new owner's exclusive CPUs, and checks that they have left."""

    def __init__(self, ledger: Ledger, cgroups: Cgroups, strategy: ProxyStrategy, relister: Relister) -> None:
        self._ledger, self._cgroups, self._strategy, self._relister = ledger, cgroups, strategy, relister

    def move_in_reply(self, owner: Slot) -> dict[str, Resources]:
        """The updates that ride in the reply to the owner's create, by container id."""
        if not (grant := self._grant(owner)) or (owner.run.sent.cpu_isolation and self._ledger.node.partitions):
            return {}
        moves = self._strategy.moves_in_reply(grant, self._others(owner))
        if moves:
            self._ledger.begin_moves(owner, moves)
        return {slot.run.id: Resources(cpuset_cpus=str(cpus)) for slot, cpus in moves.items()}

    async def leave(self, owner: Slot) -> None:
        """Returns when the others have left, or all has been tried."""
        if not self._grant(owner):
            return
        await self._relister.catch_up()
        await self._strategy.evict(self._intruders(owner))
        if self._intruders(owner):
            await self._relister.run_once()  # one that cannot be moved has most likely just exited
            await self._strategy.evict(self._intruders(owner))

    def obstacle(self, owner: Slot) -> str:
        """Why the owner's CPUs are not exclusive; empty if they are."""
        if not (grant := self._grant(owner)):
            return ""
        if not self._relister.in_step:
            return f"CPU {grant} is not exclusive yet: the runtime has not listed its containers since it reconnected"
        left = self._intruders(owner)
        return f"CPU {grant} is not exclusive yet: {len(left)} other container(s) have not left" if left else ""

    def _grant(self, owner: Slot) -> CpuSet:
        return self._ledger.grant(owner) if self._ledger.limits.enforce else EMPTY

    def _others(self, owner: Slot) -> list[tuple[Slot, CpuSet]]:
        """Returns the containers that must keep off the owner's CPUs, each with the cpuset that it should have."""
        ledger, grant = self._ledger, self._grant(owner)
        if not grant:
            return []
        # When a partition begins, the kernel moves every other pod off it.
        partition = grant <= ledger.isolated.starting.get(owner.sandbox, EMPTY)
        slots = owner.sandbox.slots.values() if partition else ledger.slots()
        started = (slot for slot in slots if slot is not owner and slot.run.state in _PAST_BARRIER)
        return [(slot, cpus) for slot in started if (cpus := ledger.wanted(slot).cpuset) and not cpus & grant]

    def _intruders(self, owner: Slot) -> list[Slot]:
        """Returns the containers that can still run on the owner's CPUs, going by their cgroups where possible."""
        grant = self._grant(owner)

        def intrudes(slot: Slot) -> bool:
            run = slot.run
            if run.progress.arriving & grant:
                return True
            if (
                self._strategy.starts_before_runc
                and self._ledger.plan(slot).elastic
                and (run.sent.cpuset or grant) & grant
            ):
                return True  # its pool has narrowed it in the kernel alone, and systemd may undo that
            if run.cgroup is None:
                return run.progress.stale or bool((run.sent.cpuset or grant) & grant)
            cpus = self._cgroups.read(run.cgroup, [Setting.CPUSET]).cpuset
            return bool(cpus & grant) if cpus else self._cgroups.exists(run.cgroup)

        return [slot for slot, _ in self._others(owner) if intrudes(slot)]
