"""What the runtime itself costs a frame, beside an earlier version: python benchmarks/overhead.py --help

Each measurement runs in a process of its own, for this tree and for the earlier one in turn.
"""

import argparse
import io
import itertools
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
import zlib
from collections import Counter
from concurrent.futures import Future
from pathlib import Path

import cv2
import numpy as np
from workloads import edges, opencv_edges, pictures, pinned

from aclflow import Graph, Item, backend
from aclflow import nodes as n

ROOT = Path(__file__).parent.parent
STREAMS, WIDTH, HEIGHT, FRAMES = 16, 320, 240, 600
WARM_UP = 32 * STREAMS


def small_streams(clip):
    merged = n.merge({f"camera {k}": n.video(clip) for k in range(STREAMS)})
    return Graph(blurred=n.gaussian(n.convert(merged, "gray"), size=5))


def checksum(graph, device):
    """Returns a checksum of the source, index and pixels of every frame."""
    with graph.run(device, strict=True) as run:
        frames = [(f.source, f.index, zlib.crc32(f["blurred"])) for f in run]
    return zlib.crc32(repr(sorted(frames)).encode())


def check_against_opencv(clip, device):
    gray = n.convert(n.video(clip), "gray")
    with Graph(gray=gray, blurred=n.gaussian(gray, size=5)).run(device, strict=True) as run:
        for frame in itertools.islice(run, 30):
            assert np.array_equal(frame["blurred"], cv2.GaussianBlur(frame["gray"], (5, 5), 0))


def calls(clip, device):
    """Python calls a frame on all threads, with the resumptions of generators, once the streams are steady."""
    counts, graph = Counter(), small_streams(clip)
    checked = checksum(graph, device)

    def count(frame, event, _):
        if event == "call":
            counts[frame.f_code] += 1

    threading.setprofile(count)
    sys.setprofile(count)
    with graph.run(device, strict=True) as run:
        for _ in itertools.islice(run, WARM_UP):
            pass
        counts.clear()
        for _ in itertools.islice(run, frames := STREAMS * FRAMES // 2):
            pass
        counted = counts.copy()
    sys.setprofile(None)
    for code, number in counted.most_common(int(os.environ.get("SHOW_CALLS", 0))):
        print(f"{number / frames:6.2f} {code.co_qualname} ({Path(code.co_filename).name})", file=sys.stderr)
    return counted.total() / frames, checked


def cpu_rate(clip, device):
    """Frames for each second of CPU time, on all threads."""
    graph = small_streams(clip)
    check_against_opencv(clip, device)
    checked, began = checksum(graph, device), time.process_time()
    with graph.run(device, strict=True) as run:
        frames = sum(1 for _ in run)
    return frames / (time.process_time() - began), checked


class Idle(backend.Backend, backend.Allocator, backend.Context):
    """A discrete GPU whose jobs end as they are submitted, and do nothing."""

    name, description, rank, target = "idle", "a device that does nothing", 10, backend.Target("numpy")

    def initialize(self):
        self.ended = Future()
        self.ended.set_result(None)

    def setup_context(self, slots):
        return self

    def allocator(self):
        return self

    def allocate_host(self, nbytes):
        return backend.HostBlock(np.empty(nbytes, np.uint8), self)

    def create_tensor(self, nbytes):
        return object()

    def create_subtensor(self, parent, offset, nbytes):
        return parent

    def configure(self, step):
        function, call = backend.Function(), backend.render_numpy(step)
        function.storages, function.arguments, function.launches = call.storages, call.arguments, 1
        return function

    def submit(self, slot, job):
        return self.ended

    def close(self):
        pass


def own_time(_, __, frames=40_000):
    """Microseconds a frame of 1080p edges from pinned memory, with a device that does nothing."""
    backend.add_backend(Idle())
    inputs = pinned([np.zeros((1080, 1920), np.uint8)] * 8, "idle")
    with Graph(mask=edges(n.frames(itertools.cycle(inputs), copy=False))).run("idle") as run:
        for _ in itertools.islice(run, 1000):
            pass
        began = time.perf_counter()
        indices = [frame.index for frame in itertools.islice(run, frames)]
        return (time.perf_counter() - began) / frames * 1e6, indices == list(range(1000, 1000 + frames))


def latency(_, device, count=2000):
    """Median milliseconds from a source's giving a pinned 1080p frame to the caller's holding its edges."""
    inputs = pictures("gray", 1920, 1080)
    arrays, seconds, taken = pinned(inputs, device), [], threading.Semaphore()

    def camera():
        for image in itertools.islice(itertools.cycle(arrays), count):
            taken.acquire()
            yield Item(image, tag=time.perf_counter())

    with Graph(mask=edges(n.frames(camera, copy=False))).run(device, depth=1, strict=True) as run:
        for frame in run:
            seconds.append(time.perf_counter() - frame.tag)
            taken.release()
    assert np.array_equal(frame["mask"], opencv_edges(inputs[0])(inputs[frame.index % len(inputs)]))
    return statistics.median(seconds[100:]) * 1e3, True


MEASURES = {
    "calls": (calls, f"Python calls a frame, {STREAMS} streams of {WIDTH}x{HEIGHT}"),
    "cpu_rate": (cpu_rate, "frames per CPU second on those streams"),
    "own_time": (own_time, "us a frame with a device that does nothing"),
    "latency": (latency, "ms of latency with one frame in flight"),
}


def earlier_tree(against, folder):
    """Returns a folder from which the earlier version can be imported."""
    if Path(against).is_dir():
        return Path(against).absolute()
    archive = subprocess.run(["git", "archive", against], cwd=ROOT, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    Path(folder, "kernels").rename(Path(folder, "aclflow", "kernels"))
    return folder


def measured(name, clip, device, tree=None):
    path = os.pathsep.join(filter(None, [tree and str(tree), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, __file__, name, "--device", device, "--in-process", clip]
    return json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", default=list(MEASURES), help=", ".join(MEASURES))
    parser.add_argument("--device", default="cl")
    parser.add_argument("--against", default="41e717e", help="a commit, or a folder that holds the package")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--in-process", metavar="CLIP", help="take one measurement of this tree, and print it"
    )
    options = parser.parse_args()
    if options.in_process:
        return print(json.dumps(MEASURES[options.measures[0]][0](options.in_process, options.device)))
    with tempfile.TemporaryDirectory() as folder:
        clip, earlier = str(Path(folder, "clip.mp4")), earlier_tree(options.against, Path(folder, "earlier"))
        with Graph(n.write_video(n.pattern(width=WIDTH, height=HEIGHT, count=FRAMES), clip)).run(
            "cpu"
        ) as run:
            run.wait()
        for name in options.measures:
            rounds = [
                [measured(name, clip, options.device, tree) for tree in (None, earlier)]
                for _ in range(options.rounds)
            ]
            assert all(ours[1] and ours[1] == theirs[1] for ours, theirs in rounds), "the results differ"
            now, before = (statistics.median(each[side][0] for each in rounds) for side in (0, 1))
            ratio = statistics.median(ours[0] / theirs[0] for ours, theirs in rounds)
            print(f"{now:9,.2f} against {before:9,.2f} ({ratio:4.2f}x): {MEASURES[name][1]}", flush=True)
    return None


if __name__ == "__main__":
    main()
