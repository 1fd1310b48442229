"""The node that reports the tracks that cross a line."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...graph.records import Array
from ...graph.stream import Stream
from ...graph.values import Datum, FrameInfo
from ..build import checks as check
from ..build.checks import Number
from ..build.construction import node, records_of
from ..build.polygons import Points, checked_line
from ._tracks import (
    MARGIN,
    Place,
    Size,
    Step,
    Track,
    TrackTable,
    as_records,
    distance_to_segment,
    follow_tracks,
)

CROSSING = np.dtype([("track_id", "<i4"), ("idx_class", "<i4"), ("direction", "<i4")])
_END_TOLERANCE = 0.01  # pixels; a line that ends on the frame's edge must catch the boxes that the edge cuts


@dataclass(slots=True)
class _LineTrack(Track):
    """Where a track is, measured from the start of the line. A side is 1 or -1, or 0 while it is unknown."""

    along: float = 0.0
    across: float = 0.0
    last_side: int = 0  # that of its last place which was not on the line
    counted_side: int = 0  # the side that it is on as far as the counts go
    went_through: bool = False  # whether its last change of side was between the line's ends
    is_armed: bool = True  # whether its next crossing counts at once


class LineCounter:
    """Follows the tracks of one source across one line."""

    def __init__(self) -> None:
        self._table = TrackTable[_LineTrack]()
        self._points: Array | None = None
        self._scale: Size | None = None
        self._ends: list[float] = []

    def _move(self, points: Array, scale: Size) -> None:
        ends = (np.asarray(points, np.float64) * scale).ravel().tolist()
        if ends != self._ends:
            for track in self._table.tracks.values():
                track.last_side, track.counted_side, track.is_armed = 0, 0, False
        self._points, self._scale, self._ends = points, scale, ends

    def update(self, places: list[Place], points: Array, scale: Size) -> list[tuple[int, int, int]]:
        """Returns the id, class and direction of each track that crosses on this frame."""
        if points is not self._points or scale != self._scale:
            self._move(points, scale)
        number, tracks = self._table.next_frame(), self._table.tracks
        x0, y0, x1, y1 = self._ends
        dx, dy, length = x1 - x0, y1 - y0, math.hypot(x1 - x0, y1 - y0)
        crossed = []
        for track_id, kind, x, y, margin in places:
            if (track := tracks.get(track_id)) is None:
                track = tracks[track_id] = _LineTrack(number)
            along, across = ((x - x0) * dx + (y - y0) * dy) / length, ((y - y0) * dx - (x - x0) * dy) / length
            side = 1 if across > 0 else -1 if across < 0 else 0
            if side and side != track.last_side:
                if track.last_side:
                    met = track.along + (along - track.along) * track.across / (track.across - across)
                    track.went_through = -_END_TOLERANCE <= met <= length + _END_TOLERANCE
                else:
                    track.counted_side = side
                track.last_side = side
            track.seen, track.along, track.across = number, along, across
            if not side or (track.is_armed and side == track.counted_side):
                continue
            is_clear = distance_to_segment(x, y, x0, y0, x1, y1) > margin
            if side != track.counted_side and (is_clear or (track.is_armed and track.went_through)):
                if track.went_through:
                    crossed.append((track_id, kind, side))
                track.counted_side, track.is_armed = side, False
            track.is_armed |= is_clear
        return crossed


def _start() -> Step:
    counter = LineCounter()

    def step(_: FrameInfo, places: list[Place], line: Any, scale: Size) -> Datum:
        return as_records(counter.update(places, line, scale), CROSSING)

    return step


@node
def crossings(
    tracks: Stream, line: Points, *, frame: Stream | None = None, margin: Number = MARGIN
) -> Stream:
    """Reports the tracks that cross a line on this frame, as records of `track_id`, `idx_class` and `direction`.

    `tracks` is the result of `track`. Boxes whose id is -1 are ignored, and the position of a box is the midpoint of
    its bottom edge. `line` is two points `(x, y)` in pixels, or with `frame=frames` in fractions of that stream's size.
    `line` may be a `Param`, and moving the line does not cause any crossings.

    Imagine looking along the line from its first point to its second. `direction` is 1 for a crossing from your left to
    your right, and -1 for the opposite. For a line that is drawn from left to right, 1 therefore means down the image.
    Swap the points to swap the directions.

    A crossing is reported on the first frame in which the position is on the other side, even if the track was not seen
    for a while before that. Passing beyond either end of the line does not count.

    After a crossing, a track must move clear of the line before it can be counted again, so a person who lingers on the
    line is counted once. "Clear" means farther away than `margin` times the longer side of the box, and at least 5
    pixels away unless `margin` is 0. If the person turns back without moving clear, the return is counted when they
    move clear of the line on their original side.

    A track is forgotten at a discontinuity, or after it has been absent for 1,800 frames.
    """
    check.number("margin", margin, 0, 10)
    line = checked_line("line", line, fractions=frame is not None)
    return follow_tracks(_start, tracks, line, frame, margin, records_of(CROSSING))
