"""The pipeline that counts the objects that cross lines and are in zones."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy.typing as npt

from .. import nodes as n
from ..graph.errors import GraphError, brief, one_of
from ..graph.params import Param
from ..graph.stream import Stream
from ..nodes.analytics import counting
from ..nodes.build import checks as check
from ..nodes.build.checks import Numbers, PathLike
from ..nodes.build.construction import node
from ..nodes.build.polygons import as_figure, checked, line_of, named_shapes_of, polygon_of
from ..nodes.drawing.counts import draw_counts
from ._detecting import find_objects
from ._image_model import ImageModel, ModelSource, Providers

_MOTION = "motion"
_MOTION_AREA = 200
_LISTED_CLASSES = 12


def _shapes(name: str, one: object, many: object) -> Any:
    """Checks the arguments `line` and `lines`, or `zone` and `zones`, and returns whichever was given."""
    is_line = name == "line"
    shape_of = line_of if is_line else polygon_of
    if one is None:
        many = checked(named_shapes_of, f"{name}s", {} if many is None else many, True, shape_of)
        return as_figure(many, "lines" if is_line else "zones", True)
    if many is not None:
        # A site and the live page offer an empty mapping to draw into, which goes unused beside a single shape.
        checked(_refuse_beside_one, name, many)
    return as_figure(checked(shape_of, name, one, True), "line" if is_line else "polygon", True)


def _refuse_beside_one(name: str, many: object) -> None:
    if not isinstance(many, Mapping) or many:
        raise GraphError(f"give {name}= or {name}s=, not both; put the single {name} in {name}s under a name")


def _numbers_of(wanted: object, names: Sequence[str] | None) -> list[int]:
    """Returns the numbers of the classes that have one name or number. A name may be in any case."""
    if isinstance(wanted, str):
        text = wanted.strip().casefold()
        if found := [number for number, name in enumerate(names or ()) if name.casefold() == text]:
            return found
        if text.isdecimal():
            return _numbers_of(int(text), names)
        if names is None:
            raise GraphError(
                f"the model does not name its classes, so give labels=, or {wanted!r} as a number"
            )
        close = difflib.get_close_matches(text, list(dict.fromkeys(names)))
        listed = [*map(repr, close or names[:_LISTED_CLASSES])]
        more = [f"another of its {len(names):,}"] if len(listed) < len(names) else []
        raise GraphError(f"the model has no class {brief(wanted)}; use {one_of(listed + more)}")
    if not isinstance(wanted, Integral) or isinstance(wanted, bool):
        raise GraphError(f"classes has {brief(wanted)}; use names or numbers, as in classes=person,car")
    return [check.fixed("classes", wanted, 0, len(names) - 1 if names else (1 << 31) - 1)]


def _class_numbers(classes: object, names: Sequence[str] | None) -> list[int] | None:
    if classes is None:
        return None
    if isinstance(classes, str) and classes not in (names or ()):
        classes = classes.split(",")
    listed = classes if isinstance(classes, list | tuple | set | range) else [classes]
    if not listed:
        raise GraphError("classes is empty, so nothing would be counted; leave it out to count every class")
    return sorted({number for each in listed for number in _numbers_of(each, names)})


def count(
    frames: Stream,
    model: ModelSource = None,
    *,
    lines: Mapping[str, npt.ArrayLike] | Param | None = None,
    zones: Mapping[str, npt.ArrayLike] | Param | None = None,
    line: npt.ArrayLike | Param | None = None,
    zone: npt.ArrayLike | Param | None = None,
    classes: str | int | Sequence[str | int] | None = None,
    threshold: float | Param = 0.5,
    weak_threshold: float | Param = 0.1,
    motion_threshold: float | Param = 25,
    min_area: float | Param | None = None,
    duplicate_overlap: float | Param = 0.6,
    min_hits: int | Param = 2,
    patience: int | Param = 30,
    max_overlap: float | Param = 0.45,
    labels: PathLike | Sequence[str] | None = None,
    layout: str | None = None,
    priors: PathLike | npt.ArrayLike | None = None,
    width: int | None = None,
    height: int | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    fit: str | None = None,
    format: str | None = None,
    antialias: bool | str | None = None,
    float16: bool = False,
    providers: Providers = None,
) -> dict[str, Stream]:
    """Detects and tracks objects, and counts those that cross lines and those that are inside zones.

    | Result | Value on each frame |
    |---|---|
    | `video` | The frame, with the boxes, lines, zones and counts drawn on it |
    | `boxes` | The boxes of the confirmed tracks |
    | `crossings` | A list of `{"line", "track_id", "class", "direction"}`, as for `n.crossings` |
    | `inside` | A list of `{"zone", "track_id", "class", "seconds"}`, as for `n.dwell` |
    | `counts` | `{"lines": {name: {"in": n, "out": n}}, "zones": {name: n}}` |

    "in" is direction 1, which means down the image for a line that is drawn from left to right. A line's totals are
    kept for each camera under the line's name, so they survive a reconnect or a change of points. A zone's count is the
    number of objects that are in it now.

    - `lines` maps names to pairs of points, and `zones` maps names to polygons. Each point is `(x, y)` in fractions of
      the frame's size. Either mapping may be a `Param`, whose names and points can differ between cameras and change
      during a run.
    - `line` is a single line, which is named "line". `zone` is a single zone, which is named "zone".
    - `classes` lists the names or numbers of the classes to count.
    - `threshold` is the score that a box needs in order to be drawn and counted. A box that scores from
      `weak_threshold` up to `threshold` only keeps its track alive.
    - `min_area` is the area in pixels of the smallest box to keep.
    - `duplicate_overlap` removes a box if its intersection over union with a higher-scoring box of any counted class is
      above this value.
    - `min_hits` and `patience` are the same as for `n.track`. The other arguments are the same as for `detect`.

    With `model="motion"`, the pipeline needs no model. It counts anything that moves in front of a fixed camera, as the
    class "motion". `motion_threshold` is then the threshold of `n.foreground`, and `min_area` defaults to 200. See
    [Count objects at lines and in zones](analytics.md) for examples.
    """
    all_lines, all_zones = _shapes("line", line, lines), _shapes("zone", zone, zones)
    check.number("threshold", threshold, 0, 1)
    check.number("weak_threshold", weak_threshold, 0, 1)
    check.number("duplicate_overlap", duplicate_overlap, 0, 1)
    given = {"width": width, "height": height, "mean": mean, "std": std, "fit": fit, "format": format}
    given["antialias"] = antialias
    names: list[str] | None
    if model == _MOTION:
        unused = given | {"labels": labels, "layout": layout, "priors": priors, "providers": providers}
        for name in (name for name, value in unused.items() if value is not None):
            raise GraphError(f"{name} is a setting of a detector; with model=motion, leave it out")
        moving = n.foreground(frames, motion_threshold)
        found = n.blobs(moving, min_area=_MOTION_AREA if min_area is None else min_area, capacity=256)
        names, threshold = [_MOTION], 0  # A blob's score is its area.
        _class_numbers(classes, names)
    else:
        net = ImageModel(model, "count", given, float16=float16, providers=providers)
        if not isinstance(threshold, Param) and not isinstance(weak_threshold, Param):
            weak_threshold = min(weak_threshold, threshold)
        found, names = find_objects(frames, net, labels, layout, priors, weak_threshold, max_overlap)
        wanted = _class_numbers(classes, names)
        found = n.filter_boxes(found, wanted, min_area=min_area, max_overlap=duplicate_overlap)

    tracks = n.track(found, start_score=threshold, min_hits=min_hits, patience=patience)
    boxes = n.filter_boxes(tracks, min_score=threshold, tracked=True)
    crossed = node(counting.crossings)(boxes, all_lines, frames, names or ())
    inside = node(counting.dwell)(boxes, all_zones, frames, names or ())
    counts = node(counting.totals)(crossed, inside, all_lines, all_zones)
    boxed = n.draw_boxes(frames, boxes, color="track", labels=True if model == _MOTION else names or True)
    video = node(draw_counts)(boxed, counts, all_lines, all_zones)
    return {"video": video, "boxes": boxes, "crossings": crossed, "inside": inside, "counts": counts}
