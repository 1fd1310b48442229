"""Finds and opens this machine's cameras: with V4L2 on Linux, AVFoundation on macOS and DirectShow on Windows."""

from __future__ import annotations

import errno
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple, cast

import av
import av.logging

from ...graph.errors import brief
from ...system.forking import fork_safe
from ..locations import WEBCAM

_V4L2 = "video4linux2,v4l2"
DEMUXER = {"darwin": "avfoundation", "win32": "dshow"}.get(sys.platform, _V4L2)
"""FFmpeg's name for what reads cameras on this system."""

_V4L2_DEVICES, _UDEV_DATA = Path("/sys/class/video4linux"), Path("/run/udev/data")
_AVFOUNDATION_DEVICE = re.compile(r"^\[(\d+)\] (?!Capture screen \d+$)(.+)$", re.MULTILINE)
_AVFOUNDATION_MODE = re.compile(r"(\d+)x(\d+)@\[[\d.]+ ([\d.]+)\]fps")
_DSHOW_DEVICE = re.compile(r'^"(.*)" \([a-z, ]*video[a-z, ]*\)\n +Alternative name "(.*)"$', re.MULTILINE)
_DSHOW_BUFFER_BYTES = 64 << 20  # FFmpeg's 3 MB cannot hold one uncompressed frame of 1080p.
_USUAL_RATE, _USUAL_PIXELS = 30, 1280 * 720
_IMPOSSIBLE_RATE = "9999"
_RATE_TOLERANCE = 0.01  # FFmpeg's own
_POLL_SECONDS = 0.004
_ADVICE = {
    "avfoundation": "allow your terminal or application to use it, in System Settings > Privacy & Security > Camera",
    "dshow": "another program may be using it, it may lack the mode in options=, or desktop apps may be barred "
    "from it in Settings > Privacy & security > Camera",
}
_log_lock = fork_safe(threading.Lock())


class Webcam(NamedTuple):
    """A camera that `video` opens by `number` or by `name`. `target` is FFmpeg's name for it."""

    number: int
    name: str
    target: str


class _Mode(NamedTuple):
    width: int
    height: int
    rate: float

    @property
    def size(self) -> str:
        return f"{self.width}x{self.height}"


def _logged_by(target: str, options: dict[str, str]) -> str:
    """Returns what FFmpeg logs when it is asked to open `target`, which is its only way to list devices and modes."""
    with _log_lock, av.logging.Capture() as logs:
        level = av.logging.get_level()
        av.logging.set_level(av.logging.INFO)
        try:
            with suppress(av.FFmpegError):  # A listing always ends in an error.
                av.open(target, "r", format=DEMUXER, container_options=options).close()
        finally:
            av.logging.set_level(level)
    return "".join(message for _, _, message in logs)


def _captures_video(device: Path) -> bool:
    """Returns whether a V4L2 device gives pictures. Most cameras have a second one, for metadata."""
    with suppress(OSError):
        properties = (_UDEV_DATA / f"c{(device / 'dev').read_text().strip()}").read_bytes()
        if found := re.search(rb"ID_V4L_CAPABILITIES=(.*)", properties):
            return b":capture:" in found[1]
    return (device / "index").read_text().strip() == "0"


def _v4l2_webcams() -> Iterator[Webcam]:
    for device in _V4L2_DEVICES.glob("video[0-9]*"):
        with suppress(OSError):  # It has just been unplugged.
            if _captures_video(device):
                name = (device / "name").read_text("utf-8", "replace").strip()
                yield Webcam(int(device.name.removeprefix("video")), name, f"/dev/{device.name}")


def list_webcams() -> list[Webcam]:
    """Returns the cameras that are connected, in the order of their numbers. None of them is switched on."""
    if DEMUXER == _V4L2:
        return sorted(_v4l2_webcams())
    # PyAV's own listing gives nothing on Windows if there is no microphone.
    listing = _logged_by("dummy", {"list_devices": "true"})
    if DEMUXER == "dshow":  # Only the alternative name tells two cameras of one model apart.
        found = _DSHOW_DEVICE.findall(listing)
        return [Webcam(number, name, f"video={unique}") for number, (name, unique) in enumerate(found)]
    # The numbers after the cameras' are those of screens, which must never be recorded by mistake.
    found = _AVFOUNDATION_DEVICE.findall(listing.partition("AVFoundation audio devices:")[0])
    return [Webcam(int(number), name, f"{number}:none") for number, name in found]


def _find(wanted: str) -> Webcam:
    """Returns the camera that has this number, or this name, or else the only one with this in its name."""
    cameras, folded = list_webcams(), wanted.casefold()
    if wanted.isdecimal():
        found = [each for each in cameras if each.number == int(wanted)]
    else:
        found = [each for each in cameras if each.name.casefold() == folded]
        found = found or [each for each in cameras if folded in each.name.casefold()]
    if len(found) == 1:
        return found[0]
    choices = ", ".join(f"{each.number} for {brief(each.name)}" for each in found or cameras)
    problem = "several cameras have that name" if found else "there is no such camera"
    raise OSError(errno.ENODEV, f"{problem}; use {choices}" if cameras else "no camera is connected")


def _avfoundation_mode(target: str, given: Mapping[str, str]) -> dict[str, str]:
    """Returns the options for the mode that is nearest to 720p at 30 frames a second, of those that `given` allows.

    FFmpeg asks for 29.97 frames a second, and fails unless a mode has exactly that rate. It then lists the modes,
    before it has switched the camera on.
    """
    listing = _logged_by(target, {"framerate": _IMPOSSIBLE_RATE})
    modes = [_Mode(int(w), int(h), float(rate)) for w, h, rate in _AVFOUNDATION_MODE.findall(listing)]
    size, rate = given.get("video_size"), given.get("framerate")
    # FFmpeg also has names for sizes and rates, such as hd720, which are left to it.
    is_plain = re.fullmatch(r"\d+x\d+", size or "0x0") and re.fullmatch(r"\d+(\.\d+|/[1-9]\d*)?", rate or "0")
    if not (modes and is_plain):
        return {"framerate": str(_USUAL_RATE)}
    allowed = [
        each
        for each in modes
        if size in (None, each.size) and (rate is None or abs(each.rate - Fraction(rate)) < _RATE_TOLERANCE)
    ]
    if not allowed:
        choices = ", ".join(dict.fromkeys(f"{each.size} at {each.rate:.4g}" for each in modes))
        raise OSError(errno.EINVAL, f"it has no mode with that video_size and framerate; it has {choices}")
    best = min(
        allowed,
        key=lambda each: (
            round(abs(each.rate - _USUAL_RATE)),
            each.height >= each.width,
            abs(each.width * each.height - _USUAL_PIXELS),
        ),
    )
    return {"video_size": best.size, "framerate": f"{best.rate:f}"}


def prepare(target: str, given: Mapping[str, str]) -> tuple[str, str, dict[str, str]]:
    """Returns FFmpeg's name for the camera of a `Location`, its format, and the default options for opening it.

    `given` has the user's options. An `OSError` says why there is no such camera or mode, and what there is.
    """
    if target.startswith(WEBCAM):
        target = _find(target.removeprefix(WEBCAM)).target
    if DEMUXER == "avfoundation":  # No camera has FFmpeg's default, yuv420p.
        return target, DEMUXER, {"pixel_format": "nv12"} | _avfoundation_mode(target, given)
    if DEMUXER == "dshow":
        return target, DEMUXER, {"rtbufsize": str(_DSHOW_BUFFER_BYTES)}
    return target, "v4l2", {}


def advice(error: av.FFmpegError | OSError) -> str:
    """Returns what to add to the message of a failure to open a camera, where FFmpeg gives all causes one error."""
    return f"; {_ADVICE[DEMUXER]}" if DEMUXER in _ADVICE and error.errno == errno.EIO else ""


def packets(
    container: av.container.InputContainer,
    stream: av.VideoStream,
    timeout: float | None,
    should_give_up: Callable[[], bool],
) -> Iterator[av.Packet[av.VideoStream]]:
    """Yields a camera's packets. Except with V4L2, it ends after `timeout` seconds of silence, or on giving up."""
    if DEMUXER != _V4L2:  # DirectShow would wait for ever, and AVFoundation never waits.
        container.flags |= cast("int", av.container.Flags.non_block.value)
    since = time.monotonic()
    while True:
        try:
            for packet in container.demux(stream):
                yield packet
                since = time.monotonic()
            return
        except BlockingIOError:
            if should_give_up() or (timeout is not None and time.monotonic() - since > timeout):
                return
            time.sleep(_POLL_SECONDS)
