"""Symbolic tensors: what a node's definition receives and returns.

A tensor is a few planes. A plane is either an expression of position, which the compiler may fuse
into its readers, or lies in a `Storage` that something else fills.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..graph.bounds import Bounds, hull, narrowest, type_bounds
from ..graph.limits import MAX_SIDE
from ..graph.records import DType
from ..graph.spec import PlaneLayout, Spec
from .arithmetic import HALF, half_bits, half_value, saturate, working_type
from .borders import REFLECT, Border, inside
from .expr import ALONG_X, ALONG_Y, ALONG_Z, BOOL, INT, Expr, Operand, convert, make, where, wrap

# Things are numbered as they are made, which puts everything after what it reads.
serials = itertools.count()


@dataclass(eq=False)
class Storage:
    """One dense buffer. `fill` is written into it first, then `origin` (a routine, table or state) acts."""

    spec: Spec
    origin: object = None
    fill: tuple[Plane, ...] = ()


class View(NamedTuple):
    """A buffer, read as `spec`."""

    storage: Storage
    spec: Spec


class Domain(NamedTuple):
    depth: int
    height: int
    width: int


class PlaneRead(NamedTuple):
    """The payload of a `tap` (an offset from here) or a `load` (whose operands are y and x)."""

    plane: Plane
    channel: int
    dy: int = 0
    dx: int = 0
    border: Border = REFLECT


@dataclass(eq=False)
class Plane:
    """Interleaved channels on a grid. `exprs` gives their stored values, unless they are only in memory."""

    domain: Domain
    channels: int
    dtype: DType
    exprs: tuple[Expr, ...] = ()
    storage: Storage | None = None
    offset: int = 0
    serial: int = field(default_factory=serials.__next__)

    @property
    def element(self) -> DType:
        """float16 is stored and moved as its bits."""
        return np.dtype(np.uint16) if self.dtype == HALF else self.dtype

    def bounds(self, channel: int) -> Bounds:
        return self.exprs[channel].bounds if self.exprs else type_bounds(self.element)

    def load(self, channel: int, y: Expr, x: Expr) -> Expr:
        along = ALONG_Z if self.domain.depth > 1 else 0
        return make(
            "load", (y, x), working_type(self.element), self.bounds(channel), PlaneRead(self, channel), along
        )

    def tap(self, channel: int, dy: int = 0, dx: int = 0, border: Border = REFLECT) -> Expr:
        read = PlaneRead(self, channel, dy, dx, border if dy or dx else REFLECT)
        bounds = self.bounds(channel)
        if read.border.values:
            bounds = hull(bounds, read.border.values[channel].bounds)
        return make("tap", (), working_type(self.element), bounds, read, ALONG_X | ALONG_Y | ALONG_Z)

    def copy(self) -> Plane:
        return Plane(self.domain, self.channels, self.dtype, tuple(map(self.tap, range(self.channels))))

    def __iter__(self) -> Iterator[Channel]:
        return (Channel(self, number) for number in range(self.channels))


def encode(value: Operand, dtype: DType) -> Expr:
    """`value` as it is stored in `dtype`."""
    return half_bits(value) if dtype == HALF else saturate(value, dtype)


class Channel(NamedTuple):
    """One channel of a plane, read as values."""

    plane: Plane
    number: int

    def _decode(self, stored: Expr) -> Expr:
        return half_value(stored) if self.plane.dtype == HALF else stored

    @property
    def here(self) -> Expr:
        """The value at the position being computed, in a plane of the same size."""
        return self.near(0, 0)

    def near(self, dy: int, dx: int, border: Border = REFLECT) -> Expr:
        return self._decode(self.plane.tap(self.number, dy, dx, border))

    def at(self, y: Operand, x: Operand) -> Expr:
        """The value at any position, which must be inside the plane."""
        return self._decode(self.plane.load(self.number, convert(y, INT), convert(x, INT)))

    def sample(self, y: Expr, x: Expr, border: Border, reach: tuple[int, int] = (MAX_SIDE, MAX_SIDE)) -> Expr:
        """The value at a position up to `reach` rows and columns outside the plane."""
        return self._decode(load_with_border(self.plane, self.number, y, x, border, reach))


def load_with_border(
    plane: Plane, channel: int, y: Expr, x: Expr, border: Border, reach: tuple[int, int]
) -> Expr:
    _, height, width = plane.domain
    value = plane.load(channel, border.fold(y, height, reach[0]), border.fold(x, width, reach[1]))
    if border.mode != "constant":
        return value
    within = (inside(y, height) if reach[0] else wrap(True)) & (inside(x, width) if reach[1] else True)
    return where(within, value, border.values[channel])


def computed_plane(domain: Domain, values: Iterable[Operand], dtype: DType | None = None) -> Plane:
    """A plane of `values` saturated to `dtype`, which by default is the narrowest that loses nothing."""
    exprs = [convert(value, INT) if wrap(value).dtype == BOOL else wrap(value) for value in values]
    if dtype is None:
        floats = [expr.dtype for expr in exprs if expr.is_float]
        dtype = max(floats) if floats else narrowest(hull(*(expr.bounds for expr in exprs)))
    return Plane(domain, len(exprs), dtype, tuple(encode(expr, dtype) for expr in exprs))


def _domain(layout: PlaneLayout) -> Domain:
    return Domain(layout.depth, layout.height, layout.width)


@dataclass(eq=False)
class Tensor:
    """`derived` remembers tensors made from this one, so that several readers share a conversion."""

    spec: Spec
    planes: tuple[Plane, ...]
    storage: Storage | None = None
    derived: dict[Hashable, Tensor] = field(default_factory=dict)

    @property
    def channels(self) -> list[Channel]:
        """Every channel of every plane, in the order of memory."""
        return [channel for plane in self.planes for channel in plane]

    def dense(self) -> Storage:
        """A buffer that holds this tensor."""
        if self.storage is None:
            self.storage = self._fill_storage(claim=True)
        return self.storage

    def copy_to_storage(self) -> Storage:
        """A buffer of this tensor that nothing else reads, and that may therefore be changed."""
        return self._fill_storage(claim=False)

    def _fill_storage(self, *, claim: bool) -> Storage:
        storage = Storage(self.spec)
        for plane, layout in zip(self.planes, self.spec.layouts, strict=True):
            placed = plane if claim and plane.storage is None else plane.copy()
            placed.storage, placed.offset = storage, layout.offset
            storage.fill += (placed,)
        return storage

    def viewed(self, spec: Spec) -> Tensor:
        """The first bytes of this tensor, read as `spec`."""
        if spec.layouts == self.spec.layouts and spec.element == self.spec.element:
            return Tensor(spec, self.planes, self.storage)
        view = stored(self.dense(), spec)
        return view if spec.nbytes == self.spec.nbytes else Tensor(spec, view.planes)


def stored(storage: Storage, spec: Spec | None = None) -> Tensor:
    """The tensor that lies in `storage`."""
    spec = spec or storage.spec
    planes = (Plane(_domain(at), at.channels, spec.element, (), storage, at.offset) for at in spec.layouts)
    return Tensor(spec, tuple(planes), storage)


def blank(spec: Spec) -> Tensor:
    """A tensor of which nothing is known but its description."""
    return stored(Storage(spec))


def computed(spec: Spec, values: Sequence[Operand]) -> Tensor:
    """The tensor whose channels, in the order of memory, are `values` saturated to its type."""
    if spec.dtype == BOOL:
        values = [convert(value, BOOL) for value in values]
    remaining = iter(values)
    planes = (
        computed_plane(_domain(layout), itertools.islice(remaining, layout.channels), spec.element)
        for layout in spec.layouts
    )
    return Tensor(spec, tuple(planes))


def per_channel(source: Tensor, value: Callable[[Channel], Operand], spec: Spec | None = None) -> Tensor:
    """A tensor like `source`, or like `spec`, with `value` applied to each channel."""
    return computed(spec or source.spec, [value(channel) for channel in source.channels])


def constant_tensor(spec: Spec, value: Operand = 0) -> Tensor:
    return computed(spec, [value] * sum(layout.channels for layout in spec.layouts))
