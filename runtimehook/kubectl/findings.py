"""What a pod's HeldUp condition and its age say about its containers."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from msgspec.structs import replace

from runtimehook.advice.condition import findings_in
from runtimehook.advice.evidence import THRESHOLDS
from runtimehook.advice.history import JUDGED_BY, START_INTERVAL
from runtimehook.clients.kubernetes.objects import Json, condition_of, runtime_uid
from runtimehook.kubectl import listing
from runtimehook.kubectl.staleness import age, container_statuses
from runtimehook.model.advice import Culprit, Finding
from runtimehook.model.cluster import HELD_UP
from runtimehook.model.workload.annotations import wants_advice

UNKNOWN_FORMAT = f"{HELD_UP} is in the format of a later release, so upgrade this plugin"
# After a change of settings the sampler's next pass begins a new window.
_JUDGED_AGAIN_BY = THRESHOLDS.least_seconds + 2 * START_INTERVAL


def has_ended(pod: Json) -> bool:
    return pod.get("status", {}).get("phase") in ("Succeeded", "Failed")


def is_muted(pod: Json) -> bool:
    return not wants_advice(pod["metadata"].get("annotations", {}))


def findings_of(pod: Json) -> list[Finding]:
    """Raises UnknownFormat. Nothing goes on in a pod that has ended, even if no daemon was there to say so."""
    if is_muted(pod):
        return []
    findings = findings_in(pod["metadata"]["namespace"], pod["metadata"]["name"], condition_of(pod, HELD_UP))
    if not (findings and has_ended(pod)):
        return findings
    ends = (one.get("state", {}).get("terminated", {}).get("finishedAt") for one in container_statuses(pod))
    end = max(filter(None, ends), default="")
    return [replace(one, until=min(filter(None, (one.until, end)), default=one.since)) for one in findings]


def running(pod: Json) -> dict[str, str]:
    """Returns when each running container started."""
    states = ((one["name"], one.get("state", {}).get("running")) for one in container_statuses(pod))
    return {name: state.get("startedAt") or "" for name, state in states if state is not None}


def too_new(pod: Json, findings: list[Finding]) -> int:
    """Counts the running containers that have no verdict, and that the daemon may not have judged yet."""
    young = {name for name, started in running(pod).items() if not started or age(started) < JUDGED_BY}
    changed = {one.container for one in findings if one.settings_changed and age(one.until or "") < _JUDGED_AGAIN_BY}
    return len((young | changed) - {one.container for one in findings if one.until is None})


def pod_names(culprits: Sequence[Culprit], nodes: Collection[str], flags: Sequence[str]) -> dict[str, str]:
    """Returns NAMESPACE/NAME for the UID of each culprit on these nodes, if the user may list all namespaces' pods."""
    uids, names = {one.uid for one in culprits if not one.name} - {""}, dict[str, str]()
    where = [f"--field-selector=spec.nodeName={node}" for node in nodes if len(nodes) == 1]
    with suppress(listing.Failed):
        for pod in listing.get("pods", [*flags, *where]) if uids else ():
            metadata = pod["metadata"]
            # The runtime knows a static pod by another UID than its mirror's.
            if (uid := metadata["uid"]) in uids or ((uid := runtime_uid(metadata)) in uids and uid not in names):
                names[uid] = f"{metadata['namespace']}/{metadata['name']}"
    return names


def named(culprits: Sequence[Culprit], names: dict[str, str]) -> tuple[Culprit, ...]:
    return tuple(replace(one, name=names.get(one.uid, one.name)) for one in culprits)
