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
from . import standalone
from .cuda import CudaDevice
from .fallback import Decode
from .libcuda import Driver

_log = logging.getLogger("aclflow")
# These are the kinds besides CUDA that FFmpeg's ordinary decoders can use.
_OTHER_KINDS = "videotoolbox", "vaapi", "d3d11va"
# These are codecs of their own. They are tried if the machine has none of the others.
_STANDALONE_KINDS = "qsv", "amf", "rkmpp", "v4l2m2m"
_NEEDS = {
    "cuda": "an NVIDIA GPU and its driver",
    "videotoolbox": "a Mac's own decoder, which a virtual machine may lack",
    "d3d11va": "a GPU whose driver has Direct3D 11 video",
    "vaapi": "access to /dev/dri/renderD128, and that GPU's VA-API driver",
    "qsv": "access to an Intel GPU, and Intel's runtime (Debian and Ubuntu: libmfx-gen1.2 and intel-media-va-driver)",
    "amf": "an AMD GPU and AMD's AMF runtime",
    "rkmpp": "access to /dev/mpp_service, which Rockchip's own kernel has",
    "v4l2m2m": "access to a stateful decoder in /dev/video*, as a Raspberry Pi 4 has for H.264 (a Pi 5 has none)",
}
_ROOT = Path("/")
_LIBRARY_FOLDERS = "usr/lib", "usr/lib64", "usr/lib/x86_64-linux-gnu", "opt/amdgpu-pro/lib/x86_64-linux-gnu"
_INTEL, _AMD = "0x8086", "0x1002"
_PADDING_BYTES = 64
_lock = fork_safe(threading.Lock())
_failures: dict[str, str] = {}  # FFmpeg's reason, for each kind or decoder that could not be opened
_explained: set[str] = set()  # the codecs that have been warned of


@dataclass(eq=False)
class Hardware:
    """A device that decodes video. With `cuda`, its frames stay on that GPU, and otherwise FFmpeg downloads them."""

    settings: HWAccel
    cuda: CudaDevice | None = None
    kind: str = "cuda"
    _trial: av.CodecContext | None = None  # keeps the device open for later decoders

    @contextmanager
    def opening(self) -> Iterator[HWAccel | None]:
        """Gives the `hwaccel` for decoders that are made within the block."""
        with self.cuda.current() if self.cuda else nullcontext():
            yield self.settings

    def works(self) -> bool:
        """Returns whether the device can be opened, and notes the reason if it cannot."""
        try:
            with self.opening() as settings:
                self._trial = av.CodecContext.create("h264", "r", settings)
        except (av.FFmpegError, DeviceError) as error:
            _failures[self.kind] = str(getattr(error, "strerror", None) or error)
        return self._trial is not None

    def decoder_of(self, stream: av.VideoStream) -> Decode | None:
        """Returns what decodes a stream that was opened with `opening`, unless that cannot use this hardware."""
        return stream.codec_context.decode if stream.codec_context.is_hwaccel else None

    def pixel_format(self, frame: av.VideoFrame) -> str | None:
        """Returns the format of a frame's pixels if they are on the GPU, and None if they are on the host."""
        return None if frame.sw_format is None else frame.sw_format.name

    def has_refused(self, frame: av.VideoFrame) -> bool:
        """Returns whether FFmpeg decoded a frame in software instead. Hardware's have their chroma in one plane."""
        return not self.pixel_format(frame) if self.cuda else len(frame.planes) > 2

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
        if kind in hwdevices_available() and (hardware := Hardware(HWAccel(kind), kind=kind)).works():
            return hardware
    return None


def _is_working(name: str) -> bool:
    """Returns whether a stand-alone decoder finds its device, and notes the reason if it does not."""
    try:
        codec = standalone.open_decoder(name)
        if name.endswith(
            "_qsv"
        ):  # It looks for its device only when it is given a packet, here one of padding.
            with suppress(av.InvalidDataError, av.error.BlockingIOError):
                codec.decode(standalone.packet_of(bytes(_PADDING_BYTES)))
    except av.FFmpegError as error:
        _failures[name] = error.strerror or "an unknown error"
        return False
    return True


def _standalone_names(codec: str) -> list[str]:
    """Returns the stand-alone decoders for a codec that this build of FFmpeg has, best first."""
    names = (f"{codec}_{kind}" for kind in _STANDALONE_KINDS if codec in standalone.CODECS)
    return [name for name in names if _is_decoder(name)]


def _is_decoder(name: str) -> bool:
    with suppress(ValueError):  # `av.codecs_available` also lists encoders, which have the same names.
        return av.Codec(name, "r").is_decoder
    return False


@cache
def _standalone(codec: str) -> str | None:
    return next(filter(_is_working, _standalone_names(codec)), None)


def find_standalone(codec: str) -> str | None:
    """Returns the name of a stand-alone hardware decoder for `codec` that works on this machine, if any does."""
    with _lock:
        return _standalone(codec)


def warn_of_no_decoder(codec: str, hardware: Hardware | None) -> None:
    """Says why each decoder that was tried cannot decode `codec`, once. `hardware` is what `find_hardware` gave."""
    with _lock:
        if codec in _explained or codec == "rawvideo":
            return
        _explained.add(codec)
    if hardware:
        reasons = ["The machine's decoder does not take that codec."]
    else:
        kinds = [kind for kind in ("cuda", *_OTHER_KINDS) if kind in hwdevices_available()]
        reasons = [
            f"{name} failed ({_failures.get(name, 'no driver or device was found')}): it needs "
            f"{_NEEDS[name.rpartition('_')[2]]}."
            for name in (*kinds, *_standalone_names(codec))
        ]
        if codec not in standalone.CODECS:
            reasons.append(f"Other decoders are tried only for {', '.join(standalone.CODECS)}.")
        if sys.platform == "linux" and "vaapi" not in kinds:
            reasons.append("This build of PyAV has no VA-API.")
    _log.warning("no hardware decoder works for %s, so software decodes it. %s", codec, " ".join(reasons))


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


@cache
def _installed_standalone_kinds() -> set[str]:
    """Returns the kinds of stand-alone decoder whose devices and drivers are there. Only Linux is looked at."""

    def texts(folder: str, pattern: str) -> str:
        with suppress(OSError):
            return "".join(file.read_text(errors="replace") for file in (_ROOT / folder).glob(pattern))
        return ""

    def has_library(name: str) -> bool:
        return any(any(_ROOT.glob(f"{folder}/{name}.so.*")) for folder in _LIBRARY_FOLDERS)

    vendors = texts("sys/class/drm", "renderD*/device/vendor")
    found = {
        "qsv": _INTEL in vendors and (has_library("libmfx-gen") or has_library("libmfxhw64")),
        "amf": _AMD in vendors and has_library("libamfrt64"),
        "rkmpp": (_ROOT / "dev/mpp_service").exists(),
        "v4l2m2m": "dec" in texts("sys/class/video4linux", "*/name"),
    }
    return {kind for kind, is_there in found.items() if is_there}


def has_hardware_for(codec: av.VideoCodecContext) -> bool:
    """Returns whether the machine seems to have a hardware decoder for this kind of video."""
    if kinds := _installed_kinds():
        return any(each.device_type.name in kinds for each in codec.codec.hardware_configs)
    if not (kinds := _installed_standalone_kinds()):
        return False
    name = codec.codec.canonical_name
    if (
        "v4l2m2m" in kinds
    ):  # Only opening it tells which codecs it takes, and whether FFmpeg can drive it at all.
        return find_standalone(name) is not None
    return any(each.rpartition("_")[2] in kinds for each in _standalone_names(name))
