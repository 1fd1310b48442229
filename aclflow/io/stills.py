"""Decodes images, from files and from bytes."""

from __future__ import annotations

import io
from collections.abc import Callable, Generator, Sequence
from pathlib import Path

import av
import numpy as np

from ..graph.datum import Capture, Datum
from ..graph.errors import SourceError, brief
from ..graph.limits import MAX_PIXELS
from ..graph.operations import SourceContext
from ..graph.records import Array
from ..graph.spec import Spec
from .files import read_whole
from .pictures import still_picture
from .versions import LENIENT_TAGS

JPEG_START, _JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
_SIGNATURES = {JPEG_START: "mjpeg", b"\x89PNG\r\n\x1a\n": "png"}
_ALONE = {"protocol_whitelist": "none"}  # a playlist must not lead to other files, or to an address


def _codec_of(data: bytes) -> str | None:
    return next((codec for start, codec in _SIGNATURES.items() if data.startswith(start)), None)


def _decode(data: bytes, codec: str, options: dict[str, str]) -> av.VideoFrame | None:
    decoder = av.CodecContext.create(codec, "r")
    assert isinstance(decoder, av.VideoCodecContext)
    # The missing part of a JPEG would be filled with rubbish. Whole ones keep the lenience that cameras need.
    strict = codec == "mjpeg" and not data.rstrip(b"\0").endswith(_JPEG_END)
    decoder.options = {**options, **({"err_detect": "explode"} if strict else {})}
    decoder.thread_count = 1
    packet = av.Packet(len(data))  # unlike `Packet(data)`, it has the padding that decoders read into
    packet.update(data)
    return next(iter(decoder.decode(packet)), None)


def _decode_file(data: bytes) -> av.VideoFrame | None:
    if codec := _codec_of(data):
        return _decode(data, codec, {})
    with av.open(io.BytesIO(data), "r", container_options=_ALONE, **LENIENT_TAGS) as container:
        return next(container.decode(video=0), None) if container.streams.video else None


def _picture(frame: av.VideoFrame, data: bytes, allocate: Callable[[Spec], Array]) -> Datum:
    """A CMYK JPEG is decoded with a fourth channel, which is no transparency."""
    return still_picture(frame, allocate, opaque=_codec_of(data) == "mjpeg")


def read_images(paths: Sequence[Path], context: SourceContext) -> Generator[Capture, None, None]:
    context.expect(len(paths))
    for path in paths:
        data = read_whole(path)
        try:
            frame = _decode_file(data)
        except av.FFmpegError:
            frame = None
        if frame is None:
            raise SourceError(
                f"cannot read {str(path)!r}: it is cut short or damaged, or is no image "
                f"of up to {MAX_PIXELS:,} pixels"
            )
        yield Capture({"": _picture(frame, data, context.allocate)}, tag=path)


def decode_image(value: object, max_pixels: int) -> Array:
    is_byte_array = (
        isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[1:] in ((), (1,))
    )
    if not (is_byte_array or isinstance(value, bytes | bytearray | memoryview)):
        raise SourceError(f"it takes the bytes of a JPEG or a PNG, not {brief(value)}")
    data = bytes(value)  # type: ignore[call-overload]
    if (codec := _codec_of(data)) is None:
        raise SourceError(f"it takes a JPEG or a PNG, not {len(data):,} bytes that begin {data[:8]!r}")
    try:
        frame = _decode(data, codec, {"max_pixels": str(max_pixels)})
    except av.FFmpegError:
        frame = None
    if frame is None:
        raise SourceError(
            f"this image of {len(data):,} bytes is cut short, damaged or larger than max_pixels={max_pixels:,}"
        )
    picture: Array = _picture(frame, data, lambda spec: np.empty(spec.shape, spec.dtype)).data
    return picture
