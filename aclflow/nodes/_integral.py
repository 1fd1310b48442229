"""Integral images."""

from __future__ import annotations

import numpy as np

from ..compiler.dialect import kernel_source
from ..graph.expr import FLOAT, INT, UINT
from ..graph.records import Array, DType
from ..graph.routine import MAX_GROUPS, Launch, Target, routine
from ..graph.spec import Spec, plain_spec
from ..graph.stream import Stream
from ..graph.tensor import Tensor
from ._parts.build import array_of, compute, node
from ._parts.operands import image, types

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


@node
def integral(s: Stream, *, device: str | None = None) -> Stream:
    """An image of the same size, where each pixel is the sum of those above and left of it, itself included.

    uint8 and uint16 give uint32, and int8 and int16 give int32; these wrap round, so the sum of any
    rectangle that fits the type still comes out right. float32 gives float32. Channels are summed apart.

    Accuracy: equals `cv2.integral` without its first row and column of zeros; for float32, within 1e-5 of the
    largest sum.
    """

    def define(picture: Tensor) -> Tensor:
        spec, result = picture.spec, _SUM_TYPES[picture.spec.dtype.kind]
        return routine(
            "integral",
            {"pixels": picture},
            {"sums": spec.typed(result)},
            numpy=_integrate,
            launches=lambda target: _launches(spec, result, target),
        )[0]

    operand = image(s, types("uint8", "int8", "uint16", "int16", "float32"))
    dtype = s._known.dtype
    return compute(
        define, operand, gives=array_of(None if dtype is None else _SUM_TYPES[dtype.kind]), device=device
    )
