"""Conversions between pixel formats. The integer arithmetic is OpenCV's, where OpenCV has the conversion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ...graph.errors import GraphError, one_of
from ...graph.formats import FORMATS, Coding
from ...graph.records import DType
from ...graph.spec import Spec, image_spec
from ...ir.arithmetic import maximum, minimum, round_shift, sqrt, total
from ...ir.expr import INT, Expr, Operand, X, Y, convert, where, wrap
from ...ir.settings import table
from ...ir.tensor import Channel, Tensor, computed
from ...ir.tone_mapping import Arithmetic, curves, standard_colours
from . import _yuv
from ._bayer import demosaiced, mosaicked
from ._hsv import from_hsv, to_hsv
from .bit_depth import padding_bits, rescaled, stretched, to_high_bits, to_low_bits

PixelReader = Callable[[str], Expr]  # takes a channel's letter, such as "r", and gives its value at one pixel

_GRAY_WEIGHTS, _GRAY_SHIFT = (9798, 19235, 3735), 15
_UNSIGNED, _FLOATS = ("uint8", "uint16"), ("float16", "float32", "float64")
_TYPES = {"yuv": _UNSIGNED, "hsv": ("uint8", *_FLOATS), "bayer": (*_UNSIGNED, *_FLOATS)}


def _read(channel: Channel, y: Expr, x: Expr, size: tuple[int, int]) -> Expr:
    return channel.here if y is Y and x is X and channel.plane.domain[1:] == size else channel.at(y, x)


def sample_at(image: Tensor, letter: str, y: Expr, x: Expr, size: tuple[int, int]) -> Expr:
    """Returns the channel named `letter` at the pixel (y, x), for use in a result plane of `size`.

    Subsampled chroma is enlarged by repeating its samples.
    """
    assert image.spec.format is not None
    for (letters, across, down), plane in zip(FORMATS[image.spec.format].planes, image.planes, strict=True):
        if letter in letters:
            return _read(Channel(plane, letters.index(letter)), y // down, x // across, size)
    return Channel(image.planes[0], letters.index("c")).at(y, x // 2 * 2 + "uv".index(letter))


def _rgb(spec: Spec, read: PixelReader) -> list[Expr]:
    if spec.family == "yuv":
        return _yuv.decode(read("y"), read("u"), read("v"), spec)
    return [read(letter) for letter in ("rgb" if spec.family == "rgb" else "yyy")]


def _gray(spec: Spec, read: PixelReader) -> Expr:
    if spec.family == "yuv":
        return stretched(read("y"), _yuv.luma_span(spec), spec.limits[1])
    weights = (0.299, 0.587, 0.114) if spec.dtype.kind == "f" else _GRAY_WEIGHTS
    weighted = total(read(letter) * weight for letter, weight in zip("rgb", weights, strict=True))
    return weighted if weighted.is_float else round_shift(weighted, _GRAY_SHIFT)


def _sample(spec: Spec, letter: str, target: Spec, pixels: Sequence[PixelReader]) -> Operand:
    """Returns one sample of the channel `letter` of `target`.

    A chroma sample is the mean over `pixels`, the source pixels that share it. Other channels use the first one.
    """
    read = pixels[0]
    if letter == "a":
        opaque = 1.0 if target.dtype.kind == "f" else target.limits[1]
        return read("a") if "a" in FORMATS[str(spec.format)].letters else opaque
    if target.family == "rgb":
        return _rgb(spec, read)["rgb".index(letter)]
    if target.family == "gray":
        return _gray(spec, read)
    if spec.family == "gray" and letter != "y":
        return _yuv.neutral(target)
    if spec.family != "yuv" or (spec.matrix, spec.full_range) != (target.matrix, target.full_range):
        return _yuv.encode([_rgb(spec, each) for each in pixels], letter, target)
    samples = [where(X & 1, each("v"), each("u")) if letter == "c" else each(letter) for each in pixels]
    return round_shift(total(samples), len(samples) // 2)


def _source_positions(spec: Spec, letter: str, target: Spec, average_chroma: bool) -> list[tuple[Expr, Expr]]:
    """Returns the positions of the source pixels that contribute to one sample of `target`.

    From RGB to 4:2:0, OpenCV uses only the first pixel of each block. So does this, unless `average_chroma` is
    set.
    """
    (down, across), (own_down, own_across) = (FORMATS[str(each.format)].steps for each in (target, spec))
    if letter not in "uvc":
        return [(Y, X)]
    if letter == "c":
        return [(Y, X), (Y, X ^ 1)][: across // own_across]
    places = [
        (Y * down + dy, X * across + dx)
        for dy in range(0, down, own_down)
        for dx in range(0, across, own_across)
    ]
    return places[:1] if spec.family != "yuv" and down > 1 and not average_chroma else places


def _rearranged(image: Tensor, target: Spec, average_chroma: bool) -> Tensor:
    """Converts among gray, RGB and YUV formats of the same bit depth."""
    spec = image.spec
    if target.family == "gray" and spec.full_range and len(image.planes) > 1:
        return image.viewed(target)  # the luma plane is already the result, so nothing is copied
    values = []
    for (letters, _, _), layout in zip(FORMATS[str(target.format)].planes, target.layouts, strict=True):
        for letter in letters:
            places, size = (
                _source_positions(spec, letter, target, average_chroma),
                (layout.height, layout.width),
            )
            pixels = [partial(sample_at, image, y=y, x=x, size=size) for y, x in places]
            values.append(_sample(spec, letter, target, pixels))
    return computed(target, values)


def _with_format(spec: Spec, format: str) -> Spec:
    """Returns the description of an image of the same size and depth in another format."""
    plain = image_spec(spec.height, spec.width, format, spec.dtype)
    return replace(plain, bits=spec.bits, aspect=spec.aspect)


def _tone_mapped(image: Tensor, bits: int) -> Tensor:
    """Converts HDR or wide-gamut video to BT.709 RGB of 8 or 16 bits, and keeps its alpha if it has one."""
    if (key := ("tone mapped", bits)) not in image.derived:
        spec = image.spec
        format = "rgba" if "a" in FORMATS[str(spec.format)].letters else "rgb"
        coded = Tensor(replace(spec, transfer="sdr", primaries="bt709"), image.planes, image.storage)
        deep = convert_image(coded, _with_format(spec, format).at_depth(16))
        samples = [channel.here for channel in deep.channels]
        [entries] = table(curves, spec.transfer, bits).channels
        last = curves(spec.transfer, bits).shape[1] - 1
        arithmetic = Arithmetic(minimum, maximum, sqrt, lambda x: convert(x, INT, (0, last)), entries.at)
        target = deep.spec.at_depth(bits)
        alpha = [stretched(each, deep.spec.limits, target.limits[1]) for each in samples[3:]]
        colours = standard_colours(samples[:3], spec.transfer, spec.primaries, bits, arithmetic)
        image.derived[key] = computed(target, colours + alpha)
    return image.derived[key]


def _check_types(spec: Spec, target: Spec) -> None:
    if (spec.dtype, spec.bits) != (target.dtype, target.bits) and spec.dtype.name not in _UNSIGNED:
        raise GraphError(f"a change of depth takes uint8 or uint16, not {spec.dtype}; use n.cast with scale=")
    for each in (spec, target):
        valid = _TYPES.get(str(each.family))
        if valid and each.dtype.name not in valid:
            remedy = (
                "ask for bits=8" if each is target and each.dtype == "uint16" else "change it with n.cast"
            )
            raise GraphError(f"{each.format} is converted as {one_of(valid)}, not {each.dtype}; {remedy}")


def convert_image(image: Tensor, target: Spec, *, average_chroma: bool = False) -> Tensor:
    """Converts `image` to the format, depth, matrix and range of `target`. HDR and wide gamuts become BT.709."""
    spec = image.spec
    if spec.format is None:
        raise GraphError(f"{spec} has no pixel format; give one with format= where it enters the graph")
    if spec.needs_tone_mapping:
        mapped = _tone_mapped(image, 8 if target.bit_depth == 8 else 16)
        return convert_image(mapped, target, average_chroma=average_chroma)
    if (spec.coding, spec.dtype) == (target.coding, target.dtype):
        return Tensor(replace(spec, decoded=False), image.planes, image.storage)
    _check_types(spec, target)
    target = replace(target, aspect=spec.aspect)

    def step(source: Tensor, goal: Spec = target) -> Tensor:
        return convert_image(source, goal, average_chroma=average_chroma)

    if padding_bits(spec):
        return step(to_low_bits(image))
    if padding_bits(target):
        return to_high_bits(step(image, replace(target, format="nv12")), target)
    if spec.format != target.format:
        if spec.family == "hsv":
            return step(from_hsv(image, _with_format(spec, "rgb")))
        if spec.family == "bayer":
            return step(demosaiced(image, _with_format(spec, "gray" if target.family == "gray" else "rgb")))
        if target.family in ("hsv", "bayer"):
            return (to_hsv if target.family == "hsv" else mosaicked)(
                step(image, _with_format(target, "rgb")), target
            )
    # Colours are mixed at the greater of the two depths.
    if spec.bit_depth < target.bit_depth:
        return step(rescaled(image, target.bit_depth))
    if spec.bit_depth > target.bit_depth:
        return rescaled(step(image, target.at_depth(spec.bit_depth)), target.bit_depth)
    return _rearranged(image, target, average_chroma)


def is_colour_video(spec: Spec) -> bool:
    """Returns whether `spec` is decoded colour video, which users see as 8-bit RGB. Gray video keeps its depth."""
    return spec.decoded and spec.family != "gray"


def to_coding(image: Tensor, coding: Coding) -> Tensor:
    """Converts `image` to `coding`. Readers that ask for the same coding share one conversion.

    A field that `coding` leaves open keeps the value that users see, so decoded colour video defaults to 8-bit
    RGB. YUV that is made from another family of formats defaults to limited-range BT.601.
    """
    if coding not in image.derived:
        spec = image.spec
        own = "rgb" if is_colour_video(spec) else "nv12" if padding_bits(spec) else spec.format or "gray"
        format = coding.format or own
        target = _with_format(spec, format)
        if bits := coding.bits or FORMATS[format].high_bits or (8 if is_colour_video(spec) else None):
            target = target.at_depth(bits)
        if spec.family == target.family == "yuv":
            target = replace(target, matrix=spec.matrix, full_range=spec.full_range)
        full_range = target.full_range if coding.full_range is None else coding.full_range
        target = replace(target, matrix=coding.matrix or target.matrix, full_range=full_range)
        image.derived[coding] = convert_image(image, target)
    return image.derived[coding]


def to_format(image: Tensor, format: str) -> Tensor:
    return to_coding(image, Coding(format))


def as_presented(image: Tensor) -> Tensor:
    """Returns `image` with one colour at each position. YUV, Bayer and decoded colour video become RGB."""
    if image.spec.family in ("yuv", "bayer") or is_colour_video(image.spec):
        return to_format(image, "rgb")
    return to_coding(image, Coding()) if image.spec.decoded else image


def network_colours(image: Tensor, format: str) -> Tensor:
    """Converts `image` to `format`, and reduces deeper video to the 8 bits that networks are trained on."""
    deep = image.spec.dtype == "uint16" and (image.spec.decoded or image.spec.family == "yuv")
    return to_coding(image, Coding(format, 8 if deep else None))


def colour_reader(image: Tensor, format: str) -> tuple[Callable[[Expr, Expr], list[Expr]], DType]:
    """Returns a function that reads the channels of `network_colours` at (y, x), and their type.

    For 8-bit gray, RGB and YUV, the function converts only the pixel that it reads, not the whole image.
    """
    plain = image.spec.dtype == "uint8" and not image.spec.needs_tone_mapping
    if image.spec.family not in ("gray", "rgb", "yuv") or not plain:
        image = network_colours(image, format)
        return lambda y, x: [channel.at(y, x) for channel in image.channels], image.spec.dtype
    target, [(letters, _, _)] = _with_format(image.spec, format), FORMATS[format].planes

    def read(y: Expr, x: Expr) -> list[Expr]:
        pixel = partial(sample_at, image, y=y, x=x, size=(0, 0))
        if image.spec.format == format:
            return [pixel(letter) for letter in letters]
        return [wrap(_sample(image.spec, letter, target, [pixel])) for letter in letters]

    return read, image.spec.dtype
