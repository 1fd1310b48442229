"""The registry that maps each ONNX operator to its translation into layers, and helpers for translations."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import onnx

from ..graph.errors import GraphError, brief
from ..graph.records import DType
from ..ir.network import Symbol

Translation: TypeAlias = Callable[..., Symbol | Sequence[Symbol | None]]
T = TypeVar("T", bound=Translation)
_MAX_SETTING = 4096


class Missing(Exception):
    """Raised for valid ONNX that aclflow cannot run.

    The message completes a sentence such as "aclflow lacks Resize ...", for example with "with cubic mode".
    """


@dataclass(eq=False)
class OnnxNode:
    """One node of an ONNX graph, as a translation receives it. Indexing it gives an attribute.

    An attribute is an int, a float, a str, a constant symbol, or a tuple of those. One that the model leaves out
    has the default that ONNX states for `opset`, if there is one.
    """

    operator: str
    opset: int
    attributes: Mapping[str, Any]
    inputs: Sequence[str]
    outputs: Sequence[str]
    proto: onnx.NodeProto
    expansions: dict[Hashable, Any] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Any:
        if name not in self.attributes:
            raise GraphError(f"it lacks the attribute {name}")
        return self.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def wants(self, output: int) -> bool:
        """Returns whether anything reads this output."""
        return output < len(self.outputs) and bool(self.outputs[output])

    def __str__(self) -> str:
        return f"the {shown_name(self.operator)} node {brief(self.proto.name or next(iter(self.proto.output), ''))}"


class OperatorEntry(NamedTuple):
    """An operator's translation, and the positions of the inputs that must be constants."""

    translate: Translation
    constants: Collection[int]


TABLE: dict[str, OperatorEntry] = {}


def operator(*names: str, constants: Collection[int] = ()) -> Callable[[T], T]:
    """Returns a decorator that registers `translate(node, *inputs)` for the named operators.

    A name outside ONNX's own domain is written like `com.microsoft.QGemm`. An omitted input is passed as None, or
    not at all if no other follows it. The inputs at the positions in `constants` always have a `value`. Outputs
    that are not wanted may be None, or be left off the end.
    """

    def enter(translate: T) -> T:
        for name in names:
            assert name not in TABLE, name
            TABLE[name] = OperatorEntry(translate, constants)
        return translate

    return enter


def shown_name(name: str) -> str:
    """Returns a name from a model in a form that is safe for a message."""
    return name if re.fullmatch(r"[\w.]{1,60}", name) else brief(name)


def numbers(symbol: Symbol) -> list[float]:
    """Returns the elements of a small constant that holds a setting, such as a shape."""
    assert symbol.value is not None
    if symbol.size > _MAX_SETTING:
        raise GraphError(f"{symbol} is too long for a setting; it may have {_MAX_SETTING:,} numbers")
    return list(symbol.value.reshape(-1).tolist())


def integers(symbol: Symbol) -> tuple[int, ...]:
    return tuple(map(int, numbers(symbol)))


def data_type(code: int) -> DType:
    """Returns the type that a `TensorProto.DataType` names."""
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise GraphError(f"{code} is not one of ONNX's data types") from None
