from functools import partial

import cv2
import numpy as np
import pytest

from aclflow import Graph, GraphError
from aclflow import nodes as n
from tests.support import apply, noise, on, same

WIDTH, HEIGHT, ROWS = 96, 64, 126  # YOLOX has 126 cells in a tile of this size.
GRID = np.array([(x, y, s, s) for s in (8, 16, 32) for y in range(0, HEIGHT, s) for x in range(0, WIDTH, s)])


@pytest.mark.parametrize("shape", [(1, 1), (37, 200), (64, 96), (150, 97)])
def test_tiles_are_slices_that_cover_the_image(device, shape):
    image = noise((*shape, 3))
    options = {"width": WIDTH, "height": HEIGHT, "overlap": 20, "mean": 100, "std": 2, "format": "bgr"}
    tensor, geometry = apply(partial(n.tiles, **options), image, device=device)
    padded = np.pad(image, ((0, HEIGHT), (0, WIDTH), (0, 0)), constant_values=114)
    corners = (-geometry[:, 2:4]).astype(int)
    expected = np.float32([padded[y : y + HEIGHT, x : x + WIDTH, ::-1] for x, y in corners])
    same(tensor, (expected.transpose(0, 3, 1, 2) - 100) / 2, 1e-4)
    for starts, tile, side in zip(map(np.unique, corners.T), (WIDTH, HEIGHT), shape[::-1], strict=True):
        assert (starts[0], starts[-1] + tile) == (0, max(side, tile))
        assert (np.diff(starts) <= tile - 20).all()
        assert (len(starts) - 1) * (tile - 20) + 20 < side or len(starts) == 1


def seen(tile):
    """What a perfect detector finds: the corners, class and score of each level of gray. Parts score higher."""
    boxes = []
    for level in np.unique(tile[0])[1:]:
        x, y, width, height = cv2.boundingRect(np.uint8(tile[0] == level))
        boxes.append((x, y, x + width, y + height, level % 2, 0.95 - width * height / 20_000))
    return np.float32(boxes).reshape(-1, 6)


def encoded(layout, tile):
    boxes = seen(tile)
    count, size = len(boxes), np.float32([WIDTH, HEIGHT] * 2)
    corners, scores = np.zeros((ROWS, 4), np.float32), np.zeros((ROWS, 2), np.float32)
    corners[:count], scores[np.arange(count), boxes[:, 4].astype(int)] = boxes[:, :4], boxes[:, 5]
    centres = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, (corners[:, 2:] - corners[:, :2]).clip(1e-3)])
    best, kinds, ones = scores.max(1, keepdims=True), scores.argmax(1)[:, None], np.ones((ROWS, 1))
    offsets = np.hstack([(centres[:, :2] - GRID[:, :2]) / GRID[:, 2:], np.log(centres[:, 2:] / GRID[:, 2:])])
    chances = scores.clip(1e-6)
    return {
        "ssd": [np.hstack([1 - best, scores]), corners / size],
        "yolov5": [np.hstack([centres, ones, scores])],
        "yolov8": [np.hstack([centres, scores]).T],
        "yolox": [np.hstack([offsets, ones, scores])],
        "detr": [np.log(np.hstack([chances, 1 - best])), centres / size],
        "rtdetr": [np.log(chances / (1 - chances)), centres / size],
        "end2end": [np.hstack([corners, best, kinds])],
        "lists": [corners, best[:, 0], kinds[:, 0]],
    }[layout]


def detect(layout, image, device, overlap=20, **options):
    def network(tensor):
        return [np.float32(each) for each in zip(*map(partial(encoded, layout), tensor), strict=True)]

    def build(s):
        tensor, geometry = n.tiles(s, width=WIDTH, height=HEIGHT, overlap=overlap, value=0, format="gray")
        outputs = n.map(network, tensor, outputs=len(encoded(layout, np.zeros((1, 1, 1)))))
        return n.detections(*outputs, geometry=geometry, layout=layout.replace("lists", "end2end"), **options)

    return apply(build, image, device=device)


def scene(shape, rectangles):
    image = np.zeros(shape, np.uint8)
    for level, (x, y, width, height) in enumerate(rectangles, 1):
        image[y : y + height, x : x + width] = level
    return image


def sides(boxes):
    return sorted(tuple(round(each) for each in box) for box in boxes[["x", "y", "width", "height"]].tolist())


# In one tile, in an overlap of two and of four, cut by an edge, over three tiles, and in the corner.
OBJECTS = [
    (5, 5, 9, 9),
    (78, 3, 10, 12),
    (80, 48, 9, 9),
    (160, 20, 25, 14),
    (20, 75, 215, 22),
    (238, 138, 12, 12),
]


@on("cpu")
@pytest.mark.parametrize("layout", ["ssd", "yolov5", "yolov8", "yolox", "detr", "rtdetr", "end2end", "lists"])
def test_each_object_is_reported_once_and_whole(device, layout):
    found = detect(layout, scene((150, 250), OBJECTS), device)
    assert sides(found) == sorted(OBJECTS)
    assert (np.diff(found["score"]) <= 0).all()
    assert (found["track_id"] == -1).all()


@pytest.mark.parametrize("overlap", [0, 0.2, 0.6])
def test_objects_anywhere_are_joined(device, overlap):
    random = np.random.default_rng(4)
    for shape in [(30, 40), *[(192, 288)] * 4]:
        rectangles, taken = [], np.zeros(shape, bool)
        for _ in range(40):
            width, height = random.integers(6, 20 + random.choice([0, shape[0] // 2]), 2).clip(
                max=shape[0] - 1
            )
            x, y = (random.integers(0, side) for side in (shape[1] - width, shape[0] - height))
            if not taken[max(y - 5, 0) : y + height + 5, max(x - 5, 0) : x + width + 5].any():
                taken[y : y + height, x : x + width] = True
                rectangles.append((x, y, width, height))
        assert sides(detect("yolov8", scene(shape, rectangles), device, overlap)) == sorted(rectangles)


def test_no_objects_and_too_many(device):
    assert not len(detect("yolov8", scene((150, 250), []), device))
    image = scene((150, 250), OBJECTS)
    assert (
        detect("yolov8", image, device, capacity=2).tolist() == detect("yolov8", image, device)[:2].tolist()
    )


def bright_pixels_model(path, batch):
    """A model that lists a box of 4x4 at each bright pixel, so the length of its output varies."""
    onnx = pytest.importorskip("onnx")
    text = f"""
        <ir_version: 8, opset_import: ["": 17]>
        boxes (float[{batch}, 1, {HEIGHT}, {WIDTH}] x) => (float[N, 6] y)
        <float[4, 6] pick = {{0,0,0,0,0,0, 0,0,0,0,0,0, 0,1,0,1,0,0, 1,0,1,0,0,0}}, float[6] rest = {{0,0,4,4,0.9,0}}>
        {{
            places = NonZero(x)
            rows = Transpose(places)
            real = Cast<to = 1>(rows)
            corners = MatMul(real, pick)
            y = Add(corners, rest)
        }}"""
    onnx.save(onnx.parser.parse_model(text), path)
    return path


@pytest.mark.parametrize("batch", [1, "batch"])
def test_a_model_may_find_another_number_of_boxes_in_each_tile(tmp_path, batch):
    s = n.input("image")
    tensor, geometry = n.tiles(s, width=WIDTH, height=HEIGHT, format="gray")
    outputs = n.onnx(bright_pixels_model(tmp_path / "model.onnx", batch), tensor)
    graph = Graph(boxes=n.detections(outputs[0], geometry=geometry, layout="end2end"))
    for points in ([], [(200, 100)], [(5, 5), (30, 9), (85, 50), (200, 100)]):
        image = scene((150, 250), [(*each, 1, 1) for each in points])
        assert sides(graph.apply(image=image, device="cpu")["boxes"]) == [(*each, 4, 4) for each in points]


@on("cpu")
def test_a_model_with_a_batch_of_one_takes_all_the_tiles(device, tmp_path):
    onnx = pytest.importorskip("onnx")
    text = f"""
        <ir_version: 8, opset_import: ["": 17]>
        boxes (float[1, 1, {HEIGHT}, {WIDTH}] x) => (float[1, 1, 6] y)
        <int64[3] shape = {{1, 1, 1}}, float[6] pick = {{0,0,0,0,1,0}}, float[6] rest = {{30,20,40,30,0,0}}>
        {{
            brightest = GlobalMaxPool(x)
            one = Reshape(brightest, shape)
            score = Mul(one, pick)
            y = Add(score, rest)
        }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")

    def build(s):
        tensor, geometry = n.tiles(s, width=WIDTH, height=HEIGHT, overlap=0, format="gray")
        return n.detections(n.onnx(tmp_path / "model.onnx", tensor)[0], geometry=geometry, layout="end2end")

    assert sides(apply(build, scene((128, 192), [(100, 70, 1, 1)]), device=device)) == [(126, 84, 10, 10)]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda s: n.tiles(s, width=8, height=8, overlap=8), "pixels below 8"),
        (lambda s: n.tiles(s, width=1, height=1), "1,024 is the most"),
        (lambda s: n.detections(n.tiles(s, width=8, height=8)[0]), "give geometry="),
        (lambda s: n.unletterbox(*n.tiles(s, width=8, height=8)), "only n.detections"),
        (lambda s: n.keypoints(s, geometry=n.tiles(s, width=8, height=8)[1]), "only n.detections"),
        (
            lambda s: n.detections(n.cast(s, "float32"), geometry=n.tiles(s, width=8, height=8)[1]),
            "for 49 tiles",
        ),
    ],
)
def test_wrong_uses_of_tiles_say_what_is_valid(build, message):
    with pytest.raises(GraphError, match=message):
        apply(build, noise((50, 50)), device="cpu")
