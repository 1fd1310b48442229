"""The statistics of several actors as those of one run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import astuple, replace

from ..observe.stats import Latency, SourceStats, StageStats, Stats, latency_of

_NOTHING = Stats(0, 0, 0.0, latency_of([]), {}, {}, {})
_UNUSED = StageStats("", 0, 0.0, 0.0)


class Totals:
    """Counts are summed, times are those of the average actor at work, and latency is that of the worst.

    Each report adds what is new in it, so no total falls when an actor joins or is lost.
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
        self, actors: Mapping[str, Stats], frames: int, elapsed: float, sources: Mapping[str, SourceStats]
    ) -> Stats:
        latencies = [astuple(each.latency) for each in (_NOTHING, *actors.values())]
        worst = Latency(*map(max, zip(*latencies, strict=True)))
        devices = {}
        for actor, each in actors.items():
            own = actor.rpartition("/")[2]
            for name, device in each.devices.items():  # a node of the graph may be pinned to another device
                devices[actor if name == own else f"{actor}+{name}"] = device
        stages = {
            name: replace(stage, waiting=max(0.0, elapsed - stage.busy))
            for name, stage in self._stages.items()
        }
        waits = self._input_waiting, self._output_waiting
        return Stats(frames, self._dropped, elapsed, worst, sources, stages, devices, *waits)
