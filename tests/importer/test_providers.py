"""`providers=`, which chooses ONNX Runtime's execution providers."""

import numpy as np
import onnxruntime
import pytest

from aclflow import DeviceError, Graph, GraphError
from aclflow import nodes as n
from tests.support import finish, same
from tests.support.onnx_support import saved

CPU, PRESENT = "CPUExecutionProvider", onnxruntime.get_available_providers()
X = np.float32([-1, 2, 3])


@pytest.fixture
def path(tmp_path):
    return saved("m (float[3] x) => (float[3] y) { y = Relu(x) }", tmp_path)


@pytest.mark.parametrize("providers", [CPU, [CPU], (CPU, {}), [(CPU, {})], [[CPU, {}]]])
def test_the_model_runs_on_them_whatever_the_device(path, providers, device, caplog):
    graph = Graph(**n.onnx(path, n.frames([X]), providers=providers))
    [frame], _, plan = finish(graph, device, strict=True)
    same(frame["y"], X.clip(0))
    assert f"runs on ONNX Runtime with {CPU}" in plan
    assert not caplog.records


@pytest.mark.parametrize("name", ["OpenVINOExecutionProvider", "CUDAExecutionProvider"])
def test_another_provider_runs_or_says_that_it_cannot(path, name):
    try:
        [frame], _, plan = finish(Graph(**n.onnx(path, n.frames([X]), providers=[name, CPU])))
    except DeviceError as error:
        assert name in str(error)
    else:
        same(frame["y"], X.clip(0))
        assert f"with {name}, {CPU}" in plan


def test_a_missing_one_is_refused_as_the_node_is_built(path):
    with pytest.raises(
        DeviceError, match=f"onnx .*no provider 'Absent'; this build has {', '.join(PRESENT)}"
    ):
        n.onnx(path, n.input("x"), providers=[CPU, "Absent"])


@pytest.mark.parametrize("providers", [[], 3, [3], [(CPU, "fast")], {CPU: {}}, [CPU, CPU]])
def test_a_malformed_list_is_refused(path, providers):
    with pytest.raises(GraphError, match=r"providers (must be|lists)"):
        n.onnx(path, n.input("x"), providers=providers)


@pytest.fixture
def without_libraries(monkeypatch):
    """Adds a provider that ONNX Runtime lists, but leaves out of a session as it does when libraries are missing."""
    asked, create = [], onnxruntime.InferenceSession

    def session(model, options, providers, **others):
        asked.append(providers)
        return create(model, options, [each for each in providers if each[0] == CPU] or [CPU], **others)

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["Listed", CPU])
    monkeypatch.setattr(onnxruntime, "InferenceSession", session)
    return asked


@pytest.mark.parametrize("others", [[], [CPU]])
def test_one_that_does_not_start_is_an_error(path, without_libraries, others):
    graph = Graph(**n.onnx(path, n.input("x"), providers=[("Listed", {"device_id": 1}), *others]))
    with pytest.raises(DeviceError, match=r"onnx .*has Listed but cannot start it"):
        graph.apply(x=X, device="cpu")
    assert without_libraries[0][0] == ("Listed", {"device_id": "1"})


def test_one_that_takes_no_part_of_the_model_is_reported(path, caplog):
    if "AzureExecutionProvider" not in PRESENT:
        pytest.skip("this build lacks the Azure provider, which takes only operators of its own")
    Graph(**n.onnx(path, n.input("x"), providers="AzureExecutionProvider")).apply(x=X, device="cpu")
    assert "AzureExecutionProvider runs no part of the model" in caplog.text
