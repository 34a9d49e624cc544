"""The commands that run the daemon."""

import functools
from pathlib import Path
from typing import Any

import click
from msgspec.structs import fields, replace

from runtimehook.cli.daemon import serve as daemon
from runtimehook.cli.daemon.http import parse_address
from runtimehook.cli.daemon.serve import DaemonOptions
from runtimehook.cli.options import Command, Common, common, kubeconfig_option, option
from runtimehook.clients.endpoint import HOOK_DIR, HOOK_FILE, PROXY_ENDPOINT, socket_path
from runtimehook.frontends import hook_server as hooks
from runtimehook.frontends import proxy as cri_proxy
from runtimehook.frontends.listener import listening
from runtimehook.frontends.nri import plugin
from runtimehook.frontends.nri.link import DEFAULT_INDEX, Link
from runtimehook.host.distro.containerd import find_nri_socket


def daemon_options(command: Command) -> Command:
    @option("--log-format", type=click.Choice(["text", "json"]), default="text", help="The form of log lines.")
    @option(
        "--reconcile-interval",
        type=click.FloatRange(0, 86400),
        default=10,
        metavar="SECONDS",
        help="How often to reread the config and check the kernel; 0 for only on SIGHUP.",
    )
    @option(
        "--metrics-address",
        callback=lambda _, __, text: parse_address(text),
        metavar="HOST:PORT",
        help="Where to serve /metrics, /advice, /healthz and /readyz.  [default: nowhere]",
    )
    @option(
        "--metrics-token-file",
        type=click.Path(path_type=Path, dir_okay=False),
        metavar="FILE",
        help="The bearer token that a caller from off loopback needs to learn about pods.  [default: none is accepted]",
    )
    @kubeconfig_option
    @option("--node-name", metavar="NAME", help="The Node's name.  [default: kubelet's override, or the host name]")
    @option("--startup-taint", metavar="KEY", help="A taint to take off the Node once the daemon is ready.")
    @functools.wraps(command)
    def with_options(shared: Common, **given: Any) -> Any:
        options = DaemonOptions(**{field.name: given.pop(field.name) for field in fields(DaemonOptions)})
        return command(shared, options, **given)

    return with_options


@click.command()
@option("--listen", metavar="ENDPOINT", default=PROXY_ENDPOINT, help="The socket for kubelet.")
@common
@daemon_options
def proxy(shared: Common, options: DaemonOptions, listen: str) -> None:
    """Run as a CRI proxy between kubelet and containerd."""
    path = socket_path(listen)
    daemon.run(
        shared,
        options,
        replace(cri_proxy.FRONTEND, endpoint=str(path)),
        lambda engine: listening(path, shared.runtime, cri_proxy.Proxy(engine)),
    )


@click.command()
@option("--nri-socket", type=click.Path(path_type=Path), help="The NRI socket.  [default: from containerd's config]")
@option(
    "--nri-index", type=click.IntRange(0, 99), default=DEFAULT_INDEX, help="Plugins with a lower one run before us."
)
@common
@daemon_options
def nri(shared: Common, options: DaemonOptions, nri_socket: Path | None, nri_index: int) -> None:
    """Run as a containerd NRI plugin."""
    find = None if nri_socket else functools.partial(find_nri_socket, shared.host_root)
    path = nri_socket or find_nri_socket(shared.host_root)
    daemon.run(shared, options, plugin.FRONTEND, lambda engine: Link(engine, path, nri_index, find).connected())


@click.command("hook-server")
@option("--listen", metavar="ENDPOINT", default="unix:///run/runtimehook/hook.sock", help="The socket for the proxy.")
@option("--hook-dir", type=click.Path(path_type=Path), help=f"Where to register.  [default: /{HOOK_DIR}]")
@option(
    "--failure-policy",
    type=click.Choice(["Ignore", "Fail"]),
    default="Ignore",
    help="What the proxy does when a hook fails or refuses. `require` needs Fail.",
)
@common
@daemon_options
def hook_server(
    shared: Common, options: DaemonOptions, listen: str, hook_dir: Path | None, failure_policy: str
) -> None:
    """Run as a hook server behind koord-runtime-proxy."""
    path, registration = socket_path(listen), (hook_dir or shared.host_root / HOOK_DIR) / HOOK_FILE
    daemon.run(
        shared,
        options,
        hooks.FRONTEND,
        lambda engine: hooks.serving(engine, path, shared.runtime, registration, failure_policy),
    )
