"""Reads the node: its CPUs, its cgroups and kubelet's settings."""

import asyncio
import logging
from collections.abc import Callable

from msgspec.structs import replace

from runtimehook.engine.workqueue import WorkQueue
from runtimehook.host.machine import Host
from runtimehook.model.node import Node

log = logging.getLogger(__name__)


class NodeReader:
    """Keeps the latest reading of the node, and passes each new one to `on_read`."""

    def __init__(self, host: Host, no_grants: str, on_read: Callable[[Node], None]) -> None:
        self._host, self._no_grants, self._on_read = host, no_grants, on_read
        self.node: Node | None = None
        self.queue: WorkQueue[None] = WorkQueue("node", self._read, longest_retry=10)

    async def read(self) -> None:
        await self.queue.run_once(None)

    def notice_hotplug(self) -> None:
        """Corrects the latest reading if a CPU has gone offline or come online since."""
        if self.node and (topology := self._host.topology()) != self.node.topology:
            self.node = replace(self.node, topology=topology)
            self._on_read(self.node)

    async def refresh_kubelet(self) -> None:
        """Reads the node again if kubelet has started or restarted. Call this before granting CPUs.

        At boot kubelet starts after us, and its flags may reserve CPUs.
        """
        if not self._host.kubelet.is_current():
            self._host.kubelet.search_again()
            await self.read()

    async def _read(self, _: None) -> None:
        # This runs in a thread because kubelet's files are on a disk, which may stall.
        before, self.node = self.node, replace(await asyncio.to_thread(self._host.node), no_grants=self._no_grants)
        unknown = self.node.kubelet.unknown
        if unknown and self._host.kubelet.is_current() and not (before and before.kubelet.unknown == unknown):
            log.warning("kubelet's settings are not all known; see runtimehook doctor", {"reason": "; ".join(unknown)})
        self._on_read(self.node)
