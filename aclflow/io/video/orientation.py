"""How a video's stored picture must be turned and mirrored to stand as it was taken."""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple

import av
import av.filter
import numpy as np
from av.sidedata.sidedata import SideDataContainer, Type

from ...graph.records import Array


class Orientation(NamedTuple):
    """Rows and columns swap if `transposed`; then they are taken in steps of `down` and `across`."""

    transposed: bool = False
    down: int = 1
    across: int = 1

    def stored(self, upright: Array) -> Array:
        """A view of `upright` whose rows and columns lie as they are stored."""
        view = upright[:: self.down, :: self.across]
        return view.swapaxes(0, 1) if self.transposed else view


UPRIGHT = Orientation()


def _without_profile(frame: av.VideoFrame) -> av.VideoFrame:
    """Returns a frame that shares the pixels of `frame` and has no ICC profile."""
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add_buffer(
        width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)
    )
    graph.link_nodes(source, graph.add("sidedata", "mode=delete:type=ICC_PROFILE"), graph.add("buffersink"))
    graph.configure()
    graph.vpush(frame)
    return graph.vpull()


def display_matrix(frame: av.VideoFrame) -> list[int] | None:
    """Returns the nine numbers of the frame's display matrix, which is also how FFmpeg gives EXIF."""
    # PyAV frees the tags of each piece of side data that it lists, and FFmpeg then frees them again, which
    # kills the process. Only the PNG decoder sets such tags, on an ICC profile, and it never gives YUV.
    if not frame.format.name.startswith(("yuv", "nv")):
        frame = _without_profile(frame)
    # `frame.side_data` would tie the frame into a cycle, and its pixels would wait for the collector.
    matrix = SideDataContainer(frame).get(Type.DISPLAYMATRIX)  # type: ignore[call-arg, unused-ignore]
    return None if matrix is None else list(np.frombuffer(bytes(matrix), np.int32).tolist())


def orientation_of(frame: av.VideoFrame) -> Orientation:
    """Returns the orientation that the frame asks for, with its angle rounded to a right angle."""
    if (matrix := display_matrix(frame)) is None:
        return UPRIGHT
    a, b, _, c, d = matrix[:5]
    transposed = abs(b) > abs(a)
    down, across = (b, c) if transposed else (d, a)
    return Orientation(transposed, -1 if down < 0 else 1, -1 if across < 0 else 1)
