"""The workarounds for what PyAV has no public interface for, each with its reason.

None of them changes what PyAV does for other code in the process.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_void_p
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any

import av
import av.container.core
import av.filter
import av.format
from av.sidedata.sidedata import SideDataContainer, Type

# Differences between PyAV 18, which is the last for Python 3.11, and later versions.

_IS_18 = int(av.__version__.split(".")[0]) < 19

# PyAV 19 prints the values of options that a demuxer leaves unused, such as a header that holds a token. Users'
# options are checked in `video/input_options.py`, so the unused ones are those of the HTTP request alone.
warnings.filterwarnings("ignore", "The demuxer did not use these options", module=r"aclflow\.io\.")

# A title or a comment that is not UTF-8 must not keep a file from opening.
LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if _IS_18 else {}


def literal_file(name: str) -> tuple[str | Path, dict[str, str]]:
    """Returns a target and options with which `a:b.mp4` is no address, and `100%d.png` is no pattern."""
    return (f"file:{name}", {"pattern_type": "none"}) if _IS_18 else (Path(name), {})


# Cancelling a network read.
#
# FFmpeg owns the sockets of RTSP, RTMP and HLS, and gives up a read only when its interrupt callback says so.
# PyAV's callback only compares `time.monotonic()` with a timeout that is fixed when the input is opened. A short
# timeout and a retry will not do, since an interrupted handshake or packet cannot be resumed.

_CLOCK_STEP = 1e9  # seconds, which is more than any timeout


class _CancellingClock:
    """Stands in for the `time` module in PyAV, only for as long as a cancelled read has not returned.

    On a cancelled thread, each reading is far later than the last, so every timeout has passed. Other threads
    get the true time. If a later PyAV reads another clock, a cancelled read lasts until its own timeout.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._offsets: dict[int, float] = {}  # by thread
        self._replaced: Any = time

    def add(self, thread: int) -> None:
        if not self._offsets:
            self._replaced = getattr(av.container.core, "time", time)
            av.container.core.time = self  # type: ignore[attr-defined]
        self._offsets.setdefault(thread, 0.0)

    def remove(self, thread: int) -> None:
        if self._offsets.pop(thread, None) is not None and not self._offsets:
            av.container.core.time = self._replaced  # type: ignore[attr-defined]

    def reset_after_fork(self) -> None:
        self.lock = threading.Lock()
        for thread in list(self._offsets):
            self.remove(thread)

    def monotonic(self) -> float:
        if (thread := threading.get_ident()) not in self._offsets:
            return time.monotonic()
        self._offsets[thread] += _CLOCK_STEP
        return time.monotonic() + self._offsets[thread]

    def __getattr__(self, name: str) -> object:
        return getattr(self._replaced, name)


_clock = _CancellingClock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_clock.reset_after_fork)


class ReadCanceller:
    """Lets any thread end the network reads of one source, which must have been opened with a timeout."""

    def __init__(self) -> None:
        self._thread: int | None = None
        self._is_cancelled = False

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Makes the calling thread's reads in the block fail within a tenth of a second of `cancel`."""
        with _clock.lock:
            thread = self._thread = threading.get_ident()
            if self._is_cancelled:
                _clock.add(thread)
        try:
            yield
        finally:
            with _clock.lock:
                self._thread = None
                _clock.remove(thread)

    def cancel(self) -> None:
        """Ends the read that is under way, and all later ones."""
        with _clock.lock:
            self._is_cancelled = True
            if self._thread is not None:
                _clock.add(self._thread)


# Reading a frame's side data safely.


def display_matrix(frame: av.VideoFrame) -> list[int] | None:
    """Returns the nine numbers of the frame's display matrix, which is also how FFmpeg gives EXIF."""
    # PyAV frees the tags of each piece of side data that it lists, and FFmpeg then frees them again, which
    # kills the process. Only the PNG decoder sets such tags, on an ICC profile, and it never gives YUV.
    if not frame.format.name.startswith(("yuv", "nv", "cuda")):
        frame = _without_icc_profile(frame)
    # `frame.side_data` would tie the frame into a cycle, and its pixels would wait for the collector.
    matrix = SideDataContainer(frame).get(Type.DISPLAYMATRIX)  # type: ignore[call-arg, unused-ignore]
    return None if matrix is None else memoryview(bytes(matrix)).cast("i").tolist()


def _without_icc_profile(frame: av.VideoFrame) -> av.VideoFrame:
    """Returns a frame that shares the pixels of `frame` and has no ICC profile."""
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add_buffer(
        width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)
    )
    graph.link_nodes(source, graph.add("sidedata", "mode=delete:type=ICC_PROFILE"), graph.add("buffersink"))
    graph.configure()
    graph.vpush(frame)
    return graph.vpull()


# Checking options.
#
# FFmpeg ignores an option that it does not know. PyAV lists the options of codecs, but not those of demuxers and
# protocols, and x265's refusals are only logged. So the libraries' own public functions are called with ctypes.
# They read constant tables and work on scratch memory, and never touch an object of PyAV's.

_SEARCH_FAKE_OBJ = 2  # look in a class, of which there is no instance
_SPARE_BYTES = 4096  # room for the field of a class's last option


class _InputFormat(ctypes.Structure):
    """The first fields of `AVInputFormat`."""

    _fields_ = (
        ("name", c_char_p),
        ("long_name", c_char_p),
        ("flags", c_int),
        ("extensions", c_char_p),
        ("codec_tag", c_void_p),
        ("priv_class", c_void_p),
    )


class _Option(ctypes.Structure):
    """The first fields of `AVOption`."""

    _fields_ = (("name", c_char_p), ("help", c_char_p), ("offset", c_int))


def _libraries() -> list[str]:
    """Returns the files in which the functions of PyAV's own FFmpeg are found."""
    if sys.platform != "win32":  # A symbol is also looked for in the libraries that a module links to.
        return [av.format.__file__]
    # The wheel adds a hash to each name. Other builds, such as conda's, use FFmpeg's names.
    bundle, names = Path(av.__file__).parent.with_name("av.libs"), ("avutil", "avcodec", "avformat")
    bundled = [str(path) for name in (*names, "libx265") for path in bundle.glob(f"{name}-*.dll")]
    return bundled or [f"{name}-{av.library_versions[f'lib{name}'][0]}.dll" for name in names]


@cache
def _function(name: str, result: Any, *arguments: Any) -> Any:
    for library in map(ctypes.CDLL, _libraries()):
        if hasattr(library, name):
            return ctypes.CFUNCTYPE(result, *arguments)((name, library))
    raise AttributeError(f"PyAV's libraries have no function {name}")


class OptionTable:
    """The options of one of FFmpeg's classes, such as a demuxer or a protocol. `names` lists them."""

    def __init__(self, av_class: int | None) -> None:
        following = _function("av_opt_next", POINTER(_Option), c_void_p, c_void_p)
        find = _function("av_opt_find", c_void_p, c_void_p, c_char_p, c_char_p, c_int, c_int)
        self._class, self._size = av_class, _SPARE_BYTES
        self.names: set[str] = set()
        holder, option = byref(c_void_p(av_class)), None
        while av_class and (option := following(holder, option)):
            self._size = max(self._size, option[0].offset + _SPARE_BYTES)
            if find(holder, option[0].name, None, 0, _SEARCH_FAKE_OBJ):  # Named values are listed too.
                self.names.add(option[0].name.decode())

    def accepts(self, name: str, value: str) -> bool:
        """Returns whether FFmpeg can set an option to a value, by trying it on a blank object of the class."""
        blank = ctypes.create_string_buffer(self._size)
        c_void_p.from_buffer(blank).value = self._class  # Every object starts with its class.
        assign = _function("av_opt_set", c_int, c_void_p, c_char_p, c_char_p, c_int)
        status: int = assign(blank, name.encode(), value.encode(), 0)
        _function("av_opt_free", None, c_void_p)(blank)
        return status >= 0


@cache
def demuxer_options() -> dict[str, OptionTable]:
    """Returns the private options of each demuxer, by the demuxer's name."""
    following, position = _function("av_demuxer_iterate", POINTER(_InputFormat), c_void_p), c_void_p()
    tables = {}
    while demuxer := following(byref(position)):
        tables[demuxer[0].name.decode()] = OptionTable(demuxer[0].priv_class)
    return tables


@cache
def protocol_options(protocol: str) -> OptionTable:
    return OptionTable(_function("avio_protocol_get_class", c_void_p, c_char_p)(protocol.encode()))


@cache
def generic_options(library: str) -> OptionTable:
    """Returns the options that all containers ("avformat") or all codecs ("avcodec") have."""
    return OptionTable(_function(f"{library}_get_class", c_void_p)())


def x265_accepts(name: str, value: str) -> bool:
    """Returns whether x265 can parse a setting. It returns True if x265's functions cannot be found."""
    try:
        parse = _function("x265_param_parse", c_int, c_void_p, c_char_p, c_char_p)
    except AttributeError:
        return True
    params = _function("x265_param_alloc", c_void_p)()
    try:
        _function("x265_param_default", None, c_void_p)(params)
        return not parse(params, name.encode(), value.encode())
    finally:
        _function("x265_param_free", None, c_void_p)(params)
