"""The `motion` pipeline, on real footage and on scenes whose truth is known."""

import cv2
import numpy as np
import pytest
from skimage import data as photos

from aclflow import Graph, pipelines
from aclflow import nodes as n
from tests.support import finish, noise, on, stream

# Model-labelled from contact sheets of car-detection.mp4: frames of empty road, and a point on each car.
EMPTY = [*range(50), *range(118, 175), *range(246, 308), *range(351, 377)]
CARS = {
    78: [(348, 225)],
    90: [(345, 100)],
    204: [(180, 180), (400, 320)],
    216: [(125, 340), (375, 150)],
    336: [(215, 320)],
}

# Model-labelled from contact sheets of one-by-one-person-detection.mp4: the first and last frames in which the
# room has neither a person nor a plain shadow of one, and those in which someone walks or stands in it.
EMPTY_ROOM = [(0, 58), (202, 225), (453, 500), (703, 742), (874, 919), (1204, 1232), (1363, 1393)]
VISITS = [(62, 195), (229, 446), (504, 695), (747, 866), (923, 1195), (1237, 1357)]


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


@on("cl")
def test_it_boxes_each_visitor_and_not_the_empty_room(data, device):
    found = boxes_of(n.video(data / "video" / "one-by-one-person-detection.mp4"), device)
    for first, last in VISITS:
        assert all(found[first : last + 1])
        # Halfway through a visit the person is standing at the table, and is boxed from head to knee at least.
        assert any(x < 450 < x + w and h > 250 for x, _, w, h in found[(first + last) // 2])
    for first, last in EMPTY_ROOM:
        # The shadow of someone who has just walked out still moves on the right for half a second.
        assert [box for boxes in found[first : first + 5] for box in boxes if box[0] < 650] == []
        assert not any(found[first + 5 : last + 1])


def boxes_in(pictures):
    return boxes_of(n.frames(pictures), "cpu")


def test_what_stays_is_boxed_until_it_becomes_background_and_leaves_no_ghost():
    leaving = [scene(left=left) for left in range(58, 200, 8)]
    found = boxes_in([scene()] + [scene(left=50)] * 70 + leaving)
    assert found[1:61] == [[(50, 100, 30, 40)]] * 60
    assert not any(found[62:71])
    assert all(found[71:])
    assert found[-10:] == [[(left, 100, 30, 40)] for left in range(58, 200, 8)][-10:]


def photo(name):
    return cv2.resize(getattr(photos, name)(), (192, 144), interpolation=cv2.INTER_AREA)


def with_object(picture, left):
    """`picture` with a patterned object of 30 by 40 pixels in front of it."""
    picture = picture.copy()
    picture[60:100, left : left + 30] = noise((8, 6, 3), seed=1).repeat(5, 0).repeat(5, 1) // 4 + (0, 190, 0)
    return picture


def noisy(pictures, sigma):
    random = np.random.default_rng(0)
    return [(p + random.normal(0, sigma, (*p.shape[:2], 1))).clip(0, 255).astype("uint8") for p in pictures]


def near(boxes, left):
    """Whether the only box is that of `with_object`."""
    return len(boxes) == 1 and np.allclose(boxes[0], (left, 60, 30, 40), atol=4)


@pytest.mark.parametrize("name", ["astronaut", "coffee", "chelsea", "rocket"])
def test_what_was_there_from_the_first_frame_leaves_no_ghost(name):
    empty, lefts = photo(name), [20, 20, *range(30, 160, 10)]
    assert not any(boxes_in(noisy([with_object(empty, 80)] + [empty] * 8, 2))[2:])
    found = boxes_in(noisy([with_object(empty, left) for left in lefts], 2))
    assert all(map(near, found[8:], lefts[8:]))


@pytest.mark.parametrize("name", ["astronaut", "coffee", "chelsea", "rocket"])
def test_what_pauses_stays_boxed(name):
    empty = photo(name)
    assert all(near(boxes, 80) for boxes in boxes_in(noisy([empty] + [with_object(empty, 80)] * 40, 2))[1:])


def test_noise_does_not_keep_a_parked_object_out_of_the_background():
    """One part of the object differs from the background by just the threshold, and so comes and goes."""
    parked = scene(left=50)
    parked[100:140, 80:110] = scene()[100:140, 80:110] + 28
    found = boxes_in(noisy([picture[..., None] for picture in [scene()] + [parked] * 70], 3))
    assert all(found[1:60])
    assert not any(found[66:])


def test_what_never_rests_becomes_background_after_eight_times_the_patience():
    pictures = [scene(left=50) for _ in range(60)]
    for picture in pictures[::2]:
        picture[100:140, 50:65] = 160
    masks = stream(lambda s: n.foreground(s, patience=5), [scene(), *pictures])
    assert [mask[120, 72] for mask in masks[1:]] == [255] * 39 + [0] * 21


def infrared(picture):
    """Each surface has its own brightness, and the camera's lamp lights the middle most."""
    y, x = np.mgrid[-1:1:144j, -1:1:192j]
    gray = picture @ (0.2, 0.9, -0.3) * (0.4 + 0.7 * np.exp(-x * x - y * y))
    return np.dstack([gray] * 3)


LIGHTS = {
    "night mode": infrared,
    "dimmed": lambda picture: picture * 0.4,
    "one lamp of two": lambda picture: picture * np.linspace(-0.5, 2, 192).clip(0.4, 1)[:, None],
}


@pytest.mark.parametrize("light", LIGHTS)
@pytest.mark.parametrize("back", [False, True])
@pytest.mark.parametrize("name", ["coffee", "chelsea"])
def test_it_recovers_from_a_change_of_light_within_ten_frames(name, light, back):
    before, after = (np.asarray, LIGHTS[light])[:: -1 if back else 1]
    empty, lefts = photo(name), range(20, 160, 20)
    pictures = [before(empty)] * 3 + [after(empty)] * 14 + [after(with_object(empty, x)) for x in lefts]
    found = boxes_in(noisy(pictures, 4))
    assert not any(found[13:17])
    for boxes, left in zip(found[17:], lefts, strict=True):
        assert boxes and all(left - 4 <= x and x + w <= left + 34 for x, _, w, _ in boxes)


def test_an_object_that_fills_much_of_the_view_is_no_change_of_light():
    pictures = [scene() for _ in range(12)]
    for number, picture in enumerate(pictures):
        picture[20:220, : 15 * number] = 230
    assert boxes_in(pictures)[1:] == [[(0, 20, 15 * number, 200)] for number in range(1, 12)]


@pytest.mark.parametrize("channels", [np.s_[..., 1], np.s_[..., :], np.s_[:-1, :-2, [0, 1, 2, 0]]])
def test_every_device_gives_the_same_mask(driver, channels):
    empty = photo("coffee")
    day = [with_object(empty, left) for left in [20, 20, *range(30, 100, 10), *[100] * 12, 150]]
    pictures = [*day, *map(LIGHTS["one lamp of two"], day[:10]), *map(infrared, day)]
    pictures = [np.ascontiguousarray(picture[channels]) for picture in noisy(pictures, 5)]
    ours, expected = (
        stream(lambda s: n.foreground(s, patience=9), pictures, device=d) for d in (driver, "cpu")
    )
    assert sum(mask.any() for mask in expected) > 20
    np.testing.assert_array_equal(ours, expected)
