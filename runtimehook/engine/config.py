"""Follows the config file, keeping the last good config."""

import asyncio
import logging

from runtimehook.engine.guard import guard
from runtimehook.engine.workqueue import WorkQueue, retried
from runtimehook.model.errors import INTERNAL_ERROR, InvalidValue, OperatorError
from runtimehook.model.settings import Ask, Cause, Setting, Settings
from runtimehook.model.workload.pods import Container, Pod
from runtimehook.plan.ledger.planner import Policy
from runtimehook.policy import document, resolve
from runtimehook.policy.config import Config
from runtimehook.store.config_file import ConfigFile, digest
from runtimehook.store.durable import LastGood

log = logging.getLogger(__name__)
# A half-written file can be a valid config with fewer rules. So a changed file is used only after two reads, this many
# seconds apart, have returned the same bytes.
_STEADY_FOR = 0.1


class Configuration:
    """Loads the config file, and falls back on the last good config while the file is unusable."""

    def __init__(self, file: ConfigFile, last_good: LastGood | None) -> None:
        self._file, self._last_good = file, last_good
        self._data: bytes | None = None
        self.config: Config | None = None  # This is the whole file, before a node group is chosen.
        self.digest = ""
        self.error = ""
        # True if the file has not been usable since the daemon started, so that `config` is the copy kept on disk.
        self.from_copy = False
        self.queue: WorkQueue[None] = WorkQueue("last good config", self._keep)

    async def refresh(self) -> bool:
        """Returns whether there is a new config."""
        before = self.config
        try:
            data = await self._read_steadily()
            if data != self._data:
                config = await asyncio.to_thread(self._file.parse, data)
                if config == Config() and not any(document.stream(data)):
                    await self._check_blank()
                self._use(data, config)
                self.queue.add(None)
            self.error, self.from_copy = "", False
        except OperatorError as error:
            if self.config is None and (copy := await self._load_copy()):
                self._use(*copy)
                self.from_copy = True
            if str(error) != self.error:
                kept = "keeping the last good one" if self.config else "changing nothing until it is mended"
                log.error(f"the config is not usable; {kept}", {"error": error, "in_force": self.digest or "-"})
            self.error = str(error)
        return self.config is not before

    async def _read_steadily(self) -> bytes:
        data = await asyncio.to_thread(self._file.read)
        while data != self._data and self._data is not None:
            await asyncio.sleep(_STEADY_FOR)
            data, earlier = await asyncio.to_thread(self._file.read), data
            if data == earlier:
                break
        return data

    async def _check_blank(self) -> None:
        """Raises OperatorError if a blank file would replace a config that has settings.

        A full disk, or a tool that rewrites the file, can leave it blank. That must not take every setting away.
        """
        previous = self.config
        if previous is None and (copy := await self._load_copy()):
            previous = copy[1]
        if previous not in (None, Config()):
            raise OperatorError(f"{self._file.path} is missing or has no keys; to ask for nothing, write {{}} in it")

    def _use(self, data: bytes, config: Config) -> None:
        self._data, self.config, self.digest = data, config, digest(data)
        log.info("config loaded", {"digest": self.digest, "mode": config.mode, "rules": len(config.rules)})

    async def _load_copy(self) -> tuple[bytes, Config] | None:
        if self._last_good is None:
            return None
        try:
            data = await asyncio.to_thread(self._last_good.load)
            return None if data is None else (data, await asyncio.to_thread(self._file.parse, data))
        except (OSError, InvalidValue, OperatorError) as error:
            if not self.error:
                log.warning("cannot read the last good config", {"file": self._last_good.path, "error": error})
            return None

    async def _keep(self, _: None) -> None:
        if self._last_good and self._data is not None:
            with retried(OSError, "cannot keep the config for the next start; run runtimehook install"):
                await asyncio.to_thread(self._last_good.save, self._data)


def policy_of(config: Config) -> Policy:
    """Returns the function that gives a container's settings under this config.

    The function caches its last answer, because each create asks twice: once to learn which facts it needs, and once
    when the ledger decides.
    """
    question: tuple[Pod, Container] | None = None
    answer = Settings()

    def policy(pod: Pod, container: Container) -> Settings:
        nonlocal question, answer
        if question is None or question[0] is not pod or question[1] != container:
            question, answer = (pod, container), _settings_for(config, pod, container)
        return answer

    return policy


def _settings_for(config: Config, pod: Pod, container: Container) -> Settings:
    """Never raises.

    After a bug in the policy the container gets no settings, and is refused only if it required one.
    """
    about = {"pod": pod, "container": container.name}
    with guard(about):
        return resolve.settings_for(config, pod, container)
    required: frozenset[Setting] = frozenset()
    with guard(about):
        required = resolve.required_for(config, pod, container.name)
    return Settings(
        dict.fromkeys(required, Ask("", "require", None, refusal=INTERNAL_ERROR, cause=Cause.INTERNAL)), required
    )
