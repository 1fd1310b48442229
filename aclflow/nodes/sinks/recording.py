"""The sinks that record a video's own packets."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from pathlib import Path

from ...graph.errors import GraphError, brief
from ...graph.joins import Merge, Sync
from ...graph.operations import Control, Map, Read, Write
from ...graph.params import Param
from ...graph.protocols import Sink
from ...graph.stream import Node, Port, Stream
from ...graph.values import Datum, FrameInfo
from ...io.events.sightings import PlanClips
from ...io.naming import PathPattern
from ...io.recording.settings import Limits, RecordingSettings
from ..build import checks as check
from ..build.checks import PathLike
from ..build.construction import add_node, node, output
from ..control.gating import ControlFunction, _is_true
from ._containers import container_of

_CLIP_PATH = "clip path"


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


def _settings(video: Stream, path: PathLike, audio: bool, on_saved: object) -> RecordingSettings:
    port = check.stream(video, "video")._port
    if not _has_packets(port):
        raise GraphError(
            f"{port.node} has no packets to copy; give n.video or a merge of them, or use write_video"
        )
    if on_saved is not None and (not callable(on_saved) or inspect.iscoroutinefunction(on_saved)):
        raise GraphError(f"on_saved={brief(on_saved)} is not valid; use a plain function that takes a path")
    file = check.file_path(path)
    container, pattern = container_of(file), PathPattern(file)
    if ".." in file.relative_to(pattern.folder).parts:
        raise GraphError(f"{str(file)!r} is not valid; put any .. before the first field")
    return RecordingSettings(pattern, container, port.output, audio, on_saved)


def _sink_node(open_sink: Callable[[], Sink], settings: RecordingSettings, orders: Node) -> Node:
    operation = Write(
        open_sink,
        reads_packets=True,
        reads_sound=settings.audio,
        per_source=True,
        folder=settings.path.folder,
    )
    return add_node(operation, [output(orders, may_skip=True)])


@node
def write_segments(
    video: Stream,
    path: PathLike,
    seconds: float = 60,
    keep_days: float | None = None,
    keep_bytes: int | None = None,
    *,
    audio: bool = True,
    on_saved: Callable[[Path], object] | None = None,
) -> Node:
    """Creates a sink that records a video continuously, as a series of files.

    - `video` is the result of `n.video`, or a `merge` of such sources. Its packets are copied independently of the
      graph, so none are lost even if the graph is slow.
    - `path` may contain `{source}`, `{index}` and `{time}`, as in `"{source}/{time:%Y-%m-%d/%H%M%S}.mp4"`. If a name is
      taken, a number is added to it.
    - `seconds` is the length of a file. The next file starts at the first keyframe after that time.
    - `keep_days` deletes files when they are that many days old.
    - `keep_bytes` deletes the oldest files when the files of all the sink's sources together exceed that size.
    - `audio` copies the audio too. The audio is converted if the container cannot hold its codec.
    - `on_saved` is called on a separate thread with the path of each finished file.

    The sink deletes only files that are listed in its own index. If the disk is full, recording pauses until there is
    space again, and the pause is reported in the log and in `run.stats()`. See [Record cameras](recording.md) for
    details.
    """
    settings, length = _settings(video, path, audio, on_saved), check.positive("seconds", seconds)
    limits = Limits(
        None if keep_days is None else check.positive("keep_days", keep_days),
        None if keep_bytes is None else math.ceil(check.positive("keep_bytes", keep_bytes)),
    )

    def open_sink() -> Sink:
        from ...io.recording.segments import SegmentSink

        return SegmentSink(settings, length, limits)

    def start() -> ControlFunction:
        from ...io.recording.segments import check_frame

        return partial(check_frame, settings)

    return _sink_node(open_sink, settings, add_node(Control(start), origin=video))


@node
def write_clips(
    video: Stream,
    trigger: Stream | Param,
    path: PathLike,
    *,
    before: float = 5,
    after: float = 5,
    audio: bool = True,
    on_saved: Callable[[Path], object] | None = None,
) -> Node:
    """Creates a sink that saves a clip of each event, from `before` seconds before it to `after` seconds after it.

    `video` is the result of `n.video`, or a `merge` of such sources. Its packets are copied without being encoded
    again, so a clip starts at a keyframe, and includes any frames that the graph dropped.

    An event is a frame whose `trigger` is true, non-zero or non-empty, and not skipped. If `trigger` is the result of
    `n.events`, an event lasts from its start to its end. Events whose clips would overlap share one clip.

    `path`, `audio`, `on_saved` and the handling of a full disk are the same as for `write_segments`. If the container
    that `path` names cannot hold a source's codec, another container is used, usually `.mkv`, and a warning is logged.
    See [Record cameras](recording.md) for details.
    """
    settings = _settings(video, path, audio, on_saved)
    for name, seconds in (("before", before), ("after", after)):
        if not isinstance(seconds, Real) or not 0 <= seconds < math.inf:
            raise GraphError(f"{name}={brief(seconds)} is not valid; use a number of seconds, 0 or more")

    def open_sink() -> Sink:
        from ...io.recording.clips import ClipSink

        return ClipSink(settings, float(before), float(after))

    def start() -> ControlFunction:
        from ...io.recording.clips import ClipPlanner

        plan = ClipPlanner(settings)
        return lambda frame, value: plan(frame, value.data if value and _is_true(frame, value) else None)

    condition = trigger if isinstance(trigger, Param) else check.stream(trigger, "trigger")
    orders = add_node(PlanClips(start), [condition], follows=[], origin=video)
    sink = _sink_node(open_sink, settings, orders)
    sink.streams[0]._derived[_CLIP_PATH] = _paths_of(sink.streams[0])
    return sink


def _paths_of(orders: Stream) -> Stream:
    """Returns the path of each frame's clip. Only a clip's first frames wait for the disk, to reserve its name."""

    def unreserved(_: FrameInfo, order: Datum) -> Datum | None:
        return order if order.data.clip and not order.data.clip.is_reserved else None

    def path(_: FrameInfo, order: Datum | None, __: Datum | None) -> Datum:
        clip = order and order.data.clip
        return Datum(str(clip.path) if clip and clip.path else None)

    first = output(add_node(Control(lambda: unreserved), [orders]), may_skip=True)
    reserved = output(add_node(Map(lambda: lambda order: order.clip.reserve()), [first]))
    return output(add_node(Control(lambda: path), [orders, reserved], follows=[]))


def clip_path(clips: Node) -> Stream:
    """Gives on each frame the path of the clip that holds it or will, or None. `clips` is what `write_clips` returned.

    The path is final, since the file is created at once. Frames before the event that begins a clip have None.
    """
    streams = clips.streams if isinstance(clips, Node) else []
    if not streams or _CLIP_PATH not in streams[0]._derived:
        raise GraphError(f"clips={brief(clips)} is not valid; give what write_clips returned")
    return streams[0]._derived[_CLIP_PATH]
