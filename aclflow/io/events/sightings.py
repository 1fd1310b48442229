"""What the nodes of `events` and `write_clips` tell an observer of the run, such as the live page.

An observer finds those nodes by their operations, so no value of a user's can pass for an event or name a file.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ...graph.operations import Control
from ...graph.stream import Stream
from ..saved_file import SavedFile


@dataclass(frozen=True)
class FollowEvents(Control):
    """The operation of `events` whose value is a tuple that ends in a `Sighting`. Snapshots go in `folder`."""

    folder: Path | None = None


@dataclass(frozen=True)
class PlanClips(Control):
    """The operation of `write_clips` whose values are the `Order`s for its sink."""


class Sighting(NamedTuple):
    """The state of one source's events after a frame.

    `id` is that of the event which is open, if any. `cause` is the trigger's value, or None if the frame is quiet.
    If nothing more is heard for `patience` seconds, the source is taken to be disconnected.
    """

    id: str | None
    cause: object
    snapshot: SavedFile | None
    patience: float


@dataclass(eq=False)
class ClipProgress:
    """The file of a clip, once it has one. It is kept apart from the clip, which holds on to packets."""

    file: SavedFile | None = None
    is_finished: bool = False


def trigger_of(follower: Stream) -> Stream | None:
    """Returns the trigger behind the stream of a `FollowEvents` or a `PlanClips`, unless that is a param."""
    node = follower._port.node
    if isinstance(node.operation, FollowEvents):
        node = node.streams[0]._port.node
    return next(iter(node.streams), None)
