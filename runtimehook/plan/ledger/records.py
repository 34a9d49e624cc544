"""Converts the ledger's entries to the records that are stored."""

from runtimehook.model.records import ContainerRecord, PodRecord
from runtimehook.plan.entries import Slot
from runtimehook.plan.ledger.ledger import Ledger


def pod_record(ledger: Ledger, pod_id: str) -> PodRecord | None:
    sandbox = ledger.sandboxes.get(pod_id)
    if sandbox is None:
        return None
    containers = tuple(container_record(ledger, slot) for slot in sandbox.slots.values())
    account = sandbox.account
    return PodRecord(1, sandbox.pod, sandbox.placement, containers, sandbox.repaired, account.shared, account.reported)


def container_record(ledger: Ledger, slot: Slot) -> ContainerRecord:
    run, plan, settings = slot.run, ledger.plan(slot), slot.settings
    return ContainerRecord(
        container=run.container,
        state=run.state,
        wanted=plan.values,
        sent=run.applied.sent,
        changed=run.applied.changed,
        outcomes=dict(plan.outcomes),
        problems=dict(run.applied.problems),
        obstacles=dict(run.applied.obstacles or {}),
        required=settings.require,
        ignored_by=settings.ignored_by,
        warnings=settings.warnings,
        cgroup=run.cgroup,
        grant=ledger.claimed(slot),
        late=run.applied.late,
        waiting_resize=slot.waiting_resize,
        first=slot.first if slot.first != run.container.resources else None,
        held_back=slot.held_back,
        elastic=plan.elastic,
        starting_up=run.starting_up,
        started_since_boot=run.started_at if run.starting_up else 0,
        in_spec=run.applied.in_spec if run.applied.in_spec != run.applied.sent else None,
        follows_pod=plan.follows_pod,
        ceiling=plan.ceiling,
        borrowing=run.borrowing if plan.ceiling else None,
    )
