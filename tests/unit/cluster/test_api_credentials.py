"""The daemon trusts what kubectl trusts, and takes the kubeconfig fields that kubectl takes."""

import asyncio
import base64
import json
import os
import ssl
import subprocess
import sys

import pytest

from runtimehook.clients.kubernetes import kubeconfig
from runtimehook.clients.kubernetes.api import Api
from runtimehook.clients.kubernetes.connect import proxy_from_environment
from runtimehook.clients.kubernetes.failures import ApiFailure
from tests.support.standins.api import FakeApi

V1 = "client.authentication.k8s.io/v1"


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    """Neither CA has a keyUsage extension, as on MicroK8s and on older EKS clusters."""
    folder = tmp_path_factory.mktemp("pki")
    (folder / "empty.cnf").write_text("[req]\ndistinguished_name=dn\n[dn]\n")

    def issue(name, extension, by=None):
        signer = f"-CA {by}.crt -CAkey {by}.key" if by else ""
        command = (
            f"openssl req -config empty.cnf -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 {signer} "
            f"-subj /CN={name} -addext {extension} -keyout {name}.key -out {name}.crt"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)

    for name, by in (("ca", None), ("stranger", None), ("intermediate", "ca")):
        issue(name, "basicConstraints=critical,CA:TRUE", by)
    issue("server", "subjectAltName=IP:127.0.0.1,DNS:kubernetes", "ca")
    issue("below", "subjectAltName=IP:127.0.0.1", "intermediate")
    issue("client", "extendedKeyUsage=clientAuth", "ca")
    return folder


@pytest.fixture
async def serve(tmp_path, pki):
    opened = []

    async def start(cluster=None, user=None, certificate="server"):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(pki / f"{certificate}.crt", pki / f"{certificate}.key")
        tls.load_verify_locations(pki / "ca.crt")
        tls.verify_mode = ssl.CERT_OPTIONAL
        server = await FakeApi(tmp_path / "kubeconfig").start(tls)
        server.write_kubeconfig({"certificate-authority": str(pki / "ca.crt")} | (cluster or {}), user)
        opened.append((server, Api(server.kubeconfig)))
        return opened[-1]

    yield start
    for server, api in opened:
        await api.close()
        server.stop()


async def ask(api):
    await api.request("get the version", "GET", "/version", {})


async def failure(api):
    with pytest.raises(ApiFailure) as caught:
        await ask(api)
    assert api.health.failure is caught.value
    return caught.value


def sent(server, name="Authorization"):
    return [value for key, value in server.requests[-1]["headers"] if key == name]


def encoded(path):
    return base64.encodebytes(path.read_bytes()).decode()  # wrapped, as `base64` prints it


def plugin(folder, status, version=V1, **more):
    """It adds what it is told to the file `calls`, one line a run."""
    reply = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status})
    log = f"print(os.environ['KUBERNETES_EXEC_INFO'], file=open({str(folder / 'calls')!r}, 'a'))"
    (folder / "plugin").write_text(f"#!{sys.executable}\nimport os\n{log}\nprint(os.environ['REPLY'])\n")
    (folder / "plugin").chmod(0o700)
    env = [{"name": "REPLY", "value": reply}]
    return {"exec": {"apiVersion": version, "command": "./plugin", "args": None, "env": env} | more}


async def test_a_ca_with_no_key_usage_is_trusted_though_a_strict_client_refuses_it(serve, pki):
    server, api = await serve()
    await ask(api)
    strict = ssl.create_default_context(cafile=pki / "ca.crt")
    strict.verify_flags |= ssl.VERIFY_X509_STRICT  # the default from Python 3.13 on
    with pytest.raises(ssl.SSLCertVerificationError, match="key usage"):
        await asyncio.open_connection("127.0.0.1", server.port, ssl=strict)
    assert len(server.requests) == 1


async def test_the_chain_and_the_name_are_still_checked(serve, pki):
    for cluster, words in (
        ({"certificate-authority": str(pki / "stranger.crt")}, "certificate"),
        ({"certificate-authority": None}, "certificate"),
        ({"tls-server-name": "other"}, "mismatch"),
    ):
        server, api = await serve(cluster, {"token": "secret"})
        error = await failure(api)
        assert error.cause == "tls"
        assert words in str(error)
        assert server.requests == []


async def test_each_way_that_kubectl_has_to_trust_a_server(serve, pki, tmp_path):
    bundle = "# Zertifikat für\r\n".encode() + (pki / "stranger.crt").read_bytes() + (pki / "ca.crt").read_bytes()
    (tmp_path / "bundle.pem").write_bytes(bundle)
    for cluster, certificate in (
        ({"certificate-authority": "bundle.pem", "tls-server-name": "kubernetes"}, "server"),
        ({"certificate-authority": None, "certificate-authority-data": encoded(pki / "ca.crt")}, "server"),
        ({"certificate-authority": str(pki / "intermediate.crt")}, "below"),
        ({"certificate-authority": None, "insecure-skip-tls-verify": True}, "below"),
    ):
        server, api = await serve(cluster, certificate=certificate)
        await ask(api)
        assert len(server.requests) == 1


async def test_a_client_certificate_from_files_from_data_and_from_a_plugin(serve, pki, tmp_path):
    certificate, key = pki / "client.crt", pki / "client.key"
    for user in (
        {"client-certificate": str(certificate), "client-key": str(key)},
        {"client-certificate-data": encoded(certificate), "client-key-data": encoded(key)},
        plugin(tmp_path, {"clientCertificateData": certificate.read_text(), "clientKeyData": key.read_text()}),
    ):
        server, api = await serve(user=user)
        await ask(api)
        assert (server.requests[0]["certificate"]["subject"], sent(server)) == (((("commonName", "client"),),), [])


@pytest.mark.parametrize(("until", "runs"), [(None, 1), ("2999-01-01T00:00:00Z", 1), ("2001-01-01T00:00:00Z", 2)])
@pytest.mark.parametrize("version", [V1, f"{V1}beta1"])
async def test_a_plugins_token_is_kept_until_it_expires(serve, tmp_path, version, until, runs):
    user = plugin(tmp_path, {"token": "t", "expirationTimestamp": until}, version, provideClusterInfo=True)
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "x"}}
    server, api = await serve({"extensions": [extension]}, user)
    await ask(api)
    await ask(api)
    calls = [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]
    assert sent(server) == ["Bearer t"]
    assert len(calls) == runs
    assert calls[0]["apiVersion"] == version
    told = calls[0]["spec"]["cluster"]
    assert told["server"] == server.url
    assert told["config"] == {"audience": "x"}
    assert calls[0]["spec"]["interactive"] is False


async def test_a_rotated_token_is_read_after_a_401(serve, tmp_path):
    async def only_the_new_token():
        return None if sent(server) == ["Bearer new"] else 401

    (tmp_path / "token").write_text("old\n")
    server, api = await serve(user={"tokenFile": "token"})
    server.fault = only_the_new_token
    assert (await failure(api)).cause == "unauthorized"
    (tmp_path / "token").write_text("new\r\n")
    await ask(api)
    assert api.health.failure is None


async def test_the_service_account_is_used_in_a_pod(serve, pki, tmp_path, monkeypatch):
    server, _ = await serve()
    (tmp_path / "token").write_text("account")
    (tmp_path / "ca.crt").write_bytes((pki / "ca.crt").read_bytes())
    monkeypatch.setattr(kubeconfig, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.port))
    await ask(api := Api(None))
    await api.close()
    assert sent(server) == ["Bearer account"]


async def test_impersonation_and_a_password(serve):
    user = {"username": "u", "password": "p", "as": "me", "as-groups": ["a", "b"], "as-user-extra": {"x/y": ["z"]}}
    server, api = await serve(user=user)
    await ask(api)
    names = ("Authorization", "Impersonate-User", "Impersonate-Group", "Impersonate-Extra-x%2Fy")
    assert [sent(server, name) for name in names] == [["Basic dTpw"], ["me"], ["a", "b"], ["z"]]


async def test_proxy_url_is_used_and_no_token_is_sent_in_the_clear(tmp_path):
    proxy = await FakeApi(tmp_path / "kubeconfig").start()
    proxy.write_kubeconfig({"server": f"{proxy.url}/prefix", "proxy-url": proxy.url}, {"token": "secret"})
    api = Api(proxy.kubeconfig)
    with pytest.raises(ApiFailure, match="404"):  # the stand-in does not forward
        await ask(api)
    await api.close()
    proxy.stop()
    assert (proxy.requests[0]["route"], sent(proxy)) == (f"{proxy.url}/prefix/version", [])


def test_no_proxy_takes_names_and_ranges_and_loopback_is_never_proxied(monkeypatch):
    monkeypatch.setattr(os, "environ", {"HTTPS_PROXY": "proxy.test:3128", "NO_PROXY": ".svc, 10.96.0.0/12"})
    hosts = ("10.96.0.1", "kubernetes.default.svc", "127.0.0.1", "localhost", "10.0.0.1", "api.test")
    assert [proxy_from_environment("https", host) for host in hosts] == [""] * 4 + ["http://proxy.test:3128"] * 2


@pytest.mark.parametrize(
    ("cluster", "user", "words"),
    [
        ({}, {"auth-provider": {"name": "oidc"}}, "auth-provider is not supported"),
        ({}, {"tokenFile": "gone"}, "cannot read tokenFile"),
        ({}, {"token": "secret\nmore"}, "token is empty, or is not one line"),
        ({}, {"token": ["secret"]}, "$.token"),
        ({}, {"client-certificate-data": "secret!"}, "client-certificate-data is not base64"),
        ({}, {"client-certificate-data": "eA=="}, "no client-key"),
        ({}, {"client-certificate-data": "eA==", "client-key-data": "eA=="}, "client-key are not"),
        ({}, {"exec": {"apiVersion": "v9", "command": "true"}}, "exec.apiVersion"),
        ({}, {"exec": {"apiVersion": V1, "command": "true", "interactiveMode": "Always"}}, "exec.interactiveMode"),
        ({}, {"exec": {"apiVersion": V1, "command": "./gone", "installHint": "Install it."}}, "Install it."),
        ({}, {"exec": {"apiVersion": V1, "command": "false"}}, "exec.command false exited with status 1"),
        ({}, {"exec": {"apiVersion": V1, "command": "echo", "args": ["secret"]}}, "did not print an ExecCredential"),
        ({"insecure-skip-tls-verify": True}, {}, "insecure-skip-tls-verify cannot"),
        ({"certificate-authority-data": "eA=="}, {}, "certificate-authority holds no"),
        ({"proxy-url": "socks5://127.0.0.1:1"}, {}, "proxy-url"),
        ({"server": None}, {}, "`server`"),
    ],
)
async def test_a_field_that_cannot_be_used_is_named_and_no_secret_is_shown(serve, cluster, user, words):
    server, api = await serve(cluster, user)
    error = await failure(api)
    assert words in str(error)
    assert error.cause == "credentials"
    assert "secret" not in str(error)
    assert server.requests == []


async def test_a_file_as_windows_saves_it_works_and_broken_yaml_is_not_quoted(serve):
    server, api = await serve(user={"token": "secret"})
    text = server.kubeconfig.read_text()
    server.kubeconfig.write_text(text.replace("token: secret", 'token: "secret'))
    assert "not valid YAML at line" in (message := str(await failure(api))) and "secret" not in message
    for encoding in ("utf-8-sig", "utf-16"):
        server.kubeconfig.write_text(text, encoding, newline="\r\n")
        assert ("Authorization", "Bearer secret") in kubeconfig.load(server.kubeconfig).headers
