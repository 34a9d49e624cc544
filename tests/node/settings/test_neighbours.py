"""A grant costs the other containers no update and no device, and it holds while the daemon is down."""

import json

import pytest
from testnode import daemon_image

from tests.support import PROJECT
from tests.support.node.containers import EXCLUSIVE, expect_cpus
from tests.support.node.marks import expect_no_marks, marks
from tests.support.node.quick_pods import without_kubelet
from tests.support.node.restarts import restart
from tests.support.node.rig import on, rule
from tests.support.standins.protos import cri

# The kernel checks an open against the cgroup of the process. No container's spec allows /dev/kmsg.
OPEN_DEVICE = "echo $$ >{}/cgroup.procs; if true >/dev/kmsg; then echo opened; fi"


class Gpu:
    """A device that a runtime hook has opened for a container. runc and systemd know nothing of it."""

    def __init__(self, rig, name):
        self._rig, self._id, self._folder = rig, rig.container_id(name), rig.folder(name, controller="devices")
        assert not self.opens()
        rig.node.run(f"python3 -S - {self._folder}", input=(PROJECT / "tests/support/node/gpu_hook.py").read_text())
        assert self.opens()
        self._resources = self._resources_in_spec()

    def opens(self):
        return self._rig.node.run(OPEN_DEVICE.format(self._folder)) == "opened\n"

    def _resources_in_spec(self):
        status = self._rig.call("ContainerStatus", cri.ContainerStatus, cri.Id(id=self._id, verbose_or_timeout=1))
        return json.loads(status.info["info"])["runtimeSpec"]["linux"]["resources"]

    def assert_unharmed(self):
        """containerd writes each update into the spec, whether it came by CRI or by NRI."""
        assert self._resources_in_spec() == self._resources
        assert self.opens()

    def assert_lost_to_an_update(self):
        self._rig.node.run(f"runc --root /run/containerd/runc/k8s.io --systemd-cgroup update --cpu-share 50 {self._id}")
        assert not self.opens()


def report_cpus_of(rig, names):
    """A script for an owner's first command, which prints the CPUs that these pods' containers may run on."""
    line = "while read key value; do [ $key = Cpus_allowed_list: ] && echo {}=$value; done </proc/{}/status"
    return "\n".join(line.format(name, rig.pid(name)) for name in names)


def assert_alone(seen, neighbours, grant, shared):
    assert {key: seen[key] for key in ("cpus", *neighbours)} == {"cpus": grant} | dict.fromkeys(neighbours, shared)


@on(node="stable", mismatched=False, gate="nri")
def test_a_grant_leaves_a_neighbour_its_device_and_holds_for_restarts_while_the_daemon_is_down(rig):
    with without_kubelet(rig) as pods:
        pods.add("web", "burstable")
        gpu = Gpu(rig, "web")
        seen = pods.add("owner", cpus=4, ask=EXCLUSIVE, script=report_cpus_of(rig, ["web"]))
        assert_alone(seen, ["web"], "4-7", "0-3")
        gpu.assert_unharmed()

        rig.node.run(f"systemctl stop {rig.unit}")
        assert [pods.restart_without_the_daemon(name)["cpus"] for name in ("web", "owner")] == ["0-3", "4-7"]
        restart(rig)

        # With the records gone, only its mark says that the class's cpuset is ours to widen.
        assert "/kubepods.slice/kubepods-burstable.slice" in marks(rig)
        rig.node.run(f"systemctl stop {rig.unit}")
        pods.remove_without_the_daemon("owner")
        restart(rig, "rm -r /run/runtimehook/*/")
        expect_cpus(rig, "web", "0-7")
        expect_no_marks(rig)


@on(usual="stable-healthy|legacy-mismatched")
def test_devices_outlast_ten_grants_a_preemption_a_promotion_and_a_rollback(rig):
    v2 = rig.node.cgroup_v2
    urgent = rule("urgent", priority=10, **EXCLUSIVE)
    rig.configure(urgent, rule("victim", **EXCLUSIVE))
    with without_kubelet(rig) as pods:
        updates = rig.updates_by_cri()
        neighbours = pods.add_neighbours()
        gpus, script = [Gpu(rig, name) for name in neighbours], report_cpus_of(rig, neighbours)
        for turn in range(10):
            cpus, grant, shared = ((4, "4-7", "0-3"), (2, "2-3", "0-1,4-7"))[turn % 2]
            seen = pods.add(f"owner{turn}", cpus=cpus, ask=EXCLUSIVE, script=script)
            assert_alone(seen, neighbours, grant, shared)
            pods.remove(f"owner{turn}")
            expect_cpus(rig, neighbours[turn % 3], "0-7")
        for gpu in gpus:
            gpu.assert_unharmed()

        assert_alone(pods.add("victim", cpus=4, script=script), neighbours, "4-7", "0-3")
        gpus.append(Gpu(rig, "victim"))
        folder, others = rig.folder("victim"), [*neighbours, "victim"]
        script = report_cpus_of(rig, others)

        def expect_victim(cpus, quota, partition):
            expect_cpus(rig, "victim", cpus)
            if v2:
                rig.expect(folder, "cpu.max", f"{quota or 'max'} 100000")
                rig.expect(folder, "cpuset.cpus.partition", partition)
            else:
                rig.expect(folder, "cpu.cfs_quota_us", str(quota or -1))
            gpus[-1].assert_unharmed()

        can_isolate = v2 and not rig.setup.mismatched
        for isolation, partition in [({}, "member"), *[({"cpuIsolation": "host"}, "root")] * can_isolate]:
            rules = urgent, rule("victim", **EXCLUSIVE, **isolation)
            rig.configure(*rules)
            expect_victim("4-7", None, partition)
            assert_alone(pods.add("urgent", cpus=4, script=script), others, "4-7", "0-3")
            expect_victim("0-3", 400000, "member")
            pods.remove("urgent")
            expect_victim("4-7", None, partition)

        rig.configure(*rules, mode="observe")
        expect_victim("0-7", 400000, "member")
        for name, gpu in zip(others, gpus, strict=True):
            expect_cpus(rig, name, "0-7")
            gpu.assert_unharmed()
        assert rig.updates_by_cri() == updates
        # The control needs a scope. On mismatched `legacy` there is none, and `runc update` leaves the device open.
        if not rig.setup.mismatched:
            gpus[0].assert_lost_to_an_update()


@pytest.mark.spoils
@on(usual="stable-healthy|legacy-mismatched")
def test_an_upgrade_under_running_pods_moves_no_grant_and_the_shared_pool_still_widens(rig):
    with without_kubelet(rig) as pods:
        try:
            rig.node.install(daemon_image.release("e40fada"))
            restart(rig, "rm -rf /run/runtimehook/*/")
            neighbours = pods.add_neighbours()
            assert pods.add("owner", cpus=4, ask=EXCLUSIVE)["cpus"] == "4-7"
            for name in neighbours:  # That release gave each container a cpuset of its own.
                rig.expect(rig.folder(name, controller="cpuset"), "cpuset.cpus", "0-3")
        finally:
            rig.node.install(PROJECT)
        gpus = [Gpu(rig, name) for name in (*neighbours, "owner")]

        restart(rig)
        rig.node.wait(lambda: rig.node.try_run("runtimehook status").returncode == 0, "status to agree", interval=3)
        seen = pods.add("late", "burstable", script=report_cpus_of(rig, [*neighbours, "owner"]))
        assert_alone(seen, neighbours, "0-3", "0-3")
        assert seen["owner"] == "4-7"
        gpus.pop().assert_unharmed()

        pods.remove("owner")
        for name in (*neighbours, "late"):
            expect_cpus(rig, name, "0-7")
        seen = pods.add("next", cpus=2, ask=EXCLUSIVE, script=report_cpus_of(rig, neighbours))
        assert_alone(seen, neighbours, "2-3", "0-1,4-7")
        for gpu in gpus:
            gpu.assert_unharmed()
