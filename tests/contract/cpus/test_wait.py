"""`runtimehook wait`, as a real process that is shown its container's cgroup on the stand-in."""

import asyncio
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from runtimehook.host.systemd import NoSystemd, SystemdError
from runtimehook.model.workload.fail_closed import SERVING_MARK, WAIT_CONTAINER
from tests.support.scenarios.waiter import own_cgroup, released
from tests.support.standins.kubelet import resources
from tests.support.waiting import eventually
from tests.support.world import needs_outcomes

RULE = {"cpuset": "exclusive", "require": ["cpuset"]}


@asynccontextmanager
async def waiting(mount, *flags):
    command = (sys.executable, "-m", "runtimehook", "wait", "--cgroup-dir", mount, *flags)
    child = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        async with asyncio.timeout(30):
            assert b"Waiting for the runtimehook daemon" in await child.stdout.readline()
            yield child
    finally:
        if child.returncode is None:
            child.kill()
        await child.wait()


@pytest.mark.parametrize("v2", [True, False], ids=["v2", "v1"])
async def test_it_ends_once_the_daemon_is_up(make_world, tmp_path, v2):
    world = await make_world(daemon=False, v2=v2)
    container = await world.direct.run(await world.direct.pod(), WAIT_CONTAINER, cpu=100)
    (tmp_path / "cpu").symlink_to(own_cgroup(world, container))
    async with waiting(tmp_path / "cpu" if v2 else tmp_path) as child:
        assert not released(world, container)
        await world.start_daemon()
        assert await child.wait() == 0


@pytest.fixture
async def chowned(make_world, monkeypatch):
    """Returns a node with no daemon yet, and a waiting container whose cgroup crun has given to the pod's own user."""
    world = await make_world(daemon=False)
    world.runtime.crun = True
    container = await world.direct.run(await world.direct.pod(), WAIT_CONTAINER, cpu=100)
    (own_cgroup(world, container) / "cgroup.max.depth").write_text("max\n")
    mkdir = Path.mkdir

    def without_capabilities(path, *arguments, **options):
        if path.name == SERVING_MARK and not path.exists():
            raise PermissionError(path)
        mkdir(path, *arguments, **options)

    monkeypatch.setattr(Path, "mkdir", without_capabilities)
    return world, container


async def test_systemd_marks_a_cgroup_that_another_user_owns_as_every_release_expects(chowned):
    world, container = chowned
    failures = [SystemdError("systemd did not answer")]

    async def fail_once():
        if failures:
            raise failures.pop()

    world.systemd.fault = fail_once
    await world.start_daemon()
    await eventually(lambda: released(world, container))
    # The container can remove the mark, and must not be able to make systemd run one unit after another that way.
    (own_cgroup(world, container) / SERVING_MARK).rmdir()
    await world.configure({"cpuBurst": "10%"})
    assert len(world.systemd.directories) == 1


async def test_it_ends_in_a_cgroup_that_another_user_owns_on_a_node_without_systemd(chowned):
    world, container = chowned

    async def absent():
        raise NoSystemd("systemd is not running")

    world.systemd.fault = absent
    async with waiting(own_cgroup(world, container)) as child:
        await world.start_daemon()
        assert await child.wait() == 0


@needs_outcomes
async def test_it_is_not_reported_late_since_it_is_meant_to_start_before_the_daemon(make_world):
    world = await make_world(api=True, daemon=False)
    await world.direct.run(await world.direct.pod("db"), WAIT_CONTAINER, cpu=500)
    await world.direct.run(await world.direct.pod("other"), cpu=500)
    world.write_config({"cpuBurst": "50%"})
    await world.start_daemon()
    assert [name for name, reason in world.api.said() if reason == "SettingLate"] == ["other"]


async def test_a_deleted_pod_ends_it_with_a_failure(tmp_path):
    async with waiting(tmp_path) as child:
        child.terminate()
        assert await child.wait() == 143


@pytest.mark.parametrize("mode", ["enforce", "observe"])
async def test_a_running_daemon_releases_that_container_and_no_other(world, mode):
    await world.configure(mode=mode)
    pod = await world.kubelet.pod()
    other, waiter = [await world.kubelet.run(pod, name, cpu=100) for name in ("setup", WAIT_CONTAINER)]
    await eventually(lambda: released(world, waiter))
    assert not released(world, other)


@pytest.mark.parametrize("frontend", ["nri"])
async def test_a_daemon_that_is_not_registered_releases_nothing(make_world):
    world = await make_world(daemon=False)
    waiter = await world.direct.run(await world.direct.pod(), WAIT_CONTAINER, cpu=100)
    await world.runtime.stop_nri()
    await world.start_daemon(settle=False)
    await world.settle()
    assert not released(world, waiter)
    await world.runtime.start_nri()
    await eventually(lambda: released(world, waiter))


@needs_outcomes
@pytest.mark.parametrize("rebooted", [False, True], ids=["daemon first", "pod first"])
async def test_a_container_that_restarts_without_the_daemon_stays_on_its_grant(make_world, rebooted):
    world = await make_world(daemon=False)
    world.write_config(RULE)
    if not rebooted:
        await world.start_daemon()
    kubelet = world.direct if rebooted else world.kubelet
    pod = await kubelet.pod(cpu=2000, resources=resources(2000, memory=256))
    waiter = await kubelet.run(pod, WAIT_CONTAINER, cpu=250, limit=250, memory=64)
    if rebooted:
        await world.start_daemon()
    await eventually(lambda: released(world, waiter))
    await world.runtime.exit(waiter)
    main = await world.kubelet.run(pod, cpu=2000, limit=2000, memory=256)
    assert world.first_seen[main]["cpuset.cpus"] == "2-3"
    await world.settle()
    await world.stop_daemon()
    await world.runtime.exit(main, 137)
    again = await world.direct.run(pod, cpu=2000, limit=2000, memory=256)
    assert world.first_seen[again]["cpuset.cpus"] == "2-3"


async def test_it_ends_when_its_pod_is_released_and_not_for_another_value(tmp_path):
    (file := tmp_path / "released").write_text("false")
    async with waiting(tmp_path, "--release-file", file) as child:
        file.write_text("true")
        assert (await child.wait(), b"is released" in await child.stdout.read()) == (0, True)


@pytest.mark.parametrize("timeout", ["1", "1s"])
async def test_it_lets_the_pod_start_after_its_timeout(tmp_path, timeout):
    async with waiting(tmp_path, "--timeout", timeout) as child:
        assert (await child.wait(), b"has not come in 1 s" in await child.stdout.read()) == (0, True)
