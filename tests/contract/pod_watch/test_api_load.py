"""What the daemon costs the API server, and what it says when that cannot be reached."""

import asyncio

import pytest

from runtimehook.clients.cri import Runtime
from runtimehook.report import metrics, status
from runtimehook.report.doctor import diagnose
from runtimehook.report.doctor.facts import gather
from runtimehook.store.config_file import ConfigFile
from runtimehook.store.lock import folder_lock
from tests.support import process
from tests.support.scenarios.pod_watch import EXCLUSIVE, remove, start
from tests.support.waiting import empty, eventually
from tests.support.world import refusal


async def quiet(world):
    """Waits until the daemon has heard of its own writes, and has made no more."""
    before = None
    while before != len(world.api.requests):
        before = len(world.api.requests)
        await asyncio.sleep(0.03)
        await world.settle()


@pytest.mark.parametrize("annotations", [EXCLUSIVE, {}])
async def test_with_20_pods_waiting_for_cpus_a_pod_that_comes_and_goes_costs_at_most_5_requests(world, annotations):
    await start(world, "holder", cpu=4000, annotations=EXCLUSIVE)
    waiters = [f"waiter-{number}" for number in range(20)]
    started = [await start(world, name, cpu=3000, annotations=EXCLUSIVE) for name in waiters]
    await eventually(lambda: {world.api.condition(name)[1] for name in waiters}, equals={"Refused"})
    await quiet(world)
    before = len(world.api.requests)
    pod, _ = await start(world, cpu=1000, annotations=annotations)
    await quiet(world)
    assert world.api.condition("app")[1] == ("Applied" if annotations else None)
    assert f"{2 - bool(annotations)} free" in await world.reason(started[0][1], "cpuset")
    await remove(world, pod, "app")
    await eventually(lambda: world.api.condition()[2], contains="granted=4")
    await quiet(world)
    made = [(request["method"], request["route"]) for request in world.api.requests[before:]]
    assert len(made) <= (4 if annotations else 0), made  # the figures in the manual
    assert "3 exclusive CPUs needed, too few are free" in world.api.condition("waiter-0")[2]


async def test_a_pod_that_is_held_back_is_told_once_however_the_counts_change(world):
    asks = EXCLUSIVE | {"runtimehook.io/require": "cpuset"}
    world.api.bind("db", annotations=asks)
    held = await world.kubelet.pod("db", cpu=7000, annotations=asks)
    for number in range(3):
        assert f"{6 - number} free" in await refusal(world.kubelet.create(held, cpu=7000))
        await start(world, f"other-{number}", cpu=1000, annotations=EXCLUSIVE)
        await quiet(world)
    assert sum(request["route"].endswith("/db/status") for request in world.api.requests) == 1
    assert [reason for name, reason in world.api.said() if name == "db"] == ["SettingRefused"]


async def test_an_event_that_is_throttled_is_sent_later(world):
    async def first_event():
        if world.api.requests[-1]["method"] == "POST":
            world.api.fault = None
            return 429
        return None

    world.api.fault, world.api.retry_after = first_event, 1
    await start(world, annotations=EXCLUSIVE)
    await eventually(lambda: world.api.said(), equals=[("app", "ExclusiveCPUsGranted")])


@pytest.mark.parametrize("frontend", ["nri"])
@pytest.mark.parametrize(
    ("reason", "words"), [("connection", "Connection refused"), ("unauthorized", "401"), ("forbidden", "403")]
)
async def test_status_doctor_and_a_metric_say_why_the_api_server_cannot_be_reached(world, reason, words):
    async def refuse():
        return None if reason == "connection" else int(words)  # A request may be under way when the server stops.

    async def reports():
        await world.settle()
        with folder_lock(world.store.folder):
            runtime, config = Runtime(world.direct.channel), ConfigFile(world.config_path)
            facts = await gather(world.host(), runtime, world.runtime.socket, config, world.store.folder)
        scraped = metrics.render(world.engine.figures(), world.host().cgroups).decode().splitlines()
        return (
            status.status(world.host(), world.store.load(), True, None),
            [one.evidence for one in diagnose(facts).findings if one.id == "api-server"],
            [line for line in scraped if line.startswith("runtimehook_api_failing") and line.endswith("1.0")],
        )

    world.api.fault = refuse
    (world.api.stop if reason == "connection" else world.api.cut)()
    await eventually(lambda: world.store.load().daemon.api_error, contains=words)
    report, findings, series = await reports()
    assert words in report.api_error
    assert report.fine is False
    assert words in findings[0][0]
    assert (series, world.engine.unready) == ([f'runtimehook_api_failing{{reason="{reason}"}} 1.0'], "")
    if reason == "connection":
        assert f"{world.api.url}: Connection refused" in (await process.run(world, "status")).out
        await world.api.start(port=world.api.port)
    world.api.fault = None
    await eventually(lambda: world.store.load().daemon.api_error, until=empty)
    report, findings, series = await reports()
    assert report.fine is True
    assert findings == []
    assert series == []
