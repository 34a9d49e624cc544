"""`kubectl runtimehook advise`."""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence

import click
from msgspec import Struct

from runtimehook.advice.condition import UnknownFormat
from runtimehook.advice.rules import objects_text
from runtimehook.advice.workloads import Workload, WorkloadAdvice, Workloads
from runtimehook.cli import output
from runtimehook.clients.kubernetes.objects import Json
from runtimehook.kubectl import listing
from runtimehook.kubectl.findings import (
    UNKNOWN_FORMAT,
    findings_of,
    has_ended,
    is_muted,
    named,
    pod_names,
    running,
    too_new,
)
from runtimehook.kubectl.reporters import Daemons, Reporters
from runtimehook.kubectl.staleness import age
from runtimehook.model.advice import NOT_JUDGED, Finding
from runtimehook.model.cluster import JUDGED, NOT_JUDGED_YET
from runtimehook.model.errors import first_few

_NODES_SHOWN = 10
_HEADER = ("NAMESPACE", "WORKLOAD", "CONTAINER", "PODS", "HELD UP", "CAUSE", "CURE", "EVIDENCE")


class _Node(Struct):
    """What the listed pods of one node amount to."""

    running: int = 0  # containers that have no verdict
    too_new: int = 0
    unreadable: bool = False
    has_culprits: bool = False


def advise(arguments: Sequence[str], daemons: Daemons, since: int | None, form: str | None, no_headers: bool) -> None:
    """`since` is in seconds. `form` may also be `rules`."""
    rows, nodes = _gather(arguments, since)
    if form != "rules":
        _name_culprits(rows, nodes, arguments)
    reporters = Reporters(arguments, daemons, nodes)
    reasons = {
        name: UNKNOWN_FORMAT if nodes[name].unreadable else reporters.why_no_advice(name) for name in sorted(nodes)
    }
    silent = {name: reason for name, reason in reasons.items() if reason}
    others = [name for name in reasons if name not in silent]
    waiting = sum(nodes[n].running if reporters.judging(n) == NOT_JUDGED_YET else nodes[n].too_new for n in others)
    not_judged = _not_judged({name: reporters.judging(name) for name in others})
    if form == "json":
        unchecked = f"cannot tell whether its pods are judged: {reporters.unchecked}" if nodes else ""
        unanswered = {name: reason or unchecked for name, reason in reasons.items() if reason or reporters.unchecked}
        output.print_json({"items": rows, "unanswered": unanswered, "tooNew": waiting, "notJudged": not_judged})
    else:
        _print_rows(rows, form, since is not None or any(row.until for row in rows), no_headers)
    _print_notes(rows, others, bool(silent), waiting, reporters)
    output.warn_not_judged(not_judged)
    _print_silent(silent, reporters)
    sys.exit(bool(silent))


def _name_culprits(rows: Sequence[WorkloadAdvice], nodes: Mapping[str, _Node], arguments: Sequence[str]) -> None:
    where = [name for name, node in nodes.items() if node.has_culprits]
    names = pod_names([one for row in rows for one in row.culprits], where, listing.connection_flags(arguments))
    for row in rows:
        row.culprits = named(row.culprits, names)


def _not_judged(judging: Mapping[str, str]) -> dict[str, str]:
    """Returns what some nodes cannot judge, each with those nodes and why."""
    nodes = defaultdict(list)
    for node, text in judging.items():
        for cause in filter(None, text.partition(", except for ")[2].split(", ")):
            nodes[cause].append(node)
    whys: dict[str, str] = {str(cause): why for cause, why in NOT_JUDGED.items()}
    return {
        cause: f"on {first_few(names, _NODES_SHOWN)}, {whys.get(cause, 'the kernel has no counters for that')}"
        for cause, names in nodes.items()
    }


def _gather(arguments: Sequence[str], since: int | None) -> tuple[list[WorkloadAdvice], dict[str, _Node]]:
    def is_replica(pod: Json) -> bool:
        return pod.get("status", {}).get("phase") == "Running" or (since is not None and has_ended(pod))

    workloads, nodes, narrowed = Workloads(), defaultdict[str, _Node](_Node), listing.narrows(arguments)
    suffering, last_runs = set(), dict[Workload, tuple[str, list[Finding]]]()
    for pod in listing.get("pods", arguments):
        workload, findings = workloads.add_object(pod, is_replica(pod) and not narrowed), []
        try:
            findings = findings_of(pod)
        except UnknownFormat:
            nodes[pod["spec"].get("nodeName", "")].unreadable = True
        for one in findings:
            if one.until is None or (since is not None and age(one.until) <= since):
                workloads.note(workload, one)
                suffering.add(one.namespace)
        if since is None and has_ended(pod) and workload.name.startswith("CronJob/"):
            run = pod["metadata"].get("creationTimestamp", ""), findings
            last_runs[workload] = max(last_runs.get(workload, run), run, key=lambda one: one[0])
        _count(pod, findings, nodes)
    # A CronJob will run again, so what held up its latest run is not over.
    for workload, (_, findings) in last_runs.items():
        for one in (one for one in findings if not (one.settings_changed or workloads.has(workload, one))):
            workloads.note(workload, one)
            suffering.add(one.namespace)
    # If the user chose pods by name, label or field, we list all the pods of each namespace that has advice.
    # `Workloads` needs their labels, so that a suggested rule does not match a pod that the user left out.
    for name in suffering if narrowed else ():
        for pod in listing.get("pods", [*listing.connection_flags(arguments), f"--namespace={name}"]):
            workloads.add_object(pod, is_replica(pod))
    return workloads.rows(), nodes


def _count(pod: Json, findings: list[Finding], nodes: defaultdict[str, _Node]) -> None:
    # An init container runs, and is judged, while its pod is still Pending.
    is_active = pod.get("status", {}).get("phase") == "Running" or running(pod) or findings
    if is_active and not has_ended(pod):
        node = nodes[pod["spec"]["nodeName"]]
        node.has_culprits |= any(one.culprits for one in findings)
        if not is_muted(pod):
            node.running += len(running(pod).keys() - {one.container for one in findings if one.until is None})
            node.too_new += too_new(pod, findings)


def _print_rows(rows: Sequence[WorkloadAdvice], form: str | None, with_times: bool, no_headers: bool) -> None:
    if form == "rules":
        click.echo(objects_text(rows), nl=False)
    elif rows:
        header = (*_HEADER[:5], *["WHEN"] * with_times, *_HEADER[5:])
        output.table(() if no_headers else header, (_cells(row, form == "wide", with_times) for row in rows))


def _cells(row: WorkloadAdvice, wide: bool, with_times: bool) -> Sequence[str]:
    who = row.namespace, row.workload, row.container, f"{row.affected}/{row.replicas}"
    when = [f"until {row.until}" if row.until else f"since {row.since}"] * with_times
    evidence = f"{row.pod}: {row.evidence}" if wide else row.evidence
    evidence += "".join(f"; a likely culprit is {one}" for one in row.culprits)
    return *who, f"{row.severity:.0%}", *when, row.cause, row.cure, evidence


def _by_text(texts: Mapping[str, str]) -> list[tuple[str, str]]:
    """Returns each text with the names of the nodes that have it."""
    nodes = defaultdict(list)
    for node, text in texts.items():
        nodes[text].append(node)
    return [(text, first_few(names, _NODES_SHOWN)) for text, names in nodes.items()]


def _print_notes(
    rows: Sequence[WorkloadAdvice], others: Sequence[str], any_silent: bool, waiting: int, reporters: Reporters
) -> None:
    """`others` are the nodes that are not known to be silent."""
    judging = {node: text for node in others if (text := reporters.judging(node)).startswith(JUDGED)}
    if not (others or any_silent or rows):
        output.warn(
            "No running pod was found. Name a namespace with --namespace, or ask about all with --all-namespaces."
        )
    elif not rows:
        output.warn(
            "Nothing was reported" + (f" by the {len(judging)} node(s) that judge their pods." if judging else ".")
        )
    if others and reporters.unchecked:
        output.warn(
            f"This may be incomplete or stale. Only the Nodes say whether pods are judged: {reporters.unchecked}"
        )
    if waiting:
        output.warn(f"There may be too little evidence yet for {waiting} container(s). Ask again in a few minutes.")
    if any(row.settings for row in rows) and (observing := sum(reporters.mode(node) == "observe" for node in others)):
        output.warn(f"{observing} node(s) are in observe mode. A setting takes effect only with mode: enforce.")


def _print_silent(silent: Mapping[str, str], reporters: Reporters) -> None:
    for reason, names in _by_text(silent):
        output.warn(f"Advice from {names} is missing or stale: {reason}")
    if node := next((node for node in silent if reporters.silence(node)), None):
        output.warn(f"Next step: {reporters.next_step(node)}.")
