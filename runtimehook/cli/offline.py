"""The commands that need neither root nor a node."""

import sys
from pathlib import Path
from typing import Literal

import click
from msgspec.structs import replace

from runtimehook.cli import output
from runtimehook.cli.options import Common, common, json_flag
from runtimehook.host.machine import Host
from runtimehook.manifests import helm_values
from runtimehook.manifests import pods as manifest
from runtimehook.manifests.objects import documents, read_objects
from runtimehook.manifests.rules import in_order, rules_among
from runtimehook.model.cluster import NodeIdentity
from runtimehook.model.errors import OperatorError, first_few, quote, suggest
from runtimehook.model.node import Node
from runtimehook.policy import config
from runtimehook.policy.document import MAX_BYTES, DocumentError
from runtimehook.policy.rules import Labels, Rule
from runtimehook.report import explain as explaining
from runtimehook.store.config_file import ConfigFile, read_input
from runtimehook.store.durable import NodeFile, RulesFile

_NAMED = 40
_FOR_NO_POD = "Give a Pod, or a workload such as a Deployment. A file of ResourceRules goes after --config."
_FOR_OPERATORS = (
    "If an operator makes the pods, explain those that run: "
    "kubectl get pods -n NAMESPACE -o yaml | runtimehook explain - --config RULES.yaml"
)


@click.command("check-config")
@click.argument("file", type=click.Path(path_type=Path, allow_dash=True))
@json_flag
@common
def check_config(_: Common, file: Path, as_json: bool) -> None:
    """Validate ResourceRules, a config file, or the config in a Helm values file. FILE may be - for standard input."""
    try:
        parsed, form = load_config(ConfigFile(file))
    except OperatorError as error:
        if as_json:
            output.print_json({"valid": False, "error": str(error), "warnings": []})
        raise
    warnings = [warning.in_file(file) for warning in config.warnings(parsed)]
    if as_json:
        output.print_json({"valid": True, "error": None, "warnings": warnings})
        return
    for warning in warnings:
        output.say(f"warning: {warning}")
    if form == "objects":
        output.say(f"{file} is valid: {len(parsed.rules)} ResourceRule(s)")
        if pools := sorted({rule.pool for rule in parsed.rules} - {""}):
            output.say(f"Not checked: whether the config has the pool {', '.join(pools)}.")
        return
    subject = f"The config in the Helm values {file}" if form == "values" else file
    output.say(f"{subject} is valid: {_outline(parsed)}")
    for _match, group in parsed.groups:
        output.say(f"  node group {group.group}: {_outline(group)}")


def load_config(file: ConfigFile) -> tuple[config.Config, Literal["config", "values", "objects"]]:
    """Returns the config and the file's form. ResourceRules get the chart's config, in `mode: enforce`."""
    data = _standard_input() if str(file.path) == "-" else file.read()
    if str(file.path) == "-" and not data.strip():  # The command before the pipe has probably failed.
        raise OperatorError("standard input is empty", "Pipe a config, rules or Helm values into this command.")
    try:
        kinds = (str(one.at("kind").value).lower() for one in documents(data) if isinstance(one.value, dict))
        if any(kind.startswith(("resourcerule", "list")) for kind in kinds):
            base = config.parse(helm_values.CHART_DEFAULTS.replace(b"observe", b"enforce"))
            return replace(base, rules=tuple(in_order(rules_among(read_objects(data))))), "objects"
        top = config.only_document(data)
        values = helm_values.values_in(top)
        return config.of_document(helm_values.config_of(values) if values else top), "values" if values else "config"
    except DocumentError as error:
        raise OperatorError(error.in_file(file.path)) from error


def _standard_input() -> bytes:
    return sys.stdin.buffer.read(MAX_BYTES + 1)


def _outline(parsed: config.Config) -> str:
    return f"mode {parsed.mode}, {len(parsed.rules)} {'rule' if len(parsed.rules) == 1 else 'rules'}"


def _labels(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    if bad := next((pair for pair in pairs if "=" not in pair), None):
        raise click.BadParameter(f"{quote(bad)} is not KEY=VALUE")
    return {key: value for key, _, value in (pair.partition("=") for pair in pairs)}


@click.command()
@click.argument("file", metavar="POD.yaml", type=click.Path(path_type=Path, allow_dash=True))
@click.option("-n", "--namespace", default="default", show_default=True, help="For a manifest that names none.")
@click.option("--no-api", is_flag=True, help="As a daemon that has no access to the Kubernetes API would decide.")
@click.option("--node-group", metavar="NAME", help="Use this group's config.  [default: the one that matches the node]")
@click.option("--node-label", "labels", multiple=True, metavar="KEY=VALUE", callback=_labels, help="As on such a node.")
@json_flag
@common
def explain(
    options: Common, file: Path, namespace: str, no_api: bool, as_json: bool, node_group: str | None, labels: Labels
) -> None:
    """Show what a manifest would get, and why.

    Takes what `kubectl apply -f` does: a file, a folder, or - for standard input. ResourceRules in it count as applied.
    --config may also name a file of ResourceRules or of Helm values, or be - for standard input.
    """
    if str(file) == str(options.config_path) == "-":
        raise OperatorError("the manifest and --config cannot both be standard input", "Name a file for one of them.")
    manifests = read_manifests(file, namespace)
    node, node_name = explaining.choose_node(options.host_root, named=options.named_root is not None)
    pods = [pod for one in manifests.values() for pod in one.pods]
    passed_over = [name for one in manifests.values() for name in one.passed_over]
    objects = {name: rule for one in manifests.values() for name, rule in one.rules.items()}
    chosen = config_for(options, node, node_group, objects, labels)
    warnings = [
        one.warning.in_file(path)
        for path, found in manifests.items()
        for one in found.slips
        if one.label not in chosen.label_keys  # A rule may match on any label.
    ]
    if not pods:
        usual = _FOR_OPERATORS if any(one.has_custom for one in manifests.values()) else _FOR_NO_POD
        only = f", only {first_few(passed_over, _NAMED)}" if passed_over else ""
        raise OperatorError(f"{file} has no pod{only}", warnings[0] if warnings else usual)
    report = explaining.explain(chosen, node, node_name, pods, api=not no_api)
    report.passed_over, report.warnings = passed_over, warnings
    (output.print_json if as_json else _print_explanation)(report)
    sys.exit(0 if report.fine else 1)


def read_manifests(path: Path, namespace: str) -> dict[Path, manifest.Manifest]:
    """Reads a file, the files of a folder, or - for standard input."""
    if str(path) == "-" or not path.is_dir():
        return {path: _read(path, namespace)}
    files = (one for one in path.iterdir() if one.suffix in (".yaml", ".yml", ".json") and one.is_file())
    return {one: _read(one, namespace) for one in sorted(files)}


def _read(path: Path, namespace: str) -> manifest.Manifest:
    data = _standard_input() if str(path) == "-" else read_input(path)
    try:
        return manifest.read_manifest(data, namespace)
    except DocumentError as error:
        raise OperatorError(error.in_file(path)) from error


def config_for(
    options: Common, node: Node, group: str | None, objects: dict[str, Rule], labels: Labels
) -> config.Config:
    """Returns the config in force on this node, with these ResourceRules applied and these labels added."""
    whole, _ = load_config(options.config)
    saved = NodeFile(options.host_root).load()
    labels = {**(saved.labels or {}), **labels}
    name = "" if node is explaining.EXAMPLE_NODE else Host(options.host_root).node_name(saved.name)
    identity = NodeIdentity(name, len(node.topology.present), labels)
    if (chosen := whole.for_node(identity) if group is None else whole.for_group(group)) is None:
        hint = suggest(group or "", [one.group for _, one in whole.groups]) if whole.groups else "It has no nodeGroups."
        raise OperatorError(f"the config has no node group called {quote(group or '')}", hint)
    own = tuple(rule for rule in chosen.rules if not rule.is_object)
    in_force = RulesFile(options.host_root).added_to(replace(chosen, rules=own), labels).rules
    objects = {rule.name: rule for rule in (*in_force, *chosen.rules) if rule.is_object} | objects
    return replace(chosen, rules=own).on_node(in_order(objects), labels)


def _print_container(pod: explaining.ExplainedPod, container: explaining.ExplainedContainer) -> None:
    output.say()
    origin = f", in {pod.origin}" if pod.origin else ""
    output.say(f"{pod.namespace}/{pod.name} ({pod.qos_class}), container {container.name}{origin}", bold=True)
    rows = [
        (
            setting,
            row.asked or "-",
            output.human(setting, row.wanted) if row.wanted else "-" if row.state == "given" else row.state,
            output.why(row),
        )
        for setting, row in container.settings.items()
    ]
    if rows:
        output.table(("SETTING", "ASKED", "GETS", "SOURCE"), rows, indent=2)
    else:
        output.say(f"  ignored by {container.ignored_by}" if container.ignored_by else "  nothing is asked")
    if pod.uses_api:
        output.say("  the memory request needs the Kubernetes API; --no-api shows the result without it")
    output.print_rules(container.rules)
    for warning in container.warnings:
        output.say(f"  warning: {warning}")
    if container.refusal:
        output.say(f"  would not start: {container.refusal}")


def _print_explanation(report: explaining.Explanation) -> None:
    group = f", in the node group {report.node_group}" if report.node_group else ""
    mode = ", in observe mode, which applies none of this" if report.mode == "observe" else ""
    output.say(f"On {report.node}{group}{mode}:")
    for pod in report.pods:
        for container in pod.containers:
            _print_container(pod, container)
        if pod.parts_to_add:
            output.say()
            output.say(f"{pod.namespace}/{pod.name} requires its CPUs. {pod.parts_note}:")
            for line in pod.parts_to_add.splitlines():
                output.say(f"  {line}")
    if report.passed_over or report.warnings:
        output.say()
    if report.passed_over:
        output.say(f"Passed over, since they have no pod template: {first_few(report.passed_over, _NAMED)}.")
    for warning in report.warnings:
        output.say(f"warning: {warning}")
