"""Opens a file, a pipe, a device or an address, and reads the packets of its video and sound."""

from __future__ import annotations

import errno
import io
import itertools
import math
import re
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Any, cast

import av
import av.logging

from ...graph.errors import DeviceError, GraphError
from ...graph.limits import MAX_BYTES, MAX_PIXELS
from ...graph.protocols import ReadContext
from ..images.formats import format_of, read_image
from ..images.picture import Unreadable
from ..locations import Location, ReadOptions
from ..pyav import LENIENT_TAGS, literal_file
from ..selection import Selection
from . import webcams
from .duplicates import DuplicateFilter
from .edits import shown_frames
from .hardware import Hardware, find_hardware
from .http_body import HttpBody
from .input_options import check_options
from .picture_camera import PictureCamera
from .picture_splitter import JPEG_START, holds_pictures, leading_text
from .pipes import Pipe
from .seeking import SOUND_SECONDS, SeekFailure, seek, start_time_of
from .truncation import FileEnd, ends_early

_NETWORK_TIMEOUT = 10.0
_SEGMENT_SECONDS = re.compile(rb"#EXT-X-TARGETDURATION: *(\d{1,4})")
_USUAL_SEGMENT_SECONDS, _SILENT_SEGMENTS = 10, 3
_SLACK_SECONDS = 1
_MOST_MICROSECONDS = (1 << 31) - 1  # of a timeout that FFmpeg keeps
# By default FFmpeg studies seconds of a stream before it gives the first frame.
_QUICK_START = {"analyzeduration": "100000", "fpsprobesize": "0"}
_RTSP = {"probesize": "32", "allowed_media_types": "video"}  # the server has described the stream already
_WITH_SOUND = {"analyzeduration": "500000"}  # a transport stream describes its sound only in the packets
_CUT, _UNREADABLE = "it is cut short", "it is cut short or damaged, or is no video"
_TEXT_CODECS = "ansi", "bintext", "idf", "xbin"  # with these, FFmpeg makes a video of any text file
_SECURE = "https:", "rtmps:", "rtsps:"
_LOCAL_ONLY = {"protocol_whitelist": "file,crypto,data"}  # what FFmpeg allows a playlist that is a file
_NO_PROTOCOL = {"protocol_whitelist": "none"}  # what a server sends must not make FFmpeg open a local file
_LISTS_ITS_TRACKS = "mov", "matroska"  # formats in which no track can begin in mid-stream
_SIGNATURE_BYTES = 64
_MISREAD_IMAGES = "TIFF", "WebP", "AVIF", "HEIC"  # FFmpeg loses their tiles, pages, alpha or orientation


class ReadFailure(Exception):
    """A source could not be opened, or did not end as a whole file does. The text says why."""


class ImageFileFound(Exception):
    """An address or a pipe gave an image file that FFmpeg must not read. `data` is the whole file."""

    def __init__(self, data: bytes) -> None:
        self.data = data


def _unlogged(packets: Iterator[av.Packet[av.VideoStream]]) -> Iterator[av.Packet[av.VideoStream]]:
    """Yields the packets without logging by FFmpeg, whose log shows the address of every request."""
    while True:
        with av.logging.Capture():
            packet = next(packets, None)
        if packet is None:
            return
        yield packet


def _until_index_error(packets: Iterator[av.Packet[Any]]) -> Iterator[av.Packet[Any]]:
    """Yields a demuxer's packets. PyAV raises an `IndexError` after the last, if a track began in mid-stream."""
    with suppress(IndexError):
        yield from packets


def _is_described(stream: av.AudioStream) -> bool:
    codec = stream.codec_context
    return codec is not None and bool(codec.sample_rate and codec.layout.nb_channels)


def _is_misread(head: bytes) -> bool:
    """Returns whether these are the first bytes of an image that must not go to FFmpeg."""
    return (kind := format_of(head)) is not None and kind.name in _MISREAD_IMAGES


def _lone_image(pipe: Pipe) -> bytes | None:
    """Returns all that a pipe holds, if that is one image file which FFmpeg would misread."""
    head = pipe.head(_SIGNATURE_BYTES)
    if not _is_misread(head):
        return None
    # A WebP states its length. If more follows, the pipe holds a series of pictures, which is video.
    is_webp = head.startswith(b"RIFF")
    most = min(8 + int.from_bytes(head[4:8], "little"), MAX_BYTES) if is_webp else MAX_BYTES
    data = pipe.head(most + 1)
    if len(data) > most:
        return None
    # The others state no length, so only more signatures than pictures show that several files were sent.
    # One stack may have a signature for each of its pages.
    signatures = 1 if is_webp else data.count(head[4:12] if head[4:8] == b"ftyp" else head[:4])
    with suppress(Unreadable, GraphError):  # Reading the pictures reports these.
        if signatures > 1 and signatures > read_image(data, MAX_PIXELS).length:
            raise ReadFailure(
                "it seems to hold several image files; send them as PNG or JPEG, or read them from files"
            )
    return data


class Connection:
    """One opening of a source. `open` sets `container` and `stream`, and `packets` then reads the stream.

    A pipe or an address is read only until `should_give_up` returns true. FFmpeg's exceptions quote the address
    with its password, so failures are raised as `ReadFailure`, without even a context. `duplicates` lasts as long
    as the source does. `hardware` is the decoding hardware that was asked for and found. `sound` is the first track of
    sound, if there is one and a sink wants it.

    PyAV takes the GIL to check its timeout before each read of a socket, which RTSP does three times for every
    kilobyte or so. Without `cancels_reads`, RTSP over TCP leaves the timeout to FFmpeg, and so a read of a camera that
    has just gone silent lasts until then.
    """

    def __init__(
        self,
        location: Location,
        options: ReadOptions,
        context: ReadContext,
        should_give_up: Callable[[], bool],
        duplicates: DuplicateFilter,
        *,
        cancels_reads: bool = True,
    ) -> None:
        self._cancels_reads = cancels_reads or location.kind != "rtsp" or options.transport != "tcp"
        self._location, self._options, self._is_unwanted = location, options, should_give_up
        self.sound: av.AudioStream | None = None
        self._on_sound: Callable[[av.Packet[Any]], None] | None = None
        self._is_closing = self._has_moved = False
        self._context, self._duplicates = context, duplicates
        local = location.kind in ("file", "pipe")
        self._timeout = options.timeout or (None if local else _NETWORK_TIMEOUT)
        self._body: HttpBody | None = None  # set if the container reads from it
        self._pictures: Iterator[bytes] | None = None  # set if the container only describes the first of them
        self._pipe: Pipe | None = None
        self._file_end: FileEnd | None = None
        self._resources = ExitStack()
        self.hardware: Hardware | None = find_hardware(context.device_uuid) if options.hardware else None

    def _should_give_up(self) -> bool:
        return self._is_closing or self._is_unwanted()

    def before_closing(self, callback: Callable[[], object]) -> None:
        """Has `close` call `callback` while the container is still open. The latest is called first."""
        self._resources.callback(callback)

    def close(self) -> None:
        self._is_closing = True
        self._resources.close()

    def open(self, *, start_time: float | None = None) -> None:
        """Opens the source, and moves a file to a key frame before the start of the selection if it can.

        `start_time` is that of another file, if the selection is on that one's clock.

        Raises `ReadFailure` if another attempt might succeed, and `GraphError` for an option that nothing uses.
        A `DeviceError` says that it might succeed without the hardware.
        """
        self._open()
        start = self._options.selection.start
        if start > -math.inf and self.is_finite and not (self._pipe or self._body or self._pictures):
            if start_time is not None:
                start += start_time_of(self.stream) - start_time
            try:
                self._has_moved = seek(self.container, self.stream, start - SOUND_SECONDS * bool(self.sound))
            except SeekFailure:
                self._resources.close()
                self._open()

    def _open(self) -> None:
        location, began, failure, hardware_failed = self._location, time.monotonic(), None, False
        demuxer = {"rtsp": "rtsp", "device": webcams.DEMUXER}.get(
            location.kind
        )  # Others show only on reading.
        check_options(self._options.ffmpeg, location.scheme, demuxer)
        try:
            with av.logging.Capture():  # where a user has turned FFmpeg's log on, it would show the address
                self.container = self._resources.enter_context(self._open_container())
            if location.kind == "file":
                self._file_end = FileEnd(Path(location.target), self.container.format.name)
        except (av.FFmpegError, OSError) as error:
            hardware_failed = self.hardware is not None and isinstance(error, av.error.ExternalError)
            unreadable = isinstance(error, av.InvalidDataError | EOFError)
            failure = self._silence(began) or (_UNREADABLE if unreadable else error.strerror or _UNREADABLE)
            if error.errno == errno.EIO and self._location.target.startswith(_SECURE):
                failure += (
                    "; its certificate may be unknown, so name the signer's in options={'ca_file': path}"
                )
            elif location.kind == "device":
                failure += webcams.advice(error)
        if hardware_failed:
            raise DeviceError("the hardware decoder cannot be opened")
        if failure is not None:
            raise ReadFailure(failure + location.advice)
        check_options(self._options.ffmpeg, location.scheme, self.container.format.name)
        cover = av.stream.Disposition.attached_pic
        streams = [each for each in self.container.streams.video if not each.disposition & cover]
        streams = [each for each in streams if each.frames != 1] or streams  # HEIF lists its covers first.
        if not streams or (codec := streams[0].codec_context) is None or codec.name in _TEXT_CODECS:
            raise ReadFailure(self._silence(began) or "it holds no video that can be decoded")
        self.stream = streams[0]
        if self._context.keeps_sound:
            self.sound = next(filter(_is_described, self.container.streams.audio), None)

    def _open_container(self) -> av.container.InputContainer:
        kind, given = self._location.kind, self._options
        target: str | Path | Pipe | HttpBody | io.BytesIO = self._location.target
        format: str | None = None
        options = dict(_QUICK_START) if self._location.is_camera or kind == "pipe" or given.live else {}
        if options and self._context.keeps_sound and kind != "rtsp":
            options |= _WITH_SOUND
        if kind == "file":
            with Path(self._location.target).open("rb") as file:
                if not file.read(1):
                    raise ReadFailure("the file is empty")
            target, options = literal_file(self._location.target)
        elif kind == "pipe":
            target = self._pipe = Pipe(self._location.target, self._timeout, self._should_give_up)
            self._resources.callback(self._pipe.release)
            options |= _LOCAL_ONLY
            if self._pipe.head(len(JPEG_START)) == JPEG_START:  # FFmpeg would wait for a megabyte to be sure
                format = "mjpeg"
            elif image := _lone_image(self._pipe):
                raise ImageFileFound(image)
        elif kind == "device":
            target, format, defaults = webcams.prepare(self._location.target, given.ffmpeg)
            options |= defaults
        elif kind == "rtsp":
            options |= _RTSP | {"rtsp_transport": given.transport}
            if self._context.keeps_sound:
                options["allowed_media_types"] = "video+audio"
        timeout = None if kind in ("file", "pipe") else self._timeout
        if timeout and not self._cancels_reads:
            options["timeout"] = str(min(round(timeout * 1e6), _MOST_MICROSECONDS))
        if self._location.target.startswith(_SECURE):
            options["tls_verify"] = "1"  # PyAV 18 would not
            if signers := ssl.get_default_verify_paths().cafile:
                options["ca_file"] = signers
        if kind == "http":
            target, format = self._request(options | dict(given.ffmpeg))
            options |= {} if isinstance(target, str) else _NO_PROTOCOL
        with self.hardware.opening() if self.hardware else nullcontext() as hwaccel:
            container: av.container.InputContainer = av.open(
                target,
                "r",
                format=format,
                container_options=options | dict(given.ffmpeg),
                timeout=timeout if self._cancels_reads else (timeout, None),
                **LENIENT_TAGS,
                hwaccel=hwaccel,
            )
        return container

    def _request(self, options: dict[str, str]) -> tuple[str | HttpBody | io.BytesIO, str | None]:
        """Looks at what an HTTP address gives, and returns what FFmpeg is to open, and in which format."""
        location = self._location

        def ask() -> HttpBody:
            return HttpBody(
                location.target, f"stream{location.suffix}", options, self._timeout, self._should_give_up
            )

        body = ask()
        self._resources.callback(body.release)
        head = body.head()
        if holds_pictures(head):
            camera = PictureCamera(body, None if self._options.live is False else ask, self._context)
            self._resources.callback(camera.release)
            pictures = iter(camera)
            if (first := next(pictures, None)) is None:
                raise OSError(None, "its answer holds no whole picture")
            self._pictures = itertools.chain([first], pictures)
            return io.BytesIO(first), "jpeg_pipe" if first.startswith(JPEG_START) else "png_pipe"
        if body.size and body.size <= MAX_BYTES and _is_misread(head):
            data = b"".join(iter(body.read, b""))
            body.raise_failure()
            raise ImageFileFound(data)
        is_playlist = b"#EXTM3U" in head[:16]
        if body.size is None and not is_playlist and leading_text(head) < len(head):
            self._body = body  # a stream's server may answer only once
            return body, None
        if body.size is None:
            body.raise_failure()
        # FFmpeg needs the address itself, to seek in a file and to fetch what a playlist names.
        body.release()
        if is_playlist and self._options.timeout is None:  # nothing comes while the next segment is made
            stated = _SEGMENT_SECONDS.search(head)
            seconds = int(stated[1]) if stated else _USUAL_SEGMENT_SECONDS
            self._timeout = max(_NETWORK_TIMEOUT, _SILENT_SEGMENTS * seconds)
        # By itself, FFmpeg knows a playlist only if its name or its content type says so.
        return location.target, "hls" if is_playlist else None

    def _silence(self, since: float) -> str | None:
        """Returns the reason to report if the source has timed out, having last sent something at `since`."""
        if self._timeout is None or self._location.kind == "file":
            return None
        silent = self._pipe.timed_out if self._pipe else time.monotonic() - since >= self._timeout
        return f"it sent nothing for {self._timeout:g} s" if silent else None

    @property
    def shown(self) -> str:
        return self._location.shown

    @property
    def selection(self) -> Selection:
        return self._options.selection

    @property
    def wants_hardware(self) -> bool:
        return self._options.hardware

    @property
    def is_pipe(self) -> bool:
        return self._pipe is not None

    @property
    def is_segmented(self) -> bool:
        """Whether it is a playlist of segments, each of which arrives all at once."""
        return self.container.format.name in ("hls", "dash")

    @property
    def is_finite(self) -> bool:
        """Whether it is a file, wherever it is. A playlist is one once it has been finished."""
        if self._location.kind != "http":
            return not self._location.is_camera
        container = self.container
        if self._pictures is not None:
            return False
        if self.is_segmented:
            return bool(container.duration)
        if container.size is not None:  # some cameras state a huge length, but they have no duration
            return bool(container.duration) or not self._location.is_camera
        # A live MP4 has the duration of its first fragment, and no count of frames.
        return bool(self.stream.frames if container.format.name.startswith("mov") else container.duration)

    @property
    def frame_count(self) -> int:
        """The number of frames that the container says it shows, or 0 if it does not say."""
        if self.stream.frames and self.container.format.name.startswith("mov"):
            return shown_frames(self.stream)
        return self.stream.frames

    def packets(
        self, on_damage: Callable[[], None], on_sound: Callable[[av.Packet[Any]], None] | None = None
    ) -> Iterator[av.Packet[av.VideoStream]]:
        """Yields the video's packets. After the last whole one it raises `ReadFailure`, unless the end is proper.

        It calls `on_sound` with each packet of `sound` that it passes.
        """
        self._on_sound = on_sound if self.sound else None
        count, is_short, last, failure = 0, False, None, None
        # These formats also flag whole packets as corrupt, as where two files were joined, so the decoder judges.
        trusts_flags = self.container.format.name not in ("mpeg", "mpegts", "hls", "rtsp")
        since = time.monotonic()
        try:
            for packet in self._demux():
                if packet.size:
                    if is_short:  # so that one was not the cut end
                        on_damage()
                    count, last, is_short = count + 1, packet, trusts_flags and packet.is_corrupt
                    if not is_short:
                        yield packet
                    since = time.monotonic()
        except av.FFmpegError as error:
            unmeasured = self._location.kind == "http" and self.container.size is None
            if not (unmeasured and error.errno == errno.EIO):  # as FFmpeg takes the end of such an answer
                failure = f"{_CUT} or damaged ({error.strerror})" if self.is_finite else error.strerror
        failure = self._silence(since) or failure
        if failure is None and self.is_finite and (is_short or self._lacks_its_end(count, last)):
            failure = _CUT
        if failure is not None:
            raise ReadFailure(failure)

    def _demux(self) -> Iterator[av.Packet[av.VideoStream]]:
        """Returns the video's packets, through only those filters that this kind of source needs."""
        if self._location.kind == "device":
            packets = webcams.packets(self.container, self.stream, self._timeout, self._should_give_up)
        elif self._location.is_local:
            packets = self._local_packets() if self._on_sound else self.container.demux(self.stream)
            if not self.container.format.name.startswith(_LISTS_ITS_TRACKS):
                packets = _until_index_error(packets)
        else:
            packets = _unlogged(
                self._network_packets() if self._pictures is None else self._picture_packets()
            )
        if self.is_segmented and not self.is_finite:
            return self._duplicates.filter(packets)
        if self._file_end is not None and self.container.format.name == "mpegts":
            return self._without_cut_packet(packets, self._file_end)
        return packets

    def _local_packets(self) -> Iterator[av.Packet[av.VideoStream]]:
        assert self.sound is not None and self._on_sound is not None
        video = self.stream.index
        for packet in self.container.demux(self.stream, self.sound):
            if packet.stream_index == video:
                yield cast("av.Packet[av.VideoStream]", packet)
            elif packet.size:
                self._on_sound(packet)

    def _network_packets(self) -> Iterator[av.Packet[av.VideoStream]]:
        # All tracks are read, since PyAV would not return for as long as a camera sent only sound.
        video, sound, on_sound = self.stream.index, self.sound and self.sound.index, self._on_sound
        for packet in _until_index_error(self.container.demux()):
            if self._should_give_up():
                raise ReadFailure("the read was cancelled")
            if (track := packet.stream_index) == video:
                yield packet
            elif track == sound and on_sound is not None and packet.size:
                on_sound(packet)
        if self._body is not None:
            self._body.raise_failure()

    def _picture_packets(self) -> Iterator[av.Packet[av.VideoStream]]:
        for number, picture in enumerate(self._pictures or ()):
            packet = cast("av.Packet[av.VideoStream]", av.Packet(len(picture)))
            packet.update(picture)
            packet.stream, packet.pts, packet.is_keyframe = self.stream, number, True
            yield packet

    @staticmethod
    def _without_cut_packet(
        packets: Iterator[av.Packet[av.VideoStream]], end: FileEnd
    ) -> Iterator[av.Packet[av.VideoStream]]:
        """Leaves out the partial packet that ends a cut transport stream. A threaded decoder may not flag it."""
        held = None
        for packet in packets:
            if packet.size:
                if held is not None:
                    yield held
                held = packet
        if end.is_missing():
            raise ReadFailure(_CUT)
        if held is not None:
            yield held

    def _lacks_its_end(self, count: int, last: av.Packet[av.VideoStream] | None) -> bool:
        """Returns whether a finite source was cut short, given the number of its packets and the last of them."""
        format = self.container.format.name
        if self._file_end is not None:
            return self._file_end.is_missing()
        if self._pipe and ends_early(format, self._pipe.peek, self._pipe.size):
            return True
        if format.startswith("mov") and self._has_moved:
            return last is None or last.pos != self.stream.index_entries[-1].pos
        if format.startswith("mov"):
            return count < sum(entry.size > 0 for entry in self.stream.index_entries)
        if format.startswith("matroska") and not self._pipe and last and len(self.container.streams) == 1:
            reached = ((last.pts or 0) + 4 * (last.duration or 0)) * last.time_base
            return reached + _SLACK_SECONDS < (self.container.duration or 0) / av.time_base
        return False
