"""Checks which of a model's outputs a user feeds back to which of its inputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..graph.errors import GraphError, brief, one_of
from ..graph.limits import check_size
from ..graph.records import Array, DType
from ..ir.network import Shape
from .signature import TensorDeclaration


@dataclass(frozen=True, eq=False)
class StateInput:
    """An input of a model that takes `initial` on the first frame, and then the previous frame's `output`."""

    declared: TensorDeclaration
    output: str
    initial: Array

    def check_result(self, shape: Shape, dtype: DType) -> None:
        """Raises a `GraphError` unless the input can take a result of this shape and type."""
        if not self.declared.accepts(shape, dtype):
            raise _mismatch(self.declared, self.output, f"{dtype} of shape {shape}")


def _mismatch(taken: TensorDeclaration, output: str, given: object) -> GraphError:
    return GraphError(
        f"state feeds the output {brief(output)} to the input {brief(taken.name)}, "
        f"but the output is {given} and the input must be {taken}"
    )


def _names(names: Collection[str]) -> str:
    return one_of(map(brief, names)) if names else "one of the model's, but it has none"


def _may_match(taken: TensorDeclaration, given: TensorDeclaration) -> bool:
    if taken.dtype != given.dtype or taken.sides is None or given.sides is None:
        return taken.dtype == given.dtype
    return len(taken.sides) == len(given.sides) and all(
        isinstance(one, str) or isinstance(other, str) or one == other
        for one, other in zip(taken.sides, given.sides, strict=True)
    )


def _zeros(declared: TensorDeclaration) -> Array:
    if declared.sides is None:
        raise GraphError(
            f"the model declares no shape for its input {brief(declared.name)}; "
            f"give its first value, as in initial_state={{{brief(declared.name)}: array}}"
        )
    shape = tuple(1 if isinstance(side, str) else side for side in declared.sides)
    check_size(shape, declared.dtype)
    return np.zeros(shape, declared.dtype)


def state_inputs(
    inputs: Sequence[TensorDeclaration],
    outputs: Mapping[str, TensorDeclaration | None],
    state: object,
    initial: object,
) -> list[StateInput]:
    """Returns the inputs that a user's `state` names, with the values in `initial`, or else zeros."""
    if not isinstance(state, Mapping) or not all(isinstance(each, str) for each in state.values()):
        raise GraphError(
            f"state must map names of inputs to names of outputs, as in {{'h': 'h_next'}}, not {brief(state)}"
        )
    if not isinstance(initial, Mapping):
        raise GraphError(f"initial_state must map names of inputs to arrays, not {brief(initial)}")
    named, found = {each.name: each for each in inputs}, []
    for name, output in state.items():
        if name not in named:
            advice = "; its keys are the inputs, and its values the outputs" if name in outputs else ""
            raise GraphError(f"state names the input {brief(name)}, which must be {_names(named)}{advice}")
        if output not in outputs:
            raise GraphError(f"state names the output {brief(output)}, which must be {_names(outputs)}")
        declared, given = named[name], outputs[output]
        if given is None or not _may_match(declared, given):
            raise _mismatch(declared, output, given or "not a tensor")
        first = declared.converted(initial[name]) if name in initial else _zeros(declared)
        found.append(StateInput(declared, output, np.array(first, order="C")))
    if unknown := [name for name in initial if name not in state]:
        raise GraphError(f"initial_state names {brief(unknown[0])}, which is not one of the inputs in state")
    return found
