"""The API calls that uninstall a DaemonSet: they have each node give back, and remove what the daemons published."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Collection
from functools import partial

from boltons.iterutils import chunked_iter
from msgspec import Struct

from runtimehook.clients.kubernetes.api import Api
from runtimehook.clients.kubernetes.failures import ApiFailure
from runtimehook.clients.kubernetes.objects import Json, pod_of
from runtimehook.model.cluster import Condition
from runtimehook.model.workload.annotations import RELEASED

_UNINSTALLED = Condition(True, "Uninstalled", "runtimehook has been uninstalled, and applies nothing")
_MANAGER = "runtimehook"  # The API server takes it from the User-Agent.
_AT_ONCE = 200  # patches
_ARGUMENTS = ["give-back"]
# All pods are replaced at once, since an unreachable node would hold up a rolling update. The command serves no probes.
_GIVE_BACK_PATCH = {
    "spec": {
        "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": "100%", "maxSurge": 0}},
        "template": {
            "spec": {
                "containers": [
                    {
                        "name": "runtimehook",
                        "args": _ARGUMENTS,
                        # This is no flag, because the DaemonSet's image may be of a release that does not know it.
                        "env": [{"name": "RUNTIMEHOOK_RESTART_LIST", "value": "/dev/termination-log"}],
                        "readinessProbe": None,
                        "livenessProbe": None,
                        "terminationMessagePolicy": "FallbackToLogsOnError",
                    }
                ]
            }
        },
    }
}


class Answer(Struct, frozen=True):
    why_not: str = ""  # why the node has not given back yet; empty if it has
    to_restart: str = ""  # the pods whose specs keep values of ours


class DaemonSet(Struct, frozen=True):
    api: Api
    namespace: str
    name: str

    async def run_give_back(self) -> None:
        """Makes each of its pods run `runtimehook give-back` in place of the daemon."""
        patched = await self.api.daemonset(self.namespace, self.name, _GIVE_BACK_PATCH)
        # The patch has made us the manager of those fields. A server-side apply, such as Helm 4's rollback, would then
        # fail on a conflict and leave every node without its daemon, so we give the fields up.
        managers = patched["metadata"].get("managedFields", [])
        if (others := [one for one in managers if one.get("manager") != _MANAGER]) != managers:
            await self.api.daemonset(self.namespace, self.name, {"metadata": {"managedFields": others}})

    async def nodes(self) -> dict[str, Answer]:
        """Returns the answer so far of each node that has one of its pods."""
        labels = (await self.api.daemonset(self.namespace, self.name))["spec"]["selector"]["matchLabels"]
        selector = {"labelSelector": ",".join(f"{key}={value}" for key, value in labels.items())}
        return {
            node: _answer(pod)
            async for pod in self.api.objects("pods", selector, self.namespace)
            if (node := pod["spec"].get("nodeName"))
        }

    async def release_pods(self, nodes: Collection[str], waits: Callable[[Json], bool]) -> list[Json]:
        """Removes our conditions from these nodes' pods, and releases every pod that `waits`. Returns the latter."""
        patches, waiting = deque[Callable[[], Awaitable[object]]](), []
        async for found in self.api.objects("pods", {}):
            pod, node = pod_of(found), found["spec"].get("nodeName")
            if node and node not in nodes:
                continue
            # The releases go first, in case Helm's timeout ends the hook.
            add = patches.appendleft if (is_waiting := waits(found) and not pod.ended) else patches.append
            if pod.held_up:
                patches.append(partial(self.api.set_held_up, pod, None))
            # An open gate stays, so that an uninstall takes no pod out of its Service.
            gates = {} if pod.ended else dict.fromkeys(pod.gates, _UNINSTALLED)
            if gates != pod.conditions:
                add(partial(self.api.set_pod_conditions, pod, gates))
            if is_waiting:
                add(partial(self.api.annotate, pod, RELEASED, "true"))
                waiting.append(found)
        for some in chunked_iter(patches, _AT_ONCE):
            for result in await asyncio.gather(*(patch() for patch in some), return_exceptions=True):
                if isinstance(result, BaseException) and not (
                    isinstance(result, ApiFailure) and result.about_one_object
                ):
                    raise result
        return waiting


def _answer(pod: Json) -> Answer:
    if not any(one.get("args") == _ARGUMENTS for one in pod["spec"]["containers"]):
        return Answer("its kubelet has not stopped the daemon, so the node is probably unreachable")
    # kubelet starts a DaemonSet's container again after it has exited, so the result may be that of the previous run.
    statuses = (one for one in pod.get("status", {}).get("containerStatuses", ()) if one["name"] == "runtimehook")
    for status in statuses:
        if ended := status.get("state", {}).get("terminated") or status.get("lastState", {}).get("terminated"):
            message, code = ended.get("message", "").strip(), ended["exitCode"]
            return Answer(f"give-back failed: {message or code}") if code else Answer(to_restart=message)
    return Answer("give-back has not finished there")
