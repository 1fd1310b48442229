from itertools import islice

import cv2
import numpy as np
import pytest

from aclflow import Graph, NodeError, Param, pipelines
from aclflow import nodes as n
from aclflow.cli.assembly import assemble
from tests.nodes.features.test_optical_flow import moved_pair, places_of
from tests.support import finish, noise, on, same

HEIGHT, WIDTH, MARGIN = 240, 320, 40
STILL = cv2.cvtColor(moved_pair(HEIGHT + 2 * MARGIN, WIDTH + 4 * MARGIN, 0, 0)[0], cv2.COLOR_GRAY2RGB)
SHAKE = np.random.default_rng(0).uniform(-6, 6, (16, 2))


def view(dx=0.0, dy=0.0, degrees=0.0):
    matrix = cv2.getRotationMatrix2D((WIDTH / 2, HEIGHT / 2), degrees, 1)
    matrix[:, 2] += dx - 3 * MARGIN, dy - MARGIN
    return cv2.warpAffine(STILL, matrix, (WIDTH, HEIGHT))


def run(pipeline, frames, device, **settings):
    return finish(Graph(**pipeline(n.frames(frames), **settings)), device, strict=True)[0]


def displacement(picture, reference):
    """How far the middle of `picture` is from that of `reference`."""
    middles = (each[60:-60, 100:-100, 0].astype(np.float32) for each in (reference, picture))
    return cv2.findTransformECC(*middles, np.eye(2, 3, dtype=np.float32), cv2.MOTION_TRANSLATION)[1][:, 2]


def test_edges_equal_opencv(device):
    [frame] = run(pipelines.edges, [view()], device, low=Param(20), high=60)
    expected = cv2.Canny(cv2.GaussianBlur(view()[..., 0], (5, 5), 0), 20, 60)
    assert expected.any()
    same(frame["video"], expected)


def test_flow_tracks_a_pan_and_draws_it(device):
    shown = [view(3 * k, -2 * k) for k in range(3)]
    for frame in run(pipelines.flow, shown, device):
        moves = places_of(frame["points"]) - places_of(frame["origins"])
        assert len(moves) > 100
        assert np.quantile(abs(moves - ((3, -2) if frame.index else 0)), 0.8) < 0.05
        drawn = (frame["video"] != shown[frame.index]).any(axis=2)
        assert 0.01 < drawn.mean() < 0.2
        assert (frame["video"][drawn] == (0, 255, 0)).all()


@on("cpu", "cl")
def test_stabilize_holds_still_despite_exposure_and_a_passer_by(device):
    shown = [view(), *(view(dx, dy, dx / 8) for dx, dy in SHAKE)]
    for index, picture in enumerate(shown):
        picture[:] = picture * (1 - index % 3 / 10)
        picture[2:42, 9 * index : 9 * index + 120] = noise((40, 120, 1))
    for frame in run(pipelines.stabilize, shown, device, smoothing=Param(1.0)):
        assert abs(displacement(frame["video"], view())).max() < 0.2


@on("cpu", "cl")
def test_stabilize_follows_a_pan_without_its_shake(device):
    path = SHAKE + np.arange(len(SHAKE))[:, None] * (3, 0)
    path -= path[0]
    frames = run(pipelines.stabilize, [view(*place) for place in path], device, smoothing=Param(0.8))
    smooth = np.zeros(2)
    for frame, place, step in zip(frames, path, np.diff(path, axis=0, prepend=0), strict=True):
        smooth += 0.2 * (place - smooth)
        assert abs((frame["motion"] - np.eye(2, 3)) @ (WIDTH / 2, HEIGHT / 2, 1) - step).max() < 0.1
        assert abs(displacement(frame["video"], view(*smooth))).max() < 0.2


def test_a_picture_without_corners_passes_unchanged(device):
    flat = np.full((HEIGHT, WIDTH, 3), 90, np.uint8)
    for pipeline, settings in ((pipelines.flow, {}), (pipelines.stabilize, {"smoothing": Param(0.9)})):
        same(run(pipeline, [flat, flat], device, **settings)[-1]["video"], flat)


def test_stabilize_is_not_led_away_by_a_car_on_plain_asphalt(data):
    with Graph(**pipelines.stabilize(n.video(data / "video" / "car-detection.mp4"))).run() as frames:
        shifts = [frame["motion"] @ (384, 216, 1) - (384, 216) for frame in islice(frames, 100)]
    assert np.quantile(np.abs(shifts), 0.95) < 1


def test_a_mistake_in_a_pipeline_file_names_its_line(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # so that the path is put back
    (file := tmp_path / "mine.py").write_text(
        "from aclflow import nodes as n\ndef f(s):\n    return n.blur(s)\n"
    )
    with pytest.raises(NodeError, match=r"mine\.py:f, line 3: AttributeError: .*blur"):
        assemble(f"{file}:f", [], [], None, None)
