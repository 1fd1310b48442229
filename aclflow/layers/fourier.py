"""The discrete Fourier transform. A complex tensor has a last axis of 2, for the real and the imaginary part.

A device makes one pass of Stockham's algorithm for each small factor of the length. Any other length becomes a
convolution of a longer one that has only small factors, by Bluestein's algorithm. Both take O(n log n) time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ..compiler.dialect import kernel_source
from ..compiler.network.work import each_element
from ..graph.errors import GraphError
from ..graph.limits import MAX_SIDE, TooLarge, check_size
from ..graph.records import Array, DType
from ..ir.expr import FLOAT
from ..ir.network import Layer, Shape, Symbol, Work, constant
from ..ir.routine import Launch
from .formulas import as_type, widened
from .shapes import around, reshape

_RADICES = 4, 2, 3, 5, 7, 11, 13
_NONE = -1
_CACHED_TABLES = 32


def _radices(length: int) -> list[int] | None:
    """Returns the factors of `length`, one for each pass, or None if it has a prime factor that is too large."""
    found = []
    for radix in _RADICES:
        while length % radix == 0:
            found.append(radix)
            length //= radix
    return (found or [1]) if length == 1 else None


def fast_length(least: int) -> int:
    """Returns the first length from `least` on that is a power of two times 1, 3 or 5, and so needs few kernels."""
    return min(odd << (-(-least // odd) - 1).bit_length() for odd in (1, 3, 5))


def _pairs(values: Array) -> Array:
    return np.stack([values.real, values.imag], axis=-1)


def as_complex(pairs: Array) -> Array:
    """Returns a tensor whose last axis is 2 as complex numbers, with a last axis of 1."""
    return np.ascontiguousarray(pairs).view(np.result_type(pairs.dtype, np.complex64))


def _roots(turns: Array) -> Array:
    """Returns `exp(2j * pi * turns)`, with exact zeros at the quarter turns."""
    return np.asarray(np.exp(2j * np.pi * turns).round(15))


@lru_cache(_CACHED_TABLES)
def _table(length: int, passes_length: int, sign: int) -> Symbol:
    """Returns the roots of unity for the passes. For Bluestein's algorithm, the chirp and its spectrum follow."""
    parts = [_roots(np.arange(passes_length) / passes_length)]
    if passes_length != length:
        chirp = _roots(sign * (np.arange(length) ** 2 % (2 * length)) / (2 * length))
        wrapped = np.concatenate([chirp, np.zeros(passes_length - 2 * length + 1), chirp[:0:-1]])
        parts += [chirp, np.fft.fft(wrapped.conj()) / passes_length]
    return constant(_pairs(np.concatenate(parts)), FLOAT)


@dataclass(frozen=True)
class FourierTransform(Layer):
    """Transforms the second axis of a tensor of shape (outer, side, inner, 1 or 2), cut or padded to `length`.

    With `onesided`, the signal is real, and the spectrum has only the frequencies up to half of `length`.
    """

    length: int
    inverse: bool = False
    onesided: bool = False

    @property
    def name(self) -> str:
        return "inverse fft" if self.inverse else "fft"

    @property
    def _bins(self) -> int:
        return self.length // 2 + 1 if self.onesided else self.length

    @property
    def _passes_length(self) -> int:
        return self.length if _radices(self.length) else fast_length(2 * self.length - 1)

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        outer, _, inner, _ = inputs[0].shape
        check_size((outer, self._passes_length, inner, 2), FLOAT)
        side, parts = (self.length, 1) if self.inverse and self.onesided else (self._bins, 2)
        return [((outer, side, inner, parts), inputs[0].dtype)]

    def numpy(self, *inputs: Array) -> Array:
        [x] = inputs
        x = x if x.shape[-1] == 1 else as_complex(x)
        forward, inverse = (np.fft.rfft, np.fft.irfft) if self.onesided else (np.fft.fft, np.fft.ifft)
        result = (inverse if self.inverse else forward)(x, self.length, axis=1)
        return _pairs(result[..., 0]) if np.iscomplexobj(result) else result

    def effort(self, *inputs: Symbol) -> int:
        outer, _, inner, _ = inputs[0].shape
        return outer * inner * self._passes_length * self._passes_length.bit_length()

    def launches(self, work: Work) -> Sequence[Launch]:
        (outer, side, inner, parts), (_, made, _, made_parts) = work.inputs[0].shape, work.outputs[0].shape
        length, sign = self._passes_length, 1 if self.inverse else -1
        # With the even factors last, a real signal's highest frequency has an imaginary part of exactly 0.
        radices = (_radices(length) or [])[:: -1 if parts == 1 else 1]
        work.bind("table", _table(self.length, length, sign))
        passes = [(radix, math.prod(radices[:k]), sign) for k, radix in enumerate(radices)]
        before, after = _NONE, {}
        if length != self.length:
            passes = [(radix, done, way) for way in (-1, 1) for radix, done, _ in passes]
            before, after = length, {len(radices) - 1: length + self.length, len(passes) - 1: length}
        # Passes read one of these and write the other. A single pass uses neither.
        for name, least in (("even", 2), ("odd", 3)):
            work.scratch(name, (outer, length, inner, 2) if len(passes) >= least else (2,), FLOAT)
        scalars = {
            "in_side": side,
            "in_count": min(side, self._bins if self.inverse else self.length),
            "in_parts": parts,
            "mirror": self.length * (self.inverse and self.onesided),
            "out_side": made,
            "out_parts": made_parts,
            "inner": inner,
            "points": length,
            "before": before,
            "last_pass": len(passes) - 1,
            "divisor": float(self.length if self.inverse else 1),
        }
        return [
            each_element(
                kernel_source("nn_fft"),
                "fft_pass",
                work,
                outer * inner * length // radix,
                scalars={
                    **scalars,
                    "this_pass": k,
                    "done": done,
                    "way": float(way),
                    "after": after.get(k, _NONE),
                },
                constants={"RADIX": radix},
            )
            for k, (radix, done, way) in enumerate(passes)
        ]


def fourier_transform(
    x: Symbol, axis: int, length: int | None = None, *, inverse: bool = False, onesided: bool = False
) -> Symbol:
    """Returns the transform along `axis` of `x`, whose last axis is 1 if it is real and 2 if it is complex.

    `axis` counts from the front. The inverse is divided by the length. It is computed in float32 or wider.
    """
    if onesided and x.shape[-1] != 1 + inverse:
        kind = "a complex spectrum" if inverse else "a real signal"
        raise GraphError(f"a one-sided transform takes {kind}, whose last axis is {1 + inverse}, not {x}")
    outer, side, inner = around(x.shape[:-1], axis)
    if length is None:
        length = 2 * (side - 1) if inverse and onesided else side
    if min(length, side) < 1:
        raise GraphError(f"a transform of {length} points along axis {axis} of {x} is empty")
    if length >= MAX_SIDE:
        raise TooLarge(f"a transform of {length:,} points is too long; it must have under {MAX_SIDE:,}")
    lines = reshape(widened(x), (outer, side, inner, x.shape[-1]))
    result = FourierTransform(length, inverse, onesided)(lines)
    return as_type(
        reshape(result, (*x.shape[:axis], result.shape[1], *x.shape[axis + 1 : -1], result.shape[3])), x.dtype
    )


def transform_axes(
    x: Symbol,
    axes: Sequence[int],
    lengths: Sequence[int | None],
    *,
    inverse: bool = False,
    onesided: bool = False,
) -> Symbol:
    """Returns the transform along several axes. Only the last of them is `onesided`."""
    result, order = widened(x), list(zip(axes, lengths, strict=True))
    for axis, length in order if inverse else order[::-1]:
        result = fourier_transform(
            result, axis, length, inverse=inverse, onesided=onesided and axis == axes[-1]
        )
    return as_type(result, x.dtype)
