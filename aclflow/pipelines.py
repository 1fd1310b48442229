"""Built-in pipelines. Each is a function from a source stream to named streams, as users' own are."""

from __future__ import annotations

from . import nodes as n
from .graph.params import Param
from .graph.stream import Stream

__all__ = ["motion"]


def motion(frames: Stream, threshold: float | Param = 25, min_area: float | Param = 200) -> dict[str, Stream]:
    """Boxes round what moves in front of a fixed camera."""
    boxes = n.blobs(n.foreground(frames, threshold), min_area=min_area, capacity=256)
    return {"video": n.draw_boxes(frames, boxes, thickness=3), "boxes": boxes}
