"""Networks in the stream: fusion, shared memory and batches."""

import numpy as np
from support import finish, noise, same

from aclflow import Graph
from aclflow import nodes as n
from aclflow.graph.network import constant
from aclflow.layers import formulas
from aclflow.layers.shapes import Reshape
from aclflow.nodes._network import network

SCALE = noise((3, 1, 1), np.float32, seed=99)


def scaled(s):
    def define(x):
        flat = Reshape((x.size,))(formulas.relu(formulas.multiply(x, constant(SCALE))))
        return formulas.add(flat, constant(1, np.float32))

    return network(define, s, device=None)


def expected(array):
    return np.maximum(array * SCALE, 0).reshape(-1) + 1


def test_waiting_frames_run_as_batches_in_order(device):
    shapes = [(1, 3, 5, 7), (1, 3, 5, 7), (1, 3, 70, 70)]
    arrays = [noise(shapes[seed % 3], np.float32, seed) for seed in range(60)]
    frames, _, plan = finish(Graph(y=scaled(n.frames(arrays))), device, depth=12, strict=True)
    for frame, array in zip(frames, arrays, strict=True):
        same(frame["y"], expected(array), 0.01)
    assert "planned for batches of 1, " in plan
    assert "multiply+relu: 1 launch" in plan
