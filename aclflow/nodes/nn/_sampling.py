"""Layers that read a tensor at computed coordinates."""

from __future__ import annotations

from ...graph.stream import Stream
from ...layers.sampling import PADDINGS, TAPS, GridSample
from ..build import checks as check
from ..build.construction import node
from ..build.network import network, tensor
from ._arguments import Weights


@node
def grid_sample(
    s: Weights,
    grid: Weights,
    *,
    mode: str = "linear",
    padding: str = "zeros",
    align_corners: bool = False,
    device: str | None = None,
) -> Stream:
    """Samples `s` at the points of `grid`, like PyTorch's function of the same name.

    `s` has the shape `(N, C, H, W)`, `grid` has the shape `(N, height, width, 2)`, and the result has the shape
    `(N, C, height, width)`. Tensors with one or three axes after C work in the same way. Either `s` or `grid` may be an
    array.

    Each point is `(x, y)`, where -1 and 1 are the outer edges of `s`, or with `align_corners` the centres of its
    outermost pixels. `mode` is "linear", "nearest" or "cubic". `padding` says what is read outside `s`: "zeros",
    "border" or "reflection".
    """
    layer = GridSample(
        check.choice("mode", mode, tuple(TAPS)),
        check.choice("padding", padding, PADDINGS),
        bool(align_corners),
    )
    return network(layer, tensor("s", s), tensor("grid", grid), device=device)
