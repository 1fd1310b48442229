"""Values that change while a graph runs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from .errors import GraphError, brief
from .param_usage import Usage
from .placeholders import placeholder, refuse_comparison
from .records import Array, as_array

_stamps = itertools.count()
_CHANGES = "can change between frames"


class Assignment(NamedTuple):
    """A checked value. Of two assignments, the one with the larger `stamp` came later."""

    stamp: int
    value: Any

    def renewed(self) -> Assignment:
        """Returns an assignment of the same value that is later than every other."""
        return Assignment(next(_stamps), self.value)


class NamedArrays(Mapping[str, Array]):
    """The value of a `Param` that was given a mapping. It is read-only, and can be pickled."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = dict(arrays)

    def __getitem__(self, name: str) -> Array:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return repr(as_plain(self))


def as_plain(value: object) -> Any:
    """Returns a param's value in Python's numbers, lists and dicts, as JSON holds it."""
    if isinstance(value, Mapping):
        return {name: as_plain(each) for name, each in value.items()}
    return (
        [as_plain(each) for each in value] if isinstance(value, tuple | list) else np.asarray(value).tolist()
    )


def _numbers(value: object) -> Array | None:
    """Returns a read-only copy of a number or an array of numbers, and None for anything else."""
    array = as_array(value)
    if array.dtype.kind not in "biuf" or np.isnan(array).any():
        return None
    array.flags.writeable = False
    return array


def _points(name: str, value: object) -> Array:
    array = _numbers(value)
    if array is None or array.shape[1:] != (2,):
        raise GraphError(f"{name} must be a list of points (x, y), not {brief(value)}")
    return array


def _frozen(value: object) -> Any:
    """Returns a read-only copy of what a `Param` is given."""
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return NamedArrays({name: _points(brief(name), each) for name, each in value.items()})
    if (array := _numbers(value)) is not None:
        return array if array.shape else array.item()
    if isinstance(value, list | tuple) and all(as_array(each).ndim == 2 for each in value):
        return tuple(_points("each polygon", each) for each in value)
    raise GraphError(f"a Param holds a number or an array of numbers, not {brief(value)}")


def _shape_of(value: object) -> tuple[int, ...] | None:
    """Returns the shape of a frozen value, or None for a list of polygons or a mapping."""
    return None if isinstance(value, tuple | Mapping) else np.shape(value)  # type: ignore[call-overload]


@placeholder(
    _CHANGES,
    "read its .value, or give it to a node, to n.map or to an @aclflow.kernel",
    {},
)
class Param:
    """A value that you can change between frames. Pass it to a node in place of a number or a fixed-shape array.

    A param may also hold a polygon, a list of polygons, or a mapping from names to lists of points. Once you have
    passed it to a node that accepts those, the number of points, the number of polygons and the names may all change. A
    param that starts as a string must always hold a string, and is for `draw_text` or your own function.

    If you give it a `name`, it gets a control on the live page.

    A param supports no operators, so pass it to a node as it is. Comparing it with a number also raises an error, so
    compare its `value` instead. Two params are equal only if they are the same object, which lets you use a param as a
    dict key.
    """

    name: str | None
    _revision: ClassVar[int] = -1  # changes after any param is set, so that a run need not look at each one

    def __init__(self, value: Any, *, name: str | None = None) -> None:
        if not isinstance(name, str | None):
            raise GraphError(f"name={brief(name)} is not valid; a Param's name is text")
        self.name = name
        self._checks: dict[Hashable, Callable[[Any], object]] = {}
        self._usage = Usage(first := _frozen(value))
        self._shape = _shape_of(first)  # None if it may change
        self._is_text = isinstance(value, str)
        self._current = self._assignment(value)

    @property
    def value(self) -> Any:
        """The param's value. Setting it affects every running graph that uses the param, from the next frame."""
        return self._current.value

    @value.setter
    def value(self, value: Any) -> None:
        self._current = self._assignment(value)
        Param._revision = next(_stamps)

    def _assignment(self, value: object) -> Assignment:
        frozen = self._checked(value)
        self._usage.note_value(frozen)
        return Assignment(next(_stamps), frozen)

    def _checked(self, value: object) -> Any:
        """Returns a read-only copy of a value, or raises a `GraphError` if this param cannot take it."""
        frozen = _frozen(value)
        if isinstance(frozen, str) != self._is_text:
            kind = "text" if self._is_text else "a number or an array of numbers"
            raise GraphError(f"{self!r} holds {kind}, not {brief(value)}")
        if self._shape is not None and _shape_of(frozen) != self._shape:
            expected = f"an array of shape {self._shape}" if self._shape else "one number"
            raise GraphError(f"{self!r} holds {expected}, not {brief(value)}")
        for check in list(self._checks.values()):
            check(frozen)
        return frozen

    def _require(self, key: Hashable, check: Callable[[Any], object], *, any_shape: bool = False) -> None:
        """Applies `check` to the current value and to every later one, on behalf of a node that uses them.

        With `any_shape`, later values may have any shape that `check` accepts.
        """
        check(self.value)
        self._checks[key] = check
        if any_shape:
            self._shape = None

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
