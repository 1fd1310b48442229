"""Makes nodes. A node's function checks its arguments, then hands `compute` a definition."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import NamedTuple, ParamSpec, TypeVar

import numpy as np
import numpy.typing as npt

from ...devices.catalog import check_name
from ...graph.errors import Error, call_site
from ...graph.joins import source_of
from ...graph.operations import Operation
from ...graph.spec import Spec
from ...graph.stream import Known, Node, Port, Stream, common_origin
from ...ir.operations import Compute
from ...ir.routine import Target
from ...ir.tensor import Tensor, blank
from .binding import bind

P = ParamSpec("P")
R = TypeVar("R")
TensorDefinition = Callable[..., Tensor | Sequence[Tensor]]

_building: ContextVar[tuple[str, Mapping[str, object]]] = ContextVar("building")


class StreamOperand(NamedTuple):
    """A stream, and what checks or converts its tensor before a definition sees it."""

    stream: Stream
    prepare: Callable[[Tensor], Tensor]


def node(build: Callable[P, R]) -> Callable[P, R]:
    """Gives the nodes that `build` makes its name and options, and its errors the user's line."""
    signature = inspect.signature(build)

    @functools.wraps(build)
    def named(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            bound = bind(build.__name__, signature, args, kwargs)
            options = {
                k: v for k, v in bound.arguments.items() if k != "device" and not isinstance(v, Stream)
            }
            token = _building.set((build.__name__, options))
            try:
                return build(*bound.args, **bound.kwargs)
            finally:
                _building.reset(token)
        except Error as error:
            raise error._at(f"{build.__name__} ({call_site()})") from error.__cause__

    return named


def add_node(
    operation: Operation,
    operands: Sequence[object] = (),
    *,
    follows: Iterable[Stream] | None = None,
    origin: Stream | None = None,
    device: str | None = None,
    name: str | None = None,
) -> Node:
    """A node that is skipped whenever one of `follows` is: by default, any of its operands."""
    streams = [operand for operand in operands if isinstance(operand, Stream)]
    followed = streams if follows is None else list(follows)
    origins = [each._origin for each in (*streams, *followed, *([] if origin is None else [origin]))]
    own_name, options = _building.get(("", {}))
    return Node(
        name or own_name,
        operation,
        tuple(operands),
        frozenset().union(*(each._gates for each in followed)),
        common_origin(origins) if origins else None,
        options,
        None if device is None else check_name(device),
        call_site(),
    )


def output(source: Node, known: Known | None = None, number: int = 0, *, may_skip: bool = False) -> Stream:
    port = Port(source, number)
    return Stream(port, source.gates | {port} if may_skip else source.gates, known or Known())


def named_output(source: Node, name: str, known: Known | None = None) -> Stream:
    """The values that a source's captures hold under `name`. Frames that lack it are skipped."""
    outputs = source_of(source).outputs
    if name not in outputs:
        outputs.append(name)
    return output(source, known, outputs.index(name), may_skip=True)


def compute_many(
    define: TensorDefinition,
    *operands: object,
    gives: Sequence[Known],
    device: str | None,
    name: str | None = None,
) -> tuple[Stream, ...]:
    """A device node with several outputs. Where its inputs are fully known, it is checked at once."""
    typed = [StreamOperand(each, _unchanged) if isinstance(each, Stream) else each for each in operands]
    preparations = tuple(each.prepare for each in typed if isinstance(each, StreamOperand))
    operation = Compute(functools.partial(_keeping_aspect, define), preparations)
    plain = [each.stream._unpadded() if isinstance(each, StreamOperand) else each for each in typed]
    made = add_node(operation, plain, device=device, name=name)
    if all(each._known.spec is not None for each in made.streams):
        tensors = [_blank(each._known.spec) if isinstance(each, Stream) else each for each in plain]
        results = operation.results(operation.arguments(tensors, Target("numpy")))
        gives = [known_from(result.spec) for result in results]
    return tuple(output(made, known, number) for number, known in enumerate(gives))


def compute(
    define: TensorDefinition, *operands: object, gives: Known, device: str | None, name: str | None = None
) -> Stream:
    """A device node. `define` gets `operands`, with a tensor in place of each stream."""
    return compute_many(define, *operands, gives=[gives], device=device, name=name)[0]


def _keeping_aspect(define: TensorDefinition, *operands: object) -> list[Tensor]:
    """Calls `define`, and gives the pixel aspect ratio of an input to each resulting image of that input's size."""
    made = define(*operands)
    results = [made] if isinstance(made, Tensor) else list(made)
    shaped = (each.spec for each in operands if isinstance(each, Tensor) and each.spec.aspect != 1)
    aspects = {(spec.height, spec.width): spec.aspect for spec in shaped}
    for number, result in enumerate(results):
        spec = result.spec
        if spec.format and spec.aspect == 1 and (aspect := aspects.get((spec.height, spec.width))):
            results[number] = Tensor(replace(spec, aspect=aspect), result.planes, result.storage)
    return results


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


def _blank(spec: Spec | None) -> Tensor:
    assert spec is not None
    return blank(spec)


def known_from(spec: Spec) -> Known:
    return Known("records" if spec.records else "array" if spec.shape else "number", spec.dtype, spec)


def array_of(dtype: npt.DTypeLike | None = None) -> Known:
    return Known("array", None if dtype is None else np.dtype(dtype))


def number_of(dtype: npt.DTypeLike) -> Known:
    return Known("number", np.dtype(dtype))


def records_of(dtype: npt.DTypeLike) -> Known:
    return Known("records", np.dtype(dtype))


def like(source: Stream) -> Known:
    return Known(source._known.kind, source._known.dtype)


def gated_by(source: Stream, gate: Stream) -> Stream:
    """The same values, skipped also wherever `gate` is."""
    common_origin([source._origin, gate._origin])
    return replace(source, _gates=source._gates | gate._gates, _derived={})
