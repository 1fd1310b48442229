"""Random chains of operators on rows whose number depends on the data. Each agrees with ONNX Runtime or is refused."""

import contextlib
import random

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from aclflow import DeviceError
from tests.support import same
from tests.support.onnx_support import by_aclflow, saved

# The rows whose first value is positive are selected, and there is a frame for each number of them.
NOISE = np.random.default_rng(0)
FRAMES = [np.float32(np.c_[NOISE.permutation(6) - 5.5 + k, NOISE.random((6, 2))]) for k in range(7)]


class Chain:
    """A model that grows by one random operator at a time."""

    def __init__(self, seed):
        self.random, self.nodes, self.constants = random.Random(seed), [], []
        mask = self.node(
            "Greater", self.node("Gather", "x", self.constant(0), axis=1), self.constant(0, "f4")
        )
        self.places = self.node("Transpose", self.node("NonZero", mask))
        self.ranks = {"x": 2, self.node("GatherND", "x", self.places): 2}
        self.expected = self.by_onnx_runtime(list(self.ranks)[-1])

    def constant(self, value, dtype="i8"):
        self.constants.append(numpy_helper.from_array(np.array(value, dtype), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def node(self, operator, *inputs, **attributes):
        self.nodes.append(helper.make_node(operator, inputs, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def side(self):
        """A side of an earlier tensor, or something computed from one."""
        pick, name = self.random.choice, self.random.choice(list(self.ranks)[1:])
        side = self.node("Gather", self.node("Shape", name), self.constant([pick(range(self.ranks[name]))]))
        return self.node(pick(["Max", "Min", "Mul", "Sub"]), self.constant([pick([0, 1, 1, 2, 3, 7])]), side)

    def sides(self, count, *usual):
        """Numbers for a shape, which are either sides or among `usual`."""
        pick = self.random.choice
        parts = [
            self.side() if self.random.random() < 0.4 else self.constant([pick(usual)]) for _ in range(count)
        ]
        return self.node("Concat", *parts, axis=0)

    def step(self, x, rank):
        node, constant, pick = self.node, self.constant, self.random.choice
        axis, other, half = pick(range(-rank, rank)), pick(list(self.ranks)), constant(0.5, "f4")
        return pick(
            [
                lambda: node("Transpose", x, perm=self.random.sample(range(rank), rank)),
                lambda: node(pick(["Squeeze", "Unsqueeze"]), x, constant([axis])),
                lambda: node(pick(["Flatten", "Softmax"]), x, axis=axis),
                lambda: node("Reshape", x, self.sides(pick([1, 2, 3]), -1, -1, 0, 1, 2, 3)),
                lambda: node("Expand", x, self.sides(pick([1, 2, 3]), 1, 1, 2, 3)),
                lambda: node(
                    "Slice",
                    *(x, constant([pick([0, 0, 1, 2, -1])]), self.sides(1, 2**63 - 1, 1, 2, 4, -1, -2, 0)),
                    *(constant([axis]), constant([pick([1, 1, 2, -1])])),
                ),
                lambda: node(
                    "Pad",
                    x,
                    node(
                        "Concat",
                        constant([pick([0, 0, 1, -1])] * rank),
                        self.sides(rank, 0, 0, 1, -1),
                        axis=0,
                    ),
                    half,
                ),
                lambda: node("Concat", *self.random.sample([x, other], 2), axis=axis),
                lambda: node("Add", x, pick([other, node("Cast", self.side(), to=1)])),
                lambda: node(
                    f"Reduce{pick(['Sum', 'Max', 'Mean'])}", x, constant([axis]), keepdims=pick([0, 1])
                ),
                lambda: node("Gather", x, pick([constant(-1), constant([0, 1]), self.places]), axis=axis),
                lambda: node("GatherElements", x, node("Cast", node("Greater", x, half), to=7), axis=axis),
                lambda: node("CumSum", x, constant(axis), reverse=pick([0, 1]), exclusive=pick([0, 1])),
                lambda: node("Cast", node("NonZero", node("Greater", x, half)), to=1),
                lambda: node(
                    "Compress",
                    x,
                    node("Greater", node("Gather", other, constant(1), axis=1), half),
                    axis=axis,
                ),
            ]
        )()

    def model(self, output):
        given = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [6, 3])
        graph = helper.make_graph(self.nodes, "chain", [given], [output], self.constants)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])

    def by_onnx_runtime(self, name):
        """The result for each number of rows for which the model is valid."""
        options, results = onnxruntime.SessionOptions(), {}
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        serialized = self.model(helper.make_empty_tensor_value_info(name)).SerializeToString()
        with contextlib.suppress(Exception):
            session = onnxruntime.InferenceSession(serialized, options)
            for count, x in enumerate(FRAMES):
                with contextlib.suppress(Exception):
                    [results[count]] = session.run(None, {"x": x})
        return results

    def grow(self):
        """Adds an operator, if one of a few tries is valid for most frames."""
        for _ in range(8):
            before, name = len(self.nodes), self.step(*list(self.ranks.items())[-1])
            results = self.by_onnx_runtime(name)
            ranks = {each.ndim for each in results.values()}
            if len(results) > 4 and 6 in results and results[6].size and ranks in ({1}, {2}, {3}, {4}):
                self.ranks[name], self.expected = ranks.pop(), results
                return
            del self.nodes[before:]


@pytest.mark.parametrize(
    "seeds", [range(15), pytest.param(range(15, 500), marks=pytest.mark.heavy)], ids=["few", "many"]
)
def test_no_spare_row_reaches_a_result(seeds, tmp_path):
    refused = 0
    for seed in seeds:
        chain = Chain(seed)
        for _ in range(1 + seed % 3):
            chain.grow()
        name, rank = list(chain.ranks.items())[-1]
        output = helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, list("ABCD"[:rank]))
        try:
            ours, _ = by_aclflow(saved(chain.model(output), tmp_path), *FRAMES, device="cpu")
        except DeviceError as error:
            assert "on a length that depends on the data" in str(error), seed
            refused += 1
            continue
        for count, expected in chain.expected.items():
            same(ours[count][name], expected, 1e-4)
    assert 0 < refused < 0.6 * len(seeds)
