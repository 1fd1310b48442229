"""Networks as plain data: layers applied to symbols. Shapes are those of one frame, whatever is batched."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from ..graph.limits import check_size, count_folded
from ..graph.records import Array, DType
from .intervals import Interval
from .routine import Launch, Target

T = TypeVar("T")
Shape: TypeAlias = tuple[int, ...]
_serials = itertools.count()


@dataclass(eq=False, repr=False)
class Symbol:
    """A tensor of a network: a constant if it has a `value`, an input if no `step` makes it."""

    shape: Shape
    dtype: DType
    value: Array | None = None
    step: Application | None = None
    derived: dict[Hashable, object] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def derive(self, key: Hashable, transform: Callable[[Array], Array]) -> Symbol:
        """A constant made from this one, once for each `key`, so that all plans share its upload."""
        assert self.value is not None
        if not isinstance(made := self.derived.get(key), Symbol):
            made = self.derived[key] = constant(transform(self.value))
        return made

    def __repr__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


def constant(value: npt.ArrayLike, dtype: npt.DTypeLike | None = None) -> Symbol:
    array = np.asarray(value, dtype)
    count_folded(array.nbytes)
    return Symbol(array.shape, array.dtype, array)


def identity(fixed: Symbol) -> Hashable:
    """Small constants are made anew for each size of input, so they are told apart by their contents."""
    return fixed if fixed.size > 16 else (fixed.shape, fixed.dtype, np.asarray(fixed.value).tobytes())


def counting(count: int) -> Array:
    """The numbers from 0, if a tensor can hold so many."""
    check_size((count,), np.dtype(np.int64))
    return np.arange(count)


@dataclass(eq=False)
class Application:
    """One use of a layer."""

    layer: Layer
    inputs: tuple[Symbol, ...]
    outputs: tuple[Symbol, ...] = ()
    serial: int = field(default_factory=_serials.__next__)


def next_serial() -> int:
    return next(_serials)


class Placed(NamedTuple):
    """A symbol in a buffer: element `i` of frame `f` is at `start + f * step + i`. A constant's step is 0."""

    symbol: Symbol
    start: int
    step: int

    @property
    def shape(self) -> Shape:
        return self.symbol.shape

    @property
    def dtype(self) -> DType:
        return self.symbol.dtype


class Work(Protocol):
    """What a layer is to compute on a device: its outputs, for each of `frames` frames.

    Kernels know the operands as `in0`, `in1`, ..., `out0`, .... For each there is `NAME_type` (`float` or
    `int`), `NAME_get(frame, i)`, `NAME_set(frame, i, value)`, and `NAME_at(frame, i)`, the index into the
    buffer `NAME`. The scalar `frames` is always there.

    If it is `steady`, its rows are boxes: the source of its kernels must not depend on how many there are.
    """

    target: Target
    frames: int
    steady: bool
    inputs: Sequence[Placed]
    outputs: Sequence[Placed]

    def bind(self, name: str, weights: Symbol) -> Placed:
        """Make one more constant known to the kernels. Operands that no kernel names are not uploaded."""

    def scratch(self, name: str, shape: Shape, dtype: npt.DTypeLike) -> Placed:
        """Make room for one more tensor for each frame, which this layer's launches share."""

    def choose(self, knob: str, options: Iterable[T], *, rounds: bool = False) -> T:
        """The first of `options`, unless tuning found another faster. They are numbers, words or tuples of them.

        `rounds` says that they differ in how floats are rounded.
        """


class Layer(ABC):
    """An operator and its attributes. Subclasses are frozen dataclasses, so that equal layers fold once.

    Devices compute int64 in 32 bits. A layer runs on them only where `ranges` or `allows_saturation` proves that
    this changes nothing, so a layer that defines neither is safe. One that writes all 64 bits of its outputs says
    so with `stores_64_bits`.
    """

    stores_64_bits: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """For the plan."""
        return "".join(f" {c.lower()}" if c.isupper() else c for c in type(self).__name__).strip(" _")

    @abstractmethod
    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        """The outputs for these inputs, or a `GraphError` that says what is wrong with them."""

    @abstractmethod
    def numpy(self, *inputs: Array) -> Array | Sequence[Array]:
        """The outputs for one frame. It also folds constants, which may be empty or of 64 bits."""

    @abstractmethod
    def launches(self, work: Work) -> Sequence[Launch]: ...

    def effort(self, *inputs: Symbol) -> int:
        """About how many steps `numpy` takes, beyond writing the outputs."""
        return sum(each.size for each in inputs)

    def ranges(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> Sequence[Interval]:
        """Return the ranges of the first outputs, before they are stored in their types, for inputs in `given`."""
        return ()

    def allows_saturation(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> bool:
        """Return whether saturating the int64 inputs to 32 bits does no more than saturate the outputs."""
        return False

    def absorb(self, own: Application, reader: Application) -> tuple[Layer, Sequence[Symbol]] | None:
        """A layer, and its inputs, that gives the outputs of `reader`, the only reader of this one's."""
        return None

    def views(self, *inputs: Symbol) -> Sequence[int] | None:
        """Where each output begins within the first input, if all are runs of its elements."""
        return None

    def joins(self, *inputs: Symbol) -> bool:
        """Whether the output is the inputs' elements back to back."""
        return False

    def overwrites(self, *inputs: Symbol) -> Sequence[int]:
        """The inputs of which each element is read only to give the same element of the output."""
        return ()

    def __call__(self, *inputs: Symbol) -> Symbol:
        [output] = self.apply(*inputs)
        return output

    def apply(self, *inputs: Symbol) -> tuple[Symbol, ...]:
        """The outputs. They are constants if the inputs are."""
        described = [(tuple(map(int, shape)), np.dtype(dtype)) for shape, dtype in self.describe(*inputs)]
        for shape, dtype in described:
            check_size(shape, dtype)
        if all(0 in shape for shape, _ in described):
            return tuple(constant(np.empty(shape, dtype)) for shape, dtype in described)
        if inputs and all(each.value is not None for each in inputs):
            return self._fold(inputs, described)
        step = Application(self, inputs)
        step.outputs = tuple(Symbol(shape, dtype, step=step) for shape, dtype in described)
        return step.outputs

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        with np.errstate(all="ignore"):
            results = self.numpy(*inputs)
        return [np.asarray(each) for each in (results if isinstance(results, list | tuple) else [results])]

    def _fold(self, inputs: Sequence[Symbol], described: list[tuple[Shape, DType]]) -> tuple[Symbol, ...]:
        values = [each.value for each in inputs if each.value is not None]
        memory, key = max(inputs, key=lambda each: each.size).derived, (self, *map(identity, inputs))
        if not isinstance(folded := memory.get(key), tuple):
            count_folded(self.effort(*inputs))
            results = zip(self.evaluate(values), described, strict=True)
            with np.errstate(all="ignore"):
                folded = tuple(constant(array.reshape(shape), dtype) for array, (shape, dtype) in results)
            memory[key] = folded
        return folded


class Mover(Layer):
    """A layer whose output holds only elements of its first `sources` inputs, or of all of them if that is None."""

    sources: ClassVar[int | None] = 1

    def ranges(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> Sequence[Interval]:
        return [given[0].union(*given[1 : self.sources])]

    def allows_saturation(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> bool:
        return True
