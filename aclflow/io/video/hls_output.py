"""Writes HLS, which is a playlist and its segments, so that it can be played while it is written."""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import av

from ...graph.errors import SinkError
from ...graph.operations import IfExists
from ...graph.values import FrameInfo
from ...system.cores import usable_cores
from ..files import cannot_write, source_failure
from ..naming import PathPattern
from ..output_file import OutputFile
from .encoder import Muxer, Shot, VideoEncoder
from .encoding import Encoding
from .writer import VideoWriter, VideoWriters

_LIVE_SECONDS, _FILE_SECONDS = 1.0, 2.0  # of a segment
_LISTED, _UNLISTED = 12, 12  # segments of a live playlist; a player may still ask for one that has left it
_UNSAFE = re.compile(r"^[.-]|[^A-Za-z0-9_.-]")
_FFMPEG_FIELD = re.compile(r"%\d*v|%\d*d(?=.*/)")  # which cannot be escaped
_STEM_LENGTH = 100
_MOST_PLAYLIST_BYTES = 16 << 20


class _Playlist(Muxer):
    """FFmpeg's muxer of HLS. It remembers the segments that it has made, and deletes no others."""

    def __init__(self, output: OutputFile, *, live: bool, replaces: bool) -> None:
        self._path = path = Path(os.path.realpath(output.path))
        stem = _UNSAFE.sub("_", path.stem)[:_STEM_LENGTH]
        replaced = _own_segments(path, stem) if replaces else []
        output.start()
        output.close()  # FFmpeg replaces the file, which Windows refuses while it is open.
        for segment in replaced:
            with suppress(OSError):
                segment.unlink()
        # The random part keeps a run from overwriting any file, and a player from using a stale copy of one.
        segments = path.with_name(f"{stem}-{secrets.token_hex(4)}-")
        options = {
            "hls_segment_filename": f"{segments}%d.ts",
            "hls_time": "0.001",  # Every key frame starts a segment.
            "hls_flags": "independent_segments+temp_file" + "+delete_segments" * live,
            "max_interleave_delta": "1",
        }
        if live:
            options |= {"hls_list_size": str(_LISTED), "hls_delete_threshold": str(_UNLISTED)}
        else:
            options |= {"hls_list_size": "0", "hls_playlist_type": "event"}
        self.container = av.open(str(path), "w", "hls", container_options=options)

    def write(self, packet: av.Packet[Any]) -> None:
        with self._naming_the_file():
            self.container.mux(packet)

    def close(self) -> None:
        with self._naming_the_file():
            self.container.close()

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise cannot_write(self._path, error) from None


def _own_segments(playlist: Path, stem: str) -> list[Path]:
    """Returns the segments that an earlier run wrote for a playlist, including those that have just left it."""
    try:
        with playlist.open(encoding="utf-8", errors="replace") as file:
            text = file.read(_MOST_PLAYLIST_BYTES)
    except OSError:
        return []
    listed = re.findall(rf"^({re.escape(stem)}-[0-9a-f]{{8}}-)(\d{{1,12}})\.ts$", text, re.MULTILINE)
    if not listed:
        return []
    prefix, first = listed[0][0], int(listed[0][1])
    unlisted = [(prefix, str(number)) for number in range(max(0, first - _UNLISTED), first)]
    return [playlist.with_name(f"{start}{number}.ts") for start, number in (*unlisted, *listed)]


class HlsWriter(VideoWriter):
    """Encodes one source's frames as HLS: a sliding window for a live source, and all of any other.

    If it `replaces` a playlist that an earlier run wrote, it deletes the segments of that run too.
    """

    def __init__(
        self,
        output: OutputFile,
        encoding: Encoding,
        threads: Callable[[], int] = usable_cores,
        *,
        replaces: bool,
    ) -> None:
        with ExitStack() as on_failure:
            on_failure.callback(output.close)
            if output.is_stream:
                raise SinkError(f"{str(output.path)!r} is a pipe or a device; a playlist must be a file")
            target = Path(os.path.realpath(output.path))
            if field := _FFMPEG_FIELD.search(target.as_posix()):
                raise SinkError(
                    f"FFmpeg takes {field[0]!r} in {str(target)!r} for a number; write to another path"
                )
            # Each new version of the playlist is another file, which the lock on the first does not cover.
            try:
                self._lock = OutputFile(target.with_name(f".{target.name}.lock"), "keep")
            except SinkError as error:
                raise SinkError(str(error).replace(f".{target.name}.lock", target.name)) from None
            on_failure.pop_all()
        super().__init__(output, encoding, threads)
        self._replaces = replaces

    def _new_encoder(self, first: Shot) -> VideoEncoder:
        live = first.info.live
        return VideoEncoder(
            lambda: _Playlist(self._output, live=live, replaces=self._replaces),
            self._encoding,
            self._threads,
            key_seconds=_LIVE_SECONDS if live else _FILE_SECONDS,
        )

    def close(self) -> None:
        with closing(self._lock):
            super().close()


class HlsWriters(VideoWriters):
    """Writes a playlist for each source. Players know it by its name, so a name that is taken follows `if_exists`."""

    def __init__(self, path: PathPattern, encoding: Encoding, if_exists: IfExists) -> None:
        super().__init__(path, encoding)
        self._if_exists = if_exists

    def _new_writer(self, frame: FrameInfo) -> VideoWriter:
        path = self._path.prepare(frame)
        try:
            output = OutputFile(path, self._if_exists)
            return HlsWriter(
                output, self._encoding, self._encoder_threads, replaces=self._if_exists == "replace"
            )
        except SinkError as error:
            raise source_failure(str(error)) from None
