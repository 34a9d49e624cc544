"""ResourceRule objects: checks a spec, and chooses which version of each is in force."""

import re
from collections.abc import Mapping
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from runtimehook.model.errors import no_such_pool, quote
from runtimehook.policy import document, schema
from runtimehook.policy.config import Config
from runtimehook.policy.document import DocumentError, Entry
from runtimehook.policy.rules import Labels, Rule, parse_rule

MOST_RULES = 5000
SPEC = {key: one for key, one in schema.RULE.items() if key != "name"}
# The admission policy turns a glob into a regular expression, which is exact only for these. Names have no other
# characters anyway.
GLOB = r"^([-A-Za-z0-9_.*?]|\[!?([A-Za-z0-9](-[A-Za-z0-9])?)+\])*$"
KUBELET_LABEL = "io.kubernetes.pod."
# The API server refuses a ResourceRule with the same words.
NEEDS_MATCH = 'a ResourceRule must match on something; for the whole fleet, write namespaces: ["*"]'
NO_GLOB = "is no glob for a name; write several as a list, and a range as [a-z]"
NOT_IN_API = "kubelet adds this label for the runtime only, so admission cannot see it"


class Version(Struct, frozen=True):
    """One version of a ResourceRule's spec, as JSON, with its rule or with the reason why it has none."""

    spec: bytes
    rule: Rule | None
    error: str = ""

    @classmethod
    def of(cls, name: str, spec: bytes) -> "Version":
        try:
            return cls(spec, rule_of(name, replace(next(document.stream(spec), Entry(None, 1)), key="spec")))
        except DocumentError as error:
            return cls(spec, None, str(error))


class RuleSet(Struct, frozen=True):
    """The ResourceRules that are in force on one node, in the order of their names."""

    versions: Mapping[str, Version] = {}
    problems: Mapping[str, str] = {}  # by name: why the latest version is not in force

    @property
    def rules(self) -> list[Rule]:
        return [one.rule for one in self.versions.values() if one.rule]

    def updated(self, latest: Mapping[str, Version], config: Config, labels: Labels | None) -> "RuleSet":
        """Takes the latest version of each rule that this node can use, and otherwise keeps the one in force."""

        def fault(version: Version) -> str:
            if (rule := version.rule) and rule.lacks_pool(config.limits.pools, labels):
                return f"spec.cpuset: {no_such_pool(rule.pool, config.limits.pools)}"
            return version.error

        versions, problems = dict[str, Version](), {}
        # Past the limit it is the new rules that are left out, whatever their names.
        for name in sorted(latest, key=lambda name: (name not in self.versions, name)):
            if len(versions) == MOST_RULES:
                problems[name] = f"it is skipped: a node takes at most {MOST_RULES} ResourceRules"
            elif not (why := fault(latest[name])):
                versions[name] = latest[name]
            elif name in self.versions and not fault(self.versions[name]):
                versions[name], problems[name] = self.versions[name], f"its last good version stays in force: {why}"
            else:
                problems[name] = f"it is skipped: {why}"
        return RuleSet(dict(sorted(versions.items())), problems)

    @property
    def summary(self) -> str:
        """Gives the first problem and the number of others, or nothing if there is none."""
        more = f" ({len(self.problems) - 1} more cannot be used)" * (len(self.problems) > 1)
        return "".join(f"ResourceRule {name}: {why}{more}" for name, why in islice(self.problems.items(), 1))


def rule_of(name: str, spec: Entry) -> Rule:
    """Raises DocumentError. It is stricter than the config's parser where a slip would widen the rule."""
    fields, match = spec.fields(SPEC), spec.at("match")
    if not match.fields():
        raise match.error(NEEDS_MATCH)
    for entry in (*fields.values(), *match.fields().values()):
        if entry.value in (None, {}):
            raise entry.error("has no value; give it one, or remove the key")
    rule = replace(parse_rule(spec, name), is_object=True)
    for key, entry in match.at("labels").fields().items():
        if key.startswith(KUBELET_LABEL):
            raise entry.error(NOT_IN_API)
    for item in globs_in(match):
        ranges = (pair for part in re.findall(r"\[.*?\]", item.text()) for pair in re.findall("(.)-(.)", part))
        if not re.fullmatch(GLOB, item.text()) or any(low > high for low, high in ranges):
            raise item.error(f"{quote(item.text())} {NO_GLOB}")
    return rule


def globs_in(match: Entry) -> list[Entry]:
    values = (one.fields().values() if isinstance(one.value, dict) else [one] for one in match.fields().values())
    return [item for some in values for one in some for item in one.items()]
