"""Python's numbers keep their precision, sums keep growing, and a NaN has one answer on every device."""

import operator

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import aclflow
from aclflow import Graph, GraphError, Item, Param
from aclflow import nodes as n
from tests.support import apply, finish, noise, same, stream
from tests.support.onnx_support import saved

NOW = 1_700_000_010.25
GRAY = np.arange(256, dtype=np.uint8).reshape(8, 32)
INT32 = np.iinfo(np.int32)
EDGES = np.array([[INT32.min, INT32.min + 1, -(2**24) - 1, -1, 0, 7, 2**24 + 1, INT32.max]], np.int32)


def saturated(values):
    return np.clip(values, INT32.min, INT32.max).astype(np.int32)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (NOW, NOW - 10),
        (1_700_000_010, 1_700_000_000),
        (2**62 + 11, 2**62 + 1),
        (2**24 + 1, 0.5),
        (2**31, -(2**31)),
    ],
)
def test_arithmetic_on_two_numbers_is_pythons(device, a, b):
    def build(x, y):
        streams = [
            n.subtract(x, y),
            n.subtract(x, b),
            n.nn.subtract(x, y),
            n.nn.subtract(x, b),
            n.absdiff(y, x),
        ]
        return [*streams, n.subtract(x, Param(b)), aclflow.kernel(lambda p, q: p - q, dtype="float64")(x, y)]

    assert apply(build, a, b, device=device) == [a - b] * 7


def test_products_and_levels_of_numbers(device):
    def build(x, y):
        return (
            n.multiply(x, x),
            n.nn.multiply(x, x),
            n.multiply(x, 0.5),
            n.threshold(y, 2**60),
            n.threshold(y, y),
        )

    assert apply(build, 100_001, 2**60 + 1, device=device) == [100_001**2, 100_001**2, 50_000.5, 255, 0]


def test_times_of_frames_and_results_of_map(device):
    frames = n.frames([Item(GRAY, time=NOW + 10 * k) for k in range(3)])
    now = n.map(float, n.time(frames))
    graph = Graph(
        step=n.subtract(now, n.previous(now)),
        age=n.subtract(n.time(frames), Param(NOW)),
        in_layers=n.nn.subtract(now, Param(NOW)),
        late=n.threshold(now, Param(NOW + 15)),
        total=n.accumulate(now),
        mean=n.running_average(now, 0.5),
    )
    results = finish(graph, device, strict=True)[0]
    assert [list(frame.values()) for frame in results] == [
        [0, 0, 0, 0, NOW, NOW],
        [10, 10, 10, 0, 2 * NOW + 10, NOW + 5],
        [10, 20, 20, 255, 3 * NOW + 30, NOW + 12.5],
    ]


def test_a_number_that_no_type_holds_is_refused():
    with pytest.raises(GraphError, match="65 bits, which neither int64 nor float64 holds"):
        apply(lambda x: n.add(x, 1), 2**64 + 1, device="cpu")


def test_pictures_that_take_numbers_stay_on_the_device(device):
    faded = aclflow.kernel(lambda p, now, then: p * ((now - then) / 20))
    image, now, then, level = map(n.input, ("image", "now", "then", "level"))
    graph = Graph(
        mask=n.threshold(image, level),
        brighter=n.add(image, n.subtract(now, then)),
        faded=faded(image, now, Param(NOW - 10)),
        scaled=n.nn.multiply(n.to_tensor(image), n.nn.sigmoid(n.nn.subtract(now, then))),
    )
    with graph.run(device, strict=True) as run:
        for seconds, cut in ((10, 99.999_999_999), (-3, 100), (0, 2**40), (1, float("nan"))):
            frame = run.submit(image=GRAY, now=NOW, then=NOW - seconds, level=cut)
            same(frame["mask"], np.uint8(255) * (GRAY.astype(float) > cut))
            same(frame["brighter"], np.clip(GRAY.astype(int) + seconds, 0, 255).astype(np.uint8))
            same(frame["faded"], np.rint(GRAY / 2).astype(np.uint8))
            same(frame["scaled"][0, 0], (GRAY / (1 + np.exp(-seconds))).astype(np.float32), 1e-4)
        assert "moved" not in run.explain()


def test_int32_pixels_beside_large_numbers(device):
    image, number, param = n.input("image"), n.input("number"), Param(0)
    nodes = {n.add: operator.add, n.subtract: operator.sub, n.multiply: operator.mul}
    nodes[n.absdiff] = lambda a, b: abs(a - b)
    streams = [node(image, b) for node in nodes for b in (number, param, 3_000_000_000)]
    graph = Graph(above=n.threshold(image, number), **{f"s{k}": each for k, each in enumerate(streams)})
    with graph.run(device, strict=True) as run:
        for value in (1, 2**24, 2**31 + 5, -(2**31) - 1, 2**40, float(2**24 + 1)):
            run.set({param: value})
            above, *results = run.submit(image=EDGES, number=value).values()
            same(above, np.uint8(255) * (EDGES.astype(float) > value))
            exact = [
                f(EDGES.astype(object), int(b)) for f in nodes.values() for b in (value, value, 3 * 10**9)
            ]
            for result, expected in zip(results, exact, strict=True):
                same(result, saturated(expected))


def test_a_kernel_compares_int32_seconds_with_a_param_exactly(device):
    recent = aclflow.kernel(lambda seen, now: now - seen < 10)
    seen = np.int32([[1_700_000_000, 1_700_000_001]])
    frame = Graph(recent=recent(n.input("seen"), Param(1_700_000_010))).apply(seen=seen, device=device)
    assert frame["recent"].tolist() == [[0, 255]]


def test_a_number_that_does_not_fit_its_tensor_is_refused(device):
    same(apply(n.nn.add, np.int32([1, 2]), 5, device=device), np.int32([6, 7]))
    with pytest.raises(GraphError, match="4294967301 does not fit int32"):
        apply(n.nn.less, np.int32([1, 9]), 2**32 + 5, device=device)


def test_the_l1_magnitude_of_int32_saturates(device):
    result = apply(lambda a, b: n.magnitude(a, b, "l1"), EDGES, EDGES[:, ::-1].copy(), device=device)
    same(result, saturated(abs(EDGES.astype(int)) + abs(EDGES[:, ::-1].astype(int))))


def test_a_param_is_not_compared_with_values():
    param, other = Param(3), Param(3)
    for value in (3, 3.0, np.uint8(3), np.array([3]), [3], (3,)):
        for compare in (operator.eq, operator.ne, lambda a, b: b == a, lambda a, b: a in [b]):
            with pytest.raises(aclflow.Error, match=r"\.value"):
                compare(param, value)
    assert {param: 1, other: 2, 3: 3}[other] == 2
    assert param in [None, "text", other, param]
    assert param != other


def test_sums_keep_growing(device):
    frames = [np.full((2, 32), value, np.float32) for value in (2**26, *[1] * 80)]
    frames[0][0, :2] = np.inf, np.nan
    graph = Graph(sum=n.accumulate(source := n.frames(frames)), squares=n.accumulate_squared(source))
    same(finish(graph, device, strict=True)[0][-1]["sum"], np.sum(frames, 0, float).astype(np.float32))
    frames = [np.full((2, 3), value, np.uint16) for value in (2**13, *[1] * 80)]
    same(stream(n.accumulate_squared, frames, device=device)[-1], np.full((2, 3), 2**26 + 80, np.float32))


@pytest.mark.parametrize(("dtype", "power"), [("uint16", 1), ("int16", 1), ("uint8", 2)])
def test_sums_of_small_integers_are_the_true_sums_rounded_once(device, dtype, power):
    frames = noise((1100, 2, 32), dtype) | np.iinfo(dtype).max // 2 + 1
    frames = list(frames if dtype != "int16" else abs(frames) * np.int16([[1], [-1]]))
    expected = np.cumsum(np.int64(frames) ** power, axis=0)
    assert abs(expected[-1]).min() > 2**24
    node = n.accumulate if power == 1 else n.accumulate_squared
    same(np.array(stream(node, frames, device=device)), np.float32(expected))


def test_a_sum_takes_one_launch(driver):
    assert finish(Graph(sum=n.accumulate(n.frames([GRAY]))), driver)[2].count("accumulate: 1 launch") == 1


@pytest.mark.parametrize("alpha", [5e-6, Param(5e-6)])
def test_an_average_follows_at_a_tiny_rate(device, alpha):
    frames = [np.full((2, 3), value, np.uint8) for value in (200, *[201] * 100)]
    expected = np.full((2, 3), 201 - (1 - 5e-6) ** 100, np.float32)
    same(stream(lambda s: n.running_average(s, alpha), frames, device=device)[-1], expected, 2e-5)


@pytest.mark.parametrize("dtype", ["uint16", "int16"])
def test_large_integrals_do_not_wrap(device, dtype):
    image = noise((500, 301, 3), dtype)
    image[..., 0], image[..., 1] = np.iinfo(dtype).max, np.iinfo(dtype).min
    exact, narrow = image.cumsum(0, np.int64).cumsum(1), np.dtype(dtype.replace("16", "32"))
    wide, wrapped = apply(lambda s: (n.integral(s), n.integral(s, dtype=narrow)), image, device=device)
    same(wide, exact)
    same(wrapped, exact.astype(narrow))


def with_nans(dtype="float32"):
    image = noise((24, 70), dtype)
    image[3, 4], image[20, 69], image[12, 30], image[12, 50] = np.nan, -np.nan, np.inf, -np.inf
    return image


def windows(image, size):
    return sliding_window_view(np.pad(image, size // 2, "edge"), (size, size))


@pytest.mark.parametrize(
    ("node", "pick", "size", "dtype"),
    [
        (n.erode, np.min, 3, "float32"),
        (n.median, np.median, 3, "float32"),
        (n.dilate, np.max, 5, "float16"),
        (n.median, np.median, 17, "float32"),
        (n.median, np.median, 17, "float16"),
        (n.dilate, np.max, 47, "float32"),
    ],
)
def test_a_window_with_a_nan_gives_nan(device, node, pick, size, dtype):
    image = with_nans(dtype)
    same(apply(lambda s: node(s, size), image, device=device), pick(windows(image, size), axis=(2, 3)))


def test_nans_under_a_footprint_and_in_64_bits(device):
    image, cross = with_nans(), np.array([[0, 1, 0], [1, 1, 1], [0, 1, 0]], bool)
    cells = windows(image, 3)[:, :, cross]
    results = apply(lambda s: [f(s, footprint="cross") for f in (n.erode, n.median)], image, device=device)
    same(results[0], cells.min(2))
    same(results[1], np.median(cells, 2))
    wide = image.astype(float)
    same(apply(lambda s: n.median(s, 17), wide, device="cpu"), np.median(windows(wide, 17), axis=(2, 3)))


def test_a_nan_in_kernels_and_layers(device):
    a = with_nans()
    b = a[::-1].copy()
    functions = [
        np.minimum,
        np.maximum,
        lambda p, q: np.clip(p, 0, q),
        lambda p, q: np.where(p != q, 1.0, p * 0),
    ]
    functions += [lambda p, q: np.where(~(p < q), 1.0, q * 0), min, max]
    results = apply(lambda p, q: [aclflow.kernel(f)(p, q) for f in functions], a, b, device=device)
    with np.errstate(invalid="ignore"):
        for result, function in zip(results, functions, strict=True):
            elementwise = np.vectorize(function) if function in (min, max) else function
            same(result, elementwise(a, b).astype(np.float32))

    def layers(p, q):
        pooled = n.nn.max_pool(n.nn.reshape(p, (1, 1, 24, 70)), 2)
        return (
            n.nn.clip(p, 0, q),
            n.nn.minimum(p, q),
            n.nn.reduce(p, "max", axis=1),
            pooled,
            n.cast(p, "uint8"),
        )

    expected = [np.clip(a, 0, b), np.minimum(a, b), a.max(1), a.reshape(1, 1, 12, 2, 35, 2).max((3, 5))]
    expected.append(np.rint(np.nan_to_num(a).clip(0, 255)).astype(np.uint8))
    for result, values in zip(apply(layers, a, b, device=device), expected, strict=True):
        same(result, values)


@pytest.mark.rotated
def test_a_nan_spoils_only_the_sums_that_weigh_it(device):
    image, weights = noise((40, 70), "float32"), noise((13, 13), "float32", 1) / 1e4
    image[20, 30] = np.nan
    result = apply(lambda s: n.convolve(s, weights, border="replicate"), image, device=device)
    same(result, (windows(image, 13) * weights).sum((2, 3)), 1e-2)


def test_every_box_takes_part_in_suppression(device):
    """Thousands of strong boxes lie on one object, and one weak box on another."""
    boxes = np.tile(np.float32([50, 50, 20, 20, 0.9]), (5000, 1))
    boxes[-1] = 200, 200, 20, 20, 0.6
    found = apply(lambda s: n.detections(s, layout="yolov8"), boxes.T[None].copy(), device=device)
    assert found["x"].tolist() == [40, 190]
    corners = np.hstack([boxes[:, :2] - 10, boxes[:, :2] + 10])
    indices, count = apply(n.nn.nms, corners, boxes[:, 4].copy(), device=device)
    assert indices[:count].tolist() == [0, 4999]


def test_int32_is_scaled_into_float64_with_all_its_digits():
    same(apply(lambda s: n.cast(s, "float64", offset=0.5), EDGES, device="cpu"), EDGES + 0.5)


def test_a_number_that_a_models_input_cannot_hold_is_refused(tmp_path, device):
    model = saved("g (int32[2] x, int32 k) => (int32[2] y) { y = Add(x, k) }", tmp_path)
    graph, x = Graph(y=n.onnx(model, n.input("x"), n.input("k"))["y"]), np.int32([1, 2])
    assert graph.apply(x=x, k=5, device=device)["y"].tolist() == [6, 7]
    with pytest.raises(GraphError, match="does not fit int32"):
        graph.apply(x=x, k=2**32 + 5, device=device)
    with pytest.raises(GraphError, match="cannot hold"):
        n.onnx(model, n.input("x"), 2**32 + 5)


@pytest.mark.parametrize(
    ("function", "strict"),
    [
        (lambda a, b: a * b // 65535, True),
        (lambda a, b: (a - b) ** 2 // 65536 - b, True),
        (lambda a, b: np.square(a) % 1000 - 500, True),
        (lambda a, b: np.sqrt(a * b), True),
        (lambda a, b: np.where(a > b, a * a, -b) // 4096, False),
        (lambda a, b: np.minimum(a * b, b - a), False),
        (lambda a, b: (a * a + b * b - 3 * a * b) // 2**20, False),
        (lambda a, b: -(a**3) // 2**30, False),
        (lambda a, b: a << 16 | b, True),
        (lambda a, b: ((a - 32768) * 65536) ** 2, False),
    ],
)
def test_products_of_16_bit_pixels_in_a_kernel_do_not_wrap(device, function, strict):
    a, b = np.meshgrid(*[np.uint16([0, 1, 255, 46341, 60000, 65535])] * 2)
    graph = Graph(y=aclflow.kernel(dtype="float32")(function)(n.input("a"), n.input("b")))
    found = graph.apply(a=a, b=b, device=device, strict=strict)["y"]
    np.testing.assert_allclose(found, function(np.int64(a), np.int64(b)), rtol=1e-6)


def test_a_branch_in_a_kernel_may_give_a_large_product_or_a_negative_number(device):
    signed_square = aclflow.kernel(dtype="float32")(lambda p: p * p if p > 9 else -p)
    found = Graph(y=signed_square(n.input("p"))).apply(p=np.uint16([[5, 60000]]), device=device)
    same(found["y"], np.float32([[-5, 3.6e9]]))


@pytest.mark.parametrize(("dtype", "terms"), [("int16", 4), ("uint16", 2), ("uint8", 40_000)])
def test_sums_of_products_of_narrow_integers_do_not_wrap(device, dtype, terms):
    top = np.iinfo(dtype).max
    row, bias = np.full((1, terms), top, dtype), np.int32([7])

    def build(s):
        planes, filters = n.nn.reshape(s, (1, terms, 1, 1)), row.reshape(1, terms, 1, 1)
        return (
            n.nn.add(n.nn.matmul(s, row.T), 7),
            n.nn.fully_connected(s, row, bias),
            n.nn.convolution(planes, filters, bias),
            n.nn.transposed_convolution(planes, filters.reshape(terms, 1, 1, 1), bias),
        )

    found = Graph(**dict(zip("abcd", build(n.input("s")), strict=True))).apply(s=row, device=device)
    assert [found[name].item() for name in "abcd"] == [terms * top * top + 7] * 4


def test_a_count_scaled_by_a_fraction_keeps_its_fraction(device):
    count = n.count_nonzero(n.input("mask"))
    graph = Graph(
        share=n.multiply(count, 1 / 4),
        scaled=n.multiply(count, Param(0.5)),
        less=n.subtract(count, 0.5),
        whole=n.add(count, 1),
    )
    found = graph.apply(mask=np.uint8([[9, 9, 9, 0]]), device=device, strict=True)
    assert [found[name] for name in ("share", "scaled", "less", "whole")] == [0.75, 1.5, 2.5, 4]
    assert isinstance(found["whole"], int)
