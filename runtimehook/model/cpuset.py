"""Sets of CPU or NUMA node ids, in the kernel's list format."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from runtimehook.model.errors import InvalidValue, quote

MAX_ID = 8191  # the largest NR_CPUS that a kernel can be built with, less one
_RANGE = re.compile(r"\s*([0-9]{1,20})\s*(?:-\s*([0-9]{1,20})\s*)?")


@lru_cache(maxsize=256)  # A grant writes the same few sets to the file and the mark of every pod.
def _text(bits: int) -> str:
    parts = []
    while bits:
        lowest = bits & -bits
        run = bits & ~(bits + lowest)  # the carry clears exactly the lowest run of ones
        first, last = lowest.bit_length() - 1, run.bit_length() - 1
        parts.append(str(first) if first == last else f"{first}-{last}")
        bits ^= run
    return ",".join(parts)


class CpuSet:
    """An immutable set held as a bit mask, which keeps set algebra on hundreds of CPUs under a microsecond."""

    __slots__ = ("bits",)

    def __init__(self, bits: int = 0) -> None:
        self.bits = bits

    @classmethod
    def of(cls, ids: Iterable[int]) -> "CpuSet":
        return cls(sum(1 << i for i in set(ids)))

    @classmethod
    def union(cls, sets: Iterable["CpuSet"]) -> "CpuSet":
        bits = 0
        for one in sets:
            bits |= one.bits
        return cls(bits)

    @classmethod
    def parse(cls, text: str) -> "CpuSet":
        bits = 0
        for part in text.split(",") if text.strip() else ():
            match = _RANGE.fullmatch(part)
            if not match:
                raise InvalidValue(f"{quote(text)} is not a list such as 2-5,8")
            first, last = int(match[1]), int(match[2] or match[1])
            if first > last:
                raise InvalidValue(f"the range {first}-{last} runs backwards; write {last}-{first}")
            if last > MAX_ID:
                raise InvalidValue(f"{last} is above the highest possible id, {MAX_ID}")
            bits |= (1 << last + 1) - (1 << first)
        return cls(bits)

    def __str__(self) -> str:
        return _text(self.bits)

    def __repr__(self) -> str:
        return f"CpuSet({str(self)!r})"

    def __iter__(self) -> Iterator[int]:
        bits = self.bits
        while bits:
            lowest = bits & -bits
            yield lowest.bit_length() - 1
            bits ^= lowest

    def __len__(self) -> int:
        return self.bits.bit_count()

    def __bool__(self) -> bool:
        return self.bits != 0

    def __contains__(self, cpu: int) -> bool:
        return self.bits >> cpu & 1 == 1

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CpuSet) and self.bits == other.bits

    def __hash__(self) -> int:
        return hash(self.bits)

    def isdisjoint(self, other: "CpuSet") -> bool:
        return not self.bits & other.bits

    def __le__(self, other: "CpuSet") -> bool:
        return self.bits & ~other.bits == 0

    def __and__(self, other: "CpuSet") -> "CpuSet":
        return CpuSet(self.bits & other.bits)

    def __or__(self, other: "CpuSet") -> "CpuSet":
        return CpuSet(self.bits | other.bits)

    def __sub__(self, other: "CpuSet") -> "CpuSet":
        return CpuSet(self.bits & ~other.bits)


EMPTY = CpuSet()
