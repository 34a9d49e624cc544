"""CI's pass on the `stable` node. Starting a pod is what takes the time, so each pod here checks a whole feature."""

import pytest

from tests.node.rig import container, on, pod, rule
from tests.node.test_isolation import ISOLATED, NOBODY, TWO, TYPE, judge
from tests.node.test_main_job import BURSTABLE
from tests.support.tree import MI

PINNED = rule("pinned", cpuset="6-7", cpuQuota="1500m", memoryMin="128Mi")


def three_values(seen):
    assert (seen["cpus"], seen["cpu.max"], seen["memory.min"]) == ("6-7", "150000 100000", str(128 * MI))


@pytest.mark.spoils
@on(node="stable", frontend="nri", mismatched=False, gate="stable")
def test_nri_gives_the_three_values_and_isolated_cpus(rig):
    rig.configure(PINNED, ISOLATED)
    pinned, database = rig.run(pod("pinned", **BURSTABLE), pod("db", script=TYPE, **TWO))
    three_values(pinned)
    assert (database["partition"], database["cpu.max"], judge(rig, database["cpus"])) == ("root", "max 100000", NOBODY)


@pytest.mark.spoils
@on(node="stable", frontend="proxy", mismatched=False, gate="stable")
def test_the_proxy_gives_the_three_values_an_oom_switch_and_one_grant_to_a_whole_pod(rig):
    rig.configure(PINNED | {"memoryOomGroup": False})
    whole = pod("whole", container("a"), container("b"), ask={"cpuset": "exclusive"})
    whole["spec"]["resources"] = dict.fromkeys(("requests", "limits"), TWO["limits"])
    pinned, first = rig.run(pod("pinned", script="read value <memory.oom.group; echo group=$value", **BURSTABLE), whole)
    three_values(pinned)
    assert (pinned["group"], first["cpus"] in ("2-3", "4-5"), rig.first_output("whole", "b")["cpus"]) == (
        "0",
        True,
        first["cpus"],
    )
