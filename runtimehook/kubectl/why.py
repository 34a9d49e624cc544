"""`kubectl runtimehook why`: what one pod asked for, got and lacks, what holds it up, and the next step."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from runtimehook.advice.condition import UnknownFormat
from runtimehook.cli import output
from runtimehook.clients.kubernetes.objects import Json, condition_of, name_of, pod_of
from runtimehook.kubectl import listing
from runtimehook.kubectl.findings import UNKNOWN_FORMAT, findings_of, is_muted, named, pod_names, running, too_new
from runtimehook.kubectl.reporters import Daemons, Reporters
from runtimehook.kubectl.staleness import outdated
from runtimehook.manifests.parts import SKIPS_NODE_LABELS, parts_to_add, pinned_by_rule, release_obstacles, wait_state
from runtimehook.model.advice import Finding
from runtimehook.model.cluster import (
    APPLIED,
    JUDGED,
    NOT_JUDGED_YET,
    POD_CONDITIONS,
    RESOURCE,
    RULE_RESOURCE,
    ApiPod,
    Condition,
)
from runtimehook.model.details import Asked, read_details, split_message
from runtimehook.model.settings import Setting
from runtimehook.model.workload.annotations import ADVISE, NOTES
from runtimehook.model.workload.fail_closed import WAIT_CONTAINER

_EVENTS_SHOWN = 10
_NOT_ADMITTED = (
    "the admission policy has not added them. Delete a pod that is older than the rule, and its replacement gets them. "
    "Otherwise the policy is off, the cluster serves no MutatingAdmissionPolicy, or the pod has an unknown RuntimeClass"
)
_UNREPORTED = "its settings have not been reported"


class Why(Struct, rename="camel"):
    namespace: str
    name: str
    node: str | None
    phase: str
    asks: dict[str, str]  # what the pod's own annotations and resources ask for
    conditions: list[str]
    events: list[str]
    containers: list[Asked]  # from the Applied condition
    advice: list[Finding]
    unknown: list[str]  # what could not be read, and why
    next_steps: list[str]
    earlier: list[Finding]  # what no longer holds it up
    stale: str  # why the conditions may not describe the containers; empty if nothing says so
    waits: str = ""  # what keeps it from starting without the daemon
    parts_to_add: str = ""  # a patch for its template, in YAML


def why(arguments: Sequence[str], daemons: Daemons, as_json: bool) -> None:
    found = listing.one_pod(arguments, "why")
    metadata, events, unknown = found["metadata"], [], []
    where = f"--namespace={metadata['namespace']}", f"--field-selector=involvedObject.uid={metadata['uid']}"
    try:
        events = list(listing.get("events", [*listing.connection_flags(arguments), *where]))
    except listing.Failed as error:
        unknown.append(f"its Events: {error.message}")
    reporters = Reporters(arguments, daemons, [found["spec"].get("nodeName", "")])
    flags = listing.connection_flags(arguments)
    report = _with_parts(_why_of(found, events, reporters, unknown), found, flags)
    for findings in (report.advice, report.earlier):
        names = pod_names([culprit for one in findings for culprit in one.culprits], [report.node or ""], flags)
        findings[:] = [replace(one, culprits=named(one.culprits, names)) for one in findings]
    (output.print_json if as_json else _print_why)(report)


def _with_parts(report: Why, found: Json, flags: list[str]) -> Why:
    """Adds the parts that the pod lacks, if a rule requires its CPUs."""
    rows = {one.container: one.settings[Setting.CPUSET] for one in report.containers if Setting.CPUSET in one.settings}
    pinned = pinned_by_rule(rows)
    if report.stale or not (patch := parts_to_add(found, pinned)):
        return report
    name = rows[next(iter(pinned))].source.removeprefix("rule ")
    try:
        rule = next((one for one in listing.get(RULE_RESOURCE, flags) if name_of(one) == name), None)
        why = _NOT_ADMITTED if rule else "the admission policy follows only ResourceRules, and not the config's rules"
        why = SKIPS_NODE_LABELS if rule and "nodeLabels" in rule["spec"]["match"] else why
    except listing.Failed:
        why = f"{_NOT_ADMITTED}. It also skips the config's rules, and a rule with nodeLabels"
    step = f"it could start before the daemon, or on a node with no free CPUs; add the parts below, because {why}"
    steps = [one for one in report.next_steps if not one.startswith("none;")]
    return replace(report, parts_to_add=patch, next_steps=[*steps, step])


def _why_of(found: Json, events: list[Json], reporters: Reporters, unknown: list[str]) -> Why:
    pod, node, findings = pod_of(found), found["spec"].get("nodeName"), []
    asks = {key: text for key, text in pod.annotations.items() if key not in NOTES}
    asks |= {f"{RESOURCE} of {name}": str(count) for name, count in pod.exclusive_cpus.items()}
    try:
        findings = findings_of(found)
    except UnknownFormat:
        unknown.append(f"what holds it up: {UNKNOWN_FORMAT}")
    if is_muted(found):
        unknown.append(f'what holds it up: it has the annotation {ADVISE}: "false"')
    stale = _staleness(found, pod, reporters)
    is_known = bool(node and not (stale or asks) and running(found) and not reporters.unchecked)
    report = Why(
        pod.namespace,
        pod.name,
        node,
        found.get("status", {}).get("phase", "Unknown"),
        asks,
        _condition_lines(found, bool(stale)),
        list(filter(None, (_event_line(one, bool(stale)) for one in events)))[-_EVENTS_SHOWN:],
        _containers(pod, bool(stale), is_known) if node else [],
        [one for one in findings if one.until is None],
        unknown,
        [],
        [one for one in findings if one.until],
        stale,
    )
    return _with_next_steps(report, found, pod, reporters)


def _with_next_steps(report: Why, found: Json, pod: ApiPod, reporters: Reporters) -> Why:
    if pod.ended:
        return replace(report, next_steps=["none; the pod has ended"])
    if not (node := report.node):
        return replace(report, next_steps=[_pending_step(condition_of(found, "PodScheduled"), pod.scheduled_cpus)])
    report = replace(report, unknown=report.unknown + _unjudged(node, reporters))
    if (state := wait_state(found)) is not None or release_obstacles(found):
        doing = "waits for the daemon" if "running" in (state or ()) else "has not ended"
        waits = f"its init container {WAIT_CONTAINER} {doing}"
        release = f"to start it without the daemon, run `kubectl runtimehook release -n {pod.namespace} {pod.name}`"
        steps = [*(release_obstacles(found) or [release]), *[reporters.next_step(node)] * bool(reporters.silence(node))]
        return replace(report, waits="containerd waits for the daemon" if state is None else waits, next_steps=steps)
    if reporters.silence(node) or (report.stale and reporters.unchecked):
        return replace(report, next_steps=[reporters.next_step(node)])
    if report.stale:
        return replace(report, next_steps=["ask again once its containers run; `kubectl describe pod` shows them"])
    steps = _setting_steps(report, pod) + _cure_steps(report, pod, reporters.mode(node))
    is_young = not running(found) or too_new(found, report.advice + report.earlier) > 0
    return replace(
        report, next_steps=steps or [_last_step(report, is_young or reporters.judging(node) == NOT_JUDGED_YET)]
    )


def _staleness(found: Json, pod: ApiPod, reporters: Reporters) -> str:
    if pod.ended:
        return "the pod has ended" if pod.conditions else ""
    node = found["spec"].get("nodeName")
    return "; ".join(filter(None, (outdated(found), reporters.silence(node)))) if node else ""


def _condition_lines(found: Json, stale: bool) -> list[str]:
    lines, verb = [], "was" if stale else "is"
    for kind in POD_CONDITIONS if found["spec"].get("nodeName") else ("PodScheduled",):
        one = condition_of(found, kind)
        if one and stale and one.status:  # Its message would name CPUs that the container may not have.
            lines.append(f"{kind} is stale")
        elif one:
            lines.append(f"{kind} {verb} {one.status} ({one.reason}) {split_message(one.message)[0]}".strip())
    return lines


def _event_line(event: Json, stale: bool) -> str:
    """Returns nothing for an Event that is neither ours nor about us, or that tells of a grant which may be gone."""
    text = f"{event.get('reason', '')}: {event.get('message', '')}"
    if event.get("source", {}).get("component") == "runtimehook":
        return "" if stale and event.get("type") != "Warning" else text
    return text if "runtimehook" in text else ""


def _containers(pod: ApiPod, stale: bool, is_known: bool) -> list[Asked]:
    """`is_known` says that a daemon reports on the pod, so that the lack of a condition means something."""
    applied = pod.conditions.get(APPLIED)
    reported = {one.container: one for one in read_details(split_message(applied.message)[1] if applied else "")[0]}
    for one in reported.values() if stale else ():
        one.settings = {key: replace(row, state="stale", wanted=None, reason="") for key, row in one.settings.items()}
    asks_nothing = bool(reported) or (applied.reason == "NothingAsked" if applied else is_known)
    notes = [] if asks_nothing else [_UNREPORTED]
    return [reported.get(name) or Asked(name, {}, notes) for name in pod.lasting]


def _unjudged(node: str, reporters: Reporters) -> list[str]:
    if reason := reporters.why_no_advice(node):
        return [f"what holds it up now: {reason}"]
    if reporters.unchecked:
        return [f"whether the daemon on {node} still reports, and judges its pods: {reporters.unchecked}"]
    judging = reporters.judging(node)
    return [] if judging in (JUDGED, NOT_JUDGED_YET) else [f"some causes: on {node}, {judging}; `advise` says why"]


def _pending_step(scheduled: Condition | None, cpus: int) -> str:
    if not (scheduled and f"Insufficient {RESOURCE}" in scheduled.message):
        return "the scheduler has not placed it, and does not name runtimehook's resource; see `kubectl describe pod`"
    return (
        f"no node that suits it has {cpus} of {RESOURCE} free. `kubectl runtimehook nodes` shows what each offers, "
        "which needs cluster.advertise and mode: enforce. Ask for fewer, free some, or add a node"
    )


def _setting_steps(report: Why, pod: ApiPod) -> list[str]:
    steps = [
        f"{one.container}: {key} from {row.source} does not hold; change it, or remove the cause: {row.reason}"
        for one in report.containers
        for key, row in one.settings.items()
        if row.state in ("refused", "differs")
    ]
    failed = [one for one in pod.conditions.values() if not one.status and one.reason != "Observing"]
    steps += [
        f"{one.container}: look into this: {note}"
        for one in report.containers
        for note in one.notes
        if note != _UNREPORTED
    ]
    return steps or list({f"look into this: {split_message(one.message)[0]}": None for one in failed})


def _cure_steps(report: Why, pod: ApiPod, mode: str | None) -> list[str]:
    steps = []
    for one in report.advice:
        how = "add the annotation above for " if one.annotations else "add a rule with " if one.settings else ""
        steps.append(f"{one.container}: {how}{one.cure}")
    observing = APPLIED in pod.conditions and pod.conditions[APPLIED].reason == "Observing"
    if observing or (mode == "observe" and any(one.settings for one in report.advice)):
        steps.append("set mode: enforce, which is config.mode in Helm's values; in observe mode nothing is applied")
    return steps


def _last_step(report: Why, is_new: bool) -> str:
    if is_new:
        return "ask again in a few minutes; there may be too little evidence yet of what holds it up"
    if report.unknown:
        return "nothing was reported as missing or as holding it up, but what is unknown above could not be checked"
    return "none; nothing is missing, and its node judges it and has reported nothing that holds it up"


def _advice_lines(one: Finding) -> list[tuple[str, str]]:
    when = f"from {one.since} until {one.until}" if one.until else f"since {one.since}"
    lines = [("was held up" if one.until else "held up", f"{one.container}: {one.cause} {when}: {one.evidence}")]
    lines += [("likely culprit", str(culprit)) for culprit in one.culprits]
    sides = ("before", one.before), ("after", one.after)
    lines += [(f"{side} the change", text) for side, text in sides if text]
    return lines + [("annotation", f'{key}: "{text}"') for key, text in one.annotations.items() if not one.until]


def _print_why(report: Why) -> None:
    where = f" on {report.node}" if report.node else ""
    output.say(f"{report.namespace}/{report.name}: {report.phase}{where}", bold=True)
    for one in report.containers:
        output.say(f"Container {one.container}:")
        rows = [
            (key, row.asked or "-", output.human(key, row.wanted), row.state, output.why(row))
            for key, row in one.settings.items()
        ]
        if rows:
            output.table(("SETTING", "ASKED", "GETS", "STATE", "SOURCE"), rows, indent=2)
        for note in one.notes if rows or one.notes else ["no rule or annotation asks for anything"]:
            output.say(f"  {note}")
    output.say()
    output.table((), _summary(report))
    for line in report.parts_to_add.splitlines():
        output.say(f"  {line}")


def _summary(report: Why) -> list[tuple[str, str]]:
    lines = [(word, text) for word, text in (("waits", report.waits), ("stale", report.stale)) if text]
    if not any(one.settings for one in report.containers):
        lines += [("asks", f"{key}: {text}") for key, text in report.asks.items()]
    lines += [("condition", text) for text in report.conditions] + [("event", text) for text in report.events]
    lines += [line for one in (*report.advice, *report.earlier) for line in _advice_lines(one)]
    lines += [("unknown", text) for text in report.unknown] + [("next step", text) for text in report.next_steps]
    return lines
