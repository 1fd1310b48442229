"""The workloads of `neon.py`, and the program that it runs: `python -m tests.platforms.on_neon FOLDER NAME`.

It leaves that workload's results in `FOLDER/NAME.npz`.
"""

import sys
from pathlib import Path

import numpy as np

from aclflow import Graph, pipelines
from aclflow import nodes as n
from aclflow.backend import add_backend
from aclflow.devices.opencl import backend as opencl
from benchmarks import workloads

WIDTH, HEIGHT = 1920, 1080
VIDEO = "street.mp4"


def _noise(rows, format):
    return n.frames([np.random.default_rng(0).integers(0, 256, (rows, WIDTH), np.uint8)], format)


GRAPHS = {
    "edges": lambda _: {"mask": workloads.edges(_noise(HEIGHT, "gray"))},
    "prepare": lambda _: {"tensor": workloads.prepare(_noise(HEIGHT * 3 // 2, "nv12"))},
    "motion": lambda folder: pipelines.motion(n.video(folder / VIDEO)),
}


def write_video(folder):
    scene = n.every(n.pattern(width=WIDTH, height=HEIGHT, count=20), 4)
    with Graph(n.write_video(scene, folder / VIDEO)).run("cpu") as run:
        list(run)


def last_results(name, folder, device):
    with Graph(**GRAPHS[name](folder)).run(device, strict=True) as run:
        return dict(list(run)[-1])


def main(folder, name):
    """It opens PoCL directly, since a probe takes as long as a workload here."""
    backend = opencl.OpenCLBackend(0, *opencl.list_devices()[0])
    backend.name = "pocl"
    add_backend(backend)
    np.savez(folder / name, **last_results(name, folder, backend.name))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
