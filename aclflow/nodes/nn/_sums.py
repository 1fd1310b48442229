"""Running sums, and sums of products."""

from __future__ import annotations

from ...graph.errors import GraphError, brief
from ...graph.stream import Stream
from ...ir.network import Symbol
from ...layers.einsum import einsum as einstein_sum
from ...layers.scans import scan
from ..build.construction import node
from ..build.network import network, tensor
from ._arguments import Weights, alike, holding, layer, signed


@node
def cumsum(
    s: Stream, *, axis: int = -1, exclusive: bool = False, reverse: bool = False, device: str | None = None
) -> Stream:
    """Computes the cumulative sum along `axis`, in the type of `s`.

    With `exclusive`, each sum leaves out its own element. With `reverse`, the sums start from the end of the axis.
    """
    axis = signed("axis", axis)
    return layer(lambda x: scan(x, "sum", axis, exclusive=exclusive, reverse=reverse), s, "numbers", device)


@node
def einsum(equation: str, *operands: Weights, device: str | None = None) -> Stream:
    """Computes the sum of products that `equation` describes, like `np.einsum`. For example, "bij,bjk->bik" is
    `matmul`.

    A letter that repeats within an operand selects a diagonal, and "..." stands for axes that broadcast. There may be
    up to 32 operands, and at least one must be a stream.
    """
    if not isinstance(equation, str):
        raise GraphError(f"the equation comes first, as text such as 'ij,jk->ik', not {brief(equation)}")

    def define(*given: Symbol) -> Symbol:
        return einstein_sum(equation, [holding(each, "numbers") for each in alike(given)])

    return network(define, *(tensor("an operand", each, exact=True) for each in operands), device=device)
