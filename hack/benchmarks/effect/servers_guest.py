"""Runs in the guest: drives one server with its own benchmark, and prints what the kernel counted meanwhile.

The argument is a JSON object with the keyword arguments of `main`.
"""

import csv
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

BUSY = "while :; do :; done"
READER = "while :; do dd if=/dev/nvme0n1 of=/dev/null bs=64k count=2000 iflag=direct status=none; done"
CLIENTS = 2


def table(path):
    return {row[0].rstrip(":"): row[1] for row in map(str.split, Path(path).read_text().splitlines()) if row[1:]}


def client(pid, command):
    """Runs a program of the server's image. It stands for another machine, so nothing may make it wait for a CPU."""
    prefix = f"taskset --cpu-list 0 chrt --fifo 1 chroot /proc/{pid}/root"
    return subprocess.check_output(f"{prefix} {command}".split(), text=True)


def postgresql(pid, operations, seconds):
    """With --rate, a transaction's latency counts from when it was due. The seed gives each run the same arrivals."""
    flags = f"--client {CLIENTS} --transactions {operations // CLIENTS} --rate {operations / seconds} --random-seed 1"
    flags += " --no-vacuum --log --log-prefix /tmp/latency --host 127.0.0.1 --username nobody postgres"
    client(pid, f"/usr/lib/postgresql/17/bin/pgbench {flags}")
    [log] = Path(f"/proc/{pid}/root/tmp").glob("latency.*")
    percentiles = statistics.quantiles((int(line.split()[2]) for line in log.read_text().splitlines()), n=100)
    log.unlink()
    return {"median": percentiles[49] / 1e3, "p99": percentiles[98] / 1e3}


def redis(pid, operations, seconds):
    [row] = csv.DictReader(
        client(pid, f"/usr/bin/redis-benchmark -t set -n {operations} -c {CLIENTS} --csv").splitlines()
    )
    return {"median": float(row["p50_latency_ms"]), "p99": float(row["p99_latency_ms"])}


def jvm(pid, operations, seconds):
    """The container waits on this pipe, so that the runtime's own work is no part of the start."""
    began = time.monotonic()
    Path(f"/proc/{pid}/root/tmp/go").write_text("\n")
    while time.monotonic() - began < 300:
        with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", 8000)) as connection:
            connection.sendall(b"HEAD / HTTP/1.0\r\n\r\n")
            assert b" 200 " in connection.recv(100)
            return {"median": (time.monotonic() - began) * 1e3}
        time.sleep(0.05)
    raise TimeoutError("the JVM did not serve")


def threads(folder):
    """Each thread's involuntary context switches, and its wait on a run queue in milliseconds."""
    found = {}
    for thread in Path(folder, "cgroup.threads").read_text().split():
        with suppress(FileNotFoundError, ProcessLookupError):
            switches = int(table(f"/proc/{thread}/status")["nonvoluntary_ctxt_switches"])
            found[thread] = switches, int(Path(f"/proc/{thread}/schedstat").read_text().split()[1]) / 1e6
    return found


@contextmanager
def neighbours(batch):
    """Two busy loops in the batch pod's container, and on the host one busy loop and one reader of the disk."""
    with ExitStack() as stack:
        for script in (*[f"echo $$ >{batch}/cgroup.procs; {BUSY}"] * 2, BUSY, READER):
            process = stack.enter_context(subprocess.Popen(["sh", "-c", script], start_new_session=True))
            stack.callback(os.killpg, process.pid, 9)
        time.sleep(1)
        yield


def main(program, pid, folder, operations, seconds, batch=None):
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        if batch:
            stack.enter_context(neighbours(batch))
        os.sched_setaffinity(0, {0})  # This process must not be one more neighbour on the server's CPU.
        before, first, last = table(f"{folder}/cpu.stat"), threads(folder), {}
        run = pool.submit({"postgresql": postgresql, "redis": redis, "jvm": jvm}[program], pid, operations, seconds)
        # A thread's counts go with it, and PostgreSQL's backends end with their client. So they are read as it runs.
        while not run.done():
            wait([run], 0.5)
            last |= threads(folder)
        after = table(f"{folder}/cpu.stat")
    switches, waited = (sum(now[n] - first.get(key, (0, 0))[n] for key, now in last.items()) for n in (0, 1))
    throttled, used = (int(after[key]) - int(before[key]) for key in ("nr_throttled", "usage_usec"))
    return run.result() | {"throttled": throttled, "switches": switches, "waited": waited, "used": used / 1e6}


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))
