"""Image pyramids."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from itertools import pairwise

import numpy as np
import numpy.typing as npt

from ...graph.errors import GraphError, brief
from ...graph.records import DType
from ...graph.stream import Stream
from ...ir.arithmetic import equal, round_shift, weighted_sum
from ...ir.borders import REFLECT, REPLICATE, Border
from ...ir.expr import Expr, X, Y, uniform, where
from ...ir.tensor import Channel, Tensor, computed, computed_plane, per_channel
from ..algorithms.separable import Pass, separable, weighted
from ..build import checks as check
from ..build.construction import array_of, compute, compute_many, like, node
from ..build.operands import FLOATS, NUMBERS, planes, types
from ..geometry.resize import resized

_BINOMIAL = (1, 4, 6, 4, 1)
_BORDERS = {"reflect": REFLECT, "replicate": REPLICATE, "undefined": REFLECT}
_MOST_LEVELS = 32


def _scaled(total: Expr, bits: int) -> Expr:
    return total * 0.5**bits if total.is_float else round_shift(total, bits)


def halved(source: Tensor, border: Border = REFLECT) -> Tensor:
    """Blurs `source` and halves its size, rounding up, as `cv2.pyrDown` does. The border must not be constant."""
    height, width = source.spec.height, source.spec.width
    spec = source.spec.resized((height + 1) // 2, (width + 1) // 2)
    rows = [border.fold(2 * Y + dy, height, abs(dy)) for dy in range(-2, 3)]
    # Even and odd columns are summed apart, which makes the pass along the rows a plain stencil.
    columns = 2 * X, border.fold(2 * X + 1, width, width % 2)
    first, last = equal(X, 0), equal(X, uniform(spec.width - 1))

    def blur(channel: Channel) -> Expr:
        domain = channel.plane.domain._replace(height=spec.height, width=spec.width)
        even, odd = computed_plane(
            domain, (weighted_sum(_BINOMIAL, [channel.at(y, x) for y in rows]) for x in columns)
        )
        before, between, after = (
            even.near(0, -1, REPLICATE),
            odd.near(0, -1, REPLICATE),
            even.near(0, 1, REPLICATE),
        )
        if border.mode == "reflect":
            before, after = where(first, after, before), where(last, before, after) if width % 2 else after
        else:
            between, after = where(first, even.here, between), where(last, odd.here, after)
        return _scaled(weighted_sum(_BINOMIAL, [before, between, even.here, odd.here, after]), 8)

    return per_channel(source, blur, spec)


def _spread(position: Expr) -> Pass:
    """Returns one pass of the blur in `cv2.pyrUp`, for an image that was enlarged by repeating its pixels.

    OpenCV puts zeros between the pixels and applies the weights 1 4 6 4 1. On repeated pixels, 1 3 3 1 is equal.
    """

    def combine(values: Sequence[Expr]) -> Expr:
        _, before, here, after, last = values
        # `cv2.pyrUp` reflects at the start of a side and replicates at its end.
        return weighted_sum((1, 3, 3, 1), (where(equal(position, 0), last, before), here, after, last))

    return Pass(5, combine)


def _doubled(source: Tensor, height: int, width: int) -> list[Expr]:
    """Returns each channel enlarged to twice its size, or one pixel less, as `cv2.pyrUp` does."""
    repeated = per_channel(source, lambda c: c.at(Y >> 1, X >> 1), source.spec.resized(height, width))
    return [_scaled(each, 6) for each in separable(repeated, _spread(Y), _spread(X), REPLICATE)]


def _halves(source: Tensor, levels: int, border: Border) -> list[Tensor]:
    pyramid = [source]
    while len(pyramid) < levels:
        pyramid.append(halved(pyramid[-1], border))
    return pyramid


def _orb_steps(source: Tensor, levels: int, border: Border) -> list[Tensor]:
    pyramid, taps = [source], weighted(_BINOMIAL)
    for level in range(1, levels):
        octaves, steps = divmod(level - 1, 4)
        base, scale, above = pyramid[4 * octaves].spec, 0.5 ** ((steps + 1) / 4), pyramid[-1]
        blurred = computed(above.spec, [_scaled(each, 8) for each in separable(above, taps, taps, border)])
        pyramid.append(resized(blurred, math.ceil(base.height * scale), math.ceil(base.width * scale)))
    return pyramid


_SCALES = {"half": _halves, "orb": _orb_steps}


@node
def gaussian_pyramid(
    s: Stream, levels: int, *, scale: str = "half", border: str = "reflect", device: str | None = None
) -> tuple[Stream, ...]:
    """Builds a Gaussian pyramid, and returns one stream for each of its `levels`.

    The first level is the image itself, and each later level is a blurred, smaller copy of the previous one. With
    `scale="half"`, each level halves the width and height, rounding up. With `scale="orb"`, each level divides them by
    the fourth root of 2, so the size halves every four levels. As in OpenCV, `border` cannot be `constant`.

    Accuracy: for integers, `half` equals `cv2.pyrDown`; for uint8, `orb` equals a 5x5 `cv2.GaussianBlur` followed by a
    bilinear `cv2.resize`.
    """
    levels = check.fixed("levels", levels, 1, _MOST_LEVELS)
    build, beyond = (
        _SCALES[check.choice("scale", scale, _SCALES)],
        _BORDERS[check.choice("border", border, _BORDERS)],
    )
    return compute_many(build, planes(s), levels, beyond, gives=[like(s)] * levels, device=device)


def _detail_type(dtype: DType) -> DType:
    """Returns the type that holds the difference of any two pixels of `dtype`."""
    return np.promote_types(dtype, np.float32) if dtype.kind == "f" else np.dtype(f"i{2 * dtype.itemsize}")


@node
def laplacian_pyramid(s: Stream, levels: int, *, device: str | None = None) -> tuple[Stream, ...]:
    """Builds a Laplacian pyramid, and returns one stream for each of its `levels`.

    The streams contain the detail at each scale, finest first. The last stream is the small image that remains. The
    detail at one scale is that level of `gaussian_pyramid` minus an enlarged copy of the next level. All levels are
    int16 for 8-bit images, int32 for 16-bit images, and at least float32 for float images.

    Accuracy: for integers, equals the differences of `cv2.pyrDown` and `cv2.pyrUp`.
    """
    levels = check.fixed("levels", levels, 1, _MOST_LEVELS)

    def define(source: Tensor) -> list[Tensor]:
        pyramid, dtype = _halves(source, levels, REFLECT), _detail_type(source.spec.dtype)
        details = []
        for fine, coarse in pairwise(pyramid):
            pairs = zip(fine.channels, _doubled(coarse, fine.spec.height, fine.spec.width), strict=True)
            details.append(computed(fine.spec.typed(dtype), [each.here - blurred for each, blurred in pairs]))
        return [*details, per_channel(pyramid[-1], lambda each: each.here, pyramid[-1].spec.typed(dtype))]

    operand = planes(s)
    known = array_of(None if s._known.dtype is None else _detail_type(s._known.dtype))
    return compute_many(define, operand, gives=[known] * levels, device=device)


def _with_detail(coarse: Tensor, detail: Tensor) -> Tensor:
    spec = detail.spec
    expected = spec.resized((spec.height + 1) // 2, (spec.width + 1) // 2)
    if (coarse.spec.shape, coarse.spec.dtype) != (expected.shape, expected.dtype):
        raise GraphError(f"the level after {spec} must be {expected}, not {coarse.spec}")
    pairs = zip(detail.channels, _doubled(coarse, spec.height, spec.width), strict=True)
    return computed(spec, [each.here + blurred for each, blurred in pairs])


@node
def laplacian_reconstruct(
    pyramid: Sequence[Stream], *, dtype: npt.DTypeLike | None = None, device: str | None = None
) -> Stream:
    """Rebuilds an image from the levels of its `laplacian_pyramid`, which you may have modified.

    The result is saturated to `dtype`. The default is uint8 for int16 levels, uint16 for int32 levels, and the levels'
    own type for floats.

    Accuracy: restores an integer image exactly, and a float32 image to within a millionth of its range.
    """
    if not isinstance(pyramid, Sequence) or not pyramid:
        raise GraphError(f"pyramid must be a sequence of streams, finest first, not {brief(pyramid)}")
    wanted = None if dtype is None else check.data_type(dtype, NUMBERS)
    operands = [planes(level, (*types("int16", "int32"), *FLOATS)) for level in pyramid]

    def result_type(level: DType) -> DType:
        usual = level if level.kind == "f" else np.dtype(f"u{level.itemsize // 2}")
        return usual if wanted is None else wanted

    def define(*levels: Tensor) -> Tensor:
        image = reduce(_with_detail, reversed(levels))
        return per_channel(image, lambda each: each.here, image.spec.typed(result_type(image.spec.dtype)))

    given = pyramid[0]._known.dtype
    return compute(
        define, *operands, gives=array_of(wanted if given is None else result_type(given)), device=device
    )
