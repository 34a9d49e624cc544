"""Watches the ResourceRule objects, and keeps those that are in force on the disk."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from http import HTTPStatus

import msgspec

from runtimehook.clients.kubernetes.api import Api
from runtimehook.clients.kubernetes.objects import name_of
from runtimehook.engine.cluster.watch import Watch
from runtimehook.engine.workqueue import WorkQueue, after, retried, within
from runtimehook.model.cluster import RULE_KIND, RULE_RESOURCE
from runtimehook.model.errors import InvalidValue
from runtimehook.policy.config import Config
from runtimehook.policy.objects import RuleSet, Version
from runtimehook.policy.rules import Labels
from runtimehook.store.durable import RulesFile

log = logging.getLogger(__name__)
_GATHER = 0.3  # seconds; one `kubectl apply` can change thousands of rules
_FOR_LIST = 5.0
_FORBIDDEN = "the daemon may not list ResourceRules; to use them, apply deploy/base/rules-rbac.yaml"


class RuleWatcher:
    def __init__(self, api: Api, file: RulesFile, changed: Callable[[], None]) -> None:
        self._api, self._file, self._changed = api, file, changed
        self._watch = Watch(api, RULE_KIND, name_of, lambda found: msgspec.json.encode(found.get("spec")))
        self.latest: Mapping[str, Version] = {}  # from the API server, or until that answers from the disk
        self.in_force = RuleSet()
        self.note = ""
        self._listed = self._seen = False
        self.queue: WorkQueue[None] = WorkQueue("rules", self._compile, lazy=True, moment=_GATHER)
        self.saving: WorkQueue[None] = WorkQueue("last good rules", self._save, longest_retry=60)
        self._watch.listeners.append(lambda _: self.queue.add(None))
        api.health.excuse = self._is_excused

    @property
    def current(self) -> bool:
        """Whether `latest` lacks no rule that the API server has, as far as the watch has told."""
        return self._listed and not self.queue.busy(None)

    async def start(self, earlier: set[str]) -> None:
        """Reads the copy on the disk. `earlier` names the rules that the daemon before this one had in force."""
        try:
            await self._take(await asyncio.to_thread(self._file.load))
            self.in_force = RuleSet(self.latest)
        except (OSError, InvalidValue) as error:
            log.warning("cannot read the last good rules", {"file": self._file.path, "error": error})
        self._watch.start({})
        if earlier - self.latest.keys():  # Running containers would lose their settings until the first list.
            await within(after(_FOR_LIST), self._watch.wait_for())
            await self.queue.run_once(None)

    def select(self, config: Config, labels: Labels | None) -> None:
        """Sets `in_force` for this node's config and labels."""
        before, self.in_force = self.in_force, self.in_force.updated(self.latest, config, labels)
        for name, why in list(self.in_force.problems.items() - before.problems.items())[:10]:
            log.error("a ResourceRule is not usable", {"rule": name, "error": why})
        if self.in_force.versions != before.versions:
            log.info("rules loaded", {"resource_rules": len(self.in_force.versions)})
            self.saving.add(None)

    async def close(self) -> None:
        await self._watch.stop()
        await self.queue.close()
        await self.saving.settled([None])
        await self.saving.close()

    def _is_excused(self, resource: str, code: int) -> bool:
        """A cluster need not have the CRD, and until it has had a rule the daemon needs no right to them."""
        harmless = code == HTTPStatus.NOT_FOUND or (code == HTTPStatus.FORBIDDEN and not self._seen)
        return harmless and resource == RULE_RESOURCE

    async def _compile(self, _: None) -> bool:
        code, before = self._watch.code, (self.latest, self.note, self._listed)
        # A gateway with no API server behind it can answer 404 too, and that must not take the rules away.
        if no_crd := code == HTTPStatus.NOT_FOUND and (not self.latest or await self._api.is_up()):
            await self._take({})
        elif self._watch.current:
            await self._take(dict(self._watch.objects))
        self.note = _FORBIDDEN if code == HTTPStatus.FORBIDDEN and not self._seen else ""
        self._listed = no_crd or self._watch.current
        if (self.latest, self.note, self._listed) != before:
            self._changed()
        return no_crd or code != HTTPStatus.NOT_FOUND

    async def _take(self, specs: Mapping[str, bytes]) -> None:
        known = {name: one for name, one in self.latest.items() if specs.get(name) == one.spec}
        if not len(known) == len(specs) == len(self.latest):
            self.latest = await asyncio.to_thread(
                lambda: {name: known.get(name) or Version.of(name, spec) for name, spec in specs.items()}
            )
            self._seen = True

    async def _save(self, _: None) -> None:
        with retried(OSError, "cannot keep the rules for the next start; run runtimehook install"):
            await asyncio.to_thread(self._file.save, {name: one.spec for name, one in self.in_force.versions.items()})
