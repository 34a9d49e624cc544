"""Keeps each slot's claims on CPUs and on the memory budget, and the plans and sums that follow from them."""

import functools
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.node import Node
from runtimehook.model.quantity import UNLIMITED, amount_of
from runtimehook.model.settings import NOTHING, Limits, Setting, Settings, Values
from runtimehook.model.workload.bounds import MOST_CONTAINERS
from runtimehook.model.workload.pods import Container, Pod, Qos, State
from runtimehook.model.workload.resources import Resources
from runtimehook.plan.cpus.grants import Grants, Supply
from runtimehook.plan.cpus.placing import Claim
from runtimehook.plan.draft import Draft, Plan
from runtimehook.plan.entries import Sandbox, Slot
from runtimehook.plan.ledger.changes import GrantsChanged, IsolationChanged
from runtimehook.plan.ledger.feed import Feed, Guard
from runtimehook.plan.ledger.registry import Registry
from runtimehook.plan.pod.ancestors import Ancestors
from runtimehook.plan.pod.cpusets import carries_cpus, stays_shared
from runtimehook.plan.pod.resources import is_ephemeral, newly_shared, resources_of
from runtimehook.plan.settings.budget import Budget
from runtimehook.plan.settings.cpuset import claim_of, confinement, is_pod_wide
from runtimehook.plan.settings.isolation import Isolated, survey
from runtimehook.plan.settings.planning import failed_plan, memory_share, plan_of

Policy = Callable[[Pod, Container], Settings]

_FOLLOWS_POD = Plan(follows_pod=True)


class Planner:
    """Plans are worked out when they are asked for, and `review` discards those that a change may have outdated."""

    def __init__(self, registry: Registry, feed: Feed, guard: Guard) -> None:
        self._registry, self._feed, self._guard = registry, feed, guard
        self.ancestors = Ancestors(feed.ancestors)
        self.grants: Grants[Slot | Sandbox] = Grants()
        self.isolated = Isolated()
        self._budget: Budget[Slot] = Budget()
        self._supply = Supply()
        self._asking_isolation: set[Slot] = set()
        # The sandboxes whose needs of their ancestors must be summed again.
        self.dirty_sandboxes: set[Sandbox] = set()
        # The sandboxes to which a new config has not been applied yet.
        self.outdated: dict[Sandbox, None] = {}

    def configure(self, node: Node, limits: Limits, policy: Policy, gradually: bool) -> None:
        self.node, self.limits, self.policy = node, limits, policy
        self._budget.resize(amount_of(limits.memory_min_budget, node.memory or UNLIMITED))
        self.grants.configure(node, limits)
        self.outdated = dict.fromkeys(self._registry.sandboxes.values())
        holders = dict.fromkeys(slot.sandbox for slot in members(self.grants.held))
        self.review_outdated(holders if gradually else self.outdated)

    def review_outdated(self, sandboxes: Iterable[Sandbox]) -> None:
        due = [sandbox for sandbox in sandboxes if sandbox in self.outdated]
        for sandbox in due:
            del self.outdated[sandbox]
        self.review(slot for sandbox in due for slot in sandbox.slots.values())

    def plan(self, slot: Slot) -> Plan:
        """Returns what the container is given, or what it would be given if the mode were not observe."""
        if slot.plan is None and slot.sandbox.all_shared and not slot.settings.asks and not slot.finished:
            slot.plan = _FOLLOWS_POD  # a fast path for most containers
        elif slot.plan is None:
            draft = self.draft(slot, slot.settings, slot.run.container)
            draft.grant = self.grant(slot)
            if not slot.finished and (claim := claim_of(draft)) and not self.grants.meets(draft.grant, claim):
                draft.shortage = self.grants.shortage(holder_of(slot, slot.settings), claim)
            if self._supply.granted and not draft.grant:
                draft.pod_cpus = self._pod_cpus(slot)
            slot.plan = self._plan(slot, draft)
        return slot.plan

    def grant(self, slot: Slot) -> CpuSet:
        return self.grants.held.get(holder_of(slot, slot.settings), EMPTY)

    def claimed(self, slot: Slot) -> CpuSet:
        """Returns the container's grant, and during a resize also the CPUs to which a failure would return it."""
        return self.grants.claimed(holder_of(slot, slot.settings))

    def wanted(self, slot: Slot) -> Values:
        if not self.limits.enforce:
            return NOTHING
        plan = self.plan(slot)
        if plan.ceiling and (lent := min(slot.run.loan, plan.ceiling)) > plan.own_quota(slot.run.container):
            return replace(plan.values, cpu_quota=lent)
        return plan.values

    def draft(self, slot: Slot, settings: Settings, container: Container) -> Draft:
        sandbox, supply = slot.sandbox, self.grants.supply
        draft = Draft(settings, sandbox.pod, container, self.node, sandbox.placement, supply, repaired=sandbox.repaired)
        draft.starting_up, draft.follows_pod = slot.run.starting_up, sandbox.all_shared
        draft.found_cpus = slot.run.applied.found.cpuset or EMPTY
        return draft

    def dry_run(self, slot: Slot, settings: Settings, container: Container, inherited: CpuSet = EMPTY) -> Plan:
        """Returns the plan that a container would get, and changes nothing."""
        draft = self.draft(slot, settings, container)
        if claim := claim_of(draft):
            draft.grant = self.grants.offer(holder_of(slot, settings), claim, inherited).cpus
            draft.shortage = "" if draft.grant else self.grants.shortage(holder_of(slot, settings), claim)
        return self._plan(slot, draft)

    def settings_if(self, sandbox: Sandbox, container: Container) -> Settings:
        """Returns the settings that a new or resized container would have."""
        asked = self.policy(sandbox.pod, container)
        if not sandbox.account.shared:
            return asked
        return resources_of(sandbox, self.policy, container).limit(sandbox.pod, container.resources, asked)

    def claim(self, slot: Slot, settings: Settings | None = None) -> set[Slot]:
        """Renews a slot's claims on the memory budget and on CPUs. Returns the slots whose plans may change."""
        if slot.run.state is State.REFUSED:
            return set()
        pod, container = slot.sandbox.pod, slot.run.container
        slot.settings = settings or slot.sandbox.account.amounts.limit(
            pod, container.resources, self.policy(pod, container)
        )
        slot.run.starting_up &= Setting.STARTUP_CPU_QUOTA in slot.settings.asks
        draft, live = self.draft(slot, slot.settings, slot.run.container), slot.run.state.live
        present, pod_wide = self._registry.holds(slot), is_pod_wide(slot.settings)
        if present and Setting.CPU_ISOLATION in slot.settings.asks:
            self._asking_isolation.add(slot)
        else:
            self._asking_isolation.discard(slot)
        if present and pod_wide:
            self.grants.claim(slot.sandbox, self._claim_of_cores(slot.sandbox) or claim_of(draft))
            self.grants.hand_over(slot, slot.sandbox)
        elif present and not slot.finished:
            self.grants.claim(slot, claim_of(draft, live), confinement(draft))
        else:
            self.grants.release(slot)
        if self.grants.claims(slot.sandbox) and not any(
            is_pod_wide(one.settings) for one in slot.sandbox.slots.values()
        ):
            self.grants.release(slot.sandbox)
        share = None
        if live and Setting.MEMORY_MIN in slot.settings.asks:
            with self._guard(slot.log_fields()):
                share = memory_share(draft)
        if live and slot.run.progress.before_update is not None:
            share = self._budget.covering(slot, share)
        return {slot} | self._budget.claim(slot, share)

    def claim_all(self, slots: Iterable[Slot]) -> set[Slot]:
        """Renews these slots' claims. With pod-level resources, that can change every sibling's part too."""
        due = dict.fromkeys(slots)
        for sandbox in {slot.sandbox for slot in due if slot.sandbox.account.shared}:
            if self.refresh_resources(sandbox):
                due |= dict.fromkeys(sandbox.slots.values())
        return set().union(*map(self.claim, due))

    def review(self, slots: Iterable[Slot], already: Iterable[Slot] = ()) -> None:
        """Renews these slots' claims, and discards the plan of every container that this affects."""
        affected = {*already, *(self.claim_all(slots) if slots else ())}
        if moved := self.grants.settle():
            affected.update(members(moved))
        sandboxes = {slot.sandbox for slot in affected}
        self.dirty_sandboxes |= sandboxes
        for sandbox in sandboxes:
            affected.update(self._share_cpusets(sandbox))
        before, self._supply = self._supply, self.grants.supply
        if self._supply is not before and self._supply != before:
            # The shared pool affects only cpusets. No ancestor depends on those, so no sandbox is marked dirty.
            affected.update(filter(self._follows_supply, self._registry.slots()))
            self._feed.post(GrantsChanged())
        for slot in affected:
            slot.plan = None
            self._feed.pods.add(slot.sandbox.pod.id)
        self._feed.slots |= affected

    def roll_back(self, slot: Slot, before: Resources) -> set[Slot]:
        """Gives a container the resources and exactly the CPUs that it had before a resize."""
        slot.run.container = replace(slot.run.container, resources=before)
        affected = self.claim_all([slot])
        self.grants.abort(holder_of(slot, slot.settings))
        return affected

    def detect_shared(self, sandbox: Sandbox, container: Container | None = None, exited: Iterable[Slot] = ()) -> None:
        if shared := newly_shared(sandbox, self.grants.held, container, exited):
            sandbox.account.shared |= shared
            self.refresh_resources(sandbox)
            self.review(sandbox.slots.values())

    def refresh_resources(self, sandbox: Sandbox) -> bool:
        """Works out again what the pod pays for, and returns whether that has changed."""
        before, sandbox.account.amounts = sandbox.account.amounts, resources_of(sandbox, self.policy)
        return sandbox.account.amounts != before

    def update_ancestors(self) -> None:
        while self.dirty_sandboxes:
            sandbox = self.dirty_sandboxes.pop()
            live = {slot: self.wanted(slot) for slot in sandbox.slots.values() if slot.run.state.live}
            granted = CpuSet.union(map(self.grant, live)) if self._supply.granted else EMPTY
            may_lift = not granted or not any(_only_pod_bounds(slot, live[slot], granted) for slot in live)
            self.ancestors.update(
                sandbox, [(slot.run, wanted, self.plan(slot)) for slot, wanted in live.items()], may_lift
            )

    def update_isolated(self) -> None:
        if self._asking_isolation or self.isolated.cpus:
            grants = {slot: self.claimed(slot) for slot in self._asking_isolation if self.wanted(slot).cpu_isolation}
            if (isolated := survey(self.node, grants)) != self.isolated:
                self.isolated = isolated
                self._feed.post(IsolationChanged(), first=True)

    def _plan(self, slot: Slot, draft: Draft) -> Plan:
        if draft.settings.ignored_by:
            return Plan()
        with self._guard(slot.log_fields()):
            return plan_of(draft, functools.partial(self._budget.refusal, slot))
        return failed_plan(draft)

    def _claim_of_cores(self, sandbox: Sandbox) -> Claim | None:
        """Returns a claim for whole cores if any container that shares the pod's grant asks for them."""
        for slot in sandbox.slots.values():
            if Setting.WHOLE_CORES in slot.settings.asks and is_pod_wide(slot.settings) and slot.run.state.live:
                claim = claim_of(self.draft(slot, slot.settings, slot.run.container))
                if claim and claim.whole_cores:
                    return claim
        return None

    def _pod_cpus(self, slot: Slot) -> CpuSet:
        """Returns the pod's exclusive CPUs, if the container must run there because the pod pays for no others."""
        sandbox, ask = slot.sandbox, slot.settings.asks.get(Setting.CPUSET)
        if ask and (ask.wish or ask.refusal):
            return EMPTY
        if sandbox.account.amounts.all_exclusive:
            return self.grants.held[sandbox] if self.grants.met(sandbox) else EMPTY
        if sandbox.pod.qos is Qos.GUARANTEED and is_ephemeral(sandbox, slot.run.container):
            # A second container that names a partition's CPUs would end the partition.
            owners = (one for one in sandbox.slots.values() if self.grants.met(one))
            return CpuSet.union(self.grants.held[one] for one in owners if not self.plan(one).values.cpu_isolation)
        return EMPTY

    def _share_cpusets(self, sandbox: Sandbox) -> Iterable[Slot]:
        """Notes whether the pod's cgroup can stand for all its containers. Returns those to be planned again.

        Where it cannot, a change to one container can change the CPUs that the others inherit.
        """
        before, slots = sandbox.all_shared, sandbox.slots.values()
        all_shared = all(map(stays_shared, slots))
        sandbox.all_shared = all_shared and carries_cpus(self.node, sandbox)
        if all_shared and sandbox.all_shared == before:
            return ()
        return (slot for slot in slots if slot.run.state is not State.REFUSED)

    def _follows_supply(self, slot: Slot) -> bool:
        """Whether the container's plan can change with the shared pool."""
        follows_pod = slot.sandbox.all_shared and Setting.CPUSET not in slot.settings.asks
        return not follows_pod and slot.run.state is not State.REFUSED and not self.grants.met(slot)


def _only_pod_bounds(slot: Slot, wanted: Values, granted: CpuSet) -> bool:
    """Whether the pod's quota is the only thing that keeps this container within what the pod pays for."""
    if wanted.cpuset and wanted.cpuset <= granted:
        return False
    # A container with no limit may ask for any quota by annotation, so only a rule's quota counts as a bound.
    ask = slot.settings.asks.get(Setting.CPU_QUOTA)
    by_rule = ask is not None and not ask.capped and wanted.cpu_quota is not None
    unlimited = slot.run.container.resources.quota == UNLIMITED and not by_rule
    return unlimited or slot.sandbox.account.amounts.cpu_limit > 0


def holder_of(slot: Slot, settings: Settings) -> Slot | Sandbox:
    """Returns the holder of the grant on which the container runs: its own slot, or its sandbox."""
    return slot.sandbox if is_pod_wide(settings) else slot


def members(holders: Iterable[Slot | Sandbox]) -> list[Slot]:
    return [slot for holder in holders for slot in ([holder] if isinstance(holder, Slot) else holder.slots.values())]


def with_request(sandbox: Sandbox, container: Container) -> Container:
    """Returns the container with its memory request, as far as that is known."""
    if sandbox.requests is not None:
        unlisted = 0 if len(sandbox.requests) < MOST_CONTAINERS else None  # A list of that length may have been cut.
        return replace(container, memory_request=sandbox.requests.get(container.name, unlisted))
    if sandbox.pod.qos is Qos.BURSTABLE and is_ephemeral(sandbox, container):
        return replace(container, memory_request=0)
    earlier = sandbox.slots.get(container.name)
    return replace(container, memory_request=earlier.run.container.memory_request) if earlier else container
