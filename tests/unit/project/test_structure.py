"""The tree stays a map, and the ledger alone changes its entries. The import linter checks layers and circles."""

import ast
import re
import subprocess
import sys
from collections import Counter

import pytest

from runtimehook.model.settings import Limits, Settings
from runtimehook.plan.entries import Run, Sandbox, Slot
from runtimehook.plan.ledger.ledger import Ledger
from runtimehook.report.explain import EXAMPLE_NODE
from tests.support import PROJECT

SOURCE = PROJECT / "runtimehook"
MODULES = [
    path.relative_to(PROJECT) for top in ("runtimehook", "tests", "hack") for path in (PROJECT / top).rglob("*.py")
]
FIELDS = {name for kind in (Run, Sandbox, Slot) for name in kind.__struct_fields__}
FIELDS |= {"problems", "obstacles"}  # `Applied` is frozen, but its dicts are not.
FIELDS |= {"sandboxes", "by_id", "pods", "shared", "reported", "dirty", "held", "node", "limits"}
NOT_ENTRIES = ("self", "self._counts", "saved")
MUTATORS = {"add", "append", "clear", "discard", "extend", "pop", "popitem", "remove", "setdefault", "update"}


def _is_field(node):
    while isinstance(node, ast.Subscript):
        node = node.value
    return isinstance(node, ast.Attribute) and node.attr in FIELDS and ast.unparse(node.value) not in NOT_ENTRIES


def writes(text):
    found = []
    for node in ast.walk(ast.parse(text)):
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del) and _is_field(node):
            found.append(ast.unparse(node))
        elif isinstance(node, ast.Call):
            call = node.func
            mutates = isinstance(call, ast.Attribute) and call.attr in MUTATORS and _is_field(call.value)
            if mutates or ast.unparse(call) in ("object.__setattr__", "force_setattr"):
                found.append(ast.unparse(call))
    return found


@pytest.mark.parametrize(
    "line",
    [
        "slot.run.applied = applied",
        "a, self._slot.finished = 1, True",
        "sandbox.account.shared |= {resource}",
        "del sandbox.slots[name]",
        "self._ledger.feed.pods.add(pod_id)",
        "sandbox.slots.clear()",
    ],
)
def test_the_check_sees_each_way_to_change_an_entry(line):
    assert len(writes(line)) == 1


def test_no_module_outside_plan_changes_a_ledger_entry():
    users = [
        path
        for path in SOURCE.rglob("*.py")
        if SOURCE / "plan" not in path.parents and "runtimehook.plan" in path.read_text()
    ]
    assert len(users) > 10
    assert {str(path): found for path in users if (found := writes(path.read_text()))} == {}


def test_the_engine_has_at_most_eight_files_at_its_top():
    """A new file belongs in handlers/, controllers/, load/, sync/ or cluster/."""
    files = sorted(path.name for path in (SOURCE / "engine").glob("*.py"))
    assert "core.py" in files
    assert len(files) <= 8, files


def test_no_module_or_folder_has_a_leading_underscore():
    assert {path.parts[0] for path in MODULES} == {"runtimehook", "tests", "hack"}
    assert [str(path) for path in MODULES if re.search(r"/_(?!_\w+__\.py$)", str(path))] == []


def test_no_folder_has_more_than_15_modules():
    """A folder that is full needs subfolders, each with one subject."""
    counts = Counter(str(path.parent) for path in MODULES)
    assert {folder: count for folder, count in counts.items() if count > 15} == {}


def imports_from_tests(text):
    imports = (ast.unparse(node) for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Import | ast.ImportFrom))
    return [line for line in imports if re.search(r"\btest_", line)]


@pytest.mark.parametrize(
    "line",
    [
        "from tests.unit.test_a import b",
        "from tests.unit import test_a",
        "import tests.test_a",
        "from .test_a import b",
    ],
)
def test_the_check_sees_each_way_to_import_a_test_module(line):
    assert imports_from_tests(line) == [line]


def test_no_module_imports_from_a_test_module():
    """What two test modules need belongs in tests/support."""
    assert {str(path): found for path in MODULES if (found := imports_from_tests((PROJECT / path).read_text()))} == {}


def test_the_ledger_is_composed_and_small_enough_to_read():
    assert Ledger.__bases__ == (object,)
    ledger = Ledger(EXAMPLE_NODE, Limits(), lambda *_: Settings())
    public = [name for name in dir(ledger) if not name.startswith("_") and callable(getattr(ledger, name))]
    assert len(public) <= 55, public


def test_the_test_nodes_command_needs_only_the_standard_library():
    """The gate runs it before it has installed anything."""
    done = subprocess.run([sys.executable, "-S", PROJECT / "hack/node", "--help"], capture_output=True, check=False)
    assert done.returncode == 0, done.stderr
