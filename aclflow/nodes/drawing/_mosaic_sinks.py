"""The sinks that give an encoder the pictures of a mosaic, as one source with a steady rate."""

from __future__ import annotations

import time
from dataclasses import replace

from ...graph.formats import video_matrix
from ...graph.protocols import Sink
from ...graph.records import Array
from ...graph.spec import image_spec
from ...graph.values import Datum, FrameInfo
from ._grid import Grid
from ._mosaic_clock import LONGEST_GAP, MosaicClock

_NAME = "mosaic"
_LONGEST_CALL, _REST = (
    0.25,
    0.25,
)  # for a live mosaic: seconds, and the share of them that is then left to the tiles


class _SteadySink(Sink):
    """Passes pictures to `sink`, each at the time of its tick."""

    def __init__(self, sink: Sink, fps: float) -> None:
        self._sink, self._fps = sink, fps

    def _pass(self, tick: int, planes: Datum, is_live: bool) -> None:
        self._sink.write(
            FrameInfo(_NAME, tick, tick / self._fps, None, 0, False, inputs=[planes], live=is_live)
        )

    def save(self) -> None:
        self._sink.save()

    def finish(self) -> None:
        self._sink.finish()

    def interrupt(self, seconds: float) -> None:
        self._sink.interrupt(seconds)

    def close(self) -> None:
        self._sink.close()

    @property
    def dropped(self) -> int:
        return self._sink.dropped


def _for_encoder(picture: Array) -> Datum:
    import av  # Importing it loads FFmpeg.

    height, width, _ = picture.shape
    spec = replace(image_spec(height, width, "i420"), matrix=video_matrix(height))
    matrix = "ITU709" if spec.matrix == "bt709" else "ITU601"
    frame = av.VideoFrame.from_numpy_buffer(picture, "rgb24")
    planes = frame.reformat(format="yuv420p", dst_colorspace=matrix, dst_color_range="MPEG", threads=1)
    return Datum(planes.to_ndarray(), spec)


class ComposingSink(_SteadySink):
    """Takes each source's tiles, and puts the mosaic together itself.

    So the tiles may come from several processes, and a live mosaic goes on even when no source does.
    """

    def __init__(self, sink: Sink, fps: float, clock: MosaicClock, grid: Grid) -> None:
        super().__init__(sink, fps)
        self._clock, self._grid, self._rested_at = clock, grid, 0.0

    def write(self, frame: FrameInfo, /, *values: Array) -> None:
        self._clock.add(frame, values[0].copy())
        self._catch_up()

    def _catch_up(self, *, is_final: bool = False) -> None:
        clock, began = self._clock, time.monotonic()
        if began < self._rested_at and not is_final:
            return
        for tick, tiles in clock.due(is_final=is_final):
            self._pass(tick, _for_encoder(self._grid.draw(tiles)), clock.is_live)
            # An encoder that cannot keep up with the clock must still leave time for new tiles.
            if clock.is_live and (spent := time.monotonic() - began) > _LONGEST_CALL:
                self._rested_at = time.monotonic() + _REST * spent
                return

    def end_source(self, source: str) -> None:
        self._clock.end(source)
        self._catch_up()

    def save(self) -> None:
        self._catch_up()
        super().save()

    def finish(self) -> None:
        self._catch_up(is_final=True)
        super().finish()


class RepeatingSink(_SteadySink):
    """Takes finished pictures with their ticks. It repeats one for the ticks that have none, and drops late ones.

    Each picture travels with the frame of some source, so one may overtake another.
    """

    def __init__(self, sink: Sink, fps: float) -> None:
        super().__init__(sink, fps)
        self._last: tuple[int, Datum] | None = None

    def write(self, frame: FrameInfo, /, *values: int) -> None:
        planes, tick = frame.inputs[0], values[1]
        assert planes is not None
        last_tick, last_planes = self._last or (-1, planes)
        if tick <= last_tick:
            return
        if tick - last_tick <= self._fps * (1 if frame.live else LONGEST_GAP):
            for missed in range(last_tick + 1, tick):
                self._pass(missed, last_planes, frame.live)
        self._pass(tick, planes, frame.live)
        self._last = tick, Datum(planes.data.copy(), planes.spec)
