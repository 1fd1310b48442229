"""Sees to it that a client's frame is answered when it fails or is dropped, and so reaches no sink."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol, runtime_checkable

from ...graph.values import FrameInfo


@runtime_checkable
class AnsweringWriter(Protocol):
    """A sink's writer that sends each frame's values back to whoever sent the frame."""

    def answers(self, metadata: object) -> bool:
        """Returns whether it owes an answer to the frame with this envelope."""

    def refuse(self, info: FrameInfo, reason: object) -> None:
        """Answers with `reason`, unless the frame has its answer. Any thread may call it; it never waits."""


class Answers:
    """The answering writers among those of a run's sinks."""

    def __init__(self, writers: Iterable[object] = ()) -> None:
        self._writers = [each for each in writers if isinstance(each, AnsweringWriter)]

    def is_owed(self, metadata: object) -> bool:
        return metadata is not None and any(writer.answers(metadata) for writer in self._writers)

    def refuse(self, info: FrameInfo, reason: object) -> None:
        for writer in self._writers:
            if writer.answers(info.metadata):
                writer.refuse(info, reason)
