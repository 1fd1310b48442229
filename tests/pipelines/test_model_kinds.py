"""`detect`, `classify` and `n.detections` read a model rightly, or refuse it and say what it seems to be."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from aclflow import Graph, GraphError, pipelines
from aclflow import nodes as n
from tests.nodes.detection.test_detections import corners_of, rows, scene
from tests.support import apply, finish, noise, same

SIDE, CELLS = 160, 20 * 20 + 10 * 10 + 5 * 5
PICTURE = noise((2 * SIDE, 2 * SIDE, 3))
NAMES = "{0: 'person', 1: 'car', 2: 'dog'}"


class Net:
    """Builds a model whose outputs are fixed numbers, passed through the operators that a real one ends in."""

    def __init__(self, side=SIDE):
        self.nodes, self.weights, self.integers, self.side = [], [], [], side
        self.zero = self.op("Mul", self.op("ReduceMean", "image", keepdims=0), np.float32(0))

    def op(self, operator, *inputs, **attributes):
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self.nodes.append(helper.make_node(operator, names, [name := f"n{len(self.nodes)}"], **attributes))
        return name

    def _constant(self, value):
        self.weights.append(numpy_helper.from_array(np.asarray(value), name := f"w{len(self.weights)}"))
        return name

    def values(self, array):
        return self.op("Add", self.zero, np.float32(array))

    def scores(self, chances):
        return self.op("Sigmoid", self.values(np.log(chances / (1 - chances))))

    def joined(self, *parts, axis=1):
        return {"output0": self.op("Concat", *parts, axis=axis)}

    def save(self, folder, outputs, **metadata):
        nodes = self.nodes + [helper.make_node("Identity", [made], [name]) for name, made in outputs.items()]
        image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 3, self.side, self.side])
        kinds = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
        results = [
            helper.make_tensor_value_info(name, kinds[name in self.integers], None) for name in outputs
        ]
        graph = helper.make_graph(nodes, "net", [image], results, self.weights)
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
        helper.set_model_props(model, metadata)
        onnx.save(model, path := folder / "model.onnx")
        return path


def one_object(count, classes=3):
    """Boxes as centres and sizes in pixels, and scores. Only box 7 is an object, of the last class."""
    boxes, scores = scene(count, 1)[0][None] * SIDE, np.full((1, count, classes), 0.001)
    boxes[0, 7], scores[0, 7, -1] = (50, 60, 20, 40), 0.9
    return boxes, scores


def yolov8(net, *extras, classes=3, count=CELLS, unit=1):
    boxes, scores = one_object(count, classes)
    return net.joined(net.values(boxes.mT / unit), net.scores(scores.mT), *extras)


def yolov5(net, classes=3, count=3 * CELLS, unit=1):
    boxes, scores = one_object(count, classes)
    certain = np.full((1, count, 1), 1 - 1e-6)
    return net.joined(net.values(boxes / unit), net.scores(certain), net.scores(scores), axis=2)


def pose(net):
    points = net.op(
        "Concat", net.values(np.full((1, 2, CELLS), 30)), net.scores(np.full((1, 1, CELLS), 0.6)), axis=1
    )
    return net.joined(yolov8(net)["output0"], points)


def segmentation(net):
    return yolov8(net, net.values(noise((1, 32, CELLS), "f4") / 100)) | {
        "output1": net.values(np.ones((1, 32, 4, 4)))
    }


def detr(net, names=("logits", "pred_boxes"), logits=92, queries=100):
    """Query 7 is an object of class 2, with a score of 0.9 after the softmax."""
    chances = np.full((1, queries, logits), 1e-6)
    chances[..., -1], chances[0, 7, [2, -1]] = 1, (0.9, 0.1 - (logits - 2) * 1e-6)
    boxes = one_object(queries)[0].clip(1, SIDE - 1) / SIDE
    return dict(zip(names, [net.values(np.log(chances) + 3), net.scores(boxes)], strict=True))


def rtdetr(net, names=("logits", "pred_boxes"), classes=80):
    boxes, scores = one_object(300, classes)
    scores[0, 7, [-1, 2]] = 0.001, 0.9
    made = [net.values(np.log(scores / (1 - scores))), net.values(boxes / SIDE)]
    return dict(sorted(zip(names, made, strict=True)))


def joined_rtdetr(net):
    boxes, scores = one_object(300)
    return net.joined(net.scores(boxes.clip(1, SIDE - 1) / SIDE), net.scores(scores), axis=2)


def listed(count=300, extra=0):
    """Finished boxes, of which the first is an object."""
    table = np.zeros((1, count, 6 + extra))
    table[0, 0, :6], table[0, 1, :6], table[..., 6:] = (40, 40, 60, 80, 0.9, 2), (5, 5, 50, 50, 0.1, 1), 20
    return table


def end_to_end(net, extra=0):
    return {"output0": net.values(listed(extra=extra))}


def with_nms(net, kind):
    """A model whose NMS leaves one of two boxes, in the forms in which exporters give the result."""
    boxes, scores = np.float32([[[40, 40, 60, 80], [41, 40, 60, 80]]]), np.zeros((1, 3, 2))
    scores[0, 2] = 0.9, 0.8
    limits = np.int64([10]), np.float32([0.5]), np.float32([0.3])
    picked = net.op("NonMaxSuppression", net.values(boxes), net.values(scores), *limits)
    kinds, chosen = (net.op("Gather", picked, np.int64(k), axis=1) for k in (1, 2))
    sides, chances = net.op("Gather", boxes[0], chosen), net.op("GatherND", net.values(scores), picked)
    if kind == "separate":
        net.integers.append("labels")
        return {"labels": kinds, "boxes": sides, "scores": chances}
    column = lambda name: net.op("Unsqueeze", net.op("Cast", name, to=1), np.int64([1]))  # noqa: E731
    image = column(net.op("Gather", picked, np.int64(0), axis=1))
    if kind == "yolov7":
        return {"output": net.op("Concat", image, sides, column(kinds), column(chances), axis=1)}
    return {"graph2_flat_predictions": net.op("Concat", image, sides, column(chances), column(kinds), axis=1)}


def dets_and_labels(net, order=1):
    """Finished boxes with their scores, and classes, from a graph that does not show how it selects them."""
    net.integers.append("labels")
    kinds = net.op("Cast", net.values(listed()[..., 5]), to=onnx.TensorProto.INT64)
    return dict([("dets", net.values(listed()[..., :5])), ("labels", kinds)][::order])


def yolox(net):
    """The object is in column 3 and row 3 of the grid whose stride is 16."""
    raw, scores = np.zeros((1, CELLS, 4)), np.full((1, CELLS, 4), 0.001)
    raw[0, 433], scores[0, 433, [0, 3]] = (0.125, 0.75, np.log(20 / 16), np.log(40 / 16)), (1 - 1e-6, 0.9)
    return net.joined(net.values(raw), net.scores(scores), axis=2)


def decoded_yolox(net):
    net.zero = net.op("Sub", net.op("Exp", net.zero), np.float32(1))
    return yolov5(net, count=CELLS)


def yolov6(net):
    boxes, scores = one_object(CELLS)
    return net.joined(net.values(boxes), np.ones((1, CELLS, 1), "f4"), net.scores(scores), axis=2)


def rotated(net):
    boxes, scores = one_object(CELLS)
    boxes[0, 7, 2:] = 40, 20
    return net.joined(
        net.values(boxes.mT), net.scores(scores.mT), net.values(np.full((1, 1, CELLS), np.pi / 2))
    )


def anchor_free_pair(net):
    boxes, scores = one_object(CELLS)
    return {"a": net.scores(scores), "b": net.values(corners_of(boxes))}


STATED = {"names": NAMES, "author": "Ultralytics"}
KNOWN = {
    "pose": (pose, {**STATED, "task": "pose", "kpt_shape": "[1, 3]"}),
    "pose with no names": (pose, {"kpt_shape": "[1, 3]"}),
    "segmentation": (segmentation, {**STATED, "task": "segment"}),
    "bare segmentation": (segmentation, {}),
    "rotated": (rotated, {**STATED, "task": "obb"}),
    "end to end": (end_to_end, {**STATED, "task": "detect", "end2end": "True"}),
    "bare end to end": (end_to_end, {}),
    "end-to-end pose": (lambda net: end_to_end(net, 6), {"kpt_shape": "[2, 3]", "end2end": "True"}),
    "detr": (detr, {}),
    "detr with other names": (lambda net: detr(net, "ab"), {}),
    "rt-detr": (rtdetr, {}),
    "rf-detr": (lambda net: rtdetr(net, ("labels", "dets"), 91), {}),
    "ultralytics' rt-detr": (
        joined_rtdetr,
        {**STATED, "task": "detect", "head": "RTDETRDecoder"},
    ),
    "yolox": (yolox, {}),
    "decoded yolox": (decoded_yolox, {}),
    "yolov6": (yolov6, {}),
    "nms with separate outputs": (lambda net: with_nms(net, "separate"), {}),
    "dets and labels": (dets_and_labels, {}),
    "labels and dets": (lambda net: dets_and_labels(net, -1), {}),
    "yolov7 with nms": (lambda net: with_nms(net, "yolov7"), {}),
    "yolo-nas with nms": (lambda net: with_nms(net, "nas"), {}),
}
OTHERS = {
    "pose": (pose, "pose"),
    "rotated": (rotated, "rotated-box"),
    "detr of five logits": (lambda net: detr(net, logits=5), "DETR"),
    "normalised yolov5": (lambda net: yolov5(net, count=300, unit=SIDE), "RT-DETR"),
    "yolov5 with a box for each cell": (lambda net: yolov5(net, count=CELLS), "YOLOv6"),
    "normalised yolov8": (lambda net: yolov8(net, unit=SIDE), "normalised"),
    "yolo-nas": (anchor_free_pair, "YOLO-NAS"),
    "classifier": (lambda net: {"logits": net.values(np.ones((1, 1000)))}, "classifier"),
}


def found(pipeline, model, **settings):
    streams = pipeline(n.frames([PICTURE]), model, **settings)
    del streams["video"]
    return finish(Graph(**streams))[0][0]


def by_nodes(frames, model, layout=None, constants=()):
    tensor, geometry = n.letterbox(frames, width=SIDE, height=SIDE)
    outputs = n.onnx(model, tensor, *constants).values()
    return {"video": frames, "boxes": n.detections(*outputs, geometry=geometry, layout=layout)}


@pytest.mark.parametrize("kind", KNOWN)
def test_each_family_is_recognised_and_read(tmp_path, kind):
    build, metadata = KNOWN[kind]
    model = (net := Net()).save(tmp_path, build(net), **metadata)
    for pipeline in (pipelines.detect, by_nodes):
        boxes = found(pipeline, model)["boxes"]
        same(rows(boxes), [[80, 80, 40, 80, 2, 0.9]], 1e-3)
        assert boxes["track_id"] == -1
    for pipeline in (pipelines.classify, pipelines.embed):
        with pytest.raises(GraphError, match="seems to be"):
            found(pipeline, model)


@pytest.mark.parametrize(
    ("config", "build"),
    [
        ({"id2label": dict(enumerate("abcd"))}, lambda net: detr(net, logits=5)),
        ({"model_type": "detr"}, lambda net: detr(net, logits=5)),
        ({"id2label": dict(enumerate("abcde"))}, lambda net: rtdetr(net, classes=5)),
        (
            {"id2label": dict.fromkeys(range(92), "a"), "model_type": "d_fine"},
            lambda net: rtdetr(net, classes=92),
        ),
    ],
)
def test_a_config_tells_a_softmax_from_a_sigmoid(tmp_path, config, build):
    model = (net := Net()).save(tmp_path, build(net))
    (tmp_path / "config.json").write_text(json.dumps(config))
    for pipeline in (pipelines.detect, by_nodes):
        same(rows(found(pipeline, model)["boxes"]), [[80, 80, 40, 80, 2, 0.9]], 1e-3)


@pytest.mark.parametrize("stated", [{}, {"names": NAMES}])
@pytest.mark.parametrize("kind", OTHERS)
def test_a_model_of_uncertain_kind_is_refused(tmp_path, kind, stated):
    build, family = OTHERS[kind]
    model = (net := Net()).save(tmp_path, build(net), **stated)
    for pipeline in (pipelines.detect, by_nodes):
        with pytest.raises(GraphError, match=f"seems to be [^:]*{family}"):
            found(pipeline, model)
    if kind != "classifier":
        with pytest.raises(GraphError, match=r"seems to be .*classify needs"):
            found(pipelines.classify, model)


@pytest.mark.parametrize("stated", [False, True])
@pytest.mark.parametrize("classes", [1, 2, 80, 600])
@pytest.mark.parametrize("build", [yolov5, yolov8])
def test_plain_yolo_is_read_with_any_number_of_classes(tmp_path, build, classes, stated):
    metadata = {"task": "detect", "names": str(dict.fromkeys(range(classes), "thing"))} if stated else {}
    model = (net := Net()).save(tmp_path, build(net, classes=classes), **metadata)
    for pipeline in (pipelines.detect, by_nodes):
        same(rows(found(pipeline, model)["boxes"]), [[80, 80, 40, 80, classes - 1, 0.9]], 1e-3)


def test_a_model_of_any_size_takes_the_size_that_it_states(tmp_path):
    net = Net(side="side")
    model = net.save(tmp_path, yolov8(net), task="detect", imgsz="[160, 160]", names=NAMES)
    same(rows(found(pipelines.detect, model)["boxes"]), [[80, 80, 40, 80, 2, 0.9]], 1e-3)


def test_a_layout_settles_a_doubt_but_not_what_is_known(tmp_path):
    model = (net := Net()).save(tmp_path, yolov5(net, count=CELLS))
    same(rows(found(pipelines.detect, model, layout="yolov5")["boxes"]), [[80, 80, 40, 80, 2, 0.9]], 1e-3)
    for metadata, message in [({"task": "classify"}, "task 'classify'"), ({}, "outside 0 to 1")]:
        model = (net := Net()).save(tmp_path, pose(net), **metadata)
        with pytest.raises(GraphError, match=message):
            found(pipelines.detect, model, layout="yolov8")


@pytest.mark.parametrize(
    ("layout", "build"),
    [("yolox", decoded_yolox), ("rtdetr", lambda net: rtdetr(net, ("labels", "dets"), 4))],
)
def test_a_layout_covers_the_variants_of_its_family(tmp_path, layout, build):
    model = (net := Net()).save(tmp_path, build(net))
    for pipeline in (pipelines.detect, by_nodes):
        same(rows(found(pipeline, model, layout=layout)["boxes"]), [[80, 80, 40, 80, 2, 0.9]], 1e-3)


@pytest.mark.parametrize("layout", [None, "rtdetr", "end2end"])
def test_rtdetrs_own_export_is_told_its_size_and_read(tmp_path, layout):
    net, (boxes, scores) = Net(), one_object(20)
    sides = net.op("Cast", net.op("Tile", "orig_target_sizes", np.int64([1, 2])), to=1)
    corners = net.op("Mul", net.values(corners_of(boxes)[0] / SIDE), sides)
    best = net.op("TopK", net.op("Flatten", net.scores(scores)), np.int64([10]))
    net.nodes[-1].output.append("places")
    net.integers.append("labels")
    outputs = {
        "labels": net.op("Mod", "places", np.int64(3)),
        "boxes": net.op("Gather", corners, net.op("Div", "places", np.int64(3))),
        "scores": best,
    }
    proto = onnx.load(model := net.save(tmp_path, outputs))
    proto.graph.input.append(
        helper.make_tensor_value_info("orig_target_sizes", onnx.TensorProto.INT64, ["N", 2])
    )
    onnx.save(proto, model)
    for pipeline, settings in ((pipelines.detect, {}), (by_nodes, {"constants": [[[SIDE, SIDE]]]})):
        same(
            rows(found(pipeline, model, layout=layout, **settings)["boxes"]), [[80, 80, 40, 80, 2, 0.9]], 1e-3
        )


def test_an_ssd_of_four_classes_is_read_in_either_order(tmp_path):
    net, (boxes, scores) = Net(), one_object(50, 4)
    outputs = {"a": net.values(corners_of(boxes) / SIDE), "b": net.scores(scores)}
    for order in (outputs, dict(reversed(outputs.items()))):
        same(
            rows(found(pipelines.detect, net.save(tmp_path, order))["boxes"]),
            [[80, 80, 40, 80, 3, 0.9]],
            1e-3,
        )


def test_one_logit_is_not_given_to_a_softmax(tmp_path):
    model = (net := Net()).save(tmp_path, {"logit": net.values([[-2]])})
    with pytest.raises(GraphError, match="softmax is always 1"):
        found(pipelines.classify, model)
    assert found(pipelines.classify, model, softmax=False)["scores"] == [-2]


def test_values_out_of_range_are_refused_on_each_device(device):
    def decode(*outputs, **options):
        def build(image, *tensors):
            return n.detections(*tensors, geometry=n.letterbox(image, width=SIDE, height=SIDE)[1], **options)

        return apply(build, PICTURE, *map(np.float32, outputs), device=device)

    boxes, scores = one_object(CELLS)
    v8 = lambda *parts: np.concatenate(parts, 2).mT.copy()  # noqa: E731
    same(rows(decode(v8(boxes, scores))), [[80, 80, 40, 80, 2, 0.9]], 1e-3)
    one_logit = scores.copy()
    one_logit[0, -1, -1] = -0.5
    assert len(decode(v8(boxes, one_logit), layout="yolov8")) == 1
    fractions, few = boxes[:, :50] / SIDE, scores[:, :50]
    for outputs, message in [
        ([v8(boxes, one_logit)], "outside 0 to 1"),
        ([v8(boxes / SIDE, scores)], "YOLO's are in pixels"),
        ([v8(boxes, scores[..., :2], np.full((1, CELLS, 1), 0.7))], "as an angle is"),
        ([few * 5, corners_of(fractions)], "outside 0 to 1"),
        ([few, fractions], "not corners"),
        ([few, corners_of(fractions) * SIDE], "SSD's are from 0 to 1"),
    ]:
        with pytest.raises(GraphError, match=message):
            decode(*outputs)


def test_a_later_frame_out_of_range_fails_after_the_frames_before_it():
    boxes, scores = one_object(40)
    good = np.float32(np.concatenate([boxes, scores], 2)).mT.copy()
    graph, counts = Graph(count=n.count(n.detections(n.frames([good, good, good * 2])))), []
    with pytest.raises(GraphError, match="outside 0 to 1"), graph.run("cpu") as run:
        counts.extend(frame["count"] for frame in run)
    assert counts == [1, 1]


def test_the_check_of_ranges_holds_within_the_stage_of_the_nodes_that_read_the_boxes(device):
    boxes, scores = one_object(40)
    good = np.float32(np.concatenate([boxes, scores], 2)).mT.copy()
    graph, ids = Graph(tracks=n.track(n.detections(n.frames([good, good, good * 2])))), []
    with pytest.raises(GraphError, match=r"^detections .*outside 0 to 1"), graph.run(device) as run:
        ids.extend(frame["tracks"]["track_id"].tolist() for frame in run)
    assert (ids, list(run.stats().stages)) == ([[-1], [1]], ["1: detections+track"])


@pytest.mark.parametrize("pipeline", [pipelines.detect, pipelines.classify])
def test_a_pipeline_passes_float16_to_its_model(tmp_path, pipeline):
    net = Net()
    net.zero = net.op("ReduceMean", net.op("Exp", net.op("Add", "image", np.float32(20))), keepdims=0)
    net.zero = net.op("Mul", net.zero, np.float32(0))
    model = net.save(
        tmp_path, yolov8(net) if pipeline is pipelines.detect else {"logits": net.values([[1, 2]])}
    )
    found(pipeline, model)
    with pytest.raises(GraphError, match="float16"):
        found(pipeline, model, float16=True)


@pytest.mark.parametrize(
    ("build", "count", "classes", "named"),
    [
        (yolov8, 16, 80, False),
        (yolov5, 16, 80, False),
        (yolov5, 100, 2, False),
        (yolov5, 100, 1, True),
        (yolov5, 300, 3, True),
    ],
)
def test_plain_yolo_is_read_with_few_boxes(tmp_path, build, count, classes, named):
    metadata = {"names": str(dict.fromkeys(range(classes), "thing"))} if named else {}
    model = (net := Net()).save(tmp_path, build(net, classes=classes, count=count), **metadata)
    same(rows(found(pipelines.detect, model)["boxes"]), [[80, 80, 40, 80, classes - 1, 0.9]], 1e-3)


@pytest.mark.parametrize("shape", [(1, 300, 7), (20, 7), (1, 1, 200, 7)])
def test_a_list_of_boxes_in_an_unknown_order_is_refused(tmp_path, shape):
    model = (net := Net()).save(tmp_path, {"output": net.values(np.zeros(shape))})
    with pytest.raises(GraphError, match="seems to be an end-to-end"):
        found(pipelines.detect, model)
