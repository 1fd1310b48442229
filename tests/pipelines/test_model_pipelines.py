"""The `detect` and `classify` pipelines."""

import json
from itertools import islice

import cv2
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

from aclflow import Graph, GraphError, pipelines
from aclflow import nodes as n
from tests.cli.test_command import python
from tests.nodes.detection.test_detections import boxes_at, opencv_detections, opencv_letterbox, planar, rows
from tests.support import apply, device_stats, finish, noise, same

RFB, SLIM = "version-RFB-320.onnx", "version-slim-320_simplified.onnx"


def saved(folder, text, names=None, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 13]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    onnx.helper.set_model_props(model, {"names": names} if names else {})
    onnx.save(model, path := folder / "model.onnx")
    return path


def one_frame(pipeline, picture, model, **settings):
    return finish(Graph(**pipeline(n.frames([picture]), model, **settings)))[0][0]


def test_both_ultraface_models_find_the_face(data):
    frames, models = n.video(data / "video" / "book.mkv"), data / "models"
    found = {name: pipelines.detect(frames, models / name)["boxes"] for name in (RFB, SLIM)}
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(models / RFB, options)
    with Graph(picture=frames, **found).run() as run:
        for frame in islice(run, 0, 30, 6):
            tensor = planar(cv2.resize(frame["picture"], (320, 240)), 127, 128)[None]
            [scores], [corners] = session.run(None, {"input": tensor})
            expected = opencv_detections(
                corners * (640, 480, 640, 480), scores * (0, 1), 0.5, 0.45, (640, 480)
            )
            assert len(expected) == 1
            same(rows(frame[RFB]), expected, 0.05)
            same(rows(frame[SLIM]), expected, 12)


def test_the_command_draws_and_lists_the_face(data, tmp_path):
    cv2.imwrite(tmp_path / "face.png", cv2.VideoCapture(data / "video" / "book.mkv").read()[1])
    (tmp_path / "names.txt").write_text("background\nface\n")
    words = [
        "run",
        "detect",
        "face.png",
        "--device",
        "cpu",
        "--output",
        "drawn.mp4",
        "--results",
        "found.jsonl",
    ]
    settings = ["--set", f"model={data / 'models' / SLIM}", "--set", "labels=names.txt"]
    ended = python("-m", "aclflow", *words, *settings, cwd=tmp_path)
    assert ended.returncode == 0, ended.stderr
    [box] = json.loads((tmp_path / "found.jsonl").read_text())["boxes"]
    change = cv2.absdiff(
        cv2.VideoCapture(tmp_path / "drawn.mp4").read()[1], cv2.imread(tmp_path / "face.png")
    )
    x, y, width, height = (round(box[name]) for name in ("x", "y", "width", "height"))
    assert change[y + height - 1, x : x + width].mean() > 5 * change.mean()


def tiny_yolo(folder):
    """Sixteen boxes in a grid. The score of class 0, 1 or 2 is how red, green or blue its cell is."""
    text = """yolo (float[1, 3, 32, 32] image) => (float[1, 7, 16] found) {
        cells = AveragePool <kernel_shape = [8, 8], strides = [8, 8]> (image)
        scores = Reshape(cells, flat)
        found = Concat <axis = 1> (boxes, scores)
    }"""
    y, x = 4 + 8 * np.indices((4, 4)).reshape(2, -1)
    boxes = np.float32([[x, y, [8] * 16, [8] * 16]])
    return saved(folder, text, "{0: 'red', 1: 'green', 2: 'blue'}", flat=[1, 3, 16], boxes=boxes)


def test_a_frame_goes_to_detections_with_one_upload_and_one_download(driver, copying, tmp_path):
    picture = np.zeros((64, 128, 3), np.uint8)
    picture[32:, 64:96, 2] = 255
    frames = n.frames([cv2.cvtColor(picture, cv2.COLOR_RGB2YUV_I420)] * 3, "i420")
    graph = Graph(boxes=pipelines.detect(frames, tiny_yolo(tmp_path))["boxes"])
    results, stats, _ = finish(graph, twin := copying(driver), strict=True)
    for frame in results:
        same(rows(frame["boxes"]), [[64.0, 32, 32, 32, 2, 1]], 0.02)
    assert (device_stats(stats, twin).uploads, device_stats(stats, twin).downloads) == (3, 3)


def test_detect_draws_the_names_that_the_model_holds(tmp_path):
    picture = np.zeros((128, 128, 3), np.uint8)
    picture[64:96, :32, 1] = 255
    model = tiny_yolo(tmp_path)
    drawn = [
        one_frame(pipelines.detect, picture, model, labels=each)["video"]
        for each in (None, ["", "green"], ["", "x"])
    ]
    assert (drawn[0] == drawn[1]).all()
    assert (drawn[0] != drawn[2]).any()


@pytest.mark.parametrize("count", [0, 3])
def test_a_model_of_batch_one_takes_crops(tmp_path, count):
    text = """tint (float[1, 3, 2, 2] image) => (float[1, 3] means) {
        means = ReduceMean <axes = [2, 3], keepdims = 0> (image)
    }"""
    model, picture = saved(tmp_path, text), noise((2, 6, 3))
    boxes = boxes_at(*[(2 * k, 0, 2, 2) for k in range(count)])
    build = lambda s, b: n.onnx(model, n.crops(s, b, width=2, height=2))["means"]  # noqa: E731
    expected = picture.reshape(2, 3, 2, 3).mean((0, 2), "f4")[:count]
    same(apply(build, picture, boxes, device="cpu"), expected, 1e-3)


def test_an_ssd_of_logits_and_offsets_needs_its_priors(tmp_path):
    text = """ssd (float[1, 3, 2, 4] image) => (float[1, 1, 4] a, float[1, 1, 2] b) {
        moves = Conv(image, still)
        logits = Conv(image, bright)
        a = Reshape(moves, flat)
        b = Reshape(logits, flat)
    }"""
    bright = np.stack([np.zeros((3, 2, 4), "f4"), np.full((3, 2, 4), 1 / 24, "f4")])
    model = saved(tmp_path, text, flat=[1, 1, -1], still=np.zeros((4, 3, 2, 4), "f4"), bright=bright)
    white = np.full((10, 20, 3), 255, np.uint8)
    with pytest.raises(GraphError, match=r"offsets from priors.*priors=FILE"):
        one_frame(pipelines.detect, white, model)
    np.save(tmp_path / "priors.npy", [[0.5, 0.5, 0.5, 0.2]])
    found = one_frame(pipelines.detect, white, model, priors=tmp_path / "priors.npy")["boxes"]
    same(rows(found), [[5, 4, 10, 2, 1, 1 / (1 + np.exp(-1))]], 1e-4)


@pytest.mark.parametrize("ending", ["Identity", "Softmax"])
@pytest.mark.parametrize("taken", ["float[N, 3, H, W]", "uint8[1, 224, 224, 3]"])
def test_classify_works_out_the_input_and_the_softmax(tmp_path, taken, ending):
    text = f"""net ({taken} image) => (float[1, 7] scores) {{
        floats = Cast <to = 1> (image)
        means = ReduceMean <axes = {[2, 3] if "float" in taken else [1, 2]}, keepdims = 0> (floats)
        logits = MatMul(means, weights)
        scores = {ending}(logits)
    }}"""
    weights, picture = noise((3, 7), "f4") / 5000, noise((90, 160, 3)) // np.uint8([1, 2, 3])
    picture[:, :20] = 255
    normalisation = (np.float32([0.485, 0.456, 0.406]) * 255, np.float32([0.229, 0.224, 0.225]) * 255)
    tensor = planar(opencv_letterbox(picture, 224, 224, "crop")[0], *normalisation * ("float" in taken))
    chances = np.exp(tensor.mean((1, 2), dtype=float) @ weights)
    best = np.argsort(-chances)[:5]
    frame = one_frame(
        pipelines.classify, picture, saved(tmp_path, text, weights=weights), labels=list("abcdefg")
    )
    same(frame["classes"], best)
    same(frame["scores"], np.float32(chances[best] / chances.sum()), 1e-4)
    assert frame["labels"] == ["abcdefg"[number] for number in best]
    assert (frame["video"] != picture).any()


@pytest.mark.parametrize(
    ("pipeline", "settings", "message"),
    [
        (pipelines.detect, {"model": None}, "--set model="),
        (pipelines.classify, {"model": "absent.onnx"}, "no file 'absent.onnx'"),
        (pipelines.detect, {"labels": "absent.txt"}, "labels='absent.txt' cannot be read"),
        (pipelines.detect, {"priors": "absent.npy"}, "priors='absent.npy' cannot be read"),
        (pipelines.detect, {"layout": "rcnn"}, "layout='rcnn'.*'ssd'"),
        (pipelines.detect, {"width": 64}, r"must be float32 of shape \(1, 3, 32, 32\)"),
        (pipelines.classify, {}, r"seems to be a detector.*\(1, 7, 16\).*use detect"),
    ],
)
def test_errors(tmp_path, pipeline, settings, message):
    with pytest.raises(GraphError, match=message):
        one_frame(pipeline, noise((9, 9, 3)), **{"model": tiny_yolo(tmp_path), **settings})
