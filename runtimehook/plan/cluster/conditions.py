"""The conditions that the daemon publishes on a pod. Pure functions of the ledger."""

import re
from collections.abc import Callable, Set

from runtimehook.model.cluster import APPLIED, REQUIRED, ApiPod, Condition, released
from runtimehook.model.errors import printable, quote
from runtimehook.model.settings import Setting, annotation_name
from runtimehook.model.workload.annotations import ADDED, DOMAIN, is_released, split_annotation
from runtimehook.model.workload.bounds import MOST_CONTAINERS
from runtimehook.model.workload.pods import State
from runtimehook.plan.entries import Sandbox, Slot
from runtimehook.plan.ledger.ledger import Ledger
from runtimehook.plan.preconditions import unmet

_LONGEST_MESSAGE = 1024
_NOTHING_ASKED = Condition(True, "NothingAsked", "no rule, annotation or resource asks for anything")
_NOTHING_REQUIRED = Condition(True, "NothingRequired", "no rule or annotation requires anything")
_OBSERVING = "the node is in observe mode, and applies nothing"
# The part of `Grants.shortage` that other pods change.
_LIVE_COUNTS = re.compile(r"(?<=, )\d+ free: of (\d+) online, \d+ granted,")


def without_live_counts(message: str) -> str:
    """Removes the counts that change with every grant, since each would cost an API write for each waiting pod."""
    return _LIVE_COUNTS.sub(r"too few are free: of \1 online,", message)


def conditions(ledger: Ledger, sandbox: Sandbox, found: ApiPod) -> dict[str, Condition]:
    """Returns the conditions that the pod should have. One that cannot be judged yet stays as it is."""
    slots = [slot for slot in sandbox.slots.values() if not slot.finished and _matters(slot, found)]
    wanted = {}
    for kind, judge, idle in ((APPLIED, _applied, _NOTHING_ASKED), (REQUIRED, _required, _NOTHING_REQUIRED)):
        condition = judge(ledger, slots, found) or found.conditions.get(kind)
        if condition and (condition != idle or kind in found.gates):
            wanted[kind] = _of_those_running(kind, condition, sandbox, found) if kind in found.gates else condition
    # A gate that closed between two runs would stay closed if the node then rebooted with no daemon.
    return wanted | released(found) if is_released(found.annotations) else wanted


def _applied(ledger: Ledger, slots: list[Slot], found: ApiPod) -> Condition | None:
    asking = [slot for slot in slots if slot.settings.asks]
    if asking and not ledger.limits.enforce:
        return _observing(ledger, False, slots)
    if failure := _first_failure(ledger, asking, _asked):
        return failure
    return _unused(ledger, slots) or _success(ledger, asking) if _all_started(slots, found) else None


def _required(ledger: Ledger, slots: list[Slot], found: ApiPod) -> Condition | None:
    requiring = [slot for slot in slots if slot.settings.require or slot.settings.expects]
    misread = _misread(slots, found)
    if not ledger.limits.enforce:
        concerned = requiring or misread or REQUIRED in found.gates
        return _observing(ledger, True, slots) if concerned else _NOTHING_REQUIRED
    if failure := _first_failure(ledger, requiring, _needed):
        return failure
    if misread:
        return _condition(False, "AnnotationNotUsed", misread)
    if not _all_started(slots, found):
        return None
    if lines := _required_in_vain(ledger, requiring):
        return _condition(False, "Refused", lines)
    if not all(is_checked(ledger, slot, _needed(slot)) for slot in requiring):
        return None
    given = {slot.name: _needed(slot) & _given(ledger, slot) for slot in requiring}
    lines = [f"{name}: {', '.join(sorted(map(annotation_name, keys)))}" for name, keys in given.items() if keys]
    return _condition(True, "Met", lines) if lines else _NOTHING_REQUIRED


def _observing(ledger: Ledger, status: bool, slots: list[Slot]) -> Condition:
    """Names the containers that `mode: enforce` would hold back, init containers included."""
    lines = [
        f"mode enforce would hold back {slot.name}: {annotation_name(key)}: {why}"
        for slot in (slots[0].sandbox.slots.values() if slots else ())
        for key, why in unmet(slot.settings.require, ledger.plan(slot)).items()
    ]
    return _condition(status, "Observing", [". ".join([_OBSERVING, *sorted(lines)])])


def _misread(slots: list[Slot], found: ApiPod) -> list[str]:
    """Reports a `require` annotation that is misspelt, or that names a container which the pod does not have."""
    lines = {line for slot in slots for line in slot.settings.misread}
    if slots and len(found.memory_requests) < MOST_CONTAINERS:  # The requests then name every container.
        for name in slots[0].sandbox.pod.annotations:
            key, container = split_annotation(name) or ("", None)
            if key == "require" and container is not None and container not in found.memory_requests:
                lines.add(f"{name}: the pod has no container {quote(container)}")
    return list(lines)


def _asked(slot: Slot) -> Set[Setting]:
    return slot.settings.asks.keys()


def _needed(slot: Slot) -> Set[Setting]:
    return slot.settings.asks.keys() & (slot.settings.require | slot.settings.expects)


def _given(ledger: Ledger, slot: Slot) -> set[Setting]:
    return {key for key, outcome in ledger.plan(slot).outcomes.items() if outcome.state == "given"}


def _all_started(slots: list[Slot], found: ApiPod) -> bool:
    started = {slot.name for slot in slots if slot.run.state in (State.RUNNING, State.EXITED)}
    return len(found.lasting) <= MOST_CONTAINERS and started >= set(found.lasting)  # A longer list has been cut.


def is_checked(ledger: Ledger, slot: Slot, settings: Set[Setting]) -> bool:
    """Whether these settings of the container, as they are now, have been read back from the kernel."""
    run = slot.run
    if not (settings and run.state.live):
        return True
    keys = settings | {Setting.CPU_QUOTA} if Setting.STARTUP_CPU_QUOTA in settings else settings
    return (
        run.applied.obstacles is not None
        and run.applied.checked is not None
        and run.applied.checked.only(keys) == ledger.wanted(slot).only(keys)
    )


def _required_in_vain(ledger: Ledger, slots: list[Slot]) -> list[str]:
    """Reports a pod whose author wrongly believes that it has a required setting, although nothing was refused.

    A rule may require a setting of those pods that ask for it. A pod that itself requires one means to have it.
    """
    lines, asked_by_any = set(), {key for slot in slots for key in _asked(slot)}
    for slot in slots:
        own = f"require.{DOMAIN}/{slot.name}" in slot.sandbox.pod.annotations
        ignored_by = slot.settings.ignored_by
        why = f"{slot.name} is ignored by {ignored_by}" if ignored_by else "no rule or annotation asks for it"
        for key in slot.settings.expects.difference(_asked(slot) if own else asked_by_any):
            lines.add(f"{annotation_name(key)}: it is required, but {why}")
    return [*lines, *_pinned_nowhere(ledger, [slot for slot in slots if slot.settings.relies_on_grant])]


def _pinned_nowhere(ledger: Ledger, slots: list[Slot]) -> list[str]:
    """A sidecar with a fractional request is passed over, which is fine as long as some container is pinned."""
    asking = {slot: ledger.plan(slot).outcomes[Setting.CPUSET] for slot in slots if Setting.CPUSET in _asked(slot)}
    if any(outcome.state != "skipped" for outcome in asking.values()):
        return []
    return [f"{slot.name}: cpuset: {outcome.reason}" for slot, outcome in asking.items()]


def _of_those_running(kind: str, condition: Condition, sandbox: Sandbox, found: ApiPod) -> Condition:
    """Closes a gate while a container is between runs, in case the daemon is down when the next run starts.

    The pod loses nothing by that, because it is unready while one of its containers is not running.
    """
    if condition.reason not in ("Applied", "Met"):
        return condition
    concerned, slots = _asked if kind == APPLIED else _needed, sandbox.slots
    absent = [
        name
        for name in found.lasting
        if name not in slots or (concerned(slots[name]) and slots[name].run.state is not State.RUNNING)
    ]
    return _condition(False, "NotRunning", [f"{name} is not running" for name in absent]) if absent else condition


def _success(ledger: Ledger, asking: list[Slot]) -> Condition | None:
    """Returns None until every running container's settings have been read back from the kernel."""
    if not asking:
        return _NOTHING_ASKED
    if not all(is_checked(ledger, slot, _asked(slot)) for slot in asking):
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
    return _condition(False, "Refused", lines) if (lines := _pinned_nowhere(ledger, slots)) else None


def _asks_in_vain(slot: Slot) -> bool:
    """Whether an ignored container asks for something, or its pod does and all of its containers are ignored."""
    pod, others = slot.sandbox.pod, slot.sandbox.slots.values()
    if not slot.settings.ignored_by:
        return False
    whose = {parts[1] for parts in map(split_annotation, pod.annotations) if parts}
    by_pod = None in whose and all(one.settings.ignored_by for one in others)
    return by_pod or slot.name in whose or (slot.name in pod.exclusive_cpus and ADDED not in pod.annotations)


def _matters(slot: Slot, found: ApiPod) -> bool:
    """Whether the container counts for the condition.

    An init container counts only while `require` keeps it, and so the pod, from running. An ephemeral one never does.
    """
    return slot.name in found.lasting or (bool(slot.held_back) and not slot.sandbox.slots.keys() >= set(found.lasting))


def _first_failure(ledger: Ledger, slots: list[Slot], counted: Callable[[Slot], Set[Setting]]) -> Condition | None:
    """Reports the containers that `require` keeps from running, or else the first precondition that a setting fails."""
    if lines := [f"{slot.name}: {slot.held_back}" for slot in slots if slot.held_back]:
        return _condition(False, "HeldBack", lines)
    for reason in ("Refused", "NotInEffect"):
        for slot in slots:
            failed = ledger.plan(slot).refusals() if reason == "Refused" else _faults(ledger, slot)
            if words := [f"{annotation_name(key)}: {why}" for key, why in failed.items() if key in counted(slot)]:
                lines.append(f"{slot.name}: {'; '.join(words)}")
        if lines:
            return _condition(False, reason, lines)
    return None


def _faults(ledger: Ledger, slot: Slot) -> dict[Setting, str]:
    """Returns why the kernel does not show each setting.

    A quota that nobody asked for belongs to the one that set it.
    """
    faults = slot.run.applied.faults if slot.run.state is State.RUNNING else {}
    if why := faults.get(Setting.CPU_QUOTA):
        if ledger.plan(slot).has_startup_quota:
            faults.setdefault(Setting.STARTUP_CPU_QUOTA, why)
        elif ledger.plan(slot).ceiling:
            faults.setdefault(Setting.ELASTIC_CPU_QUOTA, why)
        elif ledger.grant(slot) and Setting.CPU_QUOTA not in _asked(slot):
            faults.setdefault(Setting.CPUSET, f"its quota is not lifted: {why}")
    return faults


def _condition(status: bool, reason: str, lines: list[str]) -> Condition:
    message = without_live_counts(". ".join(sorted(lines)))
    return Condition(status, reason, printable(message)[:_LONGEST_MESSAGE])
