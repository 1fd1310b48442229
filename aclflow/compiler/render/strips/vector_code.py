"""Renders the vector loop that computes one row."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

from ....graph.bounds import holds, narrowest, type_bounds
from ....graph.records import DType
from ....ir.expr import ALONG_X, ALONG_Y, BOOL, COMPARISONS, FLOAT, INT, UINT, Expr, uniform, walk, wrap
from ....ir.tensor import Plane
from ...dialect import type_text
from ...kernel import Level
from ...reads import cost_of_each
from ..lanes import lane_type
from ..scalar_code import OPERATORS, Signature, Statements, row_start
from . import neon
from .rings import Ring
from .vector_access import lane_pattern, with_gathers, with_picks
from .vector_pairs import PAIR_OPS, high_factors, high_half, pair_operation, unclamped, with_dots
from .vector_shuffles import MOST_CHANNELS, interleaved_stores, read_channel, read_pattern
from .vector_text import (
    AS_WRITTEN,
    BYTE,
    CACHE_LINE,
    REGISTER,
    SIGNED,
    SLICE,
    Lanes,
    Vector,
    VectorText,
    joined,
    vector_definitions,
    vector_type,
)
from .vector_windows import least_of_each, picked

_BUILTINS = {name: f"native({name})" for name in ("sqrt", "floor", "ceil", "rint")}
_WORTH_KEEPING = 3  # operations that cost more than reading their result
_READS = ("load", "gather", "pick")


class Line(NamedTuple):
    """A row for a loop to write, with its channels interleaved. It lies in `ring`, or else in an output."""

    pointer: str
    channels: Sequence[Expr]
    dtype: DType
    ring: Ring | None = None


def _per_column(expr: Expr) -> bool:
    return expr.varies & (ALONG_X | ALONG_Y) == ALONG_X


class RowLoop(VectorText):
    """Builds the statements that compute one row.

    Costly values that are the same on every row are computed once by `columns`, and only read here.
    """

    def __init__(
        self,
        signature: Signature,
        lanes: Lanes,
        width: int,
        rings: Mapping[Level, Ring],
        columns: Columns | None = None,
    ) -> None:
        super().__init__(signature, lanes)
        self.scalars = Statements(signature, self._place, self._first_lane)
        self._stores: list[str] = []  # after every load, since state may be updated in place
        self._width, self._rings, self._columns = width, rings, columns
        self._vectors: dict[Expr, Vector] = {}
        self._widest_use: dict[Expr, int] = defaultdict(int)

    def text(self) -> list[str]:
        """Returns the loop. Its body may use `x`, the first lane's column, and `turn`, the vector's number."""
        # A long needs no widening to be an offset. That pays in the short loops of 32 lanes, and not in others.
        kind = "long" if self.lanes == REGISTER else "int"
        width = self.scalars(uniform(self._width))
        counter, unit = ("pair", 2) if self.even_odd else ("x", 1)
        step, end = self.lanes // unit, f"{width} / {unit}"
        body = ["const long x = 2 * pair;"] * self.even_odd + self.body + self._stores
        # The outer loop runs again only for a last vector that steps back.
        return [
            *vector_definitions(self.lanes),
            *self.before,
            f"{AS_WRITTEN} for ({kind} {counter} = 0, turn = 0, last = {end} - {step};; {counter} = last) {{",
            f"    {AS_WRITTEN} do {{",
            *(f"        {line}" for line in body),
            f"    }} while (turn++, ({counter} += {step}) <= last);",
            f"    if ({counter} == last + {step}) break;",
            "}",
        ]

    def prefetch(self, plane: Plane, y: Expr) -> None:
        """Prefetches row `y` of `plane`, an equal share with each vector."""
        pixel = plane.channels * plane.element.itemsize
        size = pixel * self.lanes
        if plane.domain.width == self._width:
            offset = f"(long)x * {pixel}"
        else:
            offset = f"(long)turn * {self.scalars(uniform(-(-size * plane.domain.width // self._width)))}"
        place = f"(__global const uchar*){self.row(plane, row_start(plane, y))} + {offset}"
        self.body += [f"fetch_ahead({place} + {skip});" for skip in range(0, size, CACHE_LINE)]

    def _place(self, expr: Expr, line: str) -> None:
        (self.body if expr.varies & ALONG_X else self.before).append(line)

    def _first_lane(self, expr: Expr, _: Sequence[str]) -> str:
        return f"{self._staged_line(expr)}[x + {expr.value.dx}]"

    def pointer(self, element: str, base: str, start: Expr) -> str:
        cast = f"__global {element}*"
        return self.declare(self.before, cast, f"({cast}){base} + {self.scalars(start)}")

    def write(self, lines: Sequence[Line]) -> None:
        """Computes and stores `lines`. Pass all of a loop's lines in one call, so that they share their reads."""
        exprs = tuple(expr for line in lines for expr in line.channels)
        if self.lanes > 1:
            if not self.neon:  # NEON multiplies and adds in one instruction without pairing.
                exprs = with_dots(exprs)
            exprs = with_gathers(with_picks(exprs, self.lanes, self._width), self.lanes, self._width)
        remaining = iter(exprs)
        for pointer, channels, dtype, ring in lines:
            own = list(islice(remaining, len(channels)))
            if ring and ring.is_split:
                [vector] = self._evaluate(own, dtype)
                halves = zip(self._halves(ring, pointer, 0, dtype), ("lo", "hi"), strict=True)
                self._stores += [f"{place} = {vector.name}.{half};" for place, half in halves]
            elif self.lanes > 1:
                self._stores += interleaved_stores(self, pointer, self._evaluate(own, dtype))
            else:  # vectors of one lane can crash LLVM
                values = enumerate(self.scalars.all(own))
                self._stores += [
                    f"{pointer}[x * {len(own)} + {channel}] = {value};" for channel, value in values
                ]

    def _halves(self, ring: Ring, line: str, dx: int, dtype: DType) -> list[str]:
        """Returns the memory of a vector's even lanes and of its odd lanes, `dx` columns along a split line."""
        name = type_text(dtype)
        starts = self.scalars.all([ring.index(wrap(dx + lane)) for lane in (0, 1)])
        return [f"*(__global h_{name}*)({line} + {start} + pair)" for start in starts]

    def _evaluate(self, roots: Sequence[Expr], dtype: DType) -> list[Vector]:
        ordered = [expr for expr in walk(roots) if expr.varies & ALONG_X]
        for root in roots:
            self._widest_use[root] = max(self._widest_use[root], dtype.itemsize)
        needed, kept = set(roots), set()
        for expr in reversed(ordered):
            if expr not in needed:
                continue
            if self._is_kept(expr):
                kept.add(expr)
            elif expr.op not in _READS:
                need = 4 if expr.op in (*PAIR_OPS, "least") else lane_type(expr).itemsize
                need = 2 if self.neon and neon.multiplies_shorts(expr) else max(need, self._widest_use[expr])
                for arg in expr.args:
                    needed.add(arg)
                    self._widest_use[arg] = max(self._widest_use[arg], need)
        for expr in ordered:
            if expr in needed and expr not in self._vectors:
                self._vectors[expr] = self._recall(expr) if expr in kept else self._compute(expr)
        return [self._stored(root, dtype) for root in roots]

    def _stored(self, expr: Expr, dtype: DType) -> Vector:
        """Returns `expr` as the `dtype` in which it is stored.

        The instructions that pack values into bytes also clamp them, but clang seldom sees that it may use them.
        """
        if (
            dtype == BYTE
            and self.lanes >= SLICE
            and expr.dtype == INT
            and holds(type_bounds(BYTE), expr.bounds)
        ):
            clamp = unclamped(expr)
            vector = self._vectors.get(clamp[0] if clamp and clamp[1] == type_bounds(BYTE) else expr)
            if vector and vector.dtype in (SIGNED[2], INT):
                return self.nearest_bytes(vector)
        return Vector(self._as(expr, dtype), dtype)

    def _is_kept(self, expr: Expr) -> bool:
        if self._columns is None or not _per_column(expr):
            return False
        costs = accumulate(cost_of_each(each) for each in walk([expr]) if each.varies & ALONG_X)
        return any(cost > _WORTH_KEEPING for cost in costs)

    def _recall(self, expr: Expr) -> Vector:
        assert self._columns is not None
        dtype = expr.dtype if expr.is_float else narrowest(expr.bounds)
        if expr.dtype == BOOL or self._widest_use[expr] > dtype.itemsize:
            dtype = SIGNED[self._widest_use[expr]]
        return self.read(dtype, self._columns.keep(expr, dtype))

    def _as(self, expr: Expr, dtype: DType) -> str:
        if not expr.varies & ALONG_X:
            value = f"-(int){self.scalars(expr)}" if expr.dtype == BOOL else self.scalars(expr)
            return self.declare(self.before, vector_type(dtype), f"({type_text(dtype)})({value})")
        return self.convert(self._vectors[expr], dtype)

    def _compute(self, expr: Expr) -> Vector:
        match expr.op:
            case "x":
                columns = sorted(range(self.lanes), key=lambda column: self.even_odd and column % 2)
                return self.vector(
                    INT, f"(int)x + {self.each_lane(INT, lambda lane: str(columns[lane])).name}"
                )
            case "staged":
                return self._staged(expr)
            case "load":
                return self._load(expr)
            case "gather":
                return self._gather(expr)
            case "pick":
                assert self._columns is not None
                line = self.row(expr.value.plane, expr.args[0])
                return picked(self, expr, line, self._widest_use[expr], self._columns.keep)
            case "least":
                return least_of_each(self, self._as(expr.args[0], INT), expr.value)
            case "convert":
                return self._conversion(expr)
        if self.neon and (vector := self._for_neon(expr)):
            return vector
        factors = high_factors(expr)
        if any(self._vectors[each].dtype == INT for each in factors if each in self._vectors):
            return high_half(self, [self._as(each, INT) for each in factors])
        if expr.op in PAIR_OPS:
            return pair_operation(self, expr, [self._as(arg, INT) for arg in expr.args])
        if (
            expr.op in OPERATORS
            or expr.op in ("min", "max", "smaller", "larger", "select")
            or (expr.op == "abs" and not expr.is_float)
        ):
            return self._arithmetic(expr)
        args = [self._as(arg, FLOAT if arg.is_float else INT) for arg in expr.args]
        if expr.op == "abs":
            return self.vector(
                FLOAT, f"__builtin_astype(__builtin_astype({args[0]}, v_int) & 0x7fffffff, v_float)"
            )
        if self.lanes in (8, 16) and expr.op not in (*_BUILTINS, "half_value", "half_bits"):
            return self.vector(FLOAT, f"{expr.op}({', '.join(args)})")
        name = _BUILTINS.get(expr.op, expr.op)
        return self.each_lane(expr.dtype, lambda i: f"{name}({', '.join(f'{arg}[{i}]' for arg in args)})")

    def _for_neon(self, expr: Expr) -> Vector | None:
        """Returns `expr` in a form that suits NEON better than the usual one, if it has one."""
        if neon.multiplies_shorts(expr):
            a, b = (self.convert(Vector(self._as(arg, SIGNED[2]), SIGNED[2]), INT) for arg in expr.args)
            return self.vector(INT, f"{a} * {b}")
        if self._widest_use[expr] <= 2 and neon.takes_high_halves(expr):
            return neon.high_halves(self, self._as(expr.args[0], INT), expr.args[1].value - 16)
        if reciprocal := neon.reciprocal(expr):
            return neon.quotient(self, self._as(expr.args[0], neon.USHORT), *reciprocal)
        return None

    def _arithmetic(self, expr: Expr) -> Vector:
        dtype = lane_type(expr)
        if dtype == BOOL:
            dtype = min((self._vectors[arg].dtype for arg in expr.args if arg in self._vectors), key=str)
        # Narrowing a value only to widen it again further on would cost more than it saves.
        held = max(self._vectors[arg].dtype.itemsize for arg in expr.args if arg in self._vectors)
        if (size := min(held, self._widest_use[expr])) > dtype.itemsize:
            dtype = SIGNED[size]
        mask = SIGNED[dtype.itemsize]
        if expr.op == "select":
            test, a, b = expr.args
            return self.vector(dtype, f"{self._as(test, mask)} ? {self._as(a, dtype)} : {self._as(b, dtype)}")
        first, *rest = (self._as(arg, dtype) for arg in expr.args)
        if expr.op == "abs":
            return self.vector(
                dtype, f"{first} > -{first} ? {first} : -{first}" if dtype.kind == "i" else first
            )
        if expr.op in ("min", "max"):
            return self.vector(
                dtype, f"{first} {'<' if expr.op == 'min' else '>'} {rest[0]} ? {first} : {rest[0]}"
            )
        if expr.op in ("smaller", "larger"):
            wins = f"({first} {'<' if expr.op == 'smaller' else '>'} {rest[0]}) | ({first} != {first})"
            return self.vector(dtype, f"{wins} ? {first} : {rest[0]}")
        return self.vector(
            mask if expr.op in COMPARISONS else dtype, f"{first} {OPERATORS[expr.op]} {rest[0]}"
        )

    def _conversion(self, expr: Expr) -> Vector:
        source = self._vectors[expr.args[0]]
        if expr.args[0].dtype == BOOL:
            source = self.vector(source.dtype, f"-{source.name}")
        if expr.is_float or expr.args[0].is_float or expr.bounds != expr.args[0].bounds:
            dtype = INT if expr.dtype == UINT and expr.bounds[1] < 1 << 31 else expr.dtype
            return Vector(self.convert(source, dtype), dtype)
        return source

    def row(self, plane: Plane, start: Expr) -> str:
        return self.pointer(type_text(plane.element), self.signature.buffer(plane), start)

    def _staged_line(self, expr: Expr) -> str:
        level, channel, dy, _ = expr.value
        ring = self._rings[level]
        return self.pointer(ring.type, ring.name, ring.start(channel, dy))

    def _staged(self, expr: Expr) -> Vector:
        level, dx, line = expr.value.level, expr.value.dx, self._staged_line(expr)
        ring, element = self._rings[level], level.plane.element
        if ring.is_split:
            return self.vector(element, joined(self._halves(ring, line, dx, element), self.lanes // 2))
        return self.read(element, f"{line} + x + {dx}")

    def _load(self, expr: Expr) -> Vector:
        plane, pattern = expr.value.plane, lane_pattern(expr, self.lanes, self._width)
        assert pattern is not None
        count, least = plane.channels, min(pattern)
        line = self.row(plane, row_start(plane, expr.args[0]))
        start = f"{line} + ({self.scalars(expr.args[1])} + {least}) * {count}"
        if count == 1 and pattern == tuple(range(self.lanes)):
            return self.read(plane.element, start)
        if self.neon and count <= MOST_CHANNELS and pattern == tuple(range(self.lanes)):
            return read_channel(self, start, expr.value)
        use = max(self._widest_use[expr], SLICE // self.lanes)
        return read_pattern(self, start, expr.value, tuple(offset - least for offset in pattern), use)

    def _gather(self, expr: Expr) -> Vector:
        plane, dtype = expr.value
        start, index = expr.args
        if start.varies & ALONG_X:
            start, index = uniform(0), start + index
        line = self.row(plane, start)
        read = "{}[{}]" if dtype == plane.element else "*(__global const loose_int*)({} + {})"
        if self._columns is not None and _per_column(index):
            kept = self._columns.keep(index, INT)
            return self.each_lane(dtype, lambda lane: read.format(line, f"({kept})[{lane}]"))
        # Moving an index out of a vector is what a gather costs, so they go two at a time.
        wide = f"ulong{self.lanes // 2}"
        pairs = self.declare(self.body, wide, f"as_{wide}({self._evaluate([index], INT)[0].name})")
        halves = "(uint){}[{}]", "({}[{}] >> 32)"
        return self.each_lane(
            dtype, lambda lane: read.format(line, halves[lane % 2].format(pairs, lane // 2))
        )


class Columns(RowLoop):
    """A loop that each strip runs once, to precompute values that depend on the column alone.

    It fills the array called `name` with `column_bytes` for each lane of each vector. One vector's values lie
    together.
    """

    def __init__(self, signature: Signature, lanes: Lanes, width: int) -> None:
        super().__init__(signature, lanes, width, {})
        self.name = f"columns{self.lanes}"
        self.column_bytes = 0
        self._addresses: dict[tuple[Expr, DType], str] = {}

    def keep(self, expr: Expr, dtype: DType) -> str:
        """Precomputes `expr`, and returns the address at which a loop with the same lanes finds its vector."""
        if (expr, dtype) not in self._addresses:
            [value] = self._evaluate(with_gathers([expr], self.lanes, self._width), dtype)
            place = f"({self.name} + ((long)turn * {self.name}_bytes + {self.column_bytes}) * {self.lanes})"
            self._stores.append(f"*(__global m_{type_text(dtype)}*){place} = {value.name};")
            self._addresses[expr, dtype] = f"(__global const {type_text(dtype)}*){place}"
            self.column_bytes += 4
        return self._addresses[expr, dtype]
