"""Holds a pod's containers, together, to what the pod pays for.

With pod-level `resources`, kubelet sends a container that states none the pod's whole limit, as its request too. No
CRI field says so. The sign is that the containers add up to more than their sandbox: the pod is then *overdrawn* in
that figure, and stays so. Any other pod's containers pay for themselves, also after a resize that the sandbox does not
show.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from runtimehook.model._wishes import PodCpus
from runtimehook.model.quantity import UNLIMITED, show_bytes
from runtimehook.model.settings import PROTECTIONS, Ask, Cause, Keyword, Setting, Settings
from runtimehook.model.workload import Figure, Pod, Qos, Resources, cpu_request

_LEAST_LIMIT = 10  # kubelet rounds a smaller CPU limit up to this many millicores


@dataclass(frozen=True, slots=True)
class Member:
    """A container of the pod: its resources at its first create, and now."""

    first: Resources
    now: Resources
    asked: Settings
    live: bool = True


@dataclass(frozen=True, slots=True)
class Account:
    """What an overdrawn pod pays for. A figure in which it is not overdrawn is 0."""

    cpu_request: int = 0
    cpu_limit: int = 0
    memory: int = 0
    # The one grant that its containers share, in millicores, and how it ranks.
    exclusive: int = 0
    required: bool = False
    priority: int = 0
    # The summed memory limits of the containers that have their own, and how many inherit the pod's.
    own_memory: int = 0
    inheriting: int = 0

    @property
    def all_exclusive(self) -> bool:
        """The grant is all the CPU that the pod pays for, so its other containers must run there too."""
        return 0 < self.cpu_request == self.exclusive


def _amount(pod: Pod, resources: Resources, figure: Figure) -> int:
    """0: it states none."""
    if figure is Figure.CPU_REQUEST:
        return cpu_request(pod, resources)
    if figure is Figure.CPU_LIMIT:
        return resources.cpu_limit if _LEAST_LIMIT < resources.cpu_limit < UNLIMITED else 0
    return max(resources.memory_limit, 0)


def overdrawn(pod: Pod, sandbox: Resources, containers: Sequence[Resources]) -> frozenset[Figure]:
    """The figures in which containers that run together add up to more than their sandbox."""
    found = set()
    for figure in Figure:
        paid = _amount(pod, sandbox, figure)
        # A container inherits only a limit. Before Kubernetes 1.23 a sandbox states nothing.
        stated = paid or (figure is Figure.CPU_REQUEST and sandbox.cpu_quota > 0)
        if stated and sum(_amount(pod, one, figure) for one in containers) > paid:
            found.add(figure)
    return frozenset(found)


def outgrows(pod: Pod, sandbox: Resources, container: Resources) -> bool:
    """Whether one container proves the sandbox's figures out of date: a Guaranteed pod has no less than any of them."""
    return pod.qos is Qos.GUARANTEED and bool(overdrawn(pod, sandbox, [container]))


def has_pods_limit(pod: Pod, sandbox: Resources, container: Resources) -> bool:
    """Whether the container may have inherited its CPU limit from its pod."""
    return 0 < _amount(pod, sandbox, Figure.CPU_LIMIT) == _amount(pod, container, Figure.CPU_LIMIT)


def pays_for_itself(pod: Pod, sandbox: Resources, containers: Sequence[Resources], served: bool) -> bool:
    """Whether containers that add up to more than their sandbox are taken for those of an ordinary, resized pod.

    The API server lets no container's limit exceed its pod's, and requests exceed it only by an inherited limit. So
    where none has the pod's limit, there has been a resize. It may still have been a pod-level one. The doubt goes to
    containers that an earlier daemon has `served`, and to a Guaranteed pod in which no two could be inheriting.
    """
    figures = overdrawn(pod, sandbox, containers)
    limit = Figure.MEMORY_LIMIT if figures == {Figure.MEMORY_LIMIT} else Figure.CPU_LIMIT
    paid, limits = _amount(pod, sandbox, limit), [_amount(pod, one, limit) for one in containers]
    resized = not (paid and paid in limits) and (Figure.CPU_REQUEST in figures or max(limits) > paid)
    return resized and (served or (pod.qos is Qos.GUARANTEED and limits.count(max(limits)) == 1))


def is_ephemeral(pod: Pod, container: Resources, others: Iterable[Resources]) -> bool:
    """No CRI field marks one. It states no resources, in a pod whose other containers account for both its limits."""
    if any(_amount(pod, container, figure) for figure in Figure):
        return False
    if pod.qos is Qos.GUARANTEED:
        return _amount(pod, pod.resources, Figure.CPU_REQUEST) > 0
    others = list(others)
    limits = (Figure.CPU_LIMIT, Figure.MEMORY_LIMIT)
    return all(0 < _amount(pod, pod.resources, key) <= sum(_amount(pod, one, key) for one in others) for key in limits)


def account_of(pod: Pod, reported: Resources | None, figures: frozenset[Figure], members: Sequence[Member]) -> Account:
    """`reported` are the sandbox's resources after a pod-level resize, if the runtime has told of one."""

    def inherits(member: Member, figure: Figure) -> bool:
        return _amount(pod, member.first, figure) == _amount(pod, pod.resources, figure)

    def paid(figure: Figure) -> int:
        stated = _amount(pod, reported or pod.resources, figure)
        # With no report, the containers that inherit the pod's limit show what has become of it.
        inherited = [_amount(pod, one.now, figure) for one in members if inherits(one, figure)]
        if reported or not inherited:
            return stated
        follows_limit = pod.qos is Qos.GUARANTEED or figure is not Figure.CPU_REQUEST
        return max(inherited) if follows_limit else min(stated, max(inherited))

    account = Account(cpu_limit=paid(Figure.CPU_LIMIT) if figures - {Figure.MEMORY_LIMIT} else 0)
    if Figure.CPU_REQUEST in figures:
        askers = [one for one in members if _asks_exclusive(one.asked)]
        request = paid(Figure.CPU_REQUEST)
        asked = sum(request if inherits(one, Figure.CPU_REQUEST) else cpu_request(pod, one.now) for one in askers)
        account = replace(
            account,
            cpu_request=request,
            exclusive=min(request, asked),
            required=any(one.asked.requires_grant for one in askers),
            priority=max((one.asked.priority for one in askers), default=0),
        )
    # Only in a Guaranteed pod is a container's memory limit taken for its request.
    if Figure.MEMORY_LIMIT in figures and pod.qos is Qos.GUARANTEED:
        memory, limits = paid(Figure.MEMORY_LIMIT), [one.now.memory_limit for one in members if one.live]
        own = [max(limit, 0) for limit in limits if limit < memory]
        account = replace(account, memory=memory, own_memory=sum(own), inheriting=len(limits) - len(own))
    return account


def held_to(account: Account, figures: frozenset[Figure], pod: Pod, resources: Resources, asked: Settings) -> Settings:
    """A container's settings, with its part of what the pod pays for in place of its own figures."""
    asks = dict(asked.asks)
    if Figure.CPU_REQUEST in figures and _asks_exclusive(asked):
        asks[Setting.CPUSET] = _shared_grant(account, pod, asks[Setting.CPUSET])
    if not account.memory or asked.memory_request is not None:
        return replace(asked, asks=asks)
    part = _memory_part(account, max(resources.memory_limit, 0))
    for setting in PROTECTIONS:
        if (ask := asks.get(setting)) and ask.capped and isinstance(ask.wish, int) and ask.wish > part:
            note = f"clamped to {show_bytes(part)}, its part of the pod's memory request"
            asks[setting] = replace(ask, wish=part, note=note)
    return replace(asked, asks=asks, memory_request=part)


def _asks_exclusive(settings: Settings) -> bool:
    ask = settings.asks.get(Setting.CPUSET)
    return ask is not None and ask.wish is Keyword.EXCLUSIVE


def _shared_grant(account: Account, pod: Pod, ask: Ask) -> Ask:
    if ask.capped and pod.qos is not Qos.GUARANTEED and account.cpu_request != account.cpu_limit:
        why = f"the pod's CPU limit is not equal to its request of {account.cpu_request}m"
        return replace(ask, wish=None, refusal=f"{why}, which needs beyondRequest in allowAnnotations")
    if not account.exclusive or account.exclusive % 1000:
        why = f"the pod's CPU request of {account.cpu_request}m is not a whole number of CPUs"
        return replace(ask, wish=None, refusal=why, cause=Cause.DOES_NOT_FIT)
    wish = PodCpus(account.exclusive // 1000, account.required, account.priority)
    return replace(ask, wish=wish, note="the pod's containers share them")


def _memory_part(account: Account, limit: int) -> int:
    """Containers with a limit of their own come first. Those that inherit the pod's split the rest evenly."""
    if limit < account.memory:
        return limit * account.memory // max(account.own_memory, account.memory)
    return max(account.memory - account.own_memory, 0) // max(account.inheriting, 1)
