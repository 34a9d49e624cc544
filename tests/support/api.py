"""A stand-in for the API server, on loopback."""

import asyncio
import json
import re
import uuid

import yaml


class FakeApi:
    def __init__(self, kubeconfig):
        self.kubeconfig = kubeconfig
        self.pods, self.events, self.gets = {}, [], []
        self.fault = None  # awaited before each answer; may return a status code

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

    def add(self, name="app", request="200Mi", status=None, **metadata):
        uid = str(uuid.uuid5(uuid.NAMESPACE_URL, f"default/{name}"))
        containers = [{"name": "main", "resources": {"requests": {"memory": request}}}, {"name": "bare"}]
        metadata = {"name": name, "uid": uid} | metadata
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
            if method == "POST" and not code:
                self.events.append(reply := json.loads(body))
            else:
                reply = self.pods.get(path.rpartition("/")[2])
            code = code or (200 if reply else 404)
            data = json.dumps(reply if code == 200 else {"kind": "Status", "code": code, "message": "no"})
            writer.write(
                f"HTTP/1.1 {code} X\r\nContent-Type: application/json\r\nConnection: close\r\n\r\n{data}".encode()
            )
        except EOFError:
            pass
        finally:
            writer.close()
