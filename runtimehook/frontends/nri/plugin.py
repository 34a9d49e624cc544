"""NRI's Plugin service, as engine calls."""

import re
from collections.abc import Awaitable, Callable

from google.protobuf.message import Message

from runtimehook.engine import calls
from runtimehook.engine.core import Engine
from runtimehook.frontends.nri.validator import ANSWERED_KEY, SERVICE, OptedIn, opting_in
from runtimehook.model.cgroups import expand_slice
from runtimehook.model.errors import Refused
from runtimehook.model.workload.annotations import STAMP_KEY, own_annotations
from runtimehook.model.workload.bounds import LabelKeys, kept_labels
from runtimehook.model.workload.devices import DeviceFile, DeviceHints, ids_in
from runtimehook.model.workload.pods import Container, Pod
from runtimehook.model.workload.resources import Resources
from runtimehook.wire import nri_pb2 as nri

DEFAULT_TIMEOUT = 2.0
_MAX_TIMEOUT = 30.0
_FAILED_PRECONDITION, _UNIMPLEMENTED = 9, 12
# In the order of their numbers, from 1. Every NRI version knows these; one bit that it does not know fails Configure.
_EVENTS = (
    "RunPodSandbox",
    "StopPodSandbox",
    "RemovePodSandbox",
    "CreateContainer",
    "PostCreateContainer",
    "StartContainer",
    "PostStartContainer",
    "UpdateContainer",
    "PostUpdateContainer",
    "StopContainer",
    "RemoveContainer",
)
_BY_NUMBER = dict(enumerate(_EVENTS, 1))
# Event 12, UpdatePodSandbox. containerd knows it from 2.2, and sends it from 2.3.
_POD_RESIZES, _POD_RESIZES_FROM = 1 << 11, (2, 2)
_VALIDATES_FROM = (2, 2)
_NO_RESOURCES = nri.Resources()


def _deadlines(timeout: float) -> calls.Deadlines:
    """The runtime drops a plugin that misses its timeout, and then starts containers unadjusted."""
    return calls.Deadlines(lookup=timeout * 0.3, start=timeout * 0.5, patience=timeout * 5)


FRONTEND = calls.Frontend("nri", _deadlines(DEFAULT_TIMEOUT), inside_runtime=True)


def _resources_from(message: nri.Resources) -> Resources:
    cpu, unified = message.cpu, message.unified
    return Resources(
        cpu_period=cpu.period.value,
        cpu_quota=cpu.quota.value,
        cpu_shares=cpu.shares.value,
        memory_limit=message.memory.limit.value,
        cpuset_cpus=cpu.cpus,
        cpuset_mems=cpu.mems,
        unified={key: unified[key] for key in unified},  # quicker than dict() for a protobuf map
    )


def _device_hints(container: nri.Container) -> DeviceHints:
    """containerd has already turned CDI devices into device files."""
    files = (DeviceFile.numbered(one.path, one.type, one.major, one.minor) for one in container.linux.devices)
    return DeviceHints(tuple(files), (), ids_in(container.env))


def _fill(message: nri.Resources, patch: Resources) -> None:
    """Only what the patch states: a field that two plugins set fails the request, even with one value."""
    message.cpu.cpus, message.cpu.mems = patch.cpuset_cpus, patch.cpuset_mems
    message.unified.update(patch.unified)
    if patch.cpu_quota:
        message.cpu.quota.value = patch.cpu_quota
    if patch.cpu_shares:
        message.cpu.shares.value = patch.cpu_shares
    if patch.memory_limit:
        message.memory.limit.value = patch.memory_limit
    if patch.cpu_period:
        message.cpu.period.value = patch.cpu_period


def _pod_from(pod: nri.Pod, wanted_labels: LabelKeys) -> Pod:
    labels, label_keys = kept_labels(pod.labels, wanted_labels)
    return Pod(
        id=pod.id,
        uid=pod.uid,
        namespace=pod.namespace,
        name=pod.name,
        labels=labels,
        label_keys=label_keys,
        annotations=own_annotations(pod.annotations),
        cgroup_parent=expand_slice(pod.linux.cgroup_parent),
        handler=pod.runtime_handler,
        resources=_resources_from(pod.linux.pod_resources),
    )


class Plugin:
    """Serves one connection."""

    name = "runtimehook"

    def __init__(self, engine: Engine, opted_in: OptedIn) -> None:
        self._engine, self._opted_in = engine, opted_in
        self._can_validate = False
        self._listed: dict[str, dict[str, bool]] = {}  # from a Synchronize that comes in several parts
        # Awaited during the empty update that the daemon sends for its own container; see `Link._leave`.
        self.on_own_update: Callable[[], Awaitable[None]] | None = None
        self.runtime = ""
        self.timeout = DEFAULT_TIMEOUT
        self.synchronized = False

    async def answer(self, request: nri.Request) -> nri.Response:
        """Raises DecodeError."""
        method, payload = request.method if request.service == SERVICE else "", request.payload
        reply: Message | None = None
        try:
            if method in _EVENTS:
                event = nri.ShallowEvent.FromString(payload)
                reply = await self._event(method, event.pod, event.container, event.linux_resources)
            elif method == "StateChange":
                change = nri.ShallowStateChange.FromString(payload)
                await self._event(_BY_NUMBER.get(change.event, ""), change.pod, change.container, _NO_RESOURCES)
            elif method == "UpdatePodSandbox":
                resize = nri.UpdatePodSandboxRequest.FromString(payload)
                told, overhead = map(_resources_from, (resize.linux_resources, resize.overhead_linux_resources))
                self._engine.resize_pod(resize.pod.id, told, overhead)
            elif method == "Configure":
                reply = self._configure(nri.ConfigureRequest.FromString(payload), request.timeout_nano)
            elif method == "Synchronize":
                reply = self._synchronize(nri.SynchronizeRequest.FromString(payload))
            elif method != "Shutdown":
                return _failure(_UNIMPLEMENTED, f"{request.service}/{request.method} is not implemented")
        except Refused as refusal:
            return _failure(_FAILED_PRECONDITION, str(refusal))
        return nri.Response(payload=reply.SerializeToString() if reply else b"")

    def _configure(self, request: nri.ConfigureRequest, timeout_nano: int) -> nri.ConfigureResponse:
        # NRI 0.6 does not state its timeout, but this very call runs under it.
        stated = request.request_timeout / 1e3 or timeout_nano / 1e9
        self.timeout = min(stated, _MAX_TIMEOUT) if stated > 0 else DEFAULT_TIMEOUT
        self.runtime = f"{request.runtime_name} {request.runtime_version}"
        self._engine.frontend.deadlines = _deadlines(self.timeout)
        self._engine.frontend.refuses_starts = request.runtime_name != "cri-o"
        events, release = 2 ** len(_EVENTS) - 1, tuple(map(int, re.findall("[0-9]{1,4}", request.runtime_version)[:2]))
        if request.runtime_name == "containerd" and release >= _POD_RESIZES_FROM:
            events |= _POD_RESIZES
        self._can_validate = request.runtime_name == "containerd" and release >= _VALIDATES_FROM
        return nri.ConfigureResponse(events=events)

    def _synchronize(self, request: nri.SynchronizeRequest) -> nri.SynchronizeResponse:
        if self._can_validate:
            self._listed |= opting_in(request.pods)
        if not request.more:
            self._opted_in.update(self._listed, complete=True)
            self._listed = {}
            self.synchronized = True
            self._engine.observe(calls.Unsure())
        return nri.SynchronizeResponse(more=request.more)

    async def _event(self, name: str, pod: bytes, container: nri.Container, asked: nri.Resources) -> Message | None:
        engine = self._engine
        match name:
            case "CreateContainer":
                return await self._create(pod, container)
            case "UpdateContainer":
                return await self._update(container.id, asked)
            case "StartContainer":
                await engine.start(container.id, container.pid, lambda: (self._pod(pod)[0], container.name))
            case "RunPodSandbox":
                engine.observe(calls.SandboxUp(*self._pod(pod)))
                if self._can_validate and (opted_in := opting_in([pod])):
                    self._opted_in.update(opted_in)
            case "StopPodSandbox" | "RemovePodSandbox":
                engine.observe(calls.SandboxDown(pod_id := nri.PodRef.FromString(pod).id))
                await self._opted_in.remove(pod_id)
            case "PostCreateContainer":
                engine.observe(calls.Created(container.id))
            case "PostStartContainer":
                engine.observe(calls.Started(container.id))
            case "PostUpdateContainer":
                engine.observe(calls.Updated(container.id))
            case "StopContainer" | "RemoveContainer":
                engine.observe(calls.Exited(container.id))
        return None

    def _pod(self, data: bytes) -> tuple[Pod, int]:
        """The pod, and its pause process."""
        ref, wanted_labels = nri.PodRef.FromString(data), self._engine.runtime.wanted_labels
        return self._engine.known_pod(ref.id) or _pod_from(nri.Pod.FromString(data), wanted_labels), ref.pid

    async def _create(self, data: bytes, container: nri.Container) -> nri.CreateContainerResponse:
        asked = container.linux.resources
        hugepages = tuple([one.page_size for one in asked.hugepage_limits if one.limit])
        requested = Container.requested(container.name, _resources_from(asked), container.id, hugepages)
        pod, pid = self._pod(data)
        decision = await self._engine.create(pod, requested, pid, lambda: _device_hints(container))
        reply = nri.CreateContainerResponse()
        if decision.patch:
            _fill(reply.adjust.linux.resources, decision.patch)
            reply.adjust.annotations[STAMP_KEY] = decision.stamp
        if decision.annotations:
            reply.adjust.annotations.update(decision.annotations)
        if self._opted_in.binds(pod.id, container.name):
            reply.adjust.annotations[ANSWERED_KEY] = "true"
        if decision.parent:
            reply.adjust.linux.cgroups_path = f"{decision.parent}/{container.id}"
        return reply

    async def _update(self, container_id: str, asked: nri.Resources) -> nri.UpdateContainerResponse:
        if self.on_own_update and container_id == self._engine.own_container and not asked.cpu.shares.value:
            await self.on_own_update()
            return nri.UpdateContainerResponse()
        decision = await self._engine.update(container_id, _resources_from(asked))
        reply = nri.UpdateContainerResponse()
        if decision.patch:
            _fill(reply.update.add(container_id=container_id).linux.resources, decision.patch)
        return reply


def _failure(code: int, text: str) -> nri.Response:
    return nri.Response(status=nri.Response.Status(code=code, message=text))
