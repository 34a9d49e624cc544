"""The controller that keeps the host's processes, interrupts and kernel work off isolated CPUs.

It writes two things. The "lists" are the cpuset.cpus.exclusive files of the cgroups above an isolated container, which
the kernel needs for a cpuset partition. The "masks" are the CPU affinities that masks.py writes. Each run works from
all grants, and marks the values that it found before it overwrites them. The container's own cpuset.cpus.partition
needs a capability that the daemon lacks, so the runtime writes it at the container's start, and systemd at any later
time.
"""

import asyncio
import logging
import posixpath
from collections.abc import Callable, Iterable
from enum import Enum, auto

from runtimehook.engine.controllers.cgroups import ContainerCgroups
from runtimehook.engine.controllers.masks import MaskWriter
from runtimehook.engine.controllers.pod_cpusets import PodCpusetController
from runtimehook.engine.workqueue import WorkQueue, after, within
from runtimehook.host.cgroup.marks import EXCLUSIVE
from runtimehook.host.files import describe
from runtimehook.host.machine import Host
from runtimehook.model.cgroups import V2
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.records import Holding
from runtimehook.model.settings import Setting, Values
from runtimehook.model.wishes import Isolation
from runtimehook.plan.entries import Slot
from runtimehook.plan.ledger.changes import IsolationChanged, LedgerOpened
from runtimehook.plan.ledger.ledger import Ledger
from runtimehook.plan.settings.isolation import above_partition, list_writes

log = logging.getLogger(__name__)
# A restarted irqbalance first moves interrupts after 10 s, and must have its ban by then.
_WATCH_EVERY = 4.0
# The kernel frees a partition's CPUs within a second of its cgroup's removal.
_FOR_KERNEL, _POLL = 2.0, 0.02


class Job(Enum):
    """The two keys of the isolation controller's work queue."""

    LISTS = auto()
    MASKS = auto()


class IsolationController:
    """Prepares the node for each isolated container, watches its partition, and restores the node afterwards."""

    def __init__(
        self,
        ledger: Ledger,
        host: Host,
        marked: Iterable[tuple[str, str]],
        cgroups: ContainerCgroups,
        pod_cpusets: PodCpusetController,
        on_unmovable: Callable[[], None],
    ) -> None:
        self._ledger, self._cgroups = ledger, cgroups
        self._partitions, self._marks, self._pod_cpusets = host.cgroups.partitions, host.cgroups.marks, pod_cpusets
        self.masks = MaskWriter(ledger, host, on_unmovable)
        # By cgroup: the CPUs that we have added to its list, as its mark says.
        held = {path: self._marks.get(path, name) for path, name in marked if name == EXCLUSIVE}
        self._lists: dict[str, CpuSet] = {path: one[Setting.CPUSET].ours[-1] for path, one in held.items() if one}
        # This is called with the isolated containers, more often than the drift check would look at them.
        self.watch: Callable[[Iterable[Slot]], None] = lambda _: None
        self._list_error = ""
        self.queue: WorkQueue[Job] = WorkQueue("isolation", self._reconcile, longest_retry=_WATCH_EVERY)
        ledger.subscribe(IsolationChanged, self._changed)
        ledger.subscribe(LedgerOpened, self._changed)

    @property
    def left(self) -> list[str]:
        """The exclusive lists and masks that have not been restored to their original values yet."""
        return [*self._lists, *(self.masks.failures or (["the host's CPU masks"] if self.masks.in_use else []))]

    async def prepare(self, slot: Slot, deadline: float, masks: bool = False) -> None:
        """Call this before a container gets its cpuset. Afterwards `obstacle` says what is missing."""
        if not self._ledger.wanted(slot).cpu_isolation:
            if self._lists and self._ledger.grant(slot):
                # The CPUs may have been preempted from an isolated container, whose partition must end first.
                await within(deadline, self.queue.settled([Job.LISTS]))
            return
        deadline_for_kernel = min(deadline, after(_FOR_KERNEL))
        await within(deadline, self.queue.settled(Job if masks or not self._partitions.supported else [Job.LISTS]))
        while self._partitions.supported and slot in self._ledger.isolated.owners:
            self._end_if_unsafe(slot)
            self._move_siblings(slot)
            if not self._blocked(slot) or after(_POLL) > deadline_for_kernel:
                break
            await asyncio.sleep(_POLL)
            await within(deadline, self.queue.run_once(Job.LISTS))

    async def begin_partition(self, slot: Slot) -> None:
        """Makes an existing cgroup the partition that it should be. Call `prepare` and write its cpuset first."""
        level, cgroup = self._ledger.wanted(slot).cpu_isolation, slot.run.cgroup
        if not (level and cgroup and self._partitions.supported):
            return
        path = cgroup.leaf.of(V2) or ""
        if self._partitions.level(path) != level and not self._blocked(slot):
            self._end_if_unsafe(slot)
            await self._cgroups.door.by_systemd(slot, Values(cpu_isolation=level))

    def obstacle(self, slot: Slot) -> str:
        """Why a container that is about to start would not be isolated; empty if it would."""
        if not self._ledger.wanted(slot).cpu_isolation:
            return ""
        if self._partitions.supported and (
            why := self._cgroups.faults(slot).get(Setting.CPU_ISOLATION) or self._blocked(slot)
        ):
            return why
        for key, error in self.masks.failures.items():
            return f"not in effect: cannot write the CPU mask of {key}: {error}"
        written = self._ledger.grant(slot) <= self.masks.written_for
        return "" if written else "not in effect: the host's CPU masks have not been written yet"

    def _changed(self, _: object) -> None:
        # Nothing may be restored yet, because a container that has not been read may be isolated.
        if self._ledger.grants.is_open and (self._ledger.isolated.cpus or self.masks.held or self._lists):
            for job in Job:
                self.queue.add(job)

    async def _reconcile(self, job: Job) -> bool:
        if self._ledger.isolated.cpus:
            self.queue.add_within(job, _WATCH_EVERY)
        if job is Job.MASKS:
            if changed := await self.masks.write():
                log.info("host CPU masks set", {"isolated": self._ledger.isolated.cpus or "-", "changed": changed})
            return not self.masks.failures
        await self._write_lists()
        self.watch(self._ledger.isolated.owners)
        return not self._list_error

    async def _write_lists(self) -> None:
        # The kernel refuses a list that has all the CPUs of a sibling's cpuset, so a preempted pod must move first.
        self._pod_cpusets.apply()
        wanted = self._ledger.isolated.lists
        kernel = {path: now for path in {*wanted, *self._lists} if (now := self._partitions.listed(path)) is not None}
        writes = list_writes(kernel, self._lists, wanted)
        # CPUs that another agent has listed already stay theirs.
        ours = {path: self._lists.get(path, EMPTY) | (wanted.get(path, EMPTY) - now) for path, now in kernel.items()}
        error = self._mark(ours)
        for path, cpus in () if error else writes:
            try:
                # In a thread: the kernel rebuilds its scheduling domains when a partition ends.
                await asyncio.to_thread(self._partitions.write_list, path, cpus)
            except OSError as failure:
                if self._partitions.listed(path) is not None:
                    error = f"cannot write cpuset.cpus.exclusive of {path}: {describe(failure)}"
        error = error or self._mark({path: cpus & wanted.get(path, EMPTY) for path, cpus in ours.items()})
        if error and error != self._list_error:
            log.warning("cannot isolate CPUs", {"error": error})
        self._list_error = error

    def _mark(self, lists: dict[str, CpuSet]) -> str:
        """Replaces the marks of the lists, and returns why it could not."""
        for path in {*self._lists, *lists}:
            cpus = lists.get(path)
            try:
                self._marks.put(path, EXCLUSIVE, {Setting.CPUSET: Holding((cpus,))} if cpus else {})
            except OSError as error:
                return f"cannot mark {path} as changed: {describe(error)}"
            self._lists.pop(path, None)
            self._lists |= {path: cpus} if cpus else {}
        return ""

    def _move_siblings(self, owner: Slot) -> None:
        """The kernel makes a partition invalid if the cpuset of another container in its pod names its CPUs."""
        claimed = self._ledger.claimed(owner)
        for slot in list(owner.sandbox.slots.values()):
            path = slot.run.cgroup.of(V2) if slot.run.cgroup and slot.run.state.live else None
            if slot is not owner and path and self._partitions.named(path) & claimed:
                self._cgroups.move(slot)

    def _end_if_unsafe(self, slot: Slot) -> None:
        """Ends a partition that is broken or about to grow. The container writer then begins it again.

        In Linux 6.12, a remote partition whose CPUs overlap a sibling's becomes invalid but does not release its CPUs.
        If the partition type is then written again, the node loses those CPUs until a reboot. Only writing
        `member` to cpuset.cpus.partition releases them.
        """
        if slot.run.state.live and (path := slot.run.cgroup and slot.run.cgroup.leaf.of(V2)):
            level, named = self._partitions.level(path), self._partitions.named(path)
            too_small = self._partitions.effective(path) != named & self._ledger.node.topology.online
            if level == Isolation.BROKEN or (level and (too_small or self._ledger.grant(slot) - named)):
                self._cgroups.end_partition(slot)

    def _takes_last_housekeeper(self, slot: Slot) -> bool:
        """The newest kernels make an `isolated` partition invalid if it leaves no CPU for tickless CPUs' work."""
        ledger, topology = self._ledger, self._ledger.node.topology
        if not topology.boot.nohz_full:
            return False
        owners = [one for one in ledger.isolated.owners if ledger.wanted(one).cpu_isolation == Isolation.UNBALANCED]
        housekeepers = topology.balanced - topology.boot.nohz_full
        taken = CpuSet.union(map(ledger.grant, owners))
        return slot in owners and bool(housekeepers & ledger.grant(slot)) and housekeepers <= taken

    def _blocked(self, slot: Slot) -> str:
        """Returns why the kernel would make the container's partition invalid, or an empty string if it would not."""
        partitions, grant, pod = self._partitions, self._ledger.grant(slot), slot.sandbox.cgroup
        if self._takes_last_housekeeper(slot):
            return "not in effect: the kernel needs one CPU outside nohz_full, isolcpus and unbalanced grants"
        for path in above_partition(slot):
            if missing := grant - (partitions.listed(path) or EMPTY):
                return f"not in effect: {self._list_error or f'{path} does not list CPU {missing} as exclusive'}"
        own = EMPTY
        for path in partitions.children(pod):
            if slot.run.id and slot.run.id in path:
                leaf = (slot.run.cgroup and slot.run.cgroup.leaf.of(V2)) or path
                own = partitions.effective(leaf) if partitions.level(leaf) else EMPTY
            elif named := partitions.named(path) & grant:
                return f"not in effect: {posixpath.basename(path)}, in the same pod, names CPU {named}"
        taken = grant - own - partitions.effective("")
        return f"not in effect: CPU {taken} is still in another partition" if taken else ""
