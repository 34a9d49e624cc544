"""The engine that every front end calls. Until it has a usable config, every call passes through."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from copy import copy, deepcopy

from runtimehook.clients.cri import Runtime, RuntimeFailure
from runtimehook.clients.kubernetes.api import Api
from runtimehook.clients.kubernetes.failures import ApiFailure
from runtimehook.engine.calls import Decision, Event, Frontend
from runtimehook.engine.cluster.groups import NodeGroupSelector
from runtimehook.engine.cluster.node import DaemonStatus, NodeController
from runtimehook.engine.cluster.rules import RuleWatcher
from runtimehook.engine.config import Configuration, policy_of
from runtimehook.engine.controllers.records import RecordWriter
from runtimehook.engine.guard import guard
from runtimehook.engine.handlers.scrape import collect_metrics
from runtimehook.engine.sync.node import NodeReader
from runtimehook.engine.sync.upgrade import load_records
from runtimehook.engine.wiring import Wiring
from runtimehook.engine.workqueue import WorkQueue, after, in_slices, within
from runtimehook.host.machine import Host
from runtimehook.model.cpuset import EMPTY
from runtimehook.model.errors import Refused
from runtimehook.model.figures import Counts, Figures
from runtimehook.model.node import Node
from runtimehook.model.records import DaemonRecord
from runtimehook.model.workload.annotations import ADDED
from runtimehook.model.workload.devices import DeviceHints
from runtimehook.model.workload.pods import Container, Pod
from runtimehook.model.workload.resources import Resources
from runtimehook.plan.ledger.changes import GrantsChanged, LedgerOpened, PodChanged
from runtimehook.plan.ledger.ledger import Ledger
from runtimehook.policy.config import Config
from runtimehook.policy.objects import RuleSet
from runtimehook.policy.resolve import requires_anything
from runtimehook.store.config_file import ConfigFile
from runtimehook.store.durable import LastGood, NodeFile, RulesFile
from runtimehook.store.records import DAEMON, RecordStore, Saved

log = logging.getLogger(__name__)


class Engine:
    """Answers the front ends' calls, and owns the config, the ledger and the controllers."""

    def __init__(
        self,
        frontend: Frontend,
        host: Host,
        runtime: Runtime,
        config: ConfigFile,
        store: RecordStore,
        api: Api | None = None,
        node_name: str = "",
        startup_taint: str = "",
    ) -> None:
        self.frontend, self._host, self.runtime, self._store = copy(frontend), host, runtime, store
        # A front end that must connect to the runtime, as NRI does, says here why it is not connected.
        self.link_error = ""
        # Each listener is called with a sandbox's id when its pod may have changed, or with "" when the config has.
        self.pod_listeners: list[Callable[[str], None]] = []
        runtime.wanted_labels = frozenset()
        self.configuration = Configuration(config, LastGood(host.root) if config.in_force else None)
        self.context: Wiring | None = None  # This is None until there is a config.
        self._node = NodeReader(host, frontend.no_grants, self._node_read)
        self._counts, self._api = Counts(), api
        self._node_controller = (
            NodeController(api, NodeFile(host.root), startup_taint, self._status, self.reload) if api else None
        )
        self._rules = RuleWatcher(api, RulesFile(host.root), self.reload) if api else None
        self._groups = NodeGroupSelector(host, node_name, self._node_controller, self._rules)
        self.loaded = asyncio.Event()  # This is set once the config and the records have been read.
        self._records = RecordWriter(store)
        self._saved: Saved | None = None
        self._ticks: WorkQueue[None] = WorkQueue("tick", self._tick, longest_retry=10)
        if api:
            api.health.listeners.append(self._api_changed)

    def set_link_error(self, why: str) -> None:
        self.link_error = why
        if self.context and not why:
            self.context.waiters.queue.retry_now()
        self._review_node()

    async def sandbox(self, pod: Pod) -> Decision:
        """Call this before RunPodSandbox. The decision only ever sets `parent`."""

        async def decide(parts: Wiring) -> Decision:
            repaired = await parts.repairer.decide(pod, self._lookup_deadline())
            return Decision(parent=pod.cgroup_parent if repaired else "")

        return await self._decide("sandbox", {"pod": str(pod)}, decide)

    async def create(
        self, pod: Pod, container: Container, sandbox_pid: int = 0, hints: Callable[[], DeviceHints] = DeviceHints
    ) -> Decision:
        """Decides a new container's settings. Raises Refused if a required setting cannot be given.

        `hints` reads what the request shows of devices. It is called only if the container asks for a grant.
        """

        def decide(parts: Wiring) -> Awaitable[Decision]:
            return parts.creates.create(pod, container, sandbox_pid, hints, self._lookup_deadline())

        return await self._decide("create", {"pod": pod, "container": container.name}, decide)

    async def start(
        self, container_id: str, pid: int = 0, describe: Callable[[], tuple[Pod, str]] | None = None
    ) -> None:
        """Delays a container's start until its settings are in place. Raises Refused if a required one is not.

        `describe` gives the container's pod and name, where the front end knows them.
        """

        async def decide(parts: Wiring) -> None:
            deadline = after(self.frontend.deadlines.start)
            if slot := await parts.lifecycle.find(container_id, self._lookup_deadline()):
                await parts.starts.start(slot, pid, deadline)
            else:
                parts.lifecycle.check_unknown(container_id, *(describe() if describe else (None, "")))

        await self._decide("start", {"id": container_id}, decide)

    async def update(self, container_id: str, asked: Resources, last_reply: str = "") -> Decision:
        """Takes kubelet's new values, which stay provisional until the Updated event. Raises Refused."""

        async def decide(parts: Wiring) -> Decision | None:
            slot = await parts.lifecycle.find(container_id, self._lookup_deadline())
            return await parts.resizes.update(slot, asked, last_reply, self.frontend.deadlines) if slot else None

        return await self._decide("update", {"id": container_id}, decide)

    def resize_pod(self, pod_id: str, told: Resources, overhead: Resources) -> None:
        """Takes kubelet's report of a change to the pod's cgroup. Raises Refused if a required grant cannot follow."""
        if self.context and (sandbox := self.context.ledger.sandboxes.get(pod_id)):
            with guard({"pod": str(sandbox.pod)}):
                held = self.context.slices.held.get(sandbox.cgroup, {})
                self.context.ledger.resizes.report_pod(sandbox, told, overhead, held)

    def known_pod(self, pod_id: str) -> Pod | None:
        """Returns the ledger's copy of a pod, so that a front end need not decode it again for each container."""
        sandbox = self.context.ledger.sandboxes.get(pod_id) if self.context else None
        return sandbox.pod if sandbox else None

    def holds_back(self, pod_id: str) -> bool:
        """Whether this pod requires a setting, and the mode lets that keep it from starting."""
        pod, config = self.known_pod(pod_id), self._groups.config
        return bool(pod and config and config.limits.enforce and requires_anything(config, pod))

    @property
    def own_container(self) -> str:
        """The id of the container in which the daemon runs, or nothing if it is a systemd unit."""
        slots = self.context.ledger.slots() if self.context else ()
        return next((slot.run.id for slot in slots if slot.run.is_daemon and slot.run.state.live), "")

    async def update_own_container(self) -> None:
        """Sends the runtime an update that changes nothing, so that it calls its NRI plugins."""
        with suppress(RuntimeFailure):
            await self.runtime.update(self.own_container, Resources())

    def observe(self, event: Event) -> None:
        """Takes an event from a front end, without waiting. Events may be repeated, and may come in any order."""
        if self.context:
            with guard({"event": type(event).__name__}):
                self.context.lifecycle.observe(event)

    def reload(self) -> None:
        """Reads the config and the node again, and reconciles."""
        self._ticks.add(None)

    @property
    def unready(self) -> str:
        """Why the config file's settings are not being enforced; empty when they are."""
        if self.context is None:
            return self.configuration.error or "the node has not been read yet"
        if (state := self.configuration).from_copy:
            return f"{state.error}; the last good config, {state.digest}, is in force"
        if self._groups.error:
            return self._groups.error
        relister = self.context.relister
        return relister.error or (self.link_error if relister.synced else "the runtime has not been listed yet")

    def figures(self) -> Figures:
        """Returns a snapshot of the metrics, which another thread may safely read."""
        state, config, node = self.configuration, self._groups.config, None
        if self.context and config:
            parts, rules = self.context, (rule.name for rule in config.rules)
            node = collect_metrics(parts.ledger, rules, parts.drift.contested, parts.elastic.cpus, parts.loans.borrowed)
            self._counts.preemptions = self.context.ledger.grants.preemptions
        mode = config.mode if config else ""
        ready, tasks, counts = not self.unready, len(asyncio.all_tasks()), deepcopy(self._counts)
        digest, api_cause = self._groups.digest, self._api_failure()[0]
        return Figures(
            self.frontend.name,
            mode,
            digest,
            not state.error,
            ready,
            tasks,
            counts,
            node,
            api_cause,
            len(self._rule_set.problems),
        )

    async def run(self, interval: float) -> None:
        """Runs the background work until it is cancelled, and resyncs every `interval` seconds unless that is 0."""
        try:
            with guard({"in": "start"}):
                earlier = (await self._load_records()).daemon
                if self._rules:
                    await self._rules.start({one.name for one in earlier.rules if one.is_object} if earlier else set())
                await self._refresh()
            self.loaded.set()
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._follow_runtime())
                if self._api:
                    tasks.create_task(self._follow_api(self._api))
                while interval:
                    await asyncio.sleep(interval)
                    self.reload()
        finally:
            await self.close()

    async def idle(self) -> None:
        """Waits until nothing is under way and the records are written."""
        await self.loaded.wait()
        if self._rules:
            await self._rules.queue.settled([None])
        await self._ticks.settled([None])
        await self.configuration.queue.settled([None])
        if self.context:
            await self.context.idle()
        if self._node_controller:
            await self._node_controller.queue.settled([None])
        await self._records.flush()

    async def close(self) -> None:
        await self._ticks.close()
        if self._rules:
            await self._rules.close()
        if self._node_controller:
            await self._node_controller.leave()
        await self._node.queue.close()
        await self.configuration.queue.close()
        if self.context:
            await self.context.close()
        await self._records.flush()
        await self._records.queue.close()
        self._host.systemd.close()
        if self._api:
            await self._api.close()

    async def _decide(
        self, call: str, about: dict[str, object], decide: Callable[[Wiring], Awaitable[Decision | None]]
    ) -> Decision:
        began, decision, result = time.perf_counter(), None, "failed"
        try:
            # A call can arrive in the moment that it takes to read the config and the records.
            if not self.loaded.is_set():
                await within(self._lookup_deadline(), self.loaded.wait())
            with guard(about):
                decision = await decide(self.context) if self.context else None
                result = "edited" if decision and (decision.patch or decision.parent) else "passed"
            return decision or Decision()
        except Refused:
            result = "refused"
            raise
        finally:
            self._counts.calls[call, result] += 1
            self._counts.latency[call].add(time.perf_counter() - began)

    def _lookup_deadline(self) -> float:
        return after(self.frontend.deadlines.lookup)

    async def _follow_runtime(self) -> None:
        async for _ in self.runtime.reconnections():
            if self.context:
                self.context.relister.events_lost()

    async def _follow_api(self, api: Api) -> None:
        try:
            await api.prepare()
            log.info("the Kubernetes API's credentials are loaded")
        except ApiFailure as error:
            log.warning("cannot use the Kubernetes API yet; each fetch will try again", {"error": error})
        await api.monitor()

    def _api_failure(self) -> tuple[str, str]:
        """Returns the cause and message of the API server's current failure, or two empty strings if there is none."""
        failure = self._api.health.failure if self._api else None
        return (failure.cause.value, str(failure)) if failure else ("", "")

    def _api_changed(self) -> None:
        # A record that is written before the store has been loaded would replace an earlier release's unread.
        if self.loaded.is_set():
            self._mark_record()

    def _node_read(self, node: Node) -> None:
        if self.context and node != self.context.ledger.node:
            self.context.ledger.change_node(node)

    async def _refresh(self) -> None:
        """Reads the node and the config, and applies any change. The first usable config builds the controllers."""
        await self._node.read()
        await self.configuration.refresh()
        if self.configuration.config:
            self.runtime.wanted_labels = keys = self._label_keys(self.configuration.config)
            if self._node_controller:
                await self._node_controller.want_labels(keys)
        before, node = self._groups.config, self._node.node
        if self.configuration.config and node:
            await self._groups.choose(self.configuration.config, self.configuration.digest, node)
        config, changed = self._groups.config, self._groups.config is not before
        if changed and config and config.limits.repair_cgroup_parent and self.frontend.no_grants:
            log.warning(f"repairCgroupParent is unsupported in {self.frontend.name} mode")
        if config and node and self.context is None:
            self.context = await self._wire(config, node)
            self.context.relister.request()
        elif config and self.context and changed:
            ledger = self.context.ledger
            ledger.configure(ledger.node, config.limits, policy_of(config), gradually=True)
            async for sandboxes in in_slices(ledger.outdated):
                ledger.review_outdated(sandboxes)
            if self.context.pods:
                self.context.pods.review()
            self._pod_changed("")
        self._mark_record()

    def _label_keys(self, whole: Config) -> frozenset[str]:
        versions = (*self._rules.latest.values(), *self._rule_set.versions.values()) if self._rules else ()
        return whole.label_keys.union(*(one.rule.match.labels for one in versions if one.rule))

    @property
    def _rule_set(self) -> RuleSet:
        return self._rules.in_force if self._rules else RuleSet()

    def _serves(self, pod: Pod) -> bool:
        """Whether the pod's wait container may end.

        If admission has added more than the resource, there is a ResourceRule for the pod, which a copy from before an
        outage may lack.
        """
        is_admitted = pod.annotations.get(ADDED, "resource") != "resource"
        if is_admitted and self._rules and self._groups.config and self._groups.config.limits.enforce:
            in_step = self._rules.current and not self._ticks.busy(None)
            if not (in_step or any(rule.is_object for rule in self._groups.config.index.matching(pod))):
                return False
        return not self.link_error

    def _pod_changed(self, pod_id: str) -> None:
        for listener in self.pod_listeners:
            listener(pod_id)

    def _status(self) -> DaemonStatus | None:
        if not (self._groups.config and self.context):
            return None
        ledger, error = self.context.ledger, self.configuration.error
        coverage = self.context.held_up.coverage(self.context.sampler.not_judged) if self.context.held_up else ""
        return DaemonStatus(
            self._groups.config, ledger, self._groups.digest, error, self.unready, coverage, self._rule_set.summary
        )

    def _review_node(self) -> None:
        if self._node_controller:
            self._node_controller.review()

    async def _load_records(self) -> Saved:
        """This must come before our own daemon record replaces an earlier release's, even with no usable config."""
        self._saved = self._saved or await asyncio.to_thread(load_records, self._store, self._host)
        return self._saved

    async def _wire(self, config: Config, node: Node) -> Wiring:
        saved = await self._load_records()
        ledger = Ledger(node, config.limits, policy_of(config), guard, lambda: time.clock_gettime(time.CLOCK_BOOTTIME))
        ledger.grants.note_devices(saved.daemon.devices if saved.daemon else ())
        ledger.subscribe(GrantsChanged, lambda _: self._mark_record())
        ledger.subscribe(PodChanged, lambda change: self._pod_changed(change.pod_id))
        for change in (GrantsChanged, LedgerOpened):
            ledger.subscribe(change, lambda _: self._review_node())
        return Wiring(
            ledger,
            self.frontend,
            self._host,
            self.runtime,
            self._api,
            self._node,
            self._records,
            saved,
            self._counts,
            lambda: self._groups.config or config,
            self._node_controller.pods if self._node_controller else None,
            self._serves,
            self._mark_record,
            self._review_node,
        )

    async def _tick(self, _: None) -> None:
        """Does the periodic resync: it reloads the config, lists the runtime, and checks the kernel and the records."""
        await self.loaded.wait()
        await self._refresh()
        if self.context:
            self.context.describer.queue.retry_now()
            await self.context.relister.run_once()
            await self.context.drift.check()
            self.context.pod_cpusets.check()
            self.context.obstacles.check()
            if self.context.relister.in_step:
                self.context.door.sweep(self.context.relister.unread)
            await self.context.sampler.queue.run_once(None)
        self._review_node()
        await self._records.audit()

    def _mark_record(self) -> None:
        self._records.mark(DaemonRecord, DAEMON, self._record)

    def _record(self, _: str) -> DaemonRecord:
        state, config, grants = self.configuration, self._groups.config, self.context and self.context.ledger.grants
        api_cause, api_error = self._api_failure()
        return DaemonRecord(
            version=1,
            frontend=self.frontend.name,
            mode=config.mode if config else "",
            config_digest=self._groups.digest,
            config_error=state.error,
            endpoint=self.frontend.endpoint,
            reserved=grants.reserved if grants else EMPTY,
            pools=dict(grants.supply.pools) if grants else {},
            rules=config.rule_records if config else (),
            node_group=config.group if config else "",
            group_error=self._groups.error,
            fenced=frozenset(grants.supply.fenced if grants else ()),
            elastic=frozenset(grants.supply.elastic if grants else ()),
            api_cause=api_cause,
            api_error=api_error,
            closed=grants.supply.closed if grants else EMPTY,
            unmovable=frozenset(self.context.isolator.masks.unmovable if self.context else ()),
            marks=True,
            devices=grants.devices if grants else (),
            undescribed=self.context.undescribed.names if self.context else {},
            rule_problems=dict(self._rule_set.problems),
            rules_note=self._rules.note if self._rules else "",
        )
