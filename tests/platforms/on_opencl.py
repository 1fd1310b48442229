"""The program that `opencl.py` runs on another driver: `python -m tests.platforms.on_opencl JOB ...`.

It prints a line of JSON that describes the device, and then one for each job: its name, and whether it passed.
"""

import json
import os
import sys
import traceback
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from aclflow import Graph, pipelines
from aclflow import nodes as n
from aclflow.devices import catalog
from aclflow.devices.backend import MappingAllocator
from tests.support.batches import check_batches
from tests.support.kernel_cases import CASES, as_if_large, check, pixels

from .tools import REPOSITORY

DATA = Path(os.environ.get("ACLFLOW_TEST_DATA", REPOSITORY.parent / "shared" / "data"))
MARK = "outcome: "


def kernel_case(name):
    with as_if_large():
        check(CASES[name], "cl", strict=True)


def batches():
    with as_if_large():
        for name in ("edges", "state", "histogram"):
            check_batches(catalog.resolve("cl"), CASES[name])


def in_place():
    """A device that shares the host's memory copies neither frames nor results."""
    images = [pixels(150, 200) for _ in range(30)]
    with Graph(out=n.bitwise_xor(n.frames(images), 255)).run("cl", depth=3, strict=True) as run:
        for frame, image in zip(run, images, strict=True):
            np.testing.assert_array_equal(frame["out"], 255 - image)
        [stats] = run.stats().devices.values()
    allocator = catalog.resolve("cl").allocator()
    shares = allocator.shares_memory or isinstance(allocator, MappingAllocator)
    assert stats.uploads == stats.downloads == (0 if shares else len(images))


def _on_both(streams, count):
    """Yields pairs of frames, from the driver and from NumPy."""
    graph = Graph(**streams)
    with graph.run("cl", strict=True) as ours, graph.run("cpu") as theirs:
        yield from islice(zip(ours, theirs, strict=True), count)


def motion():
    found = 0
    for ours, theirs in _on_both(pipelines.motion(n.pattern(width=320, height=180), min_area=20), 30):
        np.testing.assert_array_equal(ours["boxes"], theirs["boxes"])
        np.testing.assert_array_equal(ours["video"], theirs["video"])
        found += len(ours["boxes"])
    assert found


def detect():
    """The main job: a video is decoded, a network finds a face in it, and the face is tracked and drawn."""
    frames = n.video(DATA / "video" / "book.mkv")
    found = pipelines.detect(frames, DATA / "models" / "version-slim-320_simplified.onnx")
    for ours, theirs in _on_both({**found, "tracks": n.track(found["boxes"])}, 4):
        assert len(ours["boxes"]) == 1
        for name in ("boxes", "tracks"):
            np.testing.assert_allclose(ours[name].tolist(), theirs[name].tolist(), atol=0.05)
        assert np.mean(ours["video"] != theirs["video"]) < 0.01


JOBS = {
    **{job.__name__: job for job in (in_place, batches, motion, detect)},
    **{name: partial(kernel_case, name) for name in CASES},
}


def report(*values):
    print(f"\n{MARK}{json.dumps(values)}", flush=True)


def main(names):
    backend = catalog.resolve("cl")
    allocator = backend.allocator()
    memory = (
        "mapped"
        if isinstance(allocator, MappingAllocator)
        else "shared"
        if allocator.shares_memory
        else "copied"
    )
    report(backend.description, backend.driver.split()[0], backend.target.schedule, memory)
    for name in names:
        try:
            JOBS[name]()
        except Exception:
            print(f"== {name}\n{traceback.format_exc(limit=-3)}", file=sys.stderr)
            report(name, False)
        else:
            report(name, True)


if __name__ == "__main__":
    main(sys.argv[1:])
