"""Combines the statistics of several workers into those of one run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import astuple, replace

from ..observe.stats import Latency, SourceStats, StageStats, Stats

_NOTHING = Stats(0, 0, 0.0, Latency(0.0, 0.0, 0.0, 0.0), {}, {}, {})
_UNUSED = StageStats("", 0, 0.0, 0.0)


class Totals:
    """The running totals of a run. Counts are summed, times are averaged over the workers that have a source.

    Each report adds only what is new in it, so no total falls when a worker joins or is lost.
    """

    def __init__(self) -> None:
        self._stages: dict[str, StageStats] = {}
        self._dropped, self._input_waiting, self._output_waiting = 0, 0.0, 0.0

    def add(self, before: Stats | None, now: Stats, at_work: int) -> None:
        before, share = before or _NOTHING, 1 / max(1, at_work)
        self._dropped += now.dropped - before.dropped
        self._input_waiting += share * (now.input_waiting - before.input_waiting)
        self._output_waiting += share * (now.output_waiting - before.output_waiting)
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
        """Returns the run's statistics, with the latency of the worst of its present `workers`.

        `own_stages` are those that run in the caller's process.
        """
        latencies = [astuple(each.latency) for each in (_NOTHING, *workers.values())]
        worst = Latency(*map(max, zip(*latencies, strict=True)))
        devices, stages = {}, {}
        for worker, each in workers.items():
            own = worker.rpartition("/")[2]
            for name, device in each.devices.items():  # A node of the graph may be pinned to another device.
                devices[worker if name == own else f"{worker}+{name}"] = device
        for name, total in self._stages.items():
            present = [each.stages.get(name, _UNUSED) for each in workers.values()]
            stages[name] = own_stages.get(name) or replace(
                total,
                waiting=max(0.0, elapsed - total.busy),
                queued=sum(each.queued for each in present),
                stalled=max((each.stalled for each in present), default=0.0),
            )
        waits = self._input_waiting, self._output_waiting
        return Stats(frames, self._dropped, elapsed, worst, sources, stages, devices, *waits)
