"""The manual's examples work, and its tables name all that there is."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml

from runtimehook import VERSION
from runtimehook.cli.main import cli
from runtimehook.policy import config, vocabulary
from tests.support import PROJECT
from tests.support.commands import run
from tests.support.manual import CHANGELOG, CONTRIBUTING, FOR_CONTRIBUTORS, FOR_USERS, PAGES, README

TASKS = sorted(PROJECT.glob("docs/tasks/*.md"))
REFERENCE = [page for page in PAGES if page not in TASKS]


def blocks_of(page, language):
    return re.findall(f"(?s)```{language}\n(.*?)```", page.read_text())


def blocks(language):
    found = [(page, text) for page in REFERENCE for text in blocks_of(page, language)]
    assert found
    return [pytest.param(text, id=page.stem) for page, text in found]


def page(name):
    return (PROJECT / f"docs/{name}.md").read_text()


@pytest.mark.parametrize("text", [one for one in blocks("yaml") if "apiVersion: karpenter.sh" not in one.values[0]])
def test_a_config_is_valid_and_a_pod_gets_what_it_asks(text, tmp_path):
    (path := tmp_path / "example.yaml").write_text(text)
    if "kind: Pod" in text:
        config = "deploy/base/config.yaml" if "exclusive-cpus" in text else "examples/config.yaml"
        result = run("explain", path, "--config", PROJECT / config)
    else:
        result = run("check-config", path)
    assert (result.exit_code, "warning" in result.output) == (0, False), result.output


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.stem)
def test_a_tasks_config_is_valid_and_its_explain_command_runs(task, tmp_path, monkeypatch):
    """tests/contract/settings/test_task_pages.py runs the same examples through the daemon."""
    monkeypatch.chdir(tmp_path)
    rules = "rule.yaml" if "ResourceRule" in blocks_of(task, "yaml")[0] else "config.yaml"
    for name, text in zip((rules, "pod.yaml"), blocks_of(task, "yaml"), strict=True):
        Path(name).write_text(text)
    checked = run("check-config", rules)
    assert (checked.exit_code, "warning" in checked.output) == (0, False), checked.output
    [command] = re.findall(r"runtimehook (explain pod[^#`\n]*)", task.read_text())
    explained = run(*command.split())
    assert explained.exit_code == (1 if task.stem == "find-a-missing-setting" else 0), explained.output


@pytest.mark.parametrize(
    ("index", "pages"),
    [(README, [CONTRIBUTING, CHANGELOG, *FOR_USERS]), (CONTRIBUTING, FOR_CONTRIBUTORS)],
    ids=["users", "contributors"],
)
def test_every_page_is_linked_from_its_readers_first_page(index, pages):
    assert [page.name for page in pages if f"]({page.relative_to(PROJECT)})" not in index.read_text()] == []


def test_the_readme_and_the_users_pages_stay_within_24000_words():
    words = {page.name: len(page.read_text().split()) for page in (README, *FOR_USERS)}
    assert sum(words.values()) <= 24_000, words


def test_the_changelog_begins_with_the_current_version():
    assert re.findall("(?m)^## (.*)", CHANGELOG.read_text())[0] == VERSION


def test_a_new_version_fails_the_check_until_the_generator_has_copied_it_everywhere(tmp_path):
    for folder in ("runtimehook", "deploy", "docs"):
        shutil.copytree(PROJECT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "hack").mkdir()
    for file in ("README.md", "hack/gen-reference"):
        shutil.copy(PROJECT / file, tmp_path / file)
    (tmp_path / "runtimehook/__init__.py").write_text('VERSION = "98.76.5"')

    def generate(*flags):
        command = [sys.executable, tmp_path / "hack/gen-reference", *flags]
        return subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)

    checked = generate("--check")
    assert checked.returncode == 1
    assert "Chart.yaml is out of date" in checked.stderr
    assert generate().returncode == 0
    copies = [file for pattern in ("**/*.md", "deploy/**/*.yaml") for file in tmp_path.glob(pattern)]
    assert [file.name for file in copies if re.search(rf"(?m): ?{re.escape(VERSION)}\b", file.read_text())] == []


def test_every_path_in_the_guide_for_contributors_exists():
    paths = re.findall(r"\b(?:runtimehook|tests|hack|deploy|docs)/[\w./-]*\w", CONTRIBUTING.read_text())
    assert paths
    assert [path for path in paths if not (PROJECT / path).exists()] == []


@pytest.mark.parametrize("text", blocks("toml"))
def test_containerds_examples_are_toml(text):
    assert list(tomllib.loads(text)["plugins"]) == ["io.containerd.nri.v1.nri"]


COMMANDS = [shlex.split(line, comments=True) for block in blocks("sh") for line in block.values[0].splitlines()]
OURS = {shlex.join(words): words for words in COMMANDS if words and words[0].startswith(("hack/", "runtimehook"))}
LINKS = {
    f"{source.stem}:{target}#{anchor}": (source.parent / target if target else source, anchor)
    for source in PAGES
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", source.read_text())
}


def test_the_manual_has_commands_and_links_to_check():
    assert min(len(OURS), len(LINKS)) >= 8


@pytest.mark.parametrize("words", OURS.values(), ids=OURS)
def test_a_command_runs_or_if_it_needs_a_node_has_its_flags(words, monkeypatch):
    monkeypatch.chdir(PROJECT)
    if words[0].startswith("hack/"):
        assert os.access(words[0], os.X_OK)
        return
    offline = words[1] in ("explain", "check-config")
    result = run(*words[1:]) if offline else run(words[1], "--help")
    assert result.exit_code == 0, result.output
    assert offline or all(word in result.output for word in words if word.startswith("--"))


def test_each_alert_links_to_its_steps():
    rules = yaml.safe_load((PROJECT / "deploy/alerts.yaml").read_text())["groups"][0]["rules"]
    steps = [f"docs/outages.md#{name.lower()}" for name in re.findall(r"(?m)^### (\w+)\n\n\S", page("outages"))]
    assert [rule["annotations"]["runbook_url"] for rule in rules] == steps


def test_the_defaults_shown_are_the_defaults():
    shown = config.parse(re.search(r"(?s)```yaml\n(version: 1.*?)rules:", page("settings"))[1].encode())
    assert shown == config.Config()


def test_every_command_flag_setting_and_finding_is_in_the_manual():
    manual = page("commands") + page("install")
    for name in cli.list_commands(None):
        flags = {flag for one in cli.get_command(None, name).params for flag in one.opts if flag.startswith("--")}
        assert [word for word in (name, *flags) if word not in manual] == []
    assert [key for key in vocabulary.KEYS if f"| `{key}` |" not in page("settings")] == []
    checks = "".join(path.read_text() for path in PROJECT.glob("runtimehook/report/doctor/*.py"))
    assert set(re.findall(r'Finding\(\s*"(.*?)"', checks)) <= set(re.findall("`(.*?)`", page("troubleshooting")))


@pytest.mark.parametrize(("path", "anchor"), LINKS.values(), ids=LINKS)
def test_a_link_leads_somewhere(path, anchor):
    assert path.is_file()
    headings = re.findall("(?m)^#+ (.*)", path.read_text())
    assert not anchor or anchor in (re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings)
