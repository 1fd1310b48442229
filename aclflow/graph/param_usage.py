"""What is known about the values that suit a `Param`, from which the live page makes its control."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

Elements: TypeAlias = Literal["switch", "integer", "number"]
# Each accepts less than those after it. A "path" is any list of points or of such lists, which is only drawn.
Figure: TypeAlias = Literal["line", "polygon", "lines", "zones", "polygons", "path"]

_BY_TYPE: dict[str, Elements] = {"b": "switch", "i": "integer", "u": "integer", "f": "number"}


class Usage:
    """What a param's values, its pipeline's annotation and the nodes that read it say about it.

    It restricts only the live page. A program may set any value that the nodes' own checks accept.
    """

    def __init__(self, first: Any) -> None:
        is_array = isinstance(first, np.ndarray | int | float)
        self.first_shape: tuple[int, ...] | None = np.shape(first) if is_array else None
        self.first_type: np.dtype[Any] = np.asarray(first if is_array else 0.0).dtype
        self.is_mapping = isinstance(first, Mapping)
        self.low, self.high = -math.inf, math.inf
        self.declared: Elements | None = None
        self.figure: Figure | None = None
        self.in_fractions = False
        self._held: set[Elements] = set()
        self._wanted: set[Elements] = set()

    @property
    def elements(self) -> Elements:
        """The kind of its number, or of each number in its array."""
        if self.declared == "switch" or (self.declared is None and self._held == {"switch"}):
            return "switch"
        if self.declared == "integer" or "integer" in self._wanted:
            return "integer"
        return "number" if "number" in {self.declared, *self._wanted, *self._held} else "integer"

    def note_value(self, value: Any) -> None:
        """Notes a value that the param has taken. One with a fraction shows that fractions will do."""
        is_array = isinstance(value, np.ndarray | int | float)
        self._held.add(_BY_TYPE[np.asarray(value).dtype.kind] if is_array else "number")

    def note_node(self, wanted: Elements) -> None:
        self._wanted.add(wanted)

    def note_figure(self, figure: Figure, in_fractions: bool) -> None:
        """Notes that a node reads the param as points. The node that accepts the least decides its kind."""
        if self.figure is None or get_args(Figure).index(figure) <= get_args(Figure).index(self.figure):
            self.figure, self.in_fractions = figure, in_fractions

    def limit(self, low: float, high: float) -> None:
        self.low, self.high = max(low, self.low), min(high, self.high)
