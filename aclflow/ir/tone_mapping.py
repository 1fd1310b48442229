"""The arithmetic that turns HDR and wide-gamut colours into ordinary BT.709 ones.

It is written once, for pixel expressions and NumPy arrays alike. The signal becomes linear light, in which 1 is
the reference white of BT.2408. The primaries are then converted, highlights are compressed, and the result is
encoded for a BT.1886 display.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ..graph.records import Array

_WHITE_NITS, _PQ_NITS, _HLG_NITS = 203, 10_000, 1000
_DISPLAY_GAMMA, _HLG_GAMMA = 2.4, 1.2
_KNEE = 0.5  # Light below this is kept as it is, and the rest approaches 1 without ever clipping.
_D65 = 0.3127, 0.3290
_PRIMARIES = {
    "bt709": ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060)),
    "bt2020": ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    "p3": ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),
}
_TRANSFER_CODES = {16: "pq", 18: "hlg"}
_PRIMARY_CODES = {1: "bt709", 9: "bt2020", 11: "p3", 12: "p3"}
_TO_LIGHT, _TO_SIGNAL = range(2)  # These are the rows of `curves`.


class Arithmetic(NamedTuple):
    """The primitives that differ between expressions and arrays. `read` takes a row of `curves` and an index."""

    minimum: Callable[[Any, Any], Any]
    maximum: Callable[[Any, Any], Any]
    sqrt: Callable[[Any], Any]
    truncate: Callable[[Any], Any]
    read: Callable[[int, Any], Any]


def _to_xyz(primaries: str) -> Array:
    *colours, white = (np.array([x / y, 1, (1 - x - y) / y]) for x, y in (*_PRIMARIES[primaries], _D65))
    columns = np.column_stack(colours)
    return np.asarray(columns * np.linalg.solve(columns, white))


def _to_light(signal: Array, transfer: str) -> Array:
    """Decodes a signal from 0 to 1 by the formulas of BT.2100."""
    if transfer == "pq":
        root = signal ** (32 / 2523)
        ratio = np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)
        return np.asarray(ratio ** (8192 / 1305) * (_PQ_NITS / _WHITE_NITS))
    if transfer == "hlg":
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        # The system gamma is applied to each colour, not to luminance, so that results equal FFmpeg's zscale.
        return np.where(signal <= 0.5, signal**2 / 3, upper) ** _HLG_GAMMA * (_HLG_NITS / _WHITE_NITS)
    return signal**_DISPLAY_GAMMA


def _index_bits(bits: int) -> int:
    """Returns the width of a table's index.

    An 8-bit result needs only short tables, which stay in the CPU's cache.
    """
    return 12 if bits == 8 else 16


@cache
def curves(transfer: str, bits: int) -> Array:
    """Returns tables from signal to light and from light to signal, which are quicker than powers on a CPU.

    The second is indexed by the square root of light, so that shadows get enough entries.
    """
    steps = np.linspace(0, 1, 1 << _index_bits(bits))
    signal = steps ** (2 / _DISPLAY_GAMMA) * ((1 << bits) - 1)
    return np.array([_to_light(steps, transfer), signal], np.float32)


def _mixed(weights: Array, colours: Sequence[Any]) -> Any:
    red, green, blue = (colour * weight for colour, weight in zip(colours, weights.tolist(), strict=True))
    return red + green + blue


def standard_colours(
    samples: Sequence[Any], transfer: str, primaries: str, bits: int, arithmetic: Arithmetic
) -> list[Any]:
    """Converts 16-bit red, green and blue of this transfer and these primaries to BT.709.

    The results are floats from 0 to the largest sample of `bits`. All three are compressed by one factor, so a
    highlight keeps its hue. Colours outside BT.709 are clipped.
    """
    minimum, maximum, sqrt, truncate, read = arithmetic
    last = (1 << _index_bits(bits)) - 1
    light = [read(_TO_LIGHT, sample >> (16 - _index_bits(bits))) for sample in samples]
    if primaries != "bt709":
        rows = np.linalg.solve(_to_xyz("bt709"), _to_xyz(primaries))
        light = [maximum(_mixed(row, light), 0.0) for row in rows]
    if transfer != "sdr":
        peak = maximum(maximum(light[0], light[1]), maximum(light[2], _KNEE))
        shifted = peak + (1 - 2 * _KNEE)
        factor = (shifted - (1 - _KNEE) ** 2) / (shifted * peak)
        light = [colour * factor for colour in light]
    return [read(_TO_SIGNAL, truncate(sqrt(minimum(colour, 1.0)) * last + 0.5)) for colour in light]


def standard_array(samples: Array, transfer: str, primaries: str, bits: int) -> Array:
    """Converts a 16-bit RGB array to BT.709 samples of 8 or 16 bits, in NumPy."""
    table = curves(transfer, bits)
    arithmetic = Arithmetic(np.minimum, np.maximum, np.sqrt, np.int32, lambda row, index: table[row][index])
    colours = standard_colours(list(np.moveaxis(samples, -1, 0)), transfer, primaries, bits, arithmetic)
    return np.asarray(np.rint(np.stack(colours, axis=-1)), np.uint8 if bits == 8 else np.uint16)


def transfer_and_primaries(transfer: int, primaries: int) -> tuple[str, str]:
    """Returns the transfer and the primaries that have these numbers in ITU-T H.273, as a `Spec` names them."""
    name = _TRANSFER_CODES.get(transfer, "sdr")
    return name, _PRIMARY_CODES.get(primaries, "bt709" if name == "sdr" else "bt2020")
