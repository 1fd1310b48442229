"""Traces the definition of an element-wise layer for the types in which NumPy or a device computes.

NumPy has all the types of ONNX. A device computes every float in float32 and every integer in 32 bits, and its
kernels pass each value as a `float` or an `int`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from ..compiler.render.numpy_code import Evaluator, narrowed
from ..graph.bounds import type_bounds
from ..graph.records import Array, DType
from ..ir.arithmetic import HALF, half_bits, half_value, working_type, wrap_around
from ..ir.expr import BOOL, DOUBLE, FLOAT, INT, UINT, ULONG, Expr, convert, variable
from ..ir.math_library import float_bits

Definition: TypeAlias = Callable[..., Expr]
_CACHED_TRACES = 1024


@lru_cache(_CACHED_TRACES)
def numpy_expression(define: Definition, types: tuple[DType, ...]) -> Expr:
    """Returns the expression for operands stored as `types`. Its variables are named by their positions."""
    operands = [
        variable(position, dtype if dtype in (BOOL, ULONG) else working_type(dtype), type_bounds(dtype))
        for position, dtype in enumerate(types)
    ]
    if any(each.is_float for each in operands):  # as in NumPy, float32 is too narrow for a 32-bit integer
        operands = [
            convert(each, DOUBLE) if dtype in (INT, UINT) else each
            for each, dtype in zip(operands, types, strict=True)
        ]
    return define(*operands)


@lru_cache(_CACHED_TRACES)
def numpy_function(
    define: Definition, types: tuple[DType, ...], dtype: DType
) -> Callable[[Sequence[Array]], Array]:
    """Returns the function that computes `define` on arrays of `types`. The caller converts its result to `dtype`."""
    evaluator = Evaluator([narrowed(numpy_expression(define, types), dtype)])

    def evaluate(arrays: Sequence[Array]) -> Array:
        def read(expr: Expr) -> Array:
            array: Array = arrays[expr.value]
            return array.astype(FLOAT) if array.dtype == HALF else array

        return np.asarray(evaluator(read)[0])

    return evaluate


def kernel_type(dtype: DType) -> DType:
    """Returns the type in which kernels pass an element that is stored as `dtype`."""
    return FLOAT if dtype.kind == "f" else INT


def device_operand(name: str, dtype: DType) -> Expr:
    """Returns the value of the kernel's variable `name`, which holds an element that was stored as `dtype`."""
    passed = variable(name, kernel_type(dtype), type_bounds(dtype))
    return convert(passed, dtype) if dtype in (BOOL, UINT) else passed


def device_result(value: Expr, types: Sequence[DType], dtype: DType) -> Expr:
    """Converts the result of an operation on operands of `types` to `dtype`, as NumPy's `astype` does."""
    if dtype == BOOL:  # the bits show a subnormal float, which a device may take to equal zero
        return convert(float_bits(value) & 0x7FFFFFFF if value.is_float else value, BOOL)
    if dtype == HALF and HALF not in types:  # arithmetic on float16 is rounded only when it is stored
        return half_value(half_bits(value))
    if dtype.kind == "f" or dtype == UINT:
        return convert(value, FLOAT if dtype.kind == "f" else UINT)
    return wrap_around(convert(value, INT), dtype if dtype.itemsize < 4 else INT)
