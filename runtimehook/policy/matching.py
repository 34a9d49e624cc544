"""Finds the rules and annotations that concern a pod. This is done once for the pod, not for each container."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import compress

from msgspec import Struct

from runtimehook.model.cluster import RESOURCE
from runtimehook.model.errors import InvalidValue, quote, suggest
from runtimehook.model.settings import PROTECTIONS, Ask, Cause, Setting
from runtimehook.model.wishes import Keyword, Wish
from runtimehook.model.workload.annotations import DOMAIN, KOORDINATOR_KEYS, NOTES, resembles_require, split_annotation
from runtimehook.model.workload.bounds import UNREAD, WHY_UNREAD
from runtimehook.model.workload.pods import Pod
from runtimehook.policy import vocabulary
from runtimehook.policy.config import Config
from runtimehook.policy.rules import ANY, Rule

_MAX_SHOWN = 64
_LONGEST_HINT = 200  # Each container's record has a copy.


class Annotation(Struct, frozen=True, dict=True):
    name: str
    text: str
    key: str
    pod_wide: bool
    kind: str = "annotation"

    @cached_property
    def bare_ask(self) -> Ask:
        """Its text and source, which all the pod's containers share."""
        text = self.text.strip()
        shown = text if text.isprintable() and len(text.encode()) <= _MAX_SHOWN else quote(text)
        return Ask(shown, f"{self.kind} {self.name}", wish=None)

    @cached_property
    def unexplained(self) -> Ask:
        """Stands for a value that cannot be used, in a pod that has several."""
        return Ask("...", self.bare_ask.source, None, refusal="its value cannot be used either", cause=Cause.INVALID)

    @cached_property
    def wish(self) -> Wish | InvalidValue:
        if self.text == UNREAD:
            return InvalidValue(WHY_UNREAD)
        try:
            return vocabulary.parse_wish(Setting(self.key), self.text.strip())
        except InvalidValue as error:
            return InvalidValue(str(error))  # A copy has no traceback, which would keep the pod in memory.


class Matched(Struct, frozen=True):
    """The combined result of the rules that match a container. For each key, the first rule that has it wins."""

    names: tuple[str, ...]
    asks: Mapping[Setting, tuple[Ask, bool]]  # the flag says whether the rule is for all the pod's containers
    require: frozenset[Setting] | None
    ignored_by: str
    priority: int

    @classmethod
    def of(cls, rules: Sequence[Rule]) -> "Matched":
        return cls(
            tuple(dict.fromkeys(rule.name for rule in rules)),  # A ResourceRule may have the name of a config's rule.
            {key: (ask, rule.match.containers == ANY) for rule in reversed(rules) for key, ask in rule.asks.items()},
            next((rule.require for rule in rules if rule.require is not None), None),
            next((f"rule {rule.name}" if rule.ignore else "" for rule in rules if rule.ignore is not None), ""),
            next((rule.priority for rule in rules if rule.priority is not None), 0),
        )


class PodView:
    def __init__(self, config: Config, pod: Pod) -> None:
        self.config = config
        self.rules = config.index.matching(pod)
        self.allowances = [one for one in config.allowances if pod.namespace in one.namespaces]
        self._matched: dict[tuple[bool, ...], Matched] = {}
        # Annotations are indexed by container, with None for the whole pod, and then by key.
        self._annotations: defaultdict[str | None, dict[str, Annotation]] = defaultdict(dict)
        self._unknown: list[str] = []
        for name, text in pod.annotations.items():
            if parts := split_annotation(name):
                key, container = parts
                self._annotations[container][key] = Annotation(name, text, key, container is None)
            elif name not in (*KOORDINATOR_KEYS, *NOTES):
                self._unknown.append(name)
        for container in pod.exclusive_cpus:
            if Setting.CPUSET not in self.annotations(container):
                asked = Annotation(RESOURCE, Keyword.EXCLUSIVE, Setting.CPUSET, False, "resource")
                self._annotations[container][Setting.CPUSET] = asked
        self.mentioned = {key for keys in self._annotations.values() for key in keys}

    @classmethod
    def of(cls, config: Config, pod: Pod) -> "PodView":
        view = pod.derived.get(cls)
        if not isinstance(view, cls) or view.config is not config:
            view = pod.derived[cls] = cls(config, pod)
        return view

    def matched(self, container: str) -> Matched:
        which = tuple(container in rule.match.containers for rule in self.rules)
        if which not in self._matched:
            self._matched[which] = Matched.of(list(compress(self.rules, which)))
        return self._matched[which]

    def annotations(self, container: str) -> dict[str, Annotation]:
        """Returns the annotations that apply to a container, by key. Its own override those for the whole pod."""
        return self._annotations.get(None, {}) | self._annotations.get(container, {})

    @cached_property
    def needs_requests(self) -> bool:
        """Whether a rule or an annotation of ours depends on a memory request."""
        by_rule = any(rule.needs_request(setting) for rule in self.rules for setting in PROTECTIONS)
        return by_rule or not self.mentioned.isdisjoint(PROTECTIONS)

    @cached_property
    def warnings(self) -> tuple[str, ...]:
        return tuple(map(_unknown, sorted(self._unknown)))

    @cached_property
    def misspelt_require(self) -> tuple[str, ...]:
        return tuple(map(_unknown, filter(resembles_require, sorted(self._unknown))))


def _unknown(name: str) -> str:
    prefix, _, tail = name.partition("/")
    names = vocabulary.BY_ANNOTATION_NAME
    forms = (f"{DOMAIN}/{one}" if prefix.count(".") < 2 else f"{one}.{DOMAIN}/{tail[:63]}" for one in names)
    hint = suggest(name, forms)
    hint = hint if len(hint) <= _LONGEST_HINT else "it names no setting"
    return f"the annotation {quote(name)} is unknown; {hint}"
