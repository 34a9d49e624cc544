"""The chart's uninstall hook, with a real API server. The test stands in for the Job controller and for kubelets."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from testnode.cluster.control_plane import CHART, Cluster

from tests.support.node.admission import apply_rules
from tests.support.node.workloads import workload
from tests.support.scenarios.rules import PINS, resource_rule

pytestmark = pytest.mark.node
RESOURCE, APPLIED = "runtimehook.io/exclusive-cpus", "runtimehook.io/Applied"
SELECTOR = {"app.kubernetes.io/name": "runtimehook", "app.kubernetes.io/instance": "runtimehook"}


def create(cluster, kind, name, status, namespace="default", labels=None, **spec):
    metadata = {"name": name, "namespace": namespace, "labels": labels or {}}
    made = {"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec}
    cluster.kubectl("create", "-f", "-", input=json.dumps(made))
    patch = json.dumps({"status": status})
    cluster.kubectl("patch", kind, name, "--namespace", namespace, "--subresource", "status", "--patch", patch)


def daemon_pod(cluster, node, args, **state):
    status = {"containerStatuses": [{"name": "runtimehook", "state": state}]}
    containers = [{"name": "runtimehook", "image": "any", "args": args}]
    spec = {"nodeName": node, "containers": containers, "serviceAccountName": "runtimehook"}
    create(cluster, "Pod", f"{args[0]}-{node}", status, "kube-system", SELECTOR, **spec)


def test_the_hook_cleans_the_cluster_with_its_own_rights_and_names_each_node_that_has_not_given_back(tmp_path):
    nodes = ("done", "failed", "unreachable", "not-ours")
    with Cluster() as cluster, ThreadPoolExecutor() as pool:
        cluster.helm("install", "runtimehook", str(CHART), "--set", "uninstall.timeoutSeconds=8,config.mode=enforce")
        apply_rules(cluster, resource_rule("db", {"labels": {"app": "db"}}, **PINS))
        main = [{"name": "main", "image": "any", "resources": {"limits": {"cpu": "2"}}}]
        create(cluster, "Pod", "admitted", {}, labels={"app": "db"}, nodeName="done", containers=main)
        create(cluster, "Pod", "pending", {}, labels={"app": "db"}, containers=main)
        by_hand = {"containers": main, "initContainers": [{"name": "runtimehook-wait", "image": "any"}]}
        create(cluster, "Pod", "by-hand", {}, nodeName="done", **by_hand)
        cluster.kubectl("create", "-f", "-", input=json.dumps(workload("StatefulSet", "idle", by_hand, replicas=0)))
        for node in nodes:
            ready = [{"type": "RuntimehookReady", "status": "True"}]
            create(cluster, "Node", node, {"capacity": {RESOURCE: "6"}, "conditions": ready})
            spec = {"containers": [{"name": "main", "image": "any"}], "readinessGates": [{"conditionType": APPLIED}]}
            ours = [{"type": kind, "status": "True"} for kind in (APPLIED, "runtimehook.io/HeldUp")]
            create(cluster, "Pod", node, {"conditions": ours}, nodeName=node, **spec)
        daemon_pod(cluster, "unreachable", ["nri"])
        hooks = cluster.helm("get", "hooks", "runtimehook")
        cluster.kubectl("apply", "-f", "-", input=hooks)
        (job,) = (one["spec"]["template"]["spec"] for one in yaml.safe_load_all(hooks) if one["kind"] == "Job")
        token = cluster.kubectl("create", "token", job["serviceAccountName"], "--namespace", "kube-system").strip()
        (kubeconfig := tmp_path / "kubeconfig").write_text(cluster.kubeconfig(token))

        command = [sys.executable, "-m", "runtimehook", *job["containers"][0]["args"], "--kubeconfig", kubeconfig]
        env = os.environ | {one["name"]: one["value"] for one in job["containers"][0]["env"]}
        running = pool.submit(subprocess.run, command, env=env, capture_output=True, text=True)
        patched = "jsonpath={.spec.template.spec.containers[0].args[0]}=give-back"
        cluster.kubectl("wait", "daemonset/runtimehook", "--namespace", "kube-system", "--for", patched)
        daemon_pod(cluster, "done", ["give-back"], terminated={"exitCode": 0, "message": "ml/a, ml/b"})
        daemon_pod(cluster, "failed", ["give-back"], terminated={"exitCode": 1, "message": "error: no runtime\n"})

        done = running.result()
        assert done.returncode == 0, done.stderr
        assert "the node unreachable has not given back: its kubelet has not stopped the daemon" in done.stdout
        assert "the node failed has not given back: give-back failed: error: no runtime." in done.stdout
        assert "in default, remove from Pod/done: runtimehook's readiness gate." in done.stdout
        assert "in default, remove from StatefulSet/idle: the init container runtimehook-wait." in done.stdout
        assert "the pod default/by-hand cannot start again: its runtimehook-wait container was written" in done.stdout
        assert "delete the pod default/pending, whose replacement will start: it is not scheduled" in done.stdout
        assert "admitted" not in done.stdout
        released = json.loads(cluster.kubectl("get", "pod", "admitted", "-o", "json"))
        assert released["metadata"]["annotations"]["runtimehook.io/released"] == "true"
        bindings = cluster.kubectl("get", "mutatingadmissionpolicybindings", "-o", "jsonpath={..metadata.name}")
        assert bindings == "runtimehook-rules-labels"
        assert "warning: on the node done, restart the pods ml/a, ml/b. A resize" in done.stdout
        assert "1 of 3 node(s) have given back" in done.stdout
        for kind in ("nodes", "pods"):
            found = json.loads(cluster.kubectl("get", kind, "--output", "json"))["items"]
            for one in found:  # A gate stays, and is open.
                conditions = one["status"].get("conditions", [])
                conditions[:] = (c for c in conditions if (c["status"], c.get("reason")) != ("True", "Uninstalled"))
            marked = [one["metadata"]["name"] for one in found if "runtimehook" in json.dumps(one["status"]).lower()]
            assert marked == ["not-ours"]
        names = "jsonpath={.items[*].involvedObject.name}"
        events = cluster.kubectl("get", "events", "--field-selector", "reason=NotGivenBack", "--output", names)
        assert events.split() == ["failed", "unreachable"]
        message = "jsonpath={.items[*].message}"
        assert "ml/a, ml/b" in cluster.kubectl("get", "events", "--field-selector", "reason=RestartPods", "-o", message)

        # An uninstall that was interrupted after this deletion runs the hook again.
        cluster.kubectl("delete", "daemonset/runtimehook", "--namespace", "kube-system", "--wait=false")
        again = subprocess.run(command, capture_output=True, text=True, check=False)
        assert (again.returncode, "there is no DaemonSet kube-system/runtimehook" in again.stdout) == (0, True)

        rendered = cluster.helm("template", "runtimehook", str(CHART), "--kube-version", "1.34.3")
        assert "kind: Job" not in rendered
