"""Nodes leave their input as it was, so OpenCV draws on a copy too. It draws on the CPU alone."""

from functools import cache

import cv2
import numpy as np
from case import Case, picture, rgb

from aclflow import DETECTION, KEYPOINT
from aclflow import nodes as n

GREEN = (0, 255, 0)
ZONE = [(0.1, 0.3), (0.6, 0.2), (0.4, 0.5), (0.9, 0.9), (0.05, 0.95)]
CAPTION = "Gate 7, 12 people"


def scattered(count, dtype, width, height):
    random, found = np.random.default_rng(0), np.zeros(count, dtype)
    found["x"], found["y"] = (random.integers(side // 20, side * 4 // 5, count) for side in (width, height))
    return found


def with_boxes(width, height):
    boxes = scattered(30, DETECTION, width, height)
    boxes["width"], boxes["height"], boxes["score"], boxes["track_id"] = (
        width // 10,
        height // 8,
        0.9,
        range(30),
    )
    return [*rgb(width, height), boxes]


def with_points(width, height):
    return [*rgb(width, height), scattered(1000, KEYPOINT, width, height)]


def with_tracks(width, height):
    image, before = with_points(width, height)
    after = before.copy()
    after["x"], after["y"], after["tracking_status"] = before["x"] + 17, before["y"] - 6, 1
    return [image, before, after]


def with_mask(width, height):
    return [*rgb(width, height), cv2.threshold(picture(width, height), 0, 255, cv2.THRESH_OTSU)[1]]


def places(found):
    return np.stack([found["x"], found["y"]], 1).astype(np.int32)


def outlines(image, boxes, out):
    out = cv2.copyTo(image, None, out)
    for x, y, width, height, *_ in boxes.tolist():
        for inset in (0, 1):
            cv2.rectangle(
                out, (int(x + inset), int(y + inset), int(width - 2 * inset), int(height - 2 * inset)), GREEN
            )
    return out


def labels(image, boxes, out):
    out = outlines(image, boxes, out)
    for (x, y), (score, track) in zip(
        places(boxes).tolist(), boxes[["score", "track_id"]].tolist(), strict=True
    ):
        cv2.rectangle(out, (x, y - 18, 150, 18), GREEN, cv2.FILLED)
        cv2.putText(out, f"CAR #{track} {score:.2f}", (x, y - 2), cv2.FONT_HERSHEY_PLAIN, 1.3, (0, 0, 0))
    return out


def circles(image, points, out, radius=3):
    out = cv2.copyTo(image, None, out)
    for centre in places(points).tolist():
        cv2.circle(out, centre, radius, GREEN, cv2.FILLED)
    return out


def lines(image, before, after, out):
    return cv2.polylines(
        circles(image, after, out, 2), np.stack([places(before), places(after)], 1), False, GREEN
    )


@cache
def solid(shape):
    return np.full(shape, GREEN, np.uint8)


def tint(image, mask, out):
    out = cv2.addWeighted(image, 0.5, solid(image.shape), 0.5, 0, dst=out)
    return cv2.copyTo(image, cv2.compare(mask, 0, cv2.CMP_EQ), out)


def zone(image, out):
    corners = [np.int32(np.rint(np.multiply(ZONE, image.shape[1::-1])))]
    out = cv2.fillPoly(cv2.copyTo(image, None, out), corners, GREEN)
    return cv2.polylines(cv2.addWeighted(image, 0.75, out, 0.25, 0, dst=out), corners, True, GREEN, 2)


def nearly_all_within_1(ours, theirs):
    assert (cv2.absdiff(ours, theirs) > 1).mean() < 0.03


def caption(image, out):
    return cv2.putText(cv2.copyTo(image, None, out), CAPTION, (4, 19), cv2.FONT_HERSHEY_SIMPLEX, 0.6, GREEN)


def blurred(image, boxes, out):
    out = cv2.copyTo(image, None, out)
    for x, y, width, height, *_ in boxes.tolist():
        area = np.s_[int(y) : int(y + height), int(x) : int(x + width)]
        cells = cv2.resize(image[area], (4, 3), interpolation=cv2.INTER_AREA)
        out[area] = cv2.resize(cells, (int(width), int(height)))
    return out


def close_on_average(ours, theirs):
    assert cv2.absdiff(ours, theirs).mean() < 1


def alike_but_for_the_font(ours, theirs):
    assert (ours != theirs).mean() < 0.03


CASES = [
    Case("draw_boxes, 30", with_boxes, n.draw_boxes, outlines, umat=False),
    Case(
        "draw_boxes, 30 with labels",
        with_boxes,
        lambda s, boxes: n.draw_boxes(s, boxes, labels=["car"], scores=True),
        labels,
        agree=alike_but_for_the_font,
        umat=False,
    ),
    Case("draw_points, 1000", with_points, n.draw_points, circles, umat=False),
    Case("draw_tracks, 1000", with_tracks, n.draw_tracks, lines, umat=False),
    Case(
        "draw_polygon",
        rgb,
        lambda s: n.draw_polygon(s, ZONE, frame=s),
        zone,
        agree=nearly_all_within_1,
        umat=False,
    ),
    Case(
        "draw_text",
        rgb,
        lambda s: n.draw_text(s, CAPTION, color=GREEN, background=None),
        caption,
        agree=alike_but_for_the_font,
        umat=False,
    ),
    Case("blur_boxes, 30", with_boxes, n.blur_boxes, blurred, agree=close_on_average, umat=False),
    Case("mosaic, of 4 streams", rgb, lambda s: n.mosaic([s, *(n.add(s, k) for k in (10, 20, 30))]), None),
    Case("tiles", rgb, lambda s: n.tiles(s, width=640, height=640, std=255)[0], None),
    Case("draw_mask", with_mask, n.draw_mask, tint, tolerance=1, umat=False),
    Case("track, 30 boxes", lambda *size: with_boxes(*size)[1:], n.track, None),
]
