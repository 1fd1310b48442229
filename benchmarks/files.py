"""`motion` and `flow`, from a file to results, beside OpenCV loops: python benchmarks/files.py [VIDEO ...]

A generated 1080p clip is always timed. "decoding" is FFmpeg alone, which nothing that uses it can beat.
Times include opening the file. They leave out planning, which a graph does in its first run only.
"""

import argparse
import itertools
import math
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np
from opencv_pipelines import opencv_flow, opencv_motion

from aclflow import Graph, pipelines
from aclflow import nodes as n


class Row(NamedTuple):
    """Frames a second in the median round. Ratios to OpenCV are taken within a round."""

    pipeline: str
    clip: str
    runner: str
    rate: float
    ratio: float

    def __str__(self):
        return (
            f"{self.pipeline:7} {self.clip:34} {self.runner:9} {self.rate:7,.0f} frames/s {self.ratio:5.2f}x"
        )


def motion(frames):
    return {"boxes": pipelines.motion(frames)["boxes"]}


def flow(frames):
    return {name: stream for name, stream in pipelines.flow(frames).items() if name != "video"}


def boxes_agree(ours, theirs):
    """The share of the area under either's boxes that is under both. The peer rounds to bytes on the way."""
    shared = either = 0
    for frame, other in zip(ours, theirs, strict=True):
        sides = np.array(frame["boxes"][["x", "y", "width", "height"]].tolist(), int).reshape(-1, 4), other
        covered = np.zeros(
            (2, *np.max([(1, 1), *(box[:2] + box[2:] for box in np.concatenate(sides))], axis=0)), bool
        )
        for cover, boxes in zip(covered, sides, strict=True):
            for x, y, width, height in boxes:
                cover[x : x + width, y : y + height] = True
        shared, either = shared + covered.all(axis=0).sum(), either + covered.any(axis=0).sum()
    return shared / either if either else 1


def tracks_agree(ours, theirs):
    """The share of either's corners that both found, and followed to within half a pixel."""
    same = count = 0
    for frame, (origins, points) in zip(ours, theirs, strict=True):
        mine = dict(zip(*(frame[name][["x", "y"]].tolist() for name in ("origins", "points")), strict=True))
        for origin, point in zip(map(tuple, origins.tolist()), points.tolist(), strict=True):
            same += origin in mine and math.dist(mine[origin], point) < 0.5
        count += max(len(mine), len(origins))
    return same / count if count else 1


PIPELINES = {"motion": (motion, opencv_motion, boxes_agree), "flow": (flow, opencv_flow, tracks_agree)}
LEAST_AGREEMENT = 0.75


def generated_clip(folder, count=150):
    path = Path(folder) / "generated-1080p.mp4"
    with Graph(n.write_video(n.pattern(width=1920, height=1080, count=count), path)).run() as run:
        run.wait()
    return path


def grays(path):
    with Graph(gray=n.convert(n.video(path), "gray")).run() as run:
        yield from (frame["gray"] for frame in run)


def compare(name, path, *, device="cl", frames=400, rounds=3):
    """A `Row` for each way of running one pipeline on the first `frames` of a file."""
    build, peer, agreement = PIPELINES[name]

    graph = Graph(**build(n.video(path)))

    def ours():
        with graph.run(device, strict=True) as run:
            yield from run

    def opencv(threads):
        cv2.setNumThreads(threads)
        return peer(str(path))

    def decoding():
        with av.open(str(path)) as container:
            container.streams.video[0].codec_context.thread_type = "AUTO"
            yield from (None for _ in container.decode(video=0))

    def rate(results):
        began = time.perf_counter()
        count = sum(1 for _ in itertools.islice(results, frames))
        results.close()
        return count / (time.perf_counter() - began)

    # Luma is not quite aclflow's gray and has other weak corners, so that check uses the same pictures.
    checked = peer(str(path), grays(path)) if name == "flow" else opencv(1)
    share = agreement(*(list(itertools.islice(each, frames)) for each in (ours(), checked)))
    assert share >= LEAST_AGREEMENT, f"{name} agrees with OpenCV on only {share:.0%} of {path}"
    trials = {
        "OpenCV": lambda: max(rate(opencv(threads)) for threads in {1, cv2.getNumberOfCPUs()}),
        "aclflow": lambda: rate(ours()),
        "decoding": lambda: rate(decoding()),
    }
    results = [{label: trial() for label, trial in trials.items()} for _ in range(rounds)]
    return [
        Row(
            name,
            Path(path).name,
            label,
            statistics.median(each[label] for each in results),
            statistics.median(each[label] / each["OpenCV"] for each in results),
        )
        for label in trials
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="*")
    parser.add_argument("--device", default="cl")
    parser.add_argument("--frames", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=3)
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory() as folder:
        for name, path in itertools.product(PIPELINES, [*options.pop("videos"), generated_clip(folder)]):
            print(*compare(name, path, **options), sep="\n", flush=True)


if __name__ == "__main__":
    main()
