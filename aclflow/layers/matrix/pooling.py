"""Pooling of blocked tensors, for which the channels of a block are a last axis with a window of one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...ir.network import Shape, Work
from ...ir.routine import Launch
from ..pooling import Pooling, Window
from ..shapes import reshape
from .conversions import BLOCK, block_launches
from .operands import Blocked


class BlockedMaxPool(Pooling):
    """The usual case of blocked pooling, whose kernel moves eight channels at a time: float16, without dilation."""

    def launches(self, work: Work) -> Sequence[Launch]:
        scalars: dict[str, int] = {}
        for axis, (name, window) in enumerate(zip("hw", self.windows, strict=False), 2):
            sizes = {
                **window._asdict(),
                "side": work.inputs[0].shape[axis],
                "made": work.outputs[0].shape[axis],
            }
            scalars |= {f"{size}_{name}": value for size, value in sizes.items()}
        return block_launches("max_pool_blocks", work, work.outputs[0].symbol.size // 8, scalars)


def blocked_pooling(layer: Pooling, x: Blocked, sides: Shape) -> Blocked | None:
    """Returns the pooling of `x`, whose pixels have these `sides`, or None if it needs the plain layout."""
    # Indices would refer to the other layout, and a window with only padding would make infinities of a block's zeros.
    if layer.kind == "argmax" or len(sides) > 2 or not x.is_whole:
        return None
    is_usual = layer.kind == "max" and len(sides) == 2 and all(each.dilation == 1 for each in layer.windows)
    kind = BlockedMaxPool if is_usual and x.data.dtype == np.float16 else Pooling
    blocks, images = x.data.shape[:2]
    blocked = kind(layer.kind, (*layer.windows, Window()), layer.ceil, layer.counts_padding)
    pooled = blocked(reshape(x.data, (blocks, images, *sides, BLOCK)))
    return Blocked(
        reshape(pooled, (blocks, images, pooled.size // (blocks * images * BLOCK), BLOCK)), x.channels
    )
