"""Handles a container's create. It first waits for the facts that it needs, and then decides without any waiting."""

import asyncio
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from runtimehook.clients.cri import NotFound, Runtime, RuntimeFailure
from runtimehook.engine.calls import Decision, Frontend
from runtimehook.engine.cluster.pods import PodController
from runtimehook.engine.cluster.requests import RequestFetcher
from runtimehook.engine.controllers.ancestors import AncestorChecker
from runtimehook.engine.controllers.cgroups import ContainerCgroups
from runtimehook.engine.controllers.events import EventRecorder
from runtimehook.engine.controllers.isolation import IsolationController
from runtimehook.engine.guard import guard
from runtimehook.engine.handlers.repair import Repairer
from runtimehook.engine.handlers.start import StartHandler
from runtimehook.engine.sync.devices import DeviceFinder
from runtimehook.engine.sync.node import NodeReader
from runtimehook.engine.sync.placement import PlacementFinder
from runtimehook.engine.sync.relist import Relister
from runtimehook.engine.workqueue import within
from runtimehook.model.errors import Refused
from runtimehook.model.records import Stamp, encode
from runtimehook.model.settings import Settings
from runtimehook.model.workload.devices import DeviceHints
from runtimehook.model.workload.pods import Container, Pod, State
from runtimehook.plan.entries import Run, Sandbox, Slot
from runtimehook.plan.ledger.ledger import Ledger
from runtimehook.plan.settings.cpuset import asks_for_grant, depends_on_reserved

# This annotation stops crun from putting the container in a child cgroup of its scope. A partition in that child could
# begin only after the start, because the scope would have to list the CPUs as exclusive first.
_NO_CHILD_CGROUP = {"run.oci.systemd.subgroup": ""}
_FOR_REPLY = 0.001


class Ticket(Struct, frozen=True):
    """Identifies one create until its outcome is known. In proxy mode the container has no id before then."""

    slot: Slot
    run: Run

    @property
    def open(self) -> bool:
        """Whether this create is still waiting for its outcome."""
        return self.slot.run is self.run and self.run.state is State.CREATING


class Ended(Struct, frozen=True):
    """The pod's other containers that may have finished, and whose exclusive CPUs the new container could reuse."""

    succeeded: list[Slot] = []  # These have exited with code 0, as an init container does.
    unread: list[Slot] = []  # The runtime has not said whether or how these have exited.


class CreatePreparer(Struct, frozen=True):
    """Brings the ledger up to date with all that a create's decision depends on."""

    ledger: Ledger
    runtime: Runtime
    frontend: Frontend
    node: NodeReader
    relister: Relister
    placements: PlacementFinder
    requests: RequestFetcher
    repairer: Repairer
    pods: PodController | None
    devices: DeviceFinder

    async def pod(self, pod: Pod, pid: int, deadline: float) -> Pod | None:
        """Returns the pod with its sandbox id, or None if the runtime has no such sandbox."""
        # An unknown sandbox is read from the runtime first. The runtime has the annotations with which the pod began,
        # while this request may carry ones that were edited later.
        if pod.id not in self.ledger.sandboxes and not pid:
            await within(deadline, self.relister.run_once())
        elif not self.relister.synced:
            await within(deadline, self.relister.queue.settled([None]))
        if pod.id:
            return pod
        return next((one.pod for one in reversed(self.ledger.sandboxes.values()) if one.pod.uid == pod.uid), None)

    async def gather(
        self, sandbox: Sandbox, container: Container, hints: Callable[[], DeviceHints], deadline: float
    ) -> tuple[Container, Ended]:
        """Waits, until the deadline at most, for each fact that this container's settings depend on.

        Returns the container with its devices and hugepages, and its siblings that may have finished.
        """
        ledger = self.ledger
        repaired = sandbox.repaired
        # Under NRI the first create is the first chance to repair the sandbox's cgroup parent.
        if not repaired and self.frontend.inside_runtime and not sandbox.slots:
            repaired = await self.repairer.decide(sandbox.pod, deadline)
        if self.pods:
            await self.pods.wait(sandbox, deadline)
        await self.requests.wait(sandbox, deadline)
        settings = ledger.settings_for(sandbox, container)
        # No grant may name an offline CPU, and on cgroup v1 no cpuset may. Other creates check after their reply.
        if settings.asks or not ledger.node.cgroup_v2:
            self.node.notice_hotplug()
        if sandbox.placement is None and (repaired or settings.asks or ledger.grants.supply.closed):
            await within(deadline, self.placements.queue.settled([sandbox]))
        if repaired:
            ledger.repair(sandbox)
        if depends_on_reserved(settings):
            await within(deadline, self.node.refresh_kubelet())
        if (for_grant := asks_for_grant(settings)) and not ledger.node.no_grants:
            container = replace(container, devices=await self.devices.find(sandbox, container.name, hints(), deadline))
        ended = Ended()
        if holders := ledger.admission.may_have_finished(sandbox, container):
            ended.unread.extend(holders)
            await within(deadline, self._find_finished(holders, ended))
        # Even if the runtime has failed to describe a container, its list shows whether that container has exited.
        if ended.unread or (for_grant and not ended.succeeded and self._may_free_cpus(sandbox, container, settings)):
            await within(deadline, self.relister.run_once())
        return self._with_hugepages(sandbox, container), ended

    def _may_free_cpus(self, sandbox: Sandbox, container: Container, settings: Settings) -> bool:
        """Whether the runtime's list could show that CPUs which this grant needs are free.

        A pod that holds CPUs may have gone without an event: containerd 1.7 does not report the end of a sandbox that
        was created before containerd's last restart.
        """
        return self.ledger.admission.has_idle_grant(sandbox) or self.ledger.admission.runs_short(
            sandbox, container, settings
        )

    def _with_hugepages(self, sandbox: Sandbox, container: Container) -> Container:
        # containerd shows an NRI plugin no hugepages under its default of `disable_hugetlb_controller = true`.
        if container.hugepages or not self.frontend.inside_runtime or not self.ledger.node.hugepages:
            return container
        return replace(container, hugepages=self.devices.hugepages(sandbox))

    async def _find_finished(self, holders: list[Slot], ended: Ended) -> None:
        """Asks the runtime how each of these containers has exited, and puts the answers in `ended`."""
        for slot in holders:
            run = slot.run
            try:
                seen = await self.runtime.container(run.id) if run.id else None
                succeeded = seen is not None and seen.state is State.EXITED and seen.exit_code == 0
            except NotFound:
                succeeded = run.state is not State.CREATING
            except RuntimeFailure:
                continue
            ended.unread.remove(slot)
            if succeeded and slot.run is run:
                self.ledger.advance(slot, State.EXITED)
                ended.succeeded.append(slot)


class CreateHandler(Struct, frozen=True):
    """Admits a new container to the ledger, and returns the changes to make to its create request."""

    ledger: Ledger
    preparer: CreatePreparer
    frontend: Frontend
    cgroups: ContainerCgroups
    ancestors: AncestorChecker
    recorder: EventRecorder
    isolator: IsolationController
    starts: StartHandler

    async def create(
        self, asked: Pod, container: Container, pid: int, hints: Callable[[], DeviceHints], deadline: float
    ) -> Decision:
        """Raises Refused if a required setting cannot be given."""
        if (pod := await self.preparer.pod(asked, pid, deadline)) is None:
            return Decision()
        sandbox = self.ledger.sandboxes.get(pod.id)
        if sandbox is None or sandbox.placement is None:
            sandbox = self.ledger.add_sandbox(pod, pid)
        container, ended = await self.preparer.gather(sandbox, container, hints, deadline)
        sandbox = self.ledger.sandboxes.get(pod.id) or self.ledger.add_sandbox(pod, pid)
        unproved = not (sandbox.slots or sandbox.pod.watched or sandbox.account.reported)
        if unproved and sandbox.pod.annotations:  # Only an annotation is limited to what its pod pays for.
            self.cgroups.check_pod_limits(sandbox)
        # The controllers hear of the ledger's changes two turns of the event loop later, when the front end has sent
        # its message. Under NRI they wait a moment more, so that the runtime can have the CPU to read the reply.
        loop = asyncio.get_running_loop()
        if self.frontend.inside_runtime:
            loop.call_later(_FOR_REPLY, self._after_reply)
        else:
            loop.call_soon(loop.call_soon, self._after_reply)
        try:
            decision = self.ledger.feed.undelivered(self._decide, sandbox, container, ended)
            await self._prepare(sandbox.slots[container.name], bool(decision.patch), deadline)
        except Refused as refusal:
            self.recorder.refused(sandbox.pod, container.name, refusal)
            raise
        return decision

    async def _prepare(self, slot: Slot, edited: bool, deadline: float) -> None:
        """Waits for what must be in place before the runtime creates the container. Raises Refused."""
        if edited and self.frontend.inside_runtime and not self.ledger.node.cgroup_v2:
            self.ledger.feed.deliver()
            # cgroup v1 refuses a container's quota if it is above the pod's.
            await self.ancestors.raise_pod_quota(slot.sandbox, deadline)
        if slot.run.applied.sent.cpu_isolation:
            self.ledger.feed.deliver()
            # This cannot wait for the start, because under NRI runc has made the cgroup by then.
            await self.isolator.prepare(slot, deadline)
        await self.starts.check_at_create(slot)

    def _after_reply(self) -> None:
        with guard({"in": "create"}):
            self.ledger.feed.deliver()
            self.preparer.node.notice_hotplug()

    def _decide(self, sandbox: Sandbox, container: Container, ended: Ended) -> Decision:
        finished = [slot for slot in ended.succeeded if not slot.run.state.live]
        described = not self.frontend.inside_runtime  # NRI may not show kubelet's `unified` keys.
        slot = self.ledger.admission.admit(sandbox, container, finished, described, ended.unread)
        self.recorder.decided(slot)
        ticket, values = Ticket(slot, slot.run), slot.run.applied.sent
        parent = sandbox.pod.own_cgroup if sandbox.repaired else ""
        if not slot.run.applied.changed:
            return Decision(ticket=ticket, parent=parent)
        first = slot.first if slot.first != container.resources else None
        request, grant = slot.run.container.memory_request, self.ledger.grant(slot)
        stamp = Stamp(1, container.resources, values, grant, request, container.id, first, container.devices)
        annotations = _NO_CHILD_CGROUP if values.cpu_isolation and sandbox.on_crun else {}
        return Decision(self.cgroups.patch(slot, values), encode(stamp).decode(), ticket, parent, annotations)
