"""Requantisation in integer arithmetic."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from ...graph.errors import GraphError, brief
from ...graph.records import Array
from ...graph.stream import Stream
from ...ir.expr import INT
from ...ir.network import Symbol, constant
from ...layers import fixed_point
from ...layers.fixed_point import MAX_SHIFT
from ...layers.formulas import add
from ...layers.shapes import along
from ..build import checks as check
from ..build.construction import node
from ..build.network import tensor
from ._arguments import Weights, converted, layer, signed

_TYPES = tuple(map(np.dtype, ("uint8", "int8", "uint16", "int16")))
_MODES = {
    "fixed_point": fixed_point.fixed_point_multiply,
    "scale": fixed_point.rounding_scale,
    "scale_floor": fixed_point.flooring_scale,
}
_LARGEST_SCALE = 2.0**30


def _fixed_numbers(name: str, value: npt.ArrayLike, kinds: str, low: float, high: float) -> Array:
    found = tensor(name, value, exact=True)
    array = found.value if isinstance(found, Symbol) else None
    if array is None or array.dtype.kind not in kinds or not ((array >= low) & (array <= high)).all():
        what = "numbers" if "f" in kinds else "whole numbers"
        raise GraphError(
            f"{name}={brief(value)} is not valid; use fixed {what} from {low:,.0f} to {high:,.0f}"
        )
    return array


@node
def requantize(
    s: Stream,
    scale: npt.ArrayLike | None = None,
    zero_point: int = 0,
    *,
    multiplier: npt.ArrayLike | None = None,
    shift: npt.ArrayLike | None = None,
    bias: Weights | None = None,
    mode: str = "fixed_point",
    dtype: npt.DTypeLike = "uint8",
    low: int | None = None,
    high: int | None = None,
    axis: int = 1,
    device: str | None = None,
) -> Stream:
    """Rescales int32 sums to an 8-bit or 16-bit type, using only integer arithmetic.

    The result is `(s + bias) * scale + zero_point`, saturated to `dtype`. `low` and `high` narrow its range further, as
    a ReLU does. Pass either `scale`, or an integer `multiplier` and a right `shift`. Each of these three, and `bias`,
    is a single number or has one value for each index along `axis`.

    `mode` says how `multiplier` and `shift` are applied:

    - `"fixed_point"` multiplies by `multiplier / 2**31` and rounds, and then divides by `2**shift` and rounds again. A
      negative `shift` is a saturating left shift before the multiplication. `scale` is converted to this form.
    - `"scale"` multiplies by `multiplier` in 32 bits, which wrap around, and then divides by `2**shift` and rounds.
    - `"scale_floor"` is the same as `"scale"`, but rounds down.

    Accuracy: exact on every device. The first two modes match gemmlowp's output stages
    `ScaleInt32ByFixedPointAndExponent` and `QuantizeDownInt32ToUint8Scale` bit for bit.
    """
    chosen, axis = check.data_type(dtype, _TYPES), signed("axis", axis)
    formula, is_fixed_point = _MODES[check.choice("mode", mode, _MODES)], mode == "fixed_point"
    least, most = np.iinfo(chosen.name).min, np.iinfo(chosen.name).max
    zero_point = check.fixed("zero_point", zero_point, least, most)
    low = least if low is None else check.fixed("low", low, least, most)
    high = most if high is None else check.fixed("high", high, low, most)
    if scale is not None and multiplier is None and shift is None and is_fixed_point:
        factors = fixed_point.multiplier_and_shift(_fixed_numbers("scale", scale, "iuf", 0, _LARGEST_SCALE))
    elif scale is None and multiplier is not None:
        factors = (
            _fixed_numbers("multiplier", multiplier, "iu", 0, np.iinfo(np.int32).max),
            _fixed_numbers(
                "shift", 0 if shift is None else shift, "iu", -MAX_SHIFT * is_fixed_point, MAX_SHIFT
            ),
        )
    else:
        raise GraphError("give either scale, with mode='fixed_point', or else multiplier and shift")
    names = ("multiplier", "shift") if scale is None else ("scale", "scale")
    numbers = [constant(each, INT) for each in factors]
    limits = [constant(each, INT) for each in (zero_point, low, high)]

    def define(x: Symbol, bias: Symbol | None = None) -> Symbol:
        bias = converted(bias, INT, "bias") if bias and bias.value is not None else bias
        if wrong := [each for each in (x, bias) if each and each.dtype != INT]:
            raise GraphError(f"it takes int32, not {wrong[0]}; convert that with nn.cast")
        sums = x if bias is None else add(x, along(bias, x, axis, "bias"))
        scaled = formula(
            sums, *(along(each, x, axis, name) for each, name in zip(numbers, names, strict=True))
        )
        return fixed_point.offset_within(scaled, *limits, dtype=chosen)

    return layer(define, s, "integers", device, ["bias"], bias=bias)
