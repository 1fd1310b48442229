"""Folds operators that have no translation and only constant inputs, with ONNX's reference implementation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ..graph.limits import check_size, count_folded
from ..ir.network import Symbol, constant, identity, made_once
from .definitions import inferred
from .table import OnnxNode

# Only operators whose time and memory follow from the sizes of their inputs and outputs.
_VECTORISED = (
    "AffineGrid BlackmanWindow Cast CastLike Compress Concat DequantizeLinear Det Equal Expand EyeLike"
)
_VECTORISED += " Flatten Gather HammingWindow HannWindow Identity NonZero OneHot QuantizeLinear Reshape"
_VECTORISED += " Shape Size Slice Split Squeeze Tile Transpose Unsqueeze Where"
_PYTHON_LOOPS = "GatherElements GatherND ReverseSequence Scatter ScatterElements ScatterND Unique"
# This is the cost of one element, by operator.
_STEPS = dict.fromkeys(_VECTORISED.split(), 1) | dict.fromkeys(_PYTHON_LOOPS.split(), 64)
_SELECTING = "Compress", "NonZero", "Unique"  # their shapes depend on the values


def folded(node: OnnxNode, inputs: Sequence[Symbol | None]) -> list[Symbol] | None:
    """Returns the node's outputs as constants, or None if an input is not constant or the operator cannot be folded."""
    given = {name: each for name, each in zip(node.inputs, inputs, strict=False) if each is not None}
    if node.operator not in _STEPS or not given or any(each.value is None for each in given.values()):
        return None
    key = node, *map(identity, given.values())
    return list(made_once(given.values(), key, lambda: _evaluated(node, given) or ())) or None


def _evaluated(node: OnnxNode, given: Mapping[str, Symbol]) -> list[Symbol] | None:
    from onnx.reference import ReferenceEvaluator

    sizes = [given[name].size for name in node.inputs if name]
    if node.operator in _SELECTING:
        check_size((max(each.ndim for each in given.values()), max(sizes)), np.dtype(np.int64))
    else:
        outputs = inferred(node, given, any_side=None)
        if not outputs or None in outputs:
            return None
        sizes += [each.size for each in outputs if each]
    count_folded(_STEPS[node.operator] * sum(sizes))
    try:
        with np.errstate(all="ignore"):
            evaluator = ReferenceEvaluator(node.proto, opsets={node.proto.domain: node.opset})
            arrays = evaluator.run(None, {name: each.value for name, each in given.items()})
    except Exception:
        return None
    if not all(isinstance(each, np.ndarray | np.generic) for each in arrays):
        return None
    return [constant(each) for each in arrays]
