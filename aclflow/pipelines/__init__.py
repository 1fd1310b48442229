"""Built-in pipelines. Each is a function from a source stream to named streams, as users' own are."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from .. import nodes as n
from ..graph.errors import GraphError
from ..graph.params import Param
from ..graph.records import DETECTION, Array
from ..graph.stream import Stream
from ..ir.network import Shape
from ..nodes.build import checks as check
from ..nodes.build.checks import Numbers, PathLike
from ..nodes.build.construction import node
from ..nodes.build.polygons import Polygons
from ..nodes.detection.labels import ranked_classes
from ._counting import count
from ._detecting import IMAGENET, find_objects
from ._image_model import ImageModel, ModelSource, Providers
from ._instances import pose, segment
from ._model_outputs import classifier_of, embedding_of

__all__ = ["classify", "count", "detect", "edges", "embed", "flow", "motion", "pose", "segment", "stabilize"]


def motion(
    frames: Stream,
    threshold: float | Param = 25,
    min_area: float | Param = 200,
    *,
    ignore: Polygons | Param | None = None,
    shadows: bool = True,
) -> dict[str, Stream]:
    """Boxes round what moves in front of a fixed camera.

    `ignore` is a polygon or a list of polygons in which nothing is reported. A point is `(x, y)` in fractions of the
    frame. `shadows=False` leaves out moving shadows, as in `foreground`.
    """
    moving = n.foreground(frames, threshold, ignore=ignore, frame=frames, shadows=shadows)
    boxes = n.blobs(moving, min_area=min_area, capacity=256)
    return {"video": n.draw_boxes(frames, boxes, thickness=3), "boxes": boxes}


def edges(
    frames: Stream, low: float | Param = 50, high: float | Param = 150, size: int = 5
) -> dict[str, Stream]:
    """Finds edges with Canny's method, after a Gaussian blur over `size` pixels."""
    return {"video": n.canny(n.gaussian(n.convert(frames, "gray", bits=8), size=size), low=low, high=high)}


def flow(
    frames: Stream, quality: float | Param = 0.001, min_distance: float | Param = 10, capacity: int = 500
) -> dict[str, Stream]:
    """Tracks corners from each frame to the next. Each of `points` is the new position of that one of `origins`.

    As in OpenCV, a change of exposure can look like motion in areas with little texture. A higher `quality`
    leaves out the corners there.
    """
    now = n.convert(frames, "gray", bits=8)
    before = n.previous(now)
    origins = n.harris_corners(before, quality=quality, min_distance=min_distance, capacity=capacity)
    points = n.optical_flow(before, now, origins)
    return {"video": n.draw_tracks(frames, origins, points), "origins": origins, "points": points}


def stabilize(
    frames: Stream, smoothing: float | Param = 0.95, limit: float | Param = 0.1
) -> dict[str, Stream]:
    """Removes the camera's shake from the video. `motion` is the 2x3 matrix from the previous frame to this one."""
    gray = n.convert(frames, "gray", bits=8)
    # Tracking only the detail keeps a change of exposure from passing for motion.
    now = n.add_weighted(gray, n.box(gray, 31), alpha=4, beta=-4, offset=128)
    before = n.previous(now)
    # Weak corners count too, so that a plain background outvotes whatever moves in front of it.
    corners = n.harris_corners(before, quality=0, min_distance=20, capacity=400)
    shake = n.estimate_motion(corners, n.optical_flow(before, now, corners, levels=6), tolerance=1)
    correction = n.steady_motion(frames, shake, smoothing=smoothing, limit=limit)
    return {"video": n.warp_affine(frames, correction, border="replicate"), "motion": shake}


def detect(
    frames: Stream,
    model: ModelSource = None,
    *,
    threshold: float | Param = 0.5,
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
    """Finds objects with a detector, and draws boxes round them.

    `model` is an ONNX file, an `hf://owner/name` address or an `aclflow.Model`. A model whose kind is uncertain is
    refused. Preprocessing and class names that you do not give come from the model's metadata or the files beside
    it, and a warning lists what had to be assumed. `float16` and `providers` are as for `onnx`.
    [Networks](networks.md#built-in-pipelines) has the details.
    """
    check.number("threshold", threshold, 0, 1)
    given = {"width": width, "height": height, "mean": mean, "std": std, "fit": fit, "format": format}
    net = ImageModel(model, "detect", given | {"antialias": antialias}, float16=float16, providers=providers)
    boxes, names = find_objects(frames, net, labels, layout, priors, threshold, max_overlap)
    return {
        "video": n.draw_boxes(frames, boxes, color="class", labels=names or True, scores=True),
        "boxes": boxes,
    }


def classify(
    frames: Stream,
    model: ModelSource = None,
    *,
    top: int = 5,
    labels: PathLike | Sequence[str] | None = None,
    softmax: bool | None = None,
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
    """Classifies each frame.

    It gives the `top` `classes`, best first, with their `scores` and, if they have names, their `labels`.
    The other arguments are as for `detect`. A model that is not a classifier is refused.
    """
    given = {"width": width, "height": height, "mean": mean, "std": std, "fit": fit, "format": format}
    net = ImageModel(
        model, "classify", given | {"antialias": antialias}, float16=float16, providers=providers
    )
    first, count = classifier_of(net)
    names = net.names(labels, count)
    logits = not net.model.gives_probabilities(first) if softmax is None else softmax
    if logits and count == 1:
        raise GraphError(
            "the model gives one number, whose softmax is always 1; give softmax=False to get it as it is"
        )
    outputs, geometry = net.run(frames, IMAGENET)
    flat = n.nn.reshape(outputs[first], (-1,))
    named, classes, scores = node(ranked_classes)(flat, top, names, softmax=logits)
    caption = n.map(_caption_box, classes, scores, geometry)
    streams = {"video": n.draw_boxes(frames, caption, labels=names or True, scores=True)}
    streams |= {"classes": classes, "scores": scores}
    return streams if names is None else streams | {"labels": named}


def _caption_box(classes: Array, scores: Array, geometry: Array) -> Array:
    """Returns one detection that covers the frame and has the best class, which `draw_boxes` shows as a caption."""
    return np.array([(0, 0, *geometry[4:6], classes[0], scores[0], -1)], DETECTION)


def embed(
    frames: Stream,
    model: ModelSource = None,
    *,
    boxes: Stream | None = None,
    output: str | None = None,
    normalize: bool = False,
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
    """Gives the `embedding` of each frame, which is a vector, or with `boxes` a row for the contents of each box.

    It is the model's `output`, by default the one that is named as an embedding or is pooled. Of a sequence of
    tokens the first is taken, and of a map of features the mean. `normalize` scales it to a length of 1, so that a
    dot product is a cosine. `video` shows the frames, with any boxes. The other arguments are as for `detect`.
    """
    given = {"width": width, "height": height, "mean": mean, "std": std, "fit": fit, "format": format}
    net = ImageModel(model, "embed", given | {"antialias": antialias}, float16=float16, providers=providers)
    name, shape = embedding_of(net, output)
    outputs = net.run(frames, IMAGENET)[0] if boxes is None else net.run_on_boxes(frames, boxes, IMAGENET)
    vector = node(_embedding)(outputs[name], shape, net.size, has_rows=boxes is not None, normalize=normalize)
    return {"video": frames if boxes is None else n.draw_boxes(frames, boxes), "embedding": vector}


def _embedding(
    features: Stream, shape: Shape, size: tuple[int, int], *, has_rows: bool, normalize: bool
) -> Stream:
    """Returns a float32 vector, or one in each row, from features that have `shape` for one image of this `size`."""
    features, length = n.nn.cast(features, "float32"), math.prod(shape)
    if length != max(shape) and len(shape) == 3:
        features, length = n.nn.slice(features, np.s_[:, 0]), shape[2]
    elif length != max(shape) and len(shape) == 4:
        # The channels may come first or last. The map's own axes are the two that have the image's proportions.
        down = min((2, 1), key=lambda k: abs(math.log(shape[k + 1] / shape[k] * size[1] / size[0])))
        features, length = n.nn.reduce(features, "mean", axis=(down, down + 1)), shape[1 if down == 2 else 3]
    vector = n.nn.reshape(features, (-1, length) if has_rows else (-1,))
    return n.nn.l2_normalize(vector, axis=-1) if normalize else vector
