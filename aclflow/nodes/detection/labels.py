"""The node that turns a classifier's scores into its best classes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...graph.errors import GraphError, brief
from ...graph.operations import Control
from ...graph.stream import Stream
from ...graph.values import Datum, FrameInfo
from ...ir.network import Symbol
from ...layers.normalization import normalize
from ...layers.ranking import top_k
from ...layers.shapes import reshape
from ..build import checks as check
from ..build.construction import add_node, node, output
from ..build.network import network_many


def ranked_classes(
    s: Stream, k: int, names: Sequence[str] | None, *, softmax: bool, device: str | None = None
) -> tuple[Stream, Stream, Stream]:
    """Returns three streams for the `k` best classes: their labels, their numbers and their scores.

    The labels are taken from `names`. Without `names`, they are the numbers.
    """
    k = check.fixed("k", k)
    if names is not None and (
        not isinstance(names, list | tuple) or not all(isinstance(e, str) for e in names)
    ):
        raise GraphError(f"names={brief(names)} is not valid; use a list with a name for each class")
    known = None if names is None else np.array(names, object)

    def define(x: Symbol) -> Sequence[Symbol]:
        if not x.ndim or math.prod(x.shape[2:]) != 1:
            raise GraphError(f"it takes scores of shape (N, classes) or (classes,), not {x}")
        x = reshape(x, x.shape[:2])
        if known is not None and len(known) != x.shape[-1]:
            raise GraphError(f"there are {len(known):,} names for {x.shape[-1]:,} classes; give one for each")
        return top_k(normalize(x, "softmax", -1, -1) if softmax else x, min(k, x.shape[-1]))

    scores, classes = network_many(define, check.stream(s), count=2, device=device)
    if known is None:
        return classes, classes, scores

    def name(_: FrameInfo, numbers: Datum) -> Datum:
        return Datum(known[numbers.data].tolist())

    return output(add_node(Control(lambda: name), [classes._presented()])), classes, scores


@node
def top_labels(
    s: Stream,
    k: int = 5,
    *,
    names: Sequence[str] | None = None,
    softmax: bool = False,
    device: str | None = None,
) -> tuple[Stream, Stream]:
    """Finds the `k` best classes in each row of a classifier's output, and returns `labels, scores`, best first.

    If `s` has the shape `(N, classes)`, optionally with further axes of length 1, the results have the shape `(N, k)`.
    If `s` has the shape `(classes,)`, they have the shape `(k,)`. If there are fewer than `k` classes, all of them are
    returned.

    `labels` contains class numbers, or lists of class names if you pass `names`. `softmax=True` first converts logits
    to probabilities.

    Accuracy: the order is that of a stable sort, so the lower class wins a tie.
    """
    labels, _, scores = ranked_classes(s, k, names, softmax=softmax, device=device)
    return labels, scores
