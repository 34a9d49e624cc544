"""Reads systemd's unit files, and makes the text of those that runtimehook installs."""

import hashlib
import json
import re
import shlex
from collections.abc import Iterator, Mapping
from importlib import resources
from itertools import chain
from pathlib import Path

from runtimehook.host.distro.services import ADMIN, Service, ask_systemd, assignments, text_of, unit_files
from runtimehook.host.files import read_text

MODES = ("nri", "proxy", "hook-server")
# Where `systemctl set-property --runtime` writes, for a unit with a file and for a transient one.
_PROPERTY_FOLDERS = ("run/systemd/system.control", "run/systemd/transient")
# Drop-ins apply in the order of their names, and ours must follow any other that sets kubelet's command.
_DROP_IN = "zz-runtimehook.conf"
KUBELET = "kubelet.service"
_OUR_FLAG = "--container-runtime-endpoint=unix:///run/runtimehook/cri.sock"
_SHIPPED_COMMAND = "/usr/local/bin/runtimehook"


def unit_name(mode: str) -> str:
    return f"runtimehook-{mode}.service"


def _shipped(name: str) -> str:
    return (resources.files("runtimehook") / "units" / name).read_text()


def quoted(word: str) -> str:
    """Escapes and quotes one word for a line of a unit file."""
    escaped = word.replace("%", "%%")
    return escaped if re.fullmatch(r"[\w/:=.,%+@${}-]+", word) else json.dumps(escaped, ensure_ascii=False)


def service_text(mode: str, command: list[str], environment: Mapping[str, str], state_dir: Path | None) -> str:
    lines = [f"Environment={quoted(f'{name}={value}')}\n" for name, value in environment.items()]
    if state_dir:
        lines.append(f"ReadWritePaths={quoted(str(state_dir))}\n")
    text = _shipped(unit_name(mode)).replace(_SHIPPED_COMMAND, " ".join(map(quoted, command)))
    return text.replace("EnvironmentFile=", "".join(lines) + "EnvironmentFile=", 1)


class Units:
    def __init__(self, root: Path) -> None:
        self._root, self._admin = root, root / ADMIN.lstrip("/")
        self.kubelet_drop_in = self._admin / "kubelet.service.d" / _DROP_IN

    def service(self, mode: str) -> Path:
        return self._admin / unit_name(mode)

    def enabling_link(self, mode: str) -> Path:
        return self._admin / "multi-user.target.wants" / unit_name(mode)

    def installed(self) -> list[str]:
        return [mode for mode in MODES if self.service(mode).exists()]

    def variables(self) -> dict[str, str]:
        """Returns the environment variables that `service_text` put into the installed unit."""
        lines = (line for mode in self.installed() for line in (read_text(self.service(mode)) or "").splitlines())
        words = (shlex.split(line.partition("=")[2]) for line in lines if line.startswith("Environment="))
        return dict(word.replace("%%", "%").split("=", 1) for word in chain(*words) if "=" in word)

    def value(self, unit: str, key: str) -> str:
        """Returns a key's last value in a unit's own files, ignoring our drop-in and runtime properties."""
        paths = [path for path in unit_files(self._root, unit) if not path.endswith(f"/{_DROP_IN}")]
        return next(reversed(assignments(self._root, paths, key)), "")

    def kubelet_drop_in_text(self) -> str | None:
        """Returns the drop-in that points kubelet at our proxy, or None if no flag can be added to its command."""
        command, origin = self.value(KUBELET, "ExecStart"), ""
        if service := ask_systemd(self._root, KUBELET):
            words = [word for word in service.command if word != _OUR_FLAG]
            command, origin = " ".join(map(quoted, words)), self._origin(service)
        if not re.match(r"[-+!]*(\S*/)?kubelet(\s|$)", command):
            return None
        return re.sub(r"(?m)(?<=^ExecStart=)/.*(?= \\$)", lambda _: command, _shipped(_DROP_IN)) + origin

    def drop_in_hides_command(self) -> bool:
        """Whether kubelet's other files have changed since our drop-in was written. systemd shows only our command."""
        service, text = ask_systemd(self._root, KUBELET), read_text(self.kubelet_drop_in)
        return bool(service and text and self._origin(service).strip() not in text)

    def _origin(self, service: Service) -> str:
        texts = (text_of(self._root, path) for path in service.unit_files if not path.endswith(f"/{_DROP_IN}"))
        return f"# kubelet's other files were {hashlib.sha256(''.join(texts).encode()).hexdigest()[:12]}.\n"

    def spent_properties(self, touched: set[str]) -> Iterator[Path]:
        """Yields the files of the properties that we set on units, if the unit no longer needs them."""
        for folder in _PROPERTY_FOLDERS:
            for key in ("MemoryMin", "MemoryLow"):
                for path in sorted((self._root / folder).glob(f"*.slice.d/50-{key}.conf")):
                    unit = path.parent.name.removesuffix(".d")
                    zero, own = (read_text(path) or "").endswith(f"{key}=0"), self.value(unit, key)
                    ours = unit in touched or "kubepods" in unit or unit == "system.slice"
                    if (ours and zero and not own) or (unit in touched and own):
                        yield path
            for path in sorted((self._root / folder).glob("*.d/50-AllowedCPUs.conf")):
                unit = path.parent.name.removesuffix(".d")
                if (read_text(path) or "").endswith("AllowedCPUs=") and not self.value(unit, "AllowedCPUs"):
                    yield path
