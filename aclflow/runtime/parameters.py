"""The values that a run's params have for each frame."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from ..graph.errors import GraphError, brief
from ..graph.params import Assignment, Param

Snapshot: TypeAlias = Mapping[Param, Any]
_NONE: Snapshot = {}


class Parameters:
    """The latest assignment wins, whether it was to the param, to this run or to one of its sources."""

    def __init__(self, params: Sequence[Param]) -> None:
        self._params = params
        self._assigned: dict[str | None, dict[Param, Assignment]] = {None: {}}
        self._snapshots: dict[str | None, tuple[list[int], Snapshot]] = {}
        self._lock = threading.Lock()

    def set(self, values: Mapping[Param, Any], source: str | None) -> None:
        for param in values:
            if not any(param is known for known in self._params):
                raise GraphError(
                    f"{brief(param)} is not a Param of this graph, which has {list(self._params)}"
                )
        checked = {param: param._assignment(value) for param, value in values.items()}
        with self._lock:
            self._assigned.setdefault(source, {}).update(checked)

    def forget(self, source: str) -> None:
        with self._lock:
            self._assigned.pop(source, None)
            self._snapshots.pop(source, None)

    def snapshot(self, source: str) -> Snapshot:
        """The same object until something changes, so that stages can tell by identity.

        Sources with no values of their own share one.
        """
        if not self._params:
            return _NONE
        with self._lock:
            key = source if source in self._assigned else None
            layers = self._assigned[None], self._assigned[key]
            latest = [_latest(param, *layers) for param in self._params]
            stamps = [assignment.stamp for assignment in latest]
            if key not in self._snapshots or self._snapshots[key][0] != stamps:
                values = {param: each.value for param, each in zip(self._params, latest, strict=True)}
                self._snapshots[key] = stamps, values
            return self._snapshots[key][1]


def _latest(param: Param, run: Mapping[Param, Assignment], source: Mapping[Param, Assignment]) -> Assignment:
    own = param._current
    return max(own, run.get(param, own), source.get(param, own), key=_stamp)


def _stamp(assignment: Assignment) -> int:
    return assignment.stamp
