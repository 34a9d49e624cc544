"""Makes runtimehook's own calls to the runtime, and translates CRI's messages to and from our model."""

from collections.abc import AsyncIterator, Container, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import grpc
import msgspec
from google.protobuf.json_format import ParseDict, ParseError
from google.protobuf.message import DecodeError, Message
from msgspec import Struct
from msgspec.structs import asdict

from runtimehook.model.cgroups import expand_slice
from runtimehook.model.workload.annotations import STAMP_KEY, own_annotations
from runtimehook.model.workload.bounds import LabelKeys, kept_labels
from runtimehook.model.workload.devices import DeviceFile, DeviceHints, ids_in
from runtimehook.model.workload.fail_closed import required_plugins
from runtimehook.model.workload.pods import Pod, State
from runtimehook.model.workload.resources import Resources
from runtimehook.model.workload.runtime import (
    Driver,
    ListedContainer,
    ListedPod,
    Listing,
    RuntimeInfo,
    SeenContainer,
    SeenPod,
)
from runtimehook.wire import cri_pb2 as cri

M = TypeVar("M", bound=Message)
S = TypeVar("S", bound=Struct)
_TIMEOUT = 60
_PLAIN_RUNTIMES = ("runc", "crun")
# The annotation in which CRI-O keeps a sandbox's resources, by its present name and by its earlier one.
_CRIO_RESOURCES = ("pod-linux-resources.crio.io", "io.kubernetes.cri-o.PodLinuxResources")
# UNKNOWN is containerd's word for a container whose shim it has lost. It may well be running.
_STATES = {cri.CREATED: State.CREATED, cri.EXITED: State.EXITED}


class RuntimeFailure(Exception):
    """The runtime did not answer, or refused."""


class NotFound(RuntimeFailure):
    """The runtime has no such sandbox or container."""


def resources_from(message: cri.Resources) -> Resources:
    return Resources(
        cpu_period=message.cpu_period,
        cpu_quota=message.cpu_quota,
        cpu_shares=message.cpu_shares,
        memory_limit=message.memory_limit_in_bytes,
        cpuset_cpus=message.cpuset_cpus,
        cpuset_mems=message.cpuset_mems,
        unified=dict(message.unified),
    )


def hugepages_from(message: cri.Resources) -> tuple[str, ...]:
    """Returns the page sizes that were requested. kubelet states every size of the node, with 0 for the others."""
    return tuple([one.page_size for one in message.hugepage_limits if one.limit])


def device_hints_from(create: bytes) -> DeviceHints:
    config = cri.DevicesInCreateRequest.FromString(create).config
    return DeviceHints(
        tuple(DeviceFile(one.host_path.decode(errors="replace")) for one in config.devices),
        tuple(one.name.decode(errors="replace") for one in config.cdi_devices),
        ids_in(one.key + b"=" + one.value for one in config.envs),
    )


def resources_to(resources: Resources) -> cri.Resources:
    """Converts resources to CRI's message. Merging that into another message changes only the fields that are set."""
    fields = asdict(resources)
    return cri.Resources(memory_limit_in_bytes=fields.pop("memory_limit"), **fields)


def pod_from(
    pod_id: str,
    source: cri.PodConfig | cri.PodSandboxStatusResponse.Status,
    linux: cri.PodConfig.Linux,
    handler: str,
    wanted_labels: LabelKeys,
) -> Pod:
    labels, label_keys = kept_labels(source.labels, wanted_labels)
    return Pod(
        id=pod_id,
        uid=source.metadata.uid,
        namespace=source.metadata.namespace,
        name=source.metadata.name,
        labels=labels,
        label_keys=label_keys,
        annotations=own_annotations(source.annotations),
        cgroup_parent=linux.cgroup_parent,
        handler=handler,
        resources=resources_from(linux.resources),
    )


# containerd's verbose status is JSON and no stable API, so every key may be missing.


class _Request(Struct, frozen=True):
    linux: dict[str, Any] = {}  # CRI's own message, in JSON


def _linux(stated: dict[str, Any]) -> cri.PodConfig.Linux:
    """Reads the `linux` part of a sandbox's or a container's request. Both have their resources under one name."""
    try:
        return ParseDict(stated, cri.PodConfig.Linux(), ignore_unknown_fields=True)
    except ParseError as error:
        raise RuntimeFailure(f"the runtime's verbose status is unreadable: {error}") from error


class _SpecCpu(Struct, frozen=True):
    shares: int = 0
    quota: int = 0
    period: int = 0
    cpus: str = ""
    mems: str = ""


class _SpecMemory(Struct, frozen=True):
    limit: int = 0


class _SpecResources(Struct, frozen=True):
    cpu: _SpecCpu = _SpecCpu()
    memory: _SpecMemory = _SpecMemory()
    unified: dict[str, str] = {}


class _SpecLinux(Struct, frozen=True, rename="camel"):
    cgroups_path: str = ""
    resources: _SpecResources = _SpecResources()


class _Spec(Struct, frozen=True):
    annotations: dict[str, str] = {}
    linux: _SpecLinux = _SpecLinux()
    hooks: dict[str, object] | None = None

    def sandbox_request(self, pods_own: Container[str]) -> cri.PodConfig.Linux:
        """Rebuilds what kubelet asked of CRI-O, which shows only the sandbox's spec.

        A pod's own annotations and labels replace CRI-O's of the same name there, so those keys prove nothing.
        """
        path = self.linux.cgroups_path  # SLICE:crio:ID, or PARENT/crio-ID
        parent = expand_slice(path.partition(":")[0]) if ":" in path else path.rpartition("/")[0]
        for text in (self.annotations.get(key, "") for key in _CRIO_RESOURCES if key not in pods_own):
            with suppress(msgspec.DecodeError, RuntimeFailure):
                return _linux({"cgroup_parent": parent, "resources": msgspec.json.decode(text, type=dict)})
        return cri.PodConfig.Linux(cgroup_parent=parent)


class _Info(Struct, rename="camel"):
    pid: int = 0
    sandbox_id: str = msgspec.field(name="sandboxID", default="")
    runtime_type: str = ""
    config: _Request | None = None
    runtime_spec: _Spec | None = None
    runtime_options: dict[str, object] | None = None

    @property
    def maybe_hooked(self) -> bool:
        """A wrapper such as nvidia-container-runtime adds its hook to a copy of the spec that containerd never sees."""
        binary = str((self.runtime_options or {}).get("binary_name", "runc")).rpartition("/")[2]
        if not (
            self.runtime_spec and self.runtime_type.startswith("io.containerd.runc.") and binary in _PLAIN_RUNTIMES
        ):
            return True
        return any(map((self.runtime_spec.hooks or {}).get, ("prestart", "createRuntime", "poststart")))


class _Handler(Struct, rename="camel"):
    runtime_type: str = ""
    options: dict[str, object] | None = None

    @property
    def driver(self) -> Driver | None:
        if not self.runtime_type.startswith("io.containerd.runc."):
            return None
        systemd = any(key.lower() == "systemdcgroup" and value is True for key, value in (self.options or {}).items())
        return Driver.SYSTEMD if systemd else Driver.CGROUPFS


class _Handlers(Struct, rename="camel"):
    default_runtime_name: str = ""
    runtimes: dict[str, _Handler] | None = None


class _Config(Struct):
    containerd: _Handlers = msgspec.field(default_factory=_Handlers)


def _verbose(info: Mapping[str, bytes], key: str, kind: type[S]) -> S:
    try:
        return msgspec.json.decode(info.get(key, b"{}"), type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RuntimeFailure(f"the runtime's verbose status is unreadable: {error}") from error


class Runtime:
    def __init__(self, channel: grpc.aio.Channel, timeout: float = _TIMEOUT) -> None:
        self.channel = channel
        self._timeout = timeout
        self.wanted_labels: LabelKeys = None  # which ones to keep of a pod that has too many

    async def list(self) -> Listing:
        # Containers are listed first, so that a pod made between the two calls leaves none without its sandbox.
        containers = await self._call("ListContainers", cri.Ref(), cri.ListContainersResponse)
        pods = await self._call("ListPodSandbox", cri.Ref(), cri.ListPodSandboxResponse)
        return Listing(
            {
                p.id: ListedPod(p.id, p.metadata.namespace, p.metadata.name, p.state == cri.POD_READY)
                for p in pods.items
            },
            [
                ListedContainer(
                    c.id,
                    c.pod_sandbox_id,
                    c.metadata.name,
                    _STATES.get(c.state, State.RUNNING),
                    c.created_at,
                    c.metadata.attempt,
                )
                for c in containers.containers
            ],
        )

    async def pod(self, pod_id: str) -> SeenPod:
        request = cri.StatusRequest(id=pod_id, verbose=True)
        reply = await self._call("PodSandboxStatus", request, cri.PodSandboxStatusResponse)
        info, status = _verbose(reply.info, "info", _Info), reply.status
        spec = info.runtime_spec or _Spec()
        own_keys = {*status.annotations, *status.labels}
        linux = _linux(info.config.linux) if info.config else spec.sandbox_request(own_keys)
        pod = pod_from(status.id or pod_id, status, linux, status.runtime_handler, self.wanted_labels)
        return SeenPod(pod, info.pid, info.runtime_type, any(required_plugins(status.annotations).values()))

    async def container(self, container_id: str) -> SeenContainer:
        request = cri.StatusRequest(id=container_id, verbose=True)
        reply = await self._call("ContainerStatus", request, cri.ContainerStatusResponse)
        info, status = _verbose(reply.info, "info", _Info), reply.status
        spec = info.runtime_spec or _Spec()
        cpu, resources = spec.linux.resources.cpu, spec.linux.resources
        # CRI-O does not show the create request. These four fields of the spec are the nearest to it.
        limits = cpu.period, cpu.quota, cpu.shares, resources.memory.limit
        asked = _linux(info.config.linux).resources if info.config else None
        return SeenContainer(
            id=status.id or container_id,
            pod_id=info.sandbox_id,
            name=status.metadata.name,
            state=_STATES.get(status.state, State.RUNNING),
            pid=info.pid,
            exit_code=status.exit_code,
            finished_at=status.finished_at,
            requested=resources_from(asked) if asked else Resources(*limits),
            spec=Resources(*limits, cpu.cpus, cpu.mems, resources.unified),
            # The proxy's stamp is in the request; NRI's is only in the spec.
            stamp=status.annotations.get(STAMP_KEY) or spec.annotations.get(STAMP_KEY, ""),
            stamp_in_spec_only=STAMP_KEY not in status.annotations,
            hugepages=hugepages_from(asked) if asked else (),
            maybe_hooked=info.maybe_hooked,
        )

    async def version(self) -> str:
        reply = await self._call("Version", cri.Ref(), cri.VersionResponse)
        return f"{reply.runtime_name} {reply.runtime_version}"

    async def info(self) -> RuntimeInfo:
        reply = await self._call("Status", cri.RuntimeStatusRequest(verbose=True), cri.RuntimeStatusResponse)
        found = _verbose(reply.info, "config", _Config).containerd
        return RuntimeInfo(
            found.default_runtime_name, {name: one.driver for name, one in (found.runtimes or {}).items()}
        )

    async def update(self, container_id: str, resources: Resources) -> None:
        request = cri.UpdateContainerResourcesRequest(container_id=container_id, linux=resources_to(resources))
        await self._call("UpdateContainerResources", request, cri.Ref)

    async def reconnections(self) -> AsyncIterator[None]:
        """Yields each time that the connection comes back after a break."""
        broken = False
        while True:
            state = self.channel.get_state(try_to_connect=True)
            if state is not grpc.ChannelConnectivity.READY:
                broken = True
            elif broken:
                broken = False
                yield
            await self.channel.wait_for_state_change(state)

    async def _call(self, method: str, request: Message, reply: type[M]) -> M:
        call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        call = self.channel.unary_unary(f"/runtime.v1.RuntimeService/{method}")
        try:
            return reply.FromString(await call(request.SerializeToString(), timeout=self._timeout))
        except grpc.aio.AioRpcError as error:
            kind = NotFound if error.code() is grpc.StatusCode.NOT_FOUND else RuntimeFailure
            raise kind(f"{method}: {error.details()}") from error
        except DecodeError as error:
            raise RuntimeFailure(f"{method}: the reply is not valid protobuf") from error
