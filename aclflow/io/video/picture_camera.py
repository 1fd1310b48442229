"""Reads a camera that sends whole pictures over HTTP: many in one answer (MJPEG), or one for each request."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

from ...graph.protocols import ReadContext
from .http_body import HttpBody
from .picture_splitter import PictureSplitter

_POLL_SECONDS = 0.2  # a small camera needs about this long to make a snapshot
_MOST_MISSES = 5


class PictureCamera:
    """Iterates over the pictures of an answer, and asks again for as long as each answer is one picture.

    `ask_again` sends a new request, and is None if the address is not to be polled. The iteration ends after
    an answer of several pictures, and raises the error of a request that fails. A snapshot that is fetched
    while the camera writes it is incomplete, so polling survives a few answers in a row without a picture.
    """

    def __init__(
        self, body: HttpBody, ask_again: Callable[[], HttpBody] | None, context: ReadContext
    ) -> None:
        self._body, self._ask_again, self._context = body, ask_again, context

    def __iter__(self) -> Iterator[bytes]:
        asked, misses_left = time.monotonic(), 0
        while True:
            count = 0
            for picture in PictureSplitter(self._body.read, self._context.count_damaged):
                count += 1
                yield picture
            self._body.raise_failure()
            self._body.release()
            misses_left = _MOST_MISSES if count else misses_left - 1
            if count > 1 or misses_left < 0 or self._ask_again is None:
                return
            self._context.sleep(max(0, asked + _POLL_SECONDS - time.monotonic()))
            if self._context.stopping:
                return
            asked, self._body = time.monotonic(), self._ask_again()

    def release(self) -> None:
        self._body.release()
