"""The GPU schedule for large images. Each work-item computes a block of pixels, and keeps its levels in registers.

It reads and writes 16 bytes at a time, and needs no barrier. Blocks tile the image exactly, so only the outermost
ones reach past an edge, and they take the border's values from their own registers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, reduce
from operator import or_
from typing import NamedTuple

from ...ir.arithmetic import clamp, wrap_around
from ...ir.expr import ALONG_X, ALONG_Y, INT, UINT, Expr, X, Y, binary, convert, make, uniform, walk, where
from ...ir.routine import MAX_GROUPS, Launch, Target
from ...ir.tensor import Plane
from ..choices import Chooser
from ..dialect import type_text
from ..kernel import Kernel, Level, Scheduled
from .block_access import WIDEST, AccessPattern, access_bytes, access_pattern, pixel_bytes
from .scalar_code import Signature, Statements, row_start

_FEWEST_PIXELS = 1 << 18  # smaller images need more work-items than blocks would give
_LOOKUP_SIZE = 1 << 16
_GROUPS = (32, 4), (16, 4), (32, 8), (64, 2), (16, 8), (32, 2), (8, 8), (128, 1), (64, 4), (32, 1), (16, 16)


class BlockShape(NamedTuple):
    """The size of the block of pixels that one work-item computes."""

    rows: int
    columns: int


class _Word(NamedTuple):
    """The payload of a 32-bit read: lane `lane` of a vector of `lanes` words, whose index is the read's operand."""

    plane: Plane
    lanes: int
    lane: int


class _UnalignedAccess(Exception):
    """Raised when a load or a store cannot be done in whole aligned words."""


def block_shapes(kernel: Kernel, target: Target) -> Iterator[BlockShape]:
    """Yields the block shapes that tile the image and are cheap enough, starting with the likely fastest."""
    depth, height, width = kernel.domain
    if depth * height * width < _FEWEST_PIXELS:
        return
    halo_y = max((level.halo_y for level in kernel.levels), default=0)
    halo_x = max((level.halo_x for level in kernel.levels), default=0)
    operations = sum(
        bool(each.varies) for each in _needed([*kernel.values, *(e for v in kernel.levels for e in v.exprs)])
    )
    rows_read = {each.args[0] for each in kernel.exprs if each.op == "load" and each.varies & ALONG_Y}
    stencil = bool(kernel.levels) or len(rows_read) > 1
    planes = [plane for plane in (*kernel.outputs, *kernel.loaded) if math.prod(plane.domain) > _LOOKUP_SIZE]
    widest = WIDEST // max(plane.element.itemsize for plane in planes)
    shapes = [
        BlockShape(r, c) for r in ((8, 6, 4, 2, 1) if stencil else (2, 1)) for c in (16, 8, 4) if c <= widest
    ]
    for rows, columns in sorted(shapes, key=lambda shape: (-shape.rows * shape.columns, -shape.columns)):
        tiles = not (height % rows or width % columns) and height >= 4 * rows and width >= 4 * columns
        cost = operations * (rows + halo_y) * (columns + halo_x)
        if tiles and halo_y < rows and halo_x < columns and cost <= target.item_operations:
            yield BlockShape(rows, columns)


def render_blocks(kernel: Kernel, target: Target, block: BlockShape, choose: Chooser) -> Scheduled | None:
    """Returns the kernel's launch for this block shape, or None if its loads or stores do not line up with it."""
    writer = _BlockWriter(kernel, target, block)
    try:
        source = writer.source()
    except _UnalignedAccess:
        return None
    depth, height, width = kernel.domain
    grid = width // block.columns, height // block.rows, depth
    fitting = [
        (x, y)
        for x, y in _GROUPS
        if x * y <= target.max_group and max(grid[0] / x, grid[1] / y) <= MAX_GROUPS
    ]
    group = choose("group", fitting or _GROUPS[:1])
    return Launch(source, "fused", grid, group, scalars=writer.signature.scalars), writer.signature.buffers


def _is_streamed(expr: Expr) -> bool:
    """Returns whether `expr` loads from an image along the row, rather than from a table or once for the row."""
    return (
        expr.op == "load"
        and bool(expr.varies & ALONG_X)
        and math.prod(expr.value.plane.domain) > _LOOKUP_SIZE
    )


def _needed(roots: Sequence[Expr]) -> list[Expr]:
    """Returns the expressions that `roots` need, operands first, without the coordinates of streamed loads."""
    ordered, wanted = list(walk(roots)), set(roots)
    for expr in reversed(ordered):
        if expr in wanted and not _is_streamed(expr):
            wanted.update(expr.args)
    return [expr for expr in ordered if expr in wanted]


class _BlockAxis:
    """One axis of an image of `size` pixels, in blocks of `block`. `index` is the number of the current block."""

    def __init__(self, index: Expr, size: int, block: int) -> None:
        self.index, self.size, self.block = index, size, block
        self.is_first = binary("eq", index, 0)
        self.is_last = binary("eq", index, uniform(size // block - 1))

    def position(self, place: int) -> Expr:
        position = self.index * self.block + place
        return position if 0 <= place < self.block else clamp(position, 0, uniform(self.size - 1))

    def access_pattern(self, index: Expr, place: int, limit: int) -> AccessPattern:
        if (found := access_pattern(index, self.index, self.size, self.block, place, limit)) is None:
            raise _UnalignedAccess
        return found

    def border_at(self, place: int, mode: str) -> tuple[Expr, int]:
        """Returns, for a `place` outside the block, a test of whether it is outside the image, and its substitute."""
        test, edge = (self.is_first, 0) if place < 0 else (self.is_last, self.block - 1)
        return test, 2 * edge - place if mode == "reflect" else edge


class _BlockWriter:
    """Generates the source of a kernel in which each work-item computes one block."""

    def __init__(self, kernel: Kernel, target: Target, block: BlockShape) -> None:
        self.signature = Signature(kernel.outputs)
        self._kernel, self._has_vectors = kernel, target.language == "opencl"
        self._down = _BlockAxis(Y, kernel.domain.height, block.rows)
        self._across = _BlockAxis(X, kernel.domain.width, block.columns)
        self._lines: list[str] = []
        self._statements = Statements(self.signature, lambda _, line: self._lines.append(line), self._read)
        self._vectors: dict[tuple[Plane, int, str], str] = {}
        self._order, self._at = cache(_needed), cache(self._evaluate)

    def source(self) -> str:
        across, down = self._across, self._down
        for row in range(down.block):
            # Stores follow all of their row's loads, since state may be updated in place.
            stores = [line for item in self._kernel.outputs.items() for line in self._store(*item, row)]
            self._lines += stores
        right, bottom = self._statements.all([uniform(each.size // each.block) for each in (across, down)])
        head = [
            "int x = global_x, y = global_y, z = global_z;",
            f"if (x >= {right} || y >= {bottom}) return;",
        ]
        return "\n".join(["void fused() {", *(f"    {line}" for line in (*head, *self._lines)), "}"])

    def _evaluate(self, exprs: tuple[Expr, ...], row: int, column: int) -> tuple[Expr, ...]:
        """Returns `exprs` at a position in or near the block, counted from the block's corner."""
        moved = {X: self._across.position(column), Y: self._down.position(row)}
        for expr in self._order(exprs):
            if expr.op == "staged":
                level, channel, dy, dx = expr.value
                moved[expr] = self._level(level, channel, row + dy, column + dx)
            elif _is_streamed(expr):
                moved[expr] = self._load(expr, row, column)
            elif expr not in moved:
                args = tuple(moved[arg] for arg in expr.args)
                moved[expr] = make(expr.op, args, expr.dtype, expr.bounds, expr.value, expr.varies)
        return tuple(moved[expr] for expr in exprs)

    def _level(self, level: Level, channel: int, row: int, column: int) -> Expr:
        border = level.border

        def bordered(axis: _BlockAxis, place: int, value: Callable[[int], Expr]) -> Expr:
            if 0 <= place < axis.block:
                return value(place)
            outside, inner = axis.border_at(place, border.mode)
            return where(outside, border.values[channel] if border.values else value(inner), value(place))

        def in_column(at: int) -> Expr:
            return bordered(self._down, row, lambda place: self._at(level.exprs, place, at)[channel])

        return bordered(self._across, column, in_column)

    def _load(self, load: Expr, row: int, column: int) -> Expr:
        plane, channel = load.value[:2]
        down, across = self._down, self._across
        step, offset, first, last = down.access_pattern(load.args[0], row, plane.domain.height)
        shift = where(down.is_first, first, where(down.is_last, last, offset))
        start = row_start(plane, Y * step + shift) * plane.element.itemsize

        step, offset, first, last = across.access_pattern(load.args[1], column, plane.domain.width)
        whole = step * (across.size // across.block) <= plane.domain.width
        if step <= 0 or not whole or access_bytes(plane, step) < 4 or abs(offset) > 2 * step + WIDEST:
            raise _UnalignedAccess
        own, at_first, at_last = (
            self._element(plane, start, step, k, channel) for k in (offset, first, last)
        )
        return where(across.is_first, at_first, where(across.is_last, at_last, own))

    def _element(self, plane: Plane, start: Expr, step: int, pixel: int, channel: int) -> Expr:
        """Returns the element `pixel` pixels after the block's first, in the row that begins at byte `start`."""
        size, span = plane.element.itemsize, step * pixel_bytes(plane)
        byte = pixel * pixel_bytes(plane) + channel * size
        width = access_bytes(plane, step) if 0 <= byte < span else 4
        place = X * span + byte // width * width
        if not 0 <= byte < span:
            place = clamp(place, 0, uniform(plane.domain.width * pixel_bytes(plane) - 4))
        word = _Word(plane, width // 4, byte % width // 4)
        read = make("staged", ((start + place) // width,), plane.element if size == 4 else UINT, None, word)
        if size == 4:
            return read
        return wrap_around(convert(read >> byte % 4 * 8, INT), plane.element)

    def _read(self, expr: Expr, args: Sequence[str]) -> str:
        plane, lanes, lane = expr.value
        buffer = self.signature.buffer(plane)
        if not self._has_vectors:
            return f"{buffer}[{args[0]} * {lanes} + {lane}]"
        kind = type_text(expr.dtype) + (str(lanes) if lanes > 1 else "")
        if (key := (plane, lanes, args[0])) not in self._vectors:
            self._vectors[key] = self.signature.fresh("v")
            self._lines.append(
                f"{kind} {self._vectors[key]} = ((__global const {kind}*){buffer})[{args[0]}];"
            )
        return self._vectors[key] + (f".s{lane}" if lanes > 1 else "")

    def _store(self, plane: Plane, exprs: tuple[Expr, ...], row: int) -> list[str]:
        columns, size = self._across.block, plane.element.itemsize
        if (width := access_bytes(plane, columns)) < 4:
            raise _UnalignedAccess
        words = [value for column in range(columns) for value in self._at(exprs, row, column)]
        if size < 4:
            bits = [convert(value, UINT) & (1 << 8 * size) - 1 for value in words]
            groups = (bits[first : first + 4 // size] for first in range(0, len(bits), 4 // size))
            words = [reduce(or_, (part << 8 * size * k for k, part in enumerate(group))) for group in groups]
        kind, lanes = type_text(plane.element if size == 4 else UINT), width // 4
        texts = [f"{kind}({text})" for text in self._statements.all(words)]
        start = row_start(plane, self._down.position(row)) * size + X * (columns * pixel_bytes(plane))
        buffer, index = self.signature.buffer(plane), self._statements(start // width)
        if not self._has_vectors or lanes == 1:
            target = f"((__global {kind}*){buffer})" if self._has_vectors else buffer
            return [f"{target}[{index} * {lanes} + {k}] = {text};" for k, text in enumerate(texts)]
        vectors = (f"({kind}{lanes})({', '.join(texts[k : k + lanes])})" for k in range(0, len(texts), lanes))
        return [f"((__global {kind}{lanes}*){buffer})[{index} + {k}] = {v};" for k, v in enumerate(vectors)]
