"""The CRD of ResourceRule, and the policy that refuses a mistake in one. `hack/gen-reference` writes them to deploy/.

The API server silently drops a key that a CRD lacks, or a null, unless the client asks for strict validation. A key
dropped from `match` would widen the rule. So the schema keeps both, and the policy refuses them.
"""

import json

from runtimehook.clients.kubernetes.objects import Json
from runtimehook.manifests.chart_schema import NEEDS_UNIT, PATTERNS
from runtimehook.manifests.rules import TOP_KEYS
from runtimehook.model.cluster import RULE_KIND, RULE_RESOURCE
from runtimehook.model.workload.annotations import DOMAIN
from runtimehook.model.workload.pods import Qos
from runtimehook.policy.objects import GLOB, KUBELET_LABEL, NEEDS_MATCH, NO_GLOB, NOT_IN_API, SPEC
from runtimehook.policy.schema import MATCH, Schema

_NAME = f"{RULE_RESOURCE}.{DOMAIN}"
_KEEP = {"x-kubernetes-preserve-unknown-fields": True, "nullable": True}
_NOT_TEXT = (
    "each value in spec.match must be text, or a list of texts that is not empty; "
    "put a number or a word such as `on` in quotes"
)
_SETS_CPUSET = f"{DOMAIN}/sets-cpuset"
_LABELS = ("labels", "nodeLabels")
_COLUMNS = {"Namespaces": "match.namespaces", "Labels": "match.labels", "Cpuset": "cpuset"}
_COLUMNS |= {"Elastic-Quota": "elasticCpuQuota", "Require": "require"}
_WIDE_COLUMNS = {"Containers": "match.containers", "Node-Labels": "match.nodeLabels"}
_WIDE_COLUMNS |= {"Quota": "cpuQuota", "Burst": "cpuBurst", "Memory-Min": "memoryMin"}


def _field(name: str, key: Schema) -> Schema:
    """A CRD cannot give a field two types, so one that takes a number or a list too has none."""
    field: Schema = {"description": key["description"], "nullable": True}
    kinds = key.get("type", "")
    if name == "match":
        field["description"] = "The containers that the rule is for. Every key given must match."
        return field | _KEEP | {"type": "object", "properties": {one: _field(one, MATCH[one]) for one in MATCH}}
    if name in _LABELS:
        return field | {"type": "object", "additionalProperties": _KEEP}
    if "boolean" in kinds or kinds == "integer":
        return field | {"type": "boolean" if "boolean" in kinds else kinds}
    if "enum" in key:
        return field | {"type": "string", "enum": [*key["enum"], None]}
    if name in NEEDS_UNIT:
        return field | {"type": "string", "pattern": PATTERNS[name]}
    return field | _KEEP | ({"pattern": PATTERNS[name]} if name in SPEC else {})


def _columns() -> list[Json]:
    columns: list[Json] = [
        {"name": name, "type": "string", "jsonPath": f".spec.{path}", "priority": int(name in _WIDE_COLUMNS)}
        for name, path in (_COLUMNS | _WIDE_COLUMNS).items()
    ]
    return [*columns, {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}]


def _definition() -> Json:
    spec = {
        "description": "One rule, with the keys of a rule in runtimehook's config. For each key, the first matching "
        "rule that has it wins: the config's rules come first, and then these objects in the order of their names.",
        "type": "object",
        "x-kubernetes-preserve-unknown-fields": True,
        "properties": {name: _field(name, key) for name, key in SPEC.items()},
    }
    whole = {
        "description": "Gives CPU and memory settings to the containers that it matches.",
        "type": "object",
        "x-kubernetes-preserve-unknown-fields": True,
        "required": ["spec"],
        "properties": {"spec": spec},
    }
    version = {"name": "v1", "served": True, "storage": True, "additionalPrinterColumns": _columns()}
    return {
        "group": DOMAIN,
        "scope": "Cluster",
        "names": {"kind": RULE_KIND, "plural": RULE_RESOURCE, "singular": RULE_KIND.lower()},
        "versions": [version | {"schema": {"openAPIV3Schema": whole}}],
    }


def _none(found: str, problem: str) -> Json:
    """Refuses the object unless the CEL list `found` is empty, and names its first item."""
    return {"expression": f"size({found}) == 0", "messageExpression": f"string({found}[0]) + {json.dumps(problem)}"}


def _items(value: str) -> str:
    return f"(type({value}) == list ? {value} : [{value}])"


def _policy() -> Json:
    validations = [{"expression": "size(variables.match) > 0", "message": NEEDS_MATCH}]
    for holder, where, known in (
        ("dyn(object)", "", TOP_KEYS),
        ("variables.spec", "spec.", SPEC),
        ("variables.match", "spec.match.", MATCH),
    ):
        unknown = f"{holder}.filter(key, !(key in {json.dumps(list(known))})).map(key, '{where}' + key)"
        validations.append(_none(unknown, f" is an unknown key; expected one of {', '.join(known)}"))
        empty = f"{holder}.filter(key, {holder}[key] in [dyn(null), dyn({{}})]).map(key, '{where}' + key)"
        validations += [_none(empty, " has no value; give it one, or remove the key")] * bool(where)
    texts = "variables.lists.all(some, size(some) > 0 && some.all(one, type(one) == string))"
    globs = "variables.lists.map(some, some.filter(one, type(one) == string && !({})))"
    globs += ".filter(some, size(some) > 0).map(some, some[0])"
    is_glob = (
        f"one.matches({json.dumps(GLOB)}) && one.findAll(r'\\[[^]]*\\]')"
        ".all(part, part.findAll('.-.').all(range, range.charAt(0) <= range.charAt(2)))"
    )
    classes = json.dumps([str(qos).lower() for qos in Qos])
    named = _items("variables.match.?qosClasses.orValue([])")
    required = _items("variables.spec.?require.orValue([])")
    validations += [
        {
            "expression": texts,
            "message": _NOT_TEXT,
        },
        _none(globs.format(is_glob), f" {NO_GLOB}"),
        _none(
            f"{named}.filter(one, !(string(one).lowerAscii() in {classes}))",
            f" is no QoS class; expected one of {', '.join(Qos)}",
        ),
        _none(
            f"{required}.filter(one, !string(one).matches({json.dumps(PATTERNS['require'])}))",
            " in spec.require is not a setting",
        ),
        _none(
            f"variables.match.?labels.orValue({{}}).filter(key, key.startsWith('{KUBELET_LABEL}'))", f": {NOT_IN_API}"
        ),
    ]
    # The chart keeps this label true, but nothing does after an uninstall. Admission would then pass the rule over.
    is_passed_over = f"object.metadata.?labels[?'{_SETS_CPUSET}'].orValue('') == 'false'"
    message = f"remove the label {_SETS_CPUSET}, because the rule now has a cpuset"
    validations.append({"expression": f"!({is_passed_over} && has(variables.spec.cpuset))", "message": message})
    values = " + ".join(f"variables.match.?{key}.orValue({{}}).transformList(key, one, one)" for key in _LABELS)
    values += f" + variables.match.transformList(key, one, !(key in {json.dumps(_LABELS)}), one)"
    rule = {
        "apiGroups": [DOMAIN],
        "apiVersions": ["*"],
        "operations": ["CREATE", "UPDATE"],
        "resources": [RULE_RESOURCE],
    }
    return {
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": [rule]},
        # The garbage collector must be able to take a finalizer off a rule that was stored without this check.
        "matchConditions": [{"name": "not-being-deleted", "expression": "!has(object.metadata.deletionTimestamp)"}],
        "variables": [
            {"name": "spec", "expression": "dyn(object).spec"},
            {
                "name": "match",
                "expression": "dyn(variables.spec.?match.orValue(null) == null ? {} : variables.spec.match)",
            },
            {"name": "lists", "expression": f"({values}).map(one, {_items('one')})"},
        ],
        "validations": validations,
    }


def objects() -> list[Json]:
    """`helm uninstall` keeps all three, because deleting a CRD deletes its objects."""
    specs = {
        ("admissionregistration.k8s.io/v1", "ValidatingAdmissionPolicy"): _policy(),
        ("admissionregistration.k8s.io/v1", "ValidatingAdmissionPolicyBinding"): {
            "policyName": _NAME,
            "validationActions": ["Deny"],
        },
        ("apiextensions.k8s.io/v1", "CustomResourceDefinition"): _definition(),
    }
    metadata = {
        "name": _NAME,
        "annotations": {"helm.sh/resource-policy": "keep", "argocd.argoproj.io/sync-options": "Delete=false"},
    }
    return [
        {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}
        for (version, kind), spec in specs.items()
    ]
