"""Works out the values that the cgroups above containers need, and shares those cgroups with their other writers.

memory.min and memory.low protect nothing unless every ancestor has at least the sum below it. A pod's own quota and
burst would still throttle a container whose values were raised.

An ancestor gets the larger of the value that we found there and the value that we need. Any value that its mark does
not name counts as found, and is restored later.
"""

from collections import Counter
from typing import NamedTuple, cast

from msgspec import Struct

from runtimehook.model.cgroups import lineage
from runtimehook.model.quantity import UNLIMITED, ceil_div
from runtimehook.model.records import Holding, Holdings
from runtimehook.model.settings import NOTHING, PROTECTIONS, Setting, Value, Values
from runtimehook.model.workload.resources import DEFAULT_PERIOD, MIN_QUOTA, quota_for
from runtimehook.plan.draft import Plan
from runtimehook.plan.entries import Run, Sandbox

BANDWIDTH = (Setting.CPU_QUOTA, Setting.CPU_PERIOD, Setting.CPU_BURST)

_SECOND = 1_000_000
_PERCENT_OF_CPU = _SECOND // 100  # systemd keeps a quota only in whole percent


class Aim(NamedTuple):
    """What one file of an ancestor should hold now, and what to restore there later."""

    target: Value
    found: Value
    release: bool  # Whether the file stops being ours once it has the target and systemd knows.
    unlent: int | None = None  # What systemd should have in place of a quota that includes loans.

    @property
    def holding(self) -> Holding:
        lasting = () if self.unlent in (None, self.found) else (self.unlent,)
        return Holding((*lasting, self.target), self.found)


class _Bandwidth(Struct, frozen=True):
    """What a pod's containers add up to."""

    quota: int  # microseconds per second
    raised: bool
    kubelets: int  # the sum of the CPU limits that kubelet has stated, in millicores
    burst: int
    # Whether kubelet is retrying a refused resize. It writes the pod's quota before each try.
    waiting: bool = False
    # kubelet's CFS period, or 0 if the sandbox does not state it.
    period: int = 0
    unlent: int = 0  # `quota` without the loans; 0 if only loans raise it

    @property
    def needed(self) -> bool:
        return self.raised or self.burst > 0


_NO_BANDWIDTH = _Bandwidth(0, False, 0, 0)


def _rate(quota: int, period: int) -> int:
    return UNLIMITED if quota == UNLIMITED else ceil_div(quota * _SECOND, period)


def _quota(rate: int, period: int) -> int:
    return UNLIMITED if rate >= UNLIMITED else ceil_div(rate * period, _SECOND)


def _whole_percent(rate: int, period: int) -> int:
    return _quota(ceil_div(rate, _PERCENT_OF_CPU) * _PERCENT_OF_CPU, period)


def _highest_rate(run: Run, wanted: Values, own: int) -> int:
    """The pod's quota stays up until the container has its lower one. Another agent's that we restored is not ours."""
    sent = NOTHING if run.applied.sent.cpu_quota == run.applied.found.cpu_quota else run.applied.sent
    period = run.container.resources.period
    return max(_rate(one.cpu_quota, one.cpu_period or period) if one.cpu_quota else own for one in (wanted, sent))


def _bandwidth(sandbox: Sandbox, runs: list[tuple[Run, Values, Plan]], may_lift: bool) -> _Bandwidth:
    quota = extra = kubelets = burst = lent = 0
    raised = for_good = False
    paid, pods_loans = sandbox.account.amounts.cpu_limit, [0]
    for run, wanted, plan in runs:
        original = run.container.resources
        burst += wanted.cpu_burst or 0
        if original.quota == UNLIMITED:
            continue  # either the pod has no quota, or this is an ephemeral container, which must not lift it
        own = _rate(original.quota, original.period)
        ours = _highest_rate(run, wanted, own)
        if ours == UNLIMITED and not may_lift:
            ours = own
        loan = ours - _rate(plan.own_quota(run.container), wanted.cpu_period or original.period) if plan.ceiling else 0
        raised, for_good, lent = raised or ours > own, for_good or ours - loan > own, lent + max(loan, 0)
        quota, extra = quota + ours, extra + ours - own
        if paid and original.cpu_limit >= paid:
            pods_loans.append(max(loan, 0))
        # kubelet rounds a container's quota up to the kernel's least, but sums the limits themselves for the pod.
        kubelets += original.cpu_limit if original.quota > MIN_QUOTA else 0
    if paid:
        # Each container that inherits the pod's limit has the whole of it, and of its loan. Their sum is not the pod's.
        repeated = sum(pods_loans) - max(pods_loans)
        extra, lent = extra - repeated, lent - repeated
        quota, kubelets = UNLIMITED if quota >= UNLIMITED else paid * _SECOND // 1000 + max(extra, 0), paid
    waiting = any(slot.waiting_resize for slot in sandbox.slots.values())
    unlent = (quota if quota >= UNLIMITED else quota - lent) if for_good else 0
    return _Bandwidth(quota, raised, kubelets, burst, waiting, sandbox.pod.resources.cpu_period, unlent)


def _period(bandwidth: _Bandwidth, kernel: Values, held: Holdings) -> int:
    """Returns the period that the pod's quota is for. systemd puts the default in place of kubelet's at our call."""
    if Setting.CPU_PERIOD in held and Setting.CPU_QUOTA in held and kernel.cpu_quota in held[Setting.CPU_QUOTA].ours:
        return int(held[Setting.CPU_PERIOD].found)
    return (kernel.cpu_quota == UNLIMITED and bandwidth.period) or kernel.cpu_period or DEFAULT_PERIOD


def _protection(run: Run, wanted: Values, setting: Setting) -> int:
    """Counts the larger of the old and the new value during a resize, because the container may have either."""
    old = run.applied.sent.amount(setting) if run.progress.before_update is not None else 0
    return max(wanted.amount(setting), old)


def chain(sandbox: Sandbox) -> list[str]:
    """The ancestors through which memory protection reaches the pod's containers."""
    parent = sandbox.placement.parent if sandbox.placement else None
    return list(lineage(parent.of("memory") or "")) if parent else []


class Ancestors:
    def __init__(self, dirty: set[str]) -> None:
        """Each ancestor whose needs change is added to `dirty`."""
        self.dirty = dirty
        self._shares: dict[Sandbox, dict[tuple[str, Setting], int]] = {}
        self._sums: Counter[tuple[str, Setting]] = Counter()
        self._pods: dict[str, tuple[Sandbox, _Bandwidth]] = {}

    def update(self, sandbox: Sandbox, runs: list[tuple[Run, Values, Plan]], may_lift: bool = True) -> None:
        """Recomputes what a sandbox's live containers need. Unless `may_lift` is set, the pod keeps a quota."""
        shares = {
            (path, setting): size
            for setting in PROTECTIONS
            if (size := sum(_protection(run, wanted, setting) for run, wanted, _ in runs))
            for path in chain(sandbox)
        }
        before = self._shares.pop(sandbox, {})
        if shares:
            self._shares[sandbox] = shares
        for key in before.keys() | shares.keys():
            if change := shares.get(key, 0) - before.get(key, 0):
                self._sums[key] += change
                self.dirty.add(key[0])
                if not self._sums[key]:
                    del self._sums[key]

        path = sandbox.cgroup
        if not sandbox.inside_pod or (not runs and self._pods.get(path, (None,))[0] is not sandbox):
            return  # an earlier sandbox of a pod shares its cgroup with the present one
        old, new = self._pods.pop(path, (sandbox, _NO_BANDWIDTH))[1], _bandwidth(sandbox, runs, may_lift)
        if runs:
            self._pods[path] = sandbox, new
        if old != new and (old.needed or new.needed):
            self.dirty.add(path)

    def needs(self, path: str, period: int) -> dict[Setting, int]:
        """Returns the least values that an ancestor needs for the values below it to take effect."""
        bandwidth = self._bandwidth(path)
        quota = _whole_percent(bandwidth.quota, period) if bandwidth.raised else 0
        return {**{setting: self._sums[path, setting] for setting in PROTECTIONS}, Setting.CPU_QUOTA: quota}

    def _bandwidth(self, path: str) -> _Bandwidth:
        return self._pods[path][1] if path in self._pods else _NO_BANDWIDTH

    def kubelets_quota(self, path: str, period: int) -> int:
        """Returns the quota that the limits of a pod's containers add up to."""
        return quota_for(limits, period) if (limits := self._bandwidth(path).kubelets) else UNLIMITED

    def paths(self) -> set[str]:
        """Returns every ancestor of which the containers need something."""
        return {*(path for path, _ in self._sums), *(path for path, (_, one) in self._pods.items() if one.needed)}

    def settings(self, path: str) -> tuple[Setting, ...]:
        """Returns the settings of an ancestor on which its containers depend."""
        protections = tuple([setting for setting in PROTECTIONS if (path, setting) in self._sums])
        return (*protections, *BANDWIDTH) if self._bandwidth(path).needed else protections

    def aims(self, path: str, kernel: Values, held: Holdings, may_lower: bool) -> dict[Setting, Aim]:
        """Returns an aim for each file that must change or is ours already. It changes nothing.

        Until every container is known the sums are too low, and the caller must not set `may_lower`.
        """
        bandwidth, aims = self._bandwidth(path), {}

        def share(setting: Setting, need: int, floor: int = 0) -> int:
            now, holding = kernel.get(setting), held.get(setting)
            if not isinstance(now, int) or not (holding or need > now):
                return kernel.amount(setting)
            found = holding.found if holding and now in holding.ours else now
            target: int = max(found, need, floor, 0 if may_lower else now)
            aims[setting] = Aim(target, found, target == found or (may_lower and not need))
            return target

        period = _period(bandwidth, kernel, held)
        needs = self.needs(path, period)
        for setting in PROTECTIONS:
            share(setting, needs[setting])
        # We cannot notice a resize that writes the value that we wrote, so never go below the sum of kubelet's quotas.
        kubelets, need = quota_for(bandwidth.kubelets, period), needs[Setting.CPU_QUOTA]
        if bandwidth.waiting and need == UNLIMITED and kernel.cpu_quota != UNLIMITED:
            # kubelet would undo a lifted quota at its next try. A quota that covers the granted CPUs works as well.
            need = kubelets
        quota = share(Setting.CPU_QUOTA, need, floor=kubelets)
        if (aim := aims.get(Setting.CPU_QUOTA)) and bandwidth.raised and bandwidth.unlent < bandwidth.quota:
            unlent = max(cast(int, aim.found), kubelets, _whole_percent(bandwidth.unlent, period))
            aims[Setting.CPU_QUOTA] = aim._replace(unlent=unlent) if may_lower and unlent < quota else aim
        # The kernel refuses a quota below the burst, so the burst stays below any that kubelet may write.
        share(Setting.CPU_BURST, 0 if quota == UNLIMITED else min(bandwidth.burst, kubelets, quota))
        if period != DEFAULT_PERIOD and Setting.CPU_QUOTA in aims:
            target = kernel.amount(Setting.CPU_PERIOD) if quota == UNLIMITED else period
            aims[Setting.CPU_PERIOD] = Aim(target, period, aims[Setting.CPU_QUOTA].release)
        return aims
