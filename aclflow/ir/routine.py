"""Steps that are not pixel expressions: hand-written kernels, each with an equivalent in NumPy."""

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
    """The capabilities of a device that the compiler needs to know. The defaults are OpenGL ES 3.1's guaranteed
    minimums.

    - `schedule` is "strips" for a CPU, or "tiles" for a GPU. `cores` is a CPU's number of cores.
    - `max_group` is the maximum number of items in a work-group, and `shared_bytes` is its maximum shared memory.
    - `max_buffers` is the maximum number of buffers in a launch, and `max_buffer_bytes` is the maximum size of each.
    - `max_arguments` is the maximum size of a launch's arguments, in 32-bit words.
    - `item_operations` is the maximum number of operations to unroll into one work-item.
    - `few_registers` declares that a work-item has only about 64 registers, as on Mali and V3D.
    - `frame_table` and `packs_scalars` request the forms of arguments that `Dispatch` describes.
    - `matrix_units` is "ptx" for NVIDIA's tensor cores, or "portable" to run the same tiles in plain OpenCL C.
    - `neon` declares that a CPU has Arm's vector instructions. It affects only how strips are tuned.
    """

    language: Literal["opencl", "glsl", "numpy"]
    schedule: Literal["strips", "tiles"] = "tiles"
    cores: int = 1
    _: KW_ONLY
    max_group: int = 128
    shared_bytes: int = 16384
    max_buffers: int = 4
    max_buffer_bytes: int = 1 << 27
    item_operations: int = 1500  # with more, registers run out or compiling is slow
    few_registers: bool = False  # whether a work-item has only about 64, as on Mali and V3D
    max_arguments: int = 128
    frame_table: bool = False  # whether OpenCL kernels take the arguments for merged launches; see `Dispatch`
    packs_scalars: bool = False  # whether OpenCL kernels take their fixed scalars as one; see `Dispatch`
    matrix_units: Literal["ptx", "portable"] | None = None
    neon: bool = False


@dataclass(frozen=True)
class Launch:
    """One launch of the kernel function named `entry` in the code `source`.

    - `grid` is the minimum number of work-items along each axis, and `group` is the size of a work-group.
    - `constants` are numbers or types that are compiled into the kernel.
    - `scalars` are passed as arguments, so use them for sizes.
    - `scratch` names uninitialised buffers that the launches of one call share. Each is described in the same way as
      the `inputs` and `outputs` of a `Call`, so `call.inputs[0]` requests a buffer of that input's size.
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
    """A hand-written step whose operands are whole tensors.

    `launches` returns its kernel launches for a device. `numpy` runs it on the host, and is passed every buffer
    and scalar as a keyword argument.
    """

    name: str
    inputs: dict[str, View]
    outputs: dict[str, View]
    scalars: dict[str, Expr]
    numpy: Callable[..., object] | None
    launches: Callable[[Target], Sequence[Launch]] | None
    mergeable: bool = (
        True  # whether several frames' launches may be merged; a network stacks its frames itself
    )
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
    """Adds a hand-written step to a definition, and returns its output tensors.

    - `inputs` maps names to tensors.
    - `outputs` maps names to `Spec`s. If you pass a tensor instead, that output starts as a copy of it.
    - `numpy` is the function that computes the step on `cpu`.
    - `launches` receives a `Target`, and returns the step's `Launch`es for the other devices.
    - `scalars` maps names to numbers, which are passed to both.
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
    """Returns how many of `max_arguments` words one buffer takes, for its address and its offset."""
    return 3 if target.language == "opencl" else 0


def lone_group(target: Target) -> tuple[int]:
    """Returns the work-group size for a launch that consists of a single group."""
    return (1 if target.schedule == "strips" else min(target.max_group, 1024),)
