"""Sends requests to the API server with current credentials, at a bounded rate, and obeying Retry-After."""

import asyncio
import random
import re
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from runtimehook.clients.kubernetes import kubeconfig
from runtimehook.clients.kubernetes.failures import ApiFailure, Health, explain, refusal
from runtimehook.clients.kubernetes.kubeconfig import Access
from runtimehook.clients.kubernetes.objects import Json
from runtimehook.clients.rate import Rate
from runtimehook.model.cluster import ApiCause

if TYPE_CHECKING:
    from httpx2 import AsyncClient, Response

_TIMEOUT = 10
_RATE = Rate(burst=100, seconds_each=1 / 50)  # kubelet's defaults
SHORT_WATCH = 1.0  # client-go takes a watch that ends sooner, with no event, for a failure
_DEEPEST = 64
_STRING_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"|[\[\]{}]')


def decode(data: bytes | msgspec.Raw, kind: Any = Any) -> Any:
    """Decodes JSON, even if it is nested deeper than Python can read, as a pod's managedFields can be."""
    try:
        return msgspec.json.decode(data, type=kind)
    except RecursionError:
        return msgspec.json.decode(_pruned(bytes(data)), type=kind)


def _pruned(data: bytes) -> bytes:
    """Puts null in the place of whatever is nested deeper than any field that the daemon reads."""
    parts, depth, kept_from = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(data):
        if token[0] in (b"{", b"["):
            depth += 1
            if depth == _DEEPEST:
                parts += [data[kept_from : token.start()], b"null"]
        elif token[0] in (b"}", b"]"):
            if depth == _DEEPEST:
                kept_from = token.end()
            depth -= 1
    return b"".join([*parts, data[kept_from:]])


class Session:
    """Sends requests, which raise ApiFailure. An `action` is a verb and a resource from RBAC, such as "list pods"."""

    def __init__(self, kubeconfig: Path | None) -> None:
        self.health = Health()
        self._kubeconfig = kubeconfig
        self._current: tuple[Access, AsyncClient] | None = None
        self._users: Counter[AsyncClient] = Counter()
        self._opening = asyncio.Lock()
        self._expires = self._not_before = self._bucket_full_at = 0.0

    async def prepare(self) -> None:
        """Loads the library and the credentials, for which the first pod would otherwise wait. Sends nothing."""
        with self._recording("load credentials"):
            await self._open()

    async def request(
        self, action: str, method: str, path: str, query: Mapping[str, str], body: object = None, media: str = ""
    ) -> bytes:
        with self._recording(action, of_one_object=True):
            content = await self.request_aside(action, method, path, query, body, media)
        self.health.succeeded(action)
        return content

    async def request_aside(
        self, action: str, method: str, path: str, query: Mapping[str, str], body: object, media: str
    ) -> bytes:
        """Sends a request whose outcome neither shows in `health` nor pauses others. The caller obeys Retry-After."""
        async with self._exchange(action, method, path, query, body, media) as response:
            async with asyncio.timeout(_TIMEOUT):
                content = await response.aread()
            if not content.lstrip().startswith(b"{"):
                raise ApiFailure(f"cannot {action}: the answer is not from an API server", ApiCause.SERVER)
        return content

    async def stream(self, action: str, path: str, query: Mapping[str, str]) -> AsyncGenerator[bytes, None]:
        """Yields the answer to a GET in pieces."""
        with self._recording(action):
            async with self._exchange(action, "GET", path, query) as response:
                chunks, began = aiter(response.aiter_bytes()), False
                while True:
                    async with asyncio.timeout(_TIMEOUT):
                        chunk = await anext(chunks, None)
                    if not began and (chunk is None or chunk.lstrip()[:1] not in (b"", b"{")):
                        raise ApiFailure(f"cannot {action}: the answer is not from an API server", ApiCause.SERVER)
                    if chunk is None:
                        break
                    began = began or bool(chunk.strip())
                    yield chunk
        self.health.succeeded(action)

    async def watch(self, action: str, path: str, query: Mapping[str, str], life: int) -> AsyncIterator[Json | None]:
        """Yields None once the server has accepted the watch, and then each event. The server ends it after `life`."""
        loop, query = asyncio.get_running_loop(), {**query, "watch": "true", "timeoutSeconds": str(life)}
        with self._recording(action):
            async with self._exchange(action, "GET", path, query) as response:
                began, seen = loop.time(), False
                lasted = loop.call_later(SHORT_WATCH, self.health.succeeded, action)
                try:
                    yield None
                    lines: Any = _lines(response, began + life + _TIMEOUT)
                    async with aclosing(lines):
                        async for line in lines:
                            event, seen = decode(line), True
                            if event["type"] == "ERROR":
                                raise refusal(action, event["object"].get("code", 500), event["object"])
                            yield event
                finally:
                    lasted.cancel()
                if not seen and loop.time() - began < SHORT_WATCH:
                    raise ApiFailure(f"cannot {action}: the watch ends as soon as it begins", ApiCause.BROKEN)

    async def close(self) -> None:
        current, self._current = self._current, None
        if current:
            await self._close_if_unused(current[1])

    @contextmanager
    def _recording(self, action: str, of_one_object: bool = False) -> Iterator[None]:
        try:
            yield
        except ApiFailure as failure:
            if failure.retry_after:  # The jitter keeps all nodes from coming back at the same moment.
                pause = failure.retry_after * random.uniform(1, 1.25)
                self._not_before = max(self._not_before, time.monotonic() + pause)
            if failure.cause in (ApiCause.UNAUTHORIZED, ApiCause.TLS):
                self._expires = 0
            if failure.expired or (of_one_object and failure.about_one_object):
                self.health.succeeded(action)
            else:
                self.health.failed(action, failure)
            raise

    @asynccontextmanager
    async def _exchange(
        self, action: str, method: str, path: str, query: Mapping[str, str], body: object = None, media: str = ""
    ) -> AsyncIterator["Response"]:
        await self._wait_for_turn()
        access, client = await self._open()
        self._users[client] += 1
        response, name = None, access.endpoint.server_name
        try:
            request = client.build_request(
                method,
                path,
                params=query,
                content=None if body is None else msgspec.json.encode(body),
                headers=[*access.headers, ("Content-Type", media)] if media else access.headers,
                extensions={"sni_hostname": name} if name else {},
            )
            async with asyncio.timeout(_TIMEOUT):
                response = await client.send(request, stream=True)
                if response.status_code >= HTTPStatus.MULTIPLE_CHOICES:
                    status = None
                    with suppress(msgspec.DecodeError):
                        status = decode(await response.aread())
                    raise refusal(action, response.status_code, status, response.headers.get("Retry-After", ""))
            yield response
        except ApiFailure:
            raise
        except Exception as error:  # HTTP, TLS and a garbled answer each raise their own kinds
            server = str(client.base_url.copy_with(userinfo=b"")).rstrip("/")
            raise explain(error, action, server, answered=response is not None) from error
        finally:
            self._users[client] -= 1
            if response is not None:
                await response.aclose()
            await self._close_if_unused(client)

    async def _wait_for_turn(self) -> None:
        while (pause := self._not_before - time.monotonic()) > 0:  # noqa: ASYNC110 (another answer may extend it)
            await asyncio.sleep(pause)
        self._bucket_full_at, pause = _RATE.take(self._bucket_full_at, time.monotonic())
        if pause:
            await asyncio.sleep(pause)

    async def _open(self) -> tuple[Access, "AsyncClient"]:
        async with self._opening:
            before = self._current
            if before and time.monotonic() < self._expires:
                return before
            try:
                self._current = current = await asyncio.to_thread(self._load, before)
            except Exception as error:  # An unforeseen fault in a file must not end the watch's task.
                raise ApiFailure(str(error) or type(error).__name__, ApiCause.CREDENTIALS) from error
            self._expires = time.monotonic() + current[0].life
            if before:
                await self._close_if_unused(before[1])
            return current

    def _load(self, before: tuple[Access, "AsyncClient"] | None) -> tuple[Access, "AsyncClient"]:
        from runtimehook.clients.kubernetes.connect import connect  # A node without the API skips this slow import.

        access = kubeconfig.load(self._kubeconfig)
        return access, before[1] if before and before[0].endpoint == access.endpoint else connect(access.endpoint)

    async def _close_if_unused(self, client: "AsyncClient") -> None:
        """Closes a client that new credentials have replaced, once its last request or watch has ended."""
        if not self._users[client] and not (self._current and self._current[1] is client):
            del self._users[client]
            await client.aclose()


async def _lines(response: "Response", deadline: float) -> AsyncIterator[bytes]:
    """Yields a response's lines. The library's own splitter also splits at U+0085, which Go leaves unescaped."""
    chunks, rest = aiter(response.aiter_bytes()), bytearray()
    while True:
        try:
            async with asyncio.timeout_at(deadline):
                chunk = await anext(chunks)
        except (StopAsyncIteration, TimeoutError):
            return  # An event that was cut short comes again in the next watch.
        *ends, beginning = chunk.split(b"\n")
        for end in ends:
            line, rest = bytes(rest + end), bytearray()
            if line.strip():
                yield line
        rest += beginning
