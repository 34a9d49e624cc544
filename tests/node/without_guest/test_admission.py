"""ResourceRule and the chart's admission policies, with a real API server and no node."""

import json
import random
from collections import Counter

import pytest
from testnode import NodeError
from testnode.cluster.control_plane import Cluster

from runtimehook import VERSION
from runtimehook.clients.kubernetes.objects import pod_of
from runtimehook.manifests import parts
from runtimehook.manifests.pods import read_manifest
from runtimehook.model.cluster import RESOURCE
from runtimehook.policy.config import Config
from runtimehook.policy.objects import SPEC, Version
from runtimehook.policy.schema import MATCH
from tests.support.commands import run
from tests.support.node.admission import admitted, apply_rules, wait_for_admission, wait_until
from tests.support.scenarios.rules import PINS, resource_rule

pytestmark = pytest.mark.node
ENFORCE = {"mode": "enforce"}
ALL = ["resource", "gate", "wait"]
TWO = {"limits": {"cpu": "2", "memory": "1Gi"}}


@pytest.fixture(scope="module")
def chart():
    with Cluster() as cluster:
        cluster.install_chart(config=ENFORCE)
        wait_for_admission(cluster)
        yield cluster


@pytest.fixture
def cluster(chart):
    yield chart
    chart.kubectl("delete", "--raw", "/apis/runtimehook.io/v1/resourcerules")


def pod(name="db", resources=TWO, metadata=None, **spec):
    containers = [{"name": "main", "image": "any", "resources": resources}]
    metadata = {"name": name, "labels": {"app": "db"}} | (metadata or {})
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": containers} | spec}


def add_namespace(cluster, name):
    cluster.kubectl("create", "namespace", name)
    cluster.kubectl("create", "serviceaccount", "default", "--namespace", name)


def create_without_validation(cluster, text):
    return cluster.kubectl("create", "--validate=false", "--dry-run=server", "-f", "-", input=text)


def rule_text(spec, more=""):
    return f"apiVersion: runtimehook.io/v1\nkind: ResourceRule\nmetadata: {{name: a}}\nspec: {spec}\n{more}"


MISTAKES = {
    rule_text("{match: {namespaces: [db], lables: {app: db}}}"): "lables",
    rule_text("{match: {namespaces: [db]}, cpuSet: exclusive}"): "cpuSet",
    rule_text("{match: {namespaces: [db]}}", "cpuset: exclusive"): "cpuset",
    rule_text("{match: {namespaces: [db]}, name: b}"): "name",
    rule_text("{cpuset: exclusive}"): "must match on something",
    rule_text("{match: {}}"): "must match on something",
    rule_text("{match: {namespaces: [db], labels: null}}"): "has no value",
    rule_text("{match: {namespaces: [db], labels: {}}}"): "has no value",
    rule_text("{match: {namespaces: [db]}, require: null}"): "has no value",
    rule_text("{match: {labels: {app: null}}}"): "match",
    rule_text("{match: {namespaces: []}}"): "empty",
    rule_text("{match: {labels: {version: 1.10}}}"): "in quotes",
    rule_text("{match: {nodeLabels: {canary: yes}}}"): "in quotes",
    rule_text("{match: {namespaces: 'a, b'}}"): "as a list",
    rule_text("{match: {containers: ['[z-a]']}}"): "no glob",
    rule_text("{match: {qosClasses: [Guaranted]}}"): "Guaranted",
    rule_text("{match: {labels: {io.kubernetes.pod.name: a}}}"): "kubelet adds",
    rule_text("{match: {namespaces: [db]}, cpuset: exclusiv}"): "cpuset",
    rule_text("{match: {namespaces: [db]}, require: [cpusets]}"): "cpusets",
    rule_text("{match: {namespaces: [db]}, cpuIsolation: hosts}"): "cpuIsolation",
    rule_text("{match: {namespaces: [db]}, cpuBurst: 50}"): "cpuBurst",
}


@pytest.mark.gate
def test_the_api_server_refuses_each_mistake_from_a_client_without_validation_and_so_does_check_config(chart, tmp_path):
    for text, named in MISTAKES.items():
        with pytest.raises(NodeError) as refusal:
            create_without_validation(chart, text)
        assert named in str(refusal.value).split("\n")[0], text
        (tmp_path / "rule.yaml").write_text(text)
        checked = run("check-config", tmp_path / "rule.yaml")
        assert (checked.exit_code, named in checked.output) == (1, True), checked.output


def test_a_rule_may_be_written_as_in_the_config_and_kubectl_describes_and_lists_it(cluster):
    spec = """{match: {namespaces: db, labels: {app: [a, "b*"], tier: x}, qosClasses: guaranteed}, cpuset: [2, 3],
        cpuQuota: 1.5, memoryMin: 1073741824, wholeCores: yes, require: "cpuset, memory-min", priority: 5}"""
    cluster.kubectl("apply", "-f", "-", input=rule_text(spec))
    stored = json.loads(cluster.kubectl("get", "resourcerule", "a", "-o", "json"))["spec"]
    rule = Version.of("a", json.dumps(stored).encode()).rule
    assert [ask.text for ask in rule.asks.values()] == ["2,3", "1.5", "1073741824", "true"]
    header, row = cluster.kubectl("get", "resourcerules").splitlines()
    assert header.split()[:3] == ["NAME", "NAMESPACES", "LABELS"]
    assert row.split()[:3] == ["a", "db", '{"app":["a","b*"],"tier":"x"}']
    for path, keys in (("spec", SPEC), ("spec.match", MATCH)):
        described = " ".join(cluster.kubectl("explain", f"resourcerule.{path}").split())
        assert [name for name, key in keys.items() if name != "match" and key["description"] not in described] == []


@pytest.mark.gate
def test_a_pod_gets_each_part_once_keeps_its_class_and_passes_the_restricted_profile_and_a_limit_range(cluster):
    add_namespace(cluster, "strict")
    cluster.kubectl("label", "namespace", "strict", "pod-security.kubernetes.io/enforce=restricted")
    limits = {"limits": [{"type": "Container", "min": {"cpu": "1", "memory": "512Mi"}}]}
    limit_range = {"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "a"}, "spec": limits}
    cluster.kubectl("create", "--namespace", "strict", "-f", "-", input=json.dumps(limit_range))
    match = {"labels": {"app": "db"}}
    apply_rules(cluster, resource_rule("first", match, **PINS), resource_rule("second", match, **PINS))
    manifest = pod(metadata={"namespace": "strict"})
    manifest["spec"]["containers"][0]["securityContext"] = parts.wait_container("", {})["securityContext"]
    [made] = admitted(cluster, manifest)
    assert (parts.parts_of(made), parts.written_parts(made), made["status"]["qosClass"]) == (ALL, [], "Guaranteed")
    assert made["spec"]["containers"][0]["resources"]["requests"][RESOURCE] == "2"
    [waiter], resources = made["spec"]["initContainers"], dict.fromkeys(("limits", "requests"), TWO["limits"])
    by_hand = parts.wait_container(f"localhost/runtimehook:{VERSION}", resources)
    waiter = waiter | {"volumeMounts": waiter["volumeMounts"][:1]}  # The second is the service account's token.
    assert {key: waiter[key] for key in by_hand} == by_hand
    [again] = admitted(
        cluster, made | {"metadata": {key: made["metadata"][key] for key in (*manifest["metadata"], "annotations")}}
    )
    assert (again["spec"], again["metadata"]["annotations"]) == (made["spec"], made["metadata"]["annotations"])


def test_each_shape_of_pod_gets_the_parts_that_suit_it(cluster):
    for name in ("kata", "nvidia"):
        runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": name}, "handler": name}
        cluster.kubectl("create", "-f", "-", input=json.dumps(runtime))
    apply_rules(
        cluster,
        resource_rule("db", {"labels": {"app": "db"}}, **PINS),
        resource_rule("pool", {"labels": {"app": "pool"}}, cpuset="pool:a", require="cpuset"),
        resource_rule("wish", {"labels": {"app": "wish"}}, cpuset="exclusive"),
        resource_rule("canary", {"labels": {"app": "canary"}, "nodeLabels": {"a": "b"}}, **PINS),
        resource_rule(
            "host", {"labels": {"app": "host"}}, cpuset="exclusive", cpuIsolation="host", require="cpuIsolation"
        ),
    )
    init = [{"name": "setup", "image": "any", "resources": TWO}]
    larger = {"requests": {"cpu": "2"}, "limits": {"cpu": "4"}}
    shapes = [
        (pod("only-init", {"limits": {"cpu": "500m"}}, initContainers=init), ["resource", "wait"], "Burstable"),
        (pod("within-pod") | {"spec": pod()["spec"] | {"resources": larger}}, ALL, "Burstable"),
        (pod("burstable", {"requests": {"cpu": "1"}}), ALL, "Burstable"),
        (pod("tiny", {"limits": {"cpu": "1", "memory": "16Mi"}}), ALL, "Guaranteed"),
        (pod("with-lists", initContainers=init, readinessGates=[{"conditionType": "a"}]), ALL, "Guaranteed"),
        (pod("no-volumes", automountServiceAccountToken=False), ALL, "Guaranteed"),
        (pod("pod-level", {}) | {"spec": pod(resources={})["spec"] | {"resources": TWO}}, ALL, "Guaranteed"),
        (pod("gpu", runtimeClassName="nvidia"), ALL, "Guaranteed"),
        (pod("isolated", metadata={"labels": {"app": "host"}}), ALL, "Guaranteed"),
        (pod("in-a-pool", {}, {"labels": {"app": "pool"}}), ["gate", "wait"], "BestEffort"),
        (pod("released", metadata={"annotations": {"runtimehook.io/released": "true"}}), ["resource"], "Guaranteed"),
        (pod("fraction", {"limits": {"cpu": "1500m"}}), [], "Burstable"),
        (pod("sandboxed", runtimeClassName="kata"), [], "Guaranteed"),
        (pod("windows", os={"name": "windows"}), [], "Guaranteed"),
        (pod("mirror", metadata={"annotations": {"kubernetes.io/config.mirror": "a"}}, nodeName="a"), [], "Guaranteed"),
        (pod("daemon", metadata={"namespace": "kube-system"}, serviceAccountName="runtimehook"), [], "Guaranteed"),
        (pod("not-required", metadata={"labels": {"app": "wish"}}), [], "Guaranteed"),
        (pod("on-a-canary", metadata={"labels": {"app": "canary"}}), [], "Guaranteed"),
        (
            pod("annotated", metadata={"labels": {}, "annotations": {"runtimehook.io/cpuset": "exclusive"}}),
            [],
            "Guaranteed",
        ),
    ]
    made = {one["metadata"]["name"]: one for one in admitted(cluster, *(shape for shape, _, _ in shapes))}
    found = {name: (parts.parts_of(one), one["status"]["qosClass"]) for name, one in made.items()}
    assert found == {shape["metadata"]["name"]: (added, qos) for shape, added, qos in shapes}
    assert [one["name"] for one in made["with-lists"]["spec"]["initContainers"]] == ["runtimehook-wait", "setup"]
    assert made["with-lists"]["spec"]["initContainers"][1]["resources"]["limits"][RESOURCE] == "2"
    assert not pod_of(made["within-pod"]).shared_resources, "the wait container must not inherit the pod's limit"
    assert made["tiny"]["spec"]["initContainers"][0]["resources"]["limits"] == {"cpu": "1", "memory": "64Mi"}


def test_admission_and_the_daemon_agree_on_which_pods_a_rule_matches(cluster):
    """Each rule pins a container of its own name, so the resource shows which rules have matched a pod."""
    chance, namespaces, classes = random.Random(0), ["db", "db-1", "d", "web"], ["high", "high.er", "low"]
    values = ["a", "ab", "a.b", "a-b", "aXb", "B", "b_1", ""]
    for name in namespaces:
        add_namespace(cluster, name)
    for name in classes:
        cluster.kubectl("create", "priorityclass", name, "--value=1")

    def glob(text):
        at = chance.randrange(len(text) or 1)
        wild = chance.choice(["*", "?", "[a-d]", "[!a]", "[!A-Zb]", "**", text[at : at + 1], text[at : at + 1]])
        return text[:at] + wild + text[at + 1 :] * (wild != "*")

    def globs(names):
        some = [glob(name) for name in chance.sample(names, chance.randint(1, 3))]
        return some[0] if len(some) == 1 and chance.random() < 0.5 else some

    def match(name):
        keys = {
            "namespaces": globs(namespaces),
            "labels": {key: globs(values) for key in chance.sample(["app", "a.io/b"], chance.randint(1, 2))},
            "qosClasses": chance.sample(["Guaranteed", "burstable", "BestEffort"], chance.randint(1, 2)),
            "priorityClasses": globs(classes),
        }
        own = chance.choice([name, f"{name[:-1]}[{name[-1]}]", f"?{name[1:]}"])
        return {key: keys[key] for key in chance.sample(list(keys), chance.randint(1, 3))} | {"containers": own}

    def some_pod(number):
        memory = chance.choice([("1Gi", "1073741824"), ("1Gi", "1Gi"), ("1Gi", "2Gi"), ("0", "0")])
        resources = {
            side: {"cpu": "1", "memory": size} for side, size in zip(("requests", "limits"), memory, strict=True)
        }
        labels = {key: chance.choice(values) for key in ("app", "a.io/b") if chance.random() < 0.8}
        spec = {"containers": [{"name": name, "image": "any", "resources": resources} for name in rules]}
        spec |= {"priorityClassName": chance.choice(classes)} if chance.random() < 0.7 else {}
        spec |= {"initContainers": [{"name": "setup", "image": "any"}]} if chance.random() < 0.2 else {}
        if chance.random() < 0.2:
            spec["resources"] = {side: {"cpu": "64", "memory": "128Gi"} for side in ("requests", "limits")}
        return pod(f"p{number}", metadata={"namespace": chance.choice(namespaces), "labels": labels}, **spec)

    rules = {name: resource_rule(name, match(name), **PINS) for name in map("r{:02}".format, range(30))}
    apply_rules(cluster, *rules.values())
    config = Config().on_node(
        [Version.of(name, json.dumps(one["spec"]).encode()).rule for name, one in rules.items()], {}
    )
    pods, seen = [some_pod(number) for number in range(60)], Counter()
    for sent, made in zip(pods, admitted(cluster, *pods), strict=True):
        [spec] = read_manifest(json.dumps(sent).encode(), "default").pods
        by_daemon = [rule.name for rule in config.index.matching(spec.pod) if rule.name in rule.match.containers]
        by_admission = [one["name"] for one in made["spec"]["containers"] if RESOURCE in one["resources"]["limits"]]
        assert by_admission == by_daemon, (
            sent["metadata"],
            spec.pod.qos,
            [rules[n] for n in {*by_daemon} ^ {*by_admission}],
        )
        assert spec.pod.qos == made["status"]["qosClass"]
        seen.update(matched=len(by_daemon), missed=len(rules) - len(by_daemon))
    assert min(seen.values()) > 200


def test_the_charts_values_and_the_mode_choose_the_parts(cluster):
    apply_rules(
        cluster,
        resource_rule("db", {"labels": {"app": "db"}}, **PINS),
        resource_rule("wish", {"labels": {"app": "wish"}}, cpuset="exclusive"),
    )
    annotated = {"labels": {}, "annotations": {"runtimehook.io/cpuset": "exclusive"}}
    pods = pod(), pod("wish", metadata={"labels": {"app": "wish"}}), pod("annotated", metadata=annotated)

    def gives(expected, **values):
        cluster.install_chart(**values)
        wait_until(lambda: [parts.parts_of(one) for one in admitted(cluster, *pods)], expected)

    more = {"requiredPlugins": True, "waitImage": "public/wait:1", "waitTimeoutSeconds": 90}
    counts = {"enabled": True}
    gives(
        [[*ALL, "required-plugins"], ["resource"], ["resource"]], config=ENFORCE, admission=more, mutatingPolicy=counts
    )
    made = admitted(cluster, *pods)
    assert [parts.written_parts(one) for one in made] == [[], [], []]
    waiter = made[0]["spec"]["initContainers"][0]
    assert (waiter["image"], waiter["args"]) == ("public/wait:1", ["wait", "--timeout=90s"])
    gives([[], [], []], config={"mode": "Observe"}, mutatingPolicy=counts)
    gives([["wait"], [], []], config=ENFORCE | {"cluster": {"advertise": False, "conditions": "no"}})
    gives([[], [], []], config=ENFORCE, admission={"enabled": False})
    gives([ALL, [], []], config=ENFORCE)


def test_admission_passes_over_a_rule_without_a_cpuset_until_it_gets_one(cluster):
    def looked_at():
        return cluster.kubectl("get", "resourcerules", "--selector", "runtimehook.io/sets-cpuset!=false", "-o", "name")

    apply_rules(cluster, resource_rule("db", cpuBurst="10%"))
    assert looked_at() == ""
    apply_rules(cluster, resource_rule("db", **PINS))
    assert parts.parts_of(*admitted(cluster, pod())) == ALL
