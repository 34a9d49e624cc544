"""Grants near a disk on NUMA node 1, which has CPUs 4-7. Without the disk, a grant of two CPUs would be 2-3."""

import pytest

from tests.support.node.containers import MEMS
from tests.support.node.disk_plugin import DISK, disk, offering
from tests.support.node.rig import on, pod

LOCAL = {"cpuset": "exclusive", "cpuset-mems": "local"}
NEAR = LOCAL | {"near-devices": "true"}
STRICT = NEAR | {"require": "near-devices"}
PLACE = f"{MEMS}\ntrue </dev/vda && echo disk=opened"
WITH_FILE = "example.com/disk"
# As with NVIDIA's plugin, the create request has no device file. Only kubelet's PodResources API can locate this one.
WITHOUT_FILE = "example.com/listed-disk"


def two_cpus(name, ask, resource=None):
    limits = {"cpu": "2", "memory": "64Mi"} | ({resource: "1"} if resource else {})
    return pod(name, ask=ask, script=PLACE, limits=limits)


def place(seen):
    return seen["cpus"], seen["mems"], "disk" in seen


@pytest.mark.spoils
@on(node="stable", mismatched=False, frontend="nri", gate="nri")
def test_a_pod_starts_beside_a_device_that_only_kubelet_can_locate(rig):
    """An emulated kubelet can miss the daemon's 200 ms. The requirement then makes kubelet retry the create."""
    with disk(rig.node) as numa_node, offering(rig.node, WITHOUT_FILE, numa_node):
        assert place(*rig.run(two_cpus("near", STRICT, WITHOUT_FILE))) == ("4-5", "1", False)


@pytest.mark.spoils
@on(node="stable", mismatched=False)
def test_a_pod_starts_beside_its_device_and_if_there_is_no_room_it_waits_or_is_shown_as_far(rig):
    node = rig.node
    with (
        disk(node) as numa_node,
        offering(node, WITH_FILE, numa_node, [DISK]),
        offering(node, WITHOUT_FILE, numa_node),
    ):
        assert place(*rig.run(two_cpus("near", LOCAL, WITH_FILE))) == ("4-5", "1", True)
        assert place(*rig.run(two_cpus("control", LOCAL))) == ("2-3", "0", False)
        node.remove_pod("control")
        assert place(*rig.run(two_cpus("filler", LOCAL, WITH_FILE))) == ("6-7", "1", True)
        node.wait(lambda: all(one.state for one in rig.sandboxes("control")), "the control to stop")

        rig.add(two_cpus("strict", STRICT, WITHOUT_FILE))
        why = "2 exclusive CPUs needed near its devices, on NUMA node 1, 0 free"
        errors = "journalctl --quiet --output cat --unit kubelet | grep 'Error syncing pod.*strict-node'"
        node.wait(lambda: why in node.run(errors, check=False), "kubelet to learn why the pod waits")

        assert place(*rig.run(two_cpus("far", NEAR, WITH_FILE))) == ("2-3", "0", True)

        def localities():
            found = [one for one in rig.cli("status")["devices"] if one["container"] and one["resource"] == WITH_FILE]
            return len(found) == 3 and {one["container"]: (one["numaNodes"], one["locality"]) for one in found}

        assert node.wait(localities, "status to show what kubelet has assigned") == {
            "default/near-node/main": ("1", "near"),
            "default/filler-node/main": ("1", "near"),
            "default/far-node/main": ("1", "far"),
        }
        assert node.logs("strict", "main") == ""

        node.remove_pod("near")
        assert place(rig.first_output("strict")) == ("4-5", "1", False)
        assert rig.value(rig.folder("far"), "cpuset.cpus.effective") == "2-3"
