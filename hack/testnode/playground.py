"""A one-node cluster with the Helm chart installed, for the demo and to play with."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import own_image
from .busybox import IMAGE
from .cluster import CHART, Cluster
from .host import report
from .node import Node
from .programs import program

_RESOURCE = "runtimehook.io/exclusive-cpus"


@contextmanager
def chart_installed(node: Node) -> Iterator[Cluster]:
    """Needs a node with NRI on."""
    report("building the daemon's image, and starting the control plane")
    node.install(CHART.parents[2])
    own_image.load(node)
    with Cluster(node) as cluster:
        cluster.start_controllers()
        cluster.join()
        report("helm install runtimehook deploy/helm/runtimehook --set config.mode=enforce")
        cluster.install_chart(config={"mode": "enforce"})
        cluster.kubectl("wait", "node/node", "--for", "condition=RuntimehookReady", "--timeout", "280s")
        yield cluster


def serve(node: Node) -> None:
    """Keeps the control plane running for as long as the node does."""
    with chart_installed(node) as cluster:
        folders = ":".join(str(program(name).parent) for name in ("kubectl", "helm"))
        report(f"The cluster is up. In another shell:\n  export KUBECONFIG={cluster.admin_conf} PATH={folders}:$PATH")
        report("Pods need hostNetwork and the image " + IMAGE + ". Ctrl-C or `hack/node down` ends it all.")
        while node.machine.alive():
            time.sleep(1)


def _pinned(name: str, cpus: int) -> dict[str, Any]:
    limits = {"cpu": cpus, "memory": "64Mi", _RESOURCE: cpus}
    main = {"name": "main", "image": IMAGE, "command": ["sleep", "9999"], "resources": {"limits": limits}}
    spec = {"hostNetwork": True, "terminationGracePeriodSeconds": 0, "containers": [main]}
    gates = {"readinessGates": [{"conditionType": "runtimehook.io/Applied"}]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec | gates}


def demo(node: Node) -> None:
    def show(*arguments: str) -> None:
        print(f"\n$ kubectl {' '.join(arguments)}\n{cluster.kubectl(*arguments)}", end="", flush=True)

    def ready(name: str) -> None:
        cluster.kubectl("wait", f"pod/{name}", "--for", "condition=Ready", "--timeout", "280s")

    node.reset(nri=True)
    with chart_installed(node) as cluster:
        report(f"starting a pod with 4 of {_RESOURCE}, and one with 3")
        cluster.apply(_pinned("first", 4), node="")
        ready("first")
        cluster.apply(_pinned("second", 3), node="")
        cluster.kubectl("wait", "pod/second", "--for", "condition=PodScheduled=False")
        show("runtimehook", "nodes")
        show("runtimehook", "pods")
        show("delete", "pod", "first")
        ready("second")
        show("runtimehook", "pods")
