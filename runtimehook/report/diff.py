"""What a change of rules would do to one node's running containers: the daemon's own ledger, before and after."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal

from msgspec import Struct

from runtimehook.manifests.pods import PodSpec
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.node import Core, Kubelet, Node, NumaNode, Topology
from runtimehook.model.settings import Setting, show
from runtimehook.model.workload.pods import State
from runtimehook.plan.cluster.conditions import without_live_counts
from runtimehook.plan.draft import STARTUP_OVER
from runtimehook.plan.entries import Slot
from runtimehook.plan.ledger.ledger import Ledger
from runtimehook.plan.settings.planning import kubelet_values
from runtimehook.policy.config import Config
from runtimehook.policy.resolve import settings_for
from runtimehook.report.explain import as_seen, start_pod

_AT_NEXT_START = "it acts from the container's next start"


class Change(Struct, frozen=True, rename="camel"):
    namespace: str
    pod: str
    container: str
    node: str
    setting: Setting
    # `none` says that a rule asks for the setting, and that the kernel would not show it. The note says why.
    change: Literal["gains", "loses", "changes", "none"]
    before: str | None
    after: str | None
    source: str
    note: str


class _Has(Struct, frozen=True):
    value: str | None = None  # None if the container keeps kubelet's value
    source: str = ""
    asked: str = ""
    why_not: str = ""


def node_like(cpus: int, memory: int, reserved: int) -> Node:
    """The API server knows no topology. That matters for which CPUs a grant gets, and not for whether it gets any."""
    every = CpuSet.of(range(cpus))
    cores = tuple(Core(CpuSet.of([cpu]), 0, 0, 0) for cpu in every)
    topology = Topology(every, every, EMPTY, (NumaNode(0, every, memory),), cores)
    return Node(topology, memory, kubelet=Kubelet(reserved_cpus=CpuSet.of(range(reserved))))


def changes(name: str, node: Node, before: Config, after: Config, pods: Sequence[PodSpec]) -> Iterator[Change]:
    """`pods` are those of the node that ask for something, before or after, with the oldest first."""
    # In observe mode no container is refused, and all of these do run.
    ledger = Ledger(node, before.observing().limits, partial(settings_for, before))
    ledger.recovery.open()
    started = (start_pod(ledger, as_seen(pod, True, number), True) for number, pod in enumerate(pods))
    slots = [slot for pod in started for one, slot, _ in pod if slot and not one.finishes]
    for slot in slots:
        ledger.advance(slot, State.RUNNING)
        ledger.end_startup(slot)
    idle = "" if after.limits.enforce else "only once its node is in mode: enforce"
    had = [_settings(ledger, slot) for slot in slots]
    ledger.configure(node, after.observing().limits, partial(settings_for, after))
    for slot, old in zip(slots, had, strict=True):
        new, pod = _settings(ledger, slot), slot.sandbox.pod
        row = partial(Change, pod.namespace, pod.name, slot.name, name)
        for setting in Setting:
            was, now = old.get(setting, _Has()), new.get(setting, _Has())
            if was.value != now.value:
                how: Literal["gains", "loses", "changes"]
                how = "gains" if was.value is None else "loses" if now.value is None else "changes"
                yield row(setting, how, was.value, now.value, now.source or was.source, now.why_not or idle)
            elif now.why_not and now.asked != was.asked:
                yield row(setting, "none", None, now.asked, now.source, now.why_not)


def _settings(ledger: Ledger, slot: Slot) -> dict[Setting, _Has]:
    plan, usual, found = ledger.plan(slot), kubelet_values(ledger.node, slot), {}
    for key, outcome in plan.outcomes.items():
        value, source, asked = plan.values.get(key), outcome.source, outcome.asked
        if outcome.state != "given":
            starts = outcome.reason == STARTUP_OVER
            found[key] = _Has(None, source, asked, _AT_NEXT_START if starts else without_live_counts(outcome.reason))
        elif key.controller == "cpuset" or value is None:  # Only the node knows which CPUs.
            is_default = asked.lower() in ("", "shared", "pods", "false")
            found[key] = _Has(None if is_default else asked.lower(), source, asked)
        elif key is Setting.MEMORY_OOM_GROUP or value != usual.get(key):
            found[key] = _Has(show(key, value), source, asked)
        else:
            found[key] = _Has(None, source, asked, "kubelet gives it the same value")
    return found
