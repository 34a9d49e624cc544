"""Explains why a request to the API server failed, and tracks which failures are still current."""

import os
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from runtimehook.model.cluster import ApiCause
from runtimehook.model.errors import printable

_MAX_MESSAGE_LENGTH = 600
_MAX_RETRY_AFTER = 300
# Longer than any controller waits between retries, so a failure that is not repeated by then is no longer of use.
_FORGET_AFTER = 330
_BY_CODE = {401: ApiCause.UNAUTHORIZED, 403: ApiCause.FORBIDDEN, 429: ApiCause.THROTTLED}
# These stop every request, so any answer from the server ends them.
_GENERAL = (
    ApiCause.CREDENTIALS,
    ApiCause.DNS,
    ApiCause.CONNECTION,
    ApiCause.TLS,
    ApiCause.TIMEOUT,
    ApiCause.UNAUTHORIZED,
)
_ABOUT_ONE_OBJECT = ("no relationship found", "because it is being terminated")


class ApiFailure(Exception):
    """The API server did not answer, or refused. `code` is the HTTP status, or 0 if there was none."""

    def __init__(self, message: str, cause: ApiCause, code: int = 0, retry_after: float = 0) -> None:
        super().__init__(printable(message.strip()[:_MAX_MESSAGE_LENGTH]))
        self.cause, self.code, self.retry_after = cause, code, retry_after

    @property
    def expired(self) -> bool:
        """Whether the requested resourceVersion is too old, or is ahead of the server, as after a restore of etcd."""
        return self.code == HTTPStatus.GONE or (self.code >= 500 and "Too large resource version" in str(self))

    @property
    def about_one_object(self) -> bool:
        """Whether the object has gone or changed, or its namespace is ending. The node authorizer answers with 403."""
        return self.code in (404, 409, 422) or (self.code == 403 and any(s in str(self) for s in _ABOUT_ONE_OBJECT))

    @property
    def object_has_gone(self) -> bool:
        """Like `about_one_object`, but false for an admission policy's refusal, which is also a 422."""
        return self.about_one_object and (self.code != 422 or "metadata.uid" in str(self))


def refusal(action: str, code: int, status: Any, retry_after: str = "") -> ApiFailure:
    """Makes the failure for an HTTP error, using its Status object if there is one. A load balancer sends none."""
    status = status if isinstance(status, dict) else {}
    pause = 0
    with suppress(ValueError):
        pause = int(retry_after or (status.get("details") or {}).get("retryAfterSeconds", 0))
    message = f"cannot {action}: the API server answered {code} {status.get('message', '')}"
    return ApiFailure(message, _BY_CODE.get(code, ApiCause.SERVER), code, max(0, min(pause, _MAX_RETRY_AFTER)))


def explain(error: Exception, action: str, server: str, answered: bool) -> ApiFailure:
    """Makes the failure for an exception. The real cause is often wrapped in the HTTP library's own, empty errors."""
    if isinstance(error, TimeoutError):
        return ApiFailure(f"timed out waiting for the API server at {server}", ApiCause.TIMEOUT)
    chain: list[BaseException] = [error]
    while (inner := _inner(chain[-1])) and inner not in chain:
        chain.append(inner)
    text = next((str(one) for one in chain if str(one)), type(error).__name__)
    if answered:
        return ApiFailure(f"cannot {action}: the answer from {server} broke off: {text}", ApiCause.BROKEN)
    for one in chain:
        if isinstance(one, ssl.SSLError) and not isinstance(one, ssl.SSLWantReadError | ssl.SSLEOFError):
            why = getattr(one, "verify_message", None) or one.reason
            return ApiFailure(f"TLS with the API server at {server} failed: {why}", ApiCause.TLS)
        if isinstance(one, socket.gaierror):
            return ApiFailure(f"cannot resolve the API server's name in {server}: {one.strerror}", ApiCause.DNS)
        if isinstance(one, OSError) and not isinstance(one, ssl.SSLError) and one.errno:
            text = os.strerror(one.errno)
    return ApiFailure(f"cannot reach the API server at {server}: {text}", ApiCause.CONNECTION)


def _inner(error: BaseException) -> BaseException | None:
    return error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error.__context__


class Health:
    """Keeps a failure for each action, so that a list that works does not hide a watch or a patch that is forbidden."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[], None]] = []  # called when `failure` has changed
        self.failure: ApiFailure | None = None
        # Takes a resource and an HTTP status, and says whether that refusal does no harm.
        self.excuse: Callable[[str, int], bool] = lambda _resource, _code: False
        self._standing: dict[str, tuple[ApiFailure, float]] = {}  # by action; "" for a failure that stops them all

    def failed(self, action: str, failure: ApiFailure) -> None:
        if self.excuse(resource := action.partition(" ")[2], failure.code):
            for verb in ("list", "watch"):
                self.succeeded(f"{verb} {resource}")
            return
        if failure.cause in _GENERAL:
            action = ""
        else:
            self._standing.pop("", None)
        self._standing[action] = failure, time.monotonic()
        self.review()

    def succeeded(self, action: str) -> None:
        for key in ("", action):
            self._standing.pop(key, None)
        self.review()

    def unreachable_for(self) -> float:
        """Returns the seconds since the last attempt if that did not reach the server, and otherwise 0."""
        return time.monotonic() - self._standing[""][1] if "" in self._standing else 0

    def review(self) -> None:
        oldest = time.monotonic() - _FORGET_AFTER
        self._standing = {action: kept for action, kept in self._standing.items() if not action or kept[1] > oldest}
        before, self.failure = self.failure, self._standing[min(self._standing)][0] if self._standing else None
        if str(before) != str(self.failure):
            for listener in self.listeners:
                listener()
