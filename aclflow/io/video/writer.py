"""The sinks that encode frames into video files."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import closing, suppress

from ...graph.protocols import Sink
from ...graph.values import FrameInfo
from ...system.cores import usable_cores
from ..naming import PathPattern
from ..output_file import OutputFile
from .containers import VideoFile
from .encoder import OneSource, Shot, VideoEncoder
from .encoding import Encoding
from .frame_sound import SoundCollector
from .per_source import PerSourceSink

_log = logging.getLogger("aclflow")


class VideoWriter(Sink):
    """Encodes one source's frames into a file. `threads` is asked for the encoder's number of threads."""

    def __init__(
        self, output: OutputFile, encoding: Encoding, threads: Callable[[], int] = usable_cores
    ) -> None:
        self._output, self._encoding, self._threads = output, encoding, threads
        self._one_source = OneSource(str(output.path))
        self._collector = SoundCollector(encoding.sound_from)
        self._encoder: VideoEncoder | None = None

    def _new_encoder(self, first: Shot) -> VideoEncoder:
        encoding = self._encoding
        return VideoEncoder(lambda: VideoFile(self._output, encoding.container), encoding, self._threads)

    def write(self, info: FrameInfo, *_: object) -> None:
        self._one_source.check(info)
        shot = Shot.of(info, self._collector)
        self._encoder = self._encoder or self._new_encoder(shot)
        self._encoder.add(shot)

    def save(self) -> None:
        if self._encoder is not None:
            self._encoder.save()

    def finish(self) -> None:
        if self._encoder is None:
            _log.warning("no frame reached %r, so it was not written", str(self._output.path))

    def close(self) -> None:
        with closing(self._output):
            if self._encoder is not None:
                self._encoder.close(self._collector.rest())


class _NewFileWriter(VideoWriter):
    """A `VideoWriter` of a file that was made for it, which it removes if nothing could be written."""

    def close(self) -> None:
        try:
            super().close()
        finally:
            if not self._output.is_started:
                with suppress(OSError):
                    self._output.path.unlink()


class VideoWriters(PerSourceSink[VideoWriter]):
    """Encodes each source's frames into a new file. The encoders share the cores."""

    def __init__(self, path: PathPattern, encoding: Encoding) -> None:
        super().__init__()
        self._path, self._encoding = path, encoding

    def _new_writer(self, frame: FrameInfo) -> VideoWriter:
        output = OutputFile(self._path.create(frame), "keep")
        return _NewFileWriter(output, self._encoding, self._encoder_threads)

    def _write(self, frame: FrameInfo) -> None:
        if frame.source not in self._writers:
            self._writers[frame.source] = self._new_writer(frame)
        self._writers[frame.source].write(frame)
