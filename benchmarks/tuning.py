"""Untuned defaults against tuned, in kernel time and in the whole stream. The target is within 25%."""

import argparse
import itertools
import json
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from streams import rate
from workloads import WORKLOADS, pictures, pinned

from aclflow import Graph
from aclflow import nodes as n
from aclflow.nodes import nn

# Channels, window, stride and groups: a stem, residual-style 3x3 layers, and a depthwise pair.
LAYERS = [(32, 7, 2, 1), (64, 3, 2, 1), (64, 3, 1, 1), (64, 3, 2, 64), (256, 1, 1, 1), (256, 3, 2, 1)]


class Row(NamedTuple):
    """Seconds are those of the kernels that have choices, and rates are frames a second."""

    name: str
    default_seconds: float
    tuned_seconds: float
    default_rate: float
    tuned_rate: float
    tuning_seconds: float
    entries: list


def network(s):
    random, channels = np.random.default_rng(0), 3
    for filters, side, stride, groups in LAYERS:
        weights = random.standard_normal((filters, channels // groups, side, side), np.float32)
        weights *= np.sqrt(2 / weights[0].size)
        s = nn.relu(nn.convolution(s, weights, stride=stride, padding=side // 2, groups=groups))
        channels = filters
    return nn.global_average_pool(s)


def case(name, width, height, batch):
    """The graph's function, its inputs and their format, what they should give, the tolerance and the depth."""
    if name == "network":
        inputs = list(np.random.default_rng(1).standard_normal((2, batch, 3, 224, 224), np.float32))
        on_host = Graph(out=network(n.input("x")))
        expected = [on_host.apply(x=each, device="cpu")["out"] for each in inputs]
        return network, inputs, None, expected, 1e-3, 1  # deeper, it would be tuned for each size of batch
    workload = WORKLOADS[name]
    inputs = pictures(workload.format, width, height, count=2)
    peer = workload.opencv(inputs[0])
    return workload.graph, inputs, workload.format, [peer(e).copy() for e in inputs], workload.tolerance, None


def compare(name, folder, device, mode, seconds, rounds, **sizes):
    build, inputs, format, expected, tolerance, depth = case(name, **sizes)
    arrays = pinned(inputs, device)
    graph = Graph(out=build(n.frames(lambda: itertools.cycle(arrays), format, copy=False)))
    absent, tuned = folder / "absent.json", folder / f"{name}.json"

    def trial(file):
        with graph.run(device, depth=depth, strict=True, tuning_file=file) as run:
            return rate((frame["out"] for frame in run), expected, tolerance, seconds)

    began = time.perf_counter()
    with graph.run(device, depth=depth, strict=True, tune=mode, tuning_file=tuned) as run:
        next(iter(run))
    took = time.perf_counter() - began
    entries = json.loads(tuned.read_text())["entries"] if tuned.exists() else []
    rates = np.median([(trial(absent), trial(tuned)) for _ in range(rounds)], axis=0)
    times = (sum(entry[field] for entry in entries) for field in ("default_seconds", "seconds"))
    return Row(name, *times, *map(float, rates), took, entries)


def rows(workloads=(), device="cl", mode="normal", width=1920, height=1080, batch=1, seconds=0.3, rounds=3):
    """A `Row` for each workload. The user's own tuning file is neither read nor written."""
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"width": width, "height": height, "batch": batch}
        names = workloads or [*WORKLOADS, "network"]
        return [compare(name, Path(folder), device, mode, seconds, rounds, **sizes) for name in names]


def main():
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("workloads", nargs="*", default=[], help=", ".join([*WORKLOADS, "network"]))
    kinds = {"device": str, "mode": str, "seconds": float} | dict.fromkeys(
        ["width", "height", "batch", "rounds"], int
    )
    for option, kind in kinds.items():
        parser.add_argument(f"--{option}", type=kind)
    options = vars(parser.parse_args())
    for name in options.pop("workloads") or [*WORKLOADS, "network"]:
        [row] = rows([name], **options)
        kernels = (
            f"kernels {row.default_seconds * 1e6:,.0f} us, tuned {row.tuned_seconds * 1e6:,.0f} us "
            f"({row.default_seconds / row.tuned_seconds:.2f}x)"
            if row.entries
            else "no kernel has choices"
        )
        print(
            f"{name}: {kernels}; stream {row.default_rate:,.0f} frames/s, tuned {row.tuned_rate:,.0f} "
            f"({row.tuned_rate / row.default_rate:.2f}x); tuning took {row.tuning_seconds:.1f} s",
            flush=True,
        )
        for entry in (entry for entry in row.entries if entry["choice"]):
            print(
                f"  {entry['name']}: {entry['default_seconds'] / entry['seconds']:.2f}x with {entry['choice']}"
            )


if __name__ == "__main__":
    main()
