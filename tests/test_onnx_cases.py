"""ONNX's own backend cases. `-k '-Conv]'` picks one operator's, and `-s` lists those that are refused."""

import pickle
import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from aclflow import Graph, GraphError
from aclflow import nodes as n
from aclflow.importer.model import Model  # noqa: F401 (it fills the table)
from aclflow.importer.table import TABLE

OPERATORS = sorted(name for name in TABLE if "." not in name)


def generated():
    """Each case as its name, model, inputs, outputs and tolerances, by its operator. `expanded` have several."""
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        found = load_model_tests(kind="node")
    groups = defaultdict(list)
    for case in found:
        graph = case.model.graph
        if all(each.type.HasField("tensor_type") for each in (*graph.input, *graph.output)):
            inputs, outputs = ([as_array(each) for each in side] for side in case.data_sets[0])
            single = len(graph.node) == 1 and "_expanded" not in case.name
            entry = case.name, case.model.SerializeToString(), inputs, outputs, case.rtol, case.atol
            groups[graph.node[0].op_type if single else "expanded"].append(entry)
    return groups


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


@pytest.fixture(scope="session")
def cases(request, tmp_path_factory):
    """Making them takes ten seconds, so they are kept."""
    cache = getattr(request.config, "cache", None)
    kept = (cache.mkdir("onnx") if cache else tmp_path_factory.getbasetemp()) / f"{onnx.__version__}.pickle"
    if not kept.exists():
        draft = kept.with_suffix(f".{tmp_path_factory.getbasetemp().name}")
        draft.write_bytes(pickle.dumps(generated()))
        draft.replace(kept)
    return pickle.loads(kept.read_bytes())


def built(case, folder):
    """The case's graph and what to apply it to, or the reasons why it is not claimed."""
    name, serialized, inputs, outputs, *_ = case
    if not all(each.size for each in outputs):
        return None, ["an empty result"]
    model = onnx.load_model_from_string(serialized)
    # The cases give shapes, axes and the like as inputs, where real models have constants.
    fixed = {
        node.input[position]
        for node in model.graph.node
        for position in (
            TABLE[node.op_type].constants if node.op_type in TABLE else [0] * (node.op_type == "If")
        )
        if position < len(node.input)
    }
    operands, arrays = [], {}
    for number, (declared, array) in enumerate(zip(model.graph.input, inputs, strict=True)):
        if array.dtype.kind in "OUS":
            return None, ["strings"]
        if declared.name in fixed or not array.size:
            operands.append(array)
        else:
            arrays[f"in{number}"] = array
            operands.append(n.input(f"in{number}"))
    if not arrays:
        model.graph.input.append(helper.make_tensor_value_info("unread", onnx.TensorProto.FLOAT, [1]))
        arrays["unread"] = np.zeros(1, np.float32)
        operands.append(n.input("unread"))
    onnx.save(model, path := folder / f"{name}.onnx")
    streams = n.onnx(path, *operands)
    if missing := streams[0]._port.node.operation.fallback.missing:
        return None, missing
    return Graph(**{f"out{k}": streams[k] for k in range(len(outputs))}), arrays


def check(group, device, folder):
    """How many of these cases are claimed. All of those must pass."""
    passed, failures = 0, []
    for case in group:
        name, _, _, outputs, rtol, atol = case
        try:
            graph, arrays = built(case, folder)
            if graph is None:
                print(f"{name} is refused: {'; '.join(arrays)}")
                continue
            frame = graph.apply(device=device, strict=True, **arrays)
            for actual, expected in zip(frame.values(), outputs, strict=True):
                compare(actual, expected, rtol, atol)
            passed += 1
        except (AssertionError, GraphError) as error:
            failures.append(f"{name}: {' '.join(str(error).split())[:500]}")
    assert not failures, "\n".join(failures)
    return passed


def compare(actual, expected, rtol, atol):
    if not expected.ndim:  # it arrives as a Python number
        actual = np.asarray(actual).astype(expected.dtype)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol, atol)
    else:
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("operator", OPERATORS)
def test_backend_cases(operator, device, cases, tmp_path):
    check(cases[operator], device, tmp_path)
