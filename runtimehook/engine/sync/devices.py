"""Looks up the devices of containers that ask for exclusive CPUs, and the hugepages of pods."""

import asyncio
import logging
import os
from collections.abc import Mapping
from itertools import chain

from runtimehook.clients.podresources import KubeletFailure, PodResourcesClient
from runtimehook.engine.workqueue import WorkQueue, after, within
from runtimehook.host.devices import DeviceLocator, requested_hugepages
from runtimehook.host.files import below
from runtimehook.host.machine import Host
from runtimehook.model.workload.devices import Device, DeviceHints, Devices, merged
from runtimehook.plan.entries import Sandbox, Slot
from runtimehook.plan.ledger.changes import TargetChanged
from runtimehook.plan.ledger.ledger import Ledger
from runtimehook.plan.settings.cpuset import asks_for_grant

log = logging.getLogger(__name__)
# With the rest of the lookup, a slow kubelet then costs a create less than 200 ms.
_WAIT = 0.18
_SLOW = "kubelet's PodResources API has not answered in time"


class DeviceFinder:
    """Asks kubelet once for each pod. After one slow answer, no create waits until kubelet has been quick again."""

    def __init__(self, ledger: Ledger, host: Host) -> None:
        self._ledger, self._root, self._client = ledger, host.root, PodResourcesClient()
        self._cgroups = host.cgroups
        self._unanswered: set[Sandbox] = set()
        self._answers: dict[Sandbox, Mapping[str, tuple[Device, ...]]] = {}
        self._slow, self._error = False, ""
        self.queue: WorkQueue[None] = WorkQueue("devices", self._ask_kubelet, longest_retry=30)
        ledger.subscribe(TargetChanged, lambda change: self._consider(change.slot))

    async def find(self, sandbox: Sandbox, name: str, hints: DeviceHints, deadline: float) -> Devices:
        """Returns the devices of a container that is being created."""
        earlier = sandbox.slots[name].run.container.devices if name in sandbox.slots else None
        if sandbox not in self._answers:
            self._unanswered.add(sandbox)
            self.queue.add(None)
            if earlier and not earlier.error:
                return earlier  # A container has the same devices at each restart.
            if not self._slow and not await within(min(deadline, after(_WAIT)), self.queue.settled([None])):
                self._slow = True
        found = self._listed(sandbox, name)
        error = "" if sandbox in self._answers else self._error or _SLOW
        try:
            if hints != DeviceHints() or not all(one.nodes for one in found):
                async with asyncio.timeout_at(deadline):
                    found = await asyncio.to_thread(DeviceLocator(self._root).locate, found, hints)
        except TimeoutError:
            error = "the node's files about devices were not read in time"
        except OSError as failure:
            error = f"the node's files about devices cannot be read: {failure}"
        return Devices(found, error)

    def hugepages(self, sandbox: Sandbox) -> tuple[str, ...]:
        """Returns the page sizes that any container of the pod requests."""
        return requested_hugepages(self._cgroups, sandbox.pod.own_cgroup, self._ledger.node.hugepages)

    def _listed(self, sandbox: Sandbox, name: str) -> tuple[Device, ...]:
        """With pod-level resources the containers share one grant, so the devices of all of them count."""
        answer = self._answers.get(sandbox, {})
        shared = sandbox.account.shared or sandbox.pod.pod_level
        return tuple(chain.from_iterable(answer.values())) if shared else answer.get(name, ())

    def _consider(self, slot: Slot) -> None:
        """Catches up on a container whose create we did not see, or that asks for a grant only now."""
        devices, sandbox = slot.run.container.devices, slot.sandbox
        if (devices and not devices.error) or not (asks_for_grant(slot.settings) and slot.run.state.live):
            return
        if sandbox in self._answers:
            found = merged(self._listed(sandbox, slot.name), devices.found if devices else ())
            self._ledger.learn_devices(slot, Devices(found))
        elif (devices is None or sandbox not in self._unanswered) and not self._ledger.node.no_grants:
            self._unanswered.add(sandbox)
            self.queue.add(None)

    async def _ask_kubelet(self, _: None) -> bool:
        ledger, due = self._ledger, after(_WAIT)
        present = set(ledger.sandboxes.values())
        self._answers = {sandbox: answer for sandbox, answer in self._answers.items() if sandbox in present}
        self._unanswered &= present
        # kubelet names pods without their UIDs, so an answer is good only for those that were there before the call.
        asked, path = list(self._unanswered), f"{ledger.node.kubelet.root_dir}/pod-resources/kubelet.sock"
        try:
            if not os.path.exists(socket := below(self._root, path)):
                raise KubeletFailure("the socket is missing")
            reply = await self._client.assignments(socket)
        except KubeletFailure as failure:
            error = f"kubelet's PodResources API at {path} cannot be asked: {failure}"
            if error != self._error:
                log.info("devices are located from create requests alone", {"reason": error})
            self._error = error
        else:
            self._error = ""
            self._unanswered.difference_update(asked)
            self._answers |= {one: reply.pods.get((one.pod.namespace, one.pod.name), {}) for one in asked}
            if reply.offered is not None:
                ledger.grants.note_devices(reply.offered)
        self._slow = after(0) > due
        for slot in [slot for sandbox in asked for slot in sandbox.slots.values() if ledger.holds(slot)]:
            if not self._error:
                self._consider(slot)
            elif slot.run.container.devices is None and asks_for_grant(slot.settings):
                ledger.learn_devices(slot, Devices(error=self._error))
        return not (self._slow or (self._error and asked))
