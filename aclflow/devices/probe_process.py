"""The program that `probe_devices` runs. It compiles and checks one kernel on devices of one kind."""

from __future__ import annotations

import json
import sys
from operator import itemgetter

import numpy as np

from ..compiler.fuse import fuse
from ..graph.errors import DeviceError
from ..graph.spec import image_spec
from ..ir.tensor import Storage, per_channel, stored
from .backend import Backend, HostView, Job, MappingAllocator
from .catalog import load_driver


def _exercise(backend: Backend) -> None:
    backend.initialize()
    spec = image_spec(4, 64, "gray")
    image = stored(source := Storage(spec))
    inverse = per_channel(image, lambda channel: 255 - channel.here)
    result = inverse.dense()
    [step] = fuse([*image.planes, *inverse.planes], inverse.planes, backend.target)
    function = backend.configure(step)
    allocator = backend.allocator()
    tensors = {storage: backend.create_tensor(storage.spec.nbytes) for storage in function.storages}
    blocks = [allocator.allocate_host(spec.nbytes) for _ in range(2)]
    sent, received = (HostView(block.memory[: spec.nbytes], block) for block in blocks)
    if allocator.shares_memory:  # as in a run, which relies on the device seeing the host's writes
        tensors |= {source: allocator.share(sent), result: allocator.share(received)}
    sent.memory[:], received.memory[:] = np.arange(spec.nbytes), 0
    if isinstance(allocator, MappingAllocator):
        allocator.remap(blocks[0], writable=False)
        tensors |= {source: blocks[0].handle, result: blocks[1].handle}
    context = backend.setup_context(1)
    job = Job([(sent, tensors[source])], [function.instantiate()], tensors, {}, [(received, tensors[result])])
    context.submit(0, job).result()
    context.close()
    if not np.array_equal(blocks[1].memory[: spec.nbytes], 255 - np.arange(spec.nbytes)):
        raise DeviceError("its driver computed a wrong result")


def _report(value: object) -> None:
    print("\naclflow", json.dumps(value), flush=True)


def _problem(backend: Backend) -> str | None:
    try:
        _exercise(backend)
    except Exception as error:
        return " ".join(str(error).split()) or type(error).__name__
    return None


def main(kind: str, part: str, first: int) -> None:
    list_devices, open_backend = load_driver(kind)
    devices = sorted(((n, *each) for n, each in enumerate(list_devices())), key=itemgetter(2))
    _report(devices)
    if part in ("strips", "tiles"):  # a further trial of one device, with that schedule
        _report([_problem(open_backend(*devices[first], needs_tiles=part == "tiles")), True])
        return
    has_gpu = False
    for device in devices[first:]:
        backend = open_backend(*device)
        is_tried = part == "best" if backend.is_gpu else not has_gpu
        problem = _problem(backend) if is_tried else None
        has_gpu |= backend.is_gpu and is_tried and problem is None
        _report([problem, is_tried])


if __name__ == "__main__":
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A driver that aborts must leave no core file.
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
