"""Built-in pipelines. Each is a function from a source stream to named streams, as users' own are."""

from __future__ import annotations

from . import nodes as n
from .graph.params import Param
from .graph.stream import Stream

__all__ = ["edges", "flow", "motion", "stabilize"]


def motion(frames: Stream, threshold: float | Param = 25, min_area: float | Param = 200) -> dict[str, Stream]:
    """Boxes round what moves in front of a fixed camera."""
    boxes = n.blobs(n.foreground(frames, threshold), min_area=min_area, capacity=256)
    return {"video": n.draw_boxes(frames, boxes, thickness=3), "boxes": boxes}


def edges(
    frames: Stream, low: float | Param = 50, high: float | Param = 150, size: int = 5
) -> dict[str, Stream]:
    """Canny's edges, after a Gaussian blur over `size` pixels."""
    return {"video": n.canny(n.gaussian(n.convert(frames, "gray"), size=size), low=low, high=high)}


def _tracks(
    frames: Stream, quality: float | Param, min_distance: float | Param, capacity: int
) -> tuple[Stream, Stream]:
    """The corners of the frame before, and where they are now."""
    now = n.convert(frames, "gray")
    before = n.previous(now)
    corners = n.harris_corners(before, quality=quality, min_distance=min_distance, capacity=capacity)
    return corners, n.optical_flow(before, now, corners)


def flow(
    frames: Stream, quality: float | Param = 0.001, min_distance: float | Param = 10, capacity: int = 500
) -> dict[str, Stream]:
    """Corners tracked from each frame to the next: each of `points` is where that one of `origins` went."""
    origins, points = _tracks(frames, quality, min_distance, capacity)
    return {"video": n.draw_tracks(frames, origins, points), "origins": origins, "points": points}


def stabilize(
    frames: Stream, smoothing: float | Param = 0.95, limit: float | Param = 0.1
) -> dict[str, Stream]:
    """The video with the camera's shake taken out. `motion` is the 2x3 matrix from the frame before."""
    # Many weak corners, far apart, so that the background outvotes whatever moves in front of it.
    shake = n.estimate_motion(*_tracks(frames, quality=1e-5, min_distance=20, capacity=400))
    correction = n.steady_motion(frames, shake, smoothing=smoothing, limit=limit)
    return {"video": n.warp_affine(frames, correction, border="replicate"), "motion": shake}
