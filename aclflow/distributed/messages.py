"""The one call between the caller and an actor takes `Orders`, and gives a `Report`."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..observe.page.observed import Picture
from ..observe.plan import Plan
from ..observe.stats import SourceStats, Stats

# What may wait at each end, for each actor. One result of any size always may.
BACKLOG_FRAMES, BACKLOG_BYTES = 64, 16 << 20
PATIENCE = 0.1  # seconds that a call waits for a result, and so the longest that the next orders wait


def is_full(frames: int, nbytes: int) -> bool:
    return frames >= BACKLOG_FRAMES or nbytes >= BACKLOG_BYTES


class Start(NamedTuple):
    """`serial` tells a camera from an earlier one of the same name. `source` is pickled.

    `counts` has the values from which its counters, such as that of track ids, go on.
    """

    serial: int
    name: str
    source: bytes
    first: int
    moved: bool
    counts: Mapping[Hashable, int]


@dataclass
class Orders:
    """`values` has each param of a camera, in the graph's order. Results gather for `linger` seconds."""

    stop: list[int] = field(default_factory=list)
    start: list[Start] = field(default_factory=list)
    values: dict[int, Sequence[Any]] = field(default_factory=dict)
    wants_frames: bool = True
    linger: float = 0.0
    pictures: tuple[Mapping[str, int | None], int] | None = None


class Ending(NamedTuple):
    """It comes with or after the camera's last result."""

    serial: int
    stats: SourceStats
    error: bytes | None
    live: bool


@dataclass
class Report:
    """Frames and errors are pickled. `sources` is the part of `stats` that is known by serial.

    `counts` has the counters of each camera in `frames`, at least as high as those frames left them.
    """

    frames: list[tuple[int, bytes]] = field(default_factory=list)
    counts: dict[int, Mapping[Hashable, int]] = field(default_factory=dict)
    endings: list[Ending] = field(default_factory=list)
    error: bytes | None = None
    stats: Stats | None = None
    sources: dict[int, SourceStats] = field(default_factory=dict)
    plan: tuple[Plan, str] | None = None
    pictures: Mapping[str, Picture] = field(default_factory=dict)
    logs: list[tuple[int, str]] = field(default_factory=list)


class Opened(NamedTuple):
    """An actor's device and the other GPUs of its node that want one, or else why it cannot run."""

    device: str = ""
    siblings: Sequence[str] = ()
    error: bytes | None = None
