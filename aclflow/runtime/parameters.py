"""The values that a run's params have for each frame."""

from __future__ import annotations

import threading
from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from ..graph.errors import GraphError, brief
from ..graph.params import Assignment, Param


class Snapshot(dict[Param, Any]):
    """The value of every param for a frame. It is never changed, and unlike a `dict` it can be weakly referenced."""


class Assignments(NamedTuple):
    """A copy of all the assignments of a run, for another process. A param is given by its place in the graph's."""

    own: Sequence[Assignment]
    assigned: Mapping[str | None, Mapping[int, Assignment]]


class Parameters:
    """The assignments to a graph's params in one run. Any thread may use it.

    The latest assignment wins, whether it was made to the param, to this run or to one of its sources. A source has
    a value of its own while its assignment is the latest. The sources in `lasting` keep theirs when they end.
    """

    def __init__(self, params: Sequence[Param]) -> None:
        self.params = params
        self.lasting: Collection[str] = ()
        self._assigned: dict[str | None, dict[Param, Assignment]] = {None: {}}
        self._snapshots: dict[str | None, tuple[list[int], Snapshot]] = {}
        self._lock, self._changes = threading.Lock(), 0

    def revision(self) -> object:
        """Returns a value that changes whenever any snapshot may have."""
        return Param._revision, self._changes

    def checked(self, values: Mapping[Param, Any]) -> dict[Param, Assignment]:
        """Returns the assignments of these values, or raises `GraphError` if a param or a value is wrong."""
        for param in values:
            if not any(param is known for known in self.params):
                raise GraphError(
                    f"{brief(param)} is not a Param of this graph, which has {list(self.params)}"
                )
        return {param: param._assignment(value) for param, value in values.items()}

    def set(self, values: Mapping[Param, Any], source: str | None) -> None:
        """Changes params together, for one source or for all."""
        self.set_together({source: values})

    def set_together(
        self,
        changes: Mapping[str | None, Mapping[Param, Any]],
        *,
        keeps_own: bool = False,
        shares: Mapping[str | None, Collection[Param]] | None = None,
    ) -> None:
        """Changes the params of several sources between two frames, as if by a call of `set` for each in turn.

        With `keeps_own`, a change for all leaves the sources' own values in force. `shares` has the params whose own
        values a source gives up first, and under None those that every source does.
        """
        checked = {source: self.checked(values) for source, values in changes.items()}
        with self._lock:
            if shares:
                self._share(shares)
            for source, assignments in checked.items():
                kept = self._own(assignments) if keeps_own and source is None else {}
                if assignments:
                    # They are stamped under the lock, so that no other thread's renewal comes between.
                    renewed = {param: each.renewed() for param, each in assignments.items()}
                    self._assigned.setdefault(source, {}).update(renewed)
                for name, own in kept.items():
                    self._assigned[name].update({param: each.renewed() for param, each in own.items()})
            self._changes += 1

    def _share(self, shares: Mapping[str | None, Collection[Param]]) -> None:
        for source in [name for name in self._assigned if name is not None]:
            for param in (*shares.get(None, ()), *shares.get(source, ())):
                self._assigned[source].pop(param, None)
            if not self._assigned[source]:
                self._drop(source)

    def _own(self, params: Collection[Param]) -> dict[str, dict[Param, Assignment]]:
        """Returns each source's own assignments to these params, where they are in force."""
        run = self._assigned[None]
        return {
            source: {p: each for p, each in layer.items() if p in params and _latest(p, run, layer) is each}
            for source, layer in self._assigned.items()
            if source is not None
        }

    def values(self) -> dict[str | None, dict[Param, Any]]:
        """Returns the shared value of every param under None, and under a source's name its own values."""
        with self._lock:
            shared = {param: _latest(param, self._assigned[None], {}) for param in self.params}
            layers: dict[str | None, dict[Param, Assignment]] = {None: shared}
            layers.update(self._own(shared).items())
        return {source: {p: each.value for p, each in layer.items()} for source, layer in layers.items()}

    def forget(self, source: str) -> None:
        """Drops the values of a source that has gone, unless it is one of `lasting`."""
        with self._lock:
            if source not in self.lasting:
                self._drop(source)

    def _drop(self, source: str) -> None:
        self._assigned.pop(source, None)
        self._snapshots.pop(source, None)

    def export(self) -> Assignments:
        places = {param: place for place, param in enumerate(self.params)}
        with self._lock:
            assigned = {
                source: {places[param]: each for param, each in layer.items()}
                for source, layer in self._assigned.items()
            }
        return Assignments([param._current for param in self.params], assigned)

    def restore(self, assignments: Assignments) -> None:
        """Replaces all assignments at once, the params' own included, with those that another process exported."""
        with self._lock:
            for param, own in zip(self.params, assignments.own, strict=True):
                param._current = own
            self._assigned = {
                source: {self.params[place]: each for place, each in layer.items()}
                for source, layer in assignments.assigned.items()
            }
            self._snapshots, self._changes = {}, self._changes + 1

    def snapshot(self, source: str | None) -> Snapshot:
        """Returns the value of every param for a source.

        It returns the same object until a value changes, so that stages can compare snapshots by identity.
        Sources that have no values of their own share one.
        """
        with self._lock:
            key = source if source in self._assigned else None
            layers = self._assigned[None], self._assigned[key]
            latest = [_latest(param, *layers) for param in self.params]
            stamps = [assignment.stamp for assignment in latest]
            if key not in self._snapshots or self._snapshots[key][0] != stamps:
                values = {param: each.value for param, each in zip(self.params, latest, strict=True)}
                self._snapshots[key] = stamps, Snapshot(values)
            return self._snapshots[key][1]


def _latest(param: Param, run: Mapping[Param, Assignment], source: Mapping[Param, Assignment]) -> Assignment:
    own = param._current
    return max(own, run.get(param, own), source.get(param, own), key=attrgetter("stamp"))
