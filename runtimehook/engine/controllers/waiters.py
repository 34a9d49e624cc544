"""Tells each init container that runs `runtimehook wait` that the daemon serves this node."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

from runtimehook.clients.cri import Runtime, RuntimeFailure
from runtimehook.engine.workqueue import WorkQueue, retried
from runtimehook.host.cgroup.locate import ProcessGone
from runtimehook.host.files import write_text
from runtimehook.host.machine import Host
from runtimehook.host.systemd import NoSystemd
from runtimehook.model.workload.fail_closed import SERVING_FILE, SERVING_MARK, SERVING_VALUE, WAIT_CONTAINER
from runtimehook.model.workload.pods import Pod, State
from runtimehook.plan.entries import Run, Slot
from runtimehook.plan.ledger.changes import PodChanged
from runtimehook.plan.ledger.ledger import Ledger


class WaiterController:
    """Marks the container's cgroup. It does so in `mode: observe` too, so that a rollback holds no pod back."""

    def __init__(self, ledger: Ledger, host: Host, runtime: Runtime, serving: Callable[[Pod], bool]) -> None:
        self._ledger, self._host, self._runtime, self._serving = ledger, host, runtime, serving
        self._released: WeakSet[Run] = WeakSet()
        self.queue: WorkQueue[str] = WorkQueue("waiter", self._release, longest_retry=2)
        ledger.subscribe(PodChanged, self._pod_changed)

    def _waiter(self, pod_id: str) -> Slot | None:
        sandbox = self._ledger.sandboxes.get(pod_id)
        slot = sandbox.slots.get(WAIT_CONTAINER) if sandbox else None
        return slot if slot and slot.run.state is State.RUNNING and slot.run not in self._released else None

    def _pod_changed(self, change: PodChanged) -> None:
        if self._waiter(change.pod_id):
            self.queue.add(change.pod_id)

    async def _release(self, pod_id: str) -> bool:
        if not (slot := self._waiter(pod_id)):
            return True
        if not self._serving(slot.sandbox.pod):
            return False
        run = slot.run
        try:
            seen = await self._runtime.container(run.id)
            if seen.state is not State.RUNNING:
                return seen.state is State.EXITED
            with retried(OSError, "cannot release a waiting init container; retrying", **slot.log_fields()):
                cgroup = self._host.locate(seen.pid, seen.id)
                if directory := cgroup and self._host.cgroups.directory(cgroup.leaf, "cpu"):
                    await self._mark(Path(directory))
            self._released.add(run)
        except (RuntimeFailure, ProcessGone):
            return False
        return True

    async def _mark(self, cgroup: Path) -> None:
        """The cgroup is the container's user's under `cgroup_writable`, and under crun in a user namespace."""
        mark = cgroup / SERVING_MARK
        with suppress(PermissionError):
            return mark.mkdir(exist_ok=True)
        try:
            # The command of release 0.1.0 knows only this mark, so it comes first.
            with suppress(NoSystemd):
                await self._host.systemd.make_directory(f"/{mark.relative_to(self._host.root)}")
        finally:
            if not os.path.isdir(mark):
                write_text(cgroup / SERVING_FILE, SERVING_VALUE)
