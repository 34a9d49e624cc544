"""Tables and JSON for reports. The daemon never imports this."""

import json
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import click
import msgspec
from wcwidth import wcswidth

from runtimehook.model.details import SettingRow
from runtimehook.model.errors import printable
from runtimehook.model.settings import Setting, show

_STYLES: dict[str, dict[str, Any]] = {
    **{word: {"fg": "red"} for word in ("refused", "differs", "error")},
    "warning": {"fg": "yellow"},
    "skipped": {"dim": True},
}


def print_json(report: object) -> None:
    """JSON allows U+009B and U+202E in a string, but a terminal would obey them, so they are escaped too."""

    def escaped(match: re.Match[bytes]) -> bytes:
        return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in match[0].decode()).encode()

    sys.stdout.buffer.write(re.sub(rb"[\x7f-\xff]+", escaped, msgspec.json.format(msgspec.json.encode(report))) + b"\n")


def say(text: str = "", bold: bool = False) -> None:
    click.secho(printable(text), bold=bold or None)


def warn(text: str) -> None:
    click.echo(printable(text), err=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], indent: int = 0) -> None:
    """Aligned and never wrapped, as kubectl prints them, so that a line can be searched and copied."""
    lines = [[printable(cell) for cell in row] for row in ([header, *rows] if header else rows)]
    widths = [max(map(wcswidth, column)) for column in zip_longest(*lines, fillvalue="")]
    for number, line in enumerate(lines):
        cells = (
            _styled(cell, is_header=bool(header) and number == 0) + " " * (width - wcswidth(cell))
            for cell, width in zip(line, widths, strict=False)
        )
        click.echo(" " * indent + "  ".join(cells).rstrip())


def _styled(cell: str, is_header: bool) -> str:
    """click.echo takes the style out again where the output is not a terminal."""
    style: dict[str, Any] | None = {"bold": True} if is_header else _STYLES.get(cell)
    return click.style(cell, **style) if style and not os.environ.get("NO_COLOR") else cell


def human(setting: Setting, text: str | None) -> str:
    """A report's value, with its unit."""
    if text and text in setting.row.words:
        return show(setting, setting.row.words.index(text))
    return show(setting, int(text)) if text and text.isdigit() and setting.controller != "cpuset" else text or "-"


def why(row: SettingRow) -> str:
    return row.source + (" (required)" if row.required else "") + (f": {row.reason}" if row.reason else "")


def print_rules(rules: Mapping[str, str]) -> None:
    """Of thousands of rules, it leaves out those for other namespaces."""
    shown = {name: miss for name, miss in rules.items() if len(rules) <= 50 or not miss.startswith("namespaces")}
    for name, miss in shown.items():
        say(f"  rule {name} does not match on {miss}" if miss else f"  rule {name} matches")
    if len(shown) < len(rules):
        say(f"  {len(rules) - len(shown)} more rules are for other namespaces")


def warn_not_judged(not_judged: Mapping[str, str]) -> None:
    for why in dict.fromkeys(not_judged.values()):
        warn(f"Not judged: {', '.join(cause for cause in not_judged if not_judged[cause] == why)}; {why}.")
