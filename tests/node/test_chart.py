"""The Helm chart, its policies and its alerts, with a real API server and no node."""

import json
import subprocess

import pytest
import yaml
from testnode.cluster import CHART, Cluster
from testnode.programs import program

from runtimehook.host.cgroups import at
from runtimehook.host.machine import Host
from runtimehook.model.figures import Counts, Figures, Measured, NodeFigures
from runtimehook.report import metrics
from tests.node.rig import PROJECT, container, pod
from tests.support.tree import Tree

pytestmark = pytest.mark.node
RESOURCE = "runtimehook.io/exclusive-cpus"


def objects(*command):
    text = subprocess.run([program(command[0]), *command[1:]], capture_output=True, check=True, text=True).stdout
    return {one["kind"]: one for one in yaml.safe_load_all(text) if one}


def rendered(*flags):
    return objects(
        "helm", "template", "runtimehook", CHART, "--namespace", "kube-system", "--kube-version", "1.34.3", *flags
    )


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        cluster.install_chart(mutatingPolicy={"enabled": True}, startupTaint={"enabled": True})
        yield cluster


@pytest.mark.gate
def test_the_chart_and_the_kustomize_files_say_the_same():
    def gist(made):
        spec, policy = made["DaemonSet"]["spec"]["template"]["spec"], made["ValidatingAdmissionPolicy"]["spec"]
        spec["containers"][0].pop("imagePullPolicy", None)
        del spec["volumes"][0]["configMap"]["name"], policy["matchConditions"]
        config = yaml.safe_load(made["ConfigMap"]["data"]["config.yaml"])
        return sorted(made), spec, policy, made["ClusterRole"]["rules"], config

    assert gist(rendered()) == gist(objects("kubectl", "kustomize", PROJECT / "deploy"))
    assert yaml.safe_load(rendered()["ConfigMap"]["data"]["config.yaml"])["mode"] == "observe"


@pytest.mark.gate
def test_each_alert_fires_on_the_series_that_the_daemon_exports_and_only_when_it_should(tmp_path):
    made = rendered("--set", "prometheusRule.enabled=true,podMonitor.enabled=true")
    (endpoint,) = made["PodMonitor"]["spec"]["podMetricsEndpoints"]
    assert (endpoint["honorLabels"], endpoint["relabelings"][0]["replacement"]) == (True, "runtimehook")
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(made["PrometheusRule"]["spec"]))
    tree = Tree(tmp_path / "host", partitions=True)
    tree.make("/kubepods/main")
    tree.write("/kubepods/main", "cpu.stat", "usage_usec 1")
    tree.write("/kubepods/main", "memory.min", 4096)

    def series(bad):
        tree.write("/kubepods", "memory.min", 0 if bad else 4096)
        tree.write("/kubepods/main", "cpuset.cpus.partition", "root invalid" if bad else "root")
        running, held_back = (
            [Measured("db", "pg", "main", "1", at("/kubepods/main"), 1)],
            [("db", "waits", "main")] * bad,
        )
        node = NodeFigures({}, {"cpuset": bad}, 0, 0, 0, 0, bad, bad, 0, running, held_back=held_back)
        text = metrics.render(
            Figures("nri", "enforce", "", not bad, not bad, 0, Counts(late=bad), node), Host(tree.root).cgroups
        )
        for line in text.decode().splitlines():
            name, _, value = line.rpartition(" ")
            if not line.startswith("#"):
                step = value if name == "runtimehook_late_total" else 0
                yield {"series": name, "values": f"{value}+{step}x30"}

    def case(inputs, firing):
        samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
        check = {"expr": 'max by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "20m", "exp_samples": samples}
        return {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}

    names = [rule["alert"] for rule in made["PrometheusRule"]["spec"]["groups"][0]["rules"]]
    assert "RuntimehookPodHeldBack" in names
    dead = [{"series": 'up{job="runtimehook"}', "values": "0+0x30"}]
    cases = [case(list(series(1)), names), case(list(series(0)), []), case(dead, ["RuntimehookDown"])]
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": cases}))
    done = subprocess.run(
        [program("promtool"), "test", "rules", tmp_path / "test.yaml"], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_daemons_token_writes_only_our_fields_of_its_own_node_and_its_pods(cluster):
    taints = [{"key": key, "effect": "NoSchedule"} for key in ("runtimehook.io/not-ready", "theirs")]
    for name in ("mine", "other"):
        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "spec": {"taints": taints}}
        cluster.kubectl("create", "-f", "-", input=json.dumps(node | {"status": {"capacity": {"cpu": "8"}}}))
        cluster.apply(pod(name), node=name)
    daemon = pod("daemon")
    daemon["metadata"]["namespace"], daemon["spec"]["serviceAccountName"] = "kube-system", "runtimehook"
    cluster.apply(daemon, node="mine")
    create = ("create", "token", "runtimehook", "--namespace", "kube-system")
    bound = cluster.kubectl(*create, "--bound-object-kind", "Pod", "--bound-object-name", "daemon").strip()

    def allowed(what, patch, token=bound):
        path = f"/api/v1/{what}".replace("pods/", "namespaces/default/pods/") + ("" if "spec" in patch else "/status")
        refusal = cluster.patch_as(token, path, patch)
        assert not refusal or "runtimehook may" in refusal, refusal
        return not refusal

    def condition(kind):
        return {"status": {"conditions": [{"type": kind, "status": "True"}]}}

    ours, label = {"status": {"capacity": {RESOURCE: "4"}}}, {"metadata": {"labels": {"role": "admin"}}}
    assert [
        allowed("nodes/other", ours),
        allowed("nodes/mine", ours, cluster.kubectl(*create).strip()),
        allowed("pods/other", condition("runtimehook.io/Applied")),
        allowed("nodes/mine", label),
        allowed("pods/mine", label),
        allowed("nodes/mine", {"status": {"capacity": {"cpu": "99"}}}),
        allowed("nodes/mine", condition("Ready")),
        allowed("pods/mine", condition("Ready")),
        allowed("pods/mine", {"status": {"phase": "Failed"}}),
        allowed("nodes/mine", {"spec": {"unschedulable": True}}),
        allowed("nodes/mine", {"spec": {"taints": taints[:1]}}),
    ] == [False] * 11
    assert [
        allowed("nodes/mine", ours),
        allowed("nodes/mine", {"status": {"capacity": {RESOURCE: None}}}),
        allowed("nodes/mine", condition("RuntimehookReady")),
        allowed("pods/mine", condition("runtimehook.io/Applied")),
        allowed("nodes/mine", {"spec": {"taints": taints[1:]}}),
    ] == [True] * 5


def test_the_mutating_policy_counts_the_containers_that_would_get_exclusive_cpus(cluster):
    sizes = {"db": "2", "sidecar": "200m", "opted-out": "1"}
    containers = [container(name, limits={"cpu": cpu}) for name, cpu in sizes.items()]
    containers += [container("bare"), container("bursts", requests={"cpu": "1"}, limits={"cpu": "2"})]
    manifest = pod(
        "annotated", *containers, init=[container("init", limits={"cpu": "3000m"})], ask={"cpuset": "exclusive"}
    )
    manifest["metadata"]["annotations"]["cpuset.runtimehook.io/opted-out"] = "shared"
    spec = json.loads(cluster.kubectl("create", "-f", "-", "-o", "json", input=json.dumps(manifest)))["spec"]
    counts = {
        one["name"]: (one["resources"]["requests"][RESOURCE], one["resources"]["limits"][RESOURCE])
        for one in (*spec["initContainers"], *spec["containers"])
        if RESOURCE in one["resources"].get("limits", {})
    }
    assert counts == {"init": ("3", "3"), "db": ("2", "2")}
    listed = json.loads(cluster.kubectl("runtimehook", "pods", "-l", "app=annotated", "-o", "json"))["items"]
    assert [(one["name"], one["applied"], one["reason"]) for one in listed] == [("annotated", None, "Pending")]
