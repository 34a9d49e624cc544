"""The cluster's nodes and pods as `kubectl runtimehook` shows them, from the API objects alone."""

import re

from msgspec import Struct

from runtimehook.clients._objects import Json, condition_of, node_of, pod_of
from runtimehook.model._cluster import Condition
from runtimehook.model.workload import split_annotation

_FACTS = re.compile(r"config=(\S*) mode=(\S+) granted=(\d+) free=(\d+)(?: group=(.*?))?(?:; (.*))?")


class NodeRow(Struct, rename="camel"):
    """What is None is unknown: the node has no daemon, or `cluster.conditions` is off."""

    name: str
    ready: bool | None
    advertised_cpus: int | None
    mode: str | None = None
    config_hash: str | None = None
    node_group: str | None = None
    granted_cpus: int | None = None
    free_cpus: int | None = None
    message: str = ""


class PodRow(Struct, rename="camel"):
    namespace: str
    name: str
    node: str | None
    applied: bool | None
    reason: str
    message: str


def node_row(found: Json) -> NodeRow:
    node, name = node_of(found), found["metadata"]["name"]
    advertised = int(node.advertised) if node.advertised and node.advertised.isdigit() else None
    if node.condition is None:
        return NodeRow(name, None, advertised, message="no daemon has reported; is cluster.conditions on?")
    if not (facts := _FACTS.fullmatch(node.condition.message)):
        return NodeRow(name, node.condition.status, advertised, message=node.condition.message)
    digest, mode, granted, free, group, problem = facts.groups()
    return NodeRow(name, node.condition.status, advertised, mode, digest, group, int(granted), int(free), problem or "")


def pod_row(found: Json) -> PodRow | None:
    """None for a pod that asks for nothing, or has ended."""
    pod, node = pod_of(found), found["spec"].get("nodeName")
    asks = pod.condition or pod.gated or pod.exclusive_cpus or any(map(split_annotation, pod.annotations))
    if pod.ended or not asks:
        return None
    if pod.condition:
        return PodRow(pod.namespace, pod.name, node, pod.condition.status, pod.condition.reason, pod.condition.message)
    why = Condition(False, "NotReported", "its containers have not all started, or its node's daemon does not report")
    if not node:
        why = condition_of(found, "PodScheduled") or Condition(False, "Pending", "it has not been scheduled yet")
    return PodRow(pod.namespace, pod.name, node, None, why.reason, why.message)
