"""On the test cluster, twelve workloads get the right answers, the printed rules cure them, and culprits are named."""

import json
import re
import time

from testnode.host import cache_dir

from runtimehook.model.cluster import APPLIED, HELD_UP
from tests.support.node import sufferers
from tests.support.node.admission import apply_rules
from tests.support.node.rig import on
from tests.support.node.sufferers import SPIN, deployment, neighbour
from tests.support.node.workloads import AS_TENANT, create, in_namespace, let_tenant_list_pods, pod_name, rolled_out
from tests.support.scenarios.rules import resource_rule

# This reclaims from above the pod, as a shortage on the node would. Of the twelve, only `cache` is Burstable.
RECLAIM = "while sleep 1; do echo 64M >/sys/fs/cgroup/kubepods.slice/kubepods-burstable.slice/memory.reclaim; done"
# The guest's disk is the host's page cache, and so too fast to wait for. This slows it down for all pods together.
DISK_LIMIT = 'echo "$(findmnt -no MAJ:MIN /) rbps={0} wbps={0}" >/sys/fs/cgroup/kubepods.slice/io.max'
# Each workload's cause, and what its cure must say.
ANSWERS = {
    "bursty": ("bursts", "elasticCpuQuota"),
    "slow": ("slow-start", "startupCpuQuota"),
    "limited": ("cpu-limit", r"request and limit; a limit of \d+m"),
    "crowded": ("neighbours", "cpuset: exclusive"),
    "cache": ("reclaim", "memoryMin"),
    "booting": ("slow-start", "startupCpuQuota"),
    "oom": ("oom-kill", "memory limit"),
    "frozen": ("memory-limit", "memoryHigh of 32Mi"),
    "writer": ("disk", "disk"),
    "fan-out": ("cpu-limit", "elasticCpuQuota.* threads"),
    "cron": ("cpu-limit", "elasticCpuQuota"),
}
# The file and the key of the counter that shows each steady symptom which a rule can cure.
COUNTERS = {
    "bursty": ("cpu.stat", "nr_throttled"),
    "fan-out": ("cpu.stat", "nr_throttled"),
    "crowded": ("cpu.pressure", "total"),
    "cache": ("memory.stat", "workingset_refault_file"),
}


def advise(rig, *flags):
    return rig.cluster.kubectl("runtimehook", "advise", "--namespace", "default", *flags)


def rows_with(rig, names, *flags):
    """Waits until each of these workloads is named, and returns all rows by their workload."""

    def named():
        rows = json.loads(advise(rig, "-o", "json", *flags))["items"]
        return rows if set(names) <= {row["workload"].partition("/")[2] for row in rows} else None

    try:
        rows = rig.node.wait(named, "advice for each workload", timeout=300, interval=8)
    finally:
        print(advise(rig, *flags))
    assert len({row["workload"] for row in rows}) == len(rows)
    return {row["workload"].partition("/")[2]: row for row in rows}


def folder_of(rig, name):
    rig.cluster.kubectl("rollout", "status", f"deployment/{name}", "--timeout", "280s")
    return rig.folder(pod_name(rig, name))


def growth(rig, folders, counters=COUNTERS, seconds=30):
    """Returns how much each counter grows in that time."""

    def read():
        words = {name: rig.value(folders[name], counters[name][0]).replace("=", " ").split() for name in counters}
        return {name: int(words[name][words[name].index(key) + 1]) for name, (_, key) in counters.items()}

    before = read()
    time.sleep(seconds)
    return {name: count - before[name] for name, count in read().items()}


def throttled_in_a_job(rig, after=""):
    """Waits for a run of the CronJob that was made after that time, and has ended."""

    def ended():
        pods = json.loads(rig.cluster.kubectl("get", "pods", "-l", "app=cron", "-o", "json"))["items"]
        done = (one["metadata"] for one in pods if one["status"]["phase"] == "Succeeded")
        return next((one["name"] for one in done if one["creationTimestamp"] > after), None)

    log = rig.cluster.kubectl("logs", rig.node.wait(ended, "a run of the CronJob", timeout=240, interval=3))
    return int(re.search(r"nr_throttled (\d+)", log)[1])


def throttled_so_far(rig, name):
    """Waits until a run of the container has been throttled for 10 s. Its cgroup can go at any moment."""
    uid = rig.cluster.kubectl("get", "pod", pod_name(rig, name), "-o", "jsonpath={.metadata.uid}").replace("-", "_")
    read = f"grep -h nr_throttled /sys/fs/cgroup/kubepods.slice/*{uid}.slice/*/cpu.stat"

    def most():
        return max(map(int, re.findall(r"\d+", rig.node.run(read, check=False))), default=0)

    return rig.node.wait(lambda: (count := most()) >= 100 and count, f"{name} to be throttled", interval=3)


def judged_cases(rig):
    """Returns each cause that the daemon has logged. It also saves the evidence, for tests/samples/advice.json."""
    lines = re.findall(r'held up pod=default/(\S+) container=main causes=(\S+) evidence=(".*")', rig.log())
    cases = {
        (next(name for name in (*ANSWERS, "healthy") if pod.startswith(name)), causes): json.loads(json.loads(seen))
        for pod, causes, seen in reversed(lines)
    }
    table = {name: {"evidence": seen, "causes": causes.split(",")} for (name, causes), seen in sorted(cases.items())}
    (cache_dir() / "advice.json").write_text(json.dumps(table, indent=1) + "\n")
    return set(cases)


def resize(rig, name, millicores):
    cpu = {"cpu": f"{millicores}m"}
    patch = {"spec": {"containers": [{"name": "main", "resources": {"requests": cpu, "limits": cpu}}]}}
    rig.cluster.kubectl("patch", "pod", pod_name(rig, name), "--subresource=resize", "--patch", json.dumps(patch))
    rig.expect(folder := folder_of(rig, name), "cpu.max", f"{millicores * 100} 100000")
    return growth(rig, {name: folder}, {name: ("cpu.stat", "nr_throttled")}, 10)[name]


@on(frontend="cluster")
def test_twelve_workloads_get_the_right_answers_and_the_printed_rules_cure_them(rig, request):
    kubectl = rig.cluster.kubectl
    create(rig, *sufferers.steady())
    folders = {name: folder_of(rig, name) for name in COUNTERS}
    rig.node.run(DISK_LIMIT.format(40_000_000))
    request.addfinalizer(lambda: rig.node.run(DISK_LIMIT.format("max")))
    rig.cluster.install_chart(config={"mode": "enforce"})
    rolled_out(rig)
    apply_rules(rig.cluster, resource_rule("high", {"labels": {"app": "frozen"}}, memoryHigh="32Mi"))
    rig.node.run(f"systemd-run --collect --unit reclaim sh -c '{RECLAIM}'")
    request.addfinalizer(lambda: rig.node.run("systemctl stop reclaim"))
    create(rig, *sufferers.starting())
    before = {"slow": rig.stat(folder_of(rig, "slow"), "cpu.stat", "nr_throttled")} | growth(rig, folders)
    before |= {"cron": throttled_in_a_job(rig), "booting": throttled_so_far(rig, "booting")}

    try:
        rows = rows_with(rig, ANSWERS)
    finally:
        logged = judged_cases(rig)
    assert {name: row["cause"] for name, row in rows.items()} == {name: one[0] for name, one in ANSWERS.items()}
    assert logged == {(name, cause) for name, (cause, _) in ANSWERS.items()}, "no answer may have been wrong at first"
    assert [name for name, (_, cure) in ANSWERS.items() if not re.search(cure, rows[name]["cure"])] == []
    assert re.search("a peak of .* and a limit of 32Mi", rows["oom"]["evidence"])
    assert rows["writer"]["culprits"][0]["name"] == f"kube-public/{pod_name(rig, 'hog', 'kube-public')}"
    assert (rows["crowded"]["culprits"], "too full" in rows["crowded"]["evidence"]) == ([], True)
    assert (next(iter(rows)), list(rows)[-1]) == ("oom", "cron")
    assert kubectl("get", "pods", "-n", "kube-public", "-o", "json").count(HELD_UP) == 0

    print(printed := advise(rig, "--rules"))
    kubectl("apply", "-f", "-", input=printed)
    kubectl("delete", "deployments", "oom", "frozen", "writer", "--wait=false")  # No rule cures these.
    kubectl("delete", "deployment", "hog", "-n", "kube-public", "--wait=false")
    kubectl("wait", "pods", "-l", f"app in ({','.join(COUNTERS)})", "--for", f"condition={APPLIED}", "--timeout=200s")
    applied = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    kubectl("rollout", "restart", "deployment/slow")  # A start-up quota acts from the next start.
    after = {name: rig.stat(folder_of(rig, name), "cpu.stat", "nr_throttled") for name in ("slow", "booting")}
    after |= growth(rig, folders) | {"cron": throttled_in_a_job(rig, applied)}
    print(f"before: {before}\nafter:  {after}")
    assert [name for name in before if not after[name] <= 0.2 * before[name] > 0] == []
    why = "runtimehook", "why", pod_name(rig, "bursty")
    rig.node.wait(lambda: "after the change" in kubectl(*why), "the symptom after the cure", timeout=180, interval=5)
    print(kubectl(*why))

    limit = int(re.search(r"of (\d+)m", rows["limited"]["cure"])[1])
    half, whole = resize(rig, "limited", limit // 2), resize(rig, "limited", limit)
    print(f"Of 100 periods, {half} were throttled at half the advised limit of {limit}m, and {whole} at that limit.")
    assert (half > 50, whole < 5) == (True, True)


@on(frontend="cluster")
def test_a_pod_over_its_request_and_a_host_unit_are_named_and_neither_a_bigger_pod_nor_a_hog_on_other_cpus(
    rig, request
):
    """`victim` shares CPU 7 with two pods, and `beside-unit` shares CPU 5 with a unit."""
    rig.cluster.install_chart()
    create(
        rig,
        deployment("victim", "while rest 0.2; do work 20; done", requests={"cpu": "10m"}, on_cpu=7),
        in_namespace("kube-public", deployment("greedy", SPIN, requests={"cpu": "50m"}, on_cpu=7)),
        neighbour(deployment("big", "while rest 0.5; do work 600; done", requests={"cpu": "1"}, on_cpu=7)),
        deployment("beside-unit", "while rest 0.2; do work 50; done", requests={"cpu": "10m"}, on_cpu=5),
    )
    rig.node.run(f"systemd-run --collect --unit backup taskset -c 5 sh -c '{SPIN}'")
    request.addfinalizer(lambda: rig.node.run("systemctl stop backup"))
    rolled_out(rig)
    rows, greedy = rows_with(rig, ("victim", "beside-unit")), pod_name(rig, "greedy", "kube-public")
    named = {name: (row["cause"], [one["name"] for one in row["culprits"]]) for name, row in rows.items()}
    assert named == {
        "victim": ("neighbours", [f"kube-public/{greedy}"]),
        "beside-unit": ("neighbours", ["backup.service"]),
    }
    used = {
        name: rig.stat(rig.folder(pod_name(rig, name, "kube-public")), "cpu.stat", "usage_usec")
        for name in ("big", "greedy")
    }
    assert used["big"] > used["greedy"]

    let_tenant_list_pods(rig.cluster, "default")
    uid = rig.cluster.kubectl("get", "pod", greedy, "-n", "kube-public", "-o", "jsonpath={.metadata.uid}")
    seen = advise(rig, AS_TENANT) + rig.cluster.kubectl("get", "pods", "-o", "json")
    assert (f"the pod with UID {uid}" in seen, "greedy" in seen) == (True, False)
