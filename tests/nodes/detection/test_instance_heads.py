"""`n.instance_masks` and `n.keypoints`, against NumPy and OpenCV."""

import cv2
import numpy as np
import pytest

from aclflow import Graph, GraphError, Masks, Param
from aclflow import nodes as n
from tests.support import apply, noise, same

SIDE, ANCHORS, CLASSES, CHANNELS = 64, 200, 3, 32
# Centres and sizes in the input, strongest first. Two overlap, and one leaves the frame.
OBJECTS = np.float32(
    [[30.3, 30.1, 24.2, 20.4], [36.1, 33.2, 30.6, 16.2], [58.2, 20.3, 20.2, 30.2], [9.1, 40.2, 5, 3]]
)
ROWS, KINDS, SCORES = [150, 7, 199, 0], [2, 0, 1, 2], [0.9, 0.8, 0.7, 0.6]


def head(layout, extras, objects=OBJECTS, rows=ROWS, kinds=KINDS, scores=SCORES):
    """A model's output with these objects among weak boxes. `extras` has the further values of every row."""
    boxes, chances = (
        np.tile(np.float32([32, 32, 9, 9]), (len(extras), 1)),
        np.full((len(extras), CLASSES), 0.01),
    )
    boxes[rows], chances[rows, kinds] = objects, scores
    if layout == "end2end":
        corners = boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2
        return np.column_stack([*corners, chances.max(1), chances.argmax(1), extras]).astype("f4")[None]
    if layout == "yolov5":
        return np.column_stack([boxes, np.ones(len(extras)), chances, extras]).astype("f4")[None]
    return np.column_stack([boxes, chances, extras]).astype("f4").T[None].copy()


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f4")


COEFFICIENTS, PROTOTYPES = normal(ANCHORS, CHANNELS), normal(1, CHANNELS, 16, 16, seed=1)


def geometry_of(frames, fit="pad"):
    return n.letterbox(frames, width=SIDE, height=SIDE, fit=fit)[1]


def check_masks(masks, boxes, coefficients, kept, size, seen=np.s_[:, :]):
    """`kept` is the part of the prototypes that shows the part `seen` of a frame of `size`."""
    assert isinstance(masks, Masks)
    assert masks.shape == (len(coefficients), *size)
    y, x = np.ogrid[: size[0], : size[1]]
    for mask, box, weights in zip(masks, boxes, coefficients, strict=True):
        logits = np.full(size, -1, "f4")
        logits[seen] = cv2.resize(np.tensordot(weights, PROTOTYPES[0], 1)[kept], logits[seen].shape[::-1])
        inside = (
            (x >= box["x"]) & (x < box["x"] + box["width"]) & (y >= box["y"]) & (y < box["y"] + box["height"])
        )
        assert (abs(logits[mask != (inside & (logits > 0))]) < 1e-3).all()


def segmented(size, output, device, fit="pad", prototypes=PROTOTYPES, **options):
    def build(s, rows, maps):
        return n.instance_masks(rows, maps, geometry=geometry_of(s, fit), **options)

    return apply(build, np.zeros(size, "uint8"), output, prototypes, device=device)


@pytest.mark.parametrize("layout", ["yolov8", "end2end", "yolov5"])
def test_masks_equal_opencvs_resize_of_the_logits(device, layout):
    boxes, masks = segmented((150, 300), head(layout, COEFFICIENTS), device, layout=layout)
    assert boxes[["idx_class", "track_id"]].tolist() == [(kind, -1) for kind in KINDS]
    np.testing.assert_allclose(boxes["x"], (OBJECTS[:, 0] - OBJECTS[:, 2] / 2) * 300 / 64, atol=0.01)
    check_masks(masks, boxes, COEFFICIENTS[ROWS], np.s_[4:12], (150, 300))
    assert (masks[0] & masks[1]).any()


@pytest.mark.parametrize(
    ("size", "fit", "kept", "seen"),
    [
        ((320, 240), "pad", np.s_[:, 2:14], np.s_[:, :]),
        ((100, 200), "corner", np.s_[:8], np.s_[:, :]),
        ((37, 253), "stretch", np.s_[:], np.s_[:, :]),
        ((9, 7), "stretch", np.s_[:], np.s_[:, :]),
        ((96, 192), "crop", np.s_[:], np.s_[:, 48:144]),
    ],
)
def test_masks_for_each_fit(device, size, fit, kept, seen):
    boxes, masks = segmented(size, head("yolov8", COEFFICIENTS), device, fit)
    rows = [ROWS[np.argmin(abs(score - np.array(SCORES)))] for score in boxes["score"]]
    assert len(rows) >= 3
    check_masks(masks, boxes, COEFFICIENTS[rows], kept, size, seen)


def test_the_room_for_masks_follows_the_boxes(device):
    """Frames with no box, a few and very many follow one another, and none loses a mask."""
    size, many = (270, 540), np.arange(ANCHORS)
    crowd = head("end2end", COEFFICIENTS, [32, 32, 70, 70], many, 0, np.linspace(0.9, 0.6, ANCHORS))
    outputs = [head("end2end", COEFFICIENTS, scores=0.1), head("end2end", COEFFICIENTS), crowd]
    order = [0, 1, 2, 1, 0]
    numbers = n.frames(order)
    rows, maps, frames = n.map(
        lambda k: (outputs[k], PROTOTYPES, np.zeros(size, "uint8")), numbers, outputs=3
    )
    boxes, masks = n.instance_masks(rows, maps, geometry=geometry_of(frames))
    with Graph(boxes=boxes, masks=masks, count=n.count(masks)).run(device, strict=True) as run:
        results = list(run)
    for frame, k in zip(results, order, strict=True):
        coefficients = COEFFICIENTS[[[], ROWS, many][k]]
        assert frame["count"] == len(coefficients)
        check_masks(frame["masks"], frame["boxes"], coefficients, np.s_[4:12], size)


def test_capacity_and_float16(device):
    output, maps = head("yolov8", COEFFICIENTS).astype("f2"), PROTOTYPES.astype("f2")
    boxes, masks = segmented((150, 300), output, device, prototypes=maps, capacity=2, threshold=Param(0.3))
    expected = segmented((150, 300), output.astype("f4"), device, prototypes=maps.astype("f4"))
    assert np.array_equal(boxes, expected[0][:2])
    assert np.array_equal(masks, expected[1][:2])


def test_drawing_is_the_same_from_the_device_and_from_the_host(device):
    def build(s, rows, maps, poses):
        boxes, masks = n.instance_masks(rows, maps, geometry=geometry_of(s))
        _, points = n.keypoints(poses, geometry=geometry_of(s))
        forms = [
            (masks, points),
            (n.hold(masks), n.hold(points)),
            (n.map(np.asarray, masks), n.previous(points)),
        ]
        return [masks, *(n.draw_skeleton(n.draw_masks(s, m, boxes, opacity=1), p) for m, p in forms)]

    image, poses = noise((150, 300, 3)), head("end2end", np.abs(normal(ANCHORS, 51)) * 30)
    masks, direct, *others = apply(
        build, image, head("yolov8", COEFFICIENTS), PROTOTYPES, poses, device=device
    )
    assert (direct != image).any(2)[masks.any(0)].all()
    assert (direct != image).any(2)[~masks.any(0)].any()
    for other in others:
        same(other, direct)


def test_a_gate_on_masks_or_keypoints_skips_their_drawing():
    frames = n.frames([noise((32, 64))] * 2)
    rows, maps, poses = n.map(
        lambda _: (head("yolov8", COEFFICIENTS), PROTOTYPES, head("end2end", normal(ANCHORS, 51))),
        frames,
        outputs=3,
    )
    boxes, masks = n.instance_masks(rows, maps, geometry=geometry_of(frames))
    points = n.keypoints(poses)[1]
    graph = Graph(
        a=n.draw_masks(frames, n.every(masks, 2), boxes), b=n.draw_skeleton(frames, n.every(points, 2))
    )
    with graph.run("cpu") as run:
        assert [[each is None for each in frame.values()] for frame in run] == [[False] * 2, [True] * 2]


@pytest.mark.parametrize(("layout", "shape"), [("yolov8", (5, 3)), ("yolov8", (4, 2)), ("end2end", (17, 3))])
def test_keypoints_are_in_the_frame(device, layout, shape):
    given = np.random.default_rng(3).uniform(-5, 70, (ANCHORS, *shape)).astype("f4")
    threshold = Param(0.5)

    def build(s, rows):
        options = {"kpt_shape": None if shape == (17, 3) else shape, "threshold": threshold}
        return *n.keypoints(rows, geometry=geometry_of(s), **options), n.keypoints(rows, **options)[1]

    arrays = np.zeros((150, 300), "uint8"), head(layout, given.reshape(ANCHORS, -1))
    boxes, points, raw = apply(build, *arrays, device=device)
    expected = np.ones((4, shape[0], 3), "f4")
    expected[..., : shape[1]] = given[ROWS]
    same(raw, expected, 1e-4)
    expected[..., :2] = ((expected[..., :2] - (0, 16)) * 300 / 64).clip(0, (300, 150))
    same(points, expected, 0.01)
    assert boxes[["idx_class", "track_id"]].tolist() == [(kind, -1) for kind in KINDS]
    threshold.value = 0.95
    same(apply(build, *arrays, device=device)[1], expected[:0])


def test_mistakes_are_explained():
    s, rows = n.input("s"), n.input("rows")
    for shape in ((17, 4), (0, 3), 17, "17x3"):
        with pytest.raises(GraphError, match=r"kpt_shape=.* such as \(17, 3\)"):
            n.keypoints(rows, kpt_shape=shape)
    with pytest.raises(GraphError, match="give kpt_shape="):
        apply(n.keypoints, head("yolov8", np.zeros((ANCHORS, 77))), device="cpu")
    with pytest.raises(GraphError, match="use 'yolov8', 'end2end' or 'yolov5'"):
        n.keypoints(rows, layout="ssd")
    with pytest.raises(GraphError, match="not objects' masks"):
        n.dilate(n.instance_masks(rows, s, geometry=geometry_of(s))[1])
    with pytest.raises(GraphError, match=r"\(1, M, h, w\)"):
        segmented((9, 9), head("yolov8", COEFFICIENTS), "cpu", prototypes=np.tile(PROTOTYPES, (2, 1, 1, 1)))
