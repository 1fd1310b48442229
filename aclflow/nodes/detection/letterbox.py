"""The node that converts, resizes and normalises a frame into a network's input, in one pass."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...graph.errors import GraphError
from ...graph.formats import Coding
from ...graph.records import Array
from ...graph.spec import plain_spec
from ...graph.stream import Stream
from ...ir.arithmetic import as_float
from ...ir.expr import INT, Expr, X, Y, convert, uniform, where
from ...ir.tensor import Tensor, computed
from ..algorithms.colour import colour_reader, to_coding
from ..algorithms.interpolation import WEIGHT_ONE, linear_positions, read_rows
from ..build import checks as check
from ..build.checks import Numbers
from ..build.construction import StreamOperand, array_of, compute, node
from ..build.operands import each_channel, raw_image
from ._antialias import antialiased
from .fitting import LetterboxFit, geometry_stream

FORMATS = ("rgb", "bgr", "gray")


def check_normalisation(mean: object, std: object, format: str) -> None:
    check.numbers("mean", mean)
    check.numbers("std", std, nonzero=True)
    count = 1 if check.choice("format", format, FORMATS) == "gray" else 3
    each_channel("mean", mean, count)
    each_channel("std", std, count)


def _normalised(values: Sequence[Expr], mean: object, std: object) -> list[Expr]:
    means, spreads = each_channel("mean", mean, len(values)), each_channel("std", std, len(values))
    return [(as_float(v) - centre) / spread for v, centre, spread in zip(values, means, spreads, strict=True)]


def _axis(size: int, span: tuple[int, int], room: int, *, across: bool) -> Array:
    """Returns two source pixels and their weights for each output along one axis, as `cv2.resize` computes them.

    Outputs in the padding have weights of zero.
    """
    start, count = span
    first, past = linear_positions(size, count)
    if across:
        past[(first < 0) | (first >= size - 1)] = 0
    taps = np.stack([first.clip(0, size - 1), (first + 1).clip(0, size - 1), 1 - past, past])
    places = np.arange(room) - start
    taps = taps[:, places.clip(0, count - 1)]
    taps[2:] *= (places >= 0) & (places < count)
    return taps


def _fitted(picture: Tensor, fitting: LetterboxFit, format: str, value: object) -> list[Expr]:
    """Returns the channels of the resized and padded image.

    Colours are converted only at the pixels that are sampled, so most of a large frame is never read.
    """
    read, dtype = colour_reader(picture, format)
    exact, spec, (across, down) = dtype == np.uint8, picture.spec, fitting.spans(picture.spec)
    one = WEIGHT_ONE if exact else 1 << 24

    def taps(table: Array, position: Expr) -> list[Expr]:
        first, second, *weights = read_rows(
            np.rint(table * [[1], [1], [one], [one]]).astype(np.int32), position
        )
        return [first, second, *(w & (2 * one - 1) if exact else as_float(w) * (1 / one) for w in weights)]

    left, _, of_left, of_right = taps(_axis(spec.width, across, fitting.width, across=True), X)
    top, bottom, of_top, of_bottom = taps(_axis(spec.height, down, fitting.height, across=False), Y)
    right = left + convert(left < uniform(spec.width - 1), INT)

    def blend(a: Expr, b: Expr, c: Expr, d: Expr) -> Expr:
        upper, lower = a * of_left + b * of_right, c * of_left + d * of_right
        if not exact:
            return upper * of_top + lower * of_bottom
        return (((upper >> 4) * of_top >> 16) + ((lower >> 4) * of_bottom >> 16) + 2) >> 2

    colours = list(map(blend, read(top, left), read(top, right), read(bottom, left), read(bottom, right)))
    if fitting.fit not in ("pad", "corner"):
        return colours
    inside = (of_left + of_right > 0) & (of_top + of_bottom > 0)
    fills = each_channel("value", value, len(colours))
    return [where(inside, colour, fill) for colour, fill in zip(colours, fills, strict=True)]


@node
def letterbox(
    s: Stream,
    *,
    width: int,
    height: int,
    mean: Numbers = 0,
    std: Numbers = 1,
    fit: str = "pad",
    value: Numbers = 114,
    format: str = "rgb",
    antialias: bool | str = False,
    device: str | None = None,
) -> tuple[Stream, Stream]:
    """Resizes and normalises an image for a network's input, and returns `tensor, geometry`.

    `tensor` is float32 with the shape `(1, C, height, width)`, and contains `(pixel - mean) / std`. `format` selects
    its channels: `rgb`, `bgr` or `gray`. Video of more than 8 bits is reduced to 8 bits. For a YUV image, all of this
    takes one kernel launch.

    `fit` says how the image is fitted to the input:

    - `"pad"` keeps the aspect ratio, and centres the image between bars that are filled with `value`.
    - `"corner"` also pads, but puts the image at the top left, as YOLOX does.
    - `"crop"` keeps the aspect ratio, and cuts off the parts that do not fit.
    - `"stretch"` fills the input without keeping the aspect ratio.

    If the image's pixels are not square, the aspect ratio is the one with which the image is displayed.

    `antialias="bilinear"` (or True) and `antialias="bicubic"` resize with the Pillow filter of that name, as
    torchvision, timm and transformers do. These filters read every pixel, so they are slower.

    `geometry` records where the image is within the input, and `detections` uses it to map boxes back. It contains
    eight float32 values: `scale_x, scale_y, left, top`, the image's width and height, and the input's width and height.
    A coordinate `x` in the image is at `x * scale_x + left` in the input.

    Accuracy: for uint8, equals `cv2.cvtColor`, `cv2.resize` and `cv2.copyMakeBorder`, followed by `to_tensor`. With
    `antialias`, the resized image equals Pillow's, if Pillow resizes horizontally and then vertically as torchvision
    does.
    """
    return _letterboxed(
        raw_image(s), LetterboxFit.checked(width, height, fit, antialias), mean, std, value, format, device
    )


@node
def model_input(
    s: Stream, fitting: LetterboxFit, *, mean: Numbers, std: Numbers, format: str, value: int, of_bytes: bool
) -> tuple[Stream, Stream]:
    """Does what `letterbox` does, for any `fitting`.

    `of_bytes` says that `mean` and `std` assume pixels from 0 to 255.
    """
    image = byte_image(s, format) if of_bytes else raw_image(s)
    return _letterboxed(image, fitting, mean, std, value, format, None)


def byte_image(s: Stream, format: str) -> StreamOperand:
    """Returns an operand that accepts an image whose pixels are from 0 to 255, or can be brought to that range.

    A uint16 image is rescaled, in `format`. Types other than uint8 and uint16 have no known range, and are refused.
    """
    image = raw_image(s)

    def prepare(picture: Tensor) -> Tensor:
        if (dtype := image.prepare(picture).spec.dtype) not in (np.uint8, np.uint16):
            raise GraphError(
                f"the model's preprocessing is for pixels from 0 to 255, and the range of {dtype} is unknown; "
                "give mean= and std= for these pixels, or make them uint8 with n.cast"
            )
        return picture if dtype == np.uint8 else to_coding(picture, Coding(format, 8))

    return StreamOperand(s, prepare)


def _letterboxed(
    image: StreamOperand,
    fitting: LetterboxFit,
    mean: object,
    std: object,
    value: object,
    format: str,
    device: str | None,
) -> tuple[Stream, Stream]:
    check_normalisation(mean, std, format)
    check.numbers("value", value)

    def define(picture: Tensor) -> Tensor:
        if (sized := fitting.for_source(picture.spec)).antialias:
            return antialiased(picture, sized, format, mean, std, value)
        values = _normalised(_fitted(picture, sized, format, value), mean, std)
        return computed(plain_spec((1, len(values), sized.height, sized.width), np.float32), values)

    tensor = compute(define, image, gives=array_of(np.float32), device=device, name="letterbox")
    return tensor, geometry_stream(image.stream, fitting, device)
