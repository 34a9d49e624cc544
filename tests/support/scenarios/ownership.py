"""What the tests of marks share."""

import posixpath

from runtimehook.clients.cri import Runtime
from runtimehook.clients.endpoint import dial
from runtimehook.engine.give_back import give_back

POOL = "0-1,4-7"


async def run(world, name, cpu=0, qos="guaranteed", **details):
    pod = await world.kubelet.pod(name, qos=qos, cpu=cpu, **details)
    container = await world.kubelet.run(pod, cpu=cpu, memory=256)
    await world.settle()
    return pod, container


async def grant(world, cpus=2):
    return await run(world, "owner", cpus * 1000, ask={"cpuset": "exclusive"})


def cgroup(world, container):
    return world.runtime.containers[container].cgroup


def class_of(pod):
    return posixpath.dirname(pod.cgroup)


async def uninstall(world):
    await world.stop_daemon()
    async with dial(world.runtime.socket) as channel:
        left, to_restart = await give_back(world.host(), Runtime(channel), world.store)
    return left + to_restart
