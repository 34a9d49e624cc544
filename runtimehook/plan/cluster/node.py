"""What the daemon takes from a pod's API object, and the resource that it advertises. Pure functions of the ledger."""

from collections.abc import Collection

from msgspec.structs import replace

from runtimehook.model.cluster import ApiPod
from runtimehook.model.cpuset import CpuSet
from runtimehook.model.settings import Setting
from runtimehook.model.workload.annotations import STAMP_KEY
from runtimehook.model.workload.bounds import KUBELET_LABELS
from runtimehook.model.workload.pods import Pod
from runtimehook.plan.ledger.ledger import Ledger
from runtimehook.plan.settings.cpuset import asks_for_grant


def merged(pod: Pod, found: ApiPod) -> Pod:
    """Returns the runtime's pod with what the pod watch knows of it.

    A static pod keeps its own labels and annotations, because editing its mirror pod changes nothing in Kubernetes.
    """
    pod = replace(pod, watched=True, priority_class=found.priority_class, exclusive_cpus=found.exclusive_cpus)
    if found.uid != found.api_uid:
        return pod
    pod = replace(
        pod,
        scheduled_cpus=found.scheduled_cpus,
        pod_level=found.pod_level,
        shared_resources=found.shared_resources,
        spec_amounts=found.spec_amounts,
    )
    kubelets = {key: value for key, value in pod.labels.items() if key in KUBELET_LABELS}
    # A forged stamp is known by the annotation that the sandbox was made with, so that one must stay.
    annotations = {key: value for key, value in found.annotations.items() if key != STAMP_KEY}
    annotations |= {key: value for key, value in pod.annotations.items() if key == STAMP_KEY}
    return replace(pod, labels=found.labels | kubelets, label_keys=found.label_keys, annotations=annotations)


def to_advertise(ledger: Ledger, pods: Collection[ApiPod]) -> int | None:
    """Returns the node's capacity in the extended resource, or None to withdraw the resource.

    A grant counts as free if a pod that names the resource would preempt it. Otherwise that pod would stay Pending.

    At each restart kubelet admits its pods afresh, and fails those that exceed the capacity. It ignores a resource that
    the node does not have. So the capacity is never below what the node's pods request, and never 0.
    """
    node = ledger.node
    if node.no_grants or node.kubelet.static_cpu_policy or Setting.CPUSET in node.unsupported:
        return None
    yielding, paid_for = ledger.grants.yielding(), 0
    scheduled = {pod.uid: pod for pod in pods if pod.scheduled_cpus and not pod.ended}
    requested = sum(pod.scheduled_cpus for pod in pods if not pod.ended)
    for sandbox in ledger.sandboxes.values():
        slots, found = sandbox.slots, scheduled.get(sandbox.pod.uid)
        if found and slots.keys() >= {*found.lasting} and not any(asks_for_grant(s.settings) for s in slots.values()):
            # Another rule has won over the one for which admission added the resource, so the pod takes no CPUs.
            paid_for += scheduled.pop(found.uid).scheduled_cpus
        elif named := sum(sandbox.pod.exclusive_cpus.values()):
            paid_for += min(named, len(CpuSet.union(map(ledger.claimed, slots.values())) - yielding))
    return max(ledger.grants.free_count(yielding) + paid_for, requested) or None
