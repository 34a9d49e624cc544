"""A clock that a test can move forward, so that the daemon's real timers fire without the wait."""

import time


class Clock:
    """Adds an offset to the `time` module's clocks, which otherwise run as usual.

    asyncio's own event loop reads `time.monotonic`, so its timers follow. uvloop has a clock of its own, and does not.
    """

    def __init__(self, monkeypatch):
        self._ahead = 0
        for name, per_second in (("monotonic", 1), ("time", 1), ("time_ns", 10**9)):
            monkeypatch.setattr(time, name, self._shifted(getattr(time, name), per_second))

    def _shifted(self, read, per_second):
        return lambda: read() + (self._ahead if per_second == 1 else int(self._ahead * per_second))

    def advance(self, seconds):
        """Every timer that is due by then fires at the loop's next turn."""
        self._ahead += seconds
