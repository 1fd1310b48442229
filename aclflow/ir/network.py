"""The intermediate representation of networks: layers applied to symbols.

Shapes are those of one frame, however many frames are batched.
"""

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
    """A tensor of a network.

    It is a constant if it has a `value`, the output of `step` if it has one, or else an input. A constant
    `is_private` if it belongs to one use of a model, and not to the model that several graphs may share.
    """

    shape: Shape
    dtype: DType
    value: Array | None = None
    step: Application | None = None
    derived: dict[Hashable, object] = field(default_factory=dict)
    is_private: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def derive(self, key: Hashable, transform: Callable[[Array], Array]) -> Symbol:
        """Returns `transform` of this constant.

        It is computed once for each `key`, so that all plans share its upload.
        """
        assert self.value is not None
        value = self.value
        return made_once([self], key, lambda: [constant(transform(value))])[0]

    def __repr__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


def constant(value: npt.ArrayLike, dtype: npt.DTypeLike | None = None) -> Symbol:
    array = np.asarray(value, dtype)
    count_folded(array.nbytes)
    return Symbol(array.shape, array.dtype, array)


def identity(fixed: Symbol) -> Hashable:
    """Returns a cache key for a constant.

    Small constants are made anew for each size of input, so their key is their contents.
    """
    return fixed if fixed.size > 16 else (fixed.shape, fixed.dtype, np.asarray(fixed.value).tobytes())


def made_once(
    inputs: Iterable[Symbol], key: Hashable, make: Callable[[], Iterable[Symbol]]
) -> tuple[Symbol, ...]:
    """Returns the constants that `make` computes from `inputs`, and calls it only if there are none for `key` yet.

    They are kept with the largest input, or the largest private one, so that they are freed with it. Threads that
    make them at the same time all get the same ones.
    """
    keeper = max(inputs, key=lambda each: (each.is_private, each.size))
    if (found := keeper.derived.get(key)) is None:
        made = tuple(make())
        for each in made:
            each.is_private = keeper.is_private
        found = keeper.derived.setdefault(key, made)
    assert isinstance(found, tuple)
    return found


def as_arrays(results: Array | Sequence[Array]) -> list[Array]:
    """Returns what a layer's `numpy` gave as a list, with an array for each output."""
    return [np.asarray(each) for each in (results if isinstance(results, list | tuple) else [results])]


def counting(count: int) -> Array:
    """Returns `np.arange(count)`, after checking that a tensor may be that large."""
    check_size((count,), np.dtype(np.int64))
    return np.arange(count)


@dataclass(eq=False)
class Application:
    """One use of a layer in a network, with its inputs and outputs.

    `serial` orders the uses by creation. In a network that the compiler has rewritten, `origin` is the serial of the
    step that this one was made from.
    """

    layer: Layer
    inputs: tuple[Symbol, ...]
    outputs: tuple[Symbol, ...] = ()
    serial: int = field(default_factory=_serials.__next__)
    origin: int = field(init=False)

    def __post_init__(self) -> None:
        self.origin = self.serial


def next_serial() -> int:
    return next(_serials)


class Placed(NamedTuple):
    """The location of a symbol in a buffer.

    Element `i` of frame `f` is at `start + f * step + i`. A constant's step is 0.
    """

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
    """The context in which a layer makes its launches: the device, the number of frames, and the operands.

    Kernels know the operands as `in0`, `in1`, ..., `out0` and so on. For each there is `NAME_type` (`float` or
    `int`), `NAME_get(frame, i)`, `NAME_set(frame, i, value)`, and `NAME_at(frame, i)`, which is the index into the
    buffer `NAME`. The scalar `frames` is always defined. A kernel that stores float16 without `NAME_set` must call
    `flag_overflow(frame)` if `overflows(value)`.

    If `steady` is true, the rows of the tensors are boxes, and the kernels' source must not depend on their number.
    """

    target: Target
    frames: int
    steady: bool
    inputs: Sequence[Placed]
    outputs: Sequence[Placed]

    def bind(self, name: str, weights: Symbol) -> Placed:
        """Makes a further constant available to the kernels. Operands that no kernel names are not uploaded."""

    def scratch(self, name: str, shape: Shape, dtype: npt.DTypeLike) -> Placed:
        """Allocates a temporary tensor for each frame, which this layer's launches share."""

    def choose(self, knob: str, options: Iterable[T], *, rounds: bool = False) -> T:
        """Returns the first of `options`, unless tuning found another to be faster.

        Options are numbers, words or tuples of them. `rounds` says that they differ in how floats are rounded.
        """


class Layer(ABC):
    """An operator of a network, with its attributes.

    Subclasses are frozen dataclasses, so that equal layers on the same constants are folded only once.

    Devices compute int64 in 32 bits. A layer runs on them only where `ranges` or `allows_saturation` proves that
    this changes nothing, so a layer that defines neither is safe. A layer that writes all 64 bits of its outputs
    says so with `stores_64_bits`.
    """

    stores_64_bits: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """The name that plans show."""
        return "".join(f" {c.lower()}" if c.isupper() else c for c in type(self).__name__).strip(" _")

    @abstractmethod
    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        """Returns the shapes and types of the outputs, or raises a `GraphError` if the inputs are wrong."""

    @abstractmethod
    def numpy(self, *inputs: Array) -> Array | Sequence[Array]:
        """Computes the outputs for one frame. It also folds constants, which may be empty or have 64-bit types."""

    @abstractmethod
    def launches(self, work: Work) -> Sequence[Launch]: ...

    @property
    def applies_masks(self) -> bool:
        """Whether an input of minus infinity gives the same results as any huge negative number."""
        return False

    @property
    def passes_masks(self) -> bool:
        """Whether a huge input gives either a huge output, or the one that an infinite input would."""
        return False

    def without_rounding(self) -> Layer:
        """Returns the form of this layer that rounds to float16 only what it stores, where an overflow is noticed."""
        return self

    def effort(self, *inputs: Symbol) -> int:
        """Returns roughly how many operations `numpy` takes, apart from writing the outputs."""
        return sum(each.size for each in inputs)

    def ranges(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> Sequence[Interval]:
        """Returns the ranges of the first outputs, before they are stored in their types, for inputs in `given`."""
        return ()

    def allows_saturation(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> bool:
        """Returns whether saturating the int64 inputs to 32 bits does no more than saturate the outputs."""
        return False

    def absorb(self, own: Application, reader: Application) -> tuple[Layer, Sequence[Symbol]] | None:
        """Returns this layer fused with `reader`, and the fused layer's inputs, or None if they cannot be fused.

        `own` is the use of this layer, and `reader` is the only reader of its outputs.
        """
        return None

    def views(self, *inputs: Symbol) -> Sequence[int] | None:
        """Returns the offset of each output within the first input, if every output is a contiguous part of it."""
        return None

    def joins(self, *inputs: Symbol) -> bool:
        """Returns whether the output is simply the elements of the inputs, one input after another."""
        return False

    def overwrites(self, *inputs: Symbol) -> Sequence[int]:
        """Returns the positions of the inputs that the output may overwrite.

        Each element of such an input is read only to compute the same element of the output.
        """
        return ()

    def __call__(self, *inputs: Symbol) -> Symbol:
        [output] = self.apply(*inputs)
        return output

    def apply(self, *inputs: Symbol) -> tuple[Symbol, ...]:
        """Adds this layer to the network and returns its outputs, which are constants if all inputs are."""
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
            return as_arrays(self.numpy(*inputs))

    def _fold(self, inputs: Sequence[Symbol], described: list[tuple[Shape, DType]]) -> tuple[Symbol, ...]:
        values = [each.value for each in inputs if each.value is not None]

        def fold() -> list[Symbol]:
            count_folded(self.effort(*inputs))
            results = zip(self.evaluate(values), described, strict=True)
            with np.errstate(all="ignore"):
                return [constant(array.reshape(shape), dtype) for array, (shape, dtype) in results]

        return made_once(inputs, (self, *map(identity, inputs)), fold)


class Mover(Layer):
    """A layer whose output holds only elements of its first `sources` inputs, or of all of them if that is None."""

    sources: ClassVar[int | None] = 1

    @property
    def passes_masks(self) -> bool:
        return True

    def ranges(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> Sequence[Interval]:
        return [given[0].union(*given[1 : self.sources])]

    def allows_saturation(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> bool:
        return True
