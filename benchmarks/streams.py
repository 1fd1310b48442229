"""Whole-stream speed, host to host, beside OpenCV in the same run: python benchmarks/streams.py --help"""

import argparse
import itertools
import statistics
import time

import cv2
import numpy as np
from workloads import WORKLOADS, pictures, pinned

from aclflow import Graph
from aclflow import nodes as n

WARM_UP = 32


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


def compare(name, options):
    workload = WORKLOADS[name]
    inputs = pictures(workload.format, options.width, options.height)
    peer = workload.opencv(inputs[0])
    expected = [peer(each).copy() for each in inputs]

    def opencv(threads):
        cv2.setNumThreads(threads)
        return rate(map(peer, itertools.cycle(inputs)), expected, 0, options.seconds)

    def ours(arrays, copy, depth):
        frames = n.frames(itertools.cycle(arrays), workload.format, copy=copy)
        with Graph(result=workload.graph(frames)).run(options.device, depth=depth, strict=True) as run:
            return rate((frame["result"] for frame in run), expected, workload.tolerance, options.seconds)

    cores, in_place = cv2.getNumberOfCPUs(), pinned(inputs, options.device)
    trials = {
        "OpenCV": lambda: max(opencv(threads) for threads in {1, cores}),
        "ordinary arrays": lambda: ours(inputs, True, None),
        "pinned": lambda: ours(in_place, False, None),
        **{
            f"pinned, depth {depth}": lambda depth=depth: ours(in_place, False, depth)
            for depth in options.depth
        },
    }
    rounds = [{label: trial() for label, trial in trials.items()} for _ in range(options.rounds)]
    for label in trials:
        rates = [each[label] for each in rounds]
        ratio = statistics.median(each[label] / each["OpenCV"] for each in rounds)
        spread = f"({min(rates):,.0f} to {max(rates):,.0f})"
        print(
            f"{name:10} {label:17} {statistics.median(rates):8,.0f} frames/s {spread:20} {ratio:5.2f}x",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--device", default="cl")
    parser.add_argument("--width", type=int, default=1920)
    parser.add_argument("--height", type=int, default=1080)
    parser.add_argument("--depth", type=int, nargs="*", default=[], help="also time these depths")
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(f"{options.width}x{options.height} on {options.device}, OpenCV {cv2.__version__}")
    for name in options.workloads:
        compare(name, options)


if __name__ == "__main__":
    main()
