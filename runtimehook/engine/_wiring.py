"""Builds the controllers around a ledger, and hands each only what it uses. No controller imports this module."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from runtimehook.clients.cri import Runtime
from runtimehook.clients.kubernetes import Api
from runtimehook.engine._cgroups import ContainerCgroups
from runtimehook.engine._creates import Creates, Facts
from runtimehook.engine._describer import Describer
from runtimehook.engine._elastic import ElasticPools
from runtimehook.engine._isolation import Isolator
from runtimehook.engine._node import NodeReader
from runtimehook.engine._outcomes import Outcomes
from runtimehook.engine._placements import Placements
from runtimehook.engine._pods import Pods
from runtimehook.engine._resizes import Resizes
from runtimehook.engine._startups import Startups
from runtimehook.engine._styles import style_of
from runtimehook.engine._watch import Watch
from runtimehook.engine.ancestors import AncestorWriter
from runtimehook.engine.barrier import Barrier
from runtimehook.engine.calls import Frontend
from runtimehook.engine.containers import ContainerWriter
from runtimehook.engine.drift import Drift
from runtimehook.engine.journal import Journal
from runtimehook.engine.lifecycle import Lifecycle
from runtimehook.engine.neighbours import Neighbours
from runtimehook.engine.notices import Notices
from runtimehook.engine.reconcile import Reconciler
from runtimehook.engine.repair import Repairer
from runtimehook.engine.requests import RequestFetcher
from runtimehook.engine.workers import Workers
from runtimehook.host.machine import Host
from runtimehook.model._cluster import ApiPod
from runtimehook.model.figures import Counts
from runtimehook.model.records import PodRecord
from runtimehook.plan._changes import RecordChanged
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
