"""The `status` command."""

import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import cycle, islice
from string import ascii_uppercase

import click

from runtimehook.cli import output
from runtimehook.cli.options import Common, common, json_flag
from runtimehook.host.machine import Host
from runtimehook.model.cpuset import CpuSet
from runtimehook.model.errors import OperatorError
from runtimehook.model.quantity import show_bytes
from runtimehook.model.settings import Setting
from runtimehook.report import status as reporting
from runtimehook.report.occupants import Occupants
from runtimehook.report.status import ContainerStatus, DeviceStatus, NumaMap, Status
from runtimehook.store.lock import is_locked
from runtimehook.store.records import RecordStore

_MARKS = {"shared": ".", "reserved": "r", "isolated": "i"}
_NAMED = 5


@click.command()
@click.argument("name", metavar="[NAMESPACE/POD]", required=False)
@json_flag
@common
def status(options: Common, name: str | None, as_json: bool) -> None:
    """Compare what each container should have with what the kernel holds.

    For one pod, also say where each setting comes from and why each rule did or did not match, and what can
    still run or fire on its exclusive CPUs.
    """
    options = options.as_installed()
    running, saved = is_locked(options.state_dir), RecordStore(options.state_dir).load()
    if not saved.used_before:
        raise OperatorError(f"no daemon has kept records in {options.state_dir}", "Start one, or set --state-dir.")
    report = reporting.status(Host(options.host_root), saved, running, name, with_rules=as_json or bool(name))
    if as_json:
        output.print_json(report)
    else:
        _print_daemon(report)
        (_print_pods if name else _print_node)(report)
    sys.exit(not report.fine)


def _print_container_problems(report: Status) -> None:
    for name, cpus in report.undescribed.items():
        kept = f"The daemon keeps CPU {cpus} for it" if cpus else "It holds no exclusive CPUs"
        output.say(f"The runtime lists the container {name}, but cannot describe it. {kept}.")
    for path in report.damaged_records:
        output.say(f"The record {path} is damaged; the daemon rebuilds it.")
    for pod in report.pods:
        for one in (one for one in pod.containers if one.held_back):
            output.say(f"{pod.namespace}/{pod.name}, container {one.name}, is NOT running: {one.held_back}")
        for one in pod.containers if report.mode == "observe" else ():
            if unmet := [key for key, row in one.settings.items() if row.required and row.state == "refused"]:
                why = "; ".join(f"{key}: {one.settings[key].reason}" for key in unmet)
                output.say(f"{pod.namespace}/{pod.name}, container {one.name}, would be held back in enforce: {why}")
    if outside := sum(pod.outside_pod_cgroup for pod in report.pods):
        output.say(f"The containers of {outside} pod(s) are outside their pod's cgroup: run `runtimehook doctor`.")


def _print_daemon(report: Status) -> None:
    state = "running" if report.daemon_running else "NOT running; these are its last records"
    output.say(
        f"Daemon: {report.frontend or 'unknown'}, {state}. "
        f"Mode: {report.mode or '-'}. Config: {report.config_hash or '-'}."
        + (f" Node group: {report.node_group}." if report.node_group else "")
        + (f" ResourceRules: {report.resource_rules}." if report.resource_rules else "")
    )
    if report.config_error:
        output.say(f"The config file is not usable: {report.config_error}")
        if report.config_hash:
            output.say(f"The last good config, {report.config_hash}, is in force.")
    if report.node_group_error:
        output.say(f"The daemon is not ready: {report.node_group_error}.")
    if report.api_error:
        output.say(f"Requests to the Kubernetes API fail: {report.api_error}")
    if report.rules_note:
        output.say(f"Note: {report.rules_note}.")
    for name, why in report.rule_problems.items():
        output.say(f"The ResourceRule {name} is not usable, so {why}")
    _print_container_problems(report)


def _throttled(container: ContainerStatus) -> str:
    periods, throttled = container.periods, container.throttled_periods
    return "-" if throttled is None else f"{throttled}/{periods}" if periods else "never"


def _rows(container: ContainerStatus, detailed: bool) -> Iterator[tuple[str, ...]]:
    for setting, row in container.settings.items():
        notes = [output.why(row) if detailed else row.reason]
        if setting is Setting.CPUSET:
            notes.append(container.waiting_resize)
        if setting is Setting.MEMORY_MIN and row.wanted and container.memory_protected is not None:
            notes.append(f"{show_bytes(container.memory_protected)} in effect")
        values = output.human(setting, row.wanted), output.human(setting, row.kernel)
        asked = [row.asked or "-"] if detailed else []
        yield setting, *asked, *values, row.state, "; ".join(filter(None, notes))


def _print_node(report: Status) -> None:
    rows = []
    for pod in report.pods:
        for container in pod.containers:
            if container.state == "exited" and not (container.exclusive_cpus or container.held_back):
                continue
            who = f"{pod.namespace}/{pod.name}", container.name, _throttled(container)
            note = f"ignored by {container.ignored_by}" if container.ignored_by else "nothing asked"
            rows += [(*who, *row) for row in list(_rows(container, detailed=False)) or [("-", "-", "-", "ok", note)]]
    output.say()
    output.table(("POD", "CONTAINER", "THROTTLED", "SETTING", "WANTED", "KERNEL", "STATE", "NOTE"), rows)
    output.say()
    if any(pool.kind != "open" for pool in report.pools):
        output.table(
            ("POOL", "KIND", "CPUS", "AT MOST"),
            [(p.name, p.kind, p.cpus or "-", p.max_cpus or "-") for p in report.pools],
        )
        output.say()
    if report.borrowed_seconds:
        output.table(("NAMESPACE", "CPU TIME BORROWED"), [(n, f"{s:.0f}s") for n, s in report.borrowed_seconds.items()])
        output.say()
    _print_map(report.cpus)
    _print_devices(report.devices)


def _print_pods(report: Status) -> None:
    for pod in report.pods:
        for container in pod.containers:
            facts = [container.state, f"throttled {_throttled(container)}"]
            if container.late:
                facts.append("set late")
            output.say()
            output.say(
                f"{pod.namespace}/{pod.name} ({pod.qos_class}), container {container.name}: {', '.join(facts)}",
                bold=True,
            )
            if container.settings:
                header = ("SETTING", "ASKED", "WANTED", "KERNEL", "STATE", "SOURCE")
                output.table(header, _rows(container, detailed=True), indent=2)
            else:
                ignored = container.ignored_by
                output.say(f"  ignored by {ignored}" if ignored else "  no rule or annotation asks for anything")
            if container.on_its_cpus:
                _print_occupants(container.exclusive_cpus, container.on_its_cpus)
            output.print_rules(container.rules)
            for warning in container.warnings:
                output.say(f"  warning: {warning}")


def _some(names: Collection[str]) -> str:
    return ", ".join(islice(names, _NAMED)) + (", ..." if len(names) > _NAMED else "")


def _print_devices(devices: list[DeviceStatus]) -> None:
    """Devices that differ only by name share a row, since a network card can offer hundreds."""
    groups = defaultdict(list)
    for one in devices:
        user = one.container or "-", one.exclusive_cpus or "-", one.locality or "-"
        groups[one.numa_nodes or "unknown", one.resource or "-", user].append(one.name)
    if groups:
        output.say()
        rows = [(nodes, resource, _some(names), *user) for (nodes, resource, user), names in sorted(groups.items())]
        output.table(("NUMA", "RESOURCE", "DEVICES", "CONTAINER", "ITS CPUS", "LOCALITY"), rows)


def _print_occupants(cpus: str, found: Occupants) -> None:
    threads = {
        "other user threads": found.user_threads,
        "unbound kernel threads": found.unbound_kernel_threads,
        "per-CPU kernel threads": found.per_cpu_kernel_threads,
    }
    interrupts = {"movable interrupts": found.movable_interrupts, "unmovable interrupts": found.unmovable_interrupts}
    rows = [(kind, str(sum(names.values())), _some(names)) for kind, names in threads.items()]
    rows += [(kind, str(len(names)), _some(names)) for kind, names in interrupts.items()]
    rows.append(("unbound work queues", "yes" if found.work_queues else "no", ""))
    if found.shared_siblings:
        rows.append(("shared sibling threads", "yes", f"CPU {found.shared_siblings}"))
    partition = f" The partition's state is: {found.partition}." if found.partition else ""
    output.say(f"  What can still run or fire on CPU {cpus}, by the kernel's word.{partition}")
    output.table((), rows, indent=4)


def _print_map(nodes: list[NumaMap]) -> None:
    """One word for each core, with a letter for each of its CPUs."""
    letters = cycle(ascii_uppercase)
    marks, owned = defaultdict(lambda: next(letters), _MARKS), defaultdict(list)
    rows = []
    for node in nodes:
        words = ["".join(marks[owner] for owner in core.values()) for core in node.cores]
        rows.append((str(node.node), str(CpuSet.of(cpu for core in node.cores for cpu in core)), " ".join(words)))
        for core in node.cores:
            for cpu, owner in core.items():
                owned[owner].append(cpu)
    output.table(("NUMA", "CPUS", "CORES"), rows)
    output.table((), [(marks[owner], str(CpuSet.of(cpus)), owner) for owner, cpus in owned.items()], indent=2)
