"""Refuses FFmpeg options that nothing would use.

FFmpeg ignores an option that it does not know, and PyAV neither reports such options nor lists those of
demuxers and protocols. So the lists are read with ctypes, through the public functions of libavformat.
"""

from __future__ import annotations

import ctypes
import difflib
from collections.abc import Collection
from ctypes import POINTER, byref, c_char_p, c_int, c_void_p
from functools import cache
from typing import Any

import av.format

from ..graph.errors import GraphError, brief

_SEARCH_FAKE_OBJ = 2  # look in a class, of which there is no instance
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


@cache
def _function(name: str, result: Any, *arguments: Any) -> Any:
    # A symbol is also looked for in the libraries that a module links to, so this finds PyAV's own FFmpeg.
    return ctypes.CFUNCTYPE(result, *arguments)((name, ctypes.CDLL(av.format.__file__)))


def _names_in(av_class: int | None) -> set[str]:
    """Returns the names of the options of an `AVClass`, without the named values that it lists among them."""
    following = _function(
        "av_opt_next", POINTER(c_char_p), c_void_p, c_void_p
    )  # an option starts with its name
    find = _function("av_opt_find", c_void_p, c_void_p, c_char_p, c_char_p, c_int, c_int)
    holder, option, names = byref(c_void_p(av_class)), None, set()
    while av_class and (option := following(holder, option)):
        if find(holder, option[0], None, 0, _SEARCH_FAKE_OBJ):
            names.add(option[0].decode())
    return names


@cache
def _demuxer_options() -> dict[str, set[str]]:
    """Returns the options of each demuxer, with those that all demuxers share."""
    shared = _names_in(_function("avformat_get_class", c_void_p)())
    following, position = _function("av_demuxer_iterate", POINTER(_InputFormat), c_void_p), c_void_p()
    options = {}
    while demuxer := following(byref(position)):
        options[demuxer[0].name.decode()] = shared | _names_in(demuxer[0].priv_class)
    return options


@cache
def _protocol_options(protocol: str) -> set[str]:
    av_class = _function("avio_protocol_get_class", c_void_p, c_char_p)(protocol.encode())
    return _OF_EVERY_PROTOCOL | _names_in(av_class)


def check_options(names: Collection[str], scheme: str | None = None, demuxer: str | None = None) -> None:
    """Raises a `GraphError` for an option that neither the demuxer nor the scheme's protocols have.

    While the scheme or the demuxer is not yet known, an option of any of them passes.
    """
    if not names:
        return
    demuxers = [each for name, each in _demuxer_options().items() if demuxer in (None, name)]
    protocols = [each for name, chain in _PROTOCOLS.items() if scheme in (None, name) for each in chain]
    known: set[str] = set().union(*demuxers, *map(_protocol_options, protocols))
    for name in names:
        if name not in known:
            reader = "no demuxer or protocol of FFmpeg"
            if demuxer is not None:
                reader = f"nothing that reads this source ({demuxer.partition(',')[0]}, from {scheme})"
            close = difflib.get_close_matches(str(name), sorted(known), 1, 0.8)
            cure = f"write {close[0]!r}, or leave it out" if close else "leave it out"
            raise GraphError(f"options has {brief(name)}, which {reader} uses; {cure}")
