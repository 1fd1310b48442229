import cv2
import numpy as np
import pytest

from aclflow import KEYPOINT, Graph, GraphError, Param
from aclflow import nodes as n
from tests.support import SIZES, apply, noise

ALL = 1 << 18
BLOTCHES = (
    cv2.resize(noise((40, 50)), (409, 307), interpolation=cv2.INTER_CUBIC) // 2 + noise((307, 409)) // 8
)


def listed(points):
    assert points.dtype == KEYPOINT
    assert (points["tracking_status"] == 1).all()
    return points[["y", "x", "strength"]].tolist()


def opencv_fast(image, threshold, suppress=True):
    found = cv2.FastFeatureDetector_create(threshold, suppress).detect(np.ascontiguousarray(image))
    return sorted((point.pt[1], point.pt[0], point.response) for point in found)


def opencv_harris(image, quality=0.01, min_distance=5, block_size=3, gradient_size=3, k=0.04, capacity=0):
    sizes = {"blockSize": block_size, "gradientSize": gradient_size}
    found = cv2.goodFeaturesToTrack(
        image, capacity, quality, min_distance, mask=None, **sizes, useHarrisDetector=True, k=k
    )
    return set() if found is None else {(y, x) for x, y in found.reshape(-1, 2).tolist()}


def places(points):
    return [point[:2] for point in listed(points)]


def strongest(corners, capacity):
    return sorted(sorted(corners, key=lambda corner: -corner[2])[:capacity])


def checkerboard(height, width, side):
    rows, columns = np.indices((height, width)) // side
    return ((rows + columns) % 2 * 255).astype(np.uint8)


def test_fast_equals_opencv(device):
    threshold = Param(0)
    image = n.input("image")
    graph = Graph(
        peaks=n.fast_corners(image, threshold, capacity=ALL),
        every=n.fast_corners(image, threshold, suppress=False, capacity=ALL),
    )
    images = [*map(noise, [*SIZES, (7, 7)]), noise((40, 64)) // 64, np.full((20, 40), 9, np.uint8)]
    for picture in (*images, BLOTCHES, BLOTCHES[::-2, 1::3]):
        for threshold.value in (0, 20, 255):
            frame = graph.apply(image=picture, device=device, strict=True)
            peaks = opencv_fast(picture, threshold.value)
            assert listed(frame["peaks"]) == peaks
            assert places(frame["every"]) == [c[:2] for c in opencv_fast(picture, threshold.value, False)]
            assert set(peaks) <= set(listed(frame["every"]))


@pytest.mark.parametrize("size", [(70, 264), (2160, 3840)])
def test_fast_keeps_the_strongest_and_counts_all(device, size):
    image = noise(size) // 8 * 8  # coarse levels make ties

    def build(s):
        corners = n.fast_corners(s, Param(40), capacity=100)
        return corners, n.count(corners)

    corners, count = apply(build, image, device=device)
    expected = opencv_fast(image, 40)
    assert count == len(expected) > 100
    assert listed(corners) == strongest(expected, 100)


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        (np.uint8, {}),
        (np.float32, {"block_size": 5, "gradient_size": 7}),
    ],
)
def test_harris_equals_opencv(device, dtype, sizes):
    params = {"quality": Param(0.01), "min_distance": Param(5.0), "k": Param(0.04)}
    graph = Graph(corners=n.harris_corners(n.input("image"), **params, **sizes, capacity=ALL))
    awkward = [] if sizes else [*map(noise, SIZES), np.full((20, 40), 9, np.uint8)]
    for image in (*awkward, BLOTCHES):
        image = image.astype(dtype)
        for values in ((0.01, 5.0, 0.04), (0.001, 0.0, 0.06), (0.0001, 37.5, 0.04)):
            settings = dict(zip(params, values, strict=True))
            for name, value in settings.items():
                params[name].value = value
            corners = graph.apply(image=image, device=device, strict=True)["corners"]
            assert places(corners) == sorted(opencv_harris(image, **settings, **sizes))
            response = cv2.cornerHarris(
                image, sizes.get("block_size", 3), sizes.get("gradient_size", 3), settings["k"]
            )
            expected = response[corners["y"].astype(int), corners["x"].astype(int)]
            assert np.abs(corners["strength"] - expected).max(initial=0) <= 1e-5 * abs(response.max())


@pytest.mark.rotated
def test_harris_keeps_the_strongest_of_a_4k_picture(device):
    image = cv2.GaussianBlur(noise((2160, 3840)), (5, 5), 0)

    def build(s):
        corners = n.harris_corners(s, min_distance=10, k=Param(0.04), capacity=500)
        return corners, n.count(corners)

    corners, count = apply(build, image, device=device)
    assert places(corners) == sorted(opencv_harris(image, min_distance=10, capacity=500))
    assert count == pytest.approx(len(opencv_harris(image, min_distance=10)), rel=1e-3)


def test_harris_spaces_out_a_pattern_of_equal_corners(device):
    """Each corner's fate hangs on the next one's, right across the picture."""

    def build(s):
        return [n.harris_corners(s, min_distance=each, k=Param(0.04), capacity=ALL) for each in (0, 12)]

    every, spaced = apply(build, checkerboard(480, 640, 8), device=device)
    assert len(set(every["strength"])) == 1
    expected = np.empty((0, 2))
    for place in reversed(places(every)):
        if (((expected - place) ** 2).sum(1) >= 12**2).all():
            expected = np.vstack([place, expected])
    assert np.array_equal(places(spaced), expected)


@pytest.mark.parametrize(
    ("build", "image", "message"),
    [
        (n.fast_corners, noise((9, 9), np.uint16), "takes uint8, not uint16"),
        (n.harris_corners, noise((9, 9, 3)), "one channel"),
        (lambda s: n.fast_corners(s, -1), None, "threshold=-1 .* from 0 to 255"),
        (lambda s: n.fast_corners(s, capacity=Param(5)), None, "cannot be a Param"),
        (lambda s: n.harris_corners(s, quality=2), None, "quality=2 .* from 0 to 1"),
        (lambda s: n.harris_corners(s, gradient_size=4), None, "gradient_size=4 .* odd"),
    ],
)
def test_wrong_arguments(build, image, message):
    with pytest.raises(GraphError, match=message):
        apply(build, image, device="cpu")
