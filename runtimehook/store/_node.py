"""The node record. It keeps a node group in force while the API server is away, after a reboot too."""

from pathlib import Path

from boltons.fileutils import atomic_save

from runtimehook.model.errors import InvalidValue
from runtimehook.model.records import NodeRecord, decode, encode
from runtimehook.store._last_good import FOLDER


class NodeFile:
    def __init__(self, host_root: Path) -> None:
        self.path = host_root / FOLDER / "node.json"

    def load(self) -> NodeRecord:
        """The API server can replace one that is lost."""
        try:
            return decode(self.path.read_bytes(), NodeRecord)
        except (OSError, InvalidValue):
            return NodeRecord(1)

    def save(self, record: NodeRecord) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with atomic_save(str(self.path), overwrite_part=True) as file:
            file.write(encode(record))
