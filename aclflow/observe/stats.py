"""The record that `run.stats()` returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Latency:
    """Seconds from a frame's admission (a live one's arrival) to its results, over the latest frames."""

    p50: float
    p90: float
    p99: float
    max: float


def latency_of(seconds: Sequence[float]) -> Latency:
    return Latency(*np.percentile(seconds or [0.0], [50, 90, 99, 100]).tolist())


@dataclass(frozen=True)
class SourceStats:
    """`expected` is the number of frames in all, where the source knows it.

    `state` is "connecting", "running", "reconnecting", "ended" or "failed", and `error` says why.
    `damaged` counts packets passed over, and `rate` is the frames a second that it has given of late.
    """

    frames: int
    dropped: int
    expected: int | None
    state: str
    error: str | None
    damaged: int
    reconnects: int
    rate: float


@dataclass(frozen=True)
class StageStats:
    """Seconds with a frame in hand (`busy`) and with none (`waiting`). `frames` leaves out skipped ones."""

    device: str
    frames: int
    busy: float
    waiting: float
    dropped: int = 0  # by `send`, for peers that were slow or left


@dataclass(frozen=True)
class DeviceStats:
    """Transfers count copies of frames' values; memory that a device shares with the host needs none."""

    launches: int
    uploads: int
    downloads: int
    allocations: int
    bytes_held: int
    peak_bytes: int


@dataclass(frozen=True)
class Stats:
    """`frames` counts those handed over or drained; `elapsed` is in seconds.

    So are `input_waiting`, in which a frame was waiting to enter the graph, and `output_waiting`, in which
    a result was waiting for the caller.
    """

    frames: int
    dropped: int
    elapsed: float
    latency: Latency
    sources: Mapping[str, SourceStats]
    stages: Mapping[str, StageStats]
    devices: Mapping[str, DeviceStats]
    input_waiting: float = 0.0
    output_waiting: float = 0.0
