"""The detection operators whose results have a fixed shape."""

from __future__ import annotations

from ...ir.network import Symbol
from ...layers.ranking import top_k
from ...layers.regions import MOST_SAMPLES, RoiAlign, RoiPool
from ..table import Missing, OnnxNode, integers, operator


@operator("TopK", constants=[1])
def _top_k(node: OnnxNode, x: Symbol, k: Symbol | None = None) -> tuple[Symbol, ...]:
    count = node["k"] if k is None else integers(k)[0]
    return top_k(x, count, node["axis"], largest=bool(node.get("largest", 1)))


@operator("RoiAlign")
def _roi_align(node: OnnxNode, x: Symbol, regions: Symbol, items: Symbol) -> Symbol:
    if node["sampling_ratio"] > MOST_SAMPLES:
        raise Missing(f"with a sampling ratio over {MOST_SAMPLES}")
    aligned = node.get("coordinate_transformation_mode") == "half_pixel"
    size = node["output_width"], node["output_height"]
    layer = RoiAlign(*size, node["spatial_scale"], node["sampling_ratio"], aligned, node["mode"] == "max")
    return layer(x, regions, items)


@operator("MaxRoiPool")
def _roi_pool(node: OnnxNode, x: Symbol, regions: Symbol) -> Symbol:
    height, width = node["pooled_shape"]
    return RoiPool(width, height, node["spatial_scale"])(x, regions)
