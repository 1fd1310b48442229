"""Pairs a stream with a second operand: a stream, a number, a number for each channel or an array."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from ...graph.arithmetic import clamp
from ...graph.errors import GraphError, brief
from ...graph.expr import INT, Expr
from ...graph.params import Param
from ...graph.records import Array, DType, as_array
from ...graph.settings import current, table
from ...graph.spec import Spec
from ...graph.stream import Known, Stream
from ...graph.tensor import Tensor, computed
from . import checks as check
from .build import compute, like
from .operands import NUMBERS, each_channel, matching, values
from .overflow import OVERFLOWS, fitted, precision

_SUMMABLE = tuple(dtype for dtype in NUMBERS if dtype != np.uint32)
_WIDEST_STEP = 1 << 17  # adding more than this to 16 bits saturates all the same


def array_of_numbers(name: str, value: object) -> Array:
    """A copy, which the user cannot change under a run."""
    array = as_array(value)
    if array.dtype.kind not in "biuf" or not array.size:
        raise GraphError(f"{name} must hold numbers, not {brief(value)}")
    return array


def saturated_array(array: Array, dtype: DType) -> Array:
    if dtype.kind == "f" or np.can_cast(array.dtype, dtype):
        return array.astype(dtype)
    limits = np.iinfo(dtype)
    top = min(limits.max, 2.0**63 - 1024)  # the last float64 that int64 holds
    rounded: Array = np.rint(np.nan_to_num(array.astype(np.float64))).clip(limits.min, top)
    return rounded.astype(dtype)


def _common_spec(first: Spec, second: Spec) -> Spec:
    """NumPy's promotion, without going to 64 bits unless an input has."""
    common = np.result_type(first.dtype, second.dtype)
    if common.itemsize > max(first.dtype.itemsize, second.dtype.itemsize, 4):
        common = np.dtype(f"{common.kind}4")
    depth = max(first.bit_depth, second.bit_depth)
    return first.at_depth(depth) if common == np.uint16 else first.typed(common)


@dataclass(frozen=True)
class Elementwise:
    """`fractions` keeps the fractions of a `b` that is no stream; `masks` lets one channel stand for all."""

    combine: Callable[[Expr, Expr], Expr]
    overflow: str = "saturate"
    dtypes: Collection[DType] = _SUMMABLE
    fractions: bool = False
    masks: bool = False

    def of(self, a: Stream, b: object, device: str | None) -> Stream:
        check.choice("overflow", self.overflow, OVERFLOWS)
        first = values(a, self.dtypes)
        if isinstance(b, Stream):
            second = values(b, self.dtypes)
            kind = b._known.kind if a._known.kind == "number" else a._known.kind
            return compute(self._streams, first, second, gives=Known(kind), device=device)
        setting = b if isinstance(b, Param) else array_of_numbers("b", b)
        return compute(self._constants, first, setting, gives=like(a), device=device)

    def _beside(self, larger: Tensor, other: Tensor) -> list[Expr]:
        if self.masks and larger.spec.is_image and other.spec.shape == larger.spec.shape[:2]:
            return [other.channels[0].here] * len(larger.channels)
        return matching(larger, other)

    def _result(self, spec: Spec, first: list[Expr], second: list[Expr]) -> Tensor:
        results = (self.combine(p, q) for p, q in zip(first, second, strict=True))
        return computed(spec, [fitted(result, spec, self.overflow) for result in results])

    def _streams(self, first: Tensor, second: Tensor) -> Tensor:
        larger, other = sorted((first, second), key=lambda t: (not t.spec.shape, -len(t.channels)))
        spec = larger.spec
        if other.spec.shape or not spec.shape:
            spec = _common_spec(spec, other.spec)
        return self._result(spec, self._beside(larger, first), self._beside(larger, second))

    def _constant_type(self, dtype: DType, setting: object) -> DType:
        """The type in which a constant meets pixels of `dtype`."""
        given = np.asarray(current(setting))
        may_have_fraction = isinstance(setting, Param) or (given != np.rint(given)).any()
        if dtype.kind == "f" or (self.fractions and may_have_fraction):
            return precision(dtype)
        if given.dtype == dtype and not isinstance(setting, Param):
            return dtype
        return INT if dtype.itemsize < 4 else dtype

    def _constants(self, first: Tensor, setting: object) -> Tensor:
        spec, dtype = first.spec, self._constant_type(first.spec.dtype, setting)
        if self.overflow == "wrap" and isinstance(setting, np.ndarray) and setting.dtype.kind in "iu":
            setting = setting.astype(dtype)  # only its low bits matter
        if np.ndim(current(setting)) > 1 or len(spec.shape) == 1 < np.size(current(setting)):
            others = self._beside(first, table(lambda v: saturated_array(np.asarray(v), dtype), setting))
        else:
            others = each_channel("b", setting, len(first.channels), dtype)
        if spec.dtype.itemsize < 4 and dtype == INT and self.overflow == "saturate" and not self.fractions:
            others = [clamp(each, -_WIDEST_STEP, _WIDEST_STEP) for each in others]
        return self._result(spec, [channel.here for channel in first.channels], others)
