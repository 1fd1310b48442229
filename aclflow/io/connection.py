"""One opening of a file, pipe, device or address, and the packets of its video."""

from __future__ import annotations

import errno
import os
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import av
import av.logging

from .hardware import accelerator
from .locations import Location, Reading
from .truncation import ends_early
from .versions import LENIENT_TAGS, literal_file
from .waiting import Pipe, check_interruptible, interruptible

JPEG_START = b"\xff\xd8\xff"
_NETWORK_TIMEOUT = 10.0
_SLACK_SECONDS = 1
# By default FFmpeg studies seconds of a stream before it gives the first frame.
_QUICK_START = {"analyzeduration": "100000", "fpsprobesize": "0"}
_RTSP = {"probesize": "32", "allowed_media_types": "video"}  # the server has described the stream already
_CUT, _UNREADABLE = "it is cut short", "it is cut short or damaged, or is no video"
_TEXT_CODECS = "ansi", "bintext", "idf", "xbin"  # with these, FFmpeg makes a video of any text file
_SECURE = "https:", "rtmps:", "rtsps:"
_LOCAL_ONLY = {"protocol_whitelist": "file,crypto,data"}  # what FFmpeg allows a playlist that is a file


class Broken(Exception):
    """A source could not be opened, or did not end as a whole file does. The text says why."""


class Connection:
    """FFmpeg's exceptions quote the address with its password, so none leaves here, even as a context."""

    def __init__(self, location: Location, reading: Reading, is_stopping: Callable[[], bool]) -> None:
        self._location, self._reading, self._is_stopping = location, reading, is_stopping
        local = location.kind in ("file", "pipe")
        self._timeout = reading.timeout or (None if local else _NETWORK_TIMEOUT)
        self._pipe: Pipe | None = None
        self._file: int | None = None
        self._resources = ExitStack()

    def close(self) -> None:
        self._resources.close()

    def open(self) -> None:
        began, failure = time.monotonic(), None
        self._resources.enter_context(interruptible(self._is_stopping))
        try:
            with av.logging.Capture():  # where a user has turned FFmpeg's log on, it would show the address
                self.container = self._resources.enter_context(self._open_container())
        except (av.FFmpegError, OSError) as error:
            unreadable = isinstance(error, av.InvalidDataError | EOFError)
            failure = self._silence(began) or (_UNREADABLE if unreadable else error.strerror or _UNREADABLE)
            if error.errno == errno.EIO and self._location.target.startswith(_SECURE):
                failure += (
                    "; its certificate may be unknown, so name the signer's in options={'ca_file': path}"
                )
        if failure is not None:
            raise Broken(failure)
        if self._location.kind not in ("file", "pipe"):
            check_interruptible()
        cover = av.stream.Disposition.attached_pic
        streams = [each for each in self.container.streams.video if not each.disposition & cover]
        if not streams or (codec := streams[0].codec_context) is None or codec.name in _TEXT_CODECS:
            raise Broken(self._silence(began) or "it holds no video that can be decoded")
        self.stream = streams[0]

    def _open_container(self) -> av.container.InputContainer:
        kind, reading = self._location.kind, self._reading
        target: str | Path | Pipe = self._location.target
        format = "v4l2" if kind == "device" else None
        options = dict(_QUICK_START) if self._location.is_camera or kind == "pipe" or reading.live else {}
        if kind == "file":
            # It stays open for a look at its end, by when it may have been moved.
            file = self._resources.enter_context(Path(self._location.target).open("rb"))  # noqa: SIM115
            if not file.read(1):
                raise Broken("the file is empty")
            self._file = file.fileno()
            target, options = literal_file(self._location.target)
        elif kind == "pipe":
            target = self._pipe = Pipe(self._location.target, self._timeout, self._is_stopping)
            self._resources.callback(self._pipe.release)
            options |= _LOCAL_ONLY
            if self._pipe.starts_with(JPEG_START):  # FFmpeg would wait for a megabyte to be sure
                format = "mjpeg"
        elif kind == "rtsp":
            options |= _RTSP | {"rtsp_transport": reading.transport}
        if self._location.target.startswith(_SECURE):
            options["tls_verify"] = "1"  # PyAV 18 would not
            if signers := ssl.get_default_verify_paths().cafile:
                options["ca_file"] = signers
        container: av.container.InputContainer = av.open(
            target,
            "r",
            format=format,
            container_options=options | dict(reading.options),
            timeout=None if kind in ("file", "pipe") else self._timeout,
            **LENIENT_TAGS,
            hwaccel=accelerator() if reading.hardware else None,
        )
        return container

    def _silence(self, since: float) -> str | None:
        if self._timeout is None or self._location.kind == "file":
            return None
        silent = self._pipe.timed_out if self._pipe else time.monotonic() - since >= self._timeout
        return f"it sent nothing for {self._timeout:g} s" if silent else None

    @property
    def is_pipe(self) -> bool:
        return self._pipe is not None

    @property
    def is_finite(self) -> bool:
        """Whether it is a file, wherever it is."""
        if self._location.kind != "http":
            return not self._location.is_camera
        container = self.container
        if container.size is not None:  # some cameras state a huge length, but they have no duration
            return bool(container.duration) or not self._location.is_camera
        # A live MP4 has the duration of its first fragment, and no count of frames.
        return bool(self.stream.frames if container.format.name.startswith("mov") else container.duration)

    def packets(self, on_damage: Callable[[], None]) -> Iterator[av.Packet[av.VideoStream]]:
        """Raises `Broken` after the last whole packet, unless the end is a proper one."""
        count, short, last, failure = 0, False, None, None
        # These also mark whole packets, as where two files were joined, so there the decoder judges.
        trusts_marks = self.container.format.name not in ("mpeg", "mpegts", "hls", "rtsp")
        since = time.monotonic()
        try:
            for packet in self._demux():
                if packet.size:
                    if short:  # so that one was not the cut end
                        on_damage()
                    count, last, short = count + 1, packet, trusts_marks and packet.is_corrupt
                    if not short:
                        yield packet
                    since = time.monotonic()
        except av.FFmpegError as error:
            unmeasured = self._location.kind == "http" and self.container.size is None
            if not (unmeasured and error.errno == errno.EIO):  # as FFmpeg takes the end of such an answer
                failure = f"{_CUT} or damaged ({error.strerror})" if self.is_finite else error.strerror
        failure = self._silence(since) or failure
        if failure is None and self.is_finite and (short or self._lacks_its_end(count, last)):
            failure = _CUT
        if failure is not None:
            raise Broken(failure)

    def _track(self) -> Iterator[av.Packet[av.VideoStream]]:
        with suppress(IndexError):  # PyAV's, after the last packet, if another track began in mid-stream
            yield from self.container.demux(self.stream)

    def _demux(self) -> Iterator[av.Packet[av.VideoStream]]:
        """A cut transport stream ends in part of a packet, which a threaded decoder may patch up unmarked."""
        packets, held = self._track(), None
        if self._file is None or self.container.format.name != "mpegts":
            yield from packets
            return
        for packet in (each for each in packets if each.size):
            if held is not None:
                yield held
            held = packet
        if self._lacks_its_end(0, None):
            raise Broken(_CUT)
        if held is not None:
            yield held

    def _lacks_its_end(self, count: int, last: av.Packet[av.VideoStream] | None) -> bool:
        format = self.container.format.name
        if (file := self._file) is not None:
            return ends_early(format, lambda at, count: os.pread(file, count, at), os.fstat(file).st_size)
        if self._pipe and ends_early(format, self._pipe.peek, self._pipe.size):
            return True
        if format.startswith("mov"):
            return count < sum(entry.size > 0 for entry in self.stream.index_entries)
        if format.startswith("matroska") and not self._pipe and last and len(self.container.streams) == 1:
            reached = ((last.pts or 0) + 4 * (last.duration or 0)) * last.time_base
            return reached + _SLACK_SECONDS < (self.container.duration or 0) / av.time_base
        return False
