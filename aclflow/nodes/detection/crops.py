"""The node that cuts the contents of boxes out of an image, as a batch for a second network."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.errors import GraphError, brief
from ...graph.operations import Control
from ...graph.records import DETECTION, Array
from ...graph.spec import plain_spec
from ...graph.stream import Stream
from ...graph.values import Datum, FrameInfo
from ...ir.routine import Launch, Target, routine
from ...ir.settings import table
from ...ir.tensor import Tensor
from ..build import checks as check
from ..build.checks import Numbers
from ..build.construction import StreamOperand, add_node, array_of, compute, node, output
from ..build.operands import check_count, raw_image, records
from ._antialias import channel_levels, network_samples
from ._padding import mark_padded, padded_count
from .letterbox import byte_image, check_normalisation

_MOST_LINES = 1 << 16  # rows of crops along one axis of a launch, whose number of groups is limited


def _padded_boxes(_: FrameInfo, boxes: Datum) -> Datum:
    """Returns the x, y, width and height of each box, and then those of the last again up to `padded_count`.

    A box with a NaN or an infinity is moved outside the image.
    """
    found = boxes.data
    if not isinstance(found, np.ndarray) or found.dtype != DETECTION or found.ndim != 1:
        raise GraphError(f"it takes DETECTION records, not {brief(found)}")
    sides = np.zeros((padded_count(len(found)), 4), np.float32)
    for column, name in enumerate(("x", "y", "width", "height")):
        sides[: len(found), column] = found[name]
    # A network then fails on a spare row only if it does on a real one.
    sides[len(found) :] = sides[len(found) - 1]
    sides[~np.isfinite(sides).all(1)] = -2, -2, 0, 0
    return Datum(sides, plain_spec(sides.shape, np.float32))


def _taps(start: Array, extent: Array, count: int, pixels: int) -> tuple[Array, Array]:
    """Returns the source pixel before each output and the distance past it, as `place_of` does in the kernel."""
    margin = extent.clip(0, 1) * 0.5
    along = (np.arange(count, dtype=np.float32) + 0.5) * (extent / count)
    places = (start + along.clip(margin, np.maximum(extent - margin, margin)) - 0.5).clip(-2, pixels)
    return np.floor(places).astype(np.intp), places - np.floor(places)


@np.errstate(all="ignore")
def _cut(picture: Array, sides: Array, levels: Array, cut: Array, rows: int, columns: int, **_: int) -> None:
    pixels, (mean, std, value) = picture.reshape(rows, columns, -1), levels

    def read(y: Array, x: Array) -> Array:
        inside = ((y >= 0) & (y < rows))[:, None] & (x >= 0) & (x < columns)
        found = pixels[np.ix_(y.clip(0, rows - 1), x.clip(0, columns - 1))]
        return np.asarray(np.where(inside[..., None], found, value))

    def between(first: Array, second: Array, part: Array) -> Array:
        return np.asarray(first + part * (second - first))

    for crop, box in zip(cut, sides, strict=True):
        x, across = _taps(box[:1], box[2:3], crop.shape[2], columns)
        y, down = _taps(box[1:2], box[3:], crop.shape[1], rows)
        upper, lower = (between(read(row, x), read(row, x + 1), across[:, None]) for row in (y, y + 1))
        crop[:] = ((between(upper, lower, down[:, None, None]) - mean) / std).transpose(2, 0, 1)


@dataclass(frozen=True)
class Cutting:
    """The size, the normalisation and the format of the rectangles that are cut out of an image for a network."""

    width: int
    height: int
    levels: tuple[object, object, object]  # the mean, the spread, and the value outside the image
    format: str

    @classmethod
    def checked(
        cls, width: int, height: int, mean: object, std: object, value: object, format: str
    ) -> Cutting:
        width, height = check.fixed("width", width), check.fixed("height", height)
        check_normalisation(mean, std, format)
        check.numbers("value", value)
        check_count("value", value, 1 if format == "gray" else 3)
        return cls(width, height, (mean, std, value), format)

    # A pixel expression would be fused differently for different numbers of boxes, and so compiled again.
    def cut(self, picture: Tensor, sides: Tensor) -> Tensor:
        """Returns the rectangles whose x, y, width and height are the rows of `sides`."""
        width, height, count = self.width, self.height, 1 if self.format == "gray" else 3
        colours, [room, _] = network_samples(picture, self.format), sides.spec.shape
        run = min(room, max(1, _MOST_LINES // height))

        def launches(target: Target) -> list[Launch]:
            lanes = 1 if target.schedule == "strips" else 32
            grid = lanes, run * height, -(-room // run)
            return [Launch(kernel_source("crops"), "crops", grid, (lanes, 4), {"CHANNELS": count})]

        sizes = {"width": width, "height": height, "box_count": room, "boxes_in_run": run}
        return routine(
            "crops",
            {
                "picture": colours,
                "sides": sides,
                "levels": table(partial(channel_levels, count), *self.levels),
            },
            {"cut": plain_spec((room, count, height, width), np.float32)},
            scalars={**sizes, "rows": colours.spec.height, "columns": colours.spec.width},
            numpy=_cut,
            launches=launches,
        )[0]


@node
def crops(
    s: Stream,
    boxes: Stream,
    *,
    width: int,
    height: int,
    mean: Numbers = 0,
    std: Numbers = 1,
    value: Numbers = 0,
    format: str = "rgb",
    device: str | None = None,
) -> Stream:
    """Cuts each `DETECTION` box out of an image and stretches it to `width` by `height`, as input for another model.

    The result is float32 with the shape `(N, C, height, width)`, where N is the number of boxes and may be 0. Any part
    of a box that is outside the image is filled with `value`. `mean`, `std` and `format` are the same as for
    `letterbox`.

    A network that reads the crops also returns one row per box, and the crops stay on the device. On the device, N is
    rounded up to a power of two to limit the number of plans, so the network's layers must not mix rows. A change in N
    does not compile any kernel.

    Other device nodes receive exactly N rows, and cannot accept zero rows. Use `n.when(boxes, ...)` to skip the frames
    that have no boxes.

    Accuracy: within 0.01 of `cv2.resize` of the box's pixels as float32, before `mean` and `std`.
    """
    return _cropped(raw_image(s), boxes, Cutting.checked(width, height, mean, std, value, format), device)


@node
def model_crops(
    s: Stream,
    boxes: Stream,
    size: tuple[int, int],
    *,
    mean: Numbers,
    std: Numbers,
    format: str,
    of_bytes: bool,
) -> Stream:
    """Does what `crops` does. `of_bytes` says that `mean` and `std` assume pixels from 0 to 255."""
    cutting = Cutting.checked(*size, mean, std, 0, format)
    return _cropped(byte_image(s, format) if of_bytes else raw_image(s), boxes, cutting, None)


def _cropped(image: StreamOperand, boxes: Stream, cutting: Cutting, device: str | None) -> Stream:
    boxes = records(check.stream(boxes, "boxes"), DETECTION).stream
    sides = output(add_node(Control(lambda: _padded_boxes), [boxes]))
    return mark_padded(
        compute(cutting.cut, image, sides, gives=array_of(np.float32), device=device, name="crops"), boxes
    )
