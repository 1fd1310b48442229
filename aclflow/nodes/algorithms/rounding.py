"""Integer division that rounds as a conversion from float does."""

from __future__ import annotations

from ...ir.arithmetic import equal
from ...ir.expr import Expr


def nearest_quotient(value: Expr, divisor: int) -> Expr:
    """Returns `value / divisor` as an integer, with halves rounded to even. The divisor must be positive."""
    if divisor > 1 and divisor.bit_count() == 1:
        return (value + ((value // divisor) & 1) + (divisor // 2 - 1)) // divisor
    # Dividing is cheaper without negative numbers, so the quotient is offset by `lift`. That offset is even,
    # so it does not change which way halves round.
    lift = 0 if divisor == 1 else -2 * (min(value.bounds[0], 0) // (2 * divisor))
    raised = value + (lift * divisor + divisor // 2)
    quotient = raised // divisor
    if divisor % 2 == 0:
        quotient -= quotient & equal(quotient * divisor, raised)
    return quotient - lift
