"""The watch lists, renews and backs off as client-go's reflector does."""

import asyncio
import socket
from types import SimpleNamespace

import pytest

from runtimehook.clients.kubernetes import api as kubernetes
from runtimehook.clients.kubernetes import failures, session
from runtimehook.clients.kubernetes.api import Api
from runtimehook.clients.kubernetes.failures import ApiFailure
from runtimehook.clients.kubernetes.objects import pod_of
from runtimehook.engine.cluster.watch import Watch
from tests.support.standins.api import FakeApi
from tests.support.waiting import eventually
from tests.support.world import Gate


@pytest.fixture
async def rig(tmp_path, monkeypatch):
    """Pauses are recorded and not waited for. A pause of the session moves its clock on instead."""
    server = await FakeApi(tmp_path / "kubeconfig").start()
    api = Api(server.kubeconfig)
    watch = Watch(api, "Pod", lambda found: found["metadata"]["name"], pod_of)
    rig = SimpleNamespace(server=server, api=api, watch=watch, back_offs=[], held=[])
    rig.start = lambda: watch.start({"spec.nodeName": "node"})

    def recording(pauses):
        async def sleep(seconds):
            pauses.append(seconds)
            await asyncio.sleep(0.002)

        return SimpleNamespace(**vars(asyncio) | {"sleep": sleep})

    monkeypatch.setattr("runtimehook.engine.cluster.watch.asyncio", recording(rig.back_offs))
    monkeypatch.setattr(session, "asyncio", recording(rig.held))
    monkeypatch.setattr(session, "time", SimpleNamespace(monotonic=lambda: sum(rig.held) * 1.000001))
    yield rig
    await watch.stop()
    await api.close()
    server.stop()


def lists(server):
    queries = (request["query"] for request in server.requests if "watch" not in request["query"])
    return [{key: value for key, value in query.items() if key != "fieldSelector"} for query in queries]


def watches(server):
    return [request["query"] for request in server.requests if "watch" in request["query"]]


async def watching(rig, count=1):
    await eventually(lambda: len(watches(rig.server)), until=lambda begun: begun >= count)
    await eventually(lambda: rig.server._watches and rig.watch.current)


@pytest.mark.parametrize("listed", [False, True])
async def test_any_pod_that_the_server_stores_leaves_the_watch_running(rig, listed):
    server, text = rig.server, 'a\x85b\u2028c\x1c\r\n"\\]}😀'
    server.rewrite = lambda json: json.replace('"DEEP"', '{"f:a":' * 9000 + '{"]\\"":1}' + "}" * 9000)
    if not listed:
        rig.start()
        await watching(rig)
    server.bind("text", annotations={"runtimehook.io/cpuset": text, "big": "é" * 120_000})
    server.bind("future", fieldOfALaterRelease={"a": [None]})
    for name, details in (("huge", {"request": "100e198"}), ("deep", {"managedFields": [{"fieldsV1": "DEEP"}]})):
        server.add(name, **details)
        server.changed(server.pods[name], "ADDED")
    rig.start()
    await watching(rig)
    await eventually(lambda: rig.watch.objects.keys(), equals=server.pods.keys())
    assert rig.watch.objects["text"].annotations == {"runtimehook.io/cpuset": text}
    assert (len(server.requests), rig.watch.error) == (2, "")


async def test_a_watch_that_ends_at_once_backs_off_with_jitter(rig, monkeypatch):
    monkeypatch.setattr(session, "SHORT_WATCH", 60)  # so that a busy machine fails no test
    rig.server.ends_watches = True
    rig.start()
    await eventually(lambda: len(rig.back_offs), until=lambda count: count >= 9)
    least = [0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 30, 30, 30]
    assert all(low <= pause <= 2 * low for low, pause in zip(least, rig.back_offs, strict=False))
    assert len(set(rig.back_offs[6:9])) == 3
    assert len(rig.server.requests) <= 2 * (len(rig.back_offs) + 1)
    assert rig.api.health.failure.cause == "broken_stream"


async def test_retry_after_holds_back_every_request_and_a_throttled_watch_resumes_with_no_list(rig, monkeypatch):
    async def once():
        rig.server.fault = None
        return 429

    monkeypatch.setattr(session, "SHORT_WATCH", 0)
    rig.start()
    await watching(rig)
    rig.server.fault, rig.server.retry_after = once, 7
    rig.server.end_watches()
    await watching(rig, 3)
    assert len(rig.held) == 1
    assert 7 <= rig.held[0] <= 9
    assert len(lists(rig.server)) == 1
    rig.server.fault, rig.server.retry_after = once, 20
    with pytest.raises(ApiFailure, match="429"):
        await rig.api._patch("Node", "node", {"status": {}})
    await rig.api.request("get the version", "GET", "/version", {})
    assert 20 <= rig.held[1] <= 25


async def test_requests_beyond_the_burst_wait_their_turn(rig):
    for _ in range(150):
        await rig.api._wait_for_turn()
    assert sum(rig.held) == pytest.approx(1, abs=0.03)


async def test_a_quiet_watch_is_renewed_from_its_bookmark_with_no_list(rig, monkeypatch):
    monkeypatch.setattr("runtimehook.engine.cluster.watch.SHORT_WATCH", 0)
    rig.start()
    await watching(rig)
    newest = rig.server.compact()
    rig.server.bookmark()
    rig.server.end_watches()
    await watching(rig, 2)
    renewal = watches(rig.server)[1]
    assert renewal["resourceVersion"] == newest
    assert 300 <= int(renewal["timeoutSeconds"]) < 600
    assert (lists(rig.server), rig.back_offs) == ([{"limit": "500", "resourceVersion": "0"}], [])


async def test_after_a_410_the_list_comes_from_the_cache_and_is_not_older_than_the_copy(rig, monkeypatch):
    monkeypatch.setattr(session, "SHORT_WATCH", 0)
    rig.server.bind("gone")
    rig.start()
    await watching(rig)
    rig.server.end_watches()
    rig.server.delete("gone")
    rig.server.compact()
    await watching(rig, 3)
    assert lists(rig.server)[1:] == [{"resourceVersion": "2"}]
    assert rig.watch.objects == {}
    assert rig.api.health.failure is None


async def test_a_server_that_has_gone_back_in_time_is_asked_for_its_latest_page_by_page(rig):
    for name in "abc":
        rig.server.bind(name)
    rig.start()
    await watching(rig)
    rig.server.cut()
    del rig.server._history[1:], rig.server.pods["a"]
    rig.server.pages = 1
    await watching(rig, 2)
    assert lists(rig.server)[1:] == [{"resourceVersion": "4"}, {"limit": "500"}, {"limit": "500", "continue": "1"}]
    assert rig.watch.objects.keys() == {"b", "c"}


async def test_a_list_that_works_does_not_hide_a_forbidden_watch(rig):
    seen = []
    rig.api.health.listeners.append(lambda: seen.append(str(rig.api.health.failure)))
    rig.server.forbidden = lambda request: "watch" in request["query"]
    rig.start()
    await eventually(lambda: len(watches(rig.server)), until=lambda count: count > 3)
    assert seen == ["cannot watch pods: the API server answered 403 no"]
    rig.server.forbidden = lambda request: False
    await eventually(lambda: rig.api.health.failure, equals=None)


async def test_a_failure_that_nobody_retries_does_not_stand_for_ever(rig, monkeypatch):
    monkeypatch.setattr(kubernetes, "_PROBE_PERIOD", 0.01)
    rig.server.forbidden = lambda request: request["method"] == "PATCH"
    rig.server.stop()
    monitor = asyncio.create_task(rig.api.monitor())
    for cause in ("connection", "forbidden"):
        with pytest.raises(ApiFailure):
            await rig.api._patch("Node", "node", {"status": {}})
        assert rig.api.health.failure.cause == cause
        if cause == "connection":
            await rig.server.start(port=rig.server.port)
        else:
            monkeypatch.setattr(failures, "_FORGET_AFTER", 0)
        await eventually(lambda: rig.api.health.failure, equals=None)
    monitor.cancel()


async def test_new_credentials_do_not_cut_a_running_watch(rig):
    rig.start()
    await watching(rig)
    old = rig.api._current[1]
    rig.server.write_kubeconfig({"server": f"{rig.server.url}/"})
    rig.held.append(61)
    await rig.api.prepare()
    rig.server.bind()
    await eventually(lambda: rig.watch.objects)
    assert len(watches(rig.server)) == 1
    assert rig.api._current[1] is not old
    await rig.watch.stop()
    assert old.is_closed


async def test_a_server_that_hangs_and_a_name_that_does_not_resolve_are_told_apart(rig, monkeypatch):
    def no_such_name(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr("anyio._core._sockets.getaddrinfo", no_such_name)  # uvloop does not resolve through `socket`
    rig.server.fault = gate = Gate()
    for host, timeout, cause in (("127.0.0.1", 0.05, "timeout"), ("localhost", 10, "dns")):
        monkeypatch.setattr(session, "_TIMEOUT", timeout)
        rig.server.write_kubeconfig({"server": f"http://{host}:{rig.server.port}"})
        rig.held.append(61)
        with pytest.raises(ApiFailure, match=host):
            await rig.api._patch("Node", "node", {"status": {}})
        assert rig.api.health.failure.cause == cause
    gate.open()


async def test_a_watch_has_tcp_keepalive(rig):
    async with rig.api._exchange("watch pods", "GET", "/pods", {"watch": "1", "resourceVersion": "1"}) as reply:
        connection = reply.extensions["network_stream"].get_extra_info("socket")
        assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 30
