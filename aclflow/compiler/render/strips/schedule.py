"""The CPU schedule, in which each work-item computes a strip of whole rows.

A level, which is an intermediate plane that a stencil reads, is held as a ring buffer of padded lines. Every row
is one loop of whole vectors. The last vector steps back to end with the row, so a few pixels are computed twice
and none is read or written out of bounds.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from ....graph.spec import plain_spec
from ....ir.expr import ALONG_X, Expr, X, Y, uniform, walk
from ....ir.routine import Launch, Target
from ....ir.tensor import Plane, Storage
from ...choices import Chooser, strip_heights, vector_widths
from ...dialect import Buffer
from ...kernel import Kernel, Level
from ...reads import FUNCTIONS
from ..scalar_code import Signature, row_start
from . import even_odd
from .flatten import flattened
from .prefetch import later, rows_read
from .rings import Ring, shared_loops, whole_lines
from .vector_access import is_gathered
from .vector_code import Columns, Line, RowLoop
from .vector_text import AS_WRITTEN, Lanes, is_wide, register_definitions

_STRIPS_PER_CORE = 4  # enough that a core which is busy elsewhere holds no frame back
_MIN_STRIP_PIXELS = 1 << 16  # less than this is not worth waking another core
_CROWDED = 160  # values in a gathering loop, beyond which 16 lanes of each spill out of the registers
_NARROW_MARGIN = 2  # columns
_ROOMY = 64  # wide values, beyond which 32 lanes of each take long to compile
_ROOMY_ON_NEON = 24  # wide values, beyond which 16 lanes of each spill out of the registers


def strip_height(kernel: Kernel, target: Target) -> int:
    """Returns a height that gives each core several strips, unless they would be small or mostly overlap."""
    depth, height, width = kernel.domain
    halo = max((level.halo_y for level in kernel.levels), default=0)
    return max(
        -(-height * depth // (_STRIPS_PER_CORE * target.cores)), _MIN_STRIP_PIXELS // width, 8 * halo, 1
    )


def lane_count(exprs: Sequence[Expr], written: Iterable[Plane], width: int, neon: bool) -> int:
    """Returns how many columns to compute at once, given every expression of a loop and the planes it writes.

    That is 32 where pixels are narrow, 8 where gathers crowd the registers, 1 for rows that are too short for
    vectors, and otherwise 16. NEON's registers are half as wide, so there a loop with many wide values takes 8.
    """
    if width < 16:
        return 1
    moving = [expr for expr in exprs if expr.varies & ALONG_X]
    if any(is_gathered(expr, 16, width) for expr in moving):
        return 8 if len(moving) > (_CROWDED // 2 if neon else _CROWDED) else 16
    positions = set(walk(arg for expr in moving if expr.op == "load" for arg in expr.args))
    wide = [e for e in moving if e not in positions and is_wide(e)]
    if neon and wide:
        return 8 if len(wide) > _ROOMY_ON_NEON else 16
    # Packing and interleaving bytes take as many steps for 32 lanes as for 16, which outweighs some spills.
    packs = all(plane.element.itemsize == 1 for plane in written)
    narrow = not wide or (packs and len(wide) <= _ROOMY and not any(e.op in FUNCTIONS for e in wide))
    return 32 if narrow and width >= 32 and not any(is_gathered(expr, 32, width) for expr in moving) else 16


def _loop_lanes(
    kernel: Kernel, passes: Sequence[Sequence[Level]], neon: bool, choose: Chooser
) -> list[Lanes]:
    """Returns the lanes of each of `passes` and then of the outputs' loop.

    The kernel as a whole sets the least number, which is the one that a tuner may change. A loop that is simple
    enough takes more.
    """
    width = kernel.domain.width
    least = lane_count(kernel.exprs, kernel.outputs, width, neon)
    chosen = choose("lanes", vector_widths(least, kernel))
    loops = [([e for level in each for e in level.exprs], [level.plane for level in each]) for each in passes]
    loops.append((kernel.values, list(kernel.outputs)))
    own = (lane_count(list(walk(roots)), written, width, neon) for roots, written in loops)
    counts = [count if count > least else chosen for count in own]
    split = not neon and even_odd.suits(kernel, counts)  # NEON widens bytes as it adds them.
    return [Lanes(count, split, neon) for count in counts]


def render_strips(kernel: Kernel, target: Target, choose: Chooser) -> tuple[Launch, dict[str, Buffer]]:
    """Returns the launch that computes `kernel` on a CPU, and its buffers by name."""
    kernel = flattened(kernel)
    depth, height, _ = kernel.domain
    passes = shared_loops(kernel.levels)
    lanes = _loop_lanes(kernel, passes, target.neon, choose)
    rows = choose("rows", strip_heights(strip_height(kernel, target), kernel))
    strips = -(-height // rows)
    writer = _Strips(kernel, rows, strips, passes, lanes)
    source = writer.source()
    lines = Storage(plain_spec((strips * depth, max(writer.scratch_bytes, 1)), np.uint8))
    buffers = {**writer.signature.buffers, "lines": Buffer(lines, np.dtype(np.uint8), True)}
    return Launch(source, "fused", (strips, depth), (1, 1), scalars=writer.signature.scalars), buffers


def _indent(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class _Strips:
    """Writes the source of one kernel, whose `strips` work-items compute `rows` rows each.

    Each of `passes` is a group of levels that share a loop. `lanes` has an entry for each, and one for the outputs.
    """

    def __init__(
        self,
        kernel: Kernel,
        rows: int,
        strips: int,
        passes: Sequence[Sequence[Level]],
        lanes: Sequence[Lanes],
    ) -> None:
        self.signature = Signature(kernel.outputs)
        self._kernel, self._rows, self._strips, self._lanes = kernel, rows, strips, lanes
        self._passes = passes
        self._columns = {each: Columns(self.signature, each, kernel.domain.width) for each in lanes}
        # A level runs `halo_y` rows ahead of the output, and keeps lines until its last reader is past.
        oldest = {level: level.halo_y for level in kernel.levels}
        for ahead, exprs in [*((level.halo_y, level.exprs) for level in kernel.levels), (0, kernel.values)]:
            for read in (expr.value for expr in walk(exprs) if expr.op == "staged"):
                oldest[read.level] = min(oldest[read.level], ahead - abs(read.dy))
        self._rings = {
            level: Ring(
                f"level{number}",
                level,
                level.halo_y - oldest[level] + 1,
                *kernel.domain[1:],
                lanes[0].even_odd,
            )
            for number, level in enumerate(kernel.levels)
        }

    @property
    def scratch_bytes(self) -> int:
        """The scratch memory that one strip needs. It is known only once the loops have been written."""
        kept = sum(each.column_bytes for each in self._columns.values()) * whole_lines(
            self._kernel.domain.width
        )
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
        leads = [*(levels[0].halo_y for levels in self._passes), 0]
        loops = list(zip(leads, map(self._loop, self._lanes), strict=True))
        if self._lanes[-1].number > 1:
            self._prefetch(loops)
        for levels, (ahead, loop) in zip(self._passes, loops, strict=False):
            needed = f"y >= 0 && y >= first - {ahead} && y < {height}"
            steps += [
                f"y = row + {ahead};",
                f"if ({needed}) {{",
                *_indent(self._level_rows(levels, loop)),
                "}",
            ]
        steps += ["y = row;", "if (y >= first) {", *_indent(self._output_row(loops[-1][1])), "}"]
        for columns in self._columns.values():
            if columns.column_bytes:
                body += [
                    f"__global uchar* {columns.name} = own + {self._size(offset)};",
                    f"const int {columns.name}_bytes = {columns.column_bytes};",
                    "{",
                    *_indent(columns.text()),
                    "}",
                ]
                offset += columns.column_bytes * whole_lines(self._kernel.domain.width)
        halo = max((level.halo_y for level in self._rings), default=0)
        body += [f"for (int row = first - {2 * halo}, y; row < end; row++) {{", *_indent(steps), "}"]
        number = f"(long)(z * {self._size(self._strips)} + strip)"
        body[:0] = [
            *register_definitions(),
            f"const int first = strip * {rows};",
            f"const int end = first + {rows} < {height} ? first + {rows} : {height};",
            f"__global uchar* own = lines + {number} * {self._size(self.scratch_bytes)};",
        ]
        # PoCL compiles three copies of a kernel, but only one of a function that it calls.
        entry = ["void fused() {", "    make_strip(global_x, global_y);", "}"]
        return "\n".join(["outlined void make_strip(int strip, int z) {", *_indent(body), "}", *entry])

    def _loop(self, lanes: Lanes) -> RowLoop:
        return RowLoop(
            self.signature, lanes, self._kernel.domain.width, self._rings, self._columns.get(lanes)
        )

    def _constant_edges(self, ring: Ring) -> list[str]:
        """Returns the statements that fill a ring with its border's constant, if it has one.

        Rows then overwrite all but the margins and the extra line.
        """
        loop, pitch = self._loop(Lanes(1)), self._size(ring.pitch)
        values = loop.scalars.all(ring.level.border.values)
        fills = [
            f"for (int line = 0; line < {ring.lines}; line++) for (int x = 0; x < {pitch}; x++) "
            f"{ring.name}[(line * {len(values)} + {channel}) * {pitch} + x] = {value};"
            for channel, value in enumerate(values)
        ]
        return [*loop.before, *fills]

    def _prefetch(self, loops: Sequence[tuple[int, RowLoop]]) -> None:
        """Spreads prefetches of the next row's memory over `loops`.

        Each loop comes with its lead, which is how many rows it runs ahead of the output.
        """
        kernel = self._kernel
        readers = [*((level.halo_y, level.exprs) for level in kernel.levels), (0, kernel.values)]
        wanted: dict[tuple[Plane, Expr], int] = {}  # for each row, the lead of the loop that reaches it first
        for ahead, exprs in readers:
            for read in rows_read(exprs):
                wanted[read] = max(ahead, wanted.get(read, 0))
        wanted |= {(plane, Y): 0 for plane in kernel.outputs}
        for number, ((plane, row), ahead) in enumerate(wanted.items()):
            own, loop = loops[(number + 1) % len(loops)]
            loop.prefetch(plane, later(row, ahead - own + 1, kernel.domain.height))

    def _level_rows(self, levels: Sequence[Level], loop: RowLoop) -> list[str]:
        writes, margins = [], []
        for level in levels:
            ring = self._rings[level]
            lines = [
                loop.pointer(ring.type, ring.name, ring.start(c, 0)) for c in range(level.plane.channels)
            ]
            writes += [
                Line(line, [value], level.plane.element, ring)
                for line, value in zip(lines, level.exprs, strict=True)
            ]
            if level.margin and not level.border.values:
                margins += self._margins(level, lines)
        loop.write(writes)
        return loop.text() + margins

    def _margins(self, level: Level, lines: list[str]) -> list[str]:
        """Returns the loop that extends each of `lines` to the left and right, as the level's border asks."""
        loop, width = self._loop(Lanes(1)), self._kernel.domain.width // level.pixel
        ring = self._rings[level]
        for outer, k in itertools.product((-1 - X, X + uniform(width)), range(level.pixel)):
            inner = level.border.fold(outer, width, level.margin)
            to, source = loop.scalars.all([ring.index(each * level.pixel + k) for each in (outer, inner)])
            loop.body += [f"{line}[{to}] = {line}[{source}];" for line in lines]
        # Unrolling a few steps lets the compiler work out their places once for the whole strip.
        pragma = '_Pragma("unroll")' if level.margin * level.pixel <= _NARROW_MARGIN else AS_WRITTEN
        head = f"{pragma} for (int x = 0; x < {level.margin}; x++) {{"
        return [*loop.before, head, *_indent(loop.body), "}"]

    def _output_row(self, loop: RowLoop) -> list[str]:
        outputs = self._kernel.outputs
        loop.write(
            [Line(loop.row(plane, row_start(plane, Y)), outputs[plane], plane.element) for plane in outputs]
        )
        return loop.text()
