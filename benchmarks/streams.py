"""Whole-stream speed, host to host, beside OpenCV in the same run: python benchmarks/streams.py --help"""

import argparse
import itertools
import math
import re
import statistics
import time
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
from workloads import WORKLOADS, pictures, pinned

from aclflow import Graph
from aclflow import nodes as n

WARM_UP = 16
LONGEST_WARM_UP, STEP = 12, 0.6  # seconds
SIZES = {"720p": (1280, 720), "1080p": (1920, 1080), "4k": (3840, 2160), "8k": (7680, 4320)}


class Row(NamedTuple):
    """Frames a second in the median round, the slowest and the fastest. Ratios to OpenCV are taken within a round."""

    workload: str
    size: str
    runner: str
    rate: float
    slowest: float
    fastest: float
    ratio: float

    def __str__(self):
        spread, pixels = f"({self.slowest:,.0f} to {self.fastest:,.0f})", math.prod(SIZES[self.size])
        return (
            f"{self.workload:10} {self.size:5} {self.runner:17} {self.rate:8,.0f} frames/s {spread:20} "
            f"{1e9 / self.rate / pixels:6.3f} ns a pixel {self.ratio:5.2f}x"
        )


def warm_up(run, batch):
    """Takes results until a network's `batch` has been compiled beside the stream, and the rate has settled."""
    best = 0
    for _ in range(round(LONGEST_WARM_UP / STEP)):
        plan, end = run.explain(), time.perf_counter() + STEP
        count = sum(1 for _ in itertools.takewhile(lambda _, end=end: time.perf_counter() < end, run))
        if (
            re.search(rf"batches of .*\b{batch}\b", plan)
            and run.explain() == plan
            and 0.9 * best < count < 1.1 * best
        ):
            return
        best = max(best, count)


def from_a_multiple(run, count):
    """Returns the run's frames from the next one whose index is a multiple of `count`."""
    return itertools.dropwhile(lambda frame: frame.index % count, run)


def rate(results, expected, tolerance, seconds):
    """Frames a second from an endless iterator, whose results are checked before and after the timing."""

    def check(start):
        for index in range(start, start + WARM_UP):
            result, wanted = next(results), expected[index % len(expected)]
            if not np.array_equal(result, wanted):
                np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance)

    check(0)
    for _ in range(WARM_UP):  # those that were computed while we checked
        next(results)
    count, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        next(results)
        count += 1
    check(2 * WARM_UP + count)
    return count / elapsed


def compare(name, size="1080p", *, device="cl", depths=(), halide=False, seconds=1.0, rounds=5):
    """A `Row` for each way of running one workload."""
    workload = WORKLOADS[name]
    inputs = pictures(workload.format, *SIZES[size])
    peer = workload.opencv(inputs[0])
    expected = [peer(each).copy() for each in inputs]

    def loop(step, seconds=seconds):
        return rate(map(step, itertools.cycle(inputs)), expected, workload.tolerance, seconds)

    def opencv(threads):
        cv2.setNumThreads(threads)
        return loop(peer)

    def ours(arrays, copy, depth=None):
        frames = n.frames(itertools.cycle(arrays), workload.format, copy=copy)
        with Graph(result=workload.graph(frames)).run(device, depth=depth, strict=True) as run:
            return rate((frame["result"] for frame in run), expected, workload.tolerance, seconds)

    cores, in_place = cv2.getNumberOfCPUs(), pinned(inputs, device)
    trials = {
        "OpenCV": lambda: max(opencv(threads) for threads in {1, cores}),
        "ordinary arrays": partial(ours, inputs, True),
        "pinned": partial(ours, in_place, False),
        **{f"pinned, depth {depth}": partial(ours, in_place, False, depth) for depth in depths},
    }
    if halide:
        from halide_peers import candidates

        for label, steps in candidates(name, inputs[0]).items():
            trials[label] = partial(loop, max(steps, key=lambda step: loop(step, seconds / 2)))
    results = [{label: trial() for label, trial in trials.items()} for _ in range(rounds)]
    rows = []
    for label in trials:
        rates = [each[label] for each in results]
        ratio = statistics.median(each[label] / each["OpenCV"] for each in results)
        rows.append(Row(name, size, label, statistics.median(rates), min(rates), max(rates), ratio))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--device", default="cl")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["1080p"])
    parser.add_argument(
        "--depth", dest="depths", type=int, nargs="*", default=[], help="also time these depths"
    )
    parser.add_argument(
        "--halide", action="store_true", help="also time Halide, which takes minutes to schedule"
    )
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    options = vars(parser.parse_args())
    print(f"On {options['device']}, beside OpenCV {cv2.__version__}")
    for name, size in itertools.product(options.pop("workloads"), options.pop("sizes")):
        print(*compare(name, size, **options), sep="\n", flush=True)


if __name__ == "__main__":
    main()
