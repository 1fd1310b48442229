"""What follows a model for masks, keypoints, rotated boxes or a dense output. OpenCV works on the CPU alone."""

import cv2
import numpy as np
from case import Case, gray, rgb

from aclflow import nodes as n

from .drawing import GREEN, solid, with_boxes
from .networks import SIDE, yolo_output


def with_extras(count, width, height, scale):
    """A YOLO's output that has `count` more values for each box."""
    extras = np.random.default_rng(1).random((1, count, 8400), np.float32) * scale
    return np.concatenate([*yolo_output(width, height), extras], 1)


def geometry_of(image):
    return n.letterbox(image, width=SIDE, height=SIDE, fit="stretch")[1]


def segmentation(width, height):
    prototypes = np.random.default_rng(2).normal(size=(1, 32, 160, 160)).astype(np.float32)
    return [*rgb(width, height), with_extras(32, width, height, 1), prototypes]


def depth(width, height):
    return [*rgb(width, height), cv2.resize(*gray(width, height), (160, 160)).astype(np.float32)]


def with_masks(width, height):
    image, boxes = with_boxes(width, height)
    masks = np.zeros((len(boxes), height, width), bool)
    for mask, (x, y, across, down, *_) in zip(masks, boxes.tolist(), strict=True):
        mask[int(y) : int(y + down), int(x) : int(x + across)] = True
    return [image, masks, boxes]


def tint_each(image, masks, boxes, out):
    out = cv2.copyTo(image, None, out)
    for mask, (x, y, across, down, *_) in zip(masks, boxes.tolist(), strict=True):
        region = np.s_[int(y) : int(y + down), int(x) : int(x + across)]
        tinted = cv2.addWeighted(out[region], 0.5, solid(out[region].shape), 0.5, 0)
        cv2.copyTo(tinted, mask[region].view(np.uint8), out[region])
    return out


def with_skeletons(width, height):
    random = np.random.default_rng(0)
    places = random.integers(0, min(width, height) * 3 // 4, (30, 1, 2))
    return [*rgb(width, height), np.float32(places + random.integers(0, height // 4, (30, 17, 2)))]


CASES = [
    Case(
        "instance_masks, 20",
        segmentation,
        lambda image, *outputs: n.instance_masks(*outputs, geometry=geometry_of(image))[1],
        None,
    ),
    Case(
        "keypoints, 20",
        lambda *size: [with_extras(51, *size, SIDE)],
        lambda output: n.keypoints(output, kpt_shape=(17, 3))[1],
        None,
    ),
    Case(
        "rotated_boxes, 20", lambda *size: [with_extras(1, *size, 1)], lambda s: n.rotated_boxes(s)[1], None
    ),
    Case(
        "unletterbox",
        depth,
        lambda image, dense: n.unletterbox(dense, geometry_of(image)),
        lambda image, dense, out: cv2.resize(dense, image.shape[1::-1], dst=out),
        tolerance=0.05,
        umat=False,
    ),
    Case(
        "colormap",
        gray,
        lambda s: n.colormap(s, "viridis", low=0, high=255),
        lambda image, out: cv2.applyColorMap(image, cv2.COLORMAP_VIRIDIS, out),
        agree=lambda ours, theirs: np.testing.assert_allclose(ours.astype(int), theirs[..., ::-1], atol=6),
        umat=False,
    ),
    Case(
        "draw_masks, 30",
        with_masks,
        lambda *streams: n.draw_masks(*streams, color=GREEN),
        tint_each,
        tolerance=2,
        umat=False,
    ),
    Case("draw_skeleton, 30", with_skeletons, n.draw_skeleton, None),
]
