"""A database on the test cluster beside an unprotected twin and an ordinary pod, and the means to disturb them."""

import json
import re
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from datetime import datetime
from typing import NamedTuple

from testnode.cluster import registry
from testnode.guest import containerd
from testnode.programs import program

from runtimehook.frontends.nri.codec import Channel, Decoder, Kind, Message, encode
from runtimehook.manifests.parts import wait_container
from runtimehook.model.workload.fail_closed import REQUIRED_PLUGINS
from runtimehook.wire import nri_pb2 as nri
from tests.support.node.judge import cpus_in
from tests.support.node.rig import CLUSTERS, rule
from tests.support.node.workloads import busybox, rolled_out, workload

RESOURCE = "runtimehook.io/exclusive-cpus"
# kubelet cannot start the daemon's container while the ConfigMap behind this variable is missing.
_GO_AHEAD = {"name": "GO_AHEAD", "valueFrom": {"configMapKeyRef": {"name": "go-ahead", "key": "value"}}}
# The first reading uses only shell built-ins, so nothing comes between it and the container's start.
_LOG_CPUS = """while :; do
    while read key value; do [ $key = Cpus_allowed_list: ] && echo $value; done </proc/self/status
    sleep 1
done"""
_CREATE_CONTAINER = 1 << 3  # NRI's event 4


class Reading(NamedTuple):
    time: datetime
    attempt: int
    cpus: frozenset[int]


def logging_pod(cpus=0, named=True):
    limits = {"cpu": cpus, "memory": "32Mi"} | ({RESOURCE: cpus} if named else {})
    return busybox(_LOG_CPUS, **({"limits": limits} if cpus else {}))


def _database(name, annotations=None, **spec):
    gates = {"readinessGates": [{"conditionType": "runtimehook.io/Required"}]}
    manifest = workload("StatefulSet", name, logging_pod(2) | gates | spec, replicas=1)
    manifest["spec"]["template"]["metadata"]["annotations"] = {"runtimehook.io/require": "cpuset"} | (annotations or {})
    return manifest


class Site:
    """The chart, enforcing on the test cluster, with a daemon that a test can hold back."""

    def __init__(self, rig):
        self.rig, self.node, self.kubectl = rig, rig.node, rig.cluster.kubectl
        self.validates = CLUSTERS[rig.setup] == containerd.BUILT
        self._let_the_daemon_start()
        config = {"mode": "enforce", "rules": [rule("urgent", priority=100)]}
        self.values = {"config": config, "env": [_GO_AHEAD]}
        rig.cluster.install_chart(**self.values)
        rolled_out(rig)
        rig.wait_until_ready()
        runtime = ("get", "node", "node", "-o", "jsonpath={..containerRuntimeVersion}")
        self.wait(lambda: f"://{CLUSTERS[rig.setup]}." in self.kubectl(*runtime), "kubelet to report its containerd")

    def wait(self, predicate, what):
        return self.node.wait(predicate, what, timeout=400, interval=2)

    def apply(self, *objects):
        self.kubectl("apply", "-f", "-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))

    def start_databases(self):
        """`protected` has only one protection, written by hand, so that each is proved alone."""
        if self.validates:
            protected = _database("protected", {REQUIRED_PLUGINS: '["runtimehook"]'})
        else:
            image = registry.name_of(self.rig.cluster.registry.publish())
            waiter = wait_container(image, {"limits": {"cpu": "500m", "memory": "64Mi"}}) | {"volumeMounts": []}
            protected = _database("protected", initContainers=[waiter], automountServiceAccountToken=False)
        self.apply(protected, _database("control"), workload("StatefulSet", "ordinary", logging_pod()))
        for name in ("protected", "control", "ordinary"):
            self.kubectl("rollout", "status", f"statefulset/{name}", "--timeout", "280s")
        self.wait_until_settled()

    def wait_until_settled(self, databases=("protected-0", "control-0")):
        """Each database is Ready on two CPUs of its own, and the ordinary pod has the rest."""

        def settled():
            if not all(map(self.is_ready, databases)):
                return False
            *grants, shared = (self.cpus(name) for name in (*databases, "ordinary-0"))
            in_order = sorted(cpu for cpus in (*grants, shared) for cpu in cpus)
            return {len(grant) for grant in grants} == {2} and in_order == list(range(8))

        self.wait(settled, "the databases to be Ready on their grants")

    def pod(self, name):
        return json.loads(self.kubectl("get", "pod", name, "-o", "json", "--ignore-not-found") or '{"status": {}}')

    def is_ready(self, name):
        return _ready(self.pod(name)).get("status") == "True"

    def status(self, name, key="containerStatuses"):
        return self.pod(name)["status"].get(key, [{"state": {}, "restartCount": -1}])[0]

    def attempt(self, name):
        return self.status(name)["restartCount"]

    def runs_after(self, name, attempt):
        status = self.status(name)
        return status["restartCount"] > attempt and "running" in status["state"] and self.is_ready(name)

    def readings(self, name, after=-1):
        """What the pod's container has logged in the attempts after that one, oldest first."""
        folder = f"/var/log/pods/default_{name}_{self.pod(name)['metadata']['uid']}/main"
        lines = re.findall(r"(?m)/(\d+)\.log:(\S+) stdout F (\S+)$", self.node.run(f"grep -rs F {folder}", check=False))
        every = (Reading(datetime.fromisoformat(time), int(n), frozenset(cpus_in(cpus))) for n, time, cpus in lines)
        return sorted(reading for reading in every if reading.attempt > after)

    def cpus(self, name):
        return next((reading.cpus for reading in reversed(self.readings(name))), frozenset())

    def refusals(self, name):
        """The messages of the pod's failed creates."""
        selector = f"involvedObject.uid={self.pod(name)['metadata']['uid']},reason=Failed"
        return self.kubectl("get", "events", "--field-selector", selector, "-o", "jsonpath={.items[*].message}")

    def daemon_pid(self):
        return self.rig.pid(rolled_out(self.rig)["metadata"]["name"], "runtimehook")

    def kill(self, pid):
        self.node.run(f"kill -KILL {pid}")

    def daemon_runs(self):
        return self.node.try_run("exec 3<>/dev/tcp/127.0.0.1/9746").returncode == 0

    @contextmanager
    def daemon_held_back(self):
        """A daemon that ends in this block, by a kill or a reboot, does not start again before the block ends."""
        self.kubectl("delete", "configmap", "go-ahead", "--namespace", "kube-system")
        try:
            yield
            assert not self.daemon_runs()
        finally:
            self._let_the_daemon_start()

    def _let_the_daemon_start(self):
        metadata = {"name": "go-ahead", "namespace": "kube-system"}
        self.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"value": "yes"}})

    @contextmanager
    def watching(self, name):
        """Yields a function that returns each change of the pod's Ready condition so far, as (since, is it true)."""
        path = f"/api/v1/namespaces/default/pods?watch=1&resourceVersion=0&fieldSelector=metadata.name={name}"
        command = (program("kubectl"), "--kubeconfig", self.rig.cluster.admin_conf, "get", "--raw", path)

        def history():
            assert watch.poll() is None
            with open(events.name) as stream:
                seen = (_ready(json.loads(line)["object"]) for line in stream if line.endswith("\n"))
                changes = ((one["lastTransitionTime"], one["status"] == "True") for one in seen if one)
                return [(datetime.fromisoformat(since), ready) for since, ready in dict.fromkeys(changes)]

        with tempfile.NamedTemporaryFile() as events, subprocess.Popen(command, stdout=events) as watch:
            try:
                self.wait(history, "the watch to begin")
                yield history
            finally:
                watch.kill()

    def kill_the_daemon_in_the_create_of(self, name):
        """Kills the pod's container, and then the daemon while containerd waits for its answer to the next create.

        A second NRI plugin, which containerd calls just before the daemon, tells when that create has begun.
        """
        daemon, container = self.daemon_pid(), self.rig.pid(name)
        with socket.socket(socket.AF_UNIX) as link:
            link.settimeout(200)
            link.connect(str(self.node.forward("/run/nri/nri.sock")))
            for request, answer in _nri_calls(link):
                if request.method == "Configure":
                    answer(nri.ConfigureResponse(events=_CREATE_CONTAINER))
                elif request.method == "Synchronize":
                    answer(nri.SynchronizeResponse())
                    self.kill(container)
                elif nri.Pod.FromString(nri.ShallowEvent.FromString(request.payload).pod).name != name:
                    answer(nri.CreateContainerResponse())
                else:
                    self.node.run(f"kill -STOP {daemon}")
                    answer(nri.CreateContainerResponse())
                    self.node.run(f"sleep 2; kill -KILL {daemon}")
                    return
        raise AssertionError("containerd hung up on the test's plugin")


def _nri_calls(link):
    """Registers a plugin, and yields each of containerd's calls with a function that answers it."""
    registration = nri.RegisterPluginRequest(plugin_name="trigger", plugin_idx="10").SerializeToString()
    request = nri.Request(service="nri.pkg.api.v1alpha1.Runtime", method="RegisterPlugin", payload=registration)
    link.sendall(encode(Message(Channel.RUNTIME, 1, Kind.REQUEST, request.SerializeToString())))
    decoder = Decoder()
    while data := link.recv(2**16):
        for call in (message for message in decoder.feed(data) if message.channel is Channel.PLUGIN):

            def answer(reply, stream=call.stream):
                body = nri.Response(payload=reply.SerializeToString()).SerializeToString()
                link.sendall(encode(Message(Channel.PLUGIN, stream, Kind.RESPONSE, body)))

            yield nri.Request.FromString(call.body), answer


def _ready(pod):
    return next((one for one in pod["status"].get("conditions", []) if one["type"] == "Ready"), {})


def while_ready(readings, history):
    """The readings that were taken while the pod was Ready. kubelet and containerd read the same clock."""
    return [one for one in readings if [False, *(ready for since, ready in history if since <= one.time)][-1]]
