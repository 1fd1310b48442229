"""Refuses FFmpeg options that nothing would use, or whose values are wrong. FFmpeg would ignore them."""

from __future__ import annotations

import difflib
from collections.abc import Mapping

from ...graph.errors import GraphError, brief
from ..pyav import OptionTable, demuxer_options, generic_options, protocol_options

_WEB = "http", "https", "tls", "tcp"  # either scheme may redirect to the other
# The protocols that receive the options of each scheme. RTSP's demuxer and those of webcams do their own reading.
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


def _tables(scheme: str | None, demuxer: str | None) -> set[OptionTable]:
    """Returns the options of everything that receives a source's options."""
    protocols = [each for name, chain in _PROTOCOLS.items() if scheme in (None, name) for each in chain]
    return {
        generic_options("avformat"),
        *(table for name, table in demuxer_options().items() if demuxer in (None, name)),
        *map(protocol_options, protocols),
    }


def check_options(options: Mapping[str, str], scheme: str | None = None, demuxer: str | None = None) -> None:
    """Raises a `GraphError` for an option that neither the demuxer nor the scheme's protocols can take.

    While the scheme or the demuxer is not yet known, an option of any of them passes.
    """
    if not options:
        return
    tables = _tables(scheme, demuxer)
    known = _OF_EVERY_PROTOCOL.union(*(table.names for table in tables))
    for name, value in options.items():
        if name not in known:
            reader = "no demuxer or protocol of FFmpeg"
            if demuxer is not None:
                reader = f"nothing that reads this source ({demuxer.partition(',')[0]}, from {scheme})"
            # A decoder's option, such as `flags`, is no misspelling of a demuxer's.
            is_decoders = name in generic_options("avcodec").names
            close = [] if is_decoders else difflib.get_close_matches(str(name), known, 1, 0.8)
            cure = f"write {close[0]!r}, or leave it out" if close else "leave it out"
            raise GraphError(f"options has {brief(name)}, which {reader} uses; {cure}")
        owners = [table for table in tables if name in table.names]
        if owners and not any(table.accepts(name, value) for table in owners):
            raise GraphError(
                f"options has {name!r} as {brief(value)}, which FFmpeg does not accept; "
                "`ffmpeg -h full` lists each option's values"
            )
