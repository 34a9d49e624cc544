"""Memory requests that the daemon fetches from the Kubernetes API."""

import asyncio
import shutil

import pytest

from runtimehook.engine.cluster import requests
from tests.support.scenarios.pod_watch import down
from tests.support.standins.kubelet import resources
from tests.support.standins.tree import MI
from tests.support.waiting import eventually
from tests.support.world import Gate

RULE = {"match": {"namespaces": ["default"]}, "memoryMin": "80%"}


@pytest.fixture
async def world(make_world, monkeypatch):
    monkeypatch.setattr(requests, "LONGEST_WAIT", 20)  # so that a busy machine fails no test
    world = await make_world(api=True)
    await world.configure(RULE)
    world.api.add()
    return world


async def burstable(world, name="app", **details):
    pod = await world.kubelet.pod(name, qos="burstable", **details)
    return pod, await world.kubelet.run(pod, memory=1024)


async def test_a_burstable_pod_has_its_protection_at_its_first_instruction_for_one_fetch(world):
    pod, container = await burstable(world)
    bare = await world.kubelet.run(pod, "bare")
    await world.kubelet.run(await world.kubelet.pod("guaranteed"), memory=64)
    await burstable(world, "unasked", namespace="other")
    for _ in range(3):
        await world.tick()
    seen = world.first_seen[container]
    assert {int(seen["memory.min"]), seen["chain"][pod.cgroup]} == {160 * MI}
    assert world.read(bare, "memory.min") == "0"
    assert [path for path in world.api.gets if "/pods" in path] == ["/api/v1/namespaces/default/pods/app"]


async def test_a_pod_with_another_uid_is_not_believed_and_a_static_pods_mirror_is(world):
    world.api.add("static", uid="mirror", annotations={"kubernetes.io/config.mirror": "f" * 32})
    _, static = await burstable(world, "static", uid="f" * 32)
    _, replaced = await burstable(world, uid="e" * 32)
    assert world.read(static, "memory.min") == str(160 * MI)
    assert "request unknown" in await world.reason(replaced, "memoryMin")


async def test_a_resize_fetches_again_and_one_that_is_not_admitted_gives_nothing(world):
    _, container = await burstable(world)
    allocated = [
        {
            "name": "main",
            "allocatedResources": {"memory": "400Mi"},
            "image": "",
            "imageID": "",
            "ready": True,
            "restartCount": 0,
        }
    ]
    pending = {"conditions": [{"type": "PodResizePending", "status": "True"}], "containerStatuses": allocated}
    for request, status in (("400Mi", None), ("900Mi", pending)):
        world.api.add(request=request, status=status)
        await world.kubelet.update(container, resources(memory=1024))
        await world.settle()
        assert world.read(container, "memory.min") == str(320 * MI)


@pytest.mark.parametrize("fault", ["refuses", "hangs"])
async def test_after_one_failure_no_create_waits_and_values_are_filled_in_late(world, monkeypatch, fault):
    gate = Gate()
    world.api.fault = down if fault == "refuses" else gate
    with monkeypatch.context() as patch:
        patch.setattr(requests, "LONGEST_WAIT", 0.2 if fault == "hangs" else 20)
        _, first = await burstable(world)
    world.api.fault = gate
    world.api.add("second")
    _, second = await asyncio.wait_for(burstable(world, "second"), 4)  # any wait would last until a deadline
    assert [world.first_seen[one]["memory.min"] for one in (first, second)] == ["0", "0"]
    gate.open()
    await eventually(lambda: {world.read(one, "memory.min") for one in (first, second)}, equals={str(160 * MI)})
    await world.settle()
    assert world.engine.figures().counts.late == 2
    assert ("second", "SettingLate") in world.api.said()


async def test_a_restart_with_no_records_and_no_api_server_takes_nothing_away(world):
    pod, container = await burstable(world)
    world.api.fault = down
    await world.restart_daemon(lambda: shutil.rmtree(world.store.folder))
    assert world.read(container, "memory.min") == world.tree.read(pod.cgroup, "memory.min") == str(160 * MI)
