"""doctor, status, metrics, drift and the repair, on the real nodes."""

import posixpath
import time

import pytest

from tests.support.node.rig import V2, on, pod, rule
from tests.support.standins.tree import MI

LIMITS = {"limits": {"cpu": "300m", "memory": "128Mi"}}


def findings(rig):
    return {finding["id"]: finding for finding in rig.cli("doctor")["findings"]}


@pytest.mark.spoils
@on(node="legacy", mismatched=True)
def test_metrics_are_right_on_a_mismatched_node_and_doctors_advice_mends_it(rig):
    rig.run(pod("busy", script="dd if=/dev/zero of=/dev/shm/x bs=1M count=40", then="while :; do :; done", **LIMITS))
    cpu, memory = rig.folder("busy", controller="cpuacct"), rig.folder("busy", controller="memory")
    assert "/system.slice/containerd.service/" in cpu
    before, series, after = (
        int(rig.value(cpu, "cpuacct.usage")),
        rig.metrics("busy"),
        int(rig.value(cpu, "cpuacct.usage")),
    )
    assert 0 < before <= series["container_cpu_usage_seconds_total"] * 1e9 <= after
    assert series["container_cpu_throttled_periods_total"] > 0
    assert series["container_memory_usage_bytes"] == pytest.approx(
        int(rig.value(memory, "memory.usage_in_bytes")), abs=MI
    )
    assert series["container_memory_working_set_bytes"] > 40 * MI

    found = findings(rig)
    assert list(found) == ["driver-mismatch", "outside-pod", "thread-affinity"]
    edit, restart, *_ = found["driver-mismatch"]["fix"]
    assert (edit["key"], edit["value"]) == ("SystemdCgroup", "true")
    head, table, rest = rig.node.read(edit["file"]).partition(edit["table"] + "\n")
    kept = (line for line in rest.splitlines(keepends=True) if edit["key"] not in line)
    rig.node.write(edit["file"], f"{head}{table}{edit['key']} = {edit['value']}\n{''.join(kept)}")
    rig.node.run(restart.split("`")[1])
    rig.node.wait(lambda: list(findings(rig)) == ["outside-pod", "thread-affinity"], "the mismatch to clear")
    rig.clean()
    rig.run(pod("later"))
    assert list(findings(rig)) == ["thread-affinity"]  # advice about Linux 6.1


@on(mismatched=True, usual="stable-mismatched-nri")
def test_a_repaired_pod_keeps_its_sandbox_and_its_limits(rig, pytestconfig):
    rig.configure(rule("app", cpuset="2-3", memoryMin="32Mi"), repairCgroupParent=True)
    began = time.monotonic()
    assert rig.run(pod("app", **LIMITS))[0]["cpus"] == "2-3"
    container, folder = rig.container_id("app"), rig.folder("app")
    pod_slice = posixpath.basename(posixpath.dirname(folder))
    assert (pod_slice.startswith("kubepods-pod"), folder.endswith(f".slice/{container}")) == (True, True)
    assert not findings(rig).keys() & {"outside-pod", "memory-chain"}
    if not rig.node.cgroup_v2:
        return
    rig.configure(rule("app", cpuset="2-3", memoryMin="32Mi"))  # the hold slice outlasts the setting
    rig.node.run(f"systemctl set-property --runtime {pod_slice} CPUWeight=77; systemctl daemon-reload")
    time.sleep(max(0, began + (190 if pytestconfig.getoption("--thorough") else 45) - time.monotonic()))
    values = [rig.value(folder, file) for file in ("memory.max", "cpu.max", "cpuset.cpus.effective", "../memory.min")]
    assert values == [str(128 * MI), "30000 100000", "2-3", str(32 * MI)]
    assert ([one.metadata.attempt for one in rig.sandboxes("app")], rig.container_id("app")) == ([0], container)
    rig.node.remove_pod("app")
    rig.node.wait(
        lambda: not rig.node.run("systemctl list-units --all --plain --no-legend '*-hold.slice'"),
        "the hold slice to go",
    )


@pytest.mark.spoils
@pytest.mark.thorough
@on(node=V2, mismatched=False)
def test_hand_edits_come_back_and_a_settled_node_is_left_alone(rig):
    rig.node.run(f"echo RUNTIMEHOOK_RECONCILE_INTERVAL=2 >/etc/default/runtimehook; systemctl restart {rig.unit}")
    rig.wait_until_served(rig.log().count("serving frontend"))
    rig.configure(rule("app", cpuset="2-3", cpuQuota="51m", memoryMin="32Mi"))
    rig.run(pod("app", **LIMITS))
    folder = rig.folder("app")
    edits = {
        f"{folder}/cpuset.cpus": "2",
        f"{folder}/memory.min": "0",
        "/sys/fs/cgroup/kubepods.slice/memory.min": "0",
    }
    right = {path: rig.node.read(path).strip() for path in edits}
    rig.node.run("; ".join(f"echo {value} >{path}" for path, value in edits.items()))
    for path, value in right.items():
        rig.expect(*posixpath.split(path), value)
    assert rig.node.try_run("runtimehook status").returncode == 0
    assert findings(rig) == {}

    def activity():
        return rig.updates_by_cri(), rig.log(), rig.node.run("stat -c %y /run/runtimehook/*/*")

    before = activity()
    time.sleep(10)
    assert activity() == before
    assert rig.metrics()["drift_total"] >= 2
