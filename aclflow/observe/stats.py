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
    """Percentiles of the time from when a frame enters the graph until its results are ready, in seconds.

    For a live source, the time starts when the frame arrives. The percentiles cover the last minute, or the final
    minute of a run that has ended, and are accurate to 1%. `frames` is the number of frames that finished in that
    minute. If there were none, every field is 0.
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
    """A cumulative histogram of the latencies of all frames in a run so far.

    `counts[i]` is the number of frames that took at most `bounds[i]` seconds. `frames` is the total number of frames,
    and `seconds` is the sum of their latencies.
    """

    bounds: tuple[float, ...] = LATENCY_BOUNDS
    counts: tuple[int, ...] = (0,) * len(LATENCY_BOUNDS)
    frames: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class DecoderStats:
    """The statistics of one source's video decoder.

    `busy` is the number of seconds spent decoding. `waiting` is the number of seconds spent waiting for packets, or for
    a frame to be due. `hardware` says whether a hardware decoder is in use:

    - "used": it is.
    - "unused": you did not pass `hardware=True`.
    - "absent": the machine has no hardware decoder for this kind of video.
    - "failed": the hardware decoder rejected the stream or stopped working.
    """

    hardware: Literal["used", "unused", "absent", "failed"]
    busy: float
    waiting: float


@dataclass(frozen=True)
class RecordingStats:
    """The health of one source's clips or segments.

    - `state` is "recording" while a file is open, "paused" while files cannot be written, and otherwise "idle".
    - `error` is the reason for a pause, for a lost `record=` stream, or for a failure to delete old files.
    - `files` is the number of finished files.
    - `lost` is the number of frames that should have been saved but were not.
    """

    state: Literal["idle", "recording", "paused"]
    error: str | None
    files: int
    lost: int


@dataclass(frozen=True)
class SourceStats:
    """The counts and the health of one source. Durations are in seconds.

    - `state` is "waiting" (for its turn to be opened), "connecting", "running", "reconnecting", "ended" or "failed".
      `error` is the reason for a failure.
    - `since` is the `time.time()` at which the source entered its state. If the source is reconnecting or has failed,
      it is the time of its last frame.
    - `expected` is the total number of frames, if the source knows it.
    - `damaged` is the number of packets that could not be read.
    - `rate` is the number of frames per second over the last few seconds.
    - `decoder` is None unless the source decodes video.
    - `recordings` has an entry for each sink that records the source, keyed by the sink's path.
    - `live` is true if the source produces frames at its own pace, as a camera, a paced file or `submit` does. It is
      false if frames are read as fast as the graph takes them.
    - `silent` is how long the run has been waiting for the source's next frame. It is 0 for a file, for `submit`, and
      while the run is holding the source back.
    - `patience` is the longest silence that is normal for this source. A longer silence sets `rate` to 0.
    - `held` is how long the source's oldest unfinished frame has been waiting for its results. A live frame that
      replaces a dropped one inherits its waiting time.
    - `last_held` is how long the most recently finished frame waited, unless it was waiting for the compiler.
    - `held_by` is the key in `Stats.stages` of the stage that the source's frames are waiting for. It is None if they
      are waiting for the caller to take earlier results.
    - `unresponsive` is the same as in `Stats`, for the process that reads this source.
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
    """The statistics of one stage. Durations are in seconds.

    - `frames` is the number of frames processed, not counting skipped frames.
    - `busy` is the total time during which the stage held a frame, including any that it still holds. `waiting` is the
      total time during which it held none.
    - `running` is how long the oldest unfinished call has been running, or 0 if there is none.
    - `last_call` is the duration of the most recently finished call.
    - `compiling` is true if frames are waiting while the stage's kernels are built or tuned, or while its model is
      loaded. That does not count as a call.

    Three fields apply only to sinks:

    - `dropped` is the number of frames that the sink did not deliver.
    - `queued` is the number of frames that are waiting for the sink.
    - `stalled` is how long the sink's current call has been blocked. It is reported only after 1 s.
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
    """The work and memory use of one device in this run.

    - `launches` counts kernel launches. The frames of a batch may share one launch.
    - `uploads` and `downloads` count copies of frames' values. A device that shares the host's memory needs none.
    - `bytes_held` is the [memory](concepts.md#memory) that the run uses now, and `peak_bytes` is its maximum so far.
    """

    launches: int
    uploads: int
    downloads: int
    allocations: int
    bytes_held: int
    peak_bytes: int


@dataclass(frozen=True)
class Stats:
    """A snapshot of a run's counts and times, as returned by `run.stats()`. Durations are in seconds.

    - `frames` is the number of frames that the caller has received or that `wait` has discarded.
    - `dropped` is the number of frames that were dropped.
    - `elapsed` is the time since the run started.
    - `input_waiting` is the total time during which a frame was waiting to enter the graph.
    - `output_waiting` is the total time during which a result was waiting for the caller.
    - `unresponsive` is how long the run's scheduler, or one of its worker processes, has not responded. It is reported
      only after 1.5 s.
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
