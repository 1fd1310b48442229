"""Steps that are not pixel expressions: hand-written kernels beside a NumPy definition."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from ..graph.errors import GraphError
from ..graph.records import DType
from ..graph.spec import Spec
from .expr import Expr, Operand, uniform
from .tensor import Storage, Tensor, View, serials, stored

MAX_GROUPS = 65_535  # along each axis of a launch: the least that OpenGL ES allows, and the most on many GPUs


@dataclass(frozen=True)
class Target:
    """What the compiler needs to know of a device. The defaults are the least that OpenGL ES 3.1 allows.

    `schedule` is "strips" for a CPU, which has `cores`, and "tiles" for a GPU. A group has at most `max_group`
    items and `shared_bytes` of shared memory. A launch has at most `max_buffers` buffers of `max_buffer_bytes`,
    and `max_arguments` 32-bit words of arguments. `item_operations` is how many one item may unroll.
    """

    language: Literal["opencl", "glsl", "numpy"]
    schedule: Literal["strips", "tiles"] = "tiles"
    cores: int = 1
    _: KW_ONLY
    max_group: int = 128
    shared_bytes: int = 16384
    max_buffers: int = 4
    max_buffer_bytes: int = 1 << 27
    item_operations: int = 1500  # before registers run out or compiling drags
    max_arguments: int = 128
    frame_table: bool = False  # whether OpenCL kernels take the arguments for merged launches; see `Dispatch`


@dataclass(frozen=True)
class Launch:
    """One run of the function `entry` in `source`, over at least `grid` items in groups of `group`.

    `constants` are numbers or types that are compiled in, so put sizes in `scalars`, which are arguments.
    `scratch` names buffers that the launches of one call share, and which hold rubbish at first. Each is
    described as the `inputs` and `outputs` of a `Call` are, so `call.inputs[0]` asks for one of that size.
    """

    source: str
    entry: str
    grid: tuple[int, ...]
    group: tuple[int, ...] = (64,)
    constants: Mapping[str, float | DType] = field(default_factory=dict)
    scalars: Mapping[str, Operand] = field(default_factory=dict)
    scratch: Mapping[str, Spec] = field(default_factory=dict)


def as_scalar(value: Operand) -> Expr:
    if not isinstance(value, Expr):
        return uniform(value)
    if value.args:
        raise GraphError("this argument takes a number or a Param, not a stream")
    return value


@dataclass(eq=False)
class Routine:
    """A step with whole tensors for operands. `numpy` gets every buffer and scalar as a keyword."""

    name: str
    inputs: dict[str, View]
    outputs: dict[str, View]
    scalars: dict[str, Expr]
    numpy: Callable[..., object] | None
    launches: Callable[[Target], Sequence[Launch]] | None
    serial: int = field(default_factory=serials.__next__)
    rendered: dict[Target, Any] = field(default_factory=dict, init=False, repr=False)


def routine(
    name: str,
    inputs: Mapping[str, Tensor],
    outputs: Mapping[str, Spec | Tensor],
    *,
    numpy: Callable[..., object] | None,
    launches: Callable[[Target], Sequence[Launch]] | None,
    scalars: Mapping[str, Operand] | None = None,
) -> list[Tensor]:
    """Adds a hand-written step to a definition, and returns a tensor for each of its `outputs`.

    An output is a `Spec`, or a tensor of which it starts as a copy. On `cpu`, `numpy` receives every input,
    output and scalar as a keyword argument, and fills the outputs in place. For the other devices, `launches`
    receives the `Target` and returns a list of `Launch`es, whose kernels see the same names.
    """
    numbers = {key: as_scalar(value) for key, value in (scalars or {}).items()}
    sources = {key: View(tensor.dense(), tensor.spec) for key, tensor in inputs.items()}
    results = {
        key: start.copy_to_storage() if isinstance(start, Tensor) else Storage(start)
        for key, start in outputs.items()
    }
    step = Routine(
        name, sources, {key: View(out, out.spec) for key, out in results.items()}, numbers, numpy, launches
    )
    for storage in results.values():
        storage.origin = step
    return [stored(storage) for storage in results.values()]


def buffer_words(target: Target) -> int:
    """A buffer's share of `max_arguments`: its address and its offset."""
    return 3 if target.language == "opencl" else 0


def lone_group(target: Target) -> tuple[int]:
    """The size of a group that does a whole launch's work."""
    return (1 if target.schedule == "strips" else min(target.max_group, 1024),)
