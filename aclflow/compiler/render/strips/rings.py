"""The ring buffers of padded lines in which a strip holds its levels."""

from __future__ import annotations

from collections.abc import Sequence

from ....ir.arithmetic import maximum
from ....ir.borders import inside
from ....ir.expr import Expr, Y, uniform, walk, where
from ...dialect import type_text
from ...kernel import Level
from .vector_text import CACHE_LINE


def whole_lines(size: int) -> int:
    """Rounds `size` up to a multiple of the size of a cache line."""
    return -(-size // CACHE_LINE) * CACHE_LINE


def shared_loops(levels: Sequence[Level]) -> list[list[Level]]:
    """Groups the levels that can share one loop, and so their loads.

    Those run equally far ahead of the output, and read the same other levels.
    """
    passes: dict[object, list[Level]] = {}
    for level in levels:
        sources = frozenset(expr.value.level for expr in walk(level.exprs) if expr.op == "staged")
        passes.setdefault((level.halo_y, sources), []).append(level)
    return list(passes.values())


class Ring:
    """A ring buffer with the latest `length` rows of one level. Each channel of a row is a line, with margins.

    Under a constant border, one more row holds the constant. If `is_split`, each line has its even columns in its
    first half and its odd columns in its second; see `even_odd.py`.
    """

    def __init__(self, name: str, level: Level, length: int, height: int, width: int, even_odd: bool) -> None:
        self.name, self.level, self.length = name, level, length
        self.type = type_text(level.plane.element)
        self.is_split = even_odd and level.plane.element.itemsize > 1
        left = whole_lines(level.margin * level.pixel)
        self.pitch = left + whole_lines(width + level.margin * level.pixel)
        self._left = left // 2 if self.is_split else left
        self.lines = length + bool(level.border.values)
        self.nbytes = self.lines * level.plane.channels * self.pitch * level.plane.element.itemsize
        self._height = height
        self._starts: dict[tuple[int, int], Expr] = {}

    def start(self, channel: int, dy: int) -> Expr:
        """Returns the index of column 0 in the line that is `dy` rows below the current one."""
        if (channel, dy) not in self._starts:
            border = self.level.border
            line = maximum(border.fold(Y + dy, self._height, abs(dy)), 0) % self.length
            if border.values and dy:
                line = where(inside(Y + dy, self._height), line, self.length)
            self._starts[channel, dy] = (line * self.level.plane.channels + channel) * uniform(
                self.pitch
            ) + self._left
        return self._starts[channel, dy]

    def index(self, column: Expr) -> Expr:
        """Returns how far from the start of its line a column lies. Columns of the left margin are negative."""
        return (column & 1) * uniform(self.pitch // 2) + (column >> 1) if self.is_split else column
