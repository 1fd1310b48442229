"""`n.onnx`: its arguments, its errors, and when it runs on ONNX Runtime."""

import gc
import sys

import models
import numpy as np
import onnx
import pytest

from aclflow import DETECTION, DeviceError, Graph, GraphError
from aclflow import nodes as n
from aclflow.devices import catalog
from tests.support import device_stats, finish, noise, same
from tests.support.onnx_support import agree, by_aclflow, by_onnx_runtime, photo, saved

X = noise((2, 3), np.float32)
SIMPLE = """g (float[N, 3] x, float[3] b) => (float[N, 3] sum, float[N, 3] positive) {
    sum = Add(x, b)  positive = Relu(x)
}"""
FOREIGN = "g (float[N, 3] x) => (float[3, 3] s, float y) { t = Transpose(x) s = MatMul(t, x) y = Det(s) }"


@pytest.fixture
def no_gpu(monkeypatch):
    """`auto` as it is on a machine with no GPU."""
    resolve = catalog.resolve
    monkeypatch.setattr(catalog, "resolve", lambda name: resolve("cpu" if name == "auto" else name))


@pytest.fixture(params=["cpu", "auto"])
def way(request, no_gpu):
    """On aclflow's layers, and on ONNX Runtime."""
    return request.param


def test_outputs_by_name_and_position_and_arrays_as_inputs(way, tmp_path):
    outputs = n.onnx(str(saved(SIMPLE, tmp_path)), n.frames([X, X[:1]]), [1, 2, 3])
    assert (list(outputs), outputs[0], outputs[-1]) == (
        ["sum", "positive"],
        outputs["sum"],
        outputs["positive"],
    )
    assert "other" not in outputs
    for key in ("other", 2):
        with pytest.raises(GraphError, match=rf"^onnx \(.*no output '?{key}'?; ask for 'sum' or 'positive'"):
            outputs[key]
    frames, _, plan = finish(Graph(**outputs), way, strict=True)
    for frame, x in zip(frames, [X, X[:1]], strict=True):
        same(frame["sum"], x + np.float32([1, 2, 3]))
        same(frame["positive"], np.maximum(x, 0))
    assert ("runs on ONNX Runtime, as there is no GPU" in plan) == (way == "auto")


def test_numbers_and_one_stream_twice(way, tmp_path):
    text = """g (int64 k, float[2, 3] a, float[2, 3] b) => (int64 twice, float[2, 3] y) {
        twice = Add(k, k)  y = Mul(a, b)
    }"""
    x = n.input("x")
    frame = Graph(**n.onnx(saved(text, tmp_path), n.input("k"), x, x)).apply(k=21, x=X, device=way)
    assert frame["twice"] == 42
    same(frame["y"], X * X)


@pytest.mark.parametrize(
    ("value", "told"),
    [
        (X.T, r"float32 of shape \(3, 2\)"),
        (X[0], r"float32 of shape \(3,\)"),
        (X.astype(np.uint8), "uint8"),
        (X.astype(float), "float64"),
    ],
)
def test_a_wrong_input_fails_only_its_own_call(value, told, way, tmp_path):
    with Graph(**n.onnx(saved(SIMPLE, tmp_path), n.input("x"), np.zeros(3))).run(way) as run:
        with pytest.raises(
            GraphError, match=rf"test_onnx.py.*'x' must be float32 of shape \(N, 3\), not {told}"
        ):
            run.submit(x=value)
        same(run.submit(x=X)["sum"], X)


def test_wrong_arguments_are_refused_at_once(tmp_path):
    path, x = saved(SIMPLE, tmp_path), n.input("x")
    for inputs, message in [
        ([x], r"takes 2 inputs, not 1; 'x' is float32 of shape \(N, 3\); 'b' is float32 of shape \(3,\)"),
        ([x, [1, 2]], r"'b' must be float32 of shape \(3,\), not float32 of shape \(2,\)"),
        ([x, "b"], "'b' must be a Stream or an array of numbers, not 'b'"),
        ([X, X[0]], "at least one of its inputs must be a Stream"),
    ]:
        with pytest.raises(GraphError, match=message):
            n.onnx(path, *inputs)


def test_a_picture_is_not_a_tensor(way, data):
    with pytest.raises(GraphError, match=r"\(1, 3, 240, 320\), not uint8 .*n\.to_tensor"):
        finish(
            Graph(**n.onnx(data / "models" / "version-RFB-320.onnx", n.video(data / "video" / "book.mkv"))),
            way,
        )


def test_a_size_that_a_node_cannot_take_names_the_node(way, tmp_path):
    text = "g (float[N, M] x) => (float[N, 1] y) <float[3, 1] w = {1, 2, 3}> { [mixer] y = MatMul(x, w) }"
    graph = Graph(**n.onnx(saved(text, tmp_path), n.input("x")))
    same(graph.apply(x=X, device=way)["y"], X @ np.float32([[1], [2], [3]]), 1e-3)
    with pytest.raises(GraphError, match=r"^onnx \(.*MatMul node.*'mixer'"):
        graph.apply(x=X.T, device=way)


def test_damaged_models(tmp_path):
    model = onnx.load(saved(SIMPLE, tmp_path))
    whole = model.SerializeToString()
    model.graph.node[0].input[0] = "nowhere"
    short = models.Builder()
    short = short.model(y=short.conv("image", 2))
    short.graph.initializer[0].raw_data = b"1234"
    contents = [
        b"",
        b"<html>",
        whole[:40],
        noise(999).tobytes(),
        model.SerializeToString(),
        short.SerializeToString(),
    ]
    for content in contents:
        (tmp_path / "bad.onnx").write_bytes(content)
        with pytest.raises(GraphError, match=r"^onnx \(.*bad.onnx' is damaged, or is not an ONNX model: \w"):
            n.onnx(tmp_path / "bad.onnx", n.input("x"))
    for path in (tmp_path / "absent.onnx", tmp_path):
        with pytest.raises(GraphError, match="there is no file"):
            n.onnx(path, n.input("x"))
    with (tmp_path / "bad.onnx").open("wb") as sparse:
        sparse.truncate(1 << 31)
    with pytest.raises(GraphError, match="must be under 2 GiB"):
        n.onnx(tmp_path / "bad.onnx", n.input("x"))
    text = "g (float[2, 3] x) => (float[5] y) <int64[1] s = {5}> { [squash] y = Reshape(x, s) }"
    with pytest.raises(GraphError, match=r"the Reshape node 'squash': .* cannot be reshaped to \(5,\)"):
        n.onnx(saved(text, tmp_path), n.input("x"))


def with_external_weights(folder):
    net = models.Builder()
    folder.mkdir()
    model = net.model(y=net.conv("image", 4, 3))
    return saved(model, folder, save_as_external_data=True, location="weights.bin", size_threshold=0)


def test_external_weights(way, tmp_path):
    path, x = with_external_weights(tmp_path / "blobs"), photo("coffee", 8, 8)
    expected = by_onnx_runtime(path, x)
    agree(by_aclflow(path, x, device=way)[0], expected)
    for name in ("model.onnx", "weights.bin"):  # as in a hub's cache
        (tmp_path / "snapshot").mkdir(exist_ok=True)
        (tmp_path / "snapshot" / name).symlink_to(path.parent / name)
    agree(by_aclflow(tmp_path / "snapshot" / "model.onnx", x, device=way)[0], expected)


def test_external_weights_that_are_short_missing_or_elsewhere(tmp_path):
    path = with_external_weights(tmp_path / "model")
    weights, outside = path.parent / "weights.bin", tmp_path / "weights.bin"
    outside.write_bytes(weights.read_bytes())

    def refused(message):
        with pytest.raises(GraphError, match=f"external weights 'weights0' .*{message}"):
            n.onnx(path, n.input("x"))

    weights.write_bytes(b"short")
    refused("cut short")
    weights.unlink()
    refused(r"missing: there is no file .*weights\.bin")
    weights.symlink_to(outside)
    refused("outside the model's folder")
    model = onnx.load(path, load_external_data=False)
    for location in ("../weights.bin", str(outside)):
        model.graph.initializer[0].external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        refused("outside the model's folder")


def test_external_weights_stay_in_the_folder_wherever_the_model_names_them(tmp_path, monkeypatch):
    (tmp_path / "secret").write_bytes(bytes(4))
    (tmp_path / "model").mkdir()
    monkeypatch.chdir(tmp_path)
    text = """g (float[1] x) => (float[1] y) { y = local.F(x) } <domain: "local", opset_import: ["": 21]>
        F <w: tensor = float[1] {0}> (p) => (r) { c = Constant<value: tensor = @w>()  r = Add(p, c) }"""
    model = onnx.load(path := saved(text, tmp_path / "model"))
    tensor = model.functions[0].attribute_proto[0].t
    tensor.ClearField("float_data")
    tensor.data_location, fact = onnx.TensorProto.EXTERNAL, tensor.external_data.add(key="location")
    (tmp_path / "model" / "link.onnx").symlink_to(tmp_path / "real.onnx")
    for fact.value, name, reason in (("secret", path.name, "missing"), ("../secret", "link.onnx", "outside")):
        path.with_name(name).write_bytes(model.SerializeToString())
        with pytest.raises(GraphError, match=reason):
            n.onnx(path.with_name(name), n.input("x"))


def test_an_operator_that_we_lack_runs_on_onnx_runtime(device, tmp_path):
    x = noise((4, 3), np.float32) / 100
    outputs = n.onnx(saved(FOREIGN, tmp_path), n.frames([x]))
    [frame], _, plan = finish(Graph(y=outputs["y"], s=n.nn.relu(outputs["s"])), device)
    assert frame["y"] == pytest.approx(np.linalg.det(x.T @ x), 1e-3)
    same(frame["s"], np.maximum(x.T @ x, 0), 1e-4)
    assert "runs on ONNX Runtime, as aclflow lacks Det" in plan


def test_strict_lists_all_that_is_missing(tmp_path):
    text = """g (float[N, 3, 3] x) => (double[N] a, int64[3, K] b, float[N, 3, 3] c, float[N, 3, 3] d, float[M, L] e)
    <bool yes = {1}, int64[2] twice = {1, 2}> {
        det = Det(x)  a = Cast<to = 11>(det)
        every = NonZero(x)  b = Tile(every, twice)
        mystery = local.Mystery(x)  c = Mod<fmod = 1>(mystery, mystery)  d = local.Riddle(c)
        sides = Cast<to = 7>(det)  kept = Dropout(x, , yes)  e = Reshape(kept, sides)
        unread = local.Unread(x)
    }"""
    with pytest.raises(DeviceError, match=r"^onnx \(") as caught:
        finish(Graph(**n.onnx(saved(text, tmp_path), n.frames([X]))), strict=True)
    lacks = str(caught.value).partition("aclflow lacks ")[2].partition(". Drop strict=True")[0]
    assert sorted(lacks.split("; ")) == [
        "Cast on float64",
        "Det",
        "Dropout in training mode",
        "Reshape whose input shape depends on the data",
        "Tile on a length that depends on the data",
        "local.Mystery",
        "local.Riddle",
    ]
    with pytest.raises(DeviceError, match=r"aclflow lacks Det.*, and ONNX Runtime cannot load"):
        finish(Graph(**n.onnx(tmp_path / "model.onnx", n.frames([X]))))


def test_without_the_extra(no_gpu, monkeypatch, tmp_path):
    simple, foreign = saved(SIMPLE, tmp_path), saved(FOREIGN, tmp_path, "foreign.onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    same(Graph(**n.onnx(simple, n.input("x"), np.zeros(3))).apply(x=X)["sum"], X)
    with pytest.raises(DeviceError, match=r"lacks Det, and .*`onnx` extra"):
        Graph(**n.onnx(foreign, n.input("x"))).apply(x=X)
    for name in [name for name in sys.modules if name.startswith("aclflow.importer")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.delattr(sys.modules["aclflow"], "importer")  # so that it is put back too
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(GraphError, match=r"needs onnx; .*`onnx` extra"):
        n.onnx(simple, n.input("x"))


def test_a_model_too_new_for_onnx_runtime_stays_on_the_device(no_gpu, tmp_path):
    path = saved(f'<ir_version: {onnx.IR_VERSION}, opset_import: ["": 999]> {SIMPLE}', tmp_path)
    same(Graph(**n.onnx(path, n.input("x"), np.zeros(3))).apply(x=X)["sum"], X)


def test_branches_functions_and_unknown_operators_on_constants(tmp_path):
    text = """g (float[N, 3] x) => (float[N, 3] y) <float[2, 2] m = {1, 2, 3, 4}, int64 six = {6}> {
        size = Size(x)  full = Equal(size, six)  factor = Det(m)
        y = If(full) <
            then_branch = a () => (float[N, 3] one) { one = local.Scaled<slope = 0.5>(x, factor) },
            else_branch = b () => (float[N, 3] two) { two = MeanVarianceNormalization<axes = [1]>(x) }>
    }
    <domain: "local", opset_import: ["": 21]>
    Scaled <slope> (p, q) => (r) { t = Mul(p, q) r = LeakyRelu<alpha: float = @slope>(t) }"""
    path = saved(text, tmp_path)
    agree(by_aclflow(path, X, X[:1], device="cpu")[0], by_onnx_runtime(path, X, X[:1]))


def test_names_stay_out_of_kernels_and_messages(driver, tmp_path):
    model, name = onnx.load(saved(SIMPLE, tmp_path)), "*/ }\n#error \x1b[2J"
    model.graph.input[0].name = model.graph.node[0].name = name
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    for node in model.graph.node:
        node.input[0] = name
    graph = Graph(**n.onnx(saved(model, tmp_path), n.input("x"), np.zeros(3)))
    same(graph.apply(x=X, device=driver, strict=True)["sum"], X)
    with pytest.raises(GraphError) as caught:
        graph.apply(x=X.T, device=driver)
    assert str(caught.value).isprintable()


def test_all_sizes_share_the_weights(tmp_path):
    net = models.Builder()
    path = saved(net.model(y=net.conv(net.conv("image", 512), 512)), tmp_path)
    with Graph(**n.onnx(path, n.input("x"))).run("cpu", depth=1) as run:
        held = []
        for side in (1, 2, 3):
            run.submit(x=photo("coffee", side, side))
            held.append(device_stats(run.stats(), "cpu").bytes_held)
    assert held[0] > 512 * 512 * 4 > held[-1] - held[0]


def test_results_leave_through_dlpack_with_no_copy(device, tmp_path):
    arrays = [noise((2000, 3), np.float32, seed) for seed in range(30)]
    with Graph(y=n.onnx(saved(SIMPLE, tmp_path), n.frames(arrays), np.zeros(3))["sum"]).run(
        device, depth=2
    ) as run:
        kept = []
        for frame in run:
            if frame.index % 10 == 0:
                kept.append(np.from_dlpack(frame["y"]))
                assert np.shares_memory(kept[-1], frame["y"])
    del run, frame
    gc.collect()
    for tensor, array in zip(kept, arrays[::10], strict=True):
        same(tensor, array)


@pytest.mark.parametrize("flat", [[1, -1], [-1]])
def test_a_model_with_a_batch_of_one_takes_any_number_of_crops(flat, way, tmp_path):
    net = models.Builder()
    y = net.MatMul(net.Reshape(net.conv("image", 2, 3), flat), net.weight("", "kernel", 32, 5))
    path = saved(net.model((1, 3, 4, 4), y=y), tmp_path)
    crops = n.crops(n.input("image"), n.input("boxes"), width=4, height=4)
    with Graph(crops=crops, y=n.onnx(path, crops)["y"]).run(way, strict=True) as run:
        for count in (3, 0, 1):
            boxes = np.array([(k, k, 9, 7, 0, 1, 0) for k in range(count)], DETECTION)
            frame = run.submit(image=noise((20, 20, 3)), boxes=boxes)
            expected = [each["y"] for each in by_onnx_runtime(path, *frame["crops"][:, None])]
            same(frame["y"], np.float32(expected).reshape(count, 5), 0.01)
        together = flat[0] == 1
        assert way == "auto" or run.explain().count("convolution") == (2 if together else 5)


@pytest.mark.parametrize("transposed", [0, 1])
def test_weights_too_large_for_one_buffer_are_cut_up(transposed, monkeypatch, tmp_path):
    monkeypatch.setattr("aclflow.layers.matmul._MOST_WEIGHT_BYTES", 40)
    net = models.Builder()
    weights = net.weight("", "kernel", *(3, 7)[:: -1 if transposed else 1])
    y = net.Gemm("image", weights, net.weight("", "shift", 7), transB=transposed)
    path = saved(net.model((2, 3), y=y), tmp_path)
    results, plan = by_aclflow(path, X, device="cpu")
    agree(results, by_onnx_runtime(path, X))
    assert plan.count("matmul") == 3
