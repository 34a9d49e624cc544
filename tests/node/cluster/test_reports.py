"""What the pods' conditions and the plugin say under an earlier release's policy, to a tenant, and in an outage."""

import json
import re
from datetime import datetime

import yaml
from testnode import daemon_image
from testnode.cluster import registry

from runtimehook.model.cluster import HELD_UP, READY, REQUIRED
from tests.support import PROJECT
from tests.support.node.judge import cpus_in
from tests.support.node.rig import on
from tests.support.node.workloads import AS_TENANT, busybox, create, let_tenant_list_pods, rolled_out

RELEASE = "e5ebdfc"  # Its policy does not know HeldUp.


def condition(rig, kind, *what):
    found = json.loads(rig.cluster.kubectl("get", *what, "-o", "json"))
    conditions = (found["items"][0] if "items" in found else found)["status"].get("conditions", ())
    return next((one for one in conditions if one["type"] == kind), {})


def apply_role_and_policy(rig, tree):
    chart, only = str(tree / "deploy/helm/runtimehook"), ("-s", "templates/rbac.yaml", "-s", "templates/policy.yaml")
    objects = rig.cluster.helm("template", "runtimehook", chart, "--kube-version", "1.34.3", *only)
    # Under Helm's name, so that the uninstall meets no other owner of these fields.
    rig.cluster.kubectl("apply", "--server-side", "--force-conflicts", "--field-manager=helm", "-f", "-", input=objects)


def start_gated_pod(rig, name):
    """Returns the seconds from its container's start until its gate opened, by the node's clock."""
    metadata = {"name": name, "namespace": "shop", "annotations": {"runtimehook.io/cpuset": "exclusive"}}
    metadata["annotations"]["runtimehook.io/require"] = "cpuset"
    spec = busybox(limits={"cpu": "2", "memory": "32Mi"}) | {"readinessGates": [{"conditionType": REQUIRED}]}
    create(
        rig,
        {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec | {"terminationGracePeriodSeconds": 1}},
    )
    rig.ready("-n", "shop", name)
    started = rig.cluster.kubectl("get", "pod", "-n", "shop", name, "-o", "jsonpath={..running.startedAt}")
    opened = condition(rig, REQUIRED, "pod", "-n", "shop", name)["lastTransitionTime"]
    return (datetime.fromisoformat(opened) - datetime.fromisoformat(started)).total_seconds()


def check_that_a_refused_condition_delays_no_gate(rig):
    def node():
        return condition(rig, READY, "node", "node").get("message", "")

    def held_up():
        return condition(rig, HELD_UP, "pods", "-n", "shop", "-l", "app=bursty")

    rig.node.wait(lambda: f"{HELD_UP} cannot be reported" in node(), "the Node to tell", timeout=420, interval=3)
    print(node())
    advice = json.loads(rig.cluster.kubectl("runtimehook", "advise", "-n", "shop", "-o", "json", check=False))
    assert (advice["items"], held_up()) == ([], {})
    assert "the API server refuses it" in advice["unanswered"]["node"]
    while_refused = start_gated_pod(rig, "db")
    assert "cannot be reported" in node()

    apply_role_and_policy(rig, PROJECT)
    as_usual = start_gated_pod(rig, "twin")
    print(f"The gate opened after {while_refused:.0f} s under {RELEASE}'s policy, and {as_usual:.0f} s under today's.")
    assert "cannot set a pod's condition" not in rig.log()
    assert while_refused <= as_usual + 10, "a refused write is retried after 60 s"
    print(rig.node.wait(held_up, "the next retry", timeout=420, interval=3)["message"])
    rig.node.wait(lambda: "pods are judged" in node(), "the Node to recover", interval=2)


def check_that_a_tenant_gets_advice(rig):
    def plugin(*words):
        return rig.cluster.kubectl("runtimehook", *words, "-n", "shop", AS_TENANT)

    for right in ("get pods -n shop", "list events -n shop", "list nodes", "list pods -n kube-system"):
        assert rig.cluster.kubectl("auth", "can-i", *right.split(), AS_TENANT, check=False).strip() == "no"
    assert re.search(r"Deployment/bursty .* bursts +elasticCpuQuota: 600%", plugin("advise"))
    bursty = rig.cluster.kubectl("get", "pods", "-n", "shop", "-l", "app=bursty", "-o", "jsonpath={..metadata.name}")
    print(why := plugin("why", bursty))
    assert "add a rule with elasticCpuQuota: 600%" in why
    assert 'cannot list resource "nodes"' in why
    cpuset = json.loads(plugin("why", "db", "-o", "json"))["containers"][0]["settings"]["cpuset"]
    assert (cpuset["state"], cpuset["wanted"]) == ("ok", rig.value(rig.folder("db"), "cpuset.cpus.effective"))


def check_that_a_reboot_with_no_daemon_leaves_no_claim(rig, image):
    def said(*flags):
        commands = [("pods", "-n", "shop"), ("why", "-n", "shop", "db"), ("advise", "-n", "shop")]
        return [rig.cluster.kubectl("runtimehook", *words, *flags, check=False) for words in commands]

    def container():
        return rig.cluster.kubectl(
            "get", "pod", "-n", "shop", "db", "-o", "jsonpath={..containerStatuses[0].containerID}"
        )

    grant, before = rig.value(rig.folder("db"), "cpuset.cpus.effective"), container()
    claim = re.compile(rf"\b{grant}\b|is True")
    assert all(map(claim.search, said()[:2]))
    rig.cluster.registry.withdraw(image)
    # containerd has an image under its tag, its digest and its id, and kubelet finds it by any of them.
    images = "ctr -n k8s.io images"
    digest = f"$({images} ls name=={registry.name_of(image)} | awk 'NR == 2 {{print $3}}')"
    rig.node.run(f'{images} rm $({images} ls | grep -F "{digest}" | cut -d " " -f 1)')
    rig.node.reboot()

    rig.node.wait(lambda: rig.running("db"), "the container to run again", timeout=400, interval=1)
    assert cpus_in(rig.value(rig.folder("db"), "cpuset.cpus.effective")) == set(range(8))
    for moment in ("as it runs", "once kubelet has reported it"):
        outputs = [*said(AS_TENANT), *said()]
        print(moment, *outputs, sep="\n")
        assert [text for text in outputs if claim.search(text)] == []
        assert all("stale" in outputs[number] for number in (0, 1, 3, 4))
        rig.node.wait(lambda: container() not in ("", before), "kubelet's report", timeout=300, interval=2)
    rig.node.wait(lambda: "ImagePull" in said()[0], "the daemon's pod to say why", timeout=300, interval=3)
    assert "kubectl describe pod -n kube-system runtimehook-" in said()[1]
    [node] = json.loads(rig.cluster.kubectl("runtimehook", "nodes", "-o", "json"))["items"]
    assert (node["stale"], node["grantedCpus"]) == (True, None)
    assert "since the node rebooted" in node["message"]


@on(frontend="cluster")
def test_a_refused_held_up_delays_no_gate_a_tenant_gets_advice_and_a_reboot_with_no_daemon_leaves_no_claim(
    rig, request
):
    cluster = rig.cluster
    cluster.kubectl("create", "namespace", "shop")
    request.addfinalizer(lambda: cluster.kubectl("delete", "namespace", "shop"))
    let_tenant_list_pods(cluster, "shop")
    bursty = yaml.safe_load((PROJECT / "examples/bursty.yaml").read_text())
    bursty["metadata"]["namespace"] = "shop"
    create(rig, bursty)
    rig.ready("-n", "shop", "-l", "app=bursty")
    image = cluster.registry.publish()
    request.addfinalizer(cluster.registry.publish)  # The uninstall needs the image.
    cluster.install_chart(config={"mode": "enforce"})
    apply_role_and_policy(rig, daemon_image.release(RELEASE))  # The daemon's first verdict is over a minute away.
    rolled_out(rig)

    check_that_a_refused_condition_delays_no_gate(rig)
    check_that_a_tenant_gets_advice(rig)
    check_that_a_reboot_with_no_daemon_leaves_no_claim(rig, image)
