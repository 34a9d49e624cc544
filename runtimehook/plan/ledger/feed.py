"""Collects what a change to the ledger has touched, and tells the subscribers once the ledger is consistent again."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from runtimehook.plan.entries import Slot
from runtimehook.plan.ledger.changes import AncestorChanged, Change, PodChanged, TargetChanged

Guard = Callable[[Mapping[str, object]], AbstractContextManager[object]]

C = TypeVar("C", bound=Change)
P = ParamSpec("P")
R = TypeVar("R")


class Feed:
    def __init__(self, guard: Guard, before_delivery: Callable[[], None], before_change: Callable[[], None]) -> None:
        """The two functions let the ledger work out its sums only when a subscriber is about to need them."""
        self._guard, self._before_delivery, self._before_change = guard, before_delivery, before_change
        self._subscribers: defaultdict[type, list[Callable[[Any], None]]] = defaultdict(list)
        self.changing = False
        # This is called at once with the ids, and the pairs of sandbox id and name, that a call or an event touches.
        self.hear: Callable[..., None] = lambda *_: None
        # Subscribers hear of these in this order. Each member of a set is told once, however often it was touched.
        self.ancestors: set[str] = set()
        self.slots: set[Slot] = set()
        self._posted: deque[Change] = deque()
        self.pods: set[str] = set()

    def subscribe(self, kind: type[C], subscriber: Callable[[C], None]) -> None:
        """A subscriber must not wait. It may change the ledger, and is then told of that change too."""
        self._subscribers[kind].append(subscriber)

    def post(self, change: Change, first: bool = False) -> None:
        (self._posted.appendleft if first else self._posted.append)(change)

    def undelivered(self, change: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls `change`, and keeps its changes from subscribers, so that the runtime's call can be answered first.

        They are delivered by `deliver`, or with the next change.
        """
        self.changing = True
        try:
            return change(*args, **kwargs)
        finally:
            self.changing = False

    def deliver(self) -> None:
        if not self.changing:
            self.undelivered(self._deliver)

    def _deliver(self) -> None:
        self._before_change()
        self._before_delivery()
        while self._subscribers and (change := self._next_change()):
            for subscriber in self._subscribers[type(change)]:
                with self._guard({"in": "subscriber"}):
                    subscriber(change)
        self._posted.clear()

    def _next_change(self) -> Change | None:
        self._before_change()
        if self.ancestors:
            return AncestorChanged(self.ancestors.pop())
        if self.slots:
            return TargetChanged(self.slots.pop())
        if self._posted:
            return self._posted.popleft()
        return PodChanged(self.pods.pop()) if self.pods else None


class _Publisher(Protocol):
    _feed: Feed


S = TypeVar("S", bound=_Publisher)


def publishing(method: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R]:
    """Marks a method that changes the ledger. Subscribers get the changes when the outermost such call ends."""

    @functools.wraps(method)
    def publish_after(self: S, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if self._feed.changing:
            return method(self, *args, **kwargs)
        try:
            return self._feed.undelivered(method, self, *args, **kwargs)
        finally:
            self._feed.deliver()

    return publish_after
