"""The `advise` command."""

import http.client
from contextlib import closing

import click
import msgspec

from runtimehook.advice.cures import NodeAdvice, without_daemon
from runtimehook.advice.rules import config_text
from runtimehook.advice.workloads import WorkloadAdvice, Workloads
from runtimehook.cli import output
from runtimehook.cli.daemon.http import Address, parse_address
from runtimehook.cli.inspection import with_runtime
from runtimehook.cli.offline import config_for
from runtimehook.cli.options import Common, common, json_flag, option
from runtimehook.host.machine import Host
from runtimehook.model.advice import Finding
from runtimehook.model.workload.pods import Pod, Qos
from runtimehook.store.lock import is_locked
from runtimehook.store.records import RecordStore

_USUAL_ADDRESS = "127.0.0.1:9746"


@click.command()
@option("--metrics-address", metavar="HOST:PORT", help=f"The daemon's.  [default: its unit's, or {_USUAL_ADDRESS}]")
@click.option("--rules", "as_rules", is_flag=True, help="Print the cures as a config.")
@json_flag
@common
def advise(options: Common, metrics_address: str | None, as_rules: bool, as_json: bool) -> None:
    """Say which containers on this node are held up, why, and what would cure it."""
    if as_rules and as_json:
        raise click.UsageError("give --rules or --json, not both")
    address = parse_address(metrics_address or str(options.installed_with("METRICS_ADDRESS") or _USUAL_ADDRESS))
    report, pods = _gather(options.as_installed(), address)
    workloads, added = Workloads(knows_owners=False), {}
    for pod in pods:
        names = [one.container for one in report.advice if one.namespace == pod.namespace]
        added[pod.namespace, pod.name] = workloads.add(
            pod.namespace, f"Pod/{pod.name}", pod.labels, names, own=(pod.uid,), is_batch=pod.qos is Qos.BEST_EFFORT
        )
    for one in report.advice:
        if workload := added.get((one.namespace, one.pod)):
            workloads.note(workload, Finding(**msgspec.structs.asdict(one)))
    if as_json:
        output.print_json(report)
    elif as_rules:
        click.echo(config_text(workloads.rows()), nl=False)
    else:
        _print(report, workloads.rows())


def _gather(options: Common, address: Address | None) -> tuple[NodeAdvice, list[Pod]]:
    if address and is_locked(options.state_dir):
        try:
            # The port serves no labels. The records have them.
            return _ask(address), [one.pod for one in RecordStore(options.state_dir).load().pods.values()]
        except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
            why = f"a daemon runs, but gave no advice on port {address[1]} ({error}); check --metrics-address"
            click.echo(f"warning: {why}", err=True)
    host = Host(options.host_root)
    node = host.node()
    config = config_for(options, node, None, {}, {})
    return with_runtime(options, lambda runtime: without_daemon(host, runtime, config, node))


def _ask(address: Address) -> NodeAdvice:
    host = address[0] or "127.0.0.1"
    # The daemon answers only callers on loopback, also where it listens on another of the node's addresses.
    source = ("::1" if ":" in host else "127.0.0.1", 0)
    with closing(http.client.HTTPConnection(host, address[1], timeout=20, source_address=source)) as connection:
        connection.request("GET", "/advice")
        response = connection.getresponse()
        if response.status != http.client.OK:
            raise http.client.HTTPException(f"it answered {response.status}")
        return msgspec.json.decode(response.read(), type=NodeAdvice)


def _print(report: NodeAdvice, rows: list[WorkloadAdvice]) -> None:
    for row in rows:
        output.say(f"{row.namespace}/{row.pod}, container {row.container}: {row.cause}", bold=True)
        lines = [
            ("evidence", row.evidence),
            *(("likely culprit", str(one)) for one in row.culprits),
            ("cure", row.cure),
        ]
        lines += [("annotation", f'{key}: "{text}"') for key, text in row.annotations.items()]
        if row.settings and not row.annotations:
            lines.append(
                ("rule", "the config lets no annotation ask for this; `runtimehook advise --rules` has a rule")
            )
        output.table((), lines, indent=2)
        output.say()
    suffering = len({(row.namespace, row.pod, row.container) for row in rows})
    waiting = f" There is too little evidence yet for {report.too_new} more." if report.too_new else ""
    output.say(f"{suffering} of {report.judged} container(s) are held up.{waiting}")
    output.warn_not_judged(report.not_judged)
    if not report.daemon:
        output.say("No daemon answered, so this is from the counters since each container's start.")
    if report.mode == "observe" and any(row.settings for row in rows):
        output.say("The mode is observe. A setting takes effect only with mode: enforce.")
