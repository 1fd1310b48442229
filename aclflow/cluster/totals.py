"""The statistics of several actors as those of one run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from statistics import fmean

from ..runtime.stats import Latency, SourceStats, StageStats, Stats


def combined(
    actors: Mapping[str, Stats], frames: int, dropped: int, elapsed: float, sources: Mapping[str, SourceStats]
) -> Stats:
    """Counts are summed, times are those of the average actor at work, and latency is that of the worst."""
    every = [each for each in actors.values() if each.frames] or list(actors.values())

    def average(seconds: Sequence[tuple[float, Stats]]) -> float:
        return elapsed * fmean([each / max(of.elapsed, 1e-9) for each, of in seconds] or [0])

    stages = {}
    for name in dict.fromkeys(name for each in every for name in each.stages):
        parts = [(each.stages[name], each) for each in every if name in each.stages]
        stages[name] = StageStats(
            parts[0][0].device,
            sum(part.frames for part, _ in parts),
            average([(part.busy, of) for part, of in parts]),
            average([(part.waiting, of) for part, of in parts]),
            sum(part.dropped for part, _ in parts),
        )
    latencies = [astuple(each.latency) for each in every] or [astuple(Latency.of([]))]
    devices = {}
    for actor, each in actors.items():
        node, _, own = actor.rpartition("/")
        for name, device in each.devices.items():  # a node of the graph may be pinned to another device
            devices[actor if name == own else f"{node}/{own}+{name}"] = device
    return Stats(
        frames,
        dropped,
        elapsed,
        Latency(*map(max, zip(*latencies, strict=True))),
        sources,
        stages,
        devices,
        input_waiting=average([(each.input_waiting, each) for each in every]),
        output_waiting=average([(each.output_waiting, each) for each in every]),
    )
