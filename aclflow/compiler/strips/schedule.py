"""The CPU schedule: a work-item makes a strip of rows, with each level as a ring of padded lines.

Every row is one loop of whole vectors. The last vector steps back to end with the row, so a few
pixels are computed twice and none is read or written out of bounds.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from ...graph.spec import plain_spec
from ...ir.expr import ALONG_X, Expr, X, Y, uniform, walk
from ...ir.routine import Launch, Target
from ...ir.tensor import Storage
from ..choices import Chooser, strip_heights, vector_widths
from ..dialect import Buffer
from ..kernel import Kernel, Level
from ..reads import FUNCTIONS
from ..render.scalar_code import Signature, row_start
from .flatten import flattened
from .prefetch import later, rows_read
from .rings import Ring, shared_loops, whole_lines
from .vector_access import is_gathered
from .vector_code import Columns, Line, RowLoop
from .vector_text import AS_WRITTEN, vector_definitions

_STRIPS_PER_CORE = 4  # enough that a core which is busy elsewhere holds no frame back
_MIN_STRIP_PIXELS = 1 << 16  # less than this is not worth waking another core
_CROWDED = 160  # values in a gathering loop, beyond which 16 lanes of each spill out of the registers
_ROOMY = 64  # wide values, beyond which 32 lanes of each take long to compile


def strip_height(kernel: Kernel, target: Target) -> int:
    depth, height, width = kernel.domain
    halo = max((level.halo_y for level in kernel.levels), default=0)
    return max(
        -(-height * depth // (_STRIPS_PER_CORE * target.cores)), _MIN_STRIP_PIXELS // width, 8 * halo, 1
    )


def lane_count(kernel: Kernel) -> int:
    """32 where pixels are narrow, 8 where gathers crowd the registers, and 1 for rows too short for vectors."""
    width = kernel.domain.width
    if width < 16:
        return 1
    moving = [expr for expr in kernel.exprs if expr.varies & ALONG_X]
    if any(is_gathered(expr, 16, width) for expr in moving):
        return 8 if len(moving) > _CROWDED else 16
    positions = set(walk(arg for expr in moving if expr.op == "load" for arg in expr.args))
    wide = [e for e in moving if e not in positions and (e.is_float or e.bounds[1] - e.bounds[0] > 0xFFFF)]
    # Packing and interleaving bytes take as many steps for 32 lanes as for 16, which outweighs some spills.
    packs = all(plane.element.itemsize == 1 for plane in kernel.outputs)
    narrow = not wide or (packs and len(wide) <= _ROOMY and not any(e.op in FUNCTIONS for e in wide))
    return 32 if narrow and width >= 32 and not any(is_gathered(expr, 32, width) for expr in moving) else 16


def render_strips(kernel: Kernel, target: Target, choose: Chooser) -> tuple[Launch, dict[str, Buffer]]:
    kernel = flattened(kernel)
    depth, height, _ = kernel.domain
    lanes = choose("lanes", vector_widths(lane_count(kernel), kernel))
    rows = choose("rows", strip_heights(strip_height(kernel, target), kernel))
    strips = -(-height // rows)
    writer = _Strips(kernel, rows, strips, lanes)
    source = writer.source()
    lines = Storage(plain_spec((strips * depth, max(writer.scratch_bytes, 1)), np.uint8))
    buffers = {**writer.signature.buffers, "lines": Buffer(lines, np.dtype(np.uint8), True)}
    return Launch(source, "fused", (strips, depth), (1, 1), scalars=writer.signature.scalars), buffers


def _indent(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class _Strips:
    def __init__(self, kernel: Kernel, rows: int, strips: int, lanes: int) -> None:
        self.signature = Signature(kernel.outputs)
        self._kernel, self._rows, self._strips, self._lanes = kernel, rows, strips, lanes
        self._columns = Columns(self.signature, lanes, kernel.domain.width, self._line_of)
        # A level runs `halo_y` rows ahead of the output, and keeps lines until its last reader is past.
        oldest = {level: level.halo_y for level in kernel.levels}
        for ahead, exprs in [*((level.halo_y, level.exprs) for level in kernel.levels), (0, kernel.values)]:
            for read in (expr.value for expr in walk(exprs) if expr.op == "staged"):
                oldest[read.level] = min(oldest[read.level], ahead - abs(read.dy))
        self._rings = {
            level: Ring(f"level{number}", level, level.halo_y - oldest[level] + 1, *kernel.domain[1:])
            for number, level in enumerate(kernel.levels)
        }

    @property
    def scratch_bytes(self) -> int:
        """Of one strip, once the source is written."""
        kept = self._columns.column_bytes * whole_lines(self._kernel.domain.width)
        return sum(ring.nbytes for ring in self._rings.values()) + kept

    def _size(self, value: int) -> str:
        return self.signature.scalar(uniform(value))

    def source(self) -> str:
        height, rows = self._size(self._kernel.domain.height), self._size(self._rows)
        body, offset, steps = [], 0, []
        for ring in self._rings.values():
            body.append(
                f"__global {ring.type}* {ring.name} = (__global {ring.type}*)(own + {self._size(offset)});"
            )
            body += self._constant_edges(ring)
            offset += ring.nbytes
        passes = shared_loops(self._kernel.levels)
        loops = [(levels[0].halo_y, self._loop()) for levels in passes] + [(0, self._loop())]
        if self._lanes > 1:
            self._prefetch(loops)
        for levels, (ahead, loop) in zip(passes, loops, strict=False):
            needed = f"y >= 0 && y >= first - {ahead} && y < {height}"
            steps += [
                f"y = row + {ahead};",
                f"if ({needed}) {{",
                *_indent(self._level_rows(levels, loop)),
                "}",
            ]
        steps += ["y = row;", "if (y >= first) {", *_indent(self._output_row(loops[-1][1])), "}"]
        if self._columns.column_bytes:
            body += [
                f"__global uchar* columns = own + {self._size(offset)};",
                f"const int column_bytes = {self._columns.column_bytes};",
                *self._columns.text(),
            ]
        halo = max((level.halo_y for level in self._rings), default=0)
        body += [f"for (int row = first - {2 * halo}, y; row < end; row++) {{", *_indent(steps), "}"]
        number = f"(long)(z * {self._size(self._strips)} + strip)"
        body[:0] = [
            *vector_definitions(self._lanes),
            f"const int first = strip * {rows};",
            f"const int end = first + {rows} < {height} ? first + {rows} : {height};",
            f"__global uchar* own = lines + {number} * {self._size(self.scratch_bytes)};",
        ]
        # PoCL compiles three copies of a kernel, but only one of a function that it calls.
        entry = ["void fused() {", "    make_strip(global_x, global_y);", "}"]
        return "\n".join(["outlined void make_strip(int strip, int z) {", *_indent(body), "}", *entry])

    def _loop(self) -> RowLoop:
        return RowLoop(self.signature, self._lanes, self._kernel.domain.width, self._line_of, self._columns)

    def _line_of(self, level: Level, channel: int, dy: int) -> tuple[str, Expr]:
        """The ring that holds the line `dy` rows from this one, and where that line starts."""
        ring = self._rings[level]
        return ring.name, ring.start(channel, dy)

    def _constant_edges(self, ring: Ring) -> list[str]:
        """Writes the constant everywhere once; rows then overwrite all but the margins and the extra line."""
        loop, pitch = self._loop(), self._size(ring.pitch)
        values = loop.scalars.all(ring.level.border.values)
        fills = [
            f"for (int line = 0; line < {ring.lines}; line++) for (int x = 0; x < {pitch}; x++) "
            f"{ring.name}[(line * {len(values)} + {channel}) * {pitch} + x] = {value};"
            for channel, value in enumerate(values)
        ]
        return [*loop.before, *fills]

    def _prefetch(self, loops: Sequence[tuple[int, RowLoop]]) -> None:
        """Shares out among the loops, each so many rows ahead, the memory that the next row will touch."""
        kernel = self._kernel
        readers = [*((level.halo_y, level.exprs) for level in kernel.levels), (0, kernel.values)]
        wanted = [(plane, row, ahead) for ahead, exprs in readers for plane, row in rows_read(exprs)]
        wanted += [(plane, Y, 0) for plane in kernel.outputs]
        for number, (plane, row, ahead) in enumerate(wanted):
            own, loop = loops[(number + 1) % len(loops)]
            loop.prefetch(plane, later(row, ahead - own + 1, kernel.domain.height))

    def _level_rows(self, levels: Sequence[Level], loop: RowLoop) -> list[str]:
        writes, margins = [], []
        for level in levels:
            ring = self._rings[level]
            lines = [
                loop.pointer(ring.type, *self._line_of(level, c, 0)) for c in range(level.plane.channels)
            ]
            writes += [
                Line(line, [value], level.plane.element)
                for line, value in zip(lines, level.exprs, strict=True)
            ]
            if level.margin and not level.border.values:
                margins += self._margins(level, lines)
        loop.write(writes)
        return loop.text() + margins

    def _margins(self, level: Level, lines: list[str]) -> list[str]:
        loop, width = self._loop(), self._kernel.domain.width // level.pixel
        for outer in (-1 - X, X + uniform(width)):
            inner = level.border.fold(outer, width, level.margin)
            to, source = loop.scalars.all([outer * level.pixel, inner * level.pixel])
            loop.body += [
                f"{line}[{to} + {k}] = {line}[{source} + {k}];" for line in lines for k in range(level.pixel)
            ]
        head = f"{AS_WRITTEN} for (int x = 0; x < {level.margin}; x++) {{"
        return [*loop.before, head, *_indent(loop.body), "}"]

    def _output_row(self, loop: RowLoop) -> list[str]:
        outputs = self._kernel.outputs
        loop.write(
            [Line(loop.row(plane, row_start(plane, Y)), outputs[plane], plane.element) for plane in outputs]
        )
        return loop.text()
