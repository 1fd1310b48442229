"""Point and small stencil kernels on data larger than the cache, as a share of the device's own copy."""

import argparse
import time

import numpy as np
import pyopencl as cl

from aclflow import Graph
from aclflow import nodes as n
from aclflow.compiler.program import lower
from aclflow.devices import catalog
from aclflow.devices.stopwatch import Stopwatch
from aclflow.graph.spec import image_spec

KERNELS = {
    "threshold": ("gray", np.uint8, lambda s: n.threshold(s, 100)),
    "absdiff": ("gray", np.uint8, lambda s: n.absdiff(s, n.input("other"))),
    "add, float32": ("gray", np.float32, lambda s: n.add(s, n.input("other"))),
    "cast to float32": ("gray", np.uint8, lambda s: n.cast(s, np.float32)),
    "rgb to gray": ("rgb", np.uint8, lambda s: n.convert(s, "gray")),
    "nv12 to rgb": ("nv12", np.uint8, lambda s: n.convert(s, "rgb")),
    "gaussian 3": ("gray", np.uint8, lambda s: n.gaussian(s, size=3)),
    "gaussian 5": ("gray", np.uint8, lambda s: n.gaussian(s, size=5)),
    "gaussian 5, float32": ("gray", np.float32, lambda s: n.gaussian(s, size=5)),
    "box 3": ("gray", np.uint8, lambda s: n.box(s, size=3)),
    "erode 3": ("gray", np.uint8, lambda s: n.erode(s, size=3)),
    "sobel 3": ("gray", np.uint8, n.sobel),
}


def copy_bandwidth(backend, nbytes=1 << 28, repeats=20):
    """Bytes read and written a second by OpenCL's copy between buffers."""
    source, target = (backend.create_tensor(nbytes).buffer for _ in range(2))
    queue, rates = cl.CommandQueue(source.context), []
    for _ in range(4):
        began = time.perf_counter()
        for _ in range(repeats):
            cl.enqueue_copy(queue, target, source)
        queue.finish()
        rates.append(2 * nbytes * repeats / (time.perf_counter() - began))
    return max(rates)


def program_of(build, spec, backend):
    built = build(n.input("image"))
    streams = built if isinstance(built, tuple) else [built]
    nodes = Graph(**{f"out{k}": s for k, s in enumerate(streams)})._checked.nodes
    inputs = {s._port: spec for node in nodes for s in node.streams if s._port.node.name == "input"}
    computed = [node for node in nodes if node.name != "input"]
    return lower(computed, inputs, [s._port for s in streams], backend.kind, backend.target)


def rows(device="cl", width=15360, height=8640):
    """Each kernel's name, bytes a second, and share of the copy's. The tests hold these kernels' results."""
    backend = catalog.resolve(device)
    copy = copy_bandwidth(catalog.resolve(device if backend.kind == "cl" else "cl"))
    yield "copy", copy, 1.0
    for name, (format, dtype, build) in KERNELS.items():
        program = program_of(build, image_spec(height, width, format, dtype), backend)
        with Stopwatch(backend) as stopwatch:
            seconds = stopwatch.seconds([backend.configure(step) for step in program.steps], at_least=0.02)
        rate = sum(storage.spec.nbytes for storage in program.ports) / seconds
        yield name, rate, rate / copy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cl")
    parser.add_argument("--width", type=int, default=15360)
    parser.add_argument("--height", type=int, default=8640)
    for name, rate, share in rows(**vars(parser.parse_args())):
        print(f"{name:22} {rate / 1e9:8,.0f} GB/s {share:5.0%}", flush=True)
