"""startupCpuQuota. The pod has a limit of 200m."""

import re
import shutil
import time

import pytest

from runtimehook.report import metrics
from tests.support.standins.kubelet import resources
from tests.support.waiting import eventually
from tests.support.world import needs_outcomes

RULE = {"startupCpuQuota": "2", "startupDuration": "10m"}
RAISED, USUAL = ["200000 100000"] * 2, ["20000 100000"] * 2


@pytest.fixture
def clock(monkeypatch):
    """Seconds by which the clock that counts from the boot is ahead."""
    ahead, real = [0], time.clock_gettime
    monkeypatch.setattr(time, "clock_gettime", lambda which: real(which) + ahead[0])
    return ahead


async def start(world, **asked):
    pod = await world.kubelet.pod(cpu=200)
    return pod, await world.kubelet.run(pod, cpu=200, **asked)


def quotas(world, pod, container):
    return [world.read(container, "cpu.max"), world.tree.read(pod.cgroup, "cpu.max")]


@pytest.mark.parametrize("v2", [True, False])
async def test_it_is_there_at_each_start_and_ends_on_time_on_the_container_and_the_pod(make_world, v2):
    world = await make_world(v2=v2)
    await world.configure(RULE | {"startupDuration": "1s", "cpuBurst": "50%"})
    pod = await world.kubelet.pod(cpu=200)
    for _ in range(2):
        container = await world.kubelet.run(pod, cpu=200)
        assert world.first_seen[container]["cpu.max"] == RAISED[0]
        await eventually(lambda one=container: quotas(world, pod, one), equals=USUAL)
        await world.settle()
        assert world.read(container, "cpu.max.burst") == "10000"
        assert world.runtime.containers[container].spec.cpu_shares == 204
        await world.kubelet.stop(container)
        await world.settle()


@pytest.mark.parametrize("records", [True, False])
async def test_a_restart_of_the_daemon_neither_ends_it_nor_prolongs_it(world, clock, records):
    await world.configure(RULE)
    pod, container = await start(world)
    await world.settle()
    for clock[0], expected in ((300, RAISED), (601, USUAL), (602, USUAL)):
        await world.restart_daemon(lambda: records or shutil.rmtree(world.store.folder))
        assert quotas(world, pod, container) == expected
        assert expected == USUAL or 290 < world.ledger.startup_left(world.ledger.by_id[container]) <= 300
    # Under NRI the start-up quota is itself a write to the file, so that the spec keeps the limit.
    written = [value for path, _, value in world.writes if container in path]
    assert (written, world.updates()) == ([200000, 20000] if world.frontend == "nri" else [20000], 0)


@needs_outcomes
@pytest.mark.parametrize(("millicores", "meanwhile"), [(500, "200000 100000"), (3000, "300000 100000")])
async def test_a_resize_made_meanwhile_is_what_it_ends_at(world, millicores, meanwhile):
    await world.configure(RULE)
    pod, container = await start(world)
    world.make_pod_cgroup(pod.cgroup, millicores)
    await world.kubelet.update(container, resources(cpu=millicores))
    await world.settle()
    assert quotas(world, pod, container) == [meanwhile] * 2
    await world.configure(RULE | {"startupDuration": "1s"})
    await eventually(lambda: quotas(world, pod, container), equals=[f"{millicores * 100} 100000"] * 2)


async def test_a_new_rule_waits_for_the_next_start_and_a_removed_one_ends_it(world):
    pod, container = await start(world)
    await world.configure(RULE)
    assert quotas(world, pod, container) == USUAL
    assert await world.reason(container, "startupCpuQuota") == "its start-up is over"
    await world.kubelet.stop(container)
    container = await world.kubelet.run(pod, cpu=200)
    assert quotas(world, pod, container) == RAISED
    await world.configure(mode="observe")
    assert quotas(world, pod, container) == USUAL


@needs_outcomes
async def test_it_ends_when_this_very_container_is_ready_and_the_owner_is_told(make_world):
    def ready(container_id):
        found = world.api.pods["app"]
        found["status"]["containerStatuses"] = [
            {"name": "main", "ready": True, "containerID": f"containerd://{container_id}"}
        ]
        found["status"]["containerStatuses"][0] |= {"image": "x", "imageID": "x", "restartCount": 0}
        world.api.changed(found)

    def starting_up():
        return (
            "runtimehook_containers_starting_up 1.0"
            in metrics.render(world.engine.figures(), world.host().cgroups).decode()
        )

    world = await make_world(api=True)
    world.api.bind()
    await world.configure(RULE, cluster={"watchPods": True})
    ready("an-earlier-run")
    pod, container = await start(world)
    await eventually(lambda: world.ledger.sandboxes[pod.id].pod.watched)
    await world.settle()
    assert (quotas(world, pod, container), starting_up()) == (RAISED, True)
    ready(container)
    await eventually(lambda: quotas(world, pod, container), equals=USUAL)
    await world.settle()
    assert (world.api.said(), starting_up()) == ([("app", "StartupQuota"), ("app", "StartupQuotaEnded")], False)


@pytest.mark.parametrize("records", [True, False])
@pytest.mark.parametrize(("wall", "passed", "expected"), [(-86400, 601, USUAL), (86400, 300, RAISED)])
async def test_the_wall_clock_does_not_matter(world, clock, records, wall, passed, expected):
    await world.configure(RULE)
    pod, container = await start(world)
    await world.settle()
    clock[0] = passed
    # Once the wall clock has been set, the start time that the runtime reports is off by as much.
    world.runtime.containers[container].started_at -= wall * 10**9
    await world.restart_daemon(lambda: records or shutil.rmtree(world.store.folder))
    assert quotas(world, pod, container) == expected


async def test_a_record_with_a_wall_clock_start_still_ends_on_time(world, clock):
    def as_released():
        [path] = (world.store.folder / "pods").iterdir()
        text, count = re.subn(r'"startedSinceBoot":[\d.]+', f'"startedAt":{time.time()}', path.read_text())
        assert count == 1
        path.write_text(text)

    await world.configure(RULE)
    pod, container = await start(world)
    await world.settle()
    clock[0] = 601
    await world.restart_daemon(as_released)
    await eventually(lambda: quotas(world, pod, container), equals=USUAL)


@pytest.mark.parametrize(
    ("rule", "asked", "seconds"),
    [
        ({"startupCpuQuota": "4"}, "30m", 60),
        ({"startupCpuQuota": "4"}, "20s", 20),
        (RULE, "30m", 600),
        (RULE, "2m", 120),
        (RULE, "soon", 600),
    ],
)
async def test_an_annotation_can_only_shorten_a_rules_time(world, rule, asked, seconds):
    await world.configure(rule)
    container = await world.kubelet.run(await world.kubelet.pod(cpu=200, ask={"startup-duration": asked}), cpu=200)
    assert await world.reason(container, "startupCpuQuota") == f"for up to {seconds}s from each start"


async def test_an_annotation_cannot_lift_a_rules_cap(world):
    await world.configure({"cpuQuota": "500m"})
    container = await world.kubelet.run(await world.kubelet.pod(ask={"startup-cpu-quota": "4"}), cpu=4000)
    assert world.first_seen[container]["cpu.max"] == "50000 100000"
    assert await world.reason(container, "startupCpuQuota") == "it is above the cpuQuota of rule #1"


async def test_once_it_has_ended_it_stays_ended_and_a_limit_of_the_same_size_is_kubelets(world):
    await world.configure(RULE)
    pod, container = await start(world)
    await world.configure({"cpuBurst": "0%"})
    await world.configure(RULE)
    assert quotas(world, pod, container) == USUAL
    await world.stop_daemon()
    await world.direct.update(container, resources(cpu=200, limit=2000))
    await world.start_daemon()
    assert world.read(container, "cpu.max") == RAISED[0]


async def test_one_that_is_in_no_stamp_ends_although_the_records_are_lost(world, clock):
    await world.configure(RULE)
    _, container = await start(world)
    await world.configure(RULE | {"startupCpuQuota": "3"})
    clock[0] = 601
    await world.restart_daemon(lambda: shutil.rmtree(world.store.folder))
    assert world.read(container, "cpu.max") == USUAL[0]
