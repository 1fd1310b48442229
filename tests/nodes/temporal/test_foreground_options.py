from functools import partial

import cv2
import numpy as np
import pytest

from aclflow import Graph, GraphError, Param, pipelines
from aclflow import nodes as n
from tests.support import noise, on, same, stream

SCENE = cv2.GaussianBlur(noise((90, 120, 3)) // 2 + np.uint8([100, 80, 60]), (3, 3), 0)


def moving(paint, count=8):
    """The scene, and then frames on which `paint` has changed a block that moves to the right."""
    frames = [SCENE.copy() for _ in range(count)]
    for number, frame in enumerate(frames[2:]):
        paint(frame, 10 + 4 * number)
    return frames


def two_objects(frame, x):
    frame[10:30, x : x + 60] = frame[55:80, x : x + 30] = 250, 20, 250


@on("cpu")
def test_ignored_polygons_are_never_marked(device):
    frames = moving(two_objects)
    polygons = [[(0, 50), (120, 50), (120, 90), (0, 90)], [(50, 0), (53, 0), (53, 45), (50, 45)]]
    expected = stream(n.foreground, frames, device=device)[-1]
    assert expected[55:80].any()
    expected[50:], expected[:45, 50:53] = 0, 0
    same(stream(partial(n.foreground, ignore=polygons), frames, device=device)[-1], expected)
    fractions = [np.divide(each, (120, 90)) for each in polygons]
    same(stream(lambda s: n.foreground(s, ignore=fractions, frame=s), frames, device=device)[-1], expected)
    assert not stream(
        lambda s: n.foreground(s, ignore=[(0, 0), (2, 0), (0, 2)], frame=s), frames, device=device
    )[-1].any()


@on("cpu", "gles")
def test_what_is_ignored_does_not_disturb_the_rest(device):
    def screen_and_object(frame, x):
        frame[35:] = 255 * (x // 4 % 2)
        frame[10:30, x : x + 20] = 250, 20, 250

    ignore = [(0, 35), (120, 35), (120, 90), (0, 90)]
    mask = stream(partial(n.foreground, ignore=ignore), moving(screen_and_object), device=device)[-1]
    assert cv2.boundingRect(mask) == (30, 10, 20, 20)


@on("cpu")
def test_each_source_ignores_its_own_polygons(device):
    ignore, frames = Param([]), moving(two_objects)
    graph = Graph(mask=n.foreground(n.merge({}), ignore=ignore))
    with graph.run(device, strict=True) as run:
        for name, polygon in {"lower": [(0, 0), (120, 0), (120, 40), (0, 40)], "both": []}.items():
            run.set({ignore: polygon})
            run.add_source(name, n.frames(frames))
            *_, last = (next(run) for _ in frames)
            assert (last["mask"][:40].any(), last["mask"][40:].any()) == (name == "both", True)


@on("cpu")
@pytest.mark.parametrize("format", ["rgb", "gray"])
def test_moving_shadows_can_be_left_out(device, format):
    def object_and_shadow(frame, x):
        frame[10:30, x : x + 20] = noise((20, 20, 3), seed=5) // 3 + np.uint8([20, 20, 70])
        frame[30:70, x : x + 40] = frame[30:70, x : x + 40] * 0.55

    def masks(device):
        frames = moving(object_and_shadow)
        return [
            stream(lambda s, e=each: n.foreground(n.convert(s, format), shadows=e), frames, device=device)[-1]
            for each in (True, False)
        ]

    with_shadows, without = masks(device)
    assert with_shadows[32:68, 32:68].all()
    assert not without[32:].any()
    assert without[12:28, 32:48].mean() > 200
    same(without, masks("cpu")[1])


def test_motion_passes_both_options_on():
    def object_and_shadow(frame, x):
        two_objects(frame, x)
        frame[30:45, x : x + 60] = frame[30:45, x : x + 60] * 0.55

    def boxes(**options):
        found = stream(lambda s: pipelines.motion(s, **options)["boxes"], moving(object_and_shadow))[-1]
        return found[["x", "y", "width", "height"]].tolist()

    lower = [(0, 0.55), (1, 0.55), (1, 1), (0, 1)]
    assert boxes() == [(30, 10, 60, 35), (30, 55, 30, 25)]
    assert boxes(ignore=lower, shadows=False) == [(30, 10, 60, 20)]


def test_a_wrong_polygon_is_refused():
    with pytest.raises(GraphError, match="3 to 512 points"):
        n.foreground(n.input("image"), ignore=[(0, 0), (5, 5)])
