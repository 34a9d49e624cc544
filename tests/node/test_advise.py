"""Six real workloads get five answers and one silence, and the printed rules cure them. It takes about ten minutes."""

import time

import pytest
import yaml

from tests.node.rig import on, pod, rule

SMALL = {"limits": {"cpu": "200m", "memory": "128Mi"}}
SPIN = "while :; do :; done"
# Each spike uses 24 ms of CPU time by the kernel's count, whatever the emulator's speed. The quota is 20 ms.
# It waits on a pipe, because starting `sleep` would add much CPU time under emulation.
SPIKES = """
mkfifo /tmp/never; exec 3<>/tmp/never
while :; do
    read -t 1 nothing <&3
    read key used <cpu.stat; end=$((used + 24000))
    while [ $used -lt $end ]; do read key used <cpu.stat; done
done
"""
# It needs 5 s of CPU time, which takes 25 s at its limit.
START = "used=0; while [ $used -lt 5000000 ]; do read key used <cpu.stat; done; exec sleep 9999"
# Only pages that were read twice before their eviction count as a stall in memory.pressure.
CACHE = {
    "script": "dd if=/dev/zero of=/tmp/data bs=1M count=32 conv=fsync",
    "then": "while sleep 2; do cat /tmp/data /tmp/data /tmp/data >/dev/null; done",
    "limits": {"cpu": "2", "memory": "256Mi"},
}
# Reclaim from above the pod, as a shortage on the node would cause, with no harm to the node's daemons.
RECLAIM = "while sleep 3; do echo 256M >/sys/fs/cgroup/kubepods.slice/memory.reclaim; done 2>/dev/null"
# The neighbour shares one CPU with its victim, so that the other workloads and the emulator have room.
CROWD = rule("crowded", cpuset="7"), rule("noise", cpuset="7")
CAUSES = {"bursty": "bursts", "slow": "slow-start", "limited": "cpu-limit", "crowded": "neighbours", "cache": "reclaim"}


def causes(rig):
    """Waits until every container can be judged. The rig's daemon has no timer, so each reload is its resync."""

    def judged():
        rig.node.run(f"systemctl reload {rig.unit}")
        report = rig.cli("advise")
        return report if report["daemon"] and report["judged"] and not report["tooNew"] else None

    advice = rig.node.wait(judged, "enough evidence", timeout=420, interval=10)["advice"]
    print(*advice, sep="\n")
    return sorted((one["pod"].removesuffix("-node"), one["cause"]) for one in advice if one["pod"] != "noise-node")


def symptoms(rig):
    """Each symptom's growth in 20 s, by the kernel's counters."""
    bursty, crowded, cache = map(rig.folder, ("bursty", "crowded", "cache"))

    def read():
        return {
            "bursty": rig.stat(bursty, "cpu.stat", "nr_throttled"),
            "crowded": int(rig.value(crowded, "cpu.pressure").rpartition("=")[2]),
            "cache": rig.stat(cache, "memory.stat", "workingset_refault_file"),
        }

    before = read()
    time.sleep(20)
    return {name: count - before[name] for name, count in read().items()}


@pytest.mark.spoils
@on(node="stable", mismatched=False, frontend="nri")
def test_six_workloads_get_five_answers_and_the_printed_rules_cure_them(rig):
    rig.configure(*CROWD)
    rig.run(
        pod("bursty", then=SPIKES, **SMALL),
        pod("limited", then=SPIN, **SMALL),
        pod("crowded", then=SPIN, limits={"cpu": "1", "memory": "128Mi"}),
        pod("noise", then=SPIN, limits={"cpu": "2", "memory": "128Mi"}),
        pod("cache", **CACHE),
        pod("healthy", **SMALL),
    )
    rig.run(pod("slow", then=START, **SMALL))  # alone, so that the daemon's first sample comes soon after its start
    rig.node.run(f"systemd-run --unit reclaim sh -c '{RECLAIM}'")
    try:
        assert causes(rig) == sorted(CAUSES.items())
        before, rules = symptoms(rig), list(CROWD)
        before["slow"] = rig.stat(rig.folder("slow"), "cpu.stat", "nr_throttled")
        # memory.reclaim overrides memory.low when nothing else is left, so the second round's advice is memoryMin.
        for number in range(2):
            printed = yaml.safe_load(rig.node.run("runtimehook advise --rules"))["rules"]
            ours = [one for one in printed if one["match"]["labels"] != {"app": ["noise"]}]
            rules = [one | {"name": f"{number}/{one['name']}"} for one in ours] + rules
            rig.configure(*rules)
            if (left := causes(rig)) == [("limited", "cpu-limit")]:
                break
        assert left == [("limited", "cpu-limit")]
        after = symptoms(rig)
    finally:
        rig.node.run("systemctl stop reclaim")

    # The same labels match the rule, and a start-up quota acts only from a start.
    again = pod("again", then=START, **SMALL)
    again["metadata"]["labels"] = {"app": "slow"}
    rig.run(again)
    folder = rig.folder("again")
    rig.node.wait(lambda: rig.stat(folder, "cpu.stat", "usage_usec") >= 5_000_000, "its start-up", timeout=60)
    after["slow"] = rig.stat(folder, "cpu.stat", "nr_throttled")
    print(f"before: {before}, after: {after}")
    assert [name for name in before if not after[name] <= 0.2 * before[name] > 0] == []
