"""The config file and manifests as people write them, through the commands that read them."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from runtimehook.cli.main import cli
from runtimehook.manifests import pods as manifest
from runtimehook.policy import config
from runtimehook.policy.document import DocumentError
from tests.support import PROJECT

EXAMPLES = PROJECT / "examples"
CLEAN = "rules:\n  - {name: a, match: {namespaces: [db]}, cpuset: '2-3,6', memoryMin: 1536Mi}\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, **files):
        for name, content in files.items():
            Path(f"{name}.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)

    return run


def meaning(text):
    rules = config.parse(text if isinstance(text, bytes) else text.encode()).rules
    return [(rule.name, rule.match, {key: ask.wish for key, ask in rule.asks.items()}) for rule in rules]


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        f"# comment\n---\n{CLEAN}---\n# nothing more\n",
        f"version: 1\n{CLEAN}",
        CLEAN.replace("'2-3,6'", "'2-3, 6'").replace("1536Mi", "1.5Gi").replace("[db]", "db"),
        CLEAN.replace("'2-3,6'", "[2, 3, 6]"),
        CLEAN.replace("{name: a,", "{<<: &base {name: b, memoryMin: 1Mi}, name: a,"),
        '{\n\t"rules": [{"name": "a", "match": {"namespaces": ["db"]}, "cpuset": "2-3,6", "memoryMin": 1610612736}]}',
    ],
)
def test_a_file_as_people_save_it_means_the_same(variant):
    assert meaning(variant) == meaning(CLEAN)


@pytest.mark.parametrize(
    ("written", "clean"),
    [("cpuset: 2", "cpuset: '2'"), ("cpuset: Exclusive", "cpuset: exclusive"), ("memoryMin: 1e9", "memoryMin: 1G")],
)
def test_a_value_as_people_write_it_means_the_same(written, clean):
    assert meaning(f"rules: [{{{written}}}]") == meaning(f"rules: [{{{clean}}}]")


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 30))


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("mode: enforce\nrule: []", "2: rule: unknown key; did you mean 'rules'?"),
        (
            "rules:\n- name: a\n  memoryMin: 512m",
            "3: rules[0].memoryMin: '512m' means thousandths of a byte; write 512Mi",
        ),
        ("rules:\n- cpuset: 1\n  cpuset: 2", "3: 'cpuset' is repeated; it is first set on line 2"),
        ("rules:\n- match:\n    namespace: a", "3: rules[0].match.namespace: unknown key; did you mean 'namespaces'?"),
        ("rules:\n- match: {namespaces: []}", "2: rules[0].match.namespaces: an empty list matches nothing"),
        ("rules:\n- match:\n    namespaces: a, b", "3: rules[0].match.namespaces: 'a, b' can match no name"),
        ("rules:\n- cpuset:", "2: rules[0].cpuset: has no value"),
        ("rules:\n- cpuset: 0-999999999999", "2: rules[0].cpuset: 999999999999 is above the highest possible id"),
        ("rules:\n- cpuPeriod: 2s", "2: rules[0].cpuPeriod: '2s' is outside 1ms to 1s"),
        ("rules:\n- require: [cpus]", "2: rules[0].require[0]: 'cpus' is not a setting; did you mean 'cpuset'?"),
        ("rules:\n- name: a\n- name: a", "3: rules[1].name: a rule on line 2 has this name already"),
        ("rules:\n  name: a", "1: rules: expected a list"),
        (
            "rules:\n- cpuset: exclusiv",
            "2: rules[0].cpuset: 'exclusiv' is neither a list such as 2-5,8 nor a keyword; did",
        ),
        ("rules:\n- cpuset: pool:bach\npools: {batch: {size: 2}}", "2: rules[0].cpuset: there is no pool"),
        ("rules:\n- priority: high", "2: rules[0].priority: 'high' is not a whole number"),
        ("pools: {a: {size: 0}}", "1: pools.a.size: '0' is not a whole number of CPUs"),
        ("rules:\n- memoryHigh: 8192", "2: rules[0].memoryHigh: '8192' is only 8192 bytes; write a unit"),
        ("rules:\n- memoryMin: 256", "2: rules[0].memoryMin: '256' is only 256 bytes; write a unit"),
        ("mode: observ", "1: mode: 'observ' is not allowed here; did you mean 'observe'?"),
        ("version: 2", "1: version: '2' is not allowed here"),
        ("allowAnnotations:", "1: allowAnnotations: has no value; write []"),
        ("mode: observe\n---\nmode: enforce", "3: a second document begins here"),
        ("rules:\n\t- a", "2: not valid YAML: the line is indented with a tab"),
        ("```yaml\nmode: observe\n```", "1: not valid YAML: remove the Markdown fence"),
        ("rules:\n- name:\xa0a\n  cpuset: 2", "2: not valid YAML: the line has a no-break space"),
        (b"mode: enforce\n# caf\xe9\n", "2: not text"),
        ("[" * 1000, "1: nested more than 64 levels deep"),
        (BOMB, "6: more than 500000 values once aliases are expanded"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_an_error_names_file_line_and_key(run, text, error):
    result = run("check-config", "config.yaml", config=text)
    assert (result.exit_code, result.stderr[: len(error) + 19]) == (1, f"error: config.yaml:{error}")


def test_a_generous_rule_without_namespaces_gets_a_warning(run):
    text = "rules:\n- {name: a, match: {labels: {app: db}}, cpuQuota: none}\n- {name: b, memoryMin: 50%}\n" + CLEAN[
        7:
    ].replace("  - {name: a", "- {name: c")
    result = run("check-config", "config.yaml", "--json", config=text)
    (warning,) = json.loads(result.stdout)["warnings"]
    assert (result.exit_code, warning[:40]) == (0, "config.yaml:2: rule a: cpuQuota can give")


def test_exit_codes_tell_a_problem_from_wrong_usage(run):
    assert [run("check-config", "missing.yaml").exit_code, run("check-config").exit_code, run("nope").exit_code] == [
        1,
        2,
        2,
    ]


TEMPLATE = "{metadata: {annotations: {runtimehook.io/cpu-quota: 500m}}, spec: {containers: [{name: c}]}}"


@pytest.mark.parametrize(
    "text",
    [
        "{kind: Pod, " + TEMPLATE[1:],
        f"kind: Service\n---\nkind: Deployment\nspec: {{template: {TEMPLATE}}}",
        f"kind: CronJob\nspec: {{jobTemplate: {{spec: {{template: {TEMPLATE}}}}}}}",
        f"kind: List\nitems:\n- kind: StatefulSet\n  spec: {{template: {TEMPLATE}}}",
    ],
)
def test_explain_finds_the_pod_in_any_workload(run, text):
    result = run("explain", "pod.yaml", "--config", "config.yaml", "--json", pod=text, config="")
    (pod,) = json.loads(result.stdout)["pods"]
    assert (result.exit_code, pod["containers"][0]["settings"]["cpuQuota"]["wanted"]) == (0, "50000")


def test_a_kind_in_the_wrong_case_is_not_passed_over(run):
    result = run("explain", "pod.yaml", "--config", "config.yaml", pod="kind: deployment", config="")
    assert result.exit_code == 1
    assert "did you mean 'Deployment'?" in result.stderr


def test_explain_says_why_a_pod_would_not_start(run):
    rules = "rules: [{name: r, cpuset: 9000, require: cpuset}]".replace("9000", "8000")
    result = run("explain", EXAMPLES / "web.yaml", "--config", "config.yaml", config=rules)
    assert result.exit_code == 1
    assert "would not start: runtimehook: required cpuset is not met: this node has no CPU 8000" in result.stdout


@pytest.mark.parametrize("example", sorted(path.name for path in EXAMPLES.glob("*.yaml") if path.stem != "config"))
def test_every_example_gets_what_it_asks(run, example):
    result = run("explain", EXAMPLES / example, "--config", EXAMPLES / "config.yaml")
    # The README gives these two their rules.
    expected = "nothing is asked" if example in ("bursty.yaml", "statefulset.yaml") else "SETTING"
    assert (result.exit_code, expected in result.stdout) == (0, True), result.output


WORDS = ["rules", "match", "name", "cpuset", "require", "labels", "kind", "Pod", "List", "items", "spec", "containers"]
WORDS += [
    "allowAnnotations",
    "pools",
    "size",
    ": ",
    ": ",
    "- ",
    "\n",
    "\n  ",
    "[",
    "]",
    "{",
    "}",
    ", ",
    "&a ",
    "*a",
    "<<",
]
WORDS += ["2-3", "50%", "---", "!!", "?", "'", "\0", "é"]


@given(st.lists(st.sampled_from(WORDS), max_size=30).map("".join).map(str.encode) | st.binary())
def test_any_file_gives_a_result_or_a_located_error(data):
    for read in (config.parse, lambda data: manifest.read_manifest(data, "default").pods):
        try:
            read(data)
        except DocumentError as error:
            assert error.line >= 1
