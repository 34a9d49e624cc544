"""What advice costs: the daemon's sampling, and the kubectl plugin on a large cluster."""

import asyncio
import json
import os
import posixpath
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path
from subprocess import PIPE

import pytest

from benchmarks.measures import Row
from runtimehook.advice.cures import from_daemon
from runtimehook.engine.sync.samples import Sampler
from tests.support.standins.counters import BURSTY, Workloads, write_counters
from tests.support.standins.fleet import ManyPods, api_node, api_pod, held_up, serving
from tests.support.world import World

_MINUTES = 20
# A child's peak starts from that of the process which spawned it, so a small process stands between.
_MEASURED = """
import resource, subprocess, sys
subprocess.call([sys.executable, "-c", "from runtimehook.kubectl.main import main; main()", *sys.argv[1:]])
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024, file=sys.stderr)
"""


async def sampling(size):
    """The sampler runs in this process, on a clock that jumps, and only its own CPU time is counted."""
    world = await World("nri", api=True).open()
    try:
        with pytest.MonkeyPatch.context() as patch:
            await world.configure(cluster={"conditions": True})
            for number in range(size):
                world.api.bind(f"app-{number}")
                container = await world.kubelet.run(await world.kubelet.pod(f"app-{number}", cpu=200), cpu=200)
                cgroup = world.runtime.containers[container].cgroup
                write_counters(world.tree, cgroup, {})
                write_counters(world.tree, posixpath.dirname(cgroup), {})
            await world.settle()
            # This stops the sampler's clock, so a container that started later would have a negative age.
            clock = Workloads(world, patch)

            async def passes(sampler, minutes):
                began = time.thread_time()
                for _ in range(minutes * 6):
                    clock.ahead += 10
                    await sampler.sample()
                return (time.thread_time() - began) / (minutes * 60)

            tracemalloc.start()
            await passes(sampler := Sampler(world.ledger, world.host(), world.engine.context.held_up), 5)
            memory = tracemalloc.get_traced_memory()[1] / 2**20
            tracemalloc.stop()
            share = await passes(sampler, _MINUTES)
            for box in world.runtime.containers.values():
                write_counters(world.tree, box.cgroup, {key: rate * 300 for key, rate in BURSTY.items()})
            await passes(sampler, 1)
            began = time.process_time()
            report = from_daemon(world.ledger, sampler.judged, sampler.not_judged, None, True)
            spent = time.process_time() - began
    finally:
        await world.close()
    figure, met = f"{share:.3%} of a core, {memory:.2f} MiB", share <= 0.002 and memory <= 5
    return [
        Row(f"Sampling and judging {size} containers", figure, "0.2%, 5 MiB", met),
        Row(f"The daemon's advice for {len(report.advice)} that suffer", f"{spent:.2f} s of CPU", "2 s", spent <= 2),
    ]


async def cluster(size):
    """Runs `advise` on a tenth of the pods too, to show how its time grows."""
    rows = []
    for shape, replicas in (("Deployments of 10", 10), ("a workload each", 1)):
        (few, _), (cpu, peak) = [await _advise(count, replicas) for count in (size // 10, size)]
        figure = f"{cpu:.1f} s of CPU, {cpu / few:.1f} times that for a tenth; {peak:.0f} MiB"
        measure = f"kubectl runtimehook advise, {size} pods, {shape}"
        rows.append(Row(measure, figure, "12 times, 200 MiB", cpu <= 12 * few and peak <= 200))
    return rows


async def _advise(count, replicas):
    """Returns the CPU time, and the peak memory of the largest process: the plugin, or a kubectl.

    All pods are in one namespace, 30 to a node, and a tenth of them are held up.
    """

    def make(number):
        owner = f"app-{number // replicas}"
        labels = {"app.kubernetes.io/name": owner, "app.kubernetes.io/instance": "shop", "team": f"t{number // 1000}"}
        pod = api_pod(f"{owner}-{number}", f"n{number // 30}", owner=owner, labels=labels)
        return pod if number % 10 else held_up(pod)

    with tempfile.TemporaryDirectory() as folder, serving(Path(folder)) as fleet:
        fleet.pods, fleet.nodes = ManyPods(count, make), [api_node(f"n{n}") for n in range(count // 30 + 1)]
        command = sys.executable, "-c", _MEASURED, "advise", "-o", "json"
        child = await asyncio.create_subprocess_exec(
            *command, env=os.environ | fleet.variables, stdout=PIPE, stderr=PIPE
        )
        out, err = await child.communicate()
    assert sum(bool(row["match"]) for row in json.loads(out)["items"]) == count // 10, err
    return tuple(map(float, err.split()[-2:]))
