"""Nodes that join several sources, by interleaving their frames or by matching them in time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import overload

from ...graph.errors import GraphError, brief
from ...graph.joins import Merge, Sync, check_member, check_source
from ...graph.operations import Control
from ...graph.params import Param
from ...graph.stream import Stream
from ...graph.values import Datum, FrameInfo
from ..build import checks as check
from ..build.construction import add_node, gated_by, like, node, output
from .arrays import _as_rgb


def _first(_: FrameInfo, picture: Datum | None, other: Datum) -> Datum:
    return picture or other


def _video_as_rgb(is_video: Stream, s: Stream) -> Stream:
    """Converts the frames of a merge that are decoded video to RGB. Values from other sources pass unchanged."""
    choice = Control(lambda: _first, chooses=True, reads=lambda *given: [_first(*given)])
    return output(add_node(choice, [_as_rgb(gated_by(s, is_video)), s], follows=[s], name="merge"), like(s))


@overload
def merge(sources: Mapping[str, Stream]) -> Stream: ...
@overload
def merge(sources: Mapping[str, tuple[Stream, ...]]) -> tuple[Stream, ...]: ...
@node
def merge(sources: Mapping[str, Stream | tuple[Stream, ...]]) -> Stream | tuple[Stream, ...]:
    """Interleaves the frames of many sources in one stream. `sources` maps names to sources.

    Each frame's `source` is its name in the dict. If a name is an address, its password is hidden. The sources take
    turns. Each has its own state, params and statistics, and a source that stalls or fails does not stop the others.

    `run.add_source` and `run.remove_source` change the sources during a run, so the dict may start empty. If each
    source is a tuple of streams, such as the result of `sync`, `merge` also returns a tuple.
    """
    if not isinstance(sources, Mapping):
        raise GraphError(f"it takes a dict from names to sources, not {brief(sources)}")
    first = next(iter(sources.values()), None)
    width = len(first) if isinstance(first, tuple) else 1
    merged = add_node(Merge.of({name: check_member(name, s, width) for name, s in sources.items()}, width))
    outputs = [output(merged, None, number, may_skip=True) for number in range(2 * width)]
    streams = tuple(
        replace(values, _present=partial(_video_as_rgb, is_video))
        for values, is_video in zip(outputs[:width], outputs[width:], strict=True)
    )
    return streams if isinstance(first, tuple) else streams[0]


@node
def sync(*sources: Stream, tolerance: float | None = None) -> tuple[Stream, ...]:
    """Matches the frames of several sources by timestamp, and returns one stream for each source.

    The first source is the leader, and provides each frame's time. Each other source is a follower, and provides its
    frame that is nearest in time, or the earlier frame if two are equally near. A follower is skipped if it has no
    frame within `tolerance` seconds. The default is just under one frame period, so cameras match whatever their rates
    and phases.

    The run waits for files, so they match in the same way on every run. A live follower that has its own timestamps may
    be up to one second late, and a follower that has stalled is skipped. Matching continues after a stray timestamp or
    a clock reset. See [Match frames by time](cameras.md#match-frames-by-time) for details.
    """
    if not sources:
        raise GraphError("it needs sources, as in n.sync(left, right)")
    if isinstance(tolerance, Param):
        raise GraphError("tolerance cannot be a Param; give a number of seconds")
    if tolerance is not None:
        check.number("tolerance", tolerance, 0)
        tolerance = float(tolerance)
    for place, each in enumerate(sources, 1):
        if isinstance(check_source(each, f"argument {place}")._origin.operation, Sync):
            raise GraphError(
                f"argument {place} comes from {each._origin}; give all the sources to one n.sync"
            )
    synced = add_node(Sync.of([each._port for each in sources], tolerance))
    return tuple(
        replace(output(synced, s._known, place, may_skip=bool(place or s._gates)), _present=s._present)
        for place, s in enumerate(sources)
    )
