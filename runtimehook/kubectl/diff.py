"""`kubectl runtimehook diff`: which running containers a file of ResourceRules would change."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import click
import msgspec
from msgspec.structs import replace

from runtimehook.cli import output
from runtimehook.cli.offline import load_config, read_manifests
from runtimehook.clients.kubernetes.objects import Json, name_of
from runtimehook.kubectl import listing
from runtimehook.kubectl.reporters import Daemons, Reporters
from runtimehook.kubectl.rows import NodeRow
from runtimehook.manifests.parts import SKIPS_NODE_LABELS
from runtimehook.manifests.pods import PodSpec, read_manifest
from runtimehook.manifests.rules import in_order
from runtimehook.model.cluster import RESOURCE, RULE_RESOURCE, NodeIdentity
from runtimehook.model.errors import OperatorError, first_few, no_such_pool
from runtimehook.model.quantity import parse_api_quantity
from runtimehook.model.workload.annotations import own_annotations
from runtimehook.model.workload.pods import Pod
from runtimehook.policy.config import Config, parse
from runtimehook.policy.document import DocumentError
from runtimehook.policy.objects import Version
from runtimehook.policy.rules import Match, Rule, RuleIndex, pitfalls
from runtimehook.report.diff import Change, changes, node_like
from runtimehook.store.config_file import ConfigFile, digest

_HEADER = ("NAMESPACE", "POD", "CONTAINER", "SETTING", "CHANGE", "BEFORE", "AFTER", "SOURCE")
_NAMED = 5


def diff(files: Sequence[Path], config: Path | None, arguments: Sequence[str], daemons: Daemons, as_json: bool) -> None:
    flags = listing.connection_flags(arguments)
    if list(arguments) != flags:
        raise click.UsageError("a rule can reach any pod, so diff takes no name, namespace or selector")
    given, applied = _given(files), _applied(flags)
    configs = {"": load_config(ConfigFile(config))[0]} if config else _configs(flags, daemons)
    own = (rule for whole in configs.values() for rule in whole.every_rule())
    changed = [*given.values(), *filter(None, map(applied.get, given))]
    pods, touched = _pods(flags, [*own, *applied.values()], changed)
    found, unchecked, reporters = list[Change](), defaultdict[str, list[str]](list), Reporters(flags, daemons, ())
    for node in listing.get("nodes", flags):
        if (row := reporters.row(node)).name not in touched:
            continue
        if whole := configs.get("") or _config_of(row, configs, reporters.has_pod(row.name)):
            found += _on_node(node, row, whole, applied, given, pods[row.name], unchecked)
        else:
            unchecked[row.message or "its config is in no ConfigMap; give it with --config"].append(row.name)
    notes = [f"{first_few(nodes, _NAMED)}: {why}" for why, nodes in unchecked.items()]
    _print(sorted(found, key=lambda one: (one.namespace, one.pod)), list(_warnings(given)), notes, as_json)
    sys.exit(bool(notes))


def _given(files: Sequence[Path]) -> dict[str, Rule]:
    manifests = (one for file in files for one in read_manifests(file, "").values())
    if not (rules := {name: rule for one in manifests for name, rule in one.rules.items()}):
        raise OperatorError(f"{first_few(files, _NAMED)} has no ResourceRule")
    return rules


def _applied(flags: list[str]) -> dict[str, Rule]:
    versions = (Version.of(name_of(one), msgspec.json.encode(one["spec"])) for one in listing.get(RULE_RESOURCE, flags))
    return {one.rule.name: one.rule for one in versions if one.rule}


def _config_of(row: NodeRow, configs: dict[str, Config], has_pod: bool) -> Config | None:
    """A daemon's pod that reports another hash gets the one ConfigMap from kubelet within about a minute."""
    if row.stale or not row.config_hash:
        return None
    return configs.get(row.config_hash) or (next(iter(configs.values())) if has_pod and len(configs) == 1 else None)


def _configs(flags: list[str], daemons: Daemons) -> dict[str, Config]:
    """Returns the configs in the daemons' namespace, by the hash that a Node reports."""
    configs = {}
    for one in listing.get("configmaps", [*flags, f"--namespace={daemons.namespace}"]):
        if "runtimehook" in str(one["metadata"]) and (text := one.get("data", {}).get("config.yaml")):
            try:
                configs[digest(text.encode())] = parse(text.encode())
            except DocumentError:
                continue  # No daemon has it in force, so no Node reports its hash.
    return configs


def _pods(flags: list[str], others: list[Rule], changed: list[Rule]) -> tuple[dict[str, list[Json]], set[str]]:
    """Returns the running pods that may ask for something, by node, and the nodes that a changed rule may reach."""
    every, reached = (
        RuleIndex([replace(one, match=Match(one.match.namespaces, one.match.labels)) for one in rules])
        for rules in (others, changed)
    )
    pods, touched = defaultdict(list), set()
    for found in listing.get("pods", [*flags, "--field-selector=status.phase=Running"]):
        metadata, spec = found["metadata"], found["spec"]
        labels, annotations = metadata.get("labels", {}), own_annotations(metadata.get("annotations", {}))
        pod = Pod("", "", metadata["namespace"], metadata["name"], labels)
        if is_reached := bool(reached.matching(pod)):
            touched.add(spec["nodeName"])
        if is_reached or annotations or every.matching(pod) or RESOURCE in str(spec["containers"]):
            kept = {key: metadata[key] for key in ("namespace", "name", "creationTimestamp")}
            pods[spec["nodeName"]].append(_lean(kept | {"labels": labels, "annotations": annotations}, spec))
    return pods, touched


def _lean(metadata: Json, spec: Json) -> Json:
    """Keeps only what decides a pod's settings, since a cluster has very many."""
    lean: Json = {key: spec[key] for key in ("resources", "priorityClassName", "runtimeClassName") if key in spec}
    for kind in ("initContainers", "containers"):
        keys = ("name", "resources", "restartPolicy")
        lean[kind] = [{key: one[key] for key in keys if key in one} for one in spec.get(kind, ())]
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": lean}


def _on_node(
    found: Json,
    row: NodeRow,
    whole: Config,
    applied: dict[str, Rule],
    given: dict[str, Rule],
    pods: list[Json],
    unchecked: dict[str, list[str]],
) -> Iterator[Change]:
    labels, capacity = found["metadata"].get("labels", {}), found["status"]["capacity"]
    cpus = parse_api_quantity(capacity["cpu"])
    config = whole.for_node(NodeIdentity(row.name, cpus, labels))

    def usable(rules: dict[str, Rule]) -> dict[str, Rule]:
        return {name: one for name, one in rules.items() if not one.lacks_pool(config.limits.pools, labels)}

    for name in given.keys() - usable(given).keys():
        unchecked[f"it would skip the rule {name}: {no_such_pool(given[name].pool, config.limits.pools)}"] += [row.name]
    before, after = (
        config.on_node(in_order(one), labels) for one in (usable(applied), usable(applied) | usable(given))
    )
    grantable = cpus - 1 if row.free_cpus is None else row.free_cpus + (row.granted_cpus or 0)
    node = node_like(cpus, parse_api_quantity(capacity["memory"]), max(cpus - grantable, 1))
    specs: list[PodSpec] = []
    for pod in sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"]):
        specs += read_manifest(msgspec.json.encode(pod), "").pods
    return changes(row.name, node, before, after, specs)


def _warnings(given: dict[str, Rule]) -> Iterator[str]:
    for name, rule in given.items():
        yield from (f"rule {name}: {text}" for text in pitfalls(rule))
        if rule.match.node_labels and rule.require and rule.cpus:
            yield f"rule {name}: {SKIPS_NODE_LABELS}, and its pods can start before the daemon"


def _print(found: list[Change], warnings: list[str], unchecked: list[str], as_json: bool) -> None:
    def cells(one: Change) -> Sequence[str]:
        what = one.setting, one.change, one.before or "-", one.after or "-"
        return one.namespace, one.pod, one.container, *what, ": ".join(filter(None, (one.source, one.note)))

    if as_json:
        return output.print_json({"items": found, "warnings": warnings, "unchecked": unchecked})
    if found:
        output.table(_HEADER, map(cells, found))
    else:
        output.warn(f"No running container{' that could be checked' * bool(unchecked)} would change.")
    if any("exclusive" in (one.before, one.after) for one in found if one.change != "none"):
        output.warn("Containers in the shared pool stay off exclusive CPUs, so theirs change too.")
    for text in (*(f"warning: {one}" for one in warnings), *(f"Not checked on {one}" for one in unchecked)):
        output.warn(text)
    return None
