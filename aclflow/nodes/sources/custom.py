"""The node that reads a user's own `Source`."""

from __future__ import annotations

from collections.abc import AsyncIterable, Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from ...graph.errors import GraphError, SourceError, brief
from ...graph.joins import MAX_NAME
from ...graph.operations import Read
from ...graph.protocols import Source
from ...graph.stream import Stream
from ...graph.values import Capture, Item
from ..build import checks as check
from ..build.coding import check_coding
from ..build.construction import array_of, node, output
from .arrays import _source

_MAX_OUTPUTS = 256


class _UserSource(Source):
    """Turns what a user's source yields into `Capture`s. `names` are those of its outputs, if it has several."""

    def __init__(
        self, factory: Callable[[], Any], names: list[str] | None, coding: str | None, copy: bool
    ) -> None:
        self._source, self._names, self._coding, self._copy = factory(), names, coding, copy
        if not callable(getattr(self._source, "read", None)):
            raise SourceError(
                f"its factory gave {brief(self._source)}, which has no method read(context); "
                "for an iterable of arrays, use n.frames"
            )

    def read(self, context: Any) -> Iterator[Capture]:
        items = self._source.read(context)
        iterator = context.iterate(items) if isinstance(items, AsyncIterable) else iter(items)
        with ExitStack() as stack:
            if close := getattr(iterator, "close", None):
                stack.callback(close)
            # Unlike a loop, `map` keeps no frame alive while the next one is awaited.
            yield from map(partial(self._capture, context), iterator)

    def _capture(self, context: Any, given: object) -> Capture:
        item = given if isinstance(given, Item) else Item(given)
        if self._names is None:
            values = {"": item.array}
        elif isinstance(item.array, tuple | list) and len(item.array) == len(self._names):
            values = {
                name: each for name, each in zip(self._names, item.array, strict=True) if each is not None
            }
        else:
            count = len(self._names)
            raise SourceError(
                f"with outputs={count}, each frame must be a tuple of {count}, not {brief(item.array)}"
            )
        adopted = {name: context.adopt(each, self._coding, copy=self._copy) for name, each in values.items()}
        return Capture(adopted, item.time, item.tag, discontinuity=item.discontinuity)

    def close(self) -> None:
        if close := getattr(self._source, "close", None):
            close()


@node
def read(
    factory: Callable[[], Source],
    format: str | None = None,
    *,
    name: str = "read",
    outputs: int | None = None,
    bits: int | None = None,
    matrix: str | None = None,
    full_range: bool | None = None,
    copy: bool = True,
    fps: float = 30,
    live: bool = False,
    max_age: float | None = None,
    pace: bool = False,
) -> Any:
    """Reads frames from your own [`Source`](extending.md#write-a-source). `factory` is called to make one for each run.

    Unlike an iterable, a source can be interrupted when the run ends, and can report its state.

    `name` becomes `Frame.source`, unless a `merge` gives the source another name. With `outputs=2`, the source yields a
    pair of values for each frame, and `read` returns two streams. A value of None in the pair is skipped. The other
    arguments are the same as for `frames`.
    """
    if not callable(factory):
        raise GraphError(
            f"it takes a class or a function that makes a source for each run, not {brief(factory)}"
        )
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME:
        raise GraphError(f"{brief(name)} cannot name a source; use text of 1 to {MAX_NAME} characters")
    coding = check_coding(format, bits, matrix, full_range).text()
    names = (
        None if outputs is None else list(map(str, range(check.fixed("outputs", outputs, 1, _MAX_OUTPUTS))))
    )
    make, known = partial(_UserSource, factory, names, coding, copy), None if coding is None else array_of()
    first: Stream = _source(Read(make, name, live, max_age, fps, pace, outputs=names or [""]), known)
    if names is None:
        return first
    return tuple(output(first._origin, known, number, may_skip=True) for number in range(len(names)))
