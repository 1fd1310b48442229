"""Integral images."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from ...compiler.dialect import kernel_source
from ...graph.bounds import holds, type_bounds
from ...graph.records import Array, DType
from ...graph.spec import Spec, plain_spec
from ...graph.stream import Stream
from ...ir.expr import FLOAT, INT, LONG, UINT
from ...ir.routine import MAX_GROUPS, Launch, Target, routine
from ...ir.tensor import Tensor
from ..build import checks as check
from ..build.construction import array_of, compute, node
from ..build.operands import image, types

_SUM_TYPES = {"u": UINT, "i": INT, "f": FLOAT}
_GPU_BANDS = 64
_LEAST_STRIP = 1 << 17  # fewer elements are not worth waking another core
_GROUP = 64


def _integrate(pixels: Array, sums: Array) -> None:
    np.cumsum(pixels, axis=0, dtype=sums.dtype, out=sums)
    np.cumsum(sums, axis=1, out=sums)


def _launches(spec: Spec, result: DType, target: Target) -> list[Launch]:
    height, pitch, strips = spec.height, spec.width * spec.channels, target.schedule == "strips"
    rows = max(-(-height // target.cores), _LEAST_STRIP // pitch) if strips else -(-height // _GPU_BANDS)
    bands, number = -(-height // rows), FLOAT if result == FLOAT else UINT
    constants = {"element": spec.dtype, "number": number, "result": result}
    scalars = {"height": height, "pitch": pitch, "band_rows": rows}
    scratch = dict.fromkeys(("band_sums", "running"), plain_spec((bands, pitch), number))

    def launch(entry: str, *grid: int) -> Launch:
        known: dict[str, float | DType] = {"CHANNELS": spec.channels, **constants}
        return Launch(
            kernel_source("integral"), entry, grid, (1 if strips else _GROUP,), known, scalars, scratch
        )

    # No band needs the sums of the last one.
    if strips:
        return [launch("sum_bands", 1, bands - 1)] * (bands > 1) + [launch("scan_bands", 1, bands)]
    layers = -(-height // MAX_GROUPS)
    return [launch("sum_band_columns", pitch, bands - 1)] * (bands > 1) + [
        launch("scan_columns", pitch, bands),
        launch("scan_rows", _GROUP * spec.channels, -(-height // layers), layers),
    ]


def _sums(picture: Tensor, dtype: DType) -> Tensor:
    spec = picture.spec
    return routine(
        "integral",
        {"pixels": picture},
        {"sums": spec.typed(dtype)},
        numpy=_integrate,
        launches=lambda target: _launches(spec, dtype, target),
    )[0]


def _holds(dtype: DType, spec: Spec, count: int) -> bool:
    """Returns whether `dtype` holds every sum of `count` samples of `spec`."""
    low, high = type_bounds(spec.dtype)
    return holds(type_bounds(dtype), (low * count, high * count))


def _wide_sums(picture: Tensor) -> Tensor:
    """Returns the integral as int64. Devices have no such type, so they compute 32-bit sums and add the carries."""
    spec, narrow = picture.spec, _SUM_TYPES[picture.spec.dtype.kind]
    if not _holds(narrow, spec, spec.width):
        return _sums(picture, LONG)
    pitch = spec.width * spec.channels

    def on_host(sums: Array, wide: Array, **_: int) -> None:
        rows = np.diff(sums, axis=0, prepend=np.zeros_like(sums[:1]))
        np.cumsum(rows, axis=0, dtype=LONG, out=wide.reshape(-1).view(LONG).reshape(sums.shape))

    [words] = routine(
        "widen",
        {"sums": _sums(picture, narrow)},
        {"wide": plain_spec((spec.height, spec.width, spec.channels, 2), INT)},
        scalars={"height": spec.height, "pitch": pitch, "is_signed": int(narrow == INT)},
        numpy=on_host,
        launches=lambda _: [Launch(kernel_source("integral"), "widen_sums", (pitch,), (_GROUP,))],
    )
    return words.viewed(spec.typed(LONG))


@node
def integral(s: Stream, *, dtype: npt.DTypeLike | None = None, device: str | None = None) -> Stream:
    """Computes the integral image, in which each pixel is the sum of the rectangle from the top left to that pixel.

    The sum includes the pixel itself, and the result has the input's size. Each channel is summed separately. The type
    of the result depends on the input:

    - float32 for a float32 image.
    - uint32 for unsigned integers and int32 for signed integers, if every possible sum fits. That is true up to 16.8
      million pixels of 8 bits, or about 65,000 pixels of 16 bits.
    - int64 for larger integer images. An image is rejected if its result would take 2 GiB.

    For an integer image, you can set `dtype` to int64 or to the matching 32-bit type. Large sums wrap around in 32
    bits, but you still get the correct sum for any rectangle whose sum fits in the type.

    Accuracy: equals `cv2.integral` without its first row and column of zeros; for float32, within 1e-5 of the largest
    sum.
    """
    chosen = None if dtype is None else check.data_type(dtype, (UINT, INT, LONG, FLOAT))

    def define(picture: Tensor) -> Tensor:
        spec, narrow = picture.spec, _SUM_TYPES[picture.spec.dtype.kind]
        if chosen is not None:
            check.data_type(chosen, [narrow] if narrow == FLOAT else [narrow, LONG])
        fits = narrow == FLOAT or _holds(narrow, spec, spec.height * spec.width)
        is_narrow = fits if chosen is None else chosen == narrow
        return _sums(picture, narrow) if is_narrow else _wide_sums(picture)

    operand = image(s, types("uint8", "int8", "uint16", "int16", "float32"))
    return compute(define, operand, gives=array_of(chosen), device=device)
