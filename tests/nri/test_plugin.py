"""What only NRI does: its handshake, its deadline and its ways of breaking."""

import asyncio
import struct
import threading
import time

import pytest

from runtimehook.engine.controllers.records import _LONGEST_WAIT
from runtimehook.frontends.nri import link
from runtimehook.host.distro.kubelet import KubeletFiles
from runtimehook.store.config_file import ConfigFile
from runtimehook.store.records import RecordStore
from tests.support.process import logged, started
from tests.support.standins.kubelet import resources
from tests.support.standins.nri import frames
from tests.support.standins.protos import cri, nri
from tests.support.standins.tree import MI
from tests.support.waiting import eventually
from tests.support.world import Gate, refusal

RULE = {"cpuset": "2-3", "cpuQuota": "1500m", "memoryMin": "128Mi"}
RIGHT = {"cpuset.cpus": "2-3", "cpu.max": "150000 100000", "memory.min": str(128 * MI)}


def values(world, container):
    return {name: world.read(container, name) for name in RIGHT}


async def reconnected(world, connections):
    await eventually(lambda: len(world.runtime.connections), until=lambda count: count > connections)
    await world.registered()
    assert sum(not one.writer.is_closing() for one in world.runtime.connections) == 1


@pytest.mark.parametrize("modern", [False, True], ids=["StateChange", "own RPCs"])
async def test_a_whole_life_through_either_form_of_event(make_world, modern):
    world = await make_world(daemon=False)
    world.runtime.modern = modern
    world.write_config(RULE)
    await world.start_daemon()
    pod = await world.kubelet.pod()
    container = await world.kubelet.run(pod, cpu=1000, memory=256)
    assert RIGHT.items() <= world.first_seen[container].items()
    await world.configure(RULE | {"memoryMin": "64Mi"})
    assert (world.read(container, "memory.min"), world.updates()) == (str(64 * MI), 0)
    await world.kubelet.remove_pod(pod)
    await world.settle()
    assert (world.tree.read("/kubepods.slice", "memory.min"), world.store.load().pods) == ("0", {})
    (connection,) = world.runtime.connections
    assert (connection.name.name, connection.name.index, connection.events) == ("runtimehook", "96", 0x7FF)


async def test_an_unknown_call_is_unimplemented_and_an_unknown_event_is_ignored(world):
    (plugin,) = world.runtime.plugins
    assert (await plugin.call("ValidateContainerAdjustment", nri.Event())).status.code == 12
    assert (await plugin.call("Configure", nri.Event(), service="other.Service")).status.code == 12
    assert (await plugin.call("StateChange", nri.StateChange(event=99))).status.code == 0
    assert (await plugin.call("Shutdown", nri.Event())).status.code == 0


async def test_an_override_names_its_container_and_comes_only_when_it_is_needed(world):
    await world.configure(RULE)
    container = await world.kubelet.run(await world.kubelet.pod(), cpu=1000, memory=256)
    await world.kubelet.update(container, cri.Resources(cpuset_cpus="0-7"))
    await world.kubelet.update(container, cri.Resources(memory_limit_in_bytes=512 * MI))
    replies = (reply for name, reply in world.runtime.replies if name == "UpdateContainer")
    (update,), nothing = (nri.Updated.FromString(reply.payload).update for reply in replies)
    assert update.container_id == container
    assert update.linux.resources.cpu.cpus == "2-3"
    assert list(nothing) == []
    assert dict(update.linux.resources.unified) == {"memory.min": str(128 * MI)}
    assert not update.linux.resources.cpu.HasField("shares")


async def test_the_echo_of_our_own_update_is_not_taken_for_kubelets(world):
    container = await world.kubelet.run(await world.kubelet.pod(), cpu=1000, memory=256)
    await world.configure(RULE)
    assert values(world, container) == RIGHT
    await world.configure()
    assert (world.read(container, "cpu.max"), world.read(container, "cpuset.cpus")) == ("100000 100000", "0-7")


@pytest.mark.parametrize("required", [True, False])
async def test_the_kernel_is_checked_before_the_workload_runs(world, required):
    await world.configure(RULE | {"require": ["cpuQuota"] * required})
    container = await world.kubelet.create(await world.kubelet.pod(), cpu=1000, memory=256)
    world.runtime.containers[container].spec.cpu_quota = 50000  # as another plugin or a hook might
    if required:
        world.ignore_writes()
        assert "the kernel holds 50000us, not 150000us" in await refusal(world.kubelet.start(container))
        assert container not in world.first_seen
    else:
        await world.kubelet.start(container)
        assert world.first_seen[container]["cpu.max"] == "150000 100000"


async def test_a_start_that_fails_in_runc_with_no_event_is_released_by_reconciliation(world):
    await world.configure(RULE)
    container = await world.kubelet.create(await world.kubelet.pod(), memory=256)
    world.runtime.containers[container].spec.cpu_quota = 1
    assert "invalid argument" in await refusal(world.kubelet.start(container))
    await world.tick()
    assert world.tree.read("/kubepods.slice", "memory.min") == "0"


async def test_a_pod_that_goes_with_no_event_is_released_at_the_next_resync(world):
    await world.configure(RULE)
    pod = await world.kubelet.pod()
    await world.kubelet.run(pod, memory=256)
    world.runtime.lost = {"StopContainer", "StopPodSandbox"}
    await world.kubelet.remove_pod(pod)
    world.runtime.plugins[0].close()
    await eventually(lambda: world.tree.read("/kubepods.slice", "memory.min"), equals="0")


async def test_replies_come_in_time_while_the_disk_systemd_and_the_runtime_all_stall(make_world, monkeypatch):
    world = await make_world(daemon=False)
    world.runtime.timeout = 2
    world.write_config(RULE)
    await world.start_daemon()
    world.systemd.fault = world.runtime.before["ListContainers"] = gate = Gate()
    disk = threading.Event()
    monkeypatch.setattr("runtimehook.engine.controllers.records._LONGEST_WAIT", _LONGEST_WAIT)  # as shipped
    for kind, name in ((ConfigFile, "read"), (RecordStore, "write_all"), (KubeletFiles, "read")):
        real = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *given, real=real: disk.wait(20) and real(*given))
    world.engine.reload()
    container = await world.kubelet.run(await world.kubelet.pod(), cpu=1000, memory=256)
    await world.kubelet.update(container, resources(cpu=500, memory=256))
    assert world.runtime.dropped == 0
    assert RIGHT.items() <= world.first_seen[container].items()
    disk.set()
    gate.open()
    await eventually(lambda: world.tree.read("/kubepods.slice", "memory.min"), equals=str(128 * MI))


async def test_containers_that_start_while_the_link_is_down_are_repaired_and_counted_late(world):
    await world.configure(RULE)
    await world.runtime.stop_nri()
    containers = [await world.kubelet.run(await world.kubelet.pod(name), cpu=1000, memory=256) for name in "ab"]
    await eventually(lambda: world.engine.unready, contains="not registered")
    await world.runtime.start_nri()
    await eventually(lambda: [values(world, container) for container in containers], equals=[RIGHT, RIGHT])
    await world.registered()
    assert (world.engine.figures().counts.late, world.engine.unready) == (2, "")


async def test_a_reply_that_never_arrived_is_made_good(world):
    await world.configure(RULE)
    pod = await world.kubelet.pod()
    await world.settle()
    world.runtime.handshake = gate = Gate()
    (plugin,) = world.runtime.plugins

    async def hang_up_on_the_reply(*arguments, call=plugin.call):
        await call(*arguments)
        raise TimeoutError

    plugin.call = hang_up_on_the_reply
    container = await world.kubelet.run(pod, cpu=1000, memory=256)
    await gate.reached.wait()
    await world.runtime.shake_hands(world.runtime.connections[-1])
    await eventually(lambda: values(world, container), equals=RIGHT)
    assert (await world.record(container)).late


async def test_a_container_created_during_the_handshake_is_found_at_its_start(world):
    await world.configure(RULE)
    world.runtime.lost = {"RunPodSandbox", "CreateContainer", "PostCreateContainer"}
    container = await world.kubelet.run(await world.kubelet.pod(), cpu=1000, memory=256)
    assert values(world, container) == RIGHT
    assert world.first_seen[container]["cpuset.cpus"] == "2-3"
    assert not (await world.record(container)).late


async def test_a_split_or_oversized_synchronize_changes_nothing_before_its_last_chunk(world):
    await world.configure(RULE)
    container = await world.kubelet.run(await world.kubelet.pod(), cpu=1000, memory=256)
    await world.settle()
    state, (plugin,), calls = world.runtime.state(), world.runtime.plugins, len(world.runtime.received)
    state.containers[0].env.append("x" * 5 * MI)
    for chunk in (nri.Synchronize(containers=state.containers, more=True), nri.Synchronize(more=True)):
        assert nri.Synchronized.FromString((await plugin.call("Synchronize", chunk, 20)).payload) == nri.Synchronized(
            more=True
        )
    await world.settle()
    assert len(world.runtime.received) == calls
    assert (await plugin.call("Synchronize", nri.Synchronize(pods=state.pods))).payload == b""
    await world.settle()
    assert len(world.runtime.received) > calls
    assert values(world, container) == RIGHT
    assert world.updates() == 0


BREAKS = {
    "garbage": b"GET / HTTP/1.1\r\n\r\n",
    "oversized frame": struct.pack(">II", 1, 2**31),
    "oversized body": struct.pack(">IIIIBB", 1, 10, 2**30, 1, 1, 0),
    "bad envelope": frames(1, 101, 1, b"\xff\xff\xff"),
    "bad payload": frames(
        1,
        101,
        1,
        nri.Request(
            service="nri.pkg.api.v1alpha1.Plugin", method="CreateContainer", payload=b"\xff"
        ).SerializeToString(),
    ),
}


@pytest.mark.parametrize("fault", BREAKS)
async def test_a_broken_stream_ends_in_exactly_one_new_registration(world, fault):
    await world.configure(RULE)
    world.runtime.plugins[0].writer.write(BREAKS[fault])
    await reconnected(world, 1)
    container = await world.kubelet.run(await world.kubelet.pod(), cpu=1000, memory=256)
    assert world.first_seen[container]["cpuset.cpus"] == "2-3"


@pytest.mark.parametrize("fault", ["refused", "silent", "stalled"])
async def test_a_handshake_that_the_runtime_abandons_with_the_socket_open_is_made_again(world, monkeypatch, fault):
    runtime = world.runtime

    async def once(connection):
        runtime.handshake = runtime.shake_hands
        await runtime.register(connection, {"code": 3, "message": "no"} if fault == "refused" else None)
        if fault == "stalled":
            await connection.call("Configure", nri.Configure(request_timeout=100))
            time.sleep(0.1)  # noqa: ASYNC251 - the daemon shares this loop
            await connection.call("Synchronize", nri.Synchronize())

    if fault == "silent":
        monkeypatch.setattr(link, "_HANDSHAKE_SECONDS", 0.3)
    runtime.handshake = once
    runtime.plugins[0].close()
    await reconnected(world, 2)


async def test_stopping_lets_a_call_in_flight_finish(world):
    await world.configure(RULE)
    world.systemd.fault = gate = Gate()
    container = await world.kubelet.create(await world.kubelet.pod(), memory=256)
    starting = asyncio.create_task(world.kubelet.start(container))
    await eventually(lambda: world.engine.context.ledger.by_id[container].run.cgroup)
    stopping = asyncio.create_task(world.stop_daemon())
    await asyncio.sleep(0)
    gate.open()
    await asyncio.gather(starting, stopping)
    assert "StartContainer" in dict(world.runtime.replies)
    assert set(world.first_seen[container]["chain"].values()) == {128 * MI}


async def test_the_command_waits_for_the_socket_and_then_injects(make_world):
    world = await make_world(daemon=False, driver="cgroupfs")
    world.write_config(RULE)
    await world.runtime.stop_nri()
    async with started(world, "nri") as daemon:
        await logged(daemon, "not registered with NRI")
        await world.runtime.start_nri()
        await eventually(lambda: world.runtime.plugins)
        container = await world.kubelet.run(await world.kubelet.pod(), cpu=1000, memory=256)
        assert RIGHT.items() <= world.first_seen[container].items()
        daemon.terminate()
        assert await daemon.wait() == 0
