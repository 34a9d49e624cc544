"""The measurements. Each yields rows: what, the figure, its target, and whether that was met."""

import asyncio
import random
import signal
import statistics
import time
from functools import partial
from typing import NamedTuple

from benchmarks.stage import container_config, cpu_seconds, listener
from benchmarks.traces import TRACES, replay
from runtimehook.host.machine import Host
from runtimehook.model.cpuset import CpuSet
from runtimehook.model.settings import Limits
from runtimehook.plan.cpus.grants import Grants
from runtimehook.plan.cpus.placing import Claim
from tests.support.process import footprint
from tests.support.standins.kubelet import resources
from tests.support.standins.protos import cri
from tests.support.standins.tree import Tree
from tests.support.waiting import eventually

# So that what a proxy does after its reply is not booked to the next one.
_REST = 0.002
# What a `runc update` takes.
_UPDATE_SECONDS = 0.03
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
    pod = await kubelet.pod(f"timed-{time.time_ns()}", labels={"bench": label}, resources=resources(2000, memory=64))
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
    measure, added = "Added to a create with three settings", _added(_interleave(runs, rounds))
    ratio = added["runtimehook"][0] / added["bare relay"][0]
    return [*_against(measure, added, _ms, "peer", 1.5), _ratio(f"{measure}: runtimehook / bare relay", ratio, 1.3)]


def _ratio(measure, ratio, most, detail=""):
    return Row(measure, f"{ratio:.2f}{detail and f' ({detail})'}", f"at most {most}", ratio <= most)


async def _round_trips(stages, label, rounds):
    """The seconds that each stage's plugin took for each call, by the name of the call."""
    runs = {name: await _creator(stage, stage.ours, label) for name, stage in stages.items()}
    for stage in stages.values():
        stage.control("Rest", _REST)
        stage.measured()
    _interleave(runs, rounds)
    return {name: stage.measured()["seconds"] for name, stage in stages.items()}


async def create_seconds(stages, label, rounds):
    """Each round's time on each stage: a plugin's round trip, or a whole call through a proxy."""
    if next(iter(stages.values())).frontend == "nri":
        return {name: one["CreateContainer"] for name, one in (await _round_trips(stages, label, rounds)).items()}
    return _interleave({name: await _creator(stage, stage.ours, label) for name, stage in stages.items()}, rounds)


async def nri_create(stages, rounds):
    """Round trips as the runtime sees them. `stages` are by the name of their plugin."""
    trips = await _round_trips(stages, "set", rounds)
    creates, events = (
        {name: _spread(trips[name][call]) for name in stages} for call in ("CreateContainer", "StateChange")
    )
    rows = [Row(f"NRI create round trip: {name}", _ms(figure)) for name, figure in creates.items()]
    rows += [Row(f"NRI round trip with no decision: {name}", _ms(figure)) for name, figure in events.items()]
    ours = creates["runtimehook"][0]
    rows.append(_ratio("NRI create / an event with no decision", ours / events["runtimehook"][0], 1.4))
    if "peer" in creates:
        rows.append(Row("NRI create: runtimehook / peer", f"{ours / creates['peer'][0]:.2f}"))
    return rows


async def plain_create(stages, rounds):
    """The same round trips for a pod that asks for nothing. `stages` are by a word on the node's grants."""
    trips = await _round_trips(stages, "plain", rounds)
    return [_plain_ratio(name, one["CreateContainer"], one["StateChange"]) for name, one in trips.items()]


async def first_plain_create(stage, rounds):
    """`plain_create` repeats one container, as a restart does. Here each create is the first of a new pod."""
    kubelet, creates, events = stage.kubelet(stage.ours), [], []
    # The daemon needs this long to find a new pod's cgroup. Every call waits as long, because a rest cools the caches.
    stage.control("Rest", rest := 5 * _REST)
    for _ in range(rounds):
        pod = await kubelet.pod(f"timed-{time.time_ns()}", resources=resources(2000, memory=64))
        request = kubelet.create_request(pod, config=container_config(pod, "main"), cpu=2000, memory=64)
        await asyncio.sleep(rest)
        stage.measured()
        _, reply = stage.ours.timed("CreateContainer", request.SerializeToString())
        await asyncio.sleep(rest)
        stage.ours.timed("RemoveContainer", reply)
        seconds = stage.measured()["seconds"]
        creates += seconds["CreateContainer"]
        events += seconds["StateChange"]
        await kubelet.remove_pod(pod)
    return [_plain_ratio("first of its pod", creates, events)]


def _plain_ratio(case, creates, events):
    create, event = _spread(creates)[0], _spread(events)[0]
    measure = f"NRI create that asks for nothing / an event with no decision, {case}"
    return _ratio(measure, create / event, 1.3, f"{create:.2f} ms / {event:.2f} ms")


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
    else:
        trips = [stage.measured()["seconds"] for stage in stages.values()]
        few, many = (_spread(one["CreateContainer"]) for one in trips)
    detail = f"{many[0]:.2f} ms / {few[0]:.2f} ms"
    return [_ratio(f"Create with ten times the containers, {small.frontend}", many[0] / few[0], 1.3, detail)]


async def restart(small, large, rounds=7):
    ratios, answered, listed = [], [], []
    for _ in range(rounds):
        few = await small.start_daemon()
        await small.at_rest()
        large.measured()
        ratios.append(await large.start_daemon() / few)
        await large.at_rest()
        answered.append(sum(large.measured()["seconds"]["Synchronize"]))
        listed.append(large.listed_after)
    ratio, spread = statistics.median(ratios), f"{min(ratios):.2f} to {max(ratios):.2f}"
    slowest = max(answered)
    return [
        Row("Slowest Synchronize with ten times the containers", f"{slowest * 1e3:.0f} ms", "under 1 s", slowest < 1),
        _ratio("NRI start to serving with ten times the containers", ratio, 2, spread),
        Row("The same start, until every container is known", f"{statistics.median(listed):.2f} s"),
    ]


async def longest_stall(stage, disturb):
    """The daemon's loop answers /healthz itself."""

    async def probe():
        while True:
            began = time.perf_counter()
            reader, writer = await asyncio.open_connection("127.0.0.1", stage.port)
            writer.write(b"GET /healthz HTTP/1.0\r\n\r\n")
            await reader.read()
            writer.close()
            waits.append(time.perf_counter() - began)
            await asyncio.sleep(0.01)

    await stage.at_rest()
    waits, probing = [], asyncio.create_task(probe())
    await asyncio.to_thread(disturb)
    await stage.at_rest(share=0.3)  # The probes alone can keep it above the usual share.
    probing.cancel()
    return max(waits)


async def stalls(stage):
    def reconnect():
        stage.direct.timed("Disconnect")
        stage.direct.timed("Registered")

    def reload():
        config = stage.folder / "config.yaml"
        config.write_text(config.read_text().replace("1500m", "1400m"))
        stage.daemon.send_signal(signal.SIGHUP)
        time.sleep(0.3)

    seconds = {job.__name__: await longest_stall(stage, job) for job in (reconnect, reload)}
    return [
        Row(f"Longest stall in a {name} with ten times the containers", f"{most * 1e3:.0f} ms", "200 ms", most <= 0.2)
        for name, most in seconds.items()
    ]


async def noisy_pod(plain, noisy):
    """One pod of 50 containers, with and without as many unknown annotations as the API server allows."""
    pods, daemons = [], []
    for stage, count in ((plain, 0), (noisy, 17_000)):
        spent = cpu_seconds(stage.daemon.pid)
        await stage.populate(50, "set", per_pod=50, annotations={f"runtimehook{n:x}": "" for n in range(count)})
        await stage.at_rest()
        pods.append(cpu_seconds(stage.daemon.pid) - spent)
        await stage.start_daemon()
        daemons.append(stage.listed_after)
    return [
        _ratio(f"{what} with 17,000 annotations / with none", slow / fast, 2, f"{slow:.2f} s / {fast:.2f} s")
        for what, (fast, slow) in (("The daemon's start", daemons), ("The daemon's CPU for a pod's start", pods))
    ]


async def many_rules(few, many):
    for stage in (few, many):
        await stage.at_rest()
    more = footprint(many.daemon.pid).resident - footprint(few.daemon.pid).resident
    records = sum(path.stat().st_size for path in (many.folder / "state").rglob("*.json")) / 2**20
    return [
        Row("Resident with 1,000 rules and twice the containers", f"{more:+.1f} MiB", "+20 MiB", more <= 20),
        Row("Their records", f"{records:.1f} MiB"),
    ]


async def grant(stage):
    """Starts a pod with two exclusive CPUs. Returns the seconds that its create and start took, and what stops it."""
    kubelet = stage.kubelet(stage.ours)
    pod = await kubelet.pod(f"db-{time.time_ns()}", labels={"bench": "exclusive"})
    request = kubelet.create_request(pod, config=container_config(pod, "main"), cpu=2000, memory=64)
    await stage.at_rest(0.1)
    creating, container = stage.ours.timed("CreateContainer", request.SerializeToString())
    starting, _ = stage.ours.timed("StartContainer", container)
    owner = cri.Id.FromString(container).id
    cpus = {name: CpuSet.parse(text) for name, text in stage.cpusets().items()}
    granted = cpus.pop(owner)
    assert len(granted) == 2, "the container has no grant"
    assert not granted & CpuSet.union(cpus.values()), "the start did not wait for the other containers to leave"
    return creating + starting, partial(kubelet.remove_pod, pod)


async def start_seconds(stages, rounds):
    """Each start takes the node's only grant, so everybody must move."""
    order, shuffler, seconds = list(stages), random.Random(0), {size: [] for size in stages}
    for stage in stages.values():
        stage.control("SlowUpdates", _UPDATE_SECONDS)
        stage.measured()
    for _ in range(rounds + 1):
        shuffler.shuffle(order)
        for size in order:
            took, stop = await grant(stages[size])
            seconds[size].append(took)
            await stop()
            await stages[size].at_rest(0.1)
    return {name: times[1:] for name, times in seconds.items()}  # the first round warms up


async def exclusive_start(stages, rounds):
    """`stages` are by their number of containers."""
    measure, medians = f"An exclusive start, {next(iter(stages.values())).frontend}", {}
    rows = []
    for size, seconds in (await start_seconds(stages, rounds)).items():
        times = [one * 1e3 for one in seconds]
        medians[size] = statistics.median(times)
        rows.append(Row(f"{measure}, beside {size}", f"{medians[size]:.1f} ms ({min(times):.1f} to {max(times):.1f})"))
    few, many = medians.values()
    most, updates = 1.5 * few + 50, sum(sum(stage.measured()["updates"]) for stage in stages.values())
    return [
        *rows,
        Row(f"{measure}: many / few", f"{many / few:.2f}", f"1.5 times plus 50 ms: {most:.0f} ms", many <= most),
        Row(f"{measure}: runtime updates", str(updates), "none", not updates),
    ]


async def device_create(stage, gpus, rounds):
    """NRI's round trip for the create of a grant of 16 CPUs. Each is in a new pod, so that each asks kubelet."""
    kubelet, order, shuffler, times = stage.kubelet(stage.ours), [True, False], random.Random(0), {True: [], False: []}
    for number in range(rounds + 1):
        shuffler.shuffle(order)
        for has_gpu in order:
            pod = await kubelet.pod(name := f"timed-{time.time_ns()}", labels={"bench": "exclusive"})
            # The benchmark's config lists most CPUs of NUMA node 0, so no grant fits there.
            config, gpu = container_config(pod, "main"), 1 + number % (gpus - 1)
            if has_gpu:
                config.envs.add(key="NVIDIA_VISIBLE_DEVICES", value=f"GPU-{gpu}".encode())
                config.devices.add(host_path=f"/dev/nvidia{gpu}", container_path=f"/dev/nvidia{gpu}")
            stage.control("Assign", f"{name} GPU-{gpu}" if has_gpu else name)
            await stage.at_rest(0.1)
            stage.measured()
            container = await kubelet.run(pod, config=config, cpu=16000, memory=64)
            times[has_gpu].append(stage.measured()["seconds"]["CreateContainer"][0] * 1e3)
            cpus = CpuSet.parse(stage.cpusets()[container])
            assert len(cpus) == 16, "the container has no grant"
            assert not has_gpu or {cpu // 64 for cpu in cpus} == {gpu}, "the grant is far from its GPU"
            await kubelet.remove_pod(pod)
    kinds = times[True][1:], times[False][1:]  # the first round warms up
    detail = " / ".join(f"{statistics.median(one):.1f} ms, {min(one):.1f} to {max(one):.1f}" for one in kinds)
    ratio = statistics.median(kinds[0]) / statistics.median(kinds[1])
    return [_ratio("NRI create of a grant on 512 CPUs, with a GPU / with no device", ratio, 2, detail)]


async def idle(stage, seconds, case=""):
    await asyncio.sleep(1)
    pid = stage.daemon.pid
    before = cpu_seconds(pid)
    await asyncio.sleep(seconds)
    share, resident = (cpu_seconds(pid) - before) / seconds, footprint(pid).resident
    figure, met = f"{resident:.1f} MiB, {share:.2%} of a core", resident <= 64 and share <= 0.005
    return [Row(f"Idle{case}, {stage.frontend}", figure, "64 MiB, 0.5%", met)]


async def cluster(stage, seconds):
    api = stage.api
    await eventually(lambda: {api.condition(name)[0] for name in api.pods}, equals={"True"}, timeout=120)
    await stage.at_rest()
    before = len(api.gets) + len(api.patches) + len(api.events)
    await asyncio.sleep(seconds)
    requests, resident = (
        len(api.gets) + len(api.patches) + len(api.events) - before,
        footprint(stage.daemon.pid).resident,
    )
    figure = f"{resident:.1f} MiB, {requests} requests in {seconds:.0f} s"
    return [Row(f"Idle with {len(api.pods)} watched pods", figure, "80 MiB, none", resident <= 80 and not requests)]


def traces():
    for name, trace in TRACES.items():
        _, late, gain = replay(trace)
        yield Row(f"Elastic pool, {name}: samples until it has yielded", str(late), "at most 2", late <= 2)
        yield Row(f"Elastic pool, {name}: batch's CPU / a fixed pool's", f"{gain:.2f}", "at least 1.5", gain >= 1.5)


async def elastic(stage, members, seconds):
    """The dearest case: half the containers are members, and each one's CPU time must be read on its own."""

    async def share():
        await stage.at_rest()
        before = cpu_seconds(stage.daemon.pid)
        await asyncio.sleep(seconds)
        return (cpu_seconds(stage.daemon.pid) - before) / seconds

    await stage.populate(members, "batch")
    for folder in stage.tree.mount.rglob("*/"):
        (folder / "cpu.stat").write_text("usage_usec 1\nuser_usec 1\nsystem_usec 0\n")
    (stage.tree.root / "proc/stat").write_text("".join(f"cpu{cpu} 1 2 3 4 5 6 7 0 0 0\n" for cpu in ("", *range(64))))
    await stage.start_daemon()
    with_pool, config = await share(), stage.folder / "config.yaml"
    config.write_text(config.read_text().replace("elastic: {}", "fenced: false"))
    stage.daemon.send_signal(signal.SIGHUP)
    await asyncio.sleep(2)
    cost = with_pool - await share()
    return [Row("The elastic pool's controller", f"{cost:.2%} of a core", "at most 1%", cost <= 0.01)]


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
