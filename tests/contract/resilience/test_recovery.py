"""The daemon carries on after its own restart, the runtime's, lost records and a bad config."""

import asyncio
import shutil

import pytest

from runtimehook.clients.cri import Runtime
from runtimehook.clients.endpoint import dial
from runtimehook.engine.give_back import give_back
from runtimehook.model.workload.annotations import STAMP_KEY
from tests.support.standins.kubelet import resources
from tests.support.standins.protos import cri
from tests.support.standins.tree import MI
from tests.support.waiting import eventually
from tests.support.world import Gate, needs_outcomes, refusal

RULE = {"cpuset": "2-3", "cpuQuota": "2", "memoryMin": "50%"}


def truncate(folder):
    for path in folder.rglob("*.json"):
        path.write_bytes(path.read_bytes()[:40])


HARM = {"intact": lambda folder: None, "deleted": shutil.rmtree, "truncated": truncate}


@pytest.mark.parametrize("mismatched", [False, True], ids=["healthy", "mismatched"])
@pytest.mark.parametrize("harm", HARM)
@pytest.mark.parametrize("late", [False, True], ids=["edited", "late"])
async def test_a_restart_changes_nothing_and_kubelets_values_can_still_be_given_back(
    make_world, harm, late, mismatched
):
    world = await make_world(mismatched=mismatched)
    await world.configure(*([] if late else [RULE]))
    pod = await world.kubelet.pod(cpu=1000)
    container = await world.kubelet.run(pod, cpu=1000, memory=256)
    await world.configure(RULE)
    before = world.tree.stamps()
    await world.restart_daemon(lambda: HARM[harm](world.store.folder))
    assert (world.tree.stamps(), world.store.load().damaged) == (before, [])
    await world.configure()
    seen = world.snapshot(container)
    assert (seen["cpuset.cpus"], seen["cpu.max"], seen["memory.min"]) == ("0-7", "100000 100000", "0")
    assert (set(seen["chain"].values()), world.tree.read(pod.cgroup, "cpu.max")) == ({0}, "100000 100000")


@pytest.mark.parametrize("harm", ["intact", "truncated"])
async def test_a_pod_that_went_while_the_daemon_was_down_leaves_no_protection(world, harm):
    await world.configure(RULE)
    pod = await world.kubelet.pod()
    await world.kubelet.run(pod, memory=256)
    await world.stop_daemon()
    assert world.tree.read("/kubepods.slice", "memory.min") == str(128 * MI)  # stopping changes nothing
    await world.direct.remove_pod(pod)
    HARM[harm](world.store.folder)
    await world.start_daemon()
    assert (world.tree.read("/kubepods.slice", "memory.min"), world.store.load().pods) == ("0", {})


async def test_a_container_that_started_without_us_is_brought_into_line_and_counted_late(make_world):
    world = await make_world(daemon=False)
    container = await world.direct.run(await world.direct.pod(), cpu=1000, memory=256)
    world.write_config(RULE)
    await world.start_daemon()
    assert (world.read(container, "cpuset.cpus"), (await world.record(container)).late) == ("2-3", True)


async def test_somebody_elses_cpuset_is_left_alone_on_a_first_start(make_world):
    world = await make_world(daemon=False)
    container = await world.direct.run(await world.direct.pod())
    await world.direct.update(container, cri.Resources(cpuset_cpus="5"))
    await world.start_daemon()
    assert (world.read(container, "cpuset.cpus"), world.updates()) == ("5", 1)


async def test_a_resize_while_the_daemon_was_down_becomes_the_new_original(world):
    await world.configure(RULE)
    container = await world.kubelet.run(await world.kubelet.pod(), cpu=1000, memory=256)
    await world.stop_daemon()
    await world.direct.update(container, resources(cpu=1000, limit=1500, memory=512))
    await world.start_daemon()
    assert (world.read(container, "cpu.max"), world.read(container, "memory.min")) == ("200000 100000", str(256 * MI))
    await world.configure()
    assert world.read(container, "cpu.max") == "150000 100000"


async def test_a_stamp_that_a_tenant_wrote_is_not_believed(make_world):
    world = await make_world(daemon=False)
    forged = '{"version":1,"original":{"cpuQuota":800000},"values":{"cpuQuota":100000}}'
    container = await world.direct.run(await world.direct.pod(annotations={STAMP_KEY: forged}), cpu=1000)
    world.runtime.containers[container].annotations[STAMP_KEY] = forged  # as containerd's pod_annotations would
    await world.start_daemon()
    assert world.read(container, "cpu.max") == "100000 100000"


async def test_the_daemon_starts_without_the_runtime_and_catches_up(make_world):
    world = await make_world(daemon=False)
    container = await world.direct.run(await world.direct.pod())
    await world.runtime.stop()
    world.write_config({"cpuset": "2-3"})
    await world.start_daemon(settle=False)
    await eventually(lambda: world.engine.unready, contains="ListContainers")
    await world.runtime.start()
    await eventually(lambda: world.read(container, "cpuset.cpus"), equals="2-3")
    assert world.engine.unready == ""


async def test_a_failed_list_releases_nothing(world):
    await world.configure(RULE)
    await world.kubelet.run(await world.kubelet.pod(), memory=256)
    await world.runtime.stop()
    await world.tick()
    assert world.tree.read("/kubepods.slice", "memory.min") == str(128 * MI)


@needs_outcomes
async def test_a_list_that_is_older_than_a_pod_does_not_release_it(world):
    await world.configure(RULE)
    world.runtime.after["ListPodSandbox"] = gate = Gate()
    world.engine.reload()
    await gate.reached.wait()
    container = await world.kubelet.run(await world.kubelet.pod(), memory=256)
    gate.open()
    await world.settle()
    assert [value for unit, value in world.systemd.calls if unit == "kubepods.slice"] == [{"MemoryMin": 128 * MI}]
    assert not (await world.record(container)).late


async def test_a_create_that_was_cancelled_but_happened_is_picked_up(world):
    await world.configure(RULE)
    pod = await world.kubelet.pod()
    world.runtime.after["CreateContainer"] = gate = Gate()
    creating = asyncio.create_task(world.kubelet.create(pod, memory=256))
    await gate.reached.wait()
    creating.cancel()
    gate.open()
    (container,) = world.runtime.containers
    await world.failure_known()
    await eventually(lambda: world.engine.context.ledger.by_id, contains=container)
    await world.kubelet.start(container)
    assert set(world.first_seen[container]["chain"].values()) == {128 * MI}


async def test_a_repeated_create_does_not_cost_the_running_container_its_values(world):
    await world.configure(RULE)
    pod = await world.kubelet.pod()
    container = await world.kubelet.run(pod, memory=256)
    pod.attempts.clear()
    assert "reserve container name" in await refusal(world.kubelet.create(pod, memory=256))
    await world.failure_known()
    assert (await world.record(container)).state == "running"
    assert world.tree.read(pod.cgroup, "memory.min") == str(128 * MI)


async def test_a_bad_config_on_reload_keeps_the_last_good_one(world):
    await world.configure({"cpuset": "2-3"})
    await world.configure({"cpuset": "3-2"})
    container = await world.kubelet.run(await world.kubelet.pod())
    assert world.first_seen[container]["cpuset.cpus"] == "2-3"
    assert "runs backwards" in world.store.load().daemon.config_error


@pytest.mark.parametrize(
    "spoil", [lambda path: path.write_text("rules: ["), lambda path: path.unlink()], ids=["bad", "missing"]
)
async def test_a_bad_config_at_start_with_no_last_good_one_changes_nothing_until_it_is_mended(world, spoil):
    await world.configure(RULE)
    old = await world.kubelet.run(await world.kubelet.pod("old"), memory=256)
    await world.restart_daemon(lambda: (spoil(world.config_path), shutil.rmtree(world.tree.root / "var/lib")))
    new = await world.kubelet.run(await world.kubelet.pod("new"), memory=256)
    await world.tick()
    assert str(world.config_path) in world.engine.unready
    assert world.read(old, "cpuset.cpus") == "2-3"
    assert world.read(new, "cpuset.cpus") == "0-7"
    assert world.updates() == 0
    await world.configure(RULE)
    assert (world.read(new, "cpuset.cpus"), world.engine.unready) == ("2-3", "")


async def test_records_that_cannot_be_written_cost_no_container_and_are_written_later(world):
    await world.configure(RULE)
    (world.store.folder / "pods").write_text("in the way")
    container = await world.kubelet.run(await world.kubelet.pod(), memory=256)
    assert world.first_seen[container]["cpuset.cpus"] == "2-3"
    await world.settle()
    (world.store.folder / "pods").unlink()
    assert (await world.record(container)).state == "running"


async def test_records_deleted_under_a_running_daemon_come_back(world):
    container = await world.kubelet.run(await world.kubelet.pod())
    await world.settle()
    shutil.rmtree(world.store.folder)
    await world.tick()
    assert (await world.record(container)).state == "running"


@pytest.mark.parametrize("spoil", [lambda world: None, lambda world: world.config_path.write_text("[")])
async def test_giving_back_needs_no_daemon_and_no_usable_config(world, spoil):
    await world.configure(RULE)
    pod = await world.kubelet.pod(cpu=1000)
    container = await world.kubelet.run(pod, cpu=1000, memory=256)
    await world.stop_daemon()
    spoil(world)
    async with dial(world.runtime.socket) as channel:
        assert await give_back(world.host(), Runtime(channel), world.store) == ([], [])
    seen = world.snapshot(container)
    assert seen["cpuset.cpus"] == "0-7"
    assert seen["memory.min"] == "0"
    assert set(seen["chain"].values()) == {0}
    assert seen["cpu.max"] == world.tree.read(pod.cgroup, "cpu.max") == "100000 100000"
