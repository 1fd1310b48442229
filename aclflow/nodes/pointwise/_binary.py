"""Builds the nodes of binary element-wise operations, and decides the types in which they are computed.

The first operand is a stream. The second is a stream, a number, a number for each channel, or an array.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...graph.bounds import type_bounds
from ...graph.errors import GraphError, brief
from ...graph.params import Param
from ...graph.records import Array, DType, as_array
from ...graph.spec import Spec
from ...graph.stream import Known, Stream
from ...ir.arithmetic import clamp, equal, low_word, saturate, working_type
from ...ir.expr import DOUBLE, INT, LONG, Expr, convert, where
from ...ir.settings import current, is_wide_number, one_value, table
from ...ir.tensor import Tensor, computed
from ..build import checks as check
from ..build.construction import compute, like
from ..build.operands import NUMBERS, each_channel, matching, values
from ..build.overflow import OVERFLOWS, fit_to_type, precision

_SUMMABLE = tuple(dtype for dtype in NUMBERS if dtype != np.uint32)
_WIDEST_STEP = 1 << 17  # adding this to any 16-bit value saturates, so larger constants can be clamped to it


def array_of_numbers(name: str, value: object) -> Array:
    """Returns a copy of `value` as an array, so that the user cannot change it during a run."""
    array = as_array(value)
    if array.dtype.kind not in "biuf" or not array.size:
        raise GraphError(f"{name} must hold numbers, not {brief(value)}")
    return array


def saturated_array(array: Array, dtype: DType) -> Array:
    """Converts `array` to `dtype`. For an integer type, it rounds and saturates the values, and NaN becomes 0."""
    if dtype.kind == "f" or np.can_cast(array.dtype, dtype):
        return array.astype(dtype)
    limits = np.iinfo(dtype)
    top = min(limits.max, 2.0**63 - 1024)  # the last float64 that int64 holds
    rounded: Array = np.rint(np.nan_to_num(array.astype(np.float64))).clip(limits.min, top)
    return rounded.astype(dtype)


def _common_spec(first: Spec, second: Spec) -> Spec:
    """Returns the description of the result by NumPy's promotion, but with 64 bits only if an input has them."""
    common = np.result_type(first.dtype, second.dtype)
    if common.itemsize > max(first.dtype.itemsize, second.dtype.itemsize, 4):
        common = np.dtype(f"{common.kind}4")
    depth = max(first.bit_depth, second.bit_depth)
    return first.at_depth(depth) if common == np.uint16 else first.typed(common)


@dataclass(frozen=True)
class BinaryOperation:
    """An element-wise operation `combine(a, b)`, with its rules for types and overflow.

    With `fractions`, a constant `b` keeps its fraction beside an integer image. Otherwise it is rounded first.
    With `masks`, an image of one channel applies to every channel of the other operand.
    """

    combine: Callable[[Expr, Expr], Expr]
    overflow: str = "saturate"
    dtypes: Collection[DType] = _SUMMABLE
    fractions: bool = False
    masks: bool = False

    def of(self, a: Stream, b: object, device: str | None) -> Stream:
        """Creates the node for `a` and `b`, and returns its stream."""
        check.choice("overflow", self.overflow, OVERFLOWS)
        first = values(a, self.dtypes)
        if isinstance(b, Stream):
            second = values(b, self.dtypes)
            kind = b._known.kind if a._known.kind == "number" else a._known.kind
            return compute(self._streams, first, second, gives=Known(kind), device=device)
        setting = b if isinstance(b, Param) else array_of_numbers("b", b)
        if self.fractions or (a._known.dtype is not None and a._known.dtype.kind == "f"):
            check.takes_fractions(setting)
        may_change = a._known.kind != "array" and self._becomes_float(a._known.dtype, setting)
        gives = Known(a._known.kind) if may_change else like(a)
        return compute(self._constants, first, setting, gives=gives, device=device)

    def _beside(self, larger: Tensor, other: Tensor) -> list[Expr]:
        if self.masks and larger.spec.is_image and other.spec.shape == larger.spec.shape[:2]:
            return [other.channels[0].here] * len(larger.channels)
        return matching(larger, other)

    def _fitted(self, spec: Spec, p: Expr, q: Expr) -> Expr:
        return fit_to_type(self.combine(p, q), spec, self.overflow)

    def _result(self, spec: Spec, first: list[Expr], second: list[Expr]) -> Tensor:
        return computed(spec, [self._fitted(spec, p, q) for p, q in zip(first, second, strict=True)])

    def _with_number(self, spec: Spec, number: Expr, combine: Callable[[Expr], Expr]) -> Expr:
        """Applies `combine` to a 64-bit number that is combined with elements of `spec`.

        The number is narrowed to the width of the elements, which keeps the work on a 32-bit device. Integers
        stay exact beside a whole number of any size.
        """
        rough = convert(number, precision(spec.dtype))
        if spec.dtype.kind == "f" or (number.is_float and spec.dtype.itemsize < 4):
            return combine(rough)
        whole, working = saturate(number, LONG), working_type(spec.dtype)
        exact = combine(whole if working == LONG else low_word(whole, working))
        if number.is_float and self.fractions:
            return where(equal(number, whole), exact, combine(rough))
        return exact

    def _streams(self, first: Tensor, second: Tensor) -> Tensor:
        larger, other = sorted((first, second), key=lambda t: (not t.spec.shape, -len(t.channels)))
        spec = larger.spec
        if spec.shape and is_wide_number(other.spec):
            orders = [
                partial(self._fitted, spec, c.here)
                if larger is first
                else partial(self._fitted, spec, q=c.here)
                for c in larger.channels
            ]
            return computed(spec, [self._with_number(spec, one_value(other), each) for each in orders])
        if other.spec.shape or not spec.shape:
            spec = _common_spec(spec, other.spec)
        return self._result(spec, self._beside(larger, first), self._beside(larger, second))

    def _constant_type(self, dtype: DType, setting: object) -> DType:
        """Returns the type in which a constant is combined with pixels of `dtype`."""
        given = np.asarray(current(setting))
        may_have_fraction = isinstance(setting, Param) or (given != np.rint(given)).any()
        if dtype.kind == "f" or (self.fractions and may_have_fraction):
            return precision(dtype)
        if given.dtype == dtype and not isinstance(setting, Param):
            return dtype
        return INT if dtype.itemsize < 4 else dtype

    def _needs_64_bits(self, dtype: DType, setting: object) -> bool:
        """Returns whether `_constant_type` could lose digits of `setting` that matter to pixels of `dtype`."""
        if dtype.kind == "f" or (dtype.itemsize < 4 and not self.fractions):
            return False
        if isinstance(setting, Param):
            return dtype.itemsize == 4 or (dtype.itemsize > 4 and self.fractions)
        low, high = type_bounds(working_type(dtype))
        return bool(np.any((np.asarray(setting) < low) | (np.asarray(setting) > high)))

    def _becomes_float(self, dtype: DType | None, setting: object) -> bool:
        """Returns whether combining a single integer of `dtype` with `setting` gives a float.

        A Python integer, which is int64, gives a float with any float or param. An int32, such as a count, stays
        an integer and so stays on its device, unless `setting` has a fraction or is a param that scales it.
        """
        if dtype is None or dtype not in (INT, LONG) or DOUBLE not in self.dtypes:
            return False
        if isinstance(setting, Param):
            return dtype == LONG or self.fractions
        given = np.asarray(setting)
        return given.dtype.kind == "f" and (dtype == LONG or bool(np.any(given != np.rint(given))))

    def _as_float(self, whole: Tensor, setting: object) -> Tensor:
        """Combines a single integer with a number that may have a fraction, and gives float64.

        If that number is whole, the operation is done in integers, and only its result is rounded.
        """
        p = convert(one_value(whole), LONG)
        [rounded], [given] = (each_channel("b", setting, 1, dtype) for dtype in (LONG, DOUBLE))
        exact, rough = convert(self.combine(p, rounded), DOUBLE), self.combine(p, given)
        is_exact = equal(given, rounded) & (abs(rough) < 2.0**63) & (abs(given) < 2.0**63)
        return computed(whole.spec.typed(DOUBLE), [where(is_exact, exact, rough)])

    def _constants(self, first: Tensor, setting: object) -> Tensor:
        given = np.asarray(current(setting))
        if not first.spec.shape and self._becomes_float(first.spec.dtype, setting):
            return self._as_float(first, setting)
        spec, dtype = first.spec, self._constant_type(first.spec.dtype, setting)
        pixels = [channel.here for channel in first.channels]
        if self.overflow == "wrap" and isinstance(setting, np.ndarray) and setting.dtype.kind in "iu":
            setting = setting.astype(dtype)  # only its low bits matter
        if given.ndim > 1 or len(spec.shape) == 1 < given.size:
            others = self._beside(first, table(lambda v: saturated_array(np.asarray(v), dtype), setting))
        elif self._needs_64_bits(spec.dtype, setting):
            wide = DOUBLE if self.fractions else LONG
            pairs = zip(pixels, each_channel("b", setting, len(pixels), wide), strict=True)
            return computed(
                spec, [self._with_number(spec, q, partial(self._fitted, spec, p)) for p, q in pairs]
            )
        else:
            others = each_channel("b", setting, len(pixels), dtype)
        if spec.dtype.itemsize < 4 and dtype == INT and self.overflow == "saturate" and not self.fractions:
            others = [clamp(each, -_WIDEST_STEP, _WIDEST_STEP) for each in others]
        return self._result(spec, pixels, others)
