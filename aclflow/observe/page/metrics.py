"""Exports a run's statistics as Prometheus metrics."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from ..stats import LatencyHistogram, Stats
from .names import shown

_Kind = type[CounterMetricFamily] | type[GaugeMetricFamily]
_Series = tuple[_Kind, str, str, str]  # metric type, name, field of the record, help text
_COUNTER, _GAUGE = CounterMetricFamily, GaugeMetricFamily

_RUN: list[_Series] = [
    (_COUNTER, "frames", "frames", "Frames whose results the run has delivered."),
    (
        _COUNTER,
        "dropped_frames",
        "dropped",
        "Frames that were dropped, usually because the graph was behind.",
    ),
    (_GAUGE, "elapsed_seconds", "elapsed", "Seconds since the run started."),
    (
        _GAUGE,
        "unresponsive_seconds",
        "unresponsive",
        "Seconds for which a process of the run has not responded, or 0.",
    ),
]
_SOURCE: list[_Series] = [
    (_COUNTER, "frames", "frames", "Frames of the source whose results the run has delivered."),
    (_COUNTER, "dropped_frames", "dropped", "Frames of the source that were dropped."),
    (_COUNTER, "damaged_packets", "damaged", "Packets of the source that could not be read or decoded."),
    (_COUNTER, "reconnects", "reconnects", "Number of times that the source has reconnected."),
    (
        _GAUGE,
        "frames_per_second",
        "rate",
        "Frames per second that the source gave over the last few seconds.",
    ),
    (
        _GAUGE,
        "silent_seconds",
        "silent",
        "Seconds for which the run has been waiting for the source's next frame.",
    ),
    (
        _GAUGE,
        "held_seconds",
        "held",
        "Seconds for which the source's oldest frame has been waiting for results.",
    ),
    (
        _GAUGE,
        "state_change_timestamp_seconds",
        "since",
        "Unix time at which the source entered its present state.",
    ),
]
_SOURCE_STATES = [
    ("up", "running", "1 while the source is connected and running, otherwise 0."),
    ("waiting", "waiting", "1 while a file waits for its turn to be opened, otherwise 0."),
]
_STAGE: list[_Series] = [
    (_COUNTER, "frames", "frames", "Frames that the stage has processed, without those that skipped it."),
    (
        _COUNTER,
        "busy_seconds",
        "busy",
        "Seconds in which the stage held a frame, including work in progress.",
    ),
    (_GAUGE, "waiting_seconds", "waiting", "Seconds in which the stage held no frame."),
    (
        _GAUGE,
        "running_seconds",
        "running",
        "Seconds for which the stage's oldest unfinished call has run, or 0.",
    ),
    (_GAUGE, "compiling", "compiling", "1 while frames wait for the stage to be compiled, otherwise 0."),
    (_COUNTER, "dropped_frames", "dropped", "Frames that the sink did not deliver."),
    (_GAUGE, "queued_frames", "queued", "Frames that are waiting for the sink."),
    (
        _GAUGE,
        "stalled_seconds",
        "stalled",
        "Seconds for which the sink has been blocked, once that is over 1, or 0.",
    ),
]
_DEVICE: list[_Series] = [
    (_COUNTER, "launches", "launches", "Kernels that the run has launched on the device."),
    (_COUNTER, "uploads", "uploads", "Values that were copied to the device."),
    (_COUNTER, "downloads", "downloads", "Values that were copied from the device."),
    (_COUNTER, "allocations", "allocations", "Buffers that were allocated on the device."),
    (_GAUGE, "memory_bytes", "bytes_held", "Bytes of the device's memory that the run holds."),
    (
        _GAUGE,
        "peak_memory_bytes",
        "peak_bytes",
        "The most bytes of the device's memory that the run has held.",
    ),
]
_RECORDING: list[_Series] = [
    (_COUNTER, "files", "files", "Clips or segments that have been finished."),
    (_COUNTER, "lost_frames", "lost", "Frames that should have been recorded and were not."),
]
_RECORDING_STATES = [
    ("active", "recording", "1 while a clip or a segment is being written, otherwise 0."),
    ("paused", "paused", "1 while the recording is paused because files cannot be written, otherwise 0."),
]


def _labelled_metrics(
    subject: str,
    labels: Sequence[str],
    records: Mapping[tuple[str, ...], Any],
    series: Sequence[_Series],
    states: Sequence[tuple[str, str, str]] = (),
) -> Iterator[Metric]:
    """Yields the `series` of the records, and a gauge for each of `states`, given as its name, state and help text."""
    named = {tuple(map(shown, key)): record for key, record in records.items()}
    for kind, name, field, words in series:
        family = kind(f"aclflow_{subject}_{name}", words, labels=labels)
        for key, record in named.items():
            family.add_metric(key, getattr(record, field))
        yield family
    for name, state, words in states:
        gauge = _GAUGE(f"aclflow_{subject}_{name}", words, labels=labels)
        for key, record in named.items():
            gauge.add_metric(key, record.state == state)
        yield gauge


def _latency(histogram: LatencyHistogram) -> Metric:
    buckets = [*zip(map(str, histogram.bounds), histogram.counts, strict=True), ("+Inf", histogram.frames)]
    words = "Seconds from a frame's admission, or a live frame's arrival, to its results."
    return HistogramMetricFamily("aclflow_latency_seconds", words, buckets, histogram.seconds)


class _Collector:
    """A Prometheus collector for one record of statistics."""

    def __init__(self, stats: Stats) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats = self._stats
        for kind, name, field, words in _RUN:
            yield kind(f"aclflow_{name}", words, getattr(stats, field))
        yield _latency(stats.latency_histogram)
        yield from _labelled_metrics("source", ["source"], _by_name(stats.sources), _SOURCE, _SOURCE_STATES)
        yield from _labelled_metrics("stage", ["stage"], _by_name(stats.stages), _STAGE)
        yield from _labelled_metrics("device", ["device"], _by_name(stats.devices), _DEVICE)
        recordings: dict[tuple[str, ...], Any] = {
            (name, path): each
            for name, source in stats.sources.items()
            for path, each in source.recordings.items()
        }
        yield from _labelled_metrics(
            "recording", ["source", "path"], recordings, _RECORDING, _RECORDING_STATES
        )


def _by_name(records: Mapping[str, Any]) -> dict[tuple[str, ...], Any]:
    return {(name,): record for name, record in records.items()}


def exposition(stats: Stats) -> bytes:
    """Returns `stats` in Prometheus's text format. It uses no registry, so several runs in a process do not clash."""
    return generate_latest(_Collector(stats))
