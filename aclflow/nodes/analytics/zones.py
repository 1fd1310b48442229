"""The node that reports how long tracks have been in a zone."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...graph.records import Array
from ...graph.stream import Stream
from ...graph.values import Datum, FrameInfo
from ..build import checks as check
from ..build.checks import Number
from ..build.construction import node, records_of
from ..build.polygons import EDGE_TOLERANCE, Points, checked_polygon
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

DWELL = np.dtype([("track_id", "<i4"), ("idx_class", "<i4"), ("seconds", "<f8")])
_LONGEST_JITTER = 1.0  # seconds


class _Polygon:
    """A polygon in pixels. It has the rules of `inside_corners`, for one point at a time."""

    def __init__(self, corners: Array) -> None:
        self.edges: list[list[float]] = np.hstack([corners, np.roll(corners, -1, 0)]).tolist()
        (self._left, top), (self._right, bottom) = corners.min(0).tolist(), corners.max(0).tolist()
        self._top, self._bottom = top - abs(top) * EDGE_TOLERANCE, bottom + abs(bottom) * EDGE_TOLERANCE

    def contains(self, x: float, y: float) -> bool:
        if not (self._left <= x <= self._right and self._top <= y <= self._bottom):
            return False
        is_odd = False
        for x0, y0, x1, y1 in self.edges:
            if y0 == y1:
                if abs(y - y0) <= abs(y0) * EDGE_TOLERANCE and (x0 <= x <= x1 or x1 <= x <= x0):
                    return True
            elif y0 <= y <= y1 or y1 <= y <= y0:
                along, across = (x1 - x0) * (y - y0), (y1 - y0) * (x - x0)
                if along == across:
                    return True
                if (y0 > y) != (y1 > y) and (along > across) == (y1 > y0):
                    is_odd = not is_odd
        return is_odd

    def is_within(self, x: float, y: float, margin: float) -> bool:
        return any(distance_to_segment(x, y, *edge) <= margin for edge in self.edges)


@dataclass(slots=True)
class _Visit(Track):
    entered: float
    left: float | None = None  # the time since which it has been just outside


class ZoneTimer:
    """Times the visits of the tracks of one source to one zone."""

    def __init__(self) -> None:
        self._table = TrackTable[_Visit]()
        self._shape: tuple[Array, Size, _Polygon] | None = None

    def update(
        self, time: float, places: list[Place], points: Array, scale: Size
    ) -> list[tuple[int, int, float]]:
        """Returns the id and class of each track that is inside, and the seconds since it entered."""
        if self._shape is None or points is not self._shape[0] or scale != self._shape[1]:
            self._shape = points, scale, _Polygon(np.asarray(points, np.float64) * scale)
        polygon, number, visits = self._shape[2], self._table.next_frame(), self._table.tracks
        inside = []
        for track_id, kind, x, y, margin in places:
            visit = visits.get(track_id)
            if polygon.contains(x, y):
                if visit is None:
                    visit = visits[track_id] = _Visit(number, time)
                visit.seen, visit.left = number, None
                inside.append((track_id, kind, max(time - visit.entered, 0.0)))
            elif visit is not None:
                visit.left = time if visit.left is None else visit.left
                if time - visit.left >= _LONGEST_JITTER or not polygon.is_within(x, y, margin):
                    del visits[track_id]
        return inside


def _start() -> Step:
    timer = ZoneTimer()

    def step(now: FrameInfo, places: list[Place], polygon: Any, scale: Size) -> Datum:
        return as_records(timer.update(now.time, places, polygon, scale), DWELL)

    return step


@node
def dwell(tracks: Stream, polygon: Points, *, frame: Stream | None = None, margin: Number = MARGIN) -> Stream:
    """Reports the tracks that are now inside a polygon, as records of `track_id`, `idx_class` and `seconds`.

    `tracks` is the result of `track`, and boxes whose id is -1 are ignored. A box is inside if the midpoint of its
    bottom edge is in the polygon or on its outline. `polygon` and `frame` are the same as for `filter_boxes`, and
    `polygon` may be a `Param`.

    `seconds` is the time since the track entered, measured by the frames' timestamps, so it starts at 0. A track has no
    record on a frame in which it is not seen or is outside. However, a missed detection or jitter at the edge does not
    reset its time.

    A visit ends when the track has been outside for one second, or has moved clear of the polygon. "Clear" means
    farther away than `margin` times the longer side of the box, and at least 5 pixels away unless `margin` is 0.

    A track is forgotten at a discontinuity, or after it has been absent for 1,800 frames.
    """
    check.number("margin", margin, 0, 10)
    polygon = checked_polygon("polygon", polygon, fractions=frame is not None)
    return follow_tracks(_start, tracks, polygon, frame, margin, records_of(DWELL))
