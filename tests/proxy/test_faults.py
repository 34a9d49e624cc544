"""The proxy under load, and in front of a runtime that misbehaves."""

import asyncio
import random
import signal
import socket
import urllib.request

import grpc
import pytest

from runtimehook.engine.calls import Deadlines
from tests.support.process import footprint, free_port, started
from tests.support.standins.containerd import RUNNING
from tests.support.standins.protos import cri
from tests.support.waiting import eventually
from tests.support.world import Gate

RUNTIME = "/runtime.v1.RuntimeService/"
OWN_CALLS = ("ListContainers", "ListPodSandbox", "PodSandboxStatus", "ContainerStatus")


async def hang(*_):
    await asyncio.Event().wait()


def handle(world, name, behaviour):
    world.runtime.handlers[name] = grpc.unary_unary_rpc_method_handler(behaviour)


async def test_cancelled_streams_and_expired_deadlines_leave_memory_descriptors_and_tasks_flat(
    make_world, pytestconfig
):
    world, port, clients = await make_world(daemon=False), free_port(), 20
    channel = world.kubelet.channel

    async def events(*_):
        yield bytes(10_000)
        await hang()

    async def make_calls(count):
        for _ in range(count // 4):
            for name in ("GetContainerEvents", "Invented"):
                stream = channel.unary_stream(RUNTIME + name)(b"")
                await stream.read()
                stream.cancel()
            with pytest.raises(grpc.aio.AioRpcError, match=r"DEADLINE_EXCEEDED|CANCELLED"):
                await channel.unary_unary(RUNTIME + "ExecSync")(b"", timeout=0.02)
            await channel.unary_unary(RUNTIME + "Version")(b"")
            world.runtime.received.clear()

    def tasks():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as r:
            return float(next(line for line in r if line.startswith(b"runtimehook_tasks ")).split()[1])

    for name in ("GetContainerEvents", "Invented"):
        world.runtime.handlers[name] = grpc.unary_stream_rpc_method_handler(events)
    handle(world, "ExecSync", hang)
    options = ("--metrics-address", f"127.0.0.1:{port}", "--reconcile-interval", 0)
    async with started(world, "proxy", *options) as daemon:
        await world.kubelet.call("Version")
        await asyncio.gather(*(make_calls(52) for _ in range(clients)))
        await asyncio.sleep(0.2)
        tasks_before, before = await asyncio.to_thread(tasks), footprint(daemon.pid)
        await asyncio.gather(*(make_calls(pytestconfig.getoption("--calls") // clients) for _ in range(clients)))
        await eventually(lambda: tasks(), until=lambda count: count <= min(tasks_before, 20))
        await eventually(lambda: footprint(daemon.pid).descriptors, until=lambda count: count <= before.descriptors)
        after = footprint(daemon.pid)
    print(f"before: {before}, {tasks_before:.0f} tasks; after: {after}")
    assert after.resident < before.resident + 5
    assert after.children == []


async def test_five_hundred_hanging_calls_hold_up_no_other(world):
    arrived, gate = [], Gate()

    async def stuck(request, _):
        arrived.append(request)
        await gate()
        return request

    handle(world, "ExecSync", stuck)
    hanging = [world.kubelet.channel.unary_unary(RUNTIME + "ExecSync")(b"%d" % number) for number in range(500)]
    await eventually(lambda: len(arrived), equals=500)
    assert (await world.kubelet.call("Version")).id == "fake"
    await world.kubelet.run(await world.kubelet.pod())
    gate.open()
    assert await asyncio.gather(*hanging) == [b"%d" % number for number in range(500)]


async def test_a_burst_beyond_grpcios_queue_limit_is_served_after_a_stall(make_world):
    world = await make_world(daemon=False)
    async with started(world, "proxy") as daemon:
        await world.kubelet.call("Version")
        daemon.send_signal(signal.SIGSTOP)
        calls = [world.kubelet.channel.unary_unary(RUNTIME + "Version")(b"") for _ in range(3200)]
        await asyncio.sleep(0.2)
        daemon.send_signal(signal.SIGCONT)
        assert len(set(await asyncio.gather(*calls))) == 1


async def test_a_client_may_ping_as_often_as_it_likes(world):
    def frame(kind, body=b""):
        return len(body).to_bytes(3) + bytes([kind, 0, 0, 0, 0, 0]) + body

    settings, ping, go_away = 4, 6, 7
    reader, writer = await asyncio.open_unix_connection(world.socket)
    writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(settings))
    for _ in range(20):
        writer.write(frame(ping, bytes(8)))
        kind = None
        while kind != ping:
            header = await reader.readexactly(9)
            await reader.readexactly(int.from_bytes(header[:3]))
            kind = header[3]
            assert kind != go_away
    writer.close()


def _replies(chance):
    def mangled(info):
        return lambda _: cri.ContainerStatus(status={"state": RUNNING}, info={"info": info}).SerializeToString()

    strangers = [{"id": f"{n}", "pod_sandbox_id": f"{n % 2}", "state": n % 7} for n in range(9)] * 2
    return {
        "noise": lambda _: chance.randbytes(chance.randrange(200)),
        "empty": lambda _: b"",
        "echo": lambda request: request,
        "strangers": lambda _: cri.Containers(containers=strangers).SerializeToString(),
        "wrong types": mangled('{"pid": "one", "runtimeSpec": []}'),
        "absurd": mangled('{"pid": -7, "runtimeSpec": {"linux": {"resources": {"cpu": {"cpus": "x", "quota": -9}}}}}'),
        "nested": mangled('{"other": ' + "[" * 100_000),
    }


@pytest.mark.parametrize("method", OWN_CALLS)
@pytest.mark.parametrize("answer", ["never", *_replies(None)])
async def test_a_bad_answer_to_a_call_of_ours_stops_no_other_and_is_outlived(world, method, answer):
    asked, gate = asyncio.Event(), Gate()

    async def misbehave(request, context):
        asked.set()
        if answer == "never":
            await gate()
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "late")
        return reply(request)

    reply = _replies(random.Random(method)).get(answer)
    world.engine.frontend.deadlines = Deadlines(lookup=0.05, start=0.05, patience=60)
    await world.configure({"cpuset": "2-3", "memoryMin": "1Mi"})
    handle(world, method, misbehave)
    unseen = await world.direct.run(await world.direct.pod("unseen"), memory=64)
    world.engine.reload()
    await asked.wait()

    assert (await world.kubelet.call("Version")).id == "fake"
    container = await world.kubelet.run(await world.kubelet.pod(), memory=64)
    assert world.first_seen[container]["cpuset.cpus"] == "2-3"

    del world.runtime.handlers[method]
    gate.open()
    await world.tick()
    await eventually(lambda: [world.read(one, "cpuset.cpus") for one in (unseen, container)], equals=["2-3"] * 2)
    await world.settle()
    assert world.tree.read("/kubepods.slice", "memory.min") == str(2 * 2**20)


async def test_a_runtime_socket_that_does_not_speak_grpc_fails_calls_and_not_the_daemon(world):
    async def babble(_, writer):
        writer.write(random.Random(0).randbytes(10_000))
        writer.close()

    await world.runtime.stop()
    with socket.socket(socket.AF_UNIX) as impostor:
        impostor.bind(str(world.runtime.socket))
        async with await asyncio.start_unix_server(babble, sock=impostor):
            await asyncio.sleep(0.3)
            with pytest.raises(grpc.aio.AioRpcError, match="UNAVAILABLE"):
                await world.kubelet.call("Version")
    await world.runtime.start()
    await world.engine.runtime.channel.channel_ready()
    assert (await world.kubelet.call("Version")).id == "fake"
