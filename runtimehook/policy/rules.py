"""One rule: what it matches and what it asks. The config file and ResourceRule objects both have rules."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from functools import lru_cache, partial

from msgspec import Struct
from msgspec.structs import replace

from runtimehook.model.errors import InvalidValue, quote
from runtimehook.model.quantity import Percent
from runtimehook.model.records import RuleRecord
from runtimehook.model.settings import PROTECTIONS, Ask, Setting
from runtimehook.model.wishes import Pool, Wish, flag, one_of
from runtimehook.model.workload.pods import Pod, Qos
from runtimehook.policy import schema as keys
from runtimehook.policy import vocabulary
from runtimehook.policy.document import Entry, value_of

Labels = Mapping[str, str]
_WILDCARD = re.compile(r"[*?\[]")
_qos = one_of({str(qos): qos for qos in Qos})


class Globs(Struct, frozen=True):
    patterns: tuple[str, ...]
    regex: re.Pattern[str] | None  # None if all are plain names, as most are. Compiling is most of a rule's cost.

    @staticmethod
    @lru_cache(maxsize=256)  # Thousands of rules repeat a few namespaces and container names.
    def of(*patterns: str) -> "Globs":
        has_wildcard = any(map(_WILDCARD.search, patterns))
        return Globs(patterns, re.compile("|".join(map(fnmatch.translate, patterns))) if has_wildcard else None)

    def __contains__(self, name: str) -> bool:
        return self.regex.match(name) is not None if self.regex else name in self.patterns

    def __str__(self) -> str:
        return ", ".join(self.patterns)


ANY = Globs.of("*")


def label_miss(wanted: Mapping[str, Globs], labels: Labels, whose: str) -> str:
    """Says which label first fails to match, or returns nothing if all do."""
    for key, globs in wanted.items():
        if key not in labels:
            return f"the {whose} has no label {key}"
        if labels[key] not in globs:
            return f"{key} is {quote(labels[key])}, not {globs}"
    return ""


class Match(Struct, frozen=True):
    namespaces: Globs = ANY
    labels: Mapping[str, Globs] = {}
    containers: Globs = ANY
    qos_classes: tuple[Qos, ...] = ()
    priority_classes: Globs | None = None
    node_labels: Mapping[str, Globs] = {}
    node_miss: str = ""  # why `node_labels` leave out the node at hand; see Rule.on_node

    @classmethod
    def of_record(cls, record: RuleRecord) -> "Match":
        labels = {key: Globs.of(*patterns) for key, patterns in record.labels.items()}
        classes = Globs.of(*record.priority_classes) if record.priority_classes else None
        namespaces, containers = Globs.of(*record.namespaces), Globs.of(*record.containers)
        return cls(namespaces, labels, containers, record.qos_classes, classes, node_miss=record.node_miss)

    def miss(self, pod: Pod, container: str | None = None) -> str:
        """Says which key first fails to match and why, or returns nothing if all do. No container means any."""
        if pod.namespace not in self.namespaces:
            return f"namespaces: {quote(pod.namespace)} is not in [{self.namespaces}]"
        if why := label_miss(self.labels, pod.labels, "pod"):
            return f"labels: {why}"
        if container is not None and container not in self.containers:
            return f"containers: {quote(container)} is not in [{self.containers}]"
        if self.qos_classes and pod.qos not in self.qos_classes:
            return f"qosClasses: {pod.qos or 'an unknown class'} is not in [{', '.join(self.qos_classes)}]"
        if self.priority_classes and not pod.priority_class:
            return f"priorityClasses: {'the pod has none' if pod.watched else 'the API server has not told it'}"
        if self.priority_classes and pod.priority_class not in self.priority_classes:
            return f"priorityClasses: {quote(pod.priority_class)} is not in [{self.priority_classes}]"
        return self.node_miss and f"nodeLabels: {self.node_miss}"


class Rule(Struct, frozen=True):
    name: str
    line: int
    match: Match
    asks: Mapping[Setting, Ask]
    require: frozenset[Setting] | None
    ignore: bool | None
    priority: int | None
    is_object: bool = False  # It is a ResourceRule, and not a rule of the config file.

    @property
    def cpus(self) -> Wish | None:
        return self.asks[Setting.CPUSET].wish if Setting.CPUSET in self.asks else None

    @property
    def pool(self) -> str:
        return self.cpus.name if isinstance(self.cpus, Pool) else ""

    def lacks_pool(self, pools: Container[str], labels: Labels | None) -> bool:
        """Whether the rule holds on a node with these labels, and names a pool that the node does not have."""
        return bool(self.pool) and self.pool not in pools and not self.on_node(labels).match.node_miss

    def needs_request(self, setting: Setting) -> bool:
        return setting in self.asks and isinstance(self.asks[setting].wish, Percent)

    def on_node(self, labels: Labels | None) -> "Rule":
        """Returns the rule as it holds on a node with these labels, which are None while they are unknown."""
        if not self.match.node_labels:
            return self
        why = "the node's labels are unknown" if labels is None else label_miss(self.match.node_labels, labels, "node")
        return replace(self, match=replace(self.match, node_miss=why))

    def record(self) -> RuleRecord:
        match = self.match
        return RuleRecord(
            self.name,
            match.namespaces.patterns,
            {key: globs.patterns for key, globs in match.labels.items()},
            match.containers.patterns,
            match.qos_classes,
            match.priority_classes.patterns if match.priority_classes else (),
            match.node_miss,
            self.is_object,
        )


class RuleIndex:
    """Finds the rules that match a pod without trying thousands that name other labels or namespaces."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        # Each rule's position is filed under the one label, or else the namespace, that the fewest rules share so far.
        self._filed: defaultdict[object, list[int]] = defaultdict(list)
        for position, rule in enumerate(rules):
            choices: list[Sequence[object]] = [
                [(key, value) for value in globs.patterns]
                for key, globs in rule.match.labels.items()
                if not globs.regex
            ]
            choices += [] if rule.match.namespaces.regex else [rule.match.namespaces.patterns]
            for mark in min(choices, key=lambda marks: len(self._filed.get(marks[0], ())), default=[None]):
                self._filed[mark].append(position)

    def matching(self, pod: Pod) -> list[Rule]:
        marks = (None, pod.namespace, *pod.labels.items())
        positions = sorted({position for mark in marks for position in self._filed.get(mark, ())})
        return [rule for rule in map(self._rules.__getitem__, positions) if not rule.match.miss(pod)]


def parse_rule(entry: Entry, default_name: str) -> Rule:
    """Raises DocumentError. Whether the rule's pool exists is for the caller to check."""
    fields = entry.fields(keys.RULE)
    name = value_of(fields, "name", str, default_name)
    asks = {}
    for setting in vocabulary.TERMS:
        if value := fields.get(setting):
            if setting.controller == "cpuset":
                value = joined(value)
            wish = value.parse(partial(vocabulary.parse_wish, setting))
            asks[setting] = Ask(value.text().strip(), f"rule {name}", wish, by_rule=True)
    require = None
    if required := fields.get(vocabulary.REQUIRE):
        words = (replace(item, value=word) for item in required.items() for word in item.text().split(","))
        require = frozenset(word.parse(vocabulary.parse_setting) for word in words)
    ignore, priority = value_of(fields, "ignore", flag, None), value_of(fields, "priority", _priority, None)
    return Rule(name, entry.line, _match(entry.at("match")), asks, require, ignore, priority)


def _match(entry: Entry) -> Match:
    fields = entry.fields(keys.MATCH)
    return Match(
        namespaces=globs_of(fields.get("namespaces")),
        labels=labels_of(entry.at("labels")),
        containers=globs_of(fields.get("containers")),
        qos_classes=tuple(item.parse(_qos) for item in _some(fields["qosClasses"])) if "qosClasses" in fields else (),
        priority_classes=globs_of(fields["priorityClasses"]) if "priorityClasses" in fields else None,
        node_labels=labels_of(entry.at("nodeLabels")),
    )


def labels_of(entry: Entry) -> dict[str, Globs]:
    return {key: globs_of(value) for key, value in entry.fields().items()}


def globs_of(entry: Entry | None) -> Globs:
    return ANY if entry is None else Globs.of(*(item.parse(_glob) for item in _some(entry)))


def joined(entry: Entry) -> Entry:
    """Joins a YAML list into one comma-separated value, because people write CPU lists in both ways."""
    if not isinstance(entry.value, list):
        return entry
    return replace(entry, value=",".join(item.text() for item in entry.items()))


def _priority(text: str) -> int:
    if not re.fullmatch("[-+]?[0-9]{1,10}", text.strip()):
        raise InvalidValue(f"{quote(text)} is not a whole number")
    return int(text)


def _some(entry: Entry) -> list[Entry]:
    if items := entry.items():
        return items
    raise entry.error("an empty list matches nothing; remove the key to match everything")


def _glob(text: str) -> str:
    if re.search(r"[,\s]", text):
        raise InvalidValue(f"{quote(text)} can match no name; write several as a list, as in [a, b]")
    return text


def pitfalls(rule: Rule) -> Iterator[str]:
    """Yields each thing in a rule that is valid but probably not what the operator meant."""
    generous = [str(key) for key, ask in rule.asks.items() if vocabulary.may_exceed_request(key, ask.wish)]
    if (rule.priority or 0) > 0:
        generous.append("priority")
    generous_keys = "ignore" if rule.ignore else ", ".join(generous)
    if generous_keys and "*" in rule.match.namespaces.patterns:
        yield (
            f"{generous_keys} can give more than a pod requests, in any namespace, and tenants choose their own "
            "labels and container names; add match.namespaces"
        )
    dependent = [key for key in PROTECTIONS if key in (rule.require or ()) and rule.needs_request(key)]
    if dependent and Qos.BURSTABLE in (rule.match.qos_classes or Qos):
        yield (
            f"{dependent[0]} is required and is a share of the memory request, so a Burstable pod cannot start "
            "without the API server; write a quantity, drop it from require, or match qosClasses: [Guaranteed]"
        )
    if rule.require and rule.match.priority_classes:
        yield (
            "only the API server tells a pod's priority class, so while it is away this rule matches no new pod "
            "and its require does not hold; match on namespaces or labels"
        )
