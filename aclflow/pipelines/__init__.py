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
    """Detects motion in front of a fixed camera, and draws a box around each moving object. Returns `video` and
    `boxes`.

    - `threshold` is the difference from the background, in 8-bit levels, above which something counts as an object.
    - `min_area` is the area in pixels of the smallest object to report.
    - `ignore` is a polygon or a list of polygons in which nothing is reported. Each point is `(x, y)` in fractions of
      the frame's size.
    - `shadows=False` excludes moving shadows, as in `foreground`.
    """
    moving = n.foreground(frames, threshold, ignore=ignore, frame=frames, shadows=shadows)
    boxes = n.blobs(moving, min_area=min_area, capacity=256)
    return {"video": n.draw_boxes(frames, boxes, thickness=3), "boxes": boxes}


def edges(
    frames: Stream, low: float | Param = 50, high: float | Param = 150, size: int = 5
) -> dict[str, Stream]:
    """Finds edges with Canny's method, after a Gaussian blur over `size` pixels. Returns them as `video`.

    `low` and `high` are the thresholds of `canny`.
    """
    return {"video": n.canny(n.gaussian(n.convert(frames, "gray", bits=8), size=size), low=low, high=high)}


def flow(
    frames: Stream, quality: float | Param = 0.001, min_distance: float | Param = 10, capacity: int = 500
) -> dict[str, Stream]:
    """Tracks corners from each frame to the next with optical flow. Returns `video`, `origins` and `points`.

    `origins` are the corners in the previous frame, and `points` are their new positions, in the same order. `quality`,
    `min_distance` and `capacity` are passed to `harris_corners`.

    As in OpenCV, a change of exposure can look like motion in areas with little texture. Raise `quality` to leave out
    the corners in such areas.
    """
    now = n.convert(frames, "gray", bits=8)
    before = n.previous(now)
    origins = n.harris_corners(before, quality=quality, min_distance=min_distance, capacity=capacity)
    points = n.optical_flow(before, now, origins)
    return {"video": n.draw_tracks(frames, origins, points), "origins": origins, "points": points}


def stabilize(
    frames: Stream, smoothing: float | Param = 0.95, limit: float | Param = 0.1
) -> dict[str, Stream]:
    """Removes camera shake from a video. Returns `video` and `motion`.

    `motion` is the 2x3 matrix from the previous frame to the current one. `smoothing` and `limit` are passed to
    `steady_motion`.
    """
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
    """Finds objects with a detection model, and draws a box around each one. Returns `video` and `boxes`.

    - `model` is an ONNX file, an `hf://owner/name` address or an `aclflow.Model`. A model is rejected if aclflow cannot
      tell what kind it is.
    - `labels` is a list of class names, or the path of a file that contains them.
    - `threshold`, `max_overlap`, `layout` and `priors` control how the outputs are decoded, as for `detections`.
    - `width`, `height`, `mean`, `std`, `fit`, `format` and `antialias` control the preprocessing, as for `letterbox`.
    - `float16` and `providers` are the same as for `onnx`.

    Any preprocessing settings and class names that you do not pass are read from the model's metadata or from the files
    next to it. A warning lists the values that had to be assumed. See
    [Run a detector or another model on video](detection.md) for details.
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
    """Classifies each frame. Returns `video`, `classes` and `scores`, and also `labels` if the classes have names.

    The results list the `top` best classes, best first. `softmax` says whether to convert the model's output from
    logits to probabilities, and by default this is decided from the model. The other arguments are the same as for
    `detect`. A model that is not a classifier is rejected.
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
    """Computes a feature vector for each frame, or for each box in it. Returns `video` and `embedding`.

    - `boxes` is a stream of boxes. If you pass it, `embedding` has one row for the contents of each box, and `video`
      shows the boxes on the frames.
    - `output` is the name of the model's output to use. The default is the output that is pooled or is named as an
      embedding. If the output is a sequence of tokens, the first token is used. If it is a feature map, its mean is
      used.
    - `normalize` scales each vector to a length of 1, so that a dot product is the cosine similarity.

    The other arguments are the same as for `detect`.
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
