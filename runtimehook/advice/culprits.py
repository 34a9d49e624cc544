"""Names who probably holds a container up: whoever uses most beyond their request, of what it needs. Pure functions."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from runtimehook.advice.evidence import Symptom
from runtimehook.model.advice import Culprit, Problem, Use
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.quantity import show_bytes

_MOST, _LEAST_SHARE = 3, 0.2  # of the largest excess
# A smaller excess explains nothing. Without these, kubelet would be the culprit of every full node.
_LEAST_CPUS, _LEAST_OF_CPUS, _LEAST_OF_MEMORY = 0.25, 0.02, 0.05
_NOBODY = {
    Problem.NEIGHBOURS: "nobody on its CPUs uses much more than they request, so the node is too full",
    Problem.RECLAIM: "nobody uses much more memory than they request, so the node is too full",
    Problem.DISK: "nobody uses that disk more than its own pod, so the disk is too slow or too full for their work",
}


class Suspect(Struct, frozen=True):
    """A pod, or a host unit, which requests nothing."""

    name: str
    use: Use  # for each second, but for the memory
    uid: str = ""  # empty for a unit
    cpus: CpuSet = EMPTY
    cpu_request: float = 0
    memory_request: int | None = 0  # None if it is not known

    def culprit(self, evidence: str) -> Culprit:
        return Culprit("pod" if self.uid else "unit", evidence, self.name, self.uid)

    def beyond(self, request: str) -> str:
        return f" with a request of {request}" if self.uid else ""


class Scene(Struct, frozen=True):
    """The node over about the same time as a container's window."""

    suspects: Sequence[Suspect]
    steal: Mapping[int, float] = {}  # the share of each CPU's time
    memory: int = 0  # bytes


def with_culprits(symptom: Symptom, scene: Scene, uid: str, cpus: CpuSet) -> Symptom:
    """`uid` is that of the victim's pod, and `cpus` are those that the victim runs on."""
    others = [one for one in scene.suspects if one.uid != uid]
    if symptom.cause is Problem.NEIGHBOURS:
        found = _of_cpus(others, scene.steal, cpus)
    elif symptom.cause is Problem.RECLAIM:
        found = _of_memory(others, scene.memory)
        if not found and any(one.memory_request is None for one in others):
            return symptom
    elif symptom.cause is Problem.DISK and (own := next((one.use for one in scene.suspects if one.uid == uid), None)):
        found = _of_disk(others, own.disks)
    else:
        return symptom
    return replace(symptom, culprits=found, evidence=symptom.evidence + f"; {_NOBODY[symptom.cause]}" * (not found))


def _worst(excess: Iterable[tuple[float, Culprit]], least: float) -> tuple[Culprit, ...]:
    ranked = sorted(excess, key=lambda one: -one[0])
    least = max(least, ranked[0][0] * _LEAST_SHARE) if ranked else least
    return tuple(one for amount, one in ranked[:_MOST] if amount >= least)


def _of_cpus(suspects: Iterable[Suspect], steal: Mapping[int, float], cpus: CpuSet) -> tuple[Culprit, ...]:
    least, stolen = max(_LEAST_CPUS, _LEAST_OF_CPUS * len(cpus)), sum(steal.get(cpu, 0) for cpu in cpus)
    excess = [(stolen, Culprit("steal time", f"took {stolen / max(len(cpus), 1):.0%} of the time of its CPUs"))]
    for one in suspects:
        # The kernel does not say on which of its CPUs a cgroup ran, so its use counts as spread over them.
        if (amount := (one.use.cpu - one.cpu_request) * len(one.cpus & cpus) / max(len(one.cpus), 1)) >= least:
            evidence = f"used {one.use.cpu * 1000:.0f}m{one.beyond(f'{one.cpu_request * 1000:.0f}m')}"
            excess.append((amount, one.culprit(evidence)))
    return _worst(excess, least)


def _of_memory(suspects: Iterable[Suspect], memory: int) -> tuple[Culprit, ...]:
    least, excess = max(memory * _LEAST_OF_MEMORY, 1), []
    for one in suspects:
        if one.memory_request is not None and (amount := one.use.memory - one.memory_request) >= least:
            evidence = f"holds {show_bytes(one.use.memory)}{one.beyond(show_bytes(one.memory_request))}"
            excess.append((amount, one.culprit(evidence)))
    return _worst(excess, least)


def _of_disk(suspects: Sequence[Suspect], own: Mapping[str, tuple[float, float]]) -> tuple[Culprit, ...]:
    """Nobody requests a disk, so whoever has a larger share of its bytes or operations than the victim exceeds.

    Only the victim's busiest device counts, because a stacked device and the disk below it both show the same work.
    """
    if not (disk := max(own, key=lambda one: own[one][1], default="")):
        return ()
    uses = [(one, one.use.disks[disk]) for one in suspects if disk in one.use.disks]
    totals = [max(sum(use[kind] for _, use in uses) + own[disk][kind], 1) for kind in (0, 1)]

    def share(use: tuple[float, float]) -> float:
        return (use[0] / totals[0] + use[1] / totals[1]) / 2

    words = "moved {} a second in {:.0f} operations on the disk {}"
    excess = [(share(use), one.culprit(words.format(show_bytes(int(use[0])), use[1], disk))) for one, use in uses]
    return _worst(excess, share(own[disk]))
