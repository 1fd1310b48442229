"""Declares variables of clang's vector types, each once.

OpenCL compilers for CPUs are built on clang, and do far better with its own vectors than with the
language's vector built-ins, which end up as calls.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...graph.records import DType
from ...ir.expr import FLOAT, INT
from ..dialect import kernel_source, type_text
from ..render.scalar_code import Signature

SIGNED = {size: np.dtype(f"i{size}") for size in (1, 2, 4)}
SLICE, REGISTER = 16, 32  # bytes, as in kernels/vectors.kernel
CACHE_LINE = 64
# Unrolling or vectorising a loop that this marks would only take time to compile.
AS_WRITTEN = '_Pragma("clang loop vectorize(disable) unroll(disable)")'
BYTE = np.dtype(np.uint8)

Picks = Sequence[tuple[int, int]]


class Vector(NamedTuple):
    """A variable. A truth value is all ones or all zeros in a signed type."""

    name: str
    dtype: DType


def vector_definitions(lanes: int) -> list[str]:
    """`v_T` is a vector of T, and `m_T` the same in memory at any address."""
    return [
        *kernel_source("vectors").splitlines(),
        *(
            f"typedef {name} v_{name} __attribute__((ext_vector_type({lanes}))); "
            f"typedef v_{name} m_{name} __attribute__((aligned(1), may_alias));"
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
    """Vectors of `count` elements, end to end."""
    while len(parts) > 1:
        count *= 2
        parts = [shuffled(low, high, range(count)) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


class VectorText:
    """The statements of a loop: `before` it, what does not vary along it, and its `body`."""

    def __init__(self, signature: Signature, lanes: int) -> None:
        self.before: list[str] = []
        self.body: list[str] = []
        self.signature, self.lanes = signature, lanes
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
        return self.vector(dtype, f"__builtin_convertvector({vector.name}, {vector_type(dtype)})").name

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
        """The bytes of which number i is byte `picks[i][1]` of source `picks[i][0]`. Shuffles of shuffles combine."""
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
        """The parts of a vector that fill one register each."""
        parts = [vector.name]
        while len(parts) * REGISTER < self.lanes * vector.dtype.itemsize:
            parts = [f"{part}.{half}" for part in parts for half in ("lo", "hi")]
        return parts

    def nearest_bytes(self, vector: Vector) -> Vector:
        """Of 16 or 32 lanes of signed shorts or ints."""
        parts = self.registers(vector) * (REGISTER // self.lanes)
        packed = f"bytes_of_{type_text(vector.dtype)}s({', '.join(parts)})"
        return self.vector(BYTE, packed if self.lanes == REGISTER else f"{packed}.lo")
