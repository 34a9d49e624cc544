"""A cluster's life with the chart: workloads of each kind, a reboot, an upgrade from a release, and the uninstall."""

import json

import pytest
from testnode import daemon_image

from tests.support.node.containers import TWO
from tests.support.node.isolation import ISOLATED, NOBODY, judge
from tests.support.node.readme import first_instruction
from tests.support.node.restarts import CONFIG, without_cpus_of_pods
from tests.support.node.rig import DAEMON, on, rule
from tests.support.node.workloads import busybox, create, pinned_pod, rolled_out, workload
from tests.support.standins.tree import MI

# That release's daemon does not start on the newest Python 3.13.
RELEASE, ITS_PYTHON = "e40fada", "3.11"
BUS = "/run/dbus/system_bus_socket"
# A handler as NVIDIA's toolkit adds one. Its program is runc under another name.
WRAPPER = f"""ln -sf $(command -v runc) /run/wrapper; cat >>{CONFIG} <<END
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.wrapper]
  runtime_type = "io.containerd.runc.v2"
  options = {{SystemdCgroup = true, BinaryName = "/run/wrapper"}}
END
systemctl restart containerd"""
KERNEL = """grep -rs '' /sys/fs/cgroup --include 'cpuset.cpus*' --include 'cpuset.mems' --include 'cpu.max*' \
    --include cpu.idle --include memory.min --include memory.low --include memory.high --include memory.oom.group
grep -Hs '' /proc/irq/default_smp_affinity /proc/irq/*/smp_affinity /sys/devices/virtual/workqueue/cpumask || true"""


def kernel(rig):
    """Every file of a kind that the daemon writes, on the whole node, but for the cgroups of the chart's own pods."""
    uids = rig.cluster.kubectl("get", "pods", "--namespace", "kube-system", "-o", "jsonpath={.items[*].metadata.uid}")
    own = [uid.replace("-", "_") for uid in uids.split()]
    # A path can hold a colon, and a value cannot.
    files = dict(line.rsplit(":", 1) for line in rig.node.run(KERNEL).splitlines())
    return {path: value for path, value in files.items() if not any(uid in path for uid in own)}


def changes(before, after):
    return {path: (value, after[path]) for path, value in before.items() if after.get(path, value) != value}


def published(rig):
    """Each resource and condition of ours on the Node, and each condition on a pod."""
    status = json.loads(rig.cluster.kubectl("get", "node", "node", "-o", "json"))["status"]
    pods = rig.cluster.kubectl("get", "pods", "-o", "jsonpath={.items[*].status.conditions[*].type}").split()
    names = [*status["capacity"], *status["allocatable"], *(one["type"] for one in status["conditions"]), *pods]
    return {name for name in names if "runtimehook" in name.lower()}


@on(frontend="cluster")
def test_each_kind_of_workload_runs_and_a_pinned_pod_has_its_cpus_again_after_a_reboot(rig):
    cluster, node = rig.cluster, rig.node
    cluster.install_chart(config={"mode": "enforce"})
    rolled_out(rig)
    # busybox has no TLS that the API server accepts, so this asks in plain HTTP and gets the server's refusal.
    ask = """test -s /var/run/secrets/kubernetes.io/serviceaccount/token &&
        (printf 'GET / HTTP/1.0\\r\\n\\r\\n'; sleep 5) | nc $KUBERNETES_SERVICE_HOST $KUBERNETES_SERVICE_PORT"""
    create(
        rig,
        workload("StatefulSet", "pinned", pinned_pod()),
        workload("Deployment", "web", busybox()),
        workload("DaemonSet", "agent", busybox()),
        workload("Job", "once", busybox(ask) | {"restartPolicy": "Never"}),
    )
    for name in ("pinned", "web", "agent"):
        rig.ready("--selector", f"app={name}")
    cluster.kubectl("wait", "job/once", "--for", "condition=Complete", "--timeout", "120s")
    assert "HTTP request to an HTTPS server" in cluster.kubectl("logs", "job/once")
    assert first_instruction(cluster.kubectl("logs", "pinned-0")) == ("2-3", "max")

    boot, old = node.read("/proc/sys/kernel/random/boot_id"), rig.container_id("pinned-0")
    node.reboot()
    assert node.read("/proc/sys/kernel/random/boot_id") != boot

    def is_back():
        shown = cluster.kubectl("get", "pod", "pinned-0", "-o", "jsonpath={..containerID}", check=False).split()
        return shown and old not in shown[0]

    node.wait(is_back, "the pinned pod to start again", timeout=400, interval=3)
    rig.wait_until_ready()
    for name in ("pinned", "web", "agent"):
        rig.ready("--selector", f"app={name}")
    rig.expect(rig.folder("pinned-0"), "cpuset.cpus.effective", "2-3")
    rig.expect(rig.folder("pinned-0"), "cpu.max", "max 100000")


@on(frontend="cluster")
def test_a_statefulset_keeps_its_cpus_through_an_upgrade_from_a_release_and_a_deleted_daemon(rig):
    cluster = rig.cluster
    cluster.install_chart(daemon_image.release(RELEASE), ITS_PYTHON, config={"mode": "enforce"})
    daemons = [rolled_out(rig)]
    create(rig, workload("StatefulSet", "pinned", pinned_pod()))
    rig.ready("pinned-0")
    assert first_instruction(cluster.kubectl("logs", "pinned-0")) == ("2-3", "max")
    before, container = kernel(rig), rig.container_id("pinned-0")
    before = {path: before[path] for path in without_cpus_of_pods(rig, before)}
    ready_since = ("get", "pod", "pinned-0", "-o", "jsonpath={.status.conditions[?(@.type=='Ready')]}")
    ready, ours = cluster.kubectl(*ready_since), published(rig)
    # Looking only afterwards would miss a value that is given back and then set again.
    folder = rig.folder("pinned-0")
    watch = f"while sleep 0.5; do echo $(<{folder}/cpuset.cpus.effective) $(<{folder}/cpu.max); done >/tmp/seen"
    rig.node.run('systemd-run --quiet --collect --unit watch bash -c "$(cat)"', input=watch.replace("$", "$$"))

    for disturb in (
        lambda: cluster.install_chart(config={"mode": "enforce"}),
        lambda: cluster.kubectl("delete", "pod", *DAEMON),
    ):
        disturb()
        daemons.append(rolled_out(rig))
        assert changes(before, kernel(rig)) == {}
        assert (rig.running("pinned-0"), cluster.kubectl(*ready_since), published(rig)) == (container, ready, ours)
    assert rig.node.run("systemctl stop watch; sort -u /tmp/seen") == "2-3 max 100000\n"
    assert len({one["metadata"]["uid"] for one in daemons}) == 3
    assert len({one["spec"]["containers"][0]["image"] for one in daemons}) == 2


@pytest.mark.spoils
@on(frontend="cluster")
def test_helm_uninstall_alone_gives_everything_back(rig):
    cluster = rig.cluster
    rig.node.run(WRAPPER)
    wrapper = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "wrapper"}}
    create(rig, wrapper | {"handler": "wrapper"})
    # These two start first, so that their own files have a reading from before the install.
    burstable = busybox(requests={"cpu": "100m", "memory": "64Mi"}, limits={"cpu": "1"})
    create(rig, workload("StatefulSet", "db", busybox(**TWO)), workload("StatefulSet", "cache", burstable))
    for name in ("db-0", "cache-0"):
        rig.ready(name)
    before = kernel(rig)
    # As on a node of kind's, the daemon finds no system bus, and must use systemd's private socket.
    rig.node.run(f"mv {BUS} {BUS}.away")

    rules = [ISOLATED, rule("cache", memoryMin="100%"), rule("gpu", memoryLow="100%")]
    cluster.install_chart(config={"mode": "enforce", "rules": rules})
    rolled_out(rig)
    database, cache = rig.folder("db-0"), rig.folder("cache-0")
    rig.expect(database, "cpuset.cpus.partition", "root")
    rig.expect(cache, "memory.min", str(64 * MI))
    create(rig, workload("StatefulSet", "pinned", pinned_pod()))
    create(rig, workload("StatefulSet", "gpu", burstable | {"runtimeClassName": "wrapper"}))
    for name in ("pinned-0", "gpu-0"):
        rig.ready(name)
    protected = rig.node.run("systemctl show --value --property MemoryMin kubepods.slice")
    assert int(protected) == (64 + 96) * MI  # The chart protects the daemon's own request too.
    assert judge(rig, rig.value(database, "cpuset.cpus.effective"), "db-0") == NOBODY
    written = {path.rpartition("/")[2] for path in changes(before, kernel(rig))}
    assert written >= {"cpuset.cpus", "cpuset.cpus.exclusive", "cpu.max", "memory.min", "smp_affinity", "cpumask"}
    conditions = {"RuntimehookReady", "runtimehook.io/Applied", "runtimehook.io/Required"}
    assert published(rig) == {"runtimehook.io/exclusive-cpus", *conditions}
    containers = [rig.container_id(name) for name in ("db-0", "cache-0", "pinned-0")]

    cluster.helm("uninstall", "runtimehook")
    rig.node.run(f"mv {BUS}.away {BUS}; systemctl daemon-reload")

    # docs/upgrade.md: a cpuset that has been given back reads as all CPUs, not as empty.
    left = changes(before, kernel(rig))
    assert {(path.rpartition("/")[2], change) for path, change in left.items()} == {("cpuset.cpus", ("", "0-7"))}
    assert f"{cache}/cpuset.cpus" not in left
    assert all("/kubepods.slice/kubepods-" in path for path in left)
    pinned = rig.folder("pinned-0")
    assert (rig.value(pinned, "cpuset.cpus.effective"), rig.value(pinned, "cpu.max")) == ("0-7", "200000 100000")
    assert [rig.running(name) for name in ("db-0", "cache-0", "pinned-0")] == containers
    rig.node.wait(
        lambda: published(rig) == {"runtimehook.io/Applied"},
        "kubelet to drop the resource from `allocatable`",
        timeout=60,
        interval=3,
    )
    assert "Uninstalled" in cluster.kubectl("get", "pod", "pinned-0", "-o", "jsonpath={.status.conditions}")  # its gate
    named = cluster.kubectl("get", "events", "--field-selector", "reason=RestartPods", "-o", "jsonpath={..message}")
    assert named.startswith("runtimehook was uninstalled. Restart default/gpu-0. ")

    # This container was created with its grant, so the runtime's spec had it.
    three = {"requests": {"cpu": "3"}, "limits": {"cpu": "3"}}
    patch = {"spec": {"containers": [{"name": "main", "resources": three}]}}
    cluster.kubectl("patch", "pod", "pinned-0", "--subresource", "resize", "--patch", json.dumps(patch))
    rig.expect(pinned, "cpu.max", "300000 100000")
    assert rig.value(pinned, "cpuset.cpus.effective") == "0-7"
