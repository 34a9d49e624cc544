"""Reads the Kubernetes objects in a file, and finds their pod templates and the mistakes in them."""

import re
import unicodedata
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from runtimehook.model.cluster import APPLIED, POD_CONDITIONS, REQUIRED, RESOURCE
from runtimehook.model.errors import quote
from runtimehook.model.workload.annotations import DOMAIN, split_annotation
from runtimehook.policy import document
from runtimehook.policy.document import DocumentError, Entry

_TEMPLATES = {
    "Pod": (),
    "PodTemplate": ("template",),
    "CronJob": ("spec", "jobTemplate", "spec", "template"),
    **dict.fromkeys(
        ("Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "ReplicationController", "Job"), ("spec", "template")
    ),
}
_OWN_GROUPS = ("", "apps", "batch", "extensions")
_NOT_WRITTEN_BY_USERS = ("status", "metadata.managedFields")


class ManifestWarning(Struct, frozen=True):
    """Something that kubectl accepts, but that does not do what its author meant."""

    warning: DocumentError
    label: str = ""  # the misplaced key if it is a label, since a rule may match on it


class Object(Struct, frozen=True):
    entry: Entry
    kind: str
    # True for Kubernetes' own kinds that run pods. Another group may have a kind of the same name.
    is_workload: bool
    # True for other API groups. Their controllers may copy any part to a pod, as KubeVirt does with annotations.
    is_custom: bool = False

    @property
    def name(self) -> str:
        names = (_child(_child(self.entry, "metadata"), key).value for key in ("name", "generateName"))
        return next((name for name in names if isinstance(name, str) and name), "unnamed")

    def __str__(self) -> str:
        return f"{self.kind} {self.name}" if self.kind else f"the text at line {self.entry.line}"

    def templates(self) -> list[Entry]:
        """Returns the pod templates. In an unknown kind, they are keys that end in `template` and have containers."""
        if self.is_workload:
            return [self.entry.at(*_TEMPLATES[self.kind])]
        return [
            replace(entry, key=f"{path}.{name}".lstrip("."))
            for path, name, entry in _walk(self.entry if self.kind else Entry(None, 0))
            if re.search("(?i)template(spec)?$", name)
            if isinstance(found := _child(_child(entry, "spec"), "containers").value, list) and found
        ]

    def warnings(self, templates: list[Entry]) -> Iterator[ManifestWarning]:
        yield from self._misplaced(templates)
        for path, name, entry in (found for template in templates for found in _walk(template)):
            if isinstance(entry.value, str) and (problem := _misspelling(path, name, entry.value)):
                yield ManifestWarning(DocumentError(entry.line, "", f"in {self}, {problem}"))

    def _misplaced(self, templates: list[Entry]) -> Iterator[ManifestWarning]:
        """Warns of our keys outside a template's annotations, unless the template has the same key and value."""
        right = [_child(_child(one, "metadata"), "annotations") for one in templates]
        places = [f"{one.key}.metadata.annotations".removeprefix(self.entry.key).lstrip(".") for one in templates]
        for path, name, entry in _walk(self.entry):
            in_template = any(f"{path}.".startswith(f"{one.key}.") for one in templates)
            known = in_template if self.is_custom else templates or path.startswith("metadata.")
            if known and split_annotation(name) and all(_child(one, name).value != entry.value for one in right):
                hint = f"move it to {places[0]}" if places else "it counts only as an annotation of a pod"
                problem = f"{quote(name)} does nothing in {path or 'the top level'} of {self}; {hint}"
                yield ManifestWarning(
                    DocumentError(entry.line, "", problem), name if path.lower().endswith("labels") else ""
                )


def _misspelling(path: str, name: str, value: str) -> str:
    """Describes a mistake that the API server would accept in one value of a pod template, or returns ''."""
    if path.endswith(("resources.requests", "resources.limits")):
        # The API server itself prints 1.2Gi as 1288490188800m.
        if name == "memory" and re.fullmatch("[0-9.]{1,9}m", value):
            return f"the memory {quote(value)} means thousandths of a byte; write {value[:-1]}Mi"
        if DOMAIN in name.lower() and name != RESOURCE and not split_annotation(name):
            return f"no node offers {quote(name)}; write {RESOURCE}"
    if name == "conditionType" and DOMAIN in value.lower() and value not in POD_CONDITIONS:
        return (
            f"nobody sets the condition {quote(value)}, so the pod would never be Ready; write {APPLIED} or {REQUIRED}"
        )
    return ""


def read_objects(data: bytes) -> Iterator[Object]:
    """Yields the objects in a YAML or JSON file. Raises DocumentError."""
    for entry in documents(data):
        yield from _objects(entry, "", "")


def documents(data: bytes) -> Iterator[Entry]:
    """Splits a file into documents as kubectl does."""
    data = re.sub(rb"(?m)^\xef\xbb\xbf", b"", data)  # each of several files that were joined may bring a BOM
    data = re.sub(rb"(?m)^---#", b"--- #", data)  # a separator to kubectl, though not to YAML
    if data.lstrip().startswith(b"{"):
        # JSON objects one after another, as jq prints them. Line numbers stay where each begins on a new line.
        data = re.sub(rb'(?<=\})\s*(?=\{\s*"\w+"\s*:)', lambda gap: b"\n" * (gap[0].count(b"\n") or 1) + b"--- ", data)
        # JSON allows these surrogates and control characters, and YAML does not. No value that we read can have them.
        data = re.sub(rb"(?<=\\u)[dD][89a-fA-F]|\xc2[\x80-\x9f]", b"25", data)
    return document.stream(data, strict=False)


def _objects(entry: Entry, kind: str, version: str) -> Iterator[Object]:
    """Yields a document's object, or each item of a list. The items of a PodList need not state their kind."""
    if not isinstance(entry.value, dict) or not (
        kind or entry.value.keys() & {"kind", "apiVersion", "metadata", "spec"}
    ):
        yield Object(entry, "", False)  # such as the lines that helm prints when it pulls a chart
        return
    stated = entry.at("kind")
    kind = kind if kind and stated.value is None else stated.text()
    version = str(entry.at("apiVersion").value or version)
    if kind.endswith("List") and "items" in entry.value:
        for item in entry.at("items").items():
            yield from _objects(item, kind.removesuffix("List"), version)
        return
    is_own = version.rpartition("/")[0] in _OWN_GROUPS
    for known in _TEMPLATES if is_own else ():
        if kind != known and unicodedata.normalize("NFKC", kind).lower().rstrip(".") == known.lower():
            raise stated.error(f"{quote(kind)} is no kind; did you mean {known!r}?")
    yield Object(entry, kind, is_own and kind in _TEMPLATES, is_custom=not is_own)


def _child(entry: Entry, name: str) -> Entry:
    """Returns the entry under a key, or an empty one. Unlike `Entry.at`, it accepts an entry that is not a mapping."""
    found = entry.value.get(name) if isinstance(entry.value, dict) else None
    return found or Entry(None, entry.line)


def _walk(entry: Entry, path: str = "") -> Iterator[tuple[str, str, Entry]]:
    """Yields every key at any depth, as the path to its mapping, its name and its value."""
    if isinstance(entry.value, list):
        for index, item in enumerate(entry.value):
            yield from _walk(item, f"{path}[{index}]")
    elif isinstance(entry.value, dict) and path not in _NOT_WRITTEN_BY_USERS:
        for name, child in entry.value.items():
            yield path, name, child
            if not isinstance(child.value, str):
                yield from _walk(child, f"{path}.{name[:128]}" if path else name[:128])
