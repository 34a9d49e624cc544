"""kubelet's own settings, from its command line and its files. They are only ever read."""

import json
import time
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from runtimehook.host.files import read_text
from runtimehook.host.processes import find_process, flags_of, is_process
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.errors import InvalidValue
from runtimehook.model.node import Kubelet

_RESCAN_SECONDS = 60


@lru_cache(maxsize=16)
def _mapping(text: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text) if text.startswith("{") else yaml.safe_load(text)
    except (ValueError, yaml.YAMLError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


class KubeletFiles:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._pid = ""
        self._next_scan = 0.0
        self._flags: list[tuple[str, str]] = []

    def flags(self) -> dict[str, str]:
        """The running kubelet's flags, or the last that were seen."""
        if not (self._pid and is_process(self._root, self._pid, "kubelet")) and time.monotonic() >= self._next_scan:
            self._pid = find_process(self._root, "kubelet")
            if self._pid:
                self._flags = flags_of(self._root, self._pid)
            else:
                self._next_scan = time.monotonic() + _RESCAN_SECONDS  # k3s has no such process at all
        return dict(self._flags)

    def running(self) -> bool:
        self.flags()
        return bool(self._pid)

    def endpoints(self) -> list[str]:
        """Each runtime endpoint that kubelet is given, the weakest first."""
        stated = self.config().get("containerRuntimeEndpoint")
        flags = (value for name, value in self._flags if name == "container-runtime-endpoint")
        return [*([str(stated)] if stated else []), *flags]

    def _file(self, path: str | Path) -> dict[str, Any]:
        try:
            return _mapping(read_text(self._root / str(path).lstrip("/")) or "")
        except (PermissionError, IsADirectoryError):
            return {}

    def config_path(self) -> str:
        return self.flags().get("config", "/var/lib/kubelet/config.yaml")

    def config(self) -> dict[str, Any]:
        merged = dict(self._file(self.config_path()))
        if folder := self.flags().get("config-dir"):
            for path in sorted((self._root / folder.lstrip("/")).glob("*.conf")):
                for key, value in self._file(path.relative_to(self._root)).items():
                    both = isinstance(value, dict) and isinstance(merged.get(key), dict)
                    merged[key] = merged[key] | value if both else value
        return merged

    def read(self) -> Kubelet:
        flags, config = self.flags(), self.config()
        state = self._file(flags.get("root-dir", "/var/lib/kubelet") + "/cpu_manager_state")
        policy = state.get("policyName") or flags.get("cpu-manager-policy") or config.get("cpuManagerPolicy")
        gates = config.get("featureGates")
        try:
            reserved = CpuSet.parse(str(flags.get("reserved-cpus", config.get("reservedSystemCPUs", ""))))
        except InvalidValue:
            reserved = EMPTY
        return Kubelet(
            static_cpu_policy=policy == "static",
            memory_qos="MemoryQoS=true" in flags.get("feature-gates", "")
            or (isinstance(gates, dict) and gates.get("MemoryQoS") is True)
            or config.get("memoryReservationPolicy") == "TieredReservation",
            reserved_cpus=reserved,
        )
