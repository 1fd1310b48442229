"""How soon `detect` and `track` give their first frame and their full rate: python benchmarks/start.py --help

Each start is a new process. A cold one has empty caches: aclflow's, which includes the trial of the drivers, and
those of NVIDIA, PoCL and Mesa. The warm one that follows has what the cold one left.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import models
import numpy as np
import onnx
from many_cameras import make_clip

CACHES = (
    "XDG_CACHE_HOME",
    "CUDA_CACHE_PATH",
    "__GL_SHADER_DISK_CACHE_PATH",
    "POCL_CACHE_DIR",
    "MESA_SHADER_CACHE_DIR",
)
WINDOW_SECONDS, FULL = 0.5, 0.9


def start(arguments, caches):
    """Returns the figures of one start, and the scores of its first frame."""
    command = [sys.executable, Path(__file__).with_name("start_once.py"), json.dumps(arguments)]
    launched = time.monotonic()
    said = subprocess.check_output(command, env=os.environ | dict.fromkeys(CACHES, caches))
    report = json.loads(said)
    times = np.array(report["times"])
    figures = {
        "First frame, from `graph.run` (s)": times[0] - report["began"],
        "First frame, from the start of the process (s)": times[0] - launched,
        "Leaving the run (s)": report["ended"] - times[-1],
    }
    return figures | (settling(times - times[0]) if len(times) > 1 else {}), report["scores"]


def settling(times):
    """Returns how a stream gets up to its full rate, which is that of its last quarter."""
    rate = np.sum(times > 0.75 * times[-1]) / (0.25 * times[-1])
    in_window = np.searchsorted(times, times + WINDOW_SECONDS) - np.arange(len(times))
    gaps = np.diff(times)
    return {
        "Longest gap between frames (ms)": 1000 * gaps.max(),
        "The same in the last quarter (ms)": 1000 * gaps[times[1:] > 0.75 * times[-1]].max(),
        f"From the first frame to {FULL:.0%} of the full rate (s)": times[
            in_window >= FULL * rate * WINDOW_SECONDS
        ][0],
        "Full rate (frames/s)": rate,
    }


def measure(options, video, model, streams, float16):
    """Returns the median of each figure, for cold and for warm caches."""
    # Random weights find hundreds of boxes at the usual threshold, which would lower the full rate.
    settings = {"threshold": 0.5 if streams == 1 else 0.9, "float16": float16}
    arguments = {"video": video, "model": model, "device": options.device, "streams": streams}
    arguments |= {
        "seconds": options.seconds * (streams > 1),
        "hardware": options.hardware,
        "settings": settings,
    }
    found = {"cold": defaultdict(list), "warm": defaultdict(list)}
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory() as caches:
            starts = [start(arguments, caches) for _ in found]
        if streams == 1 and not (starts[0][1] and starts[0][1] == starts[1][1]):
            raise SystemExit(f"the first frames have no boxes, or different ones: {starts}")
        for column, (figures, _) in zip(found.values(), starts, strict=True):
            for name, value in figures.items():
                column[name].append(value)
    return {name: {k: statistics.median(v) for k, v in column.items()} for name, column in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--video", help="by default, a 1080p H.264 clip is made")
    parser.add_argument("--device", default="cl")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--types", nargs="+", choices=["float32", "float16"], default=["float32", "float16"])
    parser.add_argument("--hardware", action="store_true", help="decode on the GPU")
    parser.add_argument("--seconds", type=float, default=8, help="for which several streams run")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(models.yolo(shape=(1, 3, 384, 640)), model := f"{folder}/yolo.onnx")
        if (video := options.video) is None:
            clip = SimpleNamespace(width=1920, height=1080, megabits=4, frames=1500)
            make_clip(Path(video := f"{folder}/clip.mp4"), clip)
        for streams in options.streams:
            for kind in options.types:
                cold, warm = measure(options, video, model, streams, kind == "float16").values()
                print(f"\n| Streams: {streams}, {kind} | Cold | Warm |\n|---|--:|--:|")
                for name in cold:
                    print(f"| {name} | {cold[name]:,.2f} | {warm[name]:,.2f} |", flush=True)


if __name__ == "__main__":
    main()
