"""Creates the nodes of a graph. A node function checks its arguments, then passes a definition to `compute`."""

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
    """A stream, paired with a function that checks or converts its tensor before a definition receives it."""

    stream: Stream
    prepare: Callable[[Tensor], Tensor]


def node(build: Callable[P, R]) -> Callable[P, R]:
    """Decorates a function that builds nodes.

    The nodes that the function creates are named after it, and record its arguments as their options. If it raises an
    aclflow error, the message names the function and the line of user code that called it.
    """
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
    """Creates a node that applies `operation` to `operands`.

    The node is skipped on a frame where any stream in `follows` is skipped. By default these are its operands.
    `origin` ties the node to a stream's source without reading that stream. `name` defaults to the name of the
    enclosing `@node` function.
    """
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
    """Returns the stream of a node's output `number`. With `may_skip`, the node may give no value for a frame."""
    port = Port(source, number)
    return Stream(port, source.gates | {port} if may_skip else source.gates, known or Known())


def named_output(source: Node, name: str, known: Known | None = None) -> Stream:
    """Returns the stream of the values that a source gives under `name`. It skips the frames that lack one."""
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
    """Creates a device node with several outputs, and returns a stream for each item of `gives`.

    `define` returns a sequence of tensors. The other arguments are the same as for `compute`.
    """
    typed = [StreamOperand(each, _unchanged) if isinstance(each, Stream) else each for each in operands]
    preparations = tuple(each.prepare for each in typed if isinstance(each, StreamOperand))
    operation = Compute(functools.partial(_keeping_aspect, define), preparations)
    plain = [each.stream._unpadded() if isinstance(each, StreamOperand) else each for each in typed]
    made = add_node(operation, plain, device=device, name=name)
    # If every input is fully described, running the definition now reports its errors as the graph is built.
    if all(each._known.spec is not None for each in made.streams):
        tensors = [_blank(each._known.spec) if isinstance(each, Stream) else each for each in plain]
        results = operation.results(operation.arguments(tensors, Target("numpy")))
        gives = [known_from(result.spec) for result in results]
    return tuple(output(made, known, number) for number, known in enumerate(gives))


def compute(
    define: TensorDefinition, *operands: object, gives: Known, device: str | None, name: str | None = None
) -> Stream:
    """Creates a node that runs on a device, and returns its stream.

    - `define` receives `operands`, with a `Tensor` in place of each stream, and returns a `Tensor`. It is called during
      compilation and not for each frame, so it must have no side effects. If you pass the class `Target` as an operand,
      `define` receives the device's target in its place.
    - `gives` declares what is already known about the result, so that later nodes can check their inputs while the
      graph is being built. Create it with `like`, `array_of` or `number_of`.
    - `device` pins the node to a device, unless it is None.
    """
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
    """States that a result has exactly the description `spec`."""
    return Known("records" if spec.records else "array" if spec.shape else "number", spec.dtype, spec)


def array_of(dtype: npt.DTypeLike | None = None) -> Known:
    """Declares that a result is an array, with the element type `dtype` if that is known. Use it for `gives`."""
    return Known("array", None if dtype is None else np.dtype(dtype))


def number_of(dtype: npt.DTypeLike) -> Known:
    """Declares that a result is a single number of type `dtype`. Use it for `gives`."""
    return Known("number", np.dtype(dtype))


def records_of(dtype: npt.DTypeLike) -> Known:
    """States that a result is a bounded array of records of `dtype`."""
    return Known("records", np.dtype(dtype))


def like(source: Stream) -> Known:
    """Declares that a result has the same kind (array, number or records) and element type as `source`."""
    return Known(source._known.kind, source._known.dtype)


def gated_by(source: Stream, gate: Stream) -> Stream:
    """Returns a stream with the values of `source` that is also skipped wherever `gate` is skipped."""
    common_origin([source._origin, gate._origin])
    return replace(source, _gates=source._gates | gate._gates, _derived={})
