"""Makes the stand-in cgroups' counters grow as a workload would, on a clock that the test moves."""

import math
import posixpath
from collections import Counter, defaultdict

from runtimehook.host.cgroup import counters
from tests.support.standins.tree import write_tree
from tests.support.waiting import eventually

# What each workload adds in a second. `used`, `held` and the waits are in seconds, and refaults in pages.
CALM = {"used": 0.01, "periods": 4}
BURSTY = {
    "used": 0.035,
    "periods": 4,
    "throttled": 1,
    "held": 0.08,
    "cpu_wait": 0.08,
    "threads": 1,
}  # with a limit of 200m
SATURATED = {"used": 0.2, "periods": 10, "throttled": 10, "held": 0.8, "cpu_wait": 0.8, "threads": 1}
CROWDED = {"used": 0.4, "periods": 10, "cpu_wait": 0.5}
RECLAIMED = CALM | {"refaults": 2560, "memory_wait": 0.2}
_LEVELS = ("threads", "memory", "disk", "no_psi")  # These are no rates.


def write_counters(tree, cgroup, totals):
    """In the kernel's formats. With `no_psi` among the totals, there are no pressure files."""
    n = defaultdict(int, totals)
    stat = f"nr_periods {n['periods']:.0f}\nnr_throttled {n['throttled']:.0f}\nnr_bursts {n['bursts']:.0f}"
    padding = "".join(f"other_{line} 123456\n" for line in range(50))
    memory = {"memory.stat": f"{padding}workingset_refault_anon 7\nworkingset_refault_file {n['refaults']:.0f}"}
    if tree.v2:
        times = f"throttled_usec {n['held'] * 1e6:.0f}\nburst_usec {n['burst'] * 1e6:.0f}"
        cpu = {"cpu.stat": f"usage_usec {n['used'] * 1e6:.0f}\n{stat}\n{times}"}
        events = f"low 3\nhigh {n['high']:.0f}\nmax {n['hits']:.0f}\noom 0\noom_kill {n['kills']:.0f}"
        memory |= {"memory.events": events, "memory.events.local": events, "memory.peak": f"{n['peak']:.0f}"}
        written = f"wbytes={n['written']:.0f} rios=0 wios={n['writes']:.0f} dbytes=0 dios=0"
        memory |= {"io.stat": f"259:{n['disk']:.0f} rbytes=0 {written}", "memory.current": f"{n['memory']:.0f}"}
        memory["pids.current"] = f"{n['threads']:.0f}"
        for name in () if n["no_psi"] else ("cpu", "memory", "io"):
            total = f"avg10=0.00 avg60=0.00 avg300=0.00 total={n[f'{name}_wait'] * 1e6:.0f}"
            memory[f"{name}.pressure"] = f"some {total}\nfull {total}"
    else:
        times = f"throttled_time {n['held'] * 1e9:.0f}\nburst_time {n['burst'] * 1e9:.0f}"
        cpu = {"cpu.stat": f"{stat}\n{times}", "cpuacct.usage": f"{n['used'] * 1e9:.0f}"}
        memory |= {"memory.failcnt": f"{n['hits']:.0f}", "memory.memsw.failcnt": f"{n['swap_hits']:.0f}"}
    write_tree(tree.folder(cgroup, "cpu"), cpu)
    write_tree(tree.folder(cgroup, "memory"), memory)


class Workloads:
    def __init__(self, world, monkeypatch):
        self.world, self.ahead, began = world, 0, math.ceil(counters.now())
        self.rates, self.pods, self._cgroups, self._totals = {}, {}, {}, defaultdict(Counter)
        self.containers, self._asked = {}, {}
        self.idle, self.steal = 0.8, 0  # the share of each CPU's time
        self._times = Counter(idle=began * self.idle)
        self.now = lambda: began + self.ahead
        monkeypatch.setattr(counters, "now", self.now)

    async def run(self, name, rates, cpu=200, limit=None, namespace="shop", on_pod=None, earlier=None, **pod):
        """A pod with one container. `on_pod` has the rates of its own cgroup, and `earlier` its counts so far."""
        self.pods[name] = await self._kubelet.pod(name, namespace, **({"cpu": cpu, "labels": {"app": name}} | pod))
        self._asked[name] = {"cpu": cpu, "limit": limit, "memory": 0 if pod.get("qos") else 128}
        if earlier:
            await self.start(name, {})
            self._totals[f"{name}/pod"].update(earlier)
            await self.exit(name)
        if on_pod:
            self.rates[f"{name}/pod"] = on_pod
        return await self.start(name, rates)

    @property
    def _kubelet(self):
        return self.world.kubelet if self.world.engine else self.world.direct

    async def start(self, name, rates):
        """Begins a run of the pod's container, and stands for the daemon's first look at it."""
        container = self.containers[name] = await self._kubelet.run(self.pods[name], **self._asked[name])
        self.rates[name], self._cgroups[name] = rates, self.world.runtime.containers[container].cgroup
        if self.world.tree.v2:
            self._cgroups[f"{name}/pod"] = posixpath.dirname(self._cgroups[name])
        self._totals[name].clear()
        if self.world.engine:
            await eventually(lambda: (slot := self.world.ledger.by_id.get(container)) and slot.run.cgroup)
            await eventually(lambda: self.world.ledger.by_id[container].run.started_at)
            self.world.ledger.by_id[container].run.started_at = counters.now()
            self.world.engine.context.sampler._notice(self.world.ledger.by_id[container])
        await self.second(0)
        return container

    async def exit(self, name, killed_at=0):
        """`killed_at` is the peak at which the kernel kills it for memory."""
        del self.rates[name], self._cgroups[name]
        self._totals[f"{name}/pod"].update(kills=bool(killed_at), peak=killed_at - self._totals[f"{name}/pod"]["peak"])
        self.grow(0)
        await self._kubelet.stop(self.containers.pop(name))
        if self.world.engine:
            await self.world.settle()
        await self.second(0)

    def make_older_than_the_daemon(self):
        """The daemon forgets its samples, and its first pass, which has counted only if the pod watch was current."""
        self.ahead += 300
        self.world.engine.context.sampler.histories.clear()
        self.world.engine.context.held_up._first_pass = None
        self._take_new_runs()

    def unit(self, name, rates):
        self.world.tree.make(path := f"/system.slice/{name}")
        self.rates[name], self._cgroups[name] = rates, path

    def threads(self, name, states, cpus="0-7"):
        """Gives the container a thread in each of these states, such as R."""
        pid = self.world.runtime.containers[self.containers[name]].pid
        status = "Name:\tapp\nState:\t{} (x)\nCpus_allowed_list:\t{}"
        files = {f"proc/{pid}/task/{pid + n}/status": status.format(one, cpus) for n, one in enumerate(states)}
        write_tree(self.world.tree.root, files)

    def grow(self, seconds):
        self.ahead += seconds
        for name, rates in self.rates.items():
            gained = {key: rate * seconds for key, rate in rates.items() if key not in _LEVELS}
            self._totals[name].update(gained)
            if f"{name}/pod" not in self.rates:  # These counters of a pod include its containers'.
                self._totals[f"{name}/pod"].update({key: gained.get(key, 0) for key in ("used", "written", "writes")})
        for name, cgroup in self._cgroups.items():
            rates = self.rates.get(name) or self.rates.get(name.removesuffix("/pod"), {})
            write_counters(
                self.world.tree, cgroup, {**self._totals[name], **{key: rates.get(key, 0) for key in _LEVELS}}
            )
        self._times.update(idle=self.idle * seconds, steal=self.steal * seconds)
        times = f"1 0 0 {self._times['idle'] * 100:.0f} 0 0 0 {self._times['steal'] * 100:.0f} 0 0"
        write_tree(self.world.tree.root, {"proc/stat": "\n".join(f"cpu{n} {times}" for n in ("", *range(8)))})

    async def second(self, seconds=1):
        """Time passes, and the daemon looks at the runs that are new or have ended."""
        self.grow(seconds)
        for slot in self._take_new_runs() if self.world.engine else ():
            await self.world.engine.context.sampler.runs.run_once(slot)

    def _take_new_runs(self):
        """Cancels the daemon's next looks at them, whose timers follow the real clock."""
        runs = self.world.engine.context.sampler.runs
        for slot in (slots := list(runs._later)):
            runs._later_timers.cancel(slot)
            del runs._later[slot]
        return slots

    async def wait(self, seconds):
        """Time passes in steps of 30 s, with a resync after each."""
        for _ in range(seconds // 30):
            self.grow(30)
            if self.world.engine:
                self._take_new_runs()  # In a slow test, one of those looks could take the sample that is due.
                await self.world.tick()
