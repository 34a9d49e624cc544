"""What the daemon says of crash loops, Jobs, stalls and culprits, over stand-in cgroups."""

import pytest

from tests.support.scenarios.advice import advice, by_pod, causes
from tests.support.standins.counters import BURSTY, CALM, CROWDED, RECLAIMED, SATURATED, Workloads

MIB = 2**20
JOB = {"labels": {"app": "report", "job-name": "report-29000001"}}
WRITER = CALM | {"io_wait": 0.67, "writes": 20, "written": 80_000}


@pytest.fixture
def frontend():
    return "nri"


@pytest.fixture
def load(world, monkeypatch):
    return Workloads(world, monkeypatch)


@pytest.mark.parametrize("killed_after", [90, 180])
async def test_a_boot_that_its_probe_ends_again_and_again_is_a_slow_start(world, load, killed_after):
    await load.run("jvm", SATURATED)
    for _ in range(2):
        await load.wait(killed_after)
        await load.exit("jvm")
        await load.start("jvm", SATURATED)
    await load.wait(30)
    jvm = by_pod(world)["jvm"]
    assert (jvm.cause, jvm.settings["startupDuration"]) == ("slow-start", f"{2 * killed_after}s")
    assert jvm.evidence.endswith("2 runs in a row have ended like that")


async def test_a_container_that_is_throttled_for_seven_seconds_and_ends_is_a_slow_start(world, load):
    await load.run("init", SATURATED)
    for _ in range(7):
        await load.second()
    await load.exit("init")
    assert by_pod(world)["init"].evidence == (
        "it was throttled in 70 of 70 periods in its first 7s, and then that run ended"
    )


async def test_a_short_job_is_judged_when_it_ends_and_ranks_below_a_service(world, load):
    await load.run("web", BURSTY)
    await load.wait(240)
    await load.run("report", SATURATED, **JOB)
    for _ in range(4):
        await load.second(5)
    await load.exit("report")
    web, report = advice(world).advice
    assert (web.pod, report.pod, report.cause) == ("web", "report", "cpu-limit")
    assert report.severity > web.severity
    assert list(report.settings) == ["elasticCpuQuota"]


async def test_a_boot_of_four_minutes_is_a_slow_start_and_stays_one(world, load):
    await load.run("jvm", SATURATED)
    await load.wait(240)
    load.rates["jvm"] = CALM
    await load.wait(90)
    for _ in range(10):
        assert causes(advice(world)) == {"jvm": ("slow-start", {"startupCpuQuota": "2", "startupDuration": "240s"})}
        await load.wait(60)


@pytest.mark.parametrize(("peak", "cure"), [(128, "memory limit;"), (40, "the node or the pod ran out")])
async def test_an_oom_loop_is_named_first_with_its_peak_and_its_limit(world, load, peak, cure):
    await load.run("limited", SATURATED)
    await load.wait(240)
    await load.run("leaky", CALM)
    for _ in range(3):
        await load.second(3)
        await load.exit("leaky", killed_at=peak * MIB)
        await load.start("leaky", CALM)
    await load.wait(30)
    leaky, _ = advice(world).advice
    assert (leaky.pod, leaky.cause) == ("leaky", "oom-kill")
    assert leaky.evidence.endswith(f"3 times within an hour, with a peak of {peak}Mi and a limit of 128Mi")
    assert cure in leaky.cure


async def test_a_run_that_ends_by_itself_is_no_oom_kill_and_a_kill_is_forgotten_after_an_hour(world, load):
    for name, peak in {"crashed": 0, "killed": 128 * MIB}.items():
        await load.run(name, CALM)
        await load.exit(name, killed_at=peak)
        await load.start(name, CALM)
    await load.wait(120)
    assert causes(advice(world)) == {"killed": ("oom-kill", {})}
    await load.wait(3540)
    assert causes(advice(world)) == {}


async def test_each_lasting_stall_gets_a_cause(world, load):
    await world.configure({"match": {"labels": {"app": "frozen"}}, "memoryHigh": "32Mi"})
    await load.run("frozen", CALM | {"high": 100, "memory_wait": 0.95})
    await load.run("compacting", CALM | {"memory_wait": 0.3})
    await load.run("writer", WRITER)
    await load.run("nfs", CALM | {"io_wait": 0.4})
    await load.wait(120)
    found = by_pod(world)
    assert {name: one.cause for name, one in found.items()} == {
        "frozen": "memory-limit",
        "writer": "disk",
        "nfs": "unexplained",
        "compacting": "reclaim",
    }
    assert found["frozen"].cure == "raise or remove its memoryHigh of 32Mi"


async def test_without_pressure_files_the_report_says_what_it_could_not_judge_and_how_to_turn_that_on(world, load):
    await load.run("crowded", CROWDED | {"no_psi": 1})
    await load.wait(120)
    report = advice(world)
    assert (report.advice, "oom-kill" in report.not_judged) == ([], False)
    assert [cause for cause in ("neighbours", "disk", "reclaim") if "psi=1" not in report.not_judged[cause]] == []


async def test_a_pod_over_its_request_and_a_unit_are_named_and_a_bigger_pod_and_one_on_other_cpus_are_not(world, load):
    await load.run("victim", CROWDED, cpu=500)
    for name, cpu, used in (("greedy", 100, 1.5), ("big", 3000, 2.9), ("elsewhere", 100, 2)):
        await load.run(name, {"used": used}, cpu=cpu, limit=0, qos="burstable", namespace="other")
        load.threads(name, "R", "4-7" if name == "elsewhere" else "0-3")
    load.threads("victim", "R", "0-3")
    load.unit("backup.service", {"used": 1.5})
    load.unit("kubelet.service", {"used": 0.1})
    await load.wait(180)
    assert [str(one) for one in by_pod(world)["victim"].culprits] == [
        "the pod other/greedy, which used 1500m with a request of 100m",
        "the host unit backup.service, which used 1500m",
    ]


@pytest.mark.parametrize(("steal", "named"), [(0.3, ["steal time"]), (0, [])])
async def test_steal_time_is_named_and_with_nobody_to_name_the_node_is_too_full(world, load, steal, named):
    load.steal = steal
    await load.run("victim", CROWDED, cpu=500)
    await load.run("big", {"used": 3}, cpu=3000)
    await load.wait(180)
    victim = by_pod(world)["victim"]
    assert [one.kind for one in victim.culprits] == named
    assert victim.evidence.endswith("the node is too full") == (not named)


async def test_the_hog_of_the_same_disk_and_the_pod_over_its_memory_request_are_named(world, load):
    await load.run("writer", WRITER)
    await load.run("cache", RECLAIMED)
    await load.run("hog", {"writes": 200, "written": 200 * MIB})
    await load.run("other-disk", {"writes": 900, "written": 900 * MIB, "disk": 1})
    await load.run("hoarder", {"memory": world.ledger.node.memory // 2})
    await load.wait(180)
    named = {name: [one.name for one in found.culprits] for name, found in by_pod(world).items()}
    assert named == {"writer": ["shop/hog"], "cache": ["shop/hoarder"]}


async def test_a_limit_has_a_figure_only_if_the_threads_bear_it_out(world, load):
    await load.run("one-thread", SATURATED | {"held": 1.47})
    await load.run("unsure", SATURATED | {"held": 1.47})
    await load.run("backlog", SATURATED | {"held": 3.8})
    load.threads("one-thread", "RS")
    load.threads("backlog", "RRRR")
    load.threads("unsure", "SS")
    await load.wait(300)
    assert {name: one.cure for name, one in by_pod(world).items()} == {
        "one-thread": "raise the container's CPU request and limit; a limit of 1100m covers its 1 busy thread, and "
        "less may do if that only works off a backlog",
        "backlog": "raise the container's CPU request and limit",
        "unsure": "raise the container's CPU request and limit",
    }


async def test_a_container_that_always_borrows_is_told_to_raise_its_request(world, load):
    await world.configure({"elasticCpuQuota": "500%"})
    await load.run("steady", {"used": 0.6, "periods": 10})
    await load.run("spiky", {"used": 0.1, "periods": 4})
    await load.wait(360)
    [one] = advice(world).advice
    assert (one.pod, one.settings) == ("steady", {})
    assert one.cure.startswith("raise the container's CPU request to 700m")


async def test_a_muted_pod_is_not_judged_and_an_idle_grant_comes_last(world, load):
    await world.configure({"match": {"labels": {"app": "idle"}}, "cpuset": "exclusive"})
    await load.run("idle", CALM, cpu=2000)
    await load.run("muted", SATURATED, ask={"advise": "false"})
    await load.run("report", SATURATED, **JOB)
    await load.wait(3540)
    assert list(by_pod(world)) == ["report"]
    await load.wait(150)
    report = advice(world)
    assert [(one.pod, one.cause) for one in report.advice] == [("report", "cpu-limit"), ("idle", "idle-grant")]
    assert report.advice[-1].evidence.endswith("which wastes 2.0 of them")
    assert report.judged == 2


async def test_many_equal_hogs_are_not_taken_for_nobody(world, load):
    await load.run("victim", CROWDED, cpu=500)
    for number in range(6):
        await load.run(f"hog-{number}", {"used": 1.2}, cpu=100, limit=0, qos="burstable")
    await load.wait(180)
    assert [one.name[:8] for one in by_pod(world)["victim"].culprits] == ["shop/hog"] * 3


async def test_no_rule_is_printed_that_could_lose_to_the_users_own_and_an_earlier_rounds_is_replaced(world, load):
    printed = {"name": "shop.deployment-again.main.elastic-cpu-quota", "match": {"labels": {"app": "again"}}}
    await world.configure(printed | {"elasticCpuQuota": "200%"}, {"name": "lend", "elasticCpuQuota": "200%"})
    for name in ("web", "again"):
        await load.run(name, BURSTY)
    await load.wait(240)
    found = by_pod(world)
    assert (found["web"].settings, list(found["again"].settings)) == ({}, ["elasticCpuQuota"])
    assert found["web"].cure.endswith("%, in rule lend or in one that comes before it, since that sets it now")
