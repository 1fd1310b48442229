"""Finds which operators made the values of a model's output, which shows what those values mean."""

from __future__ import annotations

from enum import Enum
from itertools import chain, groupby

from .body import Body

_CONVERSIONS = {"Cast", "Identity", "QuantizeLinear", "DequantizeLinear"}
_REARRANGEMENTS = {"Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_SELECTIONS = {"Gather", "GatherElements", "GatherND", "Slice", "Split"}
_ARITHMETIC = {"Add", "Div", "Exp", "Gemm", "MatMul", "Mul", "Pow", "Sub"}
_MOST_STEPS = 300  # bounds the search, since paths through concatenations can multiply


class ValueKind(Enum):
    """The kind of operator that last changed some values."""

    PROBABILITY = "a sigmoid or a softmax"
    CONVOLUTION = "a convolution"
    ARITHMETIC = "arithmetic"
    UNKNOWN = "a constant, an input or any other operator"


_KINDS = dict.fromkeys(("Sigmoid", "Softmax", "QLinearSigmoid", "QLinearSoftmax"), ValueKind.PROBABILITY)
_KINDS |= dict.fromkeys(("Conv", "QLinearConv"), ValueKind.CONVOLUTION)
_KINDS |= dict.fromkeys(_ARITHMETIC, ValueKind.ARITHMETIC)


def kinds_of(body: Body, output: str, axis: int | None = None) -> list[ValueKind]:
    """Returns the kind of each run of values that was concatenated into `output`, in order.

    `axis` is the axis of a three-dimensional output along which one box's values lie. Parts that are alike and
    are joined along any other axis are the levels of a feature pyramid, and are listed once.
    """
    producers = {name: node for node in body.nodes for name in node.outputs}
    steps = iter(range(_MOST_STEPS))

    def follow(name: str, axis: int | None) -> list[ValueKind]:
        if name not in producers or next(steps, None) is None:
            return [ValueKind.UNKNOWN]
        node = producers[name]
        operator = node.proto.op_type
        if operator in _CONVERSIONS | _REARRANGEMENTS and node.inputs:
            return follow(node.inputs[0], axis if operator in _CONVERSIONS else None)
        if operator in _SELECTIONS and node.inputs:
            whole = follow(node.inputs[0], None)
            return whole if len(whole) == 1 else [ValueKind.UNKNOWN]
        if operator == "Concat" and node.inputs:
            parts = [follow(each, axis) for each in node.inputs]
            joins_values = axis is not None and node.get("axis") in (axis, axis - 3)
            if not joins_values and all(part == parts[0] for part in parts):
                return parts[0]
            return [kind for kind, _ in groupby(chain(*parts))]
        return [_KINDS.get(operator, ValueKind.UNKNOWN)]

    return follow(output, axis)


def selects_boxes(body: Body) -> bool:
    """Returns whether the model keeps only its best boxes, by top-k or by non-maximum suppression."""
    return any(node.proto.op_type == "TopK" or _is_suppression(node.proto.op_type) for node in body.nodes)


def _is_suppression(operator: str) -> bool:
    # TensorRT's plugins have names such as EfficientNMS_TRT.
    return operator == "NonMaxSuppression" or "NMS" in operator
