"""What each container of a pod asked for and got, for the Applied condition's message. Pure functions of the ledger."""

from msgspec.structs import replace

from runtimehook.model.cluster import APPLIED, ApiPod, Condition
from runtimehook.model.details import ID_LENGTH, Asked, SettingRow, split_message, write_details
from runtimehook.model.settings import Setting, file_text
from runtimehook.model.workload.pods import State
from runtimehook.plan.cluster.conditions import is_checked, without_live_counts
from runtimehook.plan.entries import Sandbox, Slot
from runtimehook.plan.ledger.ledger import Ledger
from runtimehook.plan.settings.cpuset import SHARED_POOL


def asked(ledger: Ledger, slot: Slot) -> Asked:
    plan, enforce, rows = ledger.plan(slot), ledger.limits.enforce, {}
    given = "observed" if not enforce else "waiting" if slot.held_back else "ok"
    for setting in Setting:
        if outcome := plan.outcomes.get(setting):
            state, reason = given if outcome.state == "given" else outcome.state, outcome.reason
            if outcome.state == "given" and enforce and (fault := slot.run.applied.faults.get(setting)):
                state, reason = "differs", fault
            wanted = None if (value := plan.values.get(setting)) is None else file_text(setting, value)
            if setting is Setting.ELASTIC_CPU_QUOTA and plan.ceiling:
                wanted, reason = str(plan.ceiling), f"{reason}; {slot.run.borrowing or ''}".removesuffix("; ")
            required = setting in slot.settings.require
            rows[setting] = SettingRow(state, outcome.asked, wanted, outcome.source, reason, required)
    ignored = slot.settings.ignored_by and f"{slot.settings.ignored_by} ignores it"
    held_back = slot.held_back and f"it is not running: {slot.held_back}"
    notes = filter(None, (held_back, ignored, slot.waiting_resize, *slot.settings.warnings))
    return Asked(slot.name, rows, list(notes))


def with_details(ledger: Ledger, sandbox: Sandbox, found: ApiPod, applied: Condition) -> Condition:
    """Adds the details to the Applied condition, once each container has started and been read back.

    Until then the earlier details stay. They name the earlier containers' ids, so nobody takes them for current.
    """
    summary, before = split_message(applied.message)[0], found.conditions.get(APPLIED)
    slots = [sandbox.slots[name] for name in found.lasting if name in sandbox.slots]
    if len(slots) == len(found.lasting) and all(_is_settled(ledger, slot) for slot in slots):
        slots = [one for one in slots if one.settings.asks or one.settings.warnings or one.settings.ignored_by]
        ids = {slot.name: slot.run.id[:ID_LENGTH] for slot in slots if slot.settings.asks and ledger.limits.enforce}
        details = write_details([_steady(ledger, slot) for slot in slots], ids)
    elif before and split_message(before.message)[0] == summary:
        details = split_message(before.message)[1]
    else:
        details = ""
    return replace(applied, message=f"{summary}\n{details}" if details else summary)


def _is_settled(ledger: Ledger, slot: Slot) -> bool:
    unfaulted = slot.settings.asks.keys() - slot.run.applied.faults.keys()
    started = slot.run.state in (State.RUNNING, State.EXITED)
    return started and (not ledger.limits.enforce or is_checked(ledger, slot, unfaulted))


def _steady(ledger: Ledger, slot: Slot) -> Asked:
    """Leaves out what other pods change, because each such change would cost an API write for this pod."""
    whole, rows = asked(ledger, slot), {}
    for key, row in whole.settings.items():
        is_shared = row.asked.lower() == "shared" or row.state in ("refused", "skipped")
        follows_others = key is Setting.CPUSET and (is_shared or ledger.plan(slot).elastic)
        if row.source != SHARED_POOL:
            wanted = None if follows_others else row.wanted
            rows[key] = replace(row, wanted=wanted, reason=without_live_counts(row.reason))
    return Asked(slot.name, rows, list(map(without_live_counts, whole.notes)))
