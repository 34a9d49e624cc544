"""One container's plan, and the draft in which it is put together."""

from collections.abc import Mapping

from msgspec import Struct

from runtimehook.model.cgroups import Placement
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.node import Node
from runtimehook.model.quantity import UNLIMITED
from runtimehook.model.settings import NOTHING, Cause, Outcome, Setting, Settings, Value, Values, show
from runtimehook.model.wishes import Wish
from runtimehook.model.workload.pods import Container, Pod
from runtimehook.plan.cpus.grants import Supply

NOT_ENFORCEABLE = "not enforceable on the host: this runtime gives the container no cgroup there"

STARTUP_OVER = "its start-up is over"
_LONGEST_REASON = 512  # A reason can repeat a list of CPUs that a pod has written.


def wish_for(settings: Settings, setting: Setting) -> Wish | None:
    """Returns the value that is asked for, whether or not the node can give it."""
    return ask.wish if (ask := settings.asks.get(setting)) else None


class Plan(Struct, frozen=True):
    values: Values = NOTHING
    outcomes: Mapping[Setting, Outcome] = {}
    pool: str = ""
    # In an elastic pool the cpuset is an upper bound. The pool's controller narrows it in the kernel, not in the spec.
    elastic: bool = False
    # The container has no cpuset, and runs in the shared pool that its pod's cgroup carries. So no grant changes this
    # plan.
    follows_pod: bool = False
    ceiling: int = 0  # the quota up to which the container may borrow; 0 if it may not
    # The quota of ours that it has with no loan and no start-up quota, or None if it then has kubelet's.
    usual_quota: int | None = None

    @property
    def has_startup_quota(self) -> bool:
        outcome = self.outcomes.get(Setting.STARTUP_CPU_QUOTA)
        return outcome is not None and outcome.state == "given"

    def own_quota(self, container: Container) -> int:
        """Returns the quota that the container has without a loan."""
        return self.values.cpu_quota or container.resources.quota

    def refusals(self) -> dict[Setting, str]:
        return {key: outcome.reason for key, outcome in self.outcomes.items() if outcome.state == "refused"}

    def summary(self) -> str:
        """Lists the settings that were asked for and given, in words that do not change when the shared pool does."""
        words = []
        for key, one in sorted(self.outcomes.items()):
            if one.state == "given" and one.asked:
                as_asked = one.asked.lower() == "shared" or not key.row.file or (self.elastic and key is Setting.CPUSET)
                words.append(f"{key} {one.asked if as_asked else show(key, self.values.get(key))}")
            elif key is Setting.STARTUP_CPU_QUOTA and one.reason == STARTUP_OVER:
                words.append(f"its usual CPU quota ({STARTUP_OVER})")
        return ", ".join(words)


class Draft(Struct):
    settings: Settings
    pod: Pod
    container: Container
    node: Node
    placement: Placement | None  # None while it is not known
    supply: Supply
    # The container's exclusive CPUs, and why it has too few. If it asks for some and both are empty, it has finished.
    grant: CpuSet = EMPTY
    shortage: str = ""
    # Whether the container runs on CPUs that were chosen for it or its pod, so that it needs no quota.
    placed: bool = False
    values: dict[Setting, Value] = {}
    outcomes: dict[Setting, Outcome] = {}
    # The pod's exclusive CPUs, if the container must run there because the pod pays for no others.
    pod_cpus: CpuSet = EMPTY
    # The cpuset that another agent has given the container. The shared pool only narrows it.
    found_cpus: CpuSet = EMPTY
    repaired: bool = False  # see Sandbox
    starting_up: bool = False  # see Run
    pool: str = ""
    elastic: bool = False
    follows_pod: bool = False  # see Plan
    ceiling: int = 0
    usual_quota: int | None = None

    @property
    def memory_limit(self) -> int:
        """The memory limit in bytes, or 0 if there is none."""
        limit = self.values.get(Setting.MEMORY_LIMIT, self.container.resources.memory_limit)
        return limit if isinstance(limit, int) and 0 < limit < UNLIMITED else 0

    def obstacle(self, setting: Setting) -> tuple[str, Cause] | None:
        """Returns why this container cannot have the setting on this node, whatever its value."""
        if self.placement and self.placement.parent is None:
            return NOT_ENFORCEABLE, Cause.UNSUPPORTED
        if setting.controller == "cpuset":
            if self.node.kubelet.static_cpu_policy:
                return "kubelet's static CPU policy owns cpusets on this node", Cause.OTHER_OWNER
            if self.container.pinned:
                return "the create request came with a cpuset, so kubelet or another plugin owns it", Cause.OTHER_OWNER
        why = self.node.unsupported.get(setting)
        return (why, Cause.UNSUPPORTED) if why else None

    def wish(self, setting: Setting) -> Wish | None:
        """Returns the value asked for. If the ask is skipped or refused, notes that outcome and returns None."""
        ask = self.settings.asks.get(setting)
        if ask is None:
            return None
        if ask.wish is None and not ask.refusal:
            self.skip(setting, ask.note)
        elif refusal := (ask.refusal, ask.cause) if ask.refusal else self.obstacle(setting):
            self.refuse(setting, *refusal)
        else:
            return ask.wish
        return None

    def wish_of_grant(self, setting: Setting) -> Wish | None:
        """Like `wish`, for a setting that applies only to a grant. Call it after the cpuset has been given."""
        ask, cpus = self.settings.asks[setting], self.outcomes.get(Setting.CPUSET)
        if (self.grant and self.placed) or ask.refusal:
            return self.wish(setting)
        if cpus and cpus.state == "refused" and (self.grant or setting in self.settings.require):
            self.refuse(setting, f"it has no CPUs to itself: {cpus.reason}", Cause(cpus.cause))
        else:
            self.skip(setting, "it has no exclusive CPUs")
        return None

    def give(self, setting: Setting, value: Value, note: str = "") -> None:
        ask = self.settings.asks[setting]
        if setting.row.file:
            self.values[setting] = value
        self.outcomes[setting] = Outcome("given", ask.source, ask.text, "; ".join(filter(None, (ask.note, note))))

    def imply(self, setting: Setting, value: Value, source: str) -> None:
        """Sets a value that follows from another setting, such as the lifted quota of exclusive CPUs."""
        self.values[setting] = value
        self.outcomes.setdefault(setting, Outcome("given", source))

    def skip(self, setting: Setting, why: str) -> None:
        ask = self.settings.asks[setting]
        self.outcomes[setting] = Outcome("skipped", ask.source, ask.text, why)

    def refuse(self, setting: Setting, why: str, cause: Cause = Cause.DOES_NOT_FIT) -> None:
        ask = self.settings.asks[setting]
        self.values.pop(setting, None)
        self.outcomes[setting] = Outcome("refused", ask.source, ask.text, why[:_LONGEST_REASON], cause)

    def give_the_rest(self) -> None:
        """Gives each setting that has no logic of its own exactly as it was asked for."""
        for setting in self.settings.asks.keys() - self.outcomes.keys():
            if isinstance(wish := self.wish(setting), int):
                self.give(setting, wish)

    def plan(self) -> Plan:
        return Plan(
            Values.of(self.values),
            self.outcomes,
            self.pool,
            self.elastic,
            self.follows_pod,
            self.ceiling,
            self.usual_quota,
        )
