"""A stand-in for the API server, on loopback."""

import asyncio
import json
import re
import uuid
from copy import deepcopy
from urllib.parse import parse_qsl

import yaml


def _chunk(writer, text):
    data = text.encode()
    writer.write(b"%x\r\n%b\r\n" % (len(data), data))


def _line(event, thing):
    """Go leaves characters such as U+0085 unescaped."""
    return json.dumps({"type": event, "object": thing}, ensure_ascii=False) + "\n"


def _status(code, message="no"):
    return {"kind": "Status", "code": code, "message": message}


class FakeApi:
    def __init__(self, kubeconfig):
        self.kubeconfig = kubeconfig
        self.pods, self.events, self.gets = {}, [], []
        self.rules = {}  # None for a cluster without the CRD
        self.fault = None  # awaited before each answer; may return a status code
        self.requests = []  # each one's method, route, query and headers
        self.forbidden = lambda request: False
        self.admit = None  # awaited with each patch; may return a Status that refuses it
        self.retry_after = None  # sent with each refusal
        self.ends_watches = False  # as soon as they begin
        self.pages = None  # the size of a page, for a server with no watch cache
        self.oldest = 0  # a watch from before this version has expired
        self.rewrite = lambda text: text  # for JSON that Python cannot make
        self.node = {"metadata": {"name": "node", "labels": {}}, "spec": {}, "status": {"capacity": {"cpu": "8"}}}
        self.patches, self.advertised = [], []
        self._history, self._watches = [], []
        self.changed(self.node)

    async def start(self, tls=None, port=0):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", port, ssl=tls)
        self.port = self._server.sockets[0].getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.write_kubeconfig()
        return self

    def write_kubeconfig(self, cluster=None, user=None):
        config = {
            "clusters": [{"name": "c", "cluster": {"server": self.url} | (cluster or {})}],
            "users": [{"name": "u", "user": user}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        self.kubeconfig.write_text(yaml.safe_dump(config))

    def stop(self):
        self._server.close()
        self.cut()

    def cut(self):
        """Breaks every watch."""
        for _, writer in self._watches:
            writer.transport.abort()
        self._watches.clear()

    def end_watches(self):
        """As the server does when their time is up."""
        for _, writer in self._watches:
            _chunk(writer, "")
        self._watches.clear()

    def compact(self):
        """Other nodes' pods have changed so often that no earlier version can be watched. Returns the newest."""
        self._history.append(("others", ""))
        self.oldest = len(self._history)
        return str(self.oldest)

    def bookmark(self):
        for request, writer in self._watches:
            if request["query"].get("allowWatchBookmarks") == "true":
                _chunk(writer, _line("BOOKMARK", {"metadata": {"resourceVersion": str(len(self._history))}}))

    def changed(self, thing, event="MODIFIED"):
        kind = "nodes" if thing is self.node else "resourcerules" if thing.get("kind") == "ResourceRule" else "pods"
        thing["metadata"]["resourceVersion"] = str(len(self._history) + 1)
        self._history.append((kind, self.rewrite(_line(event, thing))))
        for request, writer in self._watches:
            if request["route"].endswith(kind) and not writer.is_closing():
                _chunk(writer, self._history[-1][1])

    def bind(self, name="app", cpus=0, annotations=None, **spec):
        """A pod of one container, with this many of the extended resource."""
        self.add(name, annotations=annotations or {})
        main = self.pods[name]["spec"]["containers"][0]
        main["resources"]["limits"] = {"runtimehook.io/exclusive-cpus": str(cpus)} if cpus else {}
        self.pods[name]["spec"] = {"containers": [main], **spec}
        self.changed(self.pods[name], "ADDED")

    def apply(self, *rules):
        for rule in rules:
            name = rule["metadata"]["name"]
            event, self.rules[name] = "MODIFIED" if name in self.rules else "ADDED", rule
            self.changed(rule, event)

    def delete_rule(self, name):
        self.changed(self.rules.pop(name), "DELETED")

    def delete(self, name):
        self.changed(self.pods.pop(name), "DELETED")

    def condition(self, name=None, kind="Applied"):
        """Of a pod, or of the node. Applied's message comes without its details."""
        conditions = (self.pods[name] if name else self.node)["status"].get("conditions", ())
        found = [one for one in conditions if not name or one["type"] == f"runtimehook.io/{kind}"] or [{}]
        message = found[0].get("message")
        if message and kind == "Applied":
            message = message.partition("\n")[0]
        return found[0].get("status"), found[0].get("reason"), message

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
                others = [other for other in status.get("conditions", ()) if other["type"] != one["type"]]
                status["conditions"] = others if "$patch" in one else [*others, one]
        self.changed(thing)
        return thing

    def add(self, name="app", request="200Mi", status=None, **metadata):
        uid = str(uuid.uuid5(uuid.NAMESPACE_URL, f"default/{name}"))
        containers = [{"name": "main", "resources": {"requests": {"memory": request}}}, {"name": "bare"}]
        metadata = {"name": name, "namespace": "default", "uid": uid} | metadata
        self.pods[name] = {"metadata": metadata, "spec": {"containers": containers}, "status": status or {}}

    def said(self):
        return [(event["involvedObject"]["name"], event["reason"]) for event in self.events]

    def _list(self, kind, query):
        if int(query.get("resourceVersion", 0)) > len(self._history):
            return _status(504, "Timeout: Too large resource version")
        items = [self.node] if kind == "nodes" else list((self.pods if kind == "pods" else self.rules).values())
        metadata, first = {"resourceVersion": str(len(self._history))}, int(query.get("continue", 0))
        last = first + self.pages if self.pages and "limit" in query else len(items)
        return {
            "metadata": metadata | ({"continue": str(last)} if last < len(items) else {}),
            "items": items[first:last],
        }

    def _watch(self, kind, request, writer):
        writer.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n")
        version = int(request["query"]["resourceVersion"])
        if version < self.oldest:
            _chunk(writer, _line("ERROR", _status(410, "too old resource version")))
        if version < self.oldest or self.ends_watches:
            return _chunk(writer, "")
        for theirs, line in self._history[version:]:
            if theirs == kind:
                _chunk(writer, line)
        return self._watches.append((request, writer))

    async def _serve(self, reader, writer):
        try:
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            length = re.search(r"(?i)content-length: (\d+)", head)
            body = await reader.readexactly(int(length[1]) if length else 0)
            method, path = head.split()[:2]
            self.gets += [path] * (method == "GET")
            route, _, query = path.partition("?")
            query, headers = dict(parse_qsl(query)), re.findall(r"(?m)^([\w%.-]+): (.*)\r$", head)
            request = {"method": method, "route": route, "query": query, "headers": headers}
            self.requests.append(request | {"certificate": writer.get_extra_info("peercert")})
            code = await self.fault() if self.fault else 403 if self.forbidden(request) else None
            kind = "nodes" if "/nodes" in route else "resourcerules" if route.endswith("resourcerules") else "pods"
            if code or (kind == "resourcerules" and self.rules is None):
                reply = None
            elif method == "POST":
                self.events.append(reply := json.loads(body))
            elif method == "PATCH":
                thing = self.node if kind == "nodes" else self.pods.get(route.split("/")[-2])
                refusal = await self.admit(json.loads(body)) if self.admit else None
                code = refusal and refusal["code"]
                reply = refusal or (thing and self._patch(thing, json.loads(body)))
            elif "watch" in query:
                self._watch(kind, request, writer)
                await reader.read()
                return
            elif route.endswith(kind):
                code = (reply := self._list(kind, query)).get("code")
            else:
                reply = {"major": "1"} if route == "/version" else self.pods.get(path.rpartition("/")[2])
            code = code or (200 if reply else 404)
            data = self.rewrite(json.dumps(reply or _status(code), ensure_ascii=False))
            pause = f"Retry-After: {self.retry_after}\r\n" if self.retry_after and code != 200 else ""
            head = f"HTTP/1.1 {code} X\r\nContent-Type: application/json\r\nConnection: close\r\n{pause}"
            writer.write(f"{head}Content-Length: {len(data.encode())}\r\n\r\n{data}".encode())
        except (EOFError, ConnectionError):
            pass
        finally:
            writer.close()
