"""What many cameras and large graphs cost, and how quickly a program starts."""

import argparse
import itertools
import os
import subprocess
import sys
import time

import numpy as np
from workloads import edges, pictures, pinned

from aclflow import Graph
from aclflow import nodes as n

START = """
import time
began = time.perf_counter()
from aclflow import Graph, nodes as n
imported = time.perf_counter()
import numpy as np
gray = n.frames([np.zeros((1080, 1920), np.uint8)] * 100)
with Graph(mask=n.threshold(n.magnitude(*n.sobel(n.gaussian(gray, size=5)), norm="l1"), 100)).run({device!r}) as run:
    next(run)
    print(imported - began, time.perf_counter() - began)
"""


def total_rate(cameras, arrays, expected, device, seconds):
    sources = {str(number): n.frames(itertools.cycle(arrays), copy=False) for number in range(cameras)}
    with Graph(mask=edges(n.merge(sources))).run(device) as run:
        for frame in itertools.islice(run, 4 * 64):
            np.testing.assert_array_equal(frame["mask"][::64], expected[frame.index % len(arrays)][::64])
        count, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            count += bool(next(run))
    return count / elapsed


def cameras(device, seconds=1.0, rounds=3):
    """Frames a second in all, for 4 and for 64 cameras at 1080p."""
    arrays = pinned(pictures("gray", 1920, 1080), device)
    graph = Graph(mask=edges(n.input("image")))
    expected = [graph.apply(image=each, device="cpu")["mask"] for each in arrays]
    trials = [
        [total_rate(count, arrays, expected, device, seconds) for count in (4, 64)] for _ in range(rounds)
    ]
    return dict(zip((4, 64), np.median(trials, axis=0), strict=True))


def long_graph(count):
    """Filters and point operators in turn, with a branch that rejoins."""
    s = n.input("image")
    for _ in range(count // 4):
        s = n.absdiff(n.add(n.box(s, size=3), 1), n.erode(s, size=3))
    return Graph(result=s)


def planning(device, rounds=3):
    """Seconds to build, plan and first run a graph whose kernels the driver has compiled before."""
    image, seconds = np.zeros((48, 64), np.uint8), {}
    for _, count in itertools.product(range(rounds + 1), (100, 1000)):
        began = time.perf_counter()
        long_graph(count).apply(image=image, device=device)
        seconds[count] = min(seconds.get(count, np.inf), time.perf_counter() - began)
    return seconds


def start(device, rounds=5):
    """Seconds in a new process to import, and to get a first 1080p result, with bytecode and kernels cached."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, "-c", START.format(device=device)]
    lines = [subprocess.check_output(command, env=environment) for _ in range(rounds + 1)][1:]
    return np.median([[float(each) for each in line.split()] for line in lines], axis=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cl")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rates = cameras(options.device, rounds=options.rounds)
    print(f"4 cameras {rates[4]:,.0f} frames/s, 64 cameras {rates[64]:,.0f}: {rates[64] / rates[4]:.0%}")
    times = planning(options.device, options.rounds)
    print(f"100 nodes {times[100]:.2f} s, 1,000 nodes {times[1000]:.2f} s: {times[1000] / times[100]:.1f}x")
    print("import {:.2f} s, first frame {:.2f} s".format(*start(options.device, options.rounds)))
