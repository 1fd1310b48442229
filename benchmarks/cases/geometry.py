from functools import cache, partial

import cv2
import numpy as np
from case import Case, gray, picture, rgb

from aclflow import nodes as n

SIZE = 1920, 1080  # of the warps' results, whatever the input's
AFFINE = cv2.getRotationMatrix2D((960, 540), 7, 1.05)
HOMOGRAPHY = np.vstack([AFFINE, [2e-5, -3e-5, 1]])
CAMERA = np.array([[1400, 0, 955], [0, 1390, 545], [0, 0, 1.0]])
DISTORTION = np.array([-0.28, 0.09, 1e-3, -5e-4, -0.01])
METHODS = {"nearest": cv2.INTER_NEAREST, "bilinear": cv2.INTER_LINEAR, "area": cv2.INTER_AREA}
LEVELS = 4


def gray_and_rgb(name, graph, opencv, **options):
    return [Case(name, gray, graph, opencv, **options), Case(f"{name}, RGB", rgb, graph, opencv, **options)]


def resizing(method, width, height):
    return gray_and_rgb(
        f"resize {method} to {width}x{height}",
        partial(n.resize, width=width, height=height, method=method),
        lambda image, out: cv2.resize(image, (width, height), dst=out, interpolation=METHODS[method]),
        tolerance=int(method == "area"),
    )


def nearly_all_equal(ours, theirs):
    """A place that is almost a tie may go to either pixel."""
    assert (ours != theirs).mean() < 0.005


def warping(warp, peer, matrix, method):
    return gray_and_rgb(
        f"{warp.__name__} {method}",
        lambda s: warp(s, matrix, width=SIZE[0], height=SIZE[1], method=method),
        lambda image, out: peer(image, matrix, SIZE, dst=out, flags=METHODS[method]),
        tolerance=1,
        agree=nearly_all_equal if method == "nearest" else None,
    )


@cache
def maps(width, height):
    return cv2.initUndistortRectifyMap(CAMERA, DISTORTION, None, CAMERA, (width, height), cv2.CV_32FC1)


def with_maps(format):
    return lambda width, height: [picture(width, height, format), *maps(width, height)]


def remap(image, xs, ys, out):
    return cv2.remap(image, xs, ys, cv2.INTER_LINEAR, dst=out)


@cache
def device_maps():
    return [cv2.UMat(each) for each in maps(*SIZE)]


def undistort(image, out):
    """With maps made beforehand, which is several times faster than `cv2.undistort`."""
    return remap(image, *(device_maps() if isinstance(image, cv2.UMat) else maps(*image.shape[1::-1])), out)


def halves(image, out):
    pyramid = [image]
    for old in (out or [None] * LEVELS)[1:]:
        pyramid.append(cv2.pyrDown(pyramid[-1], dst=old))
    return pyramid


def orb_steps(image, out):
    pyramid = [image]
    for level, old in enumerate((out or [None] * (LEVELS + 1))[1:], 1):
        size = np.ceil(np.array(image.shape[::-1]) * 0.5 ** (level / 4)).astype(int)
        pyramid.append(cv2.resize(cv2.GaussianBlur(pyramid[-1], (5, 5), 0), size, dst=old))
    return pyramid


def laplacian(image, out):
    """Sides must be multiples of 8, as a `UMat` does not tell its size for `dstsize`."""
    pyramid, out = halves(image, None), out or [None] * LEVELS
    details = [
        cv2.subtract(pyramid[k], cv2.pyrUp(pyramid[k + 1]), dst=out[k], dtype=cv2.CV_16S)
        for k in range(LEVELS - 1)
    ]
    return [*details, cv2.add(pyramid[-1], 0, dst=out[-1], dtype=cv2.CV_16S)]


def reconstruct(*levels, out):
    image = levels[-1]
    for detail in levels[-2:0:-1]:
        image = cv2.add(cv2.pyrUp(image), detail)
    return cv2.add(cv2.pyrUp(image), levels[0], dst=out, dtype=cv2.CV_8U)


def crop(image, out):
    region = cv2.UMat(image, (20, 380), (30, 670)) if isinstance(image, cv2.UMat) else image[20:380, 30:670]
    return cv2.copyTo(region, None, dst=out)


CASES = [
    Case("crop", gray, partial(n.crop, x=30, y=20, width=640, height=360), crop),
    Case(
        "fill_border",
        gray,
        lambda s: n.fill_border(s, 8),
        lambda image, out: cv2.copyMakeBorder(image, 8, 8, 8, 8, cv2.BORDER_REFLECT_101, dst=out),
    ),
    *gray_and_rgb("flip", n.flip, lambda image, out: cv2.flip(image, 1, dst=out)),
    *gray_and_rgb("transpose", n.transpose, lambda image, out: cv2.transpose(image, dst=out)),
    *gray_and_rgb(
        "rotate 90",
        lambda s: n.rotate(s, 90),
        lambda image, out: cv2.rotate(image, cv2.ROTATE_90_COUNTERCLOCKWISE, dst=out),
    ),
    *resizing("nearest", 1280, 720),
    *resizing("bilinear", 1280, 720),
    *resizing("bilinear", 640, 384),
    *resizing("bilinear", 2560, 1440),
    *resizing("area", 960, 540),
    *resizing("area", 640, 360),
    *resizing("area", 416, 234),
    *warping(n.warp_affine, cv2.warpAffine, AFFINE, "bilinear"),
    *warping(n.warp_affine, cv2.warpAffine, AFFINE, "nearest"),
    *warping(n.warp_perspective, cv2.warpPerspective, HOMOGRAPHY, "bilinear"),
    Case("remap", with_maps("gray"), n.remap, remap, 1),
    Case("remap, RGB", with_maps("rgb"), n.remap, remap, 1),
    *gray_and_rgb(
        "undistort",
        lambda s: n.undistort(
            s,
            CAMERA,
            DISTORTION,
        ),
        undistort,
        tolerance=1,
    ),
    *gray_and_rgb("gaussian_pyramid", lambda s: n.gaussian_pyramid(s, LEVELS), halves),
    Case(
        "gaussian_pyramid orb",
        gray,
        lambda s: n.gaussian_pyramid(s, LEVELS + 1, scale="orb"),
        orb_steps,
        umat=False,
    ),
    Case("laplacian_pyramid", gray, lambda s: n.laplacian_pyramid(s, LEVELS), laplacian),
    Case(
        "laplacian_reconstruct",
        lambda width, height: laplacian(picture(width, height), None),
        lambda *levels: n.laplacian_reconstruct(levels),
        reconstruct,
    ),
]
