"""Finds the frame beneath a picture's drawings, where showing it reveals nothing that the picture hides."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import replace
from numbers import Real

from ...graph.lazy_drawing import is_drawing
from ...graph.stream import Node, Stream

_THIN, _FAINT = 8, 0.6  # in pixels, and as an opacity
# Each of these leaves the scene visible while its arguments are fixed and within these limits. Beyond them it may
# be there to cover something, as a solid polygon or a box that is filled by its outline does.
_SEE_THROUGH: Mapping[str, Mapping[str, float]] = {
    "draw_boxes": {"thickness": _THIN, "text_scale": 4},
    "draw_counts": {},
    "draw_mask": {"opacity": _FAINT},
    "draw_masks": {"opacity": _FAINT},
    "draw_points": {"radius": _THIN},
    "draw_polygon": {"thickness": _THIN, "opacity": _FAINT},
    "draw_skeleton": {"thickness": _THIN, "radius": _THIN},
    "draw_text": {"size": 36, "opacity": _FAINT},
    "draw_tracks": {"thickness": _THIN, "radius": _THIN},
}


def _hides_nothing(node: Node) -> bool:
    limits = _SEE_THROUGH.get(node.name)
    return limits is not None and all(
        isinstance(value := node.options.get(name), Real) and float(value) <= most
        for name, most in limits.items()
    )


def undrawn(picture: Stream, keep: Container[Node]) -> Stream | None:
    """Returns the stream on which the last drawing nodes of `picture` draw, not counting those in `keep`.

    It is skipped wherever the picture is. The result is None if there are no such nodes, or if one may hide something.
    """
    beneath = picture
    while is_drawing(node := beneath._port.node) and node not in keep:
        if not (_hides_nothing(node) and node.streams):
            return None
        beneath = node.streams[0]
    if beneath is picture:
        return None
    return replace(beneath, _gates=beneath._gates | picture._gates, _derived={})
