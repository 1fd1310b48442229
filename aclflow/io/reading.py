"""Reads video and image files."""

from __future__ import annotations

import io
import logging
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import av

from ..graph.datum import Capture
from ..graph.errors import SourceError
from ..graph.operations import SourceContext
from .files import check_readable
from .pictures import still_picture, video_picture

_log = logging.getLogger("aclflow")
_USUAL_RATE = 25
_SLACK_SECONDS = 1


@contextmanager
def _opened(path: Path, what: str) -> Iterator[tuple[av.container.InputContainer, av.VideoStream]]:
    check_readable(path)
    try:
        # By its name alone, FFmpeg would read `a:b.mp4` as an address and `100%d.png` as a pattern.
        with av.open(io.BytesIO(path.read_bytes()) if what == "image" else f"file:{path}", "r") as container:
            cover = av.stream.Disposition.attached_pic
            streams = [stream for stream in container.streams.video if not stream.disposition & cover]
            if not streams or streams[0].codec_context is None:
                raise SourceError(f"cannot read {str(path)!r}: it holds no {what} that can be decoded")
            yield container, streams[0]
    except av.FFmpegError as error:
        raise SourceError(
            f"cannot read {str(path)!r}: it is damaged or is no {what} ({error.strerror})"
        ) from None


def _stamped(
    container: av.container.InputContainer, stream: av.VideoStream
) -> Iterator[tuple[av.VideoFrame, float | None]]:
    """AVI stamps frames in the order of decoding, so there each frame takes the earliest stamp not yet used."""
    stamps: deque[float] = deque()
    for packet in container.demux(stream):
        if container.format.name == "avi" and packet.dts is not None and packet.size:
            stamps.append(float(packet.dts * packet.time_base))
        for frame in packet.decode():
            yield frame, stamps.popleft() if stamps else None if frame.pts is None else frame.time


def read_video(path: Path, context: SourceContext) -> Generator[Capture, None, None]:
    with _opened(path, "video") as (container, stream):
        stream.codec_context.thread_type = "AUTO"
        period = 1 / float(stream.average_rate or stream.guessed_rate or _USUAL_RATE)
        if expected := stream.frames or round((container.duration or 0) / av.time_base / period):
            context.expect(expected)
        time = None
        for frame, stamp in _stamped(container, stream):
            time = stamp if stamp is not None else 0.0 if time is None else time + period
            yield Capture({"": video_picture(frame, context)}, time)
        if time is None:
            raise SourceError(f"cannot read {str(path)!r}: no frame of it could be decoded")
        promised = (container.duration or 0) / av.time_base
        if time + period + _SLACK_SECONDS < promised and not container.streams.audio:
            _log.warning("%r seems to be cut short: it ends at %.1f s of %.1f s", str(path), time, promised)


def read_images(paths: Sequence[Path], context: SourceContext) -> Generator[Capture, None, None]:
    context.expect(len(paths))
    for path in paths:
        with _opened(path, "image") as (container, stream):
            frame = next(container.decode(stream), None)
            if frame is None:
                raise SourceError(f"cannot read {str(path)!r}: it holds no image")
            picture = still_picture(frame, context)
        yield Capture({"": picture}, tag=path)
