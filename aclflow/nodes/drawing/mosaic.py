"""The node that shows several cameras or streams side by side."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ...graph.errors import GraphError, brief
from ...graph.formats import Coding
from ...graph.joins import Merge, SourceNames, source_of
from ...graph.operations import Control, Read
from ...graph.protocols import Sink
from ...graph.records import Array
from ...graph.spec import image_spec
from ...graph.stream import Node, Stream
from ...graph.values import Datum, FrameInfo
from ...ir.tensor import Tensor, per_channel
from ..algorithms.colour import to_coding
from ..build import checks as check
from ..build.checks import PathLike
from ..build.construction import add_node, array_of, compute, node, output
from ..build.joined_video import OneVideo, SourceJoiner
from ..build.operands import raw_image
from ..geometry.resize import resized
from ..sources.merging import merge
from ._fonts import checked_font
from ._grid import Grid, GridLayout, Tile, fitted_size
from ._mosaic_clock import MosaicClock
from ._mosaic_sinks import ComposingSink, RepeatingSink

_MAX_SIDE, _MAX_COLUMNS, _MAX_FPS = 8192, 256, 240
_USUAL_COUNT = 4  # the tiles that a merge is expected to have if it starts with no sources


def _tile_stream(s: Stream, room: tuple[int, int], device: str | None) -> Stream:
    """Returns the pictures of `s` as 8-bit RGB, scaled to fit `room` in the proportions in which they are shown."""

    def define(picture: Tensor) -> Tensor:
        spec = picture.spec
        if spec.dtype not in (np.uint8, np.uint16):
            picture = per_channel(picture, lambda channel: channel.here, spec.typed(np.uint8))
        size = fitted_size(spec.height, spec.width * float(spec.aspect), room)
        shrinks = size[0] <= spec.height and size[1] <= spec.width
        return resized(to_coding(picture, Coding("rgb", 8)), *size, "area" if shrinks else "bilinear")

    return compute(define, raw_image(s), gives=array_of(np.uint8), device=device)


def _picture_of(canvas: Array) -> Datum:
    return Datum(canvas.copy(), image_spec(len(canvas), canvas.shape[1], "rgb"))


@dataclass(frozen=True)
class _Cameras(SourceJoiner):
    """The settings of a mosaic of sources. Calling it makes the step that a run takes for every frame."""

    layout: GridLayout
    names: Sequence[str]
    fps: float
    timeout: float

    def _clock(self, *, waits: bool) -> MosaicClock:
        return MosaicClock(self.names, self.fps, self.timeout, waits=waits)

    def _composing(self, sink: Sink) -> Sink:
        """Returns a sink that takes the tiles, and gives `sink` the pictures."""
        return ComposingSink(sink, self.fps, self._clock(waits=True), Grid(self.layout))

    def one_video(self, node: Node, s: Stream, planes: Stream) -> OneVideo:
        made = output(node, may_skip=True)
        if s._port.node.operation is _PICTURE and s._gates == made._gates:
            return OneVideo(node.streams, self._composing)
        return OneVideo([planes, output(add_node(_TICK, [made]))], partial(RepeatingSink, fps=self.fps))

    def __call__(self) -> _CamerasStep:
        return _CamerasStep(self._clock(waits=False), Grid(self.layout))


@dataclass(frozen=True)
class _CamerasStep:
    clock: MosaicClock
    grid: Grid

    def __call__(self, frame: FrameInfo, tile: Datum) -> Datum | None:
        """Returns the tick and the picture, if one is due."""
        self.clock.add(frame, tile.data.copy())
        for tick, tiles in self.clock.due():
            return Datum((tick, _picture_of(self.grid.draw(tiles))))
        return None

    def end_source(self, source: str) -> None:
        self.clock.end(source)


_PICTURE = Control(lambda: lambda _, made: made.data[1])
_TICK = Control(lambda: lambda _, made: Datum(made.data[0]))


def _member_names(s: Stream) -> list[str]:
    """Returns the names that the frames of a merge's first sources will have."""
    merged, shown = s._origin.operation, SourceNames()
    members = merged.members if isinstance(merged, Merge) else {}
    return [
        shown.add(name, members) for name, each in members.items() if not source_of(each[0]._origin).spawns
    ]


def _of_cameras(s: Stream, layout: GridLayout, fps: float, timeout: float, device: str | None) -> Stream:
    names = _member_names(s)
    count = len(names) or (_USUAL_COUNT if isinstance(s._origin.operation, Merge) else 1)
    tiles = _tile_stream(s, layout.tile_size(count), device)
    made = add_node(Control(_Cameras(layout, names, fps, timeout), is_shared=True), [tiles])
    return output(add_node(_PICTURE, [output(made, may_skip=True)]), array_of(np.uint8))


def _of_streams(
    named: Sequence[tuple[str, Stream]], layout: GridLayout, timeout: float, device: str | None
) -> Stream:
    names = [name for name, _ in named]

    def start() -> Callable[..., Datum]:
        grid, held = Grid(layout), dict[int, tuple[Array | None, float]]()

        def step(frame: FrameInfo, *given: Datum | None) -> Datum:
            tiles = []
            for place, (name, tile) in enumerate(zip(names, given, strict=True)):
                if tile is not None or place not in held:
                    held[place] = None if tile is None else tile.data.copy(), frame.time
                picture, shown_at = held[place]
                tiles.append(Tile(name, picture, frame.time - shown_at > timeout))
            return _picture_of(grid.draw(tiles))

        return step

    tiles = [_tile_stream(s, layout.tile_size(len(named)), device) for _, s in named]
    return output(add_node(Control(start), tiles, follows=[]), array_of(np.uint8))


def _named(pictures: Any) -> list[tuple[str, Stream]]:
    if not (isinstance(pictures, Mapping | list | tuple) and pictures):
        raise GraphError(
            f"it takes the stream of a merge, or a dict or a list of streams, not {brief(pictures)}"
        )
    named = list(pictures.items()) if isinstance(pictures, Mapping) else [("", each) for each in pictures]
    return [(str(name), check.stream(each, "each picture")) for name, each in named]


@node
def mosaic(
    pictures: Stream | Mapping[str, Stream] | Sequence[Stream],
    *,
    width: int = 1280,
    height: int = 720,
    columns: int | None = None,
    fps: float = 25,
    timeout: float = 2,
    names: bool = True,
    font: PathLike | None = None,
    device: str | None = None,
) -> Stream:
    """Combines several cameras or streams into one RGB image, as a grid of named tiles.

    - `width` and `height` are the size of the whole mosaic, and must be even. Each tile keeps its aspect ratio.
    - `columns` is the number of columns. By default the grid is roughly square.
    - `timeout` is the number of seconds without a new image after which a tile is dimmed and marked "no signal". The
      tile still shows its last image.
    - `names=False` leaves out the names. `font` is the same as for `draw_text`.

    **Several cameras.** If `pictures` is one stream from a `merge`, the mosaic has a tile for each source. A dict or a
    list of separate sources is merged first. The mosaic is produced `fps` times per second, on a frame of whichever
    source arrives at that time. It is skipped on the other frames, so no source delays the rest. A newly added source
    takes the tile of one that has ended or was removed, or else the grid grows.

    `write_video` writes such a mosaic to one file or address at exactly `fps`, unless the encoder falls a second behind
    live cameras. If you pass it the mosaic directly, it keeps writing even while every camera is silent, and it works
    with `processes=` and on a cluster. It then also keeps video files synchronised by their timestamps, using up to 128
    MiB for waiting tiles. Any other use of the mosaic is rejected unless all the sources are in one process.

    **Several streams of one source.** If `pictures` is a dict or a list of streams from one source or from a `sync`,
    the mosaic has a tile for each stream, and is produced on every frame. The tile of a skipped stream shows its last
    image.

    Accuracy: each tile is as accurate as `resize`, with the `area` method if it shrinks. The tiles are assembled on the
    host.
    """
    sides = [check.fixed(name, side, 2, _MAX_SIDE) for name, side in (("width", width), ("height", height))]
    if sides[0] % 2 or sides[1] % 2:
        raise GraphError(f"a mosaic of {width}x{height} is not valid; use an even width and height")
    columns = None if columns is None else check.fixed("columns", columns, 1, _MAX_COLUMNS)
    fps, timeout = check.positive("fps", fps), check.positive("timeout", timeout)
    check.number("fps", fps, 0, _MAX_FPS)
    layout = GridLayout(sides[0], sides[1], columns, checked_font(font), names)
    if isinstance(pictures, Stream):
        return _of_cameras(pictures, layout, fps, timeout, device)
    named = _named(pictures)
    origins = {s._origin for _, s in named}
    if len(origins) > 1 and all(isinstance(each.operation, Read) for each in origins):
        layout = replace(layout, has_names=names and isinstance(pictures, Mapping))
        merged = merge({name or str(place): s for place, (name, s) in enumerate(named, 1)})
        return _of_cameras(merged, layout, fps, timeout, device)
    return _of_streams(named, layout, timeout, device)
