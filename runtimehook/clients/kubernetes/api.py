"""Makes our calls to the Kubernetes API: it posts Events, watches what the daemon needs, and patches a status."""

import asyncio
import os
import random
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec

from runtimehook.clients.kubernetes.failures import ApiFailure
from runtimehook.clients.kubernetes.kubeconfig import SERVICE_ACCOUNT
from runtimehook.clients.kubernetes.objects import Json, requests_of
from runtimehook.clients.kubernetes.pages import Page, Pager, Splitter
from runtimehook.clients.kubernetes.session import Session, decode
from runtimehook.model.cluster import (
    HELD_UP,
    POD_CONDITIONS,
    READY,
    RESOURCE,
    ApiCause,
    ApiNode,
    ApiPod,
    Condition,
    Notice,
    Requests,
    api_root,
)
from runtimehook.model.workload.pods import Pod

T = TypeVar("T")
_WATCH_TIMEOUT = 300
_PAGE = 500
_PROBE_PERIOD = 30.0
_FIELD_MANAGER = {"fieldManager": "runtimehook"}
LISTED, EXPIRED, BOOKMARK = "LISTED", "EXPIRED", "BOOKMARK"


class _Page(Page):
    metadata: Json  # An answer without it did not come from an API server.


def _decoded(action: str, data: bytes | msgspec.Raw, kind: type[T]) -> T:
    try:
        found: T = decode(data, kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiFailure(f"cannot {action}: the answer is garbled: {error}", ApiCause.SERVER) from error
    return found


def _path(resource: str, name: str = "", namespace: str = "") -> str:
    parts = [*(["namespaces", namespace] if namespace else []), resource, *([name] if name else [])]
    return "/".join((api_root(resource), *(quote(part, safe="") for part in parts)))


def _at(version: str) -> Json:
    return {"metadata": {"resourceVersion": version}}


def timestamp() -> str:
    """Returns the present time as the API writes it."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time()))


def _condition_patch(kind: str, old: Condition | None, new: Condition | None) -> Json:
    if new is None:
        return {"type": kind, "$patch": "delete"}
    turned = {} if old and old.status == new.status else {"lastTransitionTime": timestamp()}
    return {"type": kind, "status": str(new.status), "reason": new.reason, "message": new.message, **turned}


def conditions_patch(pod: ApiPod, conditions: Mapping[str, Condition]) -> Json:
    """Sets our conditions on a pod and removes our others. The UID keeps the patch off a new pod of that name."""
    changes = ((kind, pod.conditions.get(kind), conditions.get(kind)) for kind in POD_CONDITIONS)
    status = {"conditions": [_condition_patch(kind, old, new) for kind, old, new in changes if old != new]}
    return {"metadata": {"uid": pod.api_uid}, "status": status}


class Api(Session):
    @classmethod
    def find(cls, kubeconfig: Path | None) -> "Api | None":
        in_pod = "KUBERNETES_SERVICE_HOST" in os.environ and (SERVICE_ACCOUNT / "token").exists()
        return cls(kubeconfig) if kubeconfig or in_pod else None

    async def monitor(self) -> None:
        """Keeps `health` up to date. Nobody retries an Event, so it may take a probe to see that an outage is over."""
        while True:
            await asyncio.sleep(_PROBE_PERIOD * random.uniform(1, 2))
            self.health.review()
            if self.health.unreachable_for() > _PROBE_PERIOD:
                await self.is_up()

    async def is_up(self) -> bool:
        with suppress(ApiFailure):
            await self.request("get the version", "GET", "/version", {})
            return True
        return False

    async def memory_requests(self, pod: Pod) -> Requests | None:
        """Fetches a pod's memory requests. Returns None if the pod is gone, or if another pod now has its name."""
        try:
            answer = await self.request("get pods", "GET", _path("pods", pod.name, pod.namespace), {})
        except ApiFailure as error:
            if error.about_one_object:
                return None
            raise
        found = _decoded("get pods", answer, Json)
        # A static pod's UID on the node is the hash in its mirror's annotation.
        mirrored = found["metadata"].get("annotations", {}).get("kubernetes.io/config.mirror")
        return requests_of(found) if pod.uid in (found["metadata"].get("uid"), mirrored) else None

    async def post(self, notice: Notice) -> None:
        pod = notice.pod
        about = {"kind": "Pod", "namespace": pod.namespace, "name": pod.name, "uid": pod.uid}
        await self._post_event(about, notice.reason, notice.message, notice.warning)

    async def warn_node(self, name: str, reason: str, message: str) -> None:
        """Posts a warning on a Node. The UID is the Node's name, which is what `kubectl describe node` looks for."""
        await self._post_event({"kind": "Node", "name": name, "uid": name}, reason, message, warning=True)

    async def _post_event(self, about: dict[str, str], reason: str, message: str, warning: bool) -> None:
        namespace, now = about.get("namespace", "default"), timestamp()
        event = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"namespace": namespace, "name": f"{about['name'][:200].rstrip('-.')}.{time.time_ns():x}"},
            "involvedObject": {"apiVersion": "v1", **about},
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message[:1024],
            "source": {"component": "runtimehook"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        path = _path("events", namespace=namespace)
        await self.request("create events", "POST", path, _FIELD_MANAGER, event, "application/json")

    async def set_pod_conditions(self, pod: ApiPod, conditions: Mapping[str, Condition]) -> None:
        await self._patch("Pod", pod.name, conditions_patch(pod, conditions), pod.namespace)

    async def set_held_up(self, pod: ApiPod, condition: Condition | None) -> None:
        """Sets or removes HeldUp. A failure changes nothing for our other requests."""
        status = {"conditions": [_condition_patch(HELD_UP, pod.held_up, condition)]}
        body, path = {"metadata": {"uid": pod.api_uid}, "status": status}, _path("pods", pod.name, pod.namespace)
        media = "application/strategic-merge-patch+json"
        await self.request_aside("patch pods/status", "PATCH", f"{path}/status", _FIELD_MANAGER, body, media)

    async def set_node_status(
        self, name: str, node: ApiNode, advertised: str | None, condition: Condition | None, heartbeat: bool = False
    ) -> None:
        """Patches our resource and our condition on a Node. `heartbeat` writes the condition even if unchanged."""
        status: Json = {"capacity": {RESOURCE: advertised}} if advertised != node.advertised else {}
        if heartbeat or condition != node.condition:
            beat = {"lastHeartbeatTime": timestamp()} if condition else {}
            status["conditions"] = [_condition_patch(READY, node.condition, condition) | beat]
        await self._patch("Node", name, {"status": status})

    async def withdraw(self, name: str) -> None:
        """Takes our resource and our condition off a Node, even if its kubelet is not there to update `allocatable`."""
        gone = {RESOURCE: None}
        status = {"capacity": gone, "allocatable": gone, "conditions": [_condition_patch(READY, None, None)]}
        await self._patch("Node", name, {"status": status})

    async def annotate(self, pod: ApiPod, key: str, value: str) -> None:
        body = {"metadata": {"uid": pod.api_uid, "annotations": {key: value}}}
        path, media = _path("pods", pod.name, pod.namespace), "application/merge-patch+json"
        await self.request("patch pods", "PATCH", path, _FIELD_MANAGER, body, media)

    async def delete(self, path: str) -> None:
        await self.request(f"delete {path.split('/')[-2]}", "DELETE", path, {})

    async def objects(self, resource: str, selector: dict[str, str], namespace: str = "") -> AsyncIterator[Json]:
        """Yields the latest state of the objects that match the selector, reading a page at a time."""
        async for event, found in self._list(resource, selector, "", namespace):
            if event != LISTED:
                yield found

    async def daemonset(self, namespace: str, name: str, patch: Json | None = None) -> Json:
        """Returns a DaemonSet, after applying a strategic merge patch to it if one is given."""
        path = _path("daemonsets", name, namespace)
        method, media = ("PATCH", "application/strategic-merge-patch+json") if patch else ("GET", "")
        action = f"{method.lower()} daemonsets"
        return _decoded(action, await self.request(action, method, path, {}, patch, media), Json)

    async def remove_taint(self, name: str, node: ApiNode, key: str) -> None:
        """Removes one taint from a Node. It fails if the taint has moved in the list, so that no other is lost."""
        path = f"/spec/taints/{node.taints.index(key)}"
        patch = [{"op": "test", "path": f"{path}/key", "value": key}, {"op": "remove", "path": path}]
        await self._patch("Node", name, patch)

    async def follow(
        self, kind: str, fields: dict[str, str], version: str, not_older_than: str = "0"
    ) -> AsyncIterator[tuple[str, Json]]:
        """Watches from a resource version, or lists first if there is none. Yields each event's type and object.

        LISTED ends the list. BOOKMARK carries only a version, and the first one says that the watch has begun. EXPIRED
        says that the server cannot serve the version, so the next call must list. A watch ends after some minutes.

        The list is `not_older_than` a version: "0" takes whatever the server's cache has, and "" the very latest.
        """
        resource = f"{kind.lower()}s"
        query = {"fieldSelector": ",".join(f"{key}={value}" for key, value in fields.items())}
        try:
            if not version:
                async with aclosing(self._list(resource, query, not_older_than)) as listed:
                    async for event, found in listed:
                        yield event, found
                version = found["metadata"]["resourceVersion"]
            query |= {"resourceVersion": version, "allowWatchBookmarks": "true"}
            life = random.randrange(_WATCH_TIMEOUT, 2 * _WATCH_TIMEOUT)
            events: Any = self.watch(f"watch {resource}", _path(resource), query, life)
            async with aclosing(events):
                async for one in events:
                    yield (one["type"], one["object"]) if one else (BOOKMARK, _at(version))
        except ApiFailure as error:
            if not error.expired:
                raise
            yield EXPIRED, _at("")

    async def _list(
        self, resource: str, selector: dict[str, str], version: str, namespace: str = ""
    ) -> AsyncGenerator[tuple[str, Json], None]:
        """Yields ADDED for each object, and then LISTED with the list's resource version."""
        # A limit beside a real version would ask for exactly that version, which the server reads from etcd.
        action, limit = f"list {resource}", {"limit": str(_PAGE)} if version in ("", "0") else {}
        path, pager = _path(resource, namespace=namespace), Pager(selector | limit, version)
        while pager.query is not None:
            splitter = Splitter()
            async with aclosing(self.stream(action, path, pager.query)) as chunks:
                async for chunk in chunks:
                    for item in splitter.feed(chunk):
                        yield "ADDED", _decoded(action, item, Json)
            pager.read(page := _decoded(action, bytes(splitter.rest), _Page))
        yield LISTED, _at(page.metadata["resourceVersion"])

    async def _patch(self, kind: str, name: str, body: Json | list[Json], namespace: str = "") -> None:
        """Sends a list as a JSON patch of the object, and anything else as a strategic merge patch of its status."""
        resource = f"{kind.lower()}s"
        part, how = ("", "json") if isinstance(body, list) else ("/status", "strategic-merge")
        path, media = _path(resource, name, namespace) + part, f"application/{how}-patch+json"
        await self.request(f"patch {resource}{part}", "PATCH", path, _FIELD_MANAGER, body, media)
