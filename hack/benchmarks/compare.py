"""`hack/bench compare --against DIR`: this checkout's daemon and another's, in the same interleaved rounds."""

import statistics
from functools import partial

from benchmarks import measures
from benchmarks.measures import Row
from benchmarks.stage import staged

_PARTS = 5  # A range comes from this many equal parts of the run.
_MOST = 1.05


def ratio_row(measure, ours, theirs, most=_MOST):
    """Takes each round's seconds on both sides."""
    size = max(min(len(ours), len(theirs)) // _PARTS, 1)
    ratios = [
        statistics.median(ours[at : at + size]) / statistics.median(theirs[at : at + size])
        for at in range(0, min(len(ours), len(theirs), size * _PARTS), size)
    ]
    ratio, times = statistics.median(ratios), (f"{statistics.median(one) * 1e3:.2f} ms" for one in (ours, theirs))
    figure = f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f}; {' / '.join(times)})"
    return Row(measure, figure, f"at most {most}", ratio <= most)


async def rows(size, rounds, against):
    for frontend in ("nri", "proxy"):
        stage = partial(staged, frontend, size, label="plain", mixed=True)
        async with stage() as ours, stage(checkout=against) as theirs:
            stages = {"ours": ours, "theirs": theirs}
            for label, what in (("set", "with three settings"), ("plain", "that asks for nothing")):
                seconds = await measures.create_seconds(stages, label, rounds)
                yield [ratio_row(f"A create {what}, {frontend} / the other checkout's", *seconds.values())]
            seconds = await measures.start_seconds(stages, max(rounds // 25, 1))
            yield [ratio_row(f"An exclusive start beside {size}, {frontend} / the other checkout's", *seconds.values())]
