"""Writes OpenCL C statements on clang's vector types.

OpenCL compilers for CPUs are built on clang, and do far better with its own vectors than with the
language's vector built-ins, which end up as calls.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ....graph.records import DType
from ....ir.expr import FLOAT, INT, Expr
from ...dialect import kernel_source, type_text
from ..scalar_code import Signature

SIGNED = {size: np.dtype(f"i{size}") for size in (1, 2, 4)}
SLICE, REGISTER = 16, 32  # bytes, as in kernels/vectors.kernel
CACHE_LINE = 64
# Unrolling or vectorising a loop that this marks would only take time to compile.
AS_WRITTEN = '_Pragma("clang loop vectorize(disable) unroll(disable)")'
BYTE = np.dtype(np.uint8)

Picks = Sequence[tuple[int, int]]


class Vector(NamedTuple):
    """A vector variable in the source. A boolean lane is all ones or all zeros, in a signed type."""

    name: str
    dtype: DType


class Lanes(NamedTuple):
    """How many columns a loop computes at once, and whether it uses the layout of `even_odd.py`.

    With `neon`, the loop is written in the forms that suit Arm. They are still right on any processor.
    """

    number: int
    even_odd: bool = False
    neon: bool = False


def is_wide(expr: Expr) -> bool:
    """Returns whether the values of `expr` need more than 16 bits."""
    return expr.is_float or expr.bounds[1] - expr.bounds[0] > 0xFFFF


def register_definitions() -> list[str]:
    """Returns the types and macros that work on whole registers, whatever the number of lanes."""
    return kernel_source("vectors").splitlines()


def vector_definitions(lanes: int) -> list[str]:
    """Returns the types of one loop. `v_T` is a vector of T, and `m_T` is the same in memory at any address.

    `h_T` is half of a vector of 32 lanes in memory.
    """
    return [
        *(
            f"typedef {name} v_{name} __attribute__((ext_vector_type({lanes}))); "
            f"typedef v_{name} m_{name} __attribute__((aligned(1), may_alias)); "
            f"typedef {name}16 h_{name} __attribute__((aligned(1), may_alias));"
            for name in ("uchar", "char", "ushort", "short", "uint", "int", "float")
        ),
        f"typedef short v_pairs __attribute__((ext_vector_type({2 * lanes})));",
    ]


def vector_type(dtype: DType) -> str:
    return f"v_{type_text(dtype)}"


@lru_cache(maxsize=256)
def _listed(numbers: tuple[int, ...]) -> str:
    return str(numbers)[1:-1]


def shuffled(first: str, second: str, order: Iterable[int]) -> str:
    return f"__builtin_shufflevector({first}, {second}, {_listed(tuple(order))})"


def joined(parts: Sequence[str], count: int) -> str:
    """Returns the concatenation of `parts`, which are vectors of `count` elements each."""
    while len(parts) > 1:
        count *= 2
        parts = [shuffled(low, high, range(count)) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


class VectorText:
    """Collects the statements of one loop, and declares each distinct value once.

    `body` has the statements inside the loop, and `before` has those that do not vary along it.
    """

    def __init__(self, signature: Signature, lanes: Lanes) -> None:
        self.before: list[str] = []
        self.body: list[str] = []
        self.signature, self.lanes, self.even_odd = signature, lanes.number, lanes.even_odd
        self.neon = lanes.neon
        self._declared: dict[str, str] = {}
        self._shuffled: dict[tuple[str, int], tuple[str, int]] = {}

    def declare(self, lines: list[str], type_name: str, text: str) -> str:
        key = f"{type_name} {text}"
        if key not in self._declared:
            self._declared[key] = self.signature.fresh("v")
            lines.append(f"{type_name} {self._declared[key]} = {text};")
        return self._declared[key]

    def vector(self, dtype: DType, text: str) -> Vector:
        return Vector(self.declare(self.body, vector_type(dtype), text), dtype)

    def each_lane(self, dtype: DType, lane: Callable[[int], str]) -> Vector:
        return self.vector(dtype, "{" + ", ".join(map(lane, range(self.lanes))) + "}")

    def read(self, dtype: DType, address: str) -> Vector:
        return self.vector(dtype, f"*(__global const m_{type_text(dtype)}*)({address})")

    def convert(self, vector: Vector, dtype: DType) -> str:
        if vector.dtype == dtype:
            return vector.name
        if (vector.dtype == FLOAT) != (dtype == FLOAT) and min(vector.dtype.itemsize, dtype.itemsize) < 4:
            vector = Vector(self.convert(vector, INT), INT)
        if self.even_odd and (vector.dtype.itemsize == 1) != (dtype.itemsize == 1):
            if dtype.itemsize > 1:
                return self.convert(self._split_bytes(vector), dtype)
            return self._merged_bytes(self.convert(vector, SIGNED[2]), dtype).name
        return self.vector(dtype, f"__builtin_convertvector({vector.name}, {vector_type(dtype)})").name

    def _split_bytes(self, vector: Vector) -> Vector:
        """Widens bytes to shorts, with the even columns first."""
        words = f"as_{'u' if vector.dtype == BYTE else ''}short16({vector.name})"
        halves = joined([f"{words} << 8 >> 8", f"{words} >> 8"], self.lanes // 2)
        return self.reinterpreted(halves, SIGNED[2])

    def _merged_bytes(self, shorts: str, dtype: DType) -> Vector:
        """Narrows shorts that have the even columns first to bytes in their natural order."""
        return self.reinterpreted(f"({shorts}.lo & (short)255) | {shorts}.hi << 8", dtype)

    def bytes(self, count: int, text: str) -> str:
        return self.declare(self.body, f"bytes{count}", text)

    def to_bytes(self, vector: Vector) -> str:
        count = self.lanes * vector.dtype.itemsize
        return (
            vector.name
            if vector.dtype == BYTE
            else self.bytes(count, f"__builtin_astype({vector.name}, bytes{count})")
        )

    def from_bytes(self, name: str, dtype: DType) -> Vector:
        return Vector(name, dtype) if dtype == BYTE else self.reinterpreted(name, dtype)

    def reinterpreted(self, text: str, dtype: DType) -> Vector:
        return self.vector(dtype, f"__builtin_astype({text}, {vector_type(dtype)})")

    def shuffle(self, sources: Sequence[str], picks: Picks) -> str:
        """Returns a vector with one byte for each of `picks`, which are pairs of a source's number and an index.

        A shuffle of an earlier shuffle reads that one's sources directly.
        """
        count = len(picks)
        wanted = [self._shuffled.get((sources[source], at), (sources[source], at)) for source, at in picks]
        result, *others = dict.fromkeys(name for name, _ in wanted)
        held = [at if name == result else -1 for name, at in wanted]
        if held == list(range(count)):
            return result
        for other in others or [result]:
            order = [count + at if name == other else held[i] for i, (name, at) in enumerate(wanted)]
            result = self.bytes(count, shuffled(result, other, order))
            held = [i if index >= 0 else -1 for i, index in enumerate(order)]
        self._shuffled.update({(result, at): origin for at, origin in enumerate(wanted)})
        return result

    def registers(self, vector: Vector) -> list[str]:
        """Returns the parts of a vector that fill one register each."""
        parts = [vector.name]
        while len(parts) * REGISTER < self.lanes * vector.dtype.itemsize:
            parts = [f"{part}.{half}" for part in parts for half in ("lo", "hi")]
        return parts

    def nearest_bytes(self, vector: Vector) -> Vector:
        """Saturates 16 or 32 lanes of signed shorts or ints to bytes."""
        parts = self.registers(vector) * (REGISTER // self.lanes)
        packed = f"bytes_of_{type_text(vector.dtype)}s({', '.join(parts)})"
        if self.even_odd:
            name = self.vector(BYTE, packed).name
            order = (lane // 2 + lane % 2 * self.lanes // 2 for lane in range(self.lanes))
            return self.vector(BYTE, shuffled(name, name, order))
        return self.vector(BYTE, packed if self.lanes == REGISTER else f"{packed}.lo")
