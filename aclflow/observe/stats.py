"""The record that `run.stats()` returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np


@dataclass(frozen=True)
class Latency:
    """Percentiles of the seconds from a frame's admission (a live frame's arrival) to its results for recent frames."""

    p50: float
    p90: float
    p99: float
    max: float


def latency_of(seconds: Sequence[float]) -> Latency:
    return Latency(*np.percentile(seconds or [0.0], [50, 90, 99, 100]).tolist())


@dataclass(frozen=True)
class DecoderStats:
    """The work of one source's video decoder.

    `hardware` is "used", or else says why decoding is in software: it is "unused" without `hardware=True`, "absent"
    if the machine has none for this kind of video, or "failed" if it refused the stream or broke. `busy` is the
    seconds spent decoding, and `waiting` those spent waiting for packets or for a frame to be due.
    """

    hardware: Literal["used", "unused", "absent", "failed"]
    busy: float
    waiting: float


@dataclass(frozen=True)
class RecordingStats:
    """The health of one source's clips or segments.

    `state` is "recording" while a file is open, "paused" while files cannot be written, and otherwise "idle".
    `error` gives the reason for a pause, for a lost `record=` stream, or for a fault of retention. `files` counts
    the finished files, and `lost` the frames that should have been saved and were not.
    """

    state: Literal["idle", "recording", "paused"]
    error: str | None
    files: int
    lost: int


@dataclass(frozen=True)
class SourceStats:
    """The counts and the health of one source.

    `state` is "waiting" (for its turn to be opened), "connecting", "running", "reconnecting", "ended" or "failed",
    and `error` gives the reason for a fault. `expected` is the total number of frames, if the source knows it.
    `damaged` counts packets that could not be read. `rate` is the frames per second over the last few seconds.
    `decoder` is None unless the source decodes video. `recordings` has an entry for each sink that records the
    source, under that sink's path.
    """

    frames: int
    dropped: int
    expected: int | None
    state: str
    error: str | None
    damaged: int
    reconnects: int
    rate: float
    decoder: DecoderStats | None = None
    recordings: Mapping[str, RecordingStats] = field(default_factory=dict)


@dataclass(frozen=True)
class StageStats:
    """The work of one stage.

    `frames` leaves out skipped frames. `busy` is the seconds in which the stage held a frame, and `waiting` those
    in which it held none. The last three fields belong to sinks: `dropped` counts the frames that the sink did
    not deliver, `queued` those that are waiting for it, and `stalled` is the seconds for which its present call
    has been blocked, once that is over a second.
    """

    device: str
    frames: int
    busy: float
    waiting: float
    dropped: int = 0
    queued: int = 0
    stalled: float = 0.0


@dataclass(frozen=True)
class DeviceStats:
    """The work and the memory of one device in this run.

    `uploads` and `downloads` count copies of frames' values, which a device that shares the host's memory does not
    need. The frames of a batch may share a launch.
    """

    launches: int
    uploads: int
    downloads: int
    allocations: int
    bytes_held: int
    peak_bytes: int


@dataclass(frozen=True)
class Stats:
    """The counts and times of a run so far.

    `frames` counts those that the caller has taken or `wait` has discarded. `elapsed` is the seconds since the
    run started. `input_waiting` is the seconds in which a frame was waiting to enter the graph, and
    `output_waiting` those in which a result was waiting for the caller.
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
