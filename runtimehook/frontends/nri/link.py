"""The plugin's connection to the runtime, which is made again for ever, and the validator's while a pod needs it.

The only call that we make is RegisterPlugin. An unsolicited UpdateContainers would deadlock containerd.
"""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from google.protobuf.message import DecodeError

from runtimehook.engine.core import Engine
from runtimehook.engine.guard import guard
from runtimehook.frontends.nri.codec import Channel, Decoder, Kind, Message, ProtocolError, encode
from runtimehook.frontends.nri.plugin import DEFAULT_TIMEOUT, Plugin
from runtimehook.frontends.nri.validator import FOR_CONTAINERD, OptedIn, Sweeper, Validator
from runtimehook.wire import nri_pb2 as nri

log = logging.getLogger(__name__)
Served = Plugin | Validator | Sweeper
# The runtime fails a create in which two plugins set one field, and only the later one can see that and give way.
# The balloons and topology-aware plugins, which set cpusets, have 90.
DEFAULT_INDEX = 96
_TRIES_PER_SEARCH = 10
_RETRY_SECONDS = 0.5
# The runtime takes one registration at a time, and describes every container before it synchronizes us.
_HANDSHAKE_SECONDS = 60
_CONFIG_SECONDS = 30
_DRAIN_SECONDS = 10
_LEAVE_SECONDS = 3
_STALL_CHECK_SECONDS = 0.05
_MAX_CALLS = 64  # the runtime makes one at a time


class Link:
    def __init__(self, engine: Engine, socket: Path, index: int, find: Callable[[], Path] | None) -> None:
        """`find` looks for the socket again, since the runtime may have been restarted with another."""
        self._engine, self._socket, self._index, self._find = engine, socket, index, find
        self._calls: set[asyncio.Task[None]] = set()
        self._opted_in = OptedIn(engine.holds_back)
        engine.pod_listeners.append(self._opted_in.review)
        self._connected: set[str] = set()  # the names of the plugins that have a connection
        self._plugin = Plugin(engine, self._opted_in)  # the one of the latest connection
        self._validating: asyncio.Task[None] | None = None
        self._leaving = asyncio.Lock()

    @asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Stays registered for as long as the block runs, and then lets a call in flight finish."""
        running = asyncio.create_task(self._run())
        try:
            yield
        finally:
            with suppress(TimeoutError):
                async with asyncio.timeout(_DRAIN_SECONDS):
                    if self._connected and (self._opted_in.pods or Validator.name in self._connected):
                        await self._leave([*filter(None, [self._validating]), running])
                    while self._calls:
                        await asyncio.wait(self._calls)
            running.cancel()
            await asyncio.wait([running])

    async def _run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._validate_while_needed())
            await self._stay_registered()

    async def _validate_while_needed(self) -> None:
        while True:
            await self._opted_in.some.wait()
            async with asyncio.TaskGroup() as tasks:
                self._validating = validating = tasks.create_task(self._keep_validating())
                await self._opted_in.none.wait()
                if Validator.name in self._connected and not self._opted_in.in_call:
                    await self._leave([validating])
                validating.cancel()

    async def _leave(self, connections: list[asyncio.Task[None]]) -> None:
        """Cancels the tasks that keep our connections, at a moment when no create can meet a closed one.

        containerd lists a closed plugin until the end of its next call or registration. Meanwhile a closed validator
        fails any create, and a closed plugin still counts as present. So we cause one, and hang up during it.
        """

        async def hang_up() -> None:
            for task in connections:
                task.cancel()
                await asyncio.sleep(FOR_CONTAINERD)

        with guard({"in": "nri validator"}), suppress(TimeoutError):
            async with self._leaving, asyncio.timeout(_LEAVE_SECONDS):
                # containerd registers no plugin while it stops a container, which may be this daemon's own.
                if self._engine.own_container:
                    self._plugin.on_own_update = hang_up
                    try:
                        await self._engine.update_own_container()
                    finally:
                        self._plugin.on_own_update = None
                else:
                    await self._sweep(Sweeper(hang_up, DEFAULT_TIMEOUT))

    async def _sweep(self, sweeper: Sweeper) -> None:
        async with asyncio.TaskGroup() as tasks:
            waits = tasks.create_task(self._connection(sweeper)), tasks.create_task(sweeper.done.wait())
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            for wait in waits:
                wait.cancel()

    async def _keep_validating(self) -> None:
        last_reason = ""
        while True:
            with guard({"in": "nri validator"}):
                reason = await self._connection(Validator(self._opted_in, DEFAULT_TIMEOUT))
                if reason != last_reason:
                    log.warning("the validator is not registered with NRI; retrying", {"reason": reason})
                last_reason = reason
            await asyncio.sleep(_RETRY_SECONDS)

    async def _stay_registered(self) -> None:
        self._engine.set_link_error("not registered with the runtime yet")
        # Without the config we could not refuse what `require` forbids. The runtime's containers can be read later.
        with suppress(TimeoutError):
            await asyncio.wait_for(self._engine.loaded.wait(), _CONFIG_SECONDS)
        for tries in itertools.count(1):
            reason = "an internal error"
            with guard({"in": "nri"}):
                if self._find and tries % _TRIES_PER_SEARCH == 0:
                    self._socket = await asyncio.to_thread(self._find)
                self._plugin = Plugin(self._engine, self._opted_in)
                reason = await self._connection(self._plugin)
            if (why := f"not registered with NRI at {self._socket}: {reason}") != self._engine.link_error:
                log.warning("not registered with NRI; retrying", {"socket": self._socket, "reason": reason})
            self._engine.set_link_error(why)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _connection(self, plugin: Served) -> str:
        """Returns why it ended."""
        try:
            reader, writer = await asyncio.open_unix_connection(self._socket)
        except OSError as error:
            return f"{error.strerror or error}; runtimehook doctor says whether NRI is on"
        reason = ""
        self._connected.add(plugin.name)
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._watch_handshake(plugin))
                await self._serve(plugin, reader, writer, tasks)
        except* (OSError, ProtocolError, DecodeError) as errors:
            reason = str(errors.exceptions[0])
        finally:
            # The runtime accepts one name twice, and the two would then conflict on every container.
            writer.transport.abort()
            self._connected.discard(plugin.name)
        return reason

    async def _serve(
        self,
        plugin: Served,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        tasks: asyncio.TaskGroup,
    ) -> None:
        registration = nri.RegisterPluginRequest(
            plugin_name=plugin.name, plugin_idx=f"{self._index:02}"
        ).SerializeToString()
        request = nri.Request(service="nri.pkg.api.v1alpha1.Runtime", method="RegisterPlugin", payload=registration)
        writer.write(encode(Message(Channel.RUNTIME, 1, Kind.REQUEST, request.SerializeToString())))
        decoder = Decoder()
        while data := await reader.read(2**20):
            for message in decoder.feed(data):
                if message.channel is Channel.RUNTIME:
                    if (status := nri.Response.FromString(message.body).status).code:
                        raise ProtocolError(f"the runtime refused the registration: {status.message}")
                    continue
                if len(self._calls) >= _MAX_CALLS:
                    raise ProtocolError(f"more than {_MAX_CALLS} calls at once")
                call = tasks.create_task(_answer(plugin, message, writer))
                self._calls.add(call)
                call.add_done_callback(self._calls.discard)
        raise ProtocolError("the runtime closed the connection")

    async def _watch_handshake(self, plugin: Served) -> None:
        """A runtime that has given up on a handshake says nothing, and may leave the socket open."""
        clock = asyncio.get_running_loop().time
        began = clock()
        while not plugin.synchronized:
            before = clock()
            await asyncio.sleep(_STALL_CHECK_SECONDS)
            if clock() - before > _STALL_CHECK_SECONDS + plugin.timeout / 2:
                raise ProtocolError("the daemon stalled during the handshake")
            if clock() - began > _HANDSHAKE_SECONDS:
                raise ProtocolError("the runtime did not finish the handshake")
        if isinstance(plugin, Validator):
            log.info("registered the validator with NRI, because a pod requires runtimehook")
        if not isinstance(plugin, Plugin):
            return
        self._engine.set_link_error("")
        log.info("registered with NRI", {"runtime": plugin.runtime})


async def _answer(plugin: Served, call: Message, writer: asyncio.StreamWriter) -> None:
    response = await plugin.answer(nri.Request.FromString(call.body))
    if not writer.is_closing():
        writer.write(encode(Message(Channel.PLUGIN, call.stream, Kind.RESPONSE, response.SerializeToString())))
        await writer.drain()
