"""The Helm chart, its policies and its alerts, with a real API server and no node."""

import json
import shutil
import subprocess

import pytest
import yaml
from testnode.cluster.control_plane import CHART, Cluster
from testnode.programs import HELMS, program

from runtimehook import VERSION
from runtimehook.host.cgroup.hierarchy import at
from runtimehook.host.machine import Host
from runtimehook.manifests import helm_values
from runtimehook.model.figures import Counts, Figures, Measured, NodeFigures
from runtimehook.policy import config, document
from runtimehook.report import metrics
from tests.support import PROJECT
from tests.support.node.rig import container, pod
from tests.support.standins.tree import Tree

pytestmark = pytest.mark.node
RESOURCE = "runtimehook.io/exclusive-cpus"


def objects(*command):
    text = subprocess.run([program(command[0]), *command[1:]], capture_output=True, check=True, text=True).stdout
    return by_kind(text)


def by_kind(text):
    """The objects that came with ResourceRules are under their kind and their name."""
    made = ((one["metadata"]["name"], one) for one in yaml.safe_load_all(text) if one)
    return {one["kind"] + f"/{name}" * ("rules" in name): one for name, one in made}


def rendered(*flags):
    return objects(
        "helm", "template", "runtimehook", CHART, "--namespace", "kube-system", "--kube-version", "1.34.3", *flags
    )


def template(values, *flags, chart=CHART):
    """Runs Helm 3 and Helm 4, which must both fail or make the same objects."""
    arguments = ["template", "runtimehook", chart, "--kube-version", "1.34.3", "--values", "-", *flags]
    old, new = (
        subprocess.run([program(helm), *arguments], input=values, capture_output=True, text=True, check=False)
        for helm in HELMS
    )
    assert old.returncode == new.returncode, old.stderr + new.stderr
    assert list(yaml.safe_load_all(old.stdout)) == list(yaml.safe_load_all(new.stdout))
    return old


def made_from(values, *flags, chart=CHART):
    done = template(values, *flags, chart=chart)
    assert done.returncode == 0, done.stderr
    list(document.stream(done.stdout.encode()))  # refuses a repeated key, as kustomize and Flux do
    return by_kind(done.stdout)


def daemon_pod(made):
    return made["DaemonSet"]["spec"]["template"]


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as cluster:
        cluster.install_chart(
            config={"mode": "enforce"}, mutatingPolicy={"enabled": True}, startupTaint={"enabled": True}
        )
        yield cluster


@pytest.mark.gate
def test_the_chart_and_the_kustomize_files_say_the_same():
    def gist(made):
        spec, policy = made["DaemonSet"]["spec"]["template"]["spec"], made["ValidatingAdmissionPolicy"]["spec"]
        spec["containers"][0].pop("imagePullPolicy", None)
        del spec["volumes"][0]["configMap"]["name"], policy["matchConditions"]
        settings = yaml.safe_load(made["ConfigMap"]["data"]["config.yaml"])
        readers = (
            made["ClusterRole/runtimehook-rules"]["rules"],
            made["ClusterRoleBinding/runtimehook-rules"]["subjects"],
        )
        return sorted(made), spec, policy, made["ClusterRole"]["rules"], readers, settings

    assert gist(rendered()) == gist(objects("kubectl", "kustomize", PROJECT / "deploy"))
    assert yaml.safe_load(rendered()["ConfigMap"]["data"]["config.yaml"])["mode"] == "observe"


@pytest.mark.gate
@pytest.mark.parametrize(
    ("values", "named"),
    [
        ("config: {rules: [{cpuIsolaton: host}]}", "cpuIsolaton"),
        ("config: {nodeGroups: [{name: a, rules: [{cpuset: exclusiv}]}]}", "cpuset"),
        ("config: {rules: {cpuset: exclusive}}", "rules"),
        ("confg: {mode: enforce}", "confg"),
        ("startupTaint: {enabled: 'false'}", "enabled"),
        ("extraHostPaths: [home/kubernetes]", "extraHostPaths"),
        ("env: [{name: A, value: 1}]", "value"),
        ("uninstall: {timeoutSeconds: 2m}", "timeoutSeconds"),
        ("image: {tag: 1234e56}", "put it in quotes"),
    ],
)
def test_helm_refuses_a_mistake_and_names_it(values, named):
    done = template(values)
    assert (done.returncode, named in done.stderr) == (1, True), done.stderr


@pytest.mark.gate
@pytest.mark.parametrize(
    "values",
    [
        "config: {mode: Enforce, minSharedCPUs: '2', koordinator: 'yes', cluster: {advertise: null}}",
        "config: {mode: null, rules: [{memoryMin: 1073741824, cpuPeriod: 5000µs, require: 'cpuset , memory-min'}]}",
        "USER-SUPPLIED VALUES:\nx-size: &size 2\nconfig: {pools: {a: {size: *size}}}\nmetricsPort: '9000'",
        "{config: null, affinity: null, resources: {limits: null}, podLabels: null}",
    ],
)
def test_check_config_reads_values_as_the_daemon_gets_them_from_helm(values):
    def gist(parsed):
        return parsed.limits, parsed.cluster, parsed.koordinator, [(rule.asks, rule.require) for rule in parsed.rules]

    from_helm = config.parse(made_from(values)["ConfigMap"]["data"]["config.yaml"].encode())
    assert gist(config.of_document(helm_values.config_of(config.only_document(values.encode())))) == gist(from_helm)


@pytest.mark.gate
@pytest.mark.parametrize("tag", ["20261227", "20261227120000", "0", "1.5", "'1.10'"])
def test_a_tag_that_looks_like_a_number_is_kept(tag):
    (daemon,) = daemon_pod(made_from(f"image: {{tag: {tag}}}"))["spec"]["containers"]
    assert daemon["image"] == "localhost/runtimehook:" + tag.strip("'")


@pytest.mark.gate
def test_labels_and_annotations_are_merged_as_text_and_the_selector_keeps_its_own():
    made = made_from(
        """
        commonLabels: {team: a, build: 20261227, app.kubernetes.io/version: mine}
        podLabels: {team: b, app.kubernetes.io/name: other}
        podAnnotations: {runtimehook.io/memory-min: 50%, prometheus.io/scrape: true}
        podMonitor: {enabled: true, additionalLabels: {team: c}}
        prometheusRule: {enabled: true, additionalLabels: {team: d}}
        """,
        *("--namespace", "2026"),
    )
    own = daemon_pod(made)["metadata"]
    assert made["DaemonSet"]["spec"]["selector"]["matchLabels"].items() <= own["labels"].items()
    assert [own["labels"][key] for key in ("team", "build", "app.kubernetes.io/version")] == ["b", "20261227", "mine"]
    assert [own["annotations"][key] for key in ("runtimehook.io/memory-min", "prometheus.io/scrape")] == ["50%", "true"]
    teams = [made[kind]["metadata"]["labels"]["team"] for kind in ("DaemonSet", "PodMonitor", "PrometheusRule")]
    assert (teams, made["DaemonSet"]["metadata"]["namespace"]) == (["a", "c", "d"], "2026")


@pytest.mark.gate
def test_each_term_of_a_users_affinity_leaves_out_fargate_and_virtual_kubelet():
    def terms(values):
        affinity = daemon_pod(made_from(json.dumps(values)))["spec"]["affinity"]
        return affinity["nodeAffinity"][required]["nodeSelectorTerms"]

    required = "requiredDuringSchedulingIgnoredDuringExecution"
    ours = [
        {"key": "eks.amazonaws.com/compute-type", "operator": "NotIn", "values": ["fargate"]},
        {"key": "type", "operator": "NotIn", "values": ["virtual-kubelet"]},
    ]
    pool, name = {"key": "pool", "operator": "Exists"}, {"key": "metadata.name", "operator": "In", "values": ["a"]}
    theirs = [{"matchExpressions": [pool]}, {"matchFields": [name]}, {}]
    assert terms({}) == [{"matchExpressions": ours}]
    assert terms({"affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": theirs}}}}) == [
        {"matchExpressions": [pool, *ours]},
        {"matchFields": [name], "matchExpressions": ours},
        {},
    ]


@pytest.mark.gate
@pytest.mark.parametrize(
    ("flags", "version"),
    [
        ("--kube-version 1.34.3", "v1beta1"),
        ("--kube-version v1.36.1-eks-1234", "v1"),
        ("--api-versions admissionregistration.k8s.io/v1/MutatingAdmissionPolicy", "v1"),
        ("--kube-version 1.30.0 --set mutatingPolicy.apiVersion=admissionregistration.k8s.io/v1", "v1"),
    ],
)
def test_the_mutating_policy_has_the_clusters_api_version_under_helm_template(flags, version):
    made = made_from("mutatingPolicy: {enabled: true}", *flags.split())
    versions = {made[kind]["apiVersion"] for kind in ("MutatingAdmissionPolicy", "MutatingAdmissionPolicyBinding")}
    assert versions == {f"admissionregistration.k8s.io/{version}"}


@pytest.mark.gate
def test_a_cluster_that_is_too_old_is_refused():
    assert "requires kubeVersion" in template("{}", "--kube-version", "1.29.9").stderr
    assert "needs Kubernetes 1.34" in template("mutatingPolicy: {enabled: true}", "--kube-version", "1.33.0").stderr


@pytest.mark.gate
def test_the_released_values_alone_give_the_same_objects(tmp_path):
    """`helm upgrade --reuse-values` puts the old chart's defaults in the place of the new chart's."""
    shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(PROJECT / "tests/samples/chart-0.1.0/values.yaml", tmp_path / "chart")
    values = "{mutatingPolicy: {enabled: true}, podMonitor: {enabled: true}}"
    made = made_from(values, chart=tmp_path / "chart")
    assert made == made_from(values)
    assert daemon_pod(made)["spec"]["containers"][0]["image"] == f"localhost/runtimehook:{VERSION}"


@pytest.mark.gate
def test_it_works_as_a_subchart(tmp_path):
    shutil.copytree(CHART, tmp_path / "charts/runtimehook")
    needs = [{"name": "runtimehook", "version": "*", "condition": "runtimehook.enabled"}]
    parent = {"apiVersion": "v2", "name": "parent", "version": "1.0.0", "dependencies": needs}
    (tmp_path / "Chart.yaml").write_text(json.dumps(parent))
    made = made_from("{global: {region: a}, runtimehook: {enabled: true, config: {mode: enforce}}}", chart=tmp_path)
    assert "mode: enforce" in made["ConfigMap"]["data"]["config.yaml"]
    assert "mdoe" in template("runtimehook: {config: {mdoe: enforce}}", chart=tmp_path).stderr


def test_pod_security_admits_the_daemon_only_at_the_privileged_level(cluster):
    manifest = json.dumps(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": daemon_pod(rendered())["spec"]}
    )
    cluster.kubectl("create", "namespace", "guarded")
    cluster.kubectl("create", "serviceaccount", "runtimehook", "--namespace", "guarded")

    def create(level):
        cluster.kubectl("label", "--overwrite", "namespace", "guarded", f"pod-security.kubernetes.io/enforce={level}")
        return cluster.kubectl("create", "--namespace", "guarded", "--dry-run=server", "-f", "-", input=manifest)

    assert "created" in create("privileged")
    with pytest.raises(Exception, match="violates PodSecurity"):
        create("baseline")


@pytest.mark.gate
def test_each_alert_fires_on_the_series_that_the_daemon_exports_and_only_when_it_should(tmp_path):
    made = rendered("--set", "prometheusRule.enabled=true,podMonitor.enabled=true")
    (endpoint,) = made["PodMonitor"]["spec"]["podMetricsEndpoints"]
    assert (endpoint["honorLabels"], endpoint["relabelings"][0]["replacement"]) == (True, "runtimehook")
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(made["PrometheusRule"]["spec"]))
    tree = Tree(tmp_path / "host", partitions=True)
    tree.make("/kubepods/main")
    tree.write("/kubepods/main", "memory.min", 4096)

    def series(bad):
        tree.write("/kubepods/main", "cpu.stat", f"usage_usec 1\nnr_periods 600\nnr_throttled {300 if bad else 60}")
        tree.write("/kubepods", "memory.min", 0 if bad else 4096)
        tree.write("/kubepods/main", "cpuset.cpus.partition", "root invalid" if bad else "root")
        running, held_back = (
            [Measured("db", "pg", "main", "1", at("/kubepods/main"), 1)],
            [("db", "waits", "main")] * bad,
        )
        node = NodeFigures({}, {"cpuset": bad}, 0, 0, 0, 0, bad, bad, 0, running, held_back=held_back)
        text = metrics.render(
            Figures("nri", "enforce", "", not bad, not bad, 0, Counts(late=bad), node, "tls" * bad),
            Host(tree.root).cgroups,
        )
        for line in text.decode().splitlines():
            name, _, value = line.rpartition(" ")
            if not line.startswith("#"):
                step = value if name == "runtimehook_late_total" or "periods_total" in name else 0
                yield {"series": name, "values": f"{value}+{step}x30"}

    def case(inputs, firing):
        samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
        check = {"expr": 'max by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "20m", "exp_samples": samples}
        return {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}

    names = [rule["alert"] for rule in made["PrometheusRule"]["spec"]["groups"][0]["rules"]]
    assert "RuntimehookPodHeldBack" in names
    dead = [{"series": 'up{job="runtimehook"}', "values": "0+0x30"}]
    condition = 'kube_node_status_condition{condition="RuntimehookReady",status="true",node="a"}'
    says_ready = {"series": condition, "values": "1+0x30"}
    a_up, b_up = ({"series": f'up{{job="runtimehook",instance="{name}"}}', "values": "1+0x30"} for name in "ab")
    cases = [
        case([*series(1), says_ready], names),
        case([*series(0), says_ready, a_up], []),
        case(dead, ["RuntimehookDown"]),
        case([says_ready, b_up], ["RuntimehookStale"]),
    ]
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": cases}))
    done = subprocess.run(
        [program("promtool"), "test", "rules", tmp_path / "test.yaml"], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_daemons_token_writes_only_our_fields_of_its_own_node_and_its_pods(cluster):
    taints = [{"key": key, "effect": "NoSchedule"} for key in ("runtimehook.io/not-ready", "theirs")]
    for name in ("mine", "other"):
        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "spec": {"taints": taints}}
        cluster.kubectl("create", "-f", "-", input=json.dumps(node | {"status": {"capacity": {"cpu": "8"}}}))
        cluster.apply(pod(name), node=name)
    daemon = pod("daemon")
    daemon["metadata"]["namespace"], daemon["spec"]["serviceAccountName"] = "kube-system", "runtimehook"
    cluster.apply(daemon, node="mine")
    create = ("create", "token", "runtimehook", "--namespace", "kube-system")
    bound = cluster.kubectl(*create, "--bound-object-kind", "Pod", "--bound-object-name", "daemon").strip()

    def allowed(what, patch, token=bound):
        path = f"/api/v1/{what}".replace("pods/", "namespaces/default/pods/") + ("" if "spec" in patch else "/status")
        refusal = cluster.patch_as(token, path, patch)
        assert not refusal or "runtimehook may" in refusal, refusal
        return not refusal

    def condition(kind):
        return {"status": {"conditions": [{"type": kind, "status": "True"}]}}

    ours, label = {"status": {"capacity": {RESOURCE: "4"}}}, {"metadata": {"labels": {"role": "admin"}}}
    assert [
        allowed("nodes/other", ours),
        allowed("nodes/mine", ours, cluster.kubectl(*create).strip()),
        allowed("pods/other", condition("runtimehook.io/Applied")),
        allowed("nodes/mine", label),
        allowed("pods/mine", label),
        allowed("nodes/mine", {"status": {"capacity": {"cpu": "99"}}}),
        allowed("nodes/mine", condition("Ready")),
        allowed("pods/mine", condition("Ready")),
        allowed("pods/mine", {"status": {"phase": "Failed"}}),
        allowed("nodes/mine", {"spec": {"unschedulable": True}}),
        allowed("nodes/mine", {"spec": {"taints": taints[:1]}}),
    ] == [False] * 11
    assert [
        allowed("nodes/mine", ours),
        allowed("nodes/mine", {"status": {"capacity": {RESOURCE: None}}}),
        allowed("nodes/mine", condition("RuntimehookReady")),
        allowed("pods/mine", condition("runtimehook.io/Applied")),
        allowed("pods/mine", condition("runtimehook.io/HeldUp")),
        allowed("nodes/mine", {"spec": {"taints": taints[1:]}}),
    ] == [True] * 6


def test_the_mutating_policy_counts_the_containers_that_would_get_exclusive_cpus(cluster):
    sizes = {"db": "2", "sidecar": "200m", "opted-out": "1"}
    containers = [container(name, limits={"cpu": cpu}) for name, cpu in sizes.items()]
    containers += [container("bare"), container("bursts", requests={"cpu": "1"}, limits={"cpu": "2"})]
    manifest = pod(
        "annotated", *containers, init=[container("init", limits={"cpu": "3000m"})], ask={"cpuset": "exclusive"}
    )
    manifest["metadata"]["annotations"]["cpuset.runtimehook.io/opted-out"] = "shared"
    spec = json.loads(cluster.kubectl("create", "-f", "-", "-o", "json", input=json.dumps(manifest)))["spec"]
    counts = {
        one["name"]: (one["resources"]["requests"][RESOURCE], one["resources"]["limits"][RESOURCE])
        for one in (*spec["initContainers"], *spec["containers"])
        if RESOURCE in one["resources"].get("limits", {})
    }
    assert counts == {"init": ("3", "3"), "db": ("2", "2")}
    listed = json.loads(cluster.kubectl("runtimehook", "pods", "-l", "app=annotated", "-o", "json"))["items"]
    assert [(one["name"], one["applied"], one["reason"]) for one in listed] == [("annotated", None, "Pending")]
