"""The one place where an unexpected exception is caught."""

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager

from runtimehook.model.errors import Refused

log = logging.getLogger(__name__)


class guard(AbstractContextManager[None]):
    """Logs and swallows an unexpected exception, so that a bug affects only one container or task.

    The code after the block carries on. `Refused` is not a bug, and passes through. This is a class because that is
    cheaper to enter than a generator, and each drift check enters one for every cgroup.
    """

    def __init__(self, about: Mapping[str, object]) -> None:
        self._about = about

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception) or isinstance(error, Refused):
            return False
        log.error("internal error; please report it", dict(self._about) or {"in": "engine"}, exc_info=error)
        return True
