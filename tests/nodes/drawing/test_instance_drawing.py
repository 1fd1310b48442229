import cv2
import numpy as np
import pytest

from aclflow import DETECTION, Graph, GraphError, Masks, Param
from aclflow import nodes as n
from tests.support import SIZES, apply, noise, same

INK, DOT = (250, 10, 99), (3, 200, 40)
# COCO's own list, which counts from 1.
COCO = [(16, 14), (14, 12), (17, 15), (15, 13), (12, 13), (6, 12), (7, 13), (6, 7), (6, 8), (7, 9), (8, 10)]
COCO += [(9, 11), (2, 3), (1, 2), (1, 3), (2, 4), (3, 5), (4, 6), (5, 7)]


def blots(count, shape):
    random, masks = np.random.default_rng(1), np.zeros((count, *shape), "uint8")
    for mask in masks[1:]:
        centre = [int(random.integers(side)) for side in shape[::-1]]
        cv2.circle(mask, centre, int(random.integers(max(shape) // 2 + 1)), 1, cv2.FILLED)
    boxes = np.zeros(count, DETECTION)
    boxes["idx_class"], boxes["track_id"] = np.arange(count) * 5, np.arange(count) - 1
    return masks.astype(bool), boxes


def box_colour(box, color):
    box = np.array([box])
    box[["width", "height"]] = 1, 1
    black = np.zeros((1, 1, 3), "uint8")
    return apply(lambda s, b: n.draw_boxes(s, b, color=color), black, box, device="cpu")[0, 0]


@pytest.mark.parametrize("color", ["class", "track", INK])
def test_masks_are_laid_down_in_order_in_their_boxes_colours(device, color):
    for shape, count in zip(SIZES, (2, 0, 3, 7), strict=True):
        image, (masks, boxes) = noise((*shape, 3)), blots(count, shape)
        drawn = apply(
            lambda *s: n.draw_masks(*s, color=color, opacity=0.75), image, masks, boxes, device=device
        )
        untouched = ~masks.any(0)
        assert np.array_equal(drawn[untouched], image[untouched])
        for mask, box in zip(masks, boxes, strict=True):
            solid = np.full_like(image, box_colour(box, color))
            image[mask] = cv2.addWeighted(image, 0.25, solid, 0.75, 0)[mask]
        same(drawn, image, 1)


@pytest.mark.parametrize(("dtype", "level"), [("uint16", 65535), ("float16", 255), ("float32", 255)])
def test_masks_on_other_types(device, dtype, level):
    image, (masks, boxes) = noise((37, 53), dtype), blots(2, (37, 53))
    drawn = apply(
        lambda *s: n.draw_masks(*s, color=255, opacity=Param(0.5)), image, masks, boxes, device=device
    )
    same(drawn, np.where(masks[1], (image.astype(float) + level) / 2, image).astype(dtype), 1)


def test_both_draw_on_yuv_video(device):
    yuv, (masks, boxes) = noise((54, 52)), blots(3, (36, 52))
    points = np.float32([[[5, 6, 1], [40, 30, 1]]])
    frames = n.input("frames", "nv12")

    def drawn(s):
        masked = n.draw_masks(s, n.input("masks"), n.input("boxes"))
        return n.draw_skeleton(masked, n.input("points"), limbs=[(0, 1)])

    graph = Graph(direct=drawn(frames), converted=drawn(rgb := n.convert(frames, "rgb")), plain=rgb)
    frame = graph.apply(
        frames=yuv, masks=Masks(masks), boxes=boxes, points=points, device=device, strict=True
    )
    same(frame["direct"], frame["converted"])
    assert (frame["direct"] != frame["plain"]).any(2)[masks.any(0)].mean() > 0.9


def test_masks_that_do_not_match_are_refused(device):
    image, (masks, boxes) = noise((37, 53, 3)), blots(3, (37, 53))
    with pytest.raises(GraphError, match="one mask for each box"):
        apply(n.draw_masks, image, masks, boxes[:2], device=device)
    with pytest.raises(GraphError, match="differ in size"):
        apply(n.draw_masks, image, masks[:, 1:], boxes, device=device)
    with pytest.raises(GraphError, match=r"\(objects, height, width\)"):
        apply(n.draw_masks, image, masks[0], boxes, device=device)


@pytest.mark.parametrize(
    ("count", "limbs", "expected"),
    [(17, None, np.subtract(COCO, 1)), (5, None, []), (17, [], []), (4, [(3, 0), (1, 2)], [(3, 0), (1, 2)])],
    ids=["coco", "unknown", "none", "given"],
)
def test_skeletons_equal_opencv(device, count, limbs, expected):
    def build(s, points):
        return n.draw_skeleton(s, points, limbs=limbs, min_score=0.3, color=INK, point_color=DOT, thickness=1)

    for (height, width), objects in zip(SIZES, (1, 0, 2, 6), strict=True):
        image = noise((height, width, 3))
        points = (
            np.random.default_rng(2).uniform(0, (width - 1, height - 1, 1), (objects, count, 3)).astype("f4")
        )
        points[:1, 0, 2] = np.nan
        drawn = apply(build, image, points, device=device)
        pixels, shown = np.rint(points[..., :2]).astype(int).tolist(), points[..., 2] >= 0.3
        for each, is_shown in zip(pixels, shown, strict=True):
            for first, second in expected:
                if is_shown[first] and is_shown[second]:
                    cv2.line(image, each[first], each[second], INK)
        for each, point in np.argwhere(shown):
            cv2.circle(image, pixels[each][point], 3, DOT, cv2.FILLED)
        same(drawn, image)


def test_points_need_no_scores_and_senseless_ones_are_left_out(device):
    image, points = np.zeros((9, 9), "uint8"), np.array([[[4, 5], [np.nan, 2], [np.inf, 1]]])
    options = {"limbs": [(0, 1), (0, 2)], "radius": 0, "point_color": 200}
    drawn = apply(lambda *s: n.draw_skeleton(*s, **options), image, points, device=device)
    image[5, 4] = 200
    same(drawn, image)


def test_wrong_limbs_and_points_are_explained():
    image, points = noise((9, 9)), np.ones((1, 4, 3), "float32")
    for limbs, message in [([(0, 4)], "from 0 to 3"), ([(0, -1)], "pairs of"), ([1, 2], "pairs of")]:
        with pytest.raises(GraphError, match=message):
            apply(lambda *s, limbs=limbs: n.draw_skeleton(*s, limbs=limbs), image, points, device="cpu")
    with pytest.raises(GraphError, match=r"\(boxes, K, 3\)"):
        apply(n.draw_skeleton, image, points[0], device="cpu")


def test_named_colour_maps_are_opencvs(device):
    ramp = np.arange(256, dtype="uint8").reshape(8, 32)
    for name in ("turbo", "viridis", "inferno", "magma", "plasma", "jet"):
        expected = cv2.applyColorMap(ramp, getattr(cv2, f"COLORMAP_{name.upper()}"))[..., ::-1]
        same(
            apply(lambda s, name=name: n.colormap(s, name, low=0, high=255), ramp, device=device), expected, 6
        )


def test_the_range_is_each_frames_own_unless_it_is_given(device):
    depth = np.float32([[2, 3, 7, np.nan, np.inf, -np.inf]])

    def build(s):
        ranges = {}, {"low": Param(3), "high": 4}, {"low": 7, "high": 2}, {"low": -3}, {"high": n.count(s)}
        return [n.colormap(s, [(0, 9, 0), (255, 9, 0)], **each) for each in ranges]

    own, fixed, reverse, half, streamed = (each[0] for each in apply(build, depth, device=device))
    assert own.tolist() == [[0, 9, 0], [51, 9, 0], [255, 9, 0], [0, 0, 0], [255, 9, 0], [0, 9, 0]]
    assert fixed[:3, 0].tolist() == [0, 0, 255]
    assert reverse[:3, 0].tolist() == [255, 204, 0]
    assert half[1:3, 0].tolist() == [153, 255]
    assert streamed[:3, 0].tolist() == [0, 0, 0]
    assert not apply(lambda s: n.colormap(s, "gray"), np.full((3, 5), 900, "uint16"), device=device).any()


def test_an_unknown_colour_map_is_refused():
    for colors in ("rainbow", [(1, 2, 3)], [1, 2, 3], None):
        with pytest.raises(GraphError, match="'turbo', 'viridis'"):
            n.colormap(n.input("s"), colors)
