"""What the elastic quota gains on a quiet real node, and what it keeps on a full one."""

import json
import random
import shlex
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from testnode.host import call

from benchmarks.effect.report import markdown, ratios, spread
from benchmarks.effect.servers import DEFAULT
from tests.support.node.rig import container, pod, rule

CONTROL, ELASTIC, NO_LIMIT = "the same, as a control", "`elasticCpuQuota: 300%`", "`cpuQuota: none`"
WITH_BURST = f"{ELASTIC} and `cpuBurst: 100%`"
# Each set-up's settings, and the quota and the burst that the kernel must show before it is measured.
SETUPS = {
    DEFAULT: ({}, 50000, 0),
    CONTROL: ({}, 50000, 0),
    "`cpuBurst: 100%`": ({"cpuBurst": "100%"}, 50000, 50000),
    ELASTIC: ({"elasticCpuQuota": "300%"}, 150000, 0),
    NO_LIMIT: ({"cpuQuota": "none"}, "max", 0),
    WITH_BURST: ({"elasticCpuQuota": "300%", "cpuBurst": "100%"}, 150000, 50000),
}
_LIMIT, _SECONDS, _SPIKES = 0.5, 12, (6, 12, 20)
_FULL, _FILLING = "full", "filling"
_CASES = dict.fromkeys(_SPIKES, list(SETUPS)[:5]) | {_FULL: (DEFAULT, CONTROL, ELASTIC, NO_LIMIT)}
_CASES[_FILLING] = (ELASTIC, WITH_BURST)


def _start(rig):
    """Returns the cgroups of the server and of its neighbour."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("fanout.go")
        call("go", "build", "-o", f"{folder}/fanout", source, env={"CGO_ENABLED": "0"})
        rig.node.run("cat >/opt/fanout; chmod +x /opt/fanout", input=Path(folder, "fanout").read_bytes())
    mounts = [{"name": "program", "mountPath": "/fanout"}]
    server = pod("server", then="exec /fanout serve", limits={"cpu": "500m", "memory": "128Mi"}, volumeMounts=mounts)
    server["spec"]["volumes"] = [{"name": "program", "hostPath": {"path": "/opt/fanout"}}]
    rig.run(server, pod("neighbour", container(limits={"cpu": "2", "memory": "64Mi"}, requests={"cpu": "1"})))
    return {"server": rig.folder("server"), "neighbour": rig.folder("neighbour")}


def measure(rig, runs):
    """Returns each run's figures, by case and set-up. Each run takes the set-ups in a new order.

    Each run also has its own arrivals. A run's p99 is the end of its largest spike, so one seed would repeat one event.
    """
    folders, chance = _start(rig), random.Random(1)
    script, results = (
        Path(__file__).with_name("throttling_guest.py").read_text(),
        defaultdict(lambda: defaultdict(list)),
    )

    def drive(case, seed):
        arguments = shlex.quote(json.dumps({"case": case, "seed": seed, "seconds": _SECONDS, **folders}))
        return json.loads(rig.node.run(f"python3 -S - {arguments}", input=script, timeout=300))

    drive(_SPIKES[0], 0)  # The emulator translates the programs.
    for seed in range(1, runs + 1):
        for setup in chance.sample(list(SETUPS), len(SETUPS)):
            settings, quota, burst = SETUPS[setup]
            rig.configure(*[rule("server", **settings)] * bool(settings))
            for case in (case for case, setups in _CASES.items() if setup in setups):
                rig.expect(folders["server"], "cpu.max", f"{quota} 100000")
                rig.expect(folders["server"], "cpu.max.burst", str(burst))
                results[case][setup].append(found := drive(case, seed))
                print(json.dumps({"case": case, "setup": setup, **found}), file=sys.stderr, flush=True)
    return results


def tables(results):
    def column(case, setup, key, form="{:,.0f}", scale=1):
        return spread([run[key] / scale for run in results[case][setup]], form)

    quiet = [("Spikes", "Set-up", "Throttled periods", "The same of its pod", "Throttled periods, against the limit's")]
    quiet[0] += ("Median, against the limit's", "p99, against the limit's", "p99, against no limit's")
    for spike in _SPIKES:
        for setup in _CASES[spike]:
            against = [(DEFAULT, "throttled"), (DEFAULT, "median"), (DEFAULT, "p99"), (NO_LIMIT, "p99")]
            shares = (ratios(results[spike], setup, key, base) for base, key in against)
            periods = (column(spike, setup, key) for key in ("throttled", "pod_throttled"))
            quiet.append((f"{spike} requests" * (setup == DEFAULT), setup, *periods, *shares))
    full = [
        ("Set-up", "The runaway's CPU use, against its limit", "The neighbour's run-queue wait, against the default")
    ]
    full += [
        (setup, column(_FULL, setup, "used", "{:.2f}", _LIMIT), ratios(results[_FULL], setup, "waited"))
        for setup in _CASES[_FULL]
    ]
    filling = [("Set-up", "Seconds until an idle member has its limit", "The same for a runaway")]
    filling += [
        (setup, *(column(_FILLING, setup, key, "{:.2f}") for key in ("idle", "runaway"))) for setup in _CASES[_FILLING]
    ]
    return "\n\n".join(map(markdown, (quiet, full, filling)))
