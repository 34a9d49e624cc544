"""This checkout takes over from a released daemon."""

import subprocess

import pytest

from tests.node.rig import PROJECT, on, pod, rule

RELEASES = ["041194f"]
FILES = "cpuset.cpus cpuset.mems cpu.max cpu.max.burst memory.min memory.low memory.high memory.oom.group"
KERNEL = f"grep -r '' {' '.join(f'--include {name}' for name in FILES.split())} /sys/fs/cgroup/kubepods.slice | sort"


def restart(rig, meanwhile=""):
    starts, registrations = (rig.log().count(line) for line in ("in step with", "registered with NRI runtime"))
    rig.node.run(f"systemctl stop {rig.unit}\n{meanwhile}\nsystemctl start {rig.unit}")
    rig.node.wait(lambda: rig.log().count("in step with") > starts, "the daemon to list the runtime")
    rig.wait_until_served(registrations + 1)


@pytest.mark.spoils
@pytest.mark.parametrize("release", RELEASES)
@on(node="stable", mismatched=False)
def test_no_value_moves_with_the_released_records_or_with_stamps_alone(rig, release, tmp_path):
    archive = subprocess.run(["git", "-C", PROJECT, "archive", release], capture_output=True, check=False)
    if archive.returncode:
        pytest.skip(f"this checkout does not have the commit {release}")
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive.stdout, check=True)
    node = rig.node
    try:
        node.install(tmp_path)
        restart(rig)
        rig.configure(rule("web", cpuQuota="1500m", cpuBurst="50%", memoryMin="32Mi", memoryHigh="90%"))
        ask = {"cpuset": "exclusive", "cpuset-mems": "local", "memory-min": "50%"}
        (database,) = rig.run(pod("db", ask=ask, limits={"cpu": "4", "memory": "128Mi"}))
        burstable = {"requests": {"cpu": "100m"}, "limits": {"cpu": "1", "memory": "128Mi"}}
        rig.run(pod("web", **burstable), pod("waiter", ask=ask, limits={"cpu": "3", "memory": "64Mi"}))
        assert database["cpus"] == "4-7"
        node.wait(lambda: node.run("cat /run/runtimehook/pods/*").count('"state":"running"') == 3, "the records")
        before, updates = node.run(KERNEL), rig.log().count("container updated")
    finally:
        node.install(PROJECT)

    for meanwhile in ("", "rm -r /run/runtimehook/*/"):
        restart(rig, meanwhile)
        node.wait(lambda: len(rig.cli("status")["pods"]) == 3, "the records")
        assert (node.run(KERNEL), rig.log().count("container updated")) == (before, updates)
    rig.node.remove_pod("db")
    rig.expect(rig.folder("waiter"), "cpu.max", "max 100000")
