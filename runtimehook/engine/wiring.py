"""Builds the controllers around a ledger, and hands each only what it uses. No controller imports this module."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from runtimehook.clients.cri import Runtime
from runtimehook.clients.kubernetes import Api
from runtimehook.engine.calls import Frontend
from runtimehook.engine.cluster.pods import Pods
from runtimehook.engine.cluster.requests import RequestFetcher
from runtimehook.engine.cluster.watch import Watch
from runtimehook.engine.controllers.ancestors import AncestorWriter
from runtimehook.engine.controllers.cgroups import ContainerCgroups
from runtimehook.engine.controllers.containers import ContainerWriter
from runtimehook.engine.controllers.drift import Drift
from runtimehook.engine.controllers.elastic import ElasticPools
from runtimehook.engine.controllers.events import Notices
from runtimehook.engine.controllers.isolation import Isolator
from runtimehook.engine.controllers.records import Journal
from runtimehook.engine.controllers.startups import Startups
from runtimehook.engine.handlers.create import Creates, Facts
from runtimehook.engine.handlers.frontends import style_of
from runtimehook.engine.handlers.lifecycle import Lifecycle
from runtimehook.engine.handlers.neighbours import Neighbours
from runtimehook.engine.handlers.repair import Repairer
from runtimehook.engine.handlers.resize import Resizes
from runtimehook.engine.handlers.start import Barrier
from runtimehook.engine.sync.describe import Describer
from runtimehook.engine.sync.node import NodeReader
from runtimehook.engine.sync.placement import Placements
from runtimehook.engine.sync.relist import Reconciler
from runtimehook.engine.sync.timeouts import Outcomes
from runtimehook.engine.workqueue import Workers
from runtimehook.host.machine import Host
from runtimehook.model._cluster import ApiPod
from runtimehook.model.figures import Counts
from runtimehook.model.records import PodRecord
from runtimehook.plan._ledger.changes import RecordChanged
from runtimehook.plan.ledger import Ledger
from runtimehook.plan.records import pod_record
from runtimehook.policy.config import Config
from runtimehook.policy.resolve import needs_requests
from runtimehook.store.records import Saved


class Wiring:
    def __init__(
        self,
        ledger: Ledger,
        frontend: Frontend,
        host: Host,
        runtime: Runtime,
        api: Api | None,
        node: NodeReader,
        journal: Journal,
        saved: Saved,
        counts: Counts,
        config: Callable[[], Config],
        watch: Watch[ApiPod] | None,
    ) -> None:
        self.ledger, self.runtime, self.counts = ledger, runtime, counts

        def relist() -> None:
            self.reconciler.request()

        make_record = partial(pod_record, ledger)
        ledger.subscribe(RecordChanged, lambda change: journal.mark(PodRecord, change.pod_id, make_record))
        cgroups = ContainerCgroups(ledger, host, relist)
        ancestors = AncestorWriter(ledger, host, journal)
        self.isolator = isolator = Isolator(ledger, host, cgroups, journal, saved, counts)
        containers = ContainerWriter(ledger, cgroups, runtime, journal, ancestors, isolator, relist)
        placements = Placements(ledger, host, runtime)
        requests = RequestFetcher(ledger, api, lambda pod: not config().watches_pods and needs_requests(config(), pod))
        self.pods = Pods(ledger, api, watch, config) if api and watch else None
        notices = Notices(ledger, counts, api)
        self._outcomes = Outcomes(ledger, frontend)
        self._startups = Startups(ledger)
        self.elastic = ElasticPools(ledger, host, counts, notices.pool_at_least)
        self.describer = Describer(ledger, cgroups, runtime, relist)
        self.reconciler: Reconciler = Reconciler(ledger, host, runtime, cgroups, node, journal, saved, watch)
        self.drift = Drift(ledger, cgroups, containers.workers, ancestors, counts)
        self.repairer = Repairer(ledger, host, runtime)

        style = style_of(frontend, ledger, cgroups, containers.workers)
        neighbours = Neighbours(ledger, host.cgroups, style, self.reconciler)
        facts = Facts(ledger, runtime, style, node, self.reconciler, placements, requests, self.repairer, self.pods)
        self.creates = Creates(ledger, facts, style, cgroups, ancestors, neighbours, notices, isolator)
        self.barrier = Barrier(ledger, cgroups, ancestors, neighbours, style, isolator)
        self.resizes = Resizes(ledger, style, cgroups, ancestors, requests, journal, isolator)
        self.lifecycle = Lifecycle(ledger, style, self.reconciler)

        self._workers: tuple[Workers[Any], ...] = (
            self.reconciler.workers,
            self.describer.workers,
            placements.workers,
            containers.workers,
            ancestors.workers,
            isolator.workers,
            self.elastic.workers,
            self.elastic.sampling,
            requests.workers,
            notices.reporting,
            notices.workers,
            *([self.pods.workers] if self.pods else []),
        )

    async def idle(self) -> None:
        """Waits until no work is under way. A retry that is only scheduled does not count."""
        while tasks := [task for workers in self._workers for task in workers.running()]:
            await asyncio.wait(tasks)

    async def close(self) -> None:
        for workers in self._workers:
            await workers.close()
        self._outcomes.close()
        self._startups.close()
        self.elastic.close()
