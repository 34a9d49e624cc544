"""Runs in the guest: loads the server or fills the node, and prints what the kernel counted meanwhile.

The argument is a JSON object with the keyword arguments of `main`.
"""

import json
import os
import signal
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

LIMIT = "50000 "


def counted(folder, key):
    return int(dict(map(str.split, Path(folder, "cpu.stat").read_text().splitlines()))[key])


@contextmanager
def busy_loops(folder):
    """Yields a function that lets one loop for each CPU run in that cgroup, and returns their process ids."""

    def release():
        for process in loops:
            process.send_signal(signal.SIGCONT)
        return [process.pid for process in loops]

    with ExitStack() as stack:
        script, loops = f"echo $$ >{folder}/cgroup.procs; kill -STOP $$; while :; do :; done", []
        for _ in range(os.cpu_count()):
            loops.append(stack.enter_context(subprocess.Popen(["sh", "-c", script])))
            stack.callback(loops[-1].kill)
            os.waitpid(loops[-1].pid, os.WUNTRACED)
        yield release


def spiky(server, seconds, spike, seed):
    """The client stands for another machine, so nothing may make it wait for a CPU."""
    # The pod's cgroup has a quota and a period of its own, and the container's counter misses what that throttles.
    levels = {"throttled": server, "pod_throttled": Path(server).parent}
    before = {key: counted(folder, "nr_throttled") for key, folder in levels.items()}
    output = subprocess.check_output(["chrt", "--fifo", "1", "/opt/fanout", "ask", *map(str, (seconds, spike, seed))])
    percentiles = statistics.quantiles(map(float, output.split()), n=100, method="inclusive")
    periods = {key: counted(folder, "nr_throttled") - before[key] for key, folder in levels.items()}
    return {"median": percentiles[49], "p99": percentiles[98], **periods}


def full(server, neighbour, seconds):
    def read():
        waited = sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) for pid in neighbours)
        return time.monotonic(), counted(server, "usage_usec") / 1e6, waited / 1e9

    with busy_loops(neighbour) as fill, busy_loops(server) as run_away:
        neighbours = fill()
        run_away()
        time.sleep(2)
        before = read()
        time.sleep(seconds / 2)
        elapsed, used, waited = (now - earlier for now, earlier in zip(read(), before, strict=True))
    return {"used": used / elapsed, "waited": waited / elapsed}


def seconds_to_take_back(server, neighbour, runs_away):
    def wait_until(has_limit, interval):
        began = time.monotonic()
        while Path(server, "cpu.max").read_text().startswith(LIMIT) != has_limit:
            assert time.monotonic() - began < 90, f"cpu.max of {server} has not changed"
            time.sleep(interval)
        return time.monotonic() - began

    with busy_loops(neighbour) as fill, busy_loops(server) as run_away:
        wait_until(False, 0.5)
        if runs_away:
            run_away()
        time.sleep(2)
        wait_until(False, 0.1)  # The node's own services can fill it for a moment.
        fill()
        return wait_until(True, 0.02)


def main(case, seed, seconds, server, neighbour):
    # This process must read the clock on time on a full node. Its children are scheduled as usual.
    os.sched_setscheduler(0, os.SCHED_FIFO | os.SCHED_RESET_ON_FORK, os.sched_param(1))
    if case == "full":
        return full(server, neighbour, seconds)
    if case == "filling":
        return {name: seconds_to_take_back(server, neighbour, name == "runaway") for name in ("idle", "runaway")}
    time.sleep(1)  # Starting this script was load too.
    return spiky(server, seconds, case, seed)


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))
