"""Lays out the boxes of a drawing in layers, so that all edges run in one direction and avoid other boxes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

Point = tuple[float, float]  # along the flow, and across it
_STEP, _GAP = 44, 20


class DrawingLayout(NamedTuple):
    """The corner of each box, the route of each edge, and the size of the whole drawing.

    A route has an even number of points. It runs straight through each layer, and curves between layers.
    """

    corners: Mapping[str, Point]
    routes: Sequence[Sequence[Point]]
    size: Point


def lay_out(sizes: Mapping[str, Point], edges: Sequence[tuple[str, str]]) -> DrawingLayout:
    """Returns a layout for boxes of these `sizes`, which must list each box after those with an edge to it."""
    level: dict[str, int] = {}
    for name in sizes:
        level[name] = max((level[start] + 1 for start, end in edges if end == name), default=0)
    layers: dict[int, list[Hashable]] = defaultdict(list)
    extent: dict[Hashable, Point] = {}
    for name, size in sizes.items():
        layers[level[name]].append(name)
        extent[name] = size
    # An edge has an empty box in each layer that it passes, shared by the edges from one box.
    chains: list[list[Hashable]] = []
    parents: dict[Hashable, set[Hashable]] = defaultdict(set)
    for start, end in edges:
        passed = [(start, number) for number in range(level[start] + 1, level[end])]
        for each in passed:
            if each not in extent:
                layers[each[1]].append(each)
                extent[each] = 0, 0
        chains.append([start, *passed, end])
        for parent, child in pairwise(chains[-1]):
            parents[child].add(parent)

    middle: dict[Hashable, float] = {}
    band: dict[Hashable, Point] = {}
    along = 0.0
    for _, layer in sorted(layers.items()):
        wanted = {each: fmean([middle[parent] for parent in parents[each]] or [0]) for each in layer}
        middle |= _spread(wanted, {each: extent[each][1] for each in layer})
        length = max(extent[each][0] for each in layer)
        band |= dict.fromkeys(layer, (along, along + length))
        along += length + _STEP
    low = min(middle[each] - extent[each][1] / 2 for each in middle)
    high = max(middle[each] + extent[each][1] / 2 for each in middle)

    routes = []
    for chain in chains:
        route = [(edge, middle[each] - low) for each in chain for edge in band[each]]
        route[0], route[-1] = (route[0][0] + extent[chain[0]][0], route[0][1]), route[-2]
        routes.append(route)
    corners = {name: (band[name][0], middle[name] - size[1] / 2 - low) for name, size in sizes.items()}
    return DrawingLayout(corners, routes, (along - _STEP, high - low))


def _spread(wanted: Mapping[Hashable, float], breadths: Mapping[Hashable, float]) -> dict[Hashable, float]:
    """Returns centres that keep the boxes apart, and whose average is that of the `wanted` centres."""
    middles, edge = {}, float("-inf")
    for each in sorted(wanted, key=wanted.__getitem__):
        middles[each] = max(wanted[each], edge + breadths[each] / 2)
        edge = middles[each] + breadths[each] / 2 + _GAP
    shift = fmean(middles[each] - wanted[each] for each in wanted)
    return {each: middle - shift for each, middle in middles.items()}
