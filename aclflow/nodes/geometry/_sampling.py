"""Samples an image at fractional positions, which is the last step of every warp."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...graph.limits import MAX_SIDE
from ...graph.spec import Spec
from ...ir.arithmetic import HALF, as_float, clamp, equal, half_value, maximum, minimum, total
from ...ir.borders import Border
from ...ir.expr import FLOAT, INT, Expr, convert, function, uniform, where, wrap
from ...ir.tensor import Channel, Tensor, per_channel
from ..build import checks as check
from ..build.borders import BorderOptions
from ..build.construction import StreamOperand
from ..build.operands import ANY, PIXELS, planes

_TYPES = {"bilinear": PIXELS, "nearest": ANY}


@dataclass(frozen=True)
class Sampler:
    """The `method=`, `border=` and `value=` arguments of a warp, which say how it reads its source."""

    method: str
    borders: BorderOptions

    def __post_init__(self) -> None:
        check.choice("method", self.method, _TYPES)

    def operand(self, s: object) -> StreamOperand:
        """Returns the operand for the source image. The types that it accepts depend on the method."""
        return planes(s, _TYPES[self.method])

    def read(self, source: Tensor, y: Expr, x: Expr, spec: Spec, *, ties_up: bool = False) -> Tensor:
        """Returns a tensor of `spec` that holds `source` sampled at (y, x), which may be any floats, even NaN.

        The nearest pixel is chosen by rounding halves to even, or upward with `ties_up`.
        """
        border = self.borders.for_tensor(source)
        if self.method == "bilinear":
            return _bilinear(source, y, x, border, spec)
        if not ties_up:
            y, x = function("rint", y), function("rint", x)
        return _nearest(source, y, x, border, spec)


def _reflected(place: Expr, size: int) -> Expr:
    period = 2.0 * max(size - 1, 1)
    return abs(place - function("rint", place * uniform(1 / period)) * uniform(period))


def _limited(place: Expr, last: float) -> Expr:
    """Clamps a position to the range from 0 to `last`. A NaN gives 0."""
    return clamp(place, 0.0, uniform(float(last)))


def _floor(place: Expr) -> Expr:
    return convert(place, INT, (0, MAX_SIDE))


def _outside(border: Border, channel: Channel) -> Expr:
    value = border.values[channel.number]
    return half_value(value) if channel.plane.dtype == HALF else value


def _nearest(source: Tensor, y: Expr, x: Expr, border: Border, spec: Spec) -> Tensor:
    indices, within = [], wrap(True)
    for place, size in ((y, source.spec.height), (x, source.spec.width)):
        shifted = (_reflected(place, size) if border.mode == "reflect" else place) + 0.5
        inside = _limited(shifted, np.nextafter(np.float32(size), 0, dtype=FLOAT))
        indices.append(_floor(inside))
        within &= equal(inside, shifted)

    def pick(channel: Channel) -> Expr:
        value = channel.at(*indices)
        return where(within, value, _outside(border, channel)) if border.values else value

    return per_channel(source, pick, spec)


class _AxisTaps(NamedTuple):
    """The pixels on either side of a position along one axis, with their weights.

    `cover` is the sum of those weights. The rest of the weight goes to a constant border.
    """

    taps: list[tuple[Expr, Expr]]
    cover: Expr


def _axis_taps(place: Expr, size: int, border: Border) -> _AxisTaps:
    """Returns the taps for a position. They are always neighbours inside the image, so one read can fetch both."""
    if border.mode == "reflect":
        place = _reflected(place, size)
    if not border.values:
        place = _limited(place, size - 1)
    first = _floor(_limited(place, max(size - 2, 0)))
    past = place - convert(first, FLOAT)
    if border.values:
        weights = [maximum(1 - abs(past), 0.0), maximum(minimum(past, 2 - past), 0.0)]
        cover = clamp(minimum(place + 1, uniform(float(size)) - place), 0.0, 1.0)
    else:
        weights, cover = [1 - past, past], wrap(1.0)
    return _AxisTaps([(first + step, weights[step]) for step in range(min(size, 2))], cover)


def _bilinear(source: Tensor, y: Expr, x: Expr, border: Border, spec: Spec) -> Tensor:
    down, across = _axis_taps(y, source.spec.height, border), _axis_taps(x, source.spec.width, border)

    def weigh(value: Expr, weight: Expr) -> Expr:
        product = as_float(value) * weight
        # An infinity or NaN must not spread to where it has no weight.
        return where(weight > 0, product, 0.0) if source.spec.dtype.kind == "f" else product

    def blend(channel: Channel) -> Expr:
        inner = total(
            weigh(total(weigh(channel.at(row, column), part) for column, part in across.taps), share)
            for row, share in down.taps
        )
        if not border.values or _outside(border, channel).value == 0:
            return inner
        return inner + weigh(_outside(border, channel), 1 - down.cover * across.cover)

    return per_channel(source, blend, spec)
