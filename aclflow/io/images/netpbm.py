"""Reads PBM, PGM, PPM, PAM and PFM, which are a short header and then bare samples.

Pillow cuts 16-bit colour to 8 bits, and reads neither PAM, nor colour PFM, nor a file of several pictures.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...graph.limits import check_size
from ...graph.records import Array
from .picture import DecodedPicture, ImageContents, TruncatedImage, check_dimensions
from .samples import stretched, without_gray_alpha

_COMMENT = rb"#[^\r\n]*+"
_NUMBER = rb"(?:\s|%b)++([-+.\deE]+)" % _COMMENT
_HEADERS = (
    re.compile(rb"\s*P([14])%b%b()(?:%b)?\s" % (_NUMBER, _NUMBER, _COMMENT)),
    re.compile(rb"\s*P([2356fF])%b%b%b(?:%b)?\s" % (_NUMBER, _NUMBER, _NUMBER, _COMMENT)),
)
_PAM_HEADER = re.compile(rb"\s*P7\s(.{0,65536}?)\nENDHDR\r?\n", re.DOTALL)
_BITMAPS, _TEXTS, _FLOATS, _COLOURS = b"14", b"123", b"fF", b"36F"


@dataclass
class _Header:
    """The header of one Netpbm picture, whose samples begin at `start`.

    `white` is the greatest sample. In PFM it is a scale instead, whose sign gives the byte order.
    """

    kind: bytes
    shape: tuple[int, int, int]
    white: float
    start: int

    @property
    def dtype(self) -> np.dtype:
        if self.kind in _FLOATS:
            return np.dtype("<f4" if self.white < 0 else ">f4")
        return np.dtype("u1" if self.white < 256 else ">u2")

    @property
    def stored_shape(self) -> tuple[int, int, int]:
        return (self.shape[0], (self.shape[1] + 7) // 8, 1) if self.kind == b"4" else self.shape

    @property
    def end(self) -> int:
        """The place after the last sample, unless the samples are text."""
        return self.start + math.prod(self.stored_shape) * self.dtype.itemsize


def _header_at(data: bytes, place: int) -> _Header | None:
    if found := _PAM_HEADER.match(data, place):
        fields = {name: int(value) for name, value in re.findall(rb"(?m)^\s*([A-Z]+)[ \t]+(\d+)", found[1])}
        shape = fields[b"HEIGHT"], fields[b"WIDTH"], fields[b"DEPTH"]
        header = _Header(b"7", shape, fields[b"MAXVAL"], found.end())
    elif found := _HEADERS[0].match(data, place) or _HEADERS[1].match(data, place):
        kind, width, height, white = found.groups()
        shape = int(height), int(width), 3 if kind in _COLOURS else 1
        header = _Header(kind, shape, float(white or 1), found.end())
    else:
        return None
    if min(header.shape) < 1 or not (header.white if header.kind in _FLOATS else 1 <= header.white < 1 << 16):
        raise ValueError("its header is not valid")
    # A header that was written as text on Windows ends with two bytes, where the format allows one.
    if data[header.start - 1 : header.start + 1] == b"\r\n" and header.end + 1 == len(data):
        header.start += 1
    return header


def _headers(data: bytes) -> Iterator[_Header]:
    place = 0
    while header := _header_at(data, place):
        yield header
        place = len(data) if header.kind in _TEXTS else min(header.end, len(data))
    if not place or re.match(rb"P[1-7fF]\s", data[place : place + 3]):
        raise TruncatedImage


def _stored(data: bytes, header: _Header) -> Array:
    count = math.prod(header.stored_shape)
    if header.kind in _TEXTS:
        text = re.sub(_COMMENT, b"", data[header.start :])
        if header.kind == b"1":  # these digits need no space between them
            text = re.sub(rb"\d", rb"\g<0> ", text)
        samples = np.array(text.split(maxsplit=count)[:count], header.dtype)
    else:
        stored = memoryview(data)[header.start : header.end]
        samples = np.frombuffer(stored, header.dtype, len(stored) // header.dtype.itemsize)
    if samples.size < count:
        raise TruncatedImage
    return samples.reshape(header.stored_shape)


def _picture(data: bytes, header: _Header, max_pixels: int) -> DecodedPicture:
    height, width, _ = header.shape
    check_dimensions(height, width, max_pixels)
    check_size(header.shape, header.dtype)
    samples = _stored(data, header)
    if header.kind in _FLOATS:
        return DecodedPicture(samples[::-1])  # its rows run upwards
    if header.kind == b"4":
        samples = np.unpackbits(samples, axis=1, count=width)
    samples = without_gray_alpha(stretched(samples, int(header.white)))
    return DecodedPicture(~samples if header.kind in _BITMAPS else samples)


def read(data: bytes, max_pixels: int) -> ImageContents:
    headers = list(_headers(data))
    return ImageContents(len(headers), (_picture(data, header, max_pixels) for header in headers))
