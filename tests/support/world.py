"""The real engine and a real front end, between stand-ins for kubelet and containerd."""

import asyncio
import posixpath
import shutil
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import grpc
import pytest
import yaml
from msgspec.structs import replace

from runtimehook.clients.cri import Runtime
from runtimehook.clients.endpoint import HOOK_DIR, HOOK_FILE, dial
from runtimehook.clients.kubernetes.api import Api
from runtimehook.engine.calls import Unsure
from runtimehook.engine.core import Engine
from runtimehook.frontends import hook_server, listener, proxy
from runtimehook.frontends.listener import listening
from runtimehook.frontends.nri import link, plugin
from runtimehook.host.machine import Host
from runtimehook.store.config_file import ConfigFile
from runtimehook.store.records import RecordStore
from tests.support.standins.api import FakeApi
from tests.support.standins.containerd import FakeContainerd
from tests.support.standins.koord import KoordKubelet
from tests.support.standins.kubelet import Kubelet
from tests.support.standins.nri import NriContainerd
from tests.support.standins.pod_cgroups import PodCgroups
from tests.support.standins.tree import FakeSystemd, Tree
from tests.support.waiting import empty, eventually

TRUSTING = [{"namespaces": ["*"], "beyondRequest": True}]
FRONTENDS = ("proxy", "nri", "hook-server")
# For what the hook server reports as unsupported, or cannot see.
needs_outcomes = pytest.mark.parametrize("frontend", FRONTENDS[:2])
_FILES = ("cpuset.cpus", "cpuset.mems", "cpu.max", "cpu.max.burst", "memory.min", "memory.low", "memory.high")


class World:
    def __init__(self, frontend="proxy", driver="systemd", mismatched=False, api=False, runtime=None, **tree):
        # Not pytest's folder: its paths can be too long for a socket. In memory, as /run and the cgroups are.
        self.folder = Path(tempfile.mkdtemp(prefix="rh-", dir="/dev/shm"))
        self.frontend, self.driver = frontend, driver
        self.tree = Tree(self.folder / "host", **tree)
        self.systemd = FakeSystemd(self.tree)
        kind = runtime or (NriContainerd if frontend == "nri" else FakeContainerd)
        self.runtime = kind(self.tree, self.folder / "containerd.sock", mismatched)
        self.config_path, self.socket = self.folder / "config.yaml", self.folder / "cri.sock"
        self.store = RecordStore(self.folder / "state")
        self.api = FakeApi(self.folder / "kubeconfig") if api else None
        self.hook_dir = self.tree.root / HOOK_DIR
        self.first_seen, self.taint = {}, ""
        # The daemon's own writes to cgroup files. The hook may raise OSError, or return True to have one ignored.
        self.writes, self.before_write = [], None
        self.runtime.on_start = lambda box: self.first_seen.update({box.id: self.snapshot(box.id)})
        self.engine = self._daemon = None
        self.write_config()

    async def open(self, daemon=True):
        await self.runtime.start()
        self.direct = Kubelet(self.runtime.socket, self.make_pod_cgroup, self.driver)
        self.proxied = Kubelet(self.socket, self.make_pod_cgroup, self.driver)
        self.hooked = KoordKubelet(self.runtime.socket, self.make_pod_cgroup, self.driver, self.hook_dir)
        for kubelet in (self.direct, self.proxied, self.hooked):
            kubelet.cgroups = PodCgroups(self.tree, self.systemd)
        if self.api:
            await self.api.start()
        if daemon:
            await self.start_daemon()
        return self

    async def close(self):
        await self.stop_daemon()
        for client in (self.direct, self.proxied, self.hooked):
            await client.channel.close()
        if self.api:
            self.api.stop()
        await self.runtime.stop()
        shutil.rmtree(self.folder)

    @property
    def ledger(self):
        return self.engine.context.ledger

    @property
    def kubelet(self):
        return {"proxy": self.proxied, "nri": self.direct, "hook-server": self.hooked}[self.frontend]

    def make_pod_cgroup(self, path, millicores):
        self.tree.make(path)
        self.tree.write(path, "cpu.max", f"{millicores * 100 or 'max'} 100000")

    def write_config(self, *rules, **top):
        """A rule without a `match` is for every pod."""
        self.config_path.write_text(yaml.safe_dump({"rules": list(rules), **top}))

    async def configure(self, *rules, **top):
        self.write_config(*rules, **top)
        await self.tick()

    def host(self):
        host = Host(self.tree.root)
        host.systemd = self.systemd
        write = host.cgroups._write

        def write_setting(directory, setting, value):
            if self._may_write(directory, setting, value):
                write(directory, setting, value)
            if self.tree.partitions and setting == "cpuset":
                self.tree.judge_partitions(posixpath.dirname(directory.removeprefix(str(self.tree.mount))))

        host.cgroups._write = write_setting
        return host

    def _may_write(self, path, setting, value):
        self.writes.append((path, setting, value))
        return not (self.before_write and self.before_write(path, setting, value))

    async def start_daemon(self, settle=True):
        self._daemon = stack = AsyncExitStack()
        channel = await stack.enter_async_context(dial(self.runtime.socket))
        frontend = {"proxy": proxy, "nri": plugin, "hook-server": hook_server}[self.frontend].FRONTEND
        api = self.api and Api(self.api.kubeconfig)
        config = ConfigFile(self.config_path)
        self.engine = Engine(frontend, self.host(), Runtime(channel), config, self.store, api, "node", self.taint)
        await stack.enter_async_context(_running(self.engine.run(interval=0)))
        if self.frontend == "nri":
            nri_link = link.Link(self.engine, self.runtime.nri_socket, link.DEFAULT_INDEX, None)
            await stack.enter_async_context(nri_link.connected())
        elif self.frontend == "hook-server":
            registration = self.hook_dir / HOOK_FILE
            await stack.enter_async_context(
                hook_server.serving(self.engine, self.socket, self.runtime.socket, registration, "Fail")
            )
        else:
            handler = proxy.Proxy(self.engine)
            await stack.enter_async_context(listening(self.socket, self.runtime.socket, handler))
        if settle:
            await self.registered()
            await self.settle()

    async def registered(self):
        if self.frontend == "nri":
            await eventually(
                lambda: self.engine.link_error or ("" if self.runtime.plugins else "no plugin"), until=empty
            )

    async def stop_daemon(self):
        if self._daemon:
            await self._daemon.aclose()
        if self.frontend == "nri":
            await eventually(lambda: self.runtime.plugins, until=empty)
        self.engine = self._daemon = None

    async def restart_daemon(self, meanwhile=lambda: None, drain=True):
        """Without `drain`, calls in flight are cut off, as when the daemon is killed."""
        with pytest.MonkeyPatch.context() as patch:
            for module in () if drain else (listener, link):
                patch.setattr(module, "_DRAIN_SECONDS", 0)
            await self.stop_daemon()
        meanwhile()
        await self.start_daemon()

    async def settle(self):
        if self.frontend == "hook-server" and self.engine.context:
            for slot in self.engine.context.ledger.slots():
                if slot.run.progress.before_update:  # stands for the seconds after which it asks how an update ended
                    self.engine.observe(Unsure(slot.run.id))
        async with asyncio.timeout(20):
            await self.engine.idle()

    def lose_patience(self):
        self.engine.frontend.deadlines = replace(self.engine.frontend.deadlines, patience=0.05)

    async def outcomes_known(self):
        """Waits until no call to the runtime is still thought to be under way."""
        await eventually(lambda: {slot.run.progress.phase for slot in self.ledger.slots()} - {"idle"}, until=empty)
        await self.settle()

    async def failure_known(self):
        """The hook server is not told of a failed create: it asks after some seconds."""
        if self.frontend == "hook-server":
            self.ledger.lose_outcome(self.ledger.slots())
            self.engine.observe(Unsure())
        await self.settle()

    async def tick(self):
        self.engine.reload()
        await self.settle()

    def read(self, container_id, name):
        """For cpuset.cpus, the CPUs that are in effect."""
        cgroup = self.runtime.containers[container_id].cgroup
        return self.tree.effective(cgroup) if name == "cpuset.cpus" else self.tree.read(cgroup, name)

    def files(self, container_id):
        return {name: self.read(container_id, name) for name in _FILES}

    def snapshot(self, container_id):
        """What a container sees of itself, of its ancestors and of the others' CPUs."""
        cgroup = self.runtime.containers[container_id].cgroup
        parts = cgroup.split("/")[1:-1] if self.tree.v2 else []
        chain = ["/" + "/".join(parts[: depth + 1]) for depth in range(len(parts))]
        others = (box.id for box in self.runtime.containers.values() if box.pid and box.id != container_id)
        return self.files(container_id) | {
            "chain": {path: int(self.tree.read(path, "memory.min") or 0) for path in chain},
            "others": {other: self.read(other, "cpuset.cpus") for other in others},
        }

    async def record(self, container_id):
        await self.settle()
        records = (one for pod in self.store.load().pods.values() for one in pod.containers)
        return next(one for one in records if one.container.id == container_id)

    async def reason(self, container_id, setting):
        return (await self.record(container_id)).outcomes[setting].reason

    def ignore_writes(self, ignored=True):
        """The daemon's writes to cgroup files succeed and change nothing."""
        self.before_write = lambda *_: ignored

    def updates(self):
        return len(self.runtime.requests("UpdateContainerResources"))


@asynccontextmanager
async def _running(coroutine):
    task = asyncio.create_task(coroutine)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() or task.result() is None


class Gate:
    """Holds the calls that reach it until it is opened."""

    def __init__(self):
        self.reached, self._open = asyncio.Event(), asyncio.Event()

    async def __call__(self, *_):
        self.reached.set()
        await self._open.wait()

    def open(self):
        self._open.set()


async def refusal(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    return caught.value.details()
