"""Background work that is marked rather than queued: one run at a time for each key, on the state of that moment."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, TypeVar

from runtimehook.engine.guard import guard

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")
_MOMENT = 0.005
# How many runs begin, or entries of a big job are handled, before the loop turns to other work.
SLICE = 32


@dataclass(slots=True)
class _Job:
    marked: int = 0
    done: int = 0
    failures: int = 0
    task: asyncio.Task[None] | None = None
    timer: asyncio.TimerHandle | None = None  # for a retry or a lazy run; any run makes it unnecessary
    progress: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(slots=True)
class _Later:
    timer: asyncio.TimerHandle
    first: float
    last: float


class WorkQueue(Generic[K]):
    """`settle` returns False to be run again, after a delay that doubles up to `longest_retry` seconds.

    A `lazy` run begins a moment after its mark, or when somebody waits for it: the call that made it is answered first.
    No run begins while `ready` says no; its owner calls `resume` when the answer may have changed.
    """

    def __init__(
        self,
        name: str,
        reconcile: Callable[[K], Awaitable[bool]],
        longest_retry: float = 300,
        first_retry: float = 0.1,
        lazy: bool = False,
        ready: Callable[[K], bool] = lambda _: True,
    ) -> None:
        self._name, self._lazy = name, lazy
        self._reconcile, self._ready = reconcile, ready
        self._first_retry, self._longest_retry = first_retry, longest_retry
        self._jobs: dict[K, _Job] = {}
        self._later: dict[K, _Later] = {}
        self._starts = asyncio.Semaphore(SLICE)
        self._closed = False

    def add(self, key: K) -> None:
        job = self._jobs.get(key) or self._jobs.setdefault(key, _Job())
        job.marked += 1
        if not self._lazy or job.task:
            self._advance(key, job)
        elif job.marked == job.done + 1:
            if job.timer:
                job.timer.cancel()
            job.timer = asyncio.get_running_loop().call_later(_MOMENT, self._advance, key, job)

    def add_after(self, key: K, delay: float) -> None:
        """Marks after a delay, whatever runs meanwhile. Of overlapping delays, the earliest and the latest count."""
        loop, later = asyncio.get_running_loop(), self._later.get(key)
        due = loop.time() + delay
        if later and due >= later.first:
            later.last = max(later.last, due)
        elif not self._closed:
            if later:
                later.timer.cancel()
            self._later[key] = _Later(loop.call_later(delay, self._due, key), due, later.last if later else due)

    def resume(self, key: K) -> None:
        if job := self._jobs.get(key):
            self._advance(key, job)

    def resume_all(self) -> None:
        for key in list(self._jobs):
            self.resume(key)

    def busy(self, key: K) -> bool:
        """A run is under way or due."""
        return key in self._jobs and self._jobs[key].done < self._jobs[key].marked

    def failing(self, key: K) -> bool:
        return key in self._jobs and self._jobs[key].failures > 0

    def at_rest(self, key: K) -> bool:
        """Nothing is under way, due or being retried, and a run could begin."""
        return key not in self._jobs and self._ready(key)

    def running(self) -> list[asyncio.Task[None]]:
        """Lazy runs that are due begin now."""
        for key in list(filter(self.busy, self._jobs)):
            self._advance(key, self._jobs[key])
        return [job.task for job in self._jobs.values() if job.task]

    async def run_once(self, key: K) -> None:
        """Waits for a run that begins after this call."""
        self.add(key)
        await self.settled([key])

    async def settled(self, keys: Iterable[K]) -> None:
        """Waits until each key has had a run that began after its latest mark. A failing key is tried again now."""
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
        """Waits for the run under way on a key that is no longer ready."""
        if (job := self._jobs.get(key)) and job.task:
            await asyncio.wait([job.task])

    async def close(self) -> None:
        self._closed = True
        for later in self._later.values():
            later.timer.cancel()
        for job in self._jobs.values():
            job.progress.set()
            for pending in (job.task, job.timer):
                if pending:
                    pending.cancel()
        await asyncio.gather(*self.running(), return_exceptions=True)

    def _due(self, key: K) -> None:
        later = self._later.pop(key)
        if later.last > later.first:
            self.add_after(key, later.last - later.first)
        self.add(key)

    def _advance(self, key: K, job: _Job) -> None:
        if job.task or self._closed:
            return
        if job.done < job.marked:
            if job.timer:
                job.timer.cancel()
            job.timer, job.task = None, asyncio.create_task(self._run(key, job)) if self._ready(key) else None
        elif not job.failures:
            del self._jobs[key]
        elif not job.timer:
            delay = min(self._first_retry * 2 ** min(job.failures - 1, 20), self._longest_retry)
            job.timer = asyncio.get_running_loop().call_later(delay, self.add, key)

    async def _run(self, key: K, job: _Job) -> None:
        if len(self._jobs) > SLICE:
            async with self._starts:
                await asyncio.sleep(0)
        if self._ready(key):
            goal, succeeded = job.marked, False
            with guard({"in": self._name}):
                succeeded = await self._reconcile(key)
            job.done, job.failures = goal, 0 if succeeded else job.failures + 1
            job.progress.set()
            job.progress = asyncio.Event()
        job.task = None
        self._advance(key, job)


async def within(deadline: float, waiting: Awaitable[object]) -> bool:
    """Waits until a time on the loop's clock. Work that was only being watched carries on after it."""
    try:
        async with asyncio.timeout_at(deadline):
            await waiting
    except TimeoutError:
        return False
    return True


async def in_slices(items: Iterable[T]) -> AsyncIterator[list[T]]:
    """A big job in parts, between which the loop answers calls."""
    remaining = iter(list(items))
    while part := list(islice(remaining, SLICE)):
        yield part
        await asyncio.sleep(0)


def after(seconds: float) -> float:
    return asyncio.get_running_loop().time() + seconds
