"""Every key of the config file. The parser takes its keys from here, and so do the JSON Schema and the reference."""

from collections.abc import Iterator, Mapping
from typing import Any

from runtimehook.model import wishes
from runtimehook.model.settings import Row, annotation_name
from runtimehook.model.workload.pods import Qos
from runtimehook.policy.vocabulary import TERMS

Schema = dict[str, Any]
MOST_GROUPS = 256
_SCALAR = ["string", "number"]


def _key(description: str, kind: str | list[str], default: object = None, **others: object) -> Schema:
    return {"description": description, "type": kind, **others} | ({} if default is None else {"default": default})


def _object(description: str, keys: Mapping[str, Schema], **others: object) -> Schema:
    return _key(description, ["object", "null"], properties=dict(keys), additionalProperties=False, **others)


def _list(description: str, item: Schema, **others: object) -> Schema:
    return _key(description, ["array", "null"], items=item, **others)


def _some(description: str, item: Schema | None = None) -> Schema:
    """Returns the schema of a list that may also be written as one value without the brackets."""
    item = item or {"type": [*_SCALAR, "boolean"]}
    return {"description": description, "anyOf": [item, {"type": "array", "items": item}]}


def _labels(whose: str, more: str = "") -> Schema:
    text = f"Labels of the {whose}, each with one or more globs for its value.{more}"
    return _key(text, ["object", "null"], additionalProperties=_some("Globs for the value."))


def _setting(row: Row) -> Schema:
    if row.parse is wishes.switch:
        return _key(row.values, ["boolean", "string"], enum=[True, False, "true", "false"])
    if row.parse is wishes.isolation:
        return _key(row.values, "string", enum=["pods", "host", "unbalanced"])
    return _some(row.values) if row.unset is None else _key(row.values, _SCALAR)


SETTING_NAME = "|".join(dict.fromkeys(name for key in TERMS for name in (str(key), annotation_name(key))))
MATCH = {
    "namespaces": _some("Globs for the pod's namespace."),
    "labels": _labels("pod"),
    "containers": _some("Globs for the container's name."),
    "qosClasses": _some(
        "The pod's QoS class: `Guaranteed`, `Burstable` or `BestEffort`.", {"enum": list(map(str, Qos))}
    ),
    "priorityClasses": _some("Globs for the pod's priorityClassName. Turns `cluster.watchPods` on."),
    "nodeLabels": _labels("Node object", " The rule holds only on such nodes, as for a canary."),
}
RULE = {
    "name": _key("The rule's name in logs, `status` and metrics. The default is its position, such as `#1`.", _SCALAR),
    "match": _object(
        "The containers that the rule is for. Every key given must match; with none, all containers do.", MATCH
    ),
    **{str(key): _setting(key.row) for key in TERMS},
    "require": _some(
        "The settings without which the container does not start, such as `[cpuset]`.",
        {"type": "string", "pattern": f"^(({SETTING_NAME})(, *|$))+$"},
    ),
    "priority": _key(
        "When too few CPUs are free, a container takes exclusive CPUs from those of a lower priority.", "integer", 0
    ),
    "ignore": _key("Leaves the container as kubelet made it, whatever it asks for.", "boolean", False),
}
ALLOWANCE = {
    "namespaces": _some("Globs for the namespaces that this entry is for. The default is all."),
    "beyondRequest": _key(
        "Lets annotations ask for any value, and not only for what the pod's requests and limits cover.",
        "boolean",
        False,
    ),
    "settings": _some("The settings that annotations may ask for. The default is all."),
}
ELASTIC = {
    "min": _key("The CPUs that the pool keeps under any load, rounded up to whole cores.", "integer", 1, minimum=1),
    "idleBuffer": _key(
        "The CPUs left idle for a sudden load outside the pool: a number, or a percentage of the shared CPUs.",
        _SCALAR,
        "20%",
    ),
}
POOL = {
    "size": _key(
        "The pool's CPUs: a number, or a percentage of the node's. For an elastic pool, this is the maximum.", _SCALAR
    ),
    "fenced": _key("Keeps all containers but its members off the pool's CPUs.", "boolean", False),
    "elastic": _object(
        "Makes the pool follow the load, taking the shared CPUs that other work leaves idle. `{}` uses the defaults.",
        ELASTIC,
    ),
}
CLUSTER = {
    "watchPods": _key(
        "Watch this node's pods, for requests, priority classes and edited annotations.", "boolean", False
    ),
    "advertise": _key(
        "Publish the node resource `runtimehook.io/exclusive-cpus`: `true` in `mode: enforce`, and `always` in "
        "`mode: observe` too. Turns `watchPods` on.",
        ["boolean", "string"],
        False,
        enum=[True, False, "always"],
    ),
    "conditions": _key("Publish the pods' conditions and `RuntimehookReady`. Turns `watchPods` on.", "boolean", False),
}
# What a node group can replace.
NODE = {
    "mode": _key(
        "`enforce` applies the settings. `observe` restores kubelet's values, and only reports what it would do.",
        "string",
        "enforce",
        enum=["enforce", "observe"],
    ),
    "reservedCPUs": _some(
        "CPUs that are never made exclusive, such as `0-1`. The default is kubelet's `reservedSystemCPUs`, or "
        "else the first core."
    ),
    "minSharedCPUs": _key(
        "Exclusive CPUs and fenced pools leave at least this many CPUs to the other containers.",
        "integer",
        1,
        minimum=1,
    ),
    "memoryMinBudget": _key(
        "The most `memoryMin` that all containers get together: a quantity, or a percentage of the node's memory.",
        _SCALAR,
        "80%",
    ),
    "allowAnnotations": _list(
        "What pods may ask for by annotation. Entries add up, and `[]` turns annotations off. By default, "
        "every pod may ask for what its requests and limits cover.",
        _object("", ALLOWANCE),
    ),
    "exclusiveNeedsResource": _key(
        "A pod gets exclusive CPUs by annotation only if it names as many of `runtimehook.io/exclusive-cpus`, so that "
        "a ResourceQuota on that resource binds. Rules are not limited. Turns `cluster.watchPods` on.",
        "boolean",
        False,
    ),
    "repairCgroupParent": _key(
        "Puts new containers inside their pod's cgroup where kubelet and containerd use different cgroup drivers.",
        "boolean",
        False,
    ),
    "koordinator": _key(
        "Also takes settings from Koordinator's labels and annotations. `allowAnnotations` does not limit those.",
        "boolean",
        False,
    ),
    "cluster": _object("What the daemon reads from and publishes to the Kubernetes API.", CLUSTER),
    "pools": _key(
        "Named sets of CPUs, to which `cpuset: pool:NAME` confines containers.",
        ["object", "null"],
        additionalProperties=_object("", POOL, required=["size"]),
    ),
    "rules": _list(
        "Rules give settings to the containers that they match. For each key, the first matching rule that has "
        "it wins. ResourceRule objects come after these, in the order of their names.",
        _object("", RULE),
    ),
}
NODE_MATCH = {
    "labels": _labels("Node object"),
    "names": _some("Globs for the node's name."),
    "minCPUs": _key("The node has at least this many CPUs, online or not.", "integer", minimum=1),
    "maxCPUs": _key("The node has at most this many CPUs.", "integer", minimum=1),
}
GROUP = {
    "name": _key("The group's name in `status`, `explain` and `kubectl runtimehook nodes`.", _SCALAR),
    "match": _object("The nodes in the group. Every key given must match; with none, all nodes do.", NODE_MATCH),
    **{key: {"$ref": f"#/properties/{key}"} for key in NODE},
}
TOP = {
    "version": _key("The version of the config's format.", _SCALAR, 1, enum=[1, "1"]),
    **NODE,
    "nodeGroups": _list(
        "Other values for some nodes. The first group that matches a node replaces the top-level keys that it has, "
        "each as a whole. It can have any but `version` and this one.",
        _object("", GROUP, required=["name"]),
        maxItems=MOST_GROUPS,
    ),
}
SCHEMA = {"$schema": "http://json-schema.org/draft-07/schema#", **_object("runtimehook's config file", TOP)}


def described(keys: Mapping[str, Schema] = TOP, prefix: str = "") -> Iterator[tuple[str, Schema]]:
    """Yields each key's schema with its path, such as `rules[].match.labels`."""
    for name, key in keys.items():
        if "$ref" not in key:
            yield prefix + name, key
            for inner, step in ((key, "."), (key.get("items"), "[]."), (key.get("additionalProperties"), ".NAME.")):
                yield from described(inner.get("properties", {}) if inner else {}, prefix + name + step)
