"""A real kube-apiserver and etcd on loopback, with Node and RBAC authorisation, and the test node joined to them."""

import base64
import json
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from .host import NodeError, building, cache_dir, call, tail, which
from .machine import free_port
from .node import Node

KUBELET_CONF = "/etc/kubernetes/kubelet.conf"
_VERSION = "1.34.3"
_VARIABLE = "RUNTIMEHOOK_TEST_CONTROL_PLANE"
_USERS = {"admin": "admin,1,system:masters", "kubelet": "system:node:node,2,system:nodes"}


def _programs() -> Path:
    if given := os.environ.get(_VARIABLE):
        return Path(given)
    target = cache_dir() / f"control-plane-{_VERSION}"
    if not target.is_dir():
        if not which("micromamba"):
            raise NodeError(
                f"micromamba is missing\nhint: or set {_VARIABLE} to a folder with kube-apiserver, kubectl and etcd"
            )
        with building(target) as scratch:
            packages = (f"kubernetes-server={_VERSION}", f"kubernetes-client={_VERSION}", "etcd")
            call("micromamba", "create", "-y", "-q", "-p", scratch / "env", "--no-deps", "-c", "conda-forge", *packages)
    return target / "env/bin"


class Cluster:
    def __init__(self, node: Node) -> None:
        self._node, self._bin = node, _programs()
        self._stack = ExitStack()
        self._folder = Path(tempfile.mkdtemp(prefix="rh-cluster-"))
        self._stack.callback(shutil.rmtree, self._folder)
        self._port, self._kubelet_port = free_port(), free_port()
        self._tokens = {name: os.urandom(16).hex() for name in _USERS}
        self._server: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def kubectl(self, *arguments: str, input: str | None = None, check: bool = True) -> str:
        command: list[str | Path] = [
            self._bin / "kubectl",
            "--kubeconfig",
            self._folder / "admin.conf",
            "--cache-dir",
            self._folder,
            *arguments,
        ]
        done = subprocess.run(command, input=input, capture_output=True, text=True, check=False, timeout=120)
        if check and done.returncode:
            raise NodeError(
                f"kubectl {' '.join(arguments)}: {done.stderr}\n{tail((self._folder / 'log').read_text(), 5)}"
            )
        return done.stdout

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

    def join(self) -> None:
        node, port = self._node, self._kubelet_port
        for option, number in (("-R", self._port), ("-L", port)):
            route = f"127.0.0.1:{number}:127.0.0.1:{number}"
            call(*node.ssh_command("-O", "forward", option, route))
            self._stack.callback(subprocess.run, node.ssh_command("-O", "cancel", option, route), capture_output=True)
        node.write(KUBELET_CONF, self.kubeconfig(self._tokens["kubelet"]))
        node.write(
            "/etc/default/kubelet", f"KUBELET_EXTRA_ARGS=--kubeconfig={KUBELET_CONF} --cloud-provider=external\n"
        )
        node.start_kubelet(config={"port": port})
        node.wait(lambda: "node" in self.kubectl("get", "nodes", "-o", "name"), "kubelet to register")
        # What a cloud provider and the controller manager would do. The address leads to the forwarded port.
        address = json.dumps({"status": {"addresses": [{"type": "InternalIP", "address": "127.0.0.1"}]}})
        self.kubectl("patch", "node", "node", "--subresource", "status", "--type", "merge", "--patch", address)
        self.kubectl("create", "serviceaccount", "default")

    def stop_api_server(self) -> None:
        if self._server:
            self._server.kill()
            self._server.wait()

    def _spawn(self, program: str, **flags: object) -> "subprocess.Popen[bytes]":
        arguments = (f"--{name.replace('_', '-')}={value}" for name, value in flags.items())
        with open(self._folder / "log", "ab") as log:
            process = self._stack.enter_context(
                subprocess.Popen([self._bin / program, *arguments], stdout=log, stderr=log)
            )
        self._stack.callback(process.kill)
        return process

    def _start(self) -> None:
        folder, (clients, peers) = self._folder, (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        key, certificate = folder / "key.pem", folder / "certificate.pem"
        subject = ("-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1")
        call("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate, *subject)
        self._authority = base64.b64encode(certificate.read_bytes()).decode()
        (folder / "tokens.csv").write_text("".join(f"{self._tokens[name]},{user}\n" for name, user in _USERS.items()))
        (folder / "admin.conf").write_text(self.kubeconfig(self._tokens["admin"]))
        self._spawn(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=clients,
            advertise_client_urls=clients,
            listen_peer_urls=peers,
        )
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
            service_account_issuer="https://127.0.0.1",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_cluster_ip_range="10.96.0.0/24",
            kubelet_preferred_address_types="InternalIP",
        )
        self._node.wait(lambda: self.kubectl("get", "--raw", "/readyz", check=False) == "ok", "the API server")
