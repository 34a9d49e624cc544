"""Runs in the guest: sends the server its requests beside busy host processes, and prints what the kernel counted.

Arguments: the server's pid, its cgroup folder, the batch container's folder, and how many requests to send.
"""

import json
import mmap
import os
import subprocess
import sys
import time
from pathlib import Path

EVERY = 0.25
BUSY = ["sh", "-c", "while :; do :; done"]
READER = ["sh", "-c", "while :; do dd if=/dev/nvme0n1 of=/dev/null bs=64k count=2000 iflag=direct status=none; done"]


def table(path):
    return {row[0].rstrip(":"): row[1] for row in map(str.split, Path(path).read_text().splitlines()) if row[1:]}


def counts(pid, own, batch):
    rows = [line.split() for line in Path("/proc/interrupts").read_text().splitlines()[1:]]
    return {
        "throttled": int(table(f"{own}/cpu.stat")["nr_throttled"]),
        "switches": int(table(f"/proc/{pid}/status")["nonvoluntary_ctxt_switches"]),
        "waited": int(Path(f"/proc/{pid}/schedstat").read_text().split()[1]) / 1e6,
        "interrupts": sum(
            int(row[1 + cpu]) for row in rows if row[0][0].isdigit() for cpu in os.sched_getaffinity(pid)
        ),
        "batch": int(table(f"{batch}/cpu.stat")["usage_usec"]) / 1e6,
        "seconds": time.monotonic(),
    }


def serve(pid, requests):
    """A request's latency counts from when it was due, so a slow answer costs those behind it too."""
    with open(f"/proc/{pid}/root/tmp/in", "wb", 0) as ask, open(f"/proc/{pid}/root/tmp/out", "rb", 0) as answer:
        began = time.monotonic()
        for number in range(requests):
            due = began + number * EVERY
            time.sleep(max(due - time.monotonic(), 0))
            ask.write(b"\n")
            answer.read(1)
            yield (time.monotonic() - due) * 1e3


def press():
    """Takes memory until the kernel kills the taker."""
    if not (child := os.fork()):
        Path("/proc/self/oom_score_adj").write_text("1000")
        hoard = []
        while True:
            hoard.append(mmap.mmap(-1, 16 << 20, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE))
    os.waitpid(child, 0)


def main(pid, own, batch, requests):
    noise = [subprocess.Popen(command, start_new_session=True) for command in (BUSY, BUSY, READER)]
    Path(batch, "../cgroup.freeze").write_text("0")
    try:
        list(serve(pid, 12))
        before, latencies = counts(pid, own, batch), sorted(serve(pid, requests))
        found = {key: value - before[key] for key, value in counts(pid, own, batch).items()}
    finally:
        Path(batch, "../cgroup.freeze").write_text("1")
        for process in noise:
            os.killpg(process.pid, 9)
    press()
    found |= {"batch": found["batch"] / found["seconds"], "cache": int(table(f"{own}/memory.stat")["file"]) / 2**20}
    return found | {"p50": latencies[requests // 2], "p99": latencies[requests * 99 // 100]}


if __name__ == "__main__":
    print(json.dumps(main(int(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]))))
