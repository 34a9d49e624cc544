"""The commands that put the systemd units in place and take them away."""

import asyncio
import shutil
import sys
import sysconfig
import textwrap
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from pathlib import Path

import click
from boltons.fileutils import atomic_save

from runtimehook.cli import output
from runtimehook.cli.inspection import with_runtime
from runtimehook.cli.options import DEFAULT_STATE_DIR, Common, common, kubeconfig_option, option
from runtimehook.cli.uninstall_daemonset import WHY_RESTART, uninstall_daemonset
from runtimehook.clients.cri import Runtime, RuntimeFailure
from runtimehook.clients.endpoint import PROXY_ENDPOINT, dial, socket_path
from runtimehook.clients.kubernetes.api import Api
from runtimehook.clients.kubernetes.failures import ApiFailure
from runtimehook.engine.give_back import any_stamp_holds
from runtimehook.engine.give_back import give_back as give_values_back
from runtimehook.host.cgroup.marks import OWN
from runtimehook.host.distro.containerd import find_nri_socket
from runtimehook.host.distro.units import KUBELET, MODES, Units, service_text, unit_name
from runtimehook.host.files import read_text
from runtimehook.host.machine import Host
from runtimehook.model.cluster import READY, RESOURCE
from runtimehook.model.errors import OperatorError
from runtimehook.model.records import NodeRecord
from runtimehook.policy.config import Config
from runtimehook.store.durable import LastGood, NodeFile, RulesFile
from runtimehook.store.lock import folder_lock
from runtimehook.store.records import RecordStore, Saved

dry_run_flag = click.option("--dry-run", is_flag=True, help="Print the changes without making them.")
_TIMEOUT = 300  # seconds; on a busy node a reload takes long
_NEEDS_API = "run install again with --kubeconfig /etc/kubernetes/kubelet.conf; the config needs the Kubernetes API."


class _Installer:
    def __init__(self, options: Common, dry_run: bool) -> None:
        self._options, self._dry_run = options, dry_run
        self._host, self._units = Host(options.host_root), Units(options.host_root)
        self._systemd = self._host.systemd
        self._systemd.timeout = _TIMEOUT
        self._changes = 0
        self._reload_due = False

    def run(self, work: Callable[["_Installer"], Awaitable[list[str]]]) -> None:
        async def connected() -> list[str]:
            with closing(self._systemd):
                return await work(self)

        try:
            still_to_do = asyncio.run(connected())
        except OSError as error:
            raise OperatorError(str(error), "Run this as root on the node. It is safe to run again.") from error
        if not self._changes:
            output.say("Nothing to change.")
        for line in still_to_do:
            output.say(f"Still to do: {line}")

    async def install(self, mode: str | None, kubeconfig: Path | None) -> list[str]:
        options, units = self._options, self._units
        has_nri = find_nri_socket(options.host_root).exists()
        mode = mode or next(iter(units.installed()), "nri" if has_nri else "proxy")
        config = options.config.load()  # with a bad config the daemon would start and do nothing
        to_do = [_NEEDS_API] if _needs_api(config) and not kubeconfig else []
        unit = unit_name(mode)
        running = await self._systemd.state(unit) == "active"
        for other in units.installed():
            if other != mode:
                await self._stop(other)
                self._remove_service(other)
        state_dir = options.state_dir.absolute() if options.state_dir != DEFAULT_STATE_DIR else None
        if state_dir and not state_dir.is_dir() and self._change(f"create {state_dir}"):
            state_dir.mkdir(mode=0o700, parents=True)
        text = service_text(mode, _own_command(), _environment(options, state_dir, kubeconfig), state_dir)
        changed = self._write(units.service(mode), text)
        if not units.enabling_link(mode).is_symlink() and self._change(f"enable {unit}"):
            units.enabling_link(mode).parent.mkdir(exist_ok=True)
            units.enabling_link(mode).symlink_to(f"../{unit}")
        await self._reload()
        if changed or not running:
            await self._restart(unit, "restart" if running else "start")
        if mode == "proxy":
            to_do += await self._point_kubelet_at_proxy()  # only now that it is known to run
        elif mode == "nri" and not has_nri:
            to_do.append("turn NRI on and restart containerd; runtimehook doctor says how.")
        return to_do

    async def uninstall(self, kubeconfig: Path | None) -> list[str]:
        options, store = self._options, RecordStore(self._options.state_dir)
        modes, saved, marked = self._units.installed(), store.load(), self._host.find_marks()
        kubeconfig = kubeconfig or options.installed_with("KUBECONFIG")
        for mode in modes:
            await self._stop(mode)
        left_to_do = await self._give_back(store, bool(modes or saved.used_before or marked))
        left_to_do += await self._leave_cluster(kubeconfig, NodeFile(options.host_root).load())
        touched = [path for path, name in marked if name == OWN] + [one.path for one in saved.ancestors]
        for path in self._units.spent_properties({Path(path).name for path in touched}):
            self._remove(path)
        for mode in modes:
            self._remove_service(mode)
        await self._reload()
        self._remove_state(store, saved)
        self._remove_if_empty(self._units.kubelet_drop_in.parent)
        return left_to_do

    async def give_back(self, restart_list: Path | None) -> list[str]:
        """The part of an uninstall that a DaemonSet's pod can do: it has no unit, and cannot write systemd's files."""
        store = RecordStore(self._options.state_dir)
        saved = store.load()
        left_to_do = await self._give_back(store, bool(saved.used_before or self._host.find_marks()), restart_list)
        self._remove_state(store, saved)
        return left_to_do

    async def _give_back(self, store: RecordStore, used: bool, restart_list: Path | None = None) -> list[str]:
        """`used` says that the node has records, marks or a unit. Without any, only the runtime can tell."""
        options = self._options
        async with dial(options.runtime) as channel:
            try:
                used = used or await any_stamp_holds(Runtime(channel))
            except RuntimeFailure as error:
                click.echo(f"warning: no container was checked, since the runtime did not answer: {error}", err=True)
            if not (used and self._change("give containers and their ancestors kubelet's values back")):
                return []
            with folder_lock(options.state_dir):
                left, pods = await give_values_back(self._host, Runtime(channel), store)
        if left:
            hint = "Nothing is lost: run this again, or start the daemon to carry on."
            raise OperatorError(f"could not give back: {', '.join(left[:8])}", hint)
        if restart_list:  # kubelet keeps 4,096 bytes of a termination message.
            text = textwrap.shorten(", ".join(pods), 4000, placeholder=" and more", break_on_hyphens=False)
            restart_list.write_text(text)
        return [f"restart the pod {pod}. {WHY_RESTART}" for pod in pods]

    def _remove_state(self, store: RecordStore, saved: Saved) -> None:
        options, node_file = self._options, NodeFile(self._options.host_root)
        if store.load().used_before and self._change(f"remove the records in {store.folder}"):
            store.remove_all()
        sockets = [options.state_dir / name for name in ("cri.sock", "hook.sock")]
        sockets += [Path(saved.daemon.endpoint)] if saved.daemon and saved.daemon.endpoint else []
        locks = (Path(f"{path}.lock") for path in sockets)
        kept = LastGood(options.host_root).path, RulesFile(options.host_root).path, node_file.path
        for path in (*kept, *locks, *filter(Path.is_socket, sockets)):
            self._remove(path)
        self._remove_if_empty(node_file.path.parent, store.folder)

    async def _leave_cluster(self, kubeconfig: Path | None, record: NodeRecord) -> list[str]:
        if kubeconfig and record.published and self._change(f"take {RESOURCE} and {READY} off the Node {record.name}"):
            api = Api(kubeconfig)
            try:
                await api.withdraw(record.name)
            except ApiFailure as error:
                return [f"remove {RESOURCE} from the capacity of the Node {record.name}; that failed with {error}"]
            finally:
                await api.close()
        return []

    async def _point_kubelet_at_proxy(self) -> list[str]:
        if self._units.drop_in_hides_command():
            self._remove(self._units.kubelet_drop_in)
        await self._reload()
        text, pointed = self._units.kubelet_drop_in_text(), _is_ours(self._host.kubelet.endpoints())
        if text is None:
            flag = f"--container-runtime-endpoint={PROXY_ENDPOINT}"
            return [] if pointed else [f"give kubelet {flag} and restart it; no {KUBELET} runs it directly."]
        self._write(self._units.kubelet_drop_in, text)
        await self._reload()
        return [] if pointed and self._host.kubelet.running() else ["systemctl restart kubelet (pods keep running)."]

    async def _stop(self, mode: str) -> None:
        if mode == "proxy":
            await self._point_kubelet_away()
        if await self._systemd.state(unit_name(mode)) != "inactive" and self._change(f"stop {unit_name(mode)}"):
            await self._systemd.run_job("Stop", unit_name(mode))

    async def _point_kubelet_away(self) -> None:
        """The one restart that is not left to the operator: kubelet would lose its runtime when the proxy stops."""
        endpoints = self._host.kubelet.endpoints()
        pointed, drop_in = _is_ours(endpoints), self._units.kubelet_drop_in
        if pointed and (not drop_in.exists() or _is_ours(endpoints[:-1])):
            raise OperatorError(
                f"kubelet uses {endpoints[-1]} by a setting of its own, and would lose its runtime",
                "Point kubelet at containerd and restart it first. Nothing has been changed.",
            )
        self._remove(drop_in)
        await self._reload()
        if pointed and self._host.kubelet.running():
            await self._restart(KUBELET, "restart")

    def _change(self, what: str) -> bool:
        """Announces a change, and says whether to make it."""
        self._changes += 1
        output.say(f"would {what}" if self._dry_run else what)
        return not self._dry_run

    def _write(self, path: Path, text: str) -> bool:
        if read_text(path) == text.strip():
            return False
        self._reload_due = True
        if self._change(f"write {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_save(str(path), overwrite_part=True) as file:
                file.write(text.encode())
        return True

    def _remove(self, path: Path) -> None:
        if path.is_symlink() or path.exists():
            self._reload_due = True
            if self._change(f"remove {path}"):
                path.unlink()

    def _remove_if_empty(self, *folders: Path) -> None:
        for folder in () if self._dry_run else folders:
            with suppress(OSError):
                folder.rmdir()

    def _remove_service(self, mode: str) -> None:
        self._remove(self._units.enabling_link(mode))
        self._remove(self._units.service(mode))

    async def _reload(self) -> None:
        if self._reload_due and self._change("reload systemd"):
            await self._systemd.reload()
        self._reload_due = False

    async def _restart(self, unit: str, verb: str) -> None:
        if self._change(f"{verb} {unit}"):
            await self._systemd.run_job("Restart", unit)
            if await self._systemd.state(unit) != "active":
                raise OperatorError(f"{unit} did not start", f"See journalctl --unit {unit}.")


def _is_ours(endpoints: list[str]) -> bool:
    return bool(endpoints) and "runtimehook" in endpoints[-1]


def _needs_api(config: Config) -> bool:
    return config.watches_pods or any(match.labels or group.watches_pods for match, group in config.groups)


def _own_command() -> list[str]:
    script = shutil.which("runtimehook", path=sysconfig.get_path("scripts"))
    return [script] if script else [sys.executable, "-P", "-m", "runtimehook"]


def _environment(options: Common, state_dir: Path | None, kubeconfig: Path | None) -> dict[str, str]:
    """The daemon gets the flags that install was given."""
    given = {
        "CONFIG": options.config_path and options.config_path.absolute(),
        "RUNTIME_ENDPOINT": options.runtime_endpoint and socket_path(options.runtime_endpoint),
        "KUBECONFIG": kubeconfig and kubeconfig.absolute(),
        "STATE_DIR": state_dir,
    }
    return {f"RUNTIMEHOOK_{name}": str(value) for name, value in given.items() if value}


@click.command()
@click.option(
    "--mode",
    type=click.Choice(MODES),
    help="The front end.  [default: the installed one; else nri where it is on, else proxy]",
)
@kubeconfig_option
@dry_run_flag
@common
def install(options: Common, mode: str | None, kubeconfig: Path | None, dry_run: bool) -> None:
    """Put a systemd unit in place and start it."""
    kubeconfig = kubeconfig or options.installed_with("KUBECONFIG")
    _Installer(options.as_installed(), dry_run).run(lambda installer: installer.install(mode, kubeconfig))


@click.command("give-back")
@option("--restart-list", type=click.Path(path_type=Path), metavar="FILE", help="Also write the pods to restart here.")
@dry_run_flag
@common
def give_back(options: Common, restart_list: Path | None, dry_run: bool) -> None:
    """Give back kubelet's values on this node and remove the records. Stop the daemon first."""
    _Installer(options.as_installed(), dry_run).run(lambda installer: installer.give_back(restart_list))


@click.command()
@click.option("--daemonset", metavar="NAMESPACE/NAME", help="Have each node of this DaemonSet give back instead.")
@option("--admission-binding", "bindings", multiple=True, metavar="PATH", help="With --daemonset, delete this first.")
@click.option(
    "--timeout",
    type=click.FloatRange(0),
    default=120,
    show_default=True,
    metavar="SECONDS",
    help="With --daemonset, how long to wait for nodes that do not answer.",
)
@kubeconfig_option
@dry_run_flag
@common
def uninstall(
    options: Common,
    dry_run: bool,
    daemonset: str | None,
    bindings: tuple[str, ...],
    timeout: float,
    kubeconfig: Path | None,
) -> None:
    """Take the units away, and give back kubelet's values."""
    if daemonset:
        asyncio.run(uninstall_daemonset(daemonset, kubeconfig, timeout, dry_run, bindings))
        return
    options = options.as_installed()
    if Units(options.host_root).installed():
        with_runtime(options, Runtime.list)  # nothing is stopped unless the values can be given back
    _Installer(options, dry_run).run(lambda installer: installer.uninstall(kubeconfig))
