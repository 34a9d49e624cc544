import asyncio
from itertools import pairwise

import pytest

from runtimehook.engine.workqueue import KeyedTimers, WorkQueue, retried
from runtimehook.host import systemd
from tests.support.waiting import empty, eventually
from tests.support.world import Gate


@pytest.fixture
async def make():
    made = []

    def make(results=(), gate=None, **options):
        runs, results = [], list(results)

        async def settle(key):
            runs.append(key)
            if gate:
                await gate()
            return results.pop(0) if results else True

        made.append(WorkQueue("test", settle, **options))
        return made[-1], runs

    yield make
    for queue in made:
        await queue.close()


async def test_marks_during_a_run_make_one_more_run(make):
    queue, runs = make(gate=(gate := Gate()))
    queue.add("a")
    await gate.reached.wait()
    for _ in range(3):
        queue.add("a")
    gate.open()
    await queue.settled(["a"])
    assert (runs, queue.at_rest("a")) == (["a", "a"], True)


@pytest.mark.parametrize("lazy", [False, True])
async def test_a_mark_does_not_cancel_a_later_run(make, lazy):
    queue, runs = make(lazy=lazy)
    queue.add_after("a", 0.05)
    queue.add("a")
    await eventually(lambda: runs, equals=["a", "a"], timeout=5)


@pytest.mark.parametrize("delays", [(0.01, 0.1), (0.1, 0.01)])
async def test_of_two_later_runs_neither_is_lost(make, delays):
    queue, runs = make()
    for delay in delays:
        queue.add_after("a", delay)
    await eventually(lambda: runs, equals=["a", "a"], timeout=5)


async def test_an_add_does_not_make_a_periodic_job_run_twice_a_period():
    async def periodic(key):
        runs.append(asyncio.get_running_loop().time())
        queue.add_within(key, 0.04)
        return True

    runs, queue = [], WorkQueue("test", periodic)
    await queue.run_once("a")
    await asyncio.sleep(0.02)
    await queue.run_once("a")
    await eventually(lambda: len(runs), until=lambda count: count >= 8)
    await queue.close()
    # A busy machine can only lengthen these gaps.
    assert min(later - earlier for earlier, later in pairwise(runs[2:])) > 0.035


async def test_a_failure_is_retried_until_it_ends(make):
    queue, runs = make([False, False], first_retry=0.001)
    queue.add("a")
    await eventually(lambda: queue.at_rest("a"))
    assert runs == ["a"] * 3


async def test_no_run_begins_for_a_key_that_is_not_ready(make):
    ready = {"b"}
    queue, runs = make(ready=ready.__contains__)
    queue.add("a")
    await queue.run_once("b")
    assert (runs, queue.busy("a")) == (["b"], True)
    ready.add("a")
    queue.resume("a")
    await eventually(lambda: runs, equals=["b", "a"])


@pytest.mark.parametrize(("newest_first", "order"), [(False, "abcd"), (True, "abdc")])
async def test_keys_over_the_limit_wait_for_a_run_to_end(make, newest_first, order):
    queue, runs = make(gate=(gate := Gate()), limit=2, newest_first=newest_first)
    for key in "abcdc":
        queue.add(key)
    await gate.reached.wait()
    assert (runs, len(queue.running())) == (["a", "b"], 2)
    gate.open()
    await queue.settled("abcd")
    assert runs == list(order)


async def test_a_failed_key_can_be_retried_before_its_back_off_ends(make):
    queue, runs = make([False], first_retry=60)
    await queue.run_once("a")
    await queue.run_once("b")
    queue.retry_now()
    await eventually(lambda: queue.at_rest("a"))
    assert runs == ["a", "b", "a"]


async def test_only_the_last_deadline_of_a_key_counts():
    timers, expired = KeyedTimers(), []
    timers.set("a", 0, lambda: expired.append("replaced"))
    timers.set("b", 0, lambda: expired.append("cancelled"))
    timers.set("a", 0.001, lambda: expired.append("last"))
    timers.cancel("b")
    await eventually(lambda: timers.pending, until=empty)
    assert expired == ["last"]


async def test_closing_ends_runs_and_those_who_wait_for_them(make):
    queue, runs = make(gate=(gate := Gate()))
    waiting = asyncio.create_task(queue.run_once("a"))
    await gate.reached.wait()
    await queue.close()
    await waiting
    queue.add("b")
    assert (runs, queue.busy("a")) == (["a"], True)


async def test_a_call_to_systemd_that_times_out_says_so(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(systemd, "_TIMEOUT", 0.05)
    root, silent = tmp_path_factory.mktemp("r"), []
    (root / "run/dbus").mkdir(parents=True)
    server = await asyncio.start_unix_server(
        lambda _, writer: silent.append(writer), root / "run/dbus/system_bus_socket"
    )
    with pytest.raises(systemd.SystemdError, match=r"timed out waiting for SetUnitProperties$"):
        await systemd.Systemd(root).set_properties("a.slice", {})
    for one in (*silent, server):
        one.close()


async def test_an_expected_error_is_retried_and_logged_once(caplog):
    errors = [OSError("second"), first := OSError("first")]

    async def save(key):
        with retried(OSError, "cannot save", file=key):
            if errors:
                raise errors.pop()

    queue = WorkQueue("test", save, first_retry=0.001)
    queue.add("a")
    await eventually(lambda: queue.at_rest("a"))
    assert errors == []
    assert [(one.msg, one.args) for one in caplog.records] == [("cannot save", {"file": "a", "error": first})]
    await queue.close()
