"""The node advertises its exclusive CPUs as an extended resource. It can grant 6 of its 8 CPUs."""

import shutil

from tests.support.scenarios.pod_watch import ALL, EXCLUSIVE, advertises, down, remove, start
from tests.support.waiting import eventually
from tests.support.world import refusal


async def test_the_figure_is_less_what_others_hold_and_never_below_what_pods_request(world):
    named, container = await start(world, "named", cpus=2)
    assert world.first_seen[container]["cpuset.cpus"] == "2-3"
    required = EXCLUSIVE | {"runtimehook.io/require": "cpuset"}
    annotated, _ = await start(world, "annotated", cpu=3000, annotations=required)
    await advertises(world, "3")
    world.api.bind("bound-meanwhile", cpus=4)
    await advertises(world, "6")
    world.api.delete("bound-meanwhile")
    await world.configure(cluster=ALL, reservedCPUs="0-7")
    await advertises(world, "2")
    await remove(world, named, "named")
    await advertises(world, None)
    await remove(world, annotated, "annotated")
    for top, count in (({}, "6"), ({"mode": "observe"}, None), ({}, "6")):
        await world.configure(cluster=ALL, **top)
        await advertises(world, count)
    assert "0" not in world.api.advertised


async def test_a_restart_publishes_no_figure_before_it_knows_every_pod(world):
    await start(world, cpus=4, cpu=4000)
    await world.settle()
    before = list(world.api.advertised)
    await world.restart_daemon(lambda: shutil.rmtree(world.store.folder))
    await eventually(lambda: world.api.condition()[:2], equals=("True", "Ready"))
    await eventually(lambda: world.api.condition()[2], contains="granted=4 free=2")
    assert world.api.advertised == before


async def test_all_that_was_published_goes_when_the_config_stops_asking_even_across_a_restart(world):
    await world.restart_daemon(world.write_config)
    await advertises(world, None)
    await eventually(lambda: world.api.condition()[0], equals=None)
    await world.settle()
    await world.restart_daemon()
    world.api.gets.clear()
    await world.tick()
    await world.restart_daemon()
    assert [path for path in world.api.gets if "resourcerules" not in path] == []


async def test_a_pod_that_requires_the_cpus_of_its_resource_waits_for_the_watch(world):
    world.api.fault = down
    world.api.cut()
    await eventually(lambda: world.engine.context.pods._watch.error)
    asks = {"runtimehook.io/require": "cpuset"}
    world.api.bind(cpus=2, annotations=asks)
    pod = await world.kubelet.pod(cpu=2000, annotations=asks)
    assert "the API server has not told" in await refusal(world.kubelet.create(pod, cpu=2000))
    world.api.fault = None
    await eventually(lambda: world.api.condition("app")[0])
    assert world.first_seen[await world.kubelet.run(pod, cpu=2000)]["cpuset.cpus"] == "2-3"
