"""The one table of settings that rules and annotations share: how each is written, and what a pod may ask itself."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from runtimehook.model.cpuset import CpuSet
from runtimehook.model.errors import InvalidValue, quote, suggest
from runtimehook.model.quantity import (
    UNLIMITED,
    Percent,
    parse_memory,
    parse_microseconds,
    parse_millicores,
    parse_percent,
    show_bytes,
)
from runtimehook.model.settings import Ask, Cause, Keyword, Pool, Setting, Wish, annotation_name
from runtimehook.model.workload import Container, Pod, Qos, memory_request

REQUIRE = "require"
NEEDS_PERMISSION = "which needs beyondRequest in allowAnnotations"
_MAX_TEXT = 4096


def parse_list(text: str) -> CpuSet:
    if cpus := CpuSet.parse(text):
        return cpus
    raise InvalidValue("the list is empty; write one such as 2-5,8")


def _list_or(*keywords: Keyword, others: tuple[str, ...] = ()) -> Callable[[str], Wish]:
    def parse(text: str) -> Wish:
        if not text[:1].isalpha():
            return parse_list(text)
        if text.lower() in keywords:
            return Keyword(text.lower())
        hint = suggest(text, [*map(str, keywords), *others])
        raise InvalidValue(f"{quote(text)} is neither a list such as 2-5,8 nor a keyword; {hint}")

    return parse


def _cpus(text: str) -> Wish:
    word, colon, name = text.partition(":")
    if word.lower() != "pool":
        return _list_or(Keyword.SHARED, Keyword.EXCLUSIVE, others=("pool:NAME",))(text)
    if colon and name.strip():
        return Pool(name.strip())
    raise InvalidValue("name the pool, as in pool:batch")


def _quota(text: str) -> Wish:
    if text.lower() == "none":
        return UNLIMITED
    if millicores := parse_millicores(text):
        return millicores
    raise InvalidValue("a quota of 0 would never run; write none to lift the quota")


def _period(text: str) -> Wish:
    if 1000 <= (period := parse_microseconds(text)) <= 1_000_000:
        return period
    raise InvalidValue(f"{quote(text)} is outside 1ms to 1s")


def _memory(text: str, least: int = 4096) -> Wish:
    size = parse_memory(text)
    if isinstance(size, int) and 0 < size < least:
        raise InvalidValue(f"{quote(text)} is only {size} bytes; write a unit, as in 512Mi")
    return size


def _memory_high(text: str) -> Wish:
    high = _memory(text, least=2**20)
    if (high.value if isinstance(high, Percent) else high) == 0:
        raise InvalidValue("a memory.high of 0 would stall the container; leave the setting out for no limit")
    return high


def _refused(ask: Ask, why: str, cause: Cause = Cause.NOT_ALLOWED) -> Ask:
    return replace(ask, wish=None, refusal=why, cause=cause)


def whole_cpus_only(ask: Ask, container: Container, pod_wide: bool) -> Ask:
    """`exclusive` passes over a sidecar with a fractional request, unless it was asked for that very container."""
    request = container.resources.cpu_request
    if ask.wish is not Keyword.EXCLUSIVE or (request and request % 1000 == 0):
        return ask
    why = f"the CPU request of {request}m is not a whole number of CPUs" if request else "there is no CPU request"
    return replace(ask, wish=None, note=why) if pod_wide else _refused(ask, why, Cause.DOES_NOT_FIT)


def _fit_cpus(ask: Ask, pod: Pod, container: Container, pod_wide: bool) -> Ask:
    resources = container.resources
    # With cpuCFSQuota off kubelet sends no limit, and only the class shows that it equals the request.
    if ask.wish is Keyword.EXCLUSIVE and resources.cpu_request != resources.cpu_limit and pod.qos is not Qos.GUARANTEED:
        return _refused(ask, f"the CPU limit is not equal to the request, {NEEDS_PERMISSION}")
    return ask


def _fit_quota(ask: Ask, pod: Pod, container: Container, pod_wide: bool) -> Ask:
    limit = container.resources.cpu_limit
    if isinstance(ask.wish, int) and ask.wish > limit:
        return _refused(ask, f"it is above the container's CPU limit of {limit}m, {NEEDS_PERMISSION}")
    return ask


def _fit_memory(ask: Ask, pod: Pod, container: Container, pod_wide: bool) -> Ask:
    request = memory_request(pod, container)
    if not isinstance(ask.wish, int) or ask.wish <= (request or 0):
        return ask
    if request is None:
        return _refused(
            ask, "request unknown: an annotation may ask for no more than the memory request", Cause.REQUEST_UNKNOWN
        )
    if pod_wide:
        return replace(ask, wish=request, note=f"clamped to the memory request of {show_bytes(request)}")
    return _refused(ask, f"it is above the container's memory request of {show_bytes(request)}, {NEEDS_PERMISSION}")


def _fit_any(ask: Ask, pod: Pod, container: Container, pod_wide: bool) -> Ask:
    return ask


@dataclass(frozen=True, slots=True)
class Term:
    parse: Callable[[str], Wish]
    # The kinds of wish that no request covers.
    beyond: tuple[type, ...] = ()
    # Holds any other wish to what the container requests.
    fit: Callable[[Ask, Pod, Container, bool], Ask] = _fit_any


TERMS = {
    Setting.CPUSET: Term(_cpus, beyond=(CpuSet, Pool), fit=_fit_cpus),
    Setting.CPUSET_MEMS: Term(_list_or(Keyword.LOCAL), beyond=(CpuSet,)),
    Setting.CPU_QUOTA: Term(_quota, fit=_fit_quota),
    Setting.CPU_PERIOD: Term(_period, beyond=(int,)),
    Setting.CPU_BURST: Term(parse_percent),
    Setting.MEMORY_MIN: Term(_memory, fit=_fit_memory),
    Setting.MEMORY_LOW: Term(_memory, fit=_fit_memory),
    Setting.MEMORY_HIGH: Term(_memory_high, beyond=(int, Percent)),
}
KEYS = (*map(str, TERMS), REQUIRE)
BY_ANNOTATION_NAME = {annotation_name(key): key for key in KEYS}


def parse_wish(setting: Setting, text: str) -> Wish:
    if len(text) > _MAX_TEXT:
        raise InvalidValue(f"the value is longer than {_MAX_TEXT} characters")
    return TERMS[setting].parse(text.strip())


def parse_key(name: str, known: tuple[str, ...] = KEYS) -> str:
    """A setting's name, spelt as in a rule or as in an annotation."""
    key = BY_ANNOTATION_NAME.get(name.strip(), name.strip())
    if key not in known:
        raise InvalidValue(f"{quote(name)} is not a setting; {suggest(name, known)}")
    return key


def parse_setting(name: str) -> Setting:
    return Setting(parse_key(name, KEYS[:-1]))


def within_request(setting: Setting, ask: Ask, pod: Pod, container: Container, pod_wide: bool) -> Ask:
    """What is left of an annotation that may not go beyond the pod's request."""
    term = TERMS[setting]
    if isinstance(ask.wish, term.beyond):
        return _refused(ask, f"it goes beyond the pod's request, {NEEDS_PERMISSION}")
    return term.fit(ask, pod, container, pod_wide)


def may_exceed_request(setting: Setting, wish: Wish | None) -> bool:
    """Whether some pod would get more than it requests: a plain number takes no notice of the request."""
    return isinstance(wish, (*TERMS[setting].beyond, int))
