"""The evidence that doctor judges. Whatever cannot be read is None."""

import re
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from runtimehook.clients.cri import NotFound, Runtime, RuntimeFailure
from runtimehook.clients.endpoint import HOOK_DIR
from runtimehook.host.boot import kernel_release
from runtimehook.host.cgroup.locate import ProcessGone
from runtimehook.host.cgroup.usage import memory_min
from runtimehook.host.distro.containerd import (
    TALOS_CONFIG,
    ContainerdConfig,
    is_other_containerd,
    nri_socket_of,
    read_containerd_config,
)
from runtimehook.host.distro.kubelet_settings import KubeletSettings
from runtimehook.host.distro.services import text_of
from runtimehook.host.distro.units import MODES, Units
from runtimehook.host.files import exists, read_text
from runtimehook.host.machine import Host
from runtimehook.host.systemd import NoSystemd, Systemd, SystemdError
from runtimehook.model.cgroups import NOT_ON_HOST, Cgroup, lineage
from runtimehook.model.cluster import NodeIdentity
from runtimehook.model.errors import OperatorError
from runtimehook.model.node import Node
from runtimehook.model.records import DaemonRecord
from runtimehook.model.settings import Setting
from runtimehook.model.workload.fail_closed import WAIT_CONTAINER
from runtimehook.model.workload.pods import Pod, State
from runtimehook.model.workload.runtime import Driver, RuntimeInfo
from runtimehook.policy.config import Config
from runtimehook.policy.rules import Rule
from runtimehook.store.config_file import ConfigFile
from runtimehook.store.durable import NodeFile, RulesFile
from runtimehook.store.lock import is_locked
from runtimehook.store.records import RecordStore


class KubeletFacts(Struct, frozen=True):
    running: bool
    endpoint: str | None
    # By its cgroups, with the one that shows it.
    shown: tuple[Driver, str] | None
    settings: KubeletSettings
    flag_files: dict[str, str]  # the text of each file in which a flag can be written
    drop_in: bool  # the one that points kubelet at the proxy is in place
    protects_memory: bool  # whether kubepods has a memory.min that is not ours
    on_talos: bool

    @property
    def driver(self) -> str | None:
        stated = self.settings.launch.flag("cgroup-driver") or self.settings.in_files("cgroupDriver").value
        return self.shown[0] if self.shown else str(stated) if stated else None


class Member(Struct, frozen=True):
    """A sandbox's running container or, where it has none, its pause process."""

    pod: Pod
    name: str
    cgroup: Cgroup
    inside_pod: bool


class HookServer(msgspec.Struct, rename="kebab"):
    failure_policy: str = ""
    runtime_hooks: list[str] = []


class Seen(Struct):
    runtime: RuntimeInfo | None = None
    version: str = ""
    error: str = ""
    pods: list[Pod] = []
    members: list[Member] = []
    unseen: int = 0
    requiring_plugin: list[Pod] = []  # by their required-plugins annotation
    waiting: set[str] = set()  # the ids of the pods that have the init container for `runtimehook wait`
    has_memory_request: bool = False  # whether any running container is known to have one

    @property
    def release(self) -> tuple[int, ...] | None:
        """The runtime's version as numbers, such as (2, 1, 4)."""
        match = re.search(r"\d+\.\d+(\.\d+)?", self.version)
        return tuple(map(int, match[0].split("."))) if match else None


class Facts(Struct, frozen=True):
    node: Node
    runtime_socket: Path
    seen: Seen
    kubelet: KubeletFacts
    containerd: ContainerdConfig
    nri_socket: bool
    config: Config | None
    config_error: str
    frontend: str
    running: bool
    daemon: DaemonRecord | None
    hook_servers: dict[str, HookServer]  # by file
    # For each ancestor of a protected container: what it holds, and the sum of those below it.
    chain: dict[str, tuple[int, int]]
    kernel_arguments: tuple[str, ...]
    other_runtime: bool  # kubelet uses another containerd than the one at `runtime_socket`
    kernel_release: tuple[int, ...]  # such as (6, 12)
    systemd: str | SystemdError  # how systemd is reached, or why it is not

    @property
    def rules(self) -> tuple[Rule, ...]:
        return self.config.rules if self.config else ()

    @property
    def is_crio(self) -> bool:
        return self.seen.version.startswith("cri-o") or self.runtime_socket.name == "crio.sock"

    @property
    def has_validator(self) -> bool:
        """Whether the runtime is a containerd that has NRI's default validator."""
        return not self.is_crio and (self.seen.release or ()) >= (2, 2)


async def gather(host: Host, runtime: Runtime, socket: Path, config_file: ConfigFile, state_dir: Path) -> Facts:
    seen = Seen()
    try:
        await _ask(host, runtime, seen)
    except RuntimeFailure as error:
        seen.error = str(error)
    config, config_error = None, ""
    try:
        config = config_file.load()
    except OperatorError as error:
        config_error = str(error)
    running, daemon = is_locked(state_dir), RecordStore(state_dir).load().daemon
    node, saved = host.node(), NodeFile(host.root).load()
    if config and daemon:
        config = config.for_group(daemon.node_group) or config
    elif config and config.groups:
        config = config.for_node(NodeIdentity(host.node_name(saved.name), len(node.topology.present), saved.labels))
    config = config and RulesFile(host.root).added_to(config, saved.labels)
    recorded = [daemon.frontend] if daemon and daemon.frontend in MODES else []
    frontends = [*(recorded if running else ()), *Units(host.root).installed(), *recorded, ""]
    containerd = read_containerd_config(host.root, seen.release, str(socket))
    kubelet = _kubelet(host, seen.pods)
    return Facts(
        node=node,
        runtime_socket=socket,
        seen=seen,
        kubelet=kubelet,
        containerd=containerd,
        nri_socket=nri_socket_of(host.root, containerd).exists(),
        config=config,
        config_error=config_error,
        frontend=frontends[0],
        running=running,
        daemon=daemon,
        hook_servers=_hook_servers(host.root),
        chain=_chain(host, seen.members),
        kernel_arguments=tuple((read_text(host.root / "proc/cmdline") or "").split()),
        other_runtime=is_other_containerd(host.root, str(socket), kubelet.endpoint or str(socket)),
        kernel_release=kernel_release(host.root / "proc"),
        systemd=await _systemd(host.root),
    )


async def _systemd(root: Path) -> str | SystemdError:
    with closing(Systemd(root)) as systemd:
        try:
            return await systemd.route()
        except SystemdError as error:
            return "not running, so only cgroup files are written" if isinstance(error, NoSystemd) else error


async def _ask(host: Host, runtime: Runtime, seen: Seen) -> None:
    listing = await runtime.list()
    seen.waiting = {one.pod_id for one in listing.containers if one.name == WAIT_CONTAINER}
    with suppress(RuntimeFailure):
        seen.version = await runtime.version()
        seen.runtime = await runtime.info()
    for pod_id in [pod.id for pod in listing.pods.values() if pod.ready]:
        with suppress(NotFound):
            sandbox = await runtime.pod(pod_id)
            pod = sandbox.pod
            seen.pods.append(pod)
            if sandbox.requires_plugin:
                seen.requiring_plugin.append(pod)
            running = [one.id for one in listing.containers if one.pod_id == pod_id and one.state is State.RUNNING]
            containers = [await runtime.container(each) for each in running]
            # A memory limit implies a request.
            seen.has_memory_request |= any(one.requested.memory_limit > 0 for one in containers)
            processes = [(one.name, one.id, one.pid) for one in containers]
            pause = [("(sandbox)", pod_id, sandbox.pid)] if sandbox.pid else []  # CRI-O runs none for most pods.
            try:
                hosted = host.place(sandbox) != NOT_ON_HOST
                for name, runtime_id, pid in (processes or pause) * hosted:
                    if cgroup := host.locate(pid, runtime_id):
                        inside = host.place_beside(cgroup, pod.cgroup_parent).inside_pod
                        seen.members.append(Member(pod, name, cgroup, inside))
            except ProcessGone:
                seen.unseen += 1


def _kubelet(host: Host, pods: list[Pod]) -> KubeletFacts:
    files = host.kubelet
    # The top cgroup of an earlier driver stays until a reboot, so it counts only where it is the only one.
    paths = [pod.cgroup_parent for pod in pods if pod.qos] or host.kubepods_tops()
    drivers = {Driver.SYSTEMD if ".slice" in path else Driver.CGROUPFS: path for path in paths}
    settings = files.settings()
    return KubeletFacts(
        running=files.running(),
        endpoint=next(reversed(files.endpoints()), None),
        shown=drivers.popitem() if len(drivers) == 1 else None,
        settings=settings,
        flag_files={path: text_of(host.root, path) for path in settings.launch.flag_files(host.root)},
        drop_in=Units(host.root).kubelet_drop_in.exists(),
        protects_memory=any(_others_memory_min(host, path) for path in host.kubepods_tops()),
        on_talos=exists(host.root, TALOS_CONFIG),
    )


def _others_memory_min(host: Host, path: str) -> object:
    """Returns the memory.min that the cgroup would have without us."""
    now, held = memory_min(host.cgroups, path), host.cgroups.marks.get(path).get(Setting.MEMORY_MIN)
    return held.found if held and now in held.ours else now


def _chain(host: Host, members: list[Member]) -> dict[str, tuple[int, int]]:
    sums: Counter[str] = Counter()
    for member in members:
        path = member.cgroup.of("memory") or ""
        if own := memory_min(host.cgroups, path):
            sums.update(dict.fromkeys(lineage(path)[:-1], own))
    return {path: (memory_min(host.cgroups, path) or 0, need) for path, need in sorted(sums.items())}


def _hook_servers(root: Path) -> dict[str, HookServer]:
    found = {}
    for path in sorted((root / HOOK_DIR).glob("*json")):
        with suppress(OSError, msgspec.DecodeError):
            found[path.name] = msgspec.json.decode(path.read_bytes(), type=HookServer)
    return found
