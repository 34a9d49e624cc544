"""Workloads on the test cluster, and a tenant who may look at them."""

import json

from tests.support.node.rig import DAEMON

AS_TENANT = "--as=tenant"


def workload(kind, name, spec, **more):
    labels = {"app": name}
    template = {"metadata": {"labels": labels}, "spec": {"terminationGracePeriodSeconds": 1, **spec}}
    selector = {} if kind == "Job" else {"selector": {"matchLabels": labels}}
    version = "batch/v1" if kind == "Job" else "apps/v1"
    return {
        "apiVersion": version,
        "kind": kind,
        "metadata": {"name": name},
        "spec": {"template": template, **selector, **more},
    }


def busybox(script="exec sleep 9999", **resources):
    return {
        "containers": [{"name": "main", "image": "busybox", "command": ["sh", "-c", script], "resources": resources}]
    }


def pinned_pod():
    """The spec of a pod that every release can serve. It prints its CPUs and its quota."""
    script = "grep Cpus_allowed_list /proc/self/status; cat /sys/fs/cgroup/cpu.max; exec sleep 3600"
    spec = busybox(script, limits={"cpu": "2", "memory": "128Mi", "runtimehook.io/exclusive-cpus": "2"})
    return spec | {"readinessGates": [{"conditionType": "runtimehook.io/Applied"}]}


def create(rig, *objects):
    rig.cluster.kubectl("create", "-f", "-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))


def rolled_out(rig):
    """Under emulation the node needs close to three minutes to unpack the image, and twice that on a busy host."""
    status = ("rollout", "status", "daemonset/runtimehook", "--namespace", "kube-system", "--watch=false")
    rig.node.wait(lambda: "successfully" in rig.cluster.kubectl(*status), "the rollout", timeout=600, interval=2)
    return json.loads(rig.cluster.kubectl("get", "pods", *DAEMON, "-o", "json"))["items"][0]


def in_namespace(namespace, manifest):
    return manifest | {"metadata": manifest["metadata"] | {"namespace": namespace}}


def pod_name(rig, app, namespace="default"):
    """Waits until the workload has one pod."""
    pods = "get", "pods", "-n", namespace, "-l", f"app={app}", "-o", "jsonpath={.items[*].metadata.name}"
    return rig.node.wait(
        lambda: len(names := rig.cluster.kubectl(*pods).split()) == 1 and names[0], f"one pod of {app}"
    )


def let_tenant_list_pods(cluster, namespace):
    """Makes a user who may only list that namespace's pods."""
    for kind, *flags in (("role", "--verb=list", "--resource=pods"), ("rolebinding", "--role=tenant", "--user=tenant")):
        manifest = cluster.kubectl("create", kind, "tenant", *flags, "--dry-run=client", "-o", "json", "-n", namespace)
        cluster.kubectl("apply", "-f", "-", input=manifest)
