"""When each stage held each frame, as a Chrome trace."""

from __future__ import annotations

import json
from collections import deque
from pathlib import Path

from .ticket import Ticket

_KEPT_SPANS = 200_000


class Trace:
    """Keeps the latest spans. A stage is a process in the viewer, and each of its slots a thread."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._spans: deque[tuple[str, int, int, float, float]] = deque(maxlen=_KEPT_SPANS)

    def add(self, stage: str, ticket: Ticket, start: float, end: float) -> None:
        self._spans.append((stage, ticket.slot, ticket.moment.index, start, end))

    def write(self) -> None:
        lanes = {stage: lane for lane, stage in enumerate(sorted({span[0] for span in self._spans}), 1)}
        events: list[dict[str, object]] = [
            {"ph": "M", "name": "process_name", "pid": lane, "args": {"name": stage}}
            for stage, lane in lanes.items()
        ]
        events += [
            {"ph": "X", "name": f"frame {index}", "pid": lanes[stage], "tid": slot}
            | {"ts": start * 1e6, "dur": (end - start) * 1e6}
            for stage, slot, index, start, end in self._spans
        ]
        self.path.write_text(json.dumps({"traceEvents": events}))
