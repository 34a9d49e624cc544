"""The CRI proxy. It decodes only the calls that it edits or follows; the rest pass as bytes."""

import asyncio
from functools import partial
from typing import TypeVar

import grpc
from google.protobuf.message import DecodeError, Message
from msgspec.structs import replace

from runtimehook.clients.cri import device_hints_from, hugepages_from, pod_from, resources_from, resources_to
from runtimehook.engine import calls
from runtimehook.engine.core import Engine
from runtimehook.frontends import relay
from runtimehook.frontends.relay import Forward
from runtimehook.model.errors import Refused
from runtimehook.model.workload.annotations import STAMP_KEY
from runtimehook.model.workload.bounds import LabelKeys
from runtimehook.model.workload.pods import PLAIN_PATH, Container, Pod
from runtimehook.wire import cri_pb2 as cri

M = TypeVar("M", bound=Message)
# kubelet allows a call two minutes.
FRONTEND = calls.Frontend("proxy", calls.Deadlines(lookup=10, start=30, patience=240))

# Known to be unary, which grpcio relays faster than a stream. Any other method is relayed as a stream.
_UNARY = {
    "RuntimeService": """Version Status RuntimeConfig UpdateRuntimeConfig
        RunPodSandbox StopPodSandbox RemovePodSandbox PodSandboxStatus ListPodSandbox UpdatePodSandboxResources
        CreateContainer StartContainer StopContainer RemoveContainer ListContainers ContainerStatus
        UpdateContainerResources ReopenContainerLog CheckpointContainer ExecSync Exec Attach PortForward
        ContainerStats ListContainerStats PodSandboxStats ListPodSandboxStats
        ListMetricDescriptors ListPodSandboxMetrics""",
    "ImageService": "ListImages ImageStatus PullImage RemoveImage ImageFsInfo",
}
# After any of these the runtime may still have done the work.
_CUT_OFF = (grpc.StatusCode.CANCELLED, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.UNAVAILABLE)


def _decode(kind: type[M], data: bytes) -> M | None:
    """What we cannot read is the runtime's to judge."""
    try:
        return kind.FromString(data)
    except DecodeError:
        return None


def _id(data: bytes) -> str:
    ref = _decode(cri.Ref, data)
    return ref.id if ref else ""


def _pod_of(create: bytes, labels: LabelKeys) -> Pod | None:
    request = _decode(cri.CreateContainerRequest, create)
    if request is None or not request.pod_sandbox_id:
        return None
    return pod_from(request.pod_sandbox_id, request.sandbox_config, request.sandbox_config.linux, "", labels)


def _rejected(error: BaseException) -> bool:
    """Whether a call certainly did not happen."""
    return isinstance(error, grpc.aio.AioRpcError) and error.code() not in _CUT_OFF


class Proxy(grpc.GenericRpcHandler):
    def __init__(self, engine: Engine) -> None:
        self._engine, self._channel = engine, engine.runtime.channel
        hooks: dict[str, relay.Hook] = {
            "RunPodSandbox": self._run_sandbox,
            "CreateContainer": self._create,
            "StartContainer": self._start,
            "UpdateContainerResources": self._update,
            "UpdatePodSandboxResources": self._resize_pod,
            "StopContainer": partial(self._follow, calls.Exited),
            "RemoveContainer": partial(self._follow, calls.Exited),
            "StopPodSandbox": partial(self._follow, calls.SandboxDown),
            "RemovePodSandbox": partial(self._follow, calls.SandboxDown),
        }
        self._handlers = {
            (path := f"/runtime.{version}.{service}/{name}"): relay.unary(self._channel, path, hooks.get(name))
            for version in ("v1", "v1alpha2")
            for service, names in _UNARY.items()
            for name in names.split()
        }

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[bytes, bytes]":
        method = handler_call_details.method
        return self._handlers.get(method) or relay.streaming(self._channel, method)

    async def _run_sandbox(self, data: bytes, forward: Forward) -> bytes:
        request = _decode(cri.RunPodSandboxRequest, data)
        if request is None:
            return await forward(data)
        config = request.config
        pod = pod_from("", config, config.linux, request.runtime_handler, self._engine.runtime.wanted_labels)
        if parent := (await self._engine.sandbox(pod)).parent:
            config.linux.cgroup_parent = parent + PLAIN_PATH
            data = request.SerializeToString()
        reply = await forward(data)
        if pod_id := _id(reply):
            pod = replace(pod, id=pod_id, cgroup_parent=config.linux.cgroup_parent)
            self._engine.observe(calls.SandboxUp(pod))
        return reply

    async def _create(self, data: bytes, forward: Forward) -> bytes:
        request = _decode(cri.ShallowCreateRequest, data)
        if request is None or not (
            pod := self._engine.known_pod(request.pod_sandbox_id) or _pod_of(data, self._engine.runtime.wanted_labels)
        ):
            return await forward(data)
        config, resources = request.config, resources_from(request.config.linux.resources)
        container = Container.requested(config.metadata.name, resources, "", hugepages_from(config.linux.resources))
        decision = await self._engine.create(pod, container, hints=partial(device_hints_from, data))
        if decision.patch:
            config.linux.resources.MergeFrom(resources_to(decision.patch))
            config.annotations[STAMP_KEY] = decision.stamp
            data = request.SerializeToString()
        if decision.parent and (whole := _decode(cri.CreateContainerRequest, data)):
            whole.sandbox_config.linux.cgroup_parent = decision.parent + PLAIN_PATH
            data = whole.SerializeToString()
        try:
            reply = await forward(data)
        except BaseException as error:
            self._engine.observe(calls.CreateFailed(decision.ticket, maybe=not _rejected(error)))
            raise
        created = _id(reply)
        outcome = (
            calls.Created(created, decision.ticket) if created else calls.CreateFailed(decision.ticket, maybe=True)
        )
        asyncio.get_running_loop().call_soon(self._engine.observe, outcome)  # after the reply, and before the next call
        return reply

    async def _start(self, data: bytes, forward: Forward) -> bytes:
        if container_id := _id(data):
            await self._engine.start(container_id)
        return await self._follow(calls.Started, data, forward)

    async def _update(self, data: bytes, forward: Forward) -> bytes:
        request = _decode(cri.UpdateContainerResourcesRequest, data)
        if request is None or not request.container_id:
            return await forward(data)
        container_id = request.container_id
        try:
            decision = await self._engine.update(container_id, resources_from(request.linux))
            if decision.patch:
                request.linux.MergeFrom(resources_to(decision.patch))
                data = request.SerializeToString()
            reply = await forward(data)
        except Refused:
            raise  # nothing was begun
        except BaseException as error:
            self._engine.observe(calls.Updated(container_id, False) if _rejected(error) else calls.Unsure(container_id))
            raise
        self._engine.observe(calls.Updated(container_id))
        return reply

    async def _resize_pod(self, data: bytes, forward: Forward) -> bytes:
        # kubelet goes on with the resize where the runtime does not implement this call, so its answer does not matter.
        if request := _decode(cri.UpdatePodSandboxResourcesRequest, data):
            told, overhead = resources_from(request.resources), resources_from(request.overhead)
            self._engine.resize_pod(request.pod_sandbox_id, told, overhead)
        return await forward(data)

    async def _follow(
        self, event: type[calls.Started | calls.Exited | calls.SandboxDown], data: bytes, forward: Forward
    ) -> bytes:
        if not (target := _id(data)):
            return await forward(data)
        try:
            reply = await forward(data)
        except BaseException:
            self._engine.observe(calls.Unsure(target))
            raise
        self._engine.observe(event(target))
        return reply
