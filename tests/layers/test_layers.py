"""The layers of `nodes.nn` that have no filters, against NumPy, SciPy and ONNX Runtime.

ONNX's backend cases prove the kernels on small tensors; here are batches, long axes and awkward values.
"""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from scipy import ndimage, special

from aclflow import Graph, GraphError
from aclflow import nodes as n
from aclflow.nodes import nn
from tests.support import apply, finish, finish_in_batches, same


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(0, 2, shape).astype(np.float32)


def model_of(operator, x, *constants, opset=21, **attributes):
    names = ["" if each is None else f"c{k}" for k, each in enumerate(constants)]
    weights = [
        numpy_helper.from_array(np.asarray(c), name) for c, name in zip(constants, names, strict=True) if name
    ]
    declared = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
    node = helper.make_node(operator, ["x", *names], ["y"], **attributes)
    graph = helper.make_graph([node], "g", [declared], [helper.make_empty_tensor_value_info("y")], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    model = onnx.shape_inference.infer_shapes(model)
    return model.SerializeToString()


def runtime(operator, x, *constants, **attributes):
    """What ONNX Runtime makes of one operator."""
    return onnxruntime.InferenceSession(model_of(operator, x, *constants, **attributes)).run(None, {"x": x})[
        0
    ]


def close(actual, expected, tolerance=1e-5):
    same(actual, expected, tolerance * np.abs(expected).max() if expected.dtype.kind == "f" else 0)


X, A, B = floats(2, 4, 6, 8), floats(4, seed=1), floats(4, seed=2)
V, ROW = np.abs(B) + 0.1, floats(8, seed=3)
ZEROS = np.array([1, -2, 3, 0], np.int8)
A4, V4 = A[:, None, None], V[:, None, None]
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0], "ceil_mode": 1}
CASES = {
    "abs": (nn.abs, np.abs),
    "ceil": (nn.ceil, np.ceil),
    "floor": (nn.floor, np.floor),
    "negative": (nn.negative, np.negative),
    "round": (nn.round, np.round),
    "sign": (nn.sign, np.sign),
    "square": (nn.square, np.square),
    "cos": (nn.cos, np.cos),
    "sin": (nn.sin, np.sin),
    "erf": (nn.erf, special.erf),
    "exp": (nn.exp, np.exp),
    "log": (lambda s: nn.log(nn.abs(s)), lambda x: np.log(abs(x))),
    "sqrt": (lambda s: nn.sqrt(nn.abs(s)), lambda x: abs(x) ** 0.5),
    "rsqrt": (lambda s: nn.rsqrt(nn.abs(s)), lambda x: abs(x) ** -0.5),
    "reciprocal": (nn.reciprocal, np.reciprocal),
    "add": (lambda s: nn.add(s, ROW), lambda x: x + ROW),
    "subtract": (lambda s: nn.subtract(1, s), lambda x: 1 - x),
    "multiply": (lambda s: nn.multiply(s, A4), lambda x: x * A4),
    "divide": (lambda s: nn.divide(s, 3), lambda x: x / 3),
    "mod": (lambda s: nn.mod(s, -1.5), lambda x: x % -1.5),
    "power": (lambda s: nn.power(s, 3), lambda x: x**3),
    "maximum": (lambda s: nn.maximum(s, ROW), lambda x: np.maximum(x, ROW)),
    "minimum": (lambda s: nn.minimum(s, ROW), lambda x: np.minimum(x, ROW)),
    "squared_difference": (lambda s: nn.squared_difference(s, ROW), lambda x: (x - ROW) ** 2),
    **{
        name: (
            lambda s, k=name: getattr(nn, k)(nn.round(s), 1),
            lambda x, k=name: getattr(np, k)(x.round(), 1),
        )
        for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
    },
    **{
        name: (
            lambda s, k=name: getattr(nn, k)(nn.less(s, 0), ROW > 0),
            lambda x, k=name: getattr(np, k)(x < 0, ROW > 0),
        )
        for name in ("logical_and", "logical_or", "logical_xor")
    },
    "logical_not": (lambda s: nn.logical_not(nn.less(s, 0)), lambda x: x >= 0),
    "select": (lambda s: nn.select(nn.less(s, 0), 7, s), lambda x: np.where(x < 0, 7, x)),
    "clip": (lambda s: nn.clip(nn.clip(s, -1, 3), high=2), lambda x: x.clip(-1, 2)),
    "cast": (lambda s: nn.cast(s, "int8"), lambda x: x.astype(np.int8)),
    "relu": (nn.relu, lambda x: runtime("Relu", x)),
    "sigmoid": (nn.sigmoid, special.expit),
    "tanh": (nn.tanh, np.tanh),
    "silu": (nn.silu, lambda x: x * special.expit(x)),
    "hard_swish": (nn.hard_swish, lambda x: runtime("HardSwish", x)),
    "hard_sigmoid": (nn.hard_sigmoid, lambda x: runtime("HardSigmoid", x, alpha=1 / 6)),
    "mish": (nn.mish, lambda x: runtime("Mish", x)),
    "selu": (nn.selu, lambda x: runtime("Selu", x)),
    "softplus": (nn.softplus, lambda x: runtime("Softplus", x)),
    "softsign": (nn.softsign, lambda x: runtime("Softsign", x)),
    "leaky_relu": (nn.leaky_relu, lambda x: runtime("LeakyRelu", x)),
    "prelu": (lambda s: nn.prelu(s, A), lambda x: runtime("PRelu", x, A4)),
    "elu": (lambda s: nn.elu(s, alpha=2), lambda x: runtime("Elu", x, alpha=2.0)),
    "gelu": (nn.gelu, lambda x: runtime("Gelu", x)),
    "gelu by tanh": (
        lambda s: nn.gelu(s, approximate=True),
        lambda x: runtime("Gelu", x, approximate="tanh"),
    ),
    "softmax": (lambda s: nn.softmax(s, axis=1), lambda x: special.softmax(x, 1)),
    "log_softmax": (nn.log_softmax, lambda x: special.log_softmax(x, -1)),
    "batch_norm": (
        lambda s: nn.batch_norm(s, A, V, B, 2),
        lambda x: runtime("BatchNormalization", x, B, A * 0 + 2, A, V),
    ),
    "normalize_planes": (lambda s: nn.normalize_planes(s, A, V), lambda x: (x - A4) / V4),
    "instance_norm": (
        lambda s: nn.instance_norm(s, A, B),
        lambda x: runtime("InstanceNormalization", x, A, B),
    ),
    "group_norm": (
        lambda s: nn.group_norm(s, 2, A, B),
        lambda x: runtime("GroupNormalization", x, A, B, num_groups=2),
    ),
    "layer_norm": (
        lambda s: nn.layer_norm(s, X[0, 0], axis=2),
        lambda x: runtime("LayerNormalization", x, X[0, 0], axis=2),
    ),
    "l2_normalize": (nn.l2_normalize, lambda x: runtime("LpNormalization", x, axis=1)),
    "local_response_norm": (
        lambda s: nn.local_response_norm(s, 3, alpha=0.5),
        lambda x: runtime("LRN", x, size=3, alpha=0.5),
    ),
    "norm across the picture": (
        lambda s: nn.local_response_norm(s, 3, alpha=0.5, across="picture"),
        lambda x: x / (1 + 0.5 * ndimage.uniform_filter(x * x, (1, 1, 3, 3), mode="constant")) ** 0.75,
    ),
    "quantize": (
        lambda s: nn.quantize(s, V / 40, ZEROS, dtype="int8"),
        lambda x: runtime("QuantizeLinear", x, V / 40, ZEROS),
    ),
    "dequantize": (
        lambda s: nn.dequantize(nn.cast(s, "int8"), V, ZEROS),
        lambda x: runtime("DequantizeLinear", x.astype(np.int8), V, ZEROS),
    ),
    "max_pool": (
        lambda s: nn.max_pool(s, (3, 2), stride=2, padding=(1, 0), ceil=True),
        lambda x: runtime("MaxPool", x, **WINDOW),
    ),
    "average_pool": (
        lambda s: nn.average_pool(s, (3, 2), stride=2, padding=(1, 0, 1, 0), ceil=True, count_padding=True),
        lambda x: runtime("AveragePool", x, count_include_pad=1, **WINDOW),
    ),
    "lp_pool": (
        lambda s: nn.lp_pool(s, 3, stride=2, padding="same"),
        lambda x: runtime("LpPool", x, kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER"),
    ),
    "global_average_pool": (nn.global_average_pool, lambda x: x.mean((2, 3), keepdims=True)),
    "global_max_pool": (nn.global_max_pool, lambda x: x.max((2, 3), keepdims=True)),
    "reduce": (lambda s: nn.reduce(s, "log_sum_exp", axis=(0, -2)), lambda x: special.logsumexp(x, (0, 2))),
    "argmax": (lambda s: nn.argmax(s, axis=1), lambda x: x.argmax(1)),
    "argmin": (lambda s: nn.argmin(s, keepdims=True), lambda x: x.argmin(-1, keepdims=True)),
    "reshape": (lambda s: nn.reshape(s, (3, -1)), lambda x: x.reshape(3, -1)),
    "flatten": (nn.flatten, lambda x: x.reshape(2, -1)),
    "permute": (lambda s: nn.permute(s, (0, 2, -1, 1)), lambda x: x.transpose(0, 2, 3, 1)),
    "expand": (lambda s: nn.expand(s, (3, 1, 1, 1, 1)), lambda x: np.stack([x] * 3)),
    "tile": (lambda s: nn.tile(s, (2, 3)), lambda x: np.tile(x, (2, 3))),
    "slice": (lambda s: nn.slice(s, np.s_[-1, None, 1:3, ..., ::-3]), lambda x: x[-1, None, 1:3, ..., ::-3]),
    "split": (lambda s: nn.split(s, [1, 2, 3], axis=2)[1], lambda x: x[:, :, 1:3]),
    "concatenate": (
        lambda s: nn.concatenate([s, X[:, :1], s]),
        lambda x: np.concatenate([x, X[:, :1], x], 1),
    ),
    "stack": (lambda s: nn.stack([s, X], axis=-1), lambda x: np.stack([x, X], -1)),
    "gather": (lambda s: nn.gather(s, [[5, -1], [0, 2]], axis=2), lambda x: x.take([[5, -1], [0, 2]], 2)),
    "pad": (
        lambda s: nn.pad(s, [(1, 0), 2, (-1, 3)], value=9),
        lambda x: np.pad(x[..., 1:], [(0, 0), (1, 0), (2, 2), (0, 3)], constant_values=9),
    ),
    "pad by reflection": (
        lambda s: nn.pad(s, 7, mode="reflect"),
        lambda x: np.pad(x, [(0, 0), (0, 0), (7, 7), (7, 7)], "reflect"),
    ),
    "resize": (
        lambda s: nn.resize(s, (11, 5)),
        lambda x: runtime("Resize", x, None, None, [2, 4, 11, 5], mode="linear"),
    ),
    "upsample": (lambda s: nn.upsample(s, (2, 3)), lambda x: x.repeat(2, 2).repeat(3, 3)),
    "channel_shuffle": (
        lambda s: nn.channel_shuffle(nn.reshape(s, (1, 8, 6, 8)), 2),
        lambda x: x.reshape(1, 8, 6, 8)[:, [0, 4, 1, 5, 2, 6, 3, 7]],
    ),
    "space_to_depth": (lambda s: nn.space_to_depth(s, 2), lambda x: runtime("SpaceToDepth", x, blocksize=2)),
    "space to depth": (lambda s: nn.space_to_depth(s, 2), lambda x: runtime("SpaceToDepth", x, blocksize=2)),
    "depth_to_space": (
        lambda s: nn.depth_to_space(nn.tile(s, (2, 1, 1)), 2, channel_first=True),
        lambda x: runtime("DepthToSpace", np.tile(x, (2, 1, 1)), blocksize=2, mode="CRD"),
    ),
    "space_to_batch": (
        lambda s: nn.space_to_batch(s, (2, 4)),
        lambda x: np.concatenate([x[:, :, row::2, column::4] for row in range(2) for column in range(4)]),
    ),
    "batch_to_space": (lambda s: nn.batch_to_space(nn.space_to_batch(s, (2, 4)), (2, 4)), lambda x: x),
}


@pytest.mark.parametrize("name", CASES)
def test_layer(name):
    build, expected = CASES[name]
    close(apply(build, X, device="cpu"), expected(X))


def test_each_kernel_keeps_the_frames_of_a_batch_apart(device):
    names = [
        "select",
        "softmax",
        "max_pool",
        "global_max_pool",
        "argmax",
        "permute",
        "concatenate",
        "gather",
        "pad",
        "resize",
    ]
    arrays = [floats(*X.shape, seed=seed) for seed in range(24)]
    source = n.frames(arrays)
    graph = Graph(**{name: CASES[name][0](source) for name in names})
    frames, _, plan = finish_in_batches(graph, device, depth=12, strict=True)
    assert "planned for batches of 1, " in plan
    for frame, array in zip(frames, arrays, strict=True):
        for name in names:
            close(frame[name], CASES[name][1](array))


def test_cuts_and_joins_of_channels_copy_nothing_and_spoil_nothing(device):
    x, source = floats(1, 6, 5, 7), n.frames([floats(1, 6, 5, 7)] * 9)
    first, second = nn.split(nn.relu(source), 2)
    pooled = nn.max_pool(second, 3, stride=1, padding=1)
    joined = nn.concatenate([first, second, nn.relu(pooled)])
    frames, _, plan = finish(Graph(y=nn.softmax(nn.relu(joined), axis=1)), device, strict=True)
    positive = np.maximum(x, 0)
    expected = np.concatenate([positive, ndimage.maximum_filter(positive[:, 3:], (1, 1, 3, 3))], 1)
    for frame in frames:
        close(frame["y"], special.softmax(expected, 1))
    assert not any(word in plan for word in ("copy", "concatenate", "rearrange"))


def test_work_in_place_spares_a_tensor_that_is_read_later():
    def build(s):
        kept = nn.max_pool(s, 2)
        left, _ = nn.split(kept, 2, axis=0)
        return nn.softmax(nn.negative(kept)), nn.softmax(nn.exp(left)), nn.concatenate([kept, kept], axis=0)

    pooled = runtime("MaxPool", X, kernel_shape=[2, 2], strides=[2, 2])
    wanted = (
        special.softmax(-pooled, -1),
        special.softmax(np.exp(pooled[:1]), -1),
        np.tile(pooled, (2, 1, 1, 1)),
    )
    for actual, expected in zip(apply(build, X, device="cpu"), wanted, strict=True):
        close(actual, expected)


def test_more_parts_than_a_kernel_has_buffers(device):
    joined = apply(
        lambda s: nn.concatenate(nn.split(s, 16, axis=-1)[::-1], axis=-1), floats(3, 32), device=device
    )
    same(joined, floats(3, 16, 2)[:, ::-1].reshape(3, 32))


@pytest.mark.parametrize("shape", [(2, 300_001, 1), (1, 8193, 3), (3, 1000, 1), (5, 77, 130), (70_000, 2, 1)])
def test_lines_of_any_length(device, shape):
    x = floats(*shape).round(1)  # so that there are ties

    def build(s):
        return (
            nn.reduce(s, "mean", axis=1),
            nn.reduce(s, "min", axis=1),
            nn.argmax(s, axis=1),
            nn.softmax(s, axis=1),
        )

    mean, least, place, soft = apply(build, x, device=device)
    same(mean, x.mean(1, np.float64).astype(np.float32), 1e-5)
    same(least, x.min(1))
    same(place, x.argmax(1))
    close(soft, special.softmax(x.astype(float), 1).astype(np.float32), 1e-4)


def test_float16_sums_do_not_overflow():
    x = np.full((1, 2, 300, 300), 900, np.float16)
    same(apply(nn.global_average_pool, x, device="cpu"), x[:, :, :1, :1])


EXTREMES = np.array(
    [0, -0.0, 1e-30, -1e-6, 0.3, -1, 1, 2, -2.5, 20, -87, 100, -104, 1e30, np.inf, -np.inf, np.nan],
    np.float32,
)
FUNCTIONS = {
    nn.exp: np.exp,
    nn.log: np.log,
    nn.sqrt: np.sqrt,
    nn.erf: special.erf,
    nn.tanh: np.tanh,
    nn.sigmoid: special.expit,
    nn.softplus: lambda x: np.logaddexp(x, 0),
    nn.relu: lambda x: np.maximum(x, 0),
    (lambda s: nn.clip(s, 0, 6)): lambda x: x.clip(0, 6),
}


def agree(actual, exact):
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(actual, exact().astype(actual.dtype), 2e-5, 1e-36)


def test_functions_at_the_extremes(device):
    results = apply(lambda s: [build(s) for build in FUNCTIONS], EXTREMES, device=device)
    for actual, function in zip(results, FUNCTIONS.values(), strict=True):
        agree(actual, lambda function=function: function(EXTREMES.astype(float)))


def test_pairs_at_the_extremes(device):
    a, b = np.meshgrid(EXTREMES, np.append(EXTREMES, np.float32([3, -3, 33, 0.5])))
    names = "power", "divide", "mod", "maximum", "less_equal"
    results = apply(lambda a, b: [getattr(nn, name)(a, b) for name in names], a, b, device=device)
    for actual, name in zip(results, names, strict=True):
        agree(actual, lambda name=name: getattr(np, name)(a.astype(float), b))


def test_integer_division_of_any_signs(device):
    values = np.array([0, 1, -1, 2, -7, 7, 2**31 - 1, -(2**31)], np.int32)
    a, b = np.meshgrid(values, values)
    quotient, rest = apply(lambda a, b: (nn.divide(a, b), nn.mod(a, b)), a, b, device=device)
    divisor = np.where(b == 0, 1, b).astype(np.int64)
    same(quotient, (np.trunc(a / divisor).astype(np.int64) * (b != 0)).astype(np.int32))
    same(rest, (a % divisor).astype(np.int32))


def test_whole_quotients_of_floats_are_whole(device):
    whole, divisors = np.meshgrid(*[np.arange(1, 300, dtype=np.float32)] * 2)
    same(apply(nn.divide, whole * divisors, divisors, device=device), whole)


def test_quantizing_rounds_ties_to_even_and_saturates(device):
    scale = np.float32(0.0372)
    x = np.append(np.arange(-300, 300, 0.5, np.float32) * scale, np.float32([1e30, -np.inf]))
    same(
        apply(lambda s: nn.quantize(s, scale, 128), x, device=device),
        runtime("QuantizeLinear", x, scale, np.uint8(128)),
    )


def test_indices_in_a_stream_stay_within_the_axis(device):
    indices = np.array([0, -1, 7, 8, -9, 2**40, -(2**40), 2**32 + 1])
    same(apply(lambda s: nn.gather(ROW, s), indices, device=device), ROW[[0, 7, 7, 7, 0, 7, 0, 7]])


OLD_FORMS = [
    ("Clip", 7, [], {"min": -1.0}),
    ("Pad", 7, [], {"pads": [0, 1, -1, 2, 0, 0, 3, -2], "value": 1.5}),
    ("Slice", 9, [], {"starts": [1, -3], "ends": [1000, -1], "axes": [1, 3]}),
    ("Slice", 13, [[-99, -1], [-99, 2**63 - 1], [2, 3], [-1, -2]], {}),
    ("Softmax", 11, [], {}),
    ("Hardmax", 11, [], {"axis": 2}),
    ("ReduceSum", 11, [], {"axes": [3, 1]}),
    ("Upsample", 7, [], {"scales": [1.0, 1.0, 2.0, 1.5], "mode": "linear"}),
    ("Upsample", 9, [np.float32([1, 1, 3, 2.3])], {}),
    ("Resize", 10, [np.float32([1, 1, 0.7, 2])], {}),
]


@pytest.mark.parametrize(("operator", "opset", "constants", "attributes"), OLD_FORMS)
def test_forms_of_operators_that_the_backend_cases_lack(operator, opset, constants, attributes, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(
        model_of(operator, X, *constants, opset=opset, **attributes)
    )
    actual = apply(lambda s: n.onnx(path, s)[0], X, device="cpu")
    close(actual, runtime(operator, X, *constants, opset=opset, **attributes))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: nn.add(s, np.ones(5)), r"add \(.*test_layers.*\(2, 4, 6, 8\) and \(5,\) do not broadcast"),
        (lambda s: nn.add(s, nn.cast(s, "int32")), "must have one type; convert one with nn.cast"),
        (lambda s: nn.add(nn.cast(s, "uint8"), 0.5), r"\(0.5\) does not fit uint8"),
        (lambda s: nn.add(s, "1"), "b must be a Stream or an array of numbers"),
        (lambda s: nn.add(1, 2), "at least one of its inputs must be a Stream"),
        (lambda s: nn.exp(nn.cast(s, "uint8")), "it takes floats, not uint8"),
        (lambda s: nn.select(s, 1, 2), "it takes booleans"),
        (lambda s: nn.cast(s, "float64"), "use bool, uint8"),
        (lambda s: nn.leaky_relu(s, slope="steep"), "slope='steep' is not valid"),
        (lambda s: nn.softmax(s, axis=4), "has no axis 4; use -4 to 3"),
        (lambda s: nn.batch_norm(s, ROW, V), r"mean has shape \(8,\); give one number, or 4 for axis 1"),
        (lambda s: nn.batch_norm(s, None, V), "mean must be a Stream or an array of numbers, not None"),
        (lambda s: nn.group_norm(s, 3), "do not make 3 equal groups"),
        (lambda s: nn.quantize(s, 0), "scale must be numbers above 0"),
        (lambda s: nn.quantize(s, 1, 256), r"zero_point \(256\) does not fit uint8"),
        (lambda s: nn.max_pool(s, 7), "does not fit in"),
        (lambda s: nn.max_pool(s, 2, padding=2), "less than the window's size"),
        (lambda s: nn.max_pool(s, 200, padding=199), "it may have 16,384 elements"),
        (lambda s: nn.max_pool(nn.flatten(s), 2), r"shape \(N, C, H, W\)"),
        (lambda s: nn.reduce(s, "median"), "use 'sum'"),
        (lambda s: nn.reduce(s, "sum", axis=(1, -3)), "twice"),
        (lambda s: nn.reshape(s, (5, -1)), r"cannot be reshaped to \(5, -1\)"),
        (lambda s: nn.permute(s, (1, 0)), "each of the 4 axes"),
        (lambda s: nn.slice(s, [0, 1]), "nn.gather takes arrays"),
        (lambda s: nn.slice(s, np.s_[2]), "out of bounds"),
        (lambda s: nn.slice(s, np.s_[2:]), "would be empty"),
        (lambda s: nn.split(s, 3), "does not make 3 equal parts"),
        (lambda s: nn.split(s, [1, 2]), "must add up to 4"),
        (lambda s: nn.concatenate(s), "must be a list"),
        (lambda s: nn.concatenate([s, X[:1]]), "differ only on axis 1"),
        (lambda s: nn.gather(s, [2]), "index 2 is outside axis 0"),
        (lambda s: nn.pad(s, [(1, 2, 3)]), "a number or a pair"),
        (lambda s: nn.resize(s, (10**6, 10**6)), "too large"),
        (lambda s: nn.space_to_depth(s, 4), "height of .* must be a multiple of 4"),
    ],
)
def test_mistakes(build, message):
    with pytest.raises(GraphError, match=message):
        apply(build, X, device="cpu")
