"""Builds the controllers around a ledger, and hands each only what it uses. No controller imports this module."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from runtimehook.clients.cri import Runtime
from runtimehook.clients.kubernetes.api import Api
from runtimehook.engine.calls import Frontend
from runtimehook.engine.cluster.held_up import HeldUpController
from runtimehook.engine.cluster.pods import PodController
from runtimehook.engine.cluster.requests import RequestFetcher
from runtimehook.engine.cluster.watch import Watch
from runtimehook.engine.controllers.ancestors import AncestorChecker
from runtimehook.engine.controllers.cgroups import ContainerCgroups
from runtimehook.engine.controllers.containers import ContainerWriter
from runtimehook.engine.controllers.door import Door
from runtimehook.engine.controllers.drift import DriftDetector
from runtimehook.engine.controllers.events import EventRecorder
from runtimehook.engine.controllers.isolation import IsolationController
from runtimehook.engine.controllers.obstacles import ObstacleFinder
from runtimehook.engine.controllers.pod_cpusets import PodCpusetController
from runtimehook.engine.controllers.records import RecordWriter
from runtimehook.engine.controllers.slices import SliceWriter
from runtimehook.engine.controllers.waiters import WaiterController
from runtimehook.engine.handlers.create import CreateHandler, CreatePreparer
from runtimehook.engine.handlers.lifecycle import LifecycleHandler
from runtimehook.engine.handlers.neighbours import Neighbours
from runtimehook.engine.handlers.repair import Repairer
from runtimehook.engine.handlers.resize import ResizeHandler
from runtimehook.engine.handlers.start import StartHandler
from runtimehook.engine.load.loans import LoanController
from runtimehook.engine.load.pools import ElasticPoolController
from runtimehook.engine.load.sampler import LoadSampler
from runtimehook.engine.sync.adopt import Adopter
from runtimehook.engine.sync.describe import Describer
from runtimehook.engine.sync.devices import DeviceFinder
from runtimehook.engine.sync.news import News
from runtimehook.engine.sync.node import NodeReader
from runtimehook.engine.sync.placement import PlacementFinder
from runtimehook.engine.sync.relist import Relister
from runtimehook.engine.sync.restart import RestartRecovery
from runtimehook.engine.sync.samples import Sampler
from runtimehook.engine.sync.timeouts import Timeouts
from runtimehook.engine.sync.undescribed import Undescribed
from runtimehook.engine.workqueue import WorkQueue, after, within
from runtimehook.host.machine import Host
from runtimehook.model.cluster import ApiPod
from runtimehook.model.figures import Counts
from runtimehook.model.records import PodRecord
from runtimehook.model.workload.pods import Pod
from runtimehook.plan.ledger.changes import PodChanged
from runtimehook.plan.ledger.ledger import Ledger
from runtimehook.plan.ledger.records import pod_record
from runtimehook.policy.config import Config
from runtimehook.policy.resolve import needs_requests
from runtimehook.store.records import Saved

_FOR_LOANS = 10.0  # seconds; kubelet and systemd wait longer for a daemon to stop


class Wiring:
    """Holds one ledger with its handlers and controllers, and stops their background work together."""

    def __init__(
        self,
        ledger: Ledger,
        frontend: Frontend,
        host: Host,
        runtime: Runtime,
        api: Api | None,
        node: NodeReader,
        records: RecordWriter,
        saved: Saved,
        counts: Counts,
        config: Callable[[], Config],
        watch: Watch[ApiPod] | None,
        serves: Callable[[Pod], bool],
        status_changed: Callable[[], None],
        review_node: Callable[[], None],
    ) -> None:
        self.ledger = ledger

        def relist() -> None:
            self.relister.request()

        make_record = partial(pod_record, ledger)
        ledger.subscribe(PodChanged, lambda change: records.mark(PodRecord, change.pod_id, make_record))
        self.door = door = Door(ledger, host)
        self.cgroups = cgroups = ContainerCgroups(ledger, host, door, relist)
        marked = host.find_marks()
        self.slices = slices = SliceWriter(ledger, host, marked)
        self.pod_cpusets = pod_cpusets = PodCpusetController(ledger, host, slices)
        ancestors = AncestorChecker(ledger, host, slices)
        self.isolator = isolator = IsolationController(ledger, host, marked, cgroups, pod_cpusets, status_changed)
        containers = ContainerWriter(
            ledger, cgroups, runtime, ancestors, pod_cpusets, isolator, relist, not frontend.inside_runtime
        )
        self._containers = containers.queue
        placements = PlacementFinder(ledger, host, runtime)
        requests = RequestFetcher(ledger, api, lambda pod: not config().watches_pods and needs_requests(config(), pod))
        self.has_api = api is not None
        self.pods = PodController(ledger, api, watch, config) if api and watch else None
        recorder = EventRecorder(ledger, counts, api)
        self._timers = Timeouts(ledger, frontend).timers
        self.load = load = LoadSampler(ledger, host)
        self.loans = LoanController(ledger, host.cgroups, load, counts)
        self.elastic = ElasticPoolController(ledger, host, door, load, counts, recorder.pool_at_least)
        self.describer = Describer(ledger, cgroups, runtime, relist)
        self.undescribed = Undescribed(ledger, host, status_changed)
        news = News(ledger)
        adopter = Adopter(ledger, host, cgroups, saved, news)
        restart = RestartRecovery(ledger, records, saved, watch, adopter)
        self.relister: Relister = Relister(ledger, runtime, node, news, adopter, restart, self.undescribed)
        self.drift = DriftDetector(ledger, cgroups, containers.queue, slices, counts)
        isolator.watch = self.drift.check_containers
        self.held_up: HeldUpController | None = None
        if api and watch and self.pods:
            self.held_up = HeldUpController(ledger, api, watch, config, self.pods.queue, review_node)
        self.sampler = Sampler(ledger, host, self.held_up)
        self.repairer = Repairer(ledger, host, runtime)
        self.waiters = WaiterController(ledger, host, runtime, lambda pod: self.relister.synced and serves(pod))

        neighbours = Neighbours(ledger, cgroups, pod_cpusets, containers.queue, slices, self.relister)
        devices = DeviceFinder(ledger, host)
        self.obstacles = ObstacleFinder(ledger, ancestors, slices, neighbours.intrusion, isolator, self.drift)
        preparer = CreatePreparer(
            ledger, runtime, frontend, node, self.relister, placements, requests, self.repairer, self.pods, devices
        )
        self.starts = StartHandler(
            ledger, cgroups, ancestors, neighbours, containers.queue, pod_cpusets, isolator, frontend
        )
        self.creates = CreateHandler(ledger, preparer, frontend, cgroups, ancestors, recorder, isolator, self.starts)
        self.resizes = ResizeHandler(ledger, frontend, cgroups, ancestors, requests, records, isolator)
        self.lifecycle = LifecycleHandler(ledger, self.relister, news)

        self._queues: tuple[WorkQueue[Any], ...] = (
            self.relister.queue,
            self.describer.queue,
            placements.queue,
            devices.queue,
            containers.queue,
            pod_cpusets.queue,
            slices.pending,
            slices.queue,
            isolator.queue,
            self.obstacles.queue,
            self.elastic.queue,
            self.elastic.moves,
            self.loans.queue,
            self.waiters.queue,
            requests.queue,
            recorder.reporting,
            recorder.queue,
            self.sampler.queue,
            self.sampler.runs,
            *(one.queue for one in (self.pods, self.held_up) if one),
        )

    async def _written(self) -> None:
        await self._containers.settled(self.ledger.slots())
        self.slices.flush()
        await self.slices.queue.settled(self.slices.paths())

    async def idle(self) -> None:
        """Waits until no work is under way. A retry that is only scheduled does not count."""
        while tasks := [task for queue in self._queues for task in queue.running()]:
            await asyncio.wait(tasks)

    async def close(self) -> None:
        if self.loans.stop():  # Nothing would take a loan back after this daemon.
            await within(after(_FOR_LOANS), self._written())
        self.load.close()
        for queue in self._queues:
            await queue.close()
        self._timers.close()
