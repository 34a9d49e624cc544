"""`kubectl runtimehook diff`, `release` and `advise --rules`, and what `why` says of a pod's parts."""

import json
import re
from copy import deepcopy

import pytest
import yaml

from runtimehook.advice.rules import config_text, objects_text
from runtimehook.kubectl import listing, release
from runtimehook.manifests.parts import wait_container
from runtimehook.manifests.pods import read_manifest
from runtimehook.model.details import Asked, SettingRow, write_details
from runtimehook.store.config_file import digest
from tests.support.scenarios.plugin import rows_for, run_plugin
from tests.support.scenarios.rules import PINS, resource_rule
from tests.support.standins.fleet import LONG_AGO, api_node, api_pod, bursts, daemon_pod

CONFIG = "rules: [{name: fixed, match: {labels: {app: fixed}}, cpuBurst: 5%}]"
SHOP = {"namespaces": ["shop"]}


def running(name, node="a", cpu="2", **more):
    pod = api_pod(name, node, **more)
    pod["metadata"]["creationTimestamp"] = LONG_AGO
    pod["spec"]["containers"][0]["resources"] = {"limits": {"cpu": cpu, "memory": "1Gi"}}
    return pod


def node(name, config=CONFIG, **labels):
    found = api_node(name, message=f"config={digest(config.encode())} mode=enforce granted=0 free=4")
    found["metadata"]["labels"], found["status"]["capacity"] = labels, {"cpu": "8", "memory": "16Gi"}
    return found


@pytest.fixture
def diff(tmp_path):
    def run(*rules, pods, applied=(), nodes=None, config=CONFIG):
        (file := tmp_path / "rules.yaml").write_text(yaml.safe_dump_all(rules))
        maps = [{"metadata": {"name": "runtimehook"}, "data": {"config.yaml": config}}]
        cluster = {"pods": pods, "nodes": nodes or [node("a", config)], "configmaps": maps, "resourcerules": applied}
        result = run_plugin("diff", "-f", str(file), "-o", "json", **cluster)
        report = json.loads(result.stdout)
        assert result.exit_code == bool(report["unchecked"])
        return report

    return run


def changes(report):
    return [" ".join(str(row[key]) for key in ("pod", "setting", "change", "after")) for row in report["items"]]


def test_diff_names_gains_losses_and_changes_and_nothing_that_an_earlier_rule_decides(diff):
    pods = [running("web"), running("fixed"), running("elsewhere", namespace="other")]
    old = resource_rule("a", SHOP, cpuBurst="10%", memoryLow="1Mi")
    assert changes(diff(resource_rule("a", SHOP, cpuBurst="20%", memoryMin="50%"), pods=pods, applied=[old])) == [
        "fixed memoryMin gains 512Mi",
        "fixed memoryLow loses None",
        "web cpuBurst changes 40000us",
        "web memoryMin gains 512Mi",
        "web memoryLow loses None",
    ]
    assert changes(diff(old, resource_rule("b", SHOP, cpuBurst="90%"), pods=pods, applied=[old])) == []


def test_diff_names_what_a_grant_implies_and_who_would_get_none(diff):
    report = diff(resource_rule("db", SHOP, **PINS), pods=[running("big", cpu="3"), running("late")])
    assert changes(report) == ["big cpuset gains exclusive", "big cpuQuota gains max", "late cpuset none exclusive"]
    assert "free" in report["items"][-1]["note"]


def test_diff_follows_node_labels_and_says_that_admission_does_not(diff):
    canary = resource_rule("db", SHOP | {"nodeLabels": {"rollout": "canary"}}, **PINS)
    report = diff(canary, pods=[running("one"), running("two", "b")], nodes=[node("a"), node("b", rollout="canary")])
    assert {row["pod"] for row in report["items"]} == {"two"}
    assert "skips a rule with nodeLabels" in report["warnings"][0]


def test_diff_says_what_would_not_act_now(diff):
    [row] = diff(resource_rule("a", SHOP, cpuBurst="1%"), pods=[running("web")], config="mode: observe")["items"]
    assert "mode: enforce" in row["note"]
    [row] = diff(resource_rule("a", SHOP, startupCpuQuota="4"), pods=[running("web")])["items"]
    assert (row["change"], "next start" in row["note"]) == ("none", True)


def test_diff_fails_for_a_node_whose_config_it_lacks_or_that_would_skip_the_rule(diff):
    pods, rule = [running("web")], resource_rule("a", SHOP, cpuset="pool:x")
    assert "give it with --config" in diff(rule, pods=pods, nodes=[node("a", "{}")])["unchecked"][0]
    assert "it would skip the rule a: there is no pool 'x'" in diff(rule, pods=pods)["unchecked"][0]


def printed_rules(pods, *advice):
    return read_manifest(objects_text(rows_for(pods, *advice)).encode(), "").rules


def test_a_second_round_of_advice_replaces_no_rule_of_the_first():
    pods = [api_pod("web-0", "a", owner="web")]
    first = printed_rules(pods, bursts("web-0"))
    assert list(first) == list(printed_rules([api_pod("web-9", "b", owner="web")], bursts("web-9", 0.9)))
    second = printed_rules(pods, bursts("web-0", cause="reclaim", settings={"memoryMin": "100%"}))
    assert [*first, *second] == ["shop.deployment-web.main.cpu-burst", "shop.deployment-web.main.memory-min"]


def test_long_and_odd_workload_names_give_valid_and_different_rule_names():
    names = ["w" * 240 + "a", "w" * 240 + "b", "Odd:name", "odd:name", "a.-b"]
    pods = [api_pod(f"p{n}", "a", owner=name, labels={"app": f"a{n}"}) for n, name in enumerate(names)]
    assert len(printed_rules(pods, *(bursts(f"p{n}") for n in range(len(names))))) == len(names)


def test_without_a_cure_the_nodes_config_has_no_list_of_rules():
    assert yaml.safe_load(config_text([])) == {"version": 1}


def waiting_pod(state=None, **container):
    pod = running("db")
    pod["spec"]["readinessGates"] = [{"conditionType": "runtimehook.io/Required"}]
    pod["spec"]["initContainers"] = [wait_container("r/runtimehook:1", {}) | container]
    pod["status"]["initContainerStatuses"] = [{"name": "runtimehook-wait", "state": state or {"running": {}}}]
    pod["status"]["containerStatuses"][0]["state"] = {"waiting": {"reason": "PodInitializing"}}
    return pod


@pytest.fixture
def run_release(monkeypatch):
    def run(pod, ends=True, may_patch_status=True):
        def kubectl(*words):
            if "--subresource=status" in words and not may_patch_status:
                raise listing.Failed("Error from server (Forbidden)")
            patches.append(json.loads(words[-1].removeprefix("--patch=")))

        def sleep(_):
            if ends:
                pod["status"]["initContainerStatuses"][0]["state"] = {"terminated": {"exitCode": 0}}

        patches = []
        monkeypatch.setattr(listing, "kubectl", kubectl)
        monkeypatch.setattr(release.time, "sleep", sleep)
        return run_plugin("release", "db", "--timeout", "9" if ends else "0", pods=[pod]), patches

    return run


def test_release_annotates_the_pod_opens_its_gate_and_sees_the_wait_end(run_release):
    result, (annotation, status) = run_release(waiting_pod())
    assert (result.exit_code, "shop/db is released" in result.stdout) == (0, True)
    assert annotation == {"metadata": {"uid": "uid-db", "annotations": {"runtimehook.io/released": "true"}}}
    assert [(one["type"], one["status"]) for one in status["status"]["conditions"]] == [
        ("runtimehook.io/Required", "True")
    ]


def refused(message):
    pod = running("db")
    pod["metadata"]["annotations"] = {"required-plugins.noderesource.dev": '["runtimehook"]'}
    pod["status"]["containerStatuses"][0]["state"] = {"waiting": {"reason": "CreateContainerError", "message": message}}
    return pod


@pytest.mark.parametrize(
    ("pod", "how", "step"),
    [
        (waiting_pod(volumeMounts=[]), {}, "Remove that container from the pod's template"),
        (waiting_pod({"waiting": {"reason": "ImagePullBackOff"}}), {}, "kubectl set image pod -n shop db"),
        (refused('required plugin "runtimehook" not present'), {}, "Remove required-plugins.noderesource.dev"),
        (refused("runtimehook: required cpuset is not met"), {}, "out of `require`"),
        (waiting_pod(), {"ends": False}, "still runs after 0 s"),
        (waiting_pod(), {"may_patch_status": False}, "who may patch pods/status"),
    ],
)
def test_where_release_cannot_work_it_fails_and_gives_the_step_that_does(run_release, pod, how, step):
    result, _ = run_release(deepcopy(pod), **how)
    assert (result.exit_code, result.stdout, step in result.stderr) == (1, "", True), result.stderr


def test_release_promises_no_reboot_to_a_pod_that_containerds_validator_has_not_refused_yet(run_release):
    result, _ = run_release(refused(""))
    assert (result.stdout, "refuses its next start until the daemon is back" in result.stderr) == ("", True)


def test_release_leaves_a_pod_alone_that_does_not_wait(run_release):
    result, patches = run_release(running("db"))
    assert (result.exit_code, patches, "nothing to release" in result.stdout) == (0, [], True)


def test_why_names_the_wait_container_and_both_ways_out():
    pods = [waiting_pod(), daemon_pod("a", "ImagePullBackOff")]
    text = run_plugin("why", "db", pods=pods, nodes=[node("a")]).stdout
    assert "its init container runtimehook-wait waits for the daemon" in text
    assert re.search("next step .*release -n shop db`\nnext step .*describe pod -n kube-system daemon-a", text)


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ([], "not the config's rules"),
        ([resource_rule("db", **PINS)], "older than the rule"),
        ([resource_rule("db", {"nodeLabels": {"a": "b"}}, **PINS)], "skips a rule with nodeLabels"),
    ],
)
def test_why_names_the_rule_and_prints_the_parts_that_admission_has_not_added(rules, cause):
    pod, row = running("db"), SettingRow("ok", "exclusive", "2-3", "rule db", "", True)
    message = "main: cpuset 2-3\n" + write_details([Asked("main", {"cpuset": row}, [])], {"main": "a" * 12})
    pod["status"]["conditions"] = [{"type": "runtimehook.io/Applied", "status": "True", "message": message}]
    cluster = {"pods": [pod], "nodes": [node("a")], "resourcerules": rules}
    assert re.search(r"cpuset .* rule db \(required\)", run_plugin("why", "db", **cluster).stdout)
    report = json.loads(run_plugin("why", "db", "-o", "json", **cluster).stdout)
    assert cause in report["nextSteps"][-1]
    spec = yaml.safe_load(report["partsToAdd"])["spec"]
    assert sorted(spec) == ["containers", "initContainers", "readinessGates", "volumes"]
    assert spec["containers"] == [{"name": "main", "resources": {"limits": {"runtimehook.io/exclusive-cpus": "2"}}}]
