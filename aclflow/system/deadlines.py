"""The clock for the deadlines by which a run ends. Every wait that such a deadline bounds goes through `clock`.

Use it as `deadlines.clock`, since tests replace it with one that they drive.
"""

from __future__ import annotations

import threading
import time


class Clock:
    """The monotonic clock, with waits that end at a time on it."""

    def now(self) -> float:
        return time.monotonic()

    def wait(self, event: threading.Event, deadline: float) -> bool:
        """Waits for `event`, at most until `deadline`, and returns whether it is set."""
        return event.wait(max(0.0, deadline - self.now()))

    def join(self, thread: threading.Thread, deadline: float) -> None:
        """Waits for `thread` to end, at most until `deadline`."""
        thread.join(max(0.0, deadline - self.now()))


clock = Clock()
