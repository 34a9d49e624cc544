"""`hack/bench rules`: a daemon with thousands of ResourceRules, beside one with none."""

import asyncio
import random
import time

from benchmarks.compare import ratio_row
from benchmarks.measures import Row, longest_stall
from benchmarks.stage import container_config, staged
from tests.support.process import footprint
from tests.support.scenarios.rules import resource_rule
from tests.support.standins.kubelet import resources
from tests.support.waiting import eventually

_REST = 0.01


def _rules(count, burst):
    """They are as `advise --rules` prints them. Half are in the timed pods' namespace, and a tenth have a glob."""
    for number in range(count):
        namespace, app = "default" if number % 2 else f"team-{number}", f"app-{number}" + "*" * (number % 10 == 0)
        match = {"namespaces": [namespace], "labels": {"app": [app]}, "containers": ["main"]}
        yield resource_rule(f"{namespace}.deployment-app-{number}.main.cpu-burst", match, cpuBurst=burst)


async def _first_create(stage, kubelet):
    """The daemon matches rules once for each pod, so each create is the first of a new pod."""
    name, labels = f"timed-{time.time_ns()}", {"bench": "set", "app": "timed"}
    stage.api.add(name, labels=labels)
    stage.api.changed(stage.api.pods[name], "ADDED")
    await asyncio.sleep(_REST)
    pod = await kubelet.pod(name, labels=labels, resources=resources(2000, memory=64))
    request = kubelet.create_request(pod, config=container_config(pod, "main"), cpu=2000, memory=64)
    await asyncio.sleep(_REST)
    stage.measured()
    stage.ours.timed("CreateContainer", request.SerializeToString())
    [seconds] = stage.measured()["seconds"]["CreateContainer"]
    await kubelet.remove_pod(pod)
    stage.api.delete(name)
    return seconds


async def rows(size, rounds):
    count, loop = size * 8, asyncio.get_running_loop()
    async with staged("nri", size, api=True) as none, staged("nri", size, api=True) as many:

        async def change(rules, shown):
            many.api.apply(*rules)
            record = many.tree.root / "var/lib/runtimehook/rules.json"
            await eventually(lambda: record.exists() and record.read_text().count(shown), equals=len(rules))

        stalls = []
        everyone = [resource_rule("all", memoryLow="2Mi")]
        for rules, shown in (([*_rules(count, "10%")], "10%"), ([*_rules(count, "20%")], "20%"), (everyone, "2Mi")):
            applying = lambda r=rules, s=shown: asyncio.run_coroutine_threadsafe(change(r, s), loop).result()  # noqa: E731
            stalls.append(await longest_stall(many, applying))
        many.api.delete_rule("all")
        figure = " and ".join(f"{most * 1e3:.0f} ms" for most in stalls)
        measure = f"Longest stall when {count} rules come, when all change, and when one changes every container"
        yield [Row(measure, figure, "200 ms", max(stalls) <= 0.2)]
        await asyncio.sleep(1)
        await many.at_rest()
        resident = footprint(many.daemon.pid).resident
        figure = f"{resident:.1f} MiB, and {footprint(none.daemon.pid).resident:.1f} MiB with none"
        yield [Row(f"Resident with {count} rules and the pod watch", figure, "80 MiB", resident <= 80)]
        order, chance = [(stage, stage.kubelet(stage.ours), []) for stage in (many, none)], random.Random(0)
        for _ in range(max(rounds // 4, 1)):
            for stage, kubelet, seconds in chance.sample(order, 2):
                seconds.append(await _first_create(stage, kubelet))
        yield [ratio_row(f"A pod's first create with {count} rules / with none", *(one for _, _, one in order), 1.3)]
