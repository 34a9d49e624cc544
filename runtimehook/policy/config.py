"""Checks the config file, and compiles it into limits and rules."""

import re
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from functools import cached_property
from itertools import chain, islice

from msgspec import Struct, field
from msgspec.structs import replace

from runtimehook.model.cluster import Cluster, NodeIdentity
from runtimehook.model.cpuset import CpuSet
from runtimehook.model.errors import InvalidValue, no_such_pool, quote
from runtimehook.model.quantity import Amount, Percent, parse_memory, parse_percent
from runtimehook.model.records import RuleRecord
from runtimehook.model.settings import Elastic, Limits
from runtimehook.model.wishes import FLAGS, flag, one_of
from runtimehook.policy import document, vocabulary
from runtimehook.policy import schema as keys
from runtimehook.policy.document import DocumentError, Entry, value_of
from runtimehook.policy.rules import (
    ANY,
    Globs,
    Labels,
    Rule,
    RuleIndex,
    globs_of,
    joined,
    label_miss,
    labels_of,
    parse_rule,
    pitfalls,
)

_IDLE_BUFFER: Amount = Percent(Fraction(20))
_DEFAULT_LIMITS = Limits(memory_min_budget=Percent(Fraction(80)))


class NodeMatch(Struct, frozen=True):
    names: Globs
    labels: Mapping[str, Globs]
    cpus: range

    def may_take(self, node: NodeIdentity) -> bool:
        """Whether the node's name and CPU count match. Its labels are not checked."""
        return node.name in self.names and node.cpus in self.cpus

    def takes(self, node: NodeIdentity) -> bool:
        return self.may_take(node) and not label_miss(self.labels, node.labels or {}, "node")


class Allowance(Struct, frozen=True):
    namespaces: Globs = ANY
    keys: frozenset[str] = frozenset(vocabulary.KEYS)
    beyond_request: bool = False


class Config(Struct, frozen=True, dict=True):
    limits: Limits = _DEFAULT_LIMITS
    allowances: tuple[Allowance, ...] = (Allowance(),)
    rules: tuple[Rule, ...] = ()
    koordinator: bool = False
    exclusive_needs_resource: bool = False
    cluster: Cluster = field(default_factory=Cluster)
    # `groups` has each node group's match and complete config. In a group's config, `group` is the group's name.
    groups: tuple[tuple[NodeMatch, "Config"], ...] = ()
    group: str = ""

    def for_node(self, node: NodeIdentity) -> "Config":
        return next((config for match, config in self.groups if match.takes(node)), self)

    def for_group(self, name: str) -> "Config | None":
        return next((config for _, config in self.groups if config.group == name), None)

    def on_node(self, objects: Iterable[Rule], labels: Labels | None) -> "Config":
        """Returns the config with these ResourceRules after its own rules, for a node with these labels."""
        rules = tuple(rule.on_node(labels) for rule in (*self.rules, *objects))
        return replace(self, rules=rules, limits=replace(self.limits, listed_cpus=_listed_cpus(rules)))

    @cached_property
    def index(self) -> RuleIndex:
        return RuleIndex(self.rules)

    def every_rule(self) -> Iterator[Rule]:
        """Yields the rules of the top level, and those of each node group that has its own."""
        return chain(self.rules, *(group.rules for _, group in self.groups if group.rules is not self.rules))

    def depends_on_labels(self, node: NodeIdentity) -> bool:
        return next((bool(match.labels) for match, _ in self.groups if match.may_take(node)), False)

    @cached_property
    def matches_priority(self) -> bool:
        return any(rule.match.priority_classes for rule in self.rules)

    @cached_property
    def label_keys(self) -> frozenset[str]:
        """The pod labels that any rule matches on, in any node group."""
        return frozenset(key for rule in self.every_rule() for key in rule.match.labels)

    @property
    def watches_pods(self) -> bool:
        return self.cluster != Cluster() or self.matches_priority or self.exclusive_needs_resource

    @property
    def advertises(self) -> bool:
        """Whether the Node has the extended resource in this config's mode."""
        return self.cluster.advertise and (self.limits.enforce or self.cluster.advertise_in_observe)

    @property
    def mode(self) -> str:
        return "enforce" if self.limits.enforce else "observe"

    @cached_property
    def rule_records(self) -> tuple[RuleRecord, ...]:
        return tuple(rule.record() for rule in self.rules)

    def observing(self) -> "Config":
        groups = tuple((match, config.observing()) for match, config in self.groups)
        return replace(self, limits=replace(self.limits, enforce=False), groups=groups)


def parse(data: bytes) -> Config:
    """Parses a config file. Raises DocumentError at the first fault."""
    return of_document(only_document(data))


def only_document(data: bytes) -> Entry:
    documents = list(islice(document.stream(data), 2))
    if len(documents) > 1:
        raise documents[1].error("a second document begins here; keep the config in one, without '---' between")
    return documents[0] if documents else Entry(None, 1)


def of_document(whole: Entry) -> Config:
    top = whole.fields(keys.TOP)
    value_of(top, "version", one_of({"1": 1}), 1)
    base = _config(top, Config())
    if "nodeGroups" not in top:
        return base
    if len(items := top["nodeGroups"].items()) > keys.MOST_GROUPS:
        raise top["nodeGroups"].error(f"there are more than {keys.MOST_GROUPS} groups")
    groups: dict[str, tuple[NodeMatch, Config]] = {}
    for item in items:
        fields, name = item.fields(keys.GROUP), item.at("name").text()
        if not name:
            raise item.at("name").error("has no value")
        if name in groups:
            raise item.at("name").error("an earlier group has this name already")
        own = {key: entry for key, entry in top.items() if key != "rules"} | fields
        groups[name] = _node_match(item.at("match")), replace(_config(own, base), group=name)
    return replace(base, groups=tuple(groups.values()))


def _config(top: dict[str, Entry], base: Config) -> Config:
    """Compiles the keys of the top level or of a node group. Without a `rules` key it reuses the rules of `base`."""
    if "reservedCPUs" in top:
        top["reservedCPUs"] = joined(top["reservedCPUs"])
    pools = _pools(top["pools"]) if "pools" in top else {}
    rules = _rules(top["rules"], pools) if "rules" in top else base.rules
    if lost := next((rule.pool for rule in rules if rule.pool and rule.pool not in pools), ""):
        raise top["pools"].error(f"a top-level rule uses the pool {quote(lost)}, and this group leaves it out")
    cluster = top["cluster"].fields(keys.CLUSTER) if "cluster" in top else {}
    limits = Limits(
        enforce=value_of(top, "mode", one_of({"enforce": True, "observe": False}), True),
        reserved_cpus=value_of(top, "reservedCPUs", CpuSet.parse, None),
        min_shared_cpus=value_of(top, "minSharedCPUs", _count, _DEFAULT_LIMITS.min_shared_cpus),
        memory_min_budget=value_of(top, "memoryMinBudget", parse_memory, _DEFAULT_LIMITS.memory_min_budget),
        listed_cpus=_listed_cpus(rules),
        pools=pools,
        repair_cgroup_parent=value_of(top, "repairCgroupParent", flag, False),
        fenced=frozenset(name for name in pools if value_of(top["pools"].at(name).fields(), "fenced", flag, False)),
        elastic={name: one for name, size in pools.items() if (one := _elastic(top["pools"].at(name), size))},
    )
    config = Config(
        limits,
        rules=rules,
        koordinator=value_of(top, "koordinator", flag, False),
        exclusive_needs_resource=value_of(top, "exclusiveNeedsResource", flag, False),
        cluster=_cluster(cluster),
    )
    return replace(config, allowances=_allowances(top["allowAnnotations"])) if "allowAnnotations" in top else config


def _listed_cpus(rules: Iterable[Rule]) -> CpuSet:
    return CpuSet.union(rule.cpus for rule in rules if isinstance(rule.cpus, CpuSet) and not rule.match.node_miss)


def _allowances(entry: Entry) -> tuple[Allowance, ...]:
    if entry.value is None:
        raise entry.error("has no value; write [] to turn annotations off, or remove the key")
    return tuple(map(_allowance, entry.items()))


def _cluster(fields: Mapping[str, Entry]) -> Cluster:
    advertise, in_observe = value_of(fields, "advertise", _advertise, (False, False))
    return Cluster(
        value_of(fields, "watchPods", flag, False), advertise, value_of(fields, "conditions", flag, False), in_observe
    )


def warnings(config: Config) -> list[DocumentError]:
    rules = config.every_rule()
    return [DocumentError(rule.line, f"rule {rule.name}", problem) for rule in rules for problem in pitfalls(rule)]


# Whether the node advertises the resource at all, and whether it does in observe mode too.
_advertise = one_of({word: (value, False) for word, value in FLAGS.items()} | {"always": (True, True)})


def _count(text: str) -> int:
    if not re.fullmatch("0*[1-9][0-9]{0,3}", text.strip()):
        raise InvalidValue(f"{quote(text)} is not a whole number of CPUs from 1 up")
    return int(text)


def _cpus(text: str) -> Amount:
    return parse_percent(text) if "%" in text else _count(text)


def _size(text: str) -> Amount:
    if (size := _cpus(text)) == Percent(Fraction(0)):
        raise InvalidValue("a pool of 0% could run nothing")
    return size


def _pools(entry: Entry) -> dict[str, Amount]:
    sizes = {}
    for name, pool in entry.fields().items():
        size = value_of(pool.fields(keys.POOL), "size", _size, None)
        if size is None:
            raise pool.error("has no size; write one such as {size: 25%} or {size: 4}")
        sizes[name] = size
    return sizes


def _elastic(pool: Entry, size: Amount) -> Elastic | None:
    if (entry := pool.fields().get("elastic")) is None:
        return None
    if entry.value is None:
        raise entry.error("has no value; write {} for the defaults, or remove the key")
    if value_of(pool.fields(), "fenced", flag, False):
        raise entry.error("an elastic pool gives its CPUs to the others, so it cannot be fenced too")
    fields = entry.fields(keys.ELASTIC)
    elastic = Elastic(value_of(fields, "min", _count, 1), value_of(fields, "idleBuffer", _cpus, _IDLE_BUFFER))
    if isinstance(size, int) and elastic.least > size:
        raise fields["min"].error(f"is above the pool's size of {size}")
    return elastic


def _allowance(entry: Entry) -> Allowance:
    fields = entry.fields(keys.ALLOWANCE)
    named = fields.get("settings")
    allowed = (item.parse(vocabulary.parse_key) for item in named.items()) if named else vocabulary.KEYS
    return Allowance(
        globs_of(fields.get("namespaces")), frozenset(allowed), value_of(fields, "beyondRequest", flag, False)
    )


def _node_match(entry: Entry) -> NodeMatch:
    fields = entry.fields(keys.NODE_MATCH)
    cpus = range(value_of(fields, "minCPUs", _count, 1), value_of(fields, "maxCPUs", _count, 9999) + 1)
    if not cpus:
        raise fields["maxCPUs"].error("is below minCPUs, so no node can match")
    return NodeMatch(globs_of(fields.get("names")), labels_of(entry.at("labels")), cpus)


def _rules(entry: Entry, pools: Mapping[str, Amount]) -> tuple[Rule, ...]:
    rules: dict[str, Rule] = {}
    for index, item in enumerate(entry.items()):
        rule = parse_rule(item, f"#{index + 1}")
        if rule.pool and rule.pool not in pools:
            raise item.at("cpuset").error(no_such_pool(rule.pool, pools))
        if rule.name in rules:
            raise item.at("name").error(f"a rule on line {rules[rule.name].line} has this name already")
        rules[rule.name] = rule
    return tuple(rules.values())
