"""Hand-written kernels that transpose an image or add a border to it.

As pixel expressions, these operations would load one pixel at a time on a CPU.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.records import Array, DType
from ...graph.spec import Spec, plain_spec
from ...ir.borders import Border
from ...ir.routine import Launch, Target, routine
from ...ir.tensor import Tensor, computed

_STRIP = 64  # rows for each item on a CPU: a transpose then uses all of each cache line that it reads
_VECTOR_BYTES = 16


def _in_bytes(spec: Spec) -> Spec:
    """Describes the same memory as uint8 of shape (planes, rows, pixels, bytes of a pixel)."""
    pixel = spec.channels * spec.dtype.itemsize
    return plain_spec(
        (spec.nbytes // (spec.height * spec.width * pixel), spec.height, spec.width, pixel), np.uint8
    )


def _moved(
    name: str,
    inputs: Mapping[str, Tensor],
    spec: Spec,
    numpy: Callable[..., None],
    constants: Mapping[str, float | DType],
    scalars: Mapping[str, int],
) -> Tensor:
    depth, rows, columns, pixel = _in_bytes(spec).shape
    source = inputs["source"].spec
    sizes = {"height": source.height, "width": source.width, "rows": rows, "row_bytes": columns * pixel}
    fixed = {"PIXEL": pixel, "STRIP": _STRIP, "TRANSPOSE": 0, "CONSTANT": 0, "REFLECT": 0, **constants}

    def launches(target: Target) -> list[Launch]:
        entry, grid, group = "move_words", (math.ceil(columns * pixel / 4), rows, depth), (8, 16)
        if target.schedule == "strips":
            entry, grid, group = f"{name}_strips", (math.ceil(rows / _STRIP), 1, depth), (1, 1)
        return [Launch(kernel_source("moving"), entry, grid, group, fixed, {**sizes, **scalars})]

    raw = {key: tensor.viewed(_in_bytes(tensor.spec)) for key, tensor in inputs.items()}
    [result] = routine(name, raw, {"result": _in_bytes(spec)}, numpy=numpy, launches=launches)
    return result.viewed(spec)


def transposed(source: Tensor, rows: bool = False, columns: bool = False) -> Tensor:
    """Transposes `source`, after reversing the order of its `rows` or its `columns` if asked."""

    def copy(source: Array, result: Array) -> None:
        result[:] = source[:, :: -1 if rows else 1, :: -1 if columns else 1].swapaxes(1, 2)

    spec = replace(source.spec.resized(source.spec.width, source.spec.height), aspect=1 / source.spec.aspect)
    lane = np.dtype({1: np.uint8, 2: np.uint16}.get(_in_bytes(spec).shape[-1], np.uint32))
    blocks: dict[str, float | DType] = {"TRANSPOSE": 1, "LANE": lane, "BLOCK": _VECTOR_BYTES // lane.itemsize}
    order = {"reverse_rows": int(rows), "reverse_columns": int(columns)}
    return _moved("transpose", {"source": source}, spec, copy, blocks, order)


def bordered(source: Tensor, margin: int, border: Border) -> Tensor:
    """Returns `source` with `margin` more pixels on every side."""

    def copy(source: Array, result: Array, outside: Array | None = None) -> None:
        if outside is None:
            sides = (0, 0), (margin, margin), (margin, margin), (0, 0)
            result[:] = np.pad(source, sides, "reflect" if border.mode == "reflect" else "edge")
        else:
            result[:] = outside
            result[:, margin : margin + source.shape[1], margin : margin + source.shape[2]] = source

    inputs = {"source": source}
    if border.values:
        inputs["outside"] = computed(
            plain_spec((1, 1, len(border.values)), source.planes[0].element), border.values
        )
    spec = source.spec.resized(source.spec.height + 2 * margin, source.spec.width + 2 * margin)
    modes = {"CONSTANT": bool(border.values), "REFLECT": border.mode == "reflect"}
    return _moved("border", inputs, spec, copy, modes, {"margin": margin})
