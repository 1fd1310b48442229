"""Finds the machine's video decoding hardware."""

from __future__ import annotations

import logging
import os
import threading
from contextlib import suppress
from functools import cache

import av
from av.codec.hwaccel import HWAccel, hwdevices_available

_log = logging.getLogger("aclflow")
# The kinds that FFmpeg's ordinary decoders can use. One CUDA context serves all streams.
_KINDS: dict[str, dict[str, object]] = {
    "cuda": {"primary_ctx": "1"},
    "videotoolbox": {},
    "vaapi": {},
    "d3d11va": {},
}
_lock = threading.Lock()


def _renew_lock() -> None:
    """Replaces the lock in a forked child, where the thread that held it does not exist."""
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


@cache
def _working() -> tuple[HWAccel, av.CodecContext] | None:
    """Returns the first device that opens, and a trial decoder that keeps it open for later ones."""
    for kind, options in _KINDS.items():
        if kind in hwdevices_available():
            with suppress(av.FFmpegError):
                device = HWAccel(kind, allow_software_fallback=True, options=options)
                return device, av.CodecContext.create("h264", "r", device)
    _log.info("no video decoding hardware was found, so video is decoded in software")
    return None


def accelerator() -> HWAccel | None:
    """Returns the decoding hardware, if there is any. Streams that it cannot decode fall back to software."""
    with _lock:
        found = _working()
    return found and found[0]
