"""The types and shapes that a model declares for its inputs and outputs, and checks of values against them."""

from __future__ import annotations

from dataclasses import dataclass

import onnx

from ..graph.errors import GraphError, brief
from ..graph.records import Array, DType, as_array
from ..ir.network import Shape, Symbol
from .table import data_type, shown_name


@dataclass(frozen=True)
class TensorDeclaration:
    """The declared name, type and shape of a model's input or output.

    Each of `sides` is a number, or a name if that length may vary. `sides` is None if the rank may vary too.
    """

    name: str
    dtype: DType
    sides: tuple[int | str, ...] | None

    def __str__(self) -> str:
        if self.sides is None:
            return f"{self.dtype} of any shape"
        return f"{self.dtype} of shape ({', '.join(map(str, self.sides))}{',' * (len(self.sides) == 1)})"

    @property
    def is_fixed(self) -> bool:
        return self.sides is not None and not any(isinstance(side, str) for side in self.sides)

    def example(self, length: int) -> Symbol:
        """Returns a plausible input: one three-channel image with sides of `length`, where the model allows."""
        sides = self.sides if self.sides is not None else ("any",) * 4
        usual = (1, 3, length, length) if len(sides) == 4 else (1, *[2] * (len(sides) - 5), *[length] * 4)
        if len(sides) == 4 and isinstance(sides[1], str) and sides[3] in (1, 3):
            usual = (1, length, length, 3)
        shape = tuple(u if isinstance(side, str) else side for side, u in zip(sides, usual, strict=False))
        return Symbol(shape, self.dtype)

    def takes_number(self, shape: Shape, dtype: DType) -> bool:
        """Returns whether a value is a single number that can be converted to the declared type.

        A number in a stream has no fixed type of its own, so it takes the model's.
        """
        return not shape and _converts(dtype, self.dtype)

    def converted(self, value: object) -> Array:
        """Returns a copy of a user's constant in the declared type, or raises a `GraphError` if it does not fit."""
        array = as_array(value)
        if array.dtype.kind in "OUS":
            raise GraphError(
                f"the model's input {brief(self.name)} must be a Stream or an array of numbers, not {brief(value)}"
            )
        if _converts(array.dtype, self.dtype):
            given, array = array, array.astype(self.dtype)
            if self.dtype.kind != "f" and (array != given).any():
                raise GraphError(
                    f"the model's input {brief(self.name)} is {self.dtype}, which cannot hold {brief(value)}"
                )
        self.check(array.shape, array.dtype)
        return array

    def accepts(self, shape: Shape, dtype: DType) -> bool:
        """Returns whether a tensor of this shape and type matches the declaration."""
        fits = self.sides is None or (
            len(shape) == len(self.sides)
            and all(
                isinstance(want, str) or want == have for want, have in zip(self.sides, shape, strict=True)
            )
        )
        return fits and dtype == self.dtype

    def check(self, shape: Shape, dtype: DType) -> None:
        """Raises a `GraphError` unless a tensor of this shape and type matches the declaration."""
        if not self.accepts(shape, dtype):
            is_image = len(shape) in (2, 3) and len(self.sides or ()) == 4
            advice = "; make a tensor of an image with n.to_tensor or n.letterbox" if is_image else ""
            raise GraphError(
                f"the model's input {brief(self.name)} must be {self}, not {dtype} of shape {shape}{advice}"
            )


def _converts(given: DType, wanted: DType) -> bool:
    return given.kind in {"f": "fiu", "i": "iu", "u": "iu"}.get(wanted.kind, "")


def declared(value: onnx.ValueInfoProto) -> TensorDeclaration | None:
    """Returns the declaration of a value, or None if it is not a tensor."""
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        return None
    sides = tuple(
        side.dim_value
        if side.HasField("dim_value") and side.dim_value >= 0
        else shown_name(side.dim_param or "any")
        for side in tensor.shape.dim
    )
    return TensorDeclaration(
        value.name, data_type(tensor.elem_type), sides if tensor.HasField("shape") else None
    )


def inputs_of(graph: onnx.GraphProto) -> list[TensorDeclaration]:
    """Returns the declarations of a graph's inputs, without the weights that old models list among them."""
    weights = {each.name for each in graph.initializer} | {e.values.name for e in graph.sparse_initializer}
    found = []
    for value in graph.input:
        if value.name not in weights:
            if (each := declared(value)) is None:
                raise GraphError(
                    f"the model's input {brief(value.name)} is not a tensor, as a stream must be"
                )
            found.append(each)
    return found
