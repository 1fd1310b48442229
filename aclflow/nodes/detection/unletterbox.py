"""The node that brings a network's dense output back to the frame's coordinates."""

from __future__ import annotations

import math

import numpy as np

from ...graph.errors import GraphError
from ...graph.records import Array
from ...graph.spec import MAX_CHANNELS, describe, plain_spec
from ...graph.stream import Stream
from ...ir.arithmetic import as_float
from ...ir.expr import Expr, X, Y, where
from ...ir.tensor import Channel, Tensor, computed, computed_plane
from ..algorithms.interpolation import read_rows
from ..build import checks as check
from ..build.checks import Numbers
from ..build.construction import array_of, compute, gated_by, node
from ..build.operands import ANY, PIXELS, each_channel, values
from .fitting import LetterboxFit, refuse_tiles

_TYPES = {"bilinear": PIXELS, "nearest": ANY}


def _as_planes(tensor: Tensor) -> tuple[Tensor, int]:
    """Returns a dense output in a form whose planes are its maps, and the number of maps."""
    match shape := tensor.spec.shape:
        case (1, count, _, width) if not width <= MAX_CHANNELS < count:
            return tensor, count
        case (1, height, width) | (height, width):
            return tensor.viewed(plain_spec((1, 1, height, width), tensor.spec.dtype)), 1
        case (_, _, count) if count <= MAX_CHANNELS:
            return tensor, count
    hint = (
        "; move its channels with n.nn.permute(s, (0, 3, 1, 2))" if len(shape) == 4 and shape[0] == 1 else ""
    )
    raise GraphError(f"it takes (1, C, h, w), (1, h, w), (h, w) or an image, not {tensor.spec}{hint}")


class _Axis:
    """Where the frame's `pixels` lie among an output's `cells`, along one axis.

    `span` is the start and the length of the frame within the network's input, whose length is `room`.
    """

    def __init__(self, pixels: int, span: tuple[int, int], room: int, cells: int) -> None:
        start, length = span
        # These whole numbers are the pixels' centres in the input, times twice the number of pixels.
        centres = (2 * np.arange(pixels, dtype=np.int64) + 1) * length + 2 * pixels * start
        self.is_seen: Array = (centres >= 0) & (centres < 2 * pixels * room)
        self._places = centres * float(cells) / (2 * pixels * room)
        # A cell that is all padding is never read.
        self._ends = max(start * cells // room, 0), min(math.ceil((start + length) * cells / room), cells) - 1

    def nearest(self, position: Expr) -> Expr:
        return read_rows(np.floor(self._places).clip(*self._ends).astype(np.int32)[None], position)[0]

    def linear(self, position: Expr) -> list[Expr]:
        """Returns the cells before and after a position, and their weights."""
        places = (self._places - 0.5).clip(*self._ends)
        cells = np.stack([np.floor(places), np.ceil(places)])
        weights = np.stack([1 - places % 1, places % 1])
        return read_rows(cells.astype(np.int32), position) + read_rows(weights.astype(np.float32), position)


def _bilinear(source: Tensor, across: _Axis, down: _Axis) -> list[Expr]:
    left, right, of_left, of_right = across.linear(X)
    top, bottom, of_top, of_bottom = down.linear(Y)

    def resized(channel: Channel) -> Expr:
        # The horizontal pass has its own plane, so that it can be stored when many rows of the frame read each row.
        along_row = as_float(channel.at(Y, left)) * of_left + as_float(channel.at(Y, right)) * of_right
        [wide] = computed_plane(channel.plane.domain._replace(width=len(across.is_seen)), [along_row])
        return wide.at(top, X) * of_top + wide.at(bottom, X) * of_bottom

    return list(map(resized, source.channels))


@node
def unletterbox(
    s: Stream, geometry: Stream, *, method: str = "bilinear", value: Numbers = 0, device: str | None = None
) -> Stream:
    """Maps a network's dense output, such as a matte or a depth map, back to the frame's size, without the padding.

    - `s` has the shape `(1, C, h, w)`, `(1, h, w)` or `(h, w)`, or is an image. It must cover the whole of the
      network's input, at any resolution.
    - `geometry` is the second result of the `letterbox` that made that input.
    - `method` is `bilinear` or `nearest`. Use `nearest` for class numbers, such as
      `nn.cast(nn.argmax(scores, axis=1), "uint8")`.
    - `value` fills the pixels that the network did not see because of `fit="crop"`.

    The result has the type of `s`. It is a gray image `(H, W)` for one channel, an image `(H, W, C)` for up to four
    channels, and a tensor `(1, C, H, W)` for more.

    Accuracy: if the padding is a whole number of output pixels, within 0.01% of the range (or within 1 for integers) of
    `cv2.resize` of the unpadded part, with `INTER_LINEAR` or `INTER_NEAREST_EXACT`. A pixel that lies exactly between
    two others takes the second.
    """
    dense = values(s, _TYPES[check.choice("method", method, _TYPES)])
    check.numbers("value", value)
    match check.stream(geometry, "geometry")._port.node.operands:
        case (Stream() as frames, LetterboxFit() as fitting):
            refuse_tiles(geometry)
        case _:
            raise GraphError(
                "geometry must come straight from n.letterbox, as its second stream, since it decides the result's size"
            )

    def define(tensor: Tensor, picture: Tensor) -> Tensor:
        (source, count), frame = _as_planes(tensor), picture.spec
        spans = (fitted := fitting.for_source(frame)).spans(frame)
        across = _Axis(frame.width, spans[0], fitted.width, source.spec.width)
        down = _Axis(frame.height, spans[1], fitted.height, source.spec.height)
        if method == "nearest":
            maps = [channel.at(down.nearest(Y), across.nearest(X)) for channel in source.channels]
        else:
            maps = _bilinear(source, across, down)
        size, dtype = (frame.height, frame.width), source.spec.dtype
        if not (across.is_seen.all() and down.is_seen.all()):
            [column], [row] = (
                read_rows(a.is_seen.astype(np.int32)[None], at) for a, at in ((across, X), (down, Y))
            )
            fills = each_channel("value", value, len(maps), dtype)
            maps = [where(column & row, each, fill) for each, fill in zip(maps, fills, strict=True)]
        if count > MAX_CHANNELS:
            return computed(plain_spec((1, count, *size), dtype), maps)
        return computed(describe(size if count == 1 else (*size, count), dtype, source.spec.format), maps)

    return compute(define, dense, gated_by(frames, geometry), gives=array_of(s._known.dtype), device=device)
