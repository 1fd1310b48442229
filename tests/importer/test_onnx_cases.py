"""ONNX's own backend cases. `-k '-Conv]'` picks one operator's, and `-s` lists those that are refused."""

import pickle
import re

import numpy as np
import onnx
import pytest
from onnx import helper

from aclflow import Graph
from aclflow import nodes as n
from aclflow.importer.model import Model  # noqa: F401 (it fills the table)
from aclflow.importer.table import TABLE
from aclflow.nodes.detection._bounded import before_trimming
from tests.support import on
from tests.support.environment import ROOT
from tests.support.onnx_support import backend_cases

FUNCTIONS = {
    schema.name
    for schema in onnx.defs.get_all_schemas()
    if not schema.domain and (schema.has_function or schema.has_context_dependent_function)
}
TRANSLATED = sorted(name for name in TABLE if "." not in name)
COMPOSED = sorted(FUNCTIONS - set(TABLE))


@pytest.fixture(scope="session")
def cases(request, tmp_path_factory):
    """Making them takes ten seconds, so they are kept."""
    cache = getattr(request.config, "cache", None)
    kept = (cache.mkdir("onnx") if cache else tmp_path_factory.getbasetemp()) / f"{onnx.__version__}.pickle"
    if not kept.exists():
        draft = kept.with_suffix(f".{tmp_path_factory.getbasetemp().name}")
        draft.write_bytes(pickle.dumps(backend_cases()))
        draft.replace(kept)
    return pickle.loads(kept.read_bytes())


def built(case, folder):
    """The case's results and what to feed it, or the reasons why it is not claimed."""
    name, serialized, inputs, outputs, *_ = case
    model = onnx.load_model_from_string(serialized)
    # The cases give shapes, axes and the like as inputs, where real models have constants.
    fixed = {
        node.input[position]
        for node in model.graph.node
        for position in (TABLE[node.op_type].constants if node.op_type in TABLE else ())
        if position < len(node.input)
    }
    operands, arrays = [], {}
    for number, (declared, array) in enumerate(zip(model.graph.input, inputs, strict=True)):
        if array.dtype.kind in "OUS":
            return None, ["strings"]
        if declared.name in fixed or not array.size:
            operands.append(array)
        else:
            arrays[f"{name}.in{number}"] = array
            operands.append(n.input(f"{name}.in{number}"))
    if not arrays:
        model.graph.input.append(helper.make_tensor_value_info("unread", onnx.TensorProto.FLOAT, [1]))
        arrays["unread"] = np.zeros(1, np.float32)
        operands.append(n.input("unread"))
    onnx.save(model, path := folder / f"{name}.onnx")
    streams = n.onnx(path, *operands)
    if missing := before_trimming(streams[0])._port.node.operation.fallback.missing:
        assert not any("as it is here" in each for each in missing), missing
        return None, missing
    return [streams[number] for number in range(len(outputs))], arrays


def claimed(group, folder):
    """The cases that aclflow does not refuse, each with its streams and what to feed them."""
    for case in group:
        streams, arrays = built(case, folder)
        if streams is None:
            print(f"{case[0]} is refused: {'; '.join(arrays)}")
        else:
            yield case, streams, arrays


def check(group, device, folder):
    """Every claimed case must pass. They run side by side, in one graph."""
    found = list(claimed(group, folder))
    graph = Graph(**{f"{case[0]}.{k}": s for case, streams, _ in found for k, s in enumerate(streams)})
    frame = graph.apply(
        device=device, strict=True, **{k: v for *_, arrays in found for k, v in arrays.items()}
    )
    failures = []
    for (name, _, _, outputs, rtol, atol), *_ in found:
        try:
            for number, expected in enumerate(outputs):
                # Its float16 cases expect each of a dozen steps to round just as NumPy's do.
                slack = 2 if "attention" in name and expected.dtype == np.float16 else 1
                compare(frame[f"{name}.{number}"], expected, slack * rtol, atol)
        except AssertionError as error:
            failures.append(f"{name}: {' '.join(str(error).split())[:400]}")
    assert not failures, "\n".join(failures)


def compare(actual, expected, rtol, atol):
    if not expected.ndim:  # it arrives as a Python number
        actual = np.asarray(actual).astype(expected.dtype)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol, atol)
    else:
        np.testing.assert_array_equal(actual, expected)


# All of Einsum's cases are in types that devices lack, so a later test converts them. MaxRoiPool has none.
@pytest.mark.parametrize("operator", [name for name in TRANSLATED if name not in ("Einsum", "MaxRoiPool")])
def test_backend_cases(operator, device, cases, tmp_path):
    check(cases[operator], device, tmp_path)


def in_float32(case):
    name, serialized, inputs, outputs, rtol, _ = case
    model = onnx.load_model_from_string(serialized)
    for declared in (*model.graph.input, *model.graph.output):
        if declared.type.tensor_type.elem_type == onnx.TensorProto.DOUBLE:
            declared.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    narrowed = (
        [e.astype(np.float32) if e.dtype == np.float64 else e for e in each] for each in (inputs, outputs)
    )
    return name, model.SerializeToString(), *narrowed, rtol, 1e-6


@pytest.mark.parametrize("operator", ["CumProd", "CumSum", "Einsum"])
def test_cases_that_onnx_gives_only_in_float64(operator, device, cases, tmp_path):
    group = [in_float32(case) for case in cases[operator] if case[2][0].dtype == np.float64]
    assert len(list(claimed(group, tmp_path))) == len(group) > 5
    check(group, device, tmp_path)


@on("cpu")
def test_operators_that_onnx_defines_by_others(device, cases, tmp_path):
    check([case for operator in COMPOSED for case in cases[operator]], device, tmp_path)


@pytest.mark.heavy
def test_cases_of_several_operators(device, cases, tmp_path):
    # Written out, these take the logarithm of a sum that float32 has rounded to 1.
    check([case for case in cases["expanded"] if "small_log_probability" not in case[0]], device, tmp_path)


def test_the_manual_names_and_counts_what_is_claimed(cases, tmp_path):
    """It also fails if cases stop being checked because they are refused."""
    manual = " ".join((ROOT / "docs" / "networks.md").read_text().split())
    assert f"These {len(TRANSLATED)} operators are translated to layers: {', '.join(TRANSLATED)}." in manual
    count = sum(1 for operator in TRANSLATED for _ in claimed(cases[operator], tmp_path))
    assert count >= int(re.search(r"\*\*(\d+) cases\*\*", manual)[1])
