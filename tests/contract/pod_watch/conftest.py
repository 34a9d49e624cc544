"""The daemon watches pods, advertises CPUs and writes conditions. The node can grant 6 of its 8 CPUs."""

import pytest

from runtimehook.engine.cluster import pods, rules, watch
from tests.support.scenarios.pod_watch import ALL, advertises


@pytest.fixture(params=["proxy", "nri"])
def frontend(request):
    return request.param


@pytest.fixture
async def world(make_world, monkeypatch):
    monkeypatch.setattr(pods, "LONGEST_WAIT", 20)  # so that a busy machine fails no test
    monkeypatch.setattr(rules, "_GATHER", 0.001)
    monkeypatch.setattr(watch, "_FIRST_RETRY", 0.01)
    monkeypatch.setattr(watch, "_LONGEST_RETRY", 0.05)
    world = await make_world(api=True)
    await world.configure(cluster=ALL)
    await advertises(world, "6")
    return world
