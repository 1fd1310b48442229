"""Edges on an NVIDIA GPU, host to host, beside `torch.compile` on four streams."""

import argparse
import itertools
import statistics

import torch
from streams import rate
from workloads import LEVEL, edges, opencv_edges, pictures, pinned

from aclflow import Graph
from aclflow import nodes as n

STREAMS = 4


def torch_edges(image):
    """In whole numbers held as floats, since padding takes no integers. It rounds as OpenCV does."""

    def padded(plane, width):
        return torch.nn.functional.pad(plane[None], (width,) * 4, mode="reflect")[0]

    def weighted(plane, weights, axis):
        length = plane.shape[axis] - len(weights) + 1
        return sum(weight * plane.narrow(axis, k, length) for k, weight in enumerate(weights) if weight)

    wide = padded(image.float(), 2)
    blurred = padded(
        torch.floor((weighted(weighted(wide, (1, 4, 6, 4, 1), 0), (1, 4, 6, 4, 1), 1) + 128) / 256), 1
    )
    dx = weighted(weighted(blurred, (1, 2, 1), 0), (-1, 0, 1), 1)
    dy = weighted(weighted(blurred, (-1, 0, 1), 0), (1, 2, 1), 1)
    return (dx.abs() + dy.abs() > LEVEL).to(torch.uint8) * 255


def torch_results(compiled, inputs):
    """Each stream has pinned and device buffers of its own, and is waited for only when its turn comes again."""
    sources = [torch.from_numpy(each).pin_memory() for each in inputs]
    slots = [
        (
            torch.cuda.Stream(),
            torch.empty_like(sources[0], device="cuda"),
            torch.empty_like(sources[0]).pin_memory(),
        )
        for _ in range(STREAMS)
    ]
    arrays = [slot[2].numpy() for slot in slots]
    with torch.inference_mode():
        for number, source in enumerate(itertools.cycle(sources)):
            stream, on_device, result = slots[number % STREAMS]
            if number >= STREAMS:
                stream.synchronize()
                yield arrays[number % STREAMS]
            torch.cuda.set_stream(stream)
            result.copy_(compiled(on_device.copy_(source, non_blocking=True)), non_blocking=True)


def rows(seconds=1.0, rounds=3):
    """Frames a second by each way, the median of the rounds."""
    inputs = pictures("gray", 1920, 1080)
    peer, compiled = opencv_edges(inputs[0]), torch.compile(torch_edges, dynamic=False)
    expected = [peer(each).copy() for each in inputs]

    def ours(device, arrays, copy):
        with Graph(mask=edges(n.frames(itertools.cycle(arrays), copy=copy))).run(device) as run:
            return rate((frame["mask"] for frame in run), expected, 0, seconds)

    trials = {
        "torch.compile": lambda: rate(torch_results(compiled, inputs), expected, 0, seconds),
        "cl, pinned": lambda: ours("cl", pinned(inputs, "cl"), False),
        "cl, ordinary arrays": lambda: ours("cl", inputs, True),
        "gles, pinned": lambda: ours("gles", pinned(inputs, "gles"), False),
    }
    measured = [{label: trial() for label, trial in trials.items()} for _ in range(rounds)]
    return {label: statistics.median(each[label] for each in measured) for label in trials}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    rates = rows(**vars(parser.parse_args()))
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    for label, each in rates.items():
        print(f"{label:20} {each:8,.0f} frames/s {each / rates['torch.compile']:5.2f}x")
