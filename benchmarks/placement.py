"""`auto` beside each single device, and three devices working at once."""

import argparse
import itertools
import time

import cv2
import numpy as np
from workloads import edges, pictures

import aclflow
from aclflow import Graph
from aclflow import nodes as n

GRAPHS = {"threshold": lambda s: n.threshold(s, 100), "edges": edges}
SIZES = [(32, 24), (320, 240), (1920, 1080)]


def rate(graph, device, seconds):
    """Frames a second, and the first frame's results."""
    with graph.run(device) as run:
        first = [np.array(value) for value in next(run).values()]
        deadline = time.perf_counter() + 1  # every slot gets its memory first
        for _ in range(80):
            if next(run) and time.perf_counter() > deadline:
                break
        count, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            count += bool(next(run))
        return count / elapsed, first


def single_devices():
    """The first of each kind, and OpenCL on the CPU beside a GPU's."""
    names = aclflow.available_devices()
    return [name for name in names if name in ("cl:0", "cl:1", "gles:0", "cpu")]


def against_single_devices(seconds=0.5, rounds=3):
    for (name, build), (width, height) in itertools.product(GRAPHS.items(), SIZES):
        inputs = pictures("gray", width, height)
        graph = Graph(result=build(n.frames(lambda inputs=inputs: itertools.cycle(inputs))))
        rates, results = dict.fromkeys(["auto", *single_devices()], 0.0), []
        for _, device in itertools.product(range(rounds), rates):
            measured, result = rate(graph, device, seconds)
            rates[device] = max(rates[device], measured)
            results.append(result)
        np.testing.assert_equal(results, [results[0]] * len(results))
        yield f"{name} {width}x{height}", rates


def overlap(seconds=1.0, width=1920, height=1080):
    """Milliseconds a frame for each stage of a chain alone, and for the chain."""
    inputs = pictures("gray", width, height)
    cv2.setNumThreads(1)

    def blurs(s, device):
        for _ in range(8):
            s = n.median(s, size=5, device=device)
        return s

    stages = {
        "cl": lambda s: blurs(s, "cl"),
        "gles": lambda s: blurs(s, "gles"),
        "cpu": lambda s: n.map(lambda image: cv2.medianBlur(image, 5), s),
    }

    def chain(names):
        s = n.frames(lambda: itertools.cycle(inputs))
        for name in names:
            s = stages[name](s)
        return rate(Graph(result=s), "auto", seconds)

    times = {name: 1e3 / chain([name])[0] for name in stages}
    together, result = chain(stages)
    expected = n.median(blurs(blurs(n.input("image"), None), None), size=5)
    np.testing.assert_equal(result[0], Graph(result=expected).apply(image=inputs[0], device="cl")["result"])
    return times | {"sum": sum(times.values()), "together": 1e3 / together}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=0.5)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for label, rates in against_single_devices(options.seconds, options.rounds):
        figures = "  ".join(f"{device} {each:,.0f}" for device, each in rates.items())
        share = rates["auto"] / max(each for device, each in rates.items() if device != "auto")
        print(f"{label:20} auto is {share:4.0%} of the best.  {figures}", flush=True)
    print("ms a frame:", ", ".join(f"{name} {ms:.2f}" for name, ms in overlap(options.seconds).items()))
