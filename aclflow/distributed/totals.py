"""Combines the statistics of several workers into those of one run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ..observe.latencies import WINDOW_SECONDS, advanced, percentiles
from ..observe.stats import (
    SILENT_SECONDS,
    SLOW_SECONDS,
    LatencyHistogram,
    SourceStats,
    StageStats,
    Stats,
    latency_of,
)

_NOTHING = Stats(0, 0, 0.0, latency_of([]), {}, {}, {})
_UNUSED = StageStats("", 0, 0.0, 0.0)


def aged(stats: Stats, seconds: float) -> Stats:
    """Returns what a worker's report still shows, `seconds` after it came.

    Workers report several times a second. One that has stopped may be frozen, or in a call that holds Python's lock,
    so its calls are taken to have gone on and its frames to have stopped.
    """
    if seconds <= SILENT_SECONDS:
        return stats
    stages = {
        name: replace(each, running=each.running + seconds) if each.running else each
        for name, each in stats.stages.items()
    }
    recent = stats._recent_latencies if seconds < WINDOW_SECONDS else {}
    return replace(stats, stages=stages, unresponsive=stats.unresponsive + seconds, _recent_latencies=recent)


def aged_source(source: SourceStats, seconds: float) -> SourceStats:
    """Returns what a worker's report still shows of one of its sources, as `aged` does."""
    if seconds <= SILENT_SECONDS or source.state in ("ended", "failed"):
        return source
    return replace(
        source,
        rate=0.0,
        silent=source.silent + seconds * source.live,
        held=source.held and source.held + seconds,
        unresponsive=source.unresponsive + seconds,
    )


class Totals:
    """The running totals of a run. Counts are summed, times are averaged over the workers that have a source.

    Each report adds only what is new in it, so no total falls when a worker joins or is lost.
    """

    def __init__(self) -> None:
        self._stages: dict[str, StageStats] = {}
        self._dropped, self._input_waiting, self._output_waiting = 0, 0.0, 0.0
        self._histogram = LatencyHistogram()

    def add(self, before: Stats | None, now: Stats, at_work: int) -> None:
        before, share = before or _NOTHING, 1 / max(1, at_work)
        self._dropped += now.dropped - before.dropped
        self._input_waiting += share * (now.input_waiting - before.input_waiting)
        self._output_waiting += share * (now.output_waiting - before.output_waiting)
        self._histogram = advanced(self._histogram, before.latency_histogram, now.latency_histogram)
        for name, new in now.stages.items():
            total, old = self._stages.get(name, _UNUSED), before.stages.get(name, _UNUSED)
            self._stages[name] = StageStats(
                new.device,
                total.frames + new.frames - old.frames,
                total.busy + share * (new.busy - old.busy),
                0.0,
                total.dropped + new.dropped - old.dropped,
            )

    def stats(
        self,
        workers: Mapping[str, Stats],
        frames: int,
        elapsed: float,
        sources: Mapping[str, SourceStats],
        own_stages: Mapping[str, StageStats],
    ) -> Stats:
        """Returns the run's statistics, with the latency of all the recent frames of its present `workers`.

        `own_stages` are those that run in the caller's process.
        """
        devices, stages = {}, {}
        for worker, each in workers.items():
            own = worker.rpartition("/")[2]
            for name, device in each.devices.items():  # A node of the graph may be pinned to another device.
                devices[worker if name == own else f"{worker}+{name}"] = device
        for name, total in self._stages.items():
            present = [_UNUSED, *(each.stages.get(name, _UNUSED) for each in workers.values())]
            stages[name] = own_stages.get(name) or replace(
                total,
                waiting=max(0.0, elapsed - total.busy),
                queued=sum(each.queued for each in present),
                stalled=max(each.stalled for each in present),
                running=max(each.running for each in present),
                compiling=any(each.compiling for each in present),
                last_call=max(each.last_call for each in present),
            )
        return Stats(
            frames,
            self._dropped,
            elapsed,
            percentiles(each._recent_latencies for each in workers.values()),
            _held_by_sinks(sources, stages, own_stages),
            stages,
            devices,
            self._input_waiting,
            self._output_waiting,
            self._histogram,
            max((each.unresponsive for each in workers.values()), default=0.0),
        )


def _held_by_sinks(
    sources: Mapping[str, SourceStats], stages: Mapping[str, StageStats], sinks: Mapping[str, StageStats]
) -> Mapping[str, SourceStats]:
    """Names the slowest of the caller's `sinks` in the sources that it holds up, since their workers cannot know."""

    def longest_call(name: str | None) -> float:
        stage = stages.get(name or "", _UNUSED)
        return SLOW_SECONDS if stage.compiling else max(stage.running, stage.last_call)

    sink = max(sinks, key=longest_call, default=None)
    if longest_call(sink) <= SLOW_SECONDS:
        return sources
    return {
        name: replace(each, held_by=sink)
        if max(each.held, each.last_held) > SLOW_SECONDS > longest_call(each.held_by)
        else each
        for name, each in sources.items()
    }
