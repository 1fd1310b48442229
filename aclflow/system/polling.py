"""Waits until sockets are ready, in a way that every system has."""

from __future__ import annotations

import selectors
import sys
from selectors import EVENT_READ, EVENT_WRITE

__all__ = ["EVENT_READ", "EVENT_WRITE", "Poller"]


class Poller:
    """Waits for `event` on any of some descriptors. It holds no descriptor of its own, so it needs no closing.

    On Windows they must be sockets.
    """

    def __init__(self, event: int, *descriptors: int) -> None:
        # On Unix, `select` refuses descriptors from 1,024 up. Windows has only that, and no such limit.
        self._selector: selectors.BaseSelector
        if sys.platform != "win32" and hasattr(selectors, "PollSelector"):
            self._selector = selectors.PollSelector()
        else:
            self._selector = selectors.SelectSelector()
        for descriptor in descriptors:
            self._selector.register(descriptor, event)

    def wait(self, seconds: float) -> list[int]:
        """Returns the descriptors that are ready or have failed, or none once `seconds` have passed."""
        try:
            return [key.fd for key, _ in self._selector.select(seconds)]
        except OSError:  # Another thread has closed one, which `poll` reports as a failed descriptor.
            return list(self._selector.get_map())  # type: ignore[arg-type]
