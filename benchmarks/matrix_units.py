"""Networks under `float16=True`, beside PyTorch in float16, channels last, in a CUDA graph. It needs an NVIDIA GPU.

Both read an input that is already on the GPU. aclflow also brings a summary of each result to the host.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import models
import numpy as np
import onnx
import torch
from streams import from_a_multiple, rate, warm_up
from torch_models import graphed

from aclflow import Graph
from aclflow import nodes as n
from aclflow.backend import DeviceArray, HostView, Job
from aclflow.devices import catalog

PICTURE, FRAME = (1, 3, 224, 224), (1, 3, 384, 640)
# Each has its model, the shape of its input, and the axis of its output that counts the boxes.
MODELS = {
    "yolov8n": (lambda: models.yolo(shape=FRAME), FRAME, 2),
    "yolov5s": (lambda: models.yolov5(shape=FRAME), FRAME, 1),
    "resnet50": (lambda: models.resnet50(PICTURE), PICTURE, 0),
    "mobilenet_v2": (lambda: models.mobilenet_v2(PICTURE), PICTURE, 0),
    "vit_small": (lambda: models.vit(shape=PICTURE), PICTURE, 0),
}
BATCH = 32
TOLERANCE = 0.02  # of the largest value


def on_device(array, device):
    backend = catalog.resolve(device)
    tensor, context = backend.create_tensor(array.nbytes), backend.setup_context(1)
    context.submit(0, Job([(HostView(array.reshape(-1).view(np.uint8)), tensor)], (), {}, {}, ())).result()
    context.close()
    return DeviceArray(backend, tensor, array.shape, array.dtype)


def pytorch_rate(graph, batch, seconds):
    count, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        graph.replay()
        torch.cuda.synchronize()
        count += batch
    return count / elapsed


def compare(name, batch, folder, options):
    make, shape, axis = MODELS[name]
    if not (path := folder / f"{name}.onnx").exists():
        onnx.save(make(), path)
    pictures = np.random.default_rng(0).random((2, *shape), np.float32)
    peer, given, outputs = graphed(path, (batch, *shape[1:]))
    expected = []
    for picture in pictures:
        given.copy_(torch.from_numpy(picture))
        peer.replay()
        expected.append(list(outputs.values())[-1][:1].float().cpu().numpy().max(axis))

    inputs = [on_device(each, options.device) for each in pictures]
    output = n.onnx(path, n.frames(lambda: itertools.cycle(inputs)), float16=True)[-1]
    graph = Graph(summary=n.nn.reduce(output, "max", axis=axis))
    with graph.run(options.device, depth=1 if batch == 1 else None, strict=True) as run:
        warm_up(run, batch)
        ours, theirs, tolerance = [], [], TOLERANCE * np.abs(expected).max()
        for _ in range(options.rounds):
            in_step = from_a_multiple(run, len(inputs))
            ours.append(rate((frame["summary"] for frame in in_step), expected, tolerance, options.seconds))
            theirs.append(pytorch_rate(peer, batch, options.seconds))
    ratio = statistics.median(a / b for a, b in zip(ours, theirs, strict=True))
    print(
        f"{name:13} batch {batch:2}: aclflow {statistics.median(ours):7,.0f} images/s, "
        f"PyTorch {statistics.median(theirs):7,.0f}, ratio {ratio:.2f}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, BATCH], choices=[1, BATCH])
    parser.add_argument("--device", default="cl")
    parser.add_argument("--seconds", type=float, default=0.5)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(torch.cuda.get_device_name(), "PyTorch", torch.__version__)
    with tempfile.TemporaryDirectory() as folder:
        for name, batch in itertools.product(options.models, options.batches):
            compare(name, batch, Path(folder), options)


if __name__ == "__main__":
    main()
