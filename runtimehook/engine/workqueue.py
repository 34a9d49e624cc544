"""The work queue and the timers on which all of the engine's background work runs."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Generic, TypeVar

from msgspec import Struct, field

from runtimehook.engine.guard import guard

log = logging.getLogger(__name__)
K = TypeVar("K", bound=Hashable)
T = TypeVar("T")
# How many runs begin, or entries of a big job are handled, before the loop turns to other work. A call takes several
# turns, so each must be short.
SLICE = 8


class _Job(Struct):
    """The state of one key. `marked` counts its adds, and `done` is how many of them a finished run has covered."""

    marked: int = 0
    done: int = 0
    covering: int = 0  # the adds that the latest run began with
    failures: int = 0
    task: asyncio.Task[None] | None = None
    progress: asyncio.Event = field(default_factory=asyncio.Event)


class _Retry(Exception):
    """Carries a warning and its log fields from `retried` to the work queue."""


@contextmanager
def retried(expected: type[Exception], warning: str, **about: object) -> Iterator[None]:
    """Ends a work queue's run at an expected error. The key is retried, and only its first failure is logged."""
    try:
        yield
    except expected as error:
        raise _Retry(warning, {**about, "error": error}) from error


class KeyedTimers:
    """Holds at most one deadline for each key, and calls a function when that deadline passes."""

    def __init__(self) -> None:
        self.pending: dict[Hashable, asyncio.TimerHandle] = {}

    def set(self, key: Hashable, seconds: float, action: Callable[[], None]) -> None:
        """Replaces the key's earlier deadline, if it has one."""

        def expire() -> None:
            del self.pending[key]
            action()

        self.cancel(key)
        self.pending[key] = asyncio.get_running_loop().call_later(seconds, expire)

    def cancel(self, key: Hashable) -> None:
        if timer := self.pending.pop(key, None):
            timer.cancel()

    def close(self) -> None:
        while self.pending:
            self.pending.popitem()[1].cancel()


class WorkQueue(Generic[K]):
    """Calls `reconcile` for each key that is added, like client-go's work queue with its workers.

    A key has one run at a time, and any number of adds during a run cause one more. If `reconcile` returns False, or
    fails in `retried`, the key is retried after a delay that doubles from `first_retry` up to `longest_retry` seconds.

    At most `limit` keys run at once. The others wait in order of arrival, or in reverse with `newest_first`. A `lazy`
    queue starts a run a `moment` after the add, or as soon as somebody waits for it, so that the call which caused the
    work is answered first. A key does not run while `ready` returns False for it, and the queue's owner must call
    `resume` when that may have changed.
    """

    def __init__(
        self,
        name: str,
        reconcile: Callable[[K], Awaitable[bool | None]],
        longest_retry: float = 300,
        first_retry: float = 0.1,
        lazy: bool = False,
        ready: Callable[[K], bool] = lambda _: True,
        limit: float = math.inf,
        newest_first: bool = False,
        moment: float = 0.005,
    ) -> None:
        self._name, self._lazy, self._free, self._newest_first = name, lazy, limit, newest_first
        self._reconcile, self._ready, self._moment = reconcile, ready, moment
        self._first_retry, self._longest_retry = first_retry, longest_retry
        self._jobs: dict[K, _Job] = {}
        # The keys that are due but over the limit, in the order of their arrival.
        self._waiting: dict[K, _Job] = {}
        # For each key, the earliest and the latest time that `add_after` was given.
        self._later: dict[K, tuple[float, float]] = {}
        # Any run cancels the key's timer for a retry or a lazy start, but not the one that `add_after` has set.
        self._timers, self._later_timers = KeyedTimers(), KeyedTimers()
        self._starts = asyncio.Semaphore(SLICE)
        self._closed = False

    def add(self, key: K) -> None:
        job = self._jobs.get(key) or self._jobs.setdefault(key, _Job())
        job.marked += 1
        if not self._lazy or job.task:
            self._advance(key, job)
        elif job.marked == job.done + 1:
            self._timers.set(key, self._moment, lambda: self._advance(key, job))

    def add_all(self, keys: list[K]) -> None:
        """Adds many keys to a lazy queue. They share one timer, which is cheaper than one for each."""

        def start() -> None:
            for key in keys:
                self.resume(key)

        for key in keys:
            (self._jobs.get(key) or self._jobs.setdefault(key, _Job())).marked += 1
        if keys:
            self._timers.set(start, self._moment, start)

    def add_after(self, key: K, delay: float) -> None:
        """Adds the key after a delay, even if it runs in the meantime.

        If several delays overlap, the key is added when the earliest ends and again when the latest ends.
        """
        due = after(delay)
        first, last = self._later.get(key, (math.inf, due))
        self._later[key] = min(first, due), max(last, due)
        if due < first and not self._closed:
            self._later_timers.set(key, delay, lambda: self._due(key))

    def add_within(self, key: K, delay: float) -> None:
        """Adds the key after a delay, unless it is due sooner.

        A periodic job schedules its next run this way. With `add_after`, each extra run would begin a second series.
        """
        if key not in self._later or after(delay) < self._later[key][0]:
            self.add_after(key, delay)

    def retry_now(self) -> None:
        """Runs every key whose last run failed, without waiting for its back-off."""
        for key in list(filter(self.failing, self._jobs)):
            self.add(key)

    def resume(self, key: K) -> None:
        """Starts a run that was held back because the key was not ready."""
        if job := self._jobs.get(key):
            self._advance(key, job)

    def busy(self, key: K) -> bool:
        """Whether a run for the key is under way or due."""
        return key in self._jobs and self._jobs[key].done < self._jobs[key].marked

    def added_again(self, key: K) -> bool:
        """Whether the key has been added since its current run began, so that another run follows."""
        return key in self._jobs and self._jobs[key].covering < self._jobs[key].marked

    def failing(self, key: K) -> bool:
        return key in self._jobs and self._jobs[key].failures > 0

    def at_rest(self, key: K) -> bool:
        """Whether the key is ready, and has no run under way, due or waiting for a retry."""
        return key not in self._jobs and self._ready(key)

    def running(self) -> list[asyncio.Task[None]]:
        """Starts the lazy runs that are due, and returns the tasks of all runs under way."""
        for key in list(filter(self.busy, self._jobs)):
            self._advance(key, self._jobs[key])
        return [job.task for job in self._jobs.values() if job.task]

    async def run_once(self, key: K) -> None:
        """Waits for a run that begins after this call."""
        self.add(key)
        await self.settled([key])

    async def settled(self, keys: Iterable[K]) -> None:
        """Waits until each key has had a run that began after its latest add. A failing key is retried now."""
        goals = []
        for key in keys:
            if self.failing(key) and not self.busy(key):
                self.add(key)
            if self.busy(key):
                job = self._jobs[key]
                goals.append((job, job.marked))
                self._advance(key, job)
        for job, goal in goals:
            while job.done < goal and not self._closed:
                await job.progress.wait()

    async def paused(self, key: K) -> None:
        """Waits until the key's current run has ended. It does not wait for one that follows."""
        if (job := self._jobs.get(key)) and job.task:
            await asyncio.wait([job.task])

    async def close(self) -> None:
        self._closed = True
        self._timers.close()
        self._later_timers.close()
        for job in self._jobs.values():
            job.progress.set()
            if job.task:
                job.task.cancel()
        await asyncio.gather(*self.running(), return_exceptions=True)

    def _due(self, key: K) -> None:
        first, last = self._later.pop(key)
        if last > first:
            self.add_after(key, last - first)
        self.add(key)

    def _advance(self, key: K, job: _Job) -> None:
        if job.task or self._closed:
            return
        if job.done < job.marked:
            self._timers.cancel(key)
            if not self._free:
                self._waiting[key] = job
            elif self._ready(key):
                self._free -= 1
                job.task = asyncio.create_task(self._run(key, job))
        elif not job.failures:
            del self._jobs[key]
        elif key not in self._timers.pending:
            delay = min(self._first_retry * 2 ** min(job.failures - 1, 20), self._longest_retry)
            self._timers.set(key, delay, lambda: self.add(key))

    async def _run(self, key: K, job: _Job) -> None:
        # Only SLICE runs begin in each turn of the event loop, so that a burst of work does not delay calls.
        if len(self._jobs) > SLICE:
            async with self._starts:
                await asyncio.sleep(0)
        if self._ready(key):
            job.covering, succeeded = job.marked, False
            with guard({"in": self._name}):
                try:
                    succeeded = await self._reconcile(key) is not False
                except _Retry as retry:
                    if not job.failures:
                        log.warning(*retry.args)
            job.done, job.failures = job.covering, 0 if succeeded else job.failures + 1
            job.progress.set()
            job.progress = asyncio.Event()
        job.task, self._free = None, self._free + 1
        # The keys that have waited go first, so that one which is added again and again cannot starve them.
        while self._free and self._waiting:
            waiter = next(reversed(self._waiting) if self._newest_first else iter(self._waiting))
            self._advance(waiter, self._waiting.pop(waiter))
        self._advance(key, job)


async def within(deadline: float, waiting: Awaitable[object]) -> bool:
    """Waits until `deadline` on the loop's clock at most, and returns whether `waiting` finished in time.

    A timeout cancels `waiting`. If that only waited for a work queue, the queue's run carries on.
    """
    try:
        async with asyncio.timeout_at(deadline):
            await waiting
    except TimeoutError:
        return False
    return True


async def in_slices(items: Iterable[T]) -> AsyncIterator[list[T]]:
    """Yields the items in small batches, and lets the event loop answer calls between them."""
    remaining = iter(list(items))
    while part := list(islice(remaining, SLICE)):
        yield part
        await asyncio.sleep(0)


def after(seconds: float) -> float:
    """Returns the time on the loop's clock that is this many seconds from now."""
    return asyncio.get_running_loop().time() + seconds
