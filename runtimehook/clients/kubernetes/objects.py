"""Extracts what the daemon needs from the JSON of a Pod and of a Node."""

import re
from collections import Counter
from typing import Any

from runtimehook.model.cluster import (
    HELD_UP,
    POD_CONDITIONS,
    READY,
    RESOURCE,
    ApiNode,
    ApiPod,
    Condition,
    Requests,
    pod_key,
)
from runtimehook.model.quantity import parse_api_quantity
from runtimehook.model.workload.annotations import own_annotations
from runtimehook.model.workload.bounds import MOST_CONTAINERS, LabelKeys, kept_labels
from runtimehook.model.workload.pods import share_pod_request
from runtimehook.model.workload.resources import Resource

Json = dict[str, Any]
# The API server puts no limit on a pod's conditions. The daemon writes none longer than this.
_LONGEST_REASON, _LONGEST_MESSAGE = 128, 8192


def runtime_uid(metadata: Json) -> str:
    """Returns the UID by which the runtime knows a pod. For a static pod it is in the mirror pod's annotation."""
    return str(metadata.get("annotations", {}).get("kubernetes.io/config.mirror") or metadata["uid"])[:128]


def name_of(found: Json) -> str:
    return str(found["metadata"]["name"])


def key_of(found: Json) -> str:
    metadata = found["metadata"]
    return pod_key(metadata["namespace"], metadata["name"], runtime_uid(metadata))


def owner_of(metadata: Json) -> str:
    """Returns a pod's workload, as KIND/NAME."""
    owner = next((one for one in metadata.get("ownerReferences", ()) if one.get("controller")), None)
    if owner is None or owner["kind"] == "Node":  # A Node owns the mirror of a static pod.
        return f"Pod/{metadata['name']}"
    revision = metadata.get("labels", {}).get("pod-template-hash")
    if owner["kind"] == "ReplicaSet" and revision:
        return f"Deployment/{owner['name'].removesuffix(f'-{revision}')}"
    # A CronJob names each Job after itself and the minute since 1970 for which it was scheduled.
    if owner["kind"] == "Job" and (cron := re.fullmatch(r"(.+)-\d{8}", owner["name"])):
        return f"CronJob/{cron[1]}"
    return f"{owner['kind']}/{owner['name']}"


def runs_once(spec: Json) -> bool:
    """Whether the pod runs to completion, as batch work does."""
    return spec.get("restartPolicy") in ("Never", "OnFailure")


def _containers(spec: Json) -> list[tuple[Json, bool]]:
    """Returns a pod's containers in starting order, each with whether it keeps running beside the later ones."""
    init = ((one, one.get("restartPolicy") == "Always") for one in spec.get("initContainers", ()))
    return [*init, *((one, True) for one in spec["containers"])]


def _amount(holder: Json, side: str, resource: str) -> int:
    return parse_api_quantity(holder.get("resources", {}).get(side, {}).get(resource, "0"))


def _last_few(by_container: dict[str, int]) -> dict[str, int]:
    """Keeps no more containers than the daemon follows. Init containers come first, and matter least."""
    return dict(list(by_container.items())[-MOST_CONTAINERS:])


def requests_of(found: Json, at_once: bool = False) -> Requests:
    """Returns a pod's memory requests. They come from the status while a resize waits, as its spec can say anything.

    A watch sees the spec `at_once`, before kubelet has said whether it waits, and then takes the smaller of the two.
    """
    spec, status = found["spec"], found.get("status", {})
    conditions = {one["type"] for one in status.get("conditions", ())}
    pending = "PodResizePending" in conditions or status.get("resize") in ("Deferred", "Infeasible")

    def admitted(asked: int, state: Json) -> int:
        stated = state.get("allocatedResources") or state.get("resources", {}).get("requests")
        size = parse_api_quantity((stated or {}).get("memory", "0"))
        if pending:
            return size
        return min(asked, size) if at_once and stated else asked

    sizes = {one["name"]: _amount(one, "requests", "memory") for one, _ in _containers(spec)}
    for one in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        sizes[one["name"]] = admitted(sizes.get(one["name"], 0), one)
    whole = _amount(spec, "requests", "memory")
    whole = whole and admitted(whole, {"resources": status.get("resources", {})})
    lasting = [one["name"] for one, lasts in _containers(spec) if lasts]
    return Requests(_last_few(share_pod_request(whole, sizes, lasting)), pending)


def _shared_resources(spec: Json) -> frozenset[Resource]:
    """Returns the pod-level resources in which containers that run together add up to more than their pod.

    kubelet gives the pod's limit to a container that states none, and uses it for a missing CPU request too.
    """

    def amounts(holder: Json) -> dict[Resource, int]:
        stated = holder.get("resources", {})
        limits = spec["resources"].get("limits", {}) | stated.get("limits", {})
        cpu, memory = limits.get("cpu", "0"), parse_api_quantity(limits.get("memory", "0"))
        request = parse_api_quantity(stated.get("requests", {}).get("cpu", cpu), 1000)
        return {
            Resource.CPU_REQUEST: request,
            Resource.CPU_LIMIT: parse_api_quantity(cpu, 1000),
            Resource.MEMORY_LIMIT: memory,
        }

    whole, running, shared = amounts(spec), Counter[Resource](), set[Resource]()
    for one, lasts in _containers(spec):
        together = running + Counter(amounts(one))
        shared.update(key for key, total in together.items() if whole[key] > 0 and total > whole[key])
        running = together if lasts else running
    return frozenset(shared)


def _spec_amounts(spec: Json, status: Json) -> dict[Resource, int]:
    """Returns the pod-level amounts. A request that kubelet has not admitted yet counts at its earlier size."""
    requests, limits = (spec["resources"].get(side, {}) for side in ("requests", "limits"))
    cpu = [
        parse_api_quantity(one["cpu"], 1000) for one in (requests, status.get("allocatedResources", {})) if "cpu" in one
    ]
    amounts = {
        Resource.CPU_REQUEST: min(cpu) if "cpu" in requests else 0,
        Resource.CPU_LIMIT: parse_api_quantity(limits.get("cpu", "0"), 1000),
        Resource.MEMORY_LIMIT: parse_api_quantity(limits.get("memory", "0")),
    }
    return {key: amount for key, amount in amounts.items() if amount > 0}


def condition_of(found: Json, kind: str) -> Condition | None:
    for one in found.get("status", {}).get("conditions", ()):
        if one["type"] == kind:
            return Condition(
                one["status"] == "True",
                one.get("reason", "")[:_LONGEST_REASON],
                one.get("message", "")[:_LONGEST_MESSAGE],
            )
    return None


def pod_of(found: Json, wanted_labels: LabelKeys = None) -> ApiPod:
    metadata, spec = found["metadata"], found["spec"]
    exclusive, most, lasting = {}, 0, 0
    for one, lasts in _containers(spec):
        if count := _amount(one, "limits", RESOURCE):
            exclusive[one["name"]] = count
        most, lasting = max(most, lasting + count), lasting + (count if lasts else 0)
    status = found.get("status", {})
    statuses = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
    ready = [one.get("containerID", "").rpartition("/")[2][:128] for one in statuses if one.get("ready")]
    labels, label_keys = kept_labels(metadata.get("labels", {}), wanted_labels)
    return ApiPod(
        uid=runtime_uid(metadata),
        api_uid=metadata["uid"],
        namespace=metadata["namespace"],
        name=metadata["name"],
        labels=labels,
        label_keys=label_keys,
        annotations=own_annotations(metadata.get("annotations", {})),
        priority_class=spec.get("priorityClassName", ""),
        memory_requests=requests_of(found, at_once=True).memory,
        exclusive_cpus=_last_few(exclusive),
        scheduled_cpus=most,
        lasting=tuple(one["name"] for one, lasts in _containers(spec) if lasts)[: MOST_CONTAINERS + 1],
        ended=status.get("phase") in ("Succeeded", "Failed"),
        gates=frozenset(gate["conditionType"] for gate in spec.get("readinessGates", ())).intersection(POD_CONDITIONS),
        conditions={kind: ours for kind in POD_CONDITIONS if (ours := condition_of(found, kind))},
        held_up=condition_of(found, HELD_UP),
        ready=frozenset(ready[-MOST_CONTAINERS:]) - {""},
        runs_once=runs_once(spec),
        pod_level=(pod_level := any(spec.get("resources", {}).values())),
        shared_resources=_shared_resources(spec) if pod_level else frozenset(),
        spec_amounts=_spec_amounts(spec, status) if pod_level else {},
    )


def node_of(found: Json) -> ApiNode:
    return ApiNode(
        labels=found["metadata"].get("labels", {}),
        taints=tuple(taint["key"] for taint in found.get("spec", {}).get("taints", ())),
        advertised=found.get("status", {}).get("capacity", {}).get(RESOURCE),
        condition=condition_of(found, READY),
        boot=found.get("status", {}).get("nodeInfo", {}).get("bootID", "")[:8],
    )
