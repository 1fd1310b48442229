"""The thread that pulls frames from a source."""

from __future__ import annotations

import inspect
import itertools
import threading
import time
from collections.abc import AsyncIterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from queue import SimpleQueue
from typing import Any

from ..graph.datum import Capture
from ..graph.errors import Error, SourceError, blame
from ..graph.operations import Source
from ..graph.stream import Node
from .caller import CallerLoop
from .intake import Intake
from .mailbox import Arrival, Mailbox
from .waking import Bell, completed

# One clock for all live sources: it reads as Unix time, and never steps.
_CLOCK_OFFSET = time.time() - time.perf_counter()


class Reader:
    """Also the source's `SourceContext`. It stays within `lead` frames of the caller, unless it is live."""

    def __init__(self, node: Node, source: Source, intake: Intake, caller: CallerLoop, lead: int, bell: Bell):
        self.source = source
        self.mailbox = Mailbox(live=source.live, max_age=source.max_age)
        self.retired = 0
        self.expected: int | None = None
        self.ended = False
        self.error: Error | None = None
        self.room = Bell()
        self.allocate, self.adopt = intake.allocate, intake.adopt
        self._node, self._intake, self._caller, self._lead, self._bell = node, intake, caller, lead, bell
        self._read = 0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._serve, name=f"aclflow {node.name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self.room.ring()

    def close(self, deadline: float) -> None:
        """A source that is stuck in a read is left behind; it cleans up when the read returns."""
        if self._thread.is_alive():
            self._thread.join(max(0, deadline - time.monotonic()))
        self.mailbox.waiting.clear()
        self._intake.close()

    def expect(self, frames: int) -> None:
        self.expected = frames

    def sleep(self, seconds: float) -> None:
        self._stopping.wait(seconds)

    def _may_read(self) -> bool:
        ahead = self._read - self.retired - self.mailbox.dropped
        return ahead < self._lead or self.source.live or self._stopping.is_set()

    def _serve(self) -> None:
        try:
            with closing(self.source.read(self)) as captures:
                self._pump(captures)
        except BaseException as error:
            self.error = blame(self._node, error, SourceError)
        self.ended = True
        self._bell.ring()

    def _pump(self, captures: Iterator[Capture]) -> None:
        source, began = self.source, None
        for number in itertools.count():
            self.room.block_until(self._may_read)
            if self._stopping.is_set() or (capture := next(captures, None)) is None:
                return
            own_time = number / source.fps if capture.time is None else capture.time
            if source.pace:
                began = time.perf_counter() - own_time if began is None else began
                self.sleep(began + own_time - time.perf_counter())
            now = time.perf_counter()
            clocked = capture.time is None and (source.live or capture.reply is not None)
            self._read += 1
            self.mailbox.put(Arrival(capture, number, now + _CLOCK_OFFSET if clocked else own_time, now))
            self._bell.ring()
            del capture

    def iterate(self, items: AsyncIterable[Any]) -> Iterator[Any]:
        """One task does all the iterating, as generators that hold cancel scopes require."""
        offers: SimpleQueue[tuple[Any, Future[None]] | None] = SimpleQueue()

        async def pump() -> None:
            iterator = aiter(items)
            try:
                async for item in iterator:
                    offers.put((item, taken := Future[None]()))
                    await completed(taken)
            finally:
                if inspect.isasyncgen(iterator):
                    await iterator.aclose()

        task = self._caller.spawn(pump())
        task.add_done_callback(lambda _: offers.put(None))
        while (offer := offers.get()) is not None:
            yield offer[0]
            offer[1].set_result(None)
        if not task.cancelled():
            task.result()
        elif not self._caller.cancelled:
            raise SourceError("its async iterable was cancelled before it ended")
