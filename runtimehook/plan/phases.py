"""A state machine for the runtime's calls that are under way for one container, and for what is known of its spec.

It is pure. The ledger feeds it one step for each thing that happens; docs/dev/architecture.md shows the same table.
"""

from collections.abc import Collection, Mapping
from enum import Enum, StrEnum, auto

from msgspec import Struct
from msgspec.structs import replace

from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.settings import NOTHING, Values
from runtimehook.model.workload.resources import Resources


class Phase(StrEnum):
    """Somebody else's call to the runtime. The container writer waits until that has ended."""

    IDLE = auto()
    CREATING = auto()
    STARTING = auto()
    RESIZING = auto()


class Progress(Struct, frozen=True):
    phase: Phase = Phase.IDLE
    # The spec may have changed unseen, so the runtime must describe the container before the daemon writes to it.
    unsure: bool = False

    # A resize whose outcome is not known yet: kubelet's values before it, what takes the place of our
    # values, and the cpuset that runc will write.
    before_update: Resources | None = None
    offered: Values = NOTHING
    offered_cpus: CpuSet = EMPTY

    @property
    def free(self) -> bool:
        """Whether the daemon may write to the container's cgroup."""
        return self.phase is Phase.IDLE and not self.unsure


_ANY = tuple(Phase)
_NO_RESIZE = {"before_update": None, "offered": NOTHING, "offered_cpus": EMPTY}


class Step(Enum):
    """Each step has the phases in which it may come, the phase that it leads to, and the fields that it sets."""

    CREATE_ENDED = [Phase.CREATING], Phase.IDLE
    START_BEGAN = [Phase.IDLE], Phase.STARTING
    START_ENDED = [Phase.STARTING], Phase.IDLE
    RESIZE_BEGAN = _ANY, Phase.RESIZING
    RESIZE_OFFERED = [Phase.RESIZING], None
    RESIZE_ENDED = [Phase.RESIZING], Phase.IDLE, _NO_RESIZE
    DOUBTED = _ANY, None, {"unsure": True}
    OUTCOME_LOST = _ANY, Phase.IDLE, {"unsure": True}
    DESCRIBED = [Phase.IDLE], Phase.IDLE, {"unsure": False, **_NO_RESIZE}

    def __init__(self, sources: Collection[Phase], target: Phase | None, sets: Mapping[str, object] = {}) -> None:
        self.sources, self.target, self.sets = sources, target, sets  # With no target, the phase stays.


def advance(progress: Progress, step: Step, **carried: object) -> Progress | None:
    """The state after a step, with the fields that the step carries. None: the step is late or out of turn."""
    if progress.phase not in step.sources:
        return None
    if step is Step.RESIZE_BEGAN and progress.before_update is not None:
        # No event says which of two resizes it ends. Only the runtime's description can tell what became of both.
        carried |= {"before_update": progress.before_update, "unsure": True}
    if step is Step.RESIZE_ENDED and progress.unsure:
        return replace(progress, phase=Phase.IDLE)
    return replace(progress, phase=step.target or progress.phase, **step.sets, **carried)
