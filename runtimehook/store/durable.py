"""Stores the records that must survive a reboot."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec
from boltons.fileutils import atomic_save

from runtimehook.model.errors import InvalidValue
from runtimehook.model.records import ConfigRecord, NodeRecord, RulesRecord, decode, encode
from runtimehook.policy.config import Config
from runtimehook.policy.objects import RuleSet, Version
from runtimehook.policy.rules import Labels

_FOLDER = "var/lib/runtimehook"


def _write_atomically(path: Path, data: bytes) -> None:
    """Replaces a file that differs. A missing folder is created, and only its owner may open it."""
    with suppress(OSError):
        if path.read_bytes() == data:
            return
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with atomic_save(str(path), overwrite_part=True) as file:
        file.write(data)


class LastGood:
    """The last good config, so that a typo followed by a reboot takes no setting away."""

    def __init__(self, host_root: Path) -> None:
        self.path = host_root / _FOLDER / "last-good-config.json"

    def load(self) -> bytes | None:
        """Returns the saved config file's bytes, or None if none were saved. Raises OSError and InvalidValue."""
        try:
            return decode(self.path.read_bytes(), ConfigRecord).content
        except FileNotFoundError:
            return None

    def save(self, content: bytes) -> None:
        _write_atomically(self.path, encode(ConfigRecord(1, content)))


class RulesFile:
    """The ResourceRules that were last in force, so that they hold after a reboot with no API server."""

    def __init__(self, host_root: Path) -> None:
        self.path = host_root / _FOLDER / "rules.json"

    def load(self) -> dict[str, bytes]:
        """Returns each rule's spec as JSON, by its name. Raises OSError and InvalidValue."""
        try:
            return {name: bytes(spec) for name, spec in decode(self.path.read_bytes(), RulesRecord).specs.items()}
        except FileNotFoundError:
            return {}

    def added_to(self, config: Config, labels: Labels | None) -> Config:
        """Returns the config as the node's daemon has it, for a command that only reads."""
        specs = {}
        with suppress(OSError, InvalidValue):
            specs = self.load()
        latest = {name: Version.of(name, spec) for name, spec in specs.items()}
        return config.on_node(RuleSet().updated(latest, config, labels).rules, labels)

    def save(self, specs: Mapping[str, bytes]) -> None:
        _write_atomically(self.path, encode(RulesRecord(1, {name: msgspec.Raw(one) for name, one in specs.items()})))


class NodeFile:
    """The node record, which keeps a node group in force while the API server is down."""

    def __init__(self, host_root: Path) -> None:
        self.path = host_root / _FOLDER / "node.json"

    def load(self) -> NodeRecord:
        """Returns the saved record, or an empty one if it is missing or damaged. The API server can replace it."""
        try:
            return decode(self.path.read_bytes(), NodeRecord)
        except (OSError, InvalidValue):
            return NodeRecord(1)

    def save(self, record: NodeRecord) -> None:
        _write_atomically(self.path, encode(record))
