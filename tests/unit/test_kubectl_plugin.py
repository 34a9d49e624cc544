"""What `kubectl runtimehook` passes on to kubectl. tests/node/test_add_on.py runs it with the real one."""

import json
import sys

import pytest

from runtimehook.cli import _kubectl


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        ("pods", "--all-namespaces"),
        ("-nprod pods", "-n prod"),
        ("pods -n=monitoring --no-headers=true", "-n monitoring"),
        ("pods -lapp=postgres", "-l app=postgres --all-namespaces"),
        ("pods --context shop", "--context shop --all-namespaces"),
        ("pods --ignore-not-found db", "--ignore-not-found db"),
    ],
)
def test_kubectls_flags_are_taken_in_each_of_their_spellings(tmp_path, monkeypatch, capsys, given, passed):
    (kubectl := tmp_path / "kubectl").write_text(f'#!/bin/sh\necho "$@" >{tmp_path}/arguments')
    kubectl.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["kubectl-runtimehook", *given.split(), "-o=json"])
    with pytest.raises(SystemExit, match="0"):
        _kubectl.main()
    assert (tmp_path / "arguments").read_text() == f"get pods {passed} --output=json\n"
    assert json.loads(capsys.readouterr().out) == {"items": []}
