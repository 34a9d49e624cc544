"""Follows the config file, keeping the last good config."""

import asyncio
import logging

from runtimehook.engine.guard import guard
from runtimehook.model.errors import INTERNAL_ERROR, OperatorError
from runtimehook.model.settings import Ask, Cause, Setting, Settings
from runtimehook.model.workload import Container, Pod
from runtimehook.plan.ledger import Policy
from runtimehook.policy import resolve
from runtimehook.policy.config import Config
from runtimehook.store.config_file import ConfigFile, digest

log = logging.getLogger(__name__)
# A file caught between an editor's truncation and its write is a valid config that asks for nothing.
_STEADY_FOR = 0.1


class Configuration:
    def __init__(self, file: ConfigFile) -> None:
        self._file = file
        self._data: bytes | None = None
        self.config: Config | None = None
        self.digest = ""
        self.error = ""

    async def refresh(self) -> bool:
        """Returns whether there is a new config."""
        try:
            data = await asyncio.to_thread(self._file.read)
            while data != self._data and self._data is not None:
                await asyncio.sleep(_STEADY_FOR)
                data, earlier = await asyncio.to_thread(self._file.read), data
                if data == earlier:
                    break
            if data == self._data:
                self.error = ""
                return False
            config = await asyncio.to_thread(self._file.parse, data)
        except OperatorError as error:
            if str(error) != self.error:
                kept = "keeping the last good one" if self.config else "changing nothing until it is mended"
                log.error(f"the config is not usable; {kept}", {"error": error})
            self.error = str(error)
            return False
        self._data, self.config, self.digest, self.error = data, config, digest(data), ""
        log.info("config loaded", {"digest": self.digest, "mode": config.mode, "rules": len(config.rules)})
        return True


def policy_of(config: Config) -> Policy:
    """Remembers its last answer: a create asks before it waits for facts, and again after."""
    question: tuple[Pod, Container] | None = None
    answer = Settings()

    def policy(pod: Pod, container: Container) -> Settings:
        nonlocal question, answer
        if question != (pod, container):
            question, answer = (pod, container), _settings_for(config, pod, container)
        return answer

    return policy


def _settings_for(config: Config, pod: Pod, container: Container) -> Settings:
    """Total: if the policy fails, a container gets nothing, and is refused only if it required something."""
    about = {"pod": str(pod), "container": container.name}
    with guard(about):
        return resolve.settings_for(config, pod, container)
    required: frozenset[Setting] = frozenset()
    with guard(about):
        required = resolve.required_for(config, pod, container.name)
    return Settings(
        dict.fromkeys(required, Ask("", "require", None, refusal=INTERNAL_ERROR, cause=Cause.INTERNAL)), required
    )
