"""Detection layers, against ONNX Runtime, OpenCV and plain loops."""

import cv2
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

from aclflow import Graph, GraphError, Param
from aclflow import nodes as n
from aclflow.nodes import nn
from tests.nodes.detection.test_detections import boxes_at, corners_of, offsets_of, opencv_detections, scene
from tests.support import apply, finish, noise, same


def test_top_k_is_a_stable_sort(device):
    x = np.round(noise((3, 50, 4), "f4") / 40)
    x[0, :3, 0] = np.inf, -0.0, -np.inf
    long = np.round(noise((70_000,), "f4"))
    results = apply(
        lambda s, t: [*nn.top_k(s, 7, axis=1), *nn.top_k(s, 4, largest=False), *nn.top_k(t, 3)],
        x,
        long,
        device=device,
    )
    orders = (
        np.argsort(-x, 1, "stable")[:, :7],
        np.argsort(x, 2, "stable"),
        np.argsort(-long, kind="stable")[:3],
    )
    for number, (source, order, axis) in enumerate(zip((x, x, long), orders, (1, 2, 0), strict=True)):
        same(results[2 * number], np.take_along_axis(source, order, axis))
        same(results[2 * number + 1], order)


def test_top_labels(device):
    logits = np.float32([[0, 2, 1, 2], [5, -1, 0, 4]])
    build = lambda s: [*n.top_labels(s, 3, names=list("abcd"), softmax=True), *n.top_labels(s)]  # noqa: E731
    names, chances, classes, scores = apply(build, logits[..., None, None], device=device)
    assert names == [["b", "d", "c"], ["a", "d", "c"]]
    assert classes.tolist() == [[1, 3, 2, 0], [0, 3, 2, 1]]
    same(scores, -np.sort(-logits))
    same(chances, np.exp(scores[:, :3]) / np.exp(logits).sum(1, keepdims=True), 1e-5)


@pytest.mark.parametrize("count", [0, 3])
def test_labels_of_crops_have_a_row_for_each_box(count):
    def build(image, boxes):
        return n.top_labels(n.crops(image, boxes, width=1, height=1), 1, names=["red", "green", "blue"])

    boxes = boxes_at((2, 0, 1, 1), (0, 0, 1, 1), (1, 0, 1, 1))[:count]
    names, scores = apply(build, np.eye(3, dtype="u1")[None] * 9, boxes, device="cpu")
    assert names == [["blue"], ["red"], ["green"]][:count]
    same(scores, np.full((count, 1), 9, "f4"))


@pytest.mark.parametrize(("samples", "aligned"), [(0, True), (2, False)])
def test_roi_align_equals_onnx_runtime(device, samples, aligned):
    x, boxes = noise((2, 3, 9, 12), "f4"), corners_of(scene(12, 1)[0]) * np.float32([48, 36, 48, 36])
    mode = "half_pixel" if aligned else "output_half_pixel"
    options = {"output_width": 3, "output_height": 2, "spatial_scale": 0.25, "sampling_ratio": samples}
    feed = {"x": x, "boxes": boxes, "items": np.arange(12) // 6}
    graph = helper.make_graph(
        [helper.make_node("RoiAlign", list(feed), ["y"], coordinate_transformation_mode=mode, **options)],
        "align",
        [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
            for k, v in feed.items()
        ],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 16)])
    [expected] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    build = lambda s, b: nn.roi_align(s, b, width=3, height=2, scale=0.25, samples=samples, aligned=aligned)  # noqa: E731
    same(apply(build, x, boxes.reshape(2, 6, 4), device=device), expected, 1e-3)


def test_prior_boxes(device):
    def build(s):
        options = {
            "width": 40,
            "height": 20,
            "min_sizes": [4, 30],
            "max_sizes": [9, 30],
            "aspect_ratios": [1, 4],
        }
        return nn.prior_boxes(s, **options), nn.prior_boxes(s, **options, clip=True)

    sizes = (4, 4), (6, 6), (8, 2), (2, 8), (30, 30), (30, 30), (60, 15), (15, 60)
    expected = np.float32([(x, y, *size) for y in (5, 15) for x in (4, 12, 20, 28, 36) for size in sizes])
    expected /= (40, 20, 40, 20)
    plain, clipped = apply(build, noise((1, 3, 2, 5), "f4"), device=device)
    same(plain, expected, 1e-6)
    same(corners_of(clipped), corners_of(expected).clip(0, 1), 1e-6)


def test_decode_boxes_undoes_the_encoding(device):
    priors, boxes = scene(30, 1)[0] * 100, scene(120, 1, seed=1)[0].reshape(2, 2, 30, 4) * 100
    offsets = offsets_of(boxes, priors).transpose(0, 2, 1, 3).reshape(2, 30, 8)
    last = np.float32([0, 0, 1, 1])

    def build(s, given):
        centred = nn.decode_boxes(s, given, variances=(0.1, 0.2), centered=True)
        options = {"variances": (0.1, 0.1, 0.2, 0.2), "inclusive": True, "width": 90, "height": 70}
        return centred, nn.decode_boxes(s, corners_of(priors) - last, **options)

    expected = corners_of(boxes).transpose(0, 2, 1, 3)
    centred, inclusive = apply(build, offsets, priors, device=device)
    same(centred, expected.reshape(2, 30, 8), 1e-3)
    same(inclusive, (expected - last).clip(0, np.float32([89, 69, 89, 69])).reshape(2, 30, 8), 1e-3)


def test_nms_of_many_frames_equals_opencv(device):
    scenes = [scene(2400, 1, seed) for seed in range(5)]
    frames = n.frames([np.hstack([corners_of(b), s]).reshape(2, 1200, 5) for b, s in scenes])
    boxes, scores = (n.map(cut, frames) for cut in (lambda a: a[..., :4].copy(), lambda a: a[..., 4].copy()))
    indices, count = nn.nms(boxes, scores, threshold=0.7, max_overlap=0.2, capacity=32)
    counts = set()
    for frame, (b, s) in zip(finish(Graph(i=indices, c=count), device, strict=True)[0], scenes, strict=True):
        for item, part in enumerate((slice(1200), slice(1200, None))):
            rectangles = np.hstack([corners_of(b[part])[:, :2], b[part, 2:]])
            kept = list(cv2.dnn.NMSBoxes(rectangles, s[part, 0], 0.7, 0.2))[:32]
            assert (frame["i"][item].tolist(), frame["c"][item]) == ((kept + [-1] * 32)[:32], len(kept))
            counts.add(len(kept))
    assert min(counts) < 32 == max(counts)


def check_rows(results, item, expected):
    boxes, scores, classes, counts = (each[item] for each in results)
    assert 3 < counts == len(expected) < len(boxes)
    found = np.column_stack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2], classes, scores])
    same(found[:counts], expected, 1e-4)
    assert (found[counts:] == (0, 0, 0, 0, -1, 0)).all()


def test_detection_layers_equal_opencv(device):
    priors, (boxes, scores) = scene(150, 1, seed=1)[0], scene(300, 4)
    boxes, scores = boxes.reshape(2, 150, 4), scores.reshape(2, 150, 4)

    def build(s, offsets):
        options = {"threshold": 0.3, "max_overlap": 0.3, "capacity": 99}
        return [
            *nn.detection_output(s, offsets, priors, contenders=20, **options),
            *nn.detection_post_process(s, offsets, priors, per_class=True, **options),
            *nn.detection_post_process(s, offsets, priors, **options),
        ]

    results = apply(build, scores, offsets_of(boxes, priors), device=device)
    for item, (corners, own) in enumerate(zip(corners_of(boxes), scores, strict=True)):
        leading = own * (own >= np.sort(own, 0)[-20]) * (0, 1, 1, 1)
        check_rows(results[:4], item, opencv_detections(corners, leading, 0.3, 0.3))
        check_rows(results[4:8], item, opencv_detections(corners, own[:, 1:], 0.3, 0.3))
        any_class = opencv_detections(corners, own[:, 1:].max(1, keepdims=True), 0.3, 0.3)
        any_class[:, 4] = [np.argwhere(own[:, 1:] == score)[0, 1] for score in any_class[:, 5]]
        check_rows(results[8:], item, any_class)


@pytest.mark.parametrize("extra", [0, 1])
def test_proposals_equal_a_plain_loop(device, extra):
    anchors = np.float32([[-8, -8, 8, 8], [-20, -10, 20, 10]])
    scores, offsets = noise((1, 2, 6, 7), "f4"), (noise((1, 8, 6, 7), "f4") - 100) / 400
    found = []
    for y, x, a in np.ndindex(6, 7, 2):
        size, moves = anchors[a, 2:] - anchors[a, :2] + extra, offsets[0, 4 * a : 4 * a + 4, y, x]
        centre, half = (
            anchors[a, :2] + (8 * x, 8 * y) + size * (0.5 + moves[:2]),
            size * np.exp(moves[2:]) / 2,
        )
        corners = np.clip([centre - half, centre + half - extra], 0, (56 - extra, 48 - extra))
        found.append([*corners[0], *(corners[1] + extra), scores[0, a, y, x] + 1000])
    best = np.array(sorted(found, key=lambda row: -row[4])[:60])
    best = best[(best[:, 2:4] - best[:, :2]).min(1) >= 12]
    expected = opencv_detections(best[:, :4], best[:, 4:], 0, 0.5) - (0, 0, extra, extra, 0, 1000)
    options = {"step": 8, "min_size": 12, "max_overlap": 0.5, "contenders": 60, "inclusive": bool(extra)}
    build = lambda s, o: nn.proposals(s, o, anchors, width=56, height=48, capacity=50, **options)  # noqa: E731
    boxes, strengths, counts = apply(build, scores, offsets, device=device)
    check_rows([boxes, strengths, np.where(np.arange(50) < counts[:, None], 0, -1), counts], 0, expected)


def test_yolo(device):
    x = noise((2, 14, 3, 3), "f4") / 100
    expected = 1 / (1 + np.exp(-x))
    expected[:, [2, 3, 9, 10]] = x[:, [2, 3, 9, 10]]
    same(apply(lambda s: nn.yolo(s, 2), x, device=device), expected, 1e-5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: nn.top_k(s, 6), "top_k.*k=6.*has 5"),
        (lambda s: n.top_labels(s), r"top_labels.*\(N, classes\)"),
        (lambda s: nn.nms(s, s), r"nms.*\(\.\.\., N, 4\)"),
        (lambda s: nn.nms(s, s, threshold=Param(1)), "threshold.*fixed number"),
        (lambda s: [nn.yolo(s, 3)], "multiple of 8"),
        (lambda s: [nn.roi_align(s, [1, 2, 3, 4], width=2, height=2)], r"\(1, R, 4\)"),
        (lambda s: [nn.decode_boxes(s, [[0, 0, 1, 1]])], r"4 \* classes"),
        (lambda s: [nn.prior_boxes(s, width=9, height=9, min_sizes=[3], max_sizes=[4, 5])], "max_sizes"),
        (lambda s: nn.proposals(s, s, [[0, 0, 1, 1]], width=9, height=9), "1 anchors"),
        (lambda s: nn.detection_output(s, s, [[0, 0, 1, 1]]), r"\(N, boxes"),
    ],
)
def test_errors(build, message):
    with pytest.raises(GraphError, match=message):
        apply(build, noise((1, 6, 4, 5), "f4"), device="cpu")
