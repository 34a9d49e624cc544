"""Public Python names. A line is `python MODULE:NAME`, or for a callable `python [async ]MODULE:NAME(PARAMETERS)`.

A name is listed where a public module defines it. It holds for as long as it can be reached there and called in the
same ways, so the code behind it is free to move.
"""

import ast
import enum
import functools
import importlib
import inspect
import re
from collections.abc import Iterator
from inspect import Parameter, Signature
from pathlib import Path

import runtimehook

PACKAGE = Path(runtimehook.__file__).parent
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_PROTOCOLS = re.compile(r"__(a?enter|a?exit|a?iter|call|len|contains|getitem|bool|and|or|sub|add|l[te]|g[te])__")


def _is_public(module: str) -> bool:
    parts = module.split(".")[1:]
    if parts[:1] == ["engine"]:
        return parts[1:] in (["core"], ["calls"])
    return not any(part.startswith("_") for part in parts)


@functools.cache
def _parse(path: str) -> ast.Module:
    return ast.parse(Path(path).read_text())


def _defined(body: list[ast.stmt]) -> Iterator[str]:
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names = (one for one in ast.walk(node) if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store))
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            in_targets = {one for target in targets for one in ast.walk(target)}
            yield from (one.id for one in names if one in in_targets)


@functools.cache
def _own_members(kind: type) -> frozenset[str]:
    """What the class's body defines, and the attributes that its methods set on `self`."""
    if not kind.__module__.startswith("runtimehook."):
        return frozenset()
    body = _parse(inspect.getfile(importlib.import_module(kind.__module__))).body
    names = set()
    for definition in (node for node in body if isinstance(node, ast.ClassDef) and node.name == kind.__name__):
        names.update(_defined(definition.body))
        for node in ast.walk(definition):
            if (
                isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node.value) == "self"
            ):
                names.add(node.attr)
    return frozenset(names)


def _signature(value: object) -> Signature | None:
    """None for data, and for a class that has only a built-in constructor. Defaults are shown as `...`."""
    if not (inspect.isclass(value) or inspect.isroutine(value)) or isinstance(value, enum.EnumType):
        return None
    if isinstance(value, functools.cached_property) or not str(getattr(value, "__module__", "")).startswith(
        "runtimehook"
    ):
        return None
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    return Signature(
        [Parameter(one.name, one.kind, default=one.empty if one.default is one.empty else ...) for one in parameters]
    )


def _line(path: str, value: object) -> str:
    signature = _signature(value)
    text = str(signature).replace("=Ellipsis", "=...") if signature else ""
    return f"python {'async ' * inspect.iscoroutinefunction(value)}{path}{text}"


def lines() -> Iterator[str]:
    for file in PACKAGE.rglob("*.py"):
        name = ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        if not _is_public(name):
            continue
        module = importlib.import_module(name)
        # protoc's modules make their classes at import; the stubs beside them name those classes.
        source = file.with_suffix(".pyi") if name.endswith("_pb2") else file
        for public in (one for one in _defined(_parse(str(source)).body) if not one.startswith("_")):
            value = getattr(module, public)
            yield f"python {name}:{public}" if source != file else _line(f"{name}:{public}", value)
            bases = (base for base in value.__mro__ if _is_public(base.__module__)) if inspect.isclass(value) else ()
            for member in {member for base in bases for member in _own_members(base)}:
                if not member.startswith("_") or _PROTOCOLS.fullmatch(member):
                    yield _line(f"{name}:{public}.{member}", getattr(value, member, None))


def fault(line: str) -> str:
    """Why code that relies on this line would now fail; empty if it would not."""
    match = re.fullmatch(r"python (async )?([\w.]+):(\w+)(?:\.(\w+))?(\(.*\))?", line)
    assert match, f"cannot read the line {line!r}"
    is_async, module, name, member, parameters = match.groups()
    try:
        value = getattr(importlib.import_module(module), name)
        if member:
            on_instances = any(member in _own_members(base) for base in value.__mro__)
            value = getattr(value, member, None) if on_instances else getattr(value, member)
    except (ImportError, AttributeError):
        return "it is gone"
    if not parameters:
        return "it has become a method" if member and inspect.isfunction(value) else ""
    now = _signature(value)
    if now is None or inspect.iscoroutinefunction(value) != bool(is_async) or not accepts(now, parameters):
        return f"it is now {_line(member or name, value).removeprefix('python ')}"
    return ""


def accepts(now: Signature, parameters: str) -> bool:
    """Whether every call that fitted `parameters`, such as `(a, b=...)`, still fits and means the same."""
    before = inspect.signature(eval(f"lambda {parameters[1:-1]}: None")).parameters
    current = list(now.parameters.values())
    kept = set()
    for index, old in enumerate(before.values()):
        if old.kind in _VARIADIC:
            found = [one for one in current if one.kind is old.kind]
        elif old.kind is Parameter.KEYWORD_ONLY:
            found = [one for one in current if one.name == old.name and one.kind is not Parameter.POSITIONAL_ONLY]
        else:
            by_name = old.kind is Parameter.POSITIONAL_OR_KEYWORD and not old.name.startswith("_")
            found = [one for one in current[index : index + 1] if one.kind in _POSITIONAL]
            found = [one for one in found if not by_name or (one.name, one.kind) == (old.name, old.kind)]
        if not found or (old.default is not old.empty and found[0].default is old.empty):
            return False
        kept.add(found[0].name)
    return all(one.name in kept or one.default is not one.empty or one.kind in _VARIADIC for one in current)
