"""`runtimehook advise`, with the real daemon over stand-in cgroups whose counters grow as the test says."""

import asyncio
import json
import re
from contextlib import nullcontext

import msgspec
import pytest
import yaml
from click.testing import CliRunner

from runtimehook.advice.evidence import THRESHOLDS
from runtimehook.cli.main import cli
from runtimehook.store.lock import folder_lock
from tests.support import PROJECT
from tests.support.scenarios.advice import advice, causes
from tests.support.scenarios.metrics import get, scrape, served
from tests.support.standins.counters import BURSTY, CALM, CROWDED, RECLAIMED, SATURATED, Workloads

FIVE = {
    "limited": ("cpu-limit", {}),
    "crowded": ("neighbours", {"cpuset": "exclusive"}),
    "cache": ("reclaim", {"memoryMin": "100%"}),
    "bursty": ("bursts", {"elasticCpuQuota": "600%"}),
    "slow": ("slow-start", {"startupCpuQuota": "2", "startupDuration": "30s"}),
}


@pytest.fixture
def load(world, monkeypatch):
    return Workloads(world, monkeypatch)


async def six(load):
    rates = {"bursty": BURSTY, "slow": SATURATED, "limited": SATURATED, "cache": RECLAIMED, "healthy": CALM}
    for name, each in rates.items():
        await load.run(name, each)
    await load.run("crowded", CROWDED, cpu=1000)
    await load.wait(30)
    load.rates["slow"] = CALM
    await load.wait(210)


async def command(world, caplog, *arguments):
    """Every path and the address are the world's. The lock stands for the daemon's process."""
    paths = {"config": world.config_path, "runtime-endpoint": world.runtime.socket, "state-dir": world.store.folder}
    flags = [f"--{name}={path}" for name, path in (paths | {"host-root": world.tree.root}).items()]
    async with served(world, caplog) as port:
        with folder_lock(world.store.folder) if world.engine else nullcontext():
            words = ["advise", f"--metrics-address=127.0.0.1:{port}", *flags, *arguments]
            result = await asyncio.to_thread(CliRunner().invoke, cli, words, catch_exceptions=False)
    assert (result.exit_code, result.stderr) == (0, ""), result.output
    return result.stdout


async def test_six_workloads_get_five_answers_in_observe_mode_and_the_printed_rules_cure_them(world, load, caplog):
    await world.configure(mode="observe")
    await six(load)
    report = json.loads(await command(world, caplog, "--json"))
    assert [(one["pod"], (one["cause"], one["settings"])) for one in report["advice"]] == list(FIVE.items())
    assert report["judged"] == 6
    assert report["tooNew"] == 0
    assert world.writes == []
    text = " ".join((await command(world, caplog)).split())
    assert 'annotation memory-min.runtimehook.io/main: "100%"' in text
    assert "raise the container's CPU request and limit" in text
    assert "5 of 6 container(s) are held up. The mode is observe." in text
    by_annotation = {one["pod"] for one in report["advice"] if one["annotations"]}
    assert by_annotation == {"cache", "crowded"}, "a quota beyond the limit needs a rule"

    rules = await command(world, caplog, "--rules")
    assert "needs a readiness or start-up probe" in rules
    checked = CliRunner().invoke(cli, ["check-config", "-"], input=rules)
    assert (checked.exit_code, checked.output) == (0, "- is valid: mode enforce, 4 rules\n")
    world.config_path.write_text(rules)
    await world.tick()
    plans = {slot.sandbox.pod.name: world.ledger.plan(slot) for slot in world.ledger.slots()}
    assert [name for name, plan in plans.items() if plan.refusals()] == []
    assert plans["bursty"].ceiling == 120000
    assert not plans["healthy"].ceiling
    assert list(causes(advice(world))) == ["limited"], "the evidence from before a cure must not count"
    load.rates |= dict.fromkeys(("bursty", "cache", "crowded"), CALM)
    await load.wait(90)
    report = advice(world)
    assert (list(causes(report)), report.judged) == (["limited"], 6)


async def test_too_little_evidence_gives_silence_and_old_evidence_passes(world, load):
    await load.run("limited", SATURATED)
    await load.run("rare", CALM | {"periods": 0.1, "throttled": 0.05})
    await load.wait(150)
    report = advice(world)
    assert (report.advice, report.too_new) == ([], 2), "it may still be starting"
    await load.wait(90)
    assert list(causes(advice(world))) == ["limited"]
    await load.wait(420)  # It is no start-up.
    load.rates["limited"] = CALM
    await load.wait(360)
    assert advice(world).advice == []
    sampler = world.engine.context.sampler
    assert {len(one.closed) for one in sampler.histories.values()} == {4}
    for name, pod in load.pods.items():
        await load.exit(name)
        await world.kubelet.remove_pod(pod)
    await load.wait(30)
    assert (sampler.histories, sampler.judged) == ({}, {})


async def test_throttling_of_the_pods_cgroup_and_reclaim_at_a_limit_need_a_higher_limit(world, load):
    await load.run("shared", {"used": 0.2, "cpu_wait": 0.8}, limit=0, on_pod=SATURATED, qos="burstable")
    await load.run("idle", {"used": 0.001}, limit=0, on_pod=SATURATED, qos="burstable")
    await load.run("full", RECLAIMED | {"hits": 5})
    await load.run("full-pod", RECLAIMED, on_pod={"hits": 5})
    await load.run("leftovers", CROWDED, cpu=0, qos="besteffort")
    await load.wait(240)
    report = advice(world)
    memory = ("memory-limit", {})
    last = {"leftovers": ("neighbours", {})}
    assert causes(report) == {"shared": ("cpu-limit", {}), "full": memory, "full-pod": memory} | last
    assert report.advice[-1].pod == "leftovers"
    assert report.advice[0].evidence.startswith("its pod's cgroup was throttled in 2400 of 2400 periods over 240s")
    assert report.advice[0].cure.startswith("raise the pod's CPU request and limit")


async def test_the_worse_cpu_symptom_is_named_and_a_refault_counts_if_it_waits_for_the_disk(world, load):
    await load.run("crowded", CROWDED | {"throttled": 0.6, "held": 0.01}, cpu=1000)
    await load.run("cache", RECLAIMED | {"memory_wait": 0, "io_wait": 0.1})
    await load.run("unhurt", RECLAIMED | {"memory_wait": 0})
    await load.run("writer", CALM | {"io_wait": 0.5})
    await load.wait(240)
    expected = {name: FIVE[name] for name in ("crowded", "cache")}
    assert causes(advice(world)) == expected | {"writer": ("unexplained", {})}


async def test_cgroup_v1_gives_what_its_counters_can_tell(make_world, monkeypatch):
    world = await make_world(v2=False)
    await six(Workloads(world, monkeypatch))
    report = advice(world)
    found = {one.pod: (one.cause, list(one.settings)) for one in report.advice}
    assert found == {name: (FIVE[name][0], list(FIVE[name][1])) for name in ("limited", "bursty", "slow")} | {
        "cache": ("reclaim", [])
    }
    assert {"neighbours", "disk", "oom-kill"} <= report.not_judged.keys()
    assert report.advice[-1].cure.endswith("cannot be given: unsupported on cgroup v1)")


@pytest.mark.parametrize("counter", ["hits", "swap_hits"])
async def test_on_cgroup_v1_either_limit_counts_as_the_memory_limit(make_world, monkeypatch, counter):
    load = Workloads(world := await make_world(v2=False), monkeypatch)
    await load.run("full", RECLAIMED | {counter: 5})
    await load.wait(90)
    assert causes(advice(world)) == {"full": ("memory-limit", {})}


async def test_a_protection_is_advised_for_an_unknown_request_only_if_the_daemon_can_fetch_it(world, load):
    await load.run("cache", RECLAIMED, qos="burstable")
    await load.wait(90)
    assert causes(advice(world, has_api=True)) == {"cache": FIVE["cache"]}
    [without] = advice(world).advice
    assert "memoryMin: 100% cannot be given: request unknown" in without.cure


async def test_a_slow_start_is_found_on_the_pods_cgroup_and_up_to_the_longest_start(world, load):
    await load.run("long", SATURATED)
    await load.run("shared", {"used": 0.2}, limit=0, on_pod=SATURATED, qos="burstable")
    await load.wait(180)
    load.rates |= dict.fromkeys(load.rates, CALM)
    await load.wait(90)
    found = {one.pod: (one.cause, one.evidence.split(" was ")[0]) for one in advice(world).advice}
    assert found == {"long": ("slow-start", "it"), "shared": ("slow-start", "its pod's cgroup")}


async def test_throttling_of_the_pod_before_a_container_starts_is_not_that_containers_slow_start(world, load):
    before = {"used": 2, "periods": 100, "throttled": 100, "held": 8}
    await load.run("quick", {"used": 0.1}, on_pod=CALM, earlier=before)
    await load.run("slow", {"used": 0.2}, limit=0, on_pod=SATURATED, earlier=before, qos="burstable")
    await load.wait(30)
    load.rates["slow/pod"] = CALM
    await load.wait(120)
    [one] = advice(world).advice
    assert one.pod == "slow"
    assert one.evidence.split(" in its")[0] == "its pod's cgroup was throttled in 300 of 300 periods"


async def test_a_slow_start_is_forgotten_when_the_quota_changes(world, load):
    await load.run("raised", SATURATED)
    await load.wait(30)
    load.rates["raised"] = CALM
    await load.wait(90)
    assert causes(advice(world)) == {"raised": FIVE["slow"]}
    await world.configure({"match": {"labels": {"app": "raised"}}, "cpuQuota": "4"})
    await load.wait(120)
    assert causes(advice(world)) == {}


async def test_a_start_that_is_slow_despite_its_start_up_quota_is_named(world, load):
    await world.configure({"match": {"labels": {"app": "unprobed"}}, **FIVE["slow"][1]})
    await load.run("unprobed", SATURATED)
    await load.wait(30)
    for slot in world.ledger.slots():
        world.ledger.end_startup(slot)  # as the pod watch does for a container that is ready too soon
    await load.wait(30)
    load.rates["unprobed"] = CALM
    await load.wait(90)
    [one] = advice(world).advice
    assert one.pod == "unprobed"
    assert one.cause == "slow-start"
    assert "needs a readiness or start-up probe" in one.cure


async def test_with_no_daemon_the_counters_since_the_start_are_judged(make_world, monkeypatch, caplog):
    world = await make_world(daemon=False)
    await six(Workloads(world, monkeypatch))
    report = json.loads(await command(world, caplog, "--json"))
    found = {one["pod"]: (one["cause"], one["settings"]) for one in report["advice"]}
    assert (report["daemon"], found.pop("slow")[0]) == (False, "bursts")
    assert found == {name: one for name, one in FIVE.items() if name != "slow"}
    [slow] = (one for one in report["advice"] if one["pod"] == "slow")
    assert slow["evidence"].endswith("only a daemon can tell whether that was all at its start")
    assert len(yaml.safe_load(await command(world, caplog, "--rules"))["rules"]) == 4


async def test_only_what_this_node_and_config_would_give_is_advised(make_world, monkeypatch):
    world = await make_world(burst=False)
    ignore = {"name": "theirs", "match": {"labels": {"app": "ignored"}}, "ignore": True}
    low = {"match": {"labels": {"app": "protected"}}, "memoryLow": "100%"}
    await world.configure(ignore, low, allowAnnotations=[])
    load = Workloads(world, monkeypatch)
    load.idle = 0.1
    await load.run("first", CROWDED | {"cpu_wait": 0.9}, cpu=4000)
    await load.run("second", CROWDED, cpu=4000)
    await load.run("fraction", CROWDED, cpu=500)
    for name, rates in {"bursty": BURSTY | {"held": 0.03}, "ignored": RECLAIMED, "protected": RECLAIMED}.items():
        await load.run(name, rates)
    await load.wait(360)
    found = {one.pod: one for one in advice(world).advice}
    given = {name: one.settings for name, one in found.items() if one.settings}
    assert given == {"first": {"cpuset": "exclusive"}, "protected": {"memoryMin": "100%"}}
    assert [name for name, one in found.items() if one.annotations] == []
    assert "advised for other containers" in found["second"].cure
    assert "500m is not a whole number of CPUs" in found["fraction"].cure
    assert "this kernel has no CFS burst" in found["bursty"].cure
    assert "rule theirs ignores the container" in found["ignored"].cure
    assert not world.ledger.grants.held


async def test_the_advice_for_one_pod_has_its_settings_and_no_labels(world, load, caplog):
    await world.configure({"name": "caches", "memoryMin": "64Mi"}, mode="observe")
    await load.run("app", BURSTY, labels={"secret": "label"})
    await load.run("other", BURSTY)
    await load.wait(240)
    async with served(world, caplog) as port:
        (_, one), (_, everything) = await get(port, "/advice?pod=shop%2Fapp"), await get(port, "/advice")
    assert [found["pod"] for found in json.loads(one)["advice"]] == ["app"]
    assert json.loads(one)["containers"][0]["settings"]["memoryMin"]["source"] == "rule caches"
    assert "secret" not in one + everything


async def test_a_hostile_name_stays_text_on_the_node(world, load, caplog):
    name = 'a"\n- ignore: true\x1b[2J\x9b'
    await load.run(name, BURSTY, namespace="*", labels={"app": "[a-z]*"})
    await load.wait(240)
    text, as_json, rules = [await command(world, caplog, *flag) for flag in ([], ["--json"], ["--rules"])]
    assert (text + as_json + rules).replace("\n", "").isprintable()
    assert json.loads(as_json)["advice"][0]["pod"] == name
    [rule] = yaml.safe_load(rules)["rules"]
    assert rule["match"] == {"namespaces": ["[*]"], "labels": {"app": ["[[]a-z][*]"]}, "containers": ["main"]}


@pytest.mark.parametrize("v2", [True, False])
async def test_the_metrics_have_pressure_refaults_the_quota_and_bursts(make_world, monkeypatch, v2):
    world = await make_world(v2=v2)
    load = Workloads(world, monkeypatch)
    container = await load.run("app", {"cpu_wait": 0.5, "memory_wait": 0.1, "refaults": 2, "bursts": 1, "burst": 0.2})
    await load.wait(30)
    own = {key[0].removeprefix("container_"): value for key, value in scrape(world).items() if container[:13] in key}
    expected = {
        "memory_refaults_total": 60,
        "cpu_quota_cpus": 0.2,
        "cpu_bursts_total": 30,
        "cpu_burst_seconds_total": 6,
    }
    expected |= {"cpu_pressure_seconds_total": 15 if v2 else None, "memory_pressure_seconds_total": 3 if v2 else None}
    assert {key: own.get(key) for key in expected} == expected


def test_the_manuals_table_has_each_threshold():
    page = (PROJECT / "docs/dev/advice.md").read_text()
    table = re.findall(r"(?m)^\| ([A-Z][\w ]+) \| (\d+)", page.partition("## The thresholds")[2])
    shown = {name.lower().replace(" ", "_"): int(value) for name, value in table}
    assert shown == msgspec.structs.asdict(THRESHOLDS)
