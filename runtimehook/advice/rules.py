"""Writes the cures as ResourceRule objects, or as a config for one node."""

import hashlib
import re
from collections.abc import Iterable, Sequence

import yaml

from runtimehook.advice.workloads import WorkloadAdvice
from runtimehook.clients.kubernetes.objects import Json
from runtimehook.model.advice import Problem
from runtimehook.model.cluster import RULE_KIND, RULE_VERSION
from runtimehook.model.errors import printable
from runtimehook.model.settings import annotation_name

_HEAD = "# Put these rules before your own, because the first rule that sets a key wins. They act in mode: enforce.\n"
_NO_CURE = "# No setting of runtimehook's is advised.\n"
_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_LONGEST_NAME = 253


class _Dumper(yaml.SafeDumper):
    """Also quotes what only Helm's YAML would take for a number or a boolean, such as 089, 1234e56 and y."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+.\d][\w.+-]*$|[yYnN]$"), None)


def objects_text(rows: Sequence[WorkloadAdvice]) -> str:
    """Each cure is an object of its own, so that a later cure for the same container removes no earlier one."""
    specs = {_object_name(row): {"match": row.match, **_settings(row)} for row in rows if row.settings and row.match}
    head: Json = {"apiVersion": RULE_VERSION, "kind": RULE_KIND}
    objects = [head | {"metadata": {"name": name}, "spec": specs[name]} for name in sorted(specs)]
    # Whoever still puts this under Helm's `config:` must get an error. With only comments, Helm would drop the config.
    empty = _NO_CURE + _dump({"apiVersion": "v1", "kind": "List", "items": []})
    return _comments(rows) + ("".join(f"---\n{_dump(one)}" for one in objects) or empty)


def config_text(rows: Sequence[WorkloadAdvice]) -> str:
    """Without a cure it has no `rules`, because an empty list would replace the user's own."""
    rules: dict[str, Json] = {}
    for row in (row for row in rows if row.settings and row.match):
        rules.setdefault(_title(row), {"name": _title(row), "match": row.match}).update(_settings(row))
    if not rules:
        return _NO_CURE + _comments(rows) + "version: 1\n"
    return _HEAD + _comments(rows) + _dump({"rules": list(rules.values())})


def _object_name(row: WorkloadAdvice) -> str:
    """Only the workload's name can hold a dot, so two different cures never have the same name."""
    kind, _, workload = row.workload.partition("/")
    if row.match and not row.name_lasts:
        kind, workload = "pods", "-".join(value for (value,) in row.match["labels"].values())
    name = f"{row.namespace}.{kind.lower()}-{workload}.{row.container}.{annotation_name(next(iter(row.settings)))}"
    if len(name) <= _LONGEST_NAME and re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", name):
        return name
    words = "-".join(re.findall("[a-z0-9]+", name.lower()))[:200].rstrip("-")
    return f"{words}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:10]}"


def _title(row: WorkloadAdvice) -> str:
    return printable(f"{row.namespace}/{row.workload}/{row.container}")


def _settings(row: WorkloadAdvice) -> dict[str, str]:
    return {str(key): text for key, text in row.settings.items()}


def _comments(rows: Iterable[WorkloadAdvice]) -> str:
    """Gives the cures that no rule makes, or for which the rule alone may not be enough."""
    lines = []
    for row in rows:
        if row.settings and not row.match:
            lines.append(f"{_title(row)}: no lasting label tells its pods from others, so add one for {row.cure}")
        elif not row.settings or row.cause == Problem.SLOW_START:
            lines.append(f"{_title(row)}: {row.cure}")
    return "".join(f"# {printable(line)}\n" for line in lines)


def _dump(document: Json) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, default_flow_style=None, width=120)
