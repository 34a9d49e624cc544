"""Facts about the node: its CPUs, its memory and kubelet's settings."""

from collections.abc import Mapping
from functools import cached_property

from msgspec import Struct

from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.settings import Setting


class NumaNode(Struct, frozen=True):
    id: int
    cpus: CpuSet
    memory: int | None  # bytes; None where sysfs does not say


class Core(Struct, frozen=True):
    """A physical core's online CPUs, and labels that it shares with the cores in the same place."""

    cpus: CpuSet
    node: int = 0
    socket: int = 0
    cache: int = 0
    efficient: bool = False


class Boot(Struct, frozen=True):
    """The CPUs of `isolcpus=domain` are not here, but in `Topology.isolated`."""

    nohz_full: CpuSet = EMPTY  # no timer tick while one thread runs
    managed_irq: CpuSet = EMPTY  # no managed interrupt, if its queue has another CPU
    rcu_nocbs: CpuSet = EMPTY  # no RCU callbacks


class Topology(Struct, frozen=True, dict=True):
    online: CpuSet
    present: CpuSet
    isolated: CpuSet
    nodes: tuple[NumaNode, ...]
    cores: tuple[Core, ...]  # by lowest CPU; each online CPU is in exactly one
    boot: Boot = Boot()

    @property
    def quiet(self) -> CpuSet:
        """The CPUs that boot arguments have set apart. An argument that names every CPU sets none apart."""
        return CpuSet.union(self._set_apart)

    @property
    def quietest(self) -> CpuSet:
        """The quiet CPUs that every one of those arguments names."""
        return self.quiet - CpuSet.union(self.quiet - cpus for cpus in self._set_apart)

    @property
    def _set_apart(self) -> list[CpuSet]:
        named = self.isolated, self.boot.nohz_full, self.boot.managed_irq, self.boot.rcu_nocbs
        return [cpus for cpus in named if cpus and cpus != self.online]

    @cached_property
    def balanced(self) -> CpuSet:
        """The CPUs between which the scheduler moves load."""
        return self.online - self.isolated or self.online

    @property
    def threads(self) -> int:
        """The most that any core has online."""
        return max(len(core.cpus) for core in self.cores)

    def siblings(self, cpus: CpuSet) -> CpuSet:
        """The other threads of these CPUs' cores."""
        return CpuSet.union(core.cpus for core in self.cores if core.cpus.bits & cpus.bits) - cpus

    @property
    def mems(self) -> CpuSet:
        return CpuSet.of(node.id for node in self.nodes if node.memory != 0)


class Kubelet(Struct, frozen=True):
    static_cpu_policy: bool = False
    memory_qos: bool = False
    reserved_cpus: CpuSet = EMPTY
    unknown: tuple[str, ...] = ()  # why some of its settings may have been missed
    root_dir: str = "/var/lib/kubelet"


class Node(Struct, frozen=True):
    topology: Topology
    memory: int | None
    cgroup_v2: bool = True
    page_size: int = 4096
    unsupported: Mapping[Setting, str] = {}
    kubelet: Kubelet = Kubelet()
    no_grants: str = ""  # why the front end in use can grant no CPUs
    # The kernel has remote cpuset partitions. Without them, cpuIsolation narrows systemd's top-level units.
    partitions: bool = True
    hugepages: Mapping[str, CpuSet] = {}  # the NUMA nodes that have some, by page size
