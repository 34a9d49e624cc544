"""The dashboard's queries, against a real Prometheus that scrapes the daemon."""

import asyncio
import json
import subprocess

import pytest
import yaml
from testnode.programs import program

from tests.support import PROJECT
from tests.support.prometheus import prometheus
from tests.support.scenarios.loans import NodeLoad
from tests.support.scenarios.metrics import served
from tests.support.standins.counters import BURSTY, RECLAIMED, Workloads

CHART = PROJECT / "deploy/helm/runtimehook"


def has_data(server, expression):
    found = server.query(expression.replace("$namespace", ".*").replace("$__rate_interval", "1m"))
    return any(float(one["value"][1]) for one in found)


@pytest.fixture
def panels():
    command = program("helm"), "template", "rh", CHART, "--set=dashboard.enabled=true", "-s=templates/monitoring.yaml"
    made = yaml.safe_load(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    assert made["metadata"]["labels"]["grafana_dashboard"] == "1"
    return json.loads(made["data"]["runtimehook.json"])["panels"]


@pytest.mark.node  # Prometheus comes from Debian and Helm from conda-forge, as the control plane's programs do.
async def test_every_panel_has_data(world, panels, monkeypatch, caplog, tmp_path):
    load = Workloads(world, monkeypatch)
    await load.run("app", RECLAIMED | BURSTY | {"burst": 0.01}, ask={"cpu-quota": "lots"})
    node = NodeLoad(world, monkeypatch, load)
    await world.configure({"match": {"labels": {"app": "borrower"}}, "elasticCpuQuota": "300%"})
    borrower = await world.kubelet.run(await world.kubelet.pod(cpu=500, labels={"app": "borrower"}), cpu=500)
    empty = {(panel["title"], one["refId"]): one["expr"] for panel in panels for one in panel["targets"]}
    async with served(world, caplog) as daemon:
        job = {
            "job_name": "runtimehook",
            "honor_labels": True,
            "static_configs": [{"targets": [f"127.0.0.1:{daemon}"]}],
        }
        with prometheus(tmp_path, job) as server:
            for _ in range(120):
                await load.wait(30)
                await node.samples(3, 0, {borrower: 1.5})
                if not (empty := {title: query for title, query in empty.items() if not has_data(server, query)}):
                    break
                await asyncio.sleep(0.5)
    assert empty == {}
