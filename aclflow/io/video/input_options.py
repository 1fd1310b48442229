"""Refuses FFmpeg options that nothing would use, or whose values are wrong.

FFmpeg ignores an option that it does not know, and PyAV neither reports such options nor lists those of
demuxers and protocols. So the lists are read with ctypes, through the public functions of libavformat.
"""

from __future__ import annotations

import ctypes
import difflib
from collections.abc import Iterator, Mapping
from ctypes import POINTER, byref, c_char_p, c_int, c_void_p
from functools import cache
from typing import Any

import av.format

from ...graph.errors import GraphError, brief

_SEARCH_FAKE_OBJ = 2  # look in a class, of which there is no instance
_SPARE_BYTES = 4096  # room for the field of a class's last option
_WEB = "http", "https", "tls", "tcp"  # either scheme may redirect to the other
# The protocols that receive the options of each scheme. RTSP's demuxer and V4L2's do their own reading.
_PROTOCOLS: dict[str, tuple[str, ...]] = {
    "file": ("file",),
    "http": _WEB,
    "https": _WEB,
    "rtmp": ("rtmp", "tcp"),
    "rtmps": ("rtmps", "tls", "tcp"),
    "tcp": ("tcp",),
    "udp": ("udp",),
}
_OF_EVERY_PROTOCOL = {"rw_timeout"}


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


def _options_of(av_class: int | None) -> Iterator[_Option]:
    """Yields the options of an `AVClass`, and the named values that it lists among them."""
    following = _function("av_opt_next", POINTER(_Option), c_void_p, c_void_p)
    holder, option = byref(c_void_p(av_class)), None
    while av_class and (option := following(holder, option)):
        yield option[0]


@cache
def _names_in(av_class: int | None) -> set[str]:
    """Returns the names of the options of an `AVClass`, without its named values."""
    find = _function("av_opt_find", c_void_p, c_void_p, c_char_p, c_char_p, c_int, c_int)
    holder, names = byref(c_void_p(av_class)), (option.name for option in _options_of(av_class))
    return {name.decode() for name in names if find(holder, name, None, 0, _SEARCH_FAKE_OBJ)}


def _accepts(av_class: int | None, name: str, value: str) -> bool:
    """Returns whether FFmpeg can set an option to a value, by trying it on a blank object of the class."""
    blank = ctypes.create_string_buffer(max(each.offset for each in _options_of(av_class)) + _SPARE_BYTES)
    c_void_p.from_buffer(blank).value = av_class  # every object starts with its class
    assign = _function("av_opt_set", c_int, c_void_p, c_char_p, c_char_p, c_int)
    status: int = assign(blank, name.encode(), value.encode(), 0)
    _function("av_opt_free", None, c_void_p)(blank)
    return status >= 0


@cache
def _demuxer_classes() -> dict[str, int | None]:
    following, position = _function("av_demuxer_iterate", POINTER(_InputFormat), c_void_p), c_void_p()
    classes = {}
    while demuxer := following(byref(position)):
        classes[demuxer[0].name.decode()] = demuxer[0].priv_class
    return classes


def _classes(scheme: str | None, demuxer: str | None) -> set[int | None]:
    """Returns the classes that receive a source's options."""
    of_protocol = _function("avio_protocol_get_class", c_void_p, c_char_p)
    protocols = [each for name, chain in _PROTOCOLS.items() if scheme in (None, name) for each in chain]
    return {
        _function("avformat_get_class", c_void_p)(),
        *(each for name, each in _demuxer_classes().items() if demuxer in (None, name)),
        *(of_protocol(each.encode()) for each in protocols),
    }


def _decoder_names() -> set[str]:
    """Returns the names of decoders' options, such as `flags`, which are no misspellings of a demuxer's."""
    return _names_in(_function("avcodec_get_class", c_void_p)())


def check_options(options: Mapping[str, str], scheme: str | None = None, demuxer: str | None = None) -> None:
    """Raises a `GraphError` for an option that neither the demuxer nor the scheme's protocols can take.

    While the scheme or the demuxer is not yet known, an option of any of them passes.
    """
    if not options:
        return
    classes = _classes(scheme, demuxer)
    known = _OF_EVERY_PROTOCOL.union(*map(_names_in, classes))
    for name, value in options.items():
        if name not in known:
            reader = "no demuxer or protocol of FFmpeg"
            if demuxer is not None:
                reader = f"nothing that reads this source ({demuxer.partition(',')[0]}, from {scheme})"
            close = [] if name in _decoder_names() else difflib.get_close_matches(str(name), known, 1, 0.8)
            cure = f"write {close[0]!r}, or leave it out" if close else "leave it out"
            raise GraphError(f"options has {brief(name)}, which {reader} uses; {cure}")
        owners = [each for each in classes if name in _names_in(each)]
        if owners and not any(_accepts(each, name, value) for each in owners):
            raise GraphError(
                f"options has {name!r} as {brief(value)}, which FFmpeg does not accept; "
                "`ffmpeg -h full` lists each option's values"
            )
