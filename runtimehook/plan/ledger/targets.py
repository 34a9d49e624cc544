"""What the kernel and the runtime's spec should show for a container and for its pod. Nothing here changes an entry."""

from msgspec.structs import replace

from runtimehook.model.cpuset import CpuSet
from runtimehook.model.settings import Values
from runtimehook.model.workload.pods import State
from runtimehook.plan.entries import Sandbox, Slot
from runtimehook.plan.ledger.planner import Planner
from runtimehook.plan.pod.cpusets import PodNeed, carries_cpus
from runtimehook.plan.settings.cpuset import shared_pool, usable_cpus
from runtimehook.plan.settings.planning import kubelet_values


def target(planner: Planner, slot: Slot) -> Values:
    """Returns what the kernel should show: our values, and kubelet's wherever ours are no longer wanted."""
    applied, values = slot.run.applied, planner.wanted(slot)
    if given_back := applied.changed - values.settings():
        values = (kubelet_values(planner.node, slot) | applied.found).only(given_back) | values
    if not planner.grants.is_open and values.cpuset and applied.sent.cpuset:
        # A cpuset may only shrink for now: any other CPU may be granted to a container that we have not read yet.
        return replace(values, cpuset=values.cpuset & applied.sent.cpuset or applied.sent.cpuset)
    return values


def to_send(planner: Planner, slot: Slot) -> Values:
    """Returns the target for the runtime's spec, without a cpuset that the container can inherit from its pod."""
    values, sandbox = _without_passing_quota(planner, slot, target(planner, slot)), slot.sandbox
    if not values.cpuset or slot.run.applied.in_spec.cpuset or not carries_cpus(planner.node, sandbox):
        return values
    wanted = planner.wanted(slot).cpuset
    shared = wanted == _shared_pool(planner, sandbox) and not planner.plan(slot).pool and planner.grants.is_open
    inherits = not wanted or (shared and pod_need(planner, sandbox)[:2] == (wanted, True))
    return replace(values, cpuset=None) if inherits else values


def _without_passing_quota(planner: Planner, slot: Slot, values: Values) -> Values:
    """kubelet copies the spec's quota into the container's status, which a ResourceQuota counts.

    So a loan never goes there, and a start-up quota only where the first instruction could not otherwise have it.
    """
    run, plan = slot.run, planner.plan(slot)
    by_file = plan.has_startup_quota and (run.writable_at_start or run.state is State.RUNNING)
    if not (planner.limits.enforce and (by_file or (plan.ceiling and run.loan))):
        return values
    kubelets = run.container.resources.quota if run.applied.in_spec.cpu_quota else None
    return replace(values, cpu_quota=plan.usual_quota or kubelets)


def cpus(planner: Planner, slot: Slot) -> CpuSet | None:
    """Returns the CPUs that we keep the container on, by its own cpuset or its pod's; None if we set none."""
    if planner.limits.enforce and planner.plan(slot).follows_pod:
        return _shared_pool(planner, slot.sandbox) if planner.grants.supply.closed else None
    return planner.wanted(slot).cpuset


def pod_need(planner: Planner, sandbox: Sandbox) -> PodNeed:
    """A container that has exited counts if it keeps a grant for its restart, or if no other runs."""
    node, grants = planner.node, planner.grants
    usable, carries = usable_cpus(node, sandbox.placement), carries_cpus(node, sandbox)
    if carries and planner.limits.enforce and (closed := grants.supply.closed) and _only_follows(planner, sandbox):
        # This is a fast path for most pods, since each grant asks for the need of every one.
        return PodNeed(shared_pool(node.topology, usable, closed), True, usable, True)
    slots = [slot for slot in sandbox.slots.values() if slot.run.state.live or planner.grant(slot)]
    sets = [cpus(planner, slot) for slot in slots or sandbox.slots.values()]
    # Until the runtime accepts a resize, the container stays on the CPUs that it had.
    resizing = map(planner.claimed, slots) if planner.limits.enforce and grants.supply.granted else ()
    pinned = (slot.run.container.resources.values().cpuset for slot in slots if slot.run.container.pinned)
    named = CpuSet.union(filter(None, (*sets, *resizing, *pinned)))
    return PodNeed(named, carries and bool(sets) and all(sets), usable, carries)


def _only_follows(planner: Planner, sandbox: Sandbox) -> bool:
    """Whether the pod has containers, and all of them take their CPUs from its cgroup."""
    for slot in sandbox.slots.values():
        if not (slot.plan or planner.plan(slot)).follows_pod or planner.grants.claimed(slot).bits:
            return False
    return bool(sandbox.slots)


def _shared_pool(planner: Planner, sandbox: Sandbox) -> CpuSet:
    node = planner.node
    return shared_pool(node.topology, usable_cpus(node, sandbox.placement), planner.grants.supply.closed)
