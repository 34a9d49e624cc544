"""Tables and JSON for reports. The daemon never imports this."""

import sys
from collections.abc import Iterable, Mapping, Sequence

import click
import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from runtimehook.model.errors import printable
from runtimehook.model.settings import Setting, show
from runtimehook.report.rows import SettingRow

_COLOURS = {"refused": "red", "differs": "red", "error": "red", "warning": "yellow", "skipped": "dim"}
_UNWRAPPED = 100_000


def print_json(report: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(report)) + b"\n")


def say(text: str = "", bold: bool = False) -> None:
    click.secho(printable(text), bold=bold or None)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], indent: int = 0) -> None:
    """Aligned and never wrapped, as kubectl prints them, so that a line can be searched and copied."""
    grid = Table(*header, box=None, pad_edge=False, padding=(0, 2, 0, 0), show_header=bool(header))
    for row in rows:
        grid.add_row(*(Text(printable(cell), _COLOURS.get(cell, "")) for cell in row))
    console = Console(width=_UNWRAPPED)
    with console.capture() as captured:
        console.print(grid)
    for line in captured.get().splitlines():
        click.echo(" " * indent + line.rstrip())


def human(setting: Setting, text: str | None) -> str:
    """A report's value, with its unit."""
    if text and text in setting.row.words:
        return show(setting, setting.row.words.index(text))
    return show(setting, int(text)) if text and text.isdigit() and setting.controller != "cpuset" else text or "-"


def why(row: SettingRow) -> str:
    return row.source + (" (required)" if row.required else "") + (f": {row.reason}" if row.reason else "")


def print_rules(rules: Mapping[str, str]) -> None:
    for name, miss in rules.items():
        say(f"  rule {name} does not match on {miss}" if miss else f"  rule {name} matches")
