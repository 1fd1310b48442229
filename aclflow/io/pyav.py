"""The workarounds for what PyAV has no public interface for, each with its reason.

None of them changes what PyAV does for other code in the process.
"""

from __future__ import annotations

import ctypes
import errno
import os
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from fractions import Fraction
from functools import cache, partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import av
import av.container.core
import av.error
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


@cache
def _function(name: str, result: Any, *arguments: Any) -> Any:
    # A symbol is also looked for in the libraries that a module links to, so this finds PyAV's own FFmpeg.
    return ctypes.CFUNCTYPE(result, *arguments)((name, ctypes.CDLL(av.format.__file__)))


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


# Reading and decoding with few releases of the GIL.
#
# PyAV releases the GIL ten times for each frame, mostly around calls that take less than a microsecond, such as
# that which allocates a packet. While other threads are waiting, each release costs a system call and wakes one of
# them. With a hardware decoder, that is most of what a frame costs the process. So these make FFmpeg's calls on
# PyAV's own objects, which they reuse, and release the GIL only for the two calls that can wait. Where they cannot
# find FFmpeg's structures in those objects, they use PyAV's methods.

_AGAIN, _END_OF_FILE, _INVALID_DATA = -errno.EAGAIN, -0x20464F45, -0x41444E49
_MOST_SPARE = 1024
_Wrapper = TypeVar("_Wrapper")


class _Frame(ctypes.Structure):
    """The first fields of `AVFrame`."""

    _fields_ = (
        ("data", c_void_p * 8),
        ("linesize", c_int * 8),
        ("extended_data", c_void_p),
        ("shape", c_int * 4),  # the width, the height, the number of samples and the format
    )


@cache
def _holding_gil(name: str) -> Any:
    return getattr(ctypes.PyDLL(av.format.__file__), name)


@cache
def _releasing_gil(name: str) -> Any:
    return getattr(ctypes.CDLL(av.format.__file__), name)


def _find_pointer(wrapper: object, at: int, expected: bytes) -> int | None:
    """Returns the offset of the one field of `wrapper` that points to a structure with these bytes `at` an offset.

    PyAV's layout changes between versions. Memory is read through the kernel, so a wrong guess does no harm.
    """
    found = []
    with suppress(OSError), Path("/proc/self/mem").open("rb", buffering=0) as memory:
        for offset in range(object.__basicsize__, type(wrapper).__basicsize__, ctypes.sizeof(c_void_p)):
            with suppress(OSError, OverflowError):
                memory.seek(c_size_t.from_address(id(wrapper) + offset).value + at)
                found += [offset] * (memory.read(len(expected)) == expected)
    return found[0] if len(found) == 1 else None


def _context_of(wrapper: object, library: str) -> c_void_p | None:
    """Returns the field in which a container or a codec points to FFmpeg's context, which starts with its class."""
    offset = _find_pointer(wrapper, 0, bytes(c_void_p(_function(f"{library}_get_class", c_void_p)())))
    return None if offset is None else c_void_p.from_address(id(wrapper) + offset)


@cache
def _pointer_offsets() -> tuple[int, int] | None:
    """Returns the offsets at which a packet and a frame point to FFmpeg's, or None if they cannot be found."""
    packet: av.Packet[Any] = av.Packet()
    packet.pts = stamp = 0x1234_5678_9ABC
    gray = _function("av_get_pix_fmt", c_int, c_char_p)(b"gray")
    in_packet = _find_pointer(packet, ctypes.sizeof(c_void_p), bytes(ctypes.c_int64(stamp)))
    in_frame = _find_pointer(
        av.VideoFrame(34, 18, "gray"), _Frame.shape.offset, bytes((c_int * 4)(34, 18, 0, gray))
    )
    return None if in_packet is None or in_frame is None else (in_packet, in_frame)


class _Spares(Generic[_Wrapper]):
    """PyAV's packets or frames, each of which is given out again once nothing else refers to it."""

    def __init__(self, make: Callable[[], _Wrapper], pointer_offset: int) -> None:
        self._offset = pointer_offset
        self._make, self._entries = make, deque[tuple[_Wrapper, c_void_p]](maxlen=_MOST_SPARE)
        self._entries.append(self._new())
        self._unused = sys.getrefcount(self._entries[0][0])

    def _new(self) -> tuple[_Wrapper, c_void_p]:
        wrapper = self._make()
        return wrapper, c_void_p.from_address(id(wrapper) + self._offset)

    def take(self) -> tuple[_Wrapper, c_void_p]:
        """Returns a wrapper and its pointer. It may still have its earlier contents."""
        if sys.getrefcount(self._entries[0][0]) == self._unused:
            self._entries.rotate(-1)
        else:
            self._entries.append(self._new())
        return self._entries[-1]


def demux_directly(
    container: av.container.InputContainer, stream: av.VideoStream
) -> Iterator[av.Packet[Any]]:
    """Yields the packets of one stream of a container that has no timeout, as its `demux` does."""
    context, offsets = _context_of(container, "avformat"), _pointer_offsets()
    if context is None or offsets is None:
        yield from container.demux(stream)
        return

    def new_packet() -> av.Packet[Any]:
        packet: av.Packet[Any] = av.Packet()
        packet.stream = stream
        return packet

    read, clear = _releasing_gil("av_read_frame"), _holding_gil("av_packet_unref")
    spares, index, time_base = _Spares(new_packet, offsets[0]), stream.index, stream.time_base or Fraction(1)
    while context:  # Closing the container clears it.
        packet, pointer = spares.take()
        clear(pointer)
        if (status := read(context, pointer)) == _END_OF_FILE:
            return
        if status < 0:
            av.error.err_check(status)
        if packet.stream_index == index:
            packet.time_base = time_base
            yield packet


class DirectDecoder:
    """Does what the `decode` of a codec does, if that has one thread and does not download its frames.

    The frames have no `time_base`.
    """

    def __init__(self, codec: av.VideoCodecContext) -> None:
        self._codec, offsets = codec, _pointer_offsets()
        self._context = offsets and _context_of(codec, "avcodec")
        self._in_packet, self._in_frame = offsets or (0, 0)
        self._send, self._receive = (
            _releasing_gil("avcodec_send_packet"),
            _holding_gil("avcodec_receive_frame"),
        )
        self._spares, self._shape = _Spares(av.VideoFrame, self._in_frame), b""

    def decode(self, packet: av.Packet[Any] | None) -> list[av.VideoFrame]:
        if packet is None or not (self._context and self._codec.is_open):
            return self._codec.decode(packet)
        frames: list[av.VideoFrame] = []
        status = self._send(self._context, c_void_p.from_address(id(packet) + self._in_packet))
        if status < 0:
            av.error.err_check(status)
        while True:
            frame, pointer = self._spares.take()
            if (status := self._receive(self._context, pointer)) < 0:
                if status not in (_AGAIN, _END_OF_FILE) and not (frames and status == _INVALID_DATA):
                    av.error.err_check(status)
                return frames
            shape = _Frame.from_address(pointer.value or 0).shape
            frames.append(frame if bytes(shape) == self._shape else self._rewrapped(pointer, shape))

    def _rewrapped(self, pointer: c_void_p, shape: Any) -> av.VideoFrame:
        """Moves a picture to a new frame, since a frame's `format` is fixed when PyAV makes it."""
        width, height, _, number = shape
        name = _function("av_get_pix_fmt_name", c_char_p, c_int)(number).decode()
        if name == "cuda":  # With a size, PyAV would allocate, which it cannot do on a GPU.
            width = height = 0
        self._spares, self._shape = (
            _Spares(partial(av.VideoFrame, width, height, name), self._in_frame),
            bytes(shape),
        )
        frame, target = self._spares.take()
        _holding_gil("av_frame_unref")(target)
        _holding_gil("av_frame_move_ref")(target, pointer)
        return frame
