"""Treats a row of interleaved pixels as one long row, where every channel is computed alike.

A CPU then never has to take the channels apart.
"""

from __future__ import annotations

from dataclasses import replace

from ....ir.borders import Border
from ....ir.expr import ALONG_X, Expr, X, make, rewrite
from ....ir.tensor import Plane
from ...kernel import Kernel, Level, Staged


class _Unlike(Exception):
    """Raised when the channels turn out not to be computed alike."""


def flattened(kernel: Kernel) -> Kernel:
    """Returns an equivalent kernel of one channel, or `kernel` itself if its channels are computed differently."""
    count = next(iter(kernel.outputs)).channels
    if count == 1 or any(X in e.args and (e.op != "load" or e.args[0] is X) for e in kernel.exprs):
        return kernel
    planes: dict[Plane, Plane] = {}
    levels: dict[Level, Level] = {}

    def flat(plane: Plane) -> Plane:
        if plane.channels != count:
            raise _Unlike
        domain = plane.domain._replace(width=plane.domain.width * count)
        return planes.setdefault(plane, replace(plane, domain=domain, channels=1, exprs=()))

    def move(expr: Expr, channel: int) -> Expr:
        if expr.op == "staged":
            level, own, dy, dx = expr.value
            read: object = Staged(levels[level], 0, dy, dx * count)
        elif expr.op == "load" and expr.varies & ALONG_X:
            own, read = expr.value.channel, expr.value._replace(plane=flat(expr.value.plane), channel=0)
        else:
            return expr
        if own != channel or (expr.args and expr.args[1] is not X):
            raise _Unlike
        return make(expr.op, expr.args, expr.dtype, expr.bounds, read, expr.varies)

    def common(exprs: tuple[Expr, ...]) -> tuple[Expr, ...]:
        forms = {rewrite([expr], lambda each, c=c: move(each, c)) for c, expr in enumerate(exprs)}  # type: ignore[misc]
        if len(forms) > 1 or X in exprs:
            raise _Unlike
        return forms.pop() if forms else ()

    try:
        for level in kernel.levels:
            border = Border(level.border.mode, common(level.border.values))
            levels[level] = replace(
                level, plane=flat(level.plane), border=border, exprs=common(level.exprs), pixel=count
            )
        outputs = {flat(plane): common(exprs) for plane, exprs in kernel.outputs.items()}
    except _Unlike:
        return kernel
    return Kernel(next(iter(outputs)).domain, list(levels.values()), outputs, kernel.planes)
