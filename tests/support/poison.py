"""Fills memory with poison wherever its contents are undefined, so that a kernel which reads it shows.

`pytest --poison` runs any test so. Device memory is poisoned by a kernel in the frame's own job, so frames
overlap as they always do, and a discrete GPU needs nothing else.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pytest

from aclflow.backend import Allocator, Job, TracedJob
from aclflow.compiler.kernel import storage_of
from aclflow.devices import catalog
from aclflow.devices.cpu import NumpyBackend
from aclflow.devices.pool import Pool
from aclflow.graph.limits import MAX_ELEMENTS
from aclflow.graph.records import HEADER_BYTES, unpack_records
from aclflow.graph.spec import plain_spec
from aclflow.ir.routine import Launch, Routine
from aclflow.ir.tensor import Storage, View

# A sum shows the NaN, and a maximum or a minimum one of the huge numbers. No byte is 0 or 255.
WORDS = 0x7FD57EA5, 0x5A5B5C5D, 0xD3C2B1A9
_PATTERN = np.resize(np.array(WORDS, np.uint32), 3 << 14).view(np.uint8)
_ITEMS = 4096  # whatever the size, since PoCL runs a kernel on only one size of grid at a time
_SOURCE = f"""
void poison() {{
    for (int i = global_x * share; i < min((global_x + 1) * share, (size + 3) / 4); i++) {{
        uint word = i % 3 == 0 ? {WORDS[0]}u : i % 3 == 1 ? {WORDS[1]}u : {WORDS[2]}u;
        store_word(target, 4 * i, word, min(size - 4 * i, 4));
    }}
}}
"""


def pytest_addoption(parser):
    parser.addoption("--poison", action="store_true", help="fill new and recycled buffers with poison")


@pytest.fixture(scope="session", autouse=True)
def poison_if_asked(request):
    with ExitStack() as stack:
        if request.config.getoption("poison"):
            stack.enter_context(poisoned())
        yield


@contextmanager
def poisoned():
    """Runs within this get poison in all new memory, and in what each frame takes over from another."""
    with ExitStack() as stack:
        if not hasattr(Pool.give_back, "original"):
            backends = NumpyBackend, *(catalog.load_driver(kind)[1] for kind in ("cl", "gles"))
            direct = [each for each in Allocator.__subclasses__() if each.__module__.startswith("aclflow")]
            allocators = [*direct, *(derived for each in direct for derived in each.__subclasses__())]
            wrappers = [
                (Pool, "give_back", _give_back),
                *((each, "allocate_host", _allocate_host) for each in allocators),
                *((each, *wrapper) for each in backends for wrapper in _BACKEND_WRAPPERS.items()),
            ]
            for owner, name, wrapper in wrappers:
                stack.enter_context(patch.object(owner, name, _method(wrapper, getattr(owner, name))))
        yield


def _method(wrapper, original):
    def method(self, *args):
        return wrapper(self, original.__get__(self), *args)

    method.original = original
    return method


def fill(memory):
    for start in range(0, len(memory), len(_PATTERN)):
        part = memory[start : start + len(_PATTERN)]
        part[:] = _PATTERN[: len(part)]


def _filler(backend, storage):
    """An instance of a function that poisons `storage`."""
    size, on_host = storage.spec.nbytes, backend.target.language == "numpy"
    whole = plain_spec((size // 4,), np.int32) if storage.spec.records else storage.spec
    launch = Launch(_SOURCE, "poison", (_ITEMS,), scalars={"size": size, "share": size // (4 * _ITEMS) + 1})
    step = Routine(
        "poison",
        {},
        {"target": View(storage, whole if on_host else plain_spec((1,), np.uint8))},
        {},
        lambda target: fill(target.reshape(-1).view(np.uint8)),
        lambda _: [launch],
    )
    configure = type(backend).configure
    return getattr(configure, "original", configure)(backend, step).instantiate()


def _give_back(_, give_back, block):
    """Poisoning it now, and not when it is next lent, also shows a kernel that is still reading it."""
    if (memory := block.view.block.memory).flags.writeable:  # It may be mapped only for reading.
        fill(memory)
    give_back(block)


def _allocate_host(_, allocate_host, nbytes):
    block = allocate_host(nbytes)
    fill(block.memory)
    return block


def _create_tensor(backend, create_tensor, nbytes):
    tensor, row = create_tensor(nbytes), 1 if nbytes < 1 << 24 else 256
    if isinstance(tensor, np.ndarray):
        fill(tensor)
        return tensor
    storage = Storage(plain_spec((min(nbytes, MAX_ELEMENTS) // row, row), np.uint8))
    context = backend.setup_context(1)
    try:
        filler = _Instance(_filler(backend, storage), 1, [], {})
        context.submit(0, Job((), [filler], {storage: tensor}, {}, ())).result()
    finally:
        context.close()
    return tensor


class _Instance(NamedTuple):
    """A function's instance, with a filler for each buffer that it writes and does not read."""

    real: Any
    launches: int
    storages: list[Storage]
    fillers: dict[Storage, Any]


def _configure(backend, configure, step):
    function = configure(step)
    if isinstance(step, Routine):
        read = {view.storage for view in step.inputs.values()}
    else:
        read = set(map(storage_of, step.loaded))
    written, instantiate = [each for each in function.storages if each not in read], function.instantiate
    function.instantiate = lambda: _Instance(
        instantiate(),
        function.launches,
        function.storages,
        {each: _filler(backend, each) for each in written},
    )
    return function


def _setup(_, setup, slots):
    context = setup(slots)
    submit_batch = context.submit_batch

    def submit_with_poison(slot, jobs):
        """The launches that poison do not count among those saved."""
        before, padded = context.saved_launches, [_with_poison(job) for job in jobs]
        completions = submit_batch(slot, padded)
        if saved := context.saved_launches - before:
            own = sum(each.launches for each in jobs[0].functions)
            context.saved_launches = before + saved // sum(map(len, padded[0].functions)) * own
        return completions

    context.submit_batch = submit_with_poison
    return context


def _setup_tracing(_, setup, slots):
    """A traced context gets its jobs one at a time."""
    context = setup(slots)
    submit = context.submit
    context.submit = lambda slot, job: submit(slot, _with_poison(job))
    return context


def _with_poison(job):
    """Each buffer is poisoned just before the first step that touches it, since arenas are reused within a job."""
    for storage, tensor in job.tensors.items():
        for view in (view for view, target in job.uploads if target is tensor and storage.spec.records):
            fill(view.memory[HEADER_BYTES + unpack_records(view.memory, storage.spec.dtype)[0].nbytes :])
    functions, names, touched = [], [], set()
    own_names = iter(job.names if isinstance(job, TracedJob) else ())
    for each in job.functions:
        # A batch that is not full names one tensor as several buffers.
        fillers = [
            fills for storage, fills in each.fillers.items() if id(job.tensors[storage]) not in touched
        ]
        touched.update(id(job.tensors[storage]) for storage in each.storages)
        functions += [*fillers, each.real]
        names += [None] * len(fillers) + [next(own_names, None) for _ in range(each.launches)]
    if isinstance(job, TracedJob):
        return replace(
            job, functions=functions, names=names, record=lambda *span: span[0] and job.record(*span)
        )
    return replace(job, functions=functions)


_BACKEND_WRAPPERS = {
    "create_tensor": _create_tensor,
    "configure": _configure,
    "setup_context": _setup,
    "setup_tracing": _setup_tracing,
}
