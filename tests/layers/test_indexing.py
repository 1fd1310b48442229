"""Gathers, scatters, running sums, einsum, unpooling, ROI pooling and suppression with a limit."""

import cv2
import numpy as np
import pytest

from aclflow import DeviceError, Graph, GraphError
from aclflow import nodes as n
from aclflow.nodes import nn
from tests.support import apply, finish_in_batches, on, same
from tests.support.onnx_support import by_operator, saved

ONNX_REDUCTIONS = {"replace": "none", "sum": "add", "product": "mul", "max": "max", "min": "min"}


@pytest.fixture
def random():
    return np.random.default_rng(3)


def floats(random, *shape):
    return random.uniform(-1, 1, shape).astype(np.float32)


def corners(random, *shape, reach=40):
    starts = random.uniform(0, reach, (*shape, 2))
    return np.concatenate([starts, starts + random.uniform(2, 20, (*shape, 2))], -1).astype(np.float32)


def test_gather_nd(random, device):
    x, indices = floats(random, 2, 5, 6, 3), random.integers(-5, 5, (2, 4, 2))
    whole, batched, clamped = apply(
        lambda s, at, far: [
            nn.gather_nd(s, indices % 2),
            nn.gather_nd(s, at, batch_axes=1),
            nn.gather_nd(s, far),
        ],
        *(x, indices, np.int64([[1 << 40, -9]])),
        device=device,
    )
    same(whole, by_operator("GatherND", x, indices % 2)[0])
    same(batched, by_operator("GatherND", x, indices, batch_dims=1)[0])
    same(clamped, x[1:, 0])


def test_scatters_with_repeated_indices_agree_with_onnx_runtime(random, device):
    x, updates = floats(random, 4, 6, 3), floats(random, 3, 70, 2)
    indices, places, rows = (
        random.integers(-6, 6, updates.shape),
        random.integers(-4, 4, (90, 2)),
        floats(random, 90, 3),
    )

    def build(s, indices, updates, places, rows):
        return [
            each
            for way in ONNX_REDUCTIONS
            for each in (
                nn.scatter(s, indices, updates, axis=1, reduction=way),
                nn.scatter_nd(s, places, rows, reduction=way),
            )
        ]

    results = iter(apply(build, x, indices, updates, places, rows, device=device))
    for way in ONNX_REDUCTIONS.values():
        same(
            next(results), by_operator("ScatterElements", x, indices, updates, axis=1, reduction=way)[0], 1e-6
        )
        same(next(results), by_operator("ScatterND", x, places, rows, reduction=way)[0], 1e-6)


def test_a_scatter_of_many_updates_to_few_places(random, device):
    """One place gets more updates than llvmpipe lets a work-item loop over."""
    indices = np.where(random.random(100_003) < 0.8, 7, random.integers(-5, 1005, 100_003)).astype(np.int32)
    updates, start = random.integers(-99, 99, len(indices), np.int32), np.arange(1000, dtype=np.int32)
    less, last = apply(
        lambda *two: [nn.scatter(start, *two, reduction="subtract"), nn.scatter(start, *two)],
        *(indices, updates),
        device=device,
    )
    inside = indices < 1000
    same(less, np.int32(start - np.bincount(indices[inside] % 1000, updates[inside], 1000)))
    for place, update in zip(indices[inside].tolist(), updates[inside].tolist(), strict=True):
        start[place] = update
    same(last, start)


@on("cpu")
@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint32", "int64", "float16"])
def test_scatters_in_other_types(dtype, random, device):
    top = {"bool": 2, "uint8": 256, "uint32": 1 << 32}.get(dtype, 100)
    x, updates = (random.integers(0, top, size).astype(dtype) for size in (9, 20))
    indices, ufuncs = random.integers(0, 8, 20), {"sum": np.add, "max": np.maximum, "min": np.minimum}
    results = apply(
        lambda *three: [nn.scatter(*three, reduction=way) for way in ufuncs],
        x,
        indices,
        updates,
        device=device,
    )
    for result, ufunc in zip(results, ufuncs.values(), strict=True):
        ufunc.at(expected := x.copy(), indices, updates)
        same(result, expected)


@pytest.mark.parametrize("shape", [(3, 128, 2), (1, 129, 1), (2, 20_000, 3)])
def test_cumsum(shape, random, device):
    x = random.integers(-999, 999, shape, np.int32)
    plain, backward, real = apply(
        lambda s: [
            nn.cumsum(s, axis=1),
            nn.cumsum(s, axis=-2, exclusive=True, reverse=True),
            nn.cumsum(nn.cast(s, "float32"), axis=1),
        ],
        x,
        device=device,
    )
    same(plain, x.cumsum(1, np.int32))
    same(backward, x.sum(1, np.int32, keepdims=True) - plain)
    same(real, plain.astype(np.float32))


def test_sums_beyond_32_bits_leave_the_device(driver):
    x = np.full(5, 1 << 30)
    for build, expected in [
        (nn.cumsum, x.cumsum()),
        (lambda s: nn.scatter(s, [0] * 5, s, reduction="sum"), x * [6, 1, 1, 1, 1]),
    ]:
        graph = Graph(y=build(n.input("x")))
        same(graph.apply(x=x, device=driver)["y"], expected)
        same(graph.apply(x=x >> 20, device=driver, strict=True)["y"], expected >> 20)
        with pytest.raises(DeviceError, match="int64"):
            graph.apply(x=x, device=driver, strict=True)


@pytest.mark.parametrize("step", ["CumSum(x, axis)", 'ScatterElements<reduction = "add">(x, at, x)'])
def test_a_sum_that_overflows_float16_is_an_error(step, device, tmp_path):
    path = saved(
        f"m (float[3] x) => (float[3] y) <int64 axis = {{0}}, int64[3] at = {{0, 0, 1}}> {{ y = {step} }}",
        tmp_path,
    )
    with pytest.raises(GraphError, match="65,504"):
        apply(lambda s: n.onnx(path, s, float16=True)[0], np.float32([3e4, 3e4, 3e4]), device=device)


EQUATIONS = {
    "bij,bjk->bik": [(2, 3, 4), (2, 4, 5)],
    "bqc,bchw->bqhw": [(1, 3, 4), (1, 4, 5, 2)],
    "...ij,...kj": [(3, 1, 2, 4), (5, 6, 4)],
    "iij,j->ji": [(3, 3, 4), (4,)],
    "ii": [(4, 4)],
    "Ba,c": [(2, 3), (4,)],
    "ab,bc,cd,de->ea": [(2, 5), (5, 3), (3, 6), (6, 2)],
    "ij,ij,ij->j": [(3, 4), (1, 4), (3, 1)],
    "i...j,jk->k...": [(2, 3, 4, 5), (5, 2)],
    ",ij->ji": [(), (2, 3)],
}


@on("cpu")
@pytest.mark.parametrize("dtype", ["float32", "int32", "int8"])
def test_einsum(dtype, random, device):
    for equation, shapes in EQUATIONS.items():
        *others, last = (random.integers(-9, 9, shape).astype(dtype) for shape in shapes)
        result = apply(lambda s, e=equation, o=others: nn.einsum(e, *o, s), last, device=device)
        expected = np.einsum(equation, *others, last)
        same(np.asarray(result, None if expected.ndim else dtype), expected)


def test_one_hot(device):
    first, last = apply(
        lambda s: [nn.one_hot(s, 3, axis=0, dtype="uint8"), nn.one_hot(s, 3)],
        np.int64([[0, 2, -1], [3, -4, 1 << 32]]),
        device=device,
    )
    same(last, np.eye(4, 3, dtype=np.float32)[[[0, 2, 2], [3, 3, 3]]])
    same(first, last.transpose(2, 0, 1).astype(np.uint8))


def test_unpooling_puts_each_maximum_back(random, device):
    x, window = floats(random, 2, 3, 7, 9), {"size": 3, "stride": 2, "padding": 1}
    result = apply(
        lambda s: nn.max_unpool(nn.max_pool(s, **window), nn.max_pool_indices(s, **window), (7, 9)),
        x,
        device=device,
    )
    attributes = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    same(
        result, by_operator("MaxUnpool", *by_operator("MaxPool", x, outputs=2, **attributes), **attributes)[0]
    )


def test_roi_pooling_agrees_with_onnx_runtime(random, device, tmp_path):
    x, boxes = floats(random, 2, 3, 17, 21), np.round(corners(random, 2, 30, reach=55) - 10)
    boxes[:, 0] = boxes[:, 0, ::-1]
    regions = np.hstack([np.float32([0, 1]).repeat(30)[:, None], boxes.reshape(-1, 4)])
    path = saved(
        """m (float[2, 3, 17, 21] x, float[60, 5] r) => (float[60, 3, 3, 7] y)
        { y = MaxRoiPool<pooled_shape = [3, 7], spatial_scale = 0.5>(x, r) }""",
        tmp_path,
    )
    results = apply(
        lambda s, b, r: [nn.roi_pool(s, b, width=7, height=3, scale=0.5), n.onnx(path, s, r)[0]],
        *(x, boxes, regions),
        device=device,
    )
    for result in results:
        same(result, by_operator("MaxRoiPool", x, regions, pooled_shape=[3, 7], spatial_scale=0.5)[0])


def by_opencv(boxes, scores, method):
    """The indices and the final scores of one class's survivors."""
    rectangles = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]).astype(int).tolist()
    if method == "hard":
        kept = cv2.dnn.NMSBoxes(rectangles, scores, 0.2, 0.3)
        return kept, scores[kept]
    way = getattr(cv2.dnn, f"SOFT_NMSMETHOD_SOFTNMS_{method.upper()}")
    return cv2.dnn.softNMSBoxes(rectangles, scores, 0.2, 0.3, sigma=0.5, method=way)[::-1]


@pytest.mark.parametrize(("method", "sets"), [("hard", 4), ("linear", 1), ("gaussian", 4)])
def test_box_nms_limit_agrees_with_opencv(method, sets, random, device):
    boxes, scores = np.round(corners(random, 2, 60, sets, reach=25)), random.random((2, 60, 4), np.float32)
    scores[1] *= 0.22  # Fewer survive here than there is room for.
    found = apply(
        lambda *two: nn.box_nms_limit(*two, threshold=0.2, min_score=0.2, method=method, capacity=50),
        *(boxes.reshape(2, 60, -1), scores),
        device=device,
    )
    assert found[3][0] == 50 > found[3][1] > 0
    for item, (places, strengths, classes, count) in enumerate(zip(*found, strict=True)):
        rows = [
            (score, kind, *boxes[item, index, kind % sets])
            for kind in (1, 2, 3)
            for index, score in zip(
                *by_opencv(boxes[item, :, kind % sets], scores[item, :, kind], method), strict=True
            )
        ]
        rows = sorted(rows, reverse=True)[:50]
        assert count == len(rows)
        expected = np.array(rows + [(0, -1, 0, 0, 0, 0)] * (50 - count))
        same(np.column_stack([strengths, classes, places]), expected, 1e-5)


def test_frames_in_a_batch_stay_apart(random, device):
    frames = [random.integers(0, 9, 700, np.int32) for _ in range(7)]
    s = n.frames(frames)
    graph = Graph(
        counts=nn.scatter(np.zeros(9), s, s, reduction="sum"), last=nn.scatter(np.zeros(9), s, nn.cumsum(s))
    )
    for x, frame in zip(frames, finish_in_batches(graph, device, strict=True)[0], strict=True):
        assert frame["counts"].tolist() == np.bincount(x, x).tolist()
        assert frame["last"].tolist() == [x.cumsum()[x == k][-1] for k in range(9)]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: nn.gather_nd(s, [[0, 3]]), "index 3 is outside axis 1"),
        (lambda s: nn.gather_nd(s, [[0, 0, 0]]), "an index for 1 to 2 axes"),
        (lambda s: nn.scatter_nd(s, [[0]], [1, 2]), r"the updates must be \(1, 3\)"),
        (lambda s: nn.scatter(s, [[0] * 4], 1), "fits within"),
        (lambda s: nn.scatter(s, [[0]], 1, reduction="add"), "'sum'"),
        (lambda s: nn.einsum("ijk", s), "a letter for each axis"),
        (lambda s: nn.einsum("ij,jk", s, s), "'j' has both the lengths 3 and 2"),
        (lambda s: nn.einsum("ij->ik", s), "only letters of the operands"),
        (lambda s: nn.einsum(s, "ij"), "the equation comes first"),
        (lambda s: nn.one_hot(s, 3), "it takes integers"),
        (lambda s: nn.max_unpool(s, [0], (4, 4)), "a length for each axis"),
        (lambda s: nn.box_nms_limit(s, s), r"\(N, boxes"),
    ],
)
def test_mistakes_are_explained(build, message):
    with pytest.raises(GraphError, match=message):
        apply(build, np.ones((2, 3), np.float32), device="cpu")
