"""elasticCpuQuota. Unless a test says otherwise, the pod has a limit of 500m and a ceiling of 300%."""

import json
import shutil

import pytest

from runtimehook.engine.load.loans import LoanController
from tests.support import process
from tests.support.scenarios.loans import NodeLoad
from tests.support.scenarios.metrics import scrape
from tests.support.scenarios.plugin import run_plugin
from tests.support.scenarios.pools import Load
from tests.support.standins.kubelet import resources
from tests.support.waiting import eventually
from tests.support.world import TRUSTING, needs_outcomes

RULE = {"elasticCpuQuota": "300%"}
LENT, LIMIT = ["150000 100000"] * 2, ["50000 100000"] * 2


@pytest.fixture
def load(world, monkeypatch):
    return NodeLoad(world, monkeypatch)


async def start(world, name="app", cpu=500, limit=None, **pod):
    made = await world.kubelet.pod(name, cpu=limit or cpu, **pod)
    return made, await world.kubelet.run(made, cpu=cpu, limit=limit)


def quotas(world, pod, container):
    return [world.read(container, "cpu.max"), world.tree.read(pod.cgroup, "cpu.max")]


async def lent(world, load, *rules, **top):
    await world.configure(*rules or [RULE], **top)
    pod, container = await start(world)
    await load.quiet()
    assert quotas(world, pod, container) == LENT
    return pod, container


@pytest.mark.parametrize("v2", [True, False])
async def test_the_container_and_its_pod_have_the_ceiling_on_a_quiet_node_and_the_limit_on_a_full_one(
    make_world, monkeypatch, v2
):
    world = await make_world(v2=v2)
    pod, container = await lent(world, load := NodeLoad(world, monkeypatch), RULE | {"cpuBurst": "100%"})
    assert world.read(container, "cpu.max.burst") == "50000", "the kernel would refuse the limit below a larger burst"
    world.writes.clear()
    await load.full()
    assert quotas(world, pod, container) == LIMIT
    await load.quiet()
    assert quotas(world, pod, container) == LENT
    order = ["pod" if path.rstrip("/").endswith(pod.cgroup) else "container" for path, *_ in world.writes]
    assert order == ["container", "pod", "pod", "container"], "cgroup v1 refuses a container's quota above its pod's"


async def test_neither_the_spec_nor_systemd_hears_of_a_loan(world, load):
    pod, container = await lent(world, load)
    await load.full()
    await load.quiet()
    assert (world.runtime.containers[container].spec.cpu_quota, world.updates()) == (50000, 0)
    assert world.systemd.calls == []
    await world.kubelet.stop(container)
    again = await world.kubelet.run(pod, cpu=500)
    await load.samples(1)
    assert (world.runtime.containers[again].spec.cpu_quota, quotas(world, pod, again)) == (50000, LENT)


async def test_short_room_is_split_among_the_borrowers_by_their_requests(world, load):
    await world.configure({"elasticCpuQuota": "4"})
    sizes = {"large": 300, "small": 100, "idle": 100}
    large, small, idle = [(await start(world, name, cpu, 500, qos="burstable"))[1] for name, cpu in sizes.items()]
    await load.quiet()
    await load.samples(1, 1.4, {large: 3, small: 3})
    await load.samples(3, 1.4, {large: 3, small: 3})
    # The buffer is 1.6 CPUs, so 4 are left above the two limits.
    assert [load.quota(one) for one in (large, small, idle)] == pytest.approx([3.5, 1.5, 4], abs=0.1)
    writes = len(world.writes)
    await load.samples(40, 1.4, {large: 8, small: 8})
    assert len(world.writes) == writes, "under a steady load the quotas have settled"
    await load.samples(3, 8, {large: 8, small: 8})
    assert [load.quota(one) for one in (large, small, idle)] == [0.5] * 3


@needs_outcomes
async def test_it_is_skipped_with_exclusive_cpus_or_no_limit_and_needs_a_rule(world, load):
    await world.configure({"match": {"labels": {"lend": "yes"}}, **RULE})
    member = {"labels": {"lend": "yes"}}
    reasons = {
        (await start(world, "pinned", 2000, ask={"cpuset": "exclusive"}, **member))[1]: "it has exclusive CPUs",
        (await start(world, "free", 0, qos="besteffort", **member))[1]: "it has no CPU limit",
        (tenant := (await start(world, "tenant", ask={"elastic-cpu-quota": "300%"}))[1]): "beyondRequest",
    }
    await load.quiet()
    for container, reason in reasons.items():
        assert reason in await world.reason(container, "elasticCpuQuota")
    assert load.quota(tenant) == 0.5
    await world.configure(allowAnnotations=TRUSTING)
    await load.quiet()
    assert load.quota(tenant) == 1.5


@needs_outcomes
@pytest.mark.parametrize("millicores", [200, 2000])
async def test_a_resize_moves_the_limit_and_the_ceiling(world, load, millicores):
    pod, container = await lent(world, load, RULE | {"cpuBurst": "100%"})
    await world.kubelet.resize(pod, resources(cpu=millicores), {container: resources(cpu=millicores)})
    await load.samples(1)
    # kubelet lowers the pod's quota last. If that overwrites the daemon's value, the daemon writes again 2 s later.
    await eventually(lambda: quotas(world, pod, container), equals=[f"{millicores * 300} 100000"] * 2)
    assert world.runtime.containers[container].spec.cpu_quota == millicores * 100
    await load.full()
    assert quotas(world, pod, container) == [f"{millicores * 100} 100000"] * 2
    await load.quiet()
    await world.configure(mode="observe")
    assert quotas(world, pod, container) == [f"{millicores * 100} 100000"] * 2


@needs_outcomes
async def test_after_a_resize_to_just_its_ceiling_systemd_has_the_new_limit(world, load):
    pod, container = await lent(world, load)
    await world.kubelet.resize(pod, resources(cpu=1500), {container: resources(cpu=1500)})
    await load.samples(1)
    aim = world.engine.context.slices.read(pod.cgroup).aims["cpuQuota"]
    assert (aim.target, aim.unlent) == (450000, 150000)


@needs_outcomes
async def test_on_cgroup_v1_a_pod_has_no_loan_while_kubelet_writes_its_new_quota(make_world, monkeypatch):
    world = await make_world(v2=False)
    await world.configure(RULE)
    pod, load = await world.kubelet.pod(cpu=1000), NodeLoad(world, monkeypatch)
    resized, sibling = [await world.kubelet.run(pod, name, cpu=500) for name in ("a", "b")]
    await load.quiet()
    await world.kubelet.update(resized, resources(cpu=600))
    await load.samples(1)
    assert [load.quota(one) for one in (resized, sibling)] == [0.6, 0.5]
    await load.samples(50)
    assert [load.quota(one) for one in (resized, sibling)] == [1.8, 1.5]


async def test_containers_that_inherit_their_pods_limit_share_one_ceiling(world, load):
    await world.configure(RULE)
    pod = await world.kubelet.pod(cpu=1000, resources=resources(cpu=1000))
    containers = [await world.kubelet.run(pod, name, cpu=1000) for name in "abc"]
    await load.quiet()
    assert quotas(world, pod, containers[0]) == ["300000 100000"] * 2


@needs_outcomes
async def test_a_container_that_another_agent_has_confined_gets_no_loan(world, load):
    await world.configure(RULE)
    await start(world, "first")
    world.tree.write("/kubepods.slice", "cpuset.cpus", "2-7")
    pod, container = await start(world)
    await load.quiet()
    assert quotas(world, pod, container) == LIMIT
    assert "does not run on all the shared CPUs" in await world.reason(container, "elasticCpuQuota")


@needs_outcomes
async def test_a_resize_of_memory_alone_leaves_the_limit_to_come_back_to(world, load):
    await world.configure(RULE)
    pod = await world.kubelet.pod(cpu=500, resources=resources(cpu=500, memory=64))
    container = await world.kubelet.run(pod, cpu=500, memory=64)
    await load.quiet()
    for memory in (128, 64):
        await world.kubelet.resize(pod, resources(cpu=500, memory=memory), {container: resources(500, memory=memory)})
        await load.samples(1)
        assert quotas(world, pod, container) == LENT
    await load.full()
    assert quotas(world, pod, container) == LIMIT


async def test_a_start_up_quota_wins_while_it_is_higher_and_is_not_taken_back(world, load):
    await world.configure(RULE | {"startupCpuQuota": "2", "startupDuration": "10m"})
    pod, container = await start(world)
    for change in (load.quiet, load.full, load.quiet):
        await change()
        assert quotas(world, pod, container) == ["200000 100000"] * 2
    world.ledger.end_startup(world.ledger.by_id[container])
    await load.samples(1)
    assert quotas(world, pod, container) == LENT
    await load.full()
    assert quotas(world, pod, container) == LIMIT


@pytest.mark.parametrize("frontend", ["nri"])
async def test_under_nri_a_start_up_quota_is_at_the_first_instruction_and_not_in_the_spec(world):
    await world.configure({"startupCpuQuota": "2"})
    _, container = await start(world)
    assert world.first_seen[container]["cpu.max"] == "200000 100000"
    assert world.runtime.containers[container].spec.cpu_quota == 50000


async def test_a_loan_comes_back_after_a_reload_of_systemd(world, load):
    await world.configure(RULE)
    members = [await start(world, f"app-{number}") for number in range(20)]
    await load.quiet()
    for pod, container in members:
        for path in (pod.cgroup, world.runtime.containers[container].cgroup):
            world.tree.write(path, "cpu.max", LIMIT[0])
    await world.tick()
    assert [quotas(world, *one) for one in members] == [LENT] * 20


@needs_outcomes
async def test_beside_a_grant_each_lent_pods_cpuset_is_repaired_at_the_next_drift_check(world, load):
    await world.configure(RULE)
    await start(world, "pinned", 2000, ask={"cpuset": "exclusive"})
    members = [await start(world, f"app-{number}") for number in range(20)]
    await load.quiet()
    for pod, _ in members:
        world.tree.write(pod.cgroup, "cpuset.cpus", "")
    await world.tick()
    assert {world.tree.read(pod.cgroup, "cpuset.cpus") for pod, _ in members} == {"0-1,4-7"}
    assert [quotas(world, *one) for one in members] == [LENT] * 20


@pytest.mark.parametrize("end", ["observe", "no rule", "clean stop"])
async def test_every_loan_is_given_back_and_no_mark_is_left(world, load, end):
    pod, container = await lent(world, load)
    if end == "clean stop":
        await world.stop_daemon()
    else:
        await (world.configure(RULE, mode="observe") if end == "observe" else world.configure())
    assert (quotas(world, pod, container), world.tree.marks()) == (LIMIT, {})


async def kill(world, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(LoanController, "stop", lambda _: False)
        await world.stop_daemon()


@pytest.mark.parametrize("records", [True, False])
async def test_a_loan_outlasts_a_kill_and_the_next_daemon_takes_it_back(world, load, monkeypatch, records):
    pod, container = await lent(world, load)
    await kill(world, monkeypatch)
    assert quotas(world, pod, container) == LENT
    if not records:
        shutil.rmtree(world.store.folder)
    await world.start_daemon()
    await load.full()
    assert quotas(world, pod, container) == LIMIT
    await load.quiet()
    assert quotas(world, pod, container) == LENT


@pytest.mark.parametrize("frontend", ["proxy"])
async def test_give_back_ends_the_loans_of_a_killed_daemon(make_world, monkeypatch):
    world = await make_world(driver="cgroupfs")
    pod, container = await lent(world, NodeLoad(world, monkeypatch))
    await kill(world, monkeypatch)
    assert (await process.run(world, "give-back")).code == 0
    assert (quotas(world, pod, container), world.tree.marks()) == (LIMIT, {})


async def test_batch_work_in_an_elastic_pool_yields_before_a_loan_does(world, monkeypatch):
    batch = {"match": {"labels": {"app": "batch"}}, "cpuset": "pool:batch"}
    await world.configure(batch, RULE, pools={"batch": {"size": "75%", "elastic": {"min": 1, "idleBuffer": "0%"}}})
    load = Load(world, monkeypatch)
    (pod, container), (_, job) = await start(world), await start(world, "job", 0, labels={"app": "batch"})
    await load.samples(14, 2, job)
    await world.settle()
    assert (world.read(job, "cpuset.cpus"), quotas(world, pod, container)) == ("2-7", LENT)
    await load.samples(6, 6, job)
    await world.settle()
    assert (world.read(job, "cpuset.cpus"), quotas(world, pod, container)) == ("6-7", LENT)


@pytest.mark.parametrize("frontend", ["nri"])
async def test_on_a_quiet_node_nothing_is_written_however_many_members_there_are(world, load, request):
    await world.configure(RULE)
    count = 250 if request.config.getoption("--thorough") else 20
    members = [(await start(world, f"app-{number}"))[1] for number in range(count)]
    await load.quiet()
    writes, files = len(world.writes), world.tree.marks()
    await load.samples(60, 1, {members[0]: 1.4})
    await world.tick()
    assert (len(world.writes), world.tree.marks(), {load.quota(one) for one in members}) == (writes, files, {1.5})


@needs_outcomes
async def test_status_why_and_the_metrics_show_the_ceiling_the_quota_and_what_was_borrowed(make_world, monkeypatch):
    world = await make_world(api=True)
    load = NodeLoad(world, monkeypatch)
    world.api.bind("app", nodeName="node")
    _, container = await lent(world, load, RULE, cluster={"conditions": True})
    await load.samples(10, 0, {container: 1.5})
    await load.samples(1, 0, {container: 0.5})
    found = {key[0]: value for key, value in scrape(world).items()}
    assert (found["container_cpu_ceiling_cpus"], found["container_cpu_quota_cpus"]) == (1.5, 1.5)
    assert found["container_cpu_borrowed_seconds_total"] == pytest.approx(9.5, abs=0.6)
    assert scrape(world)["namespace_cpu_borrowed_seconds_total", "default"] == pytest.approx(9.5, abs=0.6)

    status = json.loads((await process.run(world, "status", "--json")).out)
    row = status["pods"][0]["containers"][0]["settings"]["elasticCpuQuota"]
    assert (row["state"], row["wanted"], row["kernel"]) == ("ok", "150000", "150000")
    assert 0 < status["borrowedSeconds"]["default"] <= 10
    await eventually(lambda: json.dumps(world.api.pods["app"]), contains="its quota was 1500m")
    pod = world.api.pods["app"]
    state = {"running": {"startedAt": "2020-01-01T00:00:00Z"}}
    pod["status"]["containerStatuses"] = [{"name": "main", "containerID": f"containerd://{container}", "state": state}]
    why = " ".join(run_plugin("why", "app", pods=[pod], nodes=[world.api.node]).stdout.split())
    assert "up to 1500m while the shared CPUs have room, and 500m when they have none" in why
    assert "it had borrowed" in why
    await load.full()
    row = json.loads((await process.run(world, "status", "--json")).out)["pods"][0]["containers"][0]["settings"]
    assert (row["elasticCpuQuota"]["state"], row["elasticCpuQuota"]["kernel"]) == ("ok", "50000")


@needs_outcomes
async def test_beside_a_grant_only_the_shared_cpus_count(world, load):
    pod, container = await lent(world, load, RULE)
    await start(world, "pinned", 2000, ask={"cpuset": "exclusive"})
    await load.quiet()
    assert quotas(world, pod, container) == LENT
    await load.samples(3, 8, idle_cpus=(2, 3))
    assert quotas(world, pod, container) == LIMIT
