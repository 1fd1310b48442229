"""The packets that one source offers for recording, over all of its connections."""

from __future__ import annotations

from typing import Any, Protocol

from ..selection import Selection


class Follower(Protocol):
    """One sink's recorder of one source. Its methods are called on the thread that reads the packets."""

    def connect(self, cursor: Any) -> None:
        """Takes a `PacketCursor` at the start of a new connection. It must not wait."""

    def catch_up(self) -> None:
        """Writes what has been read. A source that is not live calls it, so that it never outruns the disk."""


class PacketSource:
    """Joins the reader of a source to the sinks that record it. It lasts as long as the reader.

    Each sink adds itself to `followers` before the first packet, under a key of its choice. If the source
    `is_separate`, the packets are those of `record=`, and not those that are decoded. `error` then says why that
    stream is down.

    `selection` has the source's `start` and `end`, on the clock of the decoded file, which begins at `start_time`.
    """

    def __init__(self, selection: Selection, *, is_separate: bool) -> None:
        self.followers: dict[object, Follower] = {}
        self.selection, self.is_separate = selection, is_separate
        self.start_time = 0.0
        self.error: str | None = None
