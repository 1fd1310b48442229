"""Operators that read a tensor at computed coordinates."""

from __future__ import annotations

from ...graph.errors import GraphError, brief
from ...ir.network import Symbol
from ...layers.sampling import MAX_AXES, PADDINGS, TAPS, GridSample
from ..table import Missing, OnnxNode, operator


@operator("GridSample")
def _grid_sample(node: OnnxNode, x: Symbol, grid: Symbol) -> Symbol:
    mode, padding = node["mode"].removeprefix("bi"), node["padding_mode"]  # opset 16 says "bilinear"
    if mode not in TAPS or padding not in PADDINGS:
        raise GraphError(f"ONNX has no mode {brief(node['mode'])} with the padding {brief(padding)}")
    if x.dtype.kind != "f":
        raise Missing(f"on {x.dtype}")
    if x.ndim > MAX_AXES + 2:
        raise Missing("over more than three axes")
    return GridSample(mode, padding, bool(node["align_corners"]))(x, grid)
