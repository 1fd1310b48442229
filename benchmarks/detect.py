"""The `detect` pipeline against a loop of OpenCV and ONNX Runtime, from a video file to faces."""

import argparse
import itertools
import statistics
import time
from functools import partial

import cv2
import numpy as np
import onnx
import onnxruntime

from aclflow import Graph, pipelines
from aclflow import nodes as n

THRESHOLD, MAX_OVERLAP = 0.7, 0.3


def with_aclflow(graph, device):
    with graph.run(device) as run:
        return [frame["boxes"][["x", "y", "width", "height"]].tolist() for frame in run]


def cleaned(model):
    """Weights that are also inputs stop most of ONNX Runtime's optimisations; it warns of them."""
    proto = onnx.load(model)
    weights = {each.name for each in proto.graph.initializer}
    for each in [each for each in proto.graph.input if each.name in weights]:
        proto.graph.input.remove(each)
    return proto.SerializeToString()


def session_for(model, threads, spinning):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    options.add_session_config_entry("session.intra_op.allow_spinning", str(spinning))
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def with_loop(video, session):
    """It allocates no image, and scales the small picture in one pass."""
    cv2.setNumThreads(1)  # the pictures are too small to share out, and the pool would fight the network's
    [taken], capture, found = session.get_inputs(), cv2.VideoCapture(video), []
    tensor, picture, small = np.empty(taken.shape, np.float32), None, None
    planes, levels = None, (np.arange(256, dtype=np.float32) - 127) / 128
    while (picture := capture.read(picture)[1]) is not None:
        small = cv2.resize(picture, taken.shape[:1:-1], dst=small)
        planes = cv2.split(small, planes)
        for plane, target in zip(planes, tensor[0, ::-1], strict=True):
            cv2.LUT(plane, levels, dst=target)
        [scores], [corners] = session.run(None, {taken.name: tensor})
        passing, size = scores[:, 1] > THRESHOLD, picture.shape[1::-1] * 2
        corners = corners[passing] * size
        kept = cv2.dnn.NMSBoxes(as_rectangles(corners), scores[passing, 1], THRESHOLD, MAX_OVERLAP)
        found.append(as_rectangles(corners[list(kept)].clip(0, size)))
    return found


def as_rectangles(corners):
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def check(ours, theirs):
    """The decoders round colours differently, which now and then tips a score or picks a neighbouring box."""
    alike = [
        len(a) == len(b) and np.allclose(np.reshape(a, (-1, 4)), b, atol=3)
        for a, b in zip(ours, theirs, strict=True)
    ]
    if not any(ours) or np.mean(alike) < 0.9:
        raise SystemExit(
            f"{sum(map(len, ours))} faces were found, and {np.mean(alike):.0%} of the frames agree"
        )
    return np.mean(alike)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", help="with a face in it")
    parser.add_argument(
        "model", help="UltraFace's version-RFB-320.onnx, or another SSD that decodes its boxes"
    )
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    streams = pipelines.detect(
        n.video(options.video), options.model, threshold=THRESHOLD, max_overlap=MAX_OVERLAP
    )
    ways = {"aclflow": partial(with_aclflow, Graph(boxes=streams["boxes"]), options.device)}
    cores = cv2.getNumberOfCPUs()
    settings = [(1, 0), *itertools.product(sorted({2, min(cores, 4), cores} - {1}), (0, 1))]
    files = {"the model as it is": options.model, "the model cleaned by hand": cleaned(options.model)}
    for (file, model), (threads, spinning) in itertools.product(files.items(), settings):
        name = f"loop, {file}, threads: {threads}{', spinning' * spinning}"
        ways[name] = partial(with_loop, options.video, session_for(model, threads, spinning))
    ours, *others = (way() for way in ways.values())
    agreement = min(check(ours, theirs) for theirs in others)
    rates = {name: [] for name in ways}
    for _, (name, way) in itertools.product(range(options.rounds), ways.items()):
        time.sleep(0.2)  # lets the threads of the way before stop spinning
        began = time.perf_counter()
        rates[name].append(len(way()) / (time.perf_counter() - began))
    medians = {name: statistics.median(each) for name, each in rates.items()}
    print(
        "| Way | Frames/s |\n|---|--:|",
        *(f"| {name} | {rate:.0f} |" for name, rate in medians.items()),
        sep="\n",
    )
    print(f"\nOn {cores} cores. The boxes agree on {agreement:.0%} of the frames.")
    for file in files:
        best = max(rate for name, rate in medians.items() if file in name)
        print(f"{medians['aclflow'] / best:.2f} times the best loop with {file}")


if __name__ == "__main__":
    main()
