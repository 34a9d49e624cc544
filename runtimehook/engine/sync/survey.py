"""Samples what each pod and host unit uses, and how idle the node is, so that advice can name a culprit."""

import asyncio
import posixpath
from collections import deque
from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import replace

from runtimehook.advice.culprits import Scene, Suspect
from runtimehook.advice.history import FULL_WINDOW, STEADY_INTERVAL
from runtimehook.engine.workqueue import in_slices
from runtimehook.host.cgroup import counters
from runtimehook.host.machine import Host
from runtimehook.host.processes import threads_in
from runtimehook.model.advice import Threads, Use
from runtimehook.model.cgroups import lineage
from runtimehook.model.cpuset import CpuSet
from runtimehook.model.workload.pods import cpu_request, memory_request
from runtimehook.plan.entries import Sandbox
from runtimehook.plan.ledger.ledger import Ledger

_LOOKED_AT = 10  # the suspects with most excess, of which the threads are looked at


class _Census(Struct, frozen=True):
    seconds: float
    cpus: dict[int, tuple[float, float]]  # idle and steal time
    uses: dict[str, Use]  # by cgroup


class Surveyor:
    def __init__(self, ledger: Ledger, host: Host) -> None:
        self._ledger, self._host = ledger, host
        self._taken: deque[_Census] = deque(maxlen=FULL_WINDOW // STEADY_INTERVAL + 1)
        self._threads: dict[str, tuple[float, Threads]] = {}  # by cgroup, with when they were looked at
        self._cpus: tuple[float, dict[int, tuple[float, float]]] = 0, {}  # the latest reading

    async def take_census(self) -> None:
        now, uses = counters.now(), dict[str, Use]()
        self._cpus = now, counters.read_cpu_times(self._host.root)
        if self._taken and now - self._taken[-1].seconds < STEADY_INTERVAL:
            return
        async for paths in in_slices((*self._pods(), *self._units()) if self._ledger.node.cgroup_v2 else ()):
            uses |= {path: counters.read_use(self._host.cgroups, path) for path in paths}
        self._taken.append(_Census(*self._cpus, uses))

    def _pods(self) -> dict[str, Sandbox]:
        return {one.cgroup: one for one in self._ledger.sandboxes.values() if one.inside_pod}

    def _units(self) -> list[str]:
        partitions, above_pods = self._host.cgroups.partitions, {one for path in self._pods() for one in lineage(path)}
        units = (*partitions.host_units(), *partitions.children("/system.slice"))
        kinds = ".service", ".scope", ".slice"
        return [path for path in units if path.endswith(kinds) and path not in above_pods and path != "/system.slice"]

    def _shares(self, kind: int) -> dict[int, float]:
        """Returns the share of each CPU's time that was idle (0) or stolen (1). At first that is since the boot."""
        (now, last), first = self._cpus, self._taken[0] if self._taken else None
        then, before = (first.seconds, first.cpus) if first and first.seconds < now else (0, {})
        return {cpu: (times[kind] - before.get(cpu, (0, 0))[kind]) / (now - then) for cpu, times in last.items()}

    @property
    def idle(self) -> float:
        """The share of the shared CPUs that has been idle."""
        shared, shares = self._ledger.node.topology.balanced - self._ledger.grants.supply.closed, self._shares(0)
        return round(sum(shares.get(cpu, 0) for cpu in shared) / max(len(shared), 1), 2)

    async def look_at_threads(self, paths: Collection[str]) -> None:
        """It takes a walk through all the node's processes, so the result is kept for the length of a window."""
        now = counters.now()
        self._threads = {path: one for path, one in self._threads.items() if now - one[0] < FULL_WINDOW}
        if names := {posixpath.basename(path): path for path in paths if path not in self._threads}:
            found = await asyncio.to_thread(threads_in, self._host.root, names)
            self._threads |= {path: (now, found.get(name, Threads())) for name, path in names.items()}

    def threads(self, path: str) -> Threads:
        return self._threads[path][1] if path in self._threads else Threads()

    def cpus(self, path: str) -> CpuSet:
        """Returns where a cgroup's threads run. A program can keep to fewer CPUs than its cpuset has."""
        allowed = self._host.cgroups.partitions.effective(path) or self._ledger.node.topology.online
        return allowed & self.threads(path).cpus or allowed

    async def scene(self) -> Scene | None:
        """Returns None until there are two samples."""
        if len(self._taken) < 2 or not self._taken[-1].uses:
            return None
        pods, suspects = self._pods(), {}
        for path in self._taken[-1].uses:
            if path in pods:
                suspects[path] = _pod_suspect(pods[path], self._rate(path))
            elif "kubepods" not in path:
                suspects[path] = Suspect(posixpath.basename(path), self._rate(path))
        worst = sorted(suspects, key=lambda path: suspects[path].cpu_request - suspects[path].use.cpu)[:_LOOKED_AT]
        await self.look_at_threads(worst)
        suspects |= {path: replace(suspects[path], cpus=self.cpus(path)) for path in worst}
        return Scene(list(suspects.values()), self._shares(1), self._ledger.node.memory or 0)

    def _rate(self, path: str) -> Use:
        """A cgroup that only the latest census has began with nothing after the one before."""
        *earlier, last = self._taken
        first = next((one for one in earlier if path in one.uses), earlier[-1])
        now, before, seconds = last.uses[path], first.uses.get(path, Use()), last.seconds - first.seconds

        def gained(disk: str, kind: int) -> float:
            return max(now.disks[disk][kind] - before.disks.get(disk, (0, 0))[kind], 0) / seconds

        disks = {disk: (gained(disk, 0), gained(disk, 1)) for disk in now.disks}
        return Use(max(now.cpu - before.cpu, 0) / seconds, now.memory, disks)


def _pod_suspect(sandbox: Sandbox, use: Use) -> Suspect:
    pod, live = sandbox.pod, [slot.run.container for slot in sandbox.slots.values() if slot.run.state.live]
    cpu = max(sum(cpu_request(pod, one.resources) for one in live), cpu_request(pod, pod.resources))
    requests = [memory_request(pod, one) for one in live]
    memory = None if None in requests else sum(filter(None, requests))
    return Suspect(str(pod), use, pod.uid, cpu_request=cpu / 1000, memory_request=memory)
