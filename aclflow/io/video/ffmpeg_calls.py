"""What writing video needs from FFmpeg and its encoders, and PyAV has no call for."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable
from fractions import Fraction
from itertools import pairwise

import av
from av.container import OutputContainer

_X264_PARAM_BYTES = 1 << 16  # far more than an `x264_param_t` takes


class _Stream(ctypes.Structure):
    """The start of `AVStream`."""

    _fields_ = (
        ("av_class", ctypes.c_size_t),
        ("index_and_id", ctypes.c_int * 2),
        ("codecpar_and_priv_data", ctypes.c_void_p * 2),
        ("time_base", ctypes.c_int * 2),
        ("start_time_duration_and_nb_frames", ctypes.c_int64 * 3),
        ("disposition", ctypes.c_int),
        ("discard", ctypes.c_int),
        ("sample_aspect_ratio", ctypes.c_int * 2),
    )


class _Muxer(ctypes.Structure):
    """The start of `AVFormatContext`."""

    _fields_ = (
        ("av_class_to_pb", ctypes.c_void_p * 5),
        ("ctx_flags", ctypes.c_int),
        ("nb_streams", ctypes.c_uint),
        ("streams", ctypes.POINTER(ctypes.POINTER(_Stream))),
    )


def _ffmpeg() -> ctypes.CDLL:
    """Returns one of PyAV's modules, which gives the symbols of the libraries that it uses, except on Windows."""
    return ctypes.CDLL(av.container.output.__file__)


def _muxer(container: OutputContainer) -> int | None:
    """Returns the address of the `AVFormatContext`, or None if this PyAV keeps it in an unknown place.

    In PyAV's object the address lies just before the name, and the structure begins with that of its class.
    """
    if sys.platform == "win32":
        return None
    get_class = _ffmpeg().avformat_get_class
    get_class.restype = ctypes.c_size_t
    count = type(container).__basicsize__ // ctypes.sizeof(ctypes.c_size_t)
    for address, following in pairwise((ctypes.c_size_t * count).from_address(id(container))):
        if address and following == id(container.name):
            return int(address) if ctypes.c_size_t.from_address(address).value == get_class() else None
    return None


def flush_muxer(container: OutputContainer) -> bool:
    """Has the muxer write out the packets that it holds, and returns whether it could be asked."""
    if (muxer := _muxer(container)) is not None:
        _ffmpeg().av_write_frame(ctypes.c_void_p(muxer), None)
    return muxer is not None


def set_stream_aspect(container: OutputContainer, aspect: Fraction) -> bool:
    """Gives the container's only stream a pixel's aspect ratio, and returns whether that was possible.

    PyAV sets only the codec's ratio, while Matroska, WebM and AVI write the stream's.
    """
    if (address := _muxer(container)) is None or (muxer := _Muxer.from_address(address)).nb_streams != 1:
        return False
    stream = muxer.streams[0].contents
    if stream.discard or tuple(stream.sample_aspect_ratio) != (0, 1):  # the layout is another one
        return False
    stream.sample_aspect_ratio[:] = aspect.numerator, aspect.denominator
    return True


def refused_settings(library: str, settings: Iterable[tuple[str, str]]) -> list[str]:
    """Returns the names of the settings that "x264" or "x265" cannot parse, which FFmpeg only logs."""
    ffmpeg = _ffmpeg()
    if (parse := getattr(ffmpeg, f"{library}_param_parse", None)) is None:
        return []
    if library == "x264":
        params: object = ctypes.create_string_buffer(_X264_PARAM_BYTES)
        release = ffmpeg.x264_param_cleanup
    else:
        ffmpeg.x265_param_alloc.restype = ctypes.c_void_p
        params, release = ctypes.c_void_p(ffmpeg.x265_param_alloc()), ffmpeg.x265_param_free
    getattr(ffmpeg, f"{library}_param_default")(params)
    try:
        return [name for name, value in settings if parse(params, name.encode(), value.encode())]
    finally:
        release(params)
