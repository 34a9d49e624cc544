"""The load on a node whose containers have an elastic quota."""

from collections import Counter

from runtimehook.engine.load import loans, sampler
from runtimehook.host.cgroup import counters, load
from tests.support.standins.counters import write_counters
from tests.support.standins.tree import write_tree


class NodeLoad:
    """Writes what the kernel would count on the 8 CPUs. Only the test takes samples, and each is a second."""

    def __init__(self, world, monkeypatch, workloads=None):
        """Real time does not count, or a slow test would have other rates. The time of `workloads` does."""
        self.world, self._seconds, self._idle, self._used = world, 0, Counter(), Counter()
        began = counters.now() + 60  # A container that the test starts later must not have a negative age.
        now = workloads.now if workloads else lambda: began
        monkeypatch.setattr(sampler, "SAMPLE_SECONDS", 3600)
        monkeypatch.setattr(loans, "_COUNT_EVERY", 1)
        monkeypatch.setattr(load, "_clock", lambda: self._seconds)
        monkeypatch.setattr(counters, "now", lambda: now() + self._seconds)

    def quota(self, container):
        quota, period = self.world.read(container, "cpu.max").split()
        return float(quota.replace("max", "inf")) / int(period)

    async def samples(self, count, others=0, wants=None, idle_cpus=()):
        """`others` is everybody else's load, and `wants` has the CPUs that each container would use with no quota."""
        world = self.world
        for _ in range(count):
            await world.settle()
            uses = {container: min(cpus, self.quota(container)) for container, cpus in (wants or {}).items()}
            self._used.update(uses)
            self._seconds += 1
            for container, used in self._used.items():
                totals = {"used": used, "periods": 10 * self._seconds}
                write_counters(world.tree, world.runtime.containers[container].cgroup, totals)
            idle = max(8 - others - sum(uses.values()), 0) * 100 / 8
            self._idle.update({cpu: 100 if cpu in idle_cpus else idle for cpu in range(8)})
            rows = {" ": self._idle.total(), **self._idle}.items()
            write_tree(world.tree.root, {"proc/stat": "\n".join(f"cpu{n} 1 0 0 {t:.0f} 0 0 0 0" for n, t in rows)})
            world.engine.context.load.sample()
        await world.settle()

    async def quiet(self):
        await self.samples(14)

    async def full(self):
        await self.samples(3, 8)
