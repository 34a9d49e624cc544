"""Fenced and elastic pools. The node has 8 CPUs, of which 0-1 are reserved; siblings are adjacent."""

import asyncio
import json

import pytest

from runtimehook.engine.load import sampler
from runtimehook.host.cgroup import load
from runtimehook.host.machine import Host
from runtimehook.model.cpuset import CpuSet
from runtimehook.report import metrics
from tests.support import process
from tests.support.scenarios.pools import Load
from tests.support.standins.kubelet import resources
from tests.support.standins.tree import Tree, write_tree
from tests.support.waiting import eventually
from tests.support.world import TRUSTING, needs_outcomes

BATCH = {"match": {"labels": {"kind": "batch"}}, "cpuset": "pool:batch"}
FENCED = {"batch": {"size": "25%", "fenced": True}}
ELASTIC = {"batch": {"size": "75%", "elastic": {"min": 1, "idleBuffer": "10%"}}}
EXCLUSIVE = {"cpuset": "exclusive"}


async def batch(world, name="batch"):
    return await world.kubelet.run(await world.kubelet.pod(name, qos="besteffort", labels={"kind": "batch"}))


async def other(world, name, cpu=500, ask=None):
    return await world.kubelet.run(await world.kubelet.pod(name, ask=ask), cpu=cpu)


def cpus(world, *containers):
    return [world.read(one, "cpuset.cpus") for one in containers]


async def test_only_members_run_in_a_fenced_pool_from_their_first_instruction(world):
    earlier = await other(world, "earlier")
    await world.configure(BATCH, pools=FENCED, allowAnnotations=TRUSTING)
    made = [await batch(world), await other(world, "later"), await other(world, "lists", ask={"cpuset": "1-4"})]
    assert [world.first_seen[one]["cpuset.cpus"] for one in made] == ["2-3", "0-1,4-7", "1,4"]
    await world.restart_daemon()
    assert cpus(world, earlier, *made) == ["0-1,4-7", "2-3", "0-1,4-7", "1,4"]
    await world.configure(BATCH, pools={"batch": {"size": "25%"}})
    assert cpus(world, earlier, made[0]) == ["0-7", "2-3"]


@needs_outcomes
async def test_grants_and_a_fence_together_leave_the_shared_pool_its_least(world):
    await world.configure(BATCH, pools=FENCED, minSharedCPUs=3)
    made = [await other(world, name, 2000, EXCLUSIVE) for name in "ab"]
    assert cpus(world, *made) == ["4-5", "0-1,6-7"]


@needs_outcomes
async def test_a_new_fence_takes_no_grant_and_grows_when_the_grant_has_gone(world):
    pod = await world.kubelet.pod("db", cpu=4000, ask={"cpuset": "exclusive", "require": "cpuset"})
    owner = await world.kubelet.run(pod, cpu=4000)
    await world.configure(BATCH, pools=FENCED, minSharedCPUs=3)
    member = await batch(world)
    for _ in range(2):
        assert cpus(world, owner, member) == ["4-7", "2"]
        await world.restart_daemon()
    await world.kubelet.remove_pod(pod)
    await world.settle()
    assert cpus(world, member) == ["2-3"]


@needs_outcomes
async def test_a_fence_grows_around_its_cpus_and_no_other_moves(make_world):
    world = await make_world(cores=4)
    pods = [await world.kubelet.pod(str(cpu), cpu=cpu, ask={"cpuset": "exclusive"}) for cpu in (6000, 4000)]
    for pod, cpu in zip(pods, (6000, 4000), strict=True):
        await world.kubelet.run(pod, cpu=cpu)
    await world.configure(pools={"a": {"size": 2, "fenced": True}, "b": {"size": 4, "fenced": True}})
    before = dict(world.ledger.grants.supply.fenced)
    await world.restart_daemon()
    assert (world.ledger.grants.supply.fenced, len(before["b"])) == (before, 2)
    await world.kubelet.remove_pod(pods[0])
    after = world.ledger.grants.supply.fenced
    assert after["a"] == before["a"]
    assert before["b"] <= after["b"]
    assert len(after["b"]) == 4


@pytest.mark.parametrize("v2", [True, False])
async def test_load_shrinks_an_elastic_pool_at_once_and_it_grows_back_with_no_runtime_call(make_world, monkeypatch, v2):
    world = await make_world(v2=v2)
    load = Load(world, monkeypatch)
    await world.configure(BATCH, pools=ELASTIC)
    web, members = await other(world, "web"), [await batch(world, name) for name in "abc"]
    await load.samples(3, 0, *members)
    assert cpus(world, web, *members) == ["0-7", "2-7", "2-7", "2-7"]
    await load.samples(1, 5, *members)
    assert cpus(world, *members) == ["6-7"] * 3
    sizes = []
    for _ in range(8):
        await load.samples(1, 0, *members)
        sizes += cpus(world, members[0])
    assert sizes == ["6-7"] * 3 + ["4-7"] * 4 + ["2-7"]
    await world.tick()
    assert (world.updates(), world.engine.figures().counts.drift) == (0, {})


async def shrunk(world, monkeypatch):
    load = Load(world, monkeypatch)
    await world.configure(BATCH, pools=ELASTIC)
    members = [await batch(world, name) for name in "abcdef"]
    await load.samples(3, 3, *members)
    assert set(cpus(world, *members)) == {"4-7"}
    return load, members


async def test_neither_kubelet_nor_systemd_nor_a_restart_undoes_a_shrink(world, monkeypatch):
    load, members = await shrunk(world, monkeypatch)
    await world.kubelet.update(members[0], resources(cpu=100))
    members.append(await batch(world, "late"))
    await world.settle()
    assert set(cpus(world, *members)) == {"4-7"}
    world.tree.write(world.runtime.containers[members[3]].cgroup, "cpuset.cpus", "2-7")
    await load.samples(2, 3, *members)
    assert (set(cpus(world, *members)), world.engine.figures().counts.drift) == ({"4-7"}, {"pool": 1})
    before = world.tree.stamps()
    await world.restart_daemon()
    assert world.tree.stamps() == before
    await world.configure(BATCH, pools=ELASTIC, mode="observe")
    assert set(cpus(world, *members)) == {"0-7"}


@needs_outcomes
async def test_a_grant_made_meanwhile_is_exclusive_even_if_runc_writes_a_members_spec_again(world, monkeypatch):
    load, members = await shrunk(world, monkeypatch)
    owner = await other(world, "db", 4000, EXCLUSIVE)
    seen = world.first_seen[owner]
    assert (seen["cpuset.cpus"], set(seen["others"].values())) == ("4-7", {"2-3"})
    await load.samples(12, 0, *members)
    box = world.runtime.containers[members[0]]
    world.runtime.apply_update(box, box.spec)
    assert (box.spec.cpuset_cpus, set(cpus(world, *members))) == ("2-7", {"2-3"})


@pytest.mark.parametrize("frontend", ["nri"])
async def test_status_metrics_and_events_show_the_pool(make_world, monkeypatch):
    world = await make_world(api=True)
    load, members = await shrunk(world, monkeypatch)
    await load.samples(1, 6, *members)
    await world.settle()
    report = json.loads((await process.run(world, "status", "--json")).out)
    row = report["pods"][0]["containers"][0]["settings"]["cpuset"]
    assert (row["state"], row["wanted"], row["kernel"]) == ("ok", "2-7", "6-7")
    assert report["pools"] == [{"name": "batch", "kind": "elastic", "cpus": "6-7", "maxCpus": "2-7"}]
    text = metrics.render(world.engine.figures(), world.host().cgroups).decode()
    assert 'runtimehook_pool_cpus{kind="elastic",pool="batch"} 2.0' in text
    assert 'runtimehook_pool_resizes_total{direction="shrink",pool="batch"} 2.0' in text
    assert [reason for name, reason in world.api.said() if name == "a"] == ["RunsInPool", "PoolAtMinimum"]


@needs_outcomes
async def test_it_samples_only_while_the_pool_has_members(world, monkeypatch):
    readings = []
    monkeypatch.setattr(sampler, "SAMPLE_SECONDS", 0.001)
    monkeypatch.setattr(load.LoadMeter, "others", lambda *_: readings.append(1))
    await world.configure(BATCH, pools=ELASTIC)
    await other(world, "web")
    await world.settle()
    assert readings == []
    member = await batch(world)
    await eventually(lambda: len(readings), until=lambda count: count > 3)
    await world.kubelet.stop(member)
    readings.clear()
    await asyncio.sleep(0.05)
    assert len(readings) <= 1  # the sample at which the sampler learns that nobody wants more


async def test_koordinators_be_pods_join_by_an_ordinary_rule(world):
    rule = {"match": {"labels": {"koordinator.sh/qosClass": "BE"}}, "cpuset": "pool:batch"}
    await world.configure(rule, pools=ELASTIC, koordinator=True)
    pod = await world.kubelet.pod(qos="besteffort", labels={"koordinator.sh/qosClass": "BE"})
    assert (await world.record(await world.kubelet.run(pod))).elastic


@needs_outcomes
async def test_a_fence_that_a_grant_has_displaced_stays_put_at_a_restart(world):
    owner = await world.kubelet.pod("db", ask=EXCLUSIVE)
    await world.kubelet.run(owner, cpu=2000)
    await world.configure(BATCH, pools=FENCED)
    member = await batch(world)
    await world.kubelet.remove_pod(owner)
    await world.settle()
    await world.restart_daemon()
    assert cpus(world, member) == ["4-5"]


async def test_a_restart_finds_the_pool_although_a_member_was_widened_meanwhile(world, monkeypatch):
    _, members = await shrunk(world, monkeypatch)
    cgroups = [world.runtime.containers[one].cgroup for one in members[1:]]
    await world.restart_daemon(lambda: [world.tree.write(cgroup, "cpuset.cpus", "2-7") for cgroup in cgroups])
    assert set(cpus(world, *members)) == {"4-7"}


def test_a_member_that_comes_or_goes_is_not_taken_for_other_load(tmp_path, monkeypatch):
    tree, found = Tree(tmp_path), []
    meter = load.LoadMeter(tmp_path, Host(tmp_path).cgroups)
    for second, members in enumerate(("a", "a", "ab", "ab", "b")):
        monkeypatch.setattr(load, "_clock", lambda now=second: now)
        rows = (f"cpu{cpu} 0 0 0 {second * 100 * (cpu < 3)} 0" for cpu in range(8))  # the members fill 4-7
        files = {f"{name}/cpu.stat": f"usage_usec {second * 4 * 10**6 // len(members)}" for name in members}
        write_tree(tmp_path, {"proc/stat": "\n".join((f"cpu  0 0 0 {second * 300} 0", *rows))})
        write_tree(tree.mount, files)
        terms, every = {f"/{name}": 1 for name in members}, CpuSet.parse("0-7")
        found.append(meter.others(every, every, terms, CpuSet.parse("4-7")))
    assert found == [None, 1, 1, 1, 1]


def test_a_new_grants_idle_time_is_left_out_at_once_on_a_node_with_a_thousand_cpus(tmp_path, monkeypatch):
    Tree(tmp_path)
    meter, every, found = load.LoadMeter(tmp_path, Host(tmp_path).cgroups), CpuSet.parse("0-999"), []
    for second, granted in enumerate(("", "", "1,999", "999")):
        monkeypatch.setattr(load, "_clock", lambda now=second: now)
        idle = {cpu: 10**9 + second * 100 * (cpu in (1, 10, 999)) for cpu in every}
        rows = (f"cpu{cpu} {10**9} 0 {10**9} {ticks} 0 0 0" for cpu, ticks in {" ": sum(idle.values()), **idle}.items())
        write_tree(tmp_path, {"proc/stat": "\n".join(rows)})
        found.append(meter.others(every - CpuSet.parse(granted), every, {}, CpuSet()))
    assert found == [None, 997, 997, 997]


def test_steal_and_interrupt_time_count_as_other_load(tmp_path, monkeypatch):
    Tree(tmp_path)
    meter, found = load.LoadMeter(tmp_path, Host(tmp_path).cgroups), []
    for second in range(2):
        monkeypatch.setattr(load, "_clock", lambda now=second: now)
        idle, irq, softirq, steal = (second * ticks for ticks in (50, 10, 15, 25))
        write_tree(tmp_path, {"proc/stat": f"cpu  0 0 0 {idle} 0 {irq} {softirq} {steal}"})
        found.append(meter.others(CpuSet.parse("0"), CpuSet.parse("0"), {}, CpuSet()))
    assert found == [None, 0.5]
