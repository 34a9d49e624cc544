"""`kubectl runtimehook advise` and `why`: their rows and rules, and with the real kubectl what they could not check."""

import json
import re

import pytest
import yaml
from click.testing import CliRunner

from runtimehook.advice import workloads as workloads_module
from runtimehook.advice.rules import config_text, objects_text
from runtimehook.kubectl import listing
from runtimehook.kubectl.main import plugin
from runtimehook.model.advice import NOT_JUDGED
from runtimehook.model.workload.pods import Pod
from runtimehook.policy import config
from tests.support.commands import with_real_kubectl
from tests.support.scenarios.plugin import rows_for, run_plugin
from tests.support.standins.fleet import ago, api_node, api_pod, bursts, daemon_pod, held_up, serving

HOSTILE = 'x"\n- {ignore: true} #\x1b[2J\x85\u2028, *'


def matched(rows, pods):
    """The pods that the printed rules match."""
    parsed = config.parse(config_text(rows).encode())
    assert config.warnings(parsed) == []
    seen = [Pod("", "", **{key: pod["metadata"][key] for key in ("namespace", "name", "labels")}) for pod in pods]
    return [pod.name for pod in seen if any(not rule.match.miss(pod, "main") for rule in parsed.rules)]


def test_replicas_share_a_row_and_a_rule_that_matches_no_other_workload():
    pods = [api_pod(f"web-{n}", "a", owner="web", labels={"app": "web", "track": "stable"}) for n in range(3)]
    pods.append(api_pod("canary-0", "a", owner="canary", labels={"app": "web", "track": "canary"}))
    [row] = rows = rows_for(pods, bursts("web-0"), bursts("web-1", 0.3))
    assert (row.workload, row.affected, row.replicas, row.pod) == ("Deployment/web", 2, 3, "web-1")
    assert matched(rows, pods) == ["web-0", "web-1", "web-2"]
    assert "pod-template-hash" not in config_text(rows)


def test_a_rule_outlasts_a_release_and_stays_text_for_helm():
    release = {"helm.sh/chart": "web-1.4.2", "app.kubernetes.io/version": "1.4.2"}
    pods = [api_pod(name, "a", owner=name, labels={"app": name} | release) for name in ("089", "1e5", "y")]
    text = config_text(rows_for(pods, bursts("089"), bursts("1e5"), bursts("y")))
    assert "1.4.2" not in text
    assert re.findall(r"app: \[(.*)\]", text) == ["'089'", "'1e5'", "'y'"]


def owned(name, kind, owner, labels):
    pod = api_pod(name, "node-7", labels=labels)
    pod["metadata"]["ownerReferences"] = [{"kind": kind, "name": owner, "controller": True}]
    return pod


def knative(revision):
    name = f"hello-{revision}"
    labels = {"app": name, "serving.knative.dev/revision": name, "serving.knative.dev/service": "hello"}
    return api_pod(f"{name}-x", "node-7", owner=f"{name}-deployment", labels=labels)


def workflow(name):
    pod = owned(f"{name}-step", "Workflow", name, {"workflows.argoproj.io/workflow": name, "team": "data"})
    pod["spec"]["restartPolicy"] = "Never"
    return pod


def rollout(revision):
    return owned(revision, "ReplicaSet", f"web-{revision}", {"app": "web", "rollouts-pod-template-hash": revision})


def of_unknown_operator(name, **labels):
    return owned(name, "Widget", "orders", {"acme.example/widget": "orders", "acme.example/kind": "widget"} | labels)


@pytest.mark.parametrize(
    ("now", "next_pod"),
    [
        (knative("00001"), knative("00002")),
        (knative("v2"), knative("v3")),
        (workflow("etl-xkqzt"), workflow("etl-7bq2m")),
        (rollout("6b8c9d7f4"), rollout("5f7c4d9b8")),
        (of_unknown_operator("orders-1", member="orders-1"), of_unknown_operator("orders-2", member="orders-2")),
        (of_unknown_operator("orders-1", app="node-7"), of_unknown_operator("orders-2", app="node-9")),
        (of_unknown_operator("orders-1", app="primary"), of_unknown_operator("orders-1", app="replica")),
        (of_unknown_operator("orders-1", app="orders-7f9c4d8b"), of_unknown_operator("orders-2", app="orders-01ab3")),
        (of_unknown_operator("orders-1", specHash="order"), of_unknown_operator("orders-2", specHash="other")),
    ],
    ids=["Knative", "named revision", "Workflow", "Rollout", "pod", "node", "role", "hash", "revision"],
)
def test_a_rule_matches_the_workloads_next_pod_and_no_other_workloads(now, next_pod):
    other = owned("other", "Widget", "carts", {"acme.example/widget": "carts", "acme.example/kind": "widget"})
    [row] = rows = rows_for([now, other], bursts(now["metadata"]["name"]))
    assert matched(rows, [next_pod, other]) == [next_pod["metadata"]["name"]]
    assert len(row.match["labels"]) == 1
    later = rows_for([next_pod, other], bursts(next_pod["metadata"]["name"]))
    assert objects_text(later) == objects_text(rows), "the next round must print the same object"


def test_workloads_whose_names_differ_only_by_a_number_are_told_apart():
    pods = [api_pod(name, "a", owner=name, labels={"app": name, "team": "x"}) for name in ("shop-1001", "shop-1002")]
    assert matched(rows_for(pods, bursts("shop-1001")), pods) == ["shop-1001"]


def test_a_rule_does_not_take_the_one_pod_of_another_workload_that_has_the_same_role():
    pods = [owned(role, "StatefulSet", "db", {"app": "db", "role": role}) for role in ("primary", "replica")]
    pods.append(owned("reports-0", "StatefulSet", "reports", {"app": "db", "role": "replica"}))
    assert matched(rows_for(pods, bursts("reports-0")), pods) == []
    pods[2]["metadata"]["labels"]["team"] = "finance"
    assert matched(rows_for(pods, bursts("reports-0")), pods) == ["reports-0"]


def test_a_rule_matches_no_pod_that_is_pending_or_has_the_same_labels():
    pods = [api_pod("one", "a", labels={"app": "web"}), api_pod("two", None, labels={"app": "web"})]
    assert matched(rows_for(pods, bursts("one")), pods) == []


def test_no_rule_is_printed_that_one_node_would_refuse_or_that_no_label_confines():
    pods = [api_pod(f"web-{n}", "a", owner="web") for n in range(2)] + [api_pod("bare", "a")]
    pods[2]["metadata"]["labels"] = {}
    refused = bursts("web-1", settings={}, cure="raise the limit")
    rows = rows_for(pods, bursts("web-0", 0.5), refused, bursts("bare"))
    assert matched(rows, pods) == []
    assert "# shop/Deployment/web/main: raise the limit\n# shop/Pod/bare/main: no lasting" in config_text(rows)


@pytest.mark.parametrize("text", [HOSTILE, "*", "[a-z]??", "true", "010", "null", ""])
def test_a_hostile_name_or_label_matches_only_itself(text):
    pods = [api_pod("odd", "a", owner=text, labels={"app": text}), api_pod("web", "a")]
    rows = rows_for(pods, bursts("odd"), bursts("odd", cause="cpu-limit", settings={}, cure=text))
    assert config_text(rows).replace("\n", "").isprintable()
    assert matched(rows, pods) == ["odd"]


def test_finding_a_rule_looks_at_few_other_workloads_however_many_there_are(monkeypatch):
    class Counted(workloads_module.Workload):
        def __getattribute__(self, name):
            reads.append(name)
            return super().__getattribute__(name)

    def cost(count):
        reads.clear()
        pods = [api_pod(f"p{n}", "a", labels={"app.kubernetes.io/name": "web", "app": f"p{n}"}) for n in range(count)]
        assert all(row.match for row in rows_for(pods, *(bursts(f"p{n}") for n in range(count))))
        return len(reads)

    reads = []
    monkeypatch.setattr(workloads_module, "Workload", Counted)
    assert cost(400) <= 10 * cost(40)


def why(pod, *nodes, others=()):
    return json.loads(run_plugin("why", pod["metadata"]["name"], "-o", "json", pods=[pod, *others], nodes=nodes).stdout)


def test_why_answers_for_a_pod_that_asked_for_nothing_or_is_pending_for_our_resource():
    plain = why(api_pod("plain", "a"), api_node("a"))
    assert (plain["asks"], plain["unknown"], plain["nextSteps"][0][:24]) == ({}, [], "none; nothing is missing")
    pod, resource = api_pod("db", None), "runtimehook.io/exclusive-cpus"
    pod["spec"]["containers"][0]["resources"] = {"limits": {resource: "4"}}
    message = f"0/3 nodes are available: 3 Insufficient {resource}."
    pod["status"]["conditions"] = [{"type": "PodScheduled", "status": "False", "message": message}]
    pending = why(pod)
    assert pending["asks"] == {f"{resource} of main": "4"}
    assert pending["nextSteps"][0].startswith(f"no node that suits it has 4 of {resource} free")


def without_condition():
    node = api_node("a")
    node["status"]["conditions"] = []
    return node


def rebooted():
    node = api_node("a")
    node["status"]["nodeInfo"]["bootID"] = "1b007000-0000"
    return node


@pytest.mark.parametrize(
    ("node", "daemon", "words"),
    [
        (without_condition(), None, "cluster.conditions is off"),
        (api_node("a", status="False", reason="Stopped", message="the daemon has stopped"), None, "has stopped"),
        (api_node("a", lastHeartbeatTime=ago(hours=1)), None, "no heartbeat since"),
        (api_node("a"), daemon_pod("a", "CrashLoopBackOff"), "daemon-a is not running (CrashLoopBackOff)"),
        (rebooted(), None, "since the node rebooted"),
        (api_node("a", judging=""), None, "of an earlier release"),
        (api_node("a", "runtimehook.io/HeldUp cannot be reported: it is refused"), None, "cannot be reported"),
        (api_node("a", "pods are judged; NRI is off", status="False"), None, "not ready: NRI is off"),
        (api_node("another"), None, "no such Node"),
    ],
)
def test_a_pod_with_no_condition_is_not_called_healthy_unless_its_node_judges_it(node, daemon, words):
    pod, others = api_pod("web", "a"), [daemon] if daemon else []
    result = run_plugin("advise", "-n", "shop", "-o", "json", pods=[pod, *others], nodes=[node])
    assert result.exit_code == 1
    assert words in json.loads(result.stdout)["unanswered"]["a"]
    assert result.stderr.startswith("Nothing was reported.\n")
    report = why(pod, node, others=others)
    assert words in report["unknown"][0]
    assert not report["nextSteps"][0].startswith("none")


def test_advise_says_what_a_node_cannot_judge_and_what_it_has_not_judged_yet():
    pods = [api_pod("old", "a"), api_pod("young", "a"), api_pod("waiting", "b"), api_pod("cured", "a")]
    pods[1]["status"]["containerStatuses"][0]["state"]["running"]["startedAt"] = ago(seconds=30)
    held_up(pods[3], bursts("cured", until=ago(seconds=10), settingsChanged=True))
    nodes = [api_node("a", "pods are judged, except for neighbours"), api_node("b", "pods are not judged yet")]
    result = run_plugin("advise", pods=pods, nodes=nodes)
    assert result.exit_code == 0
    assert result.stderr.splitlines() == [
        "Nothing was reported by the 1 node(s) that judge their pods.",
        "There may be too little evidence yet for 3 container(s). Ask again in a few minutes.",
        f"Not judged: neighbours; on a, {NOT_JUDGED['neighbours']}.",
    ]


def test_since_adds_what_is_over_and_a_finished_jobs_pod_that_no_daemon_has_closed():
    job = held_up(api_pod("job", "a"))
    job["status"]["phase"] = "Succeeded"
    job["status"]["containerStatuses"][0]["state"] = {"terminated": {"finishedAt": (finished := ago(hours=2))}}
    pods = [job, held_up(api_pod("now", "a"))]
    pods += [
        held_up(api_pod(name, "a"), bursts(name, 0.9, until=ago(hours=hours)))
        for name, hours in (("lately", 1), ("old", 30))
    ]

    def listed(*flags):
        result = run_plugin("advise", *flags, "-o", "json", pods=pods, nodes=[api_node("a")])
        return {row["pod"]: row for row in json.loads(result.stdout)["items"]}

    assert list(listed()) == ["now"]
    assert list(listed("--since", "1h30m")) == ["now", "lately"]
    rows = listed("--since", "24h")
    assert list(rows) == ["now", "lately", "job"]
    assert (rows["job"]["until"], rows["job"]["replicas"]) == (finished, 1)
    assert f"until {finished}" in run_plugin("advise", "--since=1d", pods=pods, nodes=[api_node("a")]).stdout
    assert "'yesterday' is not a duration" in run_plugin("advise", "--since", "yesterday").stderr


def test_a_report_in_a_later_format_is_not_taken_for_none():
    pod = held_up(api_pod("web", "a"))
    pod["status"]["conditions"][0]["message"] = "This report is in format 2."
    result = run_plugin("advise", pods=[pod], nodes=[api_node("a")])
    assert result.exit_code == 1
    assert "upgrade this plugin" in result.stderr
    assert "upgrade this plugin" in why(pod, api_node("a"))["unknown"][0]


def test_nodes_doubts_the_config_only_once_the_daemon_has_started():
    def message(daemon, ready_since=None):
        if ready_since:
            daemon["status"]["conditions"] = [{"type": "Ready", "status": "True", "lastTransitionTime": ready_since}]
        return run_plugin("nodes", pods=[daemon], nodes=[without_condition()]).stdout

    starting = message(daemon_pod("a", "ContainerCreating")), message(daemon_pod("a"))
    assert "ContainerCreating" in starting[0]
    assert "cluster.conditions" not in "".join(starting) + message(daemon_pod("a"), ago(seconds=2))
    assert "is cluster.conditions on?" in message(daemon_pod("a"), ago(minutes=5))


def test_pods_does_not_list_the_daemons_own_pod_for_being_observed():
    pods = [daemon_pod("a"), api_pod("db", "a")]
    for pod in pods:
        pod["status"]["conditions"] = [{"type": "runtimehook.io/Applied", "status": "False", "reason": "Observing"}]
    assert run_plugin("pods", "--no-headers", pods=pods, nodes=[api_node("a")]).stdout.split()[1::5] == ["db"]


def test_the_condition_of_release_0_1_0_is_stale_for_a_container_that_is_younger():
    def reason(written):
        pod = api_pod("db", "a")
        applied = {"type": "runtimehook.io/Applied", "status": "True", "reason": "Applied", "message": "main: cpuset 2"}
        pod["status"]["conditions"] = [applied | {"lastTransitionTime": written}]
        return run_plugin("pods", "--no-headers", pods=[pod]).stdout.split()[4]

    assert (reason(ago(days=2)), reason(ago(days=4))) == ("Applied", "Stale")


def test_only_the_connections_flags_go_to_the_other_lists():
    given = ["db", "--context", "prod", "-A", "web", "-l", "a=b", "-n", "shop", "--as=me"]
    assert listing.connection_flags(given) == ["--context", "prod", "--as=me"]


@pytest.fixture
def fleet(tmp_path):
    with serving(tmp_path) as fleet:
        fleet.run = lambda *words: CliRunner().invoke(plugin, words, env=fleet.variables, catch_exceptions=False)
        yield fleet


@with_real_kubectl
def test_advise_gathers_a_namespace_and_names_the_nodes_that_do_not_report(fleet):
    fleet.pods = [api_pod(f"web-{node}", node, owner=HOSTILE) for node in "abc"] + [api_pod("x", "far", "other")]
    fleet.pods += [daemon_pod("a"), daemon_pod("c", "ImagePullBackOff")]
    fleet.nodes = [api_node(name) for name in "abc"]
    held_up(fleet.pods[0])
    held_up(fleet.pods[1], bursts("web-b", 0.4))
    result = fleet.run("advise", "-n", "shop")
    _, row = result.stdout.splitlines()
    assert row.isprintable()
    assert " ".join(row.split()).endswith("main 2/3 40% bursts cpuBurst: 100% throttled")
    assert "from c is missing or stale: the daemon's pod daemon-c is not running (ImagePullBackOff)" in result.stderr
    assert "`kubectl describe pod -n kube-system daemon-c`" in result.stderr
    assert result.exit_code == 1
    report = json.loads(fleet.run("advise", "-n", "shop", "-o", "json").stdout)
    assert report["items"][0]["workload"] == f"Deployment/{HOSTILE}"
    assert list(report["unanswered"]) == ["c"]


@with_real_kubectl
@pytest.mark.parametrize("refusal", [None, "denied by the gateway's policy 7"])
def test_a_user_who_may_only_list_one_namespaces_pods_gets_advise_and_why(fleet, refusal):
    fleet.pods, fleet.nodes = [held_up(api_pod("web", "a")), api_pod("calm", "a"), daemon_pod("a")], [api_node("a")]
    fleet.forbidden, fleet.refusal = "^(?!/api/v1/namespaces/shop/pods$)", refusal
    result = fleet.run("advise", "-n", "shop")
    assert result.exit_code == 0
    assert "Pod/web" in result.stdout
    [note] = result.stderr.splitlines()
    assert note.startswith("This may be incomplete or stale")
    assert (refusal or "/api/v1/nodes is forbidden") in note
    assert fleet.run("advise", "calm").stderr.splitlines() == ["Nothing was reported.", note]

    result = fleet.run("why", "web")
    assert (result.exit_code, result.stderr) == (0, "")
    assert "next step main: add a rule with cpuBurst: 100%" in " ".join(result.stdout.split())
    calm = json.loads(fleet.run("why", "-n", "shop", "calm", "-o", "json").stdout)
    assert [(refusal or "is forbidden") in text for text in calm["unknown"]] == [True, True]
    assert "could not be checked" in calm["nextSteps"][0]
    assert 'pods "absent" not found' in fleet.run("why", "absent").stderr
    result = fleet.run("advise", "-n", "other")
    assert (result.exit_code, result.stdout) == (1, "")
    assert (refusal or "is forbidden") in result.stderr


@with_real_kubectl
def test_advise_does_not_call_a_namespace_healthy_when_no_pod_runs_in_it(fleet):
    fleet.pods = [api_pod("pending", None)]
    result = fleet.run("advise", "-n", "shop")
    assert result.exit_code == 0
    assert result.stdout == ""
    assert result.stderr.split(".")[0] == "No running pod was found"


@with_real_kubectl
def test_the_rule_for_a_named_pod_does_not_match_the_pods_that_were_left_out(fleet):
    fleet.pods = [api_pod(tier, "a", owner=tier, labels={"app": "web", "tier": tier}) for tier in ("front", "back")]
    for pod in fleet.pods:
        held_up(pod)
    rule = yaml.safe_load(fleet.run("advise", "-n", "shop", "front", "--rules").stdout)["spec"]
    assert rule["match"]["labels"] == {"tier": ["front"]}


@with_real_kubectl
def test_why_shows_our_events_as_text(fleet):
    fleet.pods, fleet.nodes = [pod := api_pod("web", "a")], [api_node("a")]
    pod["status"]["conditions"] = [{"type": "runtimehook.io/Applied", "status": "False", "reason": "Refused"}]
    events = [{"reason": "Refused", "message": HOSTILE, "source": {"component": "runtimehook"}}, {"reason": "Pulled"}]
    fleet.events = [one | {"metadata": {"namespace": "shop"}} for one in events]
    out = fleet.run("why", "web").stdout
    assert "runtimehook.io/Applied is False (Refused)" in out
    assert "Refused: x" in out
    assert "Pulled" not in out
    assert out.replace("\n", "").isprintable() is True
