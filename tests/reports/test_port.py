"""Who learns what from the HTTP port, and what a flood can do. Here only 127.0.0.1 counts as loopback."""

import asyncio
import re
import socket
import threading
from contextlib import ExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families

from runtimehook.cli.daemon import access, http, limits
from runtimehook.cli.daemon.access import is_loopback
from runtimehook.cli.daemon.limits import MAX_CONNECTIONS, REQUESTS_PER_SECOND, PacedAnswers, RequestBudget
from runtimehook.cli.daemon.port import listen
from runtimehook.cli.daemon.socket_filter import MAX_ADDRESSES, drop_from
from tests.support import process
from tests.support.scenarios.metrics import get, served
from tests.support.waiting import eventually

POD, OTHER_POD, TOKEN = "127.0.0.2", "127.0.0.3", "Bearer s3cret"


@pytest.fixture
async def port(world, caplog, monkeypatch, tmp_path):
    monkeypatch.setattr(access, "is_loopback", lambda address: address == "127.0.0.1")
    (tmp_path / "token").write_text("s3cret\n")
    async with served(world, caplog, tmp_path / "token") as port:
        yield port


def families(text):
    return {family.name: family for family in text_string_to_metric_families(text)}


@pytest.mark.parametrize("address", ["127.0.0.1", "127.8.9.1", "::1", "::ffff:127.0.0.1"])
def test_these_are_loopback(address):
    assert is_loopback(address)


@pytest.mark.parametrize("address", ["10.0.0.1", "0.0.0.0", "::", "::ffff:10.0.0.1", "::127.0.0.1", "fe80::1%lo"])
def test_these_are_not_loopback(address):
    assert not is_loopback(address)


async def test_a_stranger_gets_the_probes_and_the_metrics_that_name_no_pod_or_rule(world, port):
    await world.configure({"name": "private-rule", "cpuset": "exclusive", "require": ["cpuset"]})
    pod = await world.kubelet.pod("private-pod", ask={"cpu-quota": "private-text"})
    await world.kubelet.run(pod, "private-container", cpu=2000)
    await world.settle()
    paths = ("/healthz", "/readyz", "/metrics", "/advice", "/advice?pod=default%2Fprivate-pod")
    answers = [await get(port, path, POD) for path in paths]
    assert [status for status, _ in answers] == [200, 200, 200, 401, 401]
    assert "private" not in str(answers)
    public = families(answers[2][1])
    for caller in (("127.0.0.1",), ("127.0.0.1", "Bearer wrong"), (POD, TOKEN), (POD, "bearer  s3cret")):
        text = (await get(port, "/metrics", *caller))[1]
        assert set(re.findall(r"private-\w+", text)) == {"private-rule", "private-pod", "private-container"}
        named = {name for name in families(text) if re.match(r"runtimehook_(container|namespace|rule)_", name)}
        assert set(families(text)) - named == set(public)
        assert "private-container" in (await get(port, paths[-1], *caller))[1]


async def test_only_a_trusted_caller_is_told_why_the_daemon_is_not_ready(world, port):
    world.engine.link_error = "a private reason"
    assert await get(port, "/readyz", POD) == (503, "not ready\n")
    assert await get(port, "/readyz") == (503, "a private reason\n")


@pytest.mark.parametrize(
    "credential", ["Bearer s3cre", "Bearer s3cret1", "Basic s3cret", "s3cret", "Bearer", "Bearer é"]
)
async def test_a_wrong_credential_fails_a_scrape_and_no_probe(port, credential):
    assert [(await get(port, path, POD, credential))[0] for path in ("/metrics", "/healthz")] == [401, 200]


async def test_the_token_follows_its_file_and_an_empty_or_missing_one_lets_nobody_in(port, tmp_path):
    async def statuses():
        return [(await get(port, "/advice", POD, one))[0] for one in (TOKEN, "Bearer next", "Bearer ")]

    (tmp_path / "token").write_text("next")
    assert await statuses() == [401, 200, 401]
    (tmp_path / "token").write_text("\n")
    assert await statuses() == [401] * 3
    (tmp_path / "token").unlink()
    assert await statuses() == [401] * 3


async def scrape_on(reader, writer):
    writer.write(f"GET /metrics HTTP/1.1\r\nHost: a\r\nAuthorization: {TOKEN}\r\n\r\n".encode())
    head = await reader.readuntil(b"\r\n\r\n")
    return await reader.readexactly(int(re.search(rb"Content-Length: (\d+)", head)[1]))


async def test_the_daemon_keeps_the_connection_of_a_scraper_with_the_token_and_still_stops(make_world, tmp_path):
    world = await make_world(daemon=False)
    (tmp_path / "token").write_text("s3cret")
    flags = "--metrics-address", "127.0.0.1:0", "--metrics-token-file", tmp_path / "token"
    async with process.started(world, "proxy", *flags) as daemon:
        port = int(re.search(r"port=(\d+)", await process.logged(daemon, "serving metrics"))[1])
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for _ in range(2):
            assert b"runtimehook_info" in await scrape_on(reader, writer)
        daemon.terminate()
        assert await daemon.wait() == 0
        writer.close()


@pytest.mark.parametrize("source", [POD, OTHER_POD, "127.0.0.1"])
async def test_idle_connections_evict_neither_a_scrape_nor_a_slow_probe(port, monkeypatch, source):
    monkeypatch.setattr(limits, "_BURST_SECONDS", 1000)
    release, rendering = threading.Event(), threading.Event()
    monkeypatch.setattr(http, "_render", lambda *_: rendering.set() or (release.wait() and b"done"))
    scraping = asyncio.create_task(get(port, "/metrics", POD, TOKEN))
    with ExitStack() as stack:
        stack.callback(release.set)

        async def connect(address):
            reader, writer = await asyncio.open_connection("127.0.0.1", port, local_addr=(address, 0))
            stack.callback(writer.close)
            return reader, writer

        await eventually(rendering.is_set)
        probe = await connect("127.0.0.4")
        idle = [await connect(source) for _ in range(2 * MAX_CONNECTIONS)]
        assert await idle[MAX_CONNECTIONS][0].read() == b""
        probe[1].write(b"GET /healthz HTTP/1.0\r\n\r\n")
        assert (await probe[0].read()).endswith(b"ok\n")
    assert await scraping == (200, "done")


async def test_requests_that_wait_on_loopback_evict_only_their_own(port, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 3)
    monkeypatch.setattr(access, "is_loopback", lambda _: True)
    release = threading.Event()
    monkeypatch.setattr(http, "_render", lambda *_: release.wait() and b"done")
    scrapes = asyncio.gather(get(port, "/metrics"), get(port, "/metrics", POD, TOKEN))
    with ExitStack() as stack:
        stack.callback(release.set)
        for _ in range(6):
            await get(port, "/healthz", OTHER_POD)  # By its answer, the daemon has read the earlier requests.
            _, writer = await asyncio.open_connection("127.0.0.1", port, local_addr=(POD, 0))
            writer.write(b"GET /metrics HTTP/1.0\r\n\r\n")
            stack.callback(writer.close)
    assert await scrapes == [(200, "done")] * 2


async def flood(port, caplog):
    while "flooded" not in caplog.text:
        await get(port, "/healthz", POD)


async def test_a_flood_is_blocked_in_the_kernel_while_scrapes_and_probes_go_on(port, monkeypatch, caplog):
    scraper = await asyncio.open_connection("127.0.0.1", port, local_addr=(POD, 0))
    await scrape_on(*scraper)
    monkeypatch.setattr(limits, "REQUESTS_PER_SECOND", 0.01)
    monkeypatch.setattr(limits, "_PAUSE_SECONDS", 1e6)
    monkeypatch.setattr(limits, "_ORDINARY_CONNECTIONS", 3)
    await flood(port, caplog)
    blocked = asyncio.create_task(asyncio.open_connection("127.0.0.1", port, local_addr=(POD, 0)))
    assert b"runtimehook_info" in await scrape_on(*scraper)
    assert await get(port, "/healthz", OTHER_POD) == (200, "ok\n")
    assert (await get(port, "/metrics", OTHER_POD, TOKEN))[0] == 200
    assert not blocked.done()
    blocked.cancel()
    scraper[1].close()


async def test_an_address_that_has_flooded_is_let_in_again(port, monkeypatch, caplog):
    monkeypatch.setattr(limits, "REQUESTS_PER_SECOND", 1.5)
    monkeypatch.setattr(limits, "_ORDINARY_CONNECTIONS", 0)
    await flood(port, caplog)
    assert await get(port, "/healthz", POD) == (200, "ok\n")


async def test_a_request_that_is_sent_byte_by_byte_or_is_no_http_is_given_up(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"\x00 nonsense\r\n\r\n")
    assert (await reader.read()).startswith(b"HTTP/1.1 400")
    writer.close()
    with socket.create_connection(("127.0.0.1", port)) as client, pytest.raises(ConnectionError):
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(100):
            client.send(b"G")
            await asyncio.sleep(0.002)


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_the_socket_filter_drops_the_named_addresses_and_no_other(host):
    """UDP shows at once what the filter lets through."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    others = [f"fd00:{n}::1" if ":" in host else f"127.0.{n}.9" for n in range(MAX_ADDRESSES - 1)]
    with socket.socket(family, socket.SOCK_DGRAM) as receiver:
        receiver.bind((host, 0))
        receiver.settimeout(20)
        for text, addresses in ((b"first", [host, *others]), (b"last", [*others, host]), (b"not named", others)):
            drop_from(receiver, addresses)
            receiver.sendto(text, receiver.getsockname())
        assert receiver.recv(99) == b"not named"


def test_a_taken_port_is_an_error():
    (first,) = listen("127.0.0.1", 0)
    with first, pytest.raises(OSError, match="in use"):
        listen(*first.getsockname())


@pytest.mark.parametrize("addresses", [1, 50, MAX_ADDRESSES, 5000])
def test_a_flood_from_any_number_of_addresses_keeps_to_the_budget_and_gets_no_probe_blocked(addresses):
    budget, accepted, paused_until, seconds, rate = RequestBudget(), 0, 0, 30, 2000
    for tick in range(seconds * rate):
        now, address = tick / rate, "kubelet" if tick % (2 * rate) == 0 else str(tick % addresses)
        budget.unblock(now)
        if address not in budget.blocked and now >= paused_until:
            budget.connected(address, now)
            accepted, paused_until = accepted + 1, now + budget.pause(now)
        assert "kubelet" not in budget.blocked
    assert accepted <= REQUESTS_PER_SECOND * (seconds + 11)
    assert addresses > 50 or paused_until <= now


async def test_waiting_requests_share_one_fresh_answer_and_a_rest_follows_each(monkeypatch):
    made, rests, sleep = [], [], asyncio.sleep
    monkeypatch.setattr(limits.time, "process_time", lambda: 0.1 * len(made))
    monkeypatch.setattr(limits.asyncio, "sleep", lambda seconds: rests.append(seconds) or sleep(0))

    async def make():
        made.append(b"%d" % len(made))
        return made[-1]

    answers = PacedAnswers(0.05)
    assert await asyncio.gather(*(answers.get(make) for _ in range(100))) == [b"0"] * 100
    assert await asyncio.gather(answers.get(make), answers.get(make, b"another query")) == [b"1", b"2"]
    assert rests[1:] == pytest.approx([2, 2], abs=0.9)
