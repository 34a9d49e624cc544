"""`kubectl runtimehook`. It runs `kubectl get`, so every flag, context and credential plugin of kubectl's works."""

import re
import sys
from collections.abc import Callable, Sequence
from functools import wraps
from operator import attrgetter
from pathlib import Path
from typing import Any

import click

from runtimehook import VERSION
from runtimehook.cli import durations, output
from runtimehook.kubectl import listing
from runtimehook.kubectl.reporters import Daemons, Reporters
from runtimehook.kubectl.rows import DAEMON_LABEL, ConfigRow, NodeRow, config_rows, pod_row, stale_row
from runtimehook.model.errors import OperatorError, first_few, printable

_NAMES_SHOWN = 5


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION)
def plugin() -> None:
    """Shows what runtimehook has given, across the cluster.

    Names, and flags such as --context, -n, -l and --field-selector, are passed on to `kubectl get`.
    """


def _daemon_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the two options that find the daemons' pods, and hands them to the command as `daemons`."""

    @click.option("--daemon-namespace", default="kube-system", show_default=True, help="Where the daemons run.")
    @click.option("--daemon-selector", default="=".join(DAEMON_LABEL), show_default=True, help="Their labels.")
    @wraps(command)
    def with_daemons(daemon_namespace: str, daemon_selector: str, **others: Any) -> None:
        command(daemons=Daemons(daemon_namespace, daemon_selector), **others)

    return with_daemons


def _table_command(command: Callable[..., None]) -> click.Command:
    command = click.argument("arguments", nargs=-1, metavar="[NAME | KUBECTL FLAG]...")(_daemon_options(command))
    command = click.option("--no-headers", is_flag=True, help="Leave out the table's first line.")(command)
    forms = click.Choice(["json", "wide"])
    command = click.option("-o", "--output", "form", type=forms, help="The form of output.")(command)
    return plugin.command(context_settings={"ignore_unknown_options": True})(command)


def _node_rows(arguments: Sequence[str], daemons: Daemons) -> list[NodeRow]:
    return list(map(Reporters(arguments, daemons, ()).row, listing.get("nodes", arguments)))


@_table_command
def nodes(form: str | None, no_headers: bool, arguments: tuple[str, ...], daemons: Daemons) -> None:
    """Each node's daemon, its config, and its granted and free exclusive CPUs."""
    rows = _node_rows(arguments, daemons)
    header = ("NAME", "READY", "MODE", "CONFIG", "GROUP", "GRANTED", "FREE", "ADVERTISED", "MESSAGE")

    def cells(row: NodeRow) -> Sequence[object]:
        counts = row.granted_cpus, row.free_cpus, row.advertised_cpus
        ready = "Stale" if row.stale else row.ready
        return row.name, ready, row.mode, row.config_hash, row.node_group, *counts, row.message

    _print(rows, () if no_headers else header, cells, form)


@_table_command
def configs(form: str | None, no_headers: bool, arguments: tuple[str, ...], daemons: Daemons) -> None:
    """Which nodes run which config and node group. `-o wide` names every node."""
    rows = config_rows(_node_rows(arguments, daemons))

    def cells(row: ConfigRow) -> Sequence[object]:
        names = first_few(row.nodes, len(row.nodes) if form == "wide" else _NAMES_SHOWN, ",")
        return row.config_hash, row.node_group, row.mode, f"{row.ready_nodes}/{len(row.nodes)}", names

    _print(rows, () if no_headers else ("CONFIG", "GROUP", "MODE", "READY", "NODES"), cells, form)


@_table_command
def pods(form: str | None, no_headers: bool, arguments: tuple[str, ...], daemons: Daemons) -> None:
    """Each pod that asks for something: what it got, or why not. In all namespaces, unless -n or a name is given."""
    rows = list(filter(None, map(pod_row, listing.get("pods", arguments))))
    placed = {row.node for row in rows if row.node}
    reporters = Reporters(arguments, daemons, placed)
    rows = [stale_row(row, reporters.silence(row.node)) if row.node else row for row in rows]
    rows.sort(key=lambda row: row.applied is True)
    fields = ("namespace", "name", "node", "applied", "reason", "message")
    _print(rows, () if no_headers else [name.upper() for name in fields], attrgetter(*fields), form)
    if placed and reporters.unchecked:
        note = f"This may be stale. Only the Nodes say whether the daemons still report: {reporters.unchecked}"
        click.echo(printable(note), err=True)
    if row := next((row for row in rows if row.reason == "Stale"), None):
        click.echo(
            printable(f"For the next step, run: kubectl runtimehook why -n {row.namespace} {row.name}"), err=True
        )


@_table_command
@click.option("--rules", "as_rules", is_flag=True, help="Print the cures as ResourceRules.")
@click.option(
    "--since", metavar="DURATION", callback=durations.seconds, help="Also list what was held up this recently."
)
def advise(
    form: str | None, no_headers: bool, arguments: tuple[str, ...], daemons: Daemons, as_rules: bool, since: int | None
) -> None:
    """Which workloads are held up, why, and what would cure it. In all namespaces, unless -n or a name is given."""
    from runtimehook.kubectl.advise import advise as print_advice  # The other commands need not import the ledger.

    if as_rules and form:
        raise click.UsageError("give --rules or --output, not both")
    print_advice(arguments, daemons, since, "rules" if as_rules else form, no_headers)


@plugin.command(context_settings={"ignore_unknown_options": True})
@_daemon_options
@click.option("-o", "--output", "form", type=click.Choice(["json"]), help="The form of output.")
@click.argument("arguments", nargs=-1, metavar="POD [KUBECTL FLAG]...")
def why(form: str | None, arguments: tuple[str, ...], daemons: Daemons) -> None:
    """What one pod asked for, got and lacks, what holds it up, and the next step."""
    from runtimehook.kubectl.why import why as print_why

    print_why(arguments, daemons, form == "json")


_PATH = click.Path(path_type=Path, allow_dash=True)


@plugin.command(context_settings={"ignore_unknown_options": True})
@_daemon_options
@click.option("-f", "--filename", "files", type=_PATH, multiple=True, required=True, help="A file, a folder or -.")
@click.option("--config", type=_PATH, metavar="FILE", help="The daemons' config.  [default: their ConfigMap]")
@click.option("-o", "--output", "form", type=click.Choice(["json"]), help="The form of output.")
@click.argument("arguments", nargs=-1, metavar="[KUBECTL FLAG]...")
def diff(
    files: tuple[Path, ...], config: Path | None, form: str | None, arguments: tuple[str, ...], daemons: Daemons
) -> None:
    """Which running containers would gain, lose or change which setting, if these ResourceRules were applied."""
    from runtimehook.kubectl.diff import diff as print_diff

    try:
        print_diff(files, config, arguments, daemons, form == "json")
    except OperatorError as error:
        raise click.ClickException(printable(f"{error} {error.hint}".strip())) from error


@plugin.command(context_settings={"ignore_unknown_options": True})
@click.option(
    "--timeout",
    default="45s",
    show_default=True,
    metavar="DURATION",
    callback=durations.seconds_or_number,
    help="How long to watch for the wait container's end.",
)
@click.argument("arguments", nargs=-1, metavar="POD [KUBECTL FLAG]...")
def release(timeout: int, arguments: tuple[str, ...]) -> None:
    """Let a pod that waits for the daemon start and turn Ready without it."""
    from runtimehook.kubectl.release import release as release_pod

    release_pod(arguments, timeout)


def _print(
    rows: Sequence[Any], header: Sequence[str], cells: Callable[[Any], Sequence[object]], form: str | None
) -> None:
    if form == "json":
        output.print_json({"items": rows})
    elif not rows:
        click.echo("No resources found.", err=True)
    else:
        output.table(header, (["-" if cell is None else str(cell) for cell in cells(row)] for row in rows))


def _as_click_takes(word: str) -> list[str]:
    """click would read kubectl's -nprod as five flags, and takes no value after one that is a switch."""
    if attached := re.fullmatch("(-[flnosv])=?(.+)", word):
        return [attached[1], attached[2]]
    return {"--no-headers=true": ["--no-headers"], "--no-headers=false": []}.get(word, [word])


def main() -> None:
    words = [part for word in sys.argv[1:] for part in _as_click_takes(word)]
    # kubectl's flags may stand before the command too.
    if command := next((word for word in words if word in plugin.commands), None):
        words.insert(0, words.pop(words.index(command)))
    plugin(words, prog_name="kubectl runtimehook")
