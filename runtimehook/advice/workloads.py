"""Gathers the advice for replicas into one row for each workload, with the labels that a rule can match it by."""

import glob
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from msgspec import Struct

from runtimehook.advice.labels import Label, family, fewest, lasting, may_last
from runtimehook.clients.kubernetes.objects import Json, owner_of, runs_once
from runtimehook.model.advice import Culprit, Finding
from runtimehook.model.settings import Setting
from runtimehook.model.workload.pods import is_job

T = TypeVar("T")


class Workload(Struct, eq=False, gc=False):
    namespace: str
    name: str  # KIND/NAME
    family: str  # the same, or what it shares with the owners of its other revisions and runs
    labels: tuple[Label, ...]  # the lasting ones that all its pods share
    is_batch: bool
    others: set[Label] | None = None  # those of any of its pods by which another workload's rule could match that pod
    containers: tuple[str, ...] = ()
    pods: int = 0  # that count as its replicas

    def may_have(self, label: Label) -> bool:
        return label in self.labels or label in (self.others or ())


class WorkloadAdvice(Struct, rename="camel"):
    """The evidence, the cure and the times are those of the replica that suffers most."""

    namespace: str
    workload: str
    container: str
    cause: str
    severity: float
    affected: int
    replicas: int
    pod: str
    evidence: str
    cure: str
    settings: dict[Setting, str]
    annotations: dict[str, str]
    match: Json | None  # None: no rule can match this workload's container alone
    since: str
    until: str | None  # None while it goes on
    culprits: tuple[Culprit, ...] = ()
    name_lasts: bool = True  # False if the workload's next revision or run has another name


class _Group(Struct, gc=False):
    """The replicas of which one container suffers from one cause."""

    worst: Finding
    # A rule reaches every replica, so it is advised only if each suffering replica's node would give it.
    cured: Finding
    by_annotation: bool = True
    count: int = 0


def _rank(one: Finding, workload: Workload | None = None) -> tuple[bool, tuple[int, float], str, str]:
    """A CronJob will run again, so what has held it up is not over."""
    is_over = one.until is not None and not (workload and workload.name.startswith("CronJob/"))
    return is_over, one.rank(bool(workload and workload.is_batch)), one.namespace, one.pod


class _Rivals:
    """Finds the workloads of one namespace that have certain labels, without looking at all the others."""

    def __init__(self, workloads: Iterable[Workload], suffering: Iterable[Workload]) -> None:
        self._having: dict[object, list[Workload]] = {  # by label, and by container name
            mark: [] for one in suffering for mark in (*one.labels, *one.containers)
        }
        for one in workloads:
            for mark in (*one.labels, *(one.others or ()), *one.containers):
                if mark in self._having:
                    self._having[mark].append(one)

    def matching(self, labels: Collection[Label], container: str) -> Iterator[Workload]:
        rarest = min((self._having.get(mark, ()) for mark in (*labels, container)), key=len)
        return (one for one in rarest if container in one.containers and all(map(one.may_have, labels)))


class Workloads:
    """Keeps nothing for each pod and little for each workload, since a cluster has very many."""

    def __init__(self, knows_owners: bool = True) -> None:
        """A node does not know its pods' owners, so it takes pods with the same lasting labels for replicas."""
        self._knows_owners = knows_owners
        self._by_namespace: defaultdict[str, dict[str, Workload]] = defaultdict(dict)
        self._groups: dict[tuple[Workload, str, str, bool], _Group] = {}
        self._values: dict[Any, Any] = {}

    def add(
        self,
        namespace: str,
        name: str,
        labels: Mapping[str, str],
        containers: Iterable[str],
        counts: bool = True,
        own: Collection[str] = (),
        is_batch: bool = False,
    ) -> Workload:
        """Adds one pod of the workload with this name. `own` has the pod's name, its UID and its node."""
        if workload := self._by_namespace[namespace].get(name):
            before = workload.labels
            workload.labels = tuple(one for one in before if labels.get(one[0]) == one[1])
        else:
            before, is_batch = (), is_batch or is_job(labels)
            stem, short = family(name, labels, is_batch), name.partition("/")[2]
            # Without owners, a name that ends in a number is taken for one replica's.
            lasts = stem == name and (self._knows_owners or not re.search(r"-\d+$", short))
            kept = lasting(labels, short if lasts else None, (*own, short))
            shared = tuple(self._shared((self._shared(key), value)) for key, value in kept)
            workload = Workload(self._shared(namespace), name, name if stem == name else stem, shared, is_batch)
            self._by_namespace[namespace][name] = workload
        if others := [one for one in (*before, *labels.items()) if may_last(one[0]) and not workload.may_have(one)]:
            workload.others = workload.others or set()
            workload.others.update(others)
        workload.containers = self._shared(tuple(sorted({*workload.containers, *containers})))
        workload.pods += counts
        return workload

    def add_object(self, pod: Json, counts: bool) -> Workload:
        metadata, spec = pod["metadata"], pod["spec"]
        names = (one["name"] for one in (*spec.get("initContainers", ()), *spec["containers"]))
        own = metadata["name"], metadata.get("uid", ""), spec.get("nodeName", "")
        is_batch = runs_once(spec) or pod.get("status", {}).get("qosClass") == "BestEffort"
        return self.add(
            metadata["namespace"], owner_of(metadata), metadata.get("labels", {}), names, counts, own, is_batch
        )

    def note(self, workload: Workload, finding: Finding) -> None:
        """Adds a finding about one of the workload's pods."""
        key = workload, finding.container, finding.cause, finding.until is None
        group = self._groups.setdefault(key, _Group(finding, finding))
        group.worst = min(group.worst, finding, key=_rank)
        group.cured = min(group.cured, finding, key=lambda one: (bool(one.settings), _rank(one)))
        group.by_annotation &= bool(finding.annotations)
        group.count += 1

    def has(self, workload: Workload, finding: Finding) -> bool:
        """Whether one of the workload's pods still suffers like that."""
        return (workload, finding.container, finding.cause, True) in self._groups

    def rows(self) -> list[WorkloadAdvice]:
        """What goes on comes before what is over, and the worst comes first."""
        suffering = defaultdict(list)
        for workload, *_ in self._groups:
            suffering[workload.namespace].append(workload)
        rivals = {name: _Rivals(self._by_namespace[name].values(), some) for name, some in suffering.items()}
        groups = sorted(self._groups.items(), key=lambda item: _rank(item[1].worst, item[0][0]))
        return [self._row(workload, group, rivals[workload.namespace]) for (workload, *_), group in groups]

    def _shared(self, value: T) -> T:
        """Returns an equal value that is kept already, if there is one."""
        kept: T = self._values.setdefault(value, value)
        return kept

    def _row(self, workload: Workload, group: _Group, rivals: _Rivals) -> WorkloadAdvice:
        worst, cured = group.worst, group.cured
        return WorkloadAdvice(
            workload.namespace,
            workload.name,
            worst.container,
            worst.cause,
            worst.severity,
            group.count,
            max(workload.pods, group.count),
            worst.pod,
            worst.evidence,
            cured.cure,
            cured.settings,
            cured.annotations if group.by_annotation else {},
            self._match(workload, worst.container, rivals),
            worst.since,
            worst.until,
            worst.culprits,
            workload.family == workload.name,
        )

    def _match(self, workload: Workload, container: str, rivals: _Rivals) -> Json | None:
        def is_another(one: Workload) -> bool:
            """A node knows no owners. And an operator can give each revision or run an owner of its own."""
            is_alike = not self._knows_owners or one.family == workload.family
            return one is not workload and not (is_alike and set(one.labels) == set(workload.labels))

        def is_enough(labels: Collection[Label]) -> bool:
            return not any(map(is_another, rivals.matching(labels, container)))

        if not (labels := fewest(workload.labels, workload.family, is_enough)):
            return None
        return {
            "namespaces": [_literal(workload.namespace)],
            "labels": {key: [_literal(value)] for key, value in labels},
            "containers": [_literal(container)],
        }


def _literal(name: str) -> str:
    """A glob for this name. The config takes no comma or space in a glob, and Kubernetes allows none in a name."""
    return re.sub(r"[,\s]", "?", glob.escape(name))
