"""One setting of one container, as every report shows it."""

from msgspec import Struct

from runtimehook.model.records import ContainerRecord
from runtimehook.model.settings import Setting, Value, kernel_text


class SettingRow(Struct, rename="camel"):
    state: str
    asked: str
    wanted: str | None  # as a cgroup v2 file spells it
    source: str
    reason: str
    required: bool


def text_of(value: Value | None) -> str | None:
    return None if value is None else kernel_text(value)


def setting_rows(record: ContainerRecord) -> dict[Setting, SettingRow]:
    return {
        setting: SettingRow(
            outcome.state,
            outcome.asked,
            text_of(record.wanted.get(setting)),
            outcome.source,
            outcome.reason,
            setting in record.required,
        )
        for setting in Setting
        if (outcome := record.outcomes.get(setting))
    }
