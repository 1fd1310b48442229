"""Renders one row's loop with clang's vector types.

OpenCL compilers for CPUs are built on clang, and do far better with its own vectors than with the
language's vector built-ins, which end up as calls.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..graph.expr import ALONG_X, BOOL, COMPARISONS, FLOAT, INT, UINT, Expr, uniform, walk
from ..graph.records import DType
from .dialect import type_text
from .kernel import Kernel, Level
from .lanes import lane_type
from .scalar_code import OPERATORS, Signature, Statements, row_start
from .vector_access import is_gathered, lane_pattern, with_gathers

_BUILTINS = {name: f"__builtin_{name}f" for name in ("sqrt", "floor", "ceil", "rint")}
_CROWDED = 160  # values in a gathering loop, beyond which 16 lanes of each spill out of the registers
_MASKS = {size: np.dtype(f"i{size}") for size in (1, 2, 4)}


class Vector(NamedTuple):
    """A variable. A truth value is all ones or all zeros in a signed type."""

    name: str
    dtype: DType


def lane_count(kernel: Kernel) -> int:
    """32 where pixels are narrow, 8 where gathers crowd the registers, and 1 for rows too short for vectors."""
    width = kernel.domain.width
    if width < 16:
        return 1
    moving = [expr for expr in kernel.exprs if expr.varies & ALONG_X]
    if any(is_gathered(expr, 16, width) for expr in moving):
        return 8 if len(moving) > _CROWDED else 16
    positions = {arg for expr in moving if expr.op == "load" for arg in walk(expr.args)}
    wide = any(e.is_float or e.bounds[1] - e.bounds[0] > 0xFFFF for e in moving if e not in positions)
    # Processors shuffle bytes well only within 16 of them.
    interleaved = any(plane.channels > 1 for plane in (*kernel.loaded, *kernel.outputs))
    return (
        16
        if wide or interleaved or width < 32 or any(is_gathered(expr, 32, width) for expr in moving)
        else 32
    )


def vector_typedefs(lanes: int) -> list[str]:
    """`v_T` is a vector of T, and `m_T` the same in memory at any address."""
    return [
        f"typedef {name} v_{name} __attribute__((ext_vector_type({lanes}))); "
        f"typedef v_{name} m_{name} __attribute__((aligned(1), may_alias));"
        for name in ("uchar", "char", "ushort", "short", "uint", "int", "float")
    ]


def _vector_type(dtype: DType) -> str:
    return f"v_{type_text(dtype)}"


class RowLoop:
    """The statements for one row: `before` the loop, what does not vary along it, and its `body`."""

    def __init__(
        self,
        signature: Signature,
        lanes: int,
        width: int,
        line_of: Callable[[Level, int, int], tuple[str, Expr]],
    ) -> None:
        self.before: list[str] = []
        self.body: list[str] = []
        self._stores: list[str] = []  # after every load, since state may be updated in place
        self.scalars = Statements(signature, self._place, self._first_lane)
        self._signature, self._lanes, self._width, self._line_of = signature, lanes, width, line_of
        self._vectors: dict[Expr, Vector] = {}
        self._declared: dict[str, str] = {}
        self._shuffled: dict[tuple[str, int], tuple[str, int]] = {}
        self._widest_use: dict[Expr, int] = defaultdict(int)

    def text(self) -> list[str]:
        last = f"{self.scalars(uniform(self._width))} - {self._lanes}"
        return [
            *self.before,
            f"for (int next = 0; next < {last} + {self._lanes}; next += {self._lanes}) {{",
            f"    const int x = next < {last} ? next : {last};",
            *(f"    {line}" for line in (*self.body, *self._stores)),
            "}",
        ]

    def _place(self, expr: Expr, line: str) -> None:
        (self.body if expr.varies & ALONG_X else self.before).append(line)

    def _first_lane(self, expr: Expr, _: Sequence[str]) -> str:
        return f"{self._staged_line(expr)}[x + {expr.value.dx}]"

    def _declare(self, lines: list[str], type_name: str, text: str) -> str:
        key = f"{type_name} {text}"
        if key not in self._declared:
            self._declared[key] = self._signature.fresh("v")
            lines.append(f"{type_name} {self._declared[key]} = {text};")
        return self._declared[key]

    def _vector(self, dtype: DType, text: str) -> Vector:
        return Vector(self._declare(self.body, _vector_type(dtype), text), dtype)

    def pointer(self, element: str, base: str, start: Expr) -> str:
        cast = f"__global {element}*"
        return self._declare(self.before, cast, f"({cast}){base} + {self.scalars(start)}")

    def write(self, line: str, exprs: Sequence[Expr], dtype: DType) -> None:
        """Store `exprs` as interleaved channels of a row."""
        if self._lanes > 1:
            self._store(line, self._evaluate(exprs, dtype), dtype)
        else:  # vectors of one lane can crash LLVM
            values = enumerate(self.scalars.all(exprs))
            self._stores += [f"{line}[x * {len(exprs)} + {channel}] = {value};" for channel, value in values]

    def _evaluate(self, exprs: Sequence[Expr], dtype: DType) -> list[Vector]:
        roots = with_gathers(exprs, self._lanes, self._width)
        # The coordinates of a regular load are needed for one lane only, and clang drops the unused rest.
        ordered = list(walk(roots))
        for root in roots:
            self._widest_use[root] = max(self._widest_use[root], dtype.itemsize)
        for expr in reversed(ordered):
            need = max(self._widest_use[expr], 4 if expr.op == "gather" else lane_type(expr).itemsize)
            for arg in expr.args:
                self._widest_use[arg] = max(self._widest_use[arg], need)
        for expr in ordered:
            if expr.varies & ALONG_X and expr not in self._vectors:
                self._vectors[expr] = self._compute(expr)
        return [Vector(self._as(root, dtype), dtype) for root in roots]

    def _store(self, line: str, channels: Sequence[Vector], dtype: DType) -> None:
        count, lanes = len(channels), self._lanes
        for part in range(count):
            picks = [divmod(part * lanes + lane, count)[::-1] for lane in range(lanes)]
            value = self._shuffle([channel.name for channel in channels], picks, dtype)
            self._stores.append(
                f"*(__global m_{type_text(dtype)}*)({line} + x * {count} + {part * lanes}) = {value};"
            )

    def _shuffle(self, sources: Sequence[str], picks: Sequence[tuple[int, int]], dtype: DType) -> str:
        """The vector whose lane i is lane `picks[i][1]` of source `picks[i][0]`. Shuffles of shuffles combine."""
        wanted = [
            self._shuffled.get((sources[source], lane), (sources[source], lane)) for source, lane in picks
        ]
        result, *others = dict.fromkeys(name for name, _ in wanted)
        held = [lane if name == result else -1 for name, lane in wanted]
        if held == list(range(self._lanes)):
            return result
        for other in others or [result]:
            order = [
                self._lanes + lane if name == other else held[i] for i, (name, lane) in enumerate(wanted)
            ]
            result = self._vector(
                dtype, f"__builtin_shufflevector({result}, {other}, {str(order)[1:-1]})"
            ).name
            held = [i if index >= 0 else -1 for i, index in enumerate(order)]
        self._shuffled.update({(result, lane): origin for lane, origin in enumerate(wanted)})
        return result

    def _as(self, expr: Expr, dtype: DType) -> str:
        if not expr.varies & ALONG_X:
            value = f"-(int){self.scalars(expr)}" if expr.dtype == BOOL else self.scalars(expr)
            return self._declare(self.before, _vector_type(dtype), f"({type_text(dtype)})({value})")
        return self._convert(self._vectors[expr], dtype)

    def _convert(self, vector: Vector, dtype: DType) -> str:
        if vector.dtype == dtype:
            return vector.name
        if (vector.dtype == FLOAT) != (dtype == FLOAT) and min(vector.dtype.itemsize, dtype.itemsize) < 4:
            vector = Vector(self._convert(vector, INT), INT)
        return self._vector(dtype, f"__builtin_convertvector({vector.name}, {_vector_type(dtype)})").name

    def _each_lane(self, dtype: DType, lane: Callable[[int], str]) -> Vector:
        return self._vector(dtype, "{" + ", ".join(map(lane, range(self._lanes))) + "}")

    def _compute(self, expr: Expr) -> Vector:
        match expr.op:
            case "x":
                return self._vector(INT, f"x + {self._each_lane(INT, str).name}")
            case "staged":
                element = expr.value.level.plane.element
                return self._read(element, f"{self._staged_line(expr)} + x + {expr.value.dx}")
            case "load":
                return self._load(expr)
            case "gather":
                return self._gather(expr)
            case "convert":
                return self._conversion(expr)
        if (
            expr.op in OPERATORS
            or expr.op in ("min", "max", "select")
            or (expr.op == "abs" and not expr.is_float)
        ):
            return self._arithmetic(expr)
        args = [self._as(arg, FLOAT if arg.is_float else INT) for arg in expr.args]
        if expr.op == "abs":
            return self._vector(
                FLOAT, f"__builtin_astype(__builtin_astype({args[0]}, v_int) & 0x7fffffff, v_float)"
            )
        if self._lanes in (8, 16) and expr.op not in (*_BUILTINS, "half_value", "half_bits"):
            return self._vector(FLOAT, f"{expr.op}({', '.join(args)})")
        name = _BUILTINS.get(expr.op, expr.op)
        return self._each_lane(expr.dtype, lambda i: f"{name}({', '.join(f'{arg}[{i}]' for arg in args)})")

    def _arithmetic(self, expr: Expr) -> Vector:
        dtype = lane_type(expr)
        if dtype == BOOL:
            dtype = min((self._vectors[arg].dtype for arg in expr.args if arg in self._vectors), key=str)
        # Narrowing a value only to widen it again further on would cost more than it saves.
        held = max(self._vectors[arg].dtype.itemsize for arg in expr.args if arg in self._vectors)
        if (size := min(held, self._widest_use[expr])) > dtype.itemsize:
            dtype = _MASKS[size]
        mask = _MASKS[dtype.itemsize]
        if expr.op == "select":
            test, a, b = expr.args
            return self._vector(
                dtype, f"{self._as(test, mask)} ? {self._as(a, dtype)} : {self._as(b, dtype)}"
            )
        first, *rest = (self._as(arg, dtype) for arg in expr.args)
        if expr.op == "abs":
            return self._vector(
                dtype, f"{first} > -{first} ? {first} : -{first}" if dtype.kind == "i" else first
            )
        if expr.op in ("min", "max"):
            return self._vector(
                dtype, f"{first} {'<' if expr.op == 'min' else '>'} {rest[0]} ? {first} : {rest[0]}"
            )
        return self._vector(
            mask if expr.op in COMPARISONS else dtype, f"{first} {OPERATORS[expr.op]} {rest[0]}"
        )

    def _conversion(self, expr: Expr) -> Vector:
        source = self._vectors[expr.args[0]]
        if expr.args[0].dtype == BOOL:
            source = self._vector(source.dtype, f"-{source.name}")
        if expr.is_float or expr.args[0].is_float or expr.bounds != expr.args[0].bounds:
            dtype = INT if expr.dtype == UINT and expr.bounds[1] < 1 << 31 else expr.dtype
            return Vector(self._convert(source, dtype), dtype)
        return source

    def _staged_line(self, expr: Expr) -> str:
        level, channel, dy, _ = expr.value
        return self.pointer(type_text(level.plane.element), *self._line_of(level, channel, dy))

    def _read(self, dtype: DType, address: str) -> Vector:
        return self._vector(dtype, f"*(__global const m_{type_text(dtype)}*)({address})")

    def _load(self, expr: Expr) -> Vector:
        """Reads exactly the pixels between the outermost lanes, and shuffles them into place."""
        plane, channel = expr.value[:2]
        pattern = lane_pattern(expr, self._lanes, self._width)
        assert pattern is not None
        dtype, lanes, count = plane.element, self._lanes, plane.channels
        line = self.pointer(type_text(dtype), self._signature.buffer(plane), row_start(plane, expr.args[0]))
        start = f"{line} + ({self.scalars(expr.args[1])} + {min(pattern)}) * {count}"
        span = (max(pattern) - min(pattern) + 1) * count
        wanted = [(offset - min(pattern)) * count + channel for offset in pattern]
        if span < lanes:
            short = self._each_lane(dtype, lambda i: f"({start})[{i}]" if i < span else "0")
            return Vector(self._shuffle([short.name], [(0, index) for index in wanted], dtype), dtype)
        firsts = [min(first, span - lanes) for first in range(0, span, lanes)]
        parts = [self._read(dtype, f"{start} + {first}").name for first in firsts]
        picks = [(index // lanes, index - firsts[index // lanes]) for index in wanted]
        return Vector(self._shuffle(parts, picks, dtype), dtype)

    def _gather(self, expr: Expr) -> Vector:
        plane, dtype = expr.value
        start, index = expr.args
        if start.varies & ALONG_X:
            start, index = uniform(0), start + index
            self._evaluate([index], INT)
        line = self.pointer(type_text(plane.element), self._signature.buffer(plane), start)
        # Moving an index out of a vector is what a gather costs, so they go two at a time.
        wide = f"ulong{self._lanes // 2}"
        pairs = self._declare(self.body, wide, f"as_{wide}({self._as(index, INT)})")
        read = "{}[{}]" if dtype == plane.element else "*(__global const loose_int*)({} + {})"
        halves = "(uint){}[{}]", "({}[{}] >> 32)"
        return self._each_lane(
            dtype, lambda lane: read.format(line, halves[lane % 2].format(pairs, lane // 2))
        )
