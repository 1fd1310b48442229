"""Finds how a video's stored picture must be turned and mirrored to stand as it was taken."""

from __future__ import annotations

from typing import NamedTuple

import av

from ...graph.records import Array
from ..pyav import display_matrix


class Orientation(NamedTuple):
    """A rotation by right angles, with or without a mirror.

    Rows and columns swap if it is `transposed`, and are then taken in steps of `down` and `across`.
    """

    transposed: bool = False
    down: int = 1
    across: int = 1

    def stored(self, upright: Array) -> Array:
        """Returns a view of `upright` whose rows and columns lie as they are stored."""
        view = upright[:: self.down, :: self.across]
        return view.swapaxes(0, 1) if self.transposed else view

    def strides(self, height: int, width: int, pitch: int, pixel_bytes: int) -> tuple[int, int, int]:
        """Returns where a stored plane has the first pixel of the upright one, which has this size.

        With it come the steps to the pixel below and to the pixel on the right. All three are in bytes.
        """
        down, across = (pixel_bytes, pitch) if self.transposed else (pitch, pixel_bytes)
        start = (height - 1) * down * (self.down < 0) + (width - 1) * across * (self.across < 0)
        return start, down * self.down, across * self.across


UPRIGHT = Orientation()


def orientation_of(frame: av.VideoFrame) -> Orientation:
    """Returns the orientation that the frame asks for, with its angle rounded to a right angle."""
    if isinstance(frame.opaque, Orientation):  # PyAV cannot give a frame a matrix, so a decoder leaves this.
        return frame.opaque
    if (matrix := display_matrix(frame)) is None:
        return UPRIGHT
    a, b, _, c, d = matrix[:5]
    transposed = abs(b) > abs(a)
    down, across = (b, c) if transposed else (d, a)
    return Orientation(transposed, -1 if down < 0 else 1, -1 if across < 0 else 1)
