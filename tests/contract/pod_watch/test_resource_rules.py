"""The daemon follows ResourceRule objects, and keeps the last good ones on the disk."""

import shutil

import pytest

from runtimehook.clients.kubernetes.objects import pod_of
from runtimehook.model.cluster import RESOURCE
from runtimehook.model.settings import Ask
from runtimehook.model.wishes import Keyword
from runtimehook.model.workload.fail_closed import WAIT_CONTAINER
from runtimehook.model.workload.pods import Container, Pod
from runtimehook.plan.cluster.node import merged
from runtimehook.policy import objects
from runtimehook.policy.vocabulary import within_resource
from runtimehook.report import status
from runtimehook.store.durable import RulesFile
from tests.support import process
from tests.support.scenarios.pod_watch import ALL, EXCLUSIVE, advertises, down, start
from tests.support.scenarios.rules import PINS, resource_rule
from tests.support.scenarios.waiter import released
from tests.support.waiting import eventually
from tests.support.world import refusal

ADDED = {"runtimehook.io/added": "resource,gate,wait"}
GATE = {"readinessGates": [{"conditionType": "runtimehook.io/Required"}]}


def report(world):
    return status.status(world.host(), world.store.load(), True, None)


async def in_force(world, *names):
    await eventually(lambda: [one.name for one in world.store.load().daemon.rules if one.is_object], equals=[*names])
    await eventually(lambda: list(RulesFile(world.tree.root).load()), equals=[*names])
    await world.settle()


async def bursts(world, container, expected):
    await eventually(lambda: world.read(container, "cpu.max.burst"), equals=expected)


async def reboot_without_api(world):
    world.api.fault = down
    world.api.cut()
    await world.restart_daemon(lambda: shutil.rmtree(world.store.folder))


def forbid_rules(world):
    world.api.forbidden = lambda request: request["route"].endswith("resourcerules")
    world.api.cut()


async def test_rules_reach_a_running_container_after_the_configs_and_in_the_order_of_their_names(world):
    _, container = await start(world, cpu=1000)
    world.api.apply(resource_rule("b", cpuBurst="20%", memoryLow="1Mi"))
    await bursts(world, container, "20000")
    world.api.apply(resource_rule("a", cpuBurst="10%"))
    await bursts(world, container, "10000")
    await world.configure({"name": "b", "cpuBurst": "30%"}, cluster=ALL)
    assert (world.read(container, "cpu.max.burst"), world.read(container, "memory.low")) == ("30000", "1048576")
    await world.configure(cluster=ALL)
    assert (await world.record(container)).outcomes["cpuBurst"].source == "rule a"
    for name in "ab":
        world.api.delete_rule(name)
    await bursts(world, container, "0")
    await in_force(world)


async def test_a_require_holds_after_a_reboot_with_no_api_server(world):
    world.api.apply(resource_rule("db", **PINS))
    await in_force(world, "db")
    await reboot_without_api(world)
    container = await world.kubelet.run(await world.kubelet.pod("first"), cpu=4000, memory=64)
    assert world.first_seen[container]["cpuset.cpus"] == "4-7"
    second = world.kubelet.run(await world.kubelet.pod("second"), cpu=4000, memory=64)
    assert "required cpuset is not met" in await refusal(second)


@pytest.mark.parametrize(
    ("bad", "named"),
    [({"cpuBurst": "200%"}, "cpuBurst"), ({"cpuset": "pool:x"}, "no pool"), ({"cpuBrst": 1}, "cpuBrst")],
)
async def test_a_bad_version_is_reported_and_the_last_good_one_stays_through_a_restart(world, bad, named):
    _, container = await start(world, cpu=1000)
    world.api.apply(resource_rule("a", cpuBurst="10%"))
    await in_force(world, "a")
    world.api.apply(resource_rule("a", **bad), resource_rule("b", **bad), resource_rule("c", memoryLow="1Mi"))
    for _ in range(2):
        await eventually(lambda: sorted(report(world).rule_problems), equals=["a", "b"])
        await in_force(world, "a", "c")
        assert (world.read(container, "cpu.max.burst"), world.read(container, "memory.low")) == ("10000", "1048576")
        await world.restart_daemon(lambda: shutil.rmtree(world.store.folder))
    await eventually(lambda: world.api.condition()[2], contains="ResourceRule a: its last good version stays in force")
    printed = await process.run(world, "status")
    assert "The ResourceRule b is not usable, so it is skipped: spec." in printed.out
    assert named in printed.out
    assert (report(world).fine, world.engine.figures().unusable_rules, world.engine.unready) == (False, 2, "")


async def test_running_containers_keep_their_grants_through_a_restart_that_finds_the_copy_damaged(world):
    world.api.apply(resource_rule("db", **PINS))
    await in_force(world, "db")
    await start(world)
    await world.settle()
    world.writes.clear()
    await world.restart_daemon(lambda: RulesFile(world.tree.root).path.write_text("{"))
    await in_force(world, "db")
    assert world.writes == []


async def test_a_canary_holds_only_while_the_node_has_its_labels(world):
    _, container = await start(world, cpu=1000)
    canary = resource_rule("a-canary", {"nodeLabels": {"rollout": "can*"}}, cpuBurst="100%")
    world.api.apply(canary, resource_rule("all", cpuBurst="10%", memoryLow="1Mi"))
    await in_force(world, "a-canary", "all")
    assert world.read(container, "cpu.max.burst") == "10000"
    assert report(world).pods[0].containers[0].rules["a-canary"] == "nodeLabels: the node has no label rollout"
    world.api.node["metadata"]["labels"] = {"rollout": "canary"}
    world.api.changed(world.api.node)
    await bursts(world, container, "100000")
    await world.settle()
    await reboot_without_api(world)
    assert (world.read(container, "cpu.max.burst"), world.read(container, "memory.low")) == ("100000", "1048576")


async def test_a_cluster_without_the_crd_is_no_error_and_a_later_one_is_noticed(world):
    world.api.apply(resource_rule("old", cpuBurst="10%"))
    await in_force(world, "old")
    world.api.rules = None
    await world.restart_daemon()
    await in_force(world)
    assert (report(world).fine, report(world).rules_note, world.engine.figures().api_cause) == (True, "", "")
    world.api.rules = {}
    world.api.apply(resource_rule("new", cpuBurst="10%"))
    await in_force(world, "new")


async def test_a_gateway_that_answers_404_to_everything_takes_no_rule_away(world):
    async def not_found():
        return 404

    world.api.apply(resource_rule("db", **PINS))
    await in_force(world, "db")
    world.api.fault = not_found
    await world.restart_daemon()
    await eventually(lambda: sum(one["route"] == "/version" for one in world.api.requests), until=lambda n: n > 1)
    await in_force(world, "db")


async def test_a_403_is_a_note_until_a_rule_has_been_seen_and_then_a_failure(world):
    forbid_rules(world)
    await eventually(lambda: report(world).rules_note, contains="may not list ResourceRules")
    await eventually(lambda: report(world).fine)
    world.api.forbidden = lambda _: False
    world.api.apply(resource_rule("db", **PINS))
    await in_force(world, "db")
    forbid_rules(world)
    await eventually(lambda: report(world).api_error, contains="list resourcerules: the API server answered 403")
    assert report(world).rules_note == ""
    await in_force(world, "db")


async def test_past_the_limit_the_new_rules_are_skipped_whatever_their_names(world, monkeypatch):
    monkeypatch.setattr(objects, "MOST_RULES", 2)
    world.api.apply(*(resource_rule(name, cpuBurst="10%") for name in "yz"))
    await in_force(world, "y", "z")
    world.api.apply(resource_rule("a", cpuBurst="10%"))
    await eventually(
        lambda: report(world).rule_problems, equals={"a": "it is skipped: a node takes at most 2 ResourceRules"}
    )
    await in_force(world, "y", "z")


async def admitted_pod(world, annotations=ADDED):
    """Starts the wait container of a pod as admission leaves it."""
    world.api.bind("db", cpus=2, annotations=annotations, initContainers=[{"name": WAIT_CONTAINER}], **GATE)
    pod = await world.kubelet.pod("db", cpu=2000, annotations=annotations)
    return pod, await world.kubelet.run(pod, WAIT_CONTAINER, cpu=2000, memory=1024)


async def finish_waiting(world, pod, waiter):
    await eventually(lambda: released(world, waiter))
    assert not (await world.record(waiter)).grant
    await world.runtime.exit(waiter)
    return await world.kubelet.run(pod, cpu=2000, memory=1024)


async def test_an_admitted_pod_waits_until_the_daemon_has_its_rule(world):
    forbid_rules(world)
    await eventually(lambda: report(world).rules_note)
    world.api.apply(resource_rule("db", {"containers": ["r*", "main"]}, memoryMin="50%", **PINS))
    pod, waiter = await admitted_pod(world)
    await world.settle()
    assert not released(world, waiter)
    world.api.forbidden = lambda _: False
    container = await finish_waiting(world, pod, waiter)
    assert world.first_seen[container]["memory.min"] == str(512 * 2**20)
    await eventually(lambda: world.api.condition("db", "Required"), equals=("True", "Met", "main: cpuset"))


@pytest.mark.parametrize(("added", "mode"), [("resource", "enforce"), ("resource,gate,wait", "observe")])
async def test_a_pod_that_no_rule_must_pin_does_not_wait_for_rules_that_are_forbidden(world, added, mode):
    await world.configure(cluster=ALL, mode=mode)
    forbid_rules(world)
    await eventually(lambda: report(world).rules_note)
    _, waiter = await admitted_pod(world, {"runtimehook.io/added": added})
    await eventually(lambda: released(world, waiter))


@pytest.mark.parametrize("winner", [{"ignore": True}, {"cpuset": "shared"}])
async def test_where_another_rule_wins_the_added_parts_change_nothing_and_hold_nothing_back(world, winner):
    world.api.apply(resource_rule("a", **winner), resource_rule("db", **PINS))
    await in_force(world, "a", "db")
    container = await finish_waiting(world, *await admitted_pod(world))
    await eventually(lambda: world.api.condition("db", "Required")[0], equals="True")
    assert (world.read(container, "cpuset.cpus"), world.read(container, "cpu.max")) == ("0-7", "200000 100000")
    await advertises(world, "8")  # The scheduler subtracts the pod's two, and all six are still free.


async def test_a_released_pods_gate_stays_open_between_two_runs(world):
    world.api.apply(resource_rule("db", **PINS))
    await in_force(world, "db")
    container = await finish_waiting(world, *await admitted_pod(world, ADDED | {"runtimehook.io/released": "true"}))
    await eventually(lambda: world.api.condition("db")[:2], equals=("True", "Applied"))
    await world.runtime.exit(container, 1)
    await world.tick()
    assert world.api.condition("db", "Required")[:2] == ("True", "Released")


@pytest.mark.parametrize(("named", "cpus"), [(0, "0-7"), (1, "0-7"), (2, "2-3")])
async def test_exclusive_needs_resource_binds_an_annotation_that_is_added_later(world, named, cpus):
    await world.configure(cluster=ALL, exclusiveNeedsResource=True)
    _, container = await start(world, cpus=named, annotations={"runtimehook.io/cpuset": "shared"})
    world.api.pods["app"]["metadata"]["annotations"] = EXCLUSIVE
    world.api.changed(world.api.pods["app"])
    await eventually(
        lambda: world.api.condition("app")[2] or "", contains="2-3" if named == 2 else "exclusiveNeedsResource"
    )
    assert world.read(container, "cpuset.cpus") == cpus


def test_exclusive_needs_resource_counts_init_containers_as_a_resource_quota_does():
    one = {"resources": {"limits": {RESOURCE: "1"}}}
    spec = {"resources": {"requests": {"cpu": "2"}}, "containers": [{"name": "a"}, {"name": "b"}]}
    spec["resources"]["limits"], spec["initContainers"] = {"cpu": "2"}, [{"name": name, **one} for name in "xy"]
    found = pod_of({"metadata": {"name": "app", "namespace": "default", "uid": "a-b"}, "spec": spec})
    pod = merged(Pod("", "a-b", "default", "app"), found)
    ask = within_resource(Ask("exclusive", "annotation", Keyword.EXCLUSIVE), Container("a"), pod)
    assert ask.refusal.endswith(f"it needs 2 of {RESOURCE}, and has 1")


async def test_exclusive_needs_resource_limits_the_resource_itself_and_no_rule(world):
    await world.configure({"match": {"labels": {"app": "db"}}, **PINS}, cluster=ALL, exclusiveNeedsResource=True)
    _, greedy = await start(world, "greedy", cpu=4000, cpus=1)
    assert "it needs 4 of runtimehook.io/exclusive-cpus, and has 1" in await world.reason(greedy, "cpuset")
    world.api.add("db", labels={"app": "db"})
    container = await world.kubelet.run(await world.kubelet.pod("db", labels={"app": "db"}), cpu=2000, memory=64)
    assert world.read(container, "cpuset.cpus") == "2-3"
