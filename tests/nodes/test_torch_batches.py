"""PyTorch modules in `map(batch=)`. The tests that need PyTorch itself are heavy."""

import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

from aclflow import Graph, GraphError
from aclflow import nodes as n
from tests.support import finish, noise, same

TENSORS = noise((6, 1, 3, 8, 8), np.float32)


@pytest.mark.parametrize("batch", [1, 2, 4])
def test_a_tuple_of_stacked_outputs(batch):
    def both(tensors):
        stack = np.concatenate(tensors)
        return stack + 1, stack.max((1, 2, 3))

    more, largest = n.map(both, n.frames(list(TENSORS)), batch=batch, outputs=2)
    for frame, tensor in zip(finish(Graph(more=more, largest=largest))[0], TENSORS, strict=True):
        same(frame["more"], tensor[0] + 1)
        assert type(frame["largest"]) is float and frame["largest"] == tensor.max()


def test_stacked_outputs_need_a_row_for_each_frame():
    first, _ = n.map(lambda _: (np.ones(5), np.ones(5)), n.input("x"), batch=2, outputs=2)
    with pytest.raises(GraphError, match="a list of 1, one for each frame"):
        Graph(first=first).apply(x=TENSORS[0], device="cpu")


def test_a_tensor_is_detached_before_it_is_read(monkeypatch):
    class Tensor:
        """Like PyTorch's, it refuses to be exported while it needs a gradient."""

        def __init__(self, array, requires_grad):
            self.array, self.requires_grad, self.dtype = array, requires_grad, array.dtype
            self.__dlpack_device__ = array.__dlpack_device__

        def __dlpack__(self, **options):
            if self.requires_grad:
                raise BufferError("it requires a gradient")
            return self.array.__dlpack__(**options)

        def detach(self):
            return Tensor(self.array, False)

        cpu = resolve_conj = resolve_neg = lambda self: self

    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(Tensor=Tensor))
    made = n.map(lambda tensors: Tensor(np.stack(tensors), True), n.input("x"), batch=2)
    same(Graph(out=made).apply(x=TENSORS[0], device="cpu")["out"], TENSORS[0])


RETURNS = {
    "stack": lambda y: y.detach(),
    "needs a gradient": lambda y: y,
    "list that needs a gradient": list,
    "tuple of views": lambda y: y.unbind(),
    "not contiguous": lambda y: y.transpose(2, 3).contiguous().transpose(2, 3),
    "bfloat16": lambda y: y.bfloat16(),
}


@pytest.mark.heavy
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", RETURNS)
def test_a_module_runs_on_batches_from_several_cameras(kind, device):
    torch = pytest.importorskip("torch")
    place, sizes = "cuda" if torch.cuda.is_available() else "cpu", []
    module = torch.nn.Conv2d(3, 4, 3).to(place)

    def infer(tensors):
        sizes.append(len(tensors))
        time.sleep(0.02)  # More frames gather meanwhile.
        return RETURNS[kind](module(torch.from_numpy(np.concatenate(tensors)).to(place)))

    cameras = n.merge({str(k): n.frames(list(TENSORS + k)) for k in range(3)})
    doubled = n.nn.multiply(n.map(infer, cameras, batch=8), 2)
    frames = finish(Graph(y=doubled), device, strict=True)[0]
    assert len(frames) == sum(sizes) == 18 and max(sizes) > 1
    for frame in frames:
        expected = 2 * module(torch.from_numpy(TENSORS[frame.index] + int(frame.source)).to(place))[0]
        same(
            frame["y"], expected.detach().cpu().numpy(), 4 if kind == "bfloat16" or place == "cuda" else 1e-3
        )


@pytest.mark.heavy
def test_tensors_as_frames_and_a_module_with_two_outputs():
    torch = pytest.importorskip("torch")
    given = torch.from_numpy(TENSORS).requires_grad_()

    def infer(tensors):
        return torch.from_numpy(np.concatenate(tensors)).flatten(1).max(1)

    largest, place = n.map(infer, n.frames(list(given)), batch=4, outputs=2)
    frames = finish(Graph(largest=largest, place=place))[0]
    assert [(e["largest"], e["place"]) for e in frames] == [(e.max(), e.argmax()) for e in TENSORS]
