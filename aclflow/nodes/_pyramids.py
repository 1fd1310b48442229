"""Image pyramids."""

from __future__ import annotations

from ..graph.arithmetic import equal, round_shift, weighted_sum
from ..graph.borders import REFLECT, REPLICATE, Border
from ..graph.expr import Expr, X, Y, uniform, where
from ..graph.tensor import Channel, Tensor, computed_plane, per_channel

__all__: list[str] = []

_BINOMIAL = (1, 4, 6, 4, 1)


def _scaled(total: Expr, bits: int) -> Expr:
    return total * 0.5**bits if total.is_float else round_shift(total, bits)


def halved(source: Tensor, border: Border = REFLECT) -> Tensor:
    """`source` blurred and at half its size, rounded up, as `cv2.pyrDown` makes it. No constant border."""
    height, width = source.spec.height, source.spec.width
    spec = source.spec.resized((height + 1) // 2, (width + 1) // 2)
    rows = [border.fold(2 * Y + dy, height, abs(dy)) for dy in range(-2, 3)]
    # Even and odd columns are summed apart, which makes the pass along the rows a plain stencil.
    columns = 2 * X, border.fold(2 * X + 1, width, width % 2)
    first, last = equal(X, 0), equal(X, uniform(spec.width - 1))

    def blur(channel: Channel) -> Expr:
        domain = channel.plane.domain._replace(height=spec.height, width=spec.width)
        even, odd = computed_plane(
            domain, (weighted_sum(_BINOMIAL, [channel.at(y, x) for y in rows]) for x in columns)
        )
        before, between, after = (
            even.near(0, -1, REPLICATE),
            odd.near(0, -1, REPLICATE),
            even.near(0, 1, REPLICATE),
        )
        if border.mode == "reflect":
            before, after = where(first, after, before), where(last, before, after) if width % 2 else after
        else:
            between, after = where(first, even.here, between), where(last, odd.here, after)
        return _scaled(weighted_sum(_BINOMIAL, [before, between, even.here, odd.here, after]), 8)

    return per_channel(source, blur, spec)
