"""One ResourceRule pins a database whose manifest says nothing of runtimehook, and there is always a way out."""

import json
import os
import subprocess
import time
from contextlib import contextmanager

import pytest
from testnode import NodeError
from testnode.cluster.control_plane import CHART, KUBELET_CONF, Cluster

from runtimehook.model.cluster import HELD_UP
from tests.support import PROJECT
from tests.support.node import sufferers
from tests.support.node.admission import apply_rules, as_list, wait_for_admission, wait_until
from tests.support.node.database import RESOURCE, Site, logging_pod
from tests.support.node.readme import blocks
from tests.support.node.rig import NAMESPACES, on, pod, rule
from tests.support.node.workloads import busybox, create, in_namespace, pod_name, rolled_out, workload
from tests.support.scenarios.rules import PINS, resource_rule

DATABASE = resource_rule("db", {"namespaces": ["default"], "labels": {"app": "db"}}, memoryMin="75%", **PINS)
FILES = {"cpuset": "cpuset.cpus.effective", "cpuQuota": "cpu.max", "cpuBurst": "cpu.max.burst"}
FILES |= {"memoryMin": "memory.min", "memoryLow": "memory.low"}


def site_with_database(rig):
    site = Site(rig)
    apply_rules(rig.cluster, DATABASE)
    manifest = workload("StatefulSet", "db", logging_pod(2, named=False), replicas=1)
    assert "runtimehook" not in json.dumps(manifest)
    site.apply(manifest, workload("StatefulSet", "ordinary", logging_pod()))
    site.wait_until_settled(["db-0"])
    return site


def is_waiting(site):
    return "running" in site.status("db-0", "initContainerStatuses")["state"]


@contextmanager
def no_api_for_pods(node):
    """kubelet has its own way to the API server, and the daemon takes the Service's."""
    node.run("systemctl disable --quiet api-service.socket")
    try:
        yield
    finally:
        node.run("systemctl enable --quiet --now api-service.socket")


@on(frontend="cluster")
def test_through_a_reboot_with_a_late_daemon_and_one_with_no_api_server_it_never_runs_off_its_grant(rig):
    site = site_with_database(rig)

    attempts = {name: site.attempt(name) for name in ("db-0", "ordinary-0")}
    with site.daemon_held_back():
        site.node.reboot()
        site.wait(lambda: site.runs_after("ordinary-0", attempts["ordinary-0"]), "the control to be Ready again")
        site.wait(lambda: is_waiting(site), "the wait container to run")
        time.sleep(10)
        assert (site.readings("db-0", attempts["db-0"]), site.is_ready("db-0")) == ([], False)
    site.wait(lambda: site.runs_after("db-0", attempts["db-0"]), "the database to be Ready again")
    site.wait_until_settled(["db-0"])

    attempts = {name: site.attempt(name) for name in attempts}
    with no_api_for_pods(site.node):
        with rig.cluster.api_server_frozen():
            site.node.reboot()
            time.sleep(20)
        site.wait(lambda: site.runs_after("ordinary-0", attempts["ordinary-0"]), "the control to be Ready again")
        site.wait(lambda: site.readings("db-0", attempts["db-0"]), "the database to start by the rules on the disk")
        assert "cannot reach the API server" in site.node.read("/run/runtimehook/node/daemon.json")
    site.wait(lambda: site.runs_after("db-0", attempts["db-0"]), "the database to be Ready again")
    site.wait_until_settled(["db-0"])
    # From each run's first instruction, and so also whenever it was Ready.
    readings = site.readings("db-0")
    assert {reading.cpus for reading in readings} == {frozenset({2, 3})}
    assert site.attempt("db-0") == 2


@on(frontend="cluster")
def test_release_and_helm_uninstall_each_let_the_database_start_without_the_daemon(rig):
    site, cluster = site_with_database(rig), rig.cluster
    attempt = site.attempt("db-0")
    cluster.helm("upgrade", "runtimehook", str(CHART), "--reuse-values", "--set", "image.tag=missing")
    site.wait(lambda: not site.daemon_runs(), "the upgrade to stop the daemon")
    site.node.reboot()
    site.wait(lambda: is_waiting(site), "the wait container to run")
    why = site.kubectl("runtimehook", "why", "db-0")
    assert "its init container runtimehook-wait waits for the daemon" in why
    assert "kubectl runtimehook release -n default db-0" in why

    role = ("role", "--verb=get,patch", "--resource=pods,pods/status", "--resource-name=db-0")
    for kind, *flags in (role, ("rolebinding", "--role=on-call", "--user=on-call")):
        site.kubectl(
            "apply", "-f", "-", input=site.kubectl("create", kind, "on-call", *flags, "--dry-run=client", "-ojson")
        )
    began = time.monotonic()
    assert "is released" in site.kubectl("runtimehook", "release", "db-0", "--as=on-call")
    site.node.wait(lambda: site.runs_after("db-0", attempt), "the database to serve", timeout=60)
    print(f"The database was Ready {time.monotonic() - began:.0f} s after `release` began.")
    assert not site.daemon_runs()

    site.kubectl("annotate", "pod", "db-0", "runtimehook.io/released-")
    cluster.install_chart(**site.values)
    rolled_out(rig)
    site.wait(lambda: len(site.cpus("db-0")) == 2, "the daemon to pin the database")
    cluster.helm("uninstall", "runtimehook")
    assert site.kubectl("get", "resourcerules", "-o", "name") == "resourcerule.runtimehook.io/db\n"
    attempt = site.attempt("db-0")
    site.node.reboot()
    site.kubectl("scale", "statefulset/db", "--replicas", "2")
    site.wait(lambda: site.runs_after("db-0", attempt) and site.is_ready("db-1"), "both replicas to be Ready")
    assert "runtimehook" not in json.dumps(site.pod("db-1"))


def seconds_until(rig, folder, file, value, change):
    """A loop on the node reads the file, because under emulation each command of ours takes a while to start."""
    loop = f"echo; until read value <{folder}/{file} && [ $value = {value} ]; do sleep 0.05; done; echo"
    with subprocess.Popen([*rig.node.ssh_command(), f"timeout 60 sh -c '{loop}'"], stdout=subprocess.PIPE) as reader:
        reader.stdout.readline()
        began = time.monotonic()
        change()
        assert reader.stdout.readline()
        return time.monotonic() - began


def assert_rules_arrive_in_5_s(rig, cluster, folder):
    def apply(percent):
        cluster.kubectl(
            "apply", "-f", "-", input=as_list(resource_rule("a", {"labels": {"app": "web"}}, cpuBurst=f"{percent}%"))
        )

    seconds = [
        seconds_until(rig, folder, "cpu.max.burst", n * 1000, lambda n=n: apply(n)) for n in (10, 20, 30, 40, 50)
    ]
    print("Seconds from the start of `kubectl apply` to the kernel:", *(f"{one:.1f}" for one in sorted(seconds)))
    assert max(seconds) < 5


@on(frontend="cluster")
def test_diff_names_what_the_kernel_then_shows_and_a_quota_binds_an_annotation(rig):
    cluster, names = rig.cluster, ("db-0", "web-0", "other-0")
    config = {"mode": "enforce", "exclusiveNeedsResource": True, "rules": [rule("other", cpuBurst="5%")]}
    cluster.install_chart(config=config)
    web = busybox(requests={"cpu": "100m", "memory": "32Mi"}, limits={"cpu": "1"})
    create(rig, workload("StatefulSet", "db", busybox(limits={"cpu": "2", "memory": "64Mi"})))
    create(rig, workload("StatefulSet", "web", web), workload("StatefulSet", "other", web))
    rolled_out(rig)
    for name in names:
        rig.ready(name)
    folders = {name: rig.folder(name) for name in names}

    def kernel():
        paths = {f"{folders[name]}/{file}": (name, key) for name in names for key, file in FILES.items()}
        values = rig.node.run(f"cat {' '.join(paths)}").split("\n")
        # The CPUs of a container in the shared pool follow the grants of the others.
        return {
            (name, key): value == "2-3" if key == "cpuset" else value
            for (name, key), value in zip(paths.values(), values, strict=False)
        }

    rig.expect(folders["other-0"], "cpu.max.burst", "5000")
    wait_for_admission(cluster)
    everyone = resource_rule("all", {"namespaces": ["default"]}, cpuBurst="50%", memoryLow="100%")
    smaller = resource_rule("all", {"namespaces": ["default"], "labels": {"app": "web"}}, cpuBurst="25%")
    canary = resource_rule("elsewhere", {"nodeLabels": {"rollout": "canary"}}, memoryLow="1Mi")
    for rules in (
        [DATABASE, everyone, canary],
        [smaller, DATABASE | {"spec": DATABASE["spec"] | {"cpuset": "shared"}}],
    ):
        before = kernel()
        rows = json.loads(cluster.kubectl("runtimehook", "diff", "-f", "-", "-o", "json", input=as_list(*rules)))[
            "items"
        ]
        print(cluster.kubectl("runtimehook", "diff", "-f", "-", input=as_list(*rules)))
        named = {(row["pod"], row["setting"]) for row in rows if row["change"] != "none"}
        assert kernel() == before
        assert "2-3" not in str(rows)
        cluster.kubectl("apply", "-f", "-", input=as_list(*rules))
        wait_until(lambda before=before: {key for key, value in kernel().items() if value != before[key]}, named)
        assert len(named) >= 5
    assert_rules_arrive_in_5_s(rig, cluster, folders["web-0"])

    cluster.kubectl("delete", "resourcerules", "--all")
    cluster.kubectl("annotate", "pod", "db-0", "runtimehook.io/cpuset=exclusive")
    wait_until(lambda: f"needs 2 of {RESOURCE}, and has 0" in cluster.kubectl("runtimehook", "pods", "db-0"), True)
    assert rig.value(folders["db-0"], "cpuset.cpus.effective") == "0-7"
    hard = {"hard": {f"requests.{RESOURCE}": "0"}}
    used = json.dumps({"status": hard | {"used": hard["hard"]}})  # The test cluster has no quota controller.
    create(rig, {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "none"}, "spec": hard})
    try:
        cluster.kubectl("patch", "resourcequota", "none", "--subresource=status", "--patch", used)
        with pytest.raises(NodeError, match="exceeded quota"):
            cluster.apply(pod("greedy", ask={"cpuset": "exclusive"}, limits={"cpu": "2", RESOURCE: "2"}))
    finally:
        cluster.kubectl("delete", "resourcequota", "none")


@on(frontend="cluster")
def test_two_rounds_of_the_readmes_commands_in_two_namespaces_lose_no_cure_and_no_rule(rig, tmp_path):
    def cure(namespace):
        """Waits for the advice, runs the README's commands for that namespace, and returns the cured cgroup."""
        name = pod_name(rig, "bursty", namespace)
        cluster.kubectl("wait", "pod", name, "-n", namespace, "--for", f"condition={HELD_UP}", "--timeout", "290s")
        script = blocks("sh", "Find what is held up, and cure it")[1].replace("-n default", f"-n {namespace}")
        subprocess.run(["bash", "-exo", "pipefail", "-c", script], cwd=tmp_path, env=environment, check=True)
        rig.node.wait(lambda: is_lent(folder := rig.folder(name)) and folder, "the cure", timeout=200, interval=2)
        return rig.folder(name)

    def is_lent(folder):
        return int(rig.value(folder, "cpu.max").split()[0]) > 20000

    cluster, environment = rig.cluster, os.environ | rig.cluster.environment()
    (tmp_path / "deploy").symlink_to(PROJECT / "deploy")
    create(rig, *(in_namespace(namespace, sufferers.bursty()) for namespace in NAMESPACES))
    create(rig, workload("StatefulSet", "db", busybox(limits={"cpu": "2", "memory": "64Mi"})))
    cluster.install_chart(config={"mode": "enforce"})
    rolled_out(rig)
    apply_rules(cluster, DATABASE)
    rig.expect(database := rig.folder("db-0"), "memory.min", str(48 * 2**20))
    first, second = map(cure, NAMESPACES)
    assert (is_lent(first), is_lent(second), rig.value(database, "memory.min")) == (True, True, str(48 * 2**20))
    assert len(cluster.kubectl("get", "resourcerules", "-o", "name").split()) == 3


@pytest.mark.spoils
@on(node="stable", mismatched=False, frontend="proxy")
def test_a_systemd_unit_follows_rules_with_kubelets_credentials(rig):
    def status():
        return rig.cli("status")

    with Cluster(rig.node) as cluster:
        cluster.join()
        rig.node.run(f"runtimehook install --kubeconfig {KUBELET_CONF}", timeout=300)
        cluster.apply(pod("web", limits={"cpu": "1"}))
        folder = rig.folder("web")
        assert ("may not list ResourceRules" in status()["rulesNote"], status()["apiError"]) == (True, "")
        for name in ("crd", "rules-rbac"):
            cluster.kubectl("apply", "-f", str(PROJECT / f"deploy/base/{name}.yaml"))
        rig.node.wait(lambda: not status()["rulesNote"], "the daemon to list the rules")
        assert_rules_arrive_in_5_s(rig, cluster, folder)
        rig.node.run("runtimehook uninstall", timeout=300)
        assert rig.node.run("ls -d /var/lib/runtimehook", check=False) == ""
