"""What the user has chosen for a sink of clips or segments."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ..naming import PathPattern


@dataclass(frozen=True, eq=False)
class RecordingSettings:
    """Where the files go, FFmpeg's name for their format, and who is told of each.

    `position` is that of the video among the streams of a `sync`. The settings are also the sink's key in
    `PacketSource.followers`.
    """

    path: PathPattern
    format: str
    position: int
    audio: bool
    on_saved: Callable[[Path], object] | None


@dataclass(frozen=True)
class Limits:
    """The greatest age of a segment in days, and the greatest size of them all. None is no limit."""

    days: float | None
    bytes: int | None

    def __str__(self) -> str:
        return f"days={self.days} bytes={self.bytes}"
