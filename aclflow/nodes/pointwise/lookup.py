"""Lookup tables."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import numpy.typing as npt

from ...graph.errors import GraphError
from ...graph.params import Param
from ...graph.records import Array
from ...graph.spec import MAX_CHANNELS, describe, stated
from ...graph.stream import Known, Stream
from ...ir import settings
from ...ir.arithmetic import clamp, working_type, wrap_around
from ...ir.expr import FLOAT, Expr
from ...ir.tensor import Tensor, computed
from ..build import checks as check
from ..build.coding import check_coding
from ..build.construction import compute, node
from ..build.operands import NUMBERS, types, values
from ._binary import array_of_numbers, saturated_array

_INDICES = types("uint8", "int8", "uint16", "int16")


@node
def lookup(
    s: Stream,
    table: npt.ArrayLike | Param,
    *,
    dtype: npt.DTypeLike | None = None,
    bits: int | None = None,
    device: str | None = None,
) -> Stream:
    """Replaces each 8-bit or 16-bit integer with its entry in a lookup table, as in `table[s]`.

    - `table` has the shape `(N,)` or `(N, C)`. A table of shape `(N, C)` has a column for each channel of the image, or
      acts as a colour map that turns a gray image into C channels. For signed types, the value 0 uses entry `N // 2`. A
      value outside the table uses the nearest entry.
    - `dtype` is the type to which the entries are rounded and saturated. It defaults to the table's own type, with two
      exceptions: a list of integers or an int64 table uses the image's type, and a float64 table uses float32.
    - `bits` declares the bit depth of the result, if that is less than the width of its type.

    Accuracy: exact, and equals `cv2.LUT` for uint8.
    """
    setting = table if isinstance(table, Param) else array_of_numbers("table", table)
    example = np.asarray(settings.current(setting))
    if example.ndim not in (1, 2) or not example.size or example[0].size > MAX_CHANNELS:
        raise GraphError(f"the table has shape {example.shape}; use (N,), or (N, C) with up to 4 channels")
    length, columns, own = len(example), example[0].size, example.dtype.newbyteorder("=")
    usual = own if own in NUMBERS and own.itemsize < 8 else FLOAT if own.kind == "f" else None
    entry = usual if dtype is None else check.data_type(dtype, NUMBERS)
    coding = check_coding(None, bits)

    def define(source: Tensor, setting: object) -> Tensor:
        spec = replace(source.spec if entry is None else source.spec.typed(entry), bits=None)
        inputs = source.channels
        if columns > 1 and spec.is_image and spec.channels == 1:
            spec, inputs = describe((*spec.shape[:2], columns), spec.dtype), inputs * columns
        if columns not in (1, spec.channels):
            raise GraphError(f"the table has {columns} columns; give one, or one for each channel of {spec}")
        spec = stated(spec, coding)

        def words(entries: Array) -> Array:
            """Returns the table as one row of entries of at least 32 bits, which are the fastest to gather."""
            fitting = saturated_array(entries.T.reshape(-1), spec.dtype)
            return (fitting.clip(*spec.limits) if spec.bits else fitting).astype(working_type(spec.dtype))

        [entries] = settings.table(words, setting).channels
        zero = length // 2 if source.spec.dtype.kind == "i" else 0

        def found(number: int) -> Expr:
            index = clamp(inputs[number].here + zero, 0, length - 1) + number % columns * length
            value = entries.at(0, index)
            return value if value.is_float else wrap_around(value, spec.dtype)

        return computed(spec, [found(number) for number in range(len(inputs))])

    source = values(s, _INDICES)
    gives = Known(s._known.kind, s._known.dtype if entry is None else entry)
    return compute(define, source, setting, gives=gives, device=device)
