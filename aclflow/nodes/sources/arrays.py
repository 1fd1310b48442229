"""Sources of arrays: from an iterable, from the caller of `apply` and `submit`, and from a generated scene."""

from __future__ import annotations

import inspect
import itertools
import os
from collections.abc import AsyncIterable, AsyncIterator, Callable, Generator, Iterable, Iterator, Sized
from typing import Any

import numpy as np

from ...graph.errors import GraphError, SourceError, brief
from ...graph.operations import Input, Read
from ...graph.protocols import GeneratorSource, ReadContext
from ...graph.records import from_foreign
from ...graph.spec import image_spec
from ...graph.stream import Known, Stream
from ...graph.values import Capture, Datum, Item
from ...ir.tensor import Tensor
from ..algorithms.colour import to_format
from ..build import checks as check
from ..build.coding import check_coding
from ..build.construction import add_node, array_of, compute, known_from, like, node, output
from ._scene import Scene

Captures = Generator[Capture, None, None]
_RESERVED_INPUTS = ("device", "fuse", "strict", "memory_limit", "tune", "tuning_file")


def _source(source: Read, known: Known | None = None) -> Stream:
    """Checks the arguments that all sources share, creates the node, and returns its stream."""
    if source.max_age is not None:
        check.positive("max_age", source.max_age)
    check.positive("fps", source.fps)
    return output(add_node(source), known)


def _as_rgb(s: Stream) -> Stream:
    """Converts decoded video to what users see: 8-bit RGB, unless it is gray and has more than 8 bits."""

    def define(picture: Tensor) -> Tensor:
        spec = picture.spec
        if spec.format is None:  # The bands of a TIFF are not colours.
            return picture
        measured = spec.family == "gray" and spec.dtype != np.uint8
        return to_format(picture, "gray" if measured else "rgb")

    return compute(define, s, gives=like(s), device=None, name="convert")


def _check_iterable(items: object, format: str | None) -> None:
    if isinstance(items, np.ndarray):
        if items.ndim == 2 or (
            items.ndim == 3 and items.shape[2] <= 4 and (format != "gray" or items.shape[2] == 1)
        ):
            raise GraphError(
                f"it takes an iterable of images, and {brief(items)} is one image; use n.frames([image])"
            )
    elif isinstance(items, str | bytes | os.PathLike):
        raise GraphError(
            f"it takes an iterable of arrays, not {brief(items)}; for files use n.video or n.images"
        )
    elif isinstance(items, Stream) or not (isinstance(items, Iterable | AsyncIterable) or callable(items)):
        raise GraphError(f"it takes an iterable or an async iterable of arrays, not {brief(items)}")


def _capture(item: object, context: ReadContext, coding: str | None, copy: bool) -> Capture:
    if not isinstance(item, Item):
        return Capture({"": context.adopt(item, coding, copy=copy)})
    return Capture(
        {"": context.adopt(item.array, coding, copy=copy)},
        item.time,
        item.tag,
        discontinuity=item.discontinuity,
    )


@node
def frames(
    iterable_or_async: Iterable[Any] | AsyncIterable[Any] | Callable[[], Iterable[Any] | AsyncIterable[Any]],
    format: str | None = None,
    *,
    bits: int | None = None,
    matrix: str | None = None,
    full_range: bool | None = None,
    copy: bool = True,
    fps: float = 30,
    live: bool = False,
    max_age: float | None = None,
    pace: bool = False,
) -> Stream:
    """Reads arrays or `Item`s from an iterable, which may be synchronous or asynchronous.

    You can also pass a function that creates a new iterable for each run.

    - `format` is the pixel format. By default an array is gray, RGB or RGBA according to its shape. `convert` lists the
      formats.
    - `bits` is the bit depth of samples that use only the low bits of uint16.
    - `matrix` and `full_range` describe YUV, which defaults to limited-range BT.601. `convert` lists the matrices.
    - `copy=False` promises that the producer will not modify an array after yielding it. By default, the producer may
      reuse an array as soon as it is asked for the next one.
    - `fps` sets the timestamps of frames that do not have their own.
    """
    coding = check_coding(format, bits, matrix, full_range).text()
    iterable_or_async = from_foreign(iterable_or_async)
    _check_iterable(iterable_or_async, format)
    used = False

    def read(context: ReadContext) -> Captures:
        nonlocal used
        given = iterable_or_async
        items = given if isinstance(given, Iterable | AsyncIterable) else from_foreign(given())
        spent, used = used and isinstance(given, Iterator | AsyncIterator), True
        if isinstance(items, Sized):
            context.expect(len(items))
        iterator = context.iterate(items) if isinstance(items, AsyncIterable) else iter(items)
        try:
            for item in iterator:
                spent = False
                yield _capture(item, context, coding, copy)
            if spent:
                raise SourceError(
                    "an earlier run used up its iterator; pass a function that makes one, or a list"
                )
        finally:
            if inspect.isgenerator(iterator):
                iterator.close()

    in_memory = type(iterable_or_async) in (list, tuple, range, np.ndarray)
    source = Read(GeneratorSource.factory(read), "frames", live, max_age, fps, pace, never_waits=in_memory)
    return _source(source, None if coding is None else array_of())


@node
def input(
    name: str,
    format: str | None = None,
    *,
    bits: int | None = None,
    matrix: str | None = None,
    full_range: bool | None = None,
) -> Stream:
    """Returns the stream of values that you pass to `graph.apply` or `run.submit` under `name`.

    `format`, `bits`, `matrix` and `full_range` describe an image, as they do for `frames`.
    """
    if not isinstance(name, str) or not name or name in _RESERVED_INPUTS:
        raise GraphError(
            f"{brief(name)} cannot name an input; use any text but {', '.join(_RESERVED_INPUTS)}"
        )
    coding = check_coding(format, bits, matrix, full_range).text()
    return output(add_node(Input(name, coding)), None if coding is None else array_of())


@node
def pattern(
    *,
    width: int = 640,
    height: int = 360,
    count: int | None = None,
    fps: float = 30,
    live: bool = False,
    max_age: float | None = None,
    pace: bool = False,
) -> Stream:
    """Generates an RGB video of a street with traffic, which is the same on every run.

    `count` is the number of frames. Without it, the video never ends.
    """
    spec = image_spec(check.fixed("height", height), check.fixed("width", width), "rgb")
    if count is not None:
        check.fixed("count", count, 0, 1 << 62)

    def read(context: ReadContext) -> Captures:
        scene = Scene(spec.height, spec.width)
        if count is not None:
            context.expect(count)
        for index in itertools.islice(itertools.count(), count):
            scene.draw(index, picture := context.allocate(spec))
            yield Capture({"": Datum(picture, spec)})

    source = Read(GeneratorSource.factory(read), "pattern", live, max_age, fps, pace, never_waits=True)
    return _source(source, known_from(spec))
