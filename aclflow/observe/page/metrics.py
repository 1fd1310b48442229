"""Exports a run's statistics as Prometheus metrics."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ..stats import Stats
from .view import shown

_Kind = type[CounterMetricFamily] | type[GaugeMetricFamily]
_Series = tuple[_Kind, str, str, str]  # metric type, name, field of the record, help text
_COUNTER, _GAUGE = CounterMetricFamily, GaugeMetricFamily

_RUN: list[_Series] = [
    (_COUNTER, "frames", "frames", "Frames that have come through."),
    (_COUNTER, "dropped_frames", "dropped", "Frames dropped before admission."),
    (_GAUGE, "elapsed_seconds", "elapsed", "Time since the run began."),
]
_SOURCE: list[_Series] = [
    (_COUNTER, "frames", "frames", "Frames of this source that have come through."),
    (_COUNTER, "dropped_frames", "dropped", "Frames of this source that were dropped."),
    (_COUNTER, "damaged_packets", "damaged", "Packets that were passed over."),
    (_COUNTER, "reconnects", "reconnects", "Times that it has come back."),
    (_GAUGE, "frames_per_second", "rate", "The rate at which it has given frames of late."),
]
_STAGE: list[_Series] = [
    (_COUNTER, "frames", "frames", "Frames that it has worked on."),
    (_COUNTER, "busy_seconds", "busy", "Time with a frame in hand."),
    (_GAUGE, "waiting_seconds", "waiting", "Time with no frame in hand. It falls when a long frame ends."),
    (_COUNTER, "dropped_frames", "dropped", "Frames that were not sent to a slow peer."),
    (_GAUGE, "queued_frames", "queued", "Frames that are waiting for this sink."),
    (
        _GAUGE,
        "stalled_seconds",
        "stalled",
        "Time for which this sink has been blocked, once that is over a second.",
    ),
]
_DEVICE: list[_Series] = [
    (_COUNTER, "launches", "launches", "Kernels launched."),
    (_COUNTER, "uploads", "uploads", "Values copied to the device."),
    (_COUNTER, "downloads", "downloads", "Values copied from the device."),
    (_COUNTER, "allocations", "allocations", "New buffers."),
    (_GAUGE, "memory_bytes", "bytes_held", "Memory that the run holds."),
    (_GAUGE, "peak_memory_bytes", "peak_bytes", "The most memory that the run has held."),
]
_QUANTILES = {"0.5": "p50", "0.9": "p90", "0.99": "p99", "1": "max"}


def _labelled_metrics(label: str, series: list[_Series], records: Mapping[str, Any]) -> Iterator[Metric]:
    for kind, name, field, words in series:
        family = kind(f"aclflow_{label}_{name}", words, labels=[label])
        for key, record in records.items():
            family.add_metric([shown(key)], getattr(record, field))
        yield family


class _Collector:
    """A Prometheus collector for one record of statistics."""

    def __init__(self, stats: Stats) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats = self._stats
        for kind, name, field, words in _RUN:
            yield kind(f"aclflow_{name}", words, getattr(stats, field))
        latency = _GAUGE(
            "aclflow_latency_seconds", "From admission to results, of late.", labels=["quantile"]
        )
        for quantile, field in _QUANTILES.items():
            latency.add_metric([quantile], getattr(stats.latency, field))
        yield latency
        running = _GAUGE("aclflow_source_up", "1 while the source is running.", labels=["source"])
        for name, source in stats.sources.items():
            running.add_metric([name], source.state == "running")
        yield running
        waiting = _GAUGE(
            "aclflow_source_waiting", "1 while a file waits for its turn to be opened.", labels=["source"]
        )
        for name, source in stats.sources.items():
            waiting.add_metric([name], source.state == "waiting")
        yield waiting
        yield from _labelled_metrics("source", _SOURCE, stats.sources)
        yield from _labelled_metrics("stage", _STAGE, stats.stages)
        yield from _labelled_metrics("device", _DEVICE, stats.devices)


def exposition(stats: Stats) -> bytes:
    """Returns `stats` in Prometheus's text format. It uses no registry, so several runs in a process do not clash."""
    return generate_latest(_Collector(stats))
