"""The table and the chart of `hack/bench effect`. Each figure is the median of the runs, with their range."""

import os
from statistics import median

from testnode import RECIPES

from benchmarks.effect.servers import CASES, DEFAULT, SETTINGS

_COUNTS = {"throttled": "Throttled periods", "switches": "Involuntary context switches", "waited": "Run-queue wait, ms"}
_LATENCIES = {"median": "Median latency, against the default", "p99": "p99 latency, against the default"}


def spread(values, form="{:,.0f}"):
    return f"{form.format(median(values))} ({form.format(min(values))} to {form.format(max(values))})"


def ratios(setups, setup, key, against=DEFAULT):
    """Both sides of each ratio come from the same run."""
    if setup == against or key not in setups[setup][0]:
        return ""
    return spread([one[key] / base[key] for one, base in zip(setups[setup], setups[against], strict=True)], "{:.2f}")


def table(results, cores=None):
    # With more CPUs in the guest than cores in the machine, a latency would measure the machine's scheduler.
    latencies = _LATENCIES if (cores or len(os.sched_getaffinity(0))) >= RECIPES["small"].cpus else {}
    rows = [("Program", "Set-up", *_COUNTS.values(), *latencies.values())]
    for name, setups in results.items():
        for setup, runs in setups.items():
            counts = (spread([run[key] for run in runs]) for key in _COUNTS)
            who = name * (setup == DEFAULT), f"`{setup}`" if setup in SETTINGS else setup
            rows.append((*who, *counts, *(ratios(setups, setup, key) for key in latencies)))
    return markdown(rows)


def markdown(rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], ("---",) * len(rows[0]), *rows[1:]))


def draw(results, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "effect"})
    figure, panels = plt.subplots(2, 2, figsize=(9.5, 4.2), height_ratios=(4, 3), layout="constrained")
    for panel, (name, setups) in zip(panels.flat, results.items(), strict=True):
        key = "waited" if CASES[name].busy else "throttled"
        series = {setup: [run[key] for run in runs] for setup, runs in setups.items()}
        for setup, values in series.items():
            middle = median(values)
            reach = [[middle - min(values)], [max(values) - middle]]
            bar = panel.barh(setup, middle, xerr=reach, color="#0072b2" if setup in SETTINGS else "#999999", capsize=3)
            panel.bar_label(bar, [f"{middle:,.0f}"], padding=4)
        panel.set_title(f"{name}\n{_COUNTS[key]} (less is better)", loc="left", size=9)
        panel.set(xticks=[], xlim=(0, max(1, *map(max, series.values())) * 1.2))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.invert_yaxis()
    figure.savefig(
        path, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")) if path.suffix == ".svg" else None
    )
