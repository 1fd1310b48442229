"""Activation functions."""

from __future__ import annotations

from collections.abc import Callable

from ...graph.stream import Stream
from ...ir.network import Symbol
from ...layers import activations, formulas
from ...layers.normalization import normalize
from ...layers.shapes import along
from ..build.construction import node
from ._arguments import Weights, layer, real, signed
from ._elementwise import unary

_AS_USUAL = "Applies the activation function of the same name, as PyTorch defines it."
_SELU = formulas.number(1.6732632), formulas.number(1.050701)

relu = unary("relu", formulas.relu, "numbers", _AS_USUAL)
sigmoid = unary("sigmoid", formulas.sigmoid, "floats", _AS_USUAL)
tanh = unary("tanh", formulas.tanh, "floats", _AS_USUAL)
silu = unary("silu", activations.silu, "floats", _AS_USUAL)
hard_swish = unary("hard_swish", activations.hard_swish, "floats", _AS_USUAL)
mish = unary("mish", activations.mish, "floats", _AS_USUAL)
selu = unary("selu", lambda x: activations.selu(x, *_SELU), "floats", _AS_USUAL)
softplus = unary("softplus", activations.softplus, "floats", _AS_USUAL)
softsign = unary("softsign", activations.softsign, "floats", _AS_USUAL)


def _activation(formula: Callable[..., Symbol], s: Stream, device: str | None, **parameters: float) -> Stream:
    numbers = [formulas.number(real(name, value)) for name, value in parameters.items()]
    return layer(lambda x: formula(x, *numbers), s, "floats", device)


@node
def leaky_relu(s: Stream, *, slope: float = 0.01, device: str | None = None) -> Stream:
    """Multiplies the negative elements of `s` by `slope`, and leaves the others unchanged."""
    return _activation(activations.leaky_relu, s, device, slope=slope)


@node
def prelu(s: Stream, slopes: Weights, *, device: str | None = None) -> Stream:
    """Applies `leaky_relu` with a separate slope for each channel."""

    def define(x: Symbol, slopes: Symbol) -> Symbol:
        return activations.leaky_relu(x, along(formulas.as_type(slopes, x.dtype), x, 1, "slopes"))

    return layer(define, s, "floats", device, slopes=slopes)


@node
def elu(s: Stream, *, alpha: float = 1.0, device: str | None = None) -> Stream:
    """Computes `alpha * (exp(s) - 1)` for the negative elements of `s`, and leaves the others unchanged."""
    return _activation(activations.elu, s, device, alpha=alpha)


@node
def hard_sigmoid(
    s: Stream, *, slope: float = 1 / 6, offset: float = 0.5, device: str | None = None
) -> Stream:
    """Computes `slope * s + offset`, clamped between 0 and 1."""
    return _activation(activations.hard_sigmoid, s, device, slope=slope, offset=offset)


@node
def gelu(s: Stream, *, approximate: bool = False, device: str | None = None) -> Stream:
    """Multiplies `s` by the normal cumulative distribution function of `s`. `approximate` uses the tanh form."""
    return _activation(activations.gelu_tanh if approximate else activations.gelu, s, device)


def _soft(kind: str, s: Stream, axis: int, device: str | None) -> Stream:
    axis = signed("axis", axis)
    return layer(lambda x: normalize(x, kind, axis, axis), s, "floats", device)


@node
def softmax(s: Stream, *, axis: int = -1, device: str | None = None) -> Stream:
    """Computes `exp(s)`, scaled so that it sums to 1 along `axis`."""
    return _soft("softmax", s, axis, device)


@node
def log_softmax(s: Stream, *, axis: int = -1, device: str | None = None) -> Stream:
    """Computes the logarithm of `softmax`. The result stays finite even where `softmax` would underflow."""
    return _soft("log softmax", s, axis, device)
