"""Kubernetes manifests, turned into what kubelet would send to the runtime."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from runtimehook.model.errors import quote
from runtimehook.model.quantity import parse_api_quantity, parse_bytes, parse_millicores
from runtimehook.model.workload import (
    DEFAULT_PERIOD,
    Container,
    Pod,
    Resources,
    own_annotations,
    quota_for,
    shares_for,
)
from runtimehook.policy import document
from runtimehook.policy.document import Entry

_TEMPLATES = {
    "Pod": (),
    "PodTemplate": ("template",),
    "CronJob": ("spec", "jobTemplate", "spec", "template"),
    **dict.fromkeys(
        ("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "ReplicationController", "Job"), ("spec", "template")
    ),
}


@dataclass(frozen=True, slots=True)
class ContainerSpec:
    name: str
    cpu_request: int
    cpu_limit: int
    memory_request: int
    memory_limit: int
    # An init container that is not a sidecar ends before the next container is made.
    finishes: bool

    def container(self) -> Container:
        quota = quota_for(self.cpu_limit, DEFAULT_PERIOD) if self.cpu_limit else 0
        return Container(self.name, Resources(DEFAULT_PERIOD, quota, shares_for(self.cpu_request), self.memory_limit))


@dataclass(frozen=True, slots=True)
class PodSpec:
    pod: Pod
    containers: tuple[ContainerSpec, ...]


def read_pods(data: bytes, namespace: str) -> list[PodSpec]:
    """Every pod or pod template in a file. Objects of other kinds are passed over. Raises DocumentError."""
    objects = (one for entry in document.load(data) for one in _objects(entry))
    workloads = [one for one in objects if one.at("kind").text() in _TEMPLATES]
    return [_pod(entry, f"pod{index}", namespace) for index, entry in enumerate(workloads)]


def _objects(entry: Entry) -> Iterator[Entry]:
    if (kind := entry.at("kind")).text().endswith("List"):
        for item in entry.at("items").items():
            yield from _objects(item)
        return
    for known in _TEMPLATES:
        if kind.text() != known and kind.text().lower().rstrip(".") == known.lower():
            raise kind.error(f"{quote(kind.text())} is no kind; did you mean {known!r}?")
    yield entry


def _text(entry: Entry) -> str:
    return "" if entry.value is None else entry.text()


def _texts(entry: Entry) -> dict[str, str]:
    return {key: _text(value) for key, value in entry.fields().items()}


def _pod(entry: Entry, pod_id: str, namespace: str) -> PodSpec:
    template = entry.at(*_TEMPLATES[entry.at("kind").text()])
    main = template.at("spec", "containers")
    if not main.items():
        raise main.error("a pod needs at least one container")
    containers = (
        *(_container(item, init=True) for item in template.at("spec", "initContainers").items()),
        *(_container(item, init=False) for item in main.items()),
    )
    pod = Pod(
        id=pod_id,
        uid=pod_id,
        namespace=_text(entry.at("metadata", "namespace")) or namespace,
        name=_text(entry.at("metadata", "name")) or _text(entry.at("metadata", "generateName")) or "unnamed",
        labels=_texts(template.at("metadata", "labels")),
        annotations=own_annotations(_texts(template.at("metadata", "annotations"))),
        cgroup_parent=f"/kubepods/{_qos_level(containers)}{pod_id}",
        handler=_text(template.at("spec", "runtimeClassName")),
    )
    return PodSpec(pod, containers)


def _qos_level(containers: tuple[ContainerSpec, ...]) -> str:
    pairs = [pair for c in containers for pair in ((c.cpu_request, c.cpu_limit), (c.memory_request, c.memory_limit))]
    if all(request == limit > 0 for request, limit in pairs):
        return ""
    return "burstable/" if any(map(any, pairs)) else "besteffort/"


def _memory(text: str) -> int:
    """The API server prints 1.2Gi as 1288490188800m. A short number with an m is a slip."""
    return parse_api_quantity(text) if re.fullmatch("[0-9]{10,}m", text) else parse_bytes(text)


def _container(entry: Entry, init: bool) -> ContainerSpec:
    amounts = []
    for resource, parser in (("cpu", parse_millicores), ("memory", _memory)):
        request, limit = (entry.at("resources", side, resource) for side in ("requests", "limits"))
        most = 0 if limit.value is None else limit.parse(parser)
        # The API server fills in a missing request from the limit.
        amounts += [most if request.value is None else request.parse(parser), most]
    cpu_request, cpu_limit, memory_request, memory_limit = amounts
    finishes = init and _text(entry.at("restartPolicy")) != "Always"
    return ContainerSpec(entry.at("name").text(), cpu_request, cpu_limit, memory_request, memory_limit, finishes)
