"""Keeps a local copy of some API objects. The copy stays as it is while the API server is unreachable."""

import asyncio
import logging
import random
from collections.abc import Callable
from contextlib import aclosing
from typing import Any, Generic, TypeVar

from runtimehook.clients.kubernetes.api import BOOKMARK, EXPIRED, LISTED, Api
from runtimehook.clients.kubernetes.failures import ApiFailure
from runtimehook.clients.kubernetes.objects import Json
from runtimehook.clients.kubernetes.session import SHORT_WATCH
from runtimehook.engine.guard import guard
from runtimehook.model.cluster import ApiCause

log = logging.getLogger(__name__)
T = TypeVar("T")
# These are the back-off times of client-go's reflector, in seconds. The delay returns to its first value after `_CALM`
# seconds without a retry.
_FIRST_RETRY, _LONGEST_RETRY, _CALM = 0.8, 30.0, 120.0


class Watch(Generic[T]):
    """Lists and then watches one kind of object, like client-go's reflector, and tells its listeners of each change."""

    def __init__(self, api: Api, kind: str, key: Callable[[Json], str], convert: Callable[[Json], T]) -> None:
        self._api, self._kind, self._key, self._convert = api, kind, key, convert
        self.objects: dict[str, T] = {}
        # Each listener is called with the key of an object that has changed or gone, or with "" when `current` or
        # `error` has changed.
        self.listeners: list[Callable[[str], None]] = []
        self.current = False  # True if the objects have been listed and the watch has not broken since.
        self.error, self.code = "", 0  # The code is the HTTP status of the failure, if it had one.
        self._version = ""  # The resource version from which to watch. If it is empty, the next attempt lists first.
        self._newest = "0"  # The newest version seen. A list must not be older, or the copy would go back in time.
        self._listed: set[str] = set()
        self._fields: dict[str, str] = {}
        self._task: asyncio.Task[None] | None = None
        self._news = asyncio.Event()

    @property
    def running(self) -> bool:
        return self._task is not None

    def start(self, fields: dict[str, str]) -> None:
        self._fields = fields
        self._task = self._task or asyncio.create_task(self._run(fields))

    async def stop(self) -> None:
        if task := self._task:
            self._task, self.current, self.error = None, False, ""
            task.cancel()
            await asyncio.wait([task])
            self.objects, self._version, self._newest = {}, "", "0"

    async def relist(self) -> None:
        """Lists the objects again, so that each is converted anew."""
        if task := self._task:
            task.cancel()
            await asyncio.wait([task])
            if self._task is task:
                self._version, self._task = "", asyncio.create_task(self._run(self._fields))

    async def wait_for(self, key: str = "") -> None:
        """Waits until the list is current and has `key`, if one is given, or the watch fails. Give it a deadline."""
        while self.running and not self.error and not (self.current and (not key or key in self.objects)):
            await self._news.wait()

    def assume(self, key: str, before: T, patched: T) -> None:
        """Puts our own patch into the copy before its event arrives, so that the patch is not sent twice."""
        if self.objects.get(key) is before:
            self.objects[key] = patched

    async def _run(self, fields: dict[str, str]) -> None:
        clock = asyncio.get_running_loop().time
        delay, last_pause = _FIRST_RETRY, clock()
        while True:
            with guard({"in": f"{self._kind} watch"}):
                if await self._follow(fields):
                    continue
            if clock() - last_pause > _CALM:
                delay = _FIRST_RETRY
            last_pause = clock()
            # The jitter keeps a cluster's nodes from all reconnecting at once.
            await asyncio.sleep(delay * random.uniform(1, 2))
            delay = min(delay * 2, _LONGEST_RETRY)

    async def _follow(self, fields: dict[str, str]) -> bool:
        """Runs one watch, after a list if one is needed.

        Returns True if it ended normally and can be renewed at once.
        """
        clock = asyncio.get_running_loop().time
        began, self._listed = clock(), set()
        try:
            events: Any = self._api.follow(self._kind, fields, self._version, self._newest)
            async with aclosing(events):
                async for event, found in events:
                    self._take(event, found)
        except ApiFailure as error:
            if not self.error and not self._api.health.excuse(f"{self._kind.lower()}s", error.code):
                log.warning(f"the {self._kind} watch has broken; retrying", {"error": error})
            # The next attempt lists, because only a list shows when the copy has caught up. But a server that is
            # throttling us should not be asked for one, so then the watch resumes.
            if error.cause is not ApiCause.THROTTLED:
                self._version = ""
            self._set_state(False, str(error), error.code)
            return False
        return self.current and clock() - began > SHORT_WATCH

    def _take(self, event: str, found: Json) -> None:
        if event == EXPIRED:
            # The server could not serve the list at that version, so the next list asks for the latest.
            if not self._version:
                self._newest = ""
            self._version = ""
            self._set_state(False, self.error)
            return
        if event == LISTED:
            for key in self.objects.keys() - self._listed:
                del self.objects[key]
                self._tell(key)
        if event in (LISTED, BOOKMARK):
            self._set_state(True, "")
        else:
            with guard({"in": f"{self._kind} watch", "name": found["metadata"].get("name")}):
                self._keep(self._key(found), None if event == "DELETED" else self._convert(found))
        # The objects within a list are not ordered by version, so only the end of the list sets it.
        if self._version or event == LISTED:
            self._version = self._newest = found["metadata"]["resourceVersion"]

    def _set_state(self, current: bool, error: str, code: int = 0) -> None:
        if (current, error) != (self.current, self.error):
            self.current, self.error, self.code = current, error, code
            self._tell("")

    def _keep(self, key: str, value: T | None) -> None:
        if not self._version:
            self._listed.add(key)
        if value != self.objects.get(key):
            if value is None:
                del self.objects[key]
            else:
                self.objects[key] = value
            self._tell(key)

    def _tell(self, key: str) -> None:
        self._news.set()
        self._news = asyncio.Event()
        for listener in self.listeners:
            with guard({"in": f"{self._kind} watch"}):
                listener(key)
