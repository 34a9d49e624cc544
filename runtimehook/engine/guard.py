"""The one place where an unexpected exception is caught."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from runtimehook.model.errors import Refused

log = logging.getLogger(__name__)


@contextmanager
def guard(about: Mapping[str, object]) -> Iterator[None]:
    """Keeps a fault of ours to the container or task that met it: the code after the block carries on."""
    try:
        yield
    except Refused:
        raise
    except Exception:
        log.exception("internal error; please report it", dict(about) or {"in": "engine"})
