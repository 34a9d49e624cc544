"""An elastic pool's size, from the CPU that everybody else uses; and the fewest cgroups that show the members' use."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from runtimehook.model.quantity import Amount, Percent

# The pool grows after this many samples in a row with room. That doubles each time a growth has to be taken back.
_BACKOFF, _MAX_BACKOFF = 4, 32
_TRIAL = 16  # samples within which a shrink counts as taking the last growth back
_GROWTH = 0.1  # of the shared CPUs at a time, or else one core
# Growth needs this much room to spare, in CPUs and as a share of the shared ones, so that noise does not undo it.
_MARGIN, _MARGIN_SHARE = 0.25, 0.02


@dataclass(frozen=True, slots=True)
class Sizing:
    cpus: int
    calm: int = 0
    patience: int = _BACKOFF
    trial: int = 0  # samples left


def resize(now: Sizing, sizes: Sequence[int], shared: int, others: float, idle_buffer: Amount) -> Sizing:
    """`sizes` are the pool's possible ones, ascending. Everybody else kept `others` of the `shared` CPUs busy."""
    buffer = idle_buffer.of(shared * 1000) / 1000 if isinstance(idle_buffer, Percent) else idle_buffer
    room, cpus = shared - others - buffer, largest(sizes, now.cpus)
    if (fitting := largest(sizes, room)) < cpus:
        return Sizing(fitting, 0, min(now.patience * 2, _MAX_BACKOFF) if now.trial else now.patience)
    patience, trial = max(now.patience // 2, _BACKOFF) if now.trial == 1 else now.patience, max(now.trial - 1, 0)
    goal = largest(sizes, room - max(_MARGIN, _MARGIN_SHARE * shared))
    if goal <= cpus:
        return Sizing(cpus, 0, patience, trial)
    if now.calm + 1 < patience:
        return Sizing(cpus, now.calm + 1, patience, trial)
    step = max(sizes[sizes.index(cpus) + 1], largest(sizes, cpus + _GROWTH * shared))
    return Sizing(min(step, goal), 0, patience, _TRIAL)


def largest(sizes: Sequence[int], most: float) -> int:
    return max((size for size in sizes if size <= most), default=sizes[0])


def usage_terms(members: Collection[str], others: Collection[str]) -> dict[str, int]:
    """Cgroups, each with 1 or -1, whose CPU time adds up to the members'. The arguments are containers' cgroups.

    Where a QoS class has mostly members, it is quicker to read the class and subtract the rest.
    """
    classes: defaultdict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, paths in enumerate((members, others)):
        for path in paths:
            classes[posixpath.dirname(posixpath.dirname(path))][side].append(path)
    terms: dict[str, int] = {}
    for path, (inside, outside) in classes.items():
        if path.removesuffix(".slice").endswith(("besteffort", "burstable")) and len(inside) > len(outside) + 1:
            terms |= {path: 1} | dict.fromkeys(outside, -1)
        else:
            terms |= dict.fromkeys(inside, 1)
    return terms
