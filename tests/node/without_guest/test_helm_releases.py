"""Installs, upgrades and rollbacks with Helm 3 and Helm 4, on a control plane with its controllers and no node."""

import json
import shutil
import subprocess
import sys
import textwrap

import pytest
import yaml
from testnode import NodeError, daemon_image
from testnode.cluster.control_plane import CHART, Cluster
from testnode.programs import HELMS

from runtimehook.advice.rules import objects_text
from runtimehook.cli.daemon import access
from runtimehook.manifests.parts import parts_of
from runtimehook.report.metrics import render
from tests.support.node.admission import admitted, apply_rules, wait_for_admission
from tests.support.node.rig import pod
from tests.support.prometheus import define_pod_monitors, job_of_pod_monitor, prometheus, secret_value
from tests.support.scenarios.metrics import served
from tests.support.scenarios.plugin import rows_for
from tests.support.scenarios.rules import PINS, resource_rule
from tests.support.standins.fleet import api_pod, bursts
from tests.support.waiting import empty, eventually

pytestmark = pytest.mark.node
RELEASED = "e5ebdfc"


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        cluster.start_controllers()
        define_pod_monitors(cluster)
        yield cluster


@pytest.fixture(params=HELMS)
def helm(cluster, request):
    def run(*arguments, **values):
        given = ("--values", "-") if values else ()
        return cluster.helm(*map(str, arguments), *given, input=json.dumps(values), which=request.param)

    yield run
    run("uninstall", "runtimehook", "--no-hooks", "--ignore-not-found")


def daemonset(cluster):
    return json.loads(cluster.kubectl("get", "daemonset/runtimehook", "--namespace", "kube-system", "-o", "json"))[
        "spec"
    ]


def daemon(cluster):
    return daemonset(cluster)["template"]["spec"]["containers"][0]


def values_of(cluster, name):
    return [one.get("value") for one in daemon(cluster)["env"] if one["name"] == name]


def test_a_rollback_after_a_begun_uninstall_brings_the_daemon_back(cluster, helm):
    def gist():
        parts = ("args", "readinessProbe", "livenessProbe")
        return [daemonset(cluster)["updateStrategy"], *map(daemon(cluster).get, parts)]

    helm("install", "runtimehook", CHART)
    before = gist()
    uninstall = ("uninstall", "--daemonset=kube-system/runtimehook", "--kubeconfig", cluster.admin_conf)
    subprocess.run([sys.executable, "-m", "runtimehook", *uninstall], check=True)
    assert daemon(cluster)["args"] == ["give-back"]
    # No node runs the hook's Job, so Helm gives up on it and leaves the release as `uninstalling`.
    with pytest.raises(Exception, match=r"timed out|deadline exceeded"):
        helm("uninstall", "runtimehook", "--timeout=2s")
    helm("rollback", "runtimehook", "1")
    assert gist() == before


def test_a_users_variable_replaces_the_charts(cluster, helm):
    env = [{"name": "RUNTIMEHOOK_NODE_NAME", "value": "mine"}, *({"name": "TWICE", "value": one} for one in "ab")]
    helm("install", "runtimehook", CHART, env=env)
    assert values_of(cluster, "RUNTIMEHOOK_NODE_NAME") == ["mine"]
    assert values_of(cluster, "TWICE") == ["b"]
    assert helm("get", "hooks", "runtimehook").count("TWICE") == 1


def test_an_upgrade_from_a_release_keeps_the_users_variable_and_gives_the_pod_monitor_its_token(cluster, helm):
    name = "RUNTIMEHOOK_METRICS_ADDRESS"
    values = {"env": [{"name": name, "value": "0.0.0.0:9746"}], "podMonitor": {"enabled": True}}
    released = daemon_image.release(RELEASED) / CHART.relative_to(daemon_image.PROJECT)
    cluster.helm("install", "runtimehook", str(released), "--values", "-", input=json.dumps(values))
    helm("upgrade", "runtimehook", CHART, "--reuse-values")
    assert values_of(cluster, name)[-1:] == ["0.0.0.0:9746"]  # kubelet takes the last
    assert values_of(cluster, "RUNTIMEHOOK_METRICS_TOKEN_FILE")
    assert job_of_pod_monitor(cluster, 0)["authorization"]["credentials"]


def test_the_token_has_no_rights_outlasts_an_upgrade_and_changes_with_its_account(cluster, helm):
    def token():
        return secret_value(cluster, "runtimehook-metrics", "token")

    helm("install", "runtimehook", CHART, podMonitor={"enabled": True})
    first = token()
    can_i = ("auth", "can-i", "--list", "--namespace", "kube-system")
    assert cluster.kubectl(*can_i, "--token", first) == cluster.kubectl(*can_i, "--as", "system:serviceaccount:a:b")
    helm("upgrade", "runtimehook", CHART, "--reuse-values", "--set", "config.mode=enforce")
    assert token() == first
    cluster.kubectl("delete", "secret,serviceaccount", "runtimehook-metrics", "-n", "kube-system", "--ignore-not-found")
    helm("upgrade", "runtimehook", CHART, "--reuse-values")
    assert token() != first


@pytest.mark.parametrize("helm", HELMS[1:], indirect=True)
async def test_prometheus_as_the_pod_monitor_says_gets_every_series(
    cluster, helm, make_world, monkeypatch, caplog, tmp_path
):
    helm("install", "runtimehook", CHART, podMonitor={"enabled": True})
    # This is what kubelet does: it puts the keys of the volume's Secret into the folder where that is mounted.
    folder, _, key = values_of(cluster, "RUNTIMEHOOK_METRICS_TOKEN_FILE")[0].rpartition("/")
    (mount,) = (one for one in daemon(cluster)["volumeMounts"] if one["mountPath"] == folder)
    (volume,) = (one for one in daemonset(cluster)["template"]["spec"]["volumes"] if one["name"] == mount["name"])
    (tmp_path / key).write_text(secret_value(cluster, volume["secret"]["secretName"], key))

    world = await make_world()
    await world.configure({"name": "db", "cpuset": "exclusive"})
    await world.kubelet.run(await world.kubelet.pod('pay"roll\\'), cpu=2000)
    await world.settle()
    everything = render(world.engine.figures(), world.host().cgroups).decode()
    assert 'pod="pay\\"roll\\\\"' in everything
    monkeypatch.setattr(access, "is_loopback", lambda _: False)
    async with served(world, caplog, tmp_path / key) as port:
        with prometheus(tmp_path, job_of_pod_monitor(cluster, port)) as server:
            await eventually(lambda: server.lacks(everything), until=empty, timeout=90)


def test_an_upgrade_from_a_release_installs_and_updates_the_crd_and_an_uninstall_keeps_the_rules(
    cluster, helm, tmp_path
):
    def described():
        return cluster.kubectl("get", "crd", "resourcerules.runtimehook.io", "-o", "json")

    cluster.kubectl("delete", "crd", "resourcerules.runtimehook.io", "--ignore-not-found")
    released = daemon_image.release(RELEASED) / CHART.relative_to(daemon_image.PROJECT)
    config = {"mode": "enforce", "rules": [{"match": {"namespaces": ["default"]}, **PINS}]}
    cluster.helm("install", "runtimehook", str(released), "--values", "-", input=json.dumps({"config": config}))
    helm("upgrade", "runtimehook", CHART, "--reuse-values")
    wait_for_admission(cluster)
    [made] = admitted(cluster, pod("db", limits={"cpu": "2"}, ask={"cpuset": "exclusive", "require": "cpuset"}))
    assert parts_of(made) == []

    apply_rules(cluster, resource_rule("mine", cpuBurst="10%"))
    crd = shutil.copytree(CHART, tmp_path / "chart") / "crd.yaml"
    crd.write_text(crd.read_text().replace("Gives CPU and memory", "A later text"))
    helm("upgrade", "runtimehook", crd.parent, "--reuse-values")
    assert "A later text" in described()
    helm("uninstall", "runtimehook", "--no-hooks")
    helm("install", "runtimehook", CHART)
    assert "A later text" not in described()
    assert "deleted" in cluster.kubectl("delete", "resourcerule", "mine")


@pytest.mark.parametrize("cures", [0, 1, 2, None], ids=["no cure", "one", "two", "the plugin failed"])
def test_the_old_recipe_for_rules_deletes_nothing(cluster, helm, cures, tmp_path):
    def rules():
        text = cluster.kubectl("get", "configmap/runtimehook", "-n", "kube-system", "-o", "jsonpath={.data.*}")
        return yaml.safe_load(text)["rules"]

    helm("install", "runtimehook", CHART, config={"rules": (mine := [{"name": "db", "memoryMin": "75%"}])})
    pods = [api_pod(f"web-{n}", "a", owner=f"web-{n}") for n in range(cures or 0)]
    printed = "" if cures is None else objects_text(rows_for(pods, *(bursts(one["metadata"]["name"]) for one in pods)))
    (values := tmp_path / "values.yaml").write_text("config:\n" + textwrap.indent(printed, "  "))
    with pytest.raises(NodeError):
        helm("upgrade", "runtimehook", CHART, "--reuse-values", "--values", values, "--set", "config.mode=enforce")
    assert rules() == mine
