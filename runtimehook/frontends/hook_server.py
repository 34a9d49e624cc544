"""Koordinator's RuntimeHookService, as engine calls.

koord-runtime-proxy names no sandbox id, and says neither how a call ended nor that anything was removed. So a Post
hook only prompts a look at the runtime.
"""

import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import grpc
from boltons.cacheutils import LRI
from boltons.fileutils import atomic_save
from google.protobuf.message import DecodeError

from runtimehook.clients.cri import hugepages_from, resources_from, resources_to
from runtimehook.engine import calls
from runtimehook.engine.core import Engine
from runtimehook.frontends.listener import listening
from runtimehook.model.errors import OperatorError, Refused
from runtimehook.model.workload.annotations import STAMP_KEY, own_annotations
from runtimehook.model.workload.bounds import kept_labels
from runtimehook.model.workload.pods import Container, Pod
from runtimehook.wire import hook_pb2 as hook

# A hook shares kubelet's deadline with the call that it precedes. Only the passing of `patience` ends an update.
FRONTEND = calls.Frontend(
    "hook-server",
    calls.Deadlines(lookup=5, start=20, patience=5),
    no_grants="exclusive CPUs are unsupported in hook-server mode",
)
_SERVICE = "/runtime.v1alpha1.RuntimeHookService"
_MAX_TICKETS = 1000  # No hook says that a create has failed, so its ticket stays until it is the oldest.


class HookServer(grpc.GenericRpcHandler):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._tickets: dict[tuple[str, str, int], object] = LRI(_MAX_TICKETS)
        self.stages: dict[str, Callable[[bytes], Awaitable[bytes | None]]] = {
            "PreRunPodSandbox": self._sandbox_changed,
            "PostStopPodSandbox": self._sandbox_changed,
            "PreCreateContainer": self._create,
            "PreStartContainer": self._start,
            "PostStartContainer": self._container_changed,
            "PostStopContainer": self._container_changed,
            "PreUpdateContainerResources": self._update,
        }

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[bytes, bytes] | None":
        stage = self.stages.get(handler_call_details.method.removeprefix(f"{_SERVICE}/").removesuffix("Hook"))
        if stage is None:
            return None

        async def handle(data: bytes, context: grpc.aio.ServicerContext[bytes, bytes]) -> bytes:
            try:
                return await stage(data) or b""
            except DecodeError:
                return b""  # an empty reply changes nothing
            except Refused as refusal:
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(refusal))
                raise

        return grpc.unary_unary_rpc_method_handler(handle)

    async def _sandbox_changed(self, _: bytes) -> None:
        self._engine.observe(calls.Changed())

    async def _container_changed(self, data: bytes) -> None:
        container_id = hook.ContainerRequest.FromString(data).container_meta.id
        self._engine.observe(calls.Unsure(container_id) if container_id else calls.Changed())

    async def _create(self, data: bytes) -> bytes:
        request = hook.ContainerRequest.FromString(data)
        meta, annotations = request.pod_meta, own_annotations(request.pod_annotations)
        labels, keys = kept_labels(request.pod_labels, self._engine.runtime.wanted_labels)
        pod = Pod(
            "", meta.uid, meta.namespace, meta.name, labels, annotations, request.pod_cgroup_parent, label_keys=keys
        )
        asked = request.container_resources
        container = Container.requested(request.container_meta.name, resources_from(asked), "", hugepages_from(asked))
        decision = await self._engine.create(pod, container)
        self._tickets[_name(request)] = decision.ticket
        return _reply(request, decision)

    async def _start(self, data: bytes) -> None:
        request = hook.ContainerRequest.FromString(data)
        if container_id := request.container_meta.id:
            self._engine.observe(calls.Created(container_id, self._tickets.pop(_name(request), None)))
            await self._engine.start(container_id)

    async def _update(self, data: bytes) -> bytes:
        request = hook.ContainerRequest.FromString(data)
        asked, last_reply = (
            resources_from(request.container_resources),
            request.container_annotations.get(STAMP_KEY, ""),
        )
        return _reply(request, await self._engine.update(request.container_meta.id, asked, last_reply))


def _name(request: hook.ContainerRequest) -> tuple[str, str, int]:
    return request.pod_meta.uid, request.container_meta.name, request.container_meta.attempt


def _reply(request: hook.ContainerRequest, decision: calls.Decision) -> bytes:
    if not decision.patch or not request.HasField("container_resources"):
        return b""
    # The proxy takes an unset cpuset or OOM score for a value, so the reply starts as a copy of the request.
    reply = hook.ContainerResponse(
        container_resources=request.container_resources, container_annotations={STAMP_KEY: decision.stamp}
    )
    reply.container_resources.MergeFrom(resources_to(decision.patch))
    return reply.SerializeToString()


@asynccontextmanager
async def serving(engine: Engine, path: Path, runtime: Path, registration: Path, policy: str) -> AsyncIterator[None]:
    server = HookServer(engine)
    async with listening(path, runtime, server):
        content = {"remote-endpoint": str(path), "failure-policy": policy, "runtime-hooks": list(server.stages)}
        try:
            registration.parent.mkdir(parents=True, exist_ok=True)
            # The proxy reads every file whose name ends in json, and crashes on one that is still empty.
            with atomic_save(str(registration), overwrite_part=True) as file:
                file.write(json.dumps(content).encode())
        except OSError as error:
            raise OperatorError(
                f"cannot write {registration}: {error.strerror}", "Run as root, or set --hook-dir."
            ) from error
        try:
            yield
        finally:
            with suppress(OSError):
                registration.unlink()
