"""Layers with weights."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import numpy.typing as npt

from ...graph.errors import GraphError, brief
from ...graph.stream import Stream
from ...ir.expr import INT, LONG
from ...ir.intervals import Interval
from ...ir.network import Shape, Symbol
from ...layers import convolution as convolutions
from ...layers import convolution_phases, convolution_variants, integer_products
from ...layers import matmul as products
from ...layers.formulas import as_type
from ...layers.shapes import Reshape
from ...layers.weighted_sum import is_narrow, sum_type
from ..build import checks as check
from ..build.construction import node
from ..build.network import network, tensor
from ._arguments import Sides, Weights, converted, each_axis, holding, sides


class _Window:
    """The checked arguments of a convolution."""

    def __init__(self, stride: Sides, padding: Sides | str, dilation: Sides) -> None:
        self.stride, self.dilation = sides("stride", stride, 1), sides("dilation", dilation, 1)
        self.same = isinstance(padding, str) and check.choice("padding", padding, ("same", "valid")) == "same"
        self.padding = (0,) if isinstance(padding, str) else sides("padding", padding, 0)

    def settings(self, x: Symbol, window: Shape, *, transposed: bool = False) -> dict[str, Any]:
        strides, dilations = each_axis("stride", self.stride, x), each_axis("dilation", self.dilation, x)
        if self.same:
            spare = [
                (taps - 1) * dilation + 1 - (stride if transposed else (side - 1) % stride + 1)
                for side, taps, stride, dilation in zip(x.shape[2:], window, strides, dilations, strict=False)
            ]
            spare = spare if transposed else [max(0, each) for each in spare]
            pads = (*(max(0, each) // 2 for each in spare), *(each - max(0, each) // 2 for each in spare))
        elif len(self.padding) == 2 * (x.ndim - 2):
            pads = self.padding
        else:
            pads = 2 * each_axis("padding", self.padding, x)
        return {"strides": strides, "pads": pads, "dilations": dilations}


def _like(x: Symbol, other: Symbol, *, bias: bool = False) -> Symbol:
    """A constant takes the type of the stream that it meets, but int8 and uint8 may be mixed."""
    if (
        other.value is None
        or x.value is not None
        or (not bias and is_narrow(x.dtype) and is_narrow(other.dtype))
    ):
        return other
    return converted(other, sum_type(x.dtype), "bias") if bias else converted(other, x.dtype, "weights")


def _typed(
    terms: int, x: Symbol, weights: Symbol, bias: Symbol | None = None
) -> tuple[Symbol, Symbol, Symbol | None]:
    """Return the operands of sums of this many products. They become int64 if int32 sums could overflow."""
    weights = _like(x, weights)
    if is_narrow(x.dtype) and is_narrow(weights.dtype):
        sums = Interval.of_type(x.dtype).times(Interval.of_type(weights.dtype)).sums(terms)
        if not Interval.of_type(INT).holds(sums):
            x, weights = as_type(x, LONG), as_type(weights, LONG)
            bias = as_type(bias, LONG) if bias and bias.dtype == INT else bias
    return x, weights, bias and _like(x, bias, bias=True)


def _operands(s: Stream, weights: Weights, bias: Weights | None) -> list[object]:
    return [check.stream(s), tensor("weights", weights), *([] if bias is None else [tensor("bias", bias)])]


@node
def convolution(
    s: Stream,
    weights: Weights,
    bias: Weights | None = None,
    *,
    stride: Sides = 1,
    padding: Sides | str = 0,
    dilation: Sides = 1,
    groups: int = 1,
    method: str = "auto",
    device: str | None = None,
) -> Stream:
    """Correlates `s`, of shape `(N, C, H, W)`, with `weights` of shape `(filters, C / groups, height, width)`.

    Tensors with one or three spatial axes also work. Arithmetic and activations that follow the convolution run in the
    same kernel. Integers are summed as in `matmul`.

    - `padding` adds zeros. It is one number, one number per axis, the starts of all axes followed by their ends, or
      `"same"`.
    - `groups=C` makes a depthwise convolution.
    - `method` is `"direct"`, `"gemm"`, `"winograd"` (for 3x3) or `"auto"`, which chooses by the shape and the batch
      size. The methods round differently, by about 1e-5 of the largest output. Winograd spreads a NaN or an infinity
      over blocks of 4x4 outputs.
    """
    window, groups = _Window(stride, padding, dilation), check.fixed("groups", groups)
    check.choice("method", method, convolutions.METHODS)

    def define(x: Symbol, *rest: Symbol) -> Symbol:
        terms = math.prod(rest[0].shape[1:])
        return convolutions.convolution(
            *_typed(terms, x, *rest), groups=groups, method=method, **window.settings(x, rest[0].shape[2:])
        )

    return network(define, *_operands(s, weights, bias), device=device)


@node
def transposed_convolution(
    s: Stream,
    weights: Weights,
    bias: Weights | None = None,
    *,
    stride: Sides = 1,
    padding: Sides | str = 0,
    output_padding: Sides = 0,
    dilation: Sides = 1,
    groups: int = 1,
    method: str = "auto",
    device: str | None = None,
) -> Stream:
    """Computes a transposed convolution (a deconvolution), which enlarges `s` by `stride`.

    `weights` has the shape `(C, filters / groups, height, width)`. `padding` is removed from the result, and
    `output_padding` is added to the end of each axis. With `padding="same"`, the length of each axis is multiplied by
    its stride. The other arguments are the same as for `convolution`.

    No zeros are inserted into the input. Instead, outputs that are one stride apart are computed together, as an
    ordinary convolution with the weights that affect them. `method` applies to those convolutions.
    """
    window, groups = _Window(stride, padding, dilation), check.fixed("groups", groups)
    check.choice("method", method, convolutions.METHODS)
    extra = sides("output_padding", output_padding, 0)

    def define(x: Symbol, *rest: Symbol) -> Symbol:
        terms = math.prod(rest[0].shape[:1] + rest[0].shape[2:]) // groups
        return convolution_phases.transposed_convolution(
            *_typed(terms, x, *rest),
            output_padding=each_axis("output_padding", extra, x),
            groups=groups,
            method=method,
            **window.settings(x, rest[0].shape[2:], transposed=True),
        )

    return network(define, *_operands(s, weights, bias), device=device)


@node
def fft_convolution(
    s: Stream,
    weights: Weights,
    bias: Weights | None = None,
    *,
    stride: Sides = 1,
    padding: Sides | str = 0,
    dilation: Sides = 1,
    groups: int = 1,
    device: str | None = None,
) -> Stream:
    """Computes the `convolution` of floats as a product of Fourier transforms.

    Its running time does not depend on the window size, so it suits windows of about 15x15 and larger. A stride saves
    no time. It stores a spectrum for each pair of filter and channel, and each spectrum is about as large as one
    channel of `s`.

    The other arguments are the same as for `convolution`.

    Accuracy: within 1e-5 of the largest output. A NaN or an infinity spreads to all outputs of its image and group.
    """
    window, groups = _Window(stride, padding, dilation), check.fixed("groups", groups)

    def define(x: Symbol, *rest: Symbol) -> Symbol:
        operands = (holding(_like(x, each), "floats") for each in (x, *rest))
        return convolution_variants.fft_convolution(
            *operands, groups=groups, **window.settings(x, rest[0].shape[2:])
        )

    return network(define, *_operands(s, weights, bias), device=device)


@node
def locally_connected(
    s: Stream,
    weights: Weights,
    bias: Weights | None = None,
    *,
    stride: Sides = 1,
    padding: Sides | str = 0,
    dilation: Sides = 1,
    device: str | None = None,
) -> Stream:
    """Computes a `convolution` in which each position of the result has its own filters.

    For a result of shape `(N, filters, rows, columns)`, `weights` has the shape
    `(rows, columns, filters, C, height, width)`, and `bias` has the shape `(filters, rows, columns)` or `(filters,)`.
    Tensors with one or three spatial axes also work.

    The other arguments are the same as for `convolution`.
    """
    window = _Window(stride, padding, dilation)

    def define(x: Symbol, w: Symbol, *rest: Symbol) -> Symbol:
        if x.ndim < 3 or w.ndim != 2 * x.ndim - 2:
            raise GraphError(
                "it takes an input (N, C, H, W) and weights (rows, columns, filters, C, height, width), "
                f"not shapes {x.shape} and {w.shape}"
            )
        operands = _typed(math.prod(w.shape[x.ndim - 1 :]), x, w, *rest)
        return convolution_variants.locally_connected(*operands, **window.settings(x, w.shape[x.ndim :]))

    return network(define, *_operands(s, weights, bias), device=device)


@node
def quantized_convolution(
    s: Stream,
    weights: Weights,
    bias: Weights | None = None,
    *,
    scales: tuple[float, npt.ArrayLike, float],
    zero_points: tuple[int, npt.ArrayLike, int] = (0, 0, 0),
    stride: Sides = 1,
    padding: Sides | str = 0,
    dilation: Sides = 1,
    groups: int = 1,
    device: str | None = None,
) -> Stream:
    """Computes the `convolution` of 8-bit tensors, and quantises the result to the type of `s`.

    `scales` and `zero_points` each have three entries: for `s`, for `weights` and for the result. The entry for
    `weights` is a single value or one per filter. `bias` contains integers, in units of the product of the first two
    scales.

    The other arguments are the same as for `convolution`.
    """
    window, groups = _Window(stride, padding, dilation), check.fixed("groups", groups)
    steps, zeros = _three("scales", scales), _three("zero_points", zero_points)

    def define(x: Symbol, w: Symbol, b: Symbol | None = None) -> Symbol:
        x_zero, w_zero, y_zero = map(converted, zeros, (x.dtype, w.dtype, x.dtype), ["zero_points"] * 3)
        operands = x, steps[0], x_zero, w, steps[1], w_zero, steps[2], y_zero
        b = converted(b, np.dtype(np.int32), "bias") if b is not None and b.value is not None else b
        return integer_products.quantized_convolution(
            *operands, b, groups=groups, **window.settings(x, w.shape[2:])
        )

    if not all(each.value is not None and (each.value > 0).all() for each in steps):
        raise GraphError(f"scales={brief(scales)} is not valid; use numbers above 0")
    return network(define, *_operands(s, weights, bias), device=device)


def _three(name: str, values: object) -> list[Symbol]:
    found = [tensor(name, each) for each in values] if isinstance(values, list | tuple) else []
    if len(found) != 3 or len(constants := [each for each in found if isinstance(each, Symbol)]) != 3:
        raise GraphError(
            f"{name}={brief(values)} is not valid; give those of the input, the weights and the result"
        )
    return constants


@node
def fully_connected(
    s: Stream, weights: Weights, bias: Weights | None = None, *, device: str | None = None
) -> Stream:
    """Computes `s @ weights.T + bias`, where `weights` has the shape `(outputs, inputs)`.

    If the length of the last axis of `s` is not `inputs`, all axes of `s` except the first are flattened.
    """

    def define(x: Symbol, w: Symbol, *rest: Symbol) -> Symbol:
        if w.ndim != 2:
            raise GraphError(f"weights must have shape (outputs, inputs), not {w.shape}")
        if x.shape[-1:] != w.shape[1:]:
            if x.ndim < 2 or x.size != x.shape[0] * w.shape[1]:
                raise GraphError(f"weights of shape {w.shape} take {w.shape[1]} inputs, not shape {x.shape}")
            x = Reshape((x.shape[0], w.shape[1]))(x)
        return products.matmul(*_typed(w.shape[1], x, w, *rest), transpose_b=True)

    return network(define, *_operands(s, weights, bias), device=device)


@node
def matmul(a: Weights, b: Weights, *, device: str | None = None) -> Stream:
    """Computes `a @ b`, as in NumPy. Either operand may be an array.

    Sums of 8-bit or 16-bit integers are exact. The result is int32 if every possible sum fits, which is true for up to
    33,025 products of 8-bit values. Otherwise it is int64.
    """

    def define(x: Symbol, y: Symbol) -> Symbol:
        return products.matmul(*_typed(math.prod(x.shape[-1:]), _like(y, x), y))

    return network(define, tensor("a", a), tensor("b", b), device=device)
