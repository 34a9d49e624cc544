"""Parses YAML into a tree whose entries know their line and key, so that every error can name them.

Scalars stay text: `cpuset: 010` and `app: no` mean what they look like, not what YAML 1.1 makes of them.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

import yaml
from msgspec import Struct
from msgspec.structs import replace

from runtimehook.model.errors import InvalidValue, quote, suggest

MAX_BYTES = 8 * 1024 * 1024
MAX_DEPTH = 64
MAX_VALUES = 500_000  # counted with every alias expanded
MAX_DOCUMENTS = 20_000
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = ("", "~", "null", "Null", "NULL")
_PASTED = {
    rb" *\t": "the line is indented with a tab; use spaces",
    rb"```": "remove the Markdown fence",
    rb"[^#]*\xc2\xa0": "the line has a no-break space; type a plain one",
}
T = TypeVar("T")


class DocumentError(Exception):
    def __init__(self, line: int, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}" if key else problem)
        self.line = line

    def in_file(self, name: object) -> str:
        return f"{name}:{self.line}: {self}"


class Entry(Struct, frozen=True):
    value: "str | list[Entry] | dict[str, Entry] | None"
    line: int
    key: str = ""
    size: int = 1
    quoted: bool = False

    def error(self, problem: str) -> DocumentError:
        return DocumentError(self.line, self.key, problem)

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self.error("has no value" if self.value is None else "expected a single value")
        return self.value

    def parse(self, parser: Callable[[str], T]) -> T:
        try:
            return parser(self.text())
        except InvalidValue as error:
            raise self.error(str(error)) from error

    def items(self) -> list["Entry"]:
        """Returns a list's items. One value written without brackets counts as a list of one."""
        if isinstance(self.value, dict):
            raise self.error("expected a list; start each item with '- '")
        if isinstance(self.value, list):
            return [replace(item, key=f"{self.key}[{index}]") for index, item in enumerate(self.value)]
        return [] if self.value is None else [self]

    def fields(self, known: Collection[str] | None = None) -> dict[str, "Entry"]:
        if not isinstance(self.value, dict | None):
            raise self.error("expected keys and values, as in 'key: value'")
        fields = {}
        for name, entry in (self.value or {}).items():
            shown = name if name.isprintable() and len(name) <= 128 else quote(name)
            fields[name] = replace(entry, key=f"{self.key}.{shown}" if self.key else shown)
            if known is not None and name not in known:
                raise fields[name].error(f"unknown key; {suggest(name, known)}")
        return fields

    def plain(self) -> Any:
        """Returns the value as lists, dicts and text."""
        if isinstance(self.value, dict):
            return {name: one.plain() for name, one in self.value.items()}
        return [one.plain() for one in self.value] if isinstance(self.value, list) else self.value

    def at(self, *names: str) -> "Entry":
        """Returns the entry at a path of keys. If a key is missing, the entry has the value None."""
        entry = self
        for name in names:
            entry = entry.fields().get(name) or Entry(None, entry.line, f"{entry.key}.{name}".lstrip("."))
        return entry


def value_of(fields: Mapping[str, Entry], key: str, parser: Callable[[str], T], default: T) -> T:
    entry = fields.get(key)
    return default if entry is None or entry.value is None else entry.parse(parser)


def stream(data: bytes, strict: bool = True) -> Iterator[Entry]:
    """Yields a file's non-empty documents one by one, so that a fault in one is reported before the next is read.

    Unless it is `strict`, the last of two equal keys counts, as it does for kubectl.
    """
    if len(data) > MAX_BYTES:
        raise DocumentError(1, "", f"the file is larger than {MAX_BYTES // 2**20} MiB")
    builder = _Builder(yaml.parse(data, Loader=_LOADER), strict)
    try:
        if len(data) > 2 * MAX_VALUES:
            _count_values(data)
        yield from (document for document in builder.documents() if document.value is not None)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "; quote values that start with * or %" if "token" in str(error) else ""
        raise _unseen(data, line) or DocumentError(line, "", f"not valid YAML: {error.problem}{hint}") from error
    except yaml.reader.ReaderError as error:
        line = data[: error.position].count(b"\n") + 1
        raise DocumentError(line, "", f"not text ({error.reason}); save the file as UTF-8") from error


def _count_values(data: bytes) -> None:
    """Refuses a document with too many values. Finding that out by building the tree takes several times as long."""
    values = 0
    for event in yaml.parse(data, Loader=_LOADER):
        values = 0 if isinstance(event, yaml.DocumentStartEvent) else values + isinstance(event, yaml.NodeEvent)
        if values > MAX_VALUES:
            raise DocumentError(_line(event), "", f"more than {MAX_VALUES} values in one document")


def _unseen(data: bytes, failed: int) -> DocumentError | None:
    """Looks for a tab, fence or no-break space from pasted text, on the line that failed and the one before it."""
    lines = data.split(b"\n", failed)
    for number in range(max(failed - 1, 1), min(failed, len(lines)) + 1):
        for pattern, problem in _PASTED.items():
            if re.match(pattern, lines[number - 1]):
                return DocumentError(number, "", f"not valid YAML: {problem}")
    return None


def _line(event: yaml.Event) -> int:
    return event.start_mark.line + 1 if event.start_mark else 1


class _Builder:
    def __init__(self, events: Iterator[yaml.Event], strict: bool) -> None:
        self._events, self._strict = events, strict
        self._anchors: dict[str | None, Entry] = {}
        # These count the values in the current document, and the values that aliases stand for in all documents.
        self._values = self._aliased = 0

    def documents(self) -> Iterator[Entry]:
        starts = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
        for count, start in enumerate(starts):
            if count == MAX_DOCUMENTS:
                raise DocumentError(_line(start), "", f"more than {MAX_DOCUMENTS} documents")
            self._anchors, self._values = {}, 0
            yield self._entry(next(self._events), 0)

    def _entry(self, event: yaml.Event, depth: int) -> Entry:
        line, before = _line(event), self._values
        self._values += 1
        if isinstance(event, yaml.ScalarEvent):
            entry = Entry(
                None if not event.style and event.value in _NULLS else event.value, line, quoted=bool(event.style)
            )
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise DocumentError(line, "", f"*{event.anchor} names no anchor; quote a value that starts with *")
            entry = self._anchors[event.anchor]
            self._values, self._aliased = before + entry.size, self._aliased + entry.size
        else:
            assert isinstance(event, yaml.CollectionStartEvent)
            children = []
            while not isinstance(child := next(self._events), yaml.CollectionEndEvent):
                if depth == MAX_DEPTH:
                    raise DocumentError(_line(child), "", f"nested more than {MAX_DEPTH} levels deep")
                children.append(self._entry(child, depth + 1))
            is_list = isinstance(event, yaml.SequenceStartEvent)
            entry = Entry(children if is_list else _mapping(children, self._strict), line, size=self._values - before)
        if self._values > MAX_VALUES or self._aliased > MAX_VALUES:
            raise DocumentError(line, "", f"more than {MAX_VALUES} values once aliases are expanded")
        if event.anchor:
            self._anchors[event.anchor] = entry
        return entry


def _mapping(children: list[Entry], strict: bool) -> dict[str, Entry]:
    merged: dict[str, Entry] = {}
    own: dict[str, Entry] = {}
    for key, value in zip(children[::2], children[1::2], strict=True):
        if key.value is None and not strict:
            continue
        if not isinstance(key.value, str):
            raise key.error("a key must be a name")
        if key.value == "<<":
            for source in value.value if isinstance(value.value, list) else [value]:
                merged = source.fields() | merged
            own = own if strict else own | merged  # In kubectl, a merge overrides the keys before it.
        elif key.value in own and strict:
            raise key.error(f"{quote(key.value)} is repeated; it is first set on line {own[key.value].line}")
        else:
            own[key.value] = Entry(value.value, key.line, size=value.size, quoted=value.quoted)
    return merged | own
