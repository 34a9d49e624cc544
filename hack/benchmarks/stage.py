"""A stand-in node with its containers, and the processes that are measured on it."""

import asyncio
import json
import socket
import struct
import sys
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import cycle, islice
from pathlib import Path
from subprocess import DEVNULL

import grpc
import yaml

from benchmarks.tree import BenchTree
from tests.support.process import environment, free_port
from tests.support.standins.api import FakeApi
from tests.support.standins.containerd import UNLIMITED_MESSAGES
from tests.support.standins.kubelet import Kubelet
from tests.support.standins.protos import cri
from tests.support.waiting import eventually

_RULES = [
    {"match": {"labels": {"bench": "set"}}, "cpuset": "2-61", "cpuQuota": "1500m", "memoryMin": "1Mi"},
    {"match": {"labels": {"bench": "exclusive"}}, "cpuset": "exclusive"},
]
_PER_POD = 2
# What each container of a pod of that QoS class states.
_CLASSES = {"guaranteed": {"cpu": 2000, "memory": 64}, "burstable": {"cpu": 100, "limit": 2000}, "besteffort": {}}
_IMAGE = "sha256:" + "5a" * 32


class Target:
    """A CRI socket. Its calls block, which keeps the client's own share of each timing small and even."""

    def __init__(self, name, path):
        self.name, self.path = name, path
        options = (*UNLIMITED_MESSAGES, ("grpc.default_authority", "localhost"))
        self.channel = grpc.insecure_channel(f"unix:{path}", options)

    def timed(self, method, data=b""):
        call = self.channel.unary_unary(f"/runtime.v1.RuntimeService/{method}")
        began = time.perf_counter()
        reply = call(data, timeout=120, wait_for_ready=True)
        return time.perf_counter() - began, reply


def listener(path):
    """The pid of whoever listens there, or 0."""
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(str(path)):
            return 0
        return struct.unpack("3i", probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]


def cpu_seconds(pid):
    return time.clock_gettime(~pid << 3 | 2)  # clock_getcpuclockid(3)


def container_config(pod, name):
    """With the labels and annotations that kubelet gives every container, which are most of a list's bytes."""
    meta = pod.config.metadata
    labels = {"container.name": name, "pod.name": meta.name, "pod.namespace": meta.namespace, "pod.uid": meta.uid}
    annotations = {
        "container.hash": "9c4f21ab",
        "container.restartCount": "0",
        "container.terminationMessagePath": "/dev/termination-log",
        "container.terminationMessagePolicy": "File",
        "pod.terminationGracePeriod": "30",
    }
    return cri.ContainerConfig(
        image={"image": _IMAGE},
        envs=[{"key": f"SERVICE_{number}_PORT", "value": b"tcp://10.96.0.1:443"} for number in range(20)],
        labels={f"io.kubernetes.{key}": value for key, value in labels.items()},
        annotations={f"io.kubernetes.{key}": value for key, value in annotations.items()},
    )


class Stage:
    def __init__(self, stack, frontend, runtime_socket, checkout, gpus):
        self._stack, self.frontend, self._checkout = stack, frontend, checkout
        # In memory, as sysfs, the cgroups and /run are.
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rh-", dir="/dev/shm")))
        self.tree = BenchTree(self.folder / "host", gpus)
        self.runtime_socket = runtime_socket or self.folder / "containerd.sock"
        self.direct = Target("direct", self.runtime_socket)
        self.ours = Target("runtimehook", self.folder / "cri.sock") if frontend == "proxy" else self.direct
        self.daemon, self.port = None, free_port()
        self.api = None
        self.listed_after = 0  # seconds from the daemon's start until it knew every container

    async def spawn(self, *arguments, **options):
        process = await asyncio.create_subprocess_exec(sys.executable, "-m", *map(str, arguments), **options)
        self._stack.push_async_callback(_end, process)
        return process

    async def start_daemon(self):
        """Returns the seconds until it answers a call, or under NRI has listed the runtime and registered."""
        paths = {"CONFIG": "config.yaml", "STATE_DIR": "state", "HOST_ROOT": "host", "LISTEN": "cri.sock"}
        paths = {key: self.folder / name for key, name in paths.items()}
        paths |= {"RUNTIME_ENDPOINT": self.runtime_socket, "NRI_SOCKET": self.runtime_socket.with_name("nri.sock")}
        if self.api:
            paths |= {"KUBECONFIG": self.api.kubeconfig, "NODE_NAME": "node"}
        if self.daemon:
            await _end(self.daemon)
        log, began = self.folder / "log", time.perf_counter()
        with log.open("w") as out:
            command = ("runtimehook", self.frontend, "--metrics-address", f"127.0.0.1:{self.port}")
            self.daemon = await self.spawn(
                *command, env=environment(paths), stdout=DEVNULL, stderr=out, cwd=self._checkout
            )
        if self.frontend == "proxy":
            await eventually(lambda: listener(self.ours.path))
            Target("first", self.ours.path).timed("Version")
        else:
            self.direct.timed("Registered")
        serving = time.perf_counter() - began
        await eventually(lambda: log.read_text(), contains="in step with the runtime", timeout=120)
        self.listed_after = time.perf_counter() - began
        return serving

    async def relay(self):
        target = Target("bare relay", self.folder / "relay.sock")
        await self.spawn("benchmarks.relay", target.path, self.runtime_socket)
        return target

    def kubelet(self, target):
        kubelet = Kubelet(target.path, lambda path, _: self.tree.make(path), "cgroupfs")
        self._stack.push_async_callback(kubelet.channel.close)
        return kubelet

    async def at_rest(self, quiet=0.3, share=1 / 15):
        """Waits until the daemon has done its background work, and uses no more than this share of a core."""
        before = -1
        while (spent := cpu_seconds(self.daemon.pid)) - before > quiet * share:
            before = spent
            await asyncio.sleep(quiet)

    async def populate(self, count, label, per_pod=_PER_POD, mixed=False, **details):
        """The pods are Guaranteed, or with `mixed` of each QoS class in turn."""
        kubelet = self.kubelet(self.ours)
        for qos in islice(cycle(_CLASSES if mixed else ["guaranteed"]), count // per_pod):
            pod_name = f"app-{time.time_ns()}"
            if self.api:
                self.api.add(pod_name, labels={"bench": label})
                self.api.pods[pod_name]["spec"]["containers"] = [{"name": f"c{n}"} for n in range(per_pod)]
                self.api.changed(self.api.pods[pod_name], "ADDED")
            pod = await kubelet.pod(pod_name, qos=qos, labels={"bench": label}, **details)
            for name in map("c{}".format, range(per_pod)):
                await kubelet.run(pod, name, config=container_config(pod, name), **_CLASSES[qos])

    def control(self, method, seconds):
        self.direct.timed(method, cri.Id(id=str(seconds)).SerializeToString())

    def cpusets(self):
        return json.loads(cri.Id.FromString(self.direct.timed("Cpusets")[1]).id)

    def measured(self):
        return json.loads(cri.Id.FromString(self.direct.timed("Measured")[1]).id)


@asynccontextmanager
async def staged(
    frontend,
    containers,
    label="set",
    runtime_socket=None,
    checkout=None,
    other_rules=0,
    daemon=True,
    api=False,
    pools=False,
    mixed=False,
    gpus=0,
):
    """With the label `set`, every container has a cpuset, a quota and memory.min."""
    async with AsyncExitStack() as stack:
        stage = Stage(stack, frontend, runtime_socket, checkout, gpus)
        others = [{"match": {"namespaces": [f"team-{number}"]}, "cpuBurst": "10%"} for number in range(other_rules)]
        config = {"rules": [*others, *_RULES]}
        if pools:
            config["pools"] = {"batch": {"size": "75%", "elastic": {}}}
            config["rules"].append({"match": {"labels": {"bench": "batch"}}, "cpuset": "pool:batch"})
        if api:
            stage.api = await FakeApi(stage.folder / "kubeconfig").start()
            stack.callback(stage.api.stop)
            config["cluster"] = dict.fromkeys(("watchPods", "advertise", "conditions"), True)
        (stage.folder / "config.yaml").write_text(yaml.safe_dump(config))
        await stage.spawn("benchmarks.runtime", stage.tree.root, stage.runtime_socket, gpus)
        await eventually(lambda: listener(stage.runtime_socket))
        if gpus:
            stage.tree.run_kubelet()  # or the daemon would search for it before each grant
        if daemon:
            await stage.start_daemon()
        await stage.populate(containers, label, per_pod=1 if api else _PER_POD, mixed=mixed)
        yield stage


async def _end(process):
    if process.returncode is None:
        process.kill()
    await process.wait()
