"""A world that a synchronous test drives one step at a time, with a clock that it can move and a disk that can fill."""

import asyncio
import errno
import uuid
from contextlib import suppress

import grpc
import pytest

from runtimehook.store import records
from tests.support import promises
from tests.support.clock import Clock
from tests.support.promises import Kernel, containers_of
from tests.support.standins.containerd import RUNNING
from tests.support.standins.tree import write_tree
from tests.support.world import World


class SteppedNode:
    def __init__(self, frontend):
        super().__init__()
        self.patch = pytest.MonkeyPatch()
        self.clock, self.runner = Clock(self.patch), asyncio.Runner(loop_factory=asyncio.SelectorEventLoop)
        self.world = World(frontend, api=True, cores=4, partitions=True)
        self.world.write_config(*promises.RULES, **promises.CONFIG)
        write_tree(self.world.tree.root, promises.MASKS)
        self.witnesses, self.pods, self.serial, self.delayed = [], [], 0, []
        self.disk_full = self.records_behind = self.records_lost = False
        self.idle_ticks = 0
        self.count_idle_time(0)
        self.patch.setattr(records, "atomic_save", self.on_a_disk_that_fills(records.atomic_save))
        self.do(self.world.open())

    def on_a_disk_that_fills(self, save):
        def save_or_fail(*arguments, **options):
            if self.disk_full:
                raise OSError(errno.ENOSPC, "No space left on device")
            return save(*arguments, **options)

        return save_or_fail

    def count_idle_time(self, ticks):
        """Every CPU is busy for as long as these counters stand still."""
        self.idle_ticks += ticks
        total = f"cpu  0 0 0 {self.idle_ticks * len(promises.EVERYTHING)} 0"
        rows = (f"cpu{cpu} 0 0 0 {self.idle_ticks} 0" for cpu in promises.EVERYTHING)
        write_tree(self.world.tree.root, {"proc/stat": "\n".join((total, *rows))})

    def do(self, coroutine):
        """Runs a step. A step that waits for delayed writes gets them, the latest first."""

        async def step():
            task = asyncio.ensure_future(coroutine)
            async with asyncio.timeout(30):
                while not (await asyncio.wait([task], timeout=0.02))[0]:
                    if self.delayed:
                        self.delayed.pop().open()
            with suppress(grpc.aio.AioRpcError):
                return task.result()

        return self.runner.run(step())

    def wait(self, seconds):
        """Moves the clock once no call is under way, and lets the daemon do whatever its timers begin."""
        self.do(self.world.settle())
        self.clock.advance(seconds)
        self.do(asyncio.sleep(0.002))
        self.do(self.world.settle())

    def kernel(self):
        return Kernel(self.world, self.witnesses + self.pods, self.records_lost)

    def of(self, *kinds):
        return [pod for pod in self.pods if pod.kind in kinds or not kinds]

    def boxes(self, pod, *states):
        return containers_of(self.world, pod, *states)

    def publish(self, pod, event="MODIFIED"):
        ready = [box.id for box in self.boxes(pod, RUNNING) if box.id in pod.ready] if pod.ready else []
        statuses = [{"name": "main", "ready": True, "containerID": f"containerd://{one}"} for one in ready]
        uid = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{pod.kind}/{pod.name}"))
        api, status = self.world.api, {"containerStatuses": statuses}
        api.add(pod.name, status=status, namespace=pod.kind, uid=uid, labels={"tier": pod.tier})
        amounts = {"resources": {"requests": {"cpu": str(pod.cpus)}, "limits": {"cpu": str(pod.cpus)}}}
        whole, each = (amounts, {}) if pod.kind == "pod-level" else ({}, amounts)
        api.pods[pod.name]["spec"] = {"containers": [{"name": name, **each} for name in pod.names], **whole}
        api.changed(api.pods[pod.name], event)

    def make_sandbox(self, pod):
        self.serial += 1
        self.pods.append(pod)
        details = {"ask": {"cpuset": "6-7"} if pod.kind == "listed" else {}, "labels": {"tier": pod.tier}}
        made = self.world.kubelet.pod(pod.name, pod.kind, cpu=pod.cpus * 1000, attempt=self.serial, **details)
        pod.sandbox = self.do(made)

    def close(self):
        self.do(self.world.close())
        self.runner.close()
        self.patch.undo()
