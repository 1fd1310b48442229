"""The common part of the sinks that write separate files for each source."""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Generic, Protocol, TypeVar

import av

from ...graph.errors import SinkError, SourceError, printable
from ...graph.protocols import Sink
from ...graph.values import FrameInfo
from ...system.cores import usable_cores
from ..files import source_failure

_log = logging.getLogger("aclflow")


class Writer(Protocol):
    def save(self) -> None: ...

    def close(self) -> None: ...


W = TypeVar("W", bound=Writer)


class PerSourceSink(Sink, Generic[W]):
    """A sink with a writer for each source, in which a failure that belongs to one source spares the others.

    Such a failure is one that `source_failure` made, or any of FFmpeg's, which never sees the disk's errors. It
    closes the source's writer, and is raised for each later frame of that source, so that the run ends the source.
    If the source has no later frame, the failure is logged when the source ends, and raised by `close`.
    """

    def __init__(self) -> None:
        self._writers: dict[str, W] = {}
        self._failures: dict[str, str] = {}  # by source
        self._unreported: set[str] = set()  # the sources whose failure no frame has carried
        self._late_failure: str | None = None

    @abstractmethod
    def _write(self, frame: FrameInfo) -> None:
        """Gives a frame to its source's writer, which it first adds to `_writers` if there is none."""

    def _encoder_threads(self) -> int:
        """Returns the threads for an encoder that starts now. At 1, which many sources get, it starts none."""
        return max(1, usable_cores() // max(1, len(self._writers)))

    def write(self, frame: FrameInfo, *_: object) -> None:
        if frame.source not in self._failures:
            with self._isolating(frame.source):
                self._write(frame)
        if frame.source in self._failures:
            self._unreported.discard(frame.source)
            raise source_failure(self._failures[frame.source])

    def save(self) -> None:
        for source, writer in list(self._writers.items()):
            with self._isolating(source):
                writer.save()

    def end_source(self, source: str) -> None:
        self._close_writer(source)
        failure = self._failures.pop(source, None)
        if source in self._unreported:
            self._unreported.remove(source)
            self._late_failure = self._late_failure or failure
            _log.warning("the video of %r is incomplete: %s", source, printable(failure))

    def close(self) -> None:
        with ExitStack() as stack:
            for source in {*self._writers, *self._failures}:
                stack.callback(self.end_source, source)
        if self._late_failure is not None:
            raise source_failure(self._late_failure)

    def _close_writer(self, source: str) -> None:
        if (writer := self._writers.pop(source, None)) is not None:
            with self._isolating(source):
                writer.close()

    @contextmanager
    def _isolating(self, source: str) -> Iterator[None]:
        """Records a failure in the block that belongs to the source, and lets any other pass."""
        try:
            yield
        except (av.FFmpegError, SinkError) as error:
            if isinstance(error, SinkError) and not isinstance(error.__cause__, SourceError):
                raise
            reason = str(error)
            if isinstance(error, av.FFmpegError):
                reason = f"FFmpeg cannot write the video of {source!r}: {error.strerror}"
            self._failures.setdefault(source, reason)
            self._unreported.add(source)
            self._close_writer(source)
