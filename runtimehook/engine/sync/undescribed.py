"""Containers that the runtime lists but cannot describe, and that have no record. Their cgroups say what they hold."""

import logging
import posixpath
from collections.abc import Callable, Collection

from runtimehook.host.machine import Host
from runtimehook.model.cgroups import V2, Cgroup
from runtimehook.model.cpuset import EMPTY, CpuSet
from runtimehook.model.settings import Setting
from runtimehook.model.workload.runtime import ListedContainer
from runtimehook.plan.ledger.ledger import Ledger

log = logging.getLogger(__name__)


class Undescribed:
    """Keeps the CPUs of such containers from everybody else, so that the node's other CPUs can be granted."""

    def __init__(self, ledger: Ledger, host: Host, changed: Callable[[], None]) -> None:
        self._ledger, self._host, self._changed = ledger, host, changed
        self._cgroups: dict[str, Cgroup | None] = {}  # by container id; searching for one is slow
        self.names: dict[str, CpuSet] = {}  # For `status`: each container's name and id, with the CPUs kept for it.

    def update(self, containers: Collection[ListedContainer]) -> bool:
        """Returns False if one of them is isolated. The ledger must not open then, or its partition would be ended."""
        if not (containers or self._cgroups):
            return True
        known, files = self._cgroups, self._host.cgroups
        self._cgroups = {one.id: known[one.id] if one.id in known else self._host.find(one.id) for one in containers}
        found = {key: cgroup for key, cgroup in self._cgroups.items() if cgroup}
        cpus = {key: files.read(cgroup, [Setting.CPUSET]).cpuset or EMPTY for key, cgroup in found.items()}
        parents = {key: posixpath.dirname(cgroup.of(V2) or "") for key, cgroup in found.items()}
        held = self._ledger.recovery.keep_for_undescribed(cpus, parents)
        names = {f"{one.name} ({one.id[:13]})": held.get(one.id, EMPTY) for one in containers}
        if names != self.names:
            for name in names.keys() - self.names.keys():
                log.warning("the runtime lists a container that it cannot describe", {"container": name})
            self.names = names
            self._changed()
        return not any(files.partitions.level(cgroup.leaf.of(V2) or "") for cgroup in found.values())
