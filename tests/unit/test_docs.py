"""The manual's examples work, and its tables name all that there is."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner

from runtimehook.cli.main import cli
from runtimehook.policy import config, vocabulary

PROJECT = Path(__file__).parents[2]
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]


def blocks(language):
    found = [(page, text) for page in PAGES for text in re.findall(f"(?s)```{language}\n(.*?)```", page.read_text())]
    assert found
    return [pytest.param(text, id=page.stem) for page, text in found]


def run(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)


def page(name):
    return (PROJECT / f"docs/{name}.md").read_text()


@pytest.mark.parametrize("text", blocks("yaml"))
def test_a_config_is_valid_and_a_pod_gets_what_it_asks(text, tmp_path):
    (path := tmp_path / "example.yaml").write_text(text)
    if "kind: Pod" in text:
        result = run("explain", path, "--config", PROJECT / "examples/config.yaml")
    else:
        result = run("check-config", path)
    assert (result.exit_code, "warning" in result.output) == (0, False), result.output


@pytest.mark.parametrize("text", blocks("toml"))
def test_containerds_examples_are_toml(text):
    assert list(tomllib.loads(text)["plugins"]) == ["io.containerd.nri.v1.nri"]


@pytest.mark.parametrize("text", blocks("sh"))
def test_a_command_runs_or_if_it_needs_a_node_has_its_flags(text, monkeypatch):
    monkeypatch.chdir(PROJECT)
    for words in (shlex.split(line, comments=True) for line in text.splitlines()):
        if words and words[0].startswith("hack/"):
            assert (PROJECT / words[0]).is_file()
        elif words and words[0] == "runtimehook":
            offline = words[1] in ("explain", "check-config")
            result = run(*words[1:]) if offline else run(words[1], "--help")
            assert result.exit_code == 0, result.output
            assert offline or all(word in result.output for word in words if word.startswith("--"))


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


@pytest.mark.parametrize("source", PAGES, ids=lambda path: path.stem)
def test_links_lead_somewhere(source):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", source.read_text()):
        path = source.parent / target if target else source
        headings = re.findall("(?m)^#+ (.*)", path.read_text())
        assert not anchor or anchor in (re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings)
