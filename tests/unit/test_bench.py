import subprocess
import sys
from pathlib import Path


def test_the_benchmark_still_runs():
    """At a size that says nothing of speed."""
    command = [
        sys.executable,
        "-m",
        "tests.bench",
        "calls",
        "plain",
        "grant",
        "devices",
        "allocation",
        "--containers",
        "4",
        "--rounds",
        "3",
    ]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("runtime updates | 0 |") == 2
    assert done.stdout.count("NRI create that asks for nothing") == 2
    assert "with a GPU / with no device" in done.stdout
    assert "One allocation" in done.stdout.splitlines()[-1]
