"""A pod and a container, with the values that kubelet gave them."""

import re
from collections.abc import Collection, Mapping
from enum import StrEnum
from functools import cached_property

from msgspec import Struct

from runtimehook.model.workload.bounds import LabelKeys
from runtimehook.model.workload.devices import Devices
from runtimehook.model.workload.resources import MOST_SHARES, Resource, Resources

# containerd takes a cgroup parent for a systemd slice by its last element alone, so this makes it a plain path.
PLAIN_PATH = "/."
_POD_CGROUP = re.compile(r"kubepods(?:[-/](burstable|besteffort))?[-/]pod[^/]+(?:/\.?)?$")


class Qos(StrEnum):
    GUARANTEED = "Guaranteed"
    BURSTABLE = "Burstable"
    BEST_EFFORT = "BestEffort"


class State(StrEnum):
    REFUSED = "refused"
    CREATING = "creating"
    CREATED = "created"
    STARTING = "starting"
    RUNNING = "running"
    EXITED = "exited"

    @property
    def live(self) -> bool:
        return self is not State.EXITED and self is not State.REFUSED


class Pod(Struct, frozen=True, omit_defaults=True, rename="camel", dict=True):
    """One sandbox of a pod. `id` is the runtime's, and is empty until the sandbox exists."""

    id: str
    uid: str
    namespace: str
    name: str
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    cgroup_parent: str = ""
    handler: str = ""
    resources: Resources = Resources()
    # From the pod watch. With `watched`, the labels and annotations are the API server's latest too.
    watched: bool = False
    priority_class: str = ""
    exclusive_cpus: dict[str, int] = {}  # the extended resource, by container
    scheduled_cpus: int = 0  # the same, as the scheduler and a ResourceQuota count the whole pod
    # Whether the spec has pod-level resources (None if the spec is not known), and those that its containers share.
    pod_level: bool | None = None
    shared_resources: frozenset[Resource] = frozenset()
    spec_amounts: dict[Resource, int] = {}  # the pod-level amounts in its spec, as far as kubelet has admitted them
    label_keys: LabelKeys = None  # set if it has too many labels to keep them all

    @property
    def is_static(self) -> bool:
        """kubelet makes a static pod's UID from a hash, which has no dash."""
        return "-" not in self.uid

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def own_cgroup(self) -> str:
        return self.cgroup_parent.removesuffix(PLAIN_PATH)

    @cached_property
    def derived(self) -> dict[object, object]:
        """Where other layers keep what they have worked out from this pod, so that it goes when the pod does."""
        return {}

    @cached_property
    def qos(self) -> Qos | None:
        """CRI has no QoS field, but kubelet names the pod's cgroup after the class."""
        match = _POD_CGROUP.search(self.cgroup_parent)
        if not match:
            return None
        return {"burstable": Qos.BURSTABLE, "besteffort": Qos.BEST_EFFORT}.get(match[1], Qos.GUARANTEED)


class Container(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """A container with kubelet's own values, never ours. `pinned` says that its create request carried a cpuset."""

    name: str
    resources: Resources = Resources()
    id: str = ""
    pinned: bool = False
    memory_request: int | None = None  # from the Kubernetes API
    hugepages: tuple[str, ...] = ()  # the page sizes of which it has some, such as 2MB
    devices: Devices | None = None  # looked up only if it asks for a grant

    @classmethod
    def requested(
        cls, name: str, resources: Resources, container_id: str = "", hugepages: tuple[str, ...] = ()
    ) -> "Container":
        return cls(name, resources, container_id, pinned=bool(resources.cpuset_cpus), hugepages=hugepages)


def is_job(labels: Mapping[str, str]) -> bool:
    """The Job controller gives each of its pods this label."""
    return "job-name" in labels


def cpu_request(pod: Pod, resources: Resources) -> int:
    """Millicores. Shares cannot express more than 256 CPUs, but in a Guaranteed pod the limit says the same."""
    if resources.cpu_shares == MOST_SHARES and pod.qos is Qos.GUARANTEED and resources.cpu_quota > 0:
        return resources.cpu_limit
    return resources.cpu_request


def share_pod_request(pod_request: int, own: Mapping[str, int], lasting: Collection[str]) -> dict[str, int]:
    """Memory requests by container, where those that state none split what is left of a pod-level request.

    `lasting` are those that run together: all but the init containers that finish.
    """
    left = max(pod_request - sum(own[name] for name in lasting), 0)
    takers = {name for name in lasting if not own[name]}
    return {name: left // len(takers) if name in takers else request for name, request in own.items()}


def memory_request(pod: Pod, container: Container) -> int | None:
    """CRI carries no memory request: without the API, it is known only where the QoS class implies it."""
    if pod.qos is Qos.GUARANTEED:
        return max(container.resources.memory_limit, 0)
    return 0 if pod.qos is Qos.BEST_EFFORT else container.memory_request
