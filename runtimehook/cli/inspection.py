"""The commands that look at a node."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from typing import TypeVar

import click

from runtimehook.cli import output
from runtimehook.cli.options import Common, common, json_flag
from runtimehook.clients.cri import Runtime, RuntimeFailure
from runtimehook.clients.endpoint import dial
from runtimehook.host.machine import Host
from runtimehook.model.errors import OperatorError
from runtimehook.report import resolve as resolving
from runtimehook.report.doctor import Diagnosis, diagnose
from runtimehook.report.doctor.facts import gather
from runtimehook.report.doctor.findings import Edit

T = TypeVar("T")


def with_runtime(options: Common, work: Callable[[Runtime], Awaitable[T]]) -> T:
    async def connected() -> T:
        async with dial(options.runtime) as channel:
            return await work(Runtime(channel, timeout=20))

    try:
        return asyncio.run(connected())
    except RuntimeFailure as error:
        raise OperatorError(
            f"the runtime at {options.runtime} did not answer ({error})",
            "Run as root, check that containerd is up, or set --runtime-endpoint.",
        ) from error


@click.command()
@click.argument("name", metavar="NAME_OR_ID")
@json_flag
@common
def resolve(options: Common, name: str, as_json: bool) -> None:
    """Print the actual cgroup of a pod or container.

    Takes [NAMESPACE/]POD[/CONTAINER], a container's name, or the start of an id.
    """
    options = options.as_installed()
    report = with_runtime(options, lambda runtime: resolving.resolve(Host(options.host_root), runtime, name))
    if as_json:
        output.print_json(report)
        return
    rows = []
    for member in report.members:
        by_path: dict[str, list[str]] = {}
        for controller, path in sorted((member.cgroup or {}).items()):
            by_path.setdefault(path, []).append(controller)
        who = (f"{member.namespace}/{member.pod}", member.container or "(sandbox)", member.id[:13])
        rows += [(*who, ",".join(names), path) for path, names in by_path.items()] or [(*who, "-", member.note)]
    output.table(("POD", "CONTAINER", "ID", "CONTROLLERS", "CGROUP"), rows)
    if report.parent and report.asked_parent and not report.inside_pod:
        output.say(f"\nThis is outside the pod's cgroup, {report.asked_parent}, so the pod's limits do not cover it.")


@click.command()
@json_flag
@common
def doctor(options: Common, as_json: bool) -> None:
    """Say what is wrong with this node, the evidence, and the fix."""
    options, host = options.as_installed(), Host(options.host_root)
    facts = with_runtime(options, lambda cri: gather(host, cri, options.runtime, options.config, options.state_dir))
    report = diagnose(facts)
    (output.print_json if as_json else _print_diagnosis)(report)
    sys.exit(bool(report.problems))


def _print_diagnosis(report: Diagnosis) -> None:
    output.table((), report.node.items())
    for finding in report.findings:
        output.say()
        output.say(f"{finding.severity}: {finding.title} [{finding.id}]", bold=True)
        sections = {
            "evidence": finding.evidence,
            "effect": [finding.consequence],
            "fix": [line for step in finding.fix for line in _step_lines(step)],
        }
        rows = [(name * (n == 0), line) for name, lines in sections.items() for n, line in enumerate(lines)]
        output.table((), rows, indent=2)
    output.say()
    for unknown in report.unknown:
        output.say(f"unknown: {unknown.reason}")
    output.say(f"{report.problems} problem(s) found." if report.problems else "No problem found.")


def _step_lines(step: str | Edit) -> list[str]:
    if isinstance(step, str):
        return [step]
    if step.old:
        action = f"change `{step.old}` to `{step.new}`" if step.new else f"remove `{step.old}`"
        return [f"In {step.file}, {action}."]
    top, _, gate = step.key.partition(".")
    if ".toml" in step.file:
        lines = [step.table, f"  {step.key} = {step.value}"] if step.table else [f"{step.key} = {step.value}"]
    elif step.syntax == "json":
        value = step.value if step.value in ("false", "null", "0.9") else f'"{step.value}"'
        lines = [f'"{top}": {{"{gate}": {value}}}' if gate else f'"{top}": {value}']
    else:
        lines = [f"{top}:", f"  {gate}: {step.value}"] if gate else [f"{top}: {step.value}"]
    return [f"In {step.file}, set:", *(f"  {line}" for line in lines)]
