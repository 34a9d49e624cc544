"""Samples the load on the shared CPUs, for the elastic pools and for the elastic quota."""

import math
from collections.abc import Callable, Mapping

from runtimehook.engine.guard import guard
from runtimehook.engine.workqueue import KeyedTimers
from runtimehook.host.cgroup.load import LoadMeter
from runtimehook.host.machine import Host
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.plan.cpus.lending import SAMPLE_SECONDS
from runtimehook.plan.ledger.ledger import Ledger

# It takes the number of shared CPUs, and how many were busy with other work than batch, or None at the first sample.
# It returns when it wants the next sample, in multiples of SAMPLE_SECONDS, or NEVER.
Listener = Callable[[int, float | None], float]
NEVER = math.inf


class LoadSampler:
    """Runs only while a listener wants it to. It has no work queue, whose task would cost as much as a sample."""

    def __init__(self, ledger: Ledger, host: Host) -> None:
        self._ledger, self._host = ledger, host
        self._meter: LoadMeter | None = None
        self.listeners: list[Listener] = []
        # Gives the cgroups whose use is that of the elastic pools' members, and those pools' CPUs.
        self.batch: Callable[[], tuple[Mapping[str, int], CpuSet]] = lambda: ({}, EMPTY)
        self._timers, self._closed = KeyedTimers(), False

    def start(self) -> None:
        if self._meter is None and not self._closed:
            self._meter = LoadMeter(self._host.root, self._host.cgroups)
            self._timers.set(None, 0, self.sample)

    def sample(self) -> None:
        if meter := self._meter:
            pace = 1.0
            with guard({"in": "load"}):
                topology = self._ledger.node.topology
                shared = topology.balanced - self._ledger.grants.supply.closed
                others, count = meter.others(shared, topology.online, *self.batch()), len(shared)
                pace = min([listener(count, others) for listener in self.listeners])
            if pace == NEVER:
                self._stop()
            else:
                self._timers.set(None, pace * SAMPLE_SECONDS, self.sample)

    def close(self) -> None:
        self._closed = True
        self._stop()

    def _stop(self) -> None:
        self._timers.close()
        if self._meter:
            self._meter.close()
        self._meter = None
