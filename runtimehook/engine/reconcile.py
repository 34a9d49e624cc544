"""Makes the ledger agree with the runtime, which is the truth.

A list is out of date when it arrives. So a pass changes nothing that a call or an event has touched since the list was
requested, and is simply run again if that held anything back.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TypeVar

from runtimehook.clients.cri import NotFound, RuntimeFailure
from runtimehook.engine.guard import guard
from runtimehook.engine.workers import Workers
from runtimehook.host.locate import ProcessGone
from runtimehook.model.node import NOT_ON_HOST
from runtimehook.model.records import ContainerRecord
from runtimehook.model.workload import ListedContainer, Listing, SeenContainer, SeenPod, State
from runtimehook.plan.recall import Recollection
from runtimehook.plan.records import container_record
from runtimehook.plan.slots import Sandbox, Slot
from runtimehook.store.records import Saved

if TYPE_CHECKING:
    from runtimehook.engine.context import Context

log = logging.getLogger(__name__)
T = TypeVar("T")
_AT_ONCE = 10
# So that one container which the runtime cannot describe does not keep the node unready.
_PARTIAL_PASSES = 3


class Reconciler:
    def __init__(self, context: "Context", saved: Saved) -> None:
        self._context, self._ledger = context, context.ledger
        self._saved = saved
        self._doubted: set[str] = set()
        self._touched: set[object] | None = None
        self._excused: list[str] = []
        self._recalled: list[Slot] = []
        self._complete = True
        self._partial_passes = 0
        self.synced = False
        self.error = ""
        self.workers: Workers[None] = Workers("reconciliation", self._pass, longest_retry=2)
        self._ledger.ancestors.restore(saved.ancestors)

    def request(self) -> None:
        self.workers.mark(None)

    def doubt(self, *container_ids: str) -> None:
        """Has the runtime describe these containers again."""
        self._doubted.update(container_ids)
        self.touch(*container_ids)
        self.request()

    def doubts(self, container_id: str) -> bool:
        return container_id in self._doubted

    async def run_once(self) -> None:
        self.request()
        await self.workers.settled([None])

    def touch(self, *things: object) -> None:
        """Takes sandbox ids, container ids and (sandbox id, container name) pairs."""
        if self._touched is not None:
            self._touched.update(things)

    @contextmanager
    def excusing(self, container_id: str) -> Iterator[None]:
        """While a write of ours is under way, the container's spec says nothing reliable."""
        self._excused.append(container_id)
        try:
            yield
        finally:
            self._excused.remove(container_id)
            self.touch(container_id)

    async def _pass(self, _: None) -> bool:
        self._touched, self._complete = set(), True
        runtime, ledger = self._context.runtime, self._ledger
        try:
            listing = await runtime.list()
            # A sandbox whose pause process has died still has running containers to look after.
            live = {pod.id for pod in listing.pods.values() if pod.ready}
            live |= {listed.pod_id for listed in listing.containers if listed.state is State.RUNNING}
            unknown = [listed.id for listed in _current(listing) if listed.pod_id in live and self._unknown(listed)]
            if not self.synced:
                unknown += [one.id for one in _between_runs(listing) if one.pod_id in live and self._may_hold(one)]
            pods = await self._describe(runtime.pod, live - ledger.sandboxes.keys())
            containers = await self._describe(runtime.container, unknown)
            self._release(live, listing)
            self._adopt(pods, containers)
            await self._release_finished(listing)
            self._partial_passes += not self._complete
            if not self.synced and (self._complete or self._partial_passes >= _PARTIAL_PASSES):
                self._finish_start()
            for slot in self._recalled:  # an earlier daemon has said it, and grants are not final before the start ends
                self._context.notices.review(slot, quietly=True)
            if self.synced:
                self._recalled.clear()
            self._doubted &= ledger.by_id.keys()
            self.error = ""
            return self._complete
        except RuntimeFailure as error:
            if not self.error:
                log.warning("the runtime does not answer; retrying", {"error": error})
            self.error = str(error)
            return False
        finally:
            self._touched = None
            self._context.flush()

    def _unknown(self, listed: ListedContainer) -> bool:
        slot = self._ledger.by_id.get(listed.id)
        return slot is None or not slot.run.state.live or listed.id in self._doubted

    def _may_hold(self, listed: ListedContainer) -> bool:
        saved = self._saved.pods.get(listed.pod_id)
        return saved is None or any(one.container.name == listed.name and one.grant for one in saved.containers)

    async def _describe(self, ask: Callable[[str], Awaitable[T]], ids: Iterable[str]) -> list[T]:
        found, queue = [], list(ids)

        async def work() -> None:
            while queue:
                try:
                    found.append(await ask(queue.pop()))
                except NotFound:
                    continue
                except RuntimeFailure:
                    self._complete = False

        if queue:
            await asyncio.gather(*(work() for _ in range(_AT_ONCE)))
        return found

    def _in_use(self, pod_id: str, name: str, container_id: str) -> bool:
        sandbox = self._ledger.sandboxes.get(pod_id)
        slot = sandbox.slots.get(name) if sandbox else None
        in_use = (
            not (self._touched or set()).isdisjoint(((pod_id, name), container_id))
            or container_id in self._excused
            or (slot is not None and self._context.containers.workers.held(slot))
        )
        self._complete &= not in_use
        return in_use

    def _release(self, live: set[str], listing: Listing) -> None:
        ledger = self._ledger
        states = {listed.id: listed.state for listed in listing.containers}
        for pod_id in ledger.sandboxes.keys() - live:
            if pod_id in (self._touched or ()):
                self._complete = False
            else:
                ledger.drop_sandbox(ledger.sandboxes[pod_id])
        for slot in list(ledger.slots()):
            run = slot.run
            state = states.get(run.id, State.EXITED)
            agreed = state is run.state or not run.state.live
            if agreed or self._context.containers.workers.held(slot):
                continue  # a call under way will report its own outcome
            if self._in_use(slot.sandbox.pod.id, slot.name, run.id):
                continue
            if run.state is State.CREATING and run.id not in states:
                ledger.abandon(slot)
                self._complete = False  # the run that it fell back to may have ended too
            else:
                ledger.advance(slot, state)

    async def _release_finished(self, listing: Listing) -> None:
        """Finds the init containers that no create has: those that succeeded before a new name came."""
        ledger = self._ledger
        ended = [one.run.id for one in ledger.grants.held if isinstance(one, Slot) and one.run.state is State.EXITED]
        for seen in await self._describe(self._context.runtime.container, filter(None, ended)):
            new_names = (one for one in listing.containers if one.pod_id == seen.pod_id and one.attempt == 0)
            followed = any(0 < seen.finished_at < one.created_at for one in new_names)
            if followed and seen.exit_code == 0 and (slot := ledger.by_id.get(seen.id)):
                ledger.finish(slot)

    def _adopt(self, pods: list[SeenPod], containers: list[SeenContainer]) -> None:
        context, ledger = self._context, self._ledger
        for seen_pod in pods:
            if seen_pod.pod.id in (self._touched or ()) and seen_pod.pod.id not in ledger.sandboxes:
                self._complete = False
                continue
            with guard({"pod": str(seen_pod.pod)}), suppress(ProcessGone):
                added, saved = ledger.add_sandbox(seen_pod.pod), self._saved.pods.get(seen_pod.pod.id)
                ledger.place(added, context.host.place(seen_pod))
                if saved and saved.repaired:
                    ledger.repair(added)
        found: list[tuple[Sandbox, Recollection]] = []
        pids = {}
        wiped = not self.synced and not self._saved.used_before and any(seen.stamp for seen in containers)
        for seen in containers:
            sandbox = ledger.sandboxes.get(seen.pod_id)
            if sandbox and not self._in_use(seen.pod_id, seen.name, seen.id):
                self._doubted.discard(seen.id)
                with guard({"pod": str(sandbox.pod), "container": seen.name}):
                    memory = Recollection(sandbox.pod, seen, self._record(seen), self._saved.lost or wiped)
                    if seen.state.live or seen.id in ledger.by_id or memory.keeps_grant:
                        found.append((sandbox, memory))
                        pids[seen.id] = seen.pid
        for slot, (_, memory) in zip(ledger.adopt(found), found, strict=True):
            if memory.known and not self.synced:
                self._recalled.append(slot)
            if slot.run.state is State.RUNNING and slot.sandbox.placement != NOT_ON_HOST:
                with guard(slot.log_fields()), suppress(ProcessGone):
                    context.containers.locate(slot, pids[slot.run.id])
                if not memory.known and context.containers.unsent(slot):
                    context.note_late(slot)

    def _record(self, seen: SeenContainer) -> ContainerRecord | None:
        if slot := self._ledger.by_id.get(seen.id):
            return container_record(self._ledger, slot)
        saved = self._saved.pods.get(seen.pod_id)
        return next((one for one in saved.containers if one.container.id == seen.id), None) if saved else None

    def _finish_start(self) -> None:
        context, ledger, saved = self._context, self._ledger, self._saved
        self.synced = True
        ledger.open()
        ledger.dirty_records |= saved.pods.keys()
        for path in saved.damaged:
            log.warning("a record is damaged; rebuilt from the runtime", {"file": path})
            context.journal.discard(path)
        # With the state folder gone altogether, values of ours in running containers are the only sign of the past.
        lost = saved.lost or (not saved.used_before and any(slot.run.sent for slot in ledger.slots()))
        ledger.ancestors.inherit(context.host.kubepods() if lost else ())
        saved.pods.clear()
        log.info("in step with the runtime", {"pods": len(ledger.sandboxes), "containers": len(ledger.by_id)})


def _current(listing: Listing) -> Iterable[ListedContainer]:
    """For each slot, the run that matters: a running one, or else the newest that has not exited."""
    live = (listed for listed in listing.containers if listed.state.live)
    by_age = sorted(live, key=lambda listed: (listed.state is State.RUNNING, listed.created_at))
    return {(listed.pod_id, listed.name): listed for listed in by_age}.values()


def _between_runs(listing: Listing) -> Iterable[ListedContainer]:
    """The latest run of each slot that has no live one."""
    by_age = sorted(listing.containers, key=lambda listed: (listed.state.live, listed.created_at))
    return [one for one in {(one.pod_id, one.name): one for one in by_age}.values() if not one.state.live]
