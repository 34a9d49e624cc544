"""What front ends tell the engine, and what they are told."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from runtimehook.model.workload import Pod, Resources


@dataclass(frozen=True, slots=True)
class Deadlines:
    # Seconds for which a call may wait for facts, and a start for its barrier.
    lookup: float
    start: float
    # Seconds after which a create, start or update with no outcome is asked about.
    patience: float


@dataclass(slots=True)
class Frontend:
    """The ways in which front ends differ, as far as the engine must know."""

    name: str
    deadlines: Deadlines  # NRI learns its own when it connects
    # The runtime runs no update while it waits for our answer, and shows us our own updates.
    inside_runtime: bool = False
    # It learns how each call ended, and of every removal. Without that a grant could leak.
    sees_outcomes: bool = True
    endpoint: str = ""  # where it listens


@dataclass(frozen=True, slots=True)
class Decision:
    """What to change in a request. With no patch, the request goes on untouched."""

    patch: Resources | None = None
    stamp: str = ""
    # Names this create in its outcome, which may come when there is no container id yet.
    ticket: object = None
    # The cgroup in which the container must be put, by a plain path, because the runtime would put it elsewhere.
    parent: str = ""
    # Updates to other containers, by id, for a front end whose reply can carry them.
    neighbours: Mapping[str, Resources] = field(default_factory=dict)
    # For the OCI runtime, where the front end can edit the container's spec.
    annotations: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class SandboxUp:
    pod: Pod
    pid: int = 0


@dataclass(frozen=True, slots=True)
class SandboxDown:
    id: str


@dataclass(frozen=True, slots=True)
class Created:
    id: str
    ticket: object = None


@dataclass(frozen=True, slots=True)
class CreateFailed:
    ticket: object
    # The call was cut off, so the container may exist all the same.
    maybe: bool = False


@dataclass(frozen=True, slots=True)
class Started:
    id: str


@dataclass(frozen=True, slots=True)
class Updated:
    id: str
    accepted: bool = True


@dataclass(frozen=True, slots=True)
class Exited:
    """The container has stopped or been removed."""

    id: str


@dataclass(frozen=True, slots=True)
class Unsure:
    """Only the runtime knows how a call about this container ended; with no id, anything may have been missed."""

    id: str = ""


@dataclass(frozen=True, slots=True)
class Changed:
    """Something has come or gone, which a list of the runtime will show."""


Event = Changed | SandboxUp | SandboxDown | Created | CreateFailed | Started | Updated | Exited | Unsure
