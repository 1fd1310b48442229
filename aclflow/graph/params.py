"""Values that change while a graph runs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from .errors import GraphError, brief
from .placeholders import placeholder, refuse_comparison
from .records import Array, as_array

_stamps = itertools.count()
_CHANGES = "can change between frames"


class Assignment(NamedTuple):
    """A checked value. Of two assignments, the one with the larger `stamp` came later."""

    stamp: int
    value: Any


@placeholder(
    _CHANGES,
    "read its .value, or give it to a node, to n.map or to an @aclflow.kernel",
    {},
)
class Param:
    """Stands in for a number, or an array of a fixed shape, that can be changed between frames.

    With a `name`, it has a control on the live page. It has no operators: give it to a node as it is.
    Comparing it with a number is an error too; compare its `value`. Two params are equal only if they are the
    same object, so a param can be the key of a dict.
    """

    name: str | None
    _revision: ClassVar[int] = -1  # changes after any param is set, so that a run need not look at each one

    def __init__(self, value: Any, *, name: str | None = None) -> None:
        if not isinstance(name, str | None):
            raise GraphError(f"name={brief(name)} is not valid; a Param's name is text")
        self.name = name
        self._checks: dict[Hashable, Callable[[Any], object]] = {}
        self._limits = -math.inf, math.inf  # for its slider
        self._shape = self._numbers(value).shape
        self._current = self._assignment(value)

    @property
    def value(self) -> Any:
        """Setting it changes every running graph that uses this param, from its next frame."""
        return self._current.value

    @value.setter
    def value(self, value: Any) -> None:
        self._current = self._assignment(value)
        Param._revision = next(_stamps)

    def _numbers(self, value: object) -> Array:
        array = as_array(value)
        if array.dtype.kind not in "biuf" or np.isnan(array).any():
            raise GraphError(f"a Param holds a number or an array of numbers, not {brief(value)}")
        return array

    def _assignment(self, value: object) -> Assignment:
        array = self._numbers(value)
        if array.shape != self._shape:
            expected = f"an array of shape {self._shape}" if self._shape else "one number"
            raise GraphError(f"{self!r} holds {expected}, not {brief(value)}")
        array.flags.writeable = False
        frozen = array if array.shape else array.item()
        for check in list(self._checks.values()):
            check(frozen)
        return Assignment(next(_stamps), frozen)

    def _require(self, key: Hashable, check: Callable[[Any], object]) -> None:
        """Applies `check` to the current value and to every later one, on behalf of a node that uses them."""
        check(self.value)
        self._checks[key] = check

    def __eq__(self, other: object) -> bool:
        refuse_comparison(self, other, _CHANGES, "compare its .value")
        return NotImplemented

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Param({brief(self.value)}{f', name={self.name!r}' if self.name else ''})"


def check_switch(name: str, value: object) -> bool:
    """Returns `value` as a bool. It refuses text such as "false", and a `Param`, which would count as true."""
    if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
        raise GraphError(f"{name}={brief(value)} is not valid; use True or False")
    return bool(value)
