"""The `format=`, `bits=`, `matrix=` and `full_range=` arguments that describe an image."""

from __future__ import annotations

from ...graph.errors import GraphError, one_of
from ...graph.formats import MATRICES, MAX_BITS, MIN_BITS, PUBLIC_FORMATS, Coding, check_format
from . import checks as check


def check_coding(
    format: str | None, bits: int | None = None, matrix: str | None = None, full_range: bool | None = None
) -> Coding:
    """Checks that the four arguments are valid and agree with each other, and returns them as a `Coding`."""
    layout = None if format is None else PUBLIC_FORMATS[check_format(format)]
    if bits is not None:
        bits = check.fixed("bits", bits, MIN_BITS, MAX_BITS)
        if layout and layout.high_bits not in (None, bits):
            raise GraphError(f'{format} has {layout.high_bits} bits, not bits={bits}; "nv12" has any depth')
    if matrix is not None:
        check.choice("matrix", matrix, MATRICES)
    if (matrix, full_range) != (None, None) and not (layout and layout.family == "yuv"):
        formats = one_of(name for name, each in PUBLIC_FORMATS.items() if each.family == "yuv")
        raise GraphError(f"matrix and full_range describe YUV, not format={format!r}; use {formats}")
    return Coding(format, bits, matrix, full_range)
