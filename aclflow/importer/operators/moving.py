"""Operators that move elements."""

from __future__ import annotations

import numpy as np

from ...graph.errors import GraphError
from ...ir.network import Symbol, constant
from ...layers import blocks, shapes
from ...layers.gathering import gather, gather_elements
from ...layers.joining import concatenate
from ...layers.resampling import pad
from ..table import OnnxNode, integers, operator


@operator("Transpose")
def _transpose(node: OnnxNode, x: Symbol) -> Symbol:
    return shapes.transpose(x, node.get("perm") or range(x.ndim)[::-1])


@operator("Concat")
def _concat(node: OnnxNode, *parts: Symbol) -> Symbol:
    return concatenate(parts, node.get("axis", 1))


@operator("Split", constants=[1])
def _split(node: OnnxNode, x: Symbol, sizes: Symbol | None = None) -> list[Symbol]:
    axis = shapes.axis_of(x, node.get("axis", 0))
    given = node.get("split") if sizes is None else integers(sizes)
    return shapes.split(x, given or shapes.shares(x.shape[axis], len(node.outputs)), axis)


def slices_of(node: OnnxNode, x: Symbol, *operands: Symbol | None) -> dict[int, slice]:
    """Returns what a Slice node cuts from each axis that it names."""
    names = "starts", "ends", "axes", "steps"
    given = {**node.attributes, **{n: integers(s) for n, s in zip(names, operands, strict=False) if s}}
    starts, ends = given["starts"], given["ends"]
    axes = shapes.axes_of(x, given.get("axes", range(len(starts))))
    steps = given.get("steps", [1] * len(starts))
    # To ONNX Runtime the largest end means "all the way", in either direction.
    ends = [None if end in (2**31 - 1, 2**63 - 1) else end for end in ends]
    # Unlike Python, ONNX moves a start that is before the axis onto it, also when it steps backward.
    runs = zip(axes, starts, ends, steps, strict=True)
    return {k: slice(max(start, -x.shape[k]), end, step) for k, start, end, step in runs}


@operator("Slice", constants=[1, 2, 3, 4])
def _slice(node: OnnxNode, x: Symbol, *operands: Symbol | None) -> Symbol:
    return shapes.sliced(x, slices_of(node, x, *operands))


@operator("Gather", "GatherElements")
def _gather(node: OnnxNode, x: Symbol, indices: Symbol) -> Symbol:
    return (gather if node.operator == "Gather" else gather_elements)(x, indices, node["axis"])


@operator("Expand", "Tile", constants=[1])
def _repeat(node: OnnxNode, x: Symbol, counts: Symbol) -> Symbol:
    return (shapes.expand if node.operator == "Expand" else shapes.tile)(x, integers(counts))


@operator("DepthToSpace", "SpaceToDepth")
def _blocks(node: OnnxNode, x: Symbol) -> Symbol:
    move = blocks.depth_to_space if node.operator == "DepthToSpace" else blocks.space_to_depth
    return move(x, node["blocksize"], channel_first=node.get("mode") == "CRD")


@operator("Pad", constants=[1, 3])
def _pad(
    node: OnnxNode,
    x: Symbol,
    pads: Symbol | None = None,
    fill: Symbol | None = None,
    axes: Symbol | None = None,
) -> Symbol:
    amounts = node["pads"] if pads is None else integers(pads)
    padded = range(x.ndim) if axes is None else shapes.axes_of(x, integers(axes))
    if len(amounts) != 2 * len(padded):
        raise GraphError(f"it has {len(amounts)} pads for {len(padded)} axes")
    widths = {axis: amounts[k :: len(padded)] for k, axis in enumerate(padded)}
    fill = fill if fill and fill.size else constant(node.get("value", 0), np.float32)
    return pad(x, widths, node["mode"], fill)
