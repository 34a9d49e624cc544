"""`kubectl runtimehook release`: lets a pod start and turn Ready without the daemon."""

import json
import sys
import time
from collections.abc import Sequence

from runtimehook.cli import output
from runtimehook.clients.kubernetes.api import conditions_patch
from runtimehook.clients.kubernetes.objects import Json, pod_of
from runtimehook.kubectl import listing
from runtimehook.kubectl.staleness import container_statuses
from runtimehook.manifests.parts import Part, needs_replacing, parts_of, release_obstacles, wait_state
from runtimehook.model.cluster import released
from runtimehook.model.workload.annotations import RELEASED
from runtimehook.model.workload.fail_closed import WAIT_CONTAINER

_POLL = 1.0


def release(arguments: Sequence[str], timeout: int) -> None:
    found = listing.one_pod(arguments, "release")
    pod = pod_of(found)
    name, target = f"{pod.namespace}/{pod.name}", [pod.name, f"--namespace={pod.namespace}"]
    flags = listing.connection_flags(arguments)
    problems = _held_by_daemon(found)
    if {*parts_of(found)} <= {Part.RESOURCE} and not problems:
        output.say(f"{name} does not wait for the daemon, so there is nothing to release.")
        return

    def patch(body: Json, *more: str) -> None:
        listing.kubectl("patch", "pod", *target, *flags, *more, f"--patch={json.dumps(body)}")

    patch({"metadata": {"uid": pod.api_uid, "annotations": {RELEASED: "true"}}})
    try:
        if pod.gates:
            patch(conditions_patch(pod, {**pod.conditions, **released(pod)}), "--subresource=status")
    except listing.Failed as error:
        problems.append(f"its readiness gate is as it was. Have somebody run this who may patch pods/status: {error}")
    deadline = time.monotonic() + timeout
    while not release_obstacles(found) and wait_state(found) is not None and time.monotonic() < deadline:
        time.sleep(_POLL)
        found = listing.one_pod([*target, *flags], "release")
    problems += release_obstacles(found) or _still_waiting(found, timeout)
    for problem in problems:
        output.warn(f"{name} is not fully released: {problem}.")
    if not problems and (why := needs_replacing(found)):
        output.warn(f"{name} is released, but {why} until the daemon is back.")
    elif not problems:
        output.say(
            f"{name} is released, also after a reboot. It may run without its settings until the daemon is back."
        )
        output.say(f"To undo that: kubectl annotate pod -n {pod.namespace} {pod.name} {RELEASED}-")
    sys.exit(bool(problems))


def _held_by_daemon(found: Json) -> list[str]:
    """kubelet's word counts, because the pod's condition can be from before the daemon went down."""
    waiting = (one.get("state", {}).get("waiting", {}).get("message", "") for one in container_statuses(found))
    return [
        f"the daemon runs, and holds it back ({text}). Take that setting out of `require`, or remove the cause"
        for text in waiting
        if "runtimehook: required" in text
    ][:1]


def _still_waiting(found: Json, timeout: int) -> list[str]:
    if (state := wait_state(found)) is None:
        return []
    if not found["spec"].get("nodeName"):
        return ["the scheduler has not placed it; `kubectl runtimehook why` says more"]
    if "running" in state:
        return [
            f"its {WAIT_CONTAINER} container still runs after {timeout} s. Check that its node is Ready, and that its "
            "image is of runtimehook 0.2.0 or later"
        ]
    return [f"kubelet has not run its {WAIT_CONTAINER} container in {timeout} s; see `kubectl describe pod`"]
