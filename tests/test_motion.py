"""The `motion` pipeline, on real footage and on scenes whose truth is known."""

import numpy as np
import pytest
from support import finish, noise, on

from aclflow import Graph, pipelines
from aclflow import nodes as n

# Model-labelled from contact sheets of car-detection.mp4: frames of empty road, and a point on each car.
EMPTY = [*range(50), *range(118, 175), *range(246, 308), *range(351, 377)]
CARS = {
    78: [(348, 225)],
    90: [(345, 100)],
    204: [(180, 180), (400, 320)],
    216: [(125, 340), (375, 150)],
    336: [(215, 320)],
}


def boxes_of(source, device):
    frames = finish(Graph(boxes=pipelines.motion(source)["boxes"]), device, strict=True)[0]
    return [frame["boxes"][["x", "y", "width", "height"]].tolist() for frame in frames]


@on("cl")
def test_it_boxes_each_car_and_nothing_else(data, device):
    found = boxes_of(n.video(data / "video" / "car-detection.mp4"), device)
    assert [index for index in EMPTY if found[index]] == []
    for index, points in CARS.items():
        assert len(found[index]) == len(points)
        for px, py in points:
            assert any(x < px < x + w and y < py < y + h and 100 < w < 230 for x, y, w, h in found[index])


def scene(gain=1.0, left=None):
    picture = 60 + noise((24, 32), seed=3).repeat(10, 0).repeat(10, 1) // 4
    if left is not None:
        picture[100:140, left : left + 30] = 230
    return (picture * gain).clip(0, 255).astype("uint8")


def test_a_swing_of_exposure_is_not_motion(device):
    gains = [1, 1, 0.5, 0.3, 1.6, 1.2, 0.7, 1]
    found = boxes_of(n.frames([scene(gain) for gain in gains] + [scene(0.6, 50)]), device)
    assert found == [[]] * 8 + [[(50, 100, 30, 40)]]


@pytest.mark.parametrize("at_start", [True, False])
def test_what_stays_becomes_background(at_start):
    pictures = [scene(left=50 if at_start else None)] + [scene(left=None if at_start else 50)] * 70
    counts = np.array([len(boxes) for boxes in boxes_of(n.frames(pictures), "cpu")])
    assert counts[1:40].all()
    assert not counts[65:].any()
