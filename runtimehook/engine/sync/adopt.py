"""Adds to the ledger the pods and containers that the runtime lists and no event has reported."""

from contextlib import suppress

from runtimehook.engine.controllers.cgroups import ContainerCgroups
from runtimehook.engine.guard import guard
from runtimehook.engine.sync.news import News
from runtimehook.engine.workqueue import in_slices
from runtimehook.host.cgroup.locate import ProcessGone
from runtimehook.host.machine import Host
from runtimehook.model.records import ContainerRecord
from runtimehook.model.workload.pods import State
from runtimehook.model.workload.runtime import ListedContainer, SeenContainer, SeenPod
from runtimehook.plan.entries import Sandbox
from runtimehook.plan.ledger.ledger import Ledger
from runtimehook.plan.ledger.recall import Recollection
from runtimehook.plan.ledger.records import container_record
from runtimehook.store.records import Saved


class Adopter:
    """Combines what the runtime, the kernel and the stored records say of each."""

    def __init__(self, ledger: Ledger, host: Host, cgroups: ContainerCgroups, saved: Saved, news: News) -> None:
        self._ledger, self._host, self._cgroups, self._saved, self._news = ledger, host, cgroups, saved, news

    async def add_pods(self, pods: list[SeenPod], unread: set[str]) -> None:
        """Adds the pods that the runtime has described.

        Those in `unread` are added from their records, if they have any.
        """
        ledger, records = self._ledger, self._saved.pods
        recorded = [SeenPod(records[pod_id].pod, 0) for pod_id in unread & records.keys()]
        self._news.complete &= len(recorded) == len(unread)
        async for part in in_slices([*pods, *recorded]):
            with self._news.own_changes():
                for seen in part:
                    if seen.pod.id in self._news.heard and seen.pod.id not in ledger.sandboxes:
                        self._news.complete = False
                        continue
                    with guard({"pod": str(seen.pod)}):
                        saved = records.get(seen.pod.id)
                        placement = saved.placement if saved else None
                        with suppress(ProcessGone):
                            placement = self._host.place(seen)
                        ledger.found_sandbox(seen.pod, placement, saved)

    async def add_containers(self, containers: list[SeenContainer], unread: list[ListedContainer]) -> None:
        """Adds the containers that the runtime has described. Those in `unread` are added from their records."""
        ledger, found = self._ledger, list[tuple[Sandbox, Recollection]]()
        described = [(seen, sandbox) for seen in containers if (sandbox := ledger.sandboxes.get(seen.pod_id))]
        async for part in in_slices(described):
            for seen, sandbox in part:
                with guard({"pod": str(sandbox.pod), "container": seen.name}):
                    record, mark = self.record(seen.pod_id, seen.id), self._cgroups.mark_of(sandbox, seen.id)
                    if record or seen.stamp or mark:
                        seen = self._cgroups.with_kernel(seen)
                    memory = Recollection(sandbox.pod, self._cgroups.with_start(seen), record, mark)
                    if seen.state.live or seen.id in ledger.by_id or memory.keeps_grant:
                        found.append((sandbox, memory))
        async for listed in in_slices(unread):
            for one in listed:
                if (sandbox := ledger.sandboxes.get(one.pod_id)) and (record := self.record(one.pod_id, one.id)):
                    mark = self._cgroups.mark_of(sandbox, one.id)
                    found.append((sandbox, Recollection.of_record(sandbox.pod, record, mark, one.state)))
        await self._take_in_order(found, {seen.id: seen.pid for seen in containers})

    def record(self, pod_id: str, container_id: str) -> ContainerRecord | None:
        if slot := self._ledger.by_id.get(container_id):
            return container_record(self._ledger, slot)
        saved = self._saved.pods.get(pod_id)
        return next((one for one in saved.containers if one.container.id == container_id), None) if saved else None

    async def _take_in_order(self, found: list[tuple[Sandbox, Recollection]], pids: dict[str, int]) -> None:
        """Adds all pods that may hold a grant in one step, so that the ledger can settle conflicts between them.

        The containers that have a memory.min come next, so that they keep their share of the budget.
        """
        reserved = self._ledger.grants.reserved
        holders = {sandbox for sandbox, memory in found if memory.grant(reserved)[0]}
        self._take([one for one in found if one[0] in holders], pids)
        others = sorted((one for one in found if one[0] not in holders), key=lambda one: not one[1].current.memory_min)
        async for some in in_slices(others):
            self._take(some, pids)

    def _take(self, found: list[tuple[Sandbox, Recollection]], pids: dict[str, int]) -> None:
        ledger = self._ledger
        with self._news.own_changes():
            found = [
                (sandbox, memory)
                for sandbox, memory in found
                if ledger.sandboxes.get(sandbox.pod.id) is sandbox
                and not self._news.in_use(sandbox.pod.id, memory.run.container.name, memory.run.id)
            ]
            for slot, (_, memory) in zip(ledger.recovery.adopt(found) if found else (), found, strict=True):
                if slot.run.state is State.RUNNING and slot.run.id in pids:
                    with guard(slot.log_fields()):
                        self._cgroups.found_running(slot, pids[slot.run.id], memory.known)
