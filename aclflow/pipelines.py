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


def flow(
    frames: Stream, quality: float | Param = 0.001, min_distance: float | Param = 10, capacity: int = 500
) -> dict[str, Stream]:
    """Corners tracked from each frame to the next: each of `points` is where that one of `origins` went."""
    now = n.convert(frames, "gray")
    before = n.previous(now)
    origins = n.harris_corners(before, quality=quality, min_distance=min_distance, capacity=capacity)
    points = n.optical_flow(before, now, origins)
    return {"video": n.draw_tracks(frames, origins, points), "origins": origins, "points": points}


def stabilize(
    frames: Stream, smoothing: float | Param = 0.95, limit: float | Param = 0.1
) -> dict[str, Stream]:
    """The video with the camera's shake taken out. `motion` is the 2x3 matrix from the frame before."""
    gray = n.convert(frames, "gray")
    # Tracking only the detail keeps a change of exposure from passing for motion.
    now = n.add_weighted(gray, n.box(gray, 31), alpha=4, beta=-4, offset=128)
    before = n.previous(now)
    # Weak corners count too, so that a plain background outvotes whatever moves in front of it.
    corners = n.harris_corners(before, quality=0, min_distance=20, capacity=400)
    shake = n.estimate_motion(corners, n.optical_flow(before, now, corners, levels=6), tolerance=1)
    correction = n.steady_motion(frames, shake, smoothing=smoothing, limit=limit)
    return {"video": n.warp_affine(frames, correction, border="replicate"), "motion": shake}
