"""The Events that the daemon records on pods."""

import pytest

from runtimehook.engine.cluster import requests
from tests.support.waiting import eventually
from tests.support.world import needs_outcomes, refusal

RULE = {"match": {"namespaces": ["default"]}, "memoryMin": "80%"}


@pytest.fixture
async def world(make_world, monkeypatch):
    monkeypatch.setattr(requests, "LONGEST_WAIT", 20)  # so that a busy machine fails no test
    world = await make_world(api=True)
    await world.configure(RULE)
    world.api.add()
    return world


async def test_a_refusal_is_an_event_once_and_a_pod_cannot_flood(world):
    pod = await world.kubelet.pod(ask={"cpu-quota": "lots", "require": "cpu-quota"})
    for _ in range(3):
        await refusal(world.kubelet.create(pod))
    await world.settle()
    (event,) = world.api.events
    assert (event["involvedObject"]["uid"], event["type"]) == (pod.config.metadata.uid, "Warning")
    assert "'lots' is not a quantity" in event["message"]
    noisy = await world.kubelet.pod("noisy", ask={"cpu-quota": "lots", "cpu-qouta": "1"})
    for number in range(8):
        await world.kubelet.run(noisy, f"c{number}")
    await world.settle()  # A daemon that stops does not send the Events that it still has.
    await world.restart_daemon()
    assert len(world.api.events) == 1 + 10


@needs_outcomes
async def test_cpus_that_are_granted_and_taken_are_events(world):
    await world.configure({"cpuset": "exclusive"}, {"match": {"namespaces": ["urgent"]}, "priority": 1})
    await world.kubelet.run(await world.kubelet.pod("victim"), cpu=4000)
    await world.kubelet.run(await world.kubelet.pod("db", "urgent"), cpu=4000)
    await world.settle()
    await world.restart_daemon()
    assert [reason for name, reason in world.api.said() if name == "victim"] == [
        "ExclusiveCPUsGranted",
        "ExclusiveCPUsTaken",
        "SettingRefused",
    ]


@needs_outcomes
async def test_a_misspelt_annotation_on_a_running_pod_gets_one_event(make_world):
    world = await make_world(api=True)
    await world.configure(cluster={"watchPods": True})
    world.api.bind()
    await world.kubelet.run(await world.kubelet.pod(cpu=200), cpu=200)
    world.api.pods["app"]["metadata"]["annotations"] = {"runtimehook.io/cpu-brust": "50%"}
    world.api.changed(world.api.pods["app"])
    await eventually(world.api.said)
    await world.settle()
    await world.restart_daemon()
    await world.tick()
    assert world.api.said() == [("app", "AnnotationNotUsed")]
    assert "runtimehook.io/cpu-burst" in world.api.events[0]["message"]


@needs_outcomes
@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(
    ("left", "message"),
    [({}, "no longer gets cpuBurst"), ({"cpuQuota": 2}, "no longer gets cpuBurst, and now gets cpuQuota")],
)
async def test_a_setting_that_a_running_container_loses_is_an_event(world, left, message, late):
    await world.configure({"cpuBurst": "50%"} | left)
    if late:
        await world.stop_daemon()
    await (world.direct if late else world.kubelet).run(await world.direct.pod(cpu=1000), cpu=1000)
    await (world.start_daemon() if late else world.settle())
    before = len(world.api.events)
    await world.configure(*filter(None, [left]))
    await world.restart_daemon()
    (event,) = world.api.events[before:]
    assert event["reason"] == "SettingsChanged"
    assert event["message"].startswith(f"Container main: {message}")
