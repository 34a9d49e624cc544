"""What `kubectl runtimehook` says, from the objects that real daemons have written."""

import json
import re
from copy import deepcopy

from runtimehook.engine.cluster import node
from tests.support.manual import blocks, page
from tests.support.scenarios.plugin import run_plugin
from tests.support.waiting import eventually
from tests.support.world import needs_outcomes

CONDITIONS = {"conditions": True}
pytestmark = needs_outcomes


def plugin(nodes, *arguments):
    return run_plugin(*arguments, nodes=nodes).stdout


def row(found, command):
    [one] = json.loads(plugin([found], command, "-o", "json"))["items"]
    return one


async def test_a_config_is_staged_as_the_manual_says(make_world):
    text = page("stage-a-config")
    (label, _, upgrade), [shown] = (block.splitlines() for block in blocks(text, "sh")), blocks(text, "text")
    *_, canary, value = label[0].split()
    groups, nodes = json.loads(re.search("config.nodeGroups=(.*)'", upgrade[0])[1]), []
    for name in ("node-1", "node-2", "node-3"):
        world = await make_world(api=True)
        container = await world.kubelet.run(await world.kubelet.pod("web", "shop", cpu=1000), cpu=1000)
        world.api.node["metadata"]["labels"] = dict([value.split("=")] * (name == canary))
        await world.configure({"cpuBurst": "100%"}, mode="observe", cluster=CONDITIONS, nodeGroups=groups)
        digest = world.store.load().daemon.config_digest
        await eventually(lambda api=world.api: api.condition()[2] or "", contains=digest)
        assert world.read(container, "cpu.max.burst") == ("100000" if name == canary else "0")
        nodes.append(world.api.node | {"metadata": {"name": name}})
    assert plugin(nodes, *upgrade[1].split()[2:]).split() == re.sub("[0-9a-f]{12}", digest, shown).split()


async def test_a_node_is_stale_when_its_heartbeat_stops_unless_the_daemon_said_that_it_stopped(make_world, monkeypatch):
    def aged():
        found = deepcopy(world.api.node)
        found["status"]["conditions"][0]["lastHeartbeatTime"] = "2020-01-01T00:00:00Z"
        return found

    monkeypatch.setattr(node, "HEARTBEAT_SECONDS", 0.05)
    world = await make_world(api=True)
    await world.configure(cluster=CONDITIONS)
    await eventually(lambda: world.api.condition()[0], equals="True")
    settled = len(world.api.patches)
    await eventually(lambda: len(world.api.patches), until=lambda count: count > settled + 2)
    [beat] = world.api.patches[-1]["status"]["conditions"]
    assert "lastHeartbeatTime" in beat
    assert "lastTransitionTime" not in beat
    alive, killed = row(world.api.node, "nodes"), row(aged(), "nodes")
    assert [(one["ready"], one["stale"]) for one in (alive, killed)] == [(True, False), (None, True)]
    assert "no heartbeat since 2020-01-01T00:00:00Z" in killed["message"]
    assert plugin([aged()], "nodes", "--no-headers").split()[:2] == ["node", "Stale"]
    assert "0/1" in plugin([aged()], "configs")
    await world.stop_daemon()
    assert plugin([aged()], "nodes", "--no-headers").split()[:2] == ["node", "False"]


async def test_the_plugin_says_that_a_start_up_is_over_and_why_a_resize_has_failed(make_world):
    world = await make_world(api=True)
    await world.configure({"startupCpuQuota": "2", "startupDuration": "1s"}, cluster=CONDITIONS)
    world.api.bind(nodeName="node")
    await world.kubelet.run(await world.kubelet.pod(cpu=200), cpu=200)
    found = world.api.pods["app"]

    def pods():
        return run_plugin("pods", "-o", "json", pods=[found], nodes=[world.api.node]).stdout

    await eventually(pods, contains="its start-up is over")
    # kubelet copies the error of a refused update into this condition.
    refused = {"type": "PodResizeInProgress", "status": "True", "reason": "Error", "message": "8 exclusive CPUs needed"}
    found["status"]["conditions"].append(refused)
    assert json.loads(pods())["items"][0]["message"].endswith("over). Its resize has failed: 8 exclusive CPUs needed")
