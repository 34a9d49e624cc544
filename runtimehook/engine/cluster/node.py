"""The controller for this node's Node object."""

import asyncio
import logging
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from runtimehook.clients.kubernetes.api import Api
from runtimehook.clients.kubernetes.failures import ApiFailure
from runtimehook.clients.kubernetes.objects import key_of, name_of, node_of, pod_of
from runtimehook.engine.cluster.watch import Watch
from runtimehook.engine.workqueue import WorkQueue, after, retried, within
from runtimehook.model.cluster import HEARTBEAT_SECONDS, ApiNode, Condition
from runtimehook.model.errors import printable
from runtimehook.model.records import NodeRecord
from runtimehook.model.workload.bounds import lacks_labels
from runtimehook.plan.cluster.node import to_advertise
from runtimehook.plan.ledger.ledger import Ledger
from runtimehook.policy.config import Config
from runtimehook.store.durable import NodeFile

log = logging.getLogger(__name__)
_FOR_LABELS = 5.0
_FOR_LAST_STATUS = 2.0
_STOPPED = Condition(False, "Stopped", "the daemon has stopped; running containers keep their values")


class DaemonStatus(Struct, frozen=True):
    """The daemon's config and readiness at one moment, from which the Node's status is computed."""

    config: Config
    ledger: Ledger
    digest: str
    config_error: str
    unready: str
    coverage: str  # whether its pods are judged
    rule_problem: str


class NodeController:
    """Reads the Node's labels, publishes its extended resource and condition, and removes the start-up taint.

    It also starts and stops the pod watch and the Node watch.
    """

    def __init__(
        self,
        api: Api,
        file: NodeFile,
        taint: str,
        status: Callable[[], DaemonStatus | None],
        relabelled: Callable[[], None],
    ) -> None:
        self._api, self._file, self._taint = api, file, taint
        self._status, self._relabelled = status, relabelled
        self._record = self._saved = NodeRecord(1)
        self._stopping, self._next_heartbeat = False, 0.0
        self._wanted_labels = frozenset[str]()
        self.pods = Watch(api, "Pod", key_of, lambda found: pod_of(found, self._wanted_labels))
        self._node = Watch(api, "Node", name_of, node_of)
        self.queue: WorkQueue[None] = WorkQueue(
            "node status", self._publish, longest_retry=60, first_retry=1, lazy=True
        )
        self.saving: WorkQueue[None] = WorkQueue("node record", self._write_record, longest_retry=60)
        self.pods.listeners.append(lambda _: self.review())
        self._node.listeners.append(self._node_changed)

    async def want_labels(self, keys: frozenset[str]) -> None:
        """Sets which labels to keep of a pod that has too many, and lists the pods again if one may lack some."""
        changed, self._wanted_labels = keys != self._wanted_labels, keys
        if changed and any(lacks_labels(pod.label_keys, keys) for pod in self.pods.objects.values()):
            await self.pods.relist()

    async def named(self, name: str) -> None:
        """Sets the node's name and loads its record.

        Call this before any other method, and again if the name changes.
        """
        if name != self._record.name:
            await self.close()
            self._saved = await asyncio.to_thread(self._file.load)
            self._record = self._saved if self._saved.name == name else NodeRecord(1, name)

    async def labels(self, needed: bool) -> dict[str, str] | None:
        """Returns the Node's last known labels.

        If they are `needed` and unknown, it waits briefly for the API server.
        """
        if needed:
            self._node.start({"metadata.name": self._record.name})
            if self._record.labels is None:
                await within(after(_FOR_LABELS), self._node.wait_for(self._record.name))
        return self._record.labels

    async def follow(self, config: Config, by_labels: bool) -> None:
        """Starts and stops the watches, as the config needs them."""
        name, publishes = self._record.name, config.cluster.advertise or config.cluster.conditions
        if config.watches_pods:
            self.pods.start({"spec.nodeName": name})
        else:
            await self.pods.stop()
        if publishes or by_labels or self._taint or self._record.published:
            self._node.start({"metadata.name": name})
        else:
            await self._node.stop()
        self.review()

    def review(self) -> None:
        if self._node.running:
            self.queue.add(None)

    async def leave(self) -> None:
        """Sets the Node's condition to Stopped, and ends the watches.

        The extended resource keeps its value, which is safe because it covers the requests of the pods on the node.
        """
        if self._node.current:
            self._stopping = True
            await within(after(_FOR_LAST_STATUS), self.queue.run_once(None))
        await self.close()
        await self.queue.close()
        await self.saving.close()

    async def close(self) -> None:
        await self.pods.stop()
        await self._node.stop()

    def _node_changed(self, _: str) -> None:
        if (node := self._node.objects.get(self._record.name)) and node.labels != self._record.labels:
            self._record = replace(self._record, labels=node.labels)
            self._relabelled()
        elif node is None and self._node.current:
            log.warning(
                "the API server has no such node yet; if that lasts, set --node-name", {"node": self._record.name}
            )
        self.review()

    async def _publish(self, _: None) -> None:
        await self._save()
        name, now = self._record.name, self._status()
        node = self._node.objects.get(name)
        if not (node and now and self._node.current):
            return
        advertised, condition = self._advertised(now, node), self._condition(now, node)
        with retried(ApiFailure, "cannot update the Node; retrying"):
            if advertised or condition:
                await self._save(published=True)
            await self._write_status(name, node, advertised, condition)
            if not (advertised or condition):
                await self._save(published=False)
            in_step = self.pods.current or not now.config.watches_pods
            if self._taint in node.taints and in_step and not now.unready:
                await self._api.remove_taint(name, node, self._taint)
                log.info("start-up taint removed", {"taint": self._taint})

    async def _write_status(
        self, name: str, node: ApiNode, advertised: str | None, condition: Condition | None
    ) -> None:
        """Writes what has changed, and renews the condition's heartbeat, by which a killed daemon is recognised."""
        heartbeat = condition is not None and (condition != node.condition or after(0) >= self._next_heartbeat)
        if heartbeat or (advertised, condition) != (node.advertised, node.condition):
            await self._api.set_node_status(name, node, advertised, condition, heartbeat)
            self._node.assume(name, node, replace(node, advertised=advertised, condition=condition))
        if heartbeat:
            self._next_heartbeat = after(HEARTBEAT_SECONDS)
        if condition:
            self.queue.add_within(None, self._next_heartbeat - after(0))

    def _advertised(self, now: DaemonStatus, node: ApiNode) -> str | None:
        if not now.config.advertises:
            return None
        if not (self.pods.current and now.ledger.grants.is_open):
            # We keep the old value, because a new one can be computed only when every pod's request is known.
            return node.advertised
        count = to_advertise(now.ledger, self.pods.objects.values())
        return None if count is None else str(count)

    def _condition(self, now: DaemonStatus, node: ApiNode) -> Condition | None:
        """Returns the Node's condition. The kubectl plugin parses its message, which has any free text at its end.

        By the boot id, the plugin can tell at once that the report is from before a reboot.
        """
        if not now.config.cluster.conditions:
            return None
        if self._stopping:
            return _STOPPED
        grants, problem = now.ledger.grants, now.unready or now.config_error or self.pods.error or now.rule_problem
        granted, free = len(grants.supply.granted), grants.free_count()
        facts = f"config={now.digest} mode={now.config.mode} granted={granted} free={free}"
        facts = f"{facts} group={now.config.group}" if now.config.group else facts
        message = "; ".join(filter(None, (facts, node.boot and f"boot={node.boot}", now.coverage, problem)))
        reason = "ConfigInvalid" if now.config_error else "NotReady" if now.unready else "Ready"
        return Condition(not now.unready, reason, printable(message)[:1024])

    async def _save(self, **changes: bool) -> None:
        self._record = replace(self._record, **changes)
        if self._record != self._saved:
            await self.saving.run_once(None)

    async def _write_record(self, _: None) -> None:
        record = self._record
        with retried(OSError, "cannot keep the node's labels for the next start; run runtimehook install"):
            await asyncio.to_thread(self._file.save, record)
        self._saved = record
