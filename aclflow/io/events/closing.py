"""Gives a sink the values of events that no frame will carry, because their source has ended or fallen silent."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...graph.protocols import Sink
from ...graph.values import Datum, FrameInfo

OUTSTANDING = "outstanding events"  # the key in `Stream._derived` of the stream of `Outstanding` reports


class Outstanding(NamedTuple):
    """The values that a stream of events would still have to give if its source ended after this frame.

    If no further report comes within `patience` seconds, the source is taken to be disconnected.
    """

    values: Sequence[dict[str, Any]]
    patience: float


def _key(value: dict[str, Any]) -> tuple[str, str]:
    return value["id"], value["state"]


@dataclass
class _Account:
    """What is still to be written of one source's events, and what was written before a frame brought it."""

    frame: FrameInfo
    values: list[dict[str, Any]] = field(default_factory=list)
    deadline: float = math.inf
    written: set[tuple[str, str]] = field(default_factory=set)


class EventClosingSink(Sink):
    """Wraps a sink of `count` values, of which those at `places` are events and those at `params` are params.

    After those values, each frame has an `Outstanding` or None for each of `places`. These travel with the frames,
    so this works in the caller's process too, and outlasts a worker. Each start and each end is written once.
    """

    def __init__(self, sink: Sink, count: int, places: Sequence[int], params: Sequence[int]) -> None:
        self._sink, self._count, self._places, self._params = sink, count, places, params
        self._accounts: dict[tuple[str, int], _Account] = {}

    def write(self, frame: FrameInfo, /, *values: Any) -> None:
        inputs, given = list(frame.inputs[: self._count]), list(values[: self._count])
        for place, report in zip(self._places, values[self._count :], strict=True):
            if self._update(frame, place, given[place], report):
                inputs[place] = given[place] = None
        if any(inputs):
            self._sink.write(replace(frame, inputs=inputs), *given)

    def _update(
        self, frame: FrameInfo, place: int, value: dict[str, Any] | None, report: Outstanding | None
    ) -> bool:
        """Takes note of a frame's value and report, and returns whether that value has been written already."""
        account = self._accounts.get((frame.source, place))
        if account is None and report is None:
            return False
        account = account or _Account(frame)
        # The frame's other values must not be kept, since they may be large.
        params = [each if number in self._params else None for number, each in enumerate(frame.inputs)]
        account.frame = replace(frame, metadata=None, synced_metadata=(), inputs=params[: self._count])
        is_written = value is not None and _key(value) in account.written
        if report is not None:
            known = {_key(each) for each in (*report.values, value) if each is not None}
            # A value that is neither given nor still outstanding was lost with a worker or a failed frame.
            account.values = [each for each in account.values if _key(each) not in known]
            self._flush(place, account)
            account.written &= known
            account.values = [each for each in report.values if _key(each) not in account.written]
            account.deadline = time.monotonic() + report.patience
            self._accounts[frame.source, place] = account
            if not report.values:
                del self._accounts[frame.source, place]
        return is_written

    def _flush(self, place: int, account: _Account) -> None:
        while account.values:
            value, inputs = account.values.pop(0), list(account.frame.inputs)
            account.written.add(_key(value))
            inputs[place] = Datum(value)
            frame = replace(account.frame, discontinuity=False, inputs=inputs)
            self._sink.write(frame, *(each and each.data for each in inputs))

    def _flush_all(self) -> None:
        for (_, place), account in self._accounts.items():
            self._flush(place, account)

    def save(self) -> None:
        now = time.monotonic()
        for (_, place), account in self._accounts.items():
            if now > account.deadline:
                self._flush(place, account)
        self._sink.save()

    def end_source(self, source: str) -> None:
        for place in self._places:
            if account := self._accounts.pop((source, place), None):
                self._flush(place, account)
        self._sink.end_source(source)

    def finish(self) -> None:
        self._flush_all()
        self._sink.finish()

    def interrupt(self, seconds: float) -> None:
        self._sink.interrupt(seconds)

    def close(self) -> None:
        try:
            self._flush_all()
        finally:
            self._sink.close()

    @property
    def dropped(self) -> int:
        return self._sink.dropped
