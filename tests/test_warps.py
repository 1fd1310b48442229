import cv2
import numpy as np
import pytest
from support import CV_BORDERS, SIZES, apply, noise, same

from aclflow import nodes as n

AFFINE = np.array([[0.83, 0.41, -3.3], [-0.37, 1.12, 6.7]])
HOMOGRAPHY = np.vstack([AFFINE, [1.1e-3, -2.3e-3, 1.05]])
WARPS = [(n.warp_affine, cv2.warpAffine, AFFINE), (n.warp_perspective, cv2.warpPerspective, HOMOGRAPHY)]


def beyond(border):
    return {"borderMode": CV_BORDERS[border], "borderValue": (9, 9, 9, 9)}


@pytest.mark.parametrize("border", CV_BORDERS)
def test_warps_match_opencv(device, border):
    def build(s):
        return [warp(s, matrix, width=91, height=47, border=border, value=9) for warp, _, matrix in WARPS]

    for shape in (*SIZES, (37, 53, 3)):
        image = noise(shape)
        for result, (_, peer, matrix) in zip(apply(build, image, device=device), WARPS, strict=True):
            same(result, peer(image, matrix, (91, 47), **beyond(border)), 1)


@pytest.mark.parametrize(("warp", "peer", "matrix"), WARPS)
def test_a_matrix_may_be_a_stream_and_may_be_the_inverse(device, warp, peer, matrix):
    image = noise((37, 53))

    def build(s, m):
        return warp(s, m), warp(s, m, inverse=True), warp(s, matrix, inverse=True)

    forward, *backward = apply(build, image, matrix.astype("f4"), device=device)
    same(forward, peer(image, matrix, (53, 37)), 1)
    for result in backward:
        same(result, peer(image, matrix, (53, 37), flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP), 1)
