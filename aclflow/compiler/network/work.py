"""Turns one step of a network into a routine, and generates the functions by which its kernels access operands."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import TypeVar

import numpy as np
import numpy.typing as npt

from ...graph.records import Array, DType
from ...graph.spec import Spec, plain_spec
from ...ir.expr import Operand
from ...ir.network import Application, Placed, Shape, Symbol, Work, as_arrays
from ...ir.routine import MAX_GROUPS, Launch, Routine, Target
from ...ir.tensor import Storage, View
from ..choices import Chooser, Tunable
from .overflow import OverflowCheck, check_source

T = TypeVar("T")
_ROW_BYTES = 16  # every frame of a tensor starts on this, so that kernels may load vectors
_GROUPS = 256, 128, 64
Locate = Callable[[Symbol], tuple[Storage, Placed]]


def each_element(
    source: str,
    entry: str,
    work: Work,
    size: int | None = None,
    *,
    scalars: Mapping[str, Operand] | None = None,
    constants: Mapping[str, float | DType] | None = None,
    least_group: int = 1,
) -> Launch:
    """Returns a launch with one work-item for each of `size` elements, by default those of the output.

    In the kernel, `element` is the item's index, which may run past `size`, and `global_z` is the frame. If
    several items cooperate, `least_group` says how many, and the tuner is offered no smaller group.
    """
    size = work.outputs[0].symbol.size if size is None else size
    group = work.choose(
        "group", [min(each, work.target.max_group) for each in _GROUPS if each >= least_group]
    )
    groups = max(1, -(-size // group))
    rows = -(-groups // MAX_GROUPS)
    return Launch(
        "#define element ((group_y * groups_x + group_x) * GROUP_X + local_x)\n" + source,
        entry,
        (-(-groups // rows) * group, rows, work.frames),
        (group,),
        constants or {},
        {"size": size, **(scalars or {})},
    )


def frame_step(symbol: Symbol) -> int:
    """Returns the distance in elements between consecutive frames of a tensor in a batch."""
    row = _ROW_BYTES // symbol.dtype.itemsize
    return max(1, -(-symbol.size // row)) * row


def flat_spec(count: int, dtype: DType) -> Spec:
    """Returns a description with at least `count` elements.

    A large one has rows, since an axis's length is limited.
    """
    row = 1 if count < 1 << 23 else 1024
    return plain_spec((max(1, -(-count // row)), row), dtype)


def _stored(dtype: DType) -> DType:
    """Returns the type in which a device accesses elements of `dtype`.

    Devices hold 64-bit elements as pairs of words. They compute int64 in 32 bits, and only copy float64.
    """
    return np.dtype(np.int32) if dtype.itemsize > 4 else dtype


def _accessors(name: str, dtype: DType, target: Target) -> str:
    """Returns the source of the functions `{name}_get` and `{name}_set`, and of the macros that go with them."""
    at = f"{name}_at(frame, i)"
    kind, get, put = "int", f"int(load({name}, {at}))", f"store({name}, {at}, value)"
    if dtype == np.float16:
        kind, get, put = "float", f"half_value(load({name}, {at}))", f"store({name}, {at}, half_bits(value))"
        if target.language == "opencl" and target.schedule != "strips":  # A GPU converts in one instruction.
            get = f"vload_half({at}, (__global const half*){name})"
            put = f"vstore_half(value, {at}, (__global half*){name})"
        put += "; if (overflows(value)) flag_overflow(frame)"
    elif dtype == np.float32:
        kind, get, put = "float", f"{name}[{at}]", f"{name}[{at}] = value"
    elif dtype.itemsize > 4:
        get = f"narrowed({name}[2 * {at}], {name}[2 * {at} + 1])"
        put = f"{name}[2 * {at}] = value; {name}[2 * {at} + 1] = value >> 31"
    return (
        f"#define {name}_type {kind}\n"
        f"#define {name}_at(frame, i) ({name}_start + (frame) * {name}_step + (i))\n"
        f"{kind} {name}_get(int frame, int i) {{\n    return {get};\n}}\n"
        f"void {name}_set(int frame, int i, {kind} value) {{\n    {put};\n}}\n"
    )


@lru_cache(maxsize=128)
def _words(source: str) -> frozenset[str]:
    """Returns the names in a kernel's source, each also without its last part, as `in0` is of `in0_get`."""
    words = set(re.findall(r"\w+", source))
    return frozenset(words | {word.rpartition("_")[0] for word in words})


def tunable(
    step: Application,
    locate: Locate,
    target: Target,
    frames: int,
    *,
    exact: bool,
    steady: bool,
    check: OverflowCheck | None,
) -> Tunable[Routine]:
    def facts() -> object:
        layer = re.sub(r" at 0x\w+", "", repr(step.layer))  # a function's address differs between processes
        return layer, [(repr(each), each.value is None) for each in step.inputs], frames, exact

    return Tunable(
        f"{step.layer.name}, {'x'.join(map(str, step.outputs[0].shape))}, batch of {frames}",
        facts,
        lambda choose: StepWork(step, locate, target, frames, choose, exact, steady, check).routine(),
    )


class StepWork:
    """The implementation of `Work` for one step of a network.

    A step is `exact` if integers are computed from its results. The tuner may then not change how it rounds.
    """

    def __init__(
        self,
        step: Application,
        locate: Locate,
        target: Target,
        frames: int,
        choose: Chooser,
        exact: bool,
        steady: bool = False,
        check: OverflowCheck | None = None,
    ) -> None:
        self.target, self.frames, self.steady = target, frames, steady
        self._choose, self._exact, self._check = choose, exact, check
        self._chosen: dict[str, object] = {}
        self._layer, self._locate = step.layer, locate
        self._operands: dict[str, tuple[Storage, Placed]] = {}
        self._read: set[str] = set()
        self.inputs: Sequence[Placed] = [self.bind(f"in{n}", each) for n, each in enumerate(step.inputs)]
        self.outputs: Sequence[Placed] = [self._add(f"out{n}", each) for n, each in enumerate(step.outputs)]

    def _add(self, name: str, symbol: Symbol) -> Placed:
        self._operands[name] = self._locate(symbol)
        return self._operands[name][1]

    def bind(self, name: str, weights: Symbol) -> Placed:
        self._read.add(name)
        return self._add(name, weights)

    def scratch(self, name: str, shape: Shape, dtype: npt.DTypeLike) -> Placed:
        return self._add(name, Symbol(shape, np.dtype(dtype)))

    def choose(self, knob: str, options: Iterable[T], *, rounds: bool = False) -> T:
        option = next(iter(options)) if rounds and self._exact else self._choose(knob, options)
        self._chosen[knob] = option
        return option

    def routine(self) -> Routine:
        on_host = self.target.language == "numpy"
        launches = [] if on_host else list(self._layer.launches(self))
        words = frozenset[str]().union(*(_words(launch.source) for launch in launches))
        used = {name: each for name, each in self._operands.items() if on_host or name in words}
        prefix = check_source(self._check)
        prefix += "".join(_accessors(name, placed.dtype, self.target) for name, (_, placed) in used.items())
        scalars: dict[str, Operand] = {"frames": self.frames}
        if self._check is not None:
            used["overflow_flags"] = self._locate(self._check.flags)
            scalars["overflow_number"] = self._check.number
        views = {}
        for name, (storage, placed) in used.items():
            scalars |= {f"{name}_start": placed.start, f"{name}_step": placed.step}
            dtype = placed.dtype if on_host else _stored(placed.dtype)
            size = storage.spec.nbytes // dtype.itemsize
            views[name] = View(storage, storage.spec if on_host else flat_spec(size, dtype))
        launches = [
            replace(each, source=prefix + each.source, scalars={**scalars, **each.scalars})
            for each in launches
        ]
        written = {
            (storage, placed.start) for name, (storage, placed) in used.items() if name not in self._read
        }
        # An input that is overwritten must not be declared read-only.
        read = {name for name, (storage, placed) in used.items() if (storage, placed.start) not in written}
        return Routine(
            f"{self._chosen.get('method', '')} {self._layer.name}".lstrip(),
            {name: view for name, view in views.items() if name in read},
            {name: view for name, view in views.items() if name not in read},
            {},
            self._on_host,
            lambda _: launches,
            mergeable=False,
        )

    def _on_host(self, **buffers: Array) -> None:
        def cut(name: str, placed: Placed, frame: int) -> Array:
            start = placed.start + frame * placed.step
            return buffers[name].reshape(-1)[start : start + placed.symbol.size].reshape(placed.shape)

        def compute(frame: int) -> list[Array]:
            results = self._layer.numpy(*(cut(f"in{n}", each, frame) for n, each in enumerate(self.inputs)))
            stored = [cut(f"out{number}", placed, frame) for number, placed in enumerate(self.outputs)]
            for array, result in zip(stored, as_arrays(results), strict=True):
                array[...] = result.reshape(array.shape)
            return stored

        with np.errstate(all="ignore"):
            for frame in range(self.frames):
                if self._check is None:
                    compute(frame)
                else:
                    flag = cut("overflow_flags", self._locate(self._check.flags)[1], frame)
                    self._check.run_on_host(partial(compute, frame), flag)
