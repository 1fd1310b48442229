"""The sinks that record a video's own packets."""

from __future__ import annotations

import math
from numbers import Real

from ...graph.errors import GraphError, brief
from ...graph.joins import Merge, Sync
from ...graph.operations import Control, Read, Write
from ...graph.params import Param
from ...graph.protocols import Sink
from ...graph.stream import Node, Port, Stream
from ...graph.values import Datum
from ...io.naming import PathPattern
from ..build import checks as check
from ..build.checks import PathLike
from ..build.construction import add_node, node, output
from ..control.gating import when
from ._containers import container_of


def _has_packets(port: Port) -> bool:
    """Returns whether the source behind `port` keeps compressed packets that a clip can copy.

    A merge may gain a video during the run, so it passes if it is empty or if any member has packets. Where the
    members come from `sync`, only the first stream keeps them.
    """
    source = port.node.operation
    if isinstance(source, Sync):
        return _has_packets(source.taps[port.output])
    if isinstance(source, Merge):
        members = [streams[port.output]._port for streams in source.members.values()]
        return port.output == 0 and (not members or any(map(_has_packets, members)))
    return isinstance(source, Read) and source.has_packets


@node
def write_clips(
    video: Stream, trigger: Stream | Param, path: PathLike, *, before: float = 5, after: float = 5
) -> Node:
    """Makes a sink that saves the video from `before` seconds ahead of each event to `after` seconds past it.

    `video` is `n.video` or a `merge` of them, whose packets are copied, not encoded again. So a clip begins at
    a key frame, and holds dropped frames too. An event is a frame whose `trigger` is true, non-zero or
    non-empty, and not skipped. Events whose spans overlap share a clip. `path` may hold `{source}`, `{time}`
    and `{index}`; a name that is taken gets a number. A source whose codec does not fit the path's kind of file
    gets one that fits, usually `.mkv`, with a warning.
    """
    port = check.stream(video, "video")._port
    if not _has_packets(port):
        raise GraphError(
            f"{port.node} has no packets to copy; give n.video or a merge of them, or use write_video"
        )
    for name, seconds in (("before", before), ("after", after)):
        if not isinstance(seconds, Real) or not 0 <= seconds < math.inf:
            raise GraphError(f"{name}={brief(seconds)} is not valid; use a number of seconds, 0 or more")
    file = check.file_path(path)
    container, pattern = container_of(file), PathPattern(file)

    def open_writer() -> Sink:
        from ...io.video.clips import ClipSettings, ClipWriter

        return ClipWriter(ClipSettings(pattern, container, float(before), float(after)), port.output)

    each_frame = output(add_node(Control(lambda: lambda _: Datum(True)), origin=video))
    event = when(trigger if isinstance(trigger, Param) else check.stream(trigger, "trigger"), each_frame)
    return add_node(Write(open_writer, reads_packets=True, per_source=True), [each_frame, event], follows=[])
