"""The controller between the pod watch and the ledger."""

from collections.abc import Callable

from msgspec.structs import replace

from runtimehook.clients.kubernetes.api import Api
from runtimehook.clients.kubernetes.failures import ApiFailure
from runtimehook.engine.cluster.requests import LONGEST_WAIT
from runtimehook.engine.cluster.watch import Watch
from runtimehook.engine.workqueue import WorkQueue, after, retried, within
from runtimehook.model.cluster import APPLIED, ApiPod, pod_key
from runtimehook.model.workload.pods import Pod
from runtimehook.plan.cluster.conditions import conditions
from runtimehook.plan.cluster.details import with_details
from runtimehook.plan.cluster.node import merged
from runtimehook.plan.entries import Sandbox
from runtimehook.plan.ledger.changes import LedgerOpened, PodChanged
from runtimehook.plan.ledger.ledger import Ledger
from runtimehook.policy.config import Config
from runtimehook.policy.resolve import needs_requests

_AT_ONCE = 4


def _key(pod: Pod) -> str:
    return pod_key(pod.namespace, pod.name, pod.uid)


class PodController:
    """Passes each pod's edits, requests and readiness to the ledger, and publishes the pod's conditions."""

    def __init__(self, ledger: Ledger, api: Api, watch: Watch[ApiPod], config: Callable[[], Config]) -> None:
        self._ledger, self._api, self._watch, self._config = ledger, api, watch, config
        self._sandboxes: dict[str, Sandbox] = {}  # The newest sandbox of each pod, by `pod_key`.
        self._keys: dict[str, str] = {}  # The `pod_key` of each sandbox, by its id.
        self.queue: WorkQueue[str] = WorkQueue(
            "pod conditions", self._publish, longest_retry=60, first_retry=1, lazy=True, limit=_AT_ONCE
        )
        ledger.subscribe(PodChanged, self._sandbox_changed)
        ledger.subscribe(LedgerOpened, lambda _: self.review())
        watch.listeners.append(self.review)

    def review(self, key: str = "") -> None:
        """Brings the ledger and the pod's conditions up to date for one pod, or for all pods if there is no key."""
        for one in [key] if key else list(self._sandboxes):
            self._learn(one)
            self._mark(one)

    async def wait(self, sandbox: Sandbox, deadline: float) -> None:
        """Waits briefly for the watch to deliver a new pod, if its settings depend on the pod's spec.

        kubelet's own watch may be a moment ahead of ours. A static pod is not waited for, since it may have no mirror
        pod.
        """
        pod = sandbox.pod
        if self._watch.running and not pod.watched and not sandbox.slots and not pod.is_static and self._depends(pod):
            await within(min(deadline, after(LONGEST_WAIT)), self._watch.wait_for(_key(pod)))

    def _depends(self, pod: Pod) -> bool:
        config = self._config()
        by_spec = config.cluster.advertise or config.matches_priority or config.exclusive_needs_resource
        return by_spec or needs_requests(config, pod)

    def _sandbox_changed(self, change: PodChanged) -> None:
        sandbox = self._ledger.sandboxes.get(change.pod_id)
        if sandbox is None:
            key = self._keys.pop(change.pod_id, "")
            if key in self._sandboxes and self._sandboxes[key].pod.id == change.pod_id:
                del self._sandboxes[key]
        elif change.pod_id not in self._keys:
            self._keys[change.pod_id], self._sandboxes[_key(sandbox.pod)] = _key(sandbox.pod), sandbox
            self.review(_key(sandbox.pod))
        else:
            if found := self._watch.objects.get(_key(sandbox.pod)):
                self._end_startups(sandbox, found)
            self._mark(_key(sandbox.pod))

    def _learn(self, key: str) -> None:
        sandbox, found = self._sandboxes.get(key), self._watch.objects.get(key)
        if sandbox and found:
            if (pod := merged(sandbox.pod, found)) != sandbox.pod:
                self._ledger.learn_pod(sandbox, pod)
            if found.memory_requests != sandbox.requests:
                self._ledger.learn_requests(sandbox, found.memory_requests)
            self._end_startups(sandbox, found)

    def _end_startups(self, sandbox: Sandbox, found: ApiPod) -> None:
        """Ends the start-up quota of each container that is ready.

        Containers are matched by id, because after a restart the pod's status may still describe the previous one.
        """
        for slot in sandbox.slots.values():
            if slot.run.starting_up and slot.run.id in found.ready:
                self._ledger.end_startup(slot)

    def _mark(self, key: str) -> None:
        if key in self._watch.objects and self._config().cluster.conditions:
            self.queue.add(key)

    async def _publish(self, key: str) -> None:
        sandbox, found = self._sandboxes.get(key), self._watch.objects.get(key)
        if not (sandbox and found and self._watch.current and self._ledger.grants.is_open) or found.ended:
            return
        if sandbox in self._ledger.outdated:
            return
        wanted = conditions(self._ledger, sandbox, found)
        if APPLIED in wanted:
            wanted[APPLIED] = with_details(self._ledger, sandbox, found, wanted[APPLIED])
        if wanted == found.conditions:
            return
        with retried(ApiFailure, "cannot set a pod's condition; retrying", pod=str(sandbox.pod)):
            await self._api.set_pod_conditions(found, wanted)
        self._watch.assume(key, found, replace(found, conditions=wanted))
