"""The elastic quota on the real node. The pod has a limit of 200m and a ceiling of 300%."""

import json
import posixpath
from contextlib import contextmanager

import pytest

from tests.support.node.rig import on, pod, rule
from tests.support.standins.protos import cri

RULE = rule("web", elasticCpuQuota="300%", cpuBurst="100%")


def start(rig):
    """Returns the container's cgroup and its pod's."""
    rig.configure(RULE)
    rig.run(pod("web", limits={"cpu": "200m", "memory": "64Mi"}))
    return (folder := rig.folder("web")), posixpath.dirname(folder)


def quotas(rig, folders):
    file = "cpu.max" if rig.node.cgroup_v2 else "cpu.cfs_quota_us"
    return [
        int(line.split()[0])
        for line in rig.node.run(f"cat {' '.join(f'{one}/{file}' for one in folders)}").splitlines()
    ]


def expect(rig, folders, quota):
    rig.node.wait(lambda: quotas(rig, folders) == [quota] * 2, f"a quota of {quota} on the container and its pod")


@contextmanager
def full(node):
    """Real-time tasks would starve the node, and these yield to everything else."""
    loops = "for n in 1 2 3 4 5 6 7 8; do taskset -c $((n - 1)) sh -c 'while :; do :; done' & done; wait"
    node.write("/run/fill", loops)
    node.run("systemd-run --collect --unit fill --nice 19 sh /run/fill")
    try:
        yield
    finally:
        node.run("systemctl stop fill")


@on(node=("stable", "legacy"), mismatched=False, gate="stable-healthy-nri")
def test_the_kernel_has_the_ceiling_on_a_quiet_node_and_the_limit_on_a_full_one(rig):
    expect(rig, folders := start(rig), 60000)
    with full(rig.node):
        expect(rig, folders, 20000)
    request = cri.Id(id=rig.container_id("web"), verbose_or_timeout=1)
    spec = json.loads(rig.call("ContainerStatus", cri.ContainerStatus, request).info["info"])["runtimeSpec"]
    assert spec["linux"]["resources"]["cpu"]["quota"] == 20000
    assert rig.value(folders[0], "cpu.max.burst" if rig.node.cgroup_v2 else "cpu.cfs_burst_us") == "20000"


@pytest.mark.spoils
@on(node=("stable", "legacy"), mismatched=False, usual="nri|legacy")
def test_a_loan_outlasts_a_reload_and_a_kill_and_ends_with_a_clean_stop_and_an_uninstall(rig):
    node = rig.node
    expect(rig, folders := start(rig), 60000)
    node.run("systemctl daemon-reload", timeout=240)
    rig.configure(RULE, rule("other", cpuBurst="1%"))  # This stands for the periodic resync, which the rig turns off.
    expect(rig, folders, 60000)
    assert rig.cli("status")["pods"][0]["containers"][0]["settings"]["elasticCpuQuota"]["state"] == "ok"

    node.run(f"systemctl stop {rig.unit}")
    assert quotas(rig, folders) == [20000] * 2
    node.run(f"systemctl start {rig.unit}")
    expect(rig, folders, 60000)
    node.run(f"systemctl kill --signal KILL {rig.unit}; systemctl stop {rig.unit}")
    assert quotas(rig, folders) == [60000] * 2
    node.run("runtimehook uninstall", timeout=300)
    assert quotas(rig, folders) == [20000] * 2
