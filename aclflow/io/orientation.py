"""How a stored picture must be turned and mirrored to stand as it was taken."""

from __future__ import annotations

from typing import NamedTuple

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer, Type

from ..graph.records import Array


class Orientation(NamedTuple):
    """Rows and columns swap if `transposed`; then they are taken in steps of `down` and `across`."""

    transposed: bool = False
    down: int = 1
    across: int = 1

    def size(self, frame: av.VideoFrame) -> tuple[int, int]:
        return (frame.width, frame.height) if self.transposed else (frame.height, frame.width)

    def stored(self, upright: Array) -> Array:
        """A view of `upright` whose rows and columns lie as they are stored."""
        view = upright[:: self.down, :: self.across]
        return view.swapaxes(0, 1) if self.transposed else view


UPRIGHT = Orientation()


def orientation_of(frame: av.VideoFrame) -> Orientation:
    """From the display matrix, which is also how FFmpeg gives EXIF. Angles go to the nearest right angle."""
    # `frame.side_data` would tie the frame into a cycle, and its pixels would wait for the collector.
    matrix = SideDataContainer(frame).get(Type.DISPLAYMATRIX)  # type: ignore[call-arg, unused-ignore]
    if matrix is None:
        return UPRIGHT
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    transposed = abs(b) > abs(a)
    down, across = (b, c) if transposed else (d, a)
    return Orientation(transposed, -1 if down < 0 else 1, -1 if across < 0 else 1)
