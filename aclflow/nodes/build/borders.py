"""The `border=` and `value=` arguments that many nodes share."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir.borders import BORDER_MODES, REFLECT, REPLICATE, Border
from ...ir.tensor import Tensor, encode
from . import checks as check
from .operands import each_channel


@dataclass(frozen=True)
class BorderOptions:
    border: str
    value: object

    def __post_init__(self) -> None:
        check.choice("border", self.border, BORDER_MODES)
        check.numbers("value", self.value)

    def for_tensor(self, tensor: Tensor) -> Border:
        """`undefined` replicates, which costs least and keeps every device's result the same."""
        if self.border != "constant":
            return REFLECT if self.border == "reflect" else REPLICATE
        plane = tensor.planes[0]
        values = each_channel("value", self.value, plane.channels, plane.dtype)
        return Border("constant", tuple(encode(value, plane.dtype) for value in values))
