"""`embed` finds a model's embedding, for whole frames and for boxes."""

import cv2
import numpy as np
import pytest

from aclflow import DETECTION, Graph, GraphError, pipelines
from aclflow import nodes as n
from tests.pipelines.test_model_pipelines import one_frame, saved
from tests.support import noise, same

PICTURE = noise((4, 4, 3))
PLAIN = {"mean": 0, "std": 1, "fit": "stretch"}
BACKBONE = """backbone (float[N, 3, 4, 4] image) => (float[N, 16, 3] last_hidden_state, float[N, 3] pooler_output,
    float[N, 3, 4, 4] map) <int64[3] shape = {0, 3, 16}> {
    map = Relu(image)
    flat = Reshape(image, shape)
    last_hidden_state = Transpose<perm = [0, 2, 1]>(flat)
    pooler_output = ReduceMax<axes = [2], keepdims = 0>(flat)
}"""


@pytest.mark.parametrize(
    ("output", "expected"),
    [(None, PICTURE.max((0, 1))), ("last_hidden_state", PICTURE[0, 0]), ("map", PICTURE.mean((0, 1)))],
)
def test_it_takes_the_pooled_output_the_first_token_or_the_mean(tmp_path, output, expected):
    model = saved(tmp_path, BACKBONE)
    for normalize, length in ((False, 1), (True, np.linalg.norm(expected))):
        frame = one_frame(pipelines.embed, PICTURE, model, output=output, normalize=normalize, **PLAIN)
        same(frame["embedding"], np.float32(expected / length), 1e-4)


def test_boxes_give_a_row_each(tmp_path, device):
    picture, places = noise((40, 60, 3)), [(0, 0, 8, 8), (20, 10, 16, 24), (44, 4, 12, 8)]
    boxes = np.array([(*each, 0, 1, -1) for each in places], DETECTION)
    streams = pipelines.embed(n.input("image"), saved(tmp_path, BACKBONE), boxes=n.input("boxes"), **PLAIN)
    rows = [
        cv2.resize(np.float32(picture[y : y + h, x : x + w]), (4, 4)).max((0, 1)) for x, y, w, h in places
    ]
    with Graph(rows=streams["embedding"]).run(device, strict=True) as run:
        for count in (3, 0, 1):
            same(run.submit(image=picture, boxes=boxes[:count])["rows"], np.stack(rows)[:count], 0.01)


def test_boxes_of_a_deep_image_are_brought_to_8_bits(tmp_path, device):
    picture, boxes = noise((8, 8, 3)), np.array([(2, 2, 4, 4, 0, 1, -1)], DETECTION)
    streams = pipelines.embed(n.input("image"), saved(tmp_path, BACKBONE), boxes=n.input("boxes"))
    with Graph(rows=streams["embedding"]).run(device, strict=True) as run:
        deep, plain = (run.submit(image=e, boxes=boxes)["rows"] for e in (np.uint16(picture) * 257, picture))
        same(deep, plain, 1e-5)
        with pytest.raises(GraphError, match="range of float32 is unknown"):
            run.submit(image=np.float32(picture), boxes=boxes)


def test_a_map_may_have_its_channels_last(tmp_path):
    model = saved(
        tmp_path, "net (float[1, 4, 4, 3] image) => (float[1, 4, 4, 3] features) {features = Relu(image)}"
    )
    same(
        one_frame(pipelines.embed, PICTURE, model, **PLAIN)["embedding"],
        np.float32(PICTURE.mean((0, 1))),
        1e-4,
    )


def test_the_other_pipelines_point_to_it_and_it_lists_the_outputs(tmp_path):
    model = saved(tmp_path, BACKBONE)
    for pipeline in (pipelines.detect, pipelines.classify):
        with pytest.raises(GraphError, match="Use the embed pipeline"):
            one_frame(pipeline, PICTURE, model)
    with pytest.raises(GraphError, match=r"output='pool' is not valid.*'pooler_output'"):
        one_frame(pipelines.embed, PICTURE, model, output="pool")
