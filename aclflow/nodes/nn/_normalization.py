"""Normalisation and quantisation."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from ...graph.errors import GraphError
from ...graph.stream import Stream
from ...ir.network import Symbol
from ...layers import formulas as f
from ...layers import normalization as norm
from ...layers import quantization
from ...layers.shapes import along, axis_of
from ..build import checks as check
from ..build.construction import node
from ._arguments import Weights, converted, layer, real, signed

_OPTIONAL = "scale", "bias"
_REGIONS = {"channels": (1, 1), "width": (-1, -1), "picture": (-2, -1)}
_QUANTIZED = list(map(np.dtype, ["uint8", "int8", "uint16", "int16"]))


def _floats(values: Symbol) -> Symbol:
    return values if values.dtype.kind == "f" else f.as_type(values, np.float32)


def _by_channel(x: Symbol, given: dict[str, Symbol]) -> dict[str, Symbol]:
    return {name: along(_floats(each), x, 1, name) for name, each in given.items()}


def _scaled(x: Symbol, given: dict[str, Symbol]) -> Symbol:
    scale, bias = (_floats(given[name]) if name in given else None for name in ("scale", "bias"))
    return norm.scaled(x, scale, bias)


@node
def batch_norm(
    s: Stream,
    mean: Weights,
    variance: Weights,
    scale: Weights | None = None,
    bias: Weights | None = None,
    *,
    epsilon: float = 1e-5,
    device: str | None = None,
) -> Stream:
    """Computes `(s - mean) / sqrt(variance + epsilon) * scale + bias`, with per-channel values for all four operands.

    If all four are arrays, the layer is folded into the weights of a convolution that precedes it.
    """
    epsilon = real("epsilon", epsilon, 0)

    def define(x: Symbol, **given: Symbol) -> Symbol:
        each = {"scale": f.number(1), "bias": f.number(0), **_by_channel(x, given)}
        return norm.batch_norm(x, epsilon=epsilon, **each)

    return layer(define, s, "floats", device, _OPTIONAL, mean=mean, variance=variance, scale=scale, bias=bias)


@node
def normalize_planes(s: Stream, mean: Weights, std: Weights, *, device: str | None = None) -> Stream:
    """Computes `(s - mean) / std` with per-channel values, as for planar YUV. Integers are converted to float32."""

    def define(x: Symbol, **given: Symbol) -> Symbol:
        each = _by_channel(x, given)
        return f.divide(f.subtract(_floats(x), each["mean"]), each["std"])

    return layer(define, s, "numbers", device, mean=mean, std=std)


def _group_norm(
    s: Stream, groups: int | None, epsilon: float, device: str | None, **weights: Weights | None
) -> Stream:
    epsilon = real("epsilon", epsilon, 0)

    def define(x: Symbol, **given: Symbol) -> Symbol:
        return _scaled(
            norm.standardize_groups(x, groups or x.shape[axis_of(x, 1)], epsilon), _by_channel(x, given)
        )

    return layer(define, s, "floats", device, _OPTIONAL, **weights)


@node
def instance_norm(
    s: Stream,
    scale: Weights | None = None,
    bias: Weights | None = None,
    *,
    epsilon: float = 1e-5,
    device: str | None = None,
) -> Stream:
    """Normalises each channel of each item to mean 0 and variance 1, and then applies its `scale` and `bias`."""
    return _group_norm(s, None, epsilon, device, scale=scale, bias=bias)


@node
def group_norm(
    s: Stream,
    groups: int,
    scale: Weights | None = None,
    bias: Weights | None = None,
    *,
    epsilon: float = 1e-5,
    device: str | None = None,
) -> Stream:
    """Works like `instance_norm`, with one mean and variance for each of `groups` groups of consecutive channels."""
    return _group_norm(s, check.fixed("groups", groups), epsilon, device, scale=scale, bias=bias)


@node
def layer_norm(
    s: Stream,
    scale: Weights | None = None,
    bias: Weights | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    device: str | None = None,
) -> Stream:
    """Normalises `s` to mean 0 and variance 1 over `axis` and all later axes, and then applies `scale` and `bias`."""
    axis, epsilon = signed("axis", axis), real("epsilon", epsilon, 0)

    def define(x: Symbol, **given: Symbol) -> Symbol:
        return _scaled(norm.normalize(x, "standardize", axis, -1, epsilon), given)

    return layer(define, s, "floats", device, _OPTIONAL, scale=scale, bias=bias)


@node
def l2_normalize(s: Stream, *, axis: int = 1, epsilon: float = 1e-12, device: str | None = None) -> Stream:
    """Divides `s` by its Euclidean length along `axis`, or by `epsilon` if that is larger."""
    axis, epsilon = signed("axis", axis), real("epsilon", epsilon, 0)
    return layer(lambda x: norm.unit_length(x, "l2", axis, epsilon), s, "floats", device)


@node
def local_response_norm(
    s: Stream,
    size: int,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
    across: str = "channels",
    device: str | None = None,
) -> Stream:
    """Computes `s / (bias + alpha * mean(s ** 2)) ** beta`, where the mean is taken over `size` neighbours.

    `across` says where the neighbours are: along the `"channels"`, along the `"width"`, or in a square of the
    `"picture"`. Neighbours outside the tensor count as zeros.
    """
    first, last = _REGIONS[check.choice("across", across, _REGIONS)]
    settings = check.fixed("size", size), real("alpha", alpha), real("beta", beta), real("bias", bias)
    return layer(lambda x: norm.local_response_norm(x, first, last, *settings), s, "floats", device)


def _steps(scale: Symbol) -> Symbol:
    if scale.value is not None and not (np.isfinite(scale.value) & (scale.value > 0)).all():
        raise GraphError("scale must be numbers above 0")
    return _floats(scale)


@node
def quantize(
    s: Stream,
    scale: Weights,
    zero_point: Weights = 0,
    *,
    dtype: npt.DTypeLike = "uint8",
    axis: int = 1,
    device: str | None = None,
) -> Stream:
    """Computes `round(s / scale) + zero_point`, saturated to an 8-bit or 16-bit integer type. Halves round to even.

    `scale` and `zero_point` are each a single number, or have one value for each index along `axis`.
    """
    chosen, axis = check.data_type(dtype, _QUANTIZED), signed("axis", axis)

    def define(x: Symbol, scale: Symbol, zero_point: Symbol) -> Symbol:
        zero = (
            f.as_type(zero_point, chosen)
            if zero_point.value is None
            else converted(zero_point, chosen, "zero_point")
        )
        return quantization.quantize(x, _steps(scale), zero, axis)

    return layer(define, s, "numbers", device, scale=scale, zero_point=zero_point)


@node
def dequantize(
    s: Stream, scale: Weights, zero_point: Weights = 0, *, axis: int = 1, device: str | None = None
) -> Stream:
    """Computes `(s - zero_point) * scale` as floats. This is the reverse of `quantize`."""
    axis = signed("axis", axis)

    def define(x: Symbol, scale: Symbol, zero_point: Symbol) -> Symbol:
        return quantization.dequantize(x, _steps(scale), zero_point, axis)

    return layer(define, s, "integers", device, scale=scale, zero_point=zero_point)
