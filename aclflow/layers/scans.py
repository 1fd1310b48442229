"""Running sums and products along an axis."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..compiler.dialect import kernel_source
from ..compiler.network.work import each_element
from ..graph.errors import GraphError
from ..graph.records import Array, DType
from ..ir.intervals import Interval
from ..ir.network import Layer, Shape, Symbol, Work
from ..ir.routine import Launch
from .lowering import kernel_type
from .shapes import around, axis_of

# The position of a sum and of a product here is also the result for no elements.
KINDS: dict[str, np.ufunc] = {"sum": np.add, "product": np.multiply, "max": np.maximum, "min": np.minimum}
_CHUNK = 128


def combining(
    name: str,
    entry: str,
    work: Work,
    size: int,
    kind: str,
    scalars: Mapping[str, int],
    constants: Mapping[str, int],
) -> Launch:
    """Returns a launch in `kernels/<name>.kernel`, where `combined(a, b)` applies one of `KINDS` to two `VALUE`s."""
    dtype = work.outputs[0].dtype
    return each_element(
        kernel_source("nn_combine") + kernel_source(name),
        entry,
        work,
        size,
        scalars={"kind": list(KINDS).index(kind), "is_unsigned": int(dtype.kind == "u"), **scalars},
        constants={"VALUE": kernel_type(dtype), "FLOATS": int(dtype.kind == "f"), **constants},
    )


def range_of_product(factors: Interval, count: int) -> Sequence[Interval]:
    """Returns the range of a product of at most `count` factors, or nothing if it may be beyond an int64."""
    largest = max(factors.size, 1)
    if count * np.log2(float(largest)) >= 63:
        return ()
    return [Interval(-(largest**count), largest**count)]


@dataclass(frozen=True)
class Scan(Layer):
    """The running sum or product along `axis`, from its end if `reverse`. If `exclusive`, it omits each own element."""

    kind: str
    axis: int
    exclusive: bool
    reverse: bool

    @property
    def name(self) -> str:
        return f"running {self.kind}"

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        if inputs[0].dtype.kind not in "fiu":
            raise GraphError(f"it takes numbers, not {inputs[0]}")
        return [(inputs[0].shape, inputs[0].dtype)]

    def numpy(self, *inputs: Array) -> Array:
        step, ufunc = -1 if self.reverse else 1, KINDS[self.kind]
        x = inputs[0].reshape(around(inputs[0].shape, self.axis))[:, ::step]
        running = ufunc.accumulate(x, 1, np.float32 if x.dtype == np.float16 else x.dtype)
        if self.exclusive:
            running = np.concatenate([np.full_like(running[:, :1], ufunc.identity), running[:, :-1]], 1)
        return running[:, ::step]

    def ranges(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> Sequence[Interval]:
        count = inputs[0].shape[self.axis]
        return [given[0].sums(count)] if self.kind == "sum" else range_of_product(given[0], count)

    def launches(self, work: Work) -> Sequence[Launch]:
        outer, extent, inner = around(work.inputs[0].shape, self.axis)
        extents = [extent]
        while len(extents) == 1 or extents[-1] > 1:
            extents.append(-(-extents[-1] // _CHUNK))
        starts = [0, *itertools.accumulate((outer * each * inner for each in extents[1:-1]), initial=0)]
        work.scratch("totals", (max(starts[-1], 1),), kernel_type(work.inputs[0].dtype))

        def launch(entry: str, level: int) -> Launch:
            scalars = {"extent": extents[level], "chunks": extents[level + 1], "inner": inner}
            scalars |= {"level": starts[level], "above": starts[level + 1]}
            scalars |= {"exclusive": int(self.exclusive), "backward": int(self.reverse and not level)}
            size, constants = outer * extents[level + 1] * inner, {"CHUNK": _CHUNK, "FIRST": int(not level)}
            return combining("nn_scan", entry, work, size, self.kind, scalars, constants)

        levels = range(len(extents) - 1)
        return [launch("total_chunks", k) for k in levels[:-1]] + [
            launch("scan_chunks", k) for k in levels[::-1]
        ]


def scan(x: Symbol, kind: str, axis: int, *, exclusive: bool = False, reverse: bool = False) -> Symbol:
    return Scan(kind, axis_of(x, axis), exclusive, reverse)(x)
