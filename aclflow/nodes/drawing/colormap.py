"""The node that shows the values of a gray image as colours."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from ...graph.errors import GraphError, brief, one_of
from ...graph.records import Array, as_array
from ...graph.spec import image_spec
from ...graph.stream import Stream
from ...ir.arithmetic import as_float, clamp, equal, is_nan
from ...ir.expr import INT, convert, where
from ...ir.settings import real, table
from ...ir.tensor import Tensor, computed, per_channel
from ..build import checks as check
from ..build.checks import Number
from ..build.construction import array_of, compute, like, node
from ..build.operands import NUMBERS, gray, values
from ..measures.min_max import min_max

_LEVELS = 256
# Evenly spaced colours of each map. Turbo is Anton Mikhailov's. Viridis, inferno, magma and plasma are by
# Nathaniel Smith, Stéfan van der Walt and Eric Firing.
_MAPS = {
    "turbo": "30123b 3f3e9c 4666dd 458cfd 2fb2f4 1ad4d0 22ebaa 52fa7a 8bff4b "
    "b7f735 dbe236 f5c53a fea130 f9751d e84b0c ce2d04 a91601 7a0403",
    "viridis": "440154 481769 472a7a 433d84 3d4e8a 355e8d 2e6d8e 297b8e 23898e "
    "1f978b 21a585 2eb37c 46c06f 65cb5e 89d548 b0dd2f d8e219 fde725",
    "inferno": "000004 0a0722 1e0c45 380962 510e6c 69166e 801f6c 982766 b0315b "
    "c63d4d d94d3d e9612b f47918 fa9407 fcb014 f8cd37 f2ea69 fcffa4",
    "magma": "000004 090720 1a1042 311165 4a1079 621980 792282 912b81 aa337d "
    "c23b75 d9466b ec5860 f7725c fc8e64 feaa74 fec68a fde2a3 fcfdbf",
    "plasma": "0d0887 2f0596 4903a0 6100a7 7801a8 8e0ca4 a21d9a b42e8d c43e7f "
    "d24f71 de6164 e97257 f3854b f99a3e fdaf31 fdc627 f8df25 f0f921",
    "jet": "000080 0000ff 0080ff 00ffff 80ff80 ffff00 ff8000 ff0000 800000",
    "gray": "000000 ffffff",
}


def _packed_colours(colors: object) -> Array:
    """Returns a word for each level, whose bytes are red, green and blue, and then a black one for NaN."""
    if isinstance(colors, str) and colors in _MAPS:
        stops = np.frombuffer(bytes.fromhex(_MAPS[colors]), np.uint8).reshape(-1, 3)
    else:
        stops = as_array(colors)
    if (
        stops.dtype.kind not in "iuf"
        or stops.shape[1:] != (3,)
        or len(stops) < 2
        or not np.isfinite(stops).all()
    ):
        raise GraphError(
            f"colors={brief(colors)} is not valid; use {one_of(map(repr, _MAPS))}, or a list of two or more RGB colours"
        )
    places = np.linspace(0, len(stops) - 1, _LEVELS)
    levels = np.stack([np.interp(places, np.arange(len(stops)), channel) for channel in stops.T], 1)
    return np.append(np.rint(levels).clip(0, 255) @ [1, 1 << 8, 1 << 16], 0).astype(np.int32)


def _finite(picture: Tensor) -> Tensor:
    """Replaces infinities with NaN, which `min_max` passes over."""
    if picture.spec.dtype.kind != "f":
        return picture
    return per_channel(picture, lambda c: where(abs(c.here) < np.inf, c.here, np.nan))


@node
def colormap(
    s: Stream,
    colors: str | npt.ArrayLike = "turbo",
    *,
    low: Number | Stream | None = None,
    high: Number | Stream | None = None,
    device: str | None = None,
) -> Stream:
    """Applies a colour map to a gray image, such as a depth map, and returns a uint8 RGB image.

    `colors` is `turbo`, `viridis`, `inferno`, `magma`, `plasma`, `jet` or `gray`. It may also be a list of RGB colours
    from 0 to 255, which are spaced evenly.

    `low` is the value that gets the first colour, and `high` is the value that gets the last. The map has 256 steps,
    and values outside the range get the colour of the nearer end. If `low` is above `high`, the map is reversed. They
    default to each frame's smallest and largest finite values, so pass both if a value should have the same colour
    throughout a video. NaN is drawn black.

    Accuracy: the named maps are within 6 levels of `cv2.applyColorMap`.
    """
    colours, source = _packed_colours(colors), gray(s, NUMBERS)
    for name, end in (("low", low), ("high", high)):
        if not isinstance(end, Stream | None):
            check.number(name, end)
    if low is None or high is None:
        least, greatest = min_max(compute(_finite, source, gives=like(s), device=device), device=device)
        low, high = least if low is None else low, greatest if high is None else high

    def define(picture: Tensor, first: object, last: object) -> Tensor:
        value, span = as_float(picture.channels[0].here), real(last) - real(first)
        scale = where(equal(span, 0.0), 0.0, (_LEVELS - 1) / span)
        level = convert(clamp((value - real(first)) * scale + 0.5, 0.0, _LEVELS - 1.0), INT, (0, _LEVELS - 1))
        if picture.spec.dtype.kind == "f":
            level = where(is_nan(value), _LEVELS, level)
        word = table(np.asarray, colours).channels[0].at(0, level)
        spec = image_spec(picture.spec.height, picture.spec.width, "rgb")
        return computed(spec, [word >> shift & 255 for shift in (0, 8, 16)])

    ends = [values(end) if isinstance(end, Stream) else end for end in (low, high)]
    return compute(define, source, *ends, gives=array_of(np.uint8), device=device)
