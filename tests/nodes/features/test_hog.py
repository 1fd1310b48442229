"""HOG against OpenCV's, and against the formulas where OpenCV has no counterpart."""

from unittest import mock

import cv2
import numpy as np
import pytest

from aclflow import DETECTION, Graph, GraphError, Param
from aclflow import nodes as n
from aclflow.compiler.render import step as render
from tests.support import CV_BORDERS, SIZES, apply, noise, on, same
from tests.support.environment import missing

# Nothing here is square, and blocks overlap by other than a cell.
ODD = {"window": (24, 18), "block": (12, 8), "block_stride": (6, 5), "cell": (4, 4), "bins": 7}
ODD |= {"signed": True, "gamma": False, "sigma": 3.0}
EVERY_WINDOW = {"threshold": -1e9, "max_overlap": 1, "capacity": 1 << 14}


def model(seed=0, **settings):
    size = n.HogModel(**settings).descriptor_size
    return n.HogModel(np.random.default_rng(seed).normal(0, 0.05, size + 1), **settings)


def texture(shape, seed=0):
    return cv2.GaussianBlur(noise(shape, seed=seed), (3, 3), 0)


@pytest.fixture(scope="module")
def hog():
    if not hasattr(cv2, "HOGDescriptor"):
        missing("this OpenCV has no HOG; install opencv-contrib-python-headless")
    return cv2.HOGDescriptor


def in_opencv(hog, ours):
    names = "window", "block", "block_stride", "cell"
    sizes = [np.broadcast_to(getattr(ours, name), 2).tolist() for name in names]
    theirs = hog(*sizes, ours.bins, 1, ours.sigma or -1, 0, ours.clip, ours.gamma, 64, ours.signed)
    if ours.weights is not None:
        theirs.setSVMDetector(ours.weights)
    return theirs


def boxes_of(records):
    return [tuple(record)[:4] for record in records.tolist()]


def same_windows(found, boxes, scores, tolerance=0.005):
    expected = sorted(zip(map(tuple, np.asarray(boxes).tolist()), np.ravel(scores), strict=True))
    actual = sorted(zip(boxes_of(found), found["score"], strict=True))
    assert expected
    assert [box for box, _ in actual] == [box for box, _ in expected]
    np.testing.assert_allclose([s for _, s in actual], [s for _, s in expected], rtol=0, atol=tolerance)


def gradient_formula(image, gamma=True, border="reflect", value=0):
    padded = cv2.copyMakeBorder(image, 1, 1, 1, 1, CV_BORDERS[border], value=(value,) * 4)
    levels = np.atleast_3d(padded).astype(np.float32)[..., :3]
    levels = np.sqrt(levels) if gamma else levels
    dx, dy = levels[1:-1, 2:] - levels[1:-1, :-2], levels[2:, 1:-1] - levels[:-2, 1:-1]
    steepest = np.argmax(dx * dx + dy * dy, 2, keepdims=True)
    dx, dy = (np.take_along_axis(each, steepest, 2)[..., 0] for each in (dx, dy))
    return np.hypot(dx, dy), np.degrees(np.arctan2(dy, dx)) % 360


def same_gradient(actual, expected, turn):
    same(actual[0], expected[0], 1e-4)
    assert 0 <= actual[1].min() <= actual[1].max() < turn
    assert abs((actual[1] - expected[1] + turn / 2) % turn - turn / 2).max() < 0.01


def raw_block(magnitude, phase):
    """The histograms of a 16x16 block at the default settings, a vote at a time."""
    block = np.zeros((2, 2, 9))
    for y, x, cell_y, cell_x in np.ndindex(16, 16, 2, 2):
        share = max(0, 1 - abs(y - 3.5 - 8 * cell_y) / 8) * max(0, 1 - abs(x - 3.5 - 8 * cell_x) / 8)
        vote = magnitude[y, x] * share * np.exp(-((y - 8) ** 2 + (x - 8) ** 2) / 32)
        lower, rest = divmod(phase[y, x] / 20 - 0.5, 1)
        block[cell_x, cell_y, int(lower) % 9] += vote * (1 - rest)
        block[cell_x, cell_y, int(lower + 1) % 9] += vote * rest
    return block.ravel()


def survivors(records, max_overlap, min_distance):
    def clash(a, b):
        width = min(a[0] + a[2], b[0] + b[2]) - max(a[0], b[0])
        common = max(0, width) * max(0, min(a[1] + a[3], b[1] + b[3]) - max(a[1], b[1]))
        apart = abs(complex(a[0] - b[0] + (a[2] - b[2]) / 2, a[1] - b[1] + (a[3] - b[3]) / 2))
        overlap = common / (a[2] * a[3] + b[2] * b[3] - common)
        return a[4] == b[4] and (overlap > max_overlap or apart < min_distance)

    boxes, kept = records.tolist(), []
    for number in np.argsort(-records["score"], kind="stable"):
        if not any(clash(boxes[other], boxes[number]) for other in kept):
            kept.append(number)
    return records[sorted(kept)]


def strongest(records, count):
    return records[np.sort(np.argsort(-records["score"], kind="stable")[:count])]


@pytest.mark.parametrize("size", SIZES)
def test_gradient_of_gray(device, size):
    image = noise(size)
    results = apply(
        lambda s: (*n.hog_gradient(s), *n.hog_gradient(s, signed=True, border="constant", value=9)),
        image,
        device=device,
    )
    same_gradient(results[:2], gradient_formula(image), 180)
    same_gradient(results[2:], gradient_formula(image, border="constant", value=9), 360)


@pytest.mark.parametrize(("format", "blue_first"), [("rgb", [2, 1, 0]), ("bgra", [0, 1, 2])])
def test_gradient_takes_the_steepest_colour_and_blue_in_a_tie(device, format, blue_first):
    image = noise((37, 53, len(format))) // 64
    options = {"gamma": False, "border": "replicate"}
    actual = apply(lambda s: n.hog_gradient(s, signed=True, **options), image, device=device, format=format)
    same_gradient(actual, gradient_formula(image[..., blue_first].copy(), **options), 360)


@pytest.mark.parametrize(("shape", "settings"), [((139, 277), {}), ((128, 64, 3), {}), ((37, 131), ODD)])
def test_descriptor_equals_opencv(device, hog, shape, settings):
    image, ours = texture(shape), n.HogModel(**settings)
    blocks = apply(
        lambda s: n.hog_descriptor(s, ours), image, device=device, format="bgr" if shape[2:] else None
    )
    window = (3, 3) if settings else (15, 7)
    windows = np.lib.stride_tricks.sliding_window_view(blocks, window, (0, 1)).transpose(0, 1, 4, 3, 2)
    expected = in_opencv(hog, ours).compute(image, np.broadcast_to(ours.block_stride, 2).tolist())
    assert windows[0, 0].size == ours.descriptor_size
    same(windows.ravel(), expected.ravel(), 0.001)


def test_each_norm_follows_its_formula(device):
    image = texture((31, 29))
    image[:, 16:] //= 32
    models = [n.HogModel(norm=norm, clip=0.3) for norm in ("l1", "l2", "l2hys")]
    results = apply(lambda s: [n.hog_descriptor(s, each) for each in models], image, device=device)
    assert results[0].shape == (2, 2, 36)
    for row, column in np.ndindex(2, 2):
        raw = raw_block(*(each[8 * row :, 8 * column :] for each in gradient_formula(image)))
        l2 = raw / (np.linalg.norm(raw) + 3.6)
        clipped = np.minimum(l2, 0.3)
        expected = np.float32([raw / (raw.sum() + 3.6), l2, clipped / (np.linalg.norm(clipped) + 0.001)])
        same(np.stack(results)[:, row, column], expected, 1e-4)


@pytest.mark.parametrize(
    ("shape", "settings", "step"),
    [((181, 349), {}, 1.05), ((53, 89), {**ODD, "window_stride": (4, 10)}, 1.31)],
)
def test_every_window_of_every_scale_equals_opencv(device, hog, shape, settings, step):
    image, ours = texture(shape), model(**settings)
    found = apply(lambda s: n.hog_detect(s, ours, scale_step=step, **EVERY_WINDOW), image, device=device)
    stride = ours.window_stride or (8, 8)
    same_windows(
        found, *in_opencv(hog, ours).detectMultiScale(image, -1e9, stride, scale=step, groupThreshold=0)
    )
    assert found.dtype == DETECTION
    assert (found["track_id"] == -1).all()


@on("cpu", "cl")
def test_opencvs_weights_find_a_person(device, hog, data):
    video = cv2.VideoCapture(str(data / "video" / "one-by-one-person-detection.mp4"))
    video.set(cv2.CAP_PROP_POS_FRAMES, 330)
    image, weights = video.read()[1], hog.getDefaultPeopleDetector()
    windows, people = apply(
        lambda s: (n.hog_detect(s, weights, max_overlap=1), n.hog_detect(s, weights, threshold=0.5)),
        image,
        device=device,
        format="bgr",
    )
    same_windows(windows, *in_opencv(hog, n.HogModel(weights)).detectMultiScale(image, groupThreshold=0))
    [(left, top, width, height)] = boxes_of(people)
    # Model-labelled: the man spans columns 380 to 542 and rows 3 to 383.
    assert 330 < left <= 380 < 542 <= left + width < 590
    assert top <= 3 < 383 <= top + height


@pytest.mark.rotated
def test_a_list_of_models_gives_what_each_gives_alone(device):
    models = [model(1), model(2, **ODD, window_stride=(4, 10)), model(3).weights, model(4, window=(64, 256))]
    options = {"scale_step": 1.2, **EVERY_WINDOW}
    together, *alone = apply(
        lambda s: [n.hog_detect(s, each, **options) for each in (models, *models)],
        texture((163, 101)),
        device=device,
    )
    assert [len(each) > 0 for each in alone] == [True, True, True, False]
    for number, expected in enumerate(alone):
        expected["idx_class"] = number
        assert together[together["idx_class"] == number].tolist() == expected.tolist()


@pytest.mark.parametrize(("max_overlap", "min_distance"), [(0.25, 0), (1, 16), (0.625, 11.5), (0, 0)])
def test_suppression_is_greedy_within_each_class(device, max_overlap, min_distance):
    models, options = [model(1), model(2)], {"threshold": -1e9, "scale_step": 1.2}
    limits = {"max_overlap": max_overlap, "min_distance": min_distance}

    def build(s):
        few = n.hog_detect(s, models, capacity=3, **options, **limits)
        every = n.hog_detect(s, models, **options | EVERY_WINDOW)
        return every, n.hog_detect(s, models, **options, **limits), few, n.count(few)

    every, left, few, total = apply(build, texture((211, 307)), device=device)
    expected = survivors(every, max_overlap, min_distance)
    assert 3 < len(expected) < len(every)
    assert left.tolist() == expected.tolist()
    assert (few.tolist(), total) == (strongest(expected, 3).tolist(), len(expected))


def test_past_capacity_the_strongest_are_kept_whatever_their_sign(device):
    ours, image = model(), texture((181, 349))
    every = apply(lambda s: n.hog_detect(s, ours, **EVERY_WINDOW), image, device=device)
    centred = np.append(ours.weights[:-1], ours.weights[-1] - np.sort(every["score"])[-20])

    def build(s):
        few = n.hog_detect(s, centred, **EVERY_WINDOW | {"capacity": 50})
        return n.hog_detect(s, centred, **EVERY_WINDOW), few, n.count(few)

    every, few, total = apply(build, image, device=device)
    assert few["score"].min() < 0 < few["score"].max()
    assert (few.tolist(), total) == (strongest(every, 50).tolist(), len(every))


def test_a_flat_image_scores_the_bias_and_ties_go_in_raster_order(device):
    weights = np.append(np.ones(3780), 0.5)

    def build(s):
        tied = n.hog_detect(s, weights, threshold=0.5, max_overlap=1, capacity=3)
        no_bias = n.hog_detect(s, [1] * 3780, max_overlap=0)
        return n.hog_descriptor(s), tied, no_bias, n.hog_detect(s, weights, threshold=0.51)

    blocks, tied, no_bias, none = apply(build, np.full((140, 131), 77, np.uint8), device=device)
    assert not blocks.any()
    assert tied.tolist() == [(x, 0, 64, 128, 0, 0.5, -1) for x in (0, 8, 16)]
    assert no_bias.tolist() == [(x, 0, 64, 128, 0, 0, -1) for x in (0, 64)]
    assert len(none) == 0


@pytest.mark.parametrize(("size", "count"), [((1, 1), 0), ((127, 200), 0), ((200, 63), 0), ((128, 64), 1)])
def test_only_windows_that_fit_are_tried(device, size, count):
    def build(s):
        found = n.hog_detect(s, model(), threshold=-1e9)
        return found, n.count(found)

    found, total = apply(build, noise(size), device=device)
    assert (found.dtype, len(found), total) == (DETECTION, count, count)


def test_threshold_overlap_and_weights_may_be_params(device):
    threshold, overlap, weights = Param(-1e9), Param(1), Param(model().weights)
    graph = Graph(found=n.hog_detect(n.input("image"), weights, threshold=threshold, max_overlap=overlap))
    image = texture((149, 131))

    def found():
        return graph.apply(image=image, device=device, strict=True)["found"]

    every = found()
    threshold.value = float(np.sort(every["score"])[-10])
    assert found().tolist() == strongest(every, 10).tolist()
    overlap.value = 0.5
    assert found().tolist() == survivors(strongest(every, 10), 0.5, 0).tolist()
    threshold.value, overlap.value, weights.value = -1e9, 1, -weights.value
    same(found()["score"], -every["score"], 1e-5)
    with pytest.raises(GraphError, match="finite numbers"):
        weights.value = np.full(3781, np.inf)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((2160, 3840), {}),
        ((72, 80), {"window": (64, 64), "block": 64, "cell": 8, "bins": 8}),  # the largest block
        (
            (204, 103),
            {"window": (100, 200), "block": 1, "cell": 1, "block_stride": 1, "bins": 2},
        ),  # most weights
    ],
)
@pytest.mark.rotated
def test_drivers_agree_with_numpy_at_the_limits(driver, shape, settings):
    ours, image = model(**settings), texture(shape)
    options = EVERY_WINDOW | {"scale_step": 4, "capacity": 1 << 18}
    found, expected = (
        apply(lambda s: n.hog_detect(s, ours, **options), image, device=d) for d in (driver, "cpu")
    )
    assert boxes_of(found) == boxes_of(expected) != []
    same(found["score"], expected["score"], 0.001)


@pytest.mark.rotated
def test_every_window_contends(device):
    options = {"threshold": -1e9, "capacity": 5000, "levels": 2}
    contenders, left = apply(
        lambda s: (
            n.hog_detect(s, model(), **options | {"max_overlap": 1}),
            n.hog_detect(s, model(), max_overlap=0.999, **options),
        ),
        texture((541, 601)),
        device=device,
    )
    assert len(left) == 5000
    assert left.tolist() == contenders.tolist()


@pytest.mark.rotated
def test_scales_share_their_kernels(driver):
    with mock.patch.object(render, "_dispatch", wraps=render._dispatch) as dispatch:
        apply(lambda s: n.hog_detect(s, model(), scale_step=1.02), noise((307, 401)), device=driver)
    sources = [render._dispatch(*call.args).source for call in dispatch.mock_calls]
    assert len(set(sources)) < 20 < 150 < len(sources)


def test_a_model_keeps_its_own_copy_of_the_weights():
    weights = np.ones((3781, 1), np.float32)
    ours = n.HogModel(weights)
    weights[:] = 2
    same(ours.weights, np.ones(3781, np.float32))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: n.hog_detect(s, np.zeros(1981)), "1,981 weights .* takes 3,780"),
        (lambda s: n.hog_detect(s, np.zeros((2, 1890))), "one row or column"),
        (lambda s: n.hog_detect(s, "people"), "finite numbers, not 'people'"),
        (lambda s: n.hog_detect(s, n.HogModel()), "has no weights"),
        (lambda s: n.hog_detect(s, []), "has no weights"),
        (lambda s: n.hog_detect(s, model(), scale_step=0.9), "scale_step=0.9 .* at least 1"),
        (lambda s: n.hog_detect(s, model(), max_overlap=2), "from 0 to 1"),
        (lambda s: n.hog_detect(s, model(), levels=Param(3)), "cannot be a Param"),
        (lambda s: n.hog_detect(n.cast(s, "float32"), model()), "takes uint8, not float32"),
        (lambda s: n.hog_descriptor(s, np.zeros(3781)), "must be an n.HogModel"),
        (lambda s: n.hog_descriptor(s), "must hold a block of 16x16"),
        (lambda s: n.HogModel(block=12), "whole cells"),
        (lambda s: n.HogModel(window=(60, 128)), "multiple of block_stride=8"),
        (lambda s: n.HogModel(window=(64, 128, 3)), r"use \(width, height\)"),
        (lambda s: n.HogModel(norm="max"), "'l2hys'"),
        (lambda s: n.HogModel(bins=200), "at most 4,096"),
        (lambda s: model(window=512), "at most 40,000"),
    ],
)
def test_wrong_arguments_say_what_is_valid(build, message):
    with pytest.raises(GraphError, match=message):
        apply(build, noise((15, 40)), device="cpu")
