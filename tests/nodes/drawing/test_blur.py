from functools import partial

import cv2
import numpy as np
import pytest

from aclflow import DETECTION, GraphError
from aclflow import nodes as n
from tests.support import SIZES, apply, noise, on, same


def boxes_of(*sides):
    return np.array([(*each, 0, 1, -1) for each in sides], DETECTION)


@on("cpu")
@pytest.mark.parametrize(("dtype", "channels"), [("uint8", 3), ("int16", 1), ("float16", 4), ("float32", 3)])
def test_a_blurred_box_agrees_with_opencv(device, dtype, channels):
    image = noise((70, 264, channels), dtype).squeeze()
    boxes = boxes_of((7, 3, 96, 48))
    blurred, blocks = apply(
        lambda s, b: [n.blur_boxes(s, b, smooth=each) for each in (True, False)], image, boxes, device=device
    )
    cells = cv2.resize(np.float32(image[3:51, 7:103]), (4, 2), interpolation=cv2.INTER_AREA)
    for result, method in ((blurred, cv2.INTER_LINEAR), (blocks, cv2.INTER_NEAREST)):
        same(np.float32(result[3:51, 7:103]), cv2.resize(cells, (96, 48), interpolation=method), 0.51)
        result[3:51, 7:103] = image[3:51, 7:103]
        same(result, image)


@on("cpu")
def test_every_pixel_that_a_box_touches_is_hidden_and_no_other(device):
    board = np.uint8(255 * (np.indices((131, 401)).sum(0) % 2))
    touched = np.zeros(board.shape, bool)
    boxes = boxes_of(
        (-20.5, -9, 31, 20.2),
        (40.9, 5.1, 1.2, 0.95),
        (100, 20, 150, 100),
        (120, 30, 2, 2),
        (230, 100, 1e9, 1e9),
    )
    for rows, columns in np.s_[:12, :11], np.s_[5:7, 40:43], np.s_[20:120, 100:250], np.s_[100:, 230:]:
        touched[rows, columns] = True
    senseless = boxes_of(
        (np.nan, 3, 9, 9), (60, 60, -9, 9), (70, 60.5, 9, 0), (500, 5, 9, 9), (5, 60, np.nan, 9)
    )
    hidden = apply(n.blur_boxes, board, np.concatenate([boxes, senseless]), device=device)
    same(hidden[~touched], board[~touched])
    assert abs(hidden[touched] - 127.5).max() < 16


@on("cpu")
def test_a_large_box_is_hidden_as_well_as_a_small_one(device):
    face = cv2.resize(noise((16, 16)), (64, 64), interpolation=cv2.INTER_NEAREST)
    large = face.repeat(16, 0).repeat(16, 1)
    small, large = (apply(n.blur_boxes, e, boxes_of((0, 0, *e.shape)), device=device) for e in (face, large))
    same(cv2.resize(large, (64, 64), interpolation=cv2.INTER_AREA), small, 2)
    assert np.corrcoef(face.ravel(), small.ravel())[0, 1] < 0.3


def test_crowds_are_blurred_alike_on_every_device(driver):
    random, build = np.random.default_rng(0), partial(n.blur_boxes, margin=0.15, cells=7)
    for shape, count in zip(SIZES, (3, 0, 9, 200), strict=True):
        image, boxes = (
            noise((*shape, 3)),
            boxes_of(*random.uniform(-0.1, 0.9, (count, 4)) * (shape[::-1] * 2)),
        )
        same(*(apply(build, image, boxes, device=each) for each in (driver, "cpu")), 1)


def test_a_margin_widens_the_boxes():
    image = noise((60, 60))
    widened = apply(partial(n.blur_boxes, margin=0.25), image, boxes_of((20, 20, 16, 8)), device="cpu")
    same(widened, apply(n.blur_boxes, image, boxes_of((16, 18, 24, 12)), device="cpu"))
    with pytest.raises(GraphError, match="from 1 to 16"):
        apply(partial(n.blur_boxes, cells=50), image, boxes_of(), device="cpu")
