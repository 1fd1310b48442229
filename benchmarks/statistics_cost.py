"""What statistics cost a run whose frames are too small to hide anything: python benchmarks/statistics_cost.py

Runs differ by more than 2% from one to the next, so the cost is also added up from its parts.
"""

import argparse
import itertools
import statistics
import time
import timeit
from unittest import mock

import numpy as np

from aclflow import Graph, bottleneck
from aclflow import nodes as n
from aclflow.runtime.stages.stage import StageTask

LIMIT = 0.02
READ_EVERY = 1.0  # seconds


def read(run):
    return bottleneck(run.stats())


def frame_seconds(graph, device, seconds, reading):
    with graph.run(device) as run:
        for _ in itertools.islice(run, 200):
            pass
        began, read_at, used = time.perf_counter(), time.perf_counter(), time.process_time()
        for count, _ in enumerate(run, 1):
            now = time.perf_counter()
            if reading and now > read_at + READ_EVERY:
                read_at = now
                read(run)
            if now > began + seconds:
                return min(now - began, time.process_time() - used) / count  # less other programs' turns
    raise AssertionError("the source is endless")


def least(call, number, **names):
    return min(timeit.repeat(call, number=number, repeat=30, globals=names)) / number


def parts(graph, device, frames=2000):
    """The seconds of a frame's bookkeeping, and of one reading.

    Each look at the clock, whatever it is for, is charged with adding to a counter. A stage's own calls, which it
    makes once for a batch, are charged to every frame.
    """
    looks, clock = itertools.count(), time.perf_counter
    with graph.run(device) as run:
        for backend in run._executor._memory.devices:  # Polling looks at the clock, and is no statistic.
            mock.patch.object(backend, "poll_seconds", 0).start()
        next(run)
        with mock.patch("time.perf_counter", lambda: (next(looks), clock())[1]):
            for _ in itertools.islice(run, frames):
                pass
        mock.patch.stopall()
    [stage] = run._executor._stages
    look = least("stage._busy += clock() - stage._busy_since", 2000, stage=stage, clock=clock)
    call = least("stage._begin_work(()); stage._end_work(())", 2000, stage=stage)
    return look * next(looks) / frames + call, least(lambda: read(run), 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seconds", type=float, default=1.5, help="of each run")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    image = np.zeros((16, 16), np.uint8)
    graph = Graph(out=n.add(n.frames(lambda: itertools.repeat(image)), 1))
    full, bare = [], []
    for _ in range(options.rounds):
        full.append(frame_seconds(graph, options.device, options.seconds, reading=True))
        with mock.patch.multiple(StageTask, _begin_work=lambda *_: None, _end_work=lambda *_: None):
            bare.append(frame_seconds(graph, options.device, options.seconds, reading=False))
    ratios = sorted(a / b for a, b in zip(full, bare, strict=True))
    print(
        f"a frame takes {min(full) * 1e6:.0f} us: x{statistics.median(ratios):.3f} ({ratios[0]:.2f} to "
        f"{ratios[-1]:.2f}) of a run that is never read and whose stages count nothing"
    )
    keeping, reading = parts(graph, options.device)
    share = keeping / min(full) + reading / READ_EVERY
    print(
        f"keeping {keeping * 1e6:.1f} us a frame, reading {reading * 1e6:.0f} us a second: {share:.2%} in all"
    )
    if share > LIMIT:
        raise SystemExit(f"statistics cost more than {LIMIT:.0%}")


if __name__ == "__main__":
    main()
