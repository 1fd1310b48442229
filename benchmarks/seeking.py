"""Parts of a long clip, beside OpenCV: python benchmarks/seeking.py [VIDEO]

It compares CPU time, in the best of some rounds, and checks that both give the same frames. Each side converts the
frames that it keeps to RGB. Without a video, it makes a 720p clip of ten minutes by repeating ten seconds.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np

from aclflow import Graph
from aclflow import nodes as n

RATE, SPAN = 25, 10
MOST_DIFFERENCE = 3  # levels on average, since the two round colours differently


class Row(NamedTuple):
    """`ours` and `theirs` are seconds of CPU time."""

    job: str
    frames: int
    ours: float
    theirs: float

    def __str__(self):
        times = f"aclflow {self.ours:6.2f} s, OpenCV {self.theirs:6.2f} s"
        return f"{self.job:32} {self.frames:4} frames: {times}, {self.ours / self.theirs:.2f} of its CPU time"


def make_clip(path, repeats, size):
    scene = cv2.resize(np.random.default_rng(0).integers(0, 256, (18, 32), np.uint8), size)
    with av.open(str(path), "w") as container:
        options = {"preset": "veryfast", "g": "50"}
        stream, packets = container.add_stream("libx264", RATE, options, width=size[0], height=size[1]), []
        for number in range(RATE * SPAN):
            frame = av.VideoFrame.from_ndarray(np.roll(scene, 4 * number, 1), "gray")
            frame.pts = number
            packets += stream.encode(frame)
        packets += stream.encode()
        for repeat in range(repeats):
            for each in packets:
                copy, shift = av.Packet(bytes(each)), repeat * RATE * SPAN
                copy.stream, copy.time_base, copy.is_keyframe = stream, each.time_base, each.is_keyframe
                copy.pts, copy.dts, copy.duration = each.pts + shift, each.dts + shift, 1
                container.mux(copy)
    return path


def sample(picture):
    return picture[::16, ::16].astype(np.int16)


def with_opencv(path, start, count, step):
    capture, found = cv2.VideoCapture(str(path)), []
    if start:
        capture.set(cv2.CAP_PROP_POS_MSEC, 1000 * start)
    for number in range(count):
        if capture.grab() and number % step == 0:
            found.append(
                (capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, sample(capture.retrieve()[1])[..., ::-1])
            )
    return found


def with_aclflow(graph, device):
    with graph.run(device) as run:
        return [(frame.time, sample(frame["picture"])) for frame in run]


def timed(function, *arguments):
    began = time.process_time()
    result = function(*arguments)
    return time.process_time() - began, result


def measure(path, rounds=3, device="auto"):
    capture = cv2.VideoCapture(str(path))
    rate = capture.get(cv2.CAP_PROP_FPS)
    last, step = int(capture.get(cv2.CAP_PROP_FRAME_COUNT) / rate) - SPAN, round(rate)
    jobs = {
        "the last ten seconds": (last, SPAN, 1),
        "one frame a second of 30 s": (0, 30, step),
    }
    for job, (start, seconds, every) in jobs.items():
        fps = None if every == 1 else rate / every
        graph = Graph(picture=n.video(path, start=start, end=start + seconds, fps=fps))
        with_aclflow(graph, device)  # This plans and compiles.
        ours, theirs = [], []
        for _ in range(rounds):
            ours.append(timed(with_aclflow, graph, device))
            theirs.append(timed(with_opencv, path, start, round(seconds * rate), every))
        for (our_time, picture), (their_time, other) in zip(ours[0][1], theirs[0][1], strict=True):
            assert abs(our_time - their_time) < 1e-3, (our_time, their_time)
            assert np.abs(picture - other).mean() < MOST_DIFFERENCE, our_time
        yield Row(job, len(ours[0][1]), min(each[0] for each in ours), min(each[0] for each in theirs))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", nargs="?", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.video or make_clip(Path(folder, "long.mp4"), 60, (1280, 720))
        for row in measure(path, arguments.rounds, arguments.device):
            print(row, flush=True)


if __name__ == "__main__":
    main()
