"""Says in a few words what set an event off."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_LISTED, _MOST_KINDS, _LONGEST_NAME = 3, 64, 40
_OBJECT = "object"


class Summary:
    """Gathers the values of an event's trigger. `classes` has the names of the classes of its records, if known.

    Every crossing in the event counts. Other objects are there on frame after frame, so only the frame with the most
    of them does.
    """

    def __init__(self, classes: Sequence[str]) -> None:
        self.text, self._classes = "", classes
        self._counts: Counter[tuple[str, str]] = Counter()
        self._most = 0

    def add(self, cause: object) -> None:
        fields: Any
        if isinstance(cause, np.ndarray) and cause.ndim == 1 and "idx_class" in (cause.dtype.names or ()):
            fields = cause.dtype.names
        elif isinstance(cause, list) and cause and isinstance(cause[0], dict) and "class" in cause[0]:
            fields = cause[0]
        else:
            return
        if "direction" not in fields:
            if len(cause) <= self._most:
                return
            self._most = len(cause)
            self._counts.clear()
        rows = (
            cause if isinstance(cause, list) else [dict(zip(fields, r, strict=True)) for r in cause.tolist()]
        )
        for kind in (self._kind_of(row) for row in rows if isinstance(row, dict)):
            if kind in self._counts or len(self._counts) < _MOST_KINDS:
                self._counts[kind] += 1
        phrases = [_phrase(*kind, count) for kind, count in self._counts.most_common(_LISTED)]
        others = sum(count for _, count in self._counts.most_common()[_LISTED:])
        self.text = ", ".join(phrases) + (f" and {others} more" if others else "")

    def _kind_of(self, row: Mapping[str, Any]) -> tuple[str, str]:
        """Returns an object's class, and what it did."""
        name, number, direction = row.get("class"), row.get("idx_class"), row.get("direction")
        if isinstance(number, int) and 0 <= number < len(self._classes):
            name = self._classes[number]
        if isinstance(direction, int):
            deed = f" crossed {_short(row.get('line'), 'the line')} ({'in' if direction > 0 else 'out'})"
        else:
            deed = f" in {_short(row['zone'], 'the zone')}" if "zone" in row else ""
        return _short(name, _OBJECT), deed


def _short(name: object, otherwise: str) -> str:
    return name[:_LONGEST_NAME] if isinstance(name, str) else otherwise


def _phrase(name: str, deed: str, count: int) -> str:
    if count == 1:
        return f"{name}{deed}" if deed else f"1 {name}"
    return f"{count} {name}{'s' if name == _OBJECT else ''}{deed}"
