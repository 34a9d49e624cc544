"""How the engine works with each kind of front end: how neighbours leave a grant, and how an update ends."""

from collections.abc import Iterable

from msgspec.structs import replace

from runtimehook.engine.calls import Frontend
from runtimehook.engine.controllers.cgroups import ContainerCgroups
from runtimehook.engine.workqueue import WorkQueue
from runtimehook.model.cpuset import CpuSet
from runtimehook.model.settings import Setting, Values
from runtimehook.model.workload import UNIFIED, Resources, State
from runtimehook.plan._updates import Phase
from runtimehook.plan.ledger import Ledger
from runtimehook.plan.slots import Sandbox, Slot

# The runtime applies a reply's updates one by one, and serves nobody else meanwhile.
_MOST_IN_REPLY = 32


class ProxyStrategy:
    """The strategy for the proxy and the hook server. The runtime serves our updates while kubelet's call waits."""

    # A create shows kubelet's `unified` keys.
    sees_unified = True
    # Our start handler runs before runc writes the container's quota.
    starts_before_runc = True

    def __init__(self, ledger: Ledger, cgroups: ContainerCgroups, updates: WorkQueue[Slot]) -> None:
        self._ledger, self._cgroups, self._updates = ledger, cgroups, updates

    def repairs_at_create(self, sandbox: Sandbox) -> bool:
        """Whether a create is the first chance to repair the sandbox's cgroup parent."""
        return False

    def moves_in_reply(self, grant: CpuSet, others: Iterable[tuple[Slot, CpuSet]]) -> dict[Slot, CpuSet]:
        """The neighbours whose new cpusets ride in the reply to the owner's create."""
        return {}

    async def evict(self, intruders: list[Slot]) -> None:
        """Moves these containers to their targets, at the start of a grant's owner."""
        for slot in intruders:
            self._updates.add(slot)
        await self.updated(intruders)

    async def updated(self, slots: list[Slot]) -> None:
        """Waits for our own updates to these containers."""
        await self._updates.settled(slots)
        while slots := [slot for slot in slots if self._updates.busy(slot)]:
            await self._updates.settled(slots)

    async def make_way(self, slot: Slot) -> None:
        """Waits until kubelet's update cannot overtake one of ours."""
        if slot.run.progress.writing:
            await self._updates.paused(slot)

    def is_echo(self, slot: Slot, asked: Resources) -> bool:
        """Whether an update is our own, come back through the runtime."""
        return False

    def overrides(self, slot: Slot, asked: Resources, offered: Values) -> bool:
        """Whether our values must be put into kubelet's update."""
        return bool(offered)

    def link_broke(self) -> None:
        """Called when events may have been missed. A proxy has nothing to do, since it still sees how its calls end."""


class NriStrategy(ProxyStrategy):
    """The strategy for NRI. The runtime holds a node-wide lock while it waits for us, so no update of ours can run."""

    sees_unified = False
    starts_before_runc = False

    def repairs_at_create(self, sandbox: Sandbox) -> bool:
        return not sandbox.slots

    def moves_in_reply(self, grant: CpuSet, others: Iterable[tuple[Slot, CpuSet]]) -> dict[Slot, CpuSet]:
        moves: dict[Slot, CpuSet] = {}
        for slot, cpus in others:
            run = slot.run
            free = run.state is State.RUNNING and not run.progress.stale and self._updates.at_rest(slot)
            if free and (run.sent.cpuset or grant) & grant and len(moves) < _MOST_IN_REPLY:
                moves[slot] = cpus
        return moves

    async def evict(self, intruders: list[Slot]) -> None:
        for slot in intruders:
            self._cgroups.write(slot, self._ledger.target(slot).only({Setting.CPUSET}), resend=True)
            self._updates.add(slot)

    async def updated(self, slots: list[Slot]) -> None:
        pass

    async def make_way(self, slot: Slot) -> None:
        pass

    def is_echo(self, slot: Slot, asked: Resources) -> bool:
        # Some runtimes drop `unified` on the way to us.
        own = slot.run.progress.own_update
        return own is not None and replace(asked, unified=own.unified) == own

    def overrides(self, slot: Slot, asked: Resources, offered: Values) -> bool:
        """containerd drops kubelet's swap limit from an update that we override, so we do that only where we must."""
        run = slot.run
        # Only kubelet's resizes state shares. They may carry `unified` keys that containerd 1.7 does not show us.
        hidden = bool(asked.cpu_shares and not asked.unified and offered.only(UNIFIED))
        unaided = (run.sent | asked.values()).only(offered.settings())
        return bool(offered) and (hidden or run.progress.stale or unaided != offered)

    def link_broke(self) -> None:
        self._ledger.lose_outcome([slot for slot in self._ledger.slots() if slot.run.progress.phase is not Phase.IDLE])


def strategy_for(
    frontend: Frontend, ledger: Ledger, cgroups: ContainerCgroups, updates: WorkQueue[Slot]
) -> ProxyStrategy:
    """Returns the strategy for this kind of front end."""
    return (NriStrategy if frontend.inside_runtime else ProxyStrategy)(ledger, cgroups, updates)


def no_grants(frontend: Frontend) -> str:
    """Why this front end can neither grant CPUs nor repair a cgroup parent; empty if it can."""
    return "" if frontend.sees_outcomes else f"exclusive CPUs are unsupported in {frontend.name} mode"
