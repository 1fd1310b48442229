"""Writes and reads recordings, which are files that hold the messages of a feed."""

from __future__ import annotations

import mmap
import re
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path

import msgpack

from ...graph.errors import SinkError, SourceError
from ...graph.protocols import ReadContext, Sink
from ...graph.values import Capture, FrameInfo
from ..append_log import AppendLog, end_of_data
from ..output_file import OutputFile
from .arrays import BadMessage
from .encoder import Encoder
from .frames import FrameReader
from .parser import Parser, TruncatedMessage

# Every recorded frame starts with a map's header, "meta", another map's header, and "version".
_MAP_HEADER = re.compile(rb"[\x82-\x8f]|\xde.{0,2}", re.DOTALL)
_META, _VERSION = b"\xa4meta", b"\xa7version"
_FRAME_START = re.compile(_META + rb"[\x81-\x8f]" + _VERSION)


class Recorder(Sink):
    """A sink that writes frames to a recording.

    When it appends to another run's frames, each source's first frame is marked as a discontinuity, so that a
    replay does not carry state from one run into the next.
    """

    def __init__(self, output: OutputFile, encoder: Encoder) -> None:
        self._output, self._encoder = output, encoder
        self._append_log = AppendLog(output, self._inspect)
        self._sources: set[str] = set()

    def _inspect(self, content: mmap.mmap) -> tuple[int, bytes]:
        (last, whole), end = _last_whole_message(content), end_of_data(content)
        if whole > end and (whole < len(content) or not _is_valid(content[last:whole])):
            whole = last  # the zeros that a power cut left have made up the rest of it
        if whole < end and not _is_unfinished_frame(content, whole, end):
            problem = f"it is damaged after byte {whole:,}" if whole else "it is not a recording"
            raise SinkError(f"cannot append to {str(self._output.path)!r}: {problem}; write to another file")
        return whole, b""

    def write(self, info: FrameInfo, *_: object) -> None:
        values = info.inputs
        if self._output.earlier is not None and info.source not in self._sources:
            self._sources.add(info.source)
            info = replace(info, discontinuity=True)
        self._append_log.append(self._encoder.encode(info, values))

    def finish(self) -> None:
        if not self._output.is_started:
            self._append_log.append([])

    def end_source(self, source: str) -> None:
        self._sources.discard(source)

    def close(self) -> None:
        self._output.close()


def _last_whole_message(content: mmap.mmap) -> tuple[int, int]:
    """Returns the start and the end of the last of the whole msgpack maps with which the file begins."""
    unpacker, start, end = msgpack.Unpacker(content, max_buffer_size=0), 0, 0
    try:
        while True:
            for _ in range(2 * unpacker.read_map_header()):
                unpacker.skip()
            start, end = end, unpacker.tell()
    except (ValueError, msgpack.UnpackException):
        return start, end


def _is_valid(message: bytes) -> bool:
    try:
        msgpack.unpackb(message)
    except (ValueError, msgpack.UnpackException):
        return False
    return True


def _is_unfinished_frame(content: mmap.mmap, start: int, end: int) -> bool:
    """Returns whether these bytes begin as a recorded frame does, and hide no later frame."""
    head = content[start : min(end, start + 32)]
    if (header := _MAP_HEADER.match(head)) is None:
        return False
    rest = head[header.end() :]
    return (
        _META.startswith(rest[: len(_META)])
        and _VERSION.startswith(rest[len(_META) + 1 :][: len(_VERSION)])
        and _FRAME_START.search(content, start + header.end() + 1) is None
    )


def read_recording(path: Path, context: ReadContext, limit: int) -> Generator[Capture, None, None]:
    """Yields the frames of a recording. `limit` is the most bytes that one message may take."""
    frames = 0
    try:
        with path.open("rb", buffering=0) as file:
            parser = Parser(lambda target, _: file.readinto(target))
            reader = FrameReader(parser, context, limit)
            while parser.has_more():
                if (capture := reader.read()[1]) is not None:
                    yield capture
                    frames += 1
                del capture
    except OSError as error:
        raise SourceError(f"cannot read {str(path)!r}: {error.strerror}") from None
    except TruncatedMessage:
        raise SourceError(f"{str(path)!r} is cut short: it ends within frame {frames + 1}") from None
    except BadMessage as error:
        raise SourceError(f"cannot read frame {frames + 1} of {str(path)!r}: {error}") from None
