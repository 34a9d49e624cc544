"""Chooses the config in force: that of the first node group that this node matches, and the ResourceRules."""

import asyncio
import logging
from itertools import chain

from msgspec.structs import replace

from runtimehook.engine.cluster.node import NodeController
from runtimehook.engine.cluster.rules import RuleWatcher
from runtimehook.host.machine import Host
from runtimehook.model.cluster import NodeIdentity
from runtimehook.model.node import Node
from runtimehook.policy.config import Config
from runtimehook.store.durable import NodeFile

log = logging.getLogger(__name__)
_NO_LABELS = "the node's group depends on its labels, and the API server has not told them"


def _may_enforce(whole: Config, identity: NodeIdentity) -> bool:
    """Whether any group that this node may belong to is in `mode: enforce`.

    An operator stops the daemon with `mode: observe`, so that must not wait for labels which could not change it.
    """
    return whole.limits.enforce or any(one.limits.enforce for match, one in whole.groups if match.may_take(identity))


class NodeGroupSelector:
    """Matches the node's name, CPU count and labels against the config's node groups."""

    def __init__(
        self, host: Host, node_name: str, node_controller: NodeController | None, rules: RuleWatcher | None
    ) -> None:
        self._host, self._given_name, self._node_controller = host, node_name, node_controller
        self._rules, self._name = rules, ""
        # The group's own config, and the ResourceRules and the labels, from which `config` was made.
        self._chosen: Config | None = None
        self._added: tuple[object, object] = None, None
        self.config: Config | None = None
        self.digest = ""  # This is the digest of the file that `config` came from.
        self.error = ""
        self._guessed = False  # True if `config` was chosen without knowing the labels on which the choice depends.

    async def choose(self, whole: Config, digest: str, node: Node) -> None:
        """Sets `config`.

        If the choice depends on labels that are unknown, an earlier, certain choice stays in force.
        """
        if whole.groups or self._node_controller:
            self._name = self._given_name or await asyncio.to_thread(self._find_name)
        identity, node_controller = NodeIdentity(self._name, len(node.topology.present)), self._node_controller
        by_labels = whole.depends_on_labels(identity)
        needs_labels = by_labels or self._rules_need_labels(whole)
        if node_controller:
            await node_controller.named(self._name)
            identity = replace(identity, labels=await node_controller.labels(needs_labels))
        self.error = _NO_LABELS if by_labels and identity.labels is None else ""
        before = self._chosen
        if self.error and before and not self._guessed and _may_enforce(whole, identity):
            chosen, digest = before, self.digest
        else:
            chosen, self._guessed = whole.for_node(identity), bool(self.error)
        if chosen.group != (before.group if before else ""):
            log.info("node group chosen", {"group": chosen.group or "-"})
        config = self._with_rules(chosen, identity.labels)
        if node_controller:
            await node_controller.follow(config, needs_labels)
        elif chosen is not before and (chosen.watches_pods or needs_labels):
            log.warning("the config needs the Kubernetes API; give the daemon --kubeconfig")
        self.config, self.digest = config, digest

    def _rules_need_labels(self, whole: Config) -> bool:
        objects = (one.rule for one in self._rules.latest.values() if one.rule) if self._rules else ()
        return any(rule.match.node_labels for rule in chain(objects, whole.every_rule()))

    def _with_rules(self, chosen: Config, labels: dict[str, str] | None) -> Config:
        """Returns the very config in force if nothing has changed, because a new one has every pod planned again."""
        added = self._rules and self._rules.latest, labels
        if self.config and chosen is self._chosen and added == self._added:
            return self.config
        if self._rules:
            self._rules.select(chosen, labels)
        self._chosen, self._added = chosen, added
        config = chosen.on_node(self._rules.in_force.rules if self._rules else (), labels)
        return self.config if self.config and config == self.config else config

    def _find_name(self) -> str:
        return self._host.node_name(self._name or NodeFile(self._host.root).load().name)
