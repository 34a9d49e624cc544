"""Seeded traces, replayed through the elastic quota's law, a fixed ceiling and Koordinator's published law.

The node has 16 shared CPUs, and a trace lasts ten minutes of 100 ms periods. Each member has a limit of one CPU, which
is its request too, and a ceiling of 300%. Work that it cannot do waits for the next period, up to 2 s of it. On a full
node all get CPU time by their weights, and the neighbours have requested all other CPUs.

A period is lost to throttling if a member was throttled while a CPU stood idle. A runaway member's are not counted,
because it wants more than its ceiling, and so every law throttles it in every period.
"""

import math
import random
from collections import deque
from typing import NamedTuple

from runtimehook.plan.cpus.lending import BUFFER, SAMPLE_SECONDS, Lending, Member, Step, decided, observed, pace

SHARED, PERIODS, MEMBER = 16, 6000, Member(1, 1, 3)
_BACKLOG = 20


def _spiky(chance):
    """A server that uses a fifth of its limit, and gets a spike of two to six quotas every four seconds or so."""
    return lambda period: 0.2 + (chance.uniform(2, 6) if chance.random() < 1 / 40 else 0)


def _steady(cpus):
    return lambda chance: lambda period: cpus


def _random(mean, periods):
    """A load with a deviation of a tenth of the node, which is drawn anew after so many periods."""

    def make(chance):
        draws = [chance.gauss(mean, SHARED / 10) for _ in range(PERIODS // periods + 1)]
        return lambda period: max(draws[period // periods], 0)

    return make


def _timed(load):
    return lambda chance: lambda period: load(period / 10)


_RUNAWAY = _steady(8)
# The neighbours' load, and each member's demand, in CPUs.
STEADY = {
    "Quiet, four spiky members": (_steady(2), [_spiky] * 4),
    "Half full, four spiky members": (_steady(8), [_spiky] * 4),
    "Steady at 60%, two runaway members": (_steady(9.6), [_RUNAWAY] * 2),
    "Full, a runaway and a spiky member": (_steady(20), [_RUNAWAY, _spiky]),
}
RANDOM = {
    f"Random around {mean:.0%} each {periods / 10:g} s, a runaway and two spiky members": (
        _random(mean * SHARED, periods),
        [_RUNAWAY, _spiky, _spiky],
    )
    for mean, periods in ((0.5, 10), (0.6, 3), (0.65, 10), (0.7, 30))
}
CHANGING = {
    "Quiet and full by turns, each minute": (_timed(lambda s: (3, 20)[int(s) // 60 % 2]), [_steady(1.8), _spiky]),
    "A sine from 10% to 90%, over two minutes": (
        _timed(lambda s: 8 + 6.4 * math.sin(s * math.tau / 120)),
        [_spiky] * 4,
    ),
    "At 30%, and full for 2 s in every 30": (_timed(lambda s: 20 if s % 30 > 28 else 4.8), [_spiky] * 4),
}
TRACES = STEADY | RANDOM | CHANGING


class Fixed:
    def quotas(self, period, idle, used, throttled):
        return [MEMBER.ceiling] * len(used)


class Koordinator:
    """Each second it multiplies a throttled container's quota by 1.2, or from 50% use over 5 s all quotas by 0.8."""

    def __init__(self):
        self._quotas, self._idle, self._throttled = [], deque(maxlen=50), set()

    def quotas(self, period, idle, used, throttled):
        self._quotas = self._quotas or [MEMBER.limit] * len(used)
        self._idle.append(idle)
        self._throttled |= {key for key, hit in enumerate(throttled) if hit}
        if period % 10 == 9:
            use = 1 - sum(self._idle) / len(self._idle) / SHARED
            for key, quota in enumerate(self._quotas):
                factor = 0.8 if use >= 0.5 else 1.2 if use < 0.45 and key in self._throttled else 1
                self._quotas[key] = min(max(quota * factor, MEMBER.limit), MEMBER.ceiling)
            self._throttled = set()
        return list(self._quotas)


class Elastic:
    """Samples at the end of the period in which the law wants its next sample."""

    def __init__(self):
        self._state, self._idle, self._used, self._due = Lending(), [], [], SAMPLE_SECONDS

    def quotas(self, period, idle, used, throttled):
        members = dict.fromkeys(range(len(used)), MEMBER)
        self._idle.append(idle)
        self._used.append(used)
        if (period + 1) / 10 >= self._due:
            self._state, step = observed(self._state, share := sum(self._idle) / len(self._idle) / SHARED)
            self._idle = []
            if step is not Step.NONE:
                use = {key: sum(one) / len(one) for key, one in enumerate(zip(*self._used, strict=True))}
                self._state, self._used = decided(self._state, step, SHARED, members, use), []
            self._due += pace(self._state, step, share) * SAMPLE_SECONDS
        return [self._state.quota(key, MEMBER) for key in members]


LAWS = {"elastic": Elastic, "Koordinator": Koordinator, "fixed ceiling": Fixed}


class Replay(NamedTuple):
    lost: int  # periods, summed over the members
    throttled: int  # the same with no exception
    buffer_free: float  # the share of the periods that left the buffer idle
    writes: list  # for each member, the periods in which its quota was written

    @property
    def most_writes_a_minute(self):
        """In any minute, after the first loan."""
        return max((sum(at <= one < at + 600 for one in own) for own in self.writes for at in own[1:]), default=0)


def _shares(neighbours, asked):
    """Divides a full node's CPUs by weight, giving nobody more than it asks for."""
    wants = sorted(
        [(neighbours, SHARED - len(asked), -1), *((one, 1, key) for key, one in enumerate(asked))],
        key=lambda one: one[0] / one[1],
    )
    got, left, weights = {}, SHARED, SHARED
    for want, weight, key in wants:
        got[key] = min(want, left * weight / weights)
        left, weights = left - got[key], weights - weight
    return [got[key] for key in range(len(asked))], max(left, 0)


def replay(trace, law, seed=0):
    chance, law = random.Random(seed), law()
    neighbours, members = trace[0](chance), [make(chance) for make in trace[1]]
    quotas, waiting, writes = [MEMBER.limit] * len(members), [0] * len(members), [[] for _ in members]
    lost = every = free = 0
    for period in range(PERIODS):
        waiting = [min(rest + demand(period), _BACKLOG) for rest, demand in zip(waiting, members, strict=True)]
        used, idle = _shares(neighbours(period), list(map(min, waiting, quotas)))
        throttled = [work > got >= quota - 1e-9 for work, got, quota in zip(waiting, used, quotas, strict=True)]
        waiting = [work - got for work, got in zip(waiting, used, strict=True)]
        lost += sum(hit and idle > 1e-9 and make is not _RUNAWAY for hit, make in zip(throttled, trace[1], strict=True))
        every, free = every + sum(throttled), free + (idle >= BUFFER * SHARED - 1e-9)
        before, quotas = quotas, law.quotas(period, idle, used, throttled)
        for own, old, new in zip(writes, before, quotas, strict=True):
            own += [period] * (old != new)
    return Replay(lost, every, free / PERIODS, writes)
