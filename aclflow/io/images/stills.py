"""Gives the pictures of image files to `images`, `video` and `decode`."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...graph.errors import GraphError, SourceError, brief
from ...graph.limits import MAX_PIXELS
from ...graph.protocols import ReadContext
from ...graph.records import Array
from ...graph.spec import describe
from ...graph.values import Capture, Datum
from ...system.warning_limiter import WarningLimiter
from ..files import read_whole
from ..locations import ReadOptions
from .formats import JPEG, SUFFIXES, format_of_file, read_image
from .picture import Unreadable

_STACK_SECONDS = 1 / 30  # between pictures that have no times, as `images` has by default
_UNSTATED_SECONDS = 0.1  # for a frame of an animation whose delay is zero, as in browsers
_RETRY_SECONDS = 0.5
_LONGEST_VIDEO_FRAME = 1 << 25  # bytes


def _without_lone_channel(samples: Array) -> Array:
    return samples[..., 0] if samples.shape[2:] == (1,) else samples


def _datum(samples: Array, context: ReadContext, *, as_video: bool = False) -> Datum:
    samples = _without_lone_channel(samples)
    spec = describe(samples.shape, samples.dtype.newbyteorder("="))
    array = context.allocate(spec)
    array[:] = samples
    # Video is shown as 8-bit RGB unless more is asked for. Signed and float samples have no 8-bit form.
    decoded = as_video and spec.family == "rgb" and spec.dtype in (np.uint8, np.uint16)
    return Datum(array, replace(spec, decoded=True) if decoded else spec)


@contextmanager
def _naming(path: Path | str) -> Iterator[None]:
    """Raises an image's failure in the block as a `SourceError` that names its file."""
    try:
        yield
    except (Unreadable, GraphError) as error:
        raise SourceError(f"cannot read {str(path)!r}: {error}") from None


def read_images(paths: Sequence[Path], context: ReadContext) -> Generator[Capture, None, None]:
    """Yields every picture of each file in turn, tagged with the file's path."""
    context.expect(expected := len(paths))
    for path in paths:
        data = read_whole(path)
        with _naming(path):
            length, pictures = read_image(data, MAX_PIXELS)
            context.expect(expected := expected + length - 1)
            for picture in pictures:
                yield Capture({"": _datum(picture.samples, context)}, tag=path)


def is_image_file(path: Path) -> bool:
    """Returns whether a file's contents are a still, a stack or an animation. Motion JPEG counts as video."""
    format = format_of_file(path)
    if format is not JPEG or path.suffix.lower() in SUFFIXES:  # FFmpeg takes any `.jpg` for one picture
        return format is not None
    from .jpeg import is_motion_jpeg

    try:
        with path.open("rb") as file:
            return not is_motion_jpeg(file.read(_LONGEST_VIDEO_FRAME))
    except OSError:  # reading it will name the cause
        return True


def timed_pictures(
    name: Path | str, data: bytes, context: ReadContext, options: ReadOptions
) -> Iterator[tuple[Datum, float]]:
    """Yields the pictures of an image file as frames of video, each with the seconds for which it is shown."""
    with _naming(name):
        length, pictures = read_image(data, MAX_PIXELS)
        if not options.reconnect:
            context.expect(length)
        for samples, stated in pictures:
            seconds = _STACK_SECONDS if stated is None else stated or _UNSTATED_SECONDS
            yield _datum(samples, context, as_video=True), seconds


def read_as_video(path: Path, options: ReadOptions, context: ReadContext) -> Generator[Capture, None, None]:
    """Yields the pictures of one image file, at the animation's own times if it has them.

    With `reconnect`, the file is read again whenever it ends or fails, as a video file is.
    """
    if options.ffmpeg:
        names = ", ".join(options.ffmpeg)
        raise SourceError(
            f"{str(path)!r} is an image, which FFmpeg does not read; leave out the options {names}"
        )
    time, warning_limiter = 0.0, WarningLimiter()
    while not context.stopping:
        try:
            pictures = timed_pictures(path, read_whole(path), context, options)
            for index, (picture, seconds) in enumerate(pictures):
                yield Capture({"": picture}, round(time, 9), discontinuity=index == 0 and time > 0)
                time += seconds
        except SourceError as error:
            if not options.reconnect:
                raise
            context.report("reconnecting", error)
            warning_limiter.warn(f"{error}; trying again")
            context.sleep(_RETRY_SECONDS)
        if not options.reconnect:
            return


def decode_image(value: object, max_pixels: int) -> Array:
    """Returns the one picture in the bytes of an image file. A stack or an animation is refused."""
    is_byte_array = (
        isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape[1:] in ((), (1,))
    )
    if not (is_byte_array or isinstance(value, bytes | bytearray | memoryview)):
        raise SourceError(f"it takes the bytes of an image file, such as a JPEG or a PNG, not {brief(value)}")
    data = bytes(value)  # type: ignore[call-overload]
    try:
        length, pictures = read_image(data, max_pixels)
        if length > 1:
            raise Unreadable(
                f"it is a stack or an animation of {length:,} pictures, and decode gives one for each frame; "
                "read it from a file with n.images or n.video"
            )
        [picture] = pictures
    except Unreadable as error:
        raise SourceError(f"cannot read this image of {len(data):,} bytes: {error}") from None
    return _without_lone_channel(picture.samples)
