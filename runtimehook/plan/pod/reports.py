"""Reads a pod's resources out of kubelet's UpdatePodSandboxResources call, which is its *report* of a resize.

kubelet reads the pod's cgroup, and makes one call for each field that it changes. The other fields repeat what it read:
our own quota, shares that were rounded to a cpu.weight, and a memory limit that was rounded to pages. The call does not
say which field is new. Nor does the cgroup, which kubelet writes first before Kubernetes 1.36.
"""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from runtimehook.model.records import Holdings
from runtimehook.model.settings import Setting
from runtimehook.model.workload.pods import Pod, Qos
from runtimehook.model.workload.resources import MIN_QUOTA, MOST_SHARES, Resource, Resources, quota_for, shares_for

LARGEST_PAGE = 65536
_PER_WEIGHT = 28  # Fewer requests than this, in whole millicores, have the same cpu.weight.


def requests_behind(told: Resources, overhead: Resources | None) -> Sequence[int]:
    """Returns each CPU request for which kubelet could report these shares on cgroup v2. None is any overhead."""
    near = range(told.cpu_request, told.cpu_request + _PER_WEIGHT)
    return [one for one in near if not overhead or _read_back(one, overhead.cpu_request) == told.cpu_shares]


def _read_back(request: int, overhead: int) -> int:
    """kubelet converts the pod's shares to a cpu.weight and back, and only then subtracts a RuntimeClass's overhead."""
    shares = (shares_for(request + overhead) - 2) * 9999 // 262142 * 262142 // 9999 + 2
    return shares_for(Resources(cpu_shares=shares).cpu_request - overhead) if overhead else shares


def without_our_quota(told: Resources, overhead: Resources, held: Holdings) -> Resources:
    """If the call repeats a quota of ours, puts in its place the one that kubelet last wrote, which the mark has."""
    holding, extra = held.get(Setting.CPU_QUOTA), overhead.cpu_request * told.period // 1000
    if holding and (told.cpu_quota <= 0 or told.cpu_quota + extra in holding.ours):
        period = held[Setting.CPU_PERIOD].found if Setting.CPU_PERIOD in held else told.period
        return replace(told, cpu_quota=holding.found - overhead.cpu_request * period // 1000, cpu_period=period)
    return told


def pod_after(
    pod: Pod, known: Resources, told: Resources, requests: Sequence[int], containers: Collection[Resources]
) -> Resources:
    """Returns the pod's resources after a report, given the `requests` that its shares may stand for.

    A rounded amount stands for the one that we know. If that does not fit, we have missed a resize. It then stands for
    the containers' sum, or else for a whole number of CPUs.
    """
    likely = known.cpu_request, sum(one.cpu_request for one in containers), -(-told.cpu_request // 1000) * 1000
    request = next((one for one in likely if one in requests), max(requests, default=told.cpu_request))
    limits = known.memory_limit, sum(one.memory_limit for one in containers)
    memory = next((one for one in limits if 0 <= one - told.memory_limit < LARGEST_PAGE), told.memory_limit)
    found = Resources(cpu_shares=shares_for(request), memory_limit=memory if 0 < memory < 2**62 else 0)
    if pod.qos is Qos.GUARANTEED and known.cpu_quota > 0 and found.cpu_shares < MOST_SHARES:
        found = replace(found, cpu_quota=quota_for(request, known.period))
    elif told.cpu_quota > 0:
        found = replace(found, cpu_quota=told.cpu_quota, cpu_period=told.period)
    return known.updated(found)


def covering(whole: Resources, containers: Collection[Resources], shared: Collection[Resource]) -> Resources:
    """Raises the pod's CPU limit to what its containers prove. kubelet reports no resize to the quota that we wrote."""
    limits = [one.cpu_limit for one in containers if one.cpu_quota > MIN_QUOTA]
    least = max(limits, default=0) if Resource.CPU_LIMIT in shared else sum(limits)
    return replace(whole, cpu_quota=quota_for(least, whole.period)) if least > whole.cpu_limit else whole
