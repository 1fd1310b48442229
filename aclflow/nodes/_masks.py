"""The `mask` argument, which picks pixels of an image."""

from __future__ import annotations

from ..graph.arithmetic import unequal
from ..graph.errors import GraphError
from ..graph.expr import Expr, wrap
from ..graph.tensor import Tensor
from . import _checks as check
from ._build import Operand
from ._operands import ANY, gray


def mask_operand(mask: object) -> Operand | None:
    return None if mask is None else gray(check.stream(mask, "mask"), ANY)


def selected(mask: Tensor | None, picture: Tensor) -> Expr:
    """Whether a pixel of `picture` counts. Without a mask, all do."""
    if mask is None:
        return wrap(True)
    if mask.planes[0].domain != picture.planes[0].domain:
        raise GraphError(
            f"the mask is {mask.spec} and the image is {picture.spec}; give them one size with n.resize"
        )
    return unequal(mask.channels[0].here, 0)
