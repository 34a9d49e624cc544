"""runtimehook installed on the real node, under a real kubelet."""

import json
import re
import shutil
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import grpc
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from testnode import IMAGE, Node, NodeError, ensure_image
from testnode.cluster import registry
from testnode.cluster.control_plane import Cluster
from testnode.guest import containerd, probe, product

from runtimehook.model.cluster import READY, RESOURCE
from runtimehook.store.config_file import digest
from tests.support import PROJECT
from tests.support.standins.protos import cri

CONTAINERD = "/run/containerd/containerd.sock"
PROXY = "/run/runtimehook/cri.sock"


class Setup(NamedTuple):
    node: str
    mismatched: bool
    frontend: str

    def __str__(self):
        return f"{self.node}-{'mismatched' if self.mismatched else 'healthy'}-{self.frontend}"


SETUPS = [
    *(Setup(node, mismatched, "proxy") for node in ("stable", "legacy") for mismatched in (False, True)),
    *(Setup("stable", mismatched, "nri") for mismatched in (False, True)),
    Setup("next", False, "nri"),
]
TUNED = ("tuned", "next_tuned")
# These are only for the tests that name their node.
BY_NAME = {
    "older": [Setup("older", False, "proxy")],
    TUNED: [Setup("tuned", False, "nri"), Setup("tuned", False, "proxy"), Setup("next_tuned", False, "nri")],
}
CLUSTER = Setup("stable", False, "cluster")  # likewise: a cluster with NRI on, and no runtimehook yet
CLUSTERS = {CLUSTER: containerd.DEBIAN, Setup("stable", False, "cluster-2.3"): containerd.BUILT}
EACH_CLUSTER = tuple(setup.frontend for setup in CLUSTERS)


def on(usual="", gate=None, **wanted):
    """Runs a test on every set-up that has these properties; a tuple allows several values.

    `usual` and `gate` are regular expressions for the names of set-ups. Those that `usual` does not match are left to
    --thorough, and CI runs only those that `gate` matches.
    """

    def fits(setup):
        return all(getattr(setup, key) in (v if isinstance(v, tuple) else (v,)) for key, v in wanted.items())

    def param(setup):
        marks = [pytest.mark.node, pytest.mark.guest]
        if not re.search(usual, str(setup)):
            marks.append(pytest.mark.thorough)
        if gate and re.search(gate, str(setup)):
            marks.append(pytest.mark.gate)
        return pytest.param(setup, id=str(setup), marks=marks)

    setups = BY_NAME.get(wanted.get("node"), SETUPS)
    if wanted.get("frontend") in (*EACH_CLUSTER, EACH_CLUSTER):
        setups = CLUSTERS
    return pytest.mark.parametrize("rig", [param(setup) for setup in setups if fits(setup)], indirect=True)


V2 = ("stable", "next")
NAMESPACES = ("default", "kube-public")  # The cluster's tests may put workloads in these.
DAEMON = ("--namespace", "kube-system", "--selector", "app.kubernetes.io/name=runtimehook")


def copy_project(target):
    """Leaves out the caches, to which the gate's other pytest process writes meanwhile."""
    generated = shutil.ignore_patterns(".git", "*venv", ".*_cache", ".hypothesis", "__pycache__")
    return shutil.copytree(PROJECT, target, symlinks=True, ignore=generated)


def container(name="main", script="", requests=None, limits=None, then="exec sleep 9999", **others):
    resources = {"requests": requests or {}, "limits": limits or {}}
    return {"name": name, "image": IMAGE, "command": probe.command(script, then), "resources": resources, **others}


def pod(name, *containers, ask=None, init=(), **main):
    annotations = {f"runtimehook.io/{key}": value for key, value in (ask or {}).items()}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"app": name}, "annotations": annotations},
        "spec": {
            "hostNetwork": True,
            "terminationGracePeriodSeconds": 0,
            "initContainers": list(init),
            "containers": list(containers) or [container(**main)],
        },
    }


def rule(app, **settings):
    return {"name": app, "match": {"labels": {"app": app}}, **settings}


def dial(socket):
    options = [("grpc.default_authority", "localhost"), ("grpc.max_reconnect_backoff_ms", 200)]
    return grpc.insecure_channel(f"unix:{socket}", options)


class Lab:
    def __init__(self):
        self._node = self._rig = None
        self._installed = False

    @contextmanager
    def excusing_the_emulator(self):
        """Ends the block with a warning if the guest was lost to the emulator. No other failure is excused."""
        try:
            yield
        except Exception as error:
            if not (self._node and self._node.machine.emulation_failed()):
                raise
            warnings.warn(f"the guest was lost at {error!r}:\n{self._node.machine.console()}", stacklevel=1)
            self.close()

    def rig(self, setup):
        with self.excusing_the_emulator():
            return self._set_up(setup)
        return self._set_up(setup)

    def _set_up(self, setup):
        is_new = self._node is None or self._node.name != setup.node or not self._node.machine.alive()
        self._installed &= not is_new
        if setup in CLUSTERS:
            return self._cluster(setup, booted=is_new and self._take_node(setup))
        if not is_new and self._rig and self._rig.setup == setup:
            self._rig.clean()
            return self._rig
        self.forget()
        with ThreadPoolExecutor() as pool:  # The host builds the package while the guest boots or resets.
            package = None if self._installed else pool.submit(product.build, ensure_image(setup.node), PROJECT)
            if not (is_new and self._take_node(setup)):
                self._node.reset(mismatched=setup.mismatched, nri=setup.frontend == "nri")
            if package:
                product.install(self._node, package.result())
                self._installed = True
        self._rig = Rig(self._node, setup)
        return self._rig

    def _take_node(self, setup):
        """Returns whether the node has just booted into this set-up, and so needs no reset."""
        self.close()
        try:
            self._node = Node.attach()  # one from `hack/node up` saves the boot while developing
        except NodeError:
            self._node = Node.boot(setup.node, mismatched=setup.mismatched, nri=setup.frontend != "proxy")
            return True
        assert self._node.name == setup.node, f"the running node is not {setup.node}: hack/node down"
        return False

    def _cluster(self, setup, booted):
        """One cluster serves both containerds, because changing the runtime is far quicker than starting another."""
        if not isinstance(self._rig, ClusterRig):
            self.forget()
            self._rig = ClusterRig(self._node, setup, booted)
        else:
            self._rig.clean()
        self._rig.setup = setup
        containerd.use(self._node, CLUSTERS[setup])
        return self._rig

    def forget(self):
        if self._rig:
            self._rig.close()
        self._rig = None

    def close(self):
        self.forget()
        if self._node:
            self._node.close()
        self._node = None


class Rig:
    def __init__(self, node, setup):
        """Takes a node that has just been reset for this set-up."""
        self.node, self.setup, self.unit = node, setup, f"runtimehook-{setup.frontend}"
        self.configured = self.in_pod = False
        # With no timer, whatever a test sees was done on an event, and never by a later repair.
        node.write("/etc/default/runtimehook", "RUNTIMEHOOK_RECONCILE_INTERVAL=0\n")
        node.run(f"runtimehook install --mode {setup.frontend}")
        node.start_kubelet()  # which names containerd's socket, as kubeadm does
        self.wait_until_served()
        self.channel = dial(node.forward(CONTAINERD))
        self.kubelets_socket = node.forward(PROXY if setup.frontend == "proxy" else CONTAINERD)

    def close(self):
        self.channel.close()

    def wait_until_served(self, times=1):
        if self.setup.frontend == "nri":
            self.node.wait(lambda: self.log().count("registered with NRI runtime") >= times, "NRI's registration")

    def clean(self):
        self.node.run("rm -f /etc/kubernetes/manifests/*; systemctl start kubelet")
        self.node.wait(lambda: all(item.state for item in self.call("ListPodSandbox", cri.Pods).items), "no pods")
        if self.configured:
            self.configure()
        assert "internal error" not in self.log()

    def use_daemonset(self, config):
        """Replaces the unit with the DaemonSet's pod. A static pod has no ConfigMap, Secret or account."""
        self.node.run(f"systemctl stop {self.unit}; rm -r /run/runtimehook")
        template = yaml.safe_load((PROJECT / "deploy/base/daemonset.yaml").read_text())["spec"]["template"]
        spec = template["spec"]
        del spec["serviceAccountName"]
        spec["volumes"][0] = {"name": "config", "hostPath": {"path": "/etc/runtimehook"}}
        spec["volumes"][1] = {"name": "metrics-token", "emptyDir": {}}
        self.node.write("/etc/runtimehook/config.yaml", yaml.safe_dump(config))
        metadata = template["metadata"] | {"name": "daemon"}
        with registry.serving(self.node) as images:
            spec["containers"][0]["image"] = registry.name_of(images.publish())
            self.daemon_pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
            self.add(self.daemon_pod)
            self.in_pod = True
            self.wait_until_ready()

    def wait_until_ready(self):
        ask = "exec 3<>/dev/tcp/127.0.0.1/9746; printf 'GET /readyz HTTP/1.0\\r\\n\\r\\n' >&3; head -1 <&3"
        self.node.wait(lambda: " 200 " in self.node.run(ask, check=False), "the daemon", timeout=240, interval=1)

    def kill_daemon(self, ready=True):
        """systemd or kubelet starts it again."""
        self.node.run("pkill -KILL --full 'runtimehook (nri|proxy)$'; sleep 1")
        if ready:
            self.wait_until_ready()

    def log(self):
        if self.in_pod:
            return self.node.run("cat /var/log/pods/*/runtimehook/*.log", check=False)
        return self.node.run(f"journalctl --quiet --output cat --unit {self.unit}")

    def updates_by_cri(self):
        """Returns containerd's log lines about container updates. Earlier tests on this set-up may have left some."""
        journal = self.node.run("journalctl --quiet --output cat --unit containerd")
        return [line for line in journal.splitlines() if "UpdateContainerResources" in line]

    def cli(self, arguments):
        return json.loads(self.node.try_run(f"runtimehook {arguments} --json").stdout)

    def scrape(self, address="127.0.0.1"):
        """Asks from the node itself, with no credential."""
        fetch = f"import urllib.request as r; print(r.urlopen('http://{address}:9746/metrics').read().decode())"
        return self.node.run(f'python3 -c "{fetch}"')

    def metrics(self, name=""):
        """Each metric's sum, over all series or over one pod's."""
        sums = Counter()
        for family in text_string_to_metric_families(self.scrape()):
            for sample in family.samples:
                if not name or sample.labels.get("pod") == f"{name}-node":
                    sums[sample.name.removeprefix("runtimehook_")] += sample.value
        return sums

    def call(self, method, reply, request=None, channel=None):
        call = (channel or self.channel).unary_unary(f"/runtime.v1.RuntimeService/{method}")

        def answer():
            """The reply is in a list, because `wait` would take an empty one for no answer."""
            try:
                return [call((request or cri.Id()).SerializeToString(), timeout=120, wait_for_ready=True)]
            except grpc.RpcError as error:
                # containerd listens before it has recovered its containers, and refuses every call until then.
                if "server is not initialized yet" not in error.details():
                    raise

        return reply.FromString(*self.node.wait(answer, "containerd to recover its containers"))

    def call_as_kubelet(self, method, request):
        with dial(self.kubelets_socket) as channel:
            return self.call(method, cri.Id, request, channel)

    def configure(self, *rules, **top):
        self.configured = bool(rules or top)
        text = yaml.safe_dump({"rules": list(rules), **top})
        if self.in_pod:
            self.node.write("/etc/runtimehook/config.yaml", text)
        else:
            script = f"mkdir -p /etc/runtimehook; cat >/etc/runtimehook/config.yaml; systemctl reload {self.unit}"
            self.node.run(script, input=text)
        self.wait_for_config(text)

    def wait_for_config(self, text):
        record = "cat /run/runtimehook/node/daemon.json"
        self.node.wait(lambda: digest(text.encode()) in self.node.run(record, check=False), "the config to be loaded")

    def add(self, *pods):
        for manifest in pods:
            self.node.add_pod(manifest)

    def first_output(self, name, container_name="main"):
        return probe.report(self.node, name, container_name)

    def run(self, *pods):
        """Starts the pods together, and returns the first output of each one's first container."""
        self.add(*pods)
        firsts = [[self.first_output(p["metadata"]["name"], c["name"]) for c in p["spec"]["containers"]] for p in pods]
        return [outputs[0] for outputs in firsts]

    def sandboxes(self, name):
        return [
            item for item in self.call("ListPodSandbox", cri.Pods).items if item.metadata.name in (name, f"{name}-node")
        ]

    def running(self, name, container_name="main"):
        sandboxes = {item.id for item in self.sandboxes(name) if item.state == 0}
        for item in self.call("ListContainers", cri.Containers).containers:
            if item.pod_sandbox_id in sandboxes and item.metadata.name == container_name and item.state == 1:
                return item.id
        return None

    def container_id(self, name, container_name="main"):
        return self.node.wait(lambda: self.running(name, container_name), f"{name}/{container_name} to run")

    def pid(self, name, container_name="main"):
        request = cri.Id(id=self.container_id(name, container_name), verbose_or_timeout=1)
        return json.loads(self.call("ContainerStatus", cri.ContainerStatus, request).info["info"])["pid"]

    def cgroups(self, name, container_name="main"):
        """/proc/<pid>/cgroup, by controller."""
        lines = (
            line.split(":", 2) for line in self.node.read(f"/proc/{self.pid(name, container_name)}/cgroup").split()
        )
        found = {controller: path for _, controllers, path in lines for controller in controllers.split(",")}
        return {"unified": found[""]} if self.node.cgroup_v2 else {key: path for key, path in found.items() if key}

    def folder(self, name, container_name="main", controller="cpu"):
        cgroups = self.cgroups(name, container_name)
        return "/sys/fs/cgroup" + (cgroups.get("unified") or f"/{controller}{cgroups[controller]}")

    def value(self, folder, file):
        return self.node.read(f"{folder}/{file}").strip()

    def expect(self, folder, file, value):
        self.node.wait(lambda: self.value(folder, file) == value, f"{folder}/{file} to read {value}", timeout=60)

    def stat(self, folder, file, key):
        return int(dict(line.split() for line in self.value(folder, file).splitlines())[key])

    def hold_still(self, *names):
        """On a mismatched v2 node kubelet keeps replacing each sandbox, so it is stopped at a moment when all run."""
        for _ in range(5 if self.setup.mismatched else 0):
            self.node.wait(lambda: all(map(self.running, names)), "the pods to run at one time")
            self.node.stop_kubelet()
            time.sleep(2)  # containerd finishes a stop that kubelet had begun
            if all(map(self.running, names)):
                return
            self.node.run("systemctl start kubelet")


class ClusterRig(Rig):
    """The node in a cluster, as a user has it before the install. The cluster of `hack/node up` is reused."""

    def __init__(self, node, setup, booted):
        self.node, self.setup, self.in_pod = node, setup, True
        with ExitStack() as stack:
            self.cluster = Cluster.kept(node)
            if self.cluster:
                self.clean()
            else:
                if not booted:
                    node.reset(nri=True)
                self.cluster = stack.enter_context(Cluster(node))
                self.cluster.start_controllers()
                self.cluster.join()
            self.channel = stack.enter_context(dial(node.forward(CONTAINERD)))
            self._stack = stack.pop_all()

    def close(self):
        self._stack.close()

    def clean(self):
        assert "internal error" not in self.log()
        self.cluster.kubectl("delete", "resourcerules", "--all", check=False)  # The CRD may not be there yet.
        for namespace in NAMESPACES:
            delete = partial(self.cluster.kubectl, "delete", "--namespace", namespace, "--all")
            delete("deployments,statefulsets,daemonsets,cronjobs,jobs", "--cascade=orphan")
            delete("replicasets", "--cascade=orphan")
            delete("pods", "--grace-period=1")
        # The hook takes two minutes under emulation, and no pod is left to give anything back to.
        self.cluster.helm(
            "uninstall", "runtimehook", "--ignore-not-found", "--no-hooks", "--wait", "--cascade=foreground"
        )
        status = {"capacity": {RESOURCE: None}, "conditions": [{"type": READY, "$patch": "delete"}]}
        self.cluster.kubectl("patch", "node/node", "--subresource=status", "--patch", json.dumps({"status": status}))
        self.node.run("rm -rf /run/runtimehook /var/lib/runtimehook")
        for unit in ("kubepods-burstable.slice", "kubepods.slice"):  # The daemon's own pod was protected.
            self.node.run(f"systemctl set-property --runtime {unit} MemoryMin=0")

    def ready(self, *arguments):
        """Waits for a pod, which need not exist yet. A failure shows why it is not Ready."""
        try:
            for condition in ("create", "condition=Ready"):
                self.cluster.kubectl("wait", "pod", *arguments, "--for", condition, "--timeout", "280s")
        except NodeError:
            print(self.cluster.kubectl("describe", "pods", "--all-namespaces"), self.log())
            raise
