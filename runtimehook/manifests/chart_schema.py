"""The schema of the Helm chart's values. `hack/gen-reference` writes it to values.schema.json.

Helm refuses an upgrade that fails this schema, so it must accept every config that the daemon accepts. The config's own
schema is for editors and has only the usual spellings. This module adds the others, such as "2" and `Observe`.
"""

from runtimehook.model.wishes import FLAGS
from runtimehook.policy import schema, vocabulary
from runtimehook.policy.schema import Schema


def _whole(pattern: str) -> str:
    return rf"(?i)^\s*({pattern})\s*$"


_QUANTITY = r"\+?[0-9.]+([eE][-+]?[0-9]+|\s*([KMGTPE]i|[numkMGTPE])?)"
_PERCENT = r"\+?[0-9.]+\s*%"
# The case matters here: 512m is half a byte.
_MEMORY = rf"^\s*({_QUANTITY.replace('numk', 'nuk')}|{_PERCENT})\s*$"
_GLOB = r"^[^,\s]*$"
# The form of each key's text. Only the daemon and `check-config` check ranges, and one key against another.
PATTERNS = {
    "cpuset": _whole(r"shared|exclusive|pool:.+|[^a-z]+"),
    "cpusetMems": _whole("local|[^a-z]+"),
    "reservedCPUs": _whole("[^a-z]*"),
    "cpuPeriod": _whole(r"\+?[0-9.]+\s*(us|µs|ms|s)"),
    "cpuBurst": _whole(_PERCENT),
    "startupDuration": _whole("[0-9.]+ ?m|([0-9.]+ ?m ?)?[0-9.]+ ?s"),
    "require": rf"^\s*(({schema.SETTING_NAME})\s*(,\s*|$))+$",
    "settings": rf"^\s*({schema.SETTING_NAME}|{vocabulary.REQUIRE})\s*$",
    **dict.fromkeys(("cpuQuota", "startupCpuQuota"), _whole(f"none|{_QUANTITY}")),
    "elasticCpuQuota": _whole(f"{_PERCENT}|{_QUANTITY}"),
    **dict.fromkeys(("memoryMin", "memoryLow", "memoryHigh", "memoryMinBudget"), _MEMORY),
    **dict.fromkeys(("size", "idleBuffer"), _whole(f"[0-9]+|{_PERCENT}")),
    **dict.fromkeys(("namespaces", "containers", "priorityClasses", "names", "labels", "nodeLabels"), _GLOB),
}
NEEDS_UNIT = ("cpuPeriod", "cpuBurst", "startupDuration")
_MAY_BE_EMPTY = ("reservedCPUs", "require", "settings", "minCPUs", "maxCPUs", "name")
_MAY_NOT_BE_NULL = ("allowAnnotations", "elastic")


def _scalar(name: str, key: Schema) -> Schema:
    kinds = key.get("type", "string")
    if kinds in ("boolean", ["boolean", "string"]):
        words = dict.fromkeys([*FLAGS, *(word for word in key.get("enum", ()) if isinstance(word, str))])
        return {"type": ["boolean", "string"], "pattern": _whole("|".join(words))}
    if kinds == "integer":
        return key | {"type": ["integer", "string"], "pattern": _whole("[-+]?[0-9]+")}
    if kinds == "string" and "enum" in key:
        return {"type": ["string"], "pattern": _whole("|".join(key["enum"])), "examples": key["enum"]}
    if name == "version":
        return {"type": ["integer", "string"], "pattern": _whole("1"), "minimum": 1, "maximum": 1}
    if name in ("require", "settings", *NEEDS_UNIT):
        return {"type": ["string"], "pattern": PATTERNS[name]}
    # Helm reads a name or a glob such as `on` as a boolean.
    is_text = PATTERNS.get(name, _GLOB) == _GLOB
    form = {"pattern": PATTERNS[name]} if name in PATTERNS else {}
    return {"type": ["string", "number", "boolean"] if is_text else ["string", "number"], **form}


def _widened(name: str, key: Schema) -> Schema:
    """Returns the schema of the config key `name`, with every spelling that the parser accepts."""
    if "$ref" in key:
        return {"$ref": key["$ref"].replace("#", "#/properties/config")}
    wide = {word: key[word] for word in ("description", "default") if key.get(word, "") != ""}
    if "anyOf" in key:  # One list of types makes Helm print one error, where anyOf prints one for each branch.
        item = _scalar(name, key["anyOf"][0])
        wide |= item | {"type": [*item["type"], "array"], "items": item, "minItems": int(name not in _MAY_BE_EMPTY)}
    elif "items" in key:
        wide = key | {"items": _widened("", key["items"])}
    elif "properties" in key:
        wide = key | {"properties": {inner: _widened(inner, one) for inner, one in key["properties"].items()}}
    elif "additionalProperties" in key:
        wide = key | {"additionalProperties": _widened(name, key["additionalProperties"])}
    else:
        wide |= _scalar(name, key)
    if name in _MAY_NOT_BE_NULL:
        return wide | {"type": wide["type"][0]}
    return wide | {"type": [*wide["type"], "null"]} if "default" in key or name in _MAY_BE_EMPTY else wide


def _value(*kinds: str, **others: object) -> Schema:
    """Returns a value's schema. It may be null, Helm's way to remove it, or missing, as after `--reuse-values`."""
    return {"type": [*kinds, "null"], **others}


def _keys(**keys: Schema) -> Schema:
    return _value("object", properties=keys, additionalProperties=False)


def _items(required: str | None = None, /, **keys: Schema) -> Schema:
    return _value("array", items=_keys(**keys) | {"type": "object"} | ({"required": [required]} if required else {}))


def _choice(*names: str) -> Schema:
    return {"enum": [*names, "", None]}


_TEXT, _SWITCH, _OBJECT = _value("string"), _value("boolean"), _value("object")
_TEXTS = _value("object", additionalProperties=_value("string", "number", "boolean"))
_QUANTITIES = _value("object", additionalProperties=_value("string", "number", pattern=_whole(_QUANTITY)))
_COUNT_OR_PERCENT = _value("integer", "string", pattern="^[0-9]+%$")
VALUES = {
    "config": _widened("", {word: one for word, one in schema.SCHEMA.items() if word != "$schema"}),
    "image": _keys(
        registry=_TEXT,
        repository=_TEXT,
        tag=_value("string", "number"),
        digest=_value("string", pattern="^([a-z0-9]+:[0-9a-f]{32,})?$"),
        pullPolicy=_choice("Always", "IfNotPresent", "Never"),
    ),
    "imagePullSecrets": _items(name=_TEXT),
    "extraHostPaths": _value("array", items={"type": "string", "pattern": "^/"}),
    "startupTaint": _keys(enabled=_SWITCH, key=_value("string", pattern="^[-A-Za-z0-9_./]*$")),
    "mutatingPolicy": _keys(
        enabled=_SWITCH, apiVersion=_choice(*(f"admissionregistration.k8s.io/{one}" for one in ("v1", "v1beta1")))
    ),
    "crd": _keys(create=_SWITCH),
    "admission": _keys(
        enabled=_SWITCH,
        waitImage=_value("string", pattern="^[-A-Za-z0-9_./:@]*$"),
        waitTimeoutSeconds=_value("integer", minimum=0, maximum=86400),
        requiredPlugins=_SWITCH,
        runtimeClasses=_value("array", items={"type": "string"}),
    ),
    "uninstall": _keys(enabled=_SWITCH, timeoutSeconds=_value("integer", minimum=1, maximum=86400)),
    "podMonitor": _keys(
        enabled=_SWITCH,
        additionalLabels=_TEXTS,
        interval=_value("string", pattern="^(0|([0-9]+(y|w|d|h|m|s|ms))*)$"),
        relabelings=_value("array", items={"type": "object"}),
    ),
    "prometheusRule": _keys(enabled=_SWITCH, additionalLabels=_TEXTS, runbookUrl=_TEXT),
    "dashboard": _keys(enabled=_SWITCH, additionalLabels=_TEXTS),
    "serviceAccount": _keys(create=_SWITCH, name=_TEXT, annotations=_TEXTS),
    "rbac": _keys(create=_SWITCH),
    "nameOverride": _TEXT,
    "fullnameOverride": _TEXT,
    "commonLabels": _TEXTS,
    "podLabels": _TEXTS,
    "podAnnotations": _TEXTS,
    "env": _items("name", name=_TEXT, value=_TEXT, valueFrom=_OBJECT),
    "metricsPort": _value("integer", "string", minimum=1, maximum=65535, pattern="^[1-9][0-9]{0,4}$"),
    "priorityClassName": _TEXT,
    "nodeSelector": _value("object", additionalProperties=_TEXT),
    "tolerations": _items(
        key=_TEXT,
        operator=_TEXT,
        value=_TEXT,
        effect=_choice("NoSchedule", "PreferNoSchedule", "NoExecute"),
        tolerationSeconds=_value("integer"),
    ),
    "affinity": _keys(nodeAffinity=_OBJECT, podAffinity=_OBJECT, podAntiAffinity=_OBJECT),
    "updateStrategy": _keys(
        type=_choice("RollingUpdate", "OnDelete"),
        rollingUpdate=_keys(maxUnavailable=_COUNT_OR_PERCENT, maxSurge=_COUNT_OR_PERCENT),
    ),
    "resources": _keys(requests=_QUANTITIES, limits=_QUANTITIES, claims=_value("array")),
    # A parent chart passes these two: its globals, and the usual key for a dependency's condition.
    "global": _OBJECT,
    "enabled": _SWITCH,
}
# Values files keep their YAML anchors under keys such as `x-defaults` and `.labels`. `helm get values` prints
# a heading that YAML reads as a key.
IGNORED_KEY = "^(x-|[._]|(USER-SUPPLIED|COMPUTED) VALUES$)"
SCHEMA = {"$schema": schema.SCHEMA["$schema"], **_keys(**VALUES), "patternProperties": {IGNORED_KEY: {}}}
