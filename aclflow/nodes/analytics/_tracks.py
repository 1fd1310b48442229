"""What the nodes that follow tracks on the host share: their inputs, the places of boxes, and a table of tracks.

A frame has few boxes, so plain Python is several times faster here than NumPy would be.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from ...graph.errors import GraphError, brief
from ...graph.operations import Control
from ...graph.records import DETECTION, DType
from ...graph.spec import Spec, records_spec
from ...graph.stream import Known, Stream
from ...graph.values import Datum, FrameInfo
from ...ir.operations import Compute
from ...ir.settings import table
from ...ir.tensor import Tensor
from ..build.construction import add_node, array_of, compute, output
from ..build.operands import ANY, raw_image, records
from ..build.polygons import scale_of

Size: TypeAlias = tuple[int, int]
# A track's id, its class, the x and y of its place, and how far jitter may move that place.
Place: TypeAlias = tuple[int, int, float, float, float]
Step: TypeAlias = Callable[[FrameInfo, list[Place], Any, Size], Datum]

MARGIN = 0.2
_LEAST_MARGIN = 5.0  # pixels; the sides of a small box jitter by as much as those of a larger one
_KEPT_FRAMES = 1800
_KEPT_TRACKS = 4096
_SWEEP_FRAMES = 256


@dataclass(slots=True)
class Track:
    seen: int  # the number of the last frame that had it


T = TypeVar("T", bound=Track)


class TrackTable(Generic[T]):
    """The state of each track, by id. Nothing says that a track has ended, so one that is long unseen is dropped."""

    def __init__(self) -> None:
        self.tracks: dict[int, T] = {}
        self._frames, self._limit = 0, 2 * _KEPT_TRACKS

    def next_frame(self) -> int:
        """Returns the number of a new frame."""
        self._frames += 1
        if self._frames % _SWEEP_FRAMES == 0 or len(self.tracks) > self._limit:
            oldest = self._frames - _KEPT_FRAMES
            if latest := heapq.nlargest(_KEPT_TRACKS, (each.seen for each in self.tracks.values())):
                oldest = max(oldest, latest[-1])
            self.tracks = {key: each for key, each in self.tracks.items() if each.seen >= oldest}
            self._limit = 2 * max(_KEPT_TRACKS, len(self.tracks))
        return self._frames


def places_of(boxes: object, size: Size | None, margin: float) -> list[Place]:
    """Returns the place of each box that has an id. That of a box which sticks out of the frame is on its edge."""
    if not isinstance(boxes, np.ndarray) or boxes.dtype != DETECTION or boxes.ndim != 1:
        raise GraphError(f"it takes the DETECTION records that n.track gives, not {brief(boxes)}")
    places = []
    for left, top, width, height, kind, _, track_id in boxes.tolist():
        x, y = left + width / 2, top + height
        if track_id < 0 or not math.isfinite(x + y):
            continue
        if size and (y > size[1] or not 0 <= x <= size[0]) and -width < left < size[0] and top < size[1]:
            x, y = min(max(x, 0), size[0]), min(y, size[1])
        reach = margin * (width if width > height else height)
        places.append((track_id, kind, x, y, reach if reach > _LEAST_MARGIN or not margin else _LEAST_MARGIN))
    return places


def distance_to_segment(x: float, y: float, x0: float, y0: float, x1: float, y1: float) -> float:
    dx, dy = x1 - x0, y1 - y0
    share = min(max(((x - x0) * dx + (y - y0) * dy) / (dx * dx + dy * dy or 1), 0), 1)
    return math.hypot(x - x0 - share * dx, y - y0 - share * dy)


@lru_cache(maxsize=64)
def _described(dtype: DType, capacity: int) -> Spec:
    return records_spec(dtype, capacity)


def as_records(rows: list[Any], dtype: DType) -> Datum:
    return Datum(np.array(rows, dtype), _described(dtype, 1 << max(len(rows).bit_length(), 8)), len(rows))


def _size_table(picture: Tensor) -> Tensor:
    size = np.array(scale_of(picture.spec), np.int32)
    return table(lambda: size)


def _size_of_picture(picture: Datum) -> Size:
    if picture.spec is None or not picture.spec.is_image:
        raise GraphError(f"frame must be a stream of images, not of {picture.spec or brief(picture.data)}")
    return scale_of(picture.spec)


def follow_tracks(
    start: Callable[[], Step],
    tracks: Stream,
    shapes: object,
    frame: Stream | None,
    margin: object,
    gives: Known,
) -> Stream:
    """Creates a node that makes a `Step` for each source with `start`, and a new one after each discontinuity.

    The step gets the places of the tracks, the value of `shapes`, and what their points must be multiplied by.
    """
    operands = [records(tracks, DETECTION).stream._presented(), shapes, margin]
    is_measured = False
    if frame is not None:
        picture, producer = raw_image(frame, ANY), frame._port.node
        # A picture that a device makes would be downloaded for a node on the host, so only its size is passed on.
        if is_measured := isinstance(producer.operation, Compute):
            frame = compute(_size_table, picture, gives=array_of(np.int32), device=producer.device)
        operands.append(frame)

    def begin() -> Callable[..., Datum]:
        step = start()

        def decide(
            now: FrameInfo, boxes: Datum, shapes: Datum, margin: Datum, frame: Datum | None = None
        ) -> Datum:
            size: Any = None
            if frame is not None:
                size = tuple(frame.data.tolist()) if is_measured else _size_of_picture(frame)
            return step(now, places_of(boxes.data, size, margin.data), shapes.data, size or (1, 1))

        return decide

    reads = None if is_measured else lambda _, boxes, *__: (boxes,)
    return output(add_node(Control(begin, reads=reads), operands), gives)
