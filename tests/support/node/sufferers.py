"""Workloads that suffer in each way, for the test cluster. Their CPU time is taken from the kernel's count."""

import yaml

from tests.support import PROJECT
from tests.support.node.workloads import busybox, in_namespace, workload

SPIN = "while :; do :; done"
# `rest` waits on a pipe, because starting `sleep` would cost CPU time too.
_FUNCTIONS = """mkfifo /tmp/never; exec 3<>/tmp/never
rest() { read -t $1 nothing <&3; true; }
until_used() { while read key used </sys/fs/cgroup/cpu.stat; [ $used -lt $1 ]; do :; done; }
in_ms() { read key used </sys/fs/cgroup/cpu.stat; end=$((used + $1 * 1000)); }
work() { in_ms $1; until_used $end; }
"""
_CACHE = "dd if=/dev/zero of=/tmp/data bs=1M count=32 conv=fsync; while sleep 1; do cat /tmp/data >/dev/null; done"
_FAN_OUT = """for n in 1 2 3 4 5 6 7 8; do
    mkfifo /tmp/$n; (exec 4<>/tmp/$n; while read end <&4; do until_used $end; done) &
done
while rest 2; do in_ms 120; for n in 1 2 3 4 5 6 7 8; do echo $end >/tmp/$n; done; done"""
_WRITER = "while :; do dd if=/dev/zero of=/tmp/log bs=4k count=4 oflag=direct conv=notrunc,fsync status=none; done"
_DISK_HOG = "while :; do dd if=/dev/zero of=/tmp/data bs=8M count=16 oflag=direct conv=notrunc status=none; done"
_SERVE = "exec httpd -f -p 8080"


def deployment(name, script, cpu=None, requests=None, memory="128Mi", on_cpu=None, **container):
    """Without `requests` it is Guaranteed. `on_cpu` keeps it to one CPU, so that the emulator has room for the rest."""
    limits = {"memory": memory} | ({"cpu": cpu} if cpu else {})
    pinning = "" if on_cpu is None else f"taskset -p {1 << on_cpu:x} 1 || exit; "
    spec = busybox(_FUNCTIONS + pinning + script, limits=limits, requests=requests or {})
    spec["containers"][0] |= container
    return workload("Deployment", name, spec)


def neighbour(manifest):
    """It is in another namespace, and wants no advice."""
    manifest["spec"]["template"]["metadata"]["annotations"] = {"runtimehook.io/advise": "false"}
    return in_namespace("kube-public", manifest)


def bursty():
    return yaml.safe_load((PROJECT / "examples/bursty.yaml").read_text())


def _probe(failures):
    return {"tcpSocket": {"port": 8080}, "periodSeconds": 2, "failureThreshold": failures}


def steady():
    """Those that can be older than the daemon."""
    return [
        bursty(),
        deployment("limited", SPIN, "200m"),
        deployment("crowded", "while rest 0.5; do work 150; done", "1", on_cpu=7),
        neighbour(deployment("noise", SPIN, "1", on_cpu=7)),
        deployment("cache", _CACHE, "2", requests={"cpu": "100m"}),
        deployment("healthy", "while rest 1; do work 10; done", "300m"),
        deployment("fan-out", _FAN_OUT, "200m"),
        deployment("writer", _WRITER, "1"),
        neighbour(deployment("hog", _DISK_HOG, "500m")),
    ]


def starting():
    """Those whose starts the daemon must see. At their limit, `slow` needs 25 s, and `booting` twice what it gets."""
    job = busybox(f"{_FUNCTIONS}work 3000; cat /sys/fs/cgroup/cpu.stat", limits={"cpu": "200m", "memory": "64Mi"})
    template = {"spec": workload("Job", "cron", job | {"restartPolicy": "Never"})["spec"]}
    schedule = {"schedule": "* * * * *", "concurrencyPolicy": "Forbid", "jobTemplate": template}
    return [
        deployment("slow", f"work 5000; {_SERVE}", "200m", startupProbe=_probe(100)),
        deployment("booting", f"work 12000; {_SERVE}", "200m", startupProbe=_probe(15)),
        deployment("oom", "rest 30; exec tail /dev/zero", "1", memory="32Mi"),
        deployment("frozen", "exec tail /dev/zero", "1", memory="256Mi"),
        {"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "cron"}, "spec": schedule},
    ]
