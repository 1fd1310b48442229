"""Reads the body of an HTTP answer as a file whose start can be looked at before it is read."""

from __future__ import annotations

import errno
from collections.abc import Callable, Mapping

import av

from .picture_splitter import PNG_START, leading_text

_CHUNK_BYTES = 1 << 16
_HEAD_BYTES = 4096
_ABOUT_CONTENT = "format_whitelist", "skip_initial_bytes"


class HttpBody:
    """Sends a request, and reads the answer as its bytes arrive.

    The client is FFmpeg's, whose `data` demuxer gives a body as it is. So credentials, certificates and
    options mean the same as for the files and playlists that FFmpeg fetches by itself.

    A read fails once `should_give_up` returns true. One that fails looks like the end and sets `failure`, since
    PyAV prints an exception that crosses FFmpeg.

    `size` is the length that the server stated, if any. `name` guides FFmpeg's choice of demuxer.
    """

    def __init__(
        self,
        address: str,
        name: str,
        options: Mapping[str, str],
        timeout: float | None,
        should_give_up: Callable[[], bool],
    ) -> None:
        options = {key: value for key, value in options.items() if key not in _ABOUT_CONTENT}
        options["raw_packet_size"] = str(_CHUNK_BYTES)
        self._container = av.open(address, "r", "data", container_options=options, timeout=timeout)
        self._chunks = self._container.demux()
        self._unread, self._should_give_up = b"", should_give_up
        self.name, self.size = name, self._container.size
        self.failure: av.FFmpegError | None = None

    def head(self) -> bytes:
        """Returns any text with which the body begins, up to a few kilobytes, and some bytes beyond it."""
        while len(self._unread) < min(leading_text(self._unread) + len(PNG_START), _HEAD_BYTES):
            if not (data := self._receive()):
                break
            self._unread += data
        return self._unread

    def read(self, count: int = _CHUNK_BYTES) -> bytes:
        data = self._unread or self._receive()
        data, self._unread = data[:count], data[count:]
        return data

    def _receive(self) -> bytes:
        if self._should_give_up():
            self.failure = av.ExitError(errno.ECANCELED, "the read was cancelled")
            return b""
        try:
            return next((bytes(chunk) for chunk in self._chunks if chunk.size), b"")
        except av.FFmpegError as error:
            # FFmpeg takes the end of an answer that stated no length for an error.
            if self.size is not None or error.errno != errno.EIO:
                self.failure = error.with_traceback(None)
            return b""

    def raise_failure(self) -> None:
        """Raises the error that ended the body, if one did."""
        if self.failure is not None:
            raise self.failure

    def release(self) -> None:
        self._container.close()
