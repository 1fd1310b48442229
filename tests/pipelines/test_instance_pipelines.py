"""The `segment` and `pose` pipelines, on small models whose outputs are known."""

import json

import numpy as np
import pytest

from aclflow import Graph, GraphError, Masks
from aclflow import nodes as n
from aclflow.pipelines import pose, segment
from tests.nodes.detection.test_instance_heads import (
    ANCHORS,
    COEFFICIENTS,
    KINDS,
    PROTOTYPES,
    ROWS,
    SIDE,
    check_masks,
    head,
)
from tests.pipelines.test_model_kinds import NAMES, Net
from tests.support import finish, noise, same

PICTURE = noise((150, 300, 3))
POINTS = np.random.default_rng(0).uniform((0, 16, 0), (64, 48, 1), (ANCHORS, 17, 3)).astype("f4")


def model(folder, *outputs, **metadata):
    net = Net(SIDE)
    folder.mkdir(exist_ok=True)
    return net.save(folder, {f"output{k}": net.values(each) for k, each in enumerate(outputs)}, **metadata)


def segmenter(folder, layout="yolov8", **metadata):
    return model(folder, head(layout, COEFFICIENTS), PROTOTYPES, **metadata)


def poser(folder, layout="yolov8", **metadata):
    return model(folder, head(layout, POINTS.reshape(ANCHORS, -1)), **metadata)


def placed_points():
    return ((POINTS[ROWS] - (0, 16, 0)) * (300 / 64, 300 / 64, 1)).astype("f4")


@pytest.mark.parametrize("layout", ["yolov8", "end2end"])
def test_segment(device, tmp_path, layout):
    path = segmenter(tmp_path, layout, task="segment", names=NAMES, end2end=str(layout == "end2end"))
    [frame], _, _ = finish(Graph(**segment(n.frames([PICTURE]), path)), device, strict=True)
    assert list(frame) == ["video", "boxes", "masks"]
    assert frame["boxes"]["idx_class"].tolist() == KINDS
    check_masks(frame["masks"], frame["boxes"], COEFFICIENTS[ROWS], np.s_[4:12], (150, 300))
    assert (frame["video"] != PICTURE).any(2)[frame["masks"].any(0)].all()


@pytest.mark.parametrize("layout", ["yolov8", "end2end"])
def test_pose(device, tmp_path, layout):
    path = poser(tmp_path, layout, kpt_shape="[17, 3]", names=NAMES, end2end=str(layout == "end2end"))
    [frame], _, _ = finish(Graph(**pose(n.frames([PICTURE]), path)), device, strict=True)
    assert list(frame) == ["video", "boxes", "keypoints"]
    same(frame["keypoints"], placed_points(), 0.01)
    x, y = np.rint(frame["keypoints"][frame["keypoints"][..., 2] >= 0.5][:, :2]).astype(int).T
    assert (frame["video"][y.clip(0, 149), x.clip(0, 299)] == (255, 64, 0)).all()


def test_they_pass_on_antialias(tmp_path):
    for pipeline, build in ((segment, segmenter), (pose, poser)):
        with pytest.raises(GraphError, match="antialias='lanczos' is not valid"):
            pipeline(n.frames([PICTURE]), build(tmp_path, "end2end"), antialias="lanczos")


def test_models_without_metadata(tmp_path):
    frames = n.frames([PICTURE])
    masks = segment(frames, segmenter(tmp_path / "a"), labels=["a", "b", "c"])["masks"]
    points = pose(frames, poser(tmp_path / "b"), kpt_shape=(17, 3))["keypoints"]
    coco = pose(frames, poser(tmp_path / "c", "end2end"))["keypoints"]
    [frame], _, _ = finish(Graph(masks=masks, points=points, coco=coco))
    assert frame["masks"].shape == (4, 150, 300)
    same(frame["points"], placed_points(), 0.01)
    same(frame["coco"], placed_points(), 0.01)


def test_many_cameras_in_worker_processes_give_results_lines(tmp_path):
    sizes = {"a": (150, 300), "b": (64, 128), "c": (150, 300)}
    frames = n.merge({name: n.frames([noise((*size, 3))] * 3) for name, size in sizes.items()})
    found = segment(frames, segmenter(tmp_path / "a"))
    results = {"boxes": found["boxes"], "masks": found["masks"]}
    results["keypoints"] = pose(frames, poser(tmp_path / "b", kpt_shape="[17, 3]"))["keypoints"]
    graph = Graph(n.write_jsonl(tmp_path / "out.jsonl", results, images=False), **results)
    with graph.run("cpu", processes=2) as run:
        delivered = list(run)
    lines = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert len(delivered) == len(lines) == 9
    for frame in delivered:
        assert isinstance(frame["masks"], Masks)
        check_masks(frame["masks"], frame["boxes"], COEFFICIENTS[ROWS], np.s_[4:12], sizes[frame.source])
        assert (line := frame.to_dict(images=False)) in lines
        assert line["keypoints"] == frame["keypoints"].tolist()
        assert [sum(each["counts"][1::2]) for each in line["masks"]] == frame["masks"].sum((1, 2)).tolist()


def test_batches_of_cameras_of_two_sizes(device, tmp_path):
    path, sizes = segmenter(tmp_path), {f"camera{k}": (32 * (1 + k % 2), 64 * (1 + k % 2)) for k in range(6)}
    frames = n.merge({name: n.frames([noise((*size, 3))] * 4) for name, size in sizes.items()})
    delivered, _, _ = finish(Graph(**segment(frames, path)), device, strict=True)
    assert len(delivered) == 24
    for frame in delivered:
        check_masks(frame["masks"], frame["boxes"], COEFFICIENTS[ROWS], np.s_[4:12], sizes[frame.source])


def test_a_model_of_another_kind_is_sent_to_its_pipeline(tmp_path):
    frames, plain = n.frames([PICTURE]), head("yolov8", np.zeros((ANCHORS, 0)))
    for pipeline, path, message in [
        (pose, segmenter(tmp_path / "1"), "Use the segment pipeline"),
        (pose, segmenter(tmp_path / "2", task="segment"), "Use the segment pipeline"),
        (segment, poser(tmp_path / "3", task="pose"), "Use the pose pipeline"),
        (segment, poser(tmp_path / "4", "end2end"), "Use the pose pipeline"),
        (segment, model(tmp_path / "5", plain), "Use the detect pipeline"),
        (pose, model(tmp_path / "6", plain), "Use the detect pipeline, or .* kpt_shape="),
        (pose, model(tmp_path / "7", plain, task="obb"), "Use the detect pipeline"),
        (segment, model(tmp_path / "8", np.zeros((1, 10))), "Use the classify pipeline"),
        (segment, model(tmp_path / "9", PROTOTYPES), r"n\.unletterbox"),
        (segment, None, r"--set model=FILE\.onnx"),
        (pose, None, r"--set model=FILE\.onnx"),
    ]:
        with pytest.raises(GraphError, match=message):
            pipeline(frames, path)
