"""Reads and writes pixels that lie in a fixed pattern, such as interleaved channels.

Processors shuffle bytes well only within 16 of them. So each such slice of a vector goes to and from memory
by itself, and no byte crosses to another. NEON also has loads and stores that separate and interleave channels.
clang uses them for one plain shuffle of a vector that has all the channels.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from ....graph.records import DType
from ....ir.tensor import PlaneRead
from ...dialect import type_text
from .vector_text import SIGNED, SLICE, Picks, Vector, VectorText, joined, shuffled

MOST_CHANNELS = 4  # that NEON can separate or interleave


def sign_extended(text: VectorText, vector: Vector, element: DType) -> Vector:
    """Restores the sign of `element`s that were padded with zeros to fill wider lanes."""
    spare = 8 * (vector.dtype.itemsize - element.itemsize)
    return (
        text.vector(vector.dtype, f"{vector.name} << {spare} >> {spare}")
        if spare and element.kind == "i"
        else vector
    )


@lru_cache(maxsize=64)
def _plan(
    pixels: tuple[int, ...], stride: int, offset: int, width: int, size: int
) -> tuple[list[list[int]], Picks]:
    """Plans the loads and the shuffle that read a pattern. All sizes and places are in bytes.

    The first result gives, for each source vector, where each of its slices is loaded from. The second is the
    shuffle of those sources, which are followed by one vector of zeros.
    """
    span, per_slice = (max(pixels) + 1) * stride, SLICE // size
    groups = [pixels[first : first + per_slice] for first in range(0, len(pixels), per_slice)]
    firsts = [min(group) * stride for group in groups]
    longest = max(max(group) - min(group) + 1 for group in groups) * stride
    places = [
        [max(min(first + skip, span - SLICE), 0) for first in firsts] for skip in range(0, longest, SLICE)
    ]
    picks = []
    for lane, pixel in enumerate(pixels):
        number, byte = lane // per_slice, pixel * stride + offset
        source = (byte - firsts[number]) // SLICE
        picks += [(source, number * SLICE + byte - places[source][number] + k) for k in range(width)]
        picks += [(len(places), lane * size + k) for k in range(width, size)]
    return places, picks


def read_pattern(text: VectorText, start: str, read: PlaneRead, pixels: tuple[int, ...], use: int) -> Vector:
    """Reads one channel of `pixels`, which count from `start`, into lanes of `use` bytes. It reads no further."""
    element = read.plane.element
    width, size = element.itemsize, max(use, element.itemsize)
    stride = read.plane.channels * width
    span, count = (max(pixels) + 1) * stride, len(pixels) * size
    places, picks = _plan(pixels, stride, read.channel * width, width, size)

    def window(place: int) -> str:
        first = f"((__global const uchar*)({start}))"
        if span < SLICE:
            return text.bytes(
                SLICE, "{" + ", ".join(f"{first}[{i}]" if i < span else "0" for i in range(SLICE)) + "}"
            )
        return text.bytes(SLICE, f"*(__global const window*)({first} + {place})")

    sources = [text.bytes(count, joined([window(place) for place in each], SLICE)) for each in places]
    result = text.shuffle([*sources, text.bytes(count, "0")], picks)
    return sign_extended(text, text.from_bytes(result, element if size == width else SIGNED[size]), element)


def _pixels_type(text: VectorText, element: DType, channels: int) -> str:
    """Declares the type of a vector's pixels in memory, with their channels interleaved, and returns its name."""
    name = f"{type_text(element)}_pixels{channels}"
    definition = (
        f"typedef {type_text(element)} v_{name} __attribute__((ext_vector_type({text.lanes * channels}))); "
        f"typedef v_{name} {name} __attribute__((aligned(1), may_alias));"
    )
    if definition not in text.before:
        text.before.append(definition)
    return name


def read_channel(text: VectorText, start: str, read: PlaneRead) -> Vector:
    """Reads one channel of the consecutive pixels from `start` on, as NEON does best."""
    element, count = read.plane.element, read.plane.channels
    kind = _pixels_type(text, element, count)
    pixels = text.declare(text.body, f"v_{kind}", f"*(__global const {kind}*)({start})")
    return text.vector(element, shuffled(pixels, pixels, range(read.channel, text.lanes * count, count)))


def interleaved_stores(text: VectorText, line: str, channels: Sequence[Vector]) -> list[str]:
    """Returns the statements that store these vectors as the pixels of `line` from `x` on."""
    count, dtype = len(channels), channels[0].dtype
    if count == 1:
        return [f"*(__global m_{type_text(dtype)}*)({line} + x) = {channels[0].name};"]
    if text.neon and count <= MOST_CHANNELS:
        names = [channel.name for channel in channels]
        padded = names + names[-1:] * (count % 2)
        halves = (
            joined(half, text.lanes) for half in (padded[: len(padded) // 2], padded[len(padded) // 2 :])
        )
        order = (channel * text.lanes + lane for lane in range(text.lanes) for channel in range(count))
        kind = _pixels_type(text, dtype, count)
        return [f"*(__global {kind}*)({line} + x * {count}) = {shuffled(next(halves), next(halves), order)};"]
    if text.lanes * dtype.itemsize < SLICE:
        return [
            f"{line}[(x + {lane}) * {count} + {number}] = {channel.name}[{lane}];"
            for lane in range(text.lanes)
            for number, channel in enumerate(channels)
        ]
    size, sources = dtype.itemsize, [text.to_bytes(channel) for channel in channels]
    slices, parts = range(0, text.lanes * size, SLICE), []
    for part in range(count):
        elements = [divmod(index, count) for index in range(part * SLICE // size, (part + 1) * SLICE // size)]
        picks = [
            (channel, first + lane * size + k)
            for first in slices
            for lane, channel in elements
            for k in range(size)
        ]
        parts.append(text.shuffle(sources, picks))
    return [
        f"*(__global window*)((__global uchar*)({line} + x * {count}) + {first * count + number * SLICE}) = "
        f"{shuffled(part, part, range(first, first + SLICE))};"
        for first in slices
        for number, part in enumerate(parts)
    ]
