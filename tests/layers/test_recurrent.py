"""RNN, LSTM and GRU layers, against ONNX Runtime, PyTorch and NumPy."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from scipy.special import expit

from aclflow import Graph, GraphError
from aclflow import nodes as n
from aclflow.layers import recurrence
from aclflow.nodes import nn
from tests.support import apply, finish_in_batches, on, same
from tests.support.onnx_support import agree, by_aclflow, by_onnx_runtime, saved
from tests.support.products import close, normal

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def operands(operator, steps=7, batch=3, inputs=5, units=11, directions=2):
    rows = directions, GATES[operator] * units
    given = {
        "X": normal(steps, batch, inputs),
        "W": normal(*rows, inputs, seed=1) / inputs**0.5,
        "R": normal(*rows, units, seed=2) / units**0.5,
        "B": normal(directions, 2 * rows[1]),
        "lengths": np.resize(np.int32([steps, 0, steps // 2]), batch),
        "H": normal(directions, batch, units),
        "C": normal(directions, batch, units, seed=1),
        "P": normal(directions, 3 * units) / 4,
    }
    return given if operator == "LSTM" else dict(list(given.items())[:6])


def model_of(operator, given, streamed=("X",), **attributes):
    outputs = ["Y", "Y_h", "Y_c"][: 2 + (operator == "LSTM")]
    names = [name if array is not None else "" for name, array in given.items()]
    step = helper.make_node(operator, names, outputs, hidden_size=given["R"].shape[2], **attributes)
    graph = helper.make_graph(
        [step],
        operator,
        [
            helper.make_tensor_value_info(e, helper.np_dtype_to_tensor_dtype(given[e].dtype), given[e].shape)
            for e in streamed
        ],
        [
            helper.make_tensor_value_info(e, onnx.TensorProto.FLOAT, [None] * (3 + (e == "Y")))
            for e in outputs
        ],
        [numpy_helper.from_array(given[e], e) for e in names if e and e not in streamed],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def expected_of(operator, given, **attributes):
    session = onnxruntime.InferenceSession(model_of(operator, given, **attributes).SerializeToString())
    return session.run(None, {"X": given["X"]})


def check(operator, given, device, folder, streamed=("X",), **attributes):
    path = saved(model_of(operator, given, streamed, **attributes), folder)
    results = apply(lambda *s: list(n.onnx(path, *s).values()), *(given[e] for e in streamed), device=device)
    for ours, theirs in zip(results, expected_of(operator, given, **attributes), strict=True):
        close(ours, theirs)


CELLS = [("RNN", {}), ("LSTM", {}), ("GRU", {"linear_before_reset": 0}), ("GRU", {"linear_before_reset": 1})]


@pytest.mark.parametrize("method", ["resident", "stepwise"])
@pytest.mark.parametrize(("operator", "attributes"), CELLS)
def test_every_operand_as_a_constant_and_as_a_stream(
    operator, attributes, method, device, tmp_path, monkeypatch
):
    monkeypatch.setattr(recurrence.Recurrence, "_methods", lambda *_: [method])
    monkeypatch.setattr(recurrence, "_LOOP_BUDGET", 400)
    given = operands(operator, steps=4, units=139)
    for streamed in (("X",), tuple(given)):
        check(operator, given, device, tmp_path, streamed, direction="bidirectional", **attributes)


@pytest.mark.parametrize(("operator", "attributes"), CELLS)
def test_random_attributes(operator, attributes, tmp_path):
    random = np.random.default_rng(0)
    # ONNX Runtime's softplus overflows on a large cell state, and its RNN gives each direction its own alpha and beta.
    names = ["Relu", "Tanh", "Sigmoid", "Softsign", *["Softplus"] * (operator != "LSTM")]
    names += ["Affine", "LeakyRelu", "ThresholdedRelu", "ScaledTanh", "HardSigmoid", "Elu"] * (
        operator != "RNN"
    )
    for _ in range(25):
        direction = str(random.choice(["forward", "reverse", "bidirectional"]))
        directions = 1 + (direction == "bidirectional")
        given = operands(operator, *random.integers(1, 5, 4).tolist(), directions)
        given |= {name: None for name in list(given)[3:] if random.random() < 0.4}
        chosen = {
            "activations": random.choice(names, directions * max(1, GATES[operator] - 1)).tolist(),
            "activation_alpha": random.uniform(0.1, 0.9, 6 if operator != "RNN" else directions).tolist(),
            "activation_beta": random.uniform(0.1, 0.9, 6 if operator != "RNN" else directions).tolist(),
            **({"clip": 0.8} if random.random() < 0.5 else {}),
            **({"input_forget": int(random.integers(2))} if operator == "LSTM" else {}),
        }
        check(operator, given, "cpu", tmp_path, direction=direction, **chosen, **attributes)


@on("cpu")
def test_each_direction_has_its_own_activations(device, tmp_path):
    attributes = {"activation_alpha": [0.3, 0.7, 0.0, 0.9], "activation_beta": [0.4, 1.5], "clip": 1.25}
    names = ["HardSigmoid", "ScaledTanh", "Softsign", "Sigmoid", "LeakyRelu", "Elu"]
    check(
        "LSTM",
        operands("LSTM"),
        device,
        tmp_path,
        direction="bidirectional",
        activations=names,
        input_forget=1,
        **attributes,
    )


def test_the_batch_may_come_first(tmp_path):
    given = operands("LSTM")
    outputs, *states = expected_of("LSTM", given, direction="bidirectional")
    swapped = given | {name: given[name].swapaxes(0, 1) for name in "XHC"}
    path = saved(model_of("LSTM", swapped, direction="bidirectional", layout=1), tmp_path)
    expected = [outputs.transpose(2, 0, 1, 3), *(each.swapaxes(0, 1) for each in states)]
    for ours, theirs in zip(
        by_aclflow(path, swapped["X"], device="cpu")[0][0].values(), expected, strict=True
    ):
        close(ours, theirs)


@on("cpu", "cl")
def test_a_long_sequence_takes_few_launches_in_a_batch_of_frames(device, tmp_path):
    given = operands("LSTM", steps=500, batch=1, units=16, directions=1) | {"P": None}
    path, arrays = saved(model_of("LSTM", given), tmp_path), [normal(500, 1, 5, seed=k) for k in range(5)]
    frames, _, plan = finish_in_batches(Graph(**n.onnx(path, n.frames(arrays))), device, depth=5, strict=True)
    agree([dict(each) for each in frames], by_onnx_runtime(path, *arrays), 1e-5)
    assert int(re.search(r"lstm: (\d+) launch", plan)[1]) <= 2


@on("cpu")
def test_float16_keeps_its_states_in_float32_and_reports_an_overflow(device, tmp_path):
    ones = np.ones((1, 1, 1), np.float32)  # It adds up its inputs, and float16 cannot count past 2,048.
    model = model_of(
        "RNN", {"X": np.ones((3000, 1, 1), np.float32), "W": ones, "R": ones}, activations=["Relu"]
    )
    model.graph.node[0].output[:] = ["", "last"]
    model.graph.node.append(helper.make_node("ReduceMax", ["last"], ["Y_h"]))
    del model.graph.output[0]
    path, x = saved(model, tmp_path), np.ones((3000, 1, 1), np.float32)
    same(by_aclflow(path, x, device=device, float16=True)[0][0]["Y_h"], 3000 * ones)
    with pytest.raises(GraphError, match="65,504"):
        by_aclflow(path, 30 * x, device=device, float16=True)


def test_a_constant_sequence_is_folded(tmp_path):
    given = operands("GRU", directions=1)
    model = model_of("GRU", given, streamed=())
    model.graph.input.append(helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [1]))
    model.graph.node.append(helper.make_node("Add", ["Y", "x"], ["sum"]))
    model.graph.output[0].name = "sum"
    results, plan = by_aclflow(saved(model, tmp_path), np.zeros(1, np.float32), device="cpu")
    close(results[0]["sum"], expected_of("GRU", given)[0])
    assert "gru" not in plan.replace("GRU", "")


def arguments_of(operator, given):
    """The same operands in PyTorch's order of gates, for `n.nn`."""
    order = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}[operator]

    def reordered(array, order=order):
        parts = np.split(array, len(order), 1)
        return np.concatenate([parts[k] for k in order], 1)

    weights = list(map(reordered, (given["W"], given["R"], *np.split(given["B"], 2, 1))))
    states = {name: np.concatenate(given[e], 1) for name, e in (("hidden", "H"), ("cell", "C")) if e in given}
    return weights, states | ({"peepholes": reordered(given["P"], [0, 2, 1])} if "P" in given else {})


@pytest.mark.parametrize(("operator", "attributes"), CELLS)
@on("cpu")
def test_the_layers_agree_with_onnx_runtime(operator, attributes, device):
    given, layer = operands(operator), getattr(nn, operator.lower())
    weights, others = arguments_of(operator, given)
    outputs, *states = expected_of(operator, given, direction="bidirectional", **attributes)
    options = {"direction": "bidirectional", "batch_first": True, **others, **attributes}
    lengths = given["lengths"].astype(np.int64) + np.array([2**40, -5, 0])  # These are clamped.
    results = apply(
        lambda s, t: layer(s, *weights, lengths=t, **options),
        given["X"].swapaxes(0, 1),
        lengths,
        device=device,
    )
    expected = [
        outputs.transpose(2, 0, 1, 3).reshape(3, 7, -1),
        *(np.concatenate(each, 1) for each in states),
    ]
    for ours, theirs in zip(results, expected, strict=True):
        close(ours, theirs)


def lstm_by_hand(x, w, r, bias, peepholes, projection, offset, scales):
    """One sequence, with a cell state that is clipped at 0.6 and a projection that is clipped at 0.9."""

    def gate(k, total):
        total = total if scales is None else (total - total.mean()) / total.std() * np.split(scales, 4)[k]
        return total + np.split(bias, 4)[k]

    hidden, cell, outputs, (p_i, p_f, p_o) = np.zeros(r.shape[1]), 0, [], np.split(peepholes, 3)
    for step in x:
        i, f, c, o = np.split(w @ step + r @ hidden, 4)
        cell = expit(gate(1, f + p_f * cell)) * cell + expit(gate(0, i + p_i * cell)) * np.tanh(gate(2, c))
        cell = cell.clip(-0.6, 0.6)
        hidden = expit(gate(3, o + p_o * cell)) * np.tanh(cell)
        hidden = hidden if projection is None else (projection @ hidden + offset).clip(-0.9, 0.9)
        outputs.append(hidden)
    return np.array(outputs), hidden, cell


@pytest.mark.parametrize(("projects", "normalizes"), [(False, False), (True, False), (True, True)])
@on("cpu")
def test_clipping_projection_and_normalization(projects, normalizes, device):
    x, lengths, width = normal(4, 2, 5), [4, 2], 3 if projects else 6
    w, r, bias, peepholes = normal(24, 5), normal(24, width), normal(24), normal(18)
    projection, offset = (normal(3, 6), normal(3)) if projects else (None, None)
    scales = normal(24, seed=1) if normalizes else None
    options = {
        "projection": projection,
        "projection_bias": offset,
        "projection_clip": 0.9 if projects else None,
    }
    options |= {"peepholes": peepholes, "norm_weights": scales, "cell_clip": 0.6, "lengths": lengths}
    outputs, hidden, cell = apply(
        lambda s: nn.lstm(s, w, r, bias, direction="reverse", **options), x, device=device
    )
    for row, length in enumerate(lengths):
        expected = lstm_by_hand(x[:length, row][::-1], w, r, bias, peepholes, projection, offset, scales)
        for ours, theirs in zip((outputs[:length, row][::-1], hidden[row], cell[row]), expected, strict=True):
            close(ours, theirs)
    assert not outputs[2:, 1].any()


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["RNN", "LSTM", "GRU"])
def test_pytorch_modules_and_their_exports(name, device, tmp_path):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    x, path = normal(2, 60, 20), tmp_path / "model.onnx"
    deep = getattr(torch.nn, name)(20, 48, num_layers=2, bidirectional=True, batch_first=True).eval()
    single = getattr(torch.nn, name)(20, 48, **({"proj_size": 9} if name == "LSTM" else {}))
    with pytest.warns(Warning), torch.no_grad():
        torch.onnx.export(deep, (torch.from_numpy(x),), path, dynamo=False)
        outputs, states = deep(torch.from_numpy(x))
        expected = single(torch.from_numpy(x))[0].numpy()
    results = by_aclflow(path, x, device=device)[0][0].values()
    for ours, theirs in zip(results, [outputs, *(states if name == "LSTM" else [states])], strict=True):
        close(ours, theirs.numpy())
    weights = [each.detach().numpy() for each in single.parameters()]
    more = {"projection": weights.pop()} if name == "LSTM" else {}
    close(apply(lambda s: getattr(nn, name.lower())(s, *weights, **more), x, device=device)[0], expected)


W, R = normal(8, 3), normal(8, 2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: nn.lstm(nn.flatten(s), W, R), "three axes"),
        (lambda s: nn.lstm(nn.cast(s, "uint8"), W, R), "takes floats"),
        (lambda s: nn.gru(s, W, R), r"weights must have shape \(3 \* units, inputs\)"),
        (lambda s: nn.lstm(s, R, W), r"weights must have shape \(8, 3\), not \(8, 2\)"),
        (lambda s: nn.lstm(s, W, None), "recurrent_weights must be"),
        (lambda s: nn.lstm(s, W, R, direction="bidirectional"), r"shape \(2, 8, 3\)"),
        (lambda s: nn.lstm(s, W, R, direction="back"), "'reverse'"),
        (lambda s: nn.lstm(s, W, R, hidden=normal(2)), r"hidden must have shape \(5, 2\)"),
        (lambda s: nn.lstm(s, W, R, lengths=[1, 2, 3, 4, 5]), "from 0 to 4"),
        (lambda s: nn.lstm(s, W, R, lengths=[1.0] * 5), "must be integers"),
        (lambda s: nn.lstm(s, W, R, activations=["tanh"]), "a list of 3"),
        (lambda s: nn.rnn(s, W, R, activation="swish"), "'softsign'"),
        (lambda s: nn.rnn(s, W, R, activation=("tanh", 2)), "takes 0 numbers"),
        (lambda s: nn.lstm(s, W, R, clip=0), "clip=0"),
        (lambda s: nn.lstm(s, W, R, projection_clip=1), "need a projection"),
        (lambda s: nn.lstm(nn.tile(s, (300, 1, 1)), W, R, norm_weights=normal(8)), "up to 1,024 steps"),
    ],
)
def test_mistakes_are_explained(build, message):
    with pytest.raises(GraphError, match=message):
        apply(build, normal(4, 5, 3), device="cpu")
