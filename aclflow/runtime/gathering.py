"""Forms the batches of frames that hardware decoders write on the device, and waits for those writes."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import partial

from ..graph.foreign import Exporter
from ..system.workers import Workers
from .context import RunContext
from .records import InFlightFrame

FULL_BATCH = 32
_LONGEST_GAP = 0.02  # seconds
_GAP_PER_COST = 4  # The scheduler then leaves the readers three quarters of the GIL.


class Gatherer:
    """Keeps batches apart, and passes each to `send` once its frames have been written.

    A hardware decoder is fast only while its readers get the GIL, and a batch costs the scheduler its launches
    however few frames it has. So after one batch, the next waits until it is nearly full, or until a few times the
    scheduler's cost of a batch has passed. A frame that comes after a pause does not wait. Meanwhile the readers
    do not wake the scheduler for each frame.

    The writes of a batch are awaited together, on a thread, so that the readers can go on decoding.
    """

    def __init__(self, context: RunContext, send: Callable[[Sequence[InFlightFrame]], None]) -> None:
        self._context, self._send, self._waiter = context, send, Workers("gatherer")
        self._batches, self._busy_before = 0, 0.0
        self._is_writing = self._is_early = False

    def room(self, room: int) -> int:
        """Returns how many frames may be admitted now, of the `room` that the window has."""
        if self._is_writing:
            return 0
        if not self._is_early:
            return min(room, FULL_BATCH)
        context, wanted = self._context, self._wanted()
        # A stage that has state launches again for each further frame of one source, so the sources get equal shares.
        share = -(-wanted // context.window.sources)
        waiting = sum([min(len(queue.waiting), share) for queue in context.admission.ready])
        missing = wanted - wanted // 8 - waiting  # The slowest sources need not be waited for.
        context.inbox.messages_to_wake = max(1, missing, wanted // 4)
        return min(room, waiting, FULL_BATCH) if missing <= 0 and room >= wanted else 0

    def _wanted(self) -> int:
        return min(FULL_BATCH, max(1, self._context.window.size // 2))

    def take(self, batch: list[InFlightFrame]) -> None:
        """Takes a batch that has just been admitted."""
        context, busy = self._context, time.thread_time()
        exporters = {
            value.lease.exporter for frame in batch for value in frame.values.values() if value.lease
        }
        self._batches, cost, self._busy_before = self._batches + 1, busy - self._busy_before, busy
        self._is_early = self._is_writing = bool(exporters)
        context.inbox.messages_to_wake = self._wanted() if exporters else 0
        if exporters:
            context.window.keep_at_least(2 * FULL_BATCH)
            context.call_later(min(_GAP_PER_COST * cost, _LONGEST_GAP), partial(self._end_gap, self._batches))
            self._waiter.post(self._wait_for_writes, exporters, batch)
        else:
            self._send(batch)

    def _end_gap(self, batches: int) -> None:
        if batches == self._batches:
            self._is_early, self._context.inbox.messages_to_wake = False, 0
            self._context.inbox.drain()

    def _wait_for_writes(self, exporters: set[Exporter], batch: list[InFlightFrame]) -> None:
        """Runs on the waiting thread."""
        errors = {}
        for exporter in exporters:
            try:
                exporter.synchronize()
            except Exception as error:
                errors[exporter] = error
        self._context.inbox.post(self._on_written, batch, errors)

    def _on_written(self, batch: list[InFlightFrame], errors: dict[Exporter, Exception]) -> None:
        self._is_writing = False
        for frame in batch if errors else ():
            for value in frame.values.values():
                if value.lease and value.lease.exporter in errors:
                    self._context.failures.fail_download(frame, errors[value.lease.exporter])
        self._send(batch)

    def close(self) -> None:
        self._waiter.close()
