"""Tells keypoints from RGB pictures, where an array of floats with three channels comes with no stated format."""

from __future__ import annotations

from .records import Array
from .spec import Spec

_MOST_POINTS = 512  # The mesh of a face has 478.
_LEAST_SIDE = 18  # of a picture; a body has 17 points in COCO


def may_be_keypoints(spec: Spec) -> bool:
    """Returns whether an array that was taken for RGB has the type and shape of keypoints, `(boxes, K, 3)`."""
    return spec.format == "rgb" and spec.dtype in ("float32", "float64") and spec.shape[1] <= _MOST_POINTS


def looks_like_keypoints(array: Array) -> bool:
    """Returns whether such an array is too narrow for a picture, or holds two coordinates in pixels and a score."""
    if min(array.shape[:2]) < _LEAST_SIDE:
        return True
    x, y, score = array.transpose(2, 0, 1)
    return not (score > 1).any() and bool((x > 2).any() and (y > 2).any())
