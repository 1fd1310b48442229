"""Resize, and Upsample that came before it."""

from __future__ import annotations

import math
from dataclasses import replace

from ...graph.errors import GraphError
from ...ir.network import Symbol
from ...layers.resizing import AxisResize, Resizer, scaled_by
from ...layers.shapes import axes_of
from ..table import OnnxNode, numbers, operator


def _upsample(node: OnnxNode, x: Symbol, scales: list[float]) -> Symbol:
    if len(scales) != x.ndim:
        raise GraphError(f"it has {len(scales)} scales for {x}")
    resizer = Resizer(node["mode"].replace("bilinear", "linear"), "asymmetric", "floor")
    stretches = {axis: scaled_by(x.shape[axis], scale) for axis, scale in enumerate(scales)}
    # Where it shrinks, ONNX Runtime rounds up.
    x = replace(resizer, rounding="ceil")(x, {k: each for k, each in stretches.items() if each.scale < 1})
    return resizer(x, {k: each for k, each in stretches.items() if each.scale >= 1})


@operator("Resize", "Upsample", constants=[1, 2, 3])
def _resize(node: OnnxNode, x: Symbol, *operands: Symbol | None) -> Symbol:
    region, scales, sizes = (numbers(each) if each else [] for each in (*operands, None, None, None)[:3])
    if node.operator == "Upsample" or node.opset < 11:
        return _upsample(node, x, node.get("scales") or region)
    axes = axes_of(x, node.get("axes", range(x.ndim)))
    sides = [x.shape[axis] for axis in axes]
    if len(sizes or scales) != len(axes):
        raise GraphError(f"it needs a scale or a size for each of {len(axes)} axes")
    stretches = [AxisResize(int(size), size / max(side, 1)) for size, side in zip(sizes, sides, strict=False)]
    if not sizes:
        stretches = list(map(scaled_by, sides, scales))
    elif (policy := node.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
        scale = (min if policy == "not_larger" else max)(each.scale for each in stretches)
        stretches = [AxisResize(math.floor(side * scale + 0.5), scale) for side in sides]
    coordinates = node["coordinate_transformation_mode"]
    if region and coordinates == "tf_crop_and_resize":
        regions = zip(stretches, region[: len(axes)], region[len(axes) :], strict=True)
        stretches = [each._replace(region=(start, end)) for each, start, end in regions]
    resizer = Resizer(
        node["mode"],
        coordinates,
        node["nearest_mode"],
        node["cubic_coeff_a"],
        bool(node["exclude_outside"]),
        bool(node.get("antialias")),
        node["extrapolation_value"],
    )
    return resizer(x, dict(zip(axes, stretches, strict=True)))
