"""What the daemon takes from a pod's API object, and what it publishes. Pure functions of the ledger."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from runtimehook.model._cluster import ApiPod, Condition
from runtimehook.model.cpuset import CpuSet
from runtimehook.model.errors import printable
from runtimehook.model.settings import Setting, annotation_name
from runtimehook.model.workload import STAMP_KEY, Pod, State, split_annotation
from runtimehook.plan._preconditions import PRECONDITIONS
from runtimehook.plan.ledger import Ledger
from runtimehook.plan.slots import Sandbox, Slot

_LONGEST_MESSAGE = 1024
NOTHING_ASKED = Condition(True, "NothingAsked", "no rule, annotation or resource asks for anything")
# The part of `Grants.shortage` that other pods change.
_LIVE_COUNTS = re.compile(r"(?<=, )\d+ free: of (\d+) online, \d+ granted,")


def without_live_counts(message: str) -> str:
    """Removes the counts that change with every grant, since each would cost an API write for each waiting pod."""
    return _LIVE_COUNTS.sub(r"too few are free: of \1 online,", message)


def merged(pod: Pod, found: ApiPod) -> Pod:
    """Returns the runtime's pod with what the pod watch knows of it.

    A static pod keeps its own labels and annotations, because editing its mirror pod changes nothing in Kubernetes.
    """
    pod = replace(pod, watched=True, priority_class=found.priority_class, exclusive_cpus=found.exclusive_cpus)
    if found.uid != found.api_uid:
        return pod
    pod = replace(pod, pod_level=found.pod_level, shared_resources=found.shared_resources)
    kubelets = {key: value for key, value in pod.labels.items() if key.startswith("io.kubernetes.pod.")}
    # A forged stamp is known by the annotation that the sandbox was made with, so that one must stay.
    annotations = {key: value for key, value in found.annotations.items() if key != STAMP_KEY}
    annotations |= {key: value for key, value in pod.annotations.items() if key == STAMP_KEY}
    return replace(pod, labels=found.labels | kubelets, annotations=annotations)


def to_advertise(ledger: Ledger, pods: Iterable[ApiPod]) -> int | None:
    """Returns the node's capacity in the extended resource, or None to withdraw the resource.

    A grant counts as free if a pod that names the resource would preempt it. Otherwise that pod would stay Pending.

    At each restart kubelet admits its pods afresh, and fails those that exceed the capacity. It ignores a resource that
    the node does not have. So the capacity is never below what the node's pods request, and never 0.
    """
    node = ledger.node
    if node.no_grants or node.kubelet.static_cpu_policy or Setting.CPUSET in node.unsupported:
        return None
    yielding, paid_for = ledger.grants.yielding(), 0
    for sandbox in ledger.sandboxes.values():
        if named := sum(sandbox.pod.exclusive_cpus.values()):
            paid_for += min(named, len(CpuSet.union(map(ledger.claimed, sandbox.slots.values())) - yielding))
    requested = sum(pod.scheduled_cpus for pod in pods if not pod.ended)
    return max(ledger.grants.free_count(yielding) + paid_for, requested) or None


def applied(ledger: Ledger, sandbox: Sandbox, found: ApiPod) -> Condition | None:
    """Returns the pod's Applied condition, or None if it is too early to say and the present one should stay."""
    slots = [slot for slot in sandbox.slots.values() if not slot.finished and _matters(slot, found)]
    asking = [slot for slot in slots if slot.settings.asks]
    if asking and not ledger.limits.enforce:
        return Condition(False, "Observing", "the node is in observe mode, and applies nothing")
    if failure := _first_failure(ledger, asking):
        return failure
    if not {slot.name for slot in slots if slot.run.state in (State.RUNNING, State.EXITED)} >= set(found.lasting):
        return None
    return _unused(ledger, slots) or _success(ledger, asking)


def _success(ledger: Ledger, asking: list[Slot]) -> Condition | None:
    """Returns None until every running container's settings have been read back from the kernel."""
    if not asking:
        return NOTHING_ASKED
    if any(slot.run.state.live and slot.run.verified != ledger.wanted(slot) for slot in asking):
        return None
    lines = [f"{slot.name}: {text}" for slot in asking if (text := ledger.plan(slot).summary())]
    return _condition(True, "Applied", lines or ["nothing that was asked applies to its containers"])


def _unused(ledger: Ledger, slots: list[Slot]) -> Condition | None:
    """Reports annotations that had no effect, although nothing was refused.

    A readiness gate must not pass a pod whose author wrongly believes that it is pinned.
    """
    if warnings := {warning for slot in slots for warning in slot.settings.warnings}:
        return _condition(False, "AnnotationNotUsed", list(warnings))
    if lines := [f"{slot.name}: ignored by {slot.settings.ignored_by}" for slot in slots if _asks_in_vain(slot)]:
        return _condition(False, "Ignored", lines)
    # A sidecar with a fractional request is passed over, which is fine as long as some container is pinned.
    asking = {
        slot: ledger.plan(slot).outcomes[Setting.CPUSET] for slot in slots if Setting.CPUSET in slot.settings.asks
    }
    if asking and all(outcome.state == "skipped" for outcome in asking.values()):
        return _condition(False, "Refused", [f"{slot.name}: cpuset: {one.reason}" for slot, one in asking.items()])
    return None


def _asks_in_vain(slot: Slot) -> bool:
    """Whether an ignored container asks for something, or its pod does and all of its containers are ignored."""
    pod, others = slot.sandbox.pod, slot.sandbox.slots.values()
    if not slot.settings.ignored_by:
        return False
    whose = {parts[1] for parts in map(split_annotation, pod.annotations) if parts}
    by_pod = None in whose and all(one.settings.ignored_by for one in others)
    return by_pod or slot.name in whose or slot.name in pod.exclusive_cpus


def _matters(slot: Slot, found: ApiPod) -> bool:
    """Whether the container counts for the condition.

    An init container counts only while `require` keeps it, and so the pod, from running. An ephemeral one never does.
    """
    return slot.name in found.lasting or (bool(slot.held_back) and not slot.sandbox.slots.keys() >= set(found.lasting))


def _first_failure(ledger: Ledger, slots: list[Slot]) -> Condition | None:
    """Reports the containers that `require` keeps from running, or else the first precondition that a setting fails."""
    if lines := [f"{slot.name}: {slot.held_back}" for slot in slots if slot.held_back]:
        return _condition(False, "HeldBack", lines)
    for reason, check in PRECONDITIONS.items():
        for slot in slots:
            failed = check(ledger.plan(slot), slot.run.problems if slot.run.state is State.RUNNING else {})
            if words := [f"{annotation_name(key)}: {why}" for key, why in failed.items() if key in slot.settings.asks]:
                lines.append(f"{slot.name}: {'; '.join(words)}")
        if lines:
            return _condition(False, reason, lines)
    return None


def _condition(status: bool, reason: str, lines: list[str]) -> Condition:
    message = without_live_counts(". ".join(sorted(lines)))
    return Condition(status, reason, printable(message)[:_LONGEST_MESSAGE])
