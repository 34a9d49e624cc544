"""Defines the keys that rules and annotations share, and limits an annotation to what its pod requests."""

from msgspec.structs import replace

from runtimehook.model.cluster import RESOURCE
from runtimehook.model.errors import InvalidValue, quote, suggest
from runtimehook.model.quantity import show_bytes
from runtimehook.model.settings import Ask, Cause, Ceiling, Setting, annotation_name
from runtimehook.model.wishes import Keyword, Wish
from runtimehook.model.workload.bounds import LONGEST_VALUE
from runtimehook.model.workload.fail_closed import WAIT_CONTAINER
from runtimehook.model.workload.pods import Container, Pod, Qos, cpu_request, memory_request
from runtimehook.model.workload.resources import MOST_SHARES, Resource

REQUIRE = "require"
NEEDS_PERMISSION = "which needs beyondRequest in allowAnnotations"


def _refused(ask: Ask, why: str, cause: Cause = Cause.NOT_ALLOWED) -> Ask:
    return replace(ask, wish=None, refusal=why, cause=cause)


def whole_cpus_only(ask: Ask, container: Container, pod_wide: bool, pod: Pod) -> Ask:
    """Drops `exclusive` for a fractional CPU request: with a note if it is pod-wide, and otherwise as a refusal."""
    if ask.wish is not Keyword.EXCLUSIVE:
        return ask
    if container.name == WAIT_CONTAINER:  # Admission gives it the resources of a container that is pinned.
        return replace(ask, wish=None, note="it only waits for the daemon")
    resources = container.resources
    request = cpu_request(pod, resources)
    if resources.cpu_shares == MOST_SHARES and request != resources.cpu_limit:
        return replace(ask, note=f"its CPU request may be larger: the runtime is told of no more than {request}m")
    if request and request % 1000 == 0:
        return ask
    why = f"the CPU request of {request}m is not a whole number of CPUs" if request else "there is no CPU request"
    return replace(ask, wish=None, note=why) if pod_wide else _refused(ask, why, Cause.DOES_NOT_FIT)


def as_required(ask: Ask, container: Container, pod: Pod) -> Ask:
    """Refuses a required `exclusive` that `whole_cpus_only` has dropped, if the request is above one CPU.

    A container below one CPU is taken for a sidecar. A larger one is most likely the very one that should be pinned.
    """
    dropped = ask.wish is None and not ask.refusal and container.name != WAIT_CONTAINER
    if dropped and cpu_request(pod, container.resources) > 1000:
        return _refused(ask, ask.note, Cause.DOES_NOT_FIT)
    return ask


def within_resource(ask: Ask, container: Container, pod: Pod) -> Ask:
    """Refuses a tenant's `exclusive` beyond the extended resource, which is all that a ResourceQuota can count."""
    if ask.wish is not Keyword.EXCLUSIVE or pod.is_static:
        return ask
    if not pod.watched:
        return _refused(ask, f"the API server has not told whether it has {RESOURCE}", Cause.REQUEST_UNKNOWN)
    named, request = pod.exclusive_cpus.get(container.name, 0), cpu_request(pod, container.resources)
    if Resource.CPU_REQUEST in pod.shared_resources:  # Its containers share one grant.
        named, request = pod.scheduled_cpus, pod.spec_amounts.get(Resource.CPU_REQUEST, request)
    if named >= request // 1000:
        return ask
    return _refused(ask, f"exclusiveNeedsResource is on, so it needs {request // 1000} of {RESOURCE}, and has {named}")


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


# The settings that a rule or an annotation can ask for, each with its parser.
TERMS = {key: key.row.parse for key in Setting if key.row.parse}
KEYS = (*map(str, TERMS), REQUIRE)
BY_ANNOTATION_NAME = {annotation_name(key): key for key in KEYS}


def parse_wish(setting: Setting, text: str) -> Wish:
    if len(text) > LONGEST_VALUE:
        raise InvalidValue(f"the value is longer than {LONGEST_VALUE} characters")
    return TERMS[setting](text.strip())


def parse_key(name: str, known: tuple[str, ...] = KEYS) -> str:
    """Returns the key for a setting's name, which may be spelt as in a rule or as in an annotation."""
    key = BY_ANNOTATION_NAME.get(name.strip(), name.strip())
    if key not in known:
        raise InvalidValue(f"{quote(name)} is not a setting; {suggest(name, known)}")
    return key


def parse_setting(name: str) -> Setting:
    return Setting(parse_key(name, KEYS[:-1]))


def within_request(setting: Setting, ask: Ask, pod: Pod, container: Container, pod_wide: bool) -> Ask:
    """Clamps or refuses an annotation's ask, so that it does not go beyond what the pod requests."""
    if isinstance(ask.wish, setting.row.beyond):
        return _refused(ask, f"it goes beyond the pod's request, {NEEDS_PERMISSION}")
    ceiling, resources = setting.row.ceiling, container.resources
    # With cpuCFSQuota off kubelet sends no limit, and only the class shows that it equals the request.
    if ceiling is Ceiling.CPU_REQUEST and ask.wish is Keyword.EXCLUSIVE and pod.qos is not Qos.GUARANTEED:
        if resources.cpu_request != resources.cpu_limit:
            return _refused(ask, f"the CPU limit is not equal to the request, {NEEDS_PERMISSION}")
    elif ceiling is Ceiling.CPU_LIMIT and isinstance(ask.wish, int) and ask.wish > resources.cpu_limit:
        return _refused(ask, f"it is above the container's CPU limit of {resources.cpu_limit}m, {NEEDS_PERMISSION}")
    elif ceiling is Ceiling.MEMORY_REQUEST:
        return _fit_memory(ask, pod, container, pod_wide)
    return ask


def may_exceed_request(setting: Setting, wish: Wish | None) -> bool:
    """Whether a wish could give some pod more than it requests, as a fixed number can."""
    return isinstance(wish, setting.row.beyond) or (isinstance(wish, int) and setting.row.ceiling is not None)
