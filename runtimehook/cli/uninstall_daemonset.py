"""`runtimehook uninstall --daemonset`, which the chart's pre-delete hook runs."""

import asyncio
import textwrap
from collections.abc import Collection, Iterable
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from runtimehook.cli import output
from runtimehook.clients.kubernetes.api import Api
from runtimehook.clients.kubernetes.daemonset import Answer, DaemonSet
from runtimehook.clients.kubernetes.failures import ApiFailure
from runtimehook.clients.kubernetes.objects import name_of, owner_of
from runtimehook.manifests.parts import Part, listed, needs_replacing, parts_of, release_obstacles, written_parts
from runtimehook.model.cluster import RESOURCE
from runtimehook.model.errors import OperatorError

_POLL = 2.0
_WORKLOADS = ("Deployment", "StatefulSet", "DaemonSet", "CronJob")
_LEFT_ON_NODE = "Its containers and CPU masks keep runtimehook's values until it reboots."
WHY_RESTART = "A resize or a reload of systemd would bring runtimehook's values back from the runtime's spec."


async def uninstall_daemonset(
    reference: str, kubeconfig: Path | None, timeout: float, dry_run: bool, bindings: Iterable[str]
) -> None:
    namespace, _, name = reference.partition("/")
    if not (namespace and name):
        raise OperatorError(f"{reference!r} is not NAMESPACE/NAME", "Write it as kube-system/runtimehook.")
    if (api := Api.find(kubeconfig)) is None:
        raise OperatorError("--daemonset needs the Kubernetes API", "Add --kubeconfig ~/.kube/config.")
    daemonset = DaemonSet(api, namespace, name)
    try:
        try:
            nodes = await daemonset.nodes()
        except ApiFailure as error:
            if error.code != HTTPStatus.NOT_FOUND:
                raise
            # Helm runs the hook again after an interrupted uninstall, and a failure here would keep the release.
            output.say(f"warning: there is no DaemonSet {reference}, so no node was asked to give back.")
            return
        if dry_run:
            output.say(f"would have {len(nodes)} node(s) give back, and remove the resource and the conditions")
            return
        for path in bindings:  # A pod that admission changed from now on would wait for ever.
            await _delete(api, path)
        await daemonset.run_give_back()
        await _wait_for_nodes(daemonset, nodes, timeout)
        await _clean_cluster(daemonset, nodes)
    except ApiFailure as error:
        raise OperatorError(str(error), "It is safe to run this again.") from error
    finally:
        await api.close()


async def _delete(api: Api, path: str) -> None:
    try:
        await api.delete(path)
    except ApiFailure as error:
        if error.code != HTTPStatus.NOT_FOUND:
            raise


async def _wait_for_nodes(daemonset: DaemonSet, nodes: dict[str, Answer], timeout: float) -> None:
    """Keeps `nodes` current. A node stays in it while it has no pod, between the daemon's and the next."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while any(answer.why_not for answer in nodes.values()):
                await asyncio.sleep(_POLL)
                found = await daemonset.nodes()
                for node in {*nodes, *found}:
                    if node not in nodes or nodes[node].why_not:
                        nodes[node] = found.get(node, Answer("the DaemonSet has no pod there any more"))


async def _clean_cluster(daemonset: DaemonSet, nodes: dict[str, Answer]) -> None:
    """This needs no answer from a node, so it is done for the unreachable ones too."""
    api = daemonset.api
    for node, answer in sorted(nodes.items()):
        try:
            await api.withdraw(node)
        except ApiFailure as error:
            if not error.about_one_object:
                raise
            del nodes[node]  # the Node has been deleted meanwhile
            continue
        # An Event's message holds 1,024 characters.
        for pods in textwrap.wrap(answer.to_restart, 850, break_on_hyphens=False):
            output.say(f"warning: on the node {node}, restart the pods {pods}. {WHY_RESTART}")
            await api.warn_node(node, "RestartPods", f"runtimehook was uninstalled. Restart {pods}. {WHY_RESTART}")
        if why := answer.why_not:
            output.say(f"warning: the node {node} has not given back: {why}. {_LEFT_ON_NODE}")
            await api.warn_node(node, "NotGivenBack", f"runtimehook was uninstalled, but {why}. {_LEFT_ON_NODE}")
    await _release_pods(daemonset, nodes)
    given_back = sum(not answer.why_not for answer in nodes.values())
    output.say(f"{given_back} of {len(nodes)} node(s) have given back. {RESOURCE} and the conditions are removed.")


async def _release_pods(daemonset: DaemonSet, nodes: Collection[str]) -> None:
    """Names each workload whose next pod would still wait for runtimehook, with what to remove from it."""
    left: dict[tuple[str, str], list[Part]] = {}
    pods = await daemonset.release_pods(nodes, lambda pod: bool(parts_of(pod)))
    for pod in pods:
        namespace = pod["metadata"]["namespace"]
        if parts := written_parts(pod):
            left[namespace, owner_of(pod["metadata"])] = parts
        for obstacle in (obstacles := release_obstacles(pod)):
            output.say(f"warning: the pod {namespace}/{name_of(pod)} cannot start again: {obstacle}.")
        if not (parts or obstacles) and (why := needs_replacing(pod)):
            output.say(f"warning: delete the pod {namespace}/{name_of(pod)}, whose replacement will start: {why}.")
    for kind in _WORKLOADS:  # These may have no pod now.
        async for one in daemonset.api.objects(f"{kind.lower()}s", {}):
            spec = one["spec"]["jobTemplate"]["spec"] if kind == "CronJob" else one["spec"]
            if parts := parts_of(spec["template"]):
                left[one["metadata"]["namespace"], f"{kind}/{name_of(one)}"] = parts
    for (namespace, workload), parts in sorted(left.items()):
        output.say(f"warning: in {namespace}, remove from {workload}: {listed(parts)}. Its new pods would not serve.")
    output.say(f"{len(pods)} pod(s) were released.")
