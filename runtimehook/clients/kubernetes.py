"""The Kubernetes API: one pod's memory requests, and Events. It never lists and never watches."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from runtimehook.model.quantity import parse_api_quantity
from runtimehook.model.workload import Notice, Pod, Requests, share_pod_request

if TYPE_CHECKING:
    from lightkube import AsyncClient

T = TypeVar("T")
_SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_TIMEOUT = 10
# kubelet replaces its client certificate without telling anybody.
_CLIENT_LIFE = 3600


class ApiFailure(Exception):
    """The API server did not answer, or refused."""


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
                return _requests(pod, (await client.get(core_v1.Pod, pod.name, namespace=pod.namespace)).to_dict())
            except ApiError as error:
                # The node authorizer answers 403 for a pod that it does not know, such as a mirror not yet made.
                if error.status.code == 404 or "no relationship found" in str(error.status.message):
                    return None
                raise

        return await self._call(get)

    async def post(self, notice: Notice) -> None:
        async def create(client: "AsyncClient") -> None:
            from lightkube.resources import core_v1

            pod, now = notice.pod, datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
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

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.close()

    async def _call(self, work: Callable[["AsyncClient"], Awaitable[T]]) -> T:
        try:
            async with self._opening:
                if self._client is None or time.monotonic() > self._expires:
                    await self.close()
                    self._client = await asyncio.to_thread(self._open)
                    self._expires = time.monotonic() + _CLIENT_LIFE
                client = self._client
            async with asyncio.timeout(_TIMEOUT):
                return await work(client)
        except Exception as error:  # the library, TLS, YAML and a garbled answer each raise their own kinds
            self._expires = min(self._expires, time.monotonic() + _TIMEOUT)
            why = "timed out waiting for the API server" if isinstance(error, TimeoutError) else error
            raise ApiFailure(f"{type(error).__name__}: {why}") from error

    def _open(self) -> "AsyncClient":
        # Imported here because it costs 10 MiB, which a node without the API need not pay.
        from lightkube import AsyncClient, KubeConfig

        for module in ("lightkube.resources.core_v1", "anyio._backends._asyncio"):
            with suppress(ImportError):  # what the first call would import on the loop
                import_module(module)
        config = KubeConfig.from_file(self._kubeconfig) if self._kubeconfig else KubeConfig.from_service_account()
        return AsyncClient(config)


def _requests(pod: Pod, found: dict[str, Any]) -> Requests | None:
    metadata, spec, status = found["metadata"], found["spec"], found.get("status") or {}
    # A static pod's UID on the node is the hash in its mirror's annotation.
    if pod.uid not in (metadata.get("uid"), (metadata.get("annotations") or {}).get("kubernetes.io/config.mirror")):
        return None

    def memory(amounts: dict[str, str] | None) -> int:
        return parse_api_quantity((amounts or {}).get("memory", "0"))

    containers = (*spec.get("initContainers", ()), *spec["containers"])
    sizes = {one["name"]: memory((one.get("resources") or {}).get("requests")) for one in containers}
    # The spec of a resize that kubelet has not admitted can name any size.
    pending = any(one["type"] == "PodResizePending" for one in status.get("conditions", ())) or status.get(
        "resize"
    ) in ("Deferred", "Infeasible")
    for one in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())) if pending else ():
        sizes[one["name"]] = memory(one.get("allocatedResources") or (one.get("resources") or {}).get("requests"))
    # While a pod-level resize waits, only the status has the request that kubelet has admitted.
    whole = memory(((status if pending else spec).get("resources") or {}).get("requests"))
    sidecars = (one for one in spec.get("initContainers", ()) if one.get("restartPolicy") == "Always")
    return Requests(share_pod_request(whole, sizes, [one["name"] for one in (*sidecars, *spec["containers"])]), pending)
