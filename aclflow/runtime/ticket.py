"""A frame in flight, and the values that it gathers on its way."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..devices.backend import Backend, Completion, DeviceTensor
from ..graph.errors import DeviceError, Error, GraphError, SinkError, SourceError
from ..graph.params import Param
from ..graph.stream import Port, Stream
from ..graph.values import Datum, FrameInfo
from ..system.waking import OneShot
from .admission.account import Account

ON_DEVICE: Any = object()  # the `data` of a value that has no copy on the host


class FrameOverLimit(DeviceError):
    """A frame does not fit within `memory_limit`, although a smaller one may."""


@dataclass(slots=True)
class Value(Datum):
    """A datum and its copies on devices. If `shared`, something outside the ticket may hold the data."""

    tensors: dict[Backend, DeviceTensor] = field(default_factory=dict)
    shared: bool = False
    uploads: tuple[tuple[Completion, int], ...] = ()  # the jobs that copy it to devices, and their slots

    def deliver(self) -> Any:
        """The data, as something that the caller alone holds."""
        shared, self.shared = self.shared, True
        return self.data.copy() if shared and isinstance(self.data, np.ndarray) else self.data


@dataclass(slots=True, eq=False)
class Ticket:
    """The right to one slot in every stage. A value that is missing from `values` was skipped.

    One with no `account` is a farewell: it carries no frame, and has each stage forget its source.
    """

    number: int
    slot: int
    info: FrameInfo
    params: Mapping[Param, Any]
    values: dict[Port, Value]
    started: float
    account: Account | None
    reply: OneShot | None = None
    error: Error | None = None
    retired: bool = False
    finished: float = 0.0
    is_owed_answer: bool = False  # a client waits for its results
    has_changed_state: bool = False  # on a device

    @property
    def fails_alone(self) -> bool:
        """Whether its error spares the run.

        It does if the frame was submitted, if it is a client's and neither a device nor a sink has broken,
        or if one source of many does not suit the graph.
        """
        if self.is_owed_answer:
            has_broken = isinstance(self.error, DeviceError | SinkError)
            return not has_broken or isinstance(self.error, FrameOverLimit)
        expels = self.account is not None and self.account.expel is not None
        undecodable = isinstance(self.error and self.error.__cause__, SourceError)
        return self.reply is not None or (expels and (undecodable or isinstance(self.error, GraphError)))

    def has(self, ports: Iterable[Port]) -> bool:
        return all(map(self.values.__contains__, ports))

    def read(self, stream: Stream) -> Value | None:
        return self.values.get(stream._port) if not stream._gates or self.has(stream._gates) else None
