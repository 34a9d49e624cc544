"""What the daemon reads from the Kubernetes API and publishes there."""

from enum import StrEnum

from msgspec import Struct

from runtimehook.model.workload.annotations import DOMAIN, RELEASED
from runtimehook.model.workload.bounds import LabelKeys
from runtimehook.model.workload.pods import Pod
from runtimehook.model.workload.resources import Resource

RESOURCE = f"{DOMAIN}/exclusive-cpus"
APPLIED = f"{DOMAIN}/Applied"
REQUIRED = f"{DOMAIN}/Required"
POD_CONDITIONS = (APPLIED, REQUIRED)
# This one is no readiness gate, and has a patch of its own.
HELD_UP = f"{DOMAIN}/HeldUp"
LONGEST_HELD_UP = 4096  # bytes of its message
READY = "RuntimehookReady"
RULE_KIND, RULE_RESOURCE, RULE_VERSION = "ResourceRule", "resourcerules", f"{DOMAIN}/v1"
# What that condition's message says if a pod that suffers gets HeldUp, and in the daemon's first minute.
JUDGED, NOT_JUDGED_YET = "pods are judged", "pods are not judged yet"
# How often the daemon renews that condition. kubelet reports an unchanged node status as often.
HEARTBEAT_SECONDS = 300
_GROUPS = {RULE_RESOURCE: RULE_VERSION, "cronjobs": "batch/v1"}
_GROUPS |= dict.fromkeys(("deployments", "statefulsets", "daemonsets"), "apps/v1")


class ApiCause(StrEnum):
    """Why requests to the API server fail. The values are those of a metric's label."""

    CREDENTIALS = "credentials"
    DNS = "dns"
    CONNECTION = "connection"
    TLS = "tls"
    TIMEOUT = "timeout"
    UNAUTHORIZED = "unauthorized"
    FORBIDDEN = "forbidden"
    THROTTLED = "throttled"
    SERVER = "server_error"
    BROKEN = "broken_stream"


def api_root(resource: str) -> str:
    """Returns the path under which the API server has a resource, such as `pods`."""
    return f"/apis/{_GROUPS[resource]}" if resource in _GROUPS else "/api/v1"


class Cluster(Struct, frozen=True):
    """The config's `cluster` key."""

    watch_pods: bool = False
    advertise: bool = False
    conditions: bool = False
    advertise_in_observe: bool = False  # `advertise: always`


class Condition(Struct, frozen=True):
    status: bool
    reason: str
    message: str


def pod_key(namespace: str, name: str, uid: str) -> str:
    """Not the UID alone: a tenant can give a pod a mirror's annotation, and so claim any UID."""
    return f"{namespace}/{name}/{uid}"


class ApiPod(Struct, frozen=True):
    """A pod of this node. A static pod's `uid` is the runtime's, and its `api_uid` that of its mirror."""

    uid: str
    api_uid: str
    namespace: str
    name: str
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}  # only ours
    priority_class: str = ""
    memory_requests: dict[str, int] = {}
    # The extended resource: by container, and as the scheduler counts the whole pod.
    exclusive_cpus: dict[str, int] = {}
    scheduled_cpus: int = 0
    lasting: tuple[str, ...] = ()  # its containers and sidecars
    ended: bool = False
    gates: frozenset[str] = frozenset()  # those of our conditions that are its readiness gates
    conditions: dict[str, Condition] = {}  # only ours
    held_up: Condition | None = None
    ready: frozenset[str] = frozenset()  # container ids
    pod_level: bool = False  # its spec has pod-level resources
    shared_resources: frozenset[Resource] = frozenset()  # those in which its containers add up to more than the pod
    spec_amounts: dict[Resource, int] = {}  # see Pod
    label_keys: LabelKeys = None  # see Pod
    runs_once: bool = False


def released(pod: ApiPod) -> dict[str, Condition]:
    """Returns the conditions that open a released pod's readiness gates."""
    message = f"the annotation {RELEASED} keeps this gate open, whatever the kernel shows; remove it to undo that"
    return dict.fromkeys(pod.gates, Condition(True, "Released", message))


class ApiNode(Struct, frozen=True):
    labels: dict[str, str] = {}
    taints: tuple[str, ...] = ()  # their keys, in order
    advertised: str | None = None
    condition: Condition | None = None
    boot: str = ""  # the beginning of the boot id that kubelet has reported


class NodeIdentity(Struct, frozen=True):
    """What a node group is matched against. `labels` is None until the API server has been asked."""

    name: str
    cpus: int
    labels: dict[str, str] | None = None


class Requests(Struct, frozen=True):
    """A pod's memory requests by container, and whether a resize waits for kubelet to admit it."""

    memory: dict[str, int]
    pending: bool = False


class Notice(Struct, frozen=True):
    """A Kubernetes Event on a pod."""

    pod: Pod
    reason: str
    message: str
    warning: bool
