"""The machine's CPUs and NUMA nodes, from sysfs. A missing or wrong file costs detail, never the start."""

import re
from collections.abc import Iterator
from pathlib import Path

from runtimehook.host.files import read_list, read_text
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.errors import OperatorError
from runtimehook.model.node import Core, NumaNode, Topology

# The fast cores of one chip differ by a few percent in capacity, and its efficiency cores by a quarter or more.
_EFFICIENT_BELOW = 0.85


def _numbered(folder: Path, prefix: str) -> CpuSet:
    return CpuSet.of(int(path.name[len(prefix) :]) for path in folder.glob(prefix + "[0-9]*") if path.is_dir())


def read_memory_total(meminfo: Path) -> int | None:
    match = re.search(r"MemTotal:\s*(\d+) kB", read_text(meminfo) or "")
    return int(match[1]) * 1024 if match else None


def read_online(root: Path) -> CpuSet:
    if online := read_list(f"{root}/sys/devices/system/cpu/online"):
        return online
    folder = root / "sys/devices/system/cpu"
    online = CpuSet.of(cpu for cpu in _numbered(folder, "cpu") if read_text(folder / f"cpu{cpu}/online") != "0")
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
        cores=tuple(_cores(root, online, nodes)),
    )


def _number(path: Path) -> int | None:
    text = read_text(path) or ""
    return int(text) if re.fullmatch("[0-9]{1,9}", text) else None


def _efficient(root: Path, online: CpuSet) -> CpuSet:
    if atoms := read_list(root / "sys/devices/cpu_atom/cpus"):
        return atoms
    capacities = {cpu: _number(root / f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity") or 0 for cpu in online}
    threshold = max(capacities.values()) * _EFFICIENT_BELOW
    return CpuSet.of(cpu for cpu, capacity in capacities.items() if 0 < capacity < threshold)


def _l3(folder: Path, cpu: int) -> CpuSet:
    for index in sorted(folder.glob("cache/index[0-9]*"), reverse=True):
        if _number(index / "level") == 3 and cpu in (sharing := read_list(index / "shared_cpu_list") or EMPTY):
            return sharing
    return EMPTY


def _cores(root: Path, online: CpuSet, nodes: tuple[NumaNode, ...]) -> Iterator[Core]:
    efficient, left = _efficient(root, online), online
    caches: dict[int, int] = {}
    for cpu in online:
        if cpu not in left:
            continue
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        node = next((node for node in nodes if cpu in node.cpus), NumaNode(-1, online, None))
        listed = (read_list(folder / "topology" / name) for name in ("core_cpus_list", "thread_siblings_list"))
        siblings = next((cpus for cpus in listed if cpus and cpu in cpus), CpuSet.of([cpu])) & left & node.cpus
        left -= siblings
        socket = _number(folder / "topology/physical_package_id") or 0
        if cpu not in caches:
            caches |= dict.fromkeys(_l3(folder, cpu), cpu)
        # With no L3 on record, the socket stands in for it.
        yield Core(siblings, node.id, socket, caches.get(cpu, -1 - socket), cpu in efficient)
