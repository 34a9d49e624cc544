"""Tells the ledger what the front ends' events mean, and finds the container that a call names."""

from collections.abc import Mapping

from msgspec import Struct

from runtimehook.engine import calls
from runtimehook.engine.handlers.create import Ticket
from runtimehook.engine.sync.news import News
from runtimehook.engine.sync.relist import Relister
from runtimehook.engine.workqueue import within
from runtimehook.model.errors import Refused
from runtimehook.model.settings import Settings
from runtimehook.model.workload.pods import Pod, State
from runtimehook.plan.entries import Slot
from runtimehook.plan.ledger.ledger import Ledger
from runtimehook.plan.phases import Phase

_FULL_ID = 64
# Seconds after the exit of a container with exclusive CPUs at which the runtime is listed again.
_AFTER_EXIT = 3.0


class LifecycleHandler(Struct, frozen=True):
    """Turns each event into a change to the ledger, or has the runtime listed if the event names nothing we know."""

    ledger: Ledger
    relister: Relister
    news: News

    async def find(self, container_id: str, deadline: float) -> Slot | None:
        """Returns the live container with this id. If the ledger lacks it, the runtime is listed first."""
        if self._live(container_id) is None:
            await within(deadline, self._look_for(container_id))
        return self._live(container_id)

    def check_unknown(self, container_id: str, pod: Pod | None, name: str) -> None:
        """Refuses the start of a container that the runtime has not described, if it requires any setting."""
        if (listed := self.relister.unread.get(container_id)) and listed.pod_id in self.ledger.sandboxes:
            pod, name = self.ledger.sandboxes[listed.pod_id].pod, listed.name
        settings = self.ledger.settings_by_name(pod, name) if pod and self.ledger.limits.enforce else Settings()
        if required := settings.asks.keys() & settings.require:
            raise Refused(dict.fromkeys(sorted(required), "the runtime has not described this container in time"))

    def observe(self, event: calls.Event) -> None:
        match event:
            case calls.Changed():
                self.relister.request()
            case calls.SandboxUp(pod, pid):
                self.ledger.add_sandbox(pod, pid)
            case calls.SandboxDown(pod_id):
                if sandbox := self.ledger.sandboxes.get(_expand(pod_id, self.ledger.sandboxes)):
                    self.ledger.drop_sandbox(sandbox)
                self.news.hear(pod_id)
            case calls.CreateFailed(ticket, maybe):
                if isinstance(ticket, Ticket) and ticket.open:
                    if maybe:
                        self.ledger.lose_outcome([ticket.slot])
                    else:
                        self.ledger.admission.abandon(ticket.slot)
                # The create may have failed because its sandbox has gone, or because a container that we do not know of
                # has its name.
                self.relister.request()
            case calls.Created(container_id, Ticket() as ticket) if ticket.open:
                self.ledger.created(ticket.slot, container_id)
            case calls.Unsure(""):
                # Only NRI reports this. The calls that were under way will never be seen to end.
                self.ledger.lose_outcome(one for one in self.ledger.slots() if one.run.progress.phase is not Phase.IDLE)
                self.relister.events_lost()
            case _:
                self._container_event(event)

    def _container_event(
        self, event: calls.Created | calls.Started | calls.Updated | calls.Exited | calls.Unsure
    ) -> None:
        ledger = self.ledger
        slot = ledger.by_id.get(_expand(event.id, ledger.by_id))
        if slot is None:
            self.news.hear(event.id)
            if not isinstance(event, calls.Exited):
                self.relister.request()
            return
        match event:
            case calls.Created():
                ledger.advance(slot, State.CREATED)
            case calls.Started():
                ledger.advance(slot, State.RUNNING)
            case calls.Updated(_, accepted):
                ledger.resizes.end(slot, accepted)
            case calls.Exited() if slot.run.state is State.CREATING:
                ledger.admission.abandon(slot)
                self.relister.request()
            case calls.Exited():
                ledger.advance(slot, State.EXITED)
                if ledger.grant(slot):
                    # The pod may be ending, which frees its CPUs. containerd 1.7 does not report that for a sandbox
                    # that was created before containerd's last restart.
                    self.relister.queue.add_after(None, _AFTER_EXIT)
            case calls.Unsure():
                ledger.lose_outcome([slot])
                self.relister.request()

    def _live(self, container_id: str) -> Slot | None:
        slot = self.ledger.by_id.get(_expand(container_id, self.ledger.by_id))
        return slot if slot and slot.run.state.live else None

    async def _look_for(self, container_id: str) -> None:
        await self.relister.run_once()
        if self._live(container_id) is None and self.relister.synced:
            await self.relister.catch_up()


def _expand(prefix: str, known: Mapping[str, object]) -> str:
    """Returns the full id for a unique prefix. containerd accepts prefixes, and crictl passes on what was typed."""
    if prefix in known or len(prefix) >= _FULL_ID:
        return prefix
    matches = [one for one in known if one.startswith(prefix)]
    return matches[0] if len(matches) == 1 and prefix else prefix
