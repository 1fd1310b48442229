"""Conversions between floats and quantized integers, where `real = scale * (integer - zero_point)`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from ..graph.errors import GraphError
from ..ir.arithmetic import clamp
from ..ir.expr import Expr
from ..ir.network import Symbol, constant, counting
from . import formulas as f
from .gathering import gather
from .pointwise import elementwise
from .shapes import along, axis_of


class Quantized(NamedTuple):
    """The integers from which a tensor was computed as `scale * (values - zero)`, where either may be absent.

    A device with 8-bit products multiplies the integers in place of that tensor.
    """

    values: Symbol
    zero: Symbol | None
    scale: Symbol | None

    def stands_for(self, real: Symbol) -> Symbol:
        """Records that `real` is this, and returns it."""
        real.derived[Quantized] = self
        return real

    @staticmethod
    def behind(real: Symbol) -> Quantized | None:
        found = real.derived.get(Quantized)
        return found if isinstance(found, Quantized) else None


def _lined_up(values: Symbol, x: Symbol, axis: int, block: int, name: str) -> Symbol:
    """Returns scales or zero points shaped to broadcast against `x`. Each is repeated over its `block`, if any."""
    if not block or values.size == 1:
        return along(values, x, axis, name)
    axis = axis_of(x, axis)
    shape = (*x.shape[:axis], -(-x.shape[axis] // block), *x.shape[axis + 1 :])
    if values.shape != shape:
        raise GraphError(f"{name} has shape {values.shape}, but blocks of {block} in {x} need {shape}")
    return gather(values, constant(counting(x.shape[axis]) // block, np.int32), axis)


def saturated(x: Symbol, dtype: npt.DTypeLike, offset: Symbol | None = None) -> Symbol:
    """Returns the floats `x` rounded with ties to even, plus `offset`, and clamped to the integer type `dtype`."""
    limits = np.iinfo(np.dtype(dtype).name)
    whole = f.rint(x) if offset is None else f.add(f.rint(x), f.as_type(offset, np.float32))
    highest = np.nextafter(np.float32(limits.max + 1), np.float32(0))
    return _saturate(whole, f.number(limits.min), f.number(float(highest)), dtype=dtype)


@elementwise(name="saturate")
def _saturate(x: Expr, low: Expr, high: Expr) -> Expr:
    return clamp(x, low, high)


def quantize(x: Symbol, scale: Symbol, zero_point: Symbol, axis: int = 1, block: int = 0) -> Symbol:
    """Returns `x` quantized to the type of `zero_point`.

    `scale` and `zero_point` each have one value, or one for each index along `axis`, or one for each `block` of
    indices along it.
    """
    scale = f.as_type(_lined_up(scale, x, axis, block, "scale"), np.float32)
    offset = _lined_up(zero_point, x, axis, block, "zero_point")
    return saturated(f.divide(f.as_type(x, np.float32), scale), zero_point.dtype, offset)


def dequantize(x: Symbol, scale: Symbol, zero_point: Symbol, axis: int = 1, block: int = 0) -> Symbol:
    """Returns the real values of `x`, in the type of `scale`. The arguments are as for `quantize`."""
    zero, factor = (
        _lined_up(zero_point, x, axis, block, "zero_point"),
        _lined_up(scale, x, axis, block, "scale"),
    )
    steps = f.subtract(f.as_type(x, np.float32), f.as_type(zero, np.float32))
    return Quantized(x, zero, factor).stands_for(f.multiply(steps, factor, dtype=scale.dtype))
