"""What must be true for a setting to count as met. Create, start, resize and the pod's condition all ask here."""

from collections.abc import Container, Mapping

from runtimehook.model.settings import Setting
from runtimehook.plan.draft import Plan


def unmet(settings: Container[Setting], plan: Plan, problems: Mapping[Setting, str] = {}) -> dict[Setting, str]:
    """Returns why each of the `settings` is not met: the plan has refused it, or else the kernel does not show it.

    A create or a resize has only a plan to check, because nothing of it is in the kernel yet.
    """
    return {key: why for key, why in {**problems, **plan.refusals()}.items() if key in settings}


def lost_by_resize(required: frozenset[Setting], now: Plan, resized: Plan) -> dict[Setting, str]:
    """Returns why a container that requires its grant cannot be resized. No other setting makes a resize wait."""
    if (outcome := resized.outcomes[Setting.CPUSET]).state != "given":
        return {Setting.CPUSET: outcome.reason}
    shapes = required & {Setting.WHOLE_CORES, Setting.NEAR_DEVICES}
    return unmet(shapes.difference(unmet(required, now)), resized)
