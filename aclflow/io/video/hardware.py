"""Finds the machine's video decoding hardware."""

from __future__ import annotations

import ctypes
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import av
from av.codec.hwaccel import HWAccel, hwdevices_available
from av.video.reformatter import VideoReformatter

from ...graph.errors import DeviceError
from ...system.forking import fork_safe
from .cuda import CudaDevice
from .fallback import Decode
from .libcuda import Driver

_log = logging.getLogger("aclflow")
# These are the kinds besides CUDA that FFmpeg's ordinary decoders can use.
_OTHER_KINDS = "videotoolbox", "vaapi", "d3d11va"
_lock = fork_safe(threading.Lock())


@dataclass(eq=False)
class Hardware:
    """A device that decodes video. With `cuda`, its frames stay on that GPU, and otherwise FFmpeg downloads them."""

    settings: HWAccel
    cuda: CudaDevice | None = None
    _trial: av.CodecContext | None = None  # keeps the device open for later decoders

    @contextmanager
    def opening(self) -> Iterator[HWAccel | None]:
        """Gives the `hwaccel` for decoders that are made within the block."""
        with self.cuda.current() if self.cuda else nullcontext():
            yield self.settings

    def works(self) -> bool:
        with suppress(av.FFmpegError, DeviceError), self.opening() as settings:
            self._trial = av.CodecContext.create("h264", "r", settings)
        return self._trial is not None

    def decoder_of(self, stream: av.VideoStream) -> Decode | None:
        """Returns what decodes a stream that was opened with `opening`, unless that cannot use this hardware."""
        return stream.codec_context.decode if stream.codec_context.is_hwaccel else None

    def pixel_format(self, frame: av.VideoFrame) -> str | None:
        """Returns the format of a frame's pixels if they are on the GPU, and None if they are on the host."""
        return None if frame.sw_format is None else frame.sw_format.name

    def download(self, frame: av.VideoFrame, scaler: VideoReformatter) -> av.VideoFrame:
        """Returns a copy on the host of a frame that is on the GPU."""
        try:
            return scaler.reformat(frame, format=self.pixel_format(frame), threads=1)
        except av.FFmpegError as error:
            raise DeviceError(f"a picture cannot be downloaded: {error.strerror}") from None


@cache
def _driver() -> Driver | None:
    with suppress(OSError, DeviceError):
        return Driver() if "cuda" in hwdevices_available() else None
    return None


@cache
def _nvdec(driver: Driver, ordinal: int) -> Hardware | None:
    options: dict[str, object] = {"primary_ctx": "0", "current_ctx": "1"}
    settings = HWAccel("cuda", str(ordinal), options=options, is_hw_owned=True)
    hardware = Hardware(settings, CudaDevice(driver, ordinal))
    return hardware if hardware.works() else None


@cache
def _other() -> Hardware | None:
    for kind in _OTHER_KINDS:
        if kind in hwdevices_available() and (hardware := Hardware(HWAccel(kind))).works():
            return hardware
    _log.info("no video decoding hardware was found, so video is decoded in software")
    return None


def find_hardware(uuid: bytes | None) -> Hardware | None:
    """Returns the decoding hardware, if there is any. Of several GPUs, it prefers the one that has this `uuid`."""
    with _lock:
        with suppress(DeviceError):
            if (driver := _driver()) and (uuids := driver.uuids()):
                nvdec = _nvdec(driver, uuids.index(uuid) if uuid in uuids else 0)
                if nvdec and nvdec.cuda and nvdec.cuda.failure is None:
                    return nvdec
        return _other()


@cache
def _installed_kinds() -> set[str]:
    """Returns the kinds of decoder whose drivers are installed. It opens none, which would take GPU memory."""
    kinds = {"darwin": {"videotoolbox"}, "win32": {"d3d11va"}}.get(sys.platform, set())
    if any(Path("/dev/dri").glob("renderD*")):
        kinds.add("vaapi")
    with suppress(OSError):
        if Path("/dev/nvidiactl").exists() and ctypes.CDLL("libnvcuvid.so.1"):
            kinds.add("cuda")
    return kinds.intersection(hwdevices_available())


def has_hardware_for(codec: av.VideoCodecContext) -> bool:
    """Returns whether the machine seems to have a hardware decoder for this kind of video."""
    kinds = _installed_kinds()
    return bool(kinds) and any(each.device_type.name in kinds for each in codec.codec.hardware_configs)
