import cv2
import numpy as np
import pytest

from aclflow import COORDINATES, KEYPOINT, GraphError
from aclflow import nodes as n
from tests.support import SIZES, apply, noise


def keypoints(places, dtype=KEYPOINT):
    points = np.zeros(len(places), dtype)
    points["x"], points["y"] = np.reshape(places, (-1, 2)).T
    return points


def places_of(points):
    return np.stack([points["x"], points["y"]], axis=1).astype(np.float32)


def moved_pair(height, width, dx, dy):
    before = cv2.resize(
        noise((height // 16 + 2, width // 16 + 2)), (width, height), interpolation=cv2.INTER_CUBIC
    )
    before = before // 4 * 3 + cv2.GaussianBlur(noise((height, width)), (5, 5), 0) // 4
    shift = np.array([[1, 0, dx], [0, 1, dy]], float)
    return before, cv2.warpAffine(before, shift, (width, height), borderMode=cv2.BORDER_REFLECT)


def scattered(count, height, width, margin):
    return np.random.default_rng(0).uniform(-margin, (width + margin, height + margin), (count, 2))


def assert_like_opencv(tracked, before, after, points, window=21, levels=4, iterations=30, epsilon=0.01):
    criteria = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, iterations, epsilon
    ends, status, errors = cv2.calcOpticalFlowPyrLK(
        before,
        after,
        places_of(points),
        None,
        winSize=(window, window),
        maxLevel=levels - 1,
        criteria=criteria,
    )
    found = status.ravel() == 1
    close = (abs(places_of(tracked) - ends).max(axis=1) <= 0.02) & (
        abs(tracked["error"] - errors.ravel()) < 0.1
    )
    assert ((tracked["tracking_status"] == found) & (close | ~found)).mean() >= 0.99


@pytest.mark.parametrize(
    "settings", [{}, {"window": 4, "levels": 1, "iterations": 3, "epsilon": 0.1}, {"window": 63, "levels": 2}]
)
def test_equals_opencv_inside_across_and_beyond_the_edges(device, settings):
    for height, width in (*SIZES, (241, 331)):
        before, after = moved_pair(height, width, 1.3, -0.6)
        points = keypoints(scattered(200, height, width, 16))
        tracked = apply(lambda *s: n.optical_flow(*s, **settings), before, after, points, device=device)
        assert_like_opencv(tracked, before, after, points, **settings)


def test_finds_a_known_motion_at_4k(device):
    before, after = moved_pair(2160, 3840, 11.25, -7.5)
    points = keypoints(scattered(300, 2160, 3840, -100), COORDINATES)
    tracked = apply(n.optical_flow, before, after, points, device=device)
    assert tracked["tracking_status"].all()
    assert np.abs(places_of(tracked) - places_of(points) - (11.25, -7.5)).max() < 0.1


@pytest.mark.parametrize("window", [5, 9])
def test_follows_the_openvx_reference_tracks(device, data, window):
    folder = data / "optical-flow"
    before, after = (cv2.imread(str(folder / f"optflow_0{k}.bmp"), cv2.IMREAD_GRAYSCALE) for k in (0, 1))
    reference = np.loadtxt(folder / f"optflow_pyrlk_{window}x{window}.txt")
    points, found = keypoints(reference[:, 2:4]), reference[:, 1] == 1
    tracked = apply(lambda *s: n.optical_flow(*s, window=window), before, after, points, device=device)
    assert_like_opencv(tracked, before, after, points, window)
    close = np.abs(places_of(tracked) - reference[:, 4:]).max(axis=1) < 0.05
    # On up to three of these 78 tracks, OpenCV departs from the reference too.
    assert ((tracked["tracking_status"] != found) | (found & ~close)).sum() <= 3


def test_keeps_the_order_and_fields_of_lost_points(device):
    before, after = moved_pair(241, 331, 2, 0)
    before[:100] = after[:100] = 80
    points = keypoints([(50, 40), (np.nan, 150), (150, 170), (1e30, 150), (150, -np.inf)])
    points["strength"], points["scale"], points["orientation"] = np.arange(15).reshape(3, 5)
    tracked = apply(n.optical_flow, before, after, points, device=device)
    assert tracked["tracking_status"].tolist() == [0, 0, 1, 0, 0]
    kept = ["strength", "scale", "orientation"]
    assert tracked[kept].tolist() == points[kept].tolist()
    assert len(apply(n.optical_flow, before, after, points[:0], device=device)) == 0


def test_tracks_corners_found_on_the_device(device):
    def build(before, after):
        corners = n.fast_corners(before, 5, capacity=50)
        tracked = n.optical_flow(before, after, corners)
        return corners, tracked, n.count(tracked)

    before, after = moved_pair(241, 331, -3, 2)
    corners, tracked, count = apply(build, before, after, device=device)
    assert count == len(tracked) == 50
    assert_like_opencv(tracked, before, after, corners)


def test_wrong_arguments():
    image, points = noise((30, 30)), keypoints([(1, 1)])
    with pytest.raises(GraphError, match=r"same size.*30x30.*30x20"):
        apply(n.optical_flow, image, image[:20], points, device="cpu")
    with pytest.raises(GraphError, match="KEYPOINT or COORDINATES records"):
        apply(n.optical_flow, image, image, places_of(points), device="cpu")
    with pytest.raises(GraphError, match=r"window=2 .* from 3 to 127"):
        apply(lambda *s: n.optical_flow(*s, window=2), image, image, points, device="cpu")
