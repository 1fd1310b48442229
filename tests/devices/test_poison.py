"""Poison shows a kernel that reads what it has not written, which new memory's zeros would hide."""

import numpy as np
import pytest

from aclflow import Launch
from aclflow import nodes as n
from aclflow.backend import HostView, Job
from aclflow.devices import catalog
from aclflow.devices.pool import Pool
from aclflow.ir.routine import routine
from aclflow.nodes.build.construction import compute, like
from tests.support import noise, same, stream
from tests.support.environment import KINDS, require
from tests.support.poison import WORDS, poisoned
from tests.support.twins import twin

SOURCE = """
void careless() {
    if (global_x < size) result[global_x] += given[global_x];
}
"""
POISON = np.array(WORDS, np.uint32).view(np.int32)


def careless_copy(s):
    """It adds to its output, as if that began as zeros."""

    def on_host(given, result):
        result += given

    def define(given):
        size = given.spec.nbytes // 4
        launch = Launch(SOURCE, "careless", (size,), scalars={"size": size})
        return routine(
            "careless", {"given": given}, {"result": given.spec}, numpy=on_host, launches=lambda _: [launch]
        )

    return compute(define, s, gives=like(s), device=None, name="careless")


@pytest.fixture(params=[*KINDS, "copying cl", "copying gles"])
def anywhere(request):
    copying, _, kind = request.param.rpartition(" ")
    return twin(require(kind), copying=True) if copying else require(kind)


@pytest.mark.parametrize("shape", [(3, 5), (100, 101)])  # a result that is copied out, and one that is lent
def test_a_careless_kernel_meets_poison_in_every_frame_and_step(anywhere, shape):
    """Of the four steps, the third has the scratch memory of the first, and the last writes the result."""
    frames = [noise(shape, np.int32, seed) for seed in range(6)]
    with poisoned():
        results = stream(
            lambda s: careless_copy(careless_copy(careless_copy(careless_copy(s)))),
            frames,
            device=anywhere,
            depth=2,
        )
    for result, frame in zip(results, frames, strict=True):
        same(result, frame + 4 * np.resize(POISON, shape))


def test_new_and_returned_memory_is_poisoned(anywhere):
    backend, expected = catalog.resolve(anywhere), np.resize(POISON, 12)
    with poisoned():
        pool = Pool(backend.allocator(), (12,), POISON.dtype, 1000)
        pool.grow()
        for _ in range(2):
            same(lent := pool.lease(), expected)
            lent[:] = 0
            del lent
        block, context = backend.allocator().allocate_host(48), backend.setup_context(1)
        block.memory[:] = 0
        download = HostView(block.memory[:48], block), backend.create_tensor(48)
        context.submit(0, Job((), (), {}, {}, [download])).result()
        context.close()
    same(block.memory[:48].view(np.int32), expected)


def test_state_that_is_updated_in_place_is_left_alone(anywhere):
    frames = [noise((4, 32), seed=seed) for seed in range(3)]
    with poisoned():
        sums = stream(lambda s: n.accumulate(s, dtype="int32"), frames, device=anywhere)
    same(np.array(sums), np.cumsum(frames, 0, np.int32))
