"""Another library's arrays are accepted wherever NumPy's are."""

import numpy as np
import pytest

from aclflow import Error, Graph, Item, Param
from aclflow import nodes as n
from tests.support import finish, noise, same


class Foreign:
    """An array that offers DLPack and nothing else."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


class Iterable(Foreign):
    """Like the tensors of most frameworks, it also has a length and rows."""

    def __len__(self):
        return len(self._array)

    def __iter__(self):
        return map(Iterable, self._array)


PICTURES = noise((3, 20, 30, 3)) // 2
SOURCES = {
    "list": lambda: [Foreign(each) for each in PICTURES],
    "items": lambda: [Item(Foreign(each), tag=1) for each in PICTURES],
    "strided": lambda: [Foreign(np.asfortranarray(each)) for each in PICTURES],
    "stack": lambda: Foreign(PICTURES),
    "iterable stack": lambda: Iterable(PICTURES),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_frames(kind):
    frames, _, _ = finish(Graph(out=n.add(n.frames(SOURCES[kind]()), 1)))
    same(np.stack([frame["out"] for frame in frames]), PICTURES + 1)


@pytest.mark.parametrize("kind", [Foreign, Iterable])
def test_one_image_is_not_taken_for_a_stack(kind):
    with pytest.raises(Error, match="is one image"):
        n.frames(kind(PICTURES[0]))


def test_inputs_and_the_results_of_functions(device):
    flipped = n.map(lambda picture: Foreign(picture[::-1].copy()), n.input("image"))
    frame = Graph(out=n.add(flipped, 1)).apply(image=Foreign(PICTURES[0]), device=device, strict=True)
    same(frame["out"], PICTURES[0, ::-1] + 1)


def test_an_array_that_numpy_cannot_read_passes_between_functions_but_not_to_a_device():
    class Unreadable(Foreign):
        def __dlpack__(self, **_):
            raise BufferError("it needs a gradient")

    made = n.map(Unreadable, n.input("image"))
    frame = Graph(out=n.map(lambda each: each._array + 1, made)).apply(image=PICTURES[0], device="cpu")
    same(frame["out"], PICTURES[0] + 1)
    with pytest.raises(Error, match="DLPack: it needs a gradient"):
        Graph(out=n.add(made, 1)).apply(image=PICTURES[0], device="cpu")


@pytest.mark.parametrize("kind", [Foreign, Iterable])
def test_a_stack_as_the_result_of_a_batch(kind):
    stacked = n.map(lambda pictures: kind(np.stack(pictures) + 1), n.frames(PICTURES), batch=4)
    same(np.stack([frame["out"] for frame in finish(Graph(out=stacked))[0]]), PICTURES + 1)


SHIFT, TABLE = np.float32([[1, 0, 2], [0, 1, 1]]), noise(256)
USES = {
    "matrix": lambda s, wrap: n.warp_affine(s, wrap(SHIFT)),
    "param": lambda s, wrap: n.warp_affine(s, Param(wrap(SHIFT))),
    "table": lambda s, wrap: n.lookup(s, wrap(TABLE)),
    "kernel": lambda s, wrap: n.convolve(s, wrap(np.float32([[0, 1, 0], [0, 0, 0], [0, 0, 0]]))),
    "colour": lambda s, wrap: n.add(s, wrap(np.float32([1, 2, 3]))),
    "maps": lambda s, wrap: n.remap(s, *(wrap(each.copy()) for each in np.indices((9, 9), np.float32))),
    "constant": lambda s, wrap: n.nn.multiply(n.to_tensor(s), wrap(noise((3, 1, 1), np.float32))),
    "weights": lambda s, wrap: n.nn.convolution(
        n.to_tensor(s), wrap(noise((2, 3, 3, 3), np.float32)), wrap(noise(2, np.float32))
    ),
}


@pytest.mark.parametrize("use", USES)
def test_params_constants_and_weights(use):
    foreign, plain = (
        Graph(out=USES[use](n.input("image"), wrap)).apply(image=PICTURES[0], device="cpu")["out"]
        for wrap in (Foreign, np.asarray)
    )
    same(foreign, plain)


def test_setting_a_param():
    matrix = Param(np.eye(2, 3))
    with Graph(out=n.warp_affine(n.input("image"), matrix)).run("cpu") as run:
        same(run.submit({matrix: Foreign(SHIFT)}, image=PICTURES[0])["out"][1:, 2:], PICTURES[0, :-1, :-2])
        run.set({matrix: Foreign(SHIFT)})
        same(run.submit(image=PICTURES[0])["out"][1:, 2:], PICTURES[0, :-1, :-2])
