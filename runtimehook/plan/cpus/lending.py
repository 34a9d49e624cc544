"""The law of the elastic quota: how much of the shared CPUs' idle time is lent to whom. These are pure functions.

A *member* is a container that has a ceiling. It *borrows* while it uses more than its limit. All amounts are in CPUs.
The law looks only at idle time. Throttling counts as CPU pressure, so taking a loan back would raise that signal.

`observed` takes each sample and says which step is due. Only then must the members' use be read, for `decided`.
"""

from collections.abc import Hashable, Mapping
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

SAMPLE_SECONDS = 0.24
# These are shares of the shared CPUs. A cut leaves the buffer idle, and none is made while half of it is.
BUFFER, _SHORT, _FULL, _LEAST_GROWTH = 0.2, 0.1, 0.05, 0.05
_QUIET = 0.5
# The rest is counted in samples. One short sample is noise, or a spike of the kind that a loan is for.
_BEFORE_CUT, _BEFORE_TAKING_ALL = 2, 8
_MINUTE, _QUIET_FOR, _RESTORE_EVERY = 250, 12, 4
# How long there must have been room before loans grow, by the number of changes in the last minute. With more changes
# than that they grow only on a quiet node, because every write locks each CPU's run queue.
_ROOM_FOR = (4, 4, 20, 40)
_HUNGRY = 0.9  # A member that uses this much of its limit would borrow again at once.


class Member(NamedTuple):
    request: float
    limit: float
    ceiling: float


class Step(Enum):
    NONE = auto()
    MEASURE = auto()  # A cut may follow, and will need the members' use from now on.
    CUT = auto()  # The borrowers share the room that is left. The others keep what they have.
    TAKE_BACK = auto()  # The node is still full, so every member gets its limit.
    RESTORE = auto()  # Those that have stopped borrowing get their ceiling back.
    GROW = auto()  # The same, and the others share more room.


class Lending(Struct, frozen=True):
    all_back: bool = True  # No member has a loan. That is also the state until the node's load is known.
    held: Mapping[Hashable, float] = {}  # The loans of the members that do not have their ceiling.
    idle: tuple[float, ...] = ()  # The idle share of the latest samples since the last change, the newest last.
    short_for: int = 0
    changes: tuple[int, ...] = ()  # How many samples ago each change of the last minute was.
    samples: int = 0

    def quota(self, key: Hashable, member: Member) -> float:
        if self.all_back:
            return member.limit
        return min(member.limit + self.held[key], member.ceiling) if key in self.held else member.ceiling


def observed(state: Lending, idle: float) -> tuple[Lending, Step]:
    """Takes the share of the shared CPUs that was idle, or used by batch work which yields first."""
    recent, short_for = (*state.idle, idle)[-_ROOM_FOR[-1] :], state.short_for + 1 if idle < _SHORT else 0
    changes = tuple(age + 1 for age in state.changes if age < _MINUTE)
    state = Lending(state.all_back, state.held, recent, short_for, changes, state.samples + 1)
    return state, _step_when_short(state, idle) if short_for else _step_with_room(state)


def pace(state: Lending, step: Step, idle: float) -> float:
    """Returns when the next sample is due, in multiples of SAMPLE_SECONDS.

    Waking up is most of what a quiet node costs. Even from there, every loan is back within a second of its filling.
    """
    if step is Step.CUT and idle < _FULL:
        return 0.5
    return 1.4 if idle >= _QUIET and not (state.all_back or state.held) else 1


def _step_when_short(state: Lending, idle: float) -> Step:
    if state.all_back:
        return Step.NONE
    if state.short_for < _BEFORE_CUT:
        return Step.MEASURE
    stays_full = idle < _FULL and state.short_for > _BEFORE_CUT
    return Step.TAKE_BACK if stays_full or state.short_for >= _BEFORE_TAKING_ALL else Step.CUT


def _step_with_room(state: Lending) -> Step:
    if not (state.all_back or state.held):
        return Step.NONE
    if _spare(state) > _LEAST_GROWTH:
        return Step.GROW
    is_due = state.samples % _RESTORE_EVERY == 0 and len(state.changes) <= len(_ROOM_FOR)
    return Step.RESTORE if is_due and _least_idle(state, _ROOM_FOR[0]) > BUFFER else Step.NONE


def _least_idle(state: Lending, samples: int) -> float:
    return min(state.idle[-samples:]) if len(state.idle) >= samples else 0


def _spare(state: Lending) -> float:
    """Returns the share beyond the buffer that has been idle for long enough."""
    if len(state.changes) < len(_ROOM_FOR) and (idle := _least_idle(state, _ROOM_FOR[len(state.changes)])):
        return idle - BUFFER
    return idle - BUFFER if (idle := _least_idle(state, _QUIET_FOR)) >= _QUIET else 0


def decided(
    state: Lending, step: Step, shared: int, members: Mapping[Hashable, Member], use: Mapping[Hashable, float]
) -> Lending:
    """`use` is each member's mean since the step before. It lacks those that are too new."""
    if step in (Step.NONE, Step.MEASURE):
        return state
    if step is Step.TAKE_BACK:
        return _changed(state, all_back=True, held={})
    lent = {key: state.quota(key, one) - one.limit for key, one in members.items()}
    below = {key: lent[key] for key in members if state.all_back or key in state.held}
    if step is Step.CUT:
        return _cut(state, shared, members, use, lent, below)
    hungry = {key: members[key] for key in below if use.get(key, 0) >= _HUNGRY * members[key].limit}
    held = {key: lent[key] for key in hungry}
    if step is Step.GROW:
        most = {key: one.ceiling - one.limit for key, one in hungry.items()}
        loans = _split(_spare(state) * shared + sum(held.values()), hungry, most)
        held = {key: loan for key, loan in loans.items() if loan < most[key]}
    return replace(state, held={} if state.all_back else held) if held == below else _changed(state, False, held)


def _cut(
    state: Lending,
    shared: int,
    members: Mapping[Hashable, Member],
    use: Mapping[Hashable, float],
    lent: Mapping[Hashable, float],
    below: dict[Hashable, float],
) -> Lending:
    borrowers = {key: members[key] for key in use if use[key] > members[key].limit and lent[key]}
    borrowed = sum(use[key] - one.limit for key, one in borrowers.items())
    # A full node does not show how much more the others want.
    room = 0 if state.idle[-1] < _FULL else (state.idle[-1] - BUFFER) * shared + borrowed
    return _changed(state, False, below | _split(room, borrowers, lent)) if borrowers else state


def _changed(state: Lending, all_back: bool, held: Mapping[Hashable, float]) -> Lending:
    """Earlier samples say nothing of the room under the new loans. The very first loans are no change."""
    is_first = state.all_back and not state.changes
    return replace(state, all_back=all_back, held=held, idle=(), changes=() if is_first else (*state.changes, 0))


def _split(room: float, members: Mapping[Hashable, Member], most: Mapping[Hashable, float]) -> dict[Hashable, float]:
    """Divides the room by CPU request. What a member cannot take goes to the others."""
    weights = {key: max(one.request, 0.001) for key, one in members.items()}
    loans, room, weight = {}, max(room, 0), sum(weights.values())
    for key in sorted(members, key=lambda key: most[key] / weights[key]):
        loans[key] = min(most[key], room * weights[key] / max(weight, weights[key]))
        room, weight = room - loans[key], weight - weights[key]
    return loans
