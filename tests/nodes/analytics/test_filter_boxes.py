import threading

import cv2
import numpy as np
import pytest

from aclflow import DETECTION, Graph, GraphError, Param
from aclflow import nodes as n
from tests.support import apply, finish
from tests.support.walks import boxes_at, opencv_inside, star

SQUARE = [(0, 0), (10, 0), (10, 10), (0, 10)]
LOWER_HALF = [(0, 0.5), (1, 0.5), (1, 1), (0, 1)]


def overlap(box, other):
    both = cv2.rectangleIntersectionArea(box[:4], other[:4])
    return both / (box[2] * box[3] + other[2] * other[3] - both)


def test_all_tests_together_agree_with_opencv_and_numpy_as_the_params_change(device):
    random = np.random.default_rng(0)
    classes, inside, outside = Param([0]), Param(SQUARE), Param([])
    options = {"min_score": 0.25, "min_area": 200, "inside": inside, "outside": outside, "tracked": True}
    kept = n.filter_boxes(n.records(n.input("boxes"), 700), classes, **options)
    with Graph(kept=kept, number=n.count(kept)).run(device, strict=True) as run:
        for count, corners in [(700, 3), (700, 40), (0, 5), (1, 4), (257, 9), (300, 500)]:
            places = random.integers(0, 100, (count, 2))  # whole numbers, so that many are on an edge
            boxes = boxes_at(*places)
            boxes["idx_class"], boxes["score"] = (
                random.integers(0, 4, count),
                random.integers(0, 8, count) / 8,
            )
            boxes["track_id"][::7], boxes["y"][::5], boxes["height"][::5] = -1, places[::5, 1] - 9, 9
            zone, holes = star(random, corners), [star(random, 5, 20) + 12, star(random, 7, 20) - 5]
            wanted = random.permutation(4)[: 2 + corners % 2]
            run.set({classes: wanted, inside: [*zone, zone[0]], outside: holes})
            frame = run.submit(boxes=boxes)
            passes = np.isin(boxes["idx_class"], wanted) & (boxes["score"] >= 0.25) & (boxes["height"] > 9)
            passes &= boxes["track_id"] > 0
            if count:
                passes &= opencv_inside(zone, places)
                passes &= ~opencv_inside(holes[0], places) & ~opencv_inside(holes[1], places)
            assert passes.any() or count < 2
            assert frame["kept"].tolist() == boxes[passes].tolist()
            assert frame["number"] == passes.sum()


def test_duplicates_of_any_wanted_class_are_left_out(device):
    random, boxes = np.random.default_rng(0), np.zeros(300, DETECTION)
    for field, high in {"x": 150, "y": 150, "width": 40, "height": 40, "idx_class": 3, "score": 9}.items():
        boxes[field] = random.integers(0, high, 300)
    rivals = sorted((box for box in boxes.tolist() if box[4] < 2), key=lambda box: -box[5])
    duplicates = [
        box
        for rank, box in enumerate(rivals)
        if box[2] * box[3] and any(overlap(box, other) > 0.301 for other in rivals[:rank])
    ]
    assert len(duplicates) > 20
    kept = apply(lambda found: n.filter_boxes(found, [0, 1], max_overlap=0.301), boxes, device=device)
    assert kept.tolist() == [box for box in boxes.tolist() if box[4] < 2 and box not in duplicates]
    with pytest.raises(GraphError, match="up to 2,048 boxes"):
        apply(lambda found: n.filter_boxes(found, max_overlap=0.5), np.tile(boxes, 7), device=device)


def test_a_box_that_the_frame_cuts_is_in_a_zone_that_reaches_the_edge(device):
    boxes = np.zeros(200, DETECTION)
    boxes["x"], boxes["width"], boxes["y"] = 10, 10, np.random.default_rng(0).uniform(0, 20, 200)
    boxes["height"] = np.nextafter(np.float32(90) - boxes["y"], 100, dtype=np.float32)
    assert (boxes["y"] + boxes["height"] > 90).any()
    beyond = boxes_at((15, 120), (-4, 80), (15, 200), (15, 44), (np.nan, 80))

    def build(found, picture):
        in_pixels = n.filter_boxes(found, inside=np.multiply(LOWER_HALF, (40, 90)))
        return in_pixels, n.filter_boxes(found, inside=LOWER_HALF, frame=picture)

    kept = apply(build, np.concatenate([boxes, beyond]), np.zeros((90, 40), np.uint8), device=device)
    assert [each["track_id"].tolist() for each in kept] == [[0] * 200, [0] * 200 + [1, 2]]


def test_each_source_has_its_own_polygon_and_size(device):
    zone = Param(LOWER_HALF)
    sizes = {"small": (100, 100), "large": (200, 200), "own": (100, 100)}
    ready = threading.Event()

    def pictures(size):
        assert ready.wait(10)
        yield from [np.zeros(size, np.uint8)] * 6

    frames = n.merge({name: n.frames(pictures(size)) for name, size in sizes.items()})
    boxes = n.map(lambda _: boxes_at((20, 20), (20, 80), (20, 180), size=(4, 4)), frames)
    with Graph(kept=n.filter_boxes(boxes, inside=zone, frame=frames)).run(device, strict=True) as run:
        run.set({zone: [(0, 0), (1, 0), (0, 0.5)]}, source="own")
        ready.set()
        found = {(frame.source, *frame["kept"]["track_id"]) for frame in run}
    assert found == {("small", 2), ("large", 3), ("own", 1)}


def test_it_shares_a_stage_with_detections_and_track_and_uploads_no_frame(copying):
    head = np.zeros((1, 6, 8), np.float32)
    head[0, :, 0] = 50, 70, 10, 20, 0.9, 0
    frames = n.frames([np.zeros((100, 1000), np.uint8)] * 4)
    found = n.detections(n.map(lambda _: head, frames), layout="yolov8")
    graph = Graph(kept=n.track(n.filter_boxes(found, inside=LOWER_HALF, frame=frames)))
    results, stats, plan = finish(graph, copying("cl"), strict=True)
    assert [len(each["kept"]) for each in results] == [1] * 4
    assert "detections+filter_boxes+track" in plan
    assert sum(each.uploads for each in stats.devices.values()) == 4


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ([(0, 0), (1, 1)], "3 to 512 points"),
        ([(0, 0), (1, 1), (0, 0)], "3 to 512 points"),
        ([(0, 0), (0.5, 0.5), (1, 1)], "on one line"),
        ([(0, 0), (640, 0), (0, 480)], "look like pixels"),
        ([(0, 0), (1, 0), (0, np.inf)], "use coordinates from"),
        ([(0, 0, 0), (1, 0, 0), (0, 1, 0)], "points"),
        ([0, 0, 1, 0, 0, 1], "points"),
        ({"a": LOWER_HALF}, "points"),
        ([LOWER_HALF] * 129, "at most 512 in all"),
        (np.random.default_rng(0).random((513, 2)), "3 to 512 points"),
    ],
)
def test_a_bad_polygon_is_refused_at_once_and_when_it_is_set(bad, words):
    boxes, frames, zone = n.input("boxes"), n.input("frames"), Param(LOWER_HALF)
    with pytest.raises(GraphError, match=words):
        n.filter_boxes(boxes, outside=bad, frame=frames)
    with Graph(kept=n.filter_boxes(boxes, inside=zone, frame=frames)).run("cpu") as run:
        with pytest.raises(GraphError, match=words):
            run.set({zone: bad})
        with pytest.raises(GraphError, match=words):
            zone.value = bad
        kept = run.submit(boxes=boxes_at((5, 2), (5, 8)), frames=np.zeros((10, 10), np.uint8))["kept"]
    assert kept["track_id"].tolist() == [2]


@pytest.mark.parametrize("classes", ["person", [1.5], [-1], [[1]], True])
def test_classes_are_numbers(classes):
    with pytest.raises(GraphError, match="use the number of a class"):
        n.filter_boxes(n.input("boxes"), classes)
