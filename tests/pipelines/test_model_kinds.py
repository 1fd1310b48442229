"""`detect`, `classify` and `n.detections` read a model rightly, or refuse it and say what it seems to be."""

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
        self.nodes, self.weights, self.side = [], [], side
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
        results = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs]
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


def detr(net, names=("logits", "pred_boxes")):
    return dict(
        zip(
            names,
            [net.values(noise((1, 100, 92), "f4") / 50), net.scores(np.full((1, 100, 4), 0.3))],
            strict=True,
        )
    )


def end_to_end(net):
    return {"output0": net.values(np.tile([10, 10, 50, 50, 0.9, 0], (1, 300, 1)))}


def anchor_free_pair(net):
    boxes, scores = one_object(CELLS)
    return {"a": net.scores(scores), "b": net.values(corners_of(boxes))}


OTHERS = {
    "pose": (pose, {"task": "pose", "kpt_shape": "[1, 3]"}, "pose"),
    "segmentation": (segmentation, {"task": "segment"}, "segmentation"),
    "rotated": (
        lambda net: yolov8(net, net.values(np.full((1, 1, CELLS), 0.7))),
        {"task": "obb"},
        "rotated-box",
    ),
    "end to end": (end_to_end, {"task": "detect", "end2end": "True"}, "end-to-end"),
    "detr": (detr, {}, "DETR"),
    "detr with other names": (lambda net: detr(net, "ab"), {}, "DETR"),
    "rt-detr": (lambda net: yolov5(net, count=300, unit=SIDE), {}, "RT-DETR"),
    "raw yolox": (lambda net: yolov5(net, count=CELLS, unit=SIDE), {}, "YOLOX"),
    "decoded yolox": (lambda net: yolov5(net, count=CELLS), {}, "YOLOX"),
    "normalised yolov8": (lambda net: yolov8(net, unit=SIDE), {}, "normalised"),
    "yolo-nas": (anchor_free_pair, {}, "YOLO-NAS"),
    "classifier": (
        lambda net: {"logits": net.values(np.ones((1, 1000)))},
        {"task": "classify"},
        "classifier",
    ),
}


def found(pipeline, model, **settings):
    streams = pipeline(n.frames([PICTURE]), model, **settings)
    del streams["video"]
    return finish(Graph(**streams))[0][0]


def by_nodes(frames, model):
    tensor, geometry = n.letterbox(frames, width=SIDE, height=SIDE)
    return {"video": frames, "boxes": n.detections(*n.onnx(model, tensor).values(), geometry=geometry)}


@pytest.mark.parametrize("stated", ["nothing", "names", "all"])
@pytest.mark.parametrize("kind", OTHERS)
def test_other_kinds_of_model_are_refused(tmp_path, kind, stated):
    build, metadata, family = OTHERS[kind]
    metadata = {"nothing": {}, "names": {"names": NAMES}, "all": {"names": NAMES, **metadata}}[stated]
    if "detr" in kind:
        metadata.pop("names", None)
    model = (net := Net()).save(tmp_path, build(net), **metadata)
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
    for metadata, message in [({"task": "pose"}, "task 'pose'"), ({}, "outside 0 to 1")]:
        model = (net := Net()).save(tmp_path, pose(net), **metadata)
        with pytest.raises(GraphError, match=message):
            found(pipelines.detect, model, layout="yolov8")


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
    assert (ids, list(run.stats().stages)) == ([[1], [1]], ["1: detections+track"])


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


@pytest.mark.parametrize("shape", [(1, 100, 6), (1, 300, 7), (20, 7), (1, 1, 200, 7)])
def test_a_list_of_finished_boxes_is_refused(tmp_path, shape):
    model = (net := Net()).save(tmp_path, {"output": net.values(np.zeros(shape))})
    with pytest.raises(GraphError, match="seems to be an end-to-end"):
        found(pipelines.detect, model)
