"""The layouts of DETR, RT-DETR, YOLOX and end-to-end models, against references in NumPy, SciPy and OpenCV."""

import cv2
import numpy as np
import pytest
from PIL import Image
from scipy.special import expit, softmax
from skimage import data

from aclflow import Graph, GraphError
from aclflow import nodes as n
from tests.nodes.detection.test_detections import corners_of, planar, rows, scene
from tests.support import apply, finish, noise, same, stream

WIDTH, HEIGHT = 96, 64
PICTURE = noise((160, 192, 3))  # with fit="pad" it is scaled by 0.4, to 77 columns that start at 9


def decoded(*outputs, device, fit="stretch", **options):
    def build(image, *tensors):
        geometry = n.letterbox(image, width=WIDTH, height=HEIGHT, fit=fit)[1]
        found = n.detections(*tensors, geometry=geometry, **options)
        return found, n.count(found)

    found, total = apply(build, PICTURE, *outputs, device=device)
    assert (found["track_id"] == -1).all()
    return rows(found), total


def expected(corners, kinds, scores, scale=(0.5, 0.4), origin=(0, 0), threshold=0.5):
    """The rows for boxes whose corners are in the input's pixels."""
    sides = ((corners - np.tile(origin, 2)) / np.tile(scale, 2)).clip(0, (192, 160) * 2)
    table = np.column_stack([sides[:, :2], sides[:, 2:] - sides[:, :2], kinds, scores])
    table = table[(scores > threshold) & (table[:, 2:4] > 0).all(1)]
    assert len(table) > 5
    return table[np.argsort(-table[:, 5], kind="stable")]


def queries(count, logits):
    boxes = np.float32(scene(count, 1)[0].clip(0, 1))
    return np.random.default_rng(1).normal(0, 4, (1, count, logits)).astype("f4"), boxes[None]


@pytest.mark.parametrize("options", [{}, {"layout": "detr"}])
def test_detr_takes_the_best_class_of_a_softmax_and_suppresses_nothing(device, options):
    logits, boxes = queries(100, 92)
    logits[0, :20, -1] = 30
    boxes[0, 50:] = boxes[0, 50]
    chances = softmax(logits[0], axis=1)[:, :-1]
    wanted = expected(corners_of(boxes[0]) * ([WIDTH, HEIGHT] * 2), chances.argmax(1), chances.max(1))
    same(decoded(logits, boxes, device=device, **options)[0], wanted, 1e-3)
    same(decoded(boxes, logits, device=device, **options)[0], wanted, 1e-3)


def test_rtdetr_keeps_the_strongest_of_all_classes_and_counts_the_rest(device):
    logits, boxes = queries(60, 7)
    corners = (corners_of(boxes[0]) * ([WIDTH, HEIGHT] * 2)).repeat(7, axis=0)
    wanted = expected(corners, np.tile(np.arange(7), 60), expit(logits.ravel() / 2))
    found, total = decoded(logits / 2, boxes, device=device, layout="rtdetr", capacity=50)
    same(found, wanted[:50], 1e-3)
    assert total == len(wanted) > 50


def test_yolox_decodes_its_grids(device):
    cells = np.array([(x, y, s) for s in (8, 16, 32) for y in range(HEIGHT // s) for x in range(WIDTH // s)])
    random = np.random.default_rng(0)
    raw = np.float32(np.hstack([random.normal(0.5, 0.6, (len(cells), 4)), random.random((len(cells), 4))]))
    boxes = np.hstack([raw[:, :2] + cells[:, :2], np.exp(raw[:, 2:4])]) * cells[:, 2:]
    kinds, scores = raw[:, 5:].argmax(1), raw[:, 4] * raw[:, 5:].max(1)
    inside = np.flatnonzero(corners_of(boxes)[:, 0] < 77)
    rectangles = np.hstack([corners_of(boxes)[:, :2], boxes[:, 2:]])
    kept = inside[cv2.dnn.NMSBoxesBatched(rectangles[inside], scores[inside], kinds[inside], 0.5, 0.45)]
    wanted = expected(corners_of(boxes)[kept], kinds[kept], scores[kept], (77 / 192, 0.4))
    for options in ({}, {"layout": "yolox"}):
        same(decoded(raw[None], device=device, fit="corner", **options)[0], wanted, 1e-3)
    with pytest.raises(GraphError, match="125 boxes do not suit a 96x64 input"):
        decoded(raw[None, 1:], device=device, layout="yolox")


def finished(count):
    boxes, random = scene(count, 1)[0], np.random.default_rng(count)
    corners = corners_of(boxes) * ([WIDTH, HEIGHT] * 2)
    return np.float32(corners), np.float32(random.random(count)), random.integers(0, 1200, count)


def test_an_end_to_end_list_is_read_whole_or_in_parts(device):
    corners, scores, kinds = finished(300)
    wanted = expected(corners, kinds, scores, (77 / 192, 0.4), (9, 0))
    table = np.float32(np.column_stack([corners, scores, kinds]))[None]
    for outputs in (
        [table],
        [corners[None], scores[None], kinds[None]],
        [kinds[None], corners[None], scores[None]],
        [table[..., :5], kinds[None]],
    ):
        same(decoded(*outputs, device=device, fit="pad", layout="end2end")[0], wanted, 1e-3)
    same(decoded(table, device=device, fit="pad")[0], wanted, 1e-3)
    found, _ = decoded(np.int32([[40]]), corners[None], scores[None], kinds[None], device=device)
    same(found, expected(corners[:40], kinds[:40], scores[:40]), 1e-3)


def test_a_list_may_have_any_number_of_rows_on_each_frame(device):
    tables = [np.float32(np.column_stack(finished(count))).reshape(count, 6) for count in (3, 0, 1, 70, 0)]
    found = stream(lambda s: n.detections(s, layout="end2end", threshold=0), tables, device=device)
    for boxes, table in zip(found, tables, strict=True):
        same(boxes["idx_class"], np.int32(table[np.argsort(-table[:, 4]), 5]))


def test_rows_without_a_class_are_left_out(device):
    table = np.float32([[[1, 1, 9, 9, 0.9, kind] for kind in (-1, np.nan, 3e9, 4)]])
    assert decoded(table, device=device, layout="end2end")[0][:, 4].tolist() == [4]


def test_values_that_do_not_suit_a_guessed_layout_are_refused(device):
    logits, boxes = queries(100, 92)
    corners, scores, kinds = finished(300)
    in_pixels = np.hstack([scene(126, 1)[0] * 200, np.full((126, 4), 0.9)])
    for outputs, message in [
        ([softmax(logits, axis=2), boxes], "not logits"),
        ([logits, boxes * 64], "DETR's and SSD's are from 0 to 1"),
        ([np.column_stack([corners, scores, scores])[None]], "not whole numbers"),
        ([np.column_stack([corners / 96, scores, kinds])[None]], "from 0 to 1, where"),
        ([in_pixels[None]], "offsets from the cells"),
    ]:
        with pytest.raises(GraphError, match=message):
            decoded(*map(np.float32, outputs), device=device)


@pytest.mark.parametrize("method", ["bicubic", "bilinear"])
def test_antialiasing_follows_pillow(device, method):
    cat = data.chelsea()
    for picture, fit, size, (left, top) in [
        (cat, "stretch", (96, 64), (0, 0)),
        (noise((333, 77, 3)), "stretch", (96, 64), (0, 0)),
        (cat[:, :150], "pad", (32, 64), (32, 0)),
        (cat[:, :150], "corner", (32, 64), (0, 0)),
        (cat[100:103, :301], "stretch", (96, 64), (0, 0)),
        (cat[100:130, 100:145], "stretch", (96, 64), (0, 0)),
    ]:
        wanted = np.full((64, 96, 3), 114, np.uint8)
        resized = Image.fromarray(picture)
        for sides in ((size[0], len(picture)), size):  # for some shapes it would start with the other axis
            resized = resized.resize(sides, getattr(Image, method.upper()))
        wanted[top : top + size[1], left : left + size[0]] = resized
        options = {"width": 96, "height": 64, "mean": (1, 2, 3), "std": 2, "fit": fit, "antialias": method}
        tensor = apply(lambda s, options=options: n.letterbox(s, **options)[0], picture.copy(), device=device)
        same(tensor, planar(wanted, (1, 2, 3), 2)[None])


def test_antialiasing_takes_video_gray_and_floats(device):
    def fitted(image, source=None, **options):
        build = lambda s: n.letterbox(s, width=20, height=10, fit="stretch", antialias=True, **options)[0]  # noqa: E731
        return apply(build, image, device=device, format=source)[0]

    def pillow(image):
        return planar(np.asarray(Image.fromarray(image).resize((20, 10), Image.BILINEAR)))

    video, floats = noise((90, 80)), noise((31, 45), "f4")
    same(fitted(video, "nv12"), pillow(cv2.cvtColor(video, cv2.COLOR_YUV2RGB_NV12)))
    same(fitted(floats, format="gray"), pillow(floats), 1e-3)


def test_the_boxes_of_a_detr_stay_on_the_device_for_the_tracker(driver):
    logits, boxes = queries(100, 92)
    pair = n.frames([np.concatenate([logits, boxes], 2)] * 2)
    parts = n.nn.slice(pair, np.s_[..., :92]), n.nn.slice(pair, np.s_[..., 92:])
    stats = finish(Graph(tracks=n.track(n.detections(*parts))), driver, strict=True)[1]
    assert list(stats.stages)[-1].endswith("detections+track")


def gaussian_overlap(a, b):
    """One minus the Hellinger distance between the Gaussians that have the moments of two rotated boxes."""
    turns = [cv2.getRotationMatrix2D((0, 0), -np.degrees(float(box[4])), 1)[:, :2] for box in (a, b)]
    first, second = (
        turn @ np.diag(box[2:4] ** 2 / 12) @ turn.T for turn, box in zip(turns, (a, b), strict=True)
    )
    mean, offset, det = (first + second) / 2, a[:2] - b[:2], np.linalg.det
    distance = (
        offset @ np.linalg.solve(mean, offset) / 8 + np.log(det(mean) / np.sqrt(det(first) * det(second))) / 2
    )
    return 1 - np.sqrt(1 - np.exp(-distance))


@pytest.mark.parametrize("layout", ["yolov8", "end2end"])
def test_rotated_boxes_are_suppressed_as_gaussians_and_have_opencvs_corners(device, layout):
    random, count = np.random.default_rng(3), 110
    sides = scene(count, 1)[0].clip(0.05, 0.95) * (WIDTH, HEIGHT, 90, 40)
    boxes = np.column_stack([sides, random.uniform(-1, 3, count)])
    chances = np.float32(random.random((count, 2)) ** 2)
    kinds, scores = chances.argmax(1), chances.max(1)
    kept = [k for k in np.argsort(-scores) if scores[k] > 0.3]
    output = np.column_stack([boxes[:, :4], scores, kinds, boxes[:, 4]])
    if layout == "yolov8":
        output, passing = np.column_stack([boxes[:, :4], chances, boxes[:, 4]]).T, kept
        rivals = [[j for j in passing[:place] if kinds[j] == kinds[k]] for place, k in enumerate(passing)]
        kept = [
            k
            for k, js in zip(passing, rivals, strict=True)
            if all(gaussian_overlap(boxes[j], boxes[k]) <= 0.45 for j in js)
        ]
        assert 10 < len(kept) < len(passing) - 10

    def build(image, tensor):
        geometry = n.letterbox(image, width=WIDTH, height=HEIGHT, fit="stretch")[1]
        return n.rotated_boxes(tensor, geometry=geometry, threshold=0.3)

    found, corners = apply(build, PICTURE, np.float32(output[None]).copy(), device=device)
    points = np.stack([cv2.boxPoints((box[:2], box[2:4], np.degrees(box[4]))) for box in boxes[kept]])
    same(corners, np.float32(points[:, [3, 2, 1, 0]] / (0.5, 0.4)), 1e-3)
    upright = np.hstack([points.min(1), points.max(1)])
    same(rows(found), expected(upright, kinds[kept], scores[kept], threshold=0.3), 1e-3)
    assert (found["track_id"] == -1).all()
