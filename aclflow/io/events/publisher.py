"""The sink that turns frames into messages for an `Outbox`."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any

from ...graph.protocols import Sink
from ...graph.values import FrameInfo
from .destination import Destination
from .jsonl import LineEncoder
from .outbox import Outbox
from .transport import TIMEOUT_SECONDS, Message

_LIVE_SECONDS = 60.0


class Publisher(Sink):
    """Publishes the values that have these `names`. After them comes one that says whether the source is live.

    Files wait for a server that is taking messages. That would hold up any live source of the same sink, so they do not
    wait for a minute after a live frame.
    """

    def __init__(
        self, outbox: Outbox, destination: Destination, names: Sequence[str], *, images: bool
    ) -> None:
        self._outbox, self._destination, self._names = outbox, destination, names
        self._encoder, self._live_until = LineEncoder(images=images), -math.inf

    def write(self, frame: FrameInfo, /, *values: Any) -> None:
        now, named = time.monotonic(), list(zip(self._names, frame.inputs[:-1], strict=True))
        if values[-1]:
            self._live_until = now + _LIVE_SECONDS
        present = [(name, value) for name, value in named if value is not None]
        is_split = "{name}" in self._destination.template
        for group in [[each] for each in present] if is_split or not present else [named]:
            target = self._destination.target(source=frame.source, name=group[0][0])
            self._outbox.put(
                Message(target, self._encoder.encode(frame, group)), may_wait=now > self._live_until
            )

    def save(self) -> None:
        self._outbox.check_progress()

    def finish(self) -> None:
        self._outbox.drain(TIMEOUT_SECONDS if time.monotonic() < self._live_until else math.inf)

    def interrupt(self, seconds: float) -> None:
        self._outbox.interrupt(seconds)

    def close(self) -> None:
        self._outbox.close()

    @property
    def dropped(self) -> int:
        return self._outbox.dropped
