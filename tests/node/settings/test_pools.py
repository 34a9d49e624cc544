"""Fenced and elastic pools and the start-up quota, on the real node."""

import posixpath

import pytest

from tests.support.node.containers import TWO
from tests.support.node.rig import on, pod, rule

CPUS = "cpuset.cpus.effective"
ELASTIC = {"batch": {"size": "75%", "elastic": {"min": 1, "idleBuffer": "5%"}}}
LOAD = "until [ -e /tmp/go ]; do sleep 1; done; for n in 1 2 3 4 5; do while :; do :; done & done; wait"
# Under NRI, runc prepares the container at its limit, so only what is throttled from the first instruction counts.
BUSY_START = """count() { set -- $(grep nr_throttled cpu.stat); echo $2; }; before=$(count)
i=0; while [ $i -lt 20000 ]; do i=$((i+1)); done; echo throttled=$(($(count) - before))"""


@pytest.mark.spoils
@on(node="stable", mismatched=False)
def test_a_fence_holds_and_an_elastic_pool_follows_the_load_and_keeps_off_a_grant(rig):
    node, member = rig.node, rule("batch", cpuset="pool:batch")
    rig.configure(member, pools={"batch": {"size": 2, "fenced": True}})
    seen = rig.run(pod("batch", then="while :; do :; done"), pod("web", then=LOAD, requests={"cpu": "1"}))
    assert [one["cpus"] for one in seen] == ["2-3", "0-1,4-7"]

    batch, freezer = rig.folder("batch"), f"{rig.folder('web')}/../cgroup.freeze"
    node.run(f"echo 1 >{freezer}; touch /proc/{rig.pid('web')}/root/tmp/go")
    rig.configure(member, pools=ELASTIC)
    rig.expect(rig.folder("web"), CPUS, "0-7")

    def grows():
        """Under emulation the node's own services can keep a CPU or two busy."""
        node.wait(lambda: rig.value(batch, CPUS) in ("4-7", "2-7"), "the pool to grow", interval=3)

    def shrinks():
        node.run(f"echo 0 >{freezer}")
        rig.expect(batch, CPUS, "6-7")

    shrinks()
    updates = rig.log().count("container updated")
    node.run("systemctl daemon-reload", timeout=240)
    rig.expect(batch, CPUS, "6-7")
    node.run(f"systemctl kill --signal STOP {rig.unit}; echo 1 >{freezer}; sleep 5")
    assert rig.value(batch, CPUS) == "6-7"
    node.run(f"systemctl kill --signal CONT {rig.unit}")
    grows()
    shrinks()
    node.run(f"echo 1 >{freezer}")
    grows()
    assert rig.log().count("container updated") == updates

    (owner,) = rig.run(pod("db", ask={"cpuset": "exclusive"}, **TWO))
    assert (owner["cpus"], rig.value(batch, CPUS) in ("6-7", "4-7")) == ("2-3", True)
    node.run("systemctl daemon-reload", timeout=240)
    assert rig.value(batch, CPUS) in ("6-7", "4-7")
    assert rig.value(rig.folder("web"), CPUS) == "0-1,4-7"
    assert node.try_run("runtimehook status").returncode == 0


@on(node="stable", mismatched=False)
def test_a_busy_start_is_never_throttled_and_has_kubelets_quota_afterwards_at_each_start(rig):
    rig.configure(rule("slow", startupCpuQuota="none", startupDuration="25s"))
    rig.add(pod("slow", script=BUSY_START, limits={"cpu": "200m", "memory": "64Mi"}))
    seen, folder = rig.first_output("slow"), rig.folder("slow")
    assert (seen["cpu.max"], seen["throttled"]) == ("max 100000", "0")
    assert rig.value(posixpath.dirname(folder), "cpu.max") == "max 100000"
    rig.kill_daemon()
    for path in (folder, posixpath.dirname(folder)):
        rig.expect(path, "cpu.max", "20000 100000")
    first = rig.container_id("slow")
    rig.node.run(f"kill -KILL {rig.pid('slow')}")
    rig.node.wait(lambda: rig.running("slow") not in (None, first), "its restart")
    assert rig.first_output("slow")["throttled"] == "0"
    rig.expect(rig.folder("slow"), "cpu.max", "20000 100000")
