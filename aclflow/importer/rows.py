"""Applies a model that was exported for a batch of 1 to each row of a larger one, as `crops` gives."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence

import numpy as np

from ..graph.errors import GraphError
from ..graph.records import Array
from ..ir.network import Shape, Symbol, constant
from ..layers.joining import concatenate
from ..layers.shapes import Reshape, sliced
from .body import Body
from .bounded import Bounded, varies
from .table import OnnxNode, integers
from .tracing import Scope, Tracer, nested_scope
from .translation import Symbols


def row_shape(shape: Shape) -> Shape:
    """Returns the shape of one row's result, without its batch axis if the model kept that."""
    return shape[1:] if shape[:1] == (1,) else shape


def padded_rows(singles: Sequence[Sequence[Array]]) -> list[Array]:
    """Stacks the outputs of several runs of a detector, whose numbers of boxes differ, and fills them with zeros."""
    # Boxes that have no batch axis are a matrix, and then a first side of 1 is a single box.
    has_batch_axis = any(each.ndim > 2 for each in singles[0])
    outputs = []
    for parts in zip(*singles, strict=True):
        shape = tuple(map(max, zip(*(each.shape for each in parts), strict=True)))
        stack = np.zeros((len(parts), *shape), parts[0].dtype)
        for number, part in enumerate(parts):
            stack[number, ...][tuple(map(slice, part.shape))] = part
        outputs.append(stack.reshape(len(parts), *row_shape(shape)) if has_batch_axis else stack)
    return outputs


class _BatchTracer(Tracer):
    """A tracer that runs a model exported for a batch of 1 on `rows` rows, and records each tensor's shape.

    A reshape to a first axis of 1 is taken to mean the batch axis, and gets `rows` instead.
    """

    def __init__(self, rows: int, *, float16: bool) -> None:
        super().__init__(float16=float16)
        self._rows = rows
        self.shapes: list[Shape] = []

    def visit(self, node: OnnxNode, scope: Scope) -> Symbols:
        if node.operator == "Reshape" and len(node.inputs) == 2:
            x, target = (scope[name] for name in node.inputs)
            if x.value is None and target.value is not None and integers(target)[:1] == (1,):
                batched = constant((self._rows, *integers(target)[1:]), target.dtype)
                scope = nested_scope({node.inputs[1]: batched}, scope)
        made = super().visit(node, scope)
        # A selection would mix the rows, so it is recorded as having no batch axis.
        self.shapes += [
            () if varies(each) else each.shape for each in made if each is not None and each.value is None
        ]
        return made


def trace_rows(body: Body, inputs: Scope, stacked: Collection[str], *, float16: bool) -> list[Symbol]:
    """Returns the model's outputs for all the rows of the `stacked` inputs.

    The rows run as one batch if every tensor keeps them as its first axis, and otherwise one at a time.
    """
    rows = max(inputs[name].shape[0] for name in stacked)

    def alone(row: int, tracer: Tracer) -> list[Symbol]:
        cut = {name: sliced(inputs[name], {0: slice(row, row + 1)}) for name in stacked}
        results = tracer.results(body, {**inputs, **cut})
        if any(isinstance(each, Bounded) for each in results):
            raise GraphError("a model that reads crops must give results of one size for every box")
        return [Reshape((1, *row_shape(each.shape)))(each) for each in results]

    one, many = _BatchTracer(1, float16=float16), _BatchTracer(rows, float16=float16)
    first = alone(0, one)
    if all(shape[:1] == (1,) for shape in one.shapes) and all(each.value is None for each in first):
        with contextlib.suppress(GraphError):
            together = many.results(body, inputs)
            if many.shapes == [(rows, *shape[1:]) for shape in one.shapes]:
                return together
    others = [alone(row, Tracer(float16=float16)) for row in range(1, rows)]
    return [concatenate(parts, 0) for parts in zip(first, *others, strict=True)]
