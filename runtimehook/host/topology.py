"""The machine's CPUs and NUMA nodes, from sysfs. A missing or wrong file costs detail, never the start."""

import re
from pathlib import Path

from runtimehook.host.files import read_list, read_text
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.errors import OperatorError
from runtimehook.model.node import NumaNode, Topology


def _numbered(folder: Path, prefix: str) -> CpuSet:
    return CpuSet.of(int(path.name[len(prefix) :]) for path in folder.glob(prefix + "[0-9]*") if path.is_dir())


def read_memory_total(meminfo: Path) -> int | None:
    match = re.search(r"MemTotal:\s*(\d+) kB", read_text(meminfo) or "")
    return int(match[1]) * 1024 if match else None


def read_online(root: Path) -> CpuSet:
    folder = root / "sys/devices/system/cpu"
    online = read_list(folder / "online") or CpuSet.of(
        cpu for cpu in _numbered(folder, "cpu") if read_text(folder / f"cpu{cpu}/online") != "0"
    )
    if not online:
        raise OperatorError(f"found no CPUs in {folder}", "--host-root must be a folder with the node's sys and proc.")
    return online


def read_topology(root: Path) -> Topology:
    system, online = root / "sys/devices/system", read_online(root)
    nodes = tuple(
        NumaNode(
            node,
            (read_list(system / f"node/node{node}/cpulist") or EMPTY) & online,
            read_memory_total(system / f"node/node{node}/meminfo"),
        )
        for node in _numbered(system / "node", "node")
    )
    return Topology(
        online=online,
        present=(read_list(system / "cpu/present") or _numbered(system / "cpu", "cpu")) | online,
        isolated=(read_list(system / "cpu/isolated") or EMPTY) & online,
        nodes=nodes or (NumaNode(0, online, read_memory_total(root / "proc/meminfo")),),
    )
