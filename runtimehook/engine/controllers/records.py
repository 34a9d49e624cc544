"""Writes the daemon's records, its checkpoint on disk, from a thread, so that a slow disk holds up nothing else."""

import asyncio
import logging
import zlib
from collections.abc import Callable
from pathlib import Path

from runtimehook.engine.workqueue import WorkQueue, after, in_slices, within
from runtimehook.model.records import Record, encode
from runtimehook.store.records import RecordStore

log = logging.getLogger(__name__)
# Seconds for which changes are collected. A container's create, start and read-back then share one write, which comes
# after the reply to the call.
_GATHER = 0.1
_LONGEST_WAIT = 0.2


class RecordWriter:
    """Collects changed records and writes them in batches, skipping those whose content is the same."""

    def __init__(self, store: RecordStore) -> None:
        self._store = store
        self._marked: dict[tuple[type[Record], str], Callable[[str], Record | None]] = {}
        # Each record's size and compressed content. A pod's containers repeat each other, so that is much smaller.
        self._contents: dict[Path, tuple[int, bytes]] = {}
        self._unwritten: set[Path] = set()
        self.queue: WorkQueue[None] = WorkQueue("records", self._write, longest_retry=10)

    def mark(self, kind: type[Record], key: str, make: Callable[[str], Record | None]) -> None:
        """Schedules a write.

        `make` is called with the key when the write is due, and returns None to remove the record.
        """
        self._marked[kind, key] = make
        self.queue.add_after(None, _GATHER)

    def discard(self, path: Path) -> None:
        """Schedules a file to be written again if we have a record for that path, and to be removed if we have none."""
        self._unwritten.add(path)
        self.queue.add_after(None, _GATHER)

    async def flush(self) -> None:
        """Writes the pending records now, and waits only briefly if the disk is slow.

        Call this before a grant grows, so that a crash cannot leave that unrecorded.
        """
        if self._marked or self._unwritten:
            self.queue.add(None)
        await within(after(_LONGEST_WAIT), self.queue.settled([None]))

    async def audit(self) -> None:
        """Writes again each record whose file has been deleted or cut short."""
        sizes = {path: size for path, (size, _) in self._contents.items()}
        for path in await asyncio.to_thread(self._store.spoiled, sizes):
            self.discard(path)

    def _encode(self, path: Path, record: Record | None) -> None:
        if record is None:
            self._contents.pop(path, None)
        elif (content := (len(data := encode(record)), zlib.compress(data, 1))) != self._contents.get(path):
            self._contents[path] = content
        else:
            return
        self._unwritten.add(path)

    async def _write(self, _: None) -> bool:
        async for keys in in_slices(self._marked):
            for kind, key in keys:
                self._encode(self._store.path(kind, key), self._marked.pop((kind, key))(key))
        due, self._unwritten = self._unwritten, set()
        batch = {path: zlib.decompress(self._contents[path][1]) if path in self._contents else None for path in due}
        failed = await asyncio.to_thread(self._store.write_all, batch) if batch else {}
        if failed and not self.queue.failing(None):
            log.warning("cannot write records; containers are still served", {"error": next(iter(failed.values()))})
        self._unwritten.update(failed)
        return not failed
