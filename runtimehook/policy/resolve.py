"""From rules and annotations to one container's settings.

For each key the strongest source wins: the first matching rule that sets it, then the container's annotation, then
the pod's, then Koordinator's. A source that wins and is then refused does not hand over to a weaker one.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from runtimehook.model.errors import InvalidValue, quote, suggest
from runtimehook.model.settings import PROTECTIONS, Ask, Cause, Setting, Settings, annotation_name
from runtimehook.model.workload import KOORDINATOR_KEYS, MEMORY_QOS, Container, Pod, Qos
from runtimehook.policy import vocabulary
from runtimehook.policy.config import ANY, Allowance, Config, Rule
from runtimehook.policy.koordinator import Koordinator
from runtimehook.policy.vocabulary import BY_ANNOTATION_NAME, REQUIRE

DOMAIN = "runtimehook.io"
_MAX_WARNINGS = 8
_MAX_SHOWN = 64


@dataclass(frozen=True, slots=True)
class _Annotation:
    name: str
    text: str
    pod_wide: bool


class _Sources:
    def __init__(self, config: Config, pod: Pod, container: str) -> None:
        self.misses = {rule.name: rule.match.miss(pod, container) for rule in config.rules}
        self.rules: list[Rule] = [rule for rule in config.rules if not self.misses[rule.name]]
        self.allowances: list[Allowance] = [one for one in config.allowances if pod.namespace in one.namespaces]
        self.ignored_by = next((f"rule {r.name}" if r.ignore else "" for r in self.rules if r.ignore is not None), "")
        self.warnings: list[str] = []
        self.annotations: dict[str, _Annotation] = {}
        for name in sorted(pod.annotations.keys() - KOORDINATOR_KEYS):
            self._read(name, pod.annotations[name], container)

    def _read(self, name: str, text: str, container: str) -> None:
        prefix, _, tail = name.partition("/")
        pod_wide = prefix == DOMAIN
        word = tail if pod_wide else prefix.removesuffix("." + DOMAIN)
        if word in BY_ANNOTATION_NAME and word != prefix:
            key = BY_ANNOTATION_NAME[word]
            if (key not in self.annotations) if pod_wide else tail == container:
                self.annotations[key] = _Annotation(name, text, pod_wide)
        elif len(self.warnings) < _MAX_WARNINGS:
            forms = (
                f"{DOMAIN}/{n}" if prefix.count(".") < 2 else f"{n}.{DOMAIN}/{tail[:63]}" for n in BY_ANNOTATION_NAME
            )
            self.warnings.append(f"the annotation {quote(name)} is unknown; {suggest(name, forms)}")

    def required(self) -> frozenset[Setting]:
        for rule in self.rules:
            if rule.require is not None:
                return rule.require
        annotation = self.annotations.get(REQUIRE)
        if annotation is None:
            return frozenset()
        if not any(REQUIRE in allowance.keys for allowance in self.allowances):
            self.warnings.append(f"{annotation.name}: allowAnnotations does not allow it in this namespace")
            return frozenset()
        required = set()
        for word in annotation.text.strip(" []").replace(",", " ").split(maxsplit=2 * len(Setting)):
            try:
                required.add(vocabulary.parse_setting(word))
            except InvalidValue as error:
                self.warnings.append(f"{annotation.name}: {error}")
        return frozenset(required)

    def ask(self, setting: Setting, pod: Pod, container: Container) -> Ask | None:
        for rule in self.rules:
            if setting in rule.asks:
                return vocabulary.whole_cpus_only(rule.asks[setting], container, rule.match.containers == ANY)
        annotation = self.annotations.get(setting)
        if annotation is None:
            return None
        text = annotation.text.strip()
        shown = text if len(text) <= _MAX_SHOWN and text.isprintable() else quote(text)
        ask = Ask(shown, f"annotation {annotation.name}", wish=None)
        allowances = [allowance for allowance in self.allowances if setting in allowance.keys]
        if not allowances:
            return replace(ask, refusal="allowAnnotations does not allow it in this namespace")
        try:
            ask = replace(ask, wish=vocabulary.parse_wish(setting, text))
        except InvalidValue as error:
            return replace(ask, refusal=str(error), cause=Cause.INVALID)
        ask = vocabulary.whole_cpus_only(ask, container, annotation.pod_wide)
        if any(allowance.beyond_request for allowance in allowances):
            return ask
        return vocabulary.within_request(setting, ask, pod, container, annotation.pod_wide)


def settings_for(config: Config, pod: Pod, container: Container) -> Settings:
    sources = _Sources(config, pod, container.name)
    if sources.ignored_by:
        return Settings(ignored_by=sources.ignored_by, rules=sources.misses)
    asks = {setting: ask for setting in vocabulary.TERMS if (ask := sources.ask(setting, pod, container))}
    require = sources.required()
    priority = next((rule.priority for rule in sources.rules if rule.priority is not None), 0)
    request = None
    if config.koordinator:
        theirs = Koordinator(pod, container.name)
        asks, request = theirs.asks | asks, theirs.memory_request
        sources.warnings += theirs.warnings
    return Settings(
        asks, require, warnings=tuple(sources.warnings), priority=priority, memory_request=request, rules=sources.misses
    )


def mentions(pod: Pod, settings: Iterable[Setting]) -> bool:
    """Whether an annotation names one of these settings, for the pod or for any container."""
    return any(name in key for name in map(annotation_name, settings) for key in pod.annotations)


def needs_requests(config: Config, pod: Pod) -> bool:
    """Whether some container of the pod may be asked a value that depends on a memory request that CRI lacks."""
    if pod.qos in (Qos.GUARANTEED, Qos.BEST_EFFORT):
        return False
    return (
        mentions(pod, PROTECTIONS)
        or (config.koordinator and MEMORY_QOS in pod.annotations)
        or any(any(map(rule.needs_request, PROTECTIONS)) and not rule.match.miss(pod, None) for rule in config.rules)
    )


def required_for(config: Config, pod: Pod, container: str) -> frozenset[Setting]:
    """Only what must hold: this parses no value, so it can still answer after settings_for has failed."""
    sources = _Sources(config, pod, container)
    return frozenset() if sources.ignored_by else sources.required()
