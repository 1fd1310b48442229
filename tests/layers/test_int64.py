"""int64 in networks is exact. It stays on the device where it is proved to fit in 32 bits, and else moves."""

import numpy as np
import pytest

from aclflow import DeviceError, Graph, GraphError, Param
from aclflow import nodes as n
from aclflow.compiler.network.ranges import _coarse
from aclflow.ir.intervals import Interval
from aclflow.ir.network import Symbol, constant
from aclflow.layers import formulas as f
from aclflow.nodes import nn
from tests.support import apply, finish, noise, same
from tests.support.onnx_support import by_aclflow, by_onnx_runtime, saved

LARGE = np.int64([2**40 + 1, -(2**35), 2**31, 5])
SMALL = np.int64([70_000, -3, 2**20, 5])
PAST_32_BITS = {
    "input": (lambda s: nn.add(s, 1), LARGE, LARGE + 1),
    "constant": (lambda s: nn.add(s, 10_000_000_001.0), SMALL, SMALL + 10_000_000_001),
    "square": (nn.square, SMALL, SMALL**2),
    "product": (lambda s: nn.reduce(s, "product", keepdims=True), SMALL, SMALL.prod(keepdims=True)),
    "matmul": (lambda s: nn.matmul(nn.reshape(s, (1, 4)), s), SMALL, SMALL[None] @ SMALL),
    "from uint32": (lambda s: nn.cast(s, "int64"), np.uint32([2**32 - 1]), np.int64([2**32 - 1])),
    "to float": (lambda s: nn.cast(s, "float32"), LARGE, LARGE.astype(np.float32)),
    "to int32": (lambda s: nn.cast(s, "int32"), LARGE, LARGE.astype(np.int32)),
    "moved": (lambda s: nn.slice(s, np.s_[::-1]), LARGE, LARGE[::-1]),
    "compared": (lambda s: nn.greater(s, 2**33), LARGE, LARGE > 2**33),
    "argmax": (lambda s: nn.argmax(s, keepdims=True), LARGE[::-1].copy(), np.int64([3])),
    "mean": (lambda s: nn.reduce(s, "mean", keepdims=True), np.int32([2**31 - 1] * 3), np.int32([2**31 - 1])),
    "sum": (lambda s: nn.reduce(s, "sum", keepdims=True), np.int32([2**31 - 1] * 2), np.int64([2**32 - 2])),
}


@pytest.mark.parametrize("name", PAST_32_BITS)
def test_what_may_not_fit_moves_or_is_refused(every_device, name):
    build, array, expected = PAST_32_BITS[name]
    graph = Graph(result=build(n.input("x")))
    for device in every_device:
        result = graph.apply(x=array, device=device)["result"]
        assert (result.dtype, result.tolist()) == (expected.dtype, expected.tolist())
        if device != "cpu":
            with pytest.raises(DeviceError, match=r"int64 in 32 bits.*Drop strict=True"):
                graph.apply(x=array, device=device, strict=True)


def test_a_64_bit_image_moves_to_the_cpu(driver):
    graph = Graph(result=n.subtract(n.input("x"), Param(2**40 - 1)))
    assert graph.apply(x=LARGE[None], device=driver)["result"].tolist() == [(LARGE - (2**40 - 1)).tolist()]
    with pytest.raises(DeviceError, match=r"it has no .*int64"):
        graph.apply(x=LARGE[None], device=driver, strict=True)


def test_the_sum_and_mean_of_a_4k_frame():
    frame = n.input("frame")
    graph = Graph(cast=nn.reduce(nn.cast(frame, "int64"), "sum"), sum=nn.reduce(frame, "sum"))
    white = np.full((2160, 3840, 3), 200, np.uint8)
    assert list(graph.apply(frame=white).values()) == [4_976_640_000] * 2
    assert Graph(mean=nn.reduce(frame, "mean")).apply(frame=white)["mean"] == 200


@pytest.mark.parametrize("fuse", [True, False])
def test_indices_and_their_arithmetic_stay_on_the_device(device, fuse):
    scores, table = noise((3, 500), "float32"), noise((4, 2), "float32")

    def build(s, ids, pixels):
        places = nn.top_k(s, 2)[1]
        rows = nn.add(nn.multiply(nn.divide(places, 80), 1000), nn.mod(places, 80))
        return rows, nn.gather(table, nn.clip(ids, 0, 2**62)), nn.reduce(pixels, "sum")

    pixels, places = noise((90, 100)), np.argsort(-scores)[:, :2]
    rows, gathered, total = apply(build, scores, LARGE if fuse else SMALL, pixels, device=device, fuse=fuse)
    same(rows, places // 80 * 1000 + places % 80)
    same(gathered, table[[3, 0, 3, 3]])
    assert total == pixels.sum()


def test_each_frame_runs_where_its_values_allow(driver):
    arrays = [SMALL, LARGE, SMALL + 1, LARGE + 1, SMALL]
    frames, _, plan = finish(Graph(result=nn.multiply(n.frames(arrays), 3)), driver)
    assert [frame["result"].tolist() for frame in frames] == [(3 * each).tolist() for each in arrays]
    assert f"multiply: 1 launch on {driver}" in plan
    assert "moved to cpu, as" in plan


def test_floats_become_int64_exactly_on_the_device(device):
    floats = np.float32([0, -0.9, 1.5, -7.9, 2**24, 2**31, -(2**31), 3e9, -5e12, -(2**40), 9e18, 1e-30])
    limits = np.iinfo(np.int64)
    beyond = np.append(floats, np.float32([np.nan, np.inf, -1e30]))
    result = apply(lambda s: nn.cast(s, "int64"), beyond, device=device)
    assert result.tolist() == [*map(int, floats), 0, limits.max, limits.min]


TEXT = """
text (int64[1, N] ids) => (float[1, N, 2] y, int64[1] length)
<float[3, 2] table = {1, 2, 3, 4, 5, 6}, int64 zero = {0}, int64[1] last = {-1}, int64 one = {1}> {
    vectors = Gather(table, ids)
    real = Greater(ids, zero)
    mask = Cast <to = 7> (real)
    length = ReduceSum <keepdims = 0> (mask, last)
    shifted = Sub(one, ids)
    weights = Cast <to = 1> (shifted)
    column = Unsqueeze(weights, last)
    y = Mul(vectors, column)
}"""
HASH = "hash (int64[N] x) => (int64[N] y) <int64 a = {2654435761}, int64 m = {1000003}> { p = Mul(x, a) y = Mod(p, m) }"


@pytest.mark.parametrize(
    ("model", "array", "stays"), [(TEXT, np.int64([[2, 1, 0]]), True), (HASH, SMALL, False)]
)
def test_models_agree_with_onnx_runtime(device, tmp_path, model, array, stays):
    path = saved(model, tmp_path)
    [ours], plan = by_aclflow(path, array, device=device, strict=stays)
    for name, expected in by_onnx_runtime(path, array)[0].items():
        same(ours[name], expected)
    assert ("moved to cpu" in plan) == (not stays and device != "cpu")


def test_a_param_must_fit_a_models_integer_input(tmp_path):
    path = saved("m (int32[N] x, int32 k) => (int32[N] y) { y = Add(x, k) }", tmp_path)
    n.onnx(path, n.input("x"), param := Param(2))
    for value in (2.5, 2**31):
        with pytest.raises(GraphError, match="int32, which cannot hold"):
            param.value = value


def test_random_values_lie_in_their_proved_ranges():
    random = np.random.default_rng(0)
    pairs = [f.add, f.subtract, f.multiply, f.divide, f.fmod, f.modulo, f.maximum, f.minimum, f.bitwise_and]
    pairs += [f.bitwise_or, f.bitwise_xor, f.power]
    for formula in [*pairs, f.negative, f.absolute, f.square, f.sign, f.relu, f.bitwise_not, f.floor] * 40:
        scales = 2 ** random.integers(0, [33, 4 if formula is f.power else 33])
        arrays = [random.integers(*sorted(random.integers(-k, k + 1, 2)), 9, endpoint=True) for k in scales]
        arrays = arrays[: 1 + (formula in pairs)]
        step = formula(*(Symbol((9,), each.dtype) for each in arrays)).step
        [proved] = step.layer.ranges(step.inputs, [_coarse(Interval.of_array(each)) for each in arrays])
        assert proved.holds(Interval.of_array(formula(*map(constant, arrays)).value)), (formula.name, arrays)
