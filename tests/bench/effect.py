"""What one small server gains on the real node, beside a batch pod and busy host processes."""

import json
from pathlib import Path
from typing import NamedTuple

from testnode.machine import has_kvm

from tests.node.rig import Lab, Setup, pod, rule

# Each request costs 70 ms of the server's own CPU time, by the kernel's count. Its file is its page cache.
_START = "dd if=/dev/zero of=/tmp/data bs=1M count=64 conv=fsync; mkfifo /tmp/in /tmp/out"
_SERVER = """exec 3<>/tmp/in 4<>/tmp/out
while read <&3; do
    read now _ </proc/self/schedstat; end=$((now + 70000000))
    while [ $now -lt $end ]; do read now _ </proc/self/schedstat; done; echo >&4
done"""
_BATCH = "for n in 1 2 3 4 5 6 7 8; do while :; do :; done & done; wait"
_PROTECTED = {"memoryMin": "100%"}
_ELASTIC = {"batch": {"size": "75%", "elastic": {}}}
_STATIC = {"cpuManagerPolicy": "static", "reservedSystemCPUs": "0-1"}


class Scenario(NamedTuple):
    cpu: str  # the server's request and limit
    settings: dict | None = None  # None: runtimehook asks for nothing
    pools: dict | None = None
    kubelet: dict | None = None


SCENARIOS = {
    "kubelet's default": Scenario("500m"),
    "burst": Scenario("500m", {"cpuBurst": "100%"}),
    "elastic": Scenario("500m", {"cpuBurst": "100%"}, _ELASTIC),
    "exclusive": Scenario("1", {"cpuset": "exclusive"}),
    "isolated": Scenario("1", {"cpuset": "exclusive", "cpuIsolation": "host"}),
    "kubelet's static policy": Scenario("1", kubelet=_STATIC),
}
COLUMNS = {
    "throttled": "Throttled periods",
    "switches": "Involuntary context switches",
    "waited": "Run-queue wait, ms",
    "interrupts": "Device interrupts on its CPUs",
    "cache": "Page cache kept, MiB",
    "batch": "CPUs that batch got",
}
_LATENCIES = {"p50": "Median latency, ms", "p99": "p99 latency, ms"}


def _measure(rig, name, scenario, requests):
    rules = [] if scenario.settings is None else [rule(name, **scenario.settings, **_PROTECTED)]
    rig.configure(*rules, *[rule("batch", cpuset="pool:batch")] * bool(scenario.pools), pools=scenario.pools)
    if scenario.kubelet:
        rig.node.run("systemctl stop kubelet; rm -f /var/lib/kubelet/cpu_manager_state")
        rig.node.start_kubelet(config=scenario.kubelet)
    rig.run(pod(name, script=_START, then=_SERVER, limits={"cpu": scenario.cpu, "memory": "128Mi"}))
    if scenario.kubelet:
        rig.expect(rig.folder("batch"), "cpuset.cpus.effective", "0-1,3-7")
    arguments = f"{rig.pid(name)} {rig.folder(name)} {rig.folder('batch')} {requests}"
    script = Path(__file__).with_name("effect_guest.py").read_text()
    found = json.loads(rig.node.run(f"python3 -S - {arguments}", input=script, timeout=900))
    rig.node.remove_pod(name)
    rig.node.wait(lambda: all(one.state for one in rig.sandboxes(name)), "the server to end")
    return found


def measure(requests):
    """Yields each scenario's name and figures."""
    lab = Lab()
    try:
        rig = lab.rig(Setup("stable", False, "nri"))
        rig.run(pod("batch", then=f"until [ -e /tmp/go ]; do sleep 1; done; {_BATCH}"))
        # It runs only while the server is measured. runc may thaw a container's own cgroup, so its pod is frozen.
        rig.node.run(f"echo 1 >{rig.folder('batch')}/../cgroup.freeze; touch /proc/{rig.pid('batch')}/root/tmp/go")
        for number, (name, scenario) in enumerate(SCENARIOS.items()):
            yield name, _measure(rig, f"server{number}", scenario, requests)
    finally:
        lab.close()


def text(key, value):
    return f"{value:.1f}" if key == "batch" else f"{value:,.0f}"


def report(requests, chart):
    columns, results = COLUMNS | (_LATENCIES if has_kvm() else {}), {}
    print(f"| | CPU limit | {' | '.join(columns.values())} |\n{'|---' * (len(columns) + 2)}|")
    for name, found in measure(requests):
        results[name] = found
        print(
            f"| {name} | {SCENARIOS[name].cpu} | {' | '.join(text(key, found[key]) for key in columns)} |", flush=True
        )
    ratio = results["isolated"]["switches"] / results["kubelet's static policy"]["switches"]
    print(f"\nInvoluntary context switches, isolated / static policy: {ratio:.2f} (target: at most 0.1)")
    if chart:
        draw(results, chart)


def draw(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "effect"})
    figure, panels = plt.subplots(2, 3, figsize=(9.5, 4.6), sharey=True, layout="constrained")
    names = sorted(results, key=lambda name: (SCENARIOS[name].cpu == "1", SCENARIOS[name].settings is not None))
    colours = ["#999999" if SCENARIOS[name].settings is None else "#0072b2" for name in names]
    labels = [f"{name} ({SCENARIOS[name].cpu.replace('1', '1 CPU')})" for name in names]
    for panel, (key, title) in zip(panels.flat, COLUMNS.items(), strict=True):
        values = [results[name][key] for name in names]
        panel.bar_label(panel.barh(labels, values, color=colours), [text(key, one) for one in values], padding=3)
        panel.set_title(f"{title}\n({'more' if key in ('cache', 'batch') else 'less'} is better)", loc="left", size=9)
        panel.set(xticks=[], xlim=(0, max(*values, 1) * 1.25))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0, 0].invert_yaxis()
    figure.savefig(
        path, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")) if path.suffix == ".svg" else None
    )
