"""Decides what a failure ends: one frame, one source, one device or the run."""

from __future__ import annotations

import copy
import math
import threading

from ..devices.backend import Backend
from ..graph.errors import DeviceError, Error, GraphError, SinkError, SourceError, redact
from .records import InFlightFrame


class FrameOverLimit(DeviceError):
    """A frame does not fit within `memory_limit`, although a smaller one may."""


class FrameLost(SourceError):
    """A frame cannot be read from the device on which its source made it."""


def is_dropped(frame: InFlightFrame, error: Error) -> bool:
    """Returns whether a frame that has failed counts as dropped, so that its source goes on."""
    return frame.queue.is_live and isinstance(error, FrameLost)


def spares_the_run(frame: InFlightFrame, error: Error) -> bool:
    """Returns whether the run goes on after this frame has failed with this error.

    It does if the frame was submitted, if it is a client's and neither a device nor a sink has broken, if it is
    dropped, or if one source of many does not suit the graph.
    """
    if is_dropped(frame, error):
        return True
    if frame.is_owed_answer:
        return isinstance(error, FrameOverLimit) or not isinstance(error, DeviceError | SinkError)
    return frame.request is not None or (frame.origin.fail is not None and is_the_sources_fault(error))


def is_the_sources_fault(error: Error) -> bool:
    return isinstance(error, GraphError | SourceError) or isinstance(error.__cause__, SourceError)


def attributed(frame: InFlightFrame, error: Error) -> Error:
    """Returns a copy of an error, which a whole batch may share, that names the frame's source if there are several."""
    own = copy.copy(error).with_traceback(error.__traceback__)
    own.__cause__ = error.__cause__
    return naming_source(own, frame.source) if frame.origin.entry.name or frame.origin.fail else own


def naming_source(error: Error, source: str) -> Error:
    """Adds the name of a source to an error's message, and returns the error."""
    error.args = (redact(f"{error} (for the source {source!r})"),)
    return error


class Failures:
    """The record of a run's failures.

    `failed_at` is the number of the earliest frame that has failed the run, and `paused_at` that of the earliest
    that is waiting for another device. `cutoff` is the lesser of the two.
    No stage starts work on a frame whose number is `cutoff` or more. Workers record their failures here
    directly, so that they never call a user's function on a later frame.
    """

    def __init__(self) -> None:
        self.error: Error | None = None
        self.failed_at = self.paused_at = self.cutoff = math.inf
        # These have failed and are yet to hand over. Each has its reason.
        self.devices: dict[Backend, str] = {}
        self._lock = threading.Lock()

    def fail(self, frame: InFlightFrame, error: Error) -> None:
        """Fails a frame, unless it has failed already."""
        if frame.error is None:
            frame.error = attributed(frame, error)
            if not spares_the_run(frame, frame.error):
                self.fail_run(frame.error, frame.number)

    def fail_download(self, frame: InFlightFrame, error: Exception) -> None:
        """Fails a frame that its source made on a device, and which cannot be read from there."""
        lost = FrameLost(f"a frame cannot be read from its device: {error}")
        lost.__cause__ = error
        self.fail(frame, lost)

    def fail_run(self, error: Error, number: int = 0) -> None:
        """Ends the run once the frames before the one with this number have been delivered."""
        with self._lock:
            if number < self.failed_at:
                self.error, self.failed_at, self.cutoff = error, number, min(self.cutoff, number)

    def pause(self, frame: InFlightFrame, device: Backend, reason: str) -> None:
        """Has this frame and all later ones pass through the stages untouched, to be sent again on another device."""
        with self._lock:
            self.devices.setdefault(device, reason)
            self.paused_at, self.cutoff = min(self.paused_at, frame.number), min(self.cutoff, frame.number)

    def resume(self) -> None:
        with self._lock:
            self.paused_at, self.cutoff, self.devices = math.inf, self.failed_at, {}
