"""The elastic quota's law on the traces, and what its controller costs."""

import asyncio
import os
import signal
import time
from contextlib import AsyncExitStack
from statistics import mean

import yaml

from benchmarks.loan_traces import LAWS, TRACES, replay
from benchmarks.measures import Row
from benchmarks.stage import cpu_seconds, staged
from tests.support.standins.counters import write_counters

_SEEDS = range(3)


def traces():
    totals = dict.fromkeys(LAWS, 0)
    for name, trace in TRACES.items():
        runs = {title: [replay(trace, law, seed) for seed in _SEEDS] for title, law in LAWS.items()}
        lost = {title: sum(one.lost for one in some) for title, some in runs.items()}
        totals = {title: totals[title] + lost[title] for title in LAWS}
        figure = "; ".join(
            f"{title} {lost[title]} of {sum(one.throttled for one in some)}, "
            f"{mean(one.buffer_free for one in some):.0%}, {max(one.most_writes_a_minute for one in some)}"
            for title, some in runs.items()
        )
        measure = f"{name}: lost of the throttled periods, buffer free, most writes a minute"
        yield Row(measure, figure, "Koordinator's lost periods", lost["elastic"] <= lost["Koordinator"])
    share = totals["elastic"] / totals["Koordinator"]
    yield Row("Lost periods in all, against Koordinator's", f"{share:.2f} ({totals})", "at most 0.5", share <= 0.5)


async def _keep_load(stages, idle):
    """Counts idle time as the kernel does."""
    began = time.monotonic()
    while True:
        ticks = (time.monotonic() - began) * 100 * idle
        rows = {" ": ticks * 64} | dict.fromkeys(range(64), ticks)
        text = "".join(f"cpu{cpu} 1 2 3 {count:09.0f} 0 6 7 0 0 0\n" for cpu, count in rows.items())
        for stage in stages:
            descriptor = os.open(stage.tree.root / "proc/stat", os.O_WRONLY | os.O_CREAT)
            os.write(descriptor, text.encode())  # in place, because the daemon keeps the file open
            os.close(descriptor)
        await asyncio.sleep(0.02)


async def cost(size, seconds):
    """Two daemons run side by side, and only one has the rule. Each has a grant, which makes a sample cost more."""
    rows = []
    async with AsyncExitStack() as stack:
        ours, control = stages = [await stack.enter_async_context(staged("nri", size, label="plain")) for _ in range(2)]
        for stage in stages:
            await stage.populate(1, "exclusive", per_pod=1)
            for folder in stage.tree.mount.rglob("*/"):
                write_counters(stage.tree, f"/{folder.relative_to(stage.tree.mount)}", {})
        config = yaml.safe_load((file := ours.folder / "config.yaml").read_text())
        config["rules"].append({"match": {"labels": {"bench": "plain"}}, "elasticCpuQuota": "300%"})
        file.write_text(yaml.safe_dump(config))
        ours.daemon.send_signal(signal.SIGHUP)
        for case, idle, target in (("quiet", 0.9, 0.002), ("full", 0, 0.015)):
            load = asyncio.create_task(_keep_load(stages, idle))
            await asyncio.sleep(size / 2.5)  # Each member's first report is written in this time.
            await ours.at_rest()
            quotas, before = _quotas(ours), [cpu_seconds(stage.daemon.pid) for stage in stages]
            await asyncio.sleep(seconds)
            share = (cpu_seconds(ours.daemon.pid) - before[0] - cpu_seconds(control.daemon.pid) + before[1]) / seconds
            load.cancel()
            lent = sum(text == "600000 100000" for _, text in quotas.values())
            written = sum(quotas[path] != now for path, now in _quotas(ours).items())
            figure = f"{share:.2%} of a core more, {lent} lent, {written} written"
            met = share <= target and not written and lent == size * bool(idle)
            rows.append(Row(f"The elastic quota of {size} members on a {case} node", figure, f"{target:.1%}", met))
    return rows


def _quotas(stage):
    return {path: (path.stat().st_mtime_ns, path.read_text().strip()) for path in stage.tree.mount.rglob("cpu.max")}
