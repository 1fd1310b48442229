"""The tiled GPU schedule. Each work-group computes a tile, and keeps the kernel's levels in shared memory.

Each work-item computes four adjacent pixels, so that it can write whole 32-bit words even to 8-bit planes. Their
code is written out, unless the GPU has too few registers for that, and then they are the turns of a loop.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.arithmetic import minimum
from ...ir.borders import inside
from ...ir.expr import Expr, X, Y, make, rewrite, uniform, walk
from ...ir.routine import MAX_GROUPS, Launch, Target
from ...ir.tensor import Plane
from ..choices import Chooser
from ..dialect import type_text
from ..fuse import SMALLEST_TILE
from ..kernel import Kernel, Level, Scheduled
from .scalar_code import Signature, Statements, element_index

_ITEM_PIXELS = 4
_GROUPS = 128, 256, 64, 32
_TILES = ((32, 64), (16, 64), (8, 64), SMALLEST_TILE)
_OTHER_TILES = (
    (16, 64),
    (16, 128),
    (32, 32),
    (8, 128),
    (8, 64),
    (32, 64),
    (32, 128),
    (16, 32),
    (4, 256),
    (64, 64),
)
# These are for kernels with no levels.
_PLAIN_TILES = (
    (4, 128),
    (16, 128),
    (8, 64),
    (4, 256),
    (8, 128),
    (16, 32),
    (2, 512),
    (32, 64),
)


def render_tiles(kernel: Kernel, target: Target, choose: Chooser) -> Scheduled:
    rows, columns = choose("tile", _tiles(kernel, target))
    across = columns // _ITEM_PIXELS
    group = choose(
        "group", [(across, max(1, min(min(size, target.max_group) // across, rows))) for size in _GROUPS]
    )
    operations = _ITEM_PIXELS * sum(bool(each.varies) for each in walk(kernel.values))
    writer = _TileWriter(
        kernel, rows, columns, looped=target.few_registers and operations > target.item_operations
    )
    depth, height, width = kernel.domain
    grid = (-(-width // columns) * across, -(-height // rows) * group[1], depth)
    source = writer.source()
    return Launch(source, "fused", grid, group, scalars=writer.signature.scalars), writer.signature.buffers


def _tiles(kernel: Kernel, target: Target) -> list[tuple[int, int]]:
    """Returns the heights and widths of tiles that `target` can run, the default first."""

    def shared_bytes(tile: tuple[int, int]) -> int:
        narrow = target.language == "opencl"
        return sum(
            each.cells(*tile) * (each.plane.element.itemsize if narrow else 4) for each in kernel.levels
        )

    # More than 16 KiB would leave room for few groups on each compute unit.
    fitting = (tile for tile in _TILES if shared_bytes(tile) <= min(target.shared_bytes, 16384))
    default = next(fitting, SMALLEST_TILE) if kernel.levels else _PLAIN_TILES[0]
    _, height, width = kernel.domain
    others = [
        (rows, columns)
        for rows, columns in (_OTHER_TILES if kernel.levels else _PLAIN_TILES)
        if shared_bytes((rows, columns)) <= target.shared_bytes
        and columns // _ITEM_PIXELS <= target.max_group
        and max(height / rows, width / columns) <= MAX_GROUPS
    ]
    return [default, *others]


class _TileWriter:
    """Generates the source of a kernel in which each work-group computes one tile."""

    def __init__(self, kernel: Kernel, height: int, width: int, *, looped: bool) -> None:
        self.height, self.width, self._looped = height, width, looped
        self.signature = Signature(kernel.outputs)
        self._kernel = kernel
        self._names = {level: f"level{number}" for number, level in enumerate(kernel.levels)}

    def source(self) -> str:
        lines = [
            f"shared {type_text(level.plane.element)} {name}[{level.cells(self.height, self.width)}];"
            for level, name in self._names.items()
        ]
        body = [
            f"int left = group_x * {self.width};",
            f"int top = group_y * {self.height};",
            "int z = group_z;",
        ]
        for level in self._kernel.levels:
            body += self._fill(level)
        body += self._outputs()
        return "\n".join([*lines, "void fused() {", *(f"    {line}" for line in body), "}"])

    def _statements(self, lines: list[str]) -> Statements:
        return Statements(self.signature, lambda _, line: lines.append(line), self._read_level)

    def _read_level(self, expr: Expr, _: Sequence[str]) -> str:
        level, channel, dy, dx = expr.value
        rows, pitch = self.height + 2 * level.halo_y, self.width + 2 * level.halo_x
        offset = (channel * rows + level.halo_y + dy) * pitch + level.halo_x + dx
        return f"{type_text(expr.dtype)}({self._names[level]}[(y - top) * {pitch} + x - left + {offset}])"

    def _fill(self, level: Level) -> list[str]:
        """Returns the code that fills a level. A cell outside the plane is computed where its border maps it."""
        _, height, width = self._kernel.domain
        rows, pitch = self.height + 2 * level.halo_y, self.width + 2 * level.halo_x
        folding: list[str] = []
        y, x = Y - level.halo_y, X - level.halo_x
        places = [
            level.border.fold(minimum(index, uniform(size - 1) + halo), size, halo)
            for index, size, halo in ((y, height, level.halo_y), (x, width, level.halo_x))
        ]
        if level.border.values:
            places.append(inside(y, height) & inside(x, width))
        texts = self._statements(folding).all(places)
        computing: list[str] = []
        statements = self._statements(computing)
        values = statements.all(level.exprs)
        if level.border.values:
            outside = statements.all(level.border.values)
            values = [f"{texts[2]} ? {value} : {other}" for value, other in zip(values, outside, strict=True)]
        stored = type_text(level.plane.element)
        body = [
            f"int y = top + cell / {pitch};",
            f"int x = left + cell % {pitch};",
            *folding,
            f"y = {texts[0]};",
            f"x = {texts[1]};",
            *computing,
            *(
                f"{self._names[level]}[cell + {c * rows * pitch}] = {stored}({v});"
                for c, v in enumerate(values)
            ),
        ]
        loop = f"for (int cell = local_y * GROUP_X + local_x; cell < {rows * pitch}; cell += GROUP_X * GROUP_Y) {{"
        return [loop, *(f"    {line}" for line in body), "}", "group_barrier();"]

    def _outputs(self) -> list[str]:
        _, height, width = self._kernel.domain
        body = self._looped_pixels() if self._looped else self._unrolled_pixels()
        bottom, right = self._statements([]).all([uniform(height), uniform(width)])
        return [
            f"int x = left + local_x * {_ITEM_PIXELS};",
            f"for (int y = top + local_y; y < top + {self.height} && y < {bottom} && x < {right}; y += GROUP_Y) {{",
            *(f"    {line}" for line in body),
            "}",
        ]

    def _unrolled_pixels(self) -> list[str]:
        width = self._kernel.domain.width
        body: list[str] = []
        stores: list[str] = []  # after every load, since state may be updated in place
        statements = self._statements(body)
        for plane, exprs in self._kernel.outputs.items():
            last = uniform(width - 1) if width % _ITEM_PIXELS else None
            values = [
                text for dx in range(_ITEM_PIXELS) for text in statements.all(_shifted(exprs, dx, last))
            ]
            stores += self._store(plane, statements, _words(values, plane.element.itemsize))
        return [*body, *stores]

    def _looped_pixels(self) -> list[str]:
        """Returns a loop over the item's pixels. It stores 32-bit values at once, and gathers others into words."""
        before, body, stores, after = (list[str]() for _ in range(4))
        each_pixel, at_end = self._statements(body), self._statements(after)
        for plane, exprs in self._kernel.outputs.items():
            values, size = each_pixel.all(exprs), plane.element.itemsize
            if size == 4:
                buffer, index = self.signature.buffer(plane), each_pixel(element_index(plane, 0, Y, X))
                stores += [f"store({buffer}, {index} + {c}, {value});" for c, value in enumerate(values)]
                continue
            words = [self.signature.fresh("word") for _ in range(len(values) * size)]
            before += [f"uint {word} = 0u;" for word in words]
            for channel, value in enumerate(values):
                byte = f"(turn * {len(values) * size} + {channel * size})"
                part = f"(uint({value}) & {(1 << 8 * size) - 1}u) << 8 * ({byte} & 3)"
                stores += [f"{word} |= {byte} >> 2 == {k} ? {part} : 0u;" for k, word in enumerate(words)]
            after += self._store(plane, at_end, words)
        right = self._statements([])(uniform(self._kernel.domain.width))
        return [
            *before,
            f"for (int turn = 0, start = x; turn < rolled({_ITEM_PIXELS}) && start + turn < {right}; turn++) {{",
            *(f"    {line}" for line in ("int x = start + turn;", *body, *stores)),
            "}",
            *after,
        ]

    def _store(self, plane: Plane, statements: Statements, words: Sequence[str]) -> list[str]:
        """Returns the code that stores the 32-bit words of an item's pixels, as far as they lie inside the row."""
        width = self._kernel.domain.width
        count = statements((uniform(width) - X) * plane.channels) if width % _ITEM_PIXELS else None
        index = statements(element_index(plane, 0, Y, X))
        buffer, size = self.signature.buffer(plane), plane.element.itemsize
        lines = []
        for number, word in enumerate(words):
            first = number * 4 // size
            guard = f"if ({first} < {count}) " if count else ""
            if size == 4:
                lines.append(f"{guard}store({buffer}, {index} + {first}, {word});")
                continue
            length = f"min(({count} - {first}) * {size}, 4)" if count else "4"
            lines.append(f"{guard}store_word({buffer}, ({index} + {first}) * {size}, {word}, {length});")
        return lines


def _words(values: Sequence[str], size: int) -> Sequence[str]:
    """Packs values of `size` bytes into 32-bit words."""
    if size == 4:
        return values
    mask, each = (1 << 8 * size) - 1, 4 // size
    parts = [f"(uint({value}) & {mask}u) << {8 * size * (i % each)}" for i, value in enumerate(values)]
    return [" | ".join(parts[first : first + each]) for first in range(0, len(parts), each)]


def _shifted(exprs: Sequence[Expr], dx: int, last_column: Expr | None) -> tuple[Expr, ...]:
    """Returns `exprs` moved `dx` columns to the right. Reads from memory are clamped to `last_column`."""
    column = X + dx if last_column is None or dx == 0 else minimum(X + dx, last_column)

    def shift(expr: Expr) -> Expr:
        if expr.op == "staged":
            read = expr.value._replace(dx=expr.value.dx + dx)
            return make("staged", (), expr.dtype, expr.bounds, read, expr.varies)
        return column if expr is X else expr

    return rewrite(exprs, shift)
