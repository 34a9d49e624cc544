"""Finds out whether a pod is overdrawn (see `_account`), although its sandbox's figures may be out of date."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from runtimehook.model.workload import Container, Figure, Resources
from runtimehook.plan import _account as account
from runtimehook.plan.slots import Sandbox, Slot


def overdraft(
    sandbox: Sandbox, holders: Collection[object], container: Container | None = None, exited: Iterable[Slot] = ()
) -> frozenset[Figure]:
    """The figures in which the pod's containers, with this one, would newly exceed the sandbox's own.

    Those that are live count, and those of `exited` that are `holders` of a grant.
    """
    slots = [slot for slot in sandbox.slots.values() if slot.run.state.live or slot in holders]
    if any(slot.first is None for slot in slots):
        return frozenset()
    # A resize can restart a container, which then has its old figures until its next create.
    exited = [slot for slot in exited if not sandbox.reported or slot.run.follows_report]
    present = {slot.name: slot.run.container for slot in slots if slot.run.state.live or slot in exited}
    if container:
        present[container.name] = container
    # The sandbox's resources are of the time of its making, unless a resize has been reported since.
    parts = [
        one.resources if sandbox.reported else first_resources(sandbox.slots.get(name), one)
        for name, one in present.items()
    ]
    return account.overdrawn(sandbox.pod, sandbox.reported or sandbox.pod.resources, parts) - sandbox.overdrawn


def allow_for_unseen_resize(sandbox: Sandbox, holders: Collection[object], served: bool) -> None:
    """For the ledger alone. A pod that was resized while no daemon looked must not pass for an overdrawn one."""
    if sandbox.overdrawn or not overdraft(sandbox, holders):
        return
    pod, live = sandbox.pod, [slot for slot in sandbox.slots.values() if slot.run.state.live]
    firsts = [first_resources(slot, slot.run.container) for slot in live]
    if reported := sandbox.reported:
        unchanged = [slot.first for slot in live if slot.first and slot.first == slot.run.container.resources]
        inherited = any(account.has_pods_limit(pod, pod.resources, one) for one in firsts)
        if inherited or any(account.has_pods_limit(pod, reported, one) for one in unchanged):
            return
        sandbox.reported = None
    if (figures := overdraft(sandbox, holders)) and account.pays_for_itself(pod, pod.resources, firsts, served):
        # Its part of the sandbox's figures is lost, so it counts for nothing against them.
        for slot, first in zip(live, firsts, strict=True):
            slot.first = replace(first, memory_limit=0) if figures == {Figure.MEMORY_LIMIT} else Resources()


def is_ephemeral(sandbox: Sandbox, container: Container) -> bool:
    others = (slot.run.container.resources for slot in sandbox.slots.values())
    return account.is_ephemeral(sandbox.pod, container.resources, others)


def first_resources(slot: Slot | None, container: Container) -> Resources:
    return slot.first if slot and slot.first else container.resources
