"""The node that draws each object's keypoints, and the limbs between them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.errors import GraphError, brief
from ...graph.params import Param
from ...graph.records import Array, as_array, unpack_records
from ...graph.spec import Spec
from ...graph.stream import Stream
from ...ir.routine import Launch, Target, routine
from ...ir.settings import real, table, whole
from ...ir.tensor import Tensor
from ..algorithms.coordinates import nearest_pixels
from ..build import checks as check
from ..build.checks import Number, Numbers
from ..build.construction import compute, like, node
from ..build.instances import packed_keypoints
from ..build.operands import image
from ._canvas import check_color, colour_pixel, record_launch
from ._strokes import LONGEST_LINE, MAX_RADIUS, MAX_THICKNESS, discs, segments

# COCO's points are the nose, and then the left and right eye, ear, shoulder, elbow, wrist, hip, knee and ankle.
_COCO_POINTS = 17
_COCO_LIMBS = np.array(
    [
        *[(0, 1), (0, 2), (1, 2), (1, 3), (2, 4), (3, 5), (4, 6)],
        *[(5, 6), (5, 7), (7, 9), (6, 8), (8, 10)],
        *[(5, 11), (6, 12), (11, 12), (11, 13), (13, 15), (12, 14), (14, 16)],
    ]
)


def _checked_limbs(limbs: object) -> Array:
    pairs = as_array(limbs)
    if pairs.shape == (0,):
        return _COCO_LIMBS[:0]
    if pairs.dtype.kind not in "iu" or pairs.shape[1:] != (2,) or (pairs < 0).any():
        raise GraphError(
            f"limbs={brief(limbs)} is not valid; use pairs of keypoints' numbers, which count from 0"
        )
    return pairs


def _inks(color: object, point_color: object, spec: Spec) -> Array:
    return np.stack([colour_pixel(color, spec), colour_pixel(point_color, spec)])


@node
def draw_skeleton(
    s: Stream,
    keypoints: Stream,
    *,
    limbs: Sequence[tuple[int, int]] | None = None,
    min_score: Number = 0.5,
    color: Numbers = (0, 255, 0),
    point_color: Numbers = (255, 64, 0),
    thickness: int | Param = 2,
    radius: int | Param = 3,
    device: str | None = None,
) -> Stream:
    """Draws each object's limbs as lines, and then its keypoints as filled circles.

    - `keypoints` is the second result of `n.keypoints`. It may also be an array of shape `(objects, K, 3)` that
      contains x, y and a score, or of shape `(objects, K, 2)` without scores.
    - `limbs` lists the pairs of keypoint indices to connect, counting from 0. The default is COCO's person skeleton if
      K is 17, and otherwise no limbs.
    - `min_score` hides each keypoint with a lower score, together with its limbs.
    - `color` is the colour of the limbs and `point_color` the colour of the circles, as RGB from 0 to 255.
    - `thickness` and `radius` are the same as for `draw_tracks`.

    Accuracy: equals `cv2.line` and a filled `cv2.circle` at `thickness=1`, if both ends are in the image.
    """
    given = None if limbs is None else _checked_limbs(limbs)
    check_color(color)
    check_color(point_color, "point_color")
    check.number("min_score", min_score)
    check.useful_range(min_score, 0, 1)
    check.number("thickness", thickness, 1, MAX_THICKNESS, whole=True)
    check.number("radius", radius, 0, MAX_RADIUS, whole=True)

    def define(picture: Tensor, objects: Tensor) -> Tensor:
        spec, [capacity], record = picture.spec, objects.spec.shape, objects.spec.dtype
        count = record["values"].shape[0]
        pairs = given if given is not None else _COCO_LIMBS if count == _COCO_POINTS else _COCO_LIMBS[:0]
        if pairs.max(initial=0) >= count:
            raise GraphError(
                f"limbs has the keypoint {pairs.max()}, but they are numbered from 0 to {count - 1}"
            )

        def draw(
            points: Array,
            inks: Array,
            canvas: Array,
            min_score: float,
            thickness: int,
            radius: int,
            **_: object,
        ) -> None:
            x, y, score = unpack_records(points, record)[0]["values"].reshape(-1, 3).T
            pixels = nearest_pixels(np.rec.fromarrays([x, y], [("x", "f4"), ("y", "f4")])).reshape(
                -1, count, 2
            )
            shown = (score >= np.float32(min_score)).reshape(-1, count)
            ends = pixels[:, pairs][shown[:, pairs].all(2)]
            segments(canvas, ends[:, 0], ends[:, 1], int(thickness), inks[0])
            discs(canvas, pixels[shown], int(radius), inks[1])

        def launches(target: Target) -> list[Launch]:
            source = kernel_source("strokes") + kernel_source("draw_skeleton")
            constants = {"CHANNELS": spec.channels, "LONGEST": LONGEST_LINE}
            return [
                record_launch(source, entry, capacity * each, target, {**constants, "INK": ink})
                for ink, (entry, each) in enumerate([("draw_limbs", len(pairs)), ("draw_joints", count)])
                if each
            ]

        inputs = {"points": objects, "inks": table(_inks, color, point_color, spec)}
        if len(pairs):
            inputs["limbs"] = table(np.asarray, pairs.astype(np.int32))
        return routine(
            "draw_skeleton",
            inputs,
            {"canvas": picture},
            scalars={
                "min_score": real(min_score),
                "thickness": whole(thickness, (1, MAX_THICKNESS)),
                "radius": whole(radius, (0, MAX_RADIUS)),
                "point_count": count,
                "limb_count": len(pairs),
                "height": spec.height,
                "width": spec.width,
            },
            numpy=draw,
            launches=launches,
        )[0]

    return compute(define, image(s), packed_keypoints(keypoints), gives=like(s), device=device)
