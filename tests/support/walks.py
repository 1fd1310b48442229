"""Boxes at chosen places, for the tests of lines and zones."""

import cv2
import numpy as np

from aclflow import DETECTION


def boxes_at(*places, size=(20, 40)):
    """A box for each (x, y) or (x, y, id), with the middle of its lower edge there. Ids count from 1 by default."""
    width, height = size
    return np.array(
        [
            (x - width / 2, y - height, width, height, 3, 0.9, given[0] if given else number)
            for number, (x, y, *given) in enumerate(places, 1)
        ],
        DETECTION,
    )


def star(random, corners, radius=45):
    """A polygon round (50, 50) with whole coordinates, which is usually concave."""
    angles, radii = np.sort(random.uniform(0, 2 * np.pi, corners)), random.uniform(10, radius, corners)
    return np.rint(50 + radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], 1))


def opencv_inside(polygon, places):
    return np.array(
        [cv2.pointPolygonTest(np.float32(polygon), tuple(map(float, p)), False) >= 0 for p in places]
    )
