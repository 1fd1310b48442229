"""The values that a run's params have for each frame."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from ..graph.errors import GraphError, brief
from ..graph.params import Assignment, Param


class Parameters:
    """The latest assignment wins, whether it was to the param, to this run or to one of its sources."""

    def __init__(self, params: Sequence[Param]) -> None:
        self._params = params
        self._assigned: dict[tuple[str | None, Param], Assignment] = {}
        self._snapshots: dict[str, tuple[list[int], Mapping[Param, Any]]] = {}
        self._lock = threading.Lock()

    def set(self, values: Mapping[Param, Any], source: str | None) -> None:
        for param in values:
            if not any(param is known for known in self._params):
                raise GraphError(
                    f"{brief(param)} is not a Param of this graph, which has {list(self._params)}"
                )
        checked = {(source, param): param._assignment(value) for param, value in values.items()}
        with self._lock:
            self._assigned.update(checked)

    def snapshot(self, source: str) -> Mapping[Param, Any]:
        """The same object until something changes, so that stages can tell by identity."""
        with self._lock:
            latest = [self._latest(param, source) for param in self._params]
        stamps = [assignment.stamp for assignment in latest]
        if source not in self._snapshots or self._snapshots[source][0] != stamps:
            self._snapshots[source] = (
                stamps,
                {p: each.value for p, each in zip(self._params, latest, strict=True)},
            )
        return self._snapshots[source][1]

    def _latest(self, param: Param, source: str) -> Assignment:
        own = param._current
        return max(
            own, self._assigned.get((None, param), own), self._assigned.get((source, param), own), key=_stamp
        )


def _stamp(assignment: Assignment) -> int:
    return assignment.stamp
