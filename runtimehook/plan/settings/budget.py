"""Enforces `memoryMinBudget`, the cap on the sum of memory.min over the node's containers.

Claims from rules are served before claims from annotations. Within each kind, a claim that is already served comes
before one that waits. A claim is served whole or not at all.
"""

from collections.abc import Hashable
from typing import Generic, TypeVar

from msgspec import Struct

from runtimehook.model.quantity import UNLIMITED, show_bytes

K = TypeVar("K", bound=Hashable)


class Share(Struct, frozen=True):
    size: int
    by_rule: bool


class Budget(Generic[K]):
    def __init__(self) -> None:
        self._limit = UNLIMITED
        self._served: dict[K, Share] = {}
        self._waiting: dict[K, Share] = {}
        self._used = 0

    def refusal(self, key: K, share: Share) -> str:
        """Returns why this claim is not served, or would not be if it were made. The text is empty if it fits."""
        held = self._served.get(key)
        others = self._used - (held.size if held else 0)
        if share.by_rule and others + share.size > self._limit:
            others = sum(other.size for k, other in self._served.items() if other.by_rule and k != key)
        if others + share.size <= self._limit:
            return ""
        return (
            f"{show_bytes(share.size)} does not fit what is left of memoryMinBudget, {show_bytes(self._limit)} in all"
        )

    def covering(self, key: K, share: Share | None) -> Share | None:
        """Returns the claim to make during a resize: the larger of the old and the new, or the old if the new does not
        fit.
        """
        held = self._served.get(key)
        if held and (share is None or share.size <= held.size or self.refusal(key, share)):
            return held
        return share

    def claim(self, key: K, share: Share | None) -> set[K]:
        """Sets or drops a claim. Returns the keys of the claims that began or ceased to wait as a result."""
        if share == (self._served.get(key) or self._waiting.get(key)):
            return set()
        held = self._served.pop(key, None)
        self._waiting.pop(key, None)
        self._used -= held.size if held else 0
        if share:
            self._served[key] = share
            self._used += share.size
        return self._share_out() if self._waiting or self._used > self._limit else set()

    def resize(self, limit: int) -> None:
        self._limit = limit
        self._share_out()

    def _share_out(self) -> set[K]:
        before = set(self._waiting)
        claims = sorted((self._served | self._waiting).items(), key=lambda item: not item[1].by_rule)
        self._served, self._waiting, self._used = {}, {}, 0
        for key, share in claims:
            if self._used + share.size <= self._limit:
                self._served[key] = share
                self._used += share.size
            else:
                self._waiting[key] = share
        return before ^ set(self._waiting)
