"""A container's CFS shares, quota, period, burst and ceiling."""

from runtimehook.model.quantity import UNLIMITED, Percent, amount_of
from runtimehook.model.settings import Cause, Setting, Settings
from runtimehook.model.wishes import DEFAULT_STARTUP_SECONDS, PodCpus
from runtimehook.model.workload.resources import MIN_QUOTA, quota_for
from runtimehook.plan.draft import STARTUP_OVER, Draft
from runtimehook.plan.settings.cpuset import SHARED_POOL

_MOST_MILLICORES = 8192 * 1000  # No node has more, and the kernel refuses a quota that is far larger.


def _has_smaller_limit(draft: Draft) -> bool:
    """Whether a container that shares its pod's grant has a CPU limit below the grant's size. It keeps that limit."""
    ask = draft.settings.asks[Setting.CPUSET]
    return isinstance(ask.wish, PodCpus) and draft.container.resources.cpu_limit < ask.wish.count * 1000


def startup_seconds(settings: Settings) -> int:
    ask = settings.asks.get(Setting.STARTUP_DURATION)
    return ask.wish if ask and isinstance(ask.wish, int) else DEFAULT_STARTUP_SECONDS


def _capped_by_rule(draft: Draft, setting: Setting) -> str:
    """Says why an annotation may not raise the quota, if a rule has set that."""
    cap = draft.settings.asks.get(Setting.CPU_QUOTA)
    is_capped = cap and cap.by_rule and not draft.settings.asks[setting].by_rule
    return f"it is above the cpuQuota of {cap.source}" if cap and is_capped else ""


def _give_startup(draft: Draft, usual: int) -> int:
    """Gives the start-up quota if it is above the `usual` one, and returns the quota that is in force."""
    setting, millicores = Setting.STARTUP_CPU_QUOTA, draft.wish(Setting.STARTUP_CPU_QUOTA)
    quota, why = usual, "there is no start-up quota"
    if isinstance(millicores, int):
        asked = UNLIMITED if millicores == UNLIMITED else quota_for(millicores, draft.container.resources.period)
        if asked > usual and (refusal := _capped_by_rule(draft, setting)):
            draft.refuse(setting, refusal, Cause.NOT_ALLOWED)
        elif asked > usual and draft.starting_up:
            quota, why = asked, ""
            draft.give(setting, quota, f"for up to {startup_seconds(draft.settings)}s from each start")
            draft.imply(Setting.CPU_QUOTA, quota, str(setting))
        else:
            why = STARTUP_OVER if asked > usual else "its usual quota is no lower"
            draft.skip(setting, why)
    if isinstance(seconds := draft.wish(Setting.STARTUP_DURATION), int):
        if why:
            draft.skip(Setting.STARTUP_DURATION, why)
        else:
            draft.give(Setting.STARTUP_DURATION, seconds)
    return quota


def give_bandwidth(draft: Draft) -> None:
    original = draft.container.resources
    if isinstance(shares := draft.wish(Setting.CPU_SHARES), int):
        draft.give(Setting.CPU_SHARES, shares, "cgroup v2 shows it as a cpu.weight" if draft.node.cgroup_v2 else "")
    millicores = draft.wish(Setting.CPU_QUOTA)
    quota = original.quota
    if isinstance(millicores, int) and not (draft.placed and draft.settings.asks[Setting.CPU_QUOTA].gives_way):
        quota = UNLIMITED if millicores == UNLIMITED else quota_for(millicores, original.period)
        draft.give(Setting.CPU_QUOTA, quota)
    elif draft.placed and not draft.obstacle(Setting.CPU_QUOTA) and not _has_smaller_limit(draft):
        # The cpuset already limits the container. A quota of the same size would still throttle it now and then.
        quota = UNLIMITED
        draft.imply(Setting.CPU_QUOTA, quota, "exclusive CPUs" if draft.grant else "the scheduler's cpuset")
    usual, is_ours = quota, Setting.CPU_QUOTA in draft.values
    if Setting.STARTUP_CPU_QUOTA in draft.settings.asks or Setting.STARTUP_DURATION in draft.settings.asks:
        quota = _give_startup(draft, usual)
    if period := _give_period(draft, usual):
        usual, quota = (_rescaled(one, original.period, period) for one in (usual, quota))
        draft.imply(Setting.CPU_QUOTA, quota, str(Setting.CPU_PERIOD))
    draft.usual_quota = usual if is_ours or period else None
    # The kernel refuses a quota below the burst, and the usual quota must be able to come back at any time.
    _give_burst(draft, usual)
    _give_ceiling(draft, usual, period or original.period)


def _rescaled(quota: int, period: int, new_period: int) -> int:
    return UNLIMITED if quota == UNLIMITED else quota * new_period // period


def _give_period(draft: Draft, quota: int) -> int | None:
    if not isinstance(period := draft.wish(Setting.CPU_PERIOD), int):
        return None
    if (rescaled := _rescaled(quota, draft.container.resources.period, period)) < MIN_QUOTA:
        draft.refuse(Setting.CPU_PERIOD, f"the quota would be {rescaled}us, and the kernel's least is 1000us")
        return None
    draft.give(Setting.CPU_PERIOD, period)
    return period


def _is_confined_by_others(draft: Draft) -> bool:
    """Its CPUs could then be full while the shared ones look idle, and no loan would be taken back."""
    bounds = [one for one in (draft.found_cpus, draft.placement and draft.placement.cpus) if one]
    return any(not draft.node.topology.balanced - draft.supply.closed <= one for one in bounds)


def _give_ceiling(draft: Draft, usual: int, period: int) -> None:
    setting, limit = Setting.ELASTIC_CPU_QUOTA, draft.container.resources.cpu_limit
    if not isinstance(wish := draft.wish(setting), int | Percent):
        return
    cpus = draft.outcomes.get(Setting.CPUSET)
    is_confined = cpus and cpus.state == "given" and cpus.source != SHARED_POOL and cpus.asked.lower() != "shared"
    millicores = min(amount_of(wish, limit), _MOST_MILLICORES)
    if draft.placed or draft.container.pinned or is_confined or _is_confined_by_others(draft):
        draft.skip(setting, "it has exclusive CPUs" if draft.grant else "it does not run on all the shared CPUs")
    elif UNLIMITED in (usual, limit):
        draft.skip(setting, "it has no CPU limit")
    elif quota_for(millicores, period) <= usual:
        draft.skip(setting, "its usual quota is no lower")
    elif why := _capped_by_rule(draft, setting):
        draft.refuse(setting, why, Cause.NOT_ALLOWED)
    else:
        draft.ceiling = quota_for(millicores, period)
        note = f"up to {millicores}m while the shared CPUs have room, and {usual * 1000 // period}m when they have none"
        draft.give(setting, draft.ceiling, note)


def _give_burst(draft: Draft, quota: int) -> None:
    burst = draft.wish(Setting.CPU_BURST)
    if not isinstance(burst, Percent):
        return
    if draft.grant and draft.placed and not _has_smaller_limit(draft):
        draft.skip(Setting.CPU_BURST, "exclusive CPUs need no burst")
    elif quota == UNLIMITED:
        draft.skip(Setting.CPU_BURST, "there is no quota to burst above")
    elif draft.placement is None:
        # The container would fail to start if its spec named a cgroup file that the kernel lacks.
        draft.refuse(Setting.CPU_BURST, "the pod's cgroup has not been found, so support for burst is unknown")
    elif not draft.placement.has_burst:
        why = "unsupported: this kernel has no CFS burst (Linux 5.14 added it)"
        draft.refuse(Setting.CPU_BURST, why, Cause.UNSUPPORTED)
    else:
        draft.give(Setting.CPU_BURST, burst.of(quota))
