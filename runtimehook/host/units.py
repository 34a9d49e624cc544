"""systemd's unit files, and the ones that runtimehook puts among them."""

import re
import shlex
from collections.abc import Iterator, Mapping
from configparser import RawConfigParser
from importlib import resources
from itertools import chain
from pathlib import Path

from runtimehook.host.files import read_text

MODES = ("nri", "proxy", "hook-server")
_ADMIN = "etc/systemd/system"
# Where `systemctl set-property --runtime` writes, for a unit with a file and for a transient one.
_PROPERTY_FOLDERS = ("run/systemd/system.control", "run/systemd/transient")
# The strongest first.
_FOLDERS = (
    _ADMIN,
    "run/systemd/system",
    "usr/local/lib/systemd/system",
    "usr/lib/systemd/system",
    "lib/systemd/system",
)
# Drop-ins apply in the order of their names, and ours must follow any other that sets kubelet's command.
_DROP_IN = "zz-runtimehook.conf"
_SHIPPED_COMMAND = "/usr/local/bin/runtimehook"


def unit_name(mode: str) -> str:
    return f"runtimehook-{mode}.service"


def _shipped(name: str) -> str:
    return (resources.files("runtimehook") / "units" / name).read_text()


def quoted(word: str) -> str:
    """One word of a unit file's line."""
    escaped = word.replace("%", "%%")
    return escaped if re.fullmatch(r"[\w/:=.%+@-]+", word) else '"' + re.sub(r'["\\]', r"\\\g<0>", escaped) + '"'


def service_text(mode: str, command: list[str], environment: Mapping[str, str], state_dir: Path | None) -> str:
    lines = [f"Environment={quoted(f'{name}={value}')}\n" for name, value in environment.items()]
    if state_dir:
        lines.append(f"ReadWritePaths={quoted(str(state_dir))}\n")
    text = _shipped(unit_name(mode)).replace(_SHIPPED_COMMAND, " ".join(map(quoted, command)))
    return text.replace("EnvironmentFile=", "".join(lines) + "EnvironmentFile=", 1)


def _assignments(path: Path) -> dict[str, str | None]:
    """A unit file's last value for each key. systemd, unlike configparser, continues a line with a backslash."""
    lines = (line.strip() for line in (read_text(path) or "").splitlines())
    text = "\n".join(line for line in lines if not line.startswith(("#", ";"))).replace("\\\n", " ")
    parser = RawConfigParser(strict=False, delimiters=("=",), allow_no_value=True)
    parser.optionxform = str  # type: ignore[assignment, method-assign]
    parser.read_string(f"[Unit]\n{text}")
    return {key: value for section in parser.values() for key, value in section.items()}


class Units:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.kubelet_drop_in = root / _ADMIN / "kubelet.service.d" / _DROP_IN

    def service(self, mode: str) -> Path:
        return self._root / _ADMIN / unit_name(mode)

    def enabling_link(self, mode: str) -> Path:
        return self._root / _ADMIN / "multi-user.target.wants" / unit_name(mode)

    def installed(self) -> list[str]:
        return [mode for mode in MODES if self.service(mode).exists()]

    def variables(self) -> dict[str, str]:
        """What `service_text` put into the installed unit."""
        lines = (line for mode in self.installed() for line in (read_text(self.service(mode)) or "").splitlines())
        words = (shlex.split(line.partition("=")[2]) for line in lines if line.startswith("Environment="))
        return dict(word.replace("%%", "%").split("=", 1) for word in chain(*words) if "=" in word)

    def value(self, unit: str, key: str) -> str:
        """The last assignment of a key in a unit's own files, our drop-in and runtime properties aside."""
        folders = [self._root / folder for folder in _FOLDERS]
        drop_ins = {path.name: path for folder in reversed(folders) for path in folder.glob(f"{unit}.d/*.conf")}
        drop_ins.pop(_DROP_IN, None)
        main = [folder / unit for folder in folders if (folder / unit).is_file()][:1]
        values = [_assignments(path).get(key) for path in (*main, *map(drop_ins.__getitem__, sorted(drop_ins)))]
        return next((value for value in reversed(values) if value is not None), "")

    def kubelet_drop_in_text(self) -> str | None:
        """None where kubelet is started in a way to which no flag can be added."""
        command = self.value("kubelet.service", "ExecStart")
        if not re.match(r"(\S*/)?kubelet(\s|$)", command):
            return None
        return re.sub(r"(?m)(?<=^ExecStart=)/.*(?= \\$)", lambda _: command, _shipped(_DROP_IN))

    def spent_properties(self, touched: set[str]) -> Iterator[Path]:
        """The properties that we set on units, once they say no more than the unit would without them."""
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
