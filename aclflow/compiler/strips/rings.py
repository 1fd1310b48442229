"""How a strip holds its levels: as rings of padded lines."""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.arithmetic import maximum
from ...ir.borders import inside
from ...ir.expr import Expr, Y, uniform, walk, where
from ..dialect import type_text
from ..kernel import Level
from .vector_text import CACHE_LINE


def whole_lines(size: int) -> int:
    return -(-size // CACHE_LINE) * CACHE_LINE


def shared_loops(levels: Sequence[Level]) -> list[list[Level]]:
    """Levels that are as far ahead, and read the same levels, share one loop and so their loads."""
    passes: dict[object, list[Level]] = {}
    for level in levels:
        sources = frozenset(expr.value.level for expr in walk(level.exprs) if expr.op == "staged")
        passes.setdefault((level.halo_y, sources), []).append(level)
    return list(passes.values())


class Ring:
    """The lines of one level. Under a constant border, one more line holds the constant."""

    def __init__(self, name: str, level: Level, length: int, height: int, width: int) -> None:
        self.name, self.level, self.length = name, level, length
        self.type = type_text(level.plane.element)
        self.left = whole_lines(level.margin * level.pixel)
        self.pitch = self.left + whole_lines(width + level.margin * level.pixel)
        self.lines = length + bool(level.border.values)
        self.nbytes = self.lines * level.plane.channels * self.pitch * level.plane.element.itemsize
        self._height = height
        self._starts: dict[tuple[int, int], Expr] = {}

    def start(self, channel: int, dy: int) -> Expr:
        if (channel, dy) not in self._starts:
            border = self.level.border
            line = maximum(border.fold(Y + dy, self._height, abs(dy)), 0) % self.length
            if border.values and dy:
                line = where(inside(Y + dy, self._height), line, self.length)
            self._starts[channel, dy] = (line * self.level.plane.channels + channel) * uniform(
                self.pitch
            ) + self.left
        return self._starts[channel, dy]
