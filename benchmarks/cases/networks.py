import cv2
import numpy as np
from case import Case, picture, rgb

from aclflow import DETECTION
from aclflow import nodes as n

SIDE, CROP = 640, 112


def nv12(width, height):
    return [picture(width, height, "nv12")]


def letterbox(image, out):
    colours, small, framed, _ = out or [None] * 4
    colours = cv2.cvtColor(image, cv2.COLOR_YUV2RGB_NV12, dst=colours)
    rows = round(SIDE * colours.shape[0] / colours.shape[1])
    small, bar = cv2.resize(colours, (SIDE, rows), dst=small), (SIDE - rows) // 2
    framed = cv2.copyMakeBorder(small, bar, SIDE - rows - bar, 0, 0, cv2.BORDER_CONSTANT, framed, (114,) * 3)
    return colours, small, framed, cv2.dnn.blobFromImage(framed, 1 / 255)


def yolo_output(width, height):
    """Twenty objects, each seen by ten of 8,400 boxes."""
    random = np.random.default_rng(0)
    output = random.uniform(0, 0.1, (84, 8400))
    seen = random.choice(8400, (20, 10), replace=False)
    output[:4, seen] = random.uniform(60, 200, (4, 20, 1)) + random.normal(0, 3, (4, 20, 10))
    output[4 + np.arange(20)[:, None], seen] = random.uniform(0.5, 1, seen.shape)
    return [output[None].astype(np.float32)]


def detections(output, out):
    passing = output[0][:, output[0, 4:].max(0) > 0.5].T
    boxes = np.hstack([passing[:, :2] - passing[:, 2:4] / 2, passing[:, 2:4]])
    return boxes[cv2.dnn.NMSBoxesBatched(boxes, passing[:, 4:].max(1), passing[:, 4:].argmax(1), 0.5, 0.45)]


def same_boxes(ours, theirs):
    np.testing.assert_allclose(ours[["x", "y", "width", "height"]].tolist(), theirs, atol=0.01)


def picture_and_boxes(width, height):
    boxes = [(k * width // 10, k * height // 16, width // 8, height // 3, 0, 1, -1) for k in range(8)]
    return [*rgb(width, height), np.array(boxes, DETECTION)]


def crops(image, boxes, out):
    sides = np.int32(boxes[["x", "y", "width", "height"]].tolist())
    return cv2.dnn.blobFromImages(
        [cv2.resize(image[y : y + h, x : x + w], (CROP, CROP)) for x, y, w, h in sides]
    )


def logits(width, height):
    return [np.random.default_rng(0).normal(size=(8, 1000)).astype(np.float32)]


CASES = [
    Case("top_labels", logits, lambda s: n.top_labels(s)[0], None),
    Case(
        "letterbox",
        nv12,
        lambda s: n.letterbox(s, width=SIDE, height=SIDE, std=255)[0],
        letterbox,
        agree=lambda ours, theirs: np.testing.assert_allclose(ours, theirs[-1], atol=1e-6),
        format="nv12",
        umat=False,
    ),
    Case("detections, YOLOv8", yolo_output, n.detections, detections, agree=same_boxes, umat=False),
    Case(
        "crops",
        picture_and_boxes,
        lambda s, boxes: n.crops(s, boxes, width=CROP, height=CROP),
        crops,
        tolerance=1,
        umat=False,
    ),
]
