"""The `Frame` that a caller gets, and the queue in which it waits for the caller."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np

from ..graph.errors import GraphError, SinkError, WrongUse, brief
from ..graph.spec import Spec
from ..graph.stream import Stream
from ..graph.values import FrameInfo
from ..io.events.jsonl import FRAME_FIELDS, frame_fields, to_json
from ..system.waking import Notifier
from .inbox import Inbox
from .records import InFlightFrame, SourceQueue, SourceState

_SLOW_CALLER_SECONDS = 0.001


class Frame(Mapping[str, Any]):
    """A mapping from names to the results of one frame. A skipped result is None.

    - `source` is the name of the frame's source.
    - `index` is the frame's number within that source. Dropped frames are counted too.
    - `time` is the frame's timestamp, in seconds.
    - `tag` is the tag of the frame's `Item`, if it has one.
    - `discontinuity` is true if the source's state was reset at this frame, after a reconnect, a change of size or a
      change of device.
    """

    __slots__ = ("_results", "_specs", "discontinuity", "index", "source", "tag", "time")

    def __init__(self, results: dict[str, Any], info: FrameInfo, specs: Mapping[str, Spec | None]) -> None:
        self._results, self._specs = results, specs
        self.index, self.time, self.source = info.index, info.time, info.source
        self.tag, self.discontinuity = info.tag, info.discontinuity

    def __getitem__(self, name: str) -> Any:
        try:
            return self._results[name]
        except KeyError:
            raise KeyError(f"no result is named {name!r}; this graph has {list(self._results)}") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def _without_results(self) -> Frame:
        return Frame({}, FrameInfo(self.source, self.index, self.time, None, 0, self.discontinuity), {})

    def to_dict(self, *, images: bool = True) -> dict[str, Any]:
        """Returns what `write_jsonl` would write for this frame, as a dict that `json.dumps` accepts.

        The dict contains `index`, `time`, `source`, `discontinuity` if it is true, and each result. Arrays become
        lists, records become dicts, and `Masks` become their `run_lengths`. `images=False` leaves out images.
        """
        line = frame_fields(self.index, self.time, self.source, self.discontinuity)
        for name, value in self._results.items():
            if not images and (spec := self._specs.get(name)) and spec.format:
                continue
            try:
                plain = to_json(value)
            except SinkError as error:
                raise GraphError(f"the result {name!r}: {error}") from None
            if name not in FRAME_FIELDS:
                line[name] = plain
            elif plain not in (None, getattr(self, name)):
                raise GraphError(
                    f"the result {name!r} would replace the frame's own {name}; give it another name"
                )
        return line

    def __array__(self, *_: object, **__: object) -> NoReturn:
        """Refuses NumPy, which would make an array of the names."""
        raise WrongUse(f"a Frame is not an array; use frame[name], with a name from {list(self._results)}")

    def __repr__(self) -> str:
        results = "".join(f", {name}={brief(value)}" for name, value in self._results.items())
        return f"Frame(index={self.index}, time={self.time:.3f}, source={self.source!r}{results})"

    def _repr_html_(self) -> str:
        from ..observe.notebook import html

        return html(self, self._specs)

    def _repr_png_(self) -> bytes | None:
        from ..observe.notebook import pictures

        return next((png for _, png in pictures(self, self._specs)), None)


class ResultQueue:
    """Turns finished frames into `Frame`s, and holds them until the caller takes them.

    A frame keeps its place in the window until then, so a slow caller slows the sources. The caller appends the
    queue of each frame that it takes to `taken`, and wakes the scheduler once for each batch. `is_demanded` says
    whether the caller has asked for a frame since it last got one.
    """

    def __init__(self, results: Mapping[Any, Stream], inbox: Inbox, notifier: Notifier) -> None:
        self.ready: deque[list[Any]] = deque()
        self.taken: deque[SourceQueue] = deque()
        self.is_demanded = self.is_discarding = False
        self.wakes_on_demand = False  # The scheduler sets this once only the caller can keep the run going.
        self.frames = 0
        self._streams = [(name, stream._port, tuple(stream._gates)) for name, stream in results.items()]
        self._inbox, self.notifier = inbox, notifier
        self._waited = self._taken_at = 0.0

    def put(self, frames: Sequence[InFlightFrame], now: float) -> None:
        """Takes frames that have succeeded. A submitted frame goes straight to its caller."""
        entries = []
        for frame in frames:
            results: dict[str, Any] = {}
            shared: tuple[str, ...] = ()
            values, specs = frame.values, {}
            for name, port, gates in self._streams:
                value = values.get(port)
                for gate in gates:
                    if gate not in values:
                        value = None
                if value is None:
                    results[name] = None
                    continue
                results[name], specs[name] = value.data, value.spec
                if value.shared and isinstance(value.data, np.ndarray):
                    shared += (name,)
                value.shared = True
            values.clear()
            if frame.request is None:
                entries.append([Frame(results, frame, specs), frame.origin, shared, now, False])
            else:
                self._count(frame.origin)
                results.update({name: results[name].copy() for name in shared})
                frame.request.reply.set(Frame(results, frame, specs))
        if entries:
            entries[-1][-1] = True
            self.ready += entries
            self.discard() if self.is_discarding else self.notifier.notify()

    def take(self) -> Frame | None:
        """Returns the next frame, or None if there is none yet."""
        try:
            frame, source, shared, finished, ends_batch = self.ready.popleft()
        except IndexError:
            self.is_demanded = True
            if self.wakes_on_demand:
                self._inbox.wake()
            return None
        self.is_demanded = False
        self.frames += 1
        source.frames += 1
        self.taken.append(source.queue)
        now, since = time.perf_counter(), max(finished, self._taken_at)
        self._waited, self._taken_at = self._waited + now - since, now
        if ends_batch or now - since > _SLOW_CALLER_SECONDS:
            self._inbox.wake()
        for name in shared:
            frame._results[name] = frame._results[name].copy()
        return frame  # type: ignore[no-any-return]

    def discard(self) -> None:
        """Counts and drops the frames that are waiting, and has all that follow dropped too."""
        self.is_discarding = self.is_demanded = True
        with suppress(IndexError):
            while self.ready:
                self._count(self.ready.popleft()[1])

    def _count(self, source: SourceState) -> None:
        self.frames += 1
        source.frames += 1
        self.taken.append(source.queue)

    def untaken(self, now: float) -> float:
        """Returns the seconds for which the oldest result has been waiting for the caller."""
        with suppress(IndexError):
            return float(now - self.ready[0][3])
        return 0.0

    def waited(self, now: float) -> float:
        """Returns the seconds in which some result was waiting for the caller."""
        waited, since = self._waited, now
        with suppress(IndexError):
            since = max(self.ready[0][3], self._taken_at)
        return waited + max(0.0, now - since)
