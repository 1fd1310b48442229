"""Writes video files that can be played even if the process is killed."""

from __future__ import annotations

import io
import os
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from fractions import Fraction
from io import FileIO
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import av

from ...graph.errors import SinkError
from ..files import cannot_write, write_all
from ..output_file import OutputFile
from . import header_aspect
from .header_aspect import HeaderAspect
from .mp4_ending import extend_video

TICK = Fraction(1, 90_000)
MILLISECOND = 90  # ticks; Matroska needs times to rise by this much
QUIET_SECONDS = 0.7  # with no packet for this long, a file is saved without waiting for the next
LONGEST_GUESS = 500 * MILLISECOND  # for the duration of a frame whose successor is not known
ISO_FORMATS = "mp4", "mov"

# Fragments while it is being written, and an ordinary file with an index once it is closed.
_FRAGMENTS = {"movflags": "hybrid_fragmented+delay_moov", "frag_duration": "500000"}
_CLUSTERS = {"cluster_time_limit": "500"}
_OPTIONS = {"mp4": _FRAGMENTS, "mov": _FRAGMENTS, "matroska": _CLUSTERS, "webm": _CLUSTERS}
# By default FFmpeg holds back ten seconds of one stream while another is silent.
_NO_WAITING = {"max_interleave_delta": "1"}
# These make a fragment that can follow the bytes of another muxer. The first brings the `moov` box with it.
_FIRST_FRAGMENT = {"movflags": "frag_custom+delay_moov+default_base_moof+skip_trailer"}
_LATER_FRAGMENT = {
    "movflags": "frag_custom+frag_discont+empty_moov+default_base_moof+skip_trailer",
    "use_editlist": "0",
    "avoid_negative_ts": "disabled",
}
# FFmpeg puts any other codec in a transport stream as private data, which no player shows.
_TRANSPORT_CODECS = "h264", "hevc", "vvc", "mpeg1video", "mpeg2video", "mpeg4", "vc1", "dirac"
_HEADER_BYTES = 1 << 16
_BUFFER_BYTES = 1 << 18  # Most fragments then take one write.
_MICROSECOND, _TIME = 1e-6, itemgetter(0)


def can_hold(format: str, add_stream: Callable[[av.container.OutputContainer], av.stream.Stream]) -> bool:
    """Returns whether a file of this format can hold the stream that `add_stream` adds. No file is made."""
    try:
        with av.open(io.BytesIO(), "w", format=format) as trial:
            codec = add_stream(trial).codec_context
            assert codec is not None
            return format != "mpegts" or codec.codec.canonical_name in _TRANSPORT_CODECS
    except (ValueError, av.FFmpegError):
        return False


def _open_muxer(file: Any, format: str, options: Mapping[str, str]) -> av.container.OutputContainer:
    return av.open(
        file, "w", format, container_options={"flush_packets": "1", **options}, buffer_size=_BUFFER_BYTES
    )


class _Destination:
    """The file object to which a muxer writes. The output file is started by the first bytes.

    After a failure nothing more is written, so a full disk leaves a file that plays. The failure is kept
    for `check`, since PyAV prints those that it cannot raise at once.
    """

    def __init__(self, output: OutputFile) -> None:
        self.aspect: HeaderAspect | None = None
        self._output, self._position = output, 0
        self._has_tail = False
        self.ignores_muxer = False  # set once a pipe has been given a tail
        self._failure: SinkError | None = None

    @property
    def closed(self) -> bool:
        """Whether the file is closed, as a forked child's copy of its parent's is. PyAV then writes no trailer."""
        return self._output.is_closed

    def seekable(self) -> bool:
        return not self._output.is_stream

    def write(self, data: bytes) -> int:
        if self.aspect is not None and self._position < _HEADER_BYTES:
            data = self.aspect.apply(data)
        if not self.ignores_muxer:
            self._remove_tail()
            self._attempt(lambda file: write_all(file, data))
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int) -> int:
        assert whence == os.SEEK_SET  # FFmpeg works out the other kinds itself.
        self._remove_tail()
        self._attempt(lambda file: file.seek(offset))
        self._position = offset
        return offset

    def tell(self) -> int:
        return self._position

    def write_tail(self, data: bytes) -> None:
        """Appends bytes that stay in the file only until the muxer writes again, or another tail replaces them.

        A pipe cannot take bytes back. So it keeps each tail, and gets nothing more from the muxer.
        """
        self._remove_tail()
        self._attempt(lambda file: write_all(file, data))
        self._has_tail, self.ignores_muxer = self.seekable(), not self.seekable()

    def _remove_tail(self) -> None:
        if self._has_tail:
            self._has_tail = False
            self._attempt(lambda file: file.truncate(file.seek(self._position)))

    def _attempt(self, step: Callable[[FileIO], object]) -> None:
        try:
            if self._failure is None:
                step(self._output.start())
        except SinkError as error:
            self._failure = error
        except OSError as error:
            self._failure = cannot_write(self._output.path, error)

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure


class VideoFile:
    """A file of video, and perhaps of sound, which is locked against other runs until it is closed.

    `file` is an output file, or the path of a new and empty one. The muxers of MP4 and Matroska hold packets
    back until one comes that lies past their fragment, and PyAV cannot flush them. So `save` has a second muxer
    make a fragment of the same packets, and appends that. It is removed when the first muxer writes its own.
    In a pipe it must stay, so all later fragments are made in that way too.

    That fragment has no sound, so a pipe with sound is never given one.
    """

    def __init__(self, file: OutputFile | Path, format: str) -> None:
        self._output = OutputFile(file, "keep") if isinstance(file, Path) else file
        self._destination, self._format = _Destination(self._output), format
        self._interleaved: list[tuple[float, int, av.Packet[Any]]] | None = None  # set if there is sound
        self.container = _open_muxer(self._destination, format, _OPTIONS.get(format, {}) | _NO_WAITING)
        self._unsaved_since: float | None = None
        self._is_started, self._ticks = False, dict[int, float]()
        self._held: list[av.Packet[Any]] = []  # the packets that the muxer has not written yet
        self._first_dts = Fraction(0)  # in seconds
        self._frames = 0
        self._last_shown: av.Packet[Any] | None = None
        self._ends_reordered = False  # whether the last packet of video is shown before an earlier one
        self._fragment_count = 0  # including the one that is held

    def set_aspect(self, aspect: Fraction) -> None:
        """States a pixel's width over its height, once the stream has its size and before it is opened."""
        if aspect == 1:
            return
        stream = self.container.streams.video[0]
        codec = stream.codec_context
        codec.sample_aspect_ratio = aspect
        if self._format in header_aspect.FORMATS:
            stream.metadata["title"] = header_aspect.PLACEHOLDER
            self._destination.aspect = HeaderAspect(
                codec.width, codec.height, _fraction(aspect), round(float(codec.framerate or 25))
            )
            if self._format == "matroska":  # The checksum would be that of the header before its change.
                self.container.container_options["write_crc32"] = "0"

    def tag_hevc(self) -> None:
        """Tags H.265 in an MP4 or a MOV as hvc1, since Apple's players refuse FFmpeg's default, hev1."""
        codec = self.container.streams.video[0].codec_context
        if self._format in ISO_FORMATS and codec.codec.canonical_name == "hevc":
            codec.codec_tag = "hvc1"

    def write(self, packet: av.Packet[Any]) -> None:
        """Writes a packet, which the caller must not change afterwards.

        Video and sound should come in about the order of their times.
        """
        if not self._is_started:
            self._is_started, self._interleaved = True, [] if self.container.streams.audio else None
        position = self._destination.tell()
        self.container.mux(packet)
        self._destination.check()
        self._unsaved_since = time.monotonic()
        self._frames += not packet.stream_index
        if self._format not in _OPTIONS:  # The other muxers write each packet at once.
            return
        if not packet.stream_index:
            last = self._last_shown
            self._ends_reordered = last is not None and (packet.pts or 0) < (last.pts or 0)
            self._last_shown = last if self._ends_reordered else packet
        if self._interleaved is not None:
            self._follow_interleaving(self._interleaved, packet, self._destination.tell() != position)
            return
        if not self._fragment_count:
            self._first_dts = (packet.dts or 0) * _fraction(packet.time_base)
        if not self._fragment_count or self._destination.tell() != position:  # This packet starts a fragment.
            if self._destination.ignores_muxer:
                self._write_held()
            self._held, self._fragment_count = [], self._fragment_count + 1
        self._held.append(packet)

    def _follow_interleaving(
        self, waiting: list[tuple[float, int, av.Packet[Any]]], packet: av.Packet[Any], has_written: bool
    ) -> None:
        """Keeps `_held` true in a file with sound, where a packet reaches the muxer only once a later one has come."""
        track = packet.stream_index
        if (
            tick := self._ticks.get(track)
        ) is None:  # The muxer has given the packet its stream's unit of time.
            tick = self._ticks[track] = float(_fraction(packet.time_base))
            if not track:
                self._first_dts = (packet.dts or 0) * _fraction(packet.time_base)
        waiting.append(((packet.dts or 0) * tick, track, packet))
        if has_written or not self._fragment_count:
            self._held = [each for _, its_track, each in waiting if not its_track]
            self._fragment_count += 1
        elif not track:
            self._held.append(packet)
        waiting.sort(key=_TIME)
        while waiting[-1][0] - waiting[0][0] > _MICROSECOND or waiting[-1][1] != waiting[0][1]:
            del waiting[0]

    @property
    def saved_frames(self) -> int:
        """The number of frames that the muxer has put in the file."""
        return self._frames - len(self._held)

    @property
    def size(self) -> int:
        """The number of bytes that the muxer has put in the file."""
        return self._destination.tell()

    @property
    def is_quiet(self) -> bool:
        """Whether the file has unsaved packets, and none has come for `QUIET_SECONDS`."""
        return self._unsaved_since is not None and time.monotonic() - self._unsaved_since > QUIET_SECONDS

    def save(self) -> None:
        """Puts every packet so far in the file."""
        self._unsaved_since = None
        self._write_held()

    def _write_held(self) -> None:
        if self._held and (self._interleaved is None or self._destination.seekable()):
            self._destination.write_tail(self._mux_held())
            if self._destination.ignores_muxer:
                self._held, self._fragment_count = [], self._fragment_count + 1
            self._destination.check()

    def _mux_held(self) -> bytes:
        """Returns the bytes that would make the held packets part of the file."""
        is_iso, chunks = self._format in ISO_FORMATS, list[bytes]()
        needs_moov = is_iso and self._fragment_count == 1
        options = _FIRST_FRAGMENT if needs_moov else _CLUSTERS
        if is_iso and not needs_moov:  # A fragment's time counts from the first packet of the file.
            offset, index = f"{round(-self._first_dts * 1_000_000)}us", str(self._fragment_count)
            options = _LATER_FRAGMENT | {"output_ts_offset": offset, "fragment_index": index}
        # The muxer cannot seek in this file object, so it writes no index.
        with _open_muxer(SimpleNamespace(write=chunks.append), self._format, options) as muxer:
            stream = self.container.streams.video[0]
            copy = muxer.add_stream_from_template(stream, opaque=True)
            if stream.codec_context.codec_tag == "hvc1":
                copy.codec_context.codec_tag = "hvc1"
            muxer.start_encoding()
            chunks.clear()  # The file has its own header.
            muxer.mux(self._held)
        data = b"".join(chunks)
        if needs_moov and self._destination.tell():  # The file has its `ftyp` box, which is the first.
            return data[int.from_bytes(data[:4]) :]
        return data

    def close(self) -> None:
        with closing(self._output):
            try:
                if self._destination.ignores_muxer:
                    self._write_held()
            finally:
                self.container.close()
            self._destination.check()
            if self._ends_reordered and self._format in ISO_FORMATS and self._destination.seekable():
                self._show_last_frames()

    def _show_last_frames(self) -> None:
        last = self._last_shown
        assert last is not None
        end = ((last.pts or 0) + (last.duration or 0)) * _fraction(last.time_base) - self._first_dts
        self._output.revise(lambda file: extend_video(file, end))


def _fraction(ratio: Fraction) -> Fraction:
    """Returns one of PyAV's ratios, whose type depends on its version, as a `Fraction`."""
    return Fraction(ratio.numerator, ratio.denominator)
