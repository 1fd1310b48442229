"""The sink that encodes video."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from ...graph.errors import GraphError, brief
from ...graph.formats import video_matrix
from ...graph.joins import Merge, Sync
from ...graph.operations import IfExists, Write
from ...graph.protocols import Sink
from ...graph.spec import image_spec
from ...graph.stream import Node, Stream
from ...graph.values import FrameInfo
from ...io.locations import Location, address_in, locate_address
from ...io.naming import PathPattern
from ...io.output_file import OutputFile
from ...ir.tensor import Tensor
from ..algorithms.colour import convert_image
from ..build import checks as check
from ..build.checks import PathLike
from ..build.construction import add_node, array_of, compute, node
from ..build.joined_video import as_one_video
from ..build.operands import raw_image, types
from ._containers import container_of

if TYPE_CHECKING:  # Importing it loads FFmpeg.
    from ...io.video.encoding import Encoding


def _is_gated(s: Stream) -> bool:
    """Returns whether `s` has passed through a gate such as `when`, which may select one source out of several."""
    return any(gate.node is not s._origin for gate in s._gates)


def _for_encoder(picture: Tensor) -> Tensor:
    """Converts a picture to 4:2:0, which plays everywhere, or to 4:4:4 if a side is odd, which 4:2:0 cannot hold."""
    height, width = picture.spec.height, picture.spec.width
    spec = image_spec(height, width, "i444" if height % 2 or width % 2 else "i420")
    return convert_image(
        picture, replace(spec, matrix=video_matrix(height), aspect=picture.spec.aspect), average_chroma=True
    )


def _position_in_sync(s: Stream) -> int:
    """Returns the position of the first stream of a `sync` that `s` is computed from, or 0 if there is no `sync`."""
    if not isinstance(s._origin.operation, Sync):
        return 0
    seen, ports = set(), [s._port]
    while ports:
        if (port := ports.pop()) not in seen:
            seen.add(port)
            ports += [each._port for each in port.node.streams]
    return min((port.output for port in seen if port.node is s._origin), default=0)


def _server_of(path: object) -> Location | None:
    """Returns the RTSP address that `path` is, or None if it is no address."""
    if (address := address_in(path)) is None:
        return None
    if not address.lower().startswith(("rtsp://", "rtsps://")):
        raise GraphError(
            f"cannot write to {address.partition('://')[0][:20]!r} addresses; use a path, rtsp:// or rtsps://"
        )
    server = locate_address(address)
    if fields := set(re.findall(r"\{(?:source|time|index)\b[^{}]*\}", server.shown)) - {"{source}"}:
        raise GraphError(f"an address cannot have {min(fields)}; its only field is {{source}}")
    return server


def _check_sharing(s: Stream, shown: str) -> None:
    source = s._origin.operation
    if isinstance(source, Merge) and len(source.members) > 1 and not _is_gated(s):
        raise GraphError(f"{len(source.members)} sources cannot share {shown!r}; put {{source}} in the path")


@dataclass(frozen=True)
class _Settings:
    """What the three kinds of output have in common. `join` wraps the sink of a mosaic of sources."""

    codec: str | None
    options: Mapping[str, str]
    if_exists: IfExists
    join: Callable[[Sink], Sink] | None
    sound_from: int | None

    def encoding(self, container: str, protocol: str | None) -> Encoding:
        from ...io.video.encoding import Encoding

        codec = self.codec or ("libvpx-vp9" if container == "webm" else "libx264")
        return Encoding(container, codec, self.options, protocol=protocol, sound_from=self.sound_from)

    def forwarder(self) -> Callable[[FrameInfo], object]:
        from ...io.video.frame_sound import forwarder

        return forwarder(self.sound_from)

    def joined(self, sink: Sink) -> Sink:
        return sink if self.join is None else self.join(sink)


def _to_server(server: Location, settings: _Settings) -> Write:
    def open_sink() -> Sink:
        from ...io.video.rtsp_output import RtspSink

        return settings.joined(RtspSink(server, settings.encoding("nut", "rtsp")))

    return Write(open_sink, per_source="{source}" in server.target and settings.join is None, paces=True)


def _to_file(file: Path, settings: _Settings) -> Write:
    is_playlist, pattern = file.suffix.lower() == ".m3u8", PathPattern(file)
    container = "mpegts" if is_playlist else container_of(file)

    def open_sink(output: OutputFile | None = None) -> Sink:
        from ...io.video.hls_output import HlsWriter, HlsWriters
        from ...io.video.writer import VideoWriter, VideoWriters

        encoding, if_exists = settings.encoding(container, "hls" if is_playlist else None), settings.if_exists
        sink: Sink
        if output is None:
            sink = (
                HlsWriters(pattern, encoding, if_exists) if is_playlist else VideoWriters(pattern, encoding)
            )
        elif is_playlist:
            sink = HlsWriter(output, encoding, replaces=if_exists == "replace")
        else:
            sink = VideoWriter(output, encoding)
        return settings.joined(sink)

    if pattern.fields:
        return Write(open_sink, per_source=settings.join is None, folder=pattern.folder)
    return Write(open_sink, file, if_exists=settings.if_exists)


@node
def write_video(
    s: Stream,
    path: PathLike,
    *,
    audio: bool = True,
    codec: str | None = None,
    options: Mapping[str, object] | None = None,
    if_exists: Literal["keep", "replace", "error"] = "keep",
) -> Node:
    """Creates a sink that encodes images as 8-bit video, using their timestamps.

    `path` is one of these:

    - A file. With several sources, the path must contain `{source}`, unless `mosaic` has combined them.
    - An HLS playlist (`.m3u8`), which can be played while it is being written. For a live source, the playlist keeps
      only the last few seconds.
    - The address of an RTSP server. If the server is unavailable or frozen, the sink retries indefinitely. Frames are
      dropped and counted meanwhile, so the graph is never held back. Sources that are not live are read at playback
      speed.

    The other arguments are:

    - `audio` includes the audio of a `video` source, and keeps it synchronised however many frames are dropped or
      skipped. The audio is copied if the output supports its codec, and is otherwise converted.
    - `codec` is the name of an FFmpeg encoder. The default is H.264, or VP9 for `.webm`.
    - `options` are passed to the encoder. An unknown option or a rejected value raises an error when the run starts.
    - `if_exists` is the same as for `write_jsonl`, except that you cannot append to a video. It does not apply if the
      path contains a field such as `{source}`. A number is then added to a name that is taken, as for `write_clips`.

    The first frame sets the video's size and pixel aspect ratio, and later frames are scaled to that size. An odd width
    or height is stored as 4:4:4, which some players cannot show. Pauses are kept, but a stray timestamp or a change of
    the clock does not leave a jump in the file. A video that was cut with `start` or `end` is written starting at time
    zero.

    See [Write results, videos and images](outputs.md) and [Stream video over HLS or RTSP](streaming.md) for details.
    """
    check.choice("if_exists", if_exists, ("keep", "replace", "error"))
    check.choice("audio", audio, (True, False))
    if not isinstance(codec, str | None):
        raise GraphError(f'codec={brief(codec)} is not valid; use the name of an encoder, such as "libx264"')
    planes = compute(
        _for_encoder, raw_image(s, types("uint8", "uint16")), gives=array_of(np.uint8), device=None
    )
    streams, join = as_one_video(s, planes) or ([planes], None)
    sound_from = _position_in_sync(s) if audio and join is None else None
    settings = _Settings(codec, check.ffmpeg_options(options), if_exists, join, sound_from)
    if (server := _server_of(path)) is not None:
        write, shown = _to_server(server, settings), server.shown
    else:
        file = check.file_path(path)
        write, shown = _to_file(file, settings), str(file)
    if not write.per_source and join is None:
        _check_sharing(s, shown)
    return add_node(replace(write, reads_sound=sound_from is not None, forwarder=settings.forwarder), streams)
