"""`segment` and `pose` agree with Ultralytics' own predictions, on its real architectures with random weights."""

from unittest import mock

import cv2
import numpy as np
import pytest

from aclflow import Graph
from aclflow import nodes as n
from aclflow.pipelines import pose, segment
from tests.support import finish, makers

pytestmark = pytest.mark.heavy

# For each size, whether its padding is a whole number of the prototypes' cells. Where it is not, Ultralytics
# interpolates twice, which moves the outlines a little, and the masks of random weights have very long outlines.
SIZES = {(375, 500): True, (810, 1080): True, (376, 495): False}
FRAMES = [cv2.resize(makers.PICTURES[-1], size) for size in SIZES]


@pytest.fixture(
    scope="module",
    params=[
        (f"{family}n-{task}", nms)
        for family, nms in [("yolov8", None), ("yolo11", None), ("yolo26", False), ("yolov8", True)]
        for task in ("seg", "pose")
    ],
    ids=lambda case: f"{case[0]} nms={case[1]}",
)
def exported(request, tmp_path_factory):
    """Whether a model holds its own NMS, its path, and Ultralytics' results for each of `FRAMES`."""
    name, nms = request.param
    with mock.patch.object(makers, "PICTURES", FRAMES):  # the weights are calibrated on the pictures
        return nms, *makers.ultralytics_export(name, tmp_path_factory.mktemp("yolo"), nms)


def test_it_agrees_with_ultralytics(device, exported):
    has_nms, path, expected = exported
    graph = Graph(**(segment if "seg" in path.name else pose)(n.frames(FRAMES), path, threshold=0.3))
    frames = finish(graph, device, strict=not has_nms)[0]
    assert sum(len(frame["boxes"]) for frame in frames[:2]) >= 3
    for frame, theirs, is_aligned in zip(frames, expected, SIZES.values(), strict=True):
        boxes, wanted = frame["boxes"], theirs.boxes.data.numpy()
        x, y = boxes["x"], boxes["y"]
        ours = np.column_stack(
            [x, y, x + boxes["width"], y + boxes["height"], boxes["score"], boxes["idx_class"]]
        )
        # Ultralytics keeps boxes that lie wholly in the padding, and drops those whose masks are empty.
        visible = np.flatnonzero((wanted[:, 2:4] > wanted[:, :2]).all(1))
        matches = [abs(ours - wanted[k]).max(1).argmin() for k in visible]
        if not matches:
            assert not len(ours)
            continue
        np.testing.assert_allclose(ours[matches], wanted[visible], atol=0.2)
        others = np.setdiff1d(np.arange(len(ours)), matches)
        if "keypoints" in frame:
            assert not len(others)
            points, reference = frame["keypoints"][matches], theirs.keypoints.data.numpy()[visible]
            np.testing.assert_allclose(points[..., :2], reference[..., :2], atol=0.2)
            np.testing.assert_allclose(points[..., 2], reference[..., 2], atol=0.005)
            continue
        masks, reference = frame["masks"][matches], theirs.masks.data.numpy()[visible] > 0
        assert frame["masks"][others].sum() <= 0.001 * reference.sum()
        assert (masks != reference).sum() < (0.001 if is_aligned else 0.03) * reference.sum()
