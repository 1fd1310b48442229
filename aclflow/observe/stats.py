"""The record that `run.stats()` returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

# A camera that has stopped must show on the page within 3 s, of which its poll and a worker's report may take one.
SILENT_SECONDS = SLOW_SECONDS = 1.5
STUCK_SECONDS = 30.0
LATENCY_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0)


@dataclass(frozen=True)
class Latency:
    """Percentiles of the seconds from a frame's admission (a live frame's arrival) to its results.

    They cover the `frames` that were finished in the last minute, or in the last minute of a run that has ended, and
    are accurate to 1%. If there were no such frames, every field is 0.
    """

    p50: float
    p90: float
    p99: float
    max: float
    frames: int = 0


def latency_of(seconds: Sequence[float], counts: Sequence[int] | None = None) -> Latency:
    """Returns the percentiles of `seconds`, each of which stands for one frame or for its entry in `counts`."""
    if not seconds:
        return Latency(0.0, 0.0, 0.0, 0.0)
    order = np.argsort(seconds)
    ranks = np.cumsum(np.take(counts or [1] * len(seconds), order))
    places = np.searchsorted(100 * ranks, np.array([50, 90, 99, 100]) * ranks[-1])
    p50, p90, p99, most = np.take(seconds, order[places]).tolist()
    return Latency(p50, p90, p99, most, int(ranks[-1]))


@dataclass(frozen=True)
class LatencyHistogram:
    """The latencies of all the frames of a run so far.

    Each of `counts` is the number of frames that took at most the seconds at the same place in `bounds`. `frames`
    counts them all, and `seconds` is the sum of their latencies.
    """

    bounds: tuple[float, ...] = LATENCY_BOUNDS
    counts: tuple[int, ...] = (0,) * len(LATENCY_BOUNDS)
    frames: int = 0
    seconds: float = 0.0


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

    `since` is the `time.time()` at which it entered its state. For a source that is reconnecting or has failed, that
    is the time of its last frame. `live` says that it gives frames at its own pace, as a camera, a paced file or
    `submit` does, and not as fast as the graph takes them. `silent` is the seconds for which the run has been waiting
    for its next frame, and is 0 for a file, for `submit`, and while the run holds the source back. A silence longer
    than `patience` is unusual for this source, and makes `rate` 0.

    `held` is the seconds for which its oldest unfinished frame has been waiting for its results, and `last_held` is
    how long its latest finished frame waited, unless that was for the compiler. A live frame that replaces a dropped
    one takes over its wait. `held_by` is the key in `Stats.stages` of the stage that its frames wait for, or None if
    they wait for the caller to take earlier results. `unresponsive` is as in `Stats`, for the process that reads it.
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
    since: float = 0.0
    live: bool = False
    silent: float = 0.0
    patience: float = SILENT_SECONDS
    held: float = 0.0
    last_held: float = 0.0
    held_by: str | None = None
    unresponsive: float = 0.0


@dataclass(frozen=True)
class StageStats:
    """The work of one stage.

    `frames` leaves out skipped frames. `busy` is the seconds in which the stage held a frame, including one that it
    still holds, and `waiting` those in which it held none. `running` is the seconds for which its oldest unfinished
    call has run, or 0 if there is none, and `last_call` is how long its latest finished call took. `compiling` says
    that frames are waiting while its kernels are built or tuned, or its model is loaded, which is not a call.

    Three fields belong to sinks: `dropped` counts the frames that the sink did not deliver, `queued` those that are
    waiting for it, and `stalled` is the seconds for which its present call has been blocked, once that is over 1 s.
    """

    device: str
    frames: int
    busy: float
    waiting: float
    dropped: int = 0
    queued: int = 0
    stalled: float = 0.0
    running: float = 0.0
    compiling: bool = False
    last_call: float = 0.0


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
    `output_waiting` those in which a result was waiting for the caller. `unresponsive` is the seconds for which
    the run's scheduler, or one of its worker processes, has shown no sign of life, once that is over 1.5 s.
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
    latency_histogram: LatencyHistogram = LatencyHistogram()
    unresponsive: float = 0.0
    # The number of frames behind `latency` for each rounded latency. Percentiles cannot be merged, but these can.
    _recent_latencies: Mapping[float, int] = field(default_factory=dict, repr=False)
