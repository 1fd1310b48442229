"""What goes round a model: letterbox, detections and crops."""

import cv2
import numpy as np
import pytest

from aclflow import DETECTION, Graph, GraphError, Param
from aclflow import nodes as n
from aclflow.compiler.program import lower
from aclflow.compiler.render.step import render
from aclflow.graph.spec import describe, plain_spec
from aclflow.ir.routine import Target
from aclflow.nodes.detection._padding import padded_count
from tests.support import apply, device_stats, finish, noise, same

MEAN, STD = (120, 115, 100), (60, 57, 58)


def planar(picture, mean=0, std=1):
    return ((np.atleast_3d(picture).astype("f4") - np.float32(mean)) / np.float32(std)).transpose(2, 0, 1)


def opencv_letterbox(rgb, width, height, fit):
    scale = (min if fit == "pad" else max)(width / rgb.shape[1], height / rgb.shape[0])
    size = (width, height) if fit == "stretch" else [max(1, round(side * scale)) for side in rgb.shape[1::-1]]
    small, (across, down) = cv2.resize(rgb, size), (width - size[0], height - size[1])
    if fit == "crop":
        return small[-down // 2 :, -across // 2 :][:height, :width], size, (-(-across // 2), -(-down // 2))
    bars = down // 2, down - down // 2, across // 2, across - across // 2
    return cv2.copyMakeBorder(small, *bars, cv2.BORDER_CONSTANT, value=(114,) * 3), size, (bars[2], bars[0])


@pytest.mark.parametrize(("format", "fit"), [("nv12", "pad"), ("i420", "stretch"), ("bgr", "crop")])
def test_letterbox_equals_opencv(device, format, fit):
    for height, width in [(90, 160), (122, 50), (12, 20), (128, 192), (2, 400)]:
        image = noise((height, width, 3) if format == "bgr" else (height * 3 // 2, width))
        rgb = cv2.cvtColor(
            image, cv2.COLOR_BGR2RGB if format == "bgr" else getattr(cv2, f"COLOR_YUV2RGB_{format.upper()}")
        )
        expected, size, corner = opencv_letterbox(rgb, 96, 64, fit)
        tensor, geometry = apply(
            lambda s: n.letterbox(s, width=96, height=64, mean=MEAN, std=STD, fit=fit),
            image,
            device=device,
            format=format,
        )
        same(tensor, planar(expected, MEAN, STD)[None], 1e-5)
        same(geometry, np.float32([size[0] / width, size[1] / height, *corner, width, height, 96, 64]))


@pytest.mark.parametrize("format", ["nv12", "i420"])
def test_letterbox_is_one_launch(driver, format):
    frames = n.frames([noise((135, 160)), noise((1080, 1280)), noise((18, 20))], format)
    tensor, geometry = n.letterbox(frames, width=96, height=64, mean=MEAN, std=STD)
    assert device_stats(finish(Graph(tensor=tensor, geometry=geometry), driver)[1], driver).launches == 3


def test_letterbox_takes_any_picture():
    def fitted(image, source=None, **options):
        build = lambda s: n.letterbox(s, width=20, height=10, fit="stretch", **options)[0]  # noqa: E731
        return apply(build, image, device="cpu", format=source)[0]

    rgba, floats = noise((31, 45, 4)), noise((31, 45, 3), "f4")
    same(fitted(rgba, format="bgr"), planar(cv2.resize(rgba, (20, 10))[..., 2::-1]))
    same(fitted(rgba, format="gray"), planar(cv2.resize(cv2.cvtColor(rgba, cv2.COLOR_RGBA2GRAY), (20, 10))))
    same(fitted(rgba[..., 0]), planar(cv2.resize(rgba, (20, 10))[..., [0, 0, 0]]))
    same(fitted(floats), planar(cv2.resize(floats, (20, 10))), 0.01)
    deep = np.full((30, 40), 512 << 6, np.uint16)
    same(fitted(deep, "p010"), np.full((3, 10, 20), 130, "f4"), 1)


def scene(count, classes, seed=0):
    """Crowded boxes as centres and sizes from 0 to 1, and their scores."""
    random = np.random.default_rng(seed)
    boxes = np.hstack([random.uniform(-0.05, 1.05, (count, 2)), random.uniform(0.05, 0.4, (count, 2))])
    return boxes.astype("f4"), (random.random((count, classes)) ** 6).astype("f4")


def corners_of(boxes):
    return np.concatenate([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)


def offsets_of(boxes, priors):
    return np.concatenate(
        [
            (boxes[..., :2] - priors[:, :2]) / priors[:, 2:] / 0.1,
            np.log(boxes[..., 2:] / priors[:, 2:]) / 0.2,
        ],
        -1,
    )


def opencv_detections(corners, scores, threshold, max_overlap, size=None):
    """Rows of x, y, width, height, class and score."""
    corners = corners.astype(float)
    cut = corners if size is None else corners.clip(0, np.tile(size, 2))
    box, kind = np.nonzero((scores > threshold) & (cut[:, 2:] > cut[:, :2]).all(1)[:, None])
    moved = corners[box] + 1000  # OpenCV keeps classes apart only for positive places
    rectangles = np.hstack([moved[:, :2], moved[:, 2:] - moved[:, :2]])
    kept = cv2.dnn.NMSBoxesBatched(rectangles, scores[box, kind], kind, 0, max_overlap)
    box, kind = box[list(kept)], kind[list(kept)]
    return np.column_stack([cut[box, :2], cut[box, 2:] - cut[box, :2], kind, scores[box, kind]])


def rows(found):
    assert found.dtype == DETECTION
    assert (found["track_id"] == -1).all()
    return np.column_stack([found[name] for name in DETECTION.names[:6]]).astype(float)


@pytest.mark.parametrize("fit", ["pad", "stretch"])
@pytest.mark.parametrize("layout", ["ssd", "ssd with priors", "yolov5", "yolov8"])
def test_detections_equal_opencv(device, layout, fit):
    (boxes, scores), options = scene(2100, 3), {}
    if layout == "ssd":
        outputs = [scores, corners_of(boxes)]
    elif layout == "ssd with priors":
        options["priors"] = scene(2100, 1, seed=1)[0]
        outputs = [scores, offsets_of(boxes, options["priors"])]
    elif layout == "yolov5":
        objectness = np.linspace(0.5, 1, 2100, dtype="f4")[:, None]
        outputs, scores = [np.hstack([boxes * 64, objectness, scores])], scores * objectness
    else:
        outputs = [np.hstack([boxes * 64, scores]).T]
    counted = scores * (np.arange(3) > 0 if "ssd" in layout else scores == scores.max(1, keepdims=True))
    places = corners_of(boxes) * (320, 320, 320, 320) - (0, 60, 0, 60)
    if fit == "stretch":
        places = corners_of(boxes) * (320, 200, 320, 200)
    expected = opencv_detections(places, counted, 0.4, 0.3, (320, 200))

    def build(image, *tensors):
        geometry = n.letterbox(image, width=64, height=64, fit=fit)[1]
        found = n.detections(
            *tensors, geometry=geometry, threshold=0.4, max_overlap=0.3, capacity=50, **options
        )
        return found, n.count(found)

    found, total = apply(build, noise((200, 320)), *(each[None] for each in outputs), device=device)
    assert total == len(expected) > 50
    same(rows(found), expected[:50], 0.01)


def test_thresholds_may_be_params_and_nonsense_is_left_out(device):
    boxes, scores = scene(300, 1)
    corners, threshold, overlap = corners_of(boxes), Param(0.2), Param(0.5)
    scores[:5] = [[np.nan], [1], [1], [1], [1]]
    corners[1:5] = [np.nan, 0, 1, 1], [0, 0, np.inf, 1], [0.5, 0.5, 0.5, 0.6], [0.5, 0.5, 0.4, 0.4]
    graph = Graph(found=n.detections(n.input("s"), n.input("b"), threshold=threshold, max_overlap=overlap))
    for threshold.value, overlap.value in [(0.2, 0.5), (0.6, 0.1), (0, 1), (1, 0.5)]:
        found = graph.apply(s=scores, b=corners, device=device, strict=True)["found"]
        same(rows(found), opencv_detections(corners[5:], scores[5:], threshold.value, overlap.value), 1e-5)


def test_all_boxes_contend_and_ties_go_to_the_first(device):
    places = np.arange(5000, dtype="f4")[:, None]
    scores = np.where(places % 10 == 0, 0.6, 0.7).astype("f4")

    def build(*outputs):
        found = n.detections(*outputs, capacity=4096)
        return found, n.count(found)

    found, total = apply(
        build, scores, places * np.float32([1, 0, 1, 0]) + np.float32([0, 0, 1, 1]), device=device
    )
    assert total == 5000
    same(found["x"], places[scores > 0.65][:4096])


def test_geometry_may_be_the_stretched_image_or_come_by_any_way():
    boxes, scores = scene(40, 2)

    def build(image, *outputs):
        geometry = n.letterbox(n.box(image, 3), width=8, height=8, fit="stretch")[1]
        halves = [n.cast(each, "float16") for each in outputs]
        return [
            n.detections(*halves, geometry=each, threshold=0.1)
            for each in (geometry, n.hold(geometry), image)
        ]

    expected = opencv_detections(corners_of(boxes) * (30, 20, 30, 20), scores * (0, 1), 0.1, 0.45, (30, 20))
    for found in apply(build, noise((20, 30)), scores[None], corners_of(boxes)[None], device="cpu"):
        same(rows(found), expected, 0.05)


def boxes_at(*sides):
    return np.array([(*each, 0, 1, -1) for each in sides], DETECTION)


def test_crops_equal_opencv_for_any_number_of_boxes(device):
    image = noise((60, 80, 3))
    framed = np.pad(image, ((50, 50), (50, 50), (0, 0)), constant_values=9).astype("f4")
    inside = [(3, 5, 40, 30), (0, 0, 80, 60), (70, 50, 10, 10), (8, 9, 1, 1)]
    sides = [*inside, (-20, -9, 40, 33), (60, 50, 45, 45), (90, 10, 20, 20)]
    shown = [sides, [], sides[:1], sides[2:5], sides * 10]
    frames = n.frames([image] * len(shown))
    turns = iter(shown)
    boxes = n.map(lambda _: boxes_at(*next(turns)), frames)
    cut = n.crops(frames, boxes, width=14, height=11, mean=MEAN, std=STD, value=9)
    results = finish(Graph(cut=cut, after=n.nn.relu(cut)), device, strict=True)[0]
    for frame, own in zip(results, shown, strict=True):
        parts = [cv2.resize(framed[y + 50 : y + 50 + h, x + 50 : x + 50 + w], (14, 11)) for x, y, w, h in own]
        expected = np.float32([planar(part, MEAN, STD) for part in parts]).reshape(-1, 3, 11, 14)
        same(frame["cut"], expected, 0.01 / 57)
        same(frame["after"], expected.clip(0), 0.01 / 57)


@pytest.mark.parametrize("format", ["rgb", "nv12"])
def test_another_number_of_boxes_needs_no_new_kernel(format):
    def sources(count):
        cut = n.crops(n.input("image", format), n.input("boxes"), width=32, height=32)
        image = describe((180, 160, 3) if format == "rgb" else (270, 160), np.dtype("u1"), format)
        specs = image, plain_spec((padded_count(count), 4), "f4")
        made, target = cut._port.node, Target("opencl", "strips", max_buffers=8)
        ports = {each._port: spec for each, spec in zip(made.streams, specs, strict=True)}
        program = lower([made], ports, [cut._port], "cl", target)
        return frozenset(each.source for step in program.steps for each in render(step, target))

    assert len({sources(count) for count in (0, 2, 3, 9, 40, 700)}) == 1


def test_crops_of_nonsense_are_blank(device):
    boxes = boxes_at((np.nan, 0, 5, 5), (0, 0, np.inf, 5), (1e30, -1e30, 3e38, 5), (-500, -500, -3, 0))
    build = lambda s, b: n.crops(s, b, width=14, height=11, mean=MEAN, std=STD, value=9)  # noqa: E731
    blank = planar(np.full((11, 14, 3), 9), MEAN, STD)
    same(apply(build, noise((60, 80, 3)), boxes, device=device), np.stack([blank] * 4), 1e-5)


def test_every_node_sees_one_row_for_each_box():
    def build(image, boxes):
        cut = n.when(boxes, n.crops(image, boxes, width=8, height=6, format="gray"))
        return n.count(cut), n.map(len, n.nn.relu(cut)), n.cast(cut, "uint8"), n.previous(cut), n.hold(cut)

    image = noise((20, 20))
    count, length, *others = apply(build, image, boxes_at(*[(2, 3, 8, 6)] * 3), device="cpu")
    assert count == length == 3
    for each in others:
        same(each, np.tile(image[3:9, 2:10], (3, 1, 1, 1)).astype(each.dtype))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s, t: n.letterbox(s, width=Param(8), height=8), "letterbox.*width decides a shape"),
        (lambda s, t: n.letterbox(s, width=8, height=8, fit="fill"), "fit='fill'.*'pad'"),
        (lambda s, t: n.letterbox(s, width=8, height=8, mean=(1, 2)), "mean=.*3 channels"),
        (lambda s, t: n.letterbox(t, width=8, height=8), "letterbox.*image"),
        (lambda s, t: n.detections(t, t, t), "takes boxes of shape"),
        (lambda s, t: n.detections(t, t, t, layout="detr"), "not 3 streams"),
        (lambda s, t: n.detections(t, t), r"layout='ssd' takes.*\(1, 6, 9\)"),
        (lambda s, t: n.detections(t, n.letterbox(s, width=8, height=8)[1]), "geometry="),
        (lambda s, t: n.detections(t, geometry=s), "YOLO.*letterbox"),
        (lambda s, t: n.detections(t, t, priors=[1, 2]), r"priors=.*\(boxes, 4\)"),
        (lambda s, t: n.detections(t, max_overlap=2), "max_overlap=2.*0 to 1"),
        (lambda s, t: n.crops(s, t, width=8, height=8), "crops.*DETECTION"),
    ],
)
def test_errors(build, message):
    def everything(s, t):
        built = build(s, t)
        return s, t, built[0] if isinstance(built, tuple) else built

    with pytest.raises(GraphError, match=message):
        apply(everything, noise((9, 9, 3)), noise((1, 6, 9), "f4"), device="cpu")
