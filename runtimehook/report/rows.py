"""One setting of one container, as every report shows it."""

from msgspec import Struct

from runtimehook.model.records import ContainerRecord
from runtimehook.model.settings import Setting, Value, file_text


class SettingRow(Struct, rename="camel"):
    state: str
    asked: str
    wanted: str | None  # as a cgroup v2 file spells it
    source: str
    reason: str
    required: bool


def text_of(value: Value | None, setting: Setting = Setting.CPUSET) -> str | None:
    return None if value is None else file_text(setting, value)


def setting_rows(record: ContainerRecord) -> dict[Setting, SettingRow]:
    return {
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
