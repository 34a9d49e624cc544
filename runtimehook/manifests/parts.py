"""The parts that keep a pod from running off its CPUs: which it has, which it lacks, and whether it can be released.

The chart's admission policy adds the same parts. A test compares its wait container with the one here.
"""

from collections.abc import Collection, Mapping
from enum import StrEnum

import yaml

from runtimehook import VERSION
from runtimehook.clients.kubernetes.objects import Json
from runtimehook.model.cluster import POD_CONDITIONS, REQUIRED, RESOURCE
from runtimehook.model.cpuset import CpuSet
from runtimehook.model.details import SettingRow
from runtimehook.model.quantity import parse_api_quantity
from runtimehook.model.wishes import Keyword
from runtimehook.model.workload.annotations import ADDED, RELEASED
from runtimehook.model.workload.fail_closed import (
    RELEASE_FILE,
    RELEASE_FOLDER,
    REQUIRED_PLUGINS,
    WAIT_CONTAINER,
    required_plugins,
)

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "ImageInspectError")
_LEAST_MEMORY = "64Mi"
SKIPS_NODE_LABELS = "the admission policy sees no node, so it skips a rule with nodeLabels"


class Part(StrEnum):
    """The values are the words in the annotation runtimehook.io/added."""

    RESOURCE = "resource"
    GATE = "gate"
    WAIT = "wait"
    PLUGINS = "required-plugins"


DESCRIPTIONS = {
    Part.RESOURCE: f"the resource {RESOURCE}",
    Part.GATE: "runtimehook's readiness gate",
    Part.WAIT: f"the init container {WAIT_CONTAINER}",
    Part.PLUGINS: f"the annotation {REQUIRED_PLUGINS}",
}


def _containers(pod: Json) -> list[Json]:
    return [*(pod["spec"].get("initContainers") or ()), *pod["spec"]["containers"]]


def _limits(container: Json) -> Json:
    return (container.get("resources") or {}).get("limits") or {}


def _annotations(pod: Json) -> Json:
    return (pod.get("metadata") or {}).get("annotations") or {}


def parts_of(pod: Json) -> list[Part]:
    """Takes a pod or a pod template."""
    gates = (gate.get("conditionType") for gate in pod["spec"].get("readinessGates") or ())
    has = {
        Part.RESOURCE: any(RESOURCE in _limits(one) for one in _containers(pod)),
        Part.GATE: any(gate in POD_CONDITIONS for gate in gates),
        Part.WAIT: any(one.get("name") == WAIT_CONTAINER for one in _containers(pod)),
        Part.PLUGINS: any(required_plugins({key: str(text) for key, text in _annotations(pod).items()}).values()),
    }
    return [part for part in Part if has[part]]


def written_parts(pod: Json) -> list[Part]:
    """Returns the parts that its author wrote, and which its replacement would therefore have too."""
    return [part for part in parts_of(pod) if part not in _annotations(pod).get(ADDED, "").split(",")]


def wait_container(image: str, resources: Json) -> Json:
    restricted = {
        "runAsNonRoot": True,
        "runAsUser": 65534,
        "readOnlyRootFilesystem": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    return {
        "name": WAIT_CONTAINER,
        "image": image,
        "args": ["wait"],
        "resources": resources,
        "volumeMounts": [{"name": WAIT_CONTAINER, "mountPath": RELEASE_FOLDER, "readOnly": True}],
        "securityContext": restricted,
    }


def pinned_by_rule(cpusets: Mapping[str, SettingRow]) -> dict[str, int]:
    """Takes each container's cpuset. Returns the number of exclusive CPUs of those that a rule pins and requires."""
    return {
        name: len(CpuSet.parse(row.wanted or "")) if row.asked.lower() == Keyword.EXCLUSIVE else 0
        for name, row in cpusets.items()
        if row.required and row.source.startswith("rule ") and row.state != "skipped"
        if row.asked.lower() != Keyword.SHARED
    }


def parts_to_add(pod: Json, pinned: Mapping[str, int]) -> str:
    """Returns what the pod lacks as a strategic merge patch in YAML, or nothing if it lacks nothing.

    `pinned` has the containers that require their cpuset, each with the number of its exclusive CPUs.
    """
    has, spec = parts_of(pod), dict[str, list[Json]]()
    chosen = [one for one in _containers(pod) if one.get("name") in pinned.keys() - {WAIT_CONTAINER}]
    if not chosen:
        return ""
    if Part.GATE not in has:
        spec["readinessGates"] = [*(pod["spec"].get("readinessGates") or ()), {"conditionType": REQUIRED}]
    if Part.WAIT not in has and Part.PLUGINS not in has:
        resources = _like(chosen[-1], ("cpu",) if pod["spec"].get("resources") else ("cpu", "memory"))
        spec["initContainers"] = [wait_container(f"REGISTRY/runtimehook:{VERSION}", resources)]
        item = {"path": RELEASE_FILE, "fieldRef": {"fieldPath": f"metadata.annotations['{RELEASED}']"}}
        spec["volumes"] = [{"name": WAIT_CONTAINER, "downwardAPI": {"items": [item]}}]
    for one in chosen[: 1 if pod["spec"].get("resources") else None]:
        if pinned[one["name"]] and RESOURCE not in _limits(one):
            named = {"name": one["name"], "resources": {"limits": {RESOURCE: str(pinned[one["name"]])}}}
            spec.setdefault("containers" if one in pod["spec"]["containers"] else "initContainers", []).append(named)
    return yaml.safe_dump({"spec": spec}, sort_keys=False, default_flow_style=None, width=120) if spec else ""


def _like(container: Json, keys: Collection[str]) -> Json:
    """A copy of a container's CPU and memory keeps the pod's QoS class, and passes the same LimitRange."""
    memory = _limits(container).get("memory", _LEAST_MEMORY)
    is_small = "memory" in keys and parse_api_quantity(memory) < parse_api_quantity(_LEAST_MEMORY)
    enough = {"memory": _LEAST_MEMORY} if is_small else {}
    return {
        side: {key: amounts[key] for key in keys if key in amounts} | enough
        for side, amounts in (container.get("resources") or {}).items()
        if side in ("requests", "limits") and amounts
    }


def wait_state(pod: Json) -> Json | None:
    """Returns the state of the pod's wait container, or None if it has none or that has succeeded."""
    if Part.WAIT not in parts_of(pod):
        return None
    statuses = pod.get("status", {}).get("initContainerStatuses", ())
    state: Json = next((one.get("state", {}) for one in statuses if one["name"] == WAIT_CONTAINER), {})
    return None if state.get("terminated", {}).get("exitCode") == 0 else state


def release_obstacles(pod: Json) -> list[str]:
    """Says what no annotation can get the pod past, each with the step that does."""
    metadata, status, obstacles = pod["metadata"], pod.get("status", {}), []
    where = f"-n {metadata['namespace']} {metadata['name']}"
    replace_it = f"run `kubectl delete pod {where}`, and release its replacement"
    waiter = next((one for one in _containers(pod) if one["name"] == WAIT_CONTAINER), None)
    if waiter and all(one["mountPath"] != RELEASE_FOLDER for one in waiter.get("volumeMounts", ())):
        obstacles.append(
            f"its {WAIT_CONTAINER} container was written by hand, with no volume that shows it the release. Remove "
            f"that container from the pod's template, {replace_it}"
        )
    elif waiter and (wait_state(pod) or {}).get("waiting", {}).get("reason") in _PULL_FAILURES:
        obstacles.append(
            f"the image {waiter['image']} of its {WAIT_CONTAINER} container cannot be pulled. Give it an image of "
            f"runtimehook that the node has or can pull: `kubectl set image pod {where} {WAIT_CONTAINER}=IMAGE`"
        )
    statuses = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    if Part.PLUGINS in parts_of(pod) and any(map(_is_refused_by_validator, statuses)):
        remove = f"Remove {REQUIRED_PLUGINS} from the pod's template"
        if Part.PLUGINS not in written_parts(pod):
            remove = "Set the chart's admission.requiredPlugins to false"
        obstacles.append(
            f"containerd's validator refuses it, by an annotation of its sandbox that no edit reaches. {remove}, "
            f"{replace_it}"
        )
    return obstacles


def needs_replacing(pod: Json) -> str:
    """Says why a released pod may yet fail to start while no daemon runs. The text is empty if it will not."""
    parts = parts_of(pod)
    if Part.RESOURCE in parts and not pod["spec"].get("nodeName"):
        return f"it is not scheduled yet, and needs {RESOURCE}"
    if Part.PLUGINS in parts:
        return f"it has {REQUIRED_PLUGINS}, so containerd's validator, where that is on, refuses its next start"
    return ""


def _is_refused_by_validator(status: Json) -> bool:
    waiting = status.get("state", {}).get("waiting", {})
    return waiting.get("reason") == "CreateContainerError" and "required plugin" in waiting.get("message", "")


def listed(parts: Collection[Part]) -> str:
    return ", and ".join(DESCRIPTIONS[part] for part in parts)
