"""Tells the page's stages whether the source of an earlier frame is still there."""

from __future__ import annotations

import weakref
from typing import Any


class Lifetime:
    """Follows the source of a frame in flight. A later source of the same name is another one.

    The reference to the scheduler's record is weak, since that leads to the source's reader and its memory.
    """

    def __init__(self, frame: Any) -> None:
        self._source = weakref.ref(frame.origin)

    def is_of(self, frame: Any) -> bool:
        return self._source() is frame.origin

    @property
    def is_over(self) -> bool:
        """Whether its last frame has passed the stages. A camera that is reconnecting is not over."""
        source = self._source()
        return source is None or (source.is_closed and not source.waiting and not source.in_stages)

    @property
    def is_removed(self) -> bool:
        source = self._source()
        return source is None or source.entry.is_removed

    @property
    def has_failed(self) -> bool:
        source = self._source()
        return source is not None and source.status.state == "failed"
