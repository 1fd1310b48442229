"""What the caller knows of each camera and of each actor."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ..observe.page.observed import Picture
from ..observe.stats import SourceStats, Stats
from ..runtime.parameters import Snapshot

_UNHEARD = SourceStats(0, 0, None, "connecting", None, 0, 0, 0.0)
_HARMLESS_SECONDS = 600.0


@dataclass(eq=False)
class Post:
    """An actor, named as in `Stats.devices`. `told` has the cameras that it has been given, with their values."""

    name: str
    cameras: dict[int, Camera] = field(default_factory=dict)
    told: dict[int, Snapshot] = field(default_factory=dict)
    waiting: int = 0
    waiting_bytes: int = 0
    stats: Stats | None = None
    wanted: tuple[Mapping[str, int | None], int] | None = None
    news: threading.Event = field(default_factory=threading.Event)


@dataclass(eq=False)
class Camera:
    """`next_index` follows the results that have reached the caller's process, and no others."""

    serial: int
    name: str
    source: bytes
    live: bool
    post: Post | None = None
    ended: bool = False
    next_index: int = 0
    frames: int = 0
    moves: int = 0
    fruitless: int = 0  # actors lost since its last result
    placed_at: float = 0.0
    picture: Picture | None = None
    latest: SourceStats = _UNHEARD
    earlier: SourceStats = _UNHEARD  # the counts from its former actors

    def stats(self) -> SourceStats:
        latest, earlier = self.latest, self.earlier
        over = latest.state in ("ended", "failed")
        return replace(
            latest,
            frames=self.frames,
            dropped=earlier.dropped + latest.dropped,
            # A file is read again from its start, and counts its damage again.
            damaged=latest.damaged + (0 if latest.expected else earlier.damaged),
            reconnects=earlier.reconnects + latest.reconnects + self.moves,
            state="running" if over and not self.ended else latest.state,
        )

    def join(self, post: Post) -> None:
        self.post, self.placed_at = post, time.monotonic()
        post.cameras[self.serial] = self
        post.news.set()

    def count_loss(self) -> None:
        """An actor that lived long with a silent camera did not die of it. With a file, it may have."""
        harmless = self.live and time.monotonic() - self.placed_at > _HARMLESS_SECONDS
        self.fruitless = 0 if harmless else self.fruitless + 1

    def leave(self, serial: int, reason: str) -> None:
        """With a new serial, whatever its old actor still sends is ignored."""
        assert self.post is not None
        del self.post.cameras[self.serial]
        self.earlier = replace(self.stats(), reconnects=self.earlier.reconnects + self.latest.reconnects)
        self.latest = replace(_UNHEARD, expected=self.latest.expected, state="reconnecting", error=reason)
        self.serial, self.post, self.moves = serial, None, self.moves + 1

    def fail(self, reason: str) -> None:
        self.latest = replace(self.latest, state="failed", error=reason)
