"""Reads containerd's config files, merges them as containerd does, and finds the file that decides each key."""

import itertools
import os
import posixpath
import re
import tomllib
from functools import reduce
from pathlib import Path
from typing import Any

from msgspec import Struct

from runtimehook.host.distro.kubelet import KubeletFiles
from runtimehook.host.distro.launch import MICROK8S, Launch
from runtimehook.host.distro.services import ADMIN, Service, read_service, text_of
from runtimehook.host.files import below, exists, matching, read_bytes
from runtimehook.host.processes import flags_in, flags_of, list_pids, name_of, service_of

_PLAIN = "/etc/containerd/config.toml"
NRI_TABLE = ("plugins", "io.containerd.nri.v1.nri")
_PLAIN_SOCKET = "/run/containerd/containerd.sock"
_NRI_SOCKET = "/run/nri/nri.sock"
# The CRI plugin's name in config versions 1, 2 and 3.
_CRI_PLUGINS = ("cri", "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.runtime")
_MAX_FILES = 256
_MICROK8S_TEMPLATE = f"{MICROK8S}/args/containerd-template.toml"
TALOS_CONFIG = "/etc/cri/containerd.toml"
_NODEADM = "/etc/eks/kubelet/environment"
# In these ranges of releases, a relative glob in `imports` starts at containerd's working directory, which is /.
_WITH_ROOTED_GLOBS = ((1, 6, 0), (1, 6, 28)), ((1, 7, 0), (1, 7, 15))


def _get(content: Any, keys: tuple[str, ...]) -> Any:
    return reduce(lambda value, key: value.get(key) if isinstance(value, dict) else None, keys, content)


class ConfigPart(Struct, frozen=True):
    """One file of containerd's config: the main file, or one that it imports."""

    path: str
    text: str
    content: dict[str, Any]
    # Maps a plugin's name in the main file to its name in this file, which may have another config version.
    names: dict[str, str]

    def spelt(self, keys: tuple[str, ...]) -> tuple[str, ...]:
        return (keys[0], self.names.get(keys[1], keys[1]), *keys[2:]) if keys[:1] == ("plugins",) else keys

    def get(self, *keys: str) -> Any:
        return _get(self.content, self.spelt(keys))


class WritableCopy(Struct, frozen=True):
    """Where to copy a config file that lies in /usr, and how containerd comes to read the copy."""

    source: str
    path: str  # It is the original's own path if that is only a link to `source`.
    # The service's drop-in that names the copy, with its lines. There is none for an import or an unknown service.
    drop_in: str = ""
    lines: tuple[str, ...] = ()


class ContainerdConfig(Struct, frozen=True):
    path: str
    # The file that an operator should edit. A distribution may regenerate `path` from a template at each start.
    editable: str
    restart: str
    content: dict[str, Any]  # with its imports merged in
    error: str  # why a file is not in `parts`
    template_exists: bool
    parts: tuple[ConfigPart, ...]  # a later part overrides an earlier one
    # containerd 2 merges files key by key. Before that, a file that touches a plugin replaces its whole table.
    merges_keys: bool
    template: str | None  # the template's text, on k3s and RKE2
    written_by: str  # k0s, nodeadm or Talos, which write `path` anew from settings of their own
    unseen: str  # a file that containerd reads and that we cannot see, so that `content` may lack any key
    # For each file that belongs to the operating system's image, a copy that can be edited.
    copies: dict[str, WritableCopy]

    @property
    def version(self) -> int:
        """Returns the config version. It is 1 if a file states none, and 2, which all releases read, for a new file."""
        stated = self.content.get("version", 1 if self.content else 2)
        return stated if isinstance(stated, int) else 2

    def get(self, *keys: str) -> Any:
        return _get(self.content, keys)

    def handler_table(self, handler: str) -> tuple[str, ...]:
        return "plugins", _cri_plugin(self.version), "containerd", "runtimes", handler

    @property
    def nri_table(self) -> tuple[str, ...]:
        """Returns the keys of the NRI plugin's table. Only containerd 1 accepts the short name."""
        return ("plugins", "nri") if self.version == 1 and not self.merges_keys else NRI_TABLE

    def disablers(self, word: str) -> list[ConfigPart]:
        """Returns the files whose disabled_plugins list a plugin that has this word in its name."""
        disabled = ((part, part.get("disabled_plugins") or ()) for part in self.parts)
        return [part for part, names in disabled if any(word in str(name).split(".") for name in names)]

    @property
    def nri_socket(self) -> str:
        return str(self.get(*self.nri_table, "socket_path") or _NRI_SOCKET)

    def decider(self, *keys: str) -> ConfigPart | None:
        """Returns the file in which to set a plugin's key: the last of those that come closest to setting it."""
        # A file counts if it sets the key or has its table. For a deeper key, the handler's table is close enough.
        shallowest = max(min(len(keys) - 1, 5), 2)
        for depth in range(len(keys), shallowest - 1, -1) if self.merges_keys else (2,):
            for part in reversed(self.parts):
                if part.get(*keys[:depth]) is not None:
                    return part
        return next(iter(self.parts), None)


def table_name(keys: tuple[str, ...]) -> str:
    return "[" + ".".join(key if re.fullmatch(r"[\w-]+", key) else f'"{key}"' for key in keys) + "]"


def read_containerd_config(root: Path, release: tuple[int, ...] | None, endpoint: str = "") -> ContainerdConfig:
    """Reads the config of the containerd that serves `endpoint`, or else of the one that kubelet uses.

    `release` is containerd's version. If it is unknown, config version 3 or later implies containerd 2.
    """
    kubelet = KubeletFiles(root)
    pid, launch = _find_containerd(root, [endpoint, *kubelet.endpoints()[-1:]]), kubelet.launch()
    path, editable, restart = _config_paths(root, launch, pid)
    is_rancher = editable == f"{path}.tmpl"
    globs_from_root = any(first <= (release or ()) <= last for first, last in _WITH_ROOTED_GLOBS)
    files, unseen, error = _load(root, path, globs_from_root)
    # containerd starts without its default file, but not without one that a flag names.
    is_default = path == _PLAIN or (editable != path and not launch.unseen)
    unseen = "" if is_default and not os.path.lexists(below(root, os.path.dirname(path)) / Path(path).name) else unseen
    main = files[path][1] if path in files else {}
    version = stated if isinstance(stated := main.get("version", 1), int) else 2
    merges_keys = release >= (2, 0) if release else version >= 3
    parts = tuple(ConfigPart(name, text, one, _names(one, version, merges_keys)) for name, (text, one) in files.items())
    if is_rancher and version >= 3:
        editable = editable.replace("config.toml.tmpl", "config-v3.toml.tmpl")
    present = editable == path or exists(root, editable)
    return ContainerdConfig(
        path,
        editable,
        restart,
        _merged(parts, merges_keys),
        f"doctor cannot see {unseen}" if unseen else error,
        present,
        parts,
        merges_keys,
        (text_of(root, editable) if present else "") if is_rancher else None,
        _writer(root, path),
        unseen,
        {name: copy for name in files if (copy := _writable_copy(root, name, _service(root, pid) * (name == path)))},
    )


def _writer(root: Path, path: str) -> str:
    if path == TALOS_CONFIG:
        return "Talos"
    return "k0s" if "k0s_managed=true" in text_of(root, path) else "nodeadm" if exists(root, _NODEADM) else ""


def _service(root: Path, pid: str) -> str:
    return service_of(root, pid) or "containerd.service"


def _writable_copy(root: Path, path: str, unit: str) -> WritableCopy | None:
    """/usr is read-only on Flatcar, and elsewhere an upgrade overwrites it. `unit` is the service that names `path`."""
    source = f"/{below(root, path).relative_to(root)}"
    if not source.startswith("/usr/") or source.startswith("/usr/local/"):
        return None
    if not path.startswith("/usr/"):
        return WritableCopy(source, path)
    names = (f"/etc/containerd/{'copy-of-' * count}{Path(path).name}" for count in itertools.count())
    copy = next(name for name in names if not exists(root, name))
    service = read_service(root, unit) if unit else Service("")
    lines = [f"Environment={name}={copy}" for name, value in service.variables(root).items() if value == path]
    if not lines and path in (command := " ".join(service.command)):
        lines = ["ExecStart=", f"ExecStart={command.replace(path, copy)}"]
    return WritableCopy(path, copy, f"{ADMIN}/{unit}.d/99-runtimehook.conf" if lines else "", tuple(lines))


def _config_paths(root: Path, launch: Launch, pid: str) -> tuple[str, str, str]:
    """Returns the file that containerd reads, the file that an operator should edit, and the restart command."""
    if launch.rancher and launch.rancher.runs_containerd:
        rendered = f"{launch.rancher.data_dir}/agent/etc/containerd/config.toml"
        if exists(root, rendered) or launch.unseen:
            return rendered, f"{rendered}.tmpl", launch.restart
    if launch.arguments_file or (not launch.known and exists(root, _MICROK8S_TEMPLATE)):
        return f"{MICROK8S}/args/containerd.toml", _MICROK8S_TEMPLATE, "snap restart microk8s"
    path = _own_config(root, pid)
    return path, path, f"systemctl restart {_service(root, pid).removesuffix('.service')}"


def _own_config(root: Path, pid: str) -> str:
    """Returns the config file that containerd's command line names, or else the default one."""
    arguments = None if pid else read_service(root, "containerd.service").arguments(root, "containerd")
    flags = dict(flags_of(root, pid) if pid else flags_in(arguments or ()))
    return flags.get("config") or flags.get("c") or _PLAIN


def find_nri_socket(root: Path) -> Path:
    """Finds the NRI socket by the merge rules of containerd 2 and then 1, since it may be down and cannot be asked."""
    found = [nri_socket_of(root, read_containerd_config(root, release)) for release in ((2, 0), (1, 7))]
    return next((path for path in found if path.exists()), found[0])


def nri_socket_of(root: Path, config: ContainerdConfig) -> Path:
    # The DaemonSet has the host's /run, but not the link that leads there from /var/run.
    return below(root, re.sub("^/var/run/", "/run/", config.nri_socket))


def is_other_containerd(root: Path, ours: str, theirs: str) -> bool:
    """Whether the endpoint `theirs` is served by a running containerd that does not serve `ours`."""
    served = socket_on_node(root, theirs)
    return served != socket_on_node(root, ours) and any(_address(root, pid) == served for pid in _containerds(root))


def _containerds(root: Path) -> list[str]:
    return [pid for pid in sorted(list_pids(root), key=int) if name_of(root, pid, ["containerd"])]


def _find_containerd(root: Path, endpoints: list[str]) -> str:
    """Returns the pid of the containerd that serves an endpoint. Docker may run another, even as containerd.service."""
    pids = _containerds(root)
    not_dockers = [pid for pid in pids if "docker" not in service_of(root, pid) + str(flags_of(root, pid))]
    addresses = {pid: _address(root, pid) for pid in (*not_dockers, *pids)}
    sockets = [socket_on_node(root, endpoint) for endpoint in endpoints if endpoint]
    serving = [pid for socket in sockets for pid, address in addresses.items() if address == socket]
    return next(iter(serving + not_dockers), "")


def _address(root: Path, pid: str) -> str | None:
    """Returns the socket that a containerd process serves, or None if we cannot read its config."""
    flags, path = dict(flags_of(root, pid)), _own_config(root, pid)
    files, _, _ = _load(root, path, globs_from_root=False)
    # Config version 4 moved the address to a plugin's table.
    places = (("grpc", "address"), ("plugins", "io.containerd.server.v1.grpc", "address"))
    stated = [_get(content, keys) for _, content in files.values() for keys in places]
    if address := next(filter(None, (flags.get("address"), flags.get("a"), *reversed(stated))), None):
        return socket_on_node(root, str(address))
    return _PLAIN_SOCKET if files or path == _PLAIN else None


def socket_on_node(root: Path, endpoint: str) -> str:
    """Normalizes a socket's path: it drops the scheme and the host root, and turns /var/run into /run."""
    path = Path(re.sub("^(unix:)?/*", "/", endpoint))
    path = "/" / path.relative_to(root) if path.is_relative_to(root) else path
    return re.sub("^/var/run/", "/run/", str(path))


def _cri_plugin(version: int) -> str:
    return _CRI_PLUGINS[min(max(version, 1), 3) - 1]


def _load(root: Path, main: str, globs_from_root: bool) -> tuple[dict[str, tuple[str, dict[str, Any]]], str, str]:
    """Returns each file's text and content, in containerd's breadth-first order.

    It also returns the first file that cannot be read, and the first syntax error, or empty strings.
    """
    files: dict[str, tuple[str, dict[str, Any]]] = {}
    pending, unseen, errors = [main], [], []
    for path in pending:
        if path in files or len(files) == _MAX_FILES:
            continue
        if read_bytes(root, path) is None:
            unseen.append(path)
            continue
        try:
            text = text_of(root, path)
            files[path] = text, tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            errors.append(f"{path}: {error}")
            continue
        imports = files[path][1].get("imports")
        for entry in imports if isinstance(imports, list) else ():
            start = "/" if globs_from_root and "*" in str(entry) else posixpath.dirname(path)
            entry = posixpath.normpath(posixpath.join(start, str(entry)))
            pending += matching(root, entry) if "*" in entry else [entry]
    return files, next(iter(unseen), ""), next(iter(errors), "")


def _names(content: dict[str, Any], main_version: int, merges_keys: bool) -> dict[str, str]:
    """Returns a file's `ConfigPart.names`. containerd 2 migrates each file alone; with no version, any name counts."""
    version = content.get("version")
    if not merges_keys or version == main_version:
        return {}
    used = (name for name in reversed(_CRI_PLUGINS) if _get(content, ("plugins", name, "containerd")) is not None)
    name = _cri_plugin(version) if isinstance(version, int) else next(used, _cri_plugin(main_version))
    return {_cri_plugin(main_version): name}


def _merged(parts: tuple[ConfigPart, ...], merges_keys: bool) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for part in parts:
        plugins = part.content.get("plugins")
        plugins = dict(plugins) if isinstance(plugins, dict) else {}
        for ours, theirs in part.names.items():
            table = plugins.pop(theirs, None)
            plugins.pop(ours, None)
            plugins |= {} if table is None else {ours: table}
        before = merged.get("plugins", {})
        # containerd 1 takes the version from the last file that states one.
        apart = ("plugins", "version") if merges_keys and merged else ("plugins",)
        others = {key: value for key, value in part.content.items() if key not in apart}
        merged = _merge(merged, others)
        if before or plugins:
            merged["plugins"] = _merge(before, plugins) if merges_keys else before | plugins
    return merged


def _merge(base: Any, other: Any) -> Any:
    if isinstance(base, dict) and isinstance(other, dict):
        return base | {key: _merge(base.get(key), value) for key, value in other.items()}
    return other
