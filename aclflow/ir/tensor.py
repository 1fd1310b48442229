"""Symbolic tensors, which a node's definition receives and returns.

A tensor consists of a few planes. A plane is either an expression of position, which the compiler may fuse into
its readers, or a part of a `Storage` that something else fills.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ..graph.bounds import Bounds, hull, narrowest, type_bounds
from ..graph.errors import GraphError
from ..graph.limits import MAX_SIDE
from ..graph.records import DType
from ..graph.spec import PlaneLayout, Spec
from .arithmetic import HALF, half_bits, half_value, saturate, working_type
from .borders import REFLECT, Border, inside
from .expr import ALONG_X, ALONG_Y, ALONG_Z, BOOL, INT, Expr, Operand, convert, make, where, wrap

# Planes, routines and states are numbered as they are made, so sorting by number puts each after its inputs.
serials = itertools.count()


@dataclass(eq=False)
class Storage:
    """One dense buffer.

    The planes in `fill` are written into it first. Then its `origin`, which is a routine, a table or a state,
    writes to it. A routine's output of one int32 may have a `check`. If the routine runs, each frame's value is
    brought to the host, and unless that is 0 the frame fails with the error that `check` returns for it.
    """

    spec: Spec
    origin: object = None
    fill: tuple[Plane, ...] = ()
    check: Callable[[int], GraphError] | None = None


class View(NamedTuple):
    """A buffer together with the description under which it is read."""

    storage: Storage
    spec: Spec


class Domain(NamedTuple):
    """The grid on which a plane is defined."""

    depth: int
    height: int
    width: int


class PlaneRead(NamedTuple):
    """The payload of an expression that reads a plane.

    A `tap` reads at the offset (`dy`, `dx`) from the position being computed. A `load` reads at the y and x that
    are its operands.
    """

    plane: Plane
    channel: int
    dy: int = 0
    dx: int = 0
    border: Border = REFLECT


@dataclass(eq=False)
class Plane:
    """A grid of pixels with interleaved channels.

    `exprs` defines the stored value of each channel. It is empty for a plane that exists only in memory.
    """

    domain: Domain
    channels: int
    dtype: DType
    exprs: tuple[Expr, ...] = ()
    storage: Storage | None = None
    offset: int = 0
    serial: int = field(default_factory=serials.__next__)

    @property
    def element(self) -> DType:
        """The type in which samples are stored. float16 is stored and moved as its bits."""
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
    """Returns `value` as it is stored in `dtype`: saturated, or as the bits of a float16."""
    return half_bits(value) if dtype == HALF else saturate(value, dtype)


class Channel(NamedTuple):
    """One channel of a plane. Its methods return expressions for its values, decoded from their stored form."""

    plane: Plane
    number: int

    def _decode(self, stored: Expr) -> Expr:
        return half_value(stored) if self.plane.dtype == HALF else stored

    @property
    def here(self) -> Expr:
        """The value at the position being computed, in a plane of the same size."""
        return self.near(0, 0)

    def near(self, dy: int, dx: int, border: Border = REFLECT) -> Expr:
        """Returns the value `dy` rows and `dx` columns away from the position being computed."""
        return self._decode(self.plane.tap(self.number, dy, dx, border))

    def at(self, y: Operand, x: Operand) -> Expr:
        """Returns the value at any position, which must be inside the plane."""
        return self._decode(self.plane.load(self.number, convert(y, INT), convert(x, INT)))

    def sample(self, y: Expr, x: Expr, border: Border, reach: tuple[int, int] = (MAX_SIDE, MAX_SIDE)) -> Expr:
        """Returns the value at a position up to `reach` rows and columns outside the plane."""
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
    """Returns a plane of `values` saturated to `dtype`, which by default is the narrowest that loses nothing."""
    exprs = [convert(value, INT) if wrap(value).dtype == BOOL else wrap(value) for value in values]
    if dtype is None:
        floats = [expr.dtype for expr in exprs if expr.is_float]
        dtype = max(floats) if floats else narrowest(hull(*(expr.bounds for expr in exprs)))
    return Plane(domain, len(exprs), dtype, tuple(encode(expr, dtype) for expr in exprs))


def _domain(layout: PlaneLayout) -> Domain:
    return Domain(layout.depth, layout.height, layout.width)


@dataclass(eq=False)
class Tensor:
    """A symbolic array: a description, and the planes that define its values.

    `derived` caches tensors that were made from this one, so that several readers share one conversion.
    """

    spec: Spec
    planes: tuple[Plane, ...]
    storage: Storage | None = None
    derived: dict[Hashable, Tensor] = field(default_factory=dict)

    @property
    def channels(self) -> list[Channel]:
        """Every channel of every plane, in the order of memory."""
        return [channel for plane in self.planes for channel in plane]

    def dense(self) -> Storage:
        """Returns a buffer that holds this tensor, and assigns one if there is none yet."""
        if self.storage is None:
            self.storage = self._fill_storage(claim=True)
        return self.storage

    def copy_to_storage(self) -> Storage:
        """Returns a buffer with a copy of this tensor. Nothing else reads it, so it may be modified."""
        return self._fill_storage(claim=False)

    def _fill_storage(self, *, claim: bool) -> Storage:
        storage = Storage(self.spec)
        for plane, layout in zip(self.planes, self.spec.layouts, strict=True):
            placed = plane if claim and plane.storage is None else plane.copy()
            placed.storage, placed.offset = storage, layout.offset
            storage.fill += (placed,)
        return storage

    def viewed(self, spec: Spec) -> Tensor:
        """Returns the first bytes of this tensor, reinterpreted as `spec`."""
        if spec.layouts == self.spec.layouts and spec.element == self.spec.element:
            return Tensor(spec, self.planes, self.storage)
        view = stored(self.dense(), spec)
        return view if spec.nbytes == self.spec.nbytes else Tensor(spec, view.planes)


def stored(storage: Storage, spec: Spec | None = None) -> Tensor:
    """Returns the tensor that is held in `storage`."""
    spec = spec or storage.spec
    planes = (Plane(_domain(at), at.channels, spec.element, (), storage, at.offset) for at in spec.layouts)
    return Tensor(spec, tuple(planes), storage)


def blank(spec: Spec) -> Tensor:
    """Returns a tensor with this description and unknown contents."""
    return stored(Storage(spec))


def computed(spec: Spec, values: Sequence[Operand]) -> Tensor:
    """Returns a tensor of `spec` whose channels are the expressions `values`, rounded and saturated to its type."""
    if spec.dtype == BOOL:
        values = [convert(value, BOOL) for value in values]
    remaining = iter(values)
    planes = (
        computed_plane(_domain(layout), itertools.islice(remaining, layout.channels), spec.element)
        for layout in spec.layouts
    )
    return Tensor(spec, tuple(planes))


def per_channel(source: Tensor, value: Callable[[Channel], Operand], spec: Spec | None = None) -> Tensor:
    """Returns a tensor whose channels are `value(channel)` for each channel of `source`.

    `spec` describes the result, and defaults to the `Spec` of `source`. Values are rounded and saturated to its type.
    """
    return computed(spec or source.spec, [value(channel) for channel in source.channels])


def constant_tensor(spec: Spec, value: Operand = 0) -> Tensor:
    """Returns a tensor of `spec` in which every element is `value`."""
    return computed(spec, [value] * sum(layout.channels for layout in spec.layouts))
