"""Border modes, which define the values beyond the edges of a plane."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from .arithmetic import clamp, minimum
from .expr import Expr, uniform

BORDER_MODES = ("reflect", "replicate", "constant", "undefined")


@dataclass(frozen=True)
class Border:
    """A border mode. For `constant`, `values` has one expression for each channel, the same at every position."""

    mode: Literal["reflect", "replicate", "constant"] = "reflect"
    values: tuple[Expr, ...] = ()

    def fold(self, index: Expr, size: int, reach: int) -> Expr:
        """Returns the index below `size` that is read in place of `index`, which is at most `reach` outside the
        plane.
        """
        if reach == 0:
            return index
        last = uniform(size - 1)
        if self.mode != "reflect" or size == 1:
            return clamp(index, 0, last)
        distance = abs(index)
        if reach >= size:  # far enough out to reflect more than once
            distance = distance % clamp(uniform(2 * size - 2), 1, 1 << 30)
        return minimum(distance, 2 * last - distance)


REFLECT, REPLICATE = Border("reflect"), Border("replicate")


def inside(index: Expr, size: int) -> Expr:
    return (index >= 0) & (index < uniform(size))
