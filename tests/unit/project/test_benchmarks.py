import os
import subprocess
import sys

from benchmarks.effect import report
from benchmarks.effect.servers import DEFAULT

from tests.support import PROJECT


def test_the_benchmark_still_runs():
    """At a size that says nothing of speed."""
    command = [
        sys.executable,
        "-m",
        "benchmarks",
        "calls",
        "plain",
        "grant",
        "devices",
        "scrape",
        "allocation",
        "--containers",
        "4",
        "--rounds",
        "3",
    ]
    environment = os.environ | {"PYTHONPATH": str(PROJECT / "hack")}
    done = subprocess.run(command, cwd=PROJECT, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("runtime updates | 0 |") == 2
    assert done.stdout.count("NRI create that asks for nothing") == 3
    assert "with a GPU / with no device" in done.stdout
    assert "CPU time of a scrape of 4 containers" in done.stdout
    assert "One allocation" in done.stdout.splitlines()[-1]


def test_the_effect_table_pairs_each_run_with_its_own_default_and_shows_no_latency_from_too_few_cores():
    def runs(*latencies):
        return [{"throttled": n, "switches": 1, "waited": 1, "median": n, "p99": n} for n in latencies]

    results = {"Redis": {DEFAULT: runs(10, 40, 20), "cpuBurst: 100%": runs(20, 10, 30)}}
    counts = "|  | `cpuBurst: 100%` | 20 (10 to 30) | 1 (1 to 1) | 1 (1 to 1) |"
    assert report.table(results, cores=2).endswith(counts + " 1.50 (0.25 to 2.00) |" * 2)
    assert report.table(results, cores=1).endswith(counts)
