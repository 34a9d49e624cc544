"""Reads the ResourceRule objects in a file, and refuses what the API server would refuse."""

import re
from collections.abc import Iterable

from runtimehook.manifests.objects import Object
from runtimehook.model.cluster import RULE_KIND, RULE_VERSION
from runtimehook.model.errors import quote
from runtimehook.model.workload.annotations import DOMAIN
from runtimehook.policy.objects import MOST_RULES, globs_in, rule_of
from runtimehook.policy.rules import Rule

TOP_KEYS = ("apiVersion", "kind", "metadata", "spec")
_NAME = re.compile(r"(?=.{1,253}$)[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
# kubectl reads YAML 1.1, in which these are booleans and numbers.
_NOT_TEXT = re.compile(
    r"[yYnN]|[yY]es|YES|[nN]o|NO|[oO](n|ff)|ON|OFF|[tT]rue|TRUE|[fF]alse|FALSE"
    r"|[-+]?(0[xX][0-9a-fA-F_]+|0[ob][0-7_]+|(\.[0-9]+|[0-9][0-9_]*(\.[0-9_]*)?)([eE][-+]?[0-9]+)?)"
)


def is_rule(one: Object) -> bool:
    """A misspelt kind or version counts too, so that it is reported and not passed over."""
    version = str(one.entry.at("apiVersion").value) if one.kind else ""
    return version.startswith(DOMAIN) or (one.kind == RULE_KIND and "." not in version)


def rules_among(objects: Iterable[Object]) -> dict[str, Rule]:
    """Returns the ResourceRules by name. Raises DocumentError."""
    rules: dict[str, Rule] = {}
    for entry in (one.entry for one in objects if is_rule(one)):
        entry.fields(TOP_KEYS)
        for key, right in (("apiVersion", RULE_VERSION), ("kind", RULE_KIND)):
            if entry.at(key).value != right:
                raise entry.at(key).error(f"must be {right}")
        name = entry.at("metadata", "name")
        if not _NAME.fullmatch(name.text()):
            raise name.error(f"{quote(name.text())} is no name for an object; use lower case, digits, '-' and '.'")
        if name.text() in rules:
            raise name.error(f"the rule on line {rules[name.text()].line} has this name already")
        if len(rules) == MOST_RULES:
            raise name.error(f"there are more than {MOST_RULES} rules")
        rules[name.text()] = rule_of(name.text(), entry.at("spec"))
        for item in globs_in(entry.at("spec", "match")):
            if not item.quoted and _NOT_TEXT.fullmatch(item.text()):
                raise item.error(f"kubectl would not pass {item.text()} on as text; put it in quotes")
    return rules


def in_order(rules: dict[str, Rule]) -> list[Rule]:
    return [rules[name] for name in sorted(rules)]
