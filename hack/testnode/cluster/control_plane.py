"""A real control plane on loopback, with Node and RBAC authorisation, and the test node joined to it."""

import base64
import json
import os
import shutil
import ssl
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self
from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

from .. import daemon_image
from ..guest.machine import free_port
from ..host import NodeError, call, tail
from ..node import Node
from ..programs import program
from . import pod_network, registry, tunnel

KUBELET_CONF = "/etc/kubernetes/kubelet.conf"
_CHART_FOLDER = "deploy/helm/runtimehook"
CHART = daemon_image.PROJECT / _CHART_FOLDER
_OFFER = "/var/lib/kubelet/test-cluster.json"  # A reset removes this folder.
_USERS = {"admin": "admin,1,system:masters", "kubelet": "system:node:node,2,system:nodes"}
# Not the node lifecycle controller: under emulation it would evict the pods of a node that is only slow.
_CONTROLLERS = (
    "cronjob,daemonset,deployment,job,replicaset,statefulset,ttl-after-finished,"
    "clusterrole-aggregation,garbagecollector,namespace,podgc,root-ca-cert-publisher,serviceaccount,serviceaccount-token"
)
# Otherwise kubelet waits up to five minutes to start a container again after a test has held it back.
_SHORT_BACK_OFF = {
    "featureGates": {"KubeletCrashLoopBackOffMax": True},
    "crashLoopBackOff": {"maxContainerRestartPeriod": "5s"},
}


class Cluster:
    """Without a node it is only an API server."""

    registry: registry.Registry  # from `join` on

    def __init__(self, node: Node | None = None, folder: Path | None = None) -> None:
        self._node = node
        self._stack = ExitStack()
        self._folder = folder or Path(tempfile.mkdtemp(prefix="rh-cluster-"))
        self.admin_conf = self._folder / "admin.conf"
        self._port = free_port()
        self._tokens = {name: os.urandom(16).hex() for name in _USERS}
        self._server: subprocess.Popen[bytes] | None = None

    def offer(self) -> None:
        """Lets other processes find this cluster with `kept`, until the node is reset."""
        assert self._node
        state = {"folder": str(self._folder), "port": self._port, "registry": self.registry.address}
        self._node.write(_OFFER, json.dumps(state))

    @classmethod
    def kept(cls, node: Node) -> Self | None:
        """The cluster of `hack/node up --cluster`, if the node is still in it. It is running: do not enter it."""
        if not (text := node.run(f"cat {_OFFER}", check=False)):
            return None
        state = json.loads(text)
        cluster = cls(node, Path(state["folder"]))
        cluster._port, cluster.registry = state["port"], registry.Registry(state["registry"])
        return cluster

    def __enter__(self) -> Self:
        self._stack.callback(shutil.rmtree, self._folder)
        try:
            self._start()
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def kubectl(self, *arguments: str, input: str | None = None, check: bool = True) -> str:
        return self._client("kubectl", arguments, input, check)

    def helm(self, *arguments: str, input: str | None = None, which: str = "helm") -> str:
        """`which` is one of programs.HELMS."""
        return self._client(which, ("--namespace", "kube-system", *arguments), input, check=True)

    def install_chart(self, tree: Path = daemon_image.PROJECT, python: str = "", **values: Any) -> None:
        """Installs or upgrades to the chart of a tree. With a node, it first builds that tree's image on `python`."""
        if self._node:
            values = {"image": self.registry.publish(tree, python)} | values
        chart = str(tree / _CHART_FOLDER)
        self.helm("upgrade", "--install", "runtimehook", chart, "--values", "-", input=json.dumps(values))

    def environment(self) -> dict[str, str]:
        """What a shell needs to use this cluster. kubectl finds its plugin beside this Python."""
        folders = (*(program(name).parent for name in ("kubectl", "helm")), Path(sys.executable).parent)
        path = os.pathsep.join((*map(str, folders), os.environ["PATH"]))
        return {"HOME": str(self._folder), "KUBECONFIG": str(self.admin_conf), "PATH": path}

    def apply(self, *pods: dict[str, Any], node: str = "node") -> None:
        """With no `node`, the scheduler chooses one."""
        for pod in pods:
            pod["spec"] |= {"nodeName": node, "automountServiceAccountToken": False, "dnsPolicy": "Default"}
        self.kubectl("apply", "-f", "-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": pods}))

    def kubeconfig(self, token: str) -> str:
        """The same port is the API server on the host and in the guest."""
        cluster = {"server": f"https://127.0.0.1:{self._port}", "certificate-authority-data": self._authority}
        return json.dumps(
            {
                "apiVersion": "v1",
                "kind": "Config",
                "clusters": [{"name": "test", "cluster": cluster}],
                "users": [{"name": "user", "user": {"token": token}}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": "user"}}],
                "current-context": "test",
            }
        )

    def patch_as(self, token: str, path: str, patch: object) -> str:
        """Returns the refusal, if there is one. kubectl would get the object first, which the token may not."""
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/strategic-merge-patch+json"}
        request = Request(f"https://127.0.0.1:{self._port}{path}", json.dumps(patch).encode(), headers, method="PATCH")
        trust = HTTPSHandler(context=ssl.create_default_context(cafile=self._folder / "certificate.pem"))
        try:
            build_opener(ProxyHandler({}), trust).open(request).close()
        except HTTPError as refusal:
            return str(json.load(refusal)["message"])
        return ""

    def join(self) -> None:
        node = self._node
        assert node
        self._stack.enter_context(node.sharing_port(self._port))
        self.registry = self._stack.enter_context(registry.serving(node))
        pod_network.set_up(node, self._port)
        node.write(KUBELET_CONF, self.kubeconfig(self._tokens["kubelet"]))
        node.write("/etc/default/kubelet", f"KUBELET_EXTRA_ARGS=--kubeconfig={KUBELET_CONF}\n")
        # kubelet refreshes a ConfigMap's volume at each sync of its pod.
        node.start_kubelet(config={"syncFrequency": "15s", **_SHORT_BACK_OFF})
        node.wait(lambda: "node" in self.kubectl("get", "nodes", "-o", "name"), "kubelet to register", interval=2)

    def start_controllers(self) -> None:
        """The scheduler, and the controllers of workloads, namespaces and service accounts."""
        shared = {"kubeconfig": self.admin_conf, "leader_elect": "false", "secure_port": 0}
        self._spawn("kube-scheduler", **shared)
        keys = {"root_ca_file": self._folder / "certificate.pem"}
        keys["service_account_private_key_file"] = self._folder / "key.pem"
        self._spawn("kube-controller-manager", controllers=_CONTROLLERS, **keys, **shared)

    @contextmanager
    def api_server_frozen(self) -> Iterator[None]:
        """Connections to the API server hang in this block. It works on a kept cluster too."""
        server = ("--full", f"kube-apiserver .*--secure-port={self._port} ")
        call("pkill", "-STOP", *server)
        try:
            yield
        finally:
            call("pkill", "-CONT", *server)

    def stop_api_server(self) -> None:
        if self._server:
            self._server.kill()
            self._server.wait()

    def _client(self, name: str, arguments: tuple[str, ...], input: str | None, check: bool) -> str:
        done = subprocess.run(
            [program(name), *arguments],
            input=input,
            env=os.environ | self.environment(),
            capture_output=True,
            text=True,
            check=False,
            timeout=300,
        )
        if check and done.returncode:
            raise NodeError(
                f"{name} {' '.join(arguments)}: {done.stderr}\n{tail((self._folder / 'log').read_text(), 5)}"
            )
        return done.stdout

    def _spawn(self, name: str, **flags: object) -> "subprocess.Popen[bytes]":
        arguments = (f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items())
        with open(self._folder / "log", "ab") as log:
            process = self._stack.enter_context(subprocess.Popen([program(name), *arguments], stdout=log, stderr=log))
        self._stack.callback(process.kill)
        return process

    def _start(self) -> None:
        folder, (clients, peers) = self._folder, (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        key, certificate = folder / "key.pem", folder / "certificate.pem"
        subject = ("-subj", "/CN=test", "-addext", f"subjectAltName=IP:127.0.0.1,IP:{pod_network.API_SERVICE}")
        call("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate, *subject)
        self._authority = base64.b64encode(certificate.read_bytes()).decode()
        (folder / "tokens.csv").write_text("".join(f"{self._tokens[name]},{user}\n" for name, user in _USERS.items()))
        self.admin_conf.write_text(self.kubeconfig(self._tokens["admin"]))
        self._spawn(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=clients,
            advertise_client_urls=clients,
            listen_peer_urls=peers,
        )
        egress = {}
        if self._node:
            egress["egress_selector_config_file"] = self._stack.enter_context(tunnel.to_node(self._node, folder))
        self._server = self._spawn(
            "kube-apiserver",
            etcd_servers=clients,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=self._port,
            endpoint_reconciler_type="none",
            tls_cert_file=certificate,
            tls_private_key_file=key,
            token_auth_file=folder / "tokens.csv",
            authorization_mode="Node,RBAC",
            enable_admission_plugins="NodeRestriction",
            disable_admission_plugins="TaintNodesByCondition",
            feature_gates="MutatingAdmissionPolicy=true",
            runtime_config="admissionregistration.k8s.io/v1beta1=true",
            service_account_issuer="https://127.0.0.1",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_cluster_ip_range=pod_network.SERVICES,
            kubelet_preferred_address_types="InternalIP",
            **egress,
        )
        deadline = time.monotonic() + 180
        while self.kubectl("get", "--raw", "/readyz", check=time.monotonic() > deadline) != "ok":
            time.sleep(1)
        self.kubectl("create", "serviceaccount", "default")
