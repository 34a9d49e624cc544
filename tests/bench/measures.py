"""The measurements. Each yields rows: what, the figure, its target, and whether that was met."""

import asyncio
import random
import statistics
import time
from typing import NamedTuple

from runtimehook.host.machine import Host
from runtimehook.model.cpuset import CpuSet
from runtimehook.model.settings import Limits
from runtimehook.plan.grants import Claim, Grants
from tests.bench.stage import container_config, cpu_seconds, listener
from tests.support.process import footprint
from tests.support.tree import Tree

# So that what a proxy does after its reply is not booked to the next one.
_REST = 0.002
# Ten seconds of a quiet kubelet with 25 exec probes: relists each second, housekeeping every two, Status every five.
_STEADY = ("ListPodSandbox", "ListContainers") * 15 + ("Status", "Version") * 2 + ("ExecSync",) * 25


class Row(NamedTuple):
    measure: str
    figure: str
    target: str = ""
    met: bool | None = None


def _spread(seconds, base=(0, 0)):
    """Median and p99 in milliseconds, less another pair."""
    ordered = sorted(seconds)
    return statistics.median(ordered) * 1e3 - base[0], ordered[len(ordered) * 99 // 100] * 1e3 - base[1]


def _ms(pair):
    return f"{pair[0]:.2f} ms (p99 {pair[1]:.2f})"


def _interleave(runs, rounds):
    """Each round times every run once, in a new order. The first tenth warms up."""
    order, shuffler, seconds = list(runs), random.Random(0), {name: [] for name in runs}
    for _ in range(rounds + rounds // 10):
        shuffler.shuffle(order)
        for name in order:
            time.sleep(_REST)
            seconds[name].append(runs[name]())
    return {name: values[-rounds:] for name, values in seconds.items()}


def _added(seconds):
    direct = _spread(seconds.pop("direct"))
    return {name: _spread(values, direct) for name, values in seconds.items()}


def _against(measure, figures, show, other, most):
    for name, figure in figures.items():
        yield Row(f"{measure}: {name}", show(figure))
    if other in figures:
        ratio = figures["runtimehook"][0] / figures[other][0]
        yield Row(f"{measure}: runtimehook / {other}", f"{ratio:.2f}", f"at most {most}", ratio <= most)


def relayed(measure, method, targets, rounds, other, most):
    runs = {target.name: lambda target=target: target.timed(method)[0] for target in targets}
    return _against(measure, _added(_interleave(runs, rounds)), _ms, other, most)


async def _creator(stage, target, label):
    """A run that times one create in a pod of its own, and removes the container again."""
    kubelet = stage.kubelet(target)
    pod = await kubelet.pod(f"timed-{time.time_ns()}", labels={"bench": label})
    config = container_config(pod, "main")

    def run():
        request = kubelet.create_request(pod, config=config, cpu=2000, memory=64)
        seconds, reply = target.timed("CreateContainer", request.SerializeToString())
        time.sleep(_REST)
        target.timed("RemoveContainer", reply)
        return seconds

    return run


async def create(stage, targets, rounds):
    runs = {one.name: await _creator(stage, one, "set" if one is stage.ours else "other") for one in targets}
    return _against("Added to a create with three settings", _added(_interleave(runs, rounds)), _ms, "peer", 1.5)


def steady_cpu(targets, rounds):
    def spend(target):
        pid = listener(target.path)
        before = cpu_seconds(pid)
        for method in _STEADY:
            target.timed(method)
            time.sleep(_REST)
        return cpu_seconds(pid) - before

    seconds = _interleave({one.name: lambda one=one: spend(one) for one in targets}, max(rounds // 50, 1))
    shares = {name: (statistics.median(values) / 10,) for name, values in seconds.items()}
    return _against("CPU for kubelet's steady calls", shares, lambda share: f"{share[0]:.2%} of a core", "peer", 0.5)


async def scaling(small, large, rounds):
    stages, runs = {"small": small, "large": large}, {}
    for size, stage in stages.items():
        runs[size] = await _creator(stage, stage.ours, "set")
        if stage.frontend == "proxy":
            runs[size, "direct"] = await _creator(stage, stage.direct, "other")
        stage.measured()
    seconds = _interleave(runs, rounds)
    if small.frontend == "proxy":
        few, many = (_spread(seconds[size], _spread(seconds[size, "direct"])) for size in stages)
        rows = []
    else:
        trips = [stage.measured()["seconds"] for stage in stages.values()]
        few, many = (_spread(one["CreateContainer"]) for one in trips)
        rows = [Row("NRI CreateContainer round trip", _ms(few), "0.5 ms (p99 5)", few[0] <= 0.5 and few[1] <= 5)]
        rows += [Row("NRI round trip of an event that needs no decision", _ms(_spread(trips[0]["StateChange"])))]
    ratio = many[0] / few[0]
    figure = f"{ratio:.2f} ({many[0]:.2f} ms / {few[0]:.2f} ms)"
    return [*rows, Row(f"Create with ten times the containers, {small.frontend}", figure, "at most 1.3", ratio <= 1.3)]


async def synchronize(stage):
    stage.measured()
    serving = await stage.start_daemon()
    answered = sum(stage.measured()["seconds"]["Synchronize"])
    return [
        Row("Synchronize with ten times the containers", f"{answered * 1e3:.0f} ms", "under 1 s", answered < 1),
        Row("Start to serving with ten times the containers, nri", f"{serving:.2f} s"),
    ]


async def grant(stage):
    kubelet = stage.kubelet(stage.ours)
    pod = await kubelet.pod("db", labels={"bench": "exclusive"})
    stage.measured()
    began, spent = time.perf_counter(), cpu_seconds(stage.daemon.pid)
    await kubelet.run(pod, cpu=2000)
    took = time.perf_counter() - began
    await asyncio.sleep(1)
    spent, updates = cpu_seconds(stage.daemon.pid) - spent, stage.measured()["updates"]
    figure = f"{sum(updates)} updates to {len(updates)}; started in {took:.2f} s, for {spent:.2f} s of CPU"
    return [Row(f"One exclusive grant, {stage.frontend}", figure, "one update each", set(updates) == {1})]


async def idle(stage, seconds):
    await asyncio.sleep(1)
    pid = stage.daemon.pid
    before = cpu_seconds(pid)
    await asyncio.sleep(seconds)
    share, resident = (cpu_seconds(pid) - before) / seconds, footprint(pid).resident
    figure, met = f"{resident:.1f} MiB, {share:.2%} of a core", resident <= 64 and share <= 0.005
    return [Row(f"Idle, {stage.frontend}", figure, "64 MiB, 0.5%", met)]


async def start(stage, rounds):
    serving = statistics.median([await stage.start_daemon() for _ in range(max(rounds // 200, 1))])
    return [Row(f"Start to serving, {stage.frontend}", f"{serving:.2f} s", "under 1 s", serving < 1)]


def allocation(folder, rounds):
    """On 512 CPUs, with 200 grants held and 300 containers confined to lists."""
    node = Host(Tree(folder, nodes=4, cores=64).root).node()
    grants, everything, chance, seconds = Grants(), node.topology.online, random.Random(0), []
    grants.configure(node, Limits())
    grants.open()
    for key in range(500):
        if key < 200:
            grants.claim(key, Claim(chance.choice((1, 2)), everything))
        else:
            grants.claim(key, None, CpuSet.of(range(first := chance.randrange(0, 512, 64), first + 64)))
    grants.settle()
    for _ in range(rounds):
        began = time.perf_counter()
        grants.claim("new", Claim(chance.randint(1, 16), everything))
        assert grants.serve("new")
        grants.settle()
        seconds.append(time.perf_counter() - began)
        grants.claim("new", None)
        grants.settle()
    spread = _spread(seconds)
    return [Row("One allocation on 512 CPUs among 500 containers", _ms(spread), "under 2 ms", spread[0] < 2)]
