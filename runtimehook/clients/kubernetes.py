"""The Kubernetes API: Events, one pod's memory requests, watches on this node and its pods, and their status."""

import asyncio
import os
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from http import HTTPStatus
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from runtimehook.clients._objects import Json, requests_of
from runtimehook.model._cluster import APPLIED, READY, RESOURCE, ApiNode, ApiPod, Condition
from runtimehook.model.workload import Notice, Pod, Requests

if TYPE_CHECKING:
    from lightkube import AsyncClient

T = TypeVar("T")
_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TIMEOUT = 10
# kubelet replaces its client certificate without telling anybody.
_CLIENT_LIFE = 3600
_WATCH_LIFE = 300
_CHUNK = 50  # pods in one reply, which bounds the memory that a list takes
LISTED, EXPIRED = "LISTED", "EXPIRED"


class ApiFailure(Exception):
    """The API server did not answer, or refused."""


@contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library, TLS, YAML and a garbled answer each raise their own kinds
        why = "timed out waiting for the API server" if isinstance(error, TimeoutError) else error
        raise ApiFailure(f"{type(error).__name__}: {why}") from error


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def _condition_patch(kind: str, old: Condition | None, new: Condition | None) -> Json:
    if new is None:
        return {"type": kind, "$patch": "delete"}
    turned = {} if old and old.status == new.status else {"lastTransitionTime": _now()}
    return {"type": kind, "status": str(new.status), "reason": new.reason, "message": new.message, **turned}


class Api:
    def __init__(self, kubeconfig: Path | None) -> None:
        self._kubeconfig = kubeconfig
        self._client: AsyncClient | None = None
        self._expires = 0.0
        self._opening = asyncio.Lock()

    @classmethod
    def find(cls, kubeconfig: Path | None) -> "Api | None":
        in_pod = "KUBERNETES_SERVICE_HOST" in os.environ and (_SERVICE_ACCOUNT / "token").exists()
        return cls(kubeconfig) if kubeconfig or in_pod else None

    async def prepare(self) -> None:
        """Loads the library and the credentials, for which the first pod would otherwise wait. Sends nothing."""
        await self._call(lambda _: asyncio.sleep(0))

    async def requests(self, pod: Pod) -> Requests | None:
        """None: the API server has no such pod, or has another by that name."""

        async def get(client: "AsyncClient") -> Requests | None:
            from lightkube import ApiError
            from lightkube.resources import core_v1

            try:
                found = (await client.get(core_v1.Pod, pod.name, namespace=pod.namespace)).to_dict()
            except ApiError as error:
                # The node authorizer answers 403 for a pod that it does not know, such as a mirror not yet made.
                if error.status.code == 404 or "no relationship found" in str(error.status.message):
                    return None
                raise
            # A static pod's UID on the node is the hash in its mirror's annotation.
            mirrored = found["metadata"].get("annotations", {}).get("kubernetes.io/config.mirror")
            return requests_of(found) if pod.uid in (found["metadata"].get("uid"), mirrored) else None

        return await self._call(get)

    async def post(self, notice: Notice) -> None:
        async def create(client: "AsyncClient") -> None:
            from lightkube.resources import core_v1

            pod, now = notice.pod, _now()
            about = {"apiVersion": "v1", "kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid}
            event = {
                "metadata": {"namespace": pod.namespace, "name": f"{pod.name[:200].rstrip('-.')}.{time.time_ns():x}"},
                "involvedObject": about,
                "type": "Warning" if notice.warning else "Normal",
                "reason": notice.reason,
                "message": notice.message[:1024],
                "source": {"component": "runtimehook"},
                "firstTimestamp": now,
                "lastTimestamp": now,
                "count": 1,
            }
            await client.create(cast(core_v1.Event, core_v1.Event.from_dict(event)))

        await self._call(create)

    async def set_pod_condition(self, pod: ApiPod, condition: Condition | None) -> None:
        """The UID keeps the patch off a new pod of the same name."""
        status = {"conditions": [_condition_patch(APPLIED, pod.condition, condition)]}
        await self._patch("Pod", pod.name, {"metadata": {"uid": pod.api_uid}, "status": status}, pod.namespace)

    async def set_node_status(
        self, name: str, node: ApiNode, advertised: str | None, condition: Condition | None
    ) -> None:
        status: Json = {"capacity": {RESOURCE: advertised}} if advertised != node.advertised else {}
        if condition != node.condition:
            beat = {"lastHeartbeatTime": _now()} if condition else {}
            status["conditions"] = [_condition_patch(READY, node.condition, condition) | beat]
        await self._patch("Node", name, {"status": status})

    async def remove_taint(self, name: str, node: ApiNode, key: str) -> None:
        """Fails if the list has changed meanwhile, so that no other taint is lost."""
        path = f"/spec/taints/{node.taints.index(key)}"
        await self._patch(
            "Node", name, [{"op": "test", "path": f"{path}/key", "value": key}, {"op": "remove", "path": path}]
        )

    async def follow(self, kind: str, fields: dict[str, str], version: str) -> AsyncIterator[tuple[str, Json]]:
        """Watches from a resource version, or with none lists first. Yields each event's type and object.

        The end of the list is the type LISTED, and EXPIRED says that the next call must list. A watch ends after some
        minutes, since nothing else shows a dead connection. It has a client of its own, with the latest credentials.
        """
        with _failures():
            client = await asyncio.to_thread(self._open)
        from lightkube import ApiError
        from lightkube.resources import core_v1

        resource, namespace = getattr(core_v1, kind), "*" if kind == "Pod" else None
        selected: Any = {"namespace": namespace, "fields": fields}
        try:
            with _failures():
                if not version:
                    listing = client.list(resource, chunk_size=_CHUNK, **selected)
                    async for found in listing:
                        yield "ADDED", found.to_dict()
                    version = listing.resourceVersion
                    yield LISTED, {"metadata": {"resourceVersion": version}}
                events = aiter(client.watch(resource, resource_version=version, **selected))
                until = asyncio.get_running_loop().time() + _WATCH_LIFE * random.uniform(1, 2)
                try:
                    while True:
                        async with asyncio.timeout_at(until):
                            event, found = await anext(events)
                        yield event, found.to_dict()
                except TimeoutError:
                    return
                except ApiError as error:
                    if error.status.code != HTTPStatus.GONE:
                        raise
                    yield EXPIRED, {"metadata": {"resourceVersion": ""}}
        finally:
            await client.close()

    async def _patch(self, kind: str, name: str, body: Json | list[Json], namespace: str | None = None) -> None:
        """A list is a JSON patch of the object. Anything else is merged into its status."""

        async def patch(client: "AsyncClient") -> None:
            from lightkube.resources import core_v1
            from lightkube.types import PatchType

            whole = getattr(core_v1, kind)
            resource, how = (whole, PatchType.JSON) if isinstance(body, list) else (whole.Status, PatchType.STRATEGIC)
            await client.patch(resource, name, body, namespace=namespace, patch_type=how, field_manager="runtimehook")

        await self._call(patch)

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.close()

    async def _call(self, work: Callable[["AsyncClient"], Awaitable[T]]) -> T:
        try:
            with _failures():
                async with self._opening:
                    if self._client is None or time.monotonic() > self._expires:
                        await self.close()
                        self._client = await asyncio.to_thread(self._open)
                        self._expires = time.monotonic() + _CLIENT_LIFE
                    client = self._client
                async with asyncio.timeout(_TIMEOUT):
                    return await work(client)
        except ApiFailure:
            self._expires = min(self._expires, time.monotonic() + _TIMEOUT)
            raise

    def _open(self) -> "AsyncClient":
        # Imported here because it costs 10 MiB, which a node without the API need not pay.
        from lightkube import AsyncClient, KubeConfig

        for module in ("lightkube.resources.core_v1", "anyio._backends._asyncio"):
            with suppress(ImportError):  # what the first call would import on the loop
                import_module(module)
        config = KubeConfig.from_file(self._kubeconfig) if self._kubeconfig else KubeConfig.from_service_account()
        return AsyncClient(config)
