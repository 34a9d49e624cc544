"""Answers /metrics, /advice and the probes, from the loop whose health it reports."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path
from urllib.parse import parse_qs

import click
import msgspec

from runtimehook.advice.cures import from_daemon
from runtimehook.cli.daemon.limits import PacedAnswers
from runtimehook.cli.daemon.port import Port, Request, listen
from runtimehook.engine.core import Engine
from runtimehook.host.cgroup.hierarchy import Cgroups
from runtimehook.model.errors import quote
from runtimehook.model.figures import Figures

log = logging.getLogger(__name__)
Address = tuple[str | None, int]
_NEEDS_TOKEN = b"from off the node's loopback, this needs the bearer token in the daemon's --metrics-token-file\n"


def parse_address(text: str) -> Address | None:
    if not text:
        return None
    match = re.fullmatch(r"\[?(.*?)\]?:([0-9]{1,5})", text)
    if not match or int(match[2]) > 65535:
        raise click.BadParameter(f"{quote(text)} is not HOST:PORT, such as 127.0.0.1:9746 or :9746")
    return match[1] or None, int(match[2])


class _Routes:
    def __init__(self, engine: Engine, cgroups: Cgroups) -> None:
        self._engine, self._cgroups = engine, cgroups
        # Each has its own queue and its own share of a core, so that no request waits behind one of another kind.
        self._all_metrics, self._public_metrics = PacedAnswers(0.05), PacedAnswers(0.02)
        self._advice = PacedAnswers(0.05)

    async def answer(self, request: Request) -> tuple[HTTPStatus, bytes]:
        path, trusted = request.path, request.trusted
        if path == b"/readyz" and (why := self._engine.unready):
            # The reason can quote the config file.
            return HTTPStatus.SERVICE_UNAVAILABLE, f"{why if trusted else 'not ready'}\n".encode()
        if path in (b"/healthz", b"/readyz"):
            return HTTPStatus.OK, b"ok\n"
        if path not in (b"/metrics", b"/advice"):
            return HTTPStatus.NOT_FOUND, b"try /metrics, /advice, /healthz or /readyz\n"
        # A scrape with a wrong token fails. With some of the series it would look healthy, and alerts would not fire.
        if not trusted and (path == b"/advice" or request.has_credential):
            return HTTPStatus.UNAUTHORIZED, _NEEDS_TOKEN
        if path == b"/advice":
            return await self._advise(request.query)
        answers, cgroups = (self._all_metrics, self._cgroups) if trusted else (self._public_metrics, None)
        return HTTPStatus.OK, await answers.get(lambda: asyncio.to_thread(_render, self._engine.figures(), cgroups))

    async def _advise(self, query: bytes) -> tuple[HTTPStatus, bytes]:
        if not (parts := self._engine.context) or not parts.relister.synced:
            return HTTPStatus.SERVICE_UNAVAILABLE, b"the daemon is not ready; /readyz says why\n"
        pod = parse_qs(query.decode(errors="replace")).get("pod", [""])[0] or None

        async def make() -> bytes:
            report = from_daemon(parts.ledger, parts.sampler.judged, parts.sampler.not_judged, pod, parts.has_api)
            return msgspec.json.encode(report)

        return HTTPStatus.OK, await self._advice.get(make, query)


def _render(figures: Figures, cgroups: Cgroups | None) -> bytes:
    """Without `cgroups`, it renders only the metrics that anybody may read."""
    # Imported at the first scrape, and off the loop: it would add a tenth to the time to serving.
    from runtimehook.report.metrics import render, render_public

    return render(figures, cgroups) if cgroups else render_public(figures)


@asynccontextmanager
async def monitoring(
    address: Address | None, engine: Engine, cgroups: Cgroups, token_file: Path | None = None
) -> AsyncIterator[None]:
    try:
        listeners = listen(*address) if address else []
    except OSError as error:
        # A taken port is no reason to leave kubelet without a runtime.
        log.error("cannot serve metrics; carrying on without", {"error": error})
        listeners = []
    if not listeners:
        yield
        return
    serving = asyncio.create_task(Port(listeners, _Routes(engine, cgroups).answer, token_file).run())
    log.info("serving metrics", {"port": listeners[0].getsockname()[1]})
    try:
        yield
    finally:
        serving.cancel()
        await asyncio.wait([serving])
        for listener in listeners:
            listener.close()
