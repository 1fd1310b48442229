"""Encodes and saves the pictures with which events start."""

from __future__ import annotations

from contextlib import suppress

from ...graph.errors import SinkError
from ...graph.records import Array
from ...graph.values import FrameInfo
from ...system.warning_limiter import WarningLimiter
from ..images.writing import JPEG, ImageFiles
from ..saved_file import SavedFile


class Snapshots:
    """Takes the snapshots of one source. They are saved in `files`, if that is given."""

    def __init__(self, files: ImageFiles | None) -> None:
        self._files, self._warnings = files, WarningLimiter()

    def __call__(self, frame: FrameInfo, picture: Array) -> dict[str, object]:
        """Returns the keys to add to the event. A failure is among them, so that the event is not lost.

        The path of a snapshot is a `SavedFile`.
        """
        try:
            content = JPEG.encode(picture)
            if self._files is None:
                return {"snapshot": content}
            with suppress(OSError):  # Saving then says what is wrong with the folder.
                self._files.folder.mkdir(parents=True, exist_ok=True)
            return {"snapshot": SavedFile.finished(self._files.save(frame, content))}
        except SinkError as error:
            self._warnings.warn(f"an event of {frame.source!r} has no snapshot: {error}")
            return {"snapshot": None, "snapshot_error": str(error)}
