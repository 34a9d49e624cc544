"""One node's advice: each container's symptoms, with the smallest cure that this node and its config would give."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from operator import itemgetter

from msgspec import Struct
from msgspec.structs import replace

from runtimehook.advice.evidence import Evidence, Given, Kills, Symptom
from runtimehook.advice.symptoms import judge
from runtimehook.clients.cri import NotFound, Runtime
from runtimehook.host.cgroup import counters
from runtimehook.host.cgroup.hierarchy import at
from runtimehook.host.cgroup.locate import ProcessGone
from runtimehook.host.machine import Host
from runtimehook.host.processes import started_since_boot
from runtimehook.model.advice import NOT_JUDGED, Advice, Counters, Problem
from runtimehook.model.cgroups import Cgroup
from runtimehook.model.details import Asked
from runtimehook.model.node import Node
from runtimehook.model.quantity import UNLIMITED
from runtimehook.model.settings import PROTECTIONS, Ask, Cause, Setting, Values, annotation_name
from runtimehook.model.workload.annotations import container_annotations, wants_advice
from runtimehook.model.workload.pods import Container, Pod, Qos, State, cpu_request, is_job
from runtimehook.plan.cluster.details import asked
from runtimehook.plan.draft import STARTUP_OVER, Plan
from runtimehook.plan.entries import Slot
from runtimehook.plan.ledger.ledger import Ledger
from runtimehook.policy import vocabulary
from runtimehook.policy.config import Config
from runtimehook.policy.resolve import settings_for

_NEEDS_PROBE = ", at each start; a server needs a readiness or start-up probe, or the quota can end at once"
_NO_PLAN = Plan(Values(), {})


class NodeAdvice(Struct, rename="camel"):
    mode: str
    daemon: bool  # whether the evidence is a daemon's recent window, and not the counters since each start
    judged: int  # containers
    too_new: int  # containers with too little evidence so far
    advice: list[Advice]  # the worst first
    containers: list[Asked] = []  # only when one pod is asked about
    not_judged: dict[str, str] = {}  # the causes that this node cannot show, each with why


class Judgement(Struct, frozen=True):
    seen: Evidence
    symptoms: list[Symptom] | None  # None if there is too little evidence so far
    is_starting: bool = False


class Daemon(Struct, frozen=True):
    idle: str  # how to put the config into effect; empty if it is in effect
    has_api: bool  # whether it can fetch a pod's memory request once a setting needs that

    @classmethod
    def running(cls, ledger: Ledger, has_api: bool) -> "Daemon":
        return cls("" if ledger.limits.enforce else "set mode: enforce", has_api)


def pod_cgroup(slot: Slot) -> Cgroup | None:
    return at(slot.sandbox.cgroup) if slot.sandbox.inside_pod else None


def given_to(ledger: Ledger, slot: Slot) -> Given:
    pod, resources, enforce = slot.sandbox.pod, slot.run.container.resources, ledger.limits.enforce
    plan, startup = ledger.plan(slot) if enforce else _NO_PLAN, slot.settings.asks.get(Setting.STARTUP_CPU_QUOTA)
    ours, quota = plan.values, plan.usual_quota or resources.quota
    period = ours.cpu_period or resources.period
    return Given(
        limit=0 if quota == UNLIMITED else quota / period,
        ceiling=plan.ceiling / period,
        startup=startup.wish if enforce and startup and isinstance(startup.wish, int) else 0,
        request=cpu_request(pod, resources) / 1000,
        memory_limit=max(ours.memory_limit or resources.memory_limit, 0),
        grant=len(ledger.grant(slot)) if enforce else 0,
        is_isolated=bool(ours.cpu_isolation),
        takes_leftovers=pod.qos is Qos.BEST_EFFORT or plan.elastic,
        others=(period, ours.cpu_burst, ours.memory_low, ours.memory_min, ours.memory_high),
    )


def blind_spots(ledger: Ledger, has_pressure: bool) -> dict[str, str]:
    """Returns the causes that this node cannot show, each with why."""
    outside = any(one.placement and one.placement.misplaces(one.pod) for one in ledger.sandboxes.values())
    sees_kills = ledger.node.cgroup_v2 and not outside
    sees = dict.fromkeys(NOT_JUDGED, has_pressure and ledger.node.cgroup_v2) | {Problem.OOM_KILL: sees_kills}
    return {str(cause): why for cause, why in NOT_JUDGED.items() if not sees[cause]}


def from_daemon(
    ledger: Ledger, judged: Mapping[Slot, Judgement], not_judged: dict[str, str], only: str | None, has_api: bool
) -> NodeAdvice:
    """`only` is a pod, as NAMESPACE/NAME."""
    slots, found = [slot for slot in ledger.slots() if only in (None, str(slot.sandbox.pod))], {}
    for slot in (slot for slot in slots if wants_advice(slot.sandbox.pod.annotations)):
        one = judged.get(slot)
        if slot.run.state is State.RUNNING and slot.run.cgroup:
            found[slot] = one.symptoms if one and one.seen.given == given_to(ledger, slot) else None
        elif one and one.symptoms:
            found[slot] = one.symptoms
    report = _report(ledger, found, "enforce" if ledger.limits.enforce else "observe", Daemon.running(ledger, has_api))
    containers = [asked(ledger, slot) for slot in slots if only]
    return replace(report, daemon=True, containers=containers, not_judged=not_judged)


async def without_daemon(host: Host, runtime: Runtime, config: Config, node: Node) -> tuple[NodeAdvice, list[Pod]]:
    """Judges the counters since each container's start, with a ledger of its own that applies nothing."""
    ledger = Ledger(node, config.observing().limits, partial(settings_for, config))
    ledger.recovery.open()
    listing, found = await runtime.list(), {}
    idle = [idle for idle, _ in counters.read_cpu_times(host.root).values()]
    known = Evidence(Counters(0), since_start=True, node_cpus=len(node.topology.online))
    known = replace(known, idle=sum(idle) / max(len(idle), 1) / counters.now())
    for listed in (one for one in listing.containers if one.state is State.RUNNING):
        with suppress(NotFound, ProcessGone):
            if (sandbox := ledger.sandboxes.get(listed.pod_id)) is None:
                seen_pod = await runtime.pod(listed.pod_id)
                placement = host.place(seen_pod)
                ledger.place(sandbox := ledger.add_sandbox(seen_pod.pod), placement)
            seen = await runtime.container(listed.id)
            cgroup, started = host.locate(seen.pid, seen.id), started_since_boot(host.root, seen.pid)
            slot = ledger.admission.admit(sandbox, Container.requested(seen.name, seen.requested, seen.id))
            if cgroup and started and wants_advice(sandbox.pod.annotations):
                known = replace(known, has_pressure=counters.has_pressure(host.cgroups, cgroup))
                found[slot] = _since_start(host, ledger, slot, cgroup, started, known)
    report = _report(ledger, found, config.mode, Daemon("run the daemon with mode: enforce", has_api=False))
    unseen = dict.fromkeys((Problem.SLOW_START, Problem.OOM_KILL, Problem.IDLE_GRANT), "it needs a running daemon")
    not_judged = {str(cause): why for cause, why in unseen.items()} | blind_spots(ledger, known.has_pressure)
    return replace(report, not_judged=not_judged), [sandbox.pod for sandbox in ledger.sandboxes.values()]


def _since_start(
    host: Host, ledger: Ledger, slot: Slot, cgroup: Cgroup, started: float, known: Evidence
) -> list[Symptom] | None:
    if not (now := counters.read_counters(host.cgroups, cgroup, pod_cgroup(slot))):
        return None
    seen = replace(
        known,
        window=now - Counters(started),
        bounds=counters.read_bounds(host.cgroups, cgroup, pod_cgroup(slot)),
        given=given_to(ledger, slot),
        is_job=is_job(slot.sandbox.pod.labels),
        kills=Kills(now.oom_kills, counters.read_kills(host.cgroups, cgroup)[1]),
    )
    return judge(seen)


def _report(ledger: Ledger, found: Mapping[Slot, list[Symptom] | None], mode: str, daemon: Daemon) -> NodeAdvice:
    pairs = [(slot, symptom) for slot, some in found.items() for symptom in some or ()]
    ranked, free = [], ledger.grants.free_count()
    for slot, symptom in sorted(pairs, key=lambda pair: -pair[1].severity):
        given = given_to(ledger, slot)
        advice = cure(ledger, slot, symptom, daemon, int(given.request) <= free)
        free -= int(given.request) * (Setting.CPUSET in advice.settings)  # The same CPUs must not be promised twice.
        ranked.append((advice.rank(is_job(slot.sandbox.pod.labels) or given.takes_leftovers), advice))
    too_new = list(found.values()).count(None)
    return NodeAdvice(mode, False, len(found) - too_new, too_new, [one for _, one in sorted(ranked, key=itemgetter(0))])


def _obstacle(plan: Plan, settings: Mapping[Setting, str], will_fetch: bool = False) -> str:
    """Why the plan lacks one of these settings. The text is empty if it has them all."""
    for setting, text in settings.items():
        outcome = plan.outcomes.get(setting)
        if outcome is None:
            return "it is not asked for"
        if will_fetch and outcome.cause == Cause.REQUEST_UNKNOWN and outcome.asked == text:
            continue
        if outcome.state != "given" and outcome.reason != STARTUP_OVER:
            return outcome.reason
        if outcome.asked != text:
            return f"{outcome.source} sets it"
        if setting in PROTECTIONS and not plan.values.amount(setting):
            return "the container has no memory request"
    return ""


def cure(ledger: Ledger, slot: Slot, symptom: Symptom, daemon: Daemon, cpus_left: bool) -> Advice:
    text, settings, annotations = _first_cure(ledger, slot, symptom, daemon, cpus_left)
    who, text = (slot.sandbox.pod.namespace, slot.sandbox.pod.name, slot.name), f"{text}; {symptom.note}".rstrip("; ")
    return Advice(
        *who, symptom.cause, symptom.severity, symptom.evidence, text, settings, annotations, symptom.culprits
    )


def _first_cure(
    ledger: Ledger, slot: Slot, symptom: Symptom, daemon: Daemon, cpus_left: bool
) -> tuple[str, dict[Setting, str], dict[str, str]]:
    """Returns the cure in words, as a rule's settings and as annotations."""
    pod = slot.sandbox.pod
    why_not, will_fetch = "", daemon.has_api and not slot.settings.asks.keys() & PROTECTIONS
    probe = _NEEDS_PROBE * (symptom.cause is Problem.SLOW_START)
    for settings in symptom.candidates:
        words = ", ".join(f"{key}: {text}" for key, text in settings.items())
        if not _obstacle(ledger.plan(slot), settings):
            if daemon.idle:
                return f"{daemon.idle}; {words} is asked for already", {}, {}
            why_not = why_not or f"it has {words} already{probe}"
            continue
        asks = {
            key: vocabulary.whole_cpus_only(
                Ask(text, "a new rule", vocabulary.parse_wish(key, text), by_rule=True), slot.run.container, False, pod
            )
            for key, text in settings.items()
        }
        obstacle = _obstacle(ledger.would_plan(slot, {}, asks), settings, will_fetch)
        if slot.settings.ignored_by:
            obstacle = f"{slot.settings.ignored_by} ignores the container"
        elif not obstacle and Setting.CPUSET in settings and not cpus_left:
            obstacle = "the free CPUs are advised for other containers"
        if obstacle:
            why_not = why_not or f"{words} cannot be given: {obstacle}"
            continue
        if earlier := _earlier_rule(slot, settings):
            return f"{words}, in {earlier} or in one that comes before it, since that sets it now{probe}", {}, {}
        annotations = container_annotations(slot.name, settings)
        allowed = not _obstacle(ledger.would_plan(slot, annotations, {}), settings, will_fetch)
        return words + probe, settings, annotations if allowed else {}
    return f"{symptom.otherwise} ({why_not})" if why_not else symptom.otherwise, {}, {}


def _earlier_rule(slot: Slot, settings: Mapping[Setting, str]) -> str:
    """Returns the rule to which a printed one could lose. A rule that an earlier round has printed is replaced."""
    printed = f".{slot.name}.{annotation_name(next(iter(settings)))}"
    asks = (ask for key, text in settings.items() if (ask := slot.settings.asks.get(key)) and ask.text != text)
    return next((ask.source for ask in asks if ask.by_rule and not ask.source.endswith(printed)), "")
