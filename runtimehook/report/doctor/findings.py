"""What a check can say, and how it words an edit to containerd's config."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from runtimehook.host.containerd import ContainerdConfig, table_name


class Edit(Struct, frozen=True):
    """Set `key` to `value`, in the file's own syntax, under the header `table`, or at the top if that is empty."""

    file: str
    table: str
    key: str
    value: str


class Finding(Struct):
    id: str
    severity: Literal["error", "warning", "advice"]  # advice needs no action, and does not fail the command
    title: str
    evidence: list[str]
    consequence: str
    fix: list[str | Edit]  # in order


class Unknown(Struct):
    id: str
    reason: str


Results = Iterator[Finding | Unknown]


def containerd_fix(config: ContainerdConfig, *changes: tuple[tuple[str, ...], str, str]) -> list[str | Edit]:
    steps: list[str | Edit] = []
    if not config.template_exists:
        steps.append(f"Copy {config.path}, which is overwritten at each start, to {config.editable}.")
    if not config.content and not config.error:
        steps.append(Edit(config.editable, "", "version", "2"))
    steps += [Edit(config.editable, table_name(table), key, value) for table, key, value in changes]
    if imports := config.get("imports"):
        steps.append(f"Check that no imported file overrides it: {imports}.")
    return [*steps, f"Run `{config.restart}`; pods keep running."]
