"""One setting of one container, as every report shows it."""

from msgspec.structs import replace

from runtimehook.model.cgroups import Placement
from runtimehook.model.cpuset import CpuSet
from runtimehook.model.details import SettingRow
from runtimehook.model.node import Node, Topology
from runtimehook.model.records import ContainerRecord
from runtimehook.model.settings import Outcome, Setting, Value, Values, file_text
from runtimehook.plan.settings.cpuset import SHARED_POOL, shared_pool, usable_cpus


def text_of(value: Value | None, setting: Setting) -> str | None:
    return None if value is None else file_text(setting, value)


def with_shared_pool(
    record: ContainerRecord, topology: Topology, placement: Placement | None, closed: CpuSet
) -> ContainerRecord:
    """Adds the cpuset that a container inherits from its pod.

    Its record leaves that out, so that no grant changes it.
    """
    if not (record.follows_pod and closed):
        return record
    cpus = shared_pool(topology, usable_cpus(Node(topology, None), placement), closed)
    outcomes = record.outcomes | {Setting.CPUSET: Outcome("given", SHARED_POOL)}
    return replace(record, wanted=record.wanted | Values(cpuset=cpus), outcomes=outcomes)


def setting_rows(record: ContainerRecord) -> dict[Setting, SettingRow]:
    rows = {
        setting: SettingRow(
            outcome.state,
            outcome.asked,
            text_of(record.wanted.get(setting), setting),
            outcome.source,
            outcome.reason,
            setting in record.required,
        )
        for setting in Setting
        if (outcome := record.outcomes.get(setting))
    }
    if record.ceiling and (row := rows.get(Setting.ELASTIC_CPU_QUOTA)):
        row.wanted, row.reason = str(record.ceiling), f"{row.reason}; {record.borrowing or ''}".removesuffix("; ")
    return rows
