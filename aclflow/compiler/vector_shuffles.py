"""Reads and writes pixels that lie in a fixed pattern, such as interleaved channels.

Processors shuffle bytes well only within 16 of them. So each such slice of a vector goes to and from memory
by itself, and no byte crosses to another.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..graph.records import DType
from .dialect import type_text
from .vector_text import SIGNED, SLICE, Vector, VectorText, joined, shuffled


def sign_extended(text: VectorText, vector: Vector, element: DType) -> Vector:
    """The values of `element`s that were padded with zeros to fill their lanes."""
    spare = 8 * (vector.dtype.itemsize - element.itemsize)
    return (
        text.vector(vector.dtype, f"{vector.name} << {spare} >> {spare}")
        if spare and element.kind == "i"
        else vector
    )


def read_pattern(
    text: VectorText, start: str, element: DType, pixels: Sequence[range], channel: int, use: int
) -> Vector:
    """One channel of each lane's pixel, in lanes of `use` bytes. `pixels` count elements from `start`.

    Nothing beyond the outermost pixels is read.
    """
    width, size = element.itemsize, max(use, element.itemsize)
    span, per_slice = max(pixel.stop for pixel in pixels) * width, SLICE // size
    groups = [pixels[first : first + per_slice] for first in range(0, len(pixels), per_slice)]
    firsts = [min(pixel.start for pixel in group) * width for group in groups]
    longest = max(
        max(pixel.stop for pixel in group) * width - first
        for group, first in zip(groups, firsts, strict=True)
    )
    places = [
        [max(min(first + skip, span - SLICE), 0) for first in firsts] for skip in range(0, longest, SLICE)
    ]

    def window(place: int) -> str:
        bytes_ = f"(__global const uchar*)({start})"
        if span < SLICE:
            return text.bytes(
                SLICE, "{" + ", ".join(f"({bytes_})[{i}]" if i < span else "0" for i in range(SLICE)) + "}"
            )
        return text.bytes(SLICE, f"*(__global const window*)({bytes_} + {place})")

    count = len(pixels) * size
    sources = [text.bytes(count, joined([window(place) for place in each], SLICE)) for each in places]
    picks = []
    for lane, pixel in enumerate(pixels):
        number, byte = lane // per_slice, pixel[channel] * width
        source = (byte - firsts[number]) // SLICE
        picks += [(source, number * SLICE + byte - places[source][number] + k) for k in range(width)]
        picks += [(len(sources), lane * size + k) for k in range(width, size)]
    result = text.shuffle([*sources, text.bytes(count, "0")], picks)
    return sign_extended(text, text.from_bytes(result, element if size == width else SIGNED[size]), element)


def interleaved_stores(text: VectorText, line: str, channels: Sequence[Vector]) -> list[str]:
    """The statements that store these vectors as the pixels of `line` from `x` on."""
    count, dtype = len(channels), channels[0].dtype
    if count == 1:
        return [f"*(__global m_{type_text(dtype)}*)({line} + x) = {channels[0].name};"]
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
