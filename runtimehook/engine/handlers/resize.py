"""Handles an update from kubelet until it goes to the runtime. lifecycle.py learns how it ended."""

from msgspec import Struct

from runtimehook.engine.calls import Deadlines, Decision, Frontend
from runtimehook.engine.cluster.requests import RequestFetcher
from runtimehook.engine.controllers.ancestors import AncestorChecker
from runtimehook.engine.controllers.cgroups import ContainerCgroups
from runtimehook.engine.controllers.isolation import IsolationController
from runtimehook.engine.controllers.records import RecordWriter
from runtimehook.engine.workqueue import after, within
from runtimehook.model.quantity import UNLIMITED
from runtimehook.model.records import Stamp, encode
from runtimehook.model.settings import Values
from runtimehook.model.workload.pods import Qos
from runtimehook.model.workload.resources import UNIFIED, Resources
from runtimehook.plan.entries import Slot
from runtimehook.plan.ledger.ledger import Ledger
from runtimehook.plan.ledger.recall import without_replay
from runtimehook.plan.phases import Phase


class ResizeHandler(Struct, frozen=True):
    """Computes a container's settings again from kubelet's new resources, and puts them into kubelet's update."""

    ledger: Ledger
    frontend: Frontend
    cgroups: ContainerCgroups
    ancestors: AncestorChecker
    requests: RequestFetcher
    records: RecordWriter
    isolator: IsolationController

    async def update(self, slot: Slot, asked: Resources, last_reply: str, deadlines: Deadlines) -> Decision:
        """Raises Refused if the container would lose a required setting."""
        ledger, run, deadline = self.ledger, slot.run, after(deadlines.start)
        last = asked.values()
        asked, replayed = without_replay(asked, last_reply, run.container.resources)
        # The request may repeat values from our last reply. Noting them as ours makes this reply replace them, with
        # kubelet's own values if ours are no longer wanted.
        ledger.note_sent(slot, last.only(replayed), in_spec=True)
        claimed = ledger.claimed(slot)
        ledger.resizes.begin(slot, asked)

        self.requests.refresh(slot.sandbox)
        await self.requests.wait(slot.sandbox, after(deadlines.lookup))
        await self.ancestors.raise_pod_quota(slot.sandbox, deadline)
        if ledger.claimed(slot) != claimed:
            # If the daemon crashes now, the next one must know of the new CPUs.
            await within(deadline, self.records.flush())
        if ledger.claimed(slot) != claimed or run.applied.sent.cpu_isolation:
            await self.isolator.prepare(slot, deadline, masks=True)
        if slot.run is not run or run.progress.phase is not Phase.RESIZING:
            return Decision()

        stated, door = asked.values(), self.cgroups.door
        door.notice_others(slot, ledger.to_send(slot).settings(), overwritten=stated.settings())
        offered = ledger.to_send(slot)
        overrides = self._overrides(slot, asked, offered)
        # If kubelet's update goes on as it is, its values take the place of ours until the container writer has run.
        offered = offered if overrides else stated.only(run.applied.changed)
        ledger.resizes.offer(slot, offered)
        self.cgroups.clear_burst(slot, offered.cpu_quota or stated.cpu_quota)
        if not overrides:
            return Decision()
        door.mark(slot, offered)  # The resize goes on without a mark, because a required setting must not lapse.
        return Decision(self.cgroups.patch(slot, offered), encode(Stamp(1, run.container.resources, offered)).decode())

    def _overrides(self, slot: Slot, asked: Resources, offered: Values) -> bool:
        """Whether our values go into kubelet's update. Otherwise they are written to the files just after it.

        Under NRI, containerd drops all that it has not shown us from an update that we override, kubelet's swap limit
        included. On cgroup v2 that limit is a `unified` key, which containerd shows from 2.2, and a Guaranteed pod's
        never changes.
        """
        if not self.frontend.inside_runtime:
            return bool(offered)
        in_spec, stated = slot.run.applied.in_spec, asked.values()
        if (in_spec.cpu_burst or 0) > (stated.cpu_quota or UNLIMITED):
            return True  # runc would write the spec's burst again, and the kernel would refuse the update
        if not (self.ledger.node.cgroup_v2 and (asked.unified or slot.sandbox.pod.qos is Qos.GUARANTEED)):
            return False
        # Only kubelet's resizes state shares. They may carry `unified` keys that containerd 1.7 does not show us.
        hidden = bool(asked.cpu_shares and not asked.unified and offered.only(UNIFIED))
        return bool(offered) and (hidden or (in_spec | stated).only(offered.settings()) != offered)
