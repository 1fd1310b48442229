"""Reads a camera's packets on a thread of their own, so that recording never waits for the decoder or the graph."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from queue import Empty, SimpleQueue

from ...graph.protocols import ReadContext
from ...system.warning_limiter import WarningLimiter
from ..pyav import ReadCanceller
from .connection import Connection
from .packet_buffer import PacketRef
from .packet_intake import VideoPacket

_MOST_WAITING, _MOST_SEGMENTED = 256, 4096  # A playlist gives several segments at once.
_POLL_SECONDS = 0.05


class ReadAhead:
    """An iterator of `packets` that reads them as they arrive, until the connection is closed.

    If the decoder falls far behind, it is given nothing more until it has caught up and a key frame comes.
    """

    def __init__(
        self, packets: Iterator[tuple[VideoPacket, PacketRef]], connection: Connection, context: ReadContext
    ) -> None:
        self._connection, self._context = connection, context
        self._queue: SimpleQueue[tuple[VideoPacket, PacketRef] | BaseException] = SimpleQueue()
        self._canceller, self._is_closed = ReadCanceller(), False
        self._thread = threading.Thread(
            target=self._read, args=(packets,), name="aclflow packets", daemon=True
        )
        self._thread.start()
        connection.before_closing(self._stop)

    def __iter__(self) -> ReadAhead:
        return self

    def __next__(self) -> tuple[VideoPacket, PacketRef]:
        while not self._context.stopping:
            try:
                item = self._queue.get(timeout=_POLL_SECONDS)
            except Empty:
                continue
            if isinstance(item, BaseException):
                raise item
            return item
        raise StopIteration

    def _read(self, packets: Iterator[tuple[VideoPacket, PacketRef]]) -> None:
        most, is_skipping = _MOST_SEGMENTED if self._connection.is_segmented else _MOST_WAITING, False
        limiter, queue = WarningLimiter(), self._queue
        try:
            with self._canceller.scope():
                for item in packets:
                    if self._is_closed:
                        break
                    if is_skipping:
                        is_skipping = not (item[0].is_keyframe and queue.qsize() < most // 2)
                    elif is_skipping := queue.qsize() >= most:
                        limiter.warn(
                            f"decoding has fallen behind {self._connection.shown!r}, so it passes over some "
                            "frames, which are still recorded"
                        )
                    if not is_skipping:
                        queue.put(item)
            queue.put(StopIteration())
        except BaseException as error:
            queue.put(error)

    def _stop(self) -> None:
        self._is_closed = True
        self._canceller.cancel()
        self._thread.join()
