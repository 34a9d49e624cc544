"""A stand-in for containerd and runc over a plain folder: fast, and able to fail on demand."""

import asyncio
import hashlib
import itertools
import json
import posixpath
import time
from dataclasses import dataclass, field

import grpc
from google.protobuf.json_format import MessageToDict

from tests.support.standins.protos import cri

CREATED, RUNNING, EXITED = range(3)
_QUADRATIC = {2: 1, 102: 17, 512: 59, 1024: 100}
# As containerd has. grpcio cancels calls once 1,000 wait to be picked up, and a proxy can send that many in a burst.
_UNLIMITED_QUEUE = (("grpc.server.max_pending_requests", 2**20), ("grpc.server.max_pending_requests_hard_limit", 2**20))
UNLIMITED_MESSAGES = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_metadata_size", 2**22),
    ("grpc.absolute_max_metadata_size", 2**23),
    # Frames of 16 KiB, as Go's gRPC sends. With probing on, two grpcio peers agree on much larger ones.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 2**22),
)


class Failure(Exception):
    def __init__(self, text, code=grpc.StatusCode.UNKNOWN):
        super().__init__(text)
        self.code = code


@dataclass
class Box:
    """A sandbox or a container."""

    id: str
    request: object
    parent: str
    state: int = CREATED
    pid: int = 0
    exit_code: int = 0
    started_at: int = 0
    finished_at: int = 0
    cgroup: object = None
    spec: object = None
    annotations: dict = field(default_factory=dict)
    serial: int = 0
    resizes: int = 0  # updates with shares that the runtime has accepted
    path: str = ""  # a cgroups_path that an NRI plugin has set
    scope: str = ""  # under crun


def plain(message):
    """As Go writes it: 64-bit numbers are not quoted."""
    fields = MessageToDict(message, preserving_proto_field_name=True)
    for pages in fields.get("hugepage_limits", ()):
        pages["limit"] = int(pages.get("limit", 0))
    return {key: int(v) if isinstance(getattr(message, key), int) else v for key, v in fields.items()}


class FakeContainerd(grpc.GenericRpcHandler):
    """`before[method]` and `after[method]` are awaited with the request, to delay a call or to fail it."""

    def __init__(self, tree, socket, mismatched=False):
        self.tree, self.socket, self.mismatched = tree, socket, mismatched
        self.pods, self.containers = {}, {}
        self.before, self.after, self.handlers = {}, {}, {}
        self.received = []
        self.on_start = lambda container: None
        self.copies_pod_annotations = False  # as with pod_annotations = ["*"]
        self.other_handlers = {}
        self.name, self.version = "containerd", "1.7.24"
        self.crun = False
        self.quadratic_weights = False  # as from runc 1.3.2 and crun 1.23
        self.options, self.hooks = {}, {}  # the shim's options and the spec's hooks, for every container
        # The running containers whose spec runc has applied again for another reason than a resize from kubelet. On a
        # real node each has lost the devices that a hook had opened.
        self.reapplied = set()
        self._serial = itertools.count(100)
        self._server = None

    async def start(self):
        self._server = grpc.aio.server(handlers=[self], options=(*UNLIMITED_MESSAGES, *_UNLIMITED_QUEUE))
        self._server.add_insecure_port(f"unix:{self.socket}")
        await self._server.start()

    async def stop(self):
        await self._server.stop(0)

    def requests(self, method):
        return [data for name, data in self.received if name == method]

    def service(self, details):
        name = details.method.rpartition("/")[2]
        if name in self.handlers or not hasattr(self, name):
            return self.handlers.get(name)
        kind = {"RunPodSandbox": cri.RunPod, "CreateContainer": cri.Create, "UpdateContainerResources": cri.Update}
        kind["UpdatePodSandboxResources"] = cri.UpdatePod

        async def handle(data, context):
            self.received.append((name, data))
            try:
                # As in containerd, work that has begun goes on when the caller hangs up.
                work = asyncio.ensure_future(self._call(name, kind.get(name, cri.Id).FromString(data)))
                work.add_done_callback(lambda done: done.cancelled() or done.exception())
                await asyncio.wait([work])  # From Python 3.14, `shield` would log such work's failure as an error.
                return (work.result() or cri.Id()).SerializeToString()
            except Failure as failure:
                await context.abort(failure.code, str(failure))

        return grpc.unary_unary_rpc_method_handler(handle)

    async def _call(self, name, request):
        if name in self.before:
            await self.before[name](request)
        reply = await getattr(self, name)(request)
        if name in self.after:
            await self.after[name](request)
        return reply

    def _new(self, request, parent):
        serial = next(self._serial)
        return Box(hashlib.sha256(str(serial).encode()).hexdigest(), request, parent, serial=serial)

    def _get(self, boxes, prefix):
        if found := boxes.get(prefix) or next((box for box in boxes.values() if box.id.startswith(prefix)), None):
            return found
        raise Failure(f"{prefix}: not found", grpc.StatusCode.NOT_FOUND)

    def cgroup_for(self, box):
        last = posixpath.basename(box.parent)
        if box.path:
            assert self.mismatched, "runc's systemd driver refuses a plain path"
            return box.path
        if not last.endswith(".slice"):
            return posixpath.normpath(f"{box.parent}/{box.id}")
        if not self.mismatched:
            return f"{box.parent}/cri-containerd-{box.id}.scope"
        name = f"{last}:cri-containerd:{box.id}"
        if self.tree.v2:
            return f"/system.slice/{name}"
        return dict.fromkeys(("cpu", "memory"), f"/system.slice/containerd.service/{name}") | {"cpuset": f"/{name}"}

    def _spawn(self, box):
        box.pid, box.cgroup = box.serial, self.cgroup_for(box)
        if self.crun:
            box.scope = box.cgroup
            box.cgroup += "/container" if box.annotations.get("run.oci.systemd.subgroup") != "" else ""
        self.tree.make(box.cgroup)
        self.tree.spawn(box.pid, box.cgroup)

    def _kill(self, box, code=137):
        if box.cgroup:
            self.tree.remove(box.scope or box.cgroup)
        self.tree.kill(box.pid)
        box.state, box.pid, box.exit_code = EXITED, 0, code
        box.finished_at = next(self._serial)

    def _apply(self, box, spec):
        """runc's writes, in runc's order, under the kernel's rules."""
        tree, cgroup = self.tree, box.cgroup
        if spec.unified and not tree.v2:
            raise Failure("cannot use unified on cgroup v1")
        quota, period = spec.cpu_quota, spec.cpu_period or 100000
        if quota > 0:
            above = tree.read(posixpath.dirname(cgroup["cpu"] if isinstance(cgroup, dict) else cgroup), "cpu.max")
            over = not tree.v2 and "max" not in above and quota * 100000 > int(above.split()[0]) * period
            if quota < 1000 or quota < int(tree.read(cgroup, "cpu.max.burst") or 0) or over:
                raise Failure("write cpu.max: invalid argument")
        if box.scope and box.scope != cgroup:
            self._apply_to_scope(box.scope, spec)
        files = {"cpu.max": f"{quota if quota > 0 else 'max'} {period}"}
        files |= {"cpuset.cpus": spec.cpuset_cpus, "cpuset.mems": spec.cpuset_mems, **spec.unified}
        if spec.cpu_shares:
            linear = 1 + (spec.cpu_shares - 2) * 9999 // 262142
            weight = _QUADRATIC[spec.cpu_shares] if self.quadratic_weights else linear
            files["cpu.weight"] = weight if tree.v2 else spec.cpu_shares
        if spec.memory_limit_in_bytes and "memory" in tree.controllers:
            files["memory.max"] = "max" if spec.memory_limit_in_bytes < 0 else spec.memory_limit_in_bytes
        for name, value in files.items():
            if value and tree.read(cgroup, name) is None:
                raise Failure(f"open {name}: no such file or directory")
            if value and not (value != "member" and "invalid" in tree.read(cgroup, name)):
                tree.write(cgroup, name, value)
        if tree.partitions:
            tree.judge_partitions(posixpath.dirname(cgroup))

    def _apply_to_scope(self, scope, spec):
        """What crun 1.21 and systemd make of a spec, in unsigned arithmetic."""
        period = spec.cpu_period or 100000
        per_second = -(-(spec.cpu_quota * 10**6 % 2**64 // period) // 10000) * 10000
        files = {"cpu.max": spec.cpu_quota and f"{max(per_second * period % 2**64 // 10**6, 1000)} {period}"}
        files |= {"cpuset.cpus": spec.cpuset_cpus, "memory.max": spec.memory_limit_in_bytes}
        files |= {name: spec.unified.get(name) for name in ("memory.min", "memory.low", "memory.high")}
        for name, value in files.items():
            if value:
                self.tree.write(scope, name, value)

    def apply_update(self, box, resources):
        spec = cri.Resources()
        spec.CopyFrom(box.spec)
        spec.MergeFrom(resources)
        if box.state == RUNNING:
            self._apply(box, spec)
            if not resources.cpu_shares:
                self.reapplied.add(box.id)
        box.spec = spec
        box.resizes += bool(resources.cpu_shares)

    async def exit(self, container_id, code=0):
        """The process ends by itself."""
        self._kill(self.containers[container_id], code)

    async def Version(self, request):
        return cri.Version(id="fake", runtime_name=self.name, runtime_version=self.version)

    async def Status(self, request):
        runc = {"runtimeType": "io.containerd.runc.v2", "options": {"SystemdCgroup": not self.mismatched}}
        config = {"containerd": {"defaultRuntimeName": "runc", "runtimes": {"runc": runc} | self.other_handlers}}
        return cri.RuntimeStatus(info={"config": json.dumps(config)})

    async def RunPodSandbox(self, request):
        pod = self._new(request, request.config.linux.cgroup_parent)
        self._spawn(pod)
        pod.state = RUNNING
        self.pods[pod.id] = pod
        return cri.Id(id=pod.id)

    async def StopPodSandbox(self, request):
        pod = self._get(self.pods, request.id)
        for box in list(self.containers.values()):
            if box.request.pod_sandbox_id == pod.id and box.state == RUNNING:
                await self.exit(box.id, 137)
        self._kill(pod)

    async def RemovePodSandbox(self, request):
        pod = self._get(self.pods, request.id)
        await self.StopPodSandbox(request)
        self.containers = {key: box for key, box in self.containers.items() if box.request.pod_sandbox_id != pod.id}
        del self.pods[pod.id]

    def reserve_name(self, request):
        for other in self.containers.values():
            same_pod = other.request.pod_sandbox_id == request.pod_sandbox_id
            if same_pod and other.request.config.metadata == request.config.metadata:
                raise Failure("failed to reserve container name")

    async def CreateContainer(self, request):
        self._get(self.pods, request.pod_sandbox_id)
        self.reserve_name(request)
        box = self._new(request, request.sandbox_config.linux.cgroup_parent)
        box.spec = cri.Resources()
        box.spec.CopyFrom(request.config.linux.resources)
        if self.copies_pod_annotations:
            box.annotations.update(request.sandbox_config.annotations)
        await self.creating(box)
        return cri.Id(id=box.id)

    async def creating(self, box):
        if "store" in self.before:
            await self.before["store"](box.request)
        self.containers[box.id] = box

    async def StartContainer(self, request):
        box = self._get(self.containers, request.id)
        if box.state != CREATED or box.pid:
            raise Failure("container is not in created state")
        try:
            if self.pods[box.request.pod_sandbox_id].state != RUNNING:
                raise Failure("sandbox is not running")
            self._spawn(box)
            self._apply(box, box.spec)
            await self.starting(box)
        except Failure:
            self._kill(box, 128)
            raise
        box.state, box.started_at = RUNNING, time.time_ns()

    async def starting(self, box):
        """From here until RUNNING, an update changes only the spec."""
        self.on_start(box)
        if "running" in self.before:
            await self.before["running"](box)
        if self.pods.get(box.request.pod_sandbox_id, box).state != RUNNING:
            raise Failure("sandbox is not running")

    async def StopContainer(self, request):
        box = self._get(self.containers, request.id)
        if box.state == RUNNING:
            await self.exit(box.id, 137)

    async def RemoveContainer(self, request):
        await self.StopContainer(request)
        del self.containers[self._get(self.containers, request.id).id]

    async def UpdateContainerResources(self, request):
        if "write" in self.before:
            await self.before["write"](request)
        self.apply_update(self._get(self.containers, request.container_id), request.linux)

    async def UpdatePodSandboxResources(self, request):
        pass

    async def ListPodSandbox(self, request):
        return cri.Pods(
            items=[
                {"id": pod.id, "metadata": config.metadata, "state": int(pod.state != RUNNING), "labels": config.labels}
                | {"annotations": config.annotations}
                for pod in self.pods.values()
                for config in [pod.request.config]
            ]
        )

    async def ListContainers(self, request):
        reply = cri.Containers()
        for box in self.containers.values():
            config = box.request.config
            item = reply.containers.add(id=box.id, pod_sandbox_id=box.request.pod_sandbox_id, metadata=config.metadata)
            item.state, item.created_at = box.state, box.serial
            item.image.image = item.image_ref = config.image.image
            item.labels.update(config.labels)
            item.annotations.update(config.annotations)
        return reply

    async def PodSandboxStatus(self, request):
        pod = self._get(self.pods, request.id)
        config, handler = pod.request.config, pod.request.runtime_handler
        linux = {"cgroup_parent": config.linux.cgroup_parent, "resources": plain(config.linux.resources)}
        info = {"pid": pod.pid, "runtimeType": f"io.containerd.{handler or 'runc'}.v2", "config": {"linux": linux}}
        status = {"id": pod.id, "metadata": config.metadata, "state": int(pod.state != RUNNING)}
        status |= {"labels": config.labels, "annotations": config.annotations, "runtime_handler": handler}
        return cri.PodStatus(status=status, info={"info": json.dumps(info)})

    async def ContainerStatus(self, request):
        box = self._get(self.containers, request.id)
        config, spec = box.request.config, box.spec
        cpu = {"shares": spec.cpu_shares, "quota": spec.cpu_quota, "period": spec.cpu_period}
        cpu |= {"cpus": spec.cpuset_cpus, "mems": spec.cpuset_mems}
        resources = {"cpu": cpu, "memory": {"limit": spec.memory_limit_in_bytes}, "unified": dict(spec.unified)}
        info = {
            "sandboxID": box.request.pod_sandbox_id,
            "pid": box.pid if box.state == RUNNING else 0,
            "config": {"linux": {"resources": plain(config.linux.resources)}},
            "runtimeType": "io.containerd.runc.v2",
            "runtimeOptions": self.options or None,
            "runtimeSpec": {"annotations": box.annotations, "linux": {"resources": resources}},
        }
        info["runtimeSpec"] |= {"hooks": self.hooks} if self.hooks else {}
        status = {"id": box.id, "metadata": config.metadata, "state": box.state, "exit_code": box.exit_code}
        status |= {"annotations": config.annotations, "started_at": box.started_at, "finished_at": box.finished_at}
        return cri.ContainerStatus(status=status, info={"info": json.dumps(info)})
