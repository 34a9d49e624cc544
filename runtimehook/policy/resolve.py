"""Resolves rules and annotations into one container's settings.

For each key the strongest source wins: the first matching rule that sets it, then the container's annotation, then
the pod's, then Koordinator's. A source that wins and is then refused does not hand over to a weaker one.
Only a start-up duration can be shortened by a weaker source.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from runtimehook.model.cluster import RESOURCE
from runtimehook.model.errors import InvalidValue
from runtimehook.model.settings import OF_A_GRANT, Ask, Cause, Setting, Settings, annotation_name
from runtimehook.model.wishes import DEFAULT_STARTUP_SECONDS
from runtimehook.model.workload.annotations import MEMORY_QOS
from runtimehook.model.workload.bounds import MOST_UNKNOWN, UNREAD, WHY_UNREAD
from runtimehook.model.workload.pods import Container, Pod, Qos
from runtimehook.policy import vocabulary
from runtimehook.policy.config import Config
from runtimehook.policy.koordinator import Koordinator
from runtimehook.policy.matching import Annotation, PodView
from runtimehook.policy.vocabulary import REQUIRE

_MOST_EXPLAINED = 2  # Every container's record repeats these explanations.


def _expected(view: PodView, container: str) -> tuple[frozenset[Setting], list[str]]:
    """Returns the settings that the container's `require` annotation names, and what is wrong with its text."""
    annotation = view.annotations(container).get(REQUIRE) if REQUIRE in view.mentioned else None
    if annotation is None:
        return frozenset(), []
    if annotation.text == UNREAD:  # It may have named any setting.
        return frozenset(vocabulary.TERMS), [f"{annotation.name}: {WHY_UNREAD}"]
    named, unknown, faults = set(), [], []
    for word in annotation.text.strip(" []").replace(",", " ").split(maxsplit=2 * len(Setting)):
        if vocabulary.BY_ANNOTATION_NAME.get(word, word) in vocabulary.TERMS:
            named.add(vocabulary.parse_setting(word))
        else:
            unknown.append(word)
    for word in unknown[:1]:
        try:
            vocabulary.parse_setting(word)
        except InvalidValue as error:
            faults.append(f"{annotation.name}: {error}")
    return frozenset(named), faults


def _required(view: PodView, container: str, expected: frozenset[Setting], warnings: list[str]) -> frozenset[Setting]:
    """Returns the settings without which the container does not start."""
    if (by_rule := view.matched(container).require) is not None:
        return by_rule
    if expected and not any(REQUIRE in allowance.keys for allowance in view.allowances):
        name = view.annotations(container)[REQUIRE].name
        warnings.append(f"{name}: allowAnnotations does not allow it in this namespace")
        return frozenset()
    return expected


def _annotated(view: PodView, setting: Setting, annotation: Annotation, pod: Pod, container: Container) -> Ask:
    ask = annotation.bare_ask
    allowances = [allowance for allowance in view.allowances if setting in allowance.keys]
    if not allowances:
        return replace(ask, refusal="allowAnnotations does not allow it in this namespace")
    if isinstance(annotation.wish, InvalidValue):
        return replace(ask, refusal=str(annotation.wish), cause=Cause.INVALID)
    capped = not any(allowance.beyond_request for allowance in allowances)
    ask = Ask(ask.text, ask.source, annotation.wish, capped=capped)
    ask = vocabulary.whole_cpus_only(ask, container, annotation.pod_wide, pod)
    if view.config.exclusive_needs_resource:
        ask = vocabulary.within_resource(ask, container, pod)
    return vocabulary.within_request(setting, ask, pod, container, annotation.pod_wide) if capped else ask


def _startup_duration(asks: dict[Setting, Ask], annotated: Ask) -> Ask:
    """Chooses the start-up duration. An annotation can shorten a rule's, even a default one, but not prolong it."""
    duration, quota = asks[Setting.STARTUP_DURATION], asks.get(Setting.STARTUP_CPU_QUOTA)
    if not isinstance(annotated.wish, int):
        return duration
    if duration.by_rule and isinstance(duration.wish, int):
        return annotated if annotated.wish < duration.wish else duration
    if quota and quota.by_rule and annotated.wish > DEFAULT_STARTUP_SECONDS:
        note = f"an annotation cannot prolong its start-up quota to {annotated.text}"
        return Ask(f"{DEFAULT_STARTUP_SECONDS}s", quota.source, DEFAULT_STARTUP_SECONDS, by_rule=True, note=note)
    return annotated


def _may_have_resource(view: PodView, pod: Pod, require: frozenset[Setting]) -> bool:
    """Whether the pod requires CPUs that only its extended resource, which CRI does not carry, could ask for."""
    if not view.config.cluster.advertise or pod.watched or pod.is_static:
        return False
    asked = Setting.CPUSET in view.mentioned or any(Setting.CPUSET in rule.asks for rule in view.rules)
    return REQUIRE in view.mentioned and not asked and not require.isdisjoint((Setting.CPUSET, *OF_A_GRANT))


def _add_annotated(asks: dict[Setting, Ask], view: PodView, pod: Pod, container: Container) -> None:
    """Adds the container's annotations to `asks`, for the settings that no rule has set."""
    annotations = view.annotations(container.name)
    for key, annotation in annotations.items():
        if key != REQUIRE and key not in asks:
            asks[Setting(key)] = _annotated(view, Setting(key), annotation, pod, container)
    invalid = [key for key, ask in asks.items() if ask.cause is Cause.INVALID and not ask.by_rule]
    for key in invalid[_MOST_EXPLAINED:]:
        asks[key] = annotations[key].unexplained
    if duration := annotations.get(Setting.STARTUP_DURATION):
        annotated = _annotated(view, Setting.STARTUP_DURATION, duration, pod, container)
        asks[Setting.STARTUP_DURATION] = _startup_duration(asks, annotated)


def settings_for(config: Config, pod: Pod, container: Container) -> Settings:
    view = PodView.of(config, pod)
    if not (view.rules or view.mentioned or view.warnings or config.koordinator):
        return Settings()  # a fast path for most pods
    matched = view.matched(container.name)
    expected, faults = _expected(view, container.name)
    misread = (*view.misspelt_require, *faults)
    if matched.ignored_by:
        return Settings(ignored_by=matched.ignored_by, matched=matched.names, expects=expected, misread=misread)
    asks = {key: vocabulary.whole_cpus_only(ask, container, wide, pod) for key, (ask, wide) in matched.asks.items()}
    if view.mentioned:
        _add_annotated(asks, view, pod, container)
    warnings, request = [*view.warnings, *faults], None
    require = _required(view, container.name, expected, warnings)
    if config.koordinator:
        theirs = Koordinator(pod, container.name)
        asks, request = theirs.asks | asks, theirs.memory_request
        warnings += theirs.warnings
    if require and Setting.CPUSET not in asks and _may_have_resource(view, pod, require):
        why = f"the API server has not told whether it has {RESOURCE}"
        asks[Setting.CPUSET] = Ask("", f"resource {RESOURCE}", None, refusal=why, cause=Cause.REQUEST_UNKNOWN)
    shown = tuple(warnings[:MOST_UNKNOWN])
    settings = Settings(asks, require, "", shown, matched.priority, request, matched.names, expected, misread)
    if Setting.CPUSET in asks and settings.relies_on_grant:
        asks[Setting.CPUSET] = vocabulary.as_required(asks[Setting.CPUSET], container, pod)
    return settings


def mentions(pod: Pod, settings: Iterable[Setting]) -> bool:
    """Whether an annotation names one of these settings, for the pod or for any container."""
    return any(name in key for name in map(annotation_name, settings) for key in pod.annotations)


def needs_requests(config: Config, pod: Pod) -> bool:
    """Whether some container of the pod may be asked a value that depends on a memory request that CRI lacks."""
    if pod.qos in (Qos.GUARANTEED, Qos.BEST_EFFORT):
        return False
    view = PodView.of(config, pod)
    return view.needs_requests or (config.koordinator and MEMORY_QOS in pod.annotations)


def required_for(config: Config, pod: Pod, container: str) -> frozenset[Setting]:
    """Returns the settings that a container requires. It parses no value, so it works even if settings_for fails."""
    view = PodView.of(config, pod)
    if view.matched(container).ignored_by:
        return frozenset()
    return _required(view, container, _expected(view, container)[0], [])


def requires_anything(config: Config, pod: Pod) -> bool:
    """Whether a rule or an annotation may hold back some container of the pod."""
    view = PodView.of(config, pod)
    allowed = any(REQUIRE in allowance.keys for allowance in view.allowances)
    return any(rule.require for rule in view.rules) or (allowed and REQUIRE in view.mentioned)
