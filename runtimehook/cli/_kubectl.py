"""`kubectl runtimehook`. It runs `kubectl get`, so every flag, context and credential plugin of kubectl's works."""

import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import click

from runtimehook import VERSION
from runtimehook.cli import _listing, output
from runtimehook.report._cluster import node_row, pod_row


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION)
def plugin() -> None:
    """Shows what runtimehook has given, across the cluster.

    Names, and flags such as --context, -n, -l and --field-selector, are passed on to `kubectl get`.
    """


def _table_command(command: Callable[..., None]) -> click.Command:
    command = click.argument("arguments", nargs=-1, metavar="[NAME | KUBECTL FLAG]...")(command)
    command = click.option("--no-headers", is_flag=True, help="Leave out the table's first line.")(command)
    forms = click.Choice(["json", "wide"])
    command = click.option("-o", "--output", "form", type=forms, help="The form of output.")(command)
    return plugin.command(context_settings={"ignore_unknown_options": True})(command)


@_table_command
def nodes(form: str | None, no_headers: bool, arguments: tuple[str, ...]) -> None:
    """Each node's daemon, its config, and its granted and free exclusive CPUs."""
    rows = [node_row(one) for one in _listing.get("nodes", arguments)]
    header = ("NAME", "READY", "MODE", "CONFIG", "GROUP", "GRANTED", "FREE", "ADVERTISED", "MESSAGE")
    counts = ("granted_cpus", "free_cpus", "advertised_cpus")
    fields = ("name", "ready", "mode", "config_hash", "node_group", *counts, "message")
    _print(rows, () if no_headers else header, fields, form)


@_table_command
def pods(form: str | None, no_headers: bool, arguments: tuple[str, ...]) -> None:
    """Each pod that asks for something: what it got, or why not. In all namespaces, unless -n or a name is given."""
    found = _listing.get("pods", arguments)
    rows = sorted(filter(None, map(pod_row, found)), key=lambda row: row.applied is True)
    fields = ("namespace", "name", "node", "applied", "reason", "message")
    _print(rows, () if no_headers else [name.upper() for name in fields], fields, form)


def _print(rows: Sequence[Any], header: Sequence[str], fields: Sequence[str], form: str | None) -> None:
    if form == "json":
        output.print_json({"items": rows})
    elif not rows:
        click.echo("No resources found.", err=True)
    else:
        cells = ([getattr(row, name) for name in fields] for row in rows)
        output.table(header, (["-" if cell is None else str(cell) for cell in row] for row in cells))


def _as_click_takes(word: str) -> list[str]:
    """click would read kubectl's -nprod as five flags, and takes no value after one that is a switch."""
    if attached := re.fullmatch("(-[lnosv])=?(.+)", word):
        return [attached[1], attached[2]]
    return {"--no-headers=true": ["--no-headers"], "--no-headers=false": []}.get(word, [word])


def main() -> None:
    words = [part for word in sys.argv[1:] for part in _as_click_takes(word)]
    # kubectl's flags may stand before the command too.
    if command := next((word for word in words if word in plugin.commands), None):
        words.insert(0, words.pop(words.index(command)))
    plugin(words, prog_name="kubectl runtimehook")
