"""containerd's config file: where it is, what it says, and where an operator should edit it. It is only ever read."""

import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runtimehook.host.files import read_text
from runtimehook.host.processes import find_process, flags_of

_PLAIN = "/etc/containerd/config.toml"
_MICROK8S = "/var/snap/microk8s/current/args"
NRI_TABLE = ("plugins", "io.containerd.nri.v1.nri")
_CRI_PLUGIN = {1: "cri", 2: "io.containerd.grpc.v1.cri"}


@dataclass(frozen=True, slots=True)
class ContainerdConfig:
    path: str
    # Where an edit lasts: a distribution may write `path` anew from a template at each start.
    editable: str
    restart: str
    text: str | None = None  # None: there is no such file
    content: dict[str, Any] = field(default_factory=dict)
    error: str = ""
    template_exists: bool = True

    @property
    def version(self) -> int:
        """A file that states none is of version 1. Every containerd that we support reads a new one of version 2."""
        stated = self.content.get("version", 1 if self.content else 2)
        return stated if isinstance(stated, int) else 2

    def get(self, *keys: str) -> Any:
        value: Any = self.content
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def handler_table(self, handler: str) -> tuple[str, ...]:
        plugin = _CRI_PLUGIN.get(self.version, "io.containerd.cri.v1.runtime")
        return "plugins", plugin, "containerd", "runtimes", handler

    @property
    def nri_table(self) -> tuple[str, ...]:
        return ("plugins", "nri") if self.version == 1 else NRI_TABLE


def table_name(keys: tuple[str, ...]) -> str:
    return "[" + ".".join(key if re.fullmatch(r"[\w-]+", key) else f'"{key}"' for key in keys) + "]"


def read_containerd_config(root: Path) -> ContainerdConfig:
    def below(path: str) -> Path:
        return root / path.lstrip("/")

    flags = dict(flags_of(root, find_process(root, "containerd")))
    path, restart, template = flags.get("config") or flags.get("c") or _PLAIN, "systemctl restart containerd", ""
    for name, unit in (("k3s", "k3s (k3s-agent on an agent)"), ("rke2", "rke2-server (rke2-agent on an agent)")):
        if below(generated := f"/var/lib/rancher/{name}/agent/etc/containerd/config.toml").exists():
            path, restart, template = generated, f"systemctl restart {unit}", f"{generated}.tmpl"
    if below(f"{_MICROK8S}/containerd-template.toml").exists():
        path, restart, template = (
            f"{_MICROK8S}/containerd.toml",
            "snap restart microk8s",
            f"{_MICROK8S}/containerd-template.toml",
        )
    text, content, error = None, {}, ""
    try:
        text = read_text(below(path))
        content = tomllib.loads(text or "")
    except (OSError, tomllib.TOMLDecodeError) as failure:
        error = str(failure)
    if content.get("version") == 3:
        template = template.replace("config.toml.tmpl", "config-v3.toml.tmpl")
    return ContainerdConfig(
        path, template or path, restart, text, content, error, not template or below(template).exists()
    )
