"""Wires a front end to the engine, and runs them until a signal."""

import asyncio
import ctypes
import gc
import logging
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path

import uvloop
from msgspec import Struct

from runtimehook.cli.daemon.http import Address, monitoring
from runtimehook.cli.daemon.logs import logging_to_stderr
from runtimehook.cli.daemon.notify import supervised
from runtimehook.cli.options import Common
from runtimehook.clients.cri import Runtime
from runtimehook.clients.endpoint import dial
from runtimehook.clients.kubernetes.api import Api
from runtimehook.engine.calls import Frontend
from runtimehook.engine.core import Engine
from runtimehook.host.machine import Host
from runtimehook.store.lock import folder_lock
from runtimehook.store.records import RecordStore

log = logging.getLogger(__name__)
# A call waits this long, at worst, each time that it needs the interpreter while a scrape's thread has it.
_SWITCH_INTERVAL = 0.0005
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from malloc.h
Serving = Callable[[Engine], AbstractAsyncContextManager[object]]


class DaemonOptions(Struct, frozen=True):
    log_format: str
    reconcile_interval: float
    metrics_address: Address | None
    metrics_token_file: Path | None
    kubeconfig: Path | None
    node_name: str | None
    startup_taint: str | None


def run(common: Common, options: DaemonOptions, frontend: Frontend, serving: Serving) -> None:
    with folder_lock(common.state_dir), logging_to_stderr(options.log_format):
        sys.setswitchinterval(_SWITCH_INTERVAL)
        _free_large_buffers_at_once()
        gc.freeze()  # Each full collection would otherwise stall the loop to walk through all the modules.
        uvloop.run(_serve(common, options, frontend, serving))


def _free_large_buffers_at_once() -> None:
    """By default glibc keeps freed buffers of up to 32 MiB, and grpcio copies a long list of pods several times."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**21)
        mallopt(_M_TRIM_THRESHOLD, 2**22)
        mallopt(_M_ARENA_MAX, 1)  # Each thread would keep what it has freed in a heap of its own.


async def _serve(common: Common, options: DaemonOptions, frontend: Frontend, serving: Serving) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    async with dial(common.runtime) as channel:
        host, store = Host(common.host_root), RecordStore(common.state_dir)
        api, name, taint = Api.find(options.kubeconfig), options.node_name or "", options.startup_taint or ""
        engine = Engine(frontend, host, Runtime(channel), common.config, store, api, name, taint)
        loop.add_signal_handler(signal.SIGHUP, engine.reload)
        for ending in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(ending, stop.set)
        # The socket is claimed first: a daemon that is refused it must have changed nothing.
        async with (
            serving(engine),
            monitoring(options.metrics_address, engine, host.cgroups, options.metrics_token_file),
        ):
            running = asyncio.create_task(engine.run(options.reconcile_interval))
            running.add_done_callback(lambda _: stop.set())
            log.info("serving", {"frontend": frontend.name, "runtime": common.runtime})
            await supervised(stop)
            log.info("stopping; containers keep their values")
        running.cancel()
        await asyncio.wait([running])
        if not running.cancelled():
            running.result()
