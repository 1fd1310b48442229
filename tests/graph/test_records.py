import cv2
import numpy as np
import pytest

import aclflow
from aclflow import DETECTION, Graph, Param
from aclflow import nodes as n
from tests.support import SIZES, apply, device_stats, finish, noise, same, stream
from tests.support.kernel_cases import enlarged


def regions(mask, min_area=1):
    """OpenCV's regions as (x, y, width, height, area), in the raster order of their first pixels."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats((mask != 0).astype("uint8"), connectivity=8)
    order = labels.ravel()[np.sort(np.unique(labels, return_index=True)[1])]
    return [tuple(stats[label]) for label in order if label and stats[label, 4] >= min_area]


def listed(boxes):
    assert boxes.dtype == DETECTION
    return boxes[["x", "y", "width", "height", "score"]].tolist()


def spiral(size):
    mask = np.zeros((size, size), "uint8")
    for edge in range(0, size // 2 - 2, 2):
        cv2.rectangle(mask, (edge, edge), (size - 1 - edge, size - 1 - edge), 255)
        mask[edge + 1, edge], mask[edge + 2, edge + 1] = 0, 255
    return mask


def test_blobs_equal_opencv(device):
    masks = [
        (noise(shape, seed=level) > level).astype("uint8") for shape in SIZES for level in (100, 150, 230)
    ]
    masks += [
        np.zeros((37, 53), "uint8"),
        np.full((300, 400), 128, "uint8"),
        spiral(201),
        np.eye(70, dtype="u1")[::-1],
    ]
    for boxes, mask in zip(
        stream(lambda s: n.blobs(s, capacity=5000), masks, device=device), masks, strict=True
    ):
        assert listed(boxes) == regions(mask)


def test_regions_are_joined_across_the_strips_of_a_large_mask(device):
    mask = np.hstack([spiral(701), noise((701, 300)) > 140, np.eye(701)]).astype("uint8")
    assert listed(apply(lambda s: n.blobs(s, capacity=20_000), mask, device=device)) == regions(mask)


@pytest.mark.parametrize(
    ("down", "across", "shape"), [(5, 5, (113, 346)), (2, 1, (46, 70)), (3, 4, (20, 99))]
)
def test_an_enlarged_mask_has_the_regions_of_its_pixels(device, down, across, shape):
    """The first shape cuts its last cells short, and the last leaves most of the cells out."""
    cells = (noise((23, 70)) > 170).astype("uint8")
    mask = cells.repeat(down, 0).repeat(across, 1)[: shape[0], : shape[1]]

    def build(s):
        large = enlarged(s, down, across, shape)
        return n.blobs(large, min_area=2 * down * across), large

    boxes, large = apply(build, cells, device=device)
    same(large, mask)
    assert listed(boxes) == regions(mask, 2 * down * across) != []


def test_an_enlargement_that_only_blobs_reads_is_never_computed(driver):
    def launches(build):
        masks = n.frames([noise((23, 70))])
        return device_stats(finish(Graph(boxes=n.blobs(build(masks))), driver)[1], driver).launches

    plain = launches(lambda s: n.threshold(s, 170))
    assert launches(lambda s: enlarged(n.threshold(s, 170), 5, 5, (113, 346))) == plain


def test_min_area_and_masks_of_other_types(device):
    mask, area = noise((70, 264)) > 170, Param(1)
    for area.value, given in ((5, mask), (12.5, mask.astype("float32") / 4)):
        assert listed(apply(lambda s: n.blobs(s, min_area=area), given, device=device)) == regions(
            mask, area.value
        )


@pytest.mark.parametrize("capacity", [1, 10, 700])
def test_past_capacity_the_largest_are_kept_and_all_are_counted(device, capacity):
    mask = (noise((270, 480)) > 200).astype("uint8")
    boxes, total = apply(lambda s: (b := n.blobs(s, capacity=capacity), n.count(b)), mask, device=device)
    expected = regions(mask)
    largest = sorted(sorted(range(len(expected)), key=lambda i: -expected[i][4])[:capacity])
    assert total == len(expected) > capacity
    assert listed(boxes) == [expected[i] for i in largest]


def test_records_stay_on_the_device_between_nodes(driver):
    masks = n.frames([(noise((70, 264)) > 250).astype("uint8")] * 3)
    _, stats, plan = finish(Graph(drawn=n.draw_boxes(masks, n.blobs(masks))), driver, fuse=False)
    assert "DETECTION records from blobs\n" in plan
    assert device_stats(stats, driver).downloads <= 3


def boxes_at(*rectangles):
    return np.array([(*each, 0, 1, -1) for each in rectangles], DETECTION)


@pytest.mark.parametrize("thickness", [1, 3])
def test_draw_boxes_equals_nested_opencv_rectangles(device, thickness):
    image = noise((37, 53, 3))
    rectangles = [(3, 4, 20, 12), (10, 8, 30, 20), (-5, 30, 14, 40), (100, 100, 9, 9)]
    expected = image.copy()
    for x, y, width, height in rectangles:
        for i in range(thickness):
            cv2.rectangle(expected, (x + i, y + i), (x + width - 1 - i, y + height - 1 - i), (250, 10, 99))

    def build(s, boxes):
        return n.draw_boxes(s, boxes, color=(250, 10, 99), thickness=thickness), n.add(s, 0)

    drawn, untouched = apply(build, image, boxes_at(*rectangles), device=device)
    same(drawn, expected)
    same(untouched, image)


def test_nothing_is_drawn_for_no_boxes_or_senseless_ones(device):
    image = noise((37, 53))
    for boxes in (
        boxes_at(),
        boxes_at((np.nan, 3, 4, 5), (9, 9, -4, -4), (1e30, 1e30, 1e30, 1e30), (4, 4, 0, 9)),
    ):
        same(apply(n.draw_boxes, image, boxes, device=device), image)


@pytest.mark.parametrize(
    "dtype",
    [
        aclflow.KEYPOINT,
        aclflow.COORDINATES,
        DETECTION,
        aclflow.SIZE,
        *map(np.dtype, ("u1", "i2", "u2", "i4", "u4", "f4")),
    ],
    ids=lambda dtype: str(len(dtype.names)) + dtype.names[0] if dtype.names else dtype.name,
)
def test_every_record_type_crosses_a_device_whole(device, dtype):
    lists = [(noise(length * dtype.itemsize, seed=length) % 64).view(dtype) for length in (3, 0, 7, 1)]
    results = stream(lambda s: n.previous(n.records(s, 7), device=device), lists, device=device)
    assert [each.dtype for each in results] == [dtype] * 4
    assert [each.tobytes() for each in results] == [each.tobytes() for each in (lists[0], *lists[:3])]


def test_records_from_python_keep_the_strongest(device):
    points = np.zeros(6, aclflow.KEYPOINT)
    points["x"], points["strength"] = range(6), (5, 9, 5, 1, 7, 5)

    def build(s):
        bounded = n.records(s, 4)
        return bounded, n.count(bounded), n.count(n.previous(bounded, device=device))

    kept, total, total_on_device = apply(build, points, device=device)
    assert (kept["x"].tolist(), total, total_on_device) == ([0, 1, 2, 4], 6, 6)
