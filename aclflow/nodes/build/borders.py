"""The `border=` and `value=` arguments that many nodes share."""

from __future__ import annotations

from dataclasses import dataclass

from ...ir.borders import BORDER_MODES, REFLECT, REPLICATE, Border
from ...ir.tensor import Tensor, encode
from . import checks as check
from .operands import each_channel


@dataclass(frozen=True)
class BorderOptions:
    """The `border=` and `value=` arguments of a node, which say what is read beyond the edges of an image.

    `border` is `"reflect"`, `"replicate"`, `"constant"` or `"undefined"`. `value` fills a constant border, and is a
    single number or one per channel. Any other argument raises a `GraphError`.
    """

    border: str
    value: object

    def __post_init__(self) -> None:
        check.choice("border", self.border, BORDER_MODES)
        check.numbers("value", self.value)

    def for_tensor(self, tensor: Tensor) -> Border:
        """Returns the border to pass to `Channel.near` when you read `tensor`.

        An undefined border is replicated, which is cheapest and produces the same result on every device.
        """
        if self.border != "constant":
            return REFLECT if self.border == "reflect" else REPLICATE
        plane = tensor.planes[0]
        values = each_channel("value", self.value, plane.channels, plane.dtype)
        return Border("constant", tuple(encode(value, plane.dtype) for value in values))
