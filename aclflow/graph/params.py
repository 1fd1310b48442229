"""Values that change while a graph runs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from .errors import GraphError, brief

_stamps = itertools.count()


class Assignment(NamedTuple):
    """A checked value. Of two assignments, the one with the larger `stamp` came later."""

    stamp: int
    value: Any


class Param:
    """Stands in for a number, or an array of a fixed shape, that can be changed between frames."""

    def __init__(self, value: Any, *, name: str | None = None) -> None:
        self.name = name
        self._checks: dict[Hashable, Callable[[Any], object]] = {}
        self._limits = -math.inf, math.inf  # for its slider
        self._shape = self._as_array(value).shape
        self._current = self._assignment(value)

    @property
    def value(self) -> Any:
        """Setting it changes every running graph that uses this param, from its next frame."""
        return self._current.value

    @value.setter
    def value(self, value: Any) -> None:
        self._current = self._assignment(value)

    def _as_array(self, value: object) -> np.ndarray[Any, Any]:
        try:
            array = np.array(value)
        except ValueError:
            array = np.array(None)
        if array.dtype.kind not in "biuf" or np.isnan(array).any():
            raise GraphError(f"a Param holds a number or an array of numbers, not {brief(value)}")
        return array

    def _assignment(self, value: object) -> Assignment:
        array = self._as_array(value)
        if array.shape != self._shape:
            expected = f"an array of shape {self._shape}" if self._shape else "one number"
            raise GraphError(f"{self!r} holds {expected}, not {brief(value)}")
        array.flags.writeable = False
        frozen = array if array.shape else array.item()
        for check in list(self._checks.values()):
            check(frozen)
        return Assignment(next(_stamps), frozen)

    def _require(self, key: Hashable, check: Callable[[Any], object]) -> None:
        """Hold this value and every later one to `check`, on behalf of a node that uses them."""
        check(self.value)
        self._checks[key] = check

    def __repr__(self) -> str:
        return f"Param({brief(self.value)}{f', name={self.name!r}' if self.name else ''})"
