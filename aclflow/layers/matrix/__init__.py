"""The form of a network for a device with matrix units, which multiply tiles of float16 or 8-bit numbers."""

from __future__ import annotations

from collections.abc import Sequence

from ...compiler.network.passes import fused, rewritten
from ...ir.network import Symbol
from .eight_bits import with_8_bit_products
from .layout import BlockedLayout


def for_matrix_units(outputs: Sequence[Symbol]) -> list[Symbol]:
    """Returns the outputs of a fused copy of a network, in which matrix units compute all the products that they can.

    Fusion comes before the change of layout, so that batch normalization is folded into the weights before they are
    packed. It comes again afterwards, so that the last product of a chain writes the plain layout itself.
    """
    return fused(rewritten(fused(rewritten(outputs, with_8_bit_products)), BlockedLayout()))
