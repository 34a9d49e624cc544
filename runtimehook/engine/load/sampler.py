"""Samples the load on the shared CPUs, for the elastic pools and for the elastic quota."""

from collections.abc import Awaitable, Callable, Mapping

from runtimehook.engine.workqueue import WorkQueue
from runtimehook.host.cgroup.load import LoadMeter
from runtimehook.host.machine import Host
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.plan.cpus.lending import SAMPLE_SECONDS
from runtimehook.plan.ledger.ledger import Ledger

# It takes the number of shared CPUs, and how many were busy with other work than batch, or None at the first sample.
# It returns whether it wants more samples.
Listener = Callable[[int, float | None], Awaitable[bool]]


class LoadSampler:
    """Runs only while a listener wants it to."""

    def __init__(self, ledger: Ledger, host: Host) -> None:
        self._ledger, self._host = ledger, host
        self._meter: LoadMeter | None = None
        self.listeners: list[Listener] = []
        # Gives the cgroups whose use is that of the elastic pools' members, and those pools' CPUs.
        self.batch: Callable[[], tuple[Mapping[str, int], CpuSet]] = lambda: ({}, EMPTY)
        self.queue: WorkQueue[None] = WorkQueue("load", self._sample, longest_retry=SAMPLE_SECONDS)

    def start(self) -> None:
        if self._meter is None:
            self._meter = LoadMeter(self._host.root, self._host.cgroups)
            self.queue.add(None)

    def close(self) -> None:
        if self._meter:
            self._meter.close()
        self._meter = None

    async def _sample(self, _: None) -> bool:
        if meter := self._meter:
            self.queue.add_within(None, SAMPLE_SECONDS)
            shared = self._ledger.node.topology.balanced - self._ledger.grants.supply.closed
            others = meter.others(shared, *self.batch())
            if not any([await listener(len(shared), others) for listener in self.listeners]):
                self.close()
        return True
