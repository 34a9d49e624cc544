"""Puts a pod's containers inside its own cgroup on a node where kubelet and containerd disagree on the driver.

runc's cgroupfs driver takes "<slice>:cri-containerd:<id>" for a directory name, and so creates the container outside
the pod's slice. Given a plain path instead, it creates the container in the right place.
"""

import asyncio
import logging
import posixpath

from msgspec import Struct

from runtimehook.clients.cri import Runtime, RuntimeFailure
from runtimehook.host.machine import Host
from runtimehook.host.systemd import SystemdError, slice_name
from runtimehook.model.workload.pods import Pod
from runtimehook.model.workload.runtime import Driver
from runtimehook.plan.ledger.ledger import Ledger

log = logging.getLogger(__name__)


class Repairer(Struct, frozen=True):
    """Decides which pods need their cgroup parent repaired, and prepares their slices."""

    ledger: Ledger
    host: Host
    runtime: Runtime

    async def decide(self, pod: Pod, deadline: float) -> bool:
        """Returns whether this pod's containers must be given a plain path. If so, its slice is ready for them."""
        limits, parent = self.ledger.limits, pod.cgroup_parent
        if not (limits.repair_cgroup_parent and limits.enforce and pod.qos and slice_name(parent)):
            return False
        driver, problem = None, "its driver is unknown"
        try:
            async with asyncio.timeout_at(deadline):
                driver = (await self.runtime.info()).driver(pod.handler)
                if driver is Driver.CGROUPFS and self.ledger.node.cgroup_v2:
                    await self.host.hold_controllers(posixpath.basename(parent))
        except (TimeoutError, RuntimeFailure, SystemdError) as error:
            driver, problem = None, str(error) or "the runtime or systemd did not answer in time"
        if driver is None:
            log.warning("cgroup parent not repaired", {"pod": str(pod), "reason": problem})
        elif driver is Driver.CGROUPFS:
            log.info("cgroup parent repaired", {"pod": str(pod), "cgroup": parent})
        return driver is Driver.CGROUPFS
