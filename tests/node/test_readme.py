"""The README's install and first pod, run as they are written there. Only the base image and REGISTRY are ours."""

import os
import re
import shutil
import subprocess

import yaml
from testnode import daemon_image

from tests.node.judge import cpus_in
from tests.node.rig import PROJECT, on


def blocks(language):
    """The code blocks of the sections "Install" and "A first pinned pod"."""
    sections = (PROJECT / "README.md").read_text().split("\n## ")
    text = "".join(one for one in sections if one.startswith(("Install\n", "A first pinned pod\n")))
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def readme_pod():
    """The README's pod, cut down to what every release can serve: no `runtimehook wait`, and the older gate."""
    pod = yaml.safe_load(*blocks("yaml"))
    del pod["spec"]["initContainers"]
    pod["spec"]["readinessGates"] = [{"conditionType": "runtimehook.io/Applied"}]
    return pod


def first_instruction(output):
    """The CPUs and the quota that the README's pod prints."""
    return re.search(r"Cpus_allowed_list:\s(\S+)\n(\S+) \d+\n", output).groups()


@on(frontend="cluster", gate="stable")
def test_the_readmes_commands_give_its_pod_two_cpus_of_its_own_and_no_quota(rig, tmp_path):
    checkout = shutil.copytree(
        PROJECT, tmp_path / "checkout", symlinks=True, ignore=shutil.ignore_patterns(".git", "*venv", ".*_cache")
    )
    (checkout / "pinned.yaml").write_text(blocks("yaml")[0].replace("REGISTRY", rig.cluster.registry.address))
    env = os.environ | rig.cluster.environment() | daemon_image.buildah_environment()
    env |= {"BASE_IMAGE": daemon_image.base(), "PIPX_HOME": f"{tmp_path}/pipx", "PIPX_BIN_DIR": f"{tmp_path}/bin"}
    env |= {"PATH": f"{tmp_path}/bin:{env['PATH']}", "PYTHONPATH": ""}
    # A node that has run this test before would keep the image that it pulled under the same tag.
    rig.node.run(f"ctr -n k8s.io images rm {rig.cluster.registry.address}/runtimehook:0.1.0")

    script = "".join(blocks("sh")).replace("REGISTRY", rig.cluster.registry.address)
    done = subprocess.run(["bash", "-exc", script], cwd=checkout, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr + rig.cluster.kubectl("describe", "pods", "--all-namespaces") + rig.log()

    cpus, quota = first_instruction(done.stdout)
    assert (len(cpus_in(cpus)), quota) == (2, "max")
    assert re.search(rf"pinned .*Applied .*{cpus}", done.stdout), done.stdout
    assert rig.cluster.kubectl("logs", "pinned", "--container", "runtimehook-wait").endswith("serves this node.\n")
    required = "jsonpath={.status.conditions[?(@.type=='runtimehook.io/Required')].status}"
    assert rig.cluster.kubectl("get", "pod", "pinned", "-o", required) == "True"
    assert (tmp_path / "bin/kubectl-runtimehook").exists()
    pods = rig.cluster.kubectl("get", "pods", "--namespace", "kube-system", "-o", "jsonpath={..metadata.name}")
    others = rig.value(rig.folder(pods, "runtimehook"), "cpuset.cpus.effective")
    assert cpus_in(others) == set(range(8)) - cpus_in(cpus)
