"""Fenced and elastic pools and the start-up quota, on the real node."""

import posixpath

import pytest

from tests.node.rig import on, pod, rule
from tests.node.test_isolation import TWO

CPUS = "cpuset.cpus.effective"
ELASTIC = {"batch": {"size": "75%", "elastic": {"min": 1, "idleBuffer": "5%"}}}
# Five busy loops for as long as the file is there.
LOAD = "for n in 1 2 3 4 5; do while :; do while [ -e /tmp/go ]; do :; done; sleep 2; done & done; wait"
BUSY_START = "i=0; while [ $i -lt 20000 ]; do i=$((i+1)); done; echo throttled=$(grep nr_throttled cpu.stat)"


def starts_unthrottled(rig, seen, name="slow"):
    """For a pod with a limit of 200m, whose start-up quota is `none` for a few seconds more."""
    assert (seen["cpu.max"], seen["throttled"]) == ("max 100000", "nr_throttled 0")
    folder = rig.folder(name)
    assert rig.value(posixpath.dirname(folder), "cpu.max") == "max 100000"
    return folder


@pytest.mark.spoils
@on(node="stable", mismatched=False)
def test_a_fence_holds_and_an_elastic_pool_follows_the_load_and_keeps_off_a_grant(rig):
    node, member = rig.node, rule("batch", cpuset="pool:batch")
    rig.configure(member, pools={"batch": {"size": 2, "fenced": True}})
    seen = rig.run(pod("batch", then="while :; do :; done"), pod("web", then=LOAD, requests={"cpu": "1"}))
    assert [one["cpus"] for one in seen] == ["2-3", "0-1,4-7"]

    rig.configure(member, pools=ELASTIC)
    batch, switch = rig.folder("batch"), f"/proc/{rig.pid('web')}/root/tmp/go"
    rig.expect(batch, CPUS, "2-7")
    updates = rig.log().count("container updated")
    node.run(f"touch {switch}")
    rig.expect(batch, CPUS, "6-7")
    node.run("systemctl daemon-reload", timeout=240)
    rig.expect(batch, CPUS, "6-7")
    node.run(f"systemctl kill --signal STOP {rig.unit}; rm {switch}; sleep 5")
    assert rig.value(batch, CPUS) == "6-7"
    node.run(f"systemctl kill --signal CONT {rig.unit}")
    rig.expect(batch, CPUS, "2-7")
    assert rig.log().count("container updated") == updates

    (owner,) = rig.run(pod("db", ask={"cpuset": "exclusive"}, **TWO))
    assert (owner["cpus"], rig.value(batch, CPUS) in ("6-7", "4-7")) == ("2-3", True)
    rig.expect(batch, CPUS, "4-7")
    assert rig.value(rig.folder("web"), CPUS) == "0-1,4-7"
    assert node.try_run("runtimehook status").returncode == 0


@on(node="stable", mismatched=False)
def test_a_busy_start_is_never_throttled_and_has_kubelets_quota_afterwards_at_each_start(rig):
    rig.configure(rule("slow", startupCpuQuota="none", startupDuration="25s"))
    rig.add(pod("slow", script=BUSY_START, limits={"cpu": "200m", "memory": "64Mi"}))
    folder = starts_unthrottled(rig, rig.first_output("slow"))
    rig.kill_daemon()
    for path in (folder, posixpath.dirname(folder)):
        rig.expect(path, "cpu.max", "20000 100000")
    first = rig.container_id("slow")
    rig.node.run(f"kill -KILL {rig.pid('slow')}")
    rig.node.wait(lambda: rig.running("slow") not in (None, first), "its restart")
    assert rig.first_output("slow")["throttled"] == "nr_throttled 0"
    rig.expect(rig.folder("slow"), "cpu.max", "20000 100000")
