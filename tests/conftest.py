import asyncio
import gc
import logging
import os
import sys
from pathlib import Path

import pytest
import uvloop
from hypothesis import HealthCheck, settings

from runtimehook.engine import config as configuration
from runtimehook.frontends.nri import link
from tests.support.world import FRONTENDS, World

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure():
    """Build machines often turn bytecode off. Each command that a test starts would then compile the whole package."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False


def pytest_collection_finish():
    """Spares each garbage collection a walk through all the modules and the collected tests."""
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption(
        "--node",
        nargs="?",
        const="stable,legacy,older,tuned",
        default="",
        metavar="NAMES",
        help="also run the tests that need a real node, on these nodes (default: stable,legacy,older,tuned)",
    )
    areas = sorted(path.stem.removeprefix("test_") for path in Path(__file__).parent.glob("node/*/test_*.py"))
    parser.addoption("--area", action="append", choices=areas, help="run only the real-node tests of this area")
    parser.addoption("--thorough", action="store_true", help="run each real-node test on every set-up that it fits")
    parser.addoption("--pods", type=int, default=10, help="pod lifecycles in the soak test, for each front end")
    parser.addoption("--at-once", type=int, default=5, help="how many of them begin in each round of faults")
    parser.addoption("--seed", default="0", help="chooses the soak test's pods and faults")
    parser.addoption("--calls", type=int, default=4000, help="calls in the test for leaks")


def pytest_asyncio_loop_factories(config, item):
    """A test that has a fixture named `clock` moves the loop's clock, which only asyncio's own loop allows."""
    if "clock" in item.fixturenames:
        return {"asyncio": asyncio.SelectorEventLoop}
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(autouse=True)
def no_internal_errors(request, caplog, monkeypatch):
    """The engine survives its own faults, so without this a test would too."""
    monkeypatch.setattr(configuration, "_STEADY_FOR", 0)
    monkeypatch.setattr(link, "_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(link, "_STALL_CHECK_SECONDS", 0.002)
    # On a busy machine the daemon would give up on its records before the test reads them.
    monkeypatch.setattr("runtimehook.engine.controllers.records._LONGEST_WAIT", 20)
    caplog.set_level(logging.INFO, "runtimehook")
    yield
    if not request.node.get_closest_marker("faulty"):
        # grpcio has one poller for the whole process, and each test has a loop of its own. A daemon has only one.
        records = (one for one in caplog.get_records("call") if "PollerCompletionQueue" not in str(one.msg))
        assert [record for record in records if record.exc_info] == []


@pytest.fixture(params=FRONTENDS)
def frontend(request):
    return request.param


@pytest.fixture
async def make_world(frontend):
    worlds = []

    async def make(daemon=True, **options):
        worlds.append(World(frontend, **options))
        return await worlds[-1].open(daemon)

    yield make
    for world in worlds:
        await world.close()


@pytest.fixture
async def world(make_world):
    return await make_world()
