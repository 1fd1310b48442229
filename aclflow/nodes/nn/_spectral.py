"""Fourier transforms and complex arithmetic."""

from __future__ import annotations

from collections.abc import Sequence

from ...graph.errors import GraphError, brief
from ...graph.stream import Stream
from ...ir.network import Symbol
from ...layers import complex_products
from ...layers.fourier import transform_axes
from ...layers.shapes import axes_of, reshape
from ..build import checks as check
from ..build.construction import node
from ..build.network import network, tensor
from ._arguments import Weights, alike, holding, layer, signed


def _transform(
    s: Stream,
    axes: Sequence[int],
    lengths: Sequence[int | None],
    device: str | None,
    *,
    inverse: bool = False,
    real: bool = False,
) -> Stream:
    """Returns a node that transforms `axes`. If the signal is `real`, it has no axis for the parts of its numbers."""
    axes = [signed("axis", each) for each in axes]
    lengths = [None if each is None else check.fixed("length", each) for each in lengths]

    def define(x: Symbol) -> Symbol:
        if real and not inverse:
            x = reshape(x, (*x.shape, 1))
        elif x.ndim < 2 or x.shape[-1] not in ((2,) if real else (1, 2)):
            advice = "" if inverse else "; real numbers take a last axis of 1, or nn.rfft"
            raise GraphError(
                f"complex numbers have a last axis of 2, the real and imaginary parts, not {x}{advice}"
            )
        found = axes_of(Symbol(x.shape[:-1], x.dtype), axes)
        result = transform_axes(x, found, lengths, inverse=inverse, onesided=real)
        return reshape(result, result.shape[:-1]) if real and inverse else result

    return layer(define, s, "floats", device)


def _two(axes: Sequence[int], lengths: Sequence[int] | None) -> tuple[Sequence[int], Sequence[int | None]]:
    given = axes, (None, None) if lengths is None else lengths
    for name, value in zip(("axes", "lengths"), given, strict=True):
        if not isinstance(value, list | tuple) or len(value) != 2:
            raise GraphError(f"{name}={brief(value)} is not valid; use two numbers")
    return given


@node
def fft(s: Stream, *, axis: int = -1, length: int | None = None, device: str | None = None) -> Stream:
    """Computes the discrete Fourier transform along `axis`, like `numpy.fft.fft`.

    A complex tensor has an extra last axis of length 2 for the real and imaginary parts, which `axis` does not count.
    For example, the shape `(8, 256, 2)` is eight signals of 256 points. If the last axis has length 1, the input is
    real.

    The signal is first truncated or padded with zeros to `length`. Every length takes O(n log n) time, but a length
    with a prime factor above 13 takes about five times as long as nearby lengths.

    Accuracy: within 2e-6 of the largest output. A NaN or an infinity spreads to the whole transform.
    """
    return _transform(s, [axis], [length], device)


@node
def ifft(s: Stream, *, axis: int = -1, length: int | None = None, device: str | None = None) -> Stream:
    """Computes the inverse of `fft`, including the division by the length."""
    return _transform(s, [axis], [length], device, inverse=True)


@node
def rfft(s: Stream, *, axis: int = -1, length: int | None = None, device: str | None = None) -> Stream:
    """Computes the first `length // 2 + 1` frequencies of the `fft` of a real tensor. The rest are their conjugates.

    `s` has no axis for real and imaginary parts, so the shape `(8, 256)` produces `(8, 129, 2)`.
    """
    return _transform(s, [axis], [length], device, real=True)


@node
def irfft(s: Stream, *, axis: int = -1, length: int | None = None, device: str | None = None) -> Stream:
    """Computes the inverse of `rfft`, as a real signal of `length` points. The default length is even."""
    return _transform(s, [axis], [length], device, inverse=True, real=True)


@node
def fft2(
    s: Stream,
    *,
    axes: Sequence[int] = (-2, -1),
    lengths: Sequence[int] | None = None,
    device: str | None = None,
) -> Stream:
    """Computes the `fft` along two axes.

    `lengths` has the `length` for each of `axes`.
    """
    return _transform(s, *_two(axes, lengths), device)


@node
def ifft2(
    s: Stream,
    *,
    axes: Sequence[int] = (-2, -1),
    lengths: Sequence[int] | None = None,
    device: str | None = None,
) -> Stream:
    """Computes the inverse of `fft2`."""
    return _transform(s, *_two(axes, lengths), device, inverse=True)


@node
def rfft2(
    s: Stream,
    *,
    axes: Sequence[int] = (-2, -1),
    lengths: Sequence[int] | None = None,
    device: str | None = None,
) -> Stream:
    """Computes the `rfft` along the second of `axes`, and then the `fft` along the first."""
    return _transform(s, *_two(axes, lengths), device, real=True)


@node
def irfft2(
    s: Stream,
    *,
    axes: Sequence[int] = (-2, -1),
    lengths: Sequence[int] | None = None,
    device: str | None = None,
) -> Stream:
    """Computes the inverse of `rfft2`.

    `lengths` is the size of the result along `axes`. You must pass it if the second length is odd.
    """
    return _transform(s, *_two(axes, lengths), device, inverse=True, real=True)


@node
def complex_multiply(a: Weights, b: Weights, *, conjugate: bool = False, device: str | None = None) -> Stream:
    """Multiplies complex tensors, whose last axis holds the real and imaginary parts. The other axes broadcast.

    With `conjugate`, `a` is multiplied by the conjugate of `b`, which is how two spectra are correlated.
    """

    def define(*operands: Symbol) -> Symbol:
        x, y = (holding(each, "floats") for each in alike(operands))
        return complex_products.complex_multiply(x, y, conjugate=bool(conjugate))

    return network(define, tensor("a", a), tensor("b", b), device=device)
