"""The part of the ledger that admits a container when kubelet creates it, or refuses it."""

from collections.abc import Sequence

from msgspec.structs import replace

from runtimehook.model.cpuset import EMPTY
from runtimehook.model.errors import Refused, TooManyContainers
from runtimehook.model.settings import NOTHING, Settings
from runtimehook.model.workload.bounds import MOST_CONTAINERS
from runtimehook.model.workload.pods import Container, State
from runtimehook.plan.applied import Applied
from runtimehook.plan.draft import Plan
from runtimehook.plan.entries import Run, Sandbox, Slot
from runtimehook.plan.ledger.feed import Feed, publishing
from runtimehook.plan.ledger.planner import Planner, holder_of, members, with_request
from runtimehook.plan.ledger.registry import Registry
from runtimehook.plan.ledger.targets import to_send
from runtimehook.plan.phases import Phase, Progress, Step
from runtimehook.plan.pod.resources import is_ephemeral, newly_shared
from runtimehook.plan.preconditions import unmet
from runtimehook.plan.settings.cpuset import claim_of

_NEVER_RAN = (State.REFUSED, State.CREATING)


class Admission:
    def __init__(self, registry: Registry, planner: Planner, feed: Feed) -> None:
        self._registry, self._planner, self._grants, self._feed = registry, planner, planner.grants, feed

    def may_have_finished(self, sandbox: Sandbox, container: Container) -> list[Slot]:
        """Returns the siblings that may be finished init containers, and whose CPUs this create could reuse.

        CRI does not mark init containers. They have succeeded once a container with a new name is created. When kubelet
        runs all of a pod's containers again, no name is new. The sign is then a create of a name that has finished
        before, or of a container that the pod could not afford beside the others.
        """
        others = [slot for slot in sandbox.slots.values() if slot.name != container.name and not slot.finished]
        if not others or is_ephemeral(sandbox, container):
            return []  # kubectl debug can add a new name at any time
        if newly_shared(sandbox, self._grants.held, container, others):
            return [slot for slot in others if slot.run.state.live or self._planner.grant(slot)]
        own = sandbox.slots.get(container.name)
        begins = own is None or own.finished or own.run.state in _NEVER_RAN
        return [slot for slot in others if slot in self._grants.held] if begins else []

    def runs_short(self, sandbox: Sandbox, container: Container, settings: Settings) -> bool:
        """Whether a new container would wait for exclusive CPUs, or take them from another."""
        slot = sandbox.slots.get(container.name) or Slot(sandbox, Run(container, State.REFUSED))
        claim = claim_of(self._planner.draft(slot, settings, container))
        return claim is not None and not self._grants.fits(holder_of(slot, settings), claim)

    def has_idle_grant(self, beside: Sandbox) -> bool:
        """Whether another pod holds a grant for a container that has exited. That pod may already have been deleted."""
        return any(slot.sandbox is not beside and not slot.run.state.live for slot in members(self._grants.held))

    @publishing
    def admit(
        self,
        sandbox: Sandbox,
        container: Container,
        finished: Sequence[Slot] = (),
        described: bool = True,
        unread: Sequence[Slot] = (),
    ) -> Slot:
        """Admits a container that is being created, or raises Refused. A refusal takes nothing from any other pod.

        `finished` are the pod's init containers that have succeeded. `unread` are containers that have exited, and
        whose exit code the runtime has not given yet.
        """
        slot = sandbox.slots.get(container.name) or Slot(sandbox, Run(container, State.REFUSED))
        self._registry.mark_heard(slot)
        self._feed.hear(sandbox.pod.id)
        container = with_request(sandbox, container)
        for done in finished:
            done.finished = True
            sandbox.inherited |= self._grants.held.get(done, EMPTY)
            self._grants.release(done)
        if container.name not in sandbox.slots and len(sandbox.slots) >= MOST_CONTAINERS:
            self._make_room(sandbox, container, finished)
        if sandbox in self._planner.outdated:
            self._planner.review_outdated([sandbox])
        self._planner.detect_shared(sandbox, container, (one for one in sandbox.slots.values() if one not in unread))
        settings = self._planner.settings_if(sandbox, container)
        inherited = sandbox.inherited if slot.finished or slot.run.state in _NEVER_RAN else EMPTY
        if settings.require and self._planner.limits.enforce:
            self._refuse_unmet(slot, settings, self._planner.dry_run(slot, settings, container, inherited), finished)
        if slot.run.state not in _NEVER_RAN:
            slot.previous = slot.run
            self._grants.begin(slot)  # the create may fail, and then the earlier run keeps its CPUs
        self._registry.begin_run(slot, Run(container, State.CREATING))
        slot.run.progress, slot.run.described, slot.waiting_resize = Progress(Phase.CREATING), described, ""
        slot.first, slot.run.follows_report = slot.first or container.resources, True
        slot.run.starting_up, slot.run.writable_at_start = True, not described
        affected = self._planner.claim_all([slot]) if sandbox.account.shared else self._planner.claim(slot, settings)
        if self._grants.claims(holder := holder_of(slot, settings)):
            self._grants.serve(holder, inherited)
        self._planner.review(finished, affected)
        if wanted := self._planner.wanted(slot):
            # NRI cannot always edit a resize, and a burst in the spec would fail one that lowers the quota below it.
            # So there the start handler writes the burst.
            values = to_send(self._planner, slot)
            values = values if described else replace(values, cpu_burst=None)
            slot.run.applied = Applied(values, values, wanted.settings())
        return slot

    @publishing
    def refuse(self, slot: Slot, refusal: Refused) -> None:
        """Undoes `admit` for a create that we refuse after all, and keeps the reason."""
        container, settings = slot.run.container, slot.settings
        self.abandon(slot)
        if not self._registry.holds(slot):
            plan = Plan(NOTHING, self._planner.dry_run(slot, settings, container).outcomes)
            slot = Slot(slot.sandbox, Run(container, State.REFUSED), settings=settings, plan=plan)
            slot.sandbox.slots[slot.name] = slot
        self.hold_back(slot, refusal)

    @publishing
    def hold_back(self, slot: Slot, refusal: Refused) -> None:
        """Notes that an unmet required setting keeps the container from running."""
        slot.held_back = str(refusal)
        self._feed.pods.add(slot.sandbox.pod.id)

    @publishing
    def abandon(self, slot: Slot) -> None:
        """Undoes `admit` after the create has failed."""
        self._registry.mark_heard(slot)
        if slot.previous is None:
            self._registry.drop([slot])
            self._planner.review([slot])
            return
        self._registry.begin_run(slot, slot.previous)
        slot.previous = None
        self._planner.review((), self._planner.roll_back(slot, slot.run.container.resources))
        if slot.run.progress.phase is not Phase.IDLE and slot.run.state.live:
            # The earlier run's events arrived while the failed run had the slot.
            self._registry.step(slot, Step.OUTCOME_LOST)

    def _make_room(self, sandbox: Sandbox, container: Container, finished: Sequence[Slot]) -> None:
        """Forgets the oldest containers that neither run nor hold CPUs. Raises Refused if that is not enough."""
        idle = [one for one in sandbox.slots.values() if not one.run.state.live and one not in self._grants.held]
        self._registry.drop(forgotten := idle[: len(sandbox.slots) - MOST_CONTAINERS + 1])
        self._planner.review([*forgotten, *finished])
        full = len(sandbox.slots) >= MOST_CONTAINERS and self._planner.limits.enforce
        if full and not self._planner.policy(sandbox.pod, container).ignored_by:
            raise TooManyContainers(MOST_CONTAINERS)

    def _refuse_unmet(self, slot: Slot, settings: Settings, trial: Plan, finished: Sequence[Slot]) -> None:
        """Raises Refused if the plan that a new container would get lacks a required setting."""
        if reasons := unmet(settings.require, trial):
            if slot.run.state is State.REFUSED:
                slot.settings, slot.plan = settings, Plan(NOTHING, trial.outcomes)
                slot.sandbox.slots[slot.name] = slot
            self._planner.review(finished)
            refusal = Refused(reasons, {key: trial.outcomes[key].cause for key in reasons})
            self.hold_back(slot, refusal)
            raise refusal
