"""Nodes that split an image into channels, and combine channels into an image."""

from __future__ import annotations

from dataclasses import replace

from ...graph.errors import GraphError, one_of
from ...graph.formats import FORMATS, Coding
from ...graph.spec import MAX_CHANNELS, Spec, describe, image_spec, stated
from ...graph.stream import Stream
from ...ir.expr import Operand, X, Y, where
from ...ir.tensor import Channel, Plane, Tensor, computed, computed_plane
from ..algorithms.bit_depth import padding_bits, to_high_bits, to_low_bits
from ..algorithms.colour import is_colour_video, sample_at, to_format
from ..build import checks as check
from ..build.coding import check_coding
from ..build.construction import array_of, compute, like, node
from ..build.operands import ANY, gray, raw_image


def _letters(format: str | None) -> str:
    """Returns the letters of a format's channels, in the order in which users index them."""
    if format is None:
        return ""
    return "yuv" if FORMATS[format].family == "yuv" else FORMATS[format].planes[0][0]


def _size(spec: Spec, letter: str) -> tuple[int, int]:
    """Returns the height and width of the channel `letter`, which are smaller for subsampled chroma."""
    down, across = FORMATS[str(spec.format)].steps if spec.family == "yuv" and letter != "y" else (1, 1)
    return spec.height // down, spec.width // across


def _as_gray_image(channel: Channel, like: Spec) -> Tensor:
    """Returns one channel as a gray image. A channel that has its own plane is not copied."""
    plane = channel.plane
    spec = replace(describe(plane.domain[1:], like.dtype), bits=like.bits)
    return Tensor(spec, (plane,)) if plane.channels == 1 else computed(spec, [channel.here])


def _extracted(image: Tensor, channel: str | int) -> Tensor:
    spec = image.spec
    seen_as_rgb = channel in tuple("rgb") or (spec.decoded and isinstance(channel, int))
    if spec.family == "bayer" or (seen_as_rgb and (spec.family == "yuv" or is_colour_video(spec))):
        image = to_format(image, "rgb")
    elif channel == "a" and is_colour_video(spec):
        image = to_format(image, "rgba")
    image = to_low_bits(image)
    spec, letters = image.spec, _letters(image.spec.format)
    valid = [*letters, *range(len(letters) or spec.channels)]
    if channel not in valid:
        raise GraphError(f"{spec} has no channel {channel!r}; use {one_of(map(repr, valid))}")
    number = letters.index(channel) if isinstance(channel, str) else channel
    if spec.family != "yuv":
        return _as_gray_image(image.channels[number], spec)
    letter, stored = letters[number], FORMATS[str(spec.format)].letters
    if letter in stored:
        return _as_gray_image(image.channels[stored.index(letter)], spec)
    size = _size(spec, letter)
    return computed(
        replace(describe(size, spec.dtype), bits=spec.bits), [sample_at(image, letter, Y, 2 * X, size)]
    )


@node
def extract_channel(s: Stream, channel: str | int, *, device: str | None = None) -> Stream:
    """Extracts one channel of an image as a gray image.

    `channel` is the channel's letter in the format ("r", "a", "u", "h" and so on) or its index. Indices follow the
    order Y, U, V for a YUV image, but R, G, B for video and Bayer images.

    "y", "u" and "v" return the YUV samples as they are stored. Subsampled chroma therefore keeps its smaller size, and
    video keeps its bit depth and is not tone-mapped. Later nodes read a plane in place, without a copy. "r", "g" and
    "b" also work on YUV and Bayer images, which are converted first.

    Accuracy: exact, and equals `cv2.extractChannel`.
    """
    if isinstance(channel, str):
        check.choice("channel", channel, tuple("rgbayuvhs"))
    else:
        channel = check.fixed("channel", channel, 0, MAX_CHANNELS - 1)
    return compute(lambda image: _extracted(image, channel), raw_image(s, ANY), gives=like(s), device=device)


def _combined_spec(parts: tuple[Tensor, ...], coding: Coding) -> Spec:
    first = parts[0].spec
    if any(part.spec.dtype != first.dtype for part in parts):
        given = ", ".join(str(part.spec.dtype) for part in parts)
        raise GraphError(f"its inputs must have one type, and are {given}; change them with n.cast")
    if coding.format is None:
        spec = describe((first.height, first.width, len(parts))[: 2 if len(parts) == 1 else 3], first.dtype)
    else:
        spec = image_spec(first.height, first.width, coding.format, first.dtype)
    return stated(
        replace(spec, bits=max((part.spec for part in parts), key=lambda s: s.bit_depth).bits), coding
    )


def _combined(parts: tuple[Tensor, ...], coding: Coding) -> Tensor:
    spec = _combined_spec(parts, coding)
    letters = _letters(spec.format) or "01"
    for letter, part in zip(letters, parts, strict=True):
        if (size := _size(spec, letter)) != (part.spec.height, part.spec.width):
            raise GraphError(f"channel {letter} of {spec} must be {size[1]}x{size[0]}, not {part.spec}")
    named = {letter: part.channels[0] for letter, part in zip(letters, parts, strict=True)}

    def value(letter: str) -> Operand:
        if letter != "c":
            return named[letter].here
        return where(X & 1, named["v"].at(Y, X // 2), named["u"].at(Y, X // 2))

    def plane(held: str) -> Plane:
        if len(held) == 1:
            return named[held].plane
        return computed_plane(named[held.replace("c", "")[0]].plane.domain, map(value, held), spec.element)

    layout = [held for held, _, _ in FORMATS[spec.format].planes] if spec.format else [letters]
    image = Tensor(spec, tuple(map(plane, layout)))
    return to_high_bits(image, spec) if padding_bits(spec) else image


@node
def combine_channels(
    *channels: Stream,
    format: str | None = None,
    bits: int | None = None,
    matrix: str | None = None,
    full_range: bool | None = None,
    device: str | None = None,
) -> Stream:
    """Combines gray images of the same type into one image. This is the reverse of `extract_channel`.

    Pass the channels in the order of the format's name, so blue comes first for `bgr`. For a YUV format, pass Y, U and
    V, with the chroma channels at the size that the format stores. Without a `format`, three channels make RGB and four
    make RGBA. A single channel with a Bayer format is treated as that Bayer mosaic.

    `bits`, `matrix` and `full_range` describe the existing samples, as they do for `frames`. Nothing is converted.

    Accuracy: exact, and equals `cv2.merge`.
    """
    coding = check_coding(format, bits, matrix, full_range)
    operands = [gray(channel, ANY) for channel in channels]
    if format is None and not 1 <= len(channels) <= MAX_CHANNELS:
        raise GraphError(f"it takes 1 to {MAX_CHANNELS} channels, not {len(channels)}")
    if format is not None and len(channels) != len(_letters(format)):
        raise GraphError(f"{format} takes {len(_letters(format))} channels, not {len(channels)}")
    gives = array_of(channels[0]._known.dtype)
    return compute(lambda *parts: _combined(parts, coding), *operands, gives=gives, device=device)
