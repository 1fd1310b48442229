"""What a run's devices, threads and stages did when, as a Chrome trace."""

from __future__ import annotations

import json
import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import cache
from heapq import heappush, heapreplace
from pathlib import Path
from typing import NamedTuple, TypeVar

from ..devices.tracing import this_thread
from ..graph.errors import printable, redact
from ..graph.operations import IfExists
from ..graph.values import FrameInfo
from ..io.files import cannot_write, write_all
from ..io.output_file import OutputFile
from ..system import deadlines
from ..system.workers import Workers

_log = logging.getLogger("aclflow")
T = TypeVar("T")
_PIPE_SECONDS, _POLL_SECONDS = 0.2, 0.05  # the first is the least time that a pipe has to take a trace
KEPT_SPANS = 50_000  # few enough to write within the second in which a run ends
# Ticks in a microsecond. Binary fractions add exactly, so a span never seems to pass the next one's start.
_TICKS = 8


class Span(NamedTuple):
    """One piece of work, with its times on the performance counter.

    Spans that have no `lane` may overlap, and are given as many lanes as they need.
    """

    began: float
    ended: float
    group: str
    lane: str | None
    name: str | None  # If this is None, the frame's number is shown.
    frame: tuple[str, int] | None


class Trace:
    """Collects the latest spans of a run from any thread, and writes them when the run ends.

    The file is locked from the start. In the viewer, a span's group is a process and its lane is a thread.
    A worker process's trace has no `path`, since its `spans` go into the caller's file.
    """

    def __init__(self, path: Path | None, if_exists: IfExists = "replace") -> None:
        self._output = None if path is None else OutputFile(path, if_exists)
        self._began = time.perf_counter()
        self.spans: deque[Span] = deque(maxlen=KEPT_SPANS)
        self.add = self.spans.append

    def close(self) -> None:
        if self._output is not None:
            self._output.close()

    def add_host_work(self, name: str, began: float, frame: FrameInfo | None = None) -> None:
        """Adds a span on the calling thread's lane, from `began` until now."""
        self.add(
            Span(
                began,
                time.perf_counter(),
                "host",
                this_thread(),
                name,
                (frame.source, frame.index) if frame else None,
            )
        )

    def timed_items(self, name: str, items: Iterator[T]) -> Iterator[T]:
        """Returns the items, with a span for the reading of each. It keeps none of them alive."""

        def read() -> T | None:
            began, item = time.perf_counter(), next(items, None)
            if item is not None:
                self.add_host_work(name, began)
            return item

        return iter(read, None)

    def write(self, deadline: float, is_cut_short: Callable[[], bool]) -> None:
        """Writes the file. A run that has been stopped waits only until `deadline` for a pipe's reader."""
        if (output := self._output) is None:
            return None
        events, workers = ",\n".join(self._events()), Workers("trace")
        content = f'{{"displayTimeUnit": "ms", "traceEvents": [\n{events}\n]}}\n'.encode()
        deadline = max(deadline, deadlines.clock.now() + _PIPE_SECONDS)
        written, has_warned = workers.submit(_write, output, content), False
        done = threading.Event()
        written.add_done_callback(lambda _: done.set())
        while not deadlines.clock.wait(done, deadlines.clock.now() + _POLL_SECONDS):
            if output.is_stream and deadlines.clock.now() > deadline:
                if not has_warned:
                    _log.warning("trace= is stalled: nothing is reading %r", str(output.path))
                has_warned = True
                if is_cut_short():
                    return workers.shut_down()
        workers.close()
        return written.result()

    def _events(self) -> Iterator[str]:
        @cache
        def text(words: str) -> str:
            return json.dumps(printable(redact(words)))

        def naming(kind: str, place: str, name: str) -> str:
            return f'{{"ph":"M","name":"{kind}_name",{place},"args":{{"name":{text(name)}}}}}'

        groups: dict[str, int] = {}
        lanes = sorted(_lanes(self.spans.copy()).items(), key=lambda item: _order(*item[0]))
        for number, ((group, lane), spans) in enumerate(lanes, len(lanes) + 1):
            is_new = group not in groups
            place = f'"pid":{groups.setdefault(group, len(groups) + 1)},"tid":{number}'
            if is_new:
                yield naming("process", place, group)
            yield naming("thread", place, lane)
            end = 0
            for began, ended, _, _, name, frame in spans:
                # A lane does one thing at a time; only a correction of a device's clock can say otherwise.
                start = max(end, int((began - self._began) * 1e6 * _TICKS))
                end = max(start + 1, int((ended - self._began) * 1e6 * _TICKS))
                about = f',"args":{{"source":{text(frame[0])},"frame":{frame[1]}}}' if frame else ""
                times = f'"ts":{start / _TICKS},"dur":{(end - start) / _TICKS}'
                title = f'"frame {frame[1]}"' if name is None and frame else text(name)
                yield f'{{"ph":"X","name":{title},{place},{times}{about}}}'


def _write(output: OutputFile, content: bytes) -> None:
    try:
        write_all(output.start(), content)
    except OSError as error:
        raise cannot_write(output.path, error) from None


def _order(group: str, lane: str) -> tuple[object, ...]:
    return group.startswith("stage "), group, len(lane), lane


def _lanes(spans: deque[Span]) -> dict[tuple[str, str], list[Span]]:
    lanes: dict[tuple[str, str], list[Span]] = defaultdict(list)
    ends: dict[str, list[tuple[float, str]]] = defaultdict(list)
    for span in sorted(spans, key=lambda span: span.began):
        if (lane := span.lane) is None:
            heap = ends[span.group]
            if heap and heap[0][0] <= span.began:
                heapreplace(heap, (span.ended, lane := heap[0][1]))
            else:
                heappush(heap, (span.ended, lane := f"in flight {len(heap) + 1}"))
        lanes[span.group, lane].append(span)
    return lanes
