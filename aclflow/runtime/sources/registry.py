"""The names of a run's sources, from their first frame until no stage remembers them."""

from __future__ import annotations

from collections.abc import Callable

from ...graph.joins import unused_name
from ..context import RunContext
from ..parameters import Parameters
from ..records import SourceEntry, SourceQueue, SourceState

_KEPT_ENDED = 256


class SourceRegistry:
    """Gives each source a name of its own, and follows it to its end.

    A source is `in_use` until it is closed and its waiting frames have entered. Its name is then free at once, but
    a new source of that name is held back until the old one's frames have left the stages, and `forget` has been
    called for it. `listed` has the sources that the statistics show, which include the latest that have ended.
    """

    def __init__(
        self,
        context: RunContext,
        parameters: Parameters,
        forget: Callable[[SourceState], None],
        expected: int,
        on_update: Callable[[], None],
    ) -> None:
        self.in_use: dict[str, SourceState] = {}
        self.listed: dict[str, SourceState] = {}
        self.closing: list[SourceState] = []  # closed, with frames still waiting
        self.is_changing = False  # whether `update` may have something to do
        # Each source that is leaving has the queues that wait for its name.
        self._leaving: dict[str, tuple[SourceState, list[SourceQueue]]] = {}
        self._ended: dict[str, None] = {}
        self._kept = max(_KEPT_ENDED, expected)
        self._admission, self._window = context.admission, context.window
        self._parameters, self._forget, self._on_update = parameters, forget, on_update
        self._is_window_stale = False

    @property
    def is_empty(self) -> bool:
        return not self.in_use and not self._leaving

    def open(self, source: SourceState, *, listed: bool) -> None:
        """Registers a source. If its name is in use it gets a number, so that two sources never share state."""
        source.is_closed = source.entry.is_removed
        if source.is_closed:
            return
        name = source.name = unused_name(source.name, self.in_use)
        self.unlist(name)
        self.in_use[name] = source
        if (followed := source.entry.sources) is not None:
            source.entry.sources = [*(each for each in followed if self._is_known(each)), source]
            if source.entry.is_held:
                self._admission.hold(source.queue)
        if listed:
            self.listed[name] = source
        if name in self._leaving:
            self._admission.hold(source.queue)
            self._leaving[name][1].append(source.queue)
        self.note_change()

    def _is_known(self, source: SourceState) -> bool:
        is_busy = not source.is_closed or source.waiting or source.queue.in_flight or source.entry.is_held
        return bool(is_busy) or self.listed.get(source.name) is source

    def show(self, source: SourceState) -> None:
        if not source.is_closed:
            self.listed[source.name] = source

    def unlist(self, name: str) -> None:
        self._ended.pop(name, None)
        self.listed.pop(name, None)

    def withdraw(self, source: SourceState) -> None:
        """Removes a source that has had no frame, as if it had never been there."""
        if not source.is_closed:
            self.unlist(source.name)
            self.close(source)
            self.update()

    def close(self, source: SourceState) -> None:
        """Notes that the source will give no more frames."""
        if not source.is_closed:
            source.is_closed = True
            self.closing.append(source)
            self.is_changing = True

    def remove(self, entry: SourceEntry) -> None:
        """Drops the waiting frames of an entry's sources, and frees their names at once."""
        entry.is_removed = True
        for name in [name for name, each in self.listed.items() if each.entry is entry]:
            self.unlist(name)
        for source in [each for each in self.in_use.values() if each.entry is entry]:
            self._admission.drop_all(source.queue)
            self.close(source)
        self.update()

    def note_change(self) -> None:
        """Notes that the number or the kind of the open sources has changed."""
        self._is_window_stale = self.is_changing = True

    def fit_window(self) -> None:
        self._is_window_stale = False
        if self.in_use:
            self._window.fit_sources(each for each in self.in_use.values() if each.status.state != "waiting")

    def update(self) -> None:
        """Frees the names of the closed sources that have no frame waiting, and forgets those that have none left."""
        for source in [each for each in self.closing if not each.waiting]:
            self.closing.remove(source)
            self._free_name(source)
        for name, (source, successors) in list(self._leaving.items()):
            if not source.in_stages:
                del self._leaving[name]
                self._forget(source)
                for queue in successors:
                    self._admission.release(queue)
        self._on_update()
        if self._is_window_stale:
            self.fit_window()
        self.is_changing = bool(self.closing or self._leaving)

    def _free_name(self, source: SourceState) -> None:
        name = source.name
        del self.in_use[name]
        self._is_window_stale = True
        self._parameters.forget(name)
        if source.has_entered:
            self._leaving[name] = source, []
        if name in self.listed:
            self._ended[name] = None
            if len(self._ended) > self._kept:
                self.unlist(next(iter(self._ended)))
