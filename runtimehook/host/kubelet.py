"""kubelet's own settings, from its command line and its files. They are only ever read."""

import json
import time
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from runtimehook.host.files import read_text
from runtimehook.host.processes import flags_of, is_process, list_pids
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.errors import InvalidValue
from runtimehook.model.node import Kubelet

_RESCAN_SECONDS = 60
_DEFAULT_CONFIG = "/var/lib/kubelet/config.yaml"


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
        self._flags: list[tuple[str, str]] = []
        # On k3s there is no such process at all, so most searches look only at processes that are new.
        self._others: set[str] = set()
        self._next_full_search = 0.0

    def is_current(self) -> bool:
        """Whether the kubelet whose flags were last read is still running."""
        return bool(self._pid) and is_process(self._root, self._pid, "kubelet")

    def search_again(self) -> None:
        """Makes the next search look at every process: one that we have seen may have become kubelet since."""
        self._next_full_search = 0.0

    def flags(self) -> dict[str, str]:
        """The running kubelet's flags, or the last that were seen."""
        if not self.is_current():
            if time.monotonic() >= self._next_full_search:
                self._others, self._next_full_search = set(), time.monotonic() + _RESCAN_SECONDS
            pids = list_pids(self._root)
            pid = next((pid for pid in pids - self._others if is_process(self._root, pid, "kubelet")), "")
            if pid:
                self._flags = flags_of(self._root, pid)
            self._pid, self._others = pid, set() if pid else pids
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
        return self.flags().get("config", _DEFAULT_CONFIG)

    def config(self) -> dict[str, Any]:
        return self._merged(self.flags())

    def _merged(self, flags: dict[str, str]) -> dict[str, Any]:
        merged = dict(self._file(flags.get("config", _DEFAULT_CONFIG)))
        if folder := flags.get("config-dir"):
            for path in sorted((self._root / folder.lstrip("/")).glob("*.conf")):
                for key, value in self._file(path.relative_to(self._root)).items():
                    both = isinstance(value, dict) and isinstance(merged.get(key), dict)
                    merged[key] = merged[key] | value if both else value
        return merged

    def read(self) -> Kubelet:
        flags = self.flags()
        config = self._merged(flags)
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
