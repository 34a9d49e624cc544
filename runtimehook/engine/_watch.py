"""A copy of some API objects that one watch keeps current, and that stays as it is while the API server is away."""

import asyncio
import logging
import random
from collections.abc import Callable
from contextlib import aclosing
from typing import Any, Generic, TypeVar

from runtimehook.clients._objects import Json
from runtimehook.clients.kubernetes import EXPIRED, LISTED, Api, ApiFailure
from runtimehook.engine.guard import guard

log = logging.getLogger(__name__)
T = TypeVar("T")
_FIRST_RETRY, _LONGEST_RETRY = 0.5, 30.0


class Watch(Generic[T]):
    def __init__(self, api: Api, kind: str, key: Callable[[Json], str], convert: Callable[[Json], T]) -> None:
        self._api, self._kind, self._key, self._convert = api, kind, key, convert
        self.objects: dict[str, T] = {}
        # Called with the key of each object that has changed or gone, and with "" when `current` has changed.
        self.listeners: list[Callable[[str], None]] = []
        self.current = False  # it has been listed, and the watch has not broken since
        self.error = ""
        self._version, self._listed = "", set[str]()
        self._task: asyncio.Task[None] | None = None
        self._news = asyncio.Event()

    @property
    def running(self) -> bool:
        return self._task is not None

    def start(self, fields: dict[str, str]) -> None:
        self._task = self._task or asyncio.create_task(self._run(fields))

    async def stop(self) -> None:
        if task := self._task:
            self._task, self.current, self.error = None, False, ""
            task.cancel()
            await asyncio.wait([task])
            self.objects, self._version = {}, ""

    async def wait_for(self, key: str = "") -> None:
        """Until the object, or with no key the list, is known, or the watch has failed. Give it a deadline."""
        while self.running and not self.error and not (self.current and (not key or key in self.objects)):
            await self._news.wait()

    def assume(self, key: str, before: T, patched: T) -> None:
        """After a patch of ours, whose event may come later: the patch is then not sent twice."""
        if self.objects.get(key) is before:
            self.objects[key] = patched

    async def _run(self, fields: dict[str, str]) -> None:
        delay, clock = _FIRST_RETRY, asyncio.get_running_loop().time
        while True:
            began, self._listed = clock(), set()
            with guard({"in": f"{self._kind} watch"}):
                try:
                    events: Any = self._api.follow(self._kind, fields, self._version)
                    async with aclosing(events):
                        async for event, found in events:
                            self._take(event, found)
                except ApiFailure as error:
                    if not self.error:
                        log.warning(f"the {self._kind} watch has broken; retrying", {"error": error})
                    # A resumed watch on a quiet node sends nothing, so only a list would show that it works again.
                    self.error, self.current, self._version = str(error), False, ""
                    self._tell("")
            delay = _FIRST_RETRY if clock() - began > _LONGEST_RETRY else min(delay * 2, _LONGEST_RETRY)
            await asyncio.sleep(delay * random.uniform(0.5, 1))  # so that 200 nodes do not come back at once

    def _take(self, event: str, found: Json) -> None:
        if event == LISTED:
            for key in self.objects.keys() - self._listed:
                del self.objects[key]
                self._tell(key)
            self.current, self.error = True, ""
            self._tell("")
        elif event != EXPIRED:
            with guard({"in": f"{self._kind} watch", "name": found["metadata"].get("name")}):
                self._keep(self._key(found), None if event == "DELETED" else self._convert(found))
        if self._version or event == LISTED:  # the versions within a list are in no order
            self._version = found["metadata"]["resourceVersion"]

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
