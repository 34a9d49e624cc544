"""The load that an elastic pool follows."""

from runtimehook.engine.load import sampler
from runtimehook.host.cgroup import load
from runtimehook.model.cgroups import lineage
from tests.support.standins.tree import write_tree


class Load:
    """Writes what the kernel would count: everybody else's load, and members that fill their CPUs."""

    def __init__(self, world, monkeypatch):
        self.world, self.now, self.idle, self.used = world, 0, 0, {}
        monkeypatch.setattr(sampler, "SAMPLE_SECONDS", 3600)
        monkeypatch.setattr(load, "_clock", lambda: self.now)

    async def samples(self, count, others, *members):
        world = self.world
        for _ in range(count):
            await world.settle()
            shared = 8 - len(world.ledger.grants.supply.closed)
            taken = min(len(world.engine.context.elastic.cpus("batch")), shared - others) if members else 0
            self.now, self.idle = self.now + 1, self.idle + (shared - others - taken) * 100 // shared
            rows = (f"cpu{cpu} 1 0 0 {self.idle} 0 0 0" for cpu in range(8))
            files = {"proc/stat": "\n".join((f"cpu  8 0 0 {8 * self.idle} 0 0 0", *rows, "intr 1"))}
            for member in members:
                cgroup = world.runtime.containers[member].cgroup
                for path in lineage(cgroup):
                    self.used[path] = used = self.used.get(path, 0) + taken * 10**6 // len(members)
                    name, text = ("cpu.stat", f"usage_usec {used}") if world.tree.v2 else ("cpuacct.usage", used * 1000)
                    (world.tree.folder(path, "cpu") / name).write_text(f"{text}\n")
            write_tree(world.tree.root, files)
            world.engine.context.load.sample()
            await world.engine.context.elastic.moves.settled([None])
