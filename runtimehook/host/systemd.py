"""Manages systemd's units over D-Bus. systemd rewrites a slice's files from its properties, so we must set those."""

import asyncio
import secrets
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

from dbus_fast import Message, MessageType, Variant
from dbus_fast.aio import MessageBus
from dbus_fast.errors import AuthError, DBusError

from runtimehook.model.cpuset import CpuSet
from runtimehook.model.quantity import UNLIMITED

_TIMEOUT = 20
_POLL = 0.02
_STARTS = 3
_INFINITY = 2**64 - 1
_PEER = "org.freedesktop.DBus.Peer"
SOCKETS = _BUS, _PRIVATE = "dbus/system_bus_socket", "systemd/private"  # below /run


class SystemdError(OSError):
    """systemd did not do what was asked."""


class NoSystemd(SystemdError):
    """systemd does not run on this node, so nothing will write over a cgroup's files."""


class _PrivateConnection(MessageBus):
    """A connection to systemd's private socket. systemd refuses the Hello there, which dbus-fast takes in its stride.

    If systemd reads the Hello along with the end of the authentication, it does not look at it until more bytes come.
    So a ping follows the Hello, with a path that is too long for that read.
    """

    def next_serial(self) -> int:
        if (serial := super().next_serial()) == 1:
            asyncio.get_running_loop().call_soon(self._ping)
        return serial

    def _ping(self) -> None:
        self.unique_name = "peer"  # dbus-fast sends nothing until it has a name.
        self.send(Message(path="/" + "x" * 256, interface=_PEER, member="Ping"))


def slice_name(path: str) -> str | None:
    """Returns the name of the slice unit that owns a cgroup, or None if the cgroup is not a slice."""
    parts = path.strip("/").split("/")
    return parts[-1] if all(part.endswith(".slice") for part in parts) else None


def _property(name: str, value: int | CpuSet) -> list[object]:
    if isinstance(value, CpuSet):
        return [name, Variant("ay", value.bits.to_bytes((value.bits.bit_length() + 7) // 8, "little"))]
    return [name, Variant("t", _INFINITY if value == UNLIMITED else value)]


class Systemd:
    def __init__(self, root: Path) -> None:
        self._run = root / "run"
        self.timeout = _TIMEOUT  # seconds for one call
        self._bus: MessageBus | None = None
        self._connecting = asyncio.Lock()

    async def route(self) -> str:
        """Checks that systemd answers, and says on which socket."""
        await self._call("Ping", "", interface=_PEER)
        is_private = isinstance(self._bus, _PrivateConnection)
        return "by its private socket, since no system bus answers" if is_private else "by the system bus"

    async def set_properties(self, unit: str, properties: Mapping[str, int | CpuSet]) -> None:
        """Sets properties until the next boot. An empty AllowedCPUs unsets it, but leaves the cgroup as it is."""
        await self._call("SetUnitProperties", "sba(sv)", unit, True, [_property(*one) for one in properties.items()])

    async def limits(self, unit: str) -> dict[str, int | CpuSet]:
        """Returns a unit's numeric properties and its AllowedCPUs, as `set_properties` takes them."""
        found = await self.properties(unit)
        numbers = {name: min(value, UNLIMITED) for name, value in found.items() if isinstance(value, int)}
        return {**numbers, "AllowedCPUs": CpuSet(int.from_bytes(found.get("AllowedCPUs", b""), "little"))}

    async def start_slice(self, unit: str, cpus: CpuSet) -> None:
        """Starts a transient slice that uses every controller, unless it is there already."""
        accounting = [[f"{name}Accounting", Variant("b", True)] for name in ("Memory", "Tasks", "IO")]
        properties = [_property("CPUWeight", 1), _property("AllowedCPUs", cpus), *accounting]
        try:
            await self._call("StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "replace", properties, [])
        except SystemdError as error:
            if "UnitExists" not in str(error):
                raise
        await self._wait_for_job(unit)
        if (state := await self.state(unit)) != "active":
            raise SystemdError(f"{unit} is {state}")

    async def write_file(self, path: str, word: str) -> None:
        """Has a transient service write a word to a kernel file that asks for a capability which the daemon lacks."""
        await self._run_once(f"write {word} to {path}", ["echo", word], ["StandardOutputFile", Variant("s", path)])

    async def make_directory(self, path: str) -> None:
        """Has a transient service make a cgroup below one that another user owns, which also takes a capability."""
        await self._run_once(f"make {path}", ["mkdir", path])

    async def _run_once(self, purpose: str, command: list[str], *more: list[object]) -> None:
        """Runs a program from /bin as root, and waits for its end. The caller must check the outcome."""
        unit = f"runtimehook-write-{secrets.token_hex(4)}.service"
        properties = [
            ["Description", Variant("s", f"runtimehook: {purpose}")],
            ["Type", Variant("s", "oneshot")],
            ["DefaultDependencies", Variant("b", False)],
            ["ExecStart", Variant("a(sasb)", [[f"/bin/{command[0]}", command, False]])],
            *more,
            ["StandardError", Variant("s", "journal")],
            ["CollectMode", Variant("s", "inactive-or-failed")],
        ]
        await self._call("StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "replace", properties, [])
        await self._wait_for_job(unit)

    async def properties(self, unit: str) -> dict[str, Any]:
        """Returns all of a unit's properties, as `systemctl show` does."""
        (path,) = await self._call("LoadUnit", "s", unit)
        (found,) = await self._call("GetAll", "s", "", path=path, interface="org.freedesktop.DBus.Properties")
        return {name: variant.value for name, variant in found.items()}

    async def reload(self) -> None:
        await self._call("Reload", "")

    async def state(self, unit: str) -> str:
        """Returns the unit's ActiveState, such as active, inactive or failed."""
        return str((await self._describe(unit))[3])

    async def run_job(self, action: Literal["Restart", "Stop"], unit: str) -> None:
        """Restarts or stops a unit and waits, also for systemd's first retries. The caller must check the outcome."""
        await self._call(f"{action}Unit", "ss", unit, "replace")
        await self._wait_for_job(unit)
        tries, earlier = 0, ""
        while (row := await self._describe(unit))[3] == "activating" and tries < _STARTS:
            failed_again = row[4] == "auto-restart" and earlier != "auto-restart"
            tries, earlier = tries + failed_again, row[4]
            await asyncio.sleep(_POLL)

    async def _wait_for_job(self, unit: str) -> None:
        while (await self._describe(unit))[7]:  # noqa: ASYNC110 - a subscription would have systemd signal every unit
            await asyncio.sleep(_POLL)

    async def _describe(self, unit: str) -> list[Any]:
        """Returns the unit's row of `systemctl list-units`. Column 7 has the id of its job, or 0 if it has none."""
        ((row,),) = await self._call("ListUnitsByNames", "as", [unit])
        return list(row)

    def close(self) -> None:
        if self._bus:
            self._bus.disconnect()
            self._bus = None

    async def _connect(self) -> MessageBus:
        """Prefers the system bus, because on the private socket systemd sends us every unit's signals."""
        with suppress(FileNotFoundError, ConnectionRefusedError):
            return await MessageBus(f"unix:path={quote(str(self._run))}/{_BUS}").connect()
        return await _PrivateConnection(f"unix:path={quote(str(self._run))}/{_PRIVATE}").connect()

    async def _call(
        self,
        member: str,
        signature: str,
        *body: object,
        path: str = "/org/freedesktop/systemd1",
        interface: str = "org.freedesktop.systemd1.Manager",
    ) -> list[Any]:
        message = Message(
            destination="org.freedesktop.systemd1",
            path=path,
            interface=interface,
            member=member,
            signature=signature,
            body=list(body),
        )
        try:
            async with asyncio.timeout(self.timeout):
                async with self._connecting:
                    if self._bus is None or not self._bus.connected:
                        self._bus = await self._connect()
                reply = await self._bus.call(message)
        except (OSError, EOFError, AuthError, DBusError) as error:
            self.close()
            if isinstance(error, FileNotFoundError) and not (self._run / "systemd/system").is_dir():  # as sd_booted(3)
                raise NoSystemd(f"systemd is not running: there is no {self._run}/systemd/system") from error
            why = f"timed out waiting for {member}" if isinstance(error, TimeoutError) else str(error) or repr(error)
            raise SystemdError(f"systemd did not answer at its sockets in {self._run}: {why}") from error
        if reply.message_type is MessageType.ERROR:
            raise SystemdError(f"systemd answered {reply.error_name}: {' '.join(map(str, reply.body))}")
        return reply.body
