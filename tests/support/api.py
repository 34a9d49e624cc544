"""A stand-in for the API server, on loopback."""

import asyncio
import json
import re
import uuid
from copy import deepcopy

import yaml


def _chunk(writer, text):
    writer.write(f"{len(text):x}\r\n{text}\r\n".encode())


class FakeApi:
    def __init__(self, kubeconfig):
        self.kubeconfig = kubeconfig
        self.pods, self.events, self.gets = {}, [], []
        self.fault = None  # awaited before each answer; may return a status code
        self.node = {"metadata": {"name": "node", "labels": {}}, "spec": {}, "status": {"capacity": {"cpu": "8"}}}
        self.patches, self.advertised = [], []
        self._history, self._watches = [], []
        self.changed(self.node)

    async def start(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        cluster = {"server": f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"}
        config = {
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": {"token": "t"}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        self.kubeconfig.write_text(yaml.safe_dump(config))
        return self

    def stop(self):
        self._server.close()
        self.cut()

    def cut(self):
        """Breaks every watch."""
        for _, writer in self._watches:
            writer.transport.abort()
        self._watches.clear()

    def changed(self, thing, event="MODIFIED"):
        kind = "nodes" if thing is self.node else "pods"
        thing["metadata"]["resourceVersion"] = str(len(self._history) + 1)
        self._history.append((kind, json.dumps({"type": event, "object": thing}) + "\n"))
        for watched, writer in self._watches:
            if watched == kind and not writer.is_closing():
                _chunk(writer, self._history[-1][1])

    def bind(self, name="app", cpus=0, annotations=None, **spec):
        """A pod of one container, with this many of the extended resource."""
        self.add(name, annotations=annotations or {})
        main = self.pods[name]["spec"]["containers"][0]
        main["resources"]["limits"] = {"runtimehook.io/exclusive-cpus": str(cpus)} if cpus else {}
        self.pods[name]["spec"] = {"containers": [main], **spec}
        self.changed(self.pods[name], "ADDED")

    def delete(self, name):
        self.changed(self.pods.pop(name), "DELETED")

    def condition(self, name=None):
        """Of a pod, or of the node."""
        found = (self.pods[name] if name else self.node)["status"].get("conditions") or [{}]
        return found[0].get("status"), found[0].get("reason"), found[0].get("message")

    def _patch(self, thing, patch):
        self.patches.append(deepcopy(patch))
        if isinstance(patch, list):
            del thing["spec"]["taints"][int(patch[1]["path"].rpartition("/")[2])]
        else:
            status = thing["status"]
            for key, value in patch["status"].get("capacity", {}).items():
                status["capacity"] = {k: v for k, v in (status["capacity"] | {key: value}).items() if v is not None}
                self.advertised.append(value)
            for one in patch["status"].get("conditions", ()):
                status["conditions"] = [] if "$patch" in one else [one]
        self.changed(thing)
        return thing

    def add(self, name="app", request="200Mi", status=None, **metadata):
        uid = str(uuid.uuid5(uuid.NAMESPACE_URL, f"default/{name}"))
        containers = [{"name": "main", "resources": {"requests": {"memory": request}}}, {"name": "bare"}]
        metadata = {"name": name, "namespace": "default", "uid": uid} | metadata
        self.pods[name] = {"metadata": metadata, "spec": {"containers": containers}, "status": status or {}}

    def said(self):
        return [(event["involvedObject"]["name"], event["reason"]) for event in self.events]

    async def _serve(self, reader, writer):
        try:
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            length = re.search(r"(?i)content-length: (\d+)", head)
            body = await reader.readexactly(int(length[1]) if length else 0)
            method, path = head.split()[:2]
            self.gets += [path] * (method == "GET")
            code = await self.fault() if self.fault else None
            route, _, query = path.partition("?")
            kind = "nodes" if "/nodes" in route else "pods"
            if code:
                reply = None
            elif method == "POST":
                self.events.append(reply := json.loads(body))
            elif method == "PATCH":
                thing = self.node if kind == "nodes" else self.pods.get(route.split("/")[-2])
                reply = thing and self._patch(thing, json.loads(body))
            elif "watch=true" in query:
                writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
                for theirs, line in self._history[int(re.search(r"resourceVersion=(\d+)", query)[1]) :]:
                    if theirs == kind:
                        _chunk(writer, line)
                self._watches.append((kind, writer))
                await reader.read()
                return
            elif route.endswith(kind):
                items = [self.node] if kind == "nodes" else list(self.pods.values())
                reply = {"metadata": {"resourceVersion": str(len(self._history))}, "items": items}
            else:
                reply = self.pods.get(path.rpartition("/")[2])
            code = code or (200 if reply else 404)
            data = json.dumps(reply if code == 200 else {"kind": "Status", "code": code, "message": "no"})
            writer.write(
                f"HTTP/1.1 {code} X\r\nContent-Type: application/json\r\nConnection: close\r\n\r\n{data}".encode()
            )
        except (EOFError, ConnectionError):
            pass
        finally:
            writer.close()
