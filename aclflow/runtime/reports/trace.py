"""What a run's devices, threads and stages did when, as a Chrome trace."""

from __future__ import annotations

import errno
import json
import os
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import cache
from heapq import heappush, heapreplace
from pathlib import Path
from typing import NamedTuple

from ...graph.errors import printable, redact
from ...io.files import cannot_write
from ..ticket import Ticket

KEPT_SPANS = 50_000  # few enough to write within the second in which a run ends
_TICKS = (
    8  # to a microsecond; binary fractions add exactly, so a span never seems to pass the next one's start
)


class Span(NamedTuple):
    """Times are on the performance counter. Spans with no `lane` may overlap, and get as many as they need."""

    began: float
    ended: float
    group: str
    lane: str | None
    name: str | None  # None is its frame's number
    frame: tuple[str, int] | None


def frame_of(ticket: Ticket) -> tuple[str, int]:
    return ticket.info.source, ticket.info.index


class Trace:
    """Keeps the latest spans, from any thread. A group is a process in the viewer, and a lane a thread."""

    def __init__(self, path: Path) -> None:
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            code = errno.EISDIR if path.is_dir() else errno.EACCES
            raise cannot_write(path, OSError(code, os.strerror(code)))._at("trace=")
        self._path, self._began = path.absolute(), time.perf_counter()
        self._spans: deque[Span] = deque(maxlen=KEPT_SPANS)
        self.add = self._spans.append
        self.frames: dict[int, tuple[str, int]] = {}  # the latest in each slot

    def write(self) -> None:
        events = ",\n".join(self._events())
        try:
            self._path.write_text(f'{{"displayTimeUnit": "ms", "traceEvents": [\n{events}\n]}}\n', "ascii")
        except OSError as error:
            raise cannot_write(self._path, error) from None

    def _events(self) -> Iterator[str]:
        @cache
        def text(words: str) -> str:
            return json.dumps(printable(redact(words)))

        def naming(kind: str, place: str, name: str) -> str:
            return f'{{"ph":"M","name":"{kind}_name",{place},"args":{{"name":{text(name)}}}}}'

        groups: dict[str, int] = {}
        lanes = sorted(_lanes(self._spans.copy()).items(), key=lambda item: _order(*item[0]))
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
