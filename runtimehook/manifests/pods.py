"""Turns Kubernetes manifests into what kubelet would send to the runtime."""

import re
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from runtimehook.manifests.objects import ManifestWarning, Object, read_objects
from runtimehook.manifests.rules import is_rule, rules_among
from runtimehook.model.cluster import RESOURCE
from runtimehook.model.quantity import parse_api_quantity, parse_bytes, parse_millicores
from runtimehook.model.workload.annotations import own_annotations
from runtimehook.model.workload.devices import page_size_name
from runtimehook.model.workload.pods import Container, Pod, share_pod_request
from runtimehook.model.workload.resources import DEFAULT_PERIOD, Resources, quota_for, shares_for
from runtimehook.policy.document import DocumentError, Entry
from runtimehook.policy.rules import Rule


class ContainerSpec(Struct, frozen=True):
    name: str
    cpu_request: int
    cpu_limit: int
    memory_request: int
    memory_limit: int
    # An init container that is not a sidecar ends before the next container is made.
    finishes: bool
    hugepages: tuple[str, ...] = ()  # see Container

    def container(self, pod: Resources) -> Container:
        """Returns the container as kubelet would create it. One with no limits gets the pod-level limits in `pod`."""
        cpu_limit = self.cpu_limit or (pod.cpu_limit if pod.cpu_quota else 0)
        memory_limit = self.memory_limit or pod.memory_limit
        resources = _resources(self.cpu_request or cpu_limit, cpu_limit, memory_limit)
        return Container(self.name, resources, hugepages=self.hugepages)


def _resources(cpu_request: int, cpu_limit: int, memory_limit: int) -> Resources:
    quota = quota_for(cpu_limit, DEFAULT_PERIOD) if cpu_limit else 0
    return Resources(DEFAULT_PERIOD, quota, shares_for(cpu_request), memory_limit)


class PodSpec(Struct, frozen=True):
    pod: Pod
    containers: tuple[ContainerSpec, ...]
    # These two come from the pod-level `resources`.
    limits: Resources
    memory_request: int
    template: Entry
    origin: str  # where its template stands, in a kind that is not one of Kubernetes' own

    def memory_requests(self) -> dict[str, int]:
        lasting = [one.name for one in self.containers if not one.finishes]
        return share_pod_request(
            self.memory_request, {one.name: one.memory_request for one in self.containers}, lasting
        )


class Manifest(Struct, frozen=True):
    pods: list[PodSpec]
    passed_over: list[str]  # the objects that have no pod template
    slips: list[ManifestWarning]
    rules: dict[str, Rule] = {}
    has_custom: bool = False  # whether one of `passed_over` is a custom resource, whose operator may make pods


def read_manifest(data: bytes, namespace: str) -> Manifest:
    """Reads every pod, pod template and ResourceRule in a file, with warnings about mistakes. Raises DocumentError."""
    found, rules, has_custom = Manifest([], [], []), [], False
    for one in read_objects(data):
        if is_rule(one):
            rules.append(one)
            continue
        why, templates = "", one.templates()
        try:
            pods = [_pod(one, template, f"pod{len(found.pods) + n}", namespace) for n, template in enumerate(templates)]
        except DocumentError as error:
            if one.is_workload:
                raise
            pods, why = [], f" (what looks like a pod template is none: line {error.line}, {error})"
        found.pods.extend(pods)
        found.slips.extend(one.warnings(templates))
        if not pods:
            found.passed_over.append(f"{one}{why}")
            has_custom |= one.is_custom
    return replace(found, rules=rules_among(rules), has_custom=has_custom)


def _text(entry: Entry) -> str:
    return "" if entry.value is None else entry.text()


def _name(container: Entry) -> str:
    """Returns a container's name. It may be missing, because Knative and some other controllers fill it in."""
    return _text(container.at("name")) or "unnamed"


def _texts(entry: Entry) -> dict[str, str]:
    return {key: _text(value) for key, value in entry.fields().items()}


def _pod(owner: Object, template: Entry, pod_id: str, namespace: str) -> PodSpec:
    entry, main = owner.entry, template.at("spec", "containers")
    if not main.items():
        raise main.error("a pod needs at least one container")
    containers = (
        *(_container(item, init=True) for item in template.at("spec", "initContainers").items()),
        *(_container(item, init=False) for item in main.items()),
    )
    stated = _stated(template.at("spec"))
    whole = _whole_pod(stated, containers)
    pod = Pod(
        id=pod_id,
        uid=pod_id,
        namespace=_text(entry.at("metadata", "namespace")) or namespace,
        name=owner.name,
        labels=_texts(template.at("metadata", "labels")),
        annotations=own_annotations(_texts(template.at("metadata", "annotations"))),
        cgroup_parent=f"/kubepods/{_qos_level([whole] if any(stated) else containers)}{pod_id}",
        handler=_text(template.at("spec", "runtimeClassName")),
        resources=_resources(whole.cpu_request, whole.cpu_limit, whole.memory_limit),
        watched=True,
        priority_class=_text(template.at("spec", "priorityClassName")),
        exclusive_cpus={
            _name(item): count
            for kind in ("initContainers", "containers")
            for item in template.at("spec", kind).items()
            if (limit := item.at("resources", "limits", RESOURCE)).value and (count := limit.parse(parse_api_quantity))
        },
    )
    _, cpu_limit, _, memory_limit = stated
    limits = _resources(0, cpu_limit or 0, memory_limit or 0)
    origin = "" if owner.is_workload else f"{template.key} of a {owner.kind}"
    return PodSpec(pod, containers, limits, whole.memory_request if any(stated) else 0, template, origin)


def _whole_pod(stated: list[int | None], containers: Sequence[ContainerSpec]) -> ContainerSpec:
    """Returns the pod's requests and limits: the pod-level ones, or else the most that its containers need at once."""

    def peak(field: str) -> int:
        most = lasting = 0
        for one in containers:
            most = max(most, lasting + getattr(one, field))
            lasting += 0 if one.finishes else getattr(one, field)
        return most

    amounts: list[int] = []
    for resource, request, limit in zip(("cpu", "memory"), stated[::2], stated[1::2], strict=True):
        # The API server fills in a missing pod-level request from the containers' requests, or else from the limit.
        filled = peak(f"{resource}_request") or limit or 0
        amounts += [filled if request is None else request, limit or peak(f"{resource}_limit")]
    cpu_request, cpu_limit, memory_request, memory_limit = amounts
    return ContainerSpec("", cpu_request, cpu_limit, memory_request, memory_limit, finishes=False)


def _qos_level(containers: Sequence[ContainerSpec]) -> str:
    pairs = [pair for c in containers for pair in ((c.cpu_request, c.cpu_limit), (c.memory_request, c.memory_limit))]
    if all(limit > 0 and request == limit for request, limit in pairs):
        return ""
    return "burstable/" if any(map(any, pairs)) else "besteffort/"


def _memory(text: str) -> int:
    """Parses a memory quantity. Unlike our config, Kubernetes accepts thousandths of a byte."""
    return parse_api_quantity(text) if re.fullmatch("[0-9.]+m", text) else parse_bytes(text)


def _plain(text: str) -> str:
    """Removes the underscores from a number such as 1_000, as kubectl's YAML parser does."""
    return text.replace("_", "") if re.fullmatch("[0-9][0-9_]*", text) else text


def _stated(entry: Entry) -> list[int | None]:
    """Returns the CPU request and limit, and then the memory request and limit, of a pod or a container."""
    amounts = []
    for resource, parser in (("cpu", parse_millicores), ("memory", _memory)):
        for side in ("requests", "limits"):
            amount = entry.at("resources", side, resource)
            amounts.append(None if amount.value is None else replace(amount, value=_plain(amount.text())).parse(parser))
    return amounts


def _hugepages(entry: Entry) -> tuple[str, ...]:
    """Returns the hugepage sizes that a container asks for. Kubernetes requires a limit for each."""
    limits = entry.at("resources", "limits").fields().items()
    asked = ((name.removeprefix("hugepages-"), amount) for name, amount in limits if name.startswith("hugepages-"))
    sizes = (replace(amount, value=size) for size, amount in asked if amount.value and amount.parse(_memory))
    return tuple(page_size_name(size.parse(_memory) // 1024) for size in sizes)


def _container(entry: Entry, init: bool) -> ContainerSpec:
    cpu, cpu_limit, memory, memory_limit = _stated(entry)
    cpu_limit, memory_limit = cpu_limit or 0, memory_limit or 0
    # The API server fills in a missing request from the limit.
    cpu_request, memory_request = cpu_limit if cpu is None else cpu, memory_limit if memory is None else memory
    finishes = init and _text(entry.at("restartPolicy")) != "Always"
    return ContainerSpec(
        _name(entry), cpu_request, cpu_limit, memory_request, memory_limit, finishes, _hugepages(entry)
    )
