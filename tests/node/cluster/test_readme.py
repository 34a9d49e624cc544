"""The README's first steps, run as they are written there. Only the base image and REGISTRY are ours."""

import os
import re
import subprocess
import time

from testnode import daemon_image
from testnode.guest.machine import has_kvm

from runtimehook import VERSION
from runtimehook.model.cluster import HELD_UP
from tests.support.node.judge import cpus_in
from tests.support.node.readme import PINNED, blocks, first_instruction
from tests.support.node.rig import DAEMON, copy_project, on
from tests.support.node.workloads import AS_TENANT, let_tenant_list_pods


@on(frontend="cluster", gate="stable")
def test_the_readmes_commands_cure_a_throttled_workload_and_give_its_pod_two_cpus_of_its_own_and_no_quota(
    rig, tmp_path
):
    checkout = copy_project(tmp_path / "checkout")
    (checkout / "pin.yaml").write_text(*blocks("yaml", PINNED))
    env = os.environ | rig.cluster.environment() | daemon_image.buildah_environment()
    env |= {"BASE_IMAGE": daemon_image.base(), "PIPX_HOME": f"{tmp_path}/pipx", "PIPX_BIN_DIR": f"{tmp_path}/bin"}
    env |= {"PATH": f"{tmp_path}/bin:{env['PATH']}", "PYTHONPATH": ""}
    # A node that has run this test before would keep the image that it pulled under the same tag.
    rig.node.run(f"ctr -n k8s.io images rm {rig.cluster.registry.address}/runtimehook:{VERSION}")

    def run(script):
        command = ["bash", "-exo", "pipefail", "-c", script.replace("REGISTRY", rig.cluster.registry.address)]
        done = subprocess.run(command, cwd=checkout, env=env, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr + rig.cluster.kubectl("describe", "pods", "-A") + rig.log()
        return done.stdout

    def wait_for_evidence():
        """This stands for the README's two minutes."""
        rig.ready(*DAEMON)
        rig.cluster.kubectl("wait", "pod", "-l", "app=bursty", "--for", f"condition={HELD_UP}", "--timeout", "280s")

    install, ask, cure, check, pin = blocks("sh", "Install", "Find what is held up, and cure it", PINNED)
    # This stands for a workload that is older than the install. If the daemon first saw it within a minute of its
    # start, it would take the throttling for a slow start, and would need three minutes more to rule that out.
    run("kubectl apply -f examples/bursty.yaml; kubectl rollout status deployment/bursty --timeout 280s")
    # Under emulation the node then takes over 20 s to pull the image and start the daemon.
    old_enough = time.monotonic() + (60 if has_kvm() else 40)
    push, helm, rest = install.partition("helm install")
    run(push)
    time.sleep(max(0, old_enough - time.monotonic()))
    run(helm + rest)
    let_tenant_list_pods(rig.cluster, "default")
    wait_for_evidence()
    assert re.search(r"Deployment/bursty .* bursts +elasticCpuQuota: 600%", run(ask))
    assert "Deployment/bursty" in run(f"kubectl runtimehook advise -n default {AS_TENANT}")
    assert re.search(r"bursty-\S+ +main +elasticCpuQuota +gains", run(cure))
    # To keep the gate short, the pinned pod stands for the second wait. test_advise.py waits for new evidence.
    output = run(pin)
    rig.cluster.kubectl("wait", "pod", "--selector", "app=bursty", "--for", "condition=runtimehook.io/Applied")
    cured = run(check)
    assert (bool(re.search(r"bursty-\S+ .*Applied", cured)), "Deployment/bursty" in cured) == (True, False), cured
    bursty = rig.cluster.kubectl("get", "pods", "--selector", "app=bursty", "-o", "jsonpath={..metadata.name}")
    rig.expect(rig.folder(bursty), "cpu.max", "120000 100000")

    cpus, quota = first_instruction(output)
    assert (len(cpus_in(cpus)), quota) == (2, "max")
    assert re.search(rf"db-0 .*Applied .*{cpus}", output), output
    assert rig.cluster.kubectl("logs", "db-0", "--container", "runtimehook-wait").endswith("serves this node.\n")
    required = "jsonpath={.status.conditions[?(@.type=='runtimehook.io/Required')].status}"
    assert rig.cluster.kubectl("get", "pod", "db-0", "-o", required) == "True"
    assert (tmp_path / "bin/kubectl-runtimehook").exists()
    pods = rig.cluster.kubectl("get", "pods", "--namespace", "kube-system", "-o", "jsonpath={..metadata.name}")
    others = rig.value(rig.folder(pods, "runtimehook"), "cpuset.cpus.effective")
    assert cpus_in(others) == set(range(8)) - cpus_in(cpus)
    rig.expect(rig.folder(pods, "runtimehook"), "memory.min", str(96 * 2**20))
    public = rig.scrape(rig.cluster.kubectl("get", "pod", "db-0", "-o", "jsonpath={.status.hostIP}"))
    assert "runtimehook_exclusive_cpus_granted 2.0" in public
    assert not re.findall("db-0|bursty", public)
