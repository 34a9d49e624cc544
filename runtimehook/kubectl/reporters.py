"""Tells whether each node's daemon still reports, from the Node and the daemon's pod, if the user may read them."""

from collections.abc import Collection, Sequence
from functools import cached_property

from msgspec import Struct

from runtimehook.clients.kubernetes.objects import Json
from runtimehook.kubectl import listing
from runtimehook.kubectl.rows import DaemonPod, NodeRow, daemon_pod, node_row
from runtimehook.model.cluster import JUDGED, NOT_JUDGED_YET


class Daemons(Struct, frozen=True):
    """Where the daemons' pods are. Only one namespace is searched, because a tenant can give its pods any label."""

    namespace: str
    selector: str


class Reporters:
    """Lists the Nodes and the daemons' pods at most once, when they are first needed."""

    def __init__(self, arguments: Sequence[str], daemons: Daemons, nodes: Collection[str]) -> None:
        """`nodes` are those that will be asked about."""
        self._flags, self._daemons = listing.connection_flags(arguments), daemons
        self._only = next(iter(nodes)) if len(nodes) == 1 else ""

    @cached_property
    def _pods(self) -> tuple[dict[str, DaemonPod], str]:
        where = [f"--namespace={self._daemons.namespace}", f"--selector={self._daemons.selector}"]
        where += [f"--field-selector=spec.nodeName={self._only}"] * bool(self._only)
        try:
            found = [(one["spec"].get("nodeName"), daemon_pod(one)) for one in self._get("pods", where)]
        except listing.Failed as error:
            return {}, error.message
        # During an update a node has two, and the one that runs counts.
        return dict(sorted(found, key=lambda pair: not pair[1].trouble)), ""

    @cached_property
    def _nodes(self) -> tuple[dict[str, NodeRow], str]:
        try:
            found = self._get("nodes", [f"--field-selector=metadata.name={self._only}"] * bool(self._only))
            return {one["metadata"]["name"]: self.row(one) for one in found}, ""
        except listing.Failed as error:
            return {}, error.message

    def _get(self, kind: str, where: list[str]) -> listing.Objects:
        return listing.get(kind, [*self._flags, *where])

    def row(self, node: Json) -> NodeRow:
        return node_row(node, self._pods[0].get(node["metadata"]["name"]))

    @property
    def unchecked(self) -> str:
        """Why the Nodes could not be read, in the server's words. It is empty if they were."""
        return self._nodes[1]

    def has_pod(self, node: str) -> bool:
        return node in self._pods[0]

    def mode(self, node: str) -> str | None:
        return row.mode if (row := self._nodes[0].get(node)) else None

    def silence(self, node: str) -> str:
        """Says why the conditions of the node's pods are not being kept up to date, if that is known."""
        if self.unchecked:
            return pod.trouble if (pod := self._pods[0].get(node)) else ""
        if not (row := self._nodes[0].get(node)):
            return "there is no such Node"
        return row.message if row.stale or row.config_hash is None else ""

    def judging(self, node: str) -> str:
        """Returns what the node says of its judging. It is empty if the node is silent, or could not be read."""
        row = self._nodes[0].get(node)
        return row.judging or "" if row and not self.silence(node) else ""

    def why_no_advice(self, node: str) -> str:
        """Says why a pod of the node would not get the condition HeldUp, if that is known."""
        if (silence := self.silence(node)) or self.unchecked:
            return silence
        row = self._nodes[0][node]
        if row.judging is None:
            return "its daemon is of an earlier release, which does not report advice"
        if not row.ready:
            return f"its daemon is not ready: {row.message}"
        return "" if row.judging.startswith((JUDGED, NOT_JUDGED_YET)) else row.judging

    def next_step(self, node: str) -> str:
        """Says how to find out why the node's daemon does not report."""
        (pods, refusal), (namespace, selector) = self._pods, (self._daemons.namespace, self._daemons.selector)
        if pod := pods.get(node):
            command = "describe pod" if pod.trouble else "logs"
            return f"see why the daemon on {node} does not report: `kubectl {command} -n {namespace} {pod.name}`"
        if refusal:
            find = f"kubectl get pods -n {namespace} -l {selector} --field-selector spec.nodeName={node}"
            return f"ask the cluster's administrator to look at the daemon on {node}, which `{find}` shows"
        return (
            f"{node} has no pod with {selector} in {namespace}. See `kubectl describe daemonset -A -l {selector}`, or "
            "for a systemd unit run `runtimehook doctor` on the node"
        )
