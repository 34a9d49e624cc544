"""The condition HeldUp: when the daemon writes it, what that costs the API server, and what the plugin makes of it."""

import asyncio
import json
import random
import re

import pytest

from runtimehook.clients.kubernetes import api
from runtimehook.engine.cluster.held_up import RATE
from runtimehook.model.cluster import HELD_UP
from tests.support.clock import Clock
from tests.support.scenarios.plugin import run_plugin
from tests.support.standins.counters import BURSTY, CALM, CROWDED, RECLAIMED, SATURATED, Workloads
from tests.support.standins.fleet import api_pod
from tests.support.waiting import eventually
from tests.support.world import Gate

CLUSTER = {"conditions": True}
# What the API server answers when a ValidatingAdmissionPolicy denies a request.
DENIED = {"kind": "Status", "code": 422, "reason": "Invalid", "message": 'pods "secret" is forbidden: denied request'}


@pytest.fixture
def frontend():
    return "nri"


@pytest.fixture
async def world(make_world, monkeypatch):
    monkeypatch.setattr(api, "_WATCH_TIMEOUT", 10**6)  # A jump of the clock would time out the watch's renewal.
    world = await make_world(api=True)
    await world.configure(mode="observe", cluster=CLUSTER)
    return world


@pytest.fixture
def load(world, monkeypatch):
    return Workloads(world, monkeypatch)


@pytest.fixture
def clock(monkeypatch):
    return Clock(monkeypatch)


async def run(load, name, rates, gates=(), ready=True, **pod):
    world, annotations = load.world, {f"runtimehook.io/{key}": text for key, text in pod.get("ask", {}).items()}
    world.api.bind(name, annotations=annotations, nodeName="node", readinessGates=gates)
    await eventually(lambda: "".join(world.engine.context.pods._watch.objects), contains=f"/{name}/")
    container = await load.run(name, rates, namespace="default", **pod)
    state = {"running": {"startedAt": "2020-01-01T00:00:00Z"}}
    statuses = [{"name": "main", "containerID": f"containerd://{container}", "state": state, "ready": ready}]
    world.api.pods[name]["status"] |= {"phase": "Running", "containerStatuses": statuses}
    world.api.changed(world.api.pods[name])
    return container


def held_up(world, name):
    return world.api.condition(name, "HeldUp")


def writes(world, name=None):
    uid = name and world.api.pods[name]["metadata"]["uid"]
    ours = (patch for patch in world.api.patches if patch["status"]["conditions"][0]["type"] == HELD_UP)
    return sum(uid in (None, patch["metadata"]["uid"]) for patch in ours)


def plugin(world, *arguments, tenant=False):
    objects = {"pods": list(world.api.pods.values()), "events": world.api.events}
    return run_plugin(*arguments, **objects, nodes=None if tenant else [world.api.node])


def report(world, *arguments):
    return json.loads(plugin(world, *arguments, "-o", "json").stdout)


async def test_in_an_hour_a_steady_pod_costs_one_write_one_that_hovers_at_most_six_and_a_healthy_one_none(world, load):
    chance = random.Random(1)
    patterns = {
        "steady": lambda _: SATURATED | {"held": chance.uniform(0.4, 0.9)},
        "drifting": lambda _: BURSTY | {"throttled": chance.uniform(0.5, 1.5)},
        "healthy": lambda _: CALM,
        # These hover around 5% of the periods throttled, and around 70% of the quota used.
        "hovering": lambda minute: BURSTY | {"throttled": 0.26 if minute % 10 < 5 else 0.14},
        "between": lambda minute: BURSTY | {"used": 0.064 if minute % 10 < 5 else 0.048},
        "on-and-off": lambda minute: BURSTY if minute % 7 == 3 else CALM,
    }
    for name, pattern in patterns.items():
        await run(load, name, pattern(0))
    for minute in range(60):
        load.rates |= {name: pattern(minute) for name, pattern in patterns.items()}
        await load.wait(60)
        if minute % 7 == 4:
            assert held_up(world, "on-and-off")[0] == "True", "saving writes must not hide that it suffers"
    counts = {name: writes(world, name) for name in patterns}
    assert 3 <= counts.pop("on-and-off") <= 6
    assert counts == {"steady": 1, "drifting": 1, "healthy": 0, "hovering": 1, "between": 1}
    assert world.writes == [], "observe mode changes nothing on the node"


async def test_a_verdict_reaches_the_pod_with_the_first_minute_of_evidence_and_only_then_is_the_node_judged(
    world, load
):
    await run(load, "web", BURSTY)
    load.make_older_than_the_daemon()
    await load.wait(60)  # The first sample is at 30 s.
    assert held_up(world, "web")[0] is None
    assert report(world, "advise") == {"items": [], "unanswered": {}, "tooNew": 1, "notJudged": {}}
    await load.wait(30)
    assert held_up(world, "web")[:2] == ("True", "Bursts")
    assert world.api.condition()[2].endswith("; pods are judged")
    [row] = report(world, "advise")["items"]
    assert (row["settings"], row["annotations"]) == ({"elasticCpuQuota": "600%"}, {})


async def test_the_daemon_judges_with_no_periodic_resync(world, load, clock):
    await run(load, "web", BURSTY)
    load.make_older_than_the_daemon()
    for _ in range(3):
        load.grow(31)
        clock.advance(31)
        await asyncio.sleep(0.01)
        await world.settle()
    await eventually(lambda: held_up(world, "web")[1], equals="Bursts")


async def test_a_restart_of_the_daemon_writes_nothing_and_the_next_daemon_ends_what_is_over(world, load):
    rates = {"web": BURSTY, "rare": BURSTY | {"periods": 1, "throttled": 0.12, "used": 0.005}, "slow": SATURATED}
    for name, each in rates.items():
        await run(load, name, each)
    await load.wait(30)
    load.rates["slow"] = CALM
    await load.wait(360)
    before = {name: held_up(world, name) for name in rates}
    assert [one[1] for one in before.values()] == ["Bursts", "Bursts", "SlowStart"]
    load.rates["web"] = BURSTY | {"throttled": 1.4}
    await world.restart_daemon()
    await load.wait(900)
    assert ({name: held_up(world, name) for name in rates}, writes(world)) == (before, 3)
    await world.restart_daemon()
    load.rates["web"] = CALM
    await load.wait(330)
    assert held_up(world, "web")[:2] == ("False", "Ended")


async def test_it_turns_false_with_when_and_how_bad_and_stays_on_a_finished_pod(world, load):
    await run(load, "web", BURSTY)
    job = await run(load, "job", RECLAIMED)
    await load.wait(300)
    load.rates["web"] = BURSTY | {"throttled": 1.8}
    await load.wait(300)
    load.rates["web"] = CALM
    del load.rates["job"]
    await world.kubelet.stop(job)
    world.api.pods["job"]["status"]["phase"] = "Succeeded"
    world.api.changed(world.api.pods["job"])
    await load.wait(330)
    assert [held_up(world, name)[:2] for name in ("web", "job")] == [("False", "Ended")] * 2
    assert report(world, "advise")["items"] == []
    rows = {row["pod"]: row for row in report(world, "advise", "--since", "24h")["items"]}
    assert (rows["web"]["severity"], rows["job"]["cause"]) == (0.18, "reclaim")
    assert rows["web"]["since"] <= rows["web"]["until"]
    await load.wait(600)
    assert writes(world) == 4


async def test_a_cure_ends_the_verdict_at_once_and_another_cause_replaces_it_once_it_has_lasted(world, load):
    await run(load, "cured", BURSTY)
    await run(load, "worse", BURSTY)
    await load.wait(300)
    await world.configure({"match": {"labels": {"app": "none"}}, "cpuBurst": "100%"}, cluster=CLUSTER)
    assert writes(world) == 2
    await world.configure({"cpuBurst": "50%"}, cluster=CLUSTER)
    assert "when its settings changed" in held_up(world, "cured")[2]
    load.rates["cured"] = CALM
    await load.wait(120)
    assert [held_up(world, name)[1] for name in ("cured", "worse")] == ["Ended", "Bursts"]
    load.rates["worse"] = SATURATED
    await load.wait(540)
    assert held_up(world, "worse")[1] == "Bursts"
    await load.wait(300)
    assert held_up(world, "worse")[1] == "CpuLimit"


async def test_the_same_cpus_are_not_promised_twice_and_no_message_names_another_pod(world, load):
    await run(load, "first", CROWDED | {"cpu_wait": 0.6}, cpu=4000)
    await load.wait(30)
    await run(load, "second", CROWDED, cpu=4000)
    await load.wait(900)
    assert "A rule or an annotation can set cpuset to exclusive" in held_up(world, "first")[2]
    assert "advised for other containers" in held_up(world, "second")[2]
    assert "first" not in held_up(world, "second")[2]
    assert writes(world) == 2


async def test_the_nodes_writes_keep_to_their_rate(world, load, clock):
    for number in range(RATE.burst + 10):
        await run(load, f"app-{number}", BURSTY)
    load.make_older_than_the_daemon()
    began = asyncio.get_running_loop().time()
    await load.wait(90)
    assert RATE.burst <= writes(world) <= RATE.burst + (asyncio.get_running_loop().time() - began) / RATE.seconds_each
    assert "not judged yet" in world.api.condition()[2]
    clock.advance(10 * RATE.seconds_each)
    await eventually(lambda: writes(world), equals=RATE.burst + 10)
    await eventually(lambda: world.api.condition()[2], contains="pods are judged")


async def gated_pod_turns_ready(world, load):
    gates, asks = [{"conditionType": "runtimehook.io/Required"}], {"cpuset": "exclusive", "require": "cpuset"}
    await run(load, "db", CALM, gates, cpu=2000, ask=asks)
    await eventually(lambda: world.api.condition("db", "Required")[:2], equals=("True", "Met"))
    await eventually(lambda: world.api.condition("db")[:2], equals=("True", "Applied"))


@pytest.mark.parametrize("code", [422, 403, 429])
async def test_a_refusal_delays_no_other_condition_is_retried_slowly_and_shows_on_the_node(world, load, clock, code):
    async def old_policy(patch):
        if patch["status"]["conditions"][0]["type"] == HELD_UP:
            refused.append(patch)
            return DENIED | {"code": code}
        return None

    async def pass_minutes(count):
        for _ in range(count):
            load.grow(60)
            clock.advance(60)
            await asyncio.sleep(0.01)
            await world.settle()

    refused = []
    world.api.admit, world.api.retry_after = old_policy, 300 if code == 429 else None
    await world.configure(cluster=CLUSTER)
    await run(load, "secret", SATURATED)
    await load.wait(600)
    assert len(refused) == 1
    await gated_pod_turns_ready(world, load)
    status, _, message = world.api.condition()
    assert (status, world.store.load().daemon.api_error) == ("True", "")
    assert f"{HELD_UP} cannot be reported" in message
    assert "secret" not in message
    assert "cannot be reported" in report(world, "advise")["unanswered"]["node"]
    await pass_minutes(60)
    assert 3 <= len(refused) <= 10
    world.api.admit = None
    await pass_minutes(11)
    await eventually(lambda: held_up(world, "secret")[1], equals="CpuLimit")
    await eventually(lambda: world.api.condition()[2], contains="pods are judged")


async def test_a_slow_answer_delays_no_other_condition(world, load):
    async def slow(patch):
        if patch["status"]["conditions"][0]["type"] == HELD_UP:
            await gate()

    gate, world.api.admit = Gate(), slow
    await world.configure(cluster=CLUSTER)
    for number in range(5):
        await run(load, f"app-{number}", SATURATED)
    waiting = asyncio.create_task(load.wait(300))
    await gate.reached.wait()
    await gated_pod_turns_ready(world, load)
    assert not waiting.done()
    assert "cannot be reported" not in world.api.condition()[2], "the request has timed out"
    gate.open()
    await waiting
    assert writes(world) == 5


async def test_the_node_says_what_its_kernel_cannot_show(make_world, monkeypatch):
    world = await make_world(api=True, v2=False)
    await world.configure(cluster=CLUSTER)
    await run(load := Workloads(world, monkeypatch), "web", CALM)
    await load.wait(120)
    causes = ["disk", "memory-limit", "neighbours", "oom-kill", "reclaim", "unexplained"]
    assert world.api.condition()[2].endswith(f"pods are judged, except for {', '.join(causes)}")
    assert "neighbours" in report(world, "why", "web")["unknown"][0]
    assert list(not_judged := report(world, "advise")["notJudged"]) == causes
    assert "psi=1" in not_judged["neighbours"]


async def test_why_gives_the_sources_the_refusals_and_the_next_step(world, load):
    rules = {"name": "caches", "memoryMin": "64Mi"}, {"name": "b", "elasticCpuQuota": "600%"}
    await world.configure(*rules, mode="observe", cluster=CLUSTER)
    await run(load, "app", BURSTY, ask={"cpu-quota": "4"})
    await run(load, "typo", CALM, ask={"cpu-brust": "100%"})
    await load.wait(240)
    why = report(world, "why", "app")
    rows = {key: (row["state"], row["source"]) for key, row in why["containers"][0]["settings"].items()}
    assert rows["memoryMin"] == ("observed", "rule caches")
    assert rows["cpuQuota"] == ("refused", "annotation runtimehook.io/cpu-quota")
    assert "it is above the container's CPU limit of 200m" in why["nextSteps"][0]
    assert why["nextSteps"][1] == "main: set mode: enforce; elasticCpuQuota: 600% is asked for already"
    assert "cpu-brust" in report(world, "why", "typo")["nextSteps"][0]


@pytest.mark.parametrize("tenant", [True, False])
async def test_after_a_reboot_with_no_daemon_no_command_says_that_a_container_has_its_cpus(world, load, tenant):
    def said():
        commands = [("pods",), ("why", "db"), ("advise",)]
        return [
            plugin(world, *words, *form, tenant=tenant).output for words in commands for form in ((), ("-o", "json"))
        ]

    world.api.node["status"]["nodeInfo"] = {"bootID": "11111111-aaaa"}
    world.api.changed(world.api.node)
    await world.configure(cluster=CLUSTER)
    await gated_pod_turns_ready(world, load)
    await eventually(lambda: world.api.said(), contains=("db", "ExclusiveCPUsGranted"))
    await world.settle()
    assert all("2-3" in text for text in said()[:4])
    assert report(world, "nodes")["items"][0]["grantedCpus"] == 2

    # Nothing is awaited from here on, so the daemon writes no more, as if the power had been cut.
    status = world.api.pods["db"]["status"]
    [main] = status["containerStatuses"]
    status["conditions"].append(ready := {"type": "Ready", "status": "False"})
    seen = said()
    ready["reason"], world.api.node["status"]["nodeInfo"] = "ContainersNotReady", {"bootID": "22222222-bbbb"}
    running, main["state"] = main["state"], {"terminated": {"reason": "Unknown", "exitCode": 255}}
    seen += said()
    main |= {"state": running, "containerID": f"containerd://{'f' * 64}"}
    seen += said()
    assert [text for text in seen if "2-3" in text or "Required is True" in text] == []
    assert all("has restarted since the daemon's report" in text for text in said()[:4])
    [node] = report(world, "nodes")["items"]
    assert (node["stale"], node["grantedCpus"]) == (True, None)


async def test_a_container_that_restarts_under_a_running_daemon_is_reported_anew(world, load):
    await world.configure({"cpuBurst": "100%"}, cluster=CLUSTER)
    first = await run(load, "web", CALM)
    pod = world.api.pods["web"]
    await eventually(lambda: json.dumps(pod["status"].get("conditions")), contains=first[:12])
    await world.kubelet.stop(first)
    second = await world.kubelet.run(load.pods["web"], cpu=200)
    pod["status"]["containerStatuses"][0]["containerID"] = f"containerd://{second}"
    await eventually(lambda: report(world, "pods")["items"][0]["reason"], equals="Applied")
    assert second[:12] in pod["status"]["conditions"][0]["message"]


async def test_after_a_cure_why_shows_the_symptom_before_and_after(world, load):
    await run(load, "web", BURSTY)
    await load.wait(240)
    await world.configure({"elasticCpuQuota": "600%"}, cluster=CLUSTER)
    load.rates["web"] = CALM
    await load.wait(120)
    [earlier] = report(world, "why", "web")["earlier"]
    assert earlier["evidence"].startswith("it was throttled in 210 of 840")
    assert earlier["after"].startswith("it was throttled in 0 of")
    assert f"after the change {earlier['after']}" in " ".join(plugin(world, "why", "web").stdout.split())


async def test_a_boot_of_four_minutes_that_is_not_ready_is_never_called_anything_but_a_slow_start(world, load):
    await run(load, "jvm", SATURATED, ready=False)
    reasons = set()
    for step in range(20):
        load.rates["jvm"] = SATURATED if step < 8 else CALM
        await load.wait(30)
        reasons.add(held_up(world, "jvm")[:2])
    assert reasons == {(None, None), ("True", "SlowStart")}


async def test_a_culprit_of_another_namespace_is_a_uid_on_the_pod_and_a_name_for_whoever_may_list_it(world, load):
    await run(load, "victim", CROWDED, cpu=500)
    await load.run("secret", {"used": 3}, cpu=100, limit=0, qos="burstable", namespace="other")
    await load.wait(180)
    uid = next(box.pod.uid for box in world.ledger.sandboxes.values() if box.pod.name == "secret")
    assert re.search(rf"the pod with UID {uid}, which used \d+m with a request of 100m", held_up(world, "victim")[2])
    assert "secret" not in json.dumps(world.api.patches).replace(uid, "")
    assert report(world, "advise")["items"][0]["culprits"][0]["name"] == ""
    world.api.pods["secret"] = api_pod("secret", "node", "other")
    world.api.pods["secret"]["metadata"]["uid"] = uid
    assert report(world, "advise", "-n", "default")["items"][0]["culprits"][0]["name"] == "other/secret"


async def test_a_workflows_step_is_batch_work_although_no_job_owns_it(world, load):
    await run(load, "step", SATURATED)
    world.api.pods["step"]["spec"]["restartPolicy"] = "Never"
    world.api.changed(world.api.pods["step"])
    await load.wait(90)
    assert held_up(world, "step")[:2] == ("True", "CpuLimit")
    assert "A rule can set elasticCpuQuota" in held_up(world, "step")[2]


async def test_a_boot_that_ends_for_the_second_time_is_shown_at_once_as_held_up_all_the_time(world, load):
    await run(load, "jvm", SATURATED, ready=False)
    for share in ("0.8%", "100%"):
        await load.wait(30)
        await load.exit("jvm")
        await eventually(lambda: held_up(world, "jvm")[2] or "", contains=f"held up for {share}")
        await load.start("jvm", SATURATED)


async def test_an_oom_loop_costs_two_writes_of_which_the_second_says_that_it_is_a_loop(world, load):
    await run(load, "leaky", CALM)
    for _ in range(6):
        await load.wait(60)
        await load.exit("leaky", killed_at=2**27)
        await load.start("leaky", CALM)
    assert "it was killed for memory 2 times" in held_up(world, "leaky")[2]
    assert writes(world, "leaky") == 2
