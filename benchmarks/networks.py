"""Classifiers in the stream, host to host, beside PyTorch and OpenCV DNN: python benchmarks/networks.py --help

It needs torch, torchvision and onnxscript. For OpenCV, name the GPU in OPENCV_OPENCL_DEVICE, as in ":GPU:0".
"""

import argparse
import itertools
import multiprocessing
import re
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cv2
import numpy as np
from streams import from_a_multiple, rate, warm_up
from workloads import pinned

from aclflow import Graph
from aclflow import nodes as n

SHAPE = (1, 3, 224, 224)
BATCH = 32
EAGER = "PyTorch eager, batch 1"
TOLERANCE = 1e-3  # of the largest score
PEER_TOLERANCE = 5e-2  # PyTorch's convolutions round their operands to TF32


def export(name, path, inputs):
    """A model with random weights, and its results on the CPU."""
    import torch
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.get_model(name)
    with torch.no_grad():
        # Without statistics, a random network's activations die away and any result would pass the check.
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = None
        model(torch.from_numpy(np.concatenate(inputs)))
        model.eval()
        torch.onnx.export(model, (torch.zeros(SHAPE),), path, external_data=False, verbose=False)
        return model, [model(torch.from_numpy(each)).numpy() for each in inputs]


def pytorch(model, inputs, batch, captured):
    """Results from pinned memory to pinned memory. `captured` replays the copies and the model as a CUDA graph."""
    import torch

    torch.backends.cudnn.benchmark = True
    model = model.cuda().requires_grad_(False)
    batches = [np.concatenate(inputs[first : first + batch]) for first in range(0, len(inputs), batch)]
    sources = [torch.from_numpy(each).pin_memory() for each in batches]
    given = sources[0].cuda()
    with torch.inference_mode():
        for _ in range(3):
            result = model(given).cpu()
    result = torch.empty(result.shape, pin_memory=True)

    @torch.inference_mode()
    def compute():
        result.copy_(model(given), non_blocking=True)

    if captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            compute()
    for source in itertools.cycle(sources):
        given.copy_(source, non_blocking=True)
        graph.replay() if captured else compute()
        torch.cuda.synchronize()
        yield from result.numpy()[:, None]


def opencv(path, inputs, expected, tolerance, options):
    """For a process of its own, since OpenCV's use of OpenCL can hide devices from other libraries."""
    if not cv2.ocl.haveOpenCL() or not cv2.ocl.useOpenCL():
        return []
    # OpenCV 5.0 reaches OpenCL only through its classic engine.
    net = cv2.dnn.readNetFromONNX(str(path), engine=getattr(cv2.dnn, "ENGINE_CLASSIC", cv2.dnn.ENGINE_AUTO))
    net.setPreferableTarget(cv2.dnn.DNN_TARGET_OPENCL)

    def forward(array):
        net.setInput(array)
        return net.forward()

    cycles = (map(forward, itertools.cycle(inputs)) for _ in range(options.rounds))
    return [rate(each, expected, tolerance, options.seconds) for each in cycles]


def compare(name, folder, options):
    inputs = list(np.random.default_rng(0).standard_normal((BATCH, *SHAPE), np.float32))
    model, expected = export(name, path := folder / f"{name}.onnx", inputs)
    largest, plans = np.abs(expected).max(), []

    def ours(arrays, copy, depth):
        graph = Graph(scores=n.onnx(path, n.frames(lambda: itertools.cycle(arrays), copy=copy))[0])

        def trial():
            with graph.run(options.device, depth=depth, strict=True) as run:
                warm_up(run, depth or BATCH)
                scores = (frame["scores"] for frame in from_a_multiple(run, len(arrays)))
                found = rate(scores, expected, TOLERANCE * largest, options.seconds)
                plans.append(run.explain())
                return found

        return trial

    def peer(batch, captured):
        results = pytorch(model, inputs, batch, captured)
        return rate(results, expected, PEER_TOLERANCE * largest, options.seconds)

    in_place = pinned(inputs, options.device)
    trials = {
        EAGER: lambda: peer(1, False),
        "PyTorch CUDA graph, batch 1": lambda: peer(1, True),
        f"PyTorch eager, batch {BATCH}": lambda: peer(BATCH, False),
        "aclflow, ordinary arrays": ours(inputs, True, None),
        "aclflow, pinned": ours(in_place, False, None),
        "aclflow, pinned, depth 1": ours(in_place, False, 1),
    }
    rounds = [{label: trial() for label, trial in trials.items()} for _ in range(options.rounds)]
    rates = {label: [each[label] for each in rounds] for label in trials}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        arguments = path, inputs, expected, TOLERANCE * largest, options
        rates["OpenCV DNN on OpenCL"] = pool.submit(opencv, *arguments).result()
    report(name, rates, plans[0])


def report(name, rates, plan):
    for label, each in rates.items():
        if not each:
            print(f"{name:13} {label:28} found no device")
            continue
        median, spread = statistics.median(each), f"({min(each):,.0f} to {max(each):,.0f})"
        ratio = median / statistics.median(rates[EAGER])
        print(f"{name:13} {label:28} {median:7,.0f} images/s {spread:20} {ratio:5.2f}x")
    sizes = re.search(r"activations of ([\d,]+) bytes fit in ([\d,]+)", plan).groups()
    total, planned = (int(each.replace(",", "")) for each in sizes)
    print(
        f"{name:13} planned memory is {planned:,} bytes, {planned / total:.0%} of the activations", flush=True
    )


def main():
    import torch

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "mobilenet_v2"], help="torchvision's names")
    parser.add_argument("--device", default="cl")
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(
        f"{torch.cuda.get_device_name()}, {options.device}, PyTorch {torch.__version__}, OpenCV {cv2.__version__}"
    )
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models:
            compare(name, Path(folder), options)


if __name__ == "__main__":
    main()
