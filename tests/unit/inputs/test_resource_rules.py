"""ResourceRules in `explain` and `check-config`, and the index by which the daemon finds a pod's rules."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from runtimehook.model.workload.pods import Pod
from runtimehook.policy.rules import Globs, Match, Rule, RuleIndex
from tests.support import PROJECT
from tests.support.commands import run
from tests.support.scenarios.rules import PINS, resource_rule

STATEFULSET = PROJECT / "examples/statefulset.yaml"
NAMES = st.sampled_from(["a", "b", "ab"])
GLOBS = st.lists(NAMES | st.sampled_from(["*", "a*", "[ab]"]), min_size=1, max_size=3).map(lambda some: Globs.of(*some))


@given(
    st.lists(st.builds(Match, GLOBS, st.dictionaries(NAMES, GLOBS, max_size=2)), max_size=12),
    NAMES,
    st.dictionaries(NAMES, NAMES),
)
def test_the_index_finds_what_trying_every_rule_finds_and_in_the_same_order(matches, namespace, labels):
    rules = [Rule(str(number), 0, match, {}, None, None, None) for number, match in enumerate(matches)]
    pod = Pod("", "", namespace, "", labels)
    assert RuleIndex(rules).matching(pod) == [rule for rule in rules if not rule.match.miss(pod)]


def test_a_pod_is_tried_against_few_of_thousands_of_rules(monkeypatch):
    matches = [Match(Globs.of("shop"), {"tier": Globs.of("web"), "app": Globs.of(f"a{n}")}) for n in range(2000)]
    index, tried = RuleIndex([Rule("", 0, match, {}, None, None, None) for match in matches]), []
    monkeypatch.setattr(Match, "miss", lambda match, _pod: tried.append(match))
    index.matching(Pod("", "", "shop", "", {"tier": "web", "app": "a7"}))
    assert matches[7] in tried
    assert len(tried) <= 3


def explained(*arguments):
    result = run("explain", *arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["pods"][0]


def test_explain_takes_rules_from_config_or_from_beside_the_pod_and_prints_the_parts(tmp_path):
    rules = [resource_rule("b", memoryMin="1Mi", **PINS), resource_rule("a", memoryMin="2Mi")]
    (file := tmp_path / "rules.yaml").write_text(yaml.safe_dump_all(rules))
    (tmp_path / "pod.yaml").write_text(STATEFULSET.read_text())
    for pod in (explained(STATEFULSET, "--config", file), explained(tmp_path)):
        sources = {key: row["source"] for key, row in pod["containers"][0]["settings"].items()}
        assert sources == {"cpuset": "rule b", "cpuQuota": "exclusive CPUs", "memoryMin": "rule a"}
        assert "admission policy adds" in pod["partsNote"]
        assert yaml.safe_load(pod["partsToAdd"])["spec"]["initContainers"][0]["resources"] == {
            "limits": {"cpu": "2", "memory": "128Mi"}
        }


def test_explain_follows_node_labels(tmp_path):
    (file := tmp_path / "rule.yaml").write_text(json.dumps(resource_rule("a", {"nodeLabels": {"r": "c"}}, **PINS)))
    assert explained(STATEFULSET, "--config", file)["containers"][0]["settings"] == {}
    pod = explained(STATEFULSET, "--config", file, "--node-label", "r=c")
    assert "cpuset" in pod["containers"][0]["settings"]
    assert "skips a rule with nodeLabels" in pod["partsNote"]


def test_explain_says_how_to_explain_an_operators_pods(tmp_path):
    (file := tmp_path / "db.yaml").write_text("{apiVersion: postgresql.cnpg.io/v1, kind: Cluster, metadata: {name: a}}")
    result = run("explain", file)
    assert (result.exit_code, "kubectl get pods -n NAMESPACE -o yaml | runtimehook explain -" in result.output) == (
        1,
        True,
    )


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("name: a", "name: My_Rule", "no name for an object"),
        ("runtimehook.io/v1", "runtimehook.io/v1beta1", "must be runtimehook.io/v1"),
        ("kind: ResourceRule", "kind: ResourceRules", "must be ResourceRule"),
        ("ResourceRule", "RESOURCERULE", "must be ResourceRule"),
        ("name: b", "name: a", "has this name already"),
    ],
)
@pytest.mark.parametrize(
    ("encoding", "line_end"), [("utf-8", "\n"), ("utf-8", "\r"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_check_config_names_a_mistake_around_the_spec(tmp_path, old, new, named, encoding, line_end):
    text = yaml.safe_dump_all([resource_rule("a", cpuBurst="1%"), resource_rule("b", cpuBurst="1%")])
    (file := tmp_path / "rules.yaml").write_text(text, encoding, newline=line_end)
    assert "is valid: 2 ResourceRule(s)" in run("check-config", file).output
    file.write_text(text.replace(old, new), encoding, newline=line_end)
    result = run("check-config", file)
    assert (result.exit_code, named in result.output) == (1, True), result.output
