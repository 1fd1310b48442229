import cv2
import numpy as np
import pytest

from aclflow import COORDINATES, DETECTION, KEYPOINT, GraphError, Param
from aclflow import nodes as n
from aclflow.nodes.drawing._fonts import BUILT_IN
from aclflow.nodes.drawing._lettering import render
from tests.support import SIZES, apply, noise, same, stream

INK = (250, 10, 99)


def scattered(count, shape, seed=0, margin=0, dtype=KEYPOINT):
    random, points = np.random.default_rng(seed), np.zeros(count, dtype)
    points["y"], points["x"] = (random.uniform(-margin, side - 1 + margin, count) for side in shape[:2])
    if dtype == KEYPOINT:
        points["tracking_status"] = random.integers(0, 4, count)
    return points


def pixel(point):
    return round(float(point["x"])), round(float(point["y"]))


@pytest.mark.parametrize("dtype", [KEYPOINT, COORDINATES], ids=["keypoints", "coordinates"])
def test_points_equal_opencv_circles(device, dtype):
    radius = Param(0)
    for shape, radius.value, count in zip(
        [*SIZES, (2160, 3840)], (1, 0, 3, 11, 40), (2, 3, 30, 0, 2000), strict=True
    ):
        image, points = noise((*shape, 3)), scattered(count, shape, margin=3, dtype=dtype)
        drawn = apply(
            lambda s, p: n.draw_points(s, p, color=INK, radius=radius), image, points, device=device
        )
        for point in points:
            cv2.circle(image, pixel(point), radius.value, INK, cv2.FILLED)
        assert np.array_equal(drawn, image)


def test_tracks_equal_opencv_lines(device):
    for shape, count in zip([*SIZES, (2160, 3840)], (2, 0, 12, 40, 2000), strict=True):
        image, before, after = noise((*shape, 3)), scattered(count, shape, 1), scattered(count + 2, shape, 2)
        drawn = apply(lambda *s: n.draw_tracks(*s, color=INK), image, before, after, device=device)
        for start, end in zip(before, after, strict=False):
            if end["tracking_status"]:
                cv2.line(image, pixel(start), pixel(end), INK)
                cv2.circle(image, pixel(end), 2, INK, cv2.FILLED)
        assert np.array_equal(drawn, image)


def test_thick_tracks_are_clipped_and_senseless_ones_left_out(device):
    before, after = np.zeros((2, 5), KEYPOINT)
    before[["x", "y"]] = [(-900, 5), (20, 30), (np.nan, 3), (np.inf, 9), (1e6, 20)]
    after[["x", "y"]] = [(900, 5), (20, 90), (np.nan, 3), (-np.inf, 9), (-9, 20)]
    after["tracking_status"] = 1
    image = np.zeros((37, 53, 3), "uint8")
    drawn = apply(lambda *s: n.draw_tracks(*s, color=INK, thickness=3), image, before, after, device=device)
    image[4:7], image[30:, 19:22] = INK, INK
    same(drawn, image)


def plate(words):
    """Pillow's black text on green at `text_scale=2`. A name is drawn whole, and a number digit by digit."""
    pieces = [piece for word in words for piece in (" ", *([word] if word[0].isalpha() else word))][1:]
    coverage = np.pad(np.hstack([render(piece, 18, BUILT_IN) for piece in pieces]), ((0, 0), (4, 4)))
    return np.stack([0 * coverage, 255 - coverage, 0 * coverage], 2)


def test_labels_say_what_was_asked(device):
    fields = [(0, 0.876, -1), (1, 1234.4, 7), (5, -0.5, 2**31 - 1), (-(2**31), np.nan, -1), (2, 0.004, 0)]
    boxes = np.array([(4, 30 * i + 23, 9, 5, *each) for i, each in enumerate(fields)], DETECTION)
    options = [{"labels": True}, {"scores": True}, {"labels": ["car", "Café_2", "猫"], "scores": True}]
    results = apply(
        lambda s, b: [n.draw_boxes(s, b, **each) for each in options],
        np.zeros((151, 311, 3), "uint8"),
        boxes,
        device=device,
    )
    texts = [
        ["0", "#7", "#2147483647", "-2147483648", "#0"],
        ["0.88", "1234", "-0.50", "", "0.00"],
        ["car 0.88", "Café_2 #7 1234", "5 #2147483647 -0.50", "-2147483648", "猫 #0 0.00"],
    ]
    for drawn, labels in zip(results, texts, strict=True):
        for i, text in enumerate(labels):
            expected = np.zeros((23, 311, 3), "uint8")
            if text:
                label = plate(text.split())
                expected[:, 4 : 4 + label.shape[1]] = label
            same(drawn[30 * i : 30 * i + 23], expected)


def test_the_size_of_labels_can_change(device):
    scale, image = Param(1), np.zeros((400, 500, 3), "uint8")
    boxes = np.array([(0, 390, 9, 5, 0, 1, -1)], DETECTION)
    for scale.value in (1, 4, 7, 32):
        changed, fixed = apply(
            lambda s, b: [n.draw_boxes(s, b, labels=["Ж"], text_scale=each) for each in (scale, scale.value)],
            image,
            boxes,
            device=device,
        )
        same(changed, fixed)
        assert changed[:390, 0].any(axis=1).sum() == pytest.approx(11.25 * scale.value, rel=0.07)


def crowd(count, shape):
    random, boxes = np.random.default_rng(3), np.zeros(count, DETECTION)
    for start, extent, side in (("y", "height", shape[0]), ("x", "width", shape[1])):
        boxes[start], boxes[extent] = (
            random.uniform(-9, side, count),
            random.uniform(-2, side / 2 + 20, count),
        )
    boxes["idx_class"], boxes["track_id"] = random.integers(-1, 40, (2, count))
    boxes["score"] = random.uniform(0, 1, count)
    return boxes


@pytest.mark.rotated
def test_overlapping_labels_are_the_same_on_every_device(driver):
    def build(s, boxes):
        return n.draw_boxes(s, boxes, color="track", labels=["car", "bus"], scores=True, text_scale=3)

    for shape, count in zip([*SIZES, (2160, 3840)], (9, 0, 30, 300, 1500), strict=True):
        image, boxes = noise((*shape, 3)), crowd(count, shape)
        assert np.array_equal(*(apply(build, image, boxes, device=each) for each in (driver, "cpu")))


def test_each_class_has_a_colour_and_later_boxes_cover_earlier_ones(device):
    boxes = np.array([(2 * k, 0, 40, 9, k, 1, -1) for k in range(17)], DETECTION)
    image = np.zeros((9, 80, 3), "uint8")
    top = apply(lambda s, b: n.draw_boxes(s, b, color="class"), image, boxes, device=device)[0]
    assert len({tuple(colour) for colour in top[:32:2]}) == 16
    assert (top[32:72] == top[0]).all()


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_mask_agrees_with_opencv(device, dtype):
    opacity = Param(0.5)
    for shape, opacity.value in zip(SIZES, (0.5, 0.0, 1.0, 0.3), strict=True):
        image, mask = noise((*shape, 3), dtype), noise(shape, seed=1) // 100
        drawn = apply(lambda s, m: n.draw_mask(s, m, color=INK, opacity=opacity), image, mask, device=device)
        solid = np.full_like(image, np.multiply(INK, 257 if dtype == "uint16" else 1))
        blend = cv2.addWeighted(image, 1 - opacity.value, solid, opacity.value, 0)
        same(drawn[mask > 0], blend[mask > 0], 1)
        same(drawn[mask == 0], image[mask == 0])


@pytest.mark.parametrize(
    ("format", "channels", "expected"), [("bgr", 3, INK[::-1]), ("rgba", 4, (*INK, 255)), ("gray", 1, (92,))]
)
def test_colours_follow_the_format(format, channels, expected):
    image = np.zeros((2, 2, channels), "uint8")
    [drawn] = stream(
        lambda s: n.draw_points(s, n.map(lambda _: np.zeros(1, COORDINATES), s), color=INK),
        [image],
        format=format,
    )
    assert tuple(drawn.reshape(4, -1)[0]) == expected


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: n.draw_boxes(s, n.blobs(s), color="red"), "'class' or 'track'"),
        (lambda s: n.draw_boxes(s, n.blobs(s), color=(1, 2)), "red, green and blue"),
        (lambda s: n.draw_boxes(s, n.blobs(s), labels="car"), "list of class names"),
        (lambda s: n.draw_points(s, n.blobs(s)), "KEYPOINT or COORDINATES"),
        (lambda s: n.draw_mask(n.convert(n.convert(s, "rgb"), "hsv"), s), "gray or RGB"),
        (lambda s: n.draw_mask(s, s, opacity=2), "from 0 to 1"),
        (lambda s: n.draw_mask(s, n.crop(s, x=0, y=0, width=2, height=2)), "one size"),
    ],
)
def test_wrong_arguments_say_what_is_valid(build, message):
    with pytest.raises(GraphError, match=message):
        apply(build, noise((5, 7)), device="cpu")
