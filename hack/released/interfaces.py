"""Every name that users depend on. Each line states one fact, so that an addition changes no other line."""

import ast
import json
import re
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import click
import msgspec.inspect
import yaml
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

import runtimehook
from runtimehook.advice.condition import ENDED, reason_for
from runtimehook.advice.cures import NodeAdvice
from runtimehook.advice.workloads import WorkloadAdvice
from runtimehook.cli.main import cli
from runtimehook.kubectl.main import plugin
from runtimehook.kubectl.rows import ConfigRow, NodeRow, PodRow
from runtimehook.kubectl.why import Why
from runtimehook.model.advice import Problem
from runtimehook.model.cluster import APPLIED, HELD_UP, READY, RESOURCE
from runtimehook.model.figures import Figures, Usage
from runtimehook.model.workload.annotations import DOMAIN, KOORDINATOR_KEYS, STAMP_KEY
from runtimehook.policy.vocabulary import BY_ANNOTATION_NAME
from runtimehook.report import metrics
from runtimehook.report.doctor import Diagnosis
from runtimehook.report.explain import Explanation
from runtimehook.report.resolve import Resolution
from runtimehook.report.status import Status

PACKAGE = Path(runtimehook.__file__).parent
_DEPLOY = PACKAGE.parent / "deploy"
_REPORTS = {
    "advise": NodeAdvice,
    "kubectl-advise": WorkloadAdvice,
    "kubectl-why": Why,
    "status": Status,
    "explain": Explanation,
    "doctor": Diagnosis,
    "resolve": Resolution,
    "kubectl-configs": ConfigRow,
    "kubectl-nodes": NodeRow,
    "kubectl-pods": PodRow,
}
# The chart passes these values on whole, so the keys inside them are not the chart's.
_PASSED_ON = ("config", "nodeSelector", "resources", "updateStrategy")


def _command(path: str, command: click.Command) -> Iterator[str]:
    yield f"command {path}"
    arguments = [one for one in command.params if isinstance(one, click.Argument)]
    for number, argument in enumerate(arguments, 1):
        yield f"command {path} takes argument {number}"
        if argument.nargs == -1:
            yield f"command {path} repeats argument {number}"
    for count in range(sum(one.required for one in arguments), len(arguments) + 1):
        yield f"command {path} runs with {count} argument(s)"
    for option in (one for one in command.params if isinstance(one, click.Option)):
        for flag in (*option.opts, *option.secondary_opts):
            yield f"flag {path} {flag}{'' if option.is_flag else ' VALUE'}"
            yield from (f"flag {path} {flag} accepts {choice}" for choice in getattr(option.type, "choices", ()))
            if option.envvar:
                yield f"flag {path} {flag} reads {option.envvar}"
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from _command(f"{path} {name}", command.get_command(context, name))


def _config_keys(schema: dict[str, Any], path: str) -> Iterator[str]:
    yield from (f"config {path} accepts {value}" for value in schema.get("enum", ()))
    for name, inner in schema.get("properties", {}).items():
        key = f"{path}.{name}".removeprefix(".")
        yield f"config {key}"
        yield from _config_keys(inner, key)
    for step, inner in (("[]", schema.get("items")), (".NAME", schema.get("additionalProperties"))):
        if isinstance(inner, dict):
            yield from _config_keys(inner, path + step)
    for inner in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from _config_keys(inner, path)


def _chart_values(values: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in values.items():
        yield f"chart {prefix}{name}"
        if isinstance(value, dict) and prefix + name not in _PASSED_ON:
            yield from _chart_values(value, f"{prefix}{name}.")


def _annotations() -> Iterator[str]:
    for name in BY_ANNOTATION_NAME:
        yield f"annotation {DOMAIN}/{name}"
        yield f"annotation {name}.{DOMAIN}/CONTAINER"
    yield from (f"annotation {key}" for key in (*KOORDINATOR_KEYS, STAMP_KEY))


def _json_keys(kind: msgspec.inspect.Type, path: str) -> Iterator[str]:
    for field in getattr(kind, "fields", ()):
        yield f"{path}.{field.encode_name}"
        yield from _json_keys(field.type, f"{path}.{field.encode_name}")
    for inner in getattr(kind, "types", ()):
        yield from _json_keys(inner, path)
    for attribute, step in (("item_type", "[]"), ("value_type", ".NAME")):
        if hasattr(kind, attribute):
            yield from _json_keys(getattr(kind, attribute), path + step)


def _json() -> Iterator[str]:
    for command, report in _REPORTS.items():
        yield from _json_keys(msgspec.inspect.type_info(report), f"json {command} ")
    checked = CliRunner().invoke(cli, ["check-config", "--json", str(PACKAGE.parent / "examples/config.yaml")])
    yield from (f"json check-config .{key}" for key in json.loads(checked.stdout or "{}"))


def _sample(kind: Any) -> Any:
    """A value of the type with one entry in each collection, so that every metric gets a sample to show its labels."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _sample(inner[0])
    if origin is tuple:
        return tuple(_sample(one) for one in inner if one is not ...)
    if origin and issubclass(origin, Mapping):
        entry = {_sample(inner[0]): _sample(inner[1]) if inner[1:] else 1}
        return entry if inner[1:] else origin(entry)
    if origin and issubclass(origin, Sequence):
        return [_sample(inner[0])]
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct) and kind.__module__ == Figures.__module__:
        defaults = kind() if kind.__name__ == "Latency" else None  # it needs one count for each bucket
        return defaults or kind(**{name: _sample(one) for name, one in typing.get_type_hints(kind).items()})
    return kind(1) if kind in (int, float, bool, str) else mock.MagicMock()


def _metrics() -> Iterator[str]:
    with mock.patch.object(metrics.UsageReader, "read", return_value=_sample(Usage)):
        text = metrics.render(_sample(Figures), mock.MagicMock()).decode()
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            yield f"metric {sample.name} is a {family.type}"
            yield from (f"metric {sample.name} has the label {label}" for label in sample.labels)


def _literals(source: str, pattern: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes):
            text = node.value if isinstance(node.value, str) else node.value.decode("latin-1")
            if re.fullmatch(pattern, text):
                yield text


def _conditions() -> Iterator[str]:
    """A reason is a CamelCase string beside a Condition: a pod's in plan/, the Node's in engine/."""
    yield f"resource {RESOURCE}"
    yield from (f"condition {HELD_UP} has the reason {reason}" for reason in (ENDED, *map(reason_for, Problem)))
    for folder, condition in (("plan", APPLIED), ("engine", READY)):
        for file in (PACKAGE / folder).rglob("*.py"):
            if re.search(r"(?<![\w.])Condition\(", source := file.read_text()):
                reasons = _literals(source, r"(?!Pod$|Node$)([A-Z][a-z]+)+")
                yield from (f"condition {condition} has the reason {reason}" for reason in reasons)


def lines() -> Iterator[str]:
    yield from _command("runtimehook", cli)
    yield from _command("kubectl-runtimehook", plugin)
    yield from _config_keys(json.loads((_DEPLOY / "config.schema.json").read_text()), "")
    yield from _chart_values(yaml.safe_load((_DEPLOY / "helm/runtimehook/values.yaml").read_text()))
    yield from (f"route {path}" for path in _literals((PACKAGE / "cli/daemon/http.py").read_text(), r"/\w+"))
    for part in (_annotations, _json, _metrics, _conditions):
        yield from part()
